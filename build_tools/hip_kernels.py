"""The list of HIP kernels, and the sources that compile and embed them. Internal.

csrc/hip/CMakeLists.txt runs `generate` when it configures and `compile` for each kernel.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from build_tools import hip
from build_tools.kernel_table import ELEMENTS, PASSES, TYPES, Kernel
from flash_attn._core import amd
from flash_attn._core.features import BASIC, CACHES, PATTERNS, TRAINING

# The header and the template of each pass.
TEMPLATES = {
    "forward": ("forward", "Forward"),
    "decode": ("decode", "Decode"),
    "dqkv": ("backward", "KeyGradients"),
    "dq": ("backward", "QueryGradients"),
    "dkv": ("backward", "KeyGradients"),
}
TILE_DIMS = (64, 128, 192, 256)
_GENERAL = TRAINING | PATTERNS
_DECODE = (_GENERAL | CACHES | {"tree_mask"}) - {"bias", "dropout", "segment_ids", "mask"}


def _rows(
    computes: str, dims: Sequence[int], features: frozenset[str], variant: str, kv: str = ""
) -> list[Kernel]:
    family = "decode" if computes == "decode" else "hip"
    return [
        Kernel(family, computes, (element, kv or element, element), dim, dim, features, variant)
        for element in ELEMENTS
        for dim in dims
    ]


# The first row that fits takes a call, so plain ones come first.
KERNELS = (
    *_rows("forward", TILE_DIMS, BASIC, "_plain"),
    *_rows("dqkv", TILE_DIMS[:2], BASIC - {"deterministic"}, "_plain"),
    *_rows("dq", TILE_DIMS[:2], BASIC, "_plain"),
    *_rows("dkv", TILE_DIMS[:2], BASIC, "_plain"),
    *_rows("forward", TILE_DIMS, _GENERAL, "_general"),
    *_rows("dq", TILE_DIMS, _GENERAL, "_general"),
    *_rows("dkv", TILE_DIMS, _GENERAL, "_general"),
    *_rows("decode", TILE_DIMS, _DECODE, ""),
    *_rows("decode", TILE_DIMS, _DECODE | {"descale"}, "", kv="e4m3"),
)


@dataclass(frozen=True)
class EntryPoint:
    name: str
    header: str
    cpp_type: str
    row: Kernel | None = None

    @staticmethod
    def of(row: Kernel) -> EntryPoint:
        element, kv, out = row.types
        assert out == element and (kv == element or row.computes == "decode")
        header, template = TEMPLATES[row.computes]
        config = (
            f"Pass::{PASSES[row.computes]}, DType::{ELEMENTS[element][1]}, {row.head_dim}, "
            + ("false" if row.variant == "_plain" else "true")
        )
        cache = f", DType::{TYPES[kv][1]}" if row.computes == "decode" else ""
        return EntryPoint(row.name, header, f"{template}<Config<{config}>{cache}>", row)

    def serves(self, architecture: str) -> bool:
        if self.row is None:
            return True
        if architecture in amd.RDNA:
            # Its registers do not hold the single pass.
            return self.row.head_dim <= amd.WIDEST_RDNA_HEAD and self.row.computes != "dqkv"
        # csrc/hip/subnormals.h cannot protect the single pass's product for dQ.
        return (architecture, self.row.computes, self.row.types[0]) != ("gfx90a", "dqkv", "fp16")


# Each with its header.
_TYPED_HELPERS = {
    "refine_lse": "coarse_lse",
    "begin_backward": "query_sums",
    "finish_backward": "query_sums",
    "merge_pieces": "merge",
    "append": "append",
}
CHECK_STARTS = EntryPoint("check_starts", "schedule", "CheckStarts")
HELPERS = (
    CHECK_STARTS,
    EntryPoint("summarise_segments", "segments", "SummariseSegments"),
    *(
        EntryPoint(f"{name}_{dtype}", header, f"{name.title().replace('_', '')}<DType::{constant}>")
        for name, header in _TYPED_HELPERS.items()
        for dtype, constant in ELEMENTS.values()
    ),
)
ATTENTION_KERNELS = tuple(map(EntryPoint.of, KERNELS))


def select(pattern: str = "", architectures: Sequence[str] = hip.ARCHITECTURES) -> list[EntryPoint]:
    """The attention kernels whose names match, and the small ones that they rely on."""
    matching = (each for each in ATTENTION_KERNELS if re.search(pattern, each.name))
    return [each for each in (*HELPERS, *matching) if any(map(each.serves, architectures))]


def entry_points(kernels: Sequence[EntryPoint]) -> str:
    entries = "".join(f"FLASH_HIP_KERNEL({each.name}, {each.cpp_type})\n" for each in kernels)
    headers = sorted({each.header for each in kernels})
    includes = "".join(f'#include "hip/{header}.h"\n' for header in headers)
    return f"{includes}namespace flash::hip {{\n{entries}}}\n"


def image_table(kernels: Sequence[EntryPoint], architectures: Sequence[str]) -> str:
    """Defines what csrc/hip/runtime.h declares. The assembler reads each NAME.hipfb."""
    bundles = "".join(
        f'asm(".pushsection .rodata\\n.balign 4096\\nflash_{kernel.name}:\\n"\n'
        f'    ".incbin \\"{kernel.name}.hipfb\\"\\n.popsection");\n'
        f'extern "C" __attribute__((visibility("hidden"))) const char flash_{kernel.name}[];\n'
        for kernel in kernels
    )
    images = ""
    for kernel in kernels:
        served = ", ".join(str(hip.generation(x)) for x in hip.ARCHITECTURES if kernel.serves(x))
        images += f'    {{"{kernel.name}", flash_{kernel.name}, {{{served}}}}},\n'
    rows = "".join(f"    {kernel.row.row()},\n" for kernel in kernels if kernel.row)
    names = ", ".join(f'"{architecture}"' for architecture in architectures)
    return f"""#include "hip/runtime.h"
{bundles}
namespace flash::hip {{
static const KernelImage kImages[] = {{
{images}}};
static const char* const kArchitectures[] = {{{names}}};
static const std::vector<KernelRow> kRows = {{
{rows}}};
std::span<const KernelRow> kernel_rows() {{ return kRows; }}
std::span<const KernelImage> kernel_images() {{ return kImages; }}
std::span<const char* const> built_architectures() {{ return kArchitectures; }}
}}
"""


def compile_kernel(
    kernel: EntryPoint, compiler: Path, architectures: Sequence[str], to: Path
) -> Path:
    """Writes the kernel's source and its bundle into the folder `to`, and returns the bundle."""
    source, bundle = to / f"{kernel.name}.hip", to / f"{kernel.name}.hipfb"
    source.write_text(entry_points([kernel]))
    served = list(filter(kernel.serves, architectures))
    command = [*hip.compile_command(compiler, served), str(source), "-o", str(bundle)]
    subprocess.run(command, check=True)
    return bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--architectures", type=lambda text: text.split(","), required=True)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("generate").add_argument("--filter", default="")
    compile_parser = actions.add_parser("compile")
    compile_parser.add_argument("compiler", type=Path)
    compile_parser.add_argument("name")
    arguments = parser.parse_args()

    if arguments.action == "generate":
        kernels = select(arguments.filter, arguments.architectures)
        table = image_table(kernels, arguments.architectures)
        (arguments.folder / "images.cpp").write_text(table)
        print(";".join(kernel.name for kernel in kernels), end="")
        return
    (kernel,) = (each for each in select() if each.name == arguments.name)
    try:
        compile_kernel(kernel, arguments.compiler, arguments.architectures, arguments.folder)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)


if __name__ == "__main__":
    main()
