"""Which GPUs the AMD kernels run on. Internal."""

from __future__ import annotations

from typing import Any

from flash_attn._core import amd, trials
from flash_attn._core.capabilities import Needs
from flash_attn.jax._backends.fused import local_devices
from flash_attn.jax._backends.self_check import SelfCheckingBackend


def _architecture(device: Any) -> str:
    return str(getattr(device, "compute_capability", "")).partition(":")[0]


class HipBackend(SelfCheckingBackend):
    own_trials = trials.HIP_ONLY

    def device_refusal(self, device: Any) -> str | None:
        if (architecture := _architecture(device)) in self.module.architectures():
            return None
        return f"this installation has no kernels for {architecture}"

    def distrust(self, needs: Needs) -> str | None:
        """JAX asks this of a forced backend too."""
        reasons = (amd.size_refusal(_architecture(x), needs) for x in local_devices(self.platform))
        return next(filter(None, reasons), None) or super().distrust(needs)
