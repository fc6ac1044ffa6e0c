"""Triton's append gives the bits of the portable one, whatever the indices hold."""

import random
from dataclasses import replace

from serving.calls import assert_same, build, copy_of, problem_of
from stress import draws

from flash_attn.backends import portable_append
from flash_attn.backends.portable_append import Update

INDICES = ("cache_seqlens", "cu_seqlens_q", "block_table", "cache_batch_idx", "cache_leftpad")


def appended(module, call):
    tables = call.get("rotary_cos"), call.get("rotary_sin"), call["rotary_interleaved"]
    update = Update(call["k"], call["v"], *tables, call.get("rotary_positions"))
    problem = problem_of(call)._replace(seqused_k=call["cache_seqlens"])
    return module.append(call["q"], call["k_cache"], call["v_cache"], update, problem)


def test_random_appends(triton_target):
    from flash_attn.backends.triton import _append

    space = draws.Space("triton", (triton_target.dtype,), head_dims=(19, 40, 64), longest=5)
    spoiled = 0
    for seed in range(40):
        rng = random.Random(seed)
        scenario = rng.choice((draws.cache, draws.mixed_cache, draws.drafts))(rng, space).scenario
        if scenario.appended is None or not scenario.lengths:
            continue
        scenario = replace(scenario, fp8="kv", value_dim=None, rotary_dtype=None)
        call = build(scenario, triton_target.device)
        name = rng.choice([name for name in (*INDICES, "rotary_positions") if name in call])
        if seed % 3:
            call[name].view(-1)[rng.randrange(call[name].numel())] = rng.choice((-1, -7, 2**31 - 1))
        other = copy_of(call)
        (q, ends), (their_q, their_ends) = appended(_append, call), appended(portable_append, other)
        assert_same(call, other)
        if name != "cu_seqlens_q" or seed % 3 == 0:  # else attention finds the fault for itself
            assert_same(ends, their_ends)
            if (ends >= 0).all() and (call["cache_seqlens"] >= 0).all():
                assert_same(q, their_q)
        spoiled += bool((ends < 0).any())
    assert spoiled > 3
