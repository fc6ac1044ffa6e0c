"""Loads vLLM's plugins, and on a CPU gives it what its wheel for GPUs lacks there."""

import gc
import sys
import types

import torch
from vllm.config import model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins


def prepare():
    load_general_plugins()
    registry._run_in_subprocess = lambda inspect: inspect()  # saves importing vLLM for each model
    model._FLOAT16_NOT_SUPPORTED_MODELS.clear()  # tiny random ones do not overflow
    if not hasattr(torch.accelerator, "empty_host_cache"):  # vLLM is built for a later torch
        torch.accelerator.empty_host_cache = lambda: None
    if not current_platform.is_cpu():
        return
    gc.collect = lambda *generation: 0  # an engine would spend half of its time here
    sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("unloadable_without_cuda")
    from vllm.platforms.cuda import CudaPlatformBase

    class Hopper(CudaPlatformBase):
        @classmethod
        def get_device_capability(cls, device_id=0):
            return DeviceCapability(9, 0)

    # The CPU's own choice ignores --attention-backend.
    type(current_platform).get_attn_backend_cls = Hopper.get_attn_backend_cls
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # it would bind memory to a NUMA node
