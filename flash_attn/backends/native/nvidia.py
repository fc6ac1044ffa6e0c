"""The sm90 and sm80 backends, which share a module and its decode and append kernels."""

from __future__ import annotations

import torch

from flash_attn._core import trials
from flash_attn._core.capabilities import Needs
from flash_attn.backends.native.backend import NativeBackend
from flash_attn.backends.native.self_check import SelfCheck


def _capability(device: torch.device) -> tuple[int, int]:
    """(0, 0) for anything but an NVIDIA GPU."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)


class Sm90Backend(NativeBackend):
    def device_refusal(self, device: torch.device) -> str | None:
        if _capability(device) == (9, 0):
            return None
        return f"it needs a GPU of compute capability 9.0, which {device} is not"


class Sm80Backend(NativeBackend):
    def __init__(self, name: str, vendor: str) -> None:
        super().__init__(name, vendor)
        self._self_check = SelfCheck(self, trials.SM80_ONLY + trials.SM80_IN_TORCH)

    def device_refusal(self, device: torch.device) -> str | None:
        if _capability(device) >= (8, 0):
            return None
        return f"it needs an NVIDIA GPU from Ampere on, which {device} is not"

    def build_refusal(self, device: torch.device) -> str | None:
        if self.module.can_run(self.name, device.index or 0):
            return None
        major, minor = _capability(device)
        request = " FLASH_ATTN_SM80_ON_HOPPER=1" if major == 9 else ""
        return (
            f"this installation has no sm80 kernels for {device}; "
            f"reinstall with `TORCH_CUDA_ARCH_LIST={major}.{minor}{request} pip install .`"
        )

    def distrust(self, device: torch.device, needs: Needs) -> str | None:
        """The kernels have run only on a Hopper, which is not what they are chosen for."""
        return self._self_check.fault(device, needs)


sm90 = Sm90Backend("sm90", "cuda")
sm80 = Sm80Backend("sm80", "cuda")
