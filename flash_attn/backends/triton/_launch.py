"""Compiling and launching kernels with declared signatures.

Triton's own launcher compiles again whenever an integer becomes 1 or a multiple of 16, so new
lengths would stall a running job. Here the annotations of a kernel's argument tuples fix each
type and alignment, and the `Variant` alone selects the binary.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from flash_attn.backends.triton._device import INTERPRETED, describe
from flash_attn.backends.triton._tiles import Variant


class Declared(NamedTuple):
    """A Triton type, or None for a tensor's own, and a divisor of the value or address."""

    type: str | None
    divisor: int = 1


# A field holds a Python value on the host and a Triton value in the kernel, hence `Any`.
Int = Annotated[Any, Declared("i32")]
AlignedInt = Annotated[Any, Declared("i32", 8)]
Stride = Annotated[Any, Declared("i64")]
AlignedStride = Annotated[Any, Declared("i64", 8)]
Float = Annotated[Any, Declared("fp32")]
Data = Annotated[Any, Declared(None)]
AlignedData = Annotated[Any, Declared(None, 16)]
# These may be None, provided that a flag keeps the kernel from reading them.
Int32s = Annotated[Any, Declared("*i32")]
Int64s = Annotated[Any, Declared("*i64")]
Floats = Annotated[Any, Declared("*fp32")]
AlignedFloats = Annotated[Any, Declared("*fp32", 16)]

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.uint8: "*u8",
}

_binaries: dict[tuple[str, Variant, int], CompiledKernel] = {}


def launch(
    kernel: Any, variant: Variant, programs: int, device: torch.device, *arguments: tuple[Any, ...]
) -> None:
    """Runs `kernel(*arguments, variant)` on the current stream of `device`."""
    if programs == 0:
        return
    if INTERPRETED:
        import numpy

        # Infinities and NaN are deliberate, and a GPU does not report them.
        with numpy.errstate(all="ignore"):
            kernel[(programs,)](*arguments, variant)
        return
    key = (kernel.__name__, variant, device.index)
    with torch.cuda.device(device):
        if key not in _binaries:
            gpu = describe(device)
            _binaries[key] = compile_kernel(
                kernel, variant, arguments, gpu.target, gpu.shared_bytes
            )
        _binaries[key][(programs, 1, 1)](*arguments, variant)


def compile_kernel(
    kernel: Any,
    variant: Variant,
    arguments: tuple[tuple[Any, ...], ...],
    target: GPUTarget,
    shared_bytes: int,
) -> CompiledKernel:
    """Compiles without a GPU, with leaner loops until the kernel fits in shared memory."""
    _hash_callees_first(kernel)
    *names, variant_name = kernel.arg_names
    hints: dict[tuple[int, ...], Any] = {}
    signature = {
        name: _declare(argument, (index,), hints)
        for index, (name, argument) in enumerate(zip(names, arguments, strict=True))
    }
    signature[variant_name] = "constexpr"
    while True:
        # Fusing the scale into a subtraction leaves a residue that overflows exp at huge scores.
        options: dict[str, Any] = {"enable_fp_fusion": False}
        options.update(num_warps=variant.warps, num_stages=variant.stages)
        if variant.registers is not None:
            options["maxnreg"] = variant.registers
        constants = Variant(**{name: tl.constexpr(value) for name, value in vars(variant).items()})
        source = ASTSource(kernel, signature, {variant_name: constants}, hints)
        binary = triton.compile(source, target=target, options=options)
        if binary.metadata.shared <= shared_bytes:
            return binary
        leaner = variant.leaner()
        if leaner is None:
            raise RuntimeError(
                f"Triton's {kernel.__name__} needs {binary.metadata.shared} bytes of shared memory "
                f"for {variant.dtype} heads of up to {variant.width} channels, and {target.arch} "
                f'has {shared_bytes}; pass backend="tiled"'
            )
        variant = leaner


def _hash_callees_first(function: Any) -> None:
    """Else the key in Triton's disk cache depends on which kernel a process compiled first."""
    for name in function.fn.__code__.co_names:
        if isinstance(callee := function.fn.__globals__.get(name), triton.JITFunction):
            _hash_callees_first(callee)
    hash(function)


def _declare(group: Any, path: tuple[int, ...], hints: dict[tuple[int, ...], Any]) -> Any:
    """The Triton types of a named tuple's fields. Adds their alignments to `hints`."""
    annotations = get_type_hints(type(group), include_extras=True)
    types = []
    for index, (name, value) in enumerate(zip(group._fields, group, strict=True)):
        if isinstance(value, tuple):
            types.append(_declare(value, (*path, index), hints))
            continue
        declared = annotations[name].__metadata__[0]
        types.append(declared.type or _POINTER_TYPES[value.dtype])
        if declared.divisor > 1:
            hints[(*path, index)] = [["tt.divisibility", declared.divisor]]
    return type(group)(*types)
