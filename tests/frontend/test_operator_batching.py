"""The operators' rule for `torch.vmap`, at the edges of what `torch.library` may hand it."""

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_with_kvcache


def test_an_empty_mapped_axis_gives_empty_results_and_zero_gradients():
    queries = torch.randn(0, 1, 5, 2, 8)
    masks = torch.ones(0, 1, 1, 5, 7, dtype=torch.bool)
    kv = torch.randn(1, 7, 1, 8, requires_grad=True)

    def attend(q, mask):
        return flash_attn_func(q, kv, kv, bias=mask, return_lse=True)

    out, lse = torch.vmap(attend)(queries, masks)
    assert (out.shape, lse.shape) == (queries.shape, (0, 1, 2, 5))
    assert torch.autograd.grad(out.sum(), kv)[0].equal(torch.zeros_like(kv))


def test_a_mapped_backward_through_a_cache_is_refused_by_name():
    q, cache = torch.randn(2, 1, 2, 8, requires_grad=True), torch.randn(2, 4, 2, 8)
    out = flash_attn_with_kvcache(q, cache, cache)
    with pytest.raises(NotImplementedError, match="has no backward"):
        torch.vmap(lambda dout: torch.autograd.grad(out, q, dout))(torch.randn(3, *out.shape))
