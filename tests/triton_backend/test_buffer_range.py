"""Buffer loads are declared only for tensors that they can reach the end of."""

import contextlib
from collections import defaultdict

import pytest
import torch

from flash_attn.backends.triton import _heads, _launch

from .compile_ahead import GPUS, sample_launch


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


POOL = empty(4, 1 << 22, 1, 128)  # 1 GiB a sequence
TENSORS = {
    "just within": (empty(2**31 - 2, dtype=torch.uint8), True),
    "one byte more": (empty(2**31 - 1, dtype=torch.uint8), False),
    "few enough elements, but too many bytes": (empty(2**29, dtype=torch.float32), False),
    "the end of a large allocation": (POOL[3:], True),
    "two sequences of it": (POOL[2:], False),
    "a few rows far apart": (POOL[:, :1], False),
    "a large broadcast": (empty(1, 1, 64, 64).expand(1 << 10, 1 << 10, 64, 64), True),
}


@pytest.mark.parametrize("name", TENSORS)
def test_one_tensor_beyond_the_range_turns_them_off(name):
    tensor, expected = TENSORS[name]
    arguments = ((empty(8), None, 3), (0.5, (tensor, 1)))
    assert _launch._uses_buffers(GPUS["gfx942"], arguments) == expected
    assert not _launch._uses_buffers(GPUS["sm90"], arguments)


@pytest.mark.parametrize(("gpu", "expected"), [("gfx942", [0, 1, 0, 1]), ("sm90", [0, 0, 0, 0])])
def test_a_large_tensor_never_gets_the_binary_of_a_small_one(monkeypatch, gpu, expected):
    compiled, launched = [], []

    def compile_kernel(*_):
        number = len(compiled)
        compiled.append(number)
        return defaultdict(lambda: lambda *_: launched.append(number))

    kernel, variant, arguments = sample_launch(GPUS[gpu], "forward", torch.float16, 128, "none")
    schedule, call, *rest = arguments
    monkeypatch.setattr(_launch, "INTERPRETED", False)
    monkeypatch.setattr(_launch, "_binaries", {})
    monkeypatch.setattr(_launch, "compile_kernel", compile_kernel)
    monkeypatch.setattr(_launch, "describe", lambda device: GPUS[gpu])
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for v in (call.v, _heads.readable(POOL)) * 2:
        _launch.launch(
            kernel, variant, 1, torch.device("cuda:0"), schedule, call._replace(v=v), *rest
        )
    assert launched == expected
