"""Compiling and launching kernels with declared signatures.

Triton's own launcher compiles again whenever an integer becomes 1 or a multiple of 16, so new
lengths would stall a running job. Here the annotations of a kernel's argument tuples fix each
type and alignment. The `Variant` selects the binary, and on AMD also whether any tensor is too
large for buffer loads.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource, CompiledKernel

from flash_attn.backends.triton._device import INTERPRETED, Gpu, describe
from flash_attn.backends.triton._variant import SMALLEST_TILE, Variant


class Declared(NamedTuple):
    """A Triton type, or None for a tensor's own, and a divisor of the value or address."""

    type: str | None
    divisor: int = 1


# A field holds a Python value on the host and a Triton value in the kernel, hence `Any`.
Int = Annotated[Any, Declared("i32")]
AlignedInt = Annotated[Any, Declared("i32", 8)]
Stride = Annotated[Any, Declared("i64")]
AlignedStride = Annotated[Any, Declared("i64", 8)]
ByteCount = Annotated[Any, Declared("i32", 16)]
ByteStride = Annotated[Any, Declared("i64", 16)]
Float = Annotated[Any, Declared("fp32")]
Data = Annotated[Any, Declared(None)]
AlignedData = Annotated[Any, Declared(None, 16)]
# These may be None, provided that a flag keeps the kernel from reading them.
Bytes = Annotated[Any, Declared("*u8")]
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
    torch.int32: "*i32",
}

# AMD's buffer loads and stores mask without a branch, but reach only this far from a pointer.
_BUFFER_BYTES = 2**31 - 2
# The registers that a lane of a CDNA SIMD divides among its waves.
_CDNA_REGISTERS = 512

_binaries: dict[tuple[str, Variant, int, bool], CompiledKernel] = {}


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
    gpu = describe(device)
    key = (kernel.__name__, variant, device.index, _uses_buffers(gpu, arguments))
    with torch.cuda.device(device):
        if key not in _binaries:
            _binaries[key] = compile_kernel(kernel, variant, arguments, gpu)
        _binaries[key][(programs, 1, 1)](*arguments, variant)


def compile_kernel(
    kernel: Any, variant: Variant, arguments: tuple[tuple[Any, ...], ...], gpu: Gpu
) -> CompiledKernel:
    """Compiles without a GPU, with leaner loops until the kernel fits in shared memory."""
    _hash_callees_first(kernel)
    *names, variant_name = kernel.arg_names
    hints: dict[tuple[int, ...], Any] = {}
    buffers = _uses_buffers(gpu, arguments)
    signature = {
        name: _declare(argument, (index,), hints, buffers)
        for index, (name, argument) in enumerate(zip(names, arguments, strict=True))
    }
    signature[variant_name] = "constexpr"
    while True:
        constants = type(variant)(**{name: tl.constexpr(x) for name, x in vars(variant).items()})
        source = ASTSource(kernel, signature, {variant_name: constants}, hints)
        binary = triton.compile(source, target=gpu.target, options=_options(variant, gpu))
        if binary.metadata.shared <= gpu.shared_bytes:
            return binary
        leaner = variant.leaner()
        if leaner is None:
            raise RuntimeError(
                f"Triton's {kernel.__name__} needs {binary.metadata.shared} bytes of shared memory "
                f"for {variant.dtype} heads of up to {variant.width} channels, and "
                f'{gpu.target.arch} has {gpu.shared_bytes}; pass backend="tiled"'
            )
        variant = leaner


def _options(variant: Variant, gpu: Gpu) -> dict[str, Any]:
    # Fusing the scale into a subtraction leaves a residue that overflows exp at huge scores.
    options: dict[str, Any] = {"enable_fp_fusion": False}
    options.update(num_warps=variant.warps, num_stages=variant.stages)
    if gpu.family == "cdna":
        # With the default of 32, waves that have 16 rows each repeat one another's products.
        options["matrix_instr_nonkdim"] = SMALLEST_TILE
        if variant.registers is not None:
            options["waves_per_eu"] = _CDNA_REGISTERS // variant.registers
    elif variant.registers is not None:
        options["maxnreg"] = variant.registers
    return options


def _uses_buffers(gpu: Gpu, arguments: tuple[Any, ...]) -> bool:
    return gpu.target.backend == "hip" and _fits_a_buffer(arguments)


def _fits_a_buffer(value: Any) -> bool:
    """Whether every tensor in it ends within `_BUFFER_BYTES` of its first element."""
    if isinstance(value, tuple):
        return all(map(_fits_a_buffer, value))
    if not isinstance(value, torch.Tensor) or value.untyped_storage().nbytes() <= _BUFFER_BYTES:
        return True
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    return (last + 1) * value.element_size() <= _BUFFER_BYTES


def _hash_callees_first(function: Any) -> None:
    """Else the key in Triton's disk cache depends on which kernel a process compiled first."""
    for name in function.fn.__code__.co_names:
        if isinstance(callee := function.fn.__globals__.get(name), triton.JITFunction):
            _hash_callees_first(callee)
    hash(function)


def _declare(
    group: Any, path: tuple[int, ...], hints: dict[tuple[int, ...], Any], buffers: bool
) -> Any:
    """The Triton types of a named tuple's fields. Adds their alignments and ranges to `hints`."""
    if type(group) is tuple:  # of named ones
        return tuple(_declare(x, (*path, index), hints, buffers) for index, x in enumerate(group))
    annotations = get_type_hints(type(group), include_extras=True)
    types = []
    for index, (name, value) in enumerate(zip(group._fields, group, strict=True)):
        if isinstance(value, tuple):
            types.append(_declare(value, (*path, index), hints, buffers))
            continue
        declared = annotations[name].__metadata__[0]
        types.append(declared.type or _POINTER_TYPES[value.dtype])
        if declared.divisor > 1:
            hints[(*path, index)] = [["tt.divisibility", declared.divisor]]
        if buffers and types[-1].startswith("*"):
            hints.setdefault((*path, index), []).append(["tt.pointer_range", 32])
    return type(group)(*types)
