"""Each builder keeps exactly what its rule says, at seeded random sizes, in the documented form."""

import random
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flash_attn import masks
from flash_attn._core.cells import CELL, EMPTY, FULL, INVALID
from flash_attn._problem.mask import unpack

pytestmark = pytest.mark.sampled(4)

seeds = pytest.mark.parametrize("seed", range(12))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


def draw_shape(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [rng.choice((1, 64, 129, rng.randint(2, 400), rng.randint(2, 400))) for _ in "qk"]
    return rng, (rng.randint(1, 2), rng.randint(1, 3), *lengths)


def grid(shape, device="cpu"):
    return torch.meshgrid(*(torch.arange(n, device=device) for n in shape), indexing="ij")


def check(mask, expected):
    """Also what only kernels read: the codes that let them skip, and the bitmaps by keys."""
    assert mask.shape == expected.shape and mask.device == expected.device
    assert torch.equal(mask.to_dense(), expected)
    assert mask.density == pytest.approx(expected.double().mean().item())
    b, h, i, j = grid(expected.shape, expected.device)
    codes = mask.cells[b, h, i // CELL, j // CELL]
    assert expected[codes == FULL].all() and not expected[codes == EMPTY].any()
    stored = mask.intervals if mask.bitmaps is None else mask.bitmaps
    assert all(x.dtype is torch.int32 and x.is_contiguous() for x in (mask.cells, stored))
    if mask.bitmaps is not None:
        assert torch.equal(unpack(mask.bitmaps)[codes, 1, j % CELL, i % CELL], expected)


def patchy(shape, device):
    """Scattered pairs in some cells, and all or none in the others."""
    b, h, i, j = grid(shape)
    return (torch.rand(shape) < (b + h + i // 90 + j // 70) % 3 / 2).to(device)


@seeds
def test_from_dense(where, seed):
    keep = patchy(draw_shape(seed)[1], where)
    check(masks.from_dense(keep), keep)
    check(masks.from_dense(keep[0, 0].T), keep[:1, :1].mT)


def random_mask_mod(rng, shape, device):
    batch, heads, queries, keys = shape
    documents = torch.randint(3, (batch, max(queries, keys))).sort().values.to(device)
    prefix, window = torch.randint(keys, (heads,)).to(device), rng.randint(0, 200)
    return flex.or_masks(
        lambda b, h, i, j: (documents[b][i] == documents[b, j]) & ((i - j).abs() <= window),
        lambda b, h, i, j: j < prefix[h],
    )


@seeds
def test_from_mask_mod(where, seed):
    rng, shape = draw_shape(seed)
    mask_mod = random_mask_mod(rng, shape, where)
    expected = flex.create_mask(mask_mod, *shape, where)
    check(masks.from_mask_mod(mask_mod, *shape, device=where), expected)
    check(masks.from_mask_mod(mask_mod, None, None, *shape[2:], where), expected[:1, :1])


@seeds
def test_from_block_mask(where, seed):
    rng, shape = draw_shape(seed)
    mask_mod = random_mask_mod(rng, shape, where)
    size = rng.choice((128, 64, 32, (48, 128)))
    block_mask = flex.create_block_mask(mask_mod, *shape, where, BLOCK_SIZE=size)
    check(masks.from_block_mask(block_mask), flex.create_mask(mask_mod, *shape, where))


def test_a_block_mask_overrules_its_mask_mod_in_full_and_unlisted_blocks():
    def listed(counts, rows):
        return [torch.tensor([[x]], dtype=torch.int32) for x in (counts, rows)]

    block_mask = flex.BlockMask.from_kv_blocks(
        *listed([1, 0], [[2, 0, 0], [1, 1, 1]]),
        *listed([0, 1], [[1, 1, 1], [0, 2, 2]]),
        BLOCK_SIZE=40,
        mask_mod=lambda b, h, i, j: j % 2 == 0,
    )
    expected = torch.zeros(1, 1, 80, 120, dtype=torch.bool)
    expected[..., :40, 80::2] = expected[..., 40:, :40] = True
    check(masks.from_block_mask(block_mask), expected)


@seeds
def test_from_intervals(where, seed):
    rng, (batch, heads, queries, keys) = draw_shape(seed)
    count, run = rng.randint(0, 3), rng.choice((1, 100))
    ends = torch.randint(-40, queries + 40, (2, batch, heads, keys, count))
    starts, ends = ends[:, :, :, torch.arange(keys) // run].to(where)
    ends[:, :, ::29] = 2**40
    i = torch.arange(queries, device=where)[:, None, None]
    expected = ((starts[:, :, None] <= i) & (i < ends[:, :, None])).any(-1)
    check(masks.from_intervals(starts, ends, queries), expected)


@seeds
@pytest.mark.parametrize("size", [64, 128, (128, 64), 16, (1, 64), (100, 24)], ids=str)
def test_from_block_indices(where, seed, size):
    rng, shape = draw_shape(seed)
    height, width = size if isinstance(size, tuple) else (size, size)
    rows, columns = -(-shape[2] // height), -(-shape[3] // width)
    indices = torch.randint(-1, columns, (*shape[:2], rows, rng.randint(0, 4))).to(where)
    b, h, i, j = grid(shape, where)
    expected = (indices[b, h, i // height] == (j // width)[..., None]).any(-1)
    check(masks.from_block_indices(indices, size, *shape[2:]), expected)


def neighbours(size, kernel_size, stride, dilation, causal):
    """Along one axis, by lists."""
    keep = torch.zeros(size, size, dtype=torch.bool)
    for i in range(size):
        line = list(range(i % dilation, size, dilation))
        group = range(len(line))[line.index(i) // stride * stride :][:stride]
        if causal:
            seen = [j for j in line[: group[-1] + 1][-kernel_size:] if j <= i]
        else:
            middle = group[min(stride // 2, len(group) - 1)]
            boxes = range(len(line) - kernel_size + 1)
            first = min(boxes, key=lambda x: abs(x + kernel_size // 2 - middle))
            seen = line[first : first + kernel_size]
        keep[i, seen] = True
    return keep


@pytest.mark.parametrize("seed", range(30))
def test_neighborhood(where, seed):
    rng, axes = random.Random(seed), []
    for _ in range(rank := seed % 3 + 1):
        size = rng.randint(1, (500, 26, 9)[rank - 1])
        dilation = rng.choice((1, 1, rng.randint(1, min(size, 4))))
        kernel_size = rng.randint(1, size // dilation)
        stride = rng.choice((1, rng.randint(1, kernel_size)))
        axes.append((size, kernel_size, stride, dilation, rng.random() < 0.3))
    expected = torch.ones(1, 1, dtype=torch.bool)
    for axis in axes:
        expected = torch.kron(expected, neighbours(*axis))
    check(masks.neighborhood(*zip(*axes, strict=True), where), expected[None, None].to(where))


def test_a_neighborhood_shifts_inward_and_prints_so():
    assert repr(masks.neighborhood(5, 3)).splitlines() == [
        "Mask(shape=(1, 1, 5, 5))",
        *["# # # . ."] * 2,
        ". # # # .",
        *[". . # # #"] * 2,
    ]


def causal_builders(length, device="cpu"):
    keys = torch.arange(length, device=device).view(1, 1, -1, 1)
    return {
        "mask_mod": lambda: masks.from_mask_mod(lambda b, h, i, j: j <= i, 1, 1, length, length),
        "intervals": lambda: masks.from_intervals(keys, keys * 0 + length, length),
        "neighborhood": lambda: masks.neighborhood(length, length, causal=True),
    }


class Largest(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.bytes = max([self.bytes, *sizes])
        return result


@pytest.mark.parametrize("name", causal_builders(1))
def test_a_causal_mask_is_built_in_little_memory_and_only_its_diagonal_is_partial(name):
    with Largest() as largest:
        mask = causal_builders(4096)[name]()
    assert largest.bytes <= 4096**2 // 8
    assert torch.equal(mask.cells[0, 0], torch.ones(64, 64).tril().int() + torch.eye(64).int())
    assert mask.bitmaps is None or len(mask.bitmaps) == 3
    picture = repr(mask).splitlines()
    assert len(picture) == 17 and picture[2].startswith("# + . .")


def test_an_interval_mask_of_128k_tokens_is_small():
    assert causal_builders(1 << 17, "meta")["intervals"]().nbytes < 18e6


@pytest.mark.parametrize("size", [128, 24])
def test_block_indices_are_never_read_back(size):
    """A meta tensor raises on any attempt to read it."""
    indices = torch.zeros(2, 3, -(-500 // size), 2, dtype=torch.int32, device="meta")
    assert masks.from_block_indices(indices, size, 500, 700).shape == (2, 3, 500, 700)


@pytest.mark.parametrize("index", [-2, 3, 2**31 - 1, -(2**40)])
def test_a_bad_block_index_raises_or_marks_its_rows(monkeypatch, index):
    indices = torch.tensor([[[[0, 1], [2, index], [-1, 2]]]])
    with pytest.raises(ValueError, match=r"indices\[0, 0, 1, 1\] is .* the 3 blocks of keys"):
        masks.from_block_indices(indices, 64, 150, 130)
    monkeypatch.setattr("flash_attn.masks._blocks.checks_enabled", lambda _: False)
    cells = masks.from_block_indices(indices, 64, 150, 130).cells[0, 0]
    assert cells.tolist() == [[FULL, FULL, EMPTY], [INVALID] * 3, [EMPTY, EMPTY, FULL]]


@pytest.mark.parametrize("shape", [(0, 1, 5, 5), (1, 1, 0, 5), (1, 2, 5, 0)], ids=str)
def test_empty_masks(shape):
    batch, heads, queries, keys = shape
    ends = torch.zeros(batch, heads, keys, 1, dtype=torch.int32)
    indices = torch.full((batch, heads, -(-queries // 3), 1), -1)
    for mask in (
        masks.from_dense(torch.ones(shape, dtype=torch.bool)),
        masks.from_mask_mod(lambda b, h, i, j: j <= i, *shape),
        masks.from_intervals(ends, ends, queries),
        masks.from_block_indices(indices, 3, queries, keys),
    ):
        assert mask.to_dense().shape == shape and mask.density == 0
        assert repr(mask) == f"Mask(shape={shape})"


def test_numpy_arrays_are_taken():
    keep = patchy((1, 1, 70, 90), "cpu")
    check(masks.from_dense(keep.numpy()), keep)


def test_a_mask_does_not_follow_later_changes_of_its_source():
    ends = torch.full((1, 1, 9, 1), 5, dtype=torch.int32)
    mask = masks.from_intervals(ends * 0, ends, 9)
    ends.zero_()
    assert mask.density == 5 / 9


INTEGERS = torch.zeros(1, 1, 4, 2, dtype=torch.int32)
WRONG = [
    ("keep must be bool", lambda: masks.from_dense(torch.ones(4, 4))),
    ("keep must have shape", lambda: masks.from_dense(torch.ones(4).bool())),
    ("keep must be a torch.Tensor", lambda: masks.from_dense([[True]])),
    ("fn must be a function", lambda: masks.from_mask_mod(None, 1, 1, 4, 4)),
    ("must return a bool", lambda: masks.from_mask_mod(lambda b, h, i, j: i - j, 1, 1, 4, 4)),
    ("Sk must be from 0", lambda: masks.from_mask_mod(print, 1, 1, 4, -4)),
    ("H must be an integer", lambda: masks.from_mask_mod(print, 1, 2.0, 4, 4)),
    ("block_mask must be a BlockMask", lambda: masks.from_block_mask(INTEGERS)),
    ("starts must be int32", lambda: masks.from_intervals(INTEGERS.float(), INTEGERS, 4)),
    ("starts must have shape", lambda: masks.from_intervals(INTEGERS[0], INTEGERS[0], 4)),
    ("ends must have shape", lambda: masks.from_intervals(INTEGERS, INTEGERS[..., :1], 4)),
    ("ends is on meta", lambda: masks.from_intervals(INTEGERS, INTEGERS.to("meta"), 4)),
    ("with 5 blocks of 64", lambda: masks.from_block_indices(INTEGERS, 64, 257, 64)),
    ("block_size must be from 1", lambda: masks.from_block_indices(INTEGERS, 0, 4, 4)),
    ("block_size must be one value or 2", lambda: masks.from_block_indices(INTEGERS, (1,), 4, 4)),
    ("shape must have 1 to 3", lambda: masks.neighborhood((2, 2, 2, 2), 1)),
    ("kernel_size must be one value or 2", lambda: masks.neighborhood((4, 4), (1, 1, 1))),
    ("dilation 2 exceeds", lambda: masks.neighborhood(5, 3, dilation=2)),
    ("stride 4 exceeds", lambda: masks.neighborhood(5, 3, stride=4)),
    ("causal must be True or False", lambda: masks.neighborhood(5, 3, causal="cpu")),
]


@pytest.mark.parametrize(("message", "build"), WRONG, ids=[message for message, _ in WRONG])
def test_wrong_arguments_are_named(message, build):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_importing_it_first_registers_the_operators():
    program = "import flash_attn.masks, torch; torch.ops.flash_attn.attention_forward"
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)
