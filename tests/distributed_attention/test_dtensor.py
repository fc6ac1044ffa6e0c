"""The functions on DTensors give what they give on whole tensors, and move nothing needlessly."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import flash_attn
from distributed_attention.workers import mesh

R, BATCH, ROWS, HEADS = Replicate(), Shard(0), Shard(1), Shard(2)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def spread(tensor, placements):
    """On a mesh of 2 x 2, or of 1 x 4 if there is one placement."""
    grid = mesh(2, 2) if len(placements) == 2 else mesh(1, 4)["ulysses"]
    return distribute_tensor(tensor.clone(), grid, placements, src_data_rank=None)


def compare(function, tensors, placements, result, moves=False, compiler=None):
    """`result` has the placements of `out`. Tensors without placements stay plain."""
    whole = {name: x.clone() for name, x in tensors.items()}
    parts = whole | {name: spread(whole[name], each) for name, each in placements.items()}
    learned = [name for name in placements if tensors[name].is_floating_point()]
    outcomes = []
    for operands in (whole, parts):
        leaves = [operands[name].requires_grad_() for name in learned]
        run = function
        if compiler and operands is parts:
            torch.compiler.reset()
            run = torch.compile(function, backend=compiler, fullgraph=True)
        torch.manual_seed(1)
        out, lse = run(**operands)
        gradients = torch.autograd.grad((out, lse), leaves, (out.detach(), lse.detach()))
        outcomes.append([out, lse, *gradients])
    assert outcomes[1][0].placements == tuple(result)
    torch.testing.assert_close([x.full_tensor() for x in outcomes[1]], outcomes[0])
    with CommDebugMode() as traffic:
        out, lse = function(
            **{name: x if name in "qkv" else x.detach() for name, x in parts.items()}
        )
        torch.autograd.grad(out, parts["q"], out.detach())
    assert (traffic.get_total_counts() > 0) == moves


def dense(placements, kv_placements, heads, kv_heads, batch, result, moves, compiler=None):
    torch.manual_seed(0)
    tensors = {"q": normal(batch, 12, heads, 8)}
    tensors |= {"k": normal(batch, 20, kv_heads, 8), "v": normal(batch, 20, kv_heads, 4)}

    def attend(q, k, v):
        return flash_attn.flash_attn_func(q, k, v, causal=True, return_lse=True)

    layout = {"q": placements, "k": kv_placements, "v": kv_placements}
    compare(attend, tensors, layout, result, moves, compiler)


LAYOUTS = {
    "heads": ([HEADS], [HEADS], 8, 4, 2, [HEADS], False),
    "batch": ([BATCH], [BATCH], 2, 1, 4, [BATCH], False),
    "both": ([BATCH, HEADS], [BATCH, HEADS], 4, 2, 2, [BATCH, HEADS], False),
    "heads-twice": ([HEADS, HEADS], [HEADS, HEADS], 4, 4, 1, [HEADS, HEADS], False),
    "replicated": ([R], [R], 4, 4, 4, [R], False),
    "uneven-heads": ([HEADS], [HEADS], 7, 7, 1, [HEADS], False),
    "uneven-batch": ([BATCH, R], [BATCH, R], 2, 2, 3, [BATCH, R], False),
    "one-key-head": ([HEADS], [R], 4, 1, 2, [HEADS], False),
    "whole-keys": ([HEADS], [R], 8, 4, 2, [HEADS], False),
    "groups-cut": ([R, HEADS], [R, HEADS], 6, 3, 2, [R, R], True),
    "too-few-key-heads": ([HEADS], [R], 8, 2, 2, [R], True),
    "a-rank-without-heads": ([HEADS], [HEADS], 3, 3, 2, [R], True),
    "tokens": ([ROWS, HEADS], [ROWS, HEADS], 2, 2, 2, [R, HEADS], True),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(workers, name):
    workers.run(dense, *LAYOUTS[name])


@pytest.mark.slow
def test_compiled(workers):
    workers.run(dense, *LAYOUTS["both"], "aot_eager")


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (torch.nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (4, 8)) for each in (self.q, self.k, self.v))
        return self.o(flash_attn.flash_attn_func(q, k, v, causal=True).flatten(2))


def tensor_parallel():
    torch.manual_seed(0)
    layer, x = Layer().double(), normal(2, 9, 32).requires_grad_()
    expected = layer(x), *torch.autograd.grad(layer(x).square().sum(), (x, layer.k.weight))
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    parallelize_module(layer, mesh(1, 4)["ulysses"], plan | {"o": RowwiseParallel()})
    dx, dweight = torch.autograd.grad(layer(x).square().sum(), (x, layer.k.weight))
    torch.testing.assert_close((layer(x), dx, dweight.full_tensor()), expected)


def test_a_tensor_parallel_layer(workers):
    workers.run(tensor_parallel)


def with_options(bias_shape, compiler):
    torch.manual_seed(0)
    tensors = {"q": normal(3, 9, 4, 8), "k": normal(3, 9, 2, 8), "v": normal(3, 9, 2, 8)}
    tensors |= {"bias": normal(*bias_shape), "learnable_sink": normal(4)}
    tensors |= {"alibi_slopes": torch.rand(3, 4), "segment_ids": torch.randint(2, (3, 9))}

    def attend(**operands):
        return flash_attn.flash_attn_func(**operands, dropout_p=0.3, softcap=3.0, return_lse=True)

    layout = dict.fromkeys("qkv", (BATCH, HEADS)) | {"bias": [R, R], "learnable_sink": [R, BATCH]}
    compare(attend, tensors, layout, [BATCH, HEADS], compiler=compiler)


@pytest.mark.parametrize(
    ("bias_shape", "compiler"), [((9, 9), None), ((3, 4, 9, 9), None), ((4, 1, 9), "aot_eager")]
)
def test_every_option_and_the_same_dropout_mask(workers, bias_shape, compiler):
    workers.run(with_options, bias_shape, compiler)


def with_masks():
    torch.manual_seed(0)
    tensors = {"q": normal(3, 9, 4, 8), "k": normal(3, 9, 2, 8), "v": normal(3, 9, 2, 8)}
    by_intervals = flash_attn.masks.from_intervals(*torch.randint(9, (2, 3, 4, 9, 2)), 9)
    for mask in (by_intervals, flash_attn.masks.from_dense(by_intervals.to_dense()[:1])):

        def attend(q, k, v, mask=mask):
            options = {"mask": mask, "attention_chunk": 6, "learnable_sink": torch.zeros(4)}
            return flash_attn.flash_attn_func(q, k, v, **options, return_lse=True)

        compare(attend, tensors, dict.fromkeys("qkv", (BATCH, HEADS)), [BATCH, HEADS])


def test_masks_follow_the_batch_and_the_heads(workers):
    workers.run(with_masks)


def dropped_with_own_seeds():
    torch.manual_seed(0)
    x = spread(normal(1, 16, 2, 8), [R, HEADS])
    torch.manual_seed(dist.get_rank())
    out, _, signed = flash_attn.flash_attn_func(x, x, x, 0.5, return_attn_probs=True)
    assert signed.shape == (1, 2, 128, 128) and signed.placements == (R, Shard(1))
    return out.to_local().tolist()


def test_replicas_drop_alike(workers):
    first, second, *replicas = workers.run(dropped_with_own_seeds)
    assert [first, second] == replicas


def packed():
    torch.manual_seed(0)
    starts = torch.tensor([0, 5, 12])

    def attend(q, kv):
        return flash_attn.flash_attn_varlen_kvpacked_func(
            q, kv, starts, starts, 7, 7, causal=True, return_lse=True
        )

    tensors = {"q": normal(12, 8, 8), "kv": normal(12, 2, 4, 8)}
    compare(attend, tensors, {"q": [Shard(1)], "kv": [Shard(2)]}, [Shard(1)])
    with pytest.raises(TypeError, match="cu_seqlens_q must be a DTensor"):
        attend(**{name: spread(x, [Shard(0)]) for name, x in tensors.items()})


def test_packed(workers):
    workers.run(packed)


def step(placements, cache_placements, rows, refused):
    torch.manual_seed(0)
    new = dict(zip("qkv", normal(3, 4, 2, 4, 8), strict=True))
    caches = {"k_cache": normal(rows, 16, 4, 8), "v_cache": normal(rows, 16, 4, 8)}
    options = {"rotary_cos": normal(16, 4), "rotary_sin": normal(16, 4), "causal": True}
    options["cache_seqlens"] = torch.tensor([3, 0, 14, 7])
    parts = {name: spread(x, placements) for name, x in new.items()}
    parts |= {name: spread(x, cache_placements) for name, x in caches.items()}
    if refused:
        with pytest.raises(ValueError, match="cannot be appended to in place"):
            flash_attn.flash_attn_with_kvcache(**parts, **options)
    else:
        out = flash_attn.flash_attn_with_kvcache(**parts, **options)
        expected = flash_attn.flash_attn_with_kvcache(**new, **caches, **options)
        torch.testing.assert_close(out.full_tensor(), expected)
    torch.testing.assert_close({name: parts[name].full_tensor() for name in caches}, caches)


@pytest.mark.parametrize(
    ("placements", "cache_placements", "rows", "refused"),
    [
        ([HEADS], [HEADS], 6, False),
        ([BATCH, HEADS], [BATCH, HEADS], 4, False),
        ([HEADS], [R], 4, False),
        ([HEADS], [ROWS], 4, True),
        ([BATCH], [BATCH], 8, True),
    ],
)
def test_a_cache_is_appended_to_in_place(workers, placements, cache_placements, rows, refused):
    workers.run(step, placements, cache_placements, rows, refused)


def engine_step(packed):
    torch.manual_seed(0)
    tokens, placements = ((8,), [R, Shard(1)]) if packed else ((4, 2), [BATCH, HEADS])
    new = dict(zip(("q", "k", "v", "out"), normal(4, *tokens, 4, 8), strict=True))
    caches = {"k_cache": normal(4, 16, 4, 8), "v_cache": normal(4, 16, 4, 8)}
    options = {"rotary_cos": normal(9, 4), "rotary_sin": normal(9, 4), "causal": True}
    options |= {"cache_seqlens": torch.tensor([3, 0, 12, 7])}
    options |= {"rotary_positions": torch.randint(9, tokens)}
    if packed:
        options["cu_seqlens_q"] = torch.tensor([0, 1, 6, 6, 8])
    else:
        options["tree_mask"] = torch.rand(4, 2, 2) < 0.5
    parts = {name: spread(x, placements) for name, x in new.items()}
    parts |= {name: spread(x, [R if packed else BATCH, HEADS]) for name, x in caches.items()}
    with pytest.raises(ValueError, match="out has placements"):
        flash_attn.flash_attn_with_kvcache(**parts | {"out": spread(new["q"], [R, R])}, **options)
    with pytest.raises(TypeError, match="out is a plain tensor"):
        flash_attn.flash_attn_with_kvcache(**parts | {"out": new["out"]}, **options)
    for tensors in (parts, new | caches):
        assert flash_attn.flash_attn_with_kvcache(**tensors, **options) is tensors["out"]
    torch.testing.assert_close({name: x.full_tensor() for name, x in parts.items()}, new | caches)


@pytest.mark.parametrize("packed", [False, True], ids=["tree", "mix"])
def test_an_engines_step(workers, packed):
    workers.run(engine_step, packed)


def mixed():
    x = normal(1, 4, 4, 8)
    q = spread(x, [HEADS])
    assert isinstance(flash_attn.flash_attn_func(q, q, q), DTensor)
    with pytest.raises(TypeError, match="k is a plain tensor"):
        flash_attn.flash_attn_func(q, x, q)
    with pytest.raises(TypeError, match="bias is a plain tensor"):
        flash_attn.flash_attn_func(q, q, q, bias=normal(4, 4).requires_grad_())
    with pytest.raises(ValueError, match="v is on DeviceMesh"):
        flash_attn.flash_attn_func(q, q, spread(x, [R, HEADS]))


def test_what_cannot_be_mixed_is_named(workers):
    workers.run(mixed)
