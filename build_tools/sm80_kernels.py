"""The rows of the sm80 kernels. Internal."""

from __future__ import annotations

import itertools
from dataclasses import replace

from build_tools.kernel_table import ELEMENTS, Kernel
from flash_attn._core.features import BASIC, CACHES, PATTERNS, TRAINING

_DIMS = (64, 96, 128, 192, 256)
_FP8_DIMS = (64, 128, 256)
_PASSES = ("forward", "dqkv", "dq")

# Every kernel has a compact tiling, for 99 KB of shared memory. These (pass, head size, general)
# also have a larger one in csrc/cuda/sm80/tiling.h. It must need more than that, or it would be
# chosen on GPUs that it is not compiled for.
_ROOMY = {
    *itertools.product(["forward"], (128, 256), (False, True)),
    *itertools.product(("dqkv", "dq"), _DIMS, [False]),
    *itertools.product(("dqkv", "dq"), _DIMS[1:], [True]),
}


def _kernel(dim: int, element: str, general: bool, room: str, computes: str) -> Kernel:
    variant = f"_{'general' if general else 'plain'}_{room}"
    features, types = TRAINING | PATTERNS if general else BASIC, (element, element, element)
    if computes == "forward":
        # Every thread loads here, and a plain forward has no registers left to look pages up with.
        # Neither splits keys, which `num_splits` allows.
        features |= CACHES - {"cache_leftpad"} if general else {"num_splits"}
    arguments = f", Room::k{room.title()}"
    return Kernel("sm80", computes, types, dim, dim, features, variant, arguments=arguments)


def _with_fp8_cache(dim: int, element: str) -> Kernel:
    kernel = _kernel(dim, element, True, "compact", "forward")
    return replace(kernel, types=(element, "e4m3", element), features=kernel.features | {"descale"})


KERNELS = (
    *(
        _kernel(dim, element, general, room, computes)
        for dim, element, general, room, computes in itertools.product(
            _DIMS, ELEMENTS, (False, True), ("roomy", "compact"), _PASSES
        )
        if room == "compact" or (computes, dim, general) in _ROOMY
    ),
    *itertools.starmap(_with_fp8_cache, itertools.product(_FP8_DIMS, ELEMENTS)),
)
