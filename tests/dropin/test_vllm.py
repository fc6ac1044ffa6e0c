"""Downloads vLLM, and runs `under_vllm/` in another process, since importing it patches torch."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dropin.support import DEVICES
from dropin.test_released_clients import install

# vLLM, and those of its requirements that an engine imports and the `test` extra lacks.
RELEASES = {
    "vllm": "0.36.0",
    "blake3": "1.0.12",
    "cachetools": "8.0.5",
    "cbor2": "6.4.0",
    "cloudpickle": "3.1.3",
    "compressed-tensors": "0.20.1",
    "fastapi": "0.136.3",
    "llguidance": "1.7.6",
    "loguru": "0.8.0",
    "msgspec": "0.23.0",
    "openai": "3.77.0",
    "oss-harmony": "0.0.12",
    "partial-json-parser": "0.2.1.1.post7",
    "py-cpuinfo": "9.0.0",
    "pybase64": "1.6.0",
    "pyzmq": "27.3.0",
    "sniffio": "1.3.1",
    "starlette": "1.11.2",
    "xgrammar": "0.2.9",
}
ALONE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
# vLLM's model runner is written in Triton, which it keeps without a GPU only if none is visible.
ON_THE_CPU = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install(tmp_path_factory.mktemp("vllm"), RELEASES)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_backend_under_vllm(site, device, tmp_path):
    files = sorted((Path(__file__).parent / "under_vllm").glob("check_*.py"))
    marks = "not gpu" if device == "cpu" else "gpu"
    path = os.pathsep.join([str(site), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    environment = os.environ | ALONE | (ON_THE_CPU if device == "cpu" else {})
    environment |= {"PYTHONPATH": path, "PYTEST_ADDOPTS": "", "VLLM_CACHE_ROOT": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", "-m", marks, *files]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    assert "skipped" not in run.stdout.splitlines()[-1]


@pytest.mark.parametrize("vllm", ["None", "types.ModuleType('vllm')"], ids=["absent", "too old"])
def test_without_a_registry_the_plugin_does_and_imports_nothing(vllm):
    (plugin,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="flash_attn")
    program = f"""
import pkgutil, sys, types
sys.modules["vllm"] = {vllm}
pkgutil.resolve_name("{plugin.value}")()
assert "torch" not in sys.modules
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
