"""Sizes that depend on data, and NumPy's numbers, in one compiled graph."""

import numpy
import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.bert_padding import pad_input, unpad_input, unpad_input_for_concatenated_sequences


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def one_graph(function, compiler="aot_eager"):
    return torch.compile(function, backend=compiler, fullgraph=True)


def inputs(device="cpu"):
    options = {"device": device, "dtype": torch.bfloat16, "requires_grad": True}
    return [torch.randn(3, 24, 2, 64, **options) for _ in range(3)]


def mask_of(lengths, device="cpu"):
    return (torch.arange(24) < torch.tensor(lengths)[:, None]).to(device)


def padded(q, k, v, mask, backend=None, unpad=unpad_input):
    q, _, q_starts, q_longest = unpad(q, mask)[:4]
    k, _, k_starts, k_longest = unpad(k, mask)[:4]
    v, indices = unpad(v, mask)[:2]
    out = flash_attn_varlen_func(
        q, k, v, q_starts, k_starts, q_longest, k_longest, causal=True, deterministic=True,
        backend=backend,
    )  # fmt: skip
    return pad_input(out, indices, 3, 24)


def assert_same_with_gradients(found, expected, leaves):
    dout = torch.randn_like(expected)
    results = [(out, *torch.autograd.grad(out, leaves, dout)) for out in (found, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_each_input_is_unpadded_on_its_own(backend, device):
    qkv, compiled = inputs(device), one_graph(padded)
    for step, lengths in enumerate([(24, 9, 17), (1, 0, 0), (0, 0, 0)]):
        mask = mask_of(lengths, device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = compiled(*qkv, mask, backend)
        assert_same_with_gradients(found, padded(*qkv, mask, backend), qkv)


@pytest.mark.slow
def test_inductor_unpads():
    qkv, mask = inputs(), mask_of((24, 9, 17))
    assert_same_with_gradients(one_graph(padded, "inductor")(*qkv, mask), padded(*qkv, mask), qkv)


@pytest.mark.parametrize("strict", [False, True])
def test_unpadding_is_exported(strict):
    class Block(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return padded(q, k, v, mask)

    qkv, mask = [x.detach() for x in inputs()], mask_of((3, 24, 5))
    program = torch.export.export(Block(), (*qkv, mask_of((24, 9, 17))), strict=strict)
    assert torch.equal(program.module()(*qkv, mask), padded(*qkv, mask))


def test_concatenated_sequences():
    qkv, lengths = inputs(), torch.zeros(3, 24, dtype=torch.int64)
    lengths[:, :2] = torch.tensor([[20, 4], [9, 0], [7, 10]])
    compiled, unpad = one_graph(padded), unpad_input_for_concatenated_sequences
    found, expected = (f(*qkv, lengths, unpad=unpad) for f in (compiled, padded))
    assert_same_with_gradients(found, expected, qkv)
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        compiled(*qkv, 2 * lengths, unpad=unpad)


@pytest.mark.parametrize("dim", [0, 1], ids=["sequences", "tokens"])
def test_dense_inputs_are_selected_by_a_mask(dim):
    def attend(q, k, v, ids, keep):
        q, k, v, ids = (x.index_select(dim, (keep != 0).nonzero()[:, 0]) for x in (q, k, v, ids))
        return flash_attn_func(q, k, v, segment_ids=ids)

    qkv, ids = inputs(), torch.randint(2, (3, 24))
    keep = torch.arange(ids.shape[dim]) != 1
    assert_same_with_gradients(one_graph(attend)(*qkv, ids, keep), attend(*qkv, ids, keep), qkv)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_sizes_that_turn_out_unequal_raise(compiler):
    def attend(x, k_mask, v_mask):
        k, _, starts = unpad_input(x, k_mask)[:3]
        return flash_attn_varlen_func(k, k, unpad_input(x, v_mask)[0], starts, starts, 24, 24)

    with pytest.raises(RuntimeError, match=r"u\d+"):
        one_graph(attend, compiler)(inputs()[0].detach(), mask_of((24, 9, 17)), mask_of((2, 9, 17)))


def test_known_sizes_keep_their_message():
    q, k, v = inputs()
    with pytest.raises(ValueError, match="v has shape"):
        torch.compile(flash_attn_func, backend="eager")(q, k, v[:, 1:])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_with_kvcache])
def test_numpy_numbers_are_read_at_every_call(function, compiler):
    qkv, compiled = [x.detach() for x in inputs()], one_graph(function, compiler)
    for scale, cap, left in [(0.3, 2.0, 5), (0.05, 2.0, 5), (0.05, 0.5, 2)]:
        found = compiled(
            *qkv,
            softmax_scale=numpy.float64(scale),
            softcap=numpy.float64(cap),
            window_size=(numpy.int64(left), 0),
        )
        expected = function(*qkv, softmax_scale=scale, softcap=cap, window_size=(left, 0))
        assert torch.equal(found, expected)


def test_a_scale_that_numpy_computes_in_the_graph():
    def attend(q, k, v):
        return flash_attn_func(q, k, v, softmax_scale=2 / numpy.sqrt(q.shape[-1]))

    qkv = inputs()
    assert_same_with_gradients(one_graph(attend)(*qkv), flash_attn_func(*qkv, 0.0, 0.25), qkv)


def test_a_float32_scale_needs_only_a_graph_break():
    qkv, compiled = inputs(), torch.compile(flash_attn_func, backend="eager")
    for scale in (0.25, 0.5):
        assert torch.equal(
            compiled(*qkv, softmax_scale=numpy.float32(scale)), flash_attn_func(*qkv, 0.0, scale)
        )
