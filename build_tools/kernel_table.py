"""A row of a kernel table, as csrc/core/kernel_row.h has it. Internal."""

from __future__ import annotations

from dataclasses import dataclass

from flash_attn._core.kernel_table import Row

# The short name of each type that kernels compute on, with its full one and its `DType`.
ELEMENTS = {"fp16": ("float16", "kFloat16"), "bf16": ("bfloat16", "kBFloat16")}
# With those that they only read and write.
TYPES = ELEMENTS | {"e4m3": ("float8_e4m3fn", "kFloat8")}
PASSES = {
    "forward": "kForward",
    "split": "kSplitForward",
    "decode": "kDecode",
    "wide": "kWideForward",
    "dqkv": "kAllGradients",
    "dkv": "kKeyValueGradients",
    "dq": "kQueryGradient",
    "dk": "kKeyGradient",
    "dv": "kValueGradient",
}


@dataclass(frozen=True)
class Kernel:
    family: str
    computes: str
    types: tuple[str, str, str]  # of q, of k and v, and of out
    head_dim: int
    value_dim: int
    features: frozenset[str]
    variant: str = ""  # the end of its name, such as _plain
    unaligned: bool = False
    arguments: str = ""  # of the family's KernelConfig, after the row
    tile: str = ""  # follows the variant in the name, for kernels that share a unit

    @property
    def unit(self) -> str:
        """Kernels that differ only in their pass or `tile` are compiled together."""
        size = f"d{self.head_dim}" + f"v{self.value_dim}" * (self.value_dim != self.head_dim)
        types = self.types[0] if len(set(self.types)) == 1 else "_".join(self.types)
        return f"{types}_{size}{self.variant}"

    @property
    def name(self) -> str:
        return f"{self.computes}_{self.unit}{self.tile}"

    @property
    def is_backward(self) -> bool:
        return self.computes not in ("forward", "split", "decode", "wide")

    def as_python_sees_it(self) -> Row:
        """What a module that holds it lists."""
        q, kv, out = (TYPES[element][0] for element in self.types)
        sizes = self.head_dim, self.value_dim
        return Row(self.family, self.name, self.is_backward, (q, kv, out), *sizes, self.features)

    def row(self) -> str:
        """Its `KernelRow`. A feature or a type that C++ does not know fails to compile."""
        types = ", ".join(f"DType::{TYPES[element][1]}" for element in self.types)
        names = (feature.title().replace("_", "") for feature in sorted(self.features))
        features = ", ".join(f"Feature::k{name}" for name in names)
        return (
            f'KernelRow{{"{self.family}", "{self.name}", Pass::{PASSES[self.computes]}, '
            f"{{{types}}}, {self.head_dim}, {self.value_dim}, {{{features}}}, "
            f"{str(self.unaligned).lower()}}}"
        )
