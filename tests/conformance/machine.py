"""The backends that this machine's GPU is tested with."""

import functools

COMPACT_BYTES = 99 << 10


@functools.cache
def gpu_backends():
    """Those that the GPU tries, where one that is not built fails its tests, and sm80 on a Hopper
    that it was built for. aten takes too little there, and has tests/aten_gpu instead."""
    try:
        import torch
    except ImportError:
        return ()
    if not torch.cuda.is_available():
        return ()
    from flash_attn.backends import selection
    from flash_attn.backends.native import nvidia

    names = tuple(name for name in selection.order(torch.device("cuda", 0)) if name != "aten")
    if "sm90" in names and not nvidia.sm80.machine_refusal(torch.device("cuda", 0)):
        return ("sm90", "sm80", *names[1:])
    return names


def has_roomy_sm80():
    if "sm80" not in gpu_backends():
        return False
    import torch

    return torch.cuda.get_device_properties(0).shared_memory_per_block_optin > COMPACT_BYTES
