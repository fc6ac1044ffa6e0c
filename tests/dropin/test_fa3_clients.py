"""Other libraries' own FlashAttention-3 routes. test_released_clients.py has xformers'."""

from importlib.metadata import packages_distributions

import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.utils import import_utils as diffusers_imports
from torch.nn.attention import _fa3 as torch_route
from transformers.utils import import_utils

from dropin.models import check_against_eager
from dropin.support import DEVICES, assert_as_accurate, our_kernels, randn, working_dtype
from dropin.test_diffusers_unchanged import flux_results
from flash_attn._problem import Problem
from flash_attn._verify import oracle

NAME = "flash_attention_3"

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(scope="module")
def fresh_distributions(fa3):
    """transformers lists them once: 5.17 on import, and later releases on first use."""
    if not hasattr(import_utils, "_package_distribution_mapping"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", packages_distributions())
            yield
        return
    import_utils._package_distribution_mapping.cache_clear()
    yield
    import_utils._package_distribution_mapping.cache_clear()


@pytest.fixture
def transformers_route(fresh_distributions, device, monkeypatch):
    """transformers refuses this route without a GPU. Its checks of the package stay in force."""
    check = import_utils.is_flash_attn_3_available
    if device == "cpu":
        monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    check.cache_clear()
    assert check()
    yield
    check.cache_clear()
    import_utils.is_flash_attn_2_available.cache_clear()


@pytest.mark.parametrize(
    ("kind", "layout"), [("llama", "full"), ("gemma2", "left"), ("gemma2", "packed")]
)
def test_transformers_matches_eager(transformers_route, kind, layout, device):
    check_against_eager(kind, NAME, layout, device)


@pytest.fixture
def diffusers_route(fa3, monkeypatch):
    """diffusers looked for the package when it was imported, so this repeats what it did."""
    found, _ = diffusers_imports._is_package_available("flash_attn_3")
    monkeypatch.setattr(attention_dispatch, "_CAN_USE_FLASH_ATTN_3", found)
    monkeypatch.setattr(attention_dispatch, "flash_attn_3_func", fa3.flash_attn_func)
    monkeypatch.setattr(attention_dispatch, "flash_attn_3_varlen_func", fa3.flash_attn_varlen_func)
    operator = attention_dispatch._wrapped_flash_attn_3
    if "cpu" not in operator._backend_fns:
        operator.register_kernel("cpu", operator._init_fn)


def test_diffusers_varlen_trains_as_native(diffusers_route, device):
    dtype = working_dtype(device)
    with our_kernels(device, 2, 2):
        found = flux_results("_flash_varlen_3", device, dtype)
    peer, exact = (flux_results("_native_math", device, x) for x in (dtype, torch.float32))
    assert_as_accurate(found, peer, exact)


def test_diffusers_infers_as_native(diffusers_route, device, monkeypatch):
    # The operator that diffusers wraps around this route has no backward.
    monkeypatch.setattr(torch.autograd, "grad", lambda out, leaves, *_, **__: leaves)
    dtype = working_dtype(device)
    with our_kernels(device, 2):
        found = flux_results("_flash_3", device, dtype)
    peer, exact = (flux_results("_native_math", device, x) for x in (dtype, torch.float32))
    assert_as_accurate(*({"out": results["out"]} for results in (found, peer, exact)))


def test_pytorchs_own_route_matches_the_oracle(fa3, device):
    """What `activate_flash_attention_impl("FA3")` runs once it has found a Hopper."""
    torch_route._fa3_import_module("flash_attn_interface")
    q, k, v, dout = randn(4, 2, 30, 2, 32, device=device)
    options = None, None, 30, 30, 0.3, True, 9, -1
    with our_kernels(device, 1, 1):
        out, lse = torch_route._fa3_run_forward(q, k, v, *options, None)
        gradients = torch_route._fa3_run_backward(dout, q, k, v, out, lse, *options)
    oracle.verify(oracle.Results(out, lse, *gradients), q, k, v, Problem(0.3, -9, 0), dout)
