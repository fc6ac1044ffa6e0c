"""Which GPU architectures to compile for: those asked for, else those present. Internal."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from build_tools import hip
from build_tools.errors import BuildError

CUDA_VARIABLE = "TORCH_CUDA_ARCH_LIST"
HIP_VARIABLE = "PYTORCH_ROCM_ARCH"
SM80_VARIABLE = "FLASH_ATTN_SM80_ON_HOPPER"
HOPPER = "sm_90a"
AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")

# The names that torch accepts beside numbers.
CUDA_FAMILIES = {
    "Maxwell": "5.0",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0 8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
}


@dataclass(frozen=True)
class Targets:
    """One vendor's architectures, as its compiler spells them: sm_90a, compute_80, gfx942."""

    architectures: tuple[str, ...] = ()
    # The variable that named them. A build that was asked for fails rather than go without.
    asked_by: str | None = None
    notices: tuple[str, ...] = ()


def cuda_targets() -> Targets:
    asked = _entries(CUDA_VARIABLE)
    if asked == ["none"]:
        return Targets(notices=(f"No CUDA kernels were compiled, as {CUDA_VARIABLE} is none.",))
    architectures, notices = [], []
    for entry in asked or query_nvidia_gpus("compute_cap"):
        name = entry.removesuffix("+PTX")
        for capability in CUDA_FAMILIES.get(name, name).split():
            match = re.fullmatch(r"(\d+)\.(\d)[af]?", capability)
            if match is None:
                raise BuildError(
                    f"{CUDA_VARIABLE} has the entry {entry!r}. Write compute capabilities, as in "
                    f'{CUDA_VARIABLE}="8.0;9.0", or none.'
                )
            number = int(match[1] + match[2])
            if number < 80:
                notices.append(f"NVIDIA {capability} was skipped: the kernels need 8.0 or later.")
                continue
            architectures.append(HOPPER if number == 90 else f"sm_{number}")
            if name != entry:
                architectures.append(f"compute_{number}")
    # PTX for the oldest serves every later GPU that has no code of its own here.
    if others := [int(name.partition("_")[2]) for name in architectures if name != HOPPER]:
        architectures.append(f"compute_{min(others)}")
    return Targets(_unique(architectures), CUDA_VARIABLE if asked else None, _unique(notices))


def sm80_targets(architectures: tuple[str, ...]) -> tuple[str, ...]:
    """Those that get the sm80 kernels. Hopper has faster ones, so it gets them only on request."""
    on_hopper = os.environ.get(SM80_VARIABLE) == "1"
    return tuple(name for name in architectures if on_hopper or name != HOPPER)


def hip_targets() -> Targets:
    asked = _entries(HIP_VARIABLE)
    if asked == ["none"]:
        return Targets(notices=(f"No HIP kernels were compiled, as {HIP_VARIABLE} is none.",))
    entries = asked or _amd_gpus()
    if entries and os.environ.get("FLASH_ATTENTION_TRITON_AMD_ENABLE", "").upper() == "TRUE":
        reason = "No HIP kernels were compiled, as FLASH_ATTENTION_TRITON_AMD_ENABLE is TRUE."
        return Targets(notices=(reason,))
    architectures, notices = [], []
    for entry in entries:
        name = entry.partition(":")[0]  # code built without features such as xnack+ suits all
        if not name.startswith("gfx"):
            raise BuildError(
                f"{HIP_VARIABLE} has the entry {entry!r}. Write architectures, as in "
                f'{HIP_VARIABLE}="gfx90a;gfx942", or none.'
            )
        if name in hip.ARCHITECTURES:
            architectures.append(name)
        else:
            known = ", ".join(hip.ARCHITECTURES)
            notices.append(f"AMD {name} was skipped and uses Triton: HIP kernels are for {known}.")
    return Targets(_unique(architectures), HIP_VARIABLE if asked else None, _unique(notices))


def query_nvidia_gpus(field: str) -> list[str]:
    """A dotted number from nvidia-smi for each GPU. Empty without a working driver."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return re.findall(r"^\d+(?:\.\d+)+", answer.stdout, re.MULTILINE)


def _amd_gpus() -> list[str]:
    """From the kernel driver, which writes gfx90a as 90010 and a CPU as 0."""
    names = []
    for node in sorted(AMD_TOPOLOGY.glob("*/properties")):
        try:
            match = re.search(r"gfx_target_version (\d+)", node.read_text())
        except OSError:  # a GPU that this container was not given
            continue
        if match and (version := int(match[1])):
            names.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return names


def _entries(variable: str) -> list[str]:
    return re.findall(r"[^;,\s]+", os.environ.get(variable, ""))


def _unique(items: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))
