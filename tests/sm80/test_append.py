"""The append kernel alone, on FP8 caches that another backend's kernels may attend to."""

from dataclasses import replace

import pytest
import torch
from serving.calls import Scenario, assert_same, build, copy_of, problem_of

from flash_attn.backends import portable_append, selection
from flash_attn.backends.portable_append import Update

NO_QUERIES = Scenario(queries=0, appended=3, kv_heads=2, page_size=5)
SCENARIOS = {
    "codes": replace(NO_QUERIES, fp8="qkv", head_dim=128, value_dim=48),
    "latent": replace(NO_QUERIES, fp8="kv", head_dim=576, value_dim=512, latent=True),
    "latent-codes": replace(NO_QUERIES, fp8="qkv", head_dim=576, value_dim=512, latent=True),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_writes_the_bits_of_the_portable_append(emulated, name):
    call = build(SCENARIOS[name])
    expected, before = copy_of(call), copy_of(call)
    q, update = call["q"], Update(call["k"], call.get("v"), None, None, True)
    problem = problem_of(call)._replace(seqused_k=call["cache_seqlens"])
    portable_append.append(q, expected["k_cache"], expected["v_cache"], update, problem)
    out = torch.empty(*q.shape[:-1], call["v_cache"].shape[-1], dtype=torch.bfloat16)
    backend = selection.load("sm80")
    backend.append_and_attend(q, call["k_cache"], call["v_cache"], update, problem, out, None)
    assert emulated.launches == 1
    assert_same(call, expected)
    assert not torch.equal(*(x["k_cache"].view(torch.uint8) for x in (call, before)))
