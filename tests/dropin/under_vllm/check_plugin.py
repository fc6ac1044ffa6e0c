"""Registration and selection, through vLLM's own loader, registry and choice for NVIDIA GPUs."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import vllm.plugins
from vllm.config import AttentionConfig, CacheConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.platforms import current_platform
from vllm.v1.attention.backends import fa_utils, registry
from vllm.v1.attention.ops.vit_attn_wrappers import flash_attn_maxseqlen_wrapper
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend

import flash_attn
from dropin.test_released_clients import misfit, uses_in
from dropin.under_vllm import machine
from flash_attn._problem import Problem
from flash_attn._verify import oracle
from flash_attn.integrations.vllm import BACKEND

machine.prepare()
CUSTOM = registry.AttentionBackendEnum.CUSTOM
PLAIN = AttentionSelectorConfig(64, torch.bfloat16, "auto", None)


def load_plugins():
    vllm.plugins.plugins_loaded = False
    vllm.plugins.load_general_plugins()


@pytest.fixture
def unregistered():
    CUSTOM.clear_override()
    yield
    registry.register_backend(CUSTOM, BACKEND)


def test_the_plugin_takes_custom_and_nothing_else(unregistered, caplog):
    default = current_platform.get_attn_backend_cls(None, PLAIN)
    load_plugins()
    load_plugins()
    assert registry._ATTN_OVERRIDES == {CUSTOM: BACKEND} and "CUSTOM" not in caplog.text
    assert current_platform.get_attn_backend_cls(None, PLAIN) == default != BACKEND


def test_another_custom_backend_stays_and_is_named(unregistered, caplog):
    registry.register_backend(CUSTOM, "other.Backend")
    load_plugins()
    assert CUSTOM.get_path() == "other.Backend" and "stays other.Backend" in caplog.text


def test_vllm_plugins_turns_it_off(unregistered, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    load_plugins()
    assert not CUSTOM.is_overridden()


def test_a_spawned_process_gets_the_choice_and_loads_no_backend():
    program = f"""
import pickle, sys, vllm.plugins
choice = pickle.load(sys.stdin.buffer)
vllm.plugins.load_general_plugins()
assert choice.get_path() == "{BACKEND}" and "{BACKEND.rpartition(".")[0]}" not in sys.modules
"""
    choice = pickle.dumps(AttentionConfig(backend="CUSTOM").backend)
    subprocess.run([sys.executable, "-c", program], input=choice, check=True)


def test_the_command_lines_name_selects_it():
    config = VllmConfig(
        attention_config=AttentionConfig(backend="CUSTOM", use_non_causal=True),
        cache_config=CacheConfig(block_size=48),
    )
    needs = {"has_sink": True, "has_sliding_window": True, "use_per_head_quant_scales": True}
    with set_current_vllm_config(config):
        assert get_attn_backend(80, torch.float16, "fp8", **needs) is CUSTOM.get_class()


@pytest.mark.parametrize(
    ("need", "reason"),
    [
        ({"use_mla": True}, "MLA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"block_size": 24}, "block_size"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "not the model's dtype"),
    ],
)
def test_vllm_refuses_what_is_not_declared(need, reason):
    with pytest.raises(ValueError, match=f"Reason: .*{reason}"):
        current_platform.get_attn_backend_cls(CUSTOM, PLAIN._replace(**need))


def test_an_older_vllm_is_refused_once_it_chooses_the_backend(monkeypatch):
    monkeypatch.delitem(sys.modules, CUSTOM.get_class().__module__)
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 26, 0))
    with pytest.raises(ValueError, match=r"needs vLLM 0\.36"):
        current_platform.get_attn_backend_cls(CUSTOM, PLAIN)


def test_the_fp8_of_an_mi300_is_refused(monkeypatch):
    monkeypatch.setattr(current_platform, "fp8_dtype", lambda: torch.float8_e4m3fnuz)
    with pytest.raises(ValueError, match="float8_e4m3fnuz"):
        current_platform.get_attn_backend_cls(CUSTOM, PLAIN._replace(kv_cache_dtype="fp8"))


def test_vllm_finds_every_name_that_it_imports_but_flash_attention_4s():
    found = uses_in(Path(vllm.__file__).parent)
    found = [use for use in found if not use[0].startswith("flash_attn.cute.")]
    assert "flash_attn.flash_attn_varlen_func" in dict(found)
    assert {misfit(*use) for use in found} == {None}


@pytest.mark.parametrize("neox", [True, False])
def test_vllms_rotary_for_amd_runs_on_ours(neox, monkeypatch):
    with set_current_vllm_config(VllmConfig()), monkeypatch.context() as patch:
        patch.setattr(current_platform, "is_cpu", lambda: False)
        rotary = ApplyRotaryEmb(is_neox_style=neox)
    assert rotary.apply_rotary_emb_flash_attn.__module__.startswith("flash_attn.")
    x, angles = torch.randn(9, 4, 32), torch.randn(9, 16)
    arguments = x, angles.cos(), angles.sin()
    torch.testing.assert_close(rotary.forward_hip(*arguments), rotary.forward_native(*arguments))


def test_vllms_vision_attention_for_amd_runs_on_ours(monkeypatch):
    ours = flash_attn.flash_attn_varlen_func
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", ours, raising=False)
    monkeypatch.setattr(current_platform, "is_rocm", lambda: True)
    q, k, v = torch.randn(3, 2, 30, 4, 32)
    out = flash_attn_maxseqlen_wrapper(q, k, v, 2, False, None, 0.2)
    oracle.verify(oracle.Results(out), q, k, v, Problem(0.2))
