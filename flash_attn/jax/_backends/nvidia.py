"""Which GPUs the NVIDIA kernels run on. Internal."""

from __future__ import annotations

from typing import Any

from flash_attn._core import trials
from flash_attn.jax._backends.fused import FusedBackend
from flash_attn.jax._backends.self_check import SelfCheckingBackend


def is_hopper(device: Any) -> bool:
    return bool(device.compute_capability == "9.0")


class Sm90Backend(FusedBackend):
    def device_refusal(self, device: Any) -> str | None:
        if is_hopper(device):
            return None
        return f"it needs compute capability 9.0, not {device.compute_capability}"


class Sm80Backend(SelfCheckingBackend):
    own_trials = trials.SM80_ONLY

    def device_refusal(self, device: Any) -> str | None:
        if self.module.can_run(self.name, device.local_hardware_id or 0):
            return None
        return f"it was not built for compute capability {device.compute_capability}"
