"""The cache function's signature, and what it says to bad arguments."""

import inspect

import pytest
import torch

from flash_attn import flash_attn_with_kvcache

from .calls import Scenario, assert_same, build, check, copy_of

SCENARIO = Scenario("", (5, 9), appended=2, rotary_dim=16)
FLASH_ATTENTION_2 = (
    "(q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
    "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False)"
)


def zeros(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def integers(*shape):
    return zeros(*shape, dtype=torch.int32)


def caches(*shape):
    return {"k_cache": zeros(*shape), "v_cache": zeros(*shape)}


def tree(*shape):
    return zeros(*shape, dtype=torch.bool)


PACKED = {"q": zeros(5, 4, 64), "k": zeros(5, 1, 64), "v": zeros(5, 1, 64)}
PACKED["cu_seqlens_q"] = torch.tensor([0, 1, 5])
DRAFTS = {"q": zeros(2, 2, 4, 64), "rotary_positions": integers(2, 2)}
NO_TABLES = {"rotary_cos": None, "rotary_sin": None}

BAD_ARGUMENTS = [
    ({"q": None}, TypeError, "q must be a torch.Tensor"),
    ({"q": zeros(2, 4, 64)}, ValueError, r"q must have shape .* not \(2, 4, 64\)"),
    ({"q": zeros(2, 1, 4, 32)}, ValueError, "head size 64, but q has 32"),
    ({"q": zeros(2, 1, 4, 64).half()}, TypeError, "q is torch.float16, but must have the cache's"),
    ({"v_cache": zeros(4, 15, 1, 64)}, ValueError, "k_cache and v_cache must have one shape"),
    ({"v_cache": zeros(4, 16, 1, 64).float()}, TypeError, "not torch.bfloat16 and torch.float32"),
    ({"v_cache": zeros(4, 16, 1, 64, device="meta")}, ValueError, "v_cache is on meta"),
    ({"v_cache": zeros(1, 16, 1, 64).expand(4, -1, -1, -1)}, ValueError, "v_cache is an expanded"),
    (caches(1, 16, 1, 64), ValueError, "1 rows, fewer than q's batch of 2"),
    (caches(2, 1, 1, 64), ValueError, "k has 2 tokens, but the cache holds only 1"),
    (caches(0, 4, 1, 64) | {"block_table": integers(2, 4)}, ValueError, "no rows or pages"),
    (caches(4, 0, 1, 64) | {"block_table": integers(2, 4)}, ValueError, "a page needs a slot"),
    ({"v": None}, ValueError, "k and v must be given together"),
    ({"v": zeros(2, 3, 1, 64)}, ValueError, r"v must have shape .* \(2, 2, 1, 64\)"),
    ({"k": zeros(2, 2, 1, 64).float()}, TypeError, "k is torch.float32"),
    ({"k": None, "v": None}, ValueError, "rotary_cos and rotary_sin need new k and v"),
    ({"rotary_sin": None}, ValueError, "rotary_cos and rotary_sin must be given together"),
    ({"rotary_cos": zeros(17, 33)}, ValueError, "2 to 64 rotated channels"),
    ({"rotary_sin": zeros(16, 8)}, ValueError, "rotary_sin must have shape"),
    ({"rotary_sin": zeros(17, 8).half()}, TypeError, "rotary_cos and rotary_sin must both be"),
    ({"rotary_interleaved": "no"}, TypeError, "rotary_interleaved must be True or False"),
    ({"cache_seqlens": None}, ValueError, "appending k and v needs cache_seqlens"),
    ({"cache_seqlens": 15}, ValueError, "cache_seqlens is 15, but must be from 0 to 14"),
    ({"cache_seqlens": [5, 9]}, TypeError, "cache_seqlens must be an integer or a tensor"),
    ({"cache_seqlens": integers(3)}, ValueError, r"cache_seqlens must have shape \(batch,\)"),
    ({"cache_seqlens": zeros(2)}, TypeError, "cache_seqlens must be int32 or int64"),
    ({"cache_leftpad": integers(2, 1)}, ValueError, "cache_leftpad must have shape"),
    ({"block_table": integers(3, 1)}, ValueError, "block_table must have shape"),
    ({"block_table": integers(2, 1), "cache_batch_idx": integers(2)}, ValueError, "exclude each"),
    ({"num_splits": -1}, ValueError, "num_splits must be from 1 to 128"),
    ({"num_splits": 2.0}, TypeError, "num_splits must be an integer"),
    ({"cu_seqlens_q": integers(3)}, ValueError, r"\(tokens, heads, head size\) with cu_seqlens_q"),
    (PACKED | {"cu_seqlens_q": [0, 1, 5]}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
    (
        PACKED | {"cu_seqlens_q": integers(0)},
        ValueError,
        r"cu_seqlens_q must have shape \(batch \+",
    ),
    (PACKED | {"cu_seqlens_q": integers(4)}, ValueError, r"cache_seqlens must have shape .*\(3,\)"),
    (PACKED | {"k": zeros(4, 1, 64)}, ValueError, r"k must have shape \(q's tokens.* \(5, 1, 64\)"),
    (PACKED | {"cache_seqlens": 17}, ValueError, "cache_seqlens is 17, but must be from 0 to 16"),
    (PACKED | {"tree_mask": tree(5, 5)}, ValueError, "tree_mask and cu_seqlens_q exclude each"),
    (PACKED | {"rotary_positions": integers(1, 5)}, ValueError, r"must have shape \(tokens,\)"),
    ({"rotary_positions": integers(2, 2)}, ValueError, "as many queries as new keys"),
    (DRAFTS | {"rotary_positions": integers(2)}, ValueError, "rotary_positions must have shape"),
    (DRAFTS | {"rotary_positions": zeros(2, 2)}, TypeError, "rotary_positions must be int32"),
    (DRAFTS | NO_TABLES, ValueError, "rotary_positions needs rotary_cos and rotary_sin"),
    (DRAFTS | NO_TABLES | {"k": None, "v": None}, ValueError, "rotary_positions needs new k"),
    ({"tree_mask": zeros(1, 1)}, TypeError, "tree_mask must be bool"),
    (DRAFTS | {"tree_mask": tree(1, 1)}, ValueError, r"tree_mask must have shape .* not \(1, 1\)"),
    (DRAFTS | {"tree_mask": tree(3, 2, 2)}, ValueError, "tree_mask must have shape"),
    ({"q": zeros(2, 65, 4, 64), "tree_mask": tree(65, 65)}, ValueError, "takes up to 64 queries"),
    ({"tree_mask": tree(1, 1), "backend": "aten"}, ValueError, "it takes no tree_mask"),
    ({"softcap": -1.0}, ValueError, "softcap must be"),
    ({"learnable_sink": zeros(3)}, ValueError, "learnable_sink must have shape"),
    ({"backend": "fast"}, ValueError, "must be one of"),
    ({"backend": "sm90"}, ValueError, "'sm90' was forced but cannot take"),
]


def test_positional_arguments_are_flash_attention_2s():
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    positional = [x.replace(annotation=x.empty) for x in parameters if x.kind != x.KEYWORD_ONLY]
    assert str(inspect.Signature(positional)) == FLASH_ATTENTION_2


@pytest.mark.parametrize(("changes", "error", "message"), BAD_ARGUMENTS)
def test_bad_argument_raises_before_any_write(changes, error, message):
    call = build(SCENARIO) | changes
    before = call["k_cache"].clone()
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**call)
    assert_same(call["k_cache"], before)


def test_autocast_appends_to_the_callers_cache():
    call = build(SCENARIO, dtype=torch.float16)
    expected = copy_of(call)
    with torch.autocast("cpu", torch.bfloat16):
        out = flash_attn_with_kvcache(**call | {name: call[name].float() for name in "qkv"})
    assert_same(out, check(expected)[0])
    assert_same(call, expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("tracked", ["q", "k"])
def test_runs_with_gradients_on_but_backward_raises(tracked, compiled):
    torch.compiler.reset()
    call = build(SCENARIO)
    expected = check(copy_of(call))[0]
    call[tracked].requires_grad_()
    function = torch.compile(
        flash_attn_with_kvcache, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    out = function(**call)
    assert_same(out, expected)
    assert not call["k_cache"].requires_grad
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache has no backward"):
        out.sum().backward()


def test_an_append_tells_autograd_that_the_cache_changed(target):
    call = build(SCENARIO, target.device, target.dtype)
    loss = (call["v_cache"] * torch.ones_like(call["v_cache"], requires_grad=True)).sum()
    flash_attn_with_kvcache(**call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_mode_is_refused_before_the_cache_is_written():
    call = build(Scenario(appended=1))
    before, q = call["k_cache"].clone(), call.pop("q")
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda q: flash_attn_with_kvcache(q, **call), (q,), (torch.ones_like(q),))
    torch.testing.assert_close(call["k_cache"], before, rtol=0, atol=0, equal_nan=True)
