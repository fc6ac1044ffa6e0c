"""`seqused_q` and `seqused_k` in each function that takes them. Conformance has their cases."""

import pytest
import torch

import flash_attn
from flash_attn._verify import cases, oracle

CASE = cases.Case("used", (9, 20, 5), q_used=(4, 20, 0), k_used=(9, 7, 3), causal=True, head_dim=8)


def varlen(q, k, v, starts, **options):
    return flash_attn.flash_attn_varlen_func(q, k, v, starts, starts, 20, 20, **options)


def kvpacked(q, k, v, starts, **options):
    kv = torch.stack([k, v], 1)
    return flash_attn.flash_attn_varlen_kvpacked_func(q, kv, starts, starts, 20, 20, **options)


def qkvpacked(q, k, v, starts, **options):
    qkv = torch.stack([q, k, v], 1)
    return flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts, 20, **options)


@pytest.mark.parametrize(
    ("function", "compiled"), [(varlen, True), (kvpacked, False), (qkvpacked, False)]
)
def test_unused_rows_give_zeros_and_get_zero_gradients(function, compiled):
    torch.compiler.reset()
    function = torch.compile(function, fullgraph=True, backend="aot_eager", disable=not compiled)

    def call(case, inputs, _):
        options = cases.keywords(case, inputs.problem)
        return function(*inputs[:3], inputs.problem.cu_seqlens_q, **options)

    results, inputs = cases.run_public(CASE, cases.build(CASE), call=call)
    oracle.verify(results, *inputs)
    unused_q, unused_k = inputs.q.isnan(), inputs.k.isnan()
    assert not results.out[unused_q].any() and not results.dq[unused_q].any()
    assert not results.dk[unused_k].any() and not results.dv[unused_k].any()


def test_seqused_k_overrides_the_offsets_of_a_paged_call():
    q, (k, v) = torch.randn(5, 2, 8), torch.randn(2, 4, 4, 2, 8)
    starts, table = torch.tensor([0, 2, 5]), torch.tensor([[2, 0], [1, 3]])

    def attend(k_starts, **used):
        return flash_attn.flash_attn_varlen_func(
            q, k, v, starts, k_starts, 3, 8, block_table=table, **used
        )

    expected = attend(torch.tensor([0, 7, 10]))
    for k_starts in (None, starts):
        assert torch.equal(attend(k_starts, seqused_k=torch.tensor([7, 3])), expected)
    with pytest.raises(TypeError, match="cu_seqlens_k may be None only with both"):
        attend(None)


@pytest.mark.parametrize("name", ["seqused_q", "seqused_k"])
def test_a_used_length_beyond_its_sequence_is_named(name):
    q, starts = torch.randn(5, 2, 8), torch.tensor([0, 2, 5])
    with pytest.raises(ValueError, match=rf"{name}\[0\] is 3, but must be from 0 to 2"):
        varlen(q, q, q, starts, **{name: torch.tensor([3, 3])})
