"""Markers, and the `backend` and `device` arguments that run a test on every backend here."""

import fcntl
import gc
import os
import sys

import pytest
from conformance.lacking import lacks, lacks_latent, lacks_patterns
from conformance.machine import COMPACT_BYTES, gpu_backends, has_roomy_sm80
from sampling import unsampled

# The other folders test front ends, for which one backend on the CPU is enough.
BACKEND_FOLDERS = ("conformance", "properties", "stress")

# The workers already fill the cores. torch reads this when it is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "fused: too big for aten and tiled, which are left out")
    config.addinivalue_line("markers", "variant: triton, which would compile for it, is left out")
    config.addinivalue_line("markers", "needs(feature): backends that lack it are left out")
    config.addinivalue_line("markers", "compact: sm80 gets only 99 KB of shared memory")
    config.addinivalue_line("markers", "sm90: is deselected on any GPU but a Hopper")
    config.addinivalue_line("markers", "multi_gpu: needs two GPUs, and is deselected without them")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here stays, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report its objects as leaks


@pytest.fixture(autouse=True)
def fresh_plans():
    """Tests change what backends answer, and the order in which they are asked."""
    if selection := sys.modules.get("flash_attn.backends.selection"):
        selection.forget_plans()


@pytest.fixture(autouse=True)
def shared_memory_limit(request):
    if not request.node.get_closest_marker("compact"):
        yield
        return
    from flash_attn.backends.native import nvidia

    nvidia.sm80.module.limit_shared_memory(COMPACT_BYTES)
    yield
    nvidia.sm80.module.limit_shared_memory(0)


@pytest.fixture(autouse=True)
def shared_gpu_memory(request, tmp_path_factory):
    """Processes share the GPU: their large tests take turns, and none keeps a large cache."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    with open(tmp_path_factory.getbasetemp().parent / "large.lock", "w") as lock:
        if request.node.get_closest_marker("large"):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if (torch := sys.modules.get("torch")) and torch.cuda.memory_reserved() > 1 << 30:
            torch.cuda.empty_cache()


def pytest_generate_tests(metafunc):
    """Gives each backend, with its device, to tests that take both and do not set them."""
    marks = list(metafunc.definition.iter_markers("parametrize"))
    if not {"backend", "device"} <= set(metafunc.fixturenames) or any(
        "backend" in mark.args[0] or "device" in mark.args[0] for mark in marks
    ):
        return
    targets = [
        pytest.param(name, "cuda", id=f"{name}-gpu", marks=pytest.mark.gpu)
        for name in gpu_backends() or ("tiled",)
    ]
    if has_roomy_sm80():
        marks = [pytest.mark.gpu, pytest.mark.compact]
        targets.append(pytest.param("sm80", "cuda", id="sm80-compact-gpu", marks=marks))
    if not metafunc.definition.get_closest_marker("gpu"):
        targets.insert(0, pytest.param("tiled", "cpu", id="tiled-cpu"))
        if metafunc.definition.path.parent.name in BACKEND_FOLDERS:
            targets.insert(0, pytest.param("aten", "cpu", id="aten-cpu"))
    metafunc.parametrize(("backend", "device"), targets)


def parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def backend_of(item):
    """None for an emulator's test, which chooses its own."""
    target = parameter(item, "target")
    return target.backend if target else parameter(item, "backend")


def pytest_collection_modifyitems(config, items):
    def runnable(item):
        if item.get_closest_marker("fused") and backend_of(item) in ("aten", "tiled"):
            return False
        if item.get_closest_marker("variant") and backend_of(item) == "triton":
            return False
        lacking = lacks(backend_of(item)) | lacks_patterns(backend_of(item))
        lacking |= lacks_latent(backend_of(item))
        if any(mark.args[0] in lacking for mark in item.iter_markers("needs")):
            return False
        target = parameter(item, "target")
        if item.get_closest_marker("gpu") and target and target.device == "cpu":
            return False
        if item.get_closest_marker("sm90"):
            return "sm90" in gpu_backends()
        if item.get_closest_marker("multi_gpu"):
            import torch

            return torch.cuda.device_count() > 1
        return not item.get_closest_marker("gpu") or bool(gpu_backends())

    def keep(wanted):
        config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
        items[:] = filter(wanted, items)

    keep(runnable)
    for item in unsampled(items, backend_of):
        item.add_marker("slow")
    # Whoever chooses tests gets all that were chosen.
    if not (config.option.file_or_dir or config.option.markexpr or config.option.keyword):
        keep(lambda item: not item.get_closest_marker("slow"))
