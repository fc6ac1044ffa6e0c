"""The model binds as NKI does, rejects each kind of violation, and counts as the guides say."""

import ml_dtypes
import numpy as np
import pytest

from . import signatures
from .nki_model import Unknown, Violation, costs, simulate, trace
from .nki_model import isa as nisa
from .nki_model import language as nl


@pytest.fixture
def run(monkeypatch):
    def run(body, generation="trn1", cores=1):
        monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", generation)
        monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", str(cores))

        def kernel(argument):
            result = body(argument)
            return argument if result is None else result

        return simulate(kernel)(np.arange(8, dtype=np.float32).reshape(2, 4))

    return run


def tile(rows=2, columns=4, dtype=nl.float32, buffer=nl.sbuf, value=1):
    result = nl.ndarray((rows, columns), dtype, buffer)
    nisa.memset(result, float(value) if "float" in dtype else value)
    return result


def psum(rows=2, columns=4, dtype=nl.float32):
    return tile(rows, columns, dtype, nl.psum)


def integers(dtype=nl.int32):
    return tile(dtype=dtype)


def hbm(rows=2, columns=4):
    return nl.ndarray((rows, columns), nl.float32, nl.shared_hbm)


def rows_of(matrix, row):
    """The same row twice."""
    return matrix.vector_select(0, tile(2, 1, nl.int32, value=row))


def select_range(**options):
    bounds = tile(2, 1), tile(2, 1)
    nisa.range_select(tile(), tile(), nl.greater_equal, nl.less, *bounds, **options)


def overflow(_):
    large = tile(dtype=nl.uint32, value=2**16)
    nisa.tensor_tensor(large, large, large, nl.multiply)


def write_to_an_argument(x):
    out = hbm()
    nisa.dma_copy(x, tile())
    nisa.dma_copy(out, tile())
    return out


def matmul(dst=None, stationary=None, moving=None, accumulate=False):
    dst = dst or psum(4, 4)
    nisa.nc_matmul(dst, stationary or tile(), moving or tile(), accumulate=accumulate)


def transpose(dst, data, engine=nisa.engine.tensor):
    nisa.nc_transpose(dst, data, engine)


def read_past_what_was_written(_):
    half = nl.ndarray((2, 4), nl.float32)
    nisa.memset(half[:, :2], 0.0)
    nisa.tensor_copy(tile(), half)


def return_half_written(_):
    out = hbm()
    nisa.dma_copy(out[:, :2], tile(2, 2))
    return out


def keep_a_tile_after_its_loop(_):
    kept = []
    nl.fori_loop(0, 1, lambda _: kept.append(tile()))
    nisa.tensor_copy(tile(), kept[0])


def in_loop(body, count=1):
    return lambda argument: nl.fori_loop(0, count, lambda index: body(argument, index))


def sum_with(**options):
    return lambda _: nisa.activation(tile(), nl.exp, tile(), reduce_res=tile(2, 1), **options)


def maximum_in_parts(between=lambda: None):
    large, small, maximum, out = tile(value=3), tile(), tile(2, 1), hbm(2, 1)
    nisa.tensor_scalar_reduce(large, large, nl.add, 0.0, nl.maximum)
    between()
    goes_on = nisa.reduce_cmd.reduce
    nisa.tensor_scalar_reduce(small, small, nl.add, 0.0, nl.maximum, maximum, reduce_cmd=goes_on)
    nisa.dma_copy(out, maximum)
    return out


def scalar(data, op, operand):
    nisa.tensor_scalar(tile(*data.shape, data.dtype), data, op, operand)


VIOLATIONS = [
    # Tiles and partitions.
    ("at most 128 partitions", lambda _: tile(129)),
    ("at least 2 dimensions", lambda _: nl.ndarray((4,), nl.float32)),
    ("positive sizes", lambda _: tile(2, 0)),
    ("cannot be strided", lambda _: tile(8)[::2]),
    ("partition axis cannot be broadcast", lambda _: tile(1).broadcast(0, 2)),
    ("dimension of size 1", lambda x: x.broadcast(0, 4)),
    ("misaligned first partition", lambda _: nisa.memset(tile(128)[16:32], 0.0)),
    ("misaligned first partition", lambda _: nisa.memset(tile(128)[32:96], 0.0)),
    ("misaligned first partition", lambda _: nisa.memset(tile(128)[32:128], 0.0)),
    ("stationary tile is at most 128", lambda _: matmul(stationary=tile(2, 129))),
    ("moving tile is at most 512", lambda _: matmul(psum(4, 513), moving=tile(2, 513))),
    ("at most 32x32", lambda _: transpose(tile(33, 2), tile(2, 33), nisa.engine.vector)),
    # Shapes.
    ("slice out of bounds", lambda x: x[:, 2:5]),
    ("index out of bounds", lambda x: x[2]),
    ("index out of bounds", in_loop(lambda x, i: x[i] and None, 3)),
    ("index out of bounds", lambda x: nisa.dma_copy(tile(), rows_of(x, 2))),
    ("access pattern out of bounds", lambda x: x.ap([[4, 2], [1, 4]], offset=1)),
    ("beyond a partition", lambda _: tile(4).ap([[4, 2], [1, 5]])),
    ("reshape keeps the partitions", lambda _: tile().reshape((4, 2))),
    ("reshape needs a copy", lambda x: x[:, :3].reshape((6,))),
    ("one row twice", lambda _: nisa.dma_copy(rows_of(hbm(), 0), tile())),
    ("DMA needs equal sizes", lambda x: nisa.dma_copy(tile(2, 3), x)),
    (
        "tiles must have equal shapes",
        lambda _: nisa.tensor_tensor(tile(), tile(), tile(2, 1), nl.add),
    ),
    ("contracted partitions differ", lambda _: matmul(moving=tile(3))),
    ("wrong shape for the product", lambda _: matmul(psum(4, 5))),
    ("wrong shape for the transpose", lambda _: transpose(psum(), tile())),
    ("one element per partition", lambda _: scalar(tile(), nl.add, tile(1, 4))),
    ("only last free axes", lambda _: nisa.tensor_reduce(tile(1, 4), nl.add, tile(), 0)),
    ("pattern must fill", lambda _: nisa.iota(tile(), [[1, 3]])),
    # Memory spaces.
    ("DMA cannot reach PSUM", lambda _: nisa.dma_copy(hbm(), psum())),
    ("cannot reach HBM", lambda x: nisa.tensor_copy(tile(), x)),
    ("matmul reads SBUF", lambda _: matmul(moving=psum())),
    ("matmul writes fp32 PSUM", lambda _: matmul(tile(4, 4))),
    ("from SBUF to PSUM", lambda _: transpose(tile(4, 2), tile())),
    ("iota writes SBUF", lambda _: nisa.iota(psum(), [[1, 4]])),
    ("one input can be in PSUM", lambda _: nisa.tensor_tensor(tile(), psum(), psum(), nl.add)),
    (
        "one input can be in PSUM",
        lambda _: nisa.scalar_tensor_tensor(tile(), psum(), nl.add, 1.0, nl.add, psum()),
    ),
    ("1x1 tile in SBUF", lambda _: nisa.scalar_load(psum(1, 1, nl.int32))),
    ("result must be in shared HBM", lambda _: tile()),
    ("written must be returned", write_to_an_argument),
    ("rows of HBM", lambda _: rows_of(tile(), 0)),
    ("write to a broadcast view", lambda _: nisa.memset(tile(2, 1).broadcast(1, 4), 0.0)),
    # Dtypes and operators.
    ("unsupported dtype", lambda _: tile(dtype="float64")),
    ("matmul writes fp32 PSUM", lambda _: matmul(psum(4, 4, nl.bfloat16))),
    ("fp32 partner", lambda _: matmul(moving=tile(dtype=nl.bfloat16))),
    ("multiplies floats", lambda _: matmul(None, integers(), integers())),
    ("transpose keeps its dtype", lambda _: transpose(psum(4, 2), tile(dtype=nl.float16))),
    ("operand is fp32", lambda _: scalar(tile(), nl.add, tile(2, 1, nl.bfloat16))),
    ("bitwise operators need integers", lambda _: scalar(tile(), nl.bitwise_and, 1)),
    ("do not cast", lambda _: scalar(integers(), nl.bitwise_xor, tile(2, 1))),
    ("overflow", overflow),
    ("cast of NaN", lambda _: nisa.tensor_copy(integers(), tile(value=np.nan))),
    ("column of rows", lambda x: x.vector_select(0, tile(2, 1))),
    ("8 or 16 bits", lambda _: nisa.select_reduce(tile(), integers(), tile(), 0.0)),
    ("unsigned integer", lambda _: nisa.tensor_copy_predicated(tile(), 0.0, integers())),
    ("constant float", lambda _: nisa.tensor_copy_predicated(tile(), 0, integers(nl.uint8))),
    ("scalar is int32", lambda _: nisa.scalar_load(tile(1, 1))),
    ("not an activation", lambda _: nisa.activation(tile(), nl.add, tile())),
    ("not an arithmetic", lambda _: scalar(tile(), nl.exp, 1.0)),
    ("not a reduction", lambda _: nisa.tensor_reduce(tile(2, 1), nl.less, tile(), 1)),
    ("can only sum", sum_with(reduce_op=nl.maximum, reduce_cmd=nisa.reduce_cmd.reset_reduce)),
    ("log is out of its range", lambda _: nisa.activation(tile(), nl.log, tile(value=0))),
    # Undefined contents.
    ("read of unwritten memory", read_past_what_was_written),
    ("read of unwritten memory", lambda _: nisa.dma_copy(tile(), hbm())),
    ("unwritten elements", return_half_written),
    ("can be added to", lambda _: matmul(accumulate=True)),
    ("stale registers", sum_with(reduce_op=nl.add)),
    ("stale registers", lambda _: maximum_in_parts(between=tile)),
    # Loops on the device.
    ("no Python value", in_loop(lambda _, i: range(i))),
    ("no Python value", in_loop(lambda _, i: i == 0)),
    ("one runtime index", in_loop(lambda x, i: x[i][i])),
    ("a scalar wrapped", in_loop(lambda _, i: (i + 2) * 2**30)),
    ("counts in 32 bits", in_loop(print, 2**31)),
    ("nested loops", in_loop(lambda x, _: in_loop(print)(x))),
    ("cannot return a value", in_loop(lambda x, i: x[i])),
    ("outside its loop body", keep_a_tile_after_its_loop),
    ("positive constant", lambda _: nl.fori_loop(1, 0, print, step=-1)),
]

ILLEGAL_ON_TRN1 = [
    ("bias as a tile", lambda _: nisa.activation(tile(), nl.exp, tile(), bias=1.0)),
    ("no range_select", lambda _: select_range()),
    ("cannot transpose by DMA", lambda _: nisa.dma_transpose(tile(4, 2), tile())),
    ("writes fp32", lambda _: transpose(psum(4, 2, nl.bfloat16), tile(dtype=nl.bfloat16))),
]


def each(violations):
    return pytest.mark.parametrize(("rule", "body"), violations, ids=[v[0] for v in violations])


@each(VIOLATIONS)
@pytest.mark.parametrize("generation", ["trn1", "trn2"])
def test_violation(run, generation, rule, body):
    with pytest.raises(Violation, match=rule):
        run(body, generation)


@each(ILLEGAL_ON_TRN1)
def test_only_trn2_allows(run, rule, body):
    run(body, "trn2")
    with pytest.raises(Violation, match=rule):
        run(body, "trn1")


@pytest.mark.parametrize(
    "body",
    [
        lambda _: nisa.tensor_tensor(tile(), tile(), op=nl.add),
        lambda _: nisa.tensor_copy(dst=tile(), data=tile()),
        lambda _: nisa.nc_matmul(psum(4, 4), tile(), tile(), False),
        lambda _: nisa.reciprocal(tile(), tile(), dtype=nl.float32),
    ],
    ids=["no destination", "wrong keyword", "wrong position", "retired keyword"],
)
def test_wrong_signature(run, body):
    with pytest.raises(TypeError, match="argument"):
        run(body)


@pytest.mark.parametrize(("generation", "kibibytes"), [("trn1", 192), ("trn2", 224)])
def test_capacity_counts_live_tiles(run, generation, kibibytes):
    def fill(sbuf_tiles, psum_tiles):
        def body(_):
            for _ in range(2):
                live = [tile(1, 256) for _ in range(sbuf_tiles)]
                live += [psum(1, 513) for _ in range(psum_tiles)]  # two banks each
                live.clear()

        run(body, generation)

    fill(kibibytes, 4)
    with pytest.raises(Violation, match="SBUF capacity"):
        fill(kibibytes + 1, 0)
    with pytest.raises(Violation, match="PSUM capacity"):
        fill(0, 5)


def wait_if(condition):
    if condition:
        nisa.core_barrier(hbm(), (0, 1))


@each(
    [
        ("race", lambda _: nisa.dma_copy(hbm(), tile())),
        ("equally long", lambda _: nl.fori_loop(0, 1 + nl.program_id(), lambda _: None)),
        ("never reaches", lambda _: wait_if(nl.program_id() == 1)),
        ("cores disagree", lambda _: hbm(1 + nl.program_id())),
    ]
)
def test_two_core_violation(run, rule, body):
    with pytest.raises(Violation, match=rule):
        run(body, "trn2", cores=2)


def test_only_trn2_pairs_cores(run):
    def each_core_doubles_a_row(x):
        out, row, values = hbm(), slice(nl.program_id(), nl.program_id() + 1), tile(1)
        nisa.dma_copy(values, x[row])
        nisa.tensor_scalar(values, values, nl.multiply, 2.0)
        nisa.dma_copy(out[row], values)
        return out

    assert run(each_core_doubles_a_row, "trn2", cores=2).tolist() == [[0, 2, 4, 6], [8, 10, 12, 14]]
    with pytest.raises(Violation, match="no LNC 2"):
        run(each_core_doubles_a_row, "trn1", cores=2)


def test_arithmetic_rounds_integers_to_fp32(run):
    def body(_):
        differs, out = tile(), hbm()
        nisa.tensor_scalar(differs, tile(dtype=nl.int32, value=2**24 + 1), nl.not_equal, 2.0**24)
        nisa.dma_copy(out, differs)
        return out

    assert not run(body).any()


def test_a_reduction_goes_on_in_the_next_instruction(run):
    assert run(lambda _: maximum_in_parts()).tolist() == [[3], [3]]


def test_range_select_has_one_filler(run):
    with pytest.raises(Violation, match="fills with the lowest"):
        run(lambda _: select_range(on_false_value=-np.inf), "trn2")


@pytest.mark.parametrize(("generation", "spoiled"), [("trn1", 2), ("trn2", 1)])
def test_only_trn1_spreads_nan_in_a_transpose(run, generation, spoiled):
    def body(_):
        data, flipped, copy, out = tile(), psum(4, 2), tile(4, 2), hbm(4, 2)
        nisa.memset(data[:1, :1], np.nan)
        transpose(flipped, data)
        nisa.tensor_copy(copy, flipped)
        nisa.dma_copy(out, copy)
        return out

    assert np.isnan(run(body, generation)).sum() == spoiled


@pytest.mark.parametrize("waits", [True, False])
def test_a_core_sees_the_others_writes_only_after_a_barrier(run, waits):
    def swap_rows(x):
        middle, out, own = hbm(), hbm(), nl.program_id()
        nisa.dma_copy(middle[own], x[own])
        if waits:
            nisa.core_barrier(middle, (0, 1))
        nisa.dma_copy(out[own], middle[1 - own])
        return out

    if waits:
        assert run(swap_rows, "trn2", cores=2)[:, 0].tolist() == [4, 0]
    else:
        with pytest.raises(Violation, match="unwritten"):
            run(swap_rows, "trn2", cores=2)


def running_sums(first=0.0, rows=20, written=20):
    """A loop with a runtime view, a gather, and tiles that outlive an iteration."""

    def body(_):
        table, out, numbers = hbm(rows), hbm(20), tile(written)
        nisa.iota(numbers, [[1, 4]], channel_multiplier=4)
        nisa.dma_copy(table[:written], numbers)
        total, row = tile(1, value=first), tile(1, 1, nl.int32, value=0)

        def add(index):
            values = tile(1)
            nisa.dma_copy(values, table.vector_select(0, row))
            nisa.tensor_tensor(total, total, values, nl.add)
            nisa.tensor_scalar(row, row, nl.add, 1.0)
            nisa.dma_copy(out[index * -1 + 19].reshape((1, 4)), total)

        nl.fori_loop(0, 20, add)
        return out

    return body


def test_a_replayed_loop_follows_its_values(run):
    expected = 5 + np.arange(80).reshape(20, 4).cumsum(0)[::-1]
    assert np.array_equal(run(running_sums(5.0)), expected)


@each(
    [
        ("index out of bounds", running_sums(rows=19, written=19)),
        ("read of unwritten memory", running_sums(written=19)),
        (
            "index out of bounds",
            in_loop(lambda _, i: nl.ndarray((19, 4), nl.float32, nl.private_hbm)[i] and None, 20),
        ),
        ("a scalar wrapped", in_loop(lambda _, i: [i * 2**27].clear(), 20)),
    ]
)
def test_a_replayed_loop_still_checks(run, rule, body):
    with pytest.raises(Violation, match=rule):
        run(body)


def test_a_trace_counts_a_body_once_and_its_work_each_time(monkeypatch):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")

    def kernel(x, count):
        limit, data = tile(1, 1, nl.int32), tile(128, 512, nl.bfloat16)
        nisa.dma_copy(limit, count)

        def body(index):
            nisa.dma_copy(data, x[index])
            matmul(nl.ndarray((128, 512), nl.float32, nl.psum), data[:, :128], data)

        nl.fori_loop(0, nisa.scalar_load(limit), body)
        return x

    run, x = trace(kernel), Unknown((10**4, 128, 512), ml_dtypes.bfloat16)
    run(x, np.array([[10**4]], np.int32))
    [core] = run.chip.cores
    assert (core.program["nc_matmul"], core.program.total()) == (1, 7)
    assert core.work["tensor"] == pytest.approx(10**4 * 512 / 2.4e9)
    assert costs.busiest(run.chip) == ("dma", pytest.approx(10**4 * 2**17 / 184e9))
    with pytest.raises(Violation, match="does not know how long"):
        run(x, Unknown((1, 1), np.int32))


@pytest.mark.parametrize("name", signatures.modelled())
def test_signature_binds_as_in_nki(name):
    parameters = (signatures.PARAMETERS | signatures.NEWER)[name]
    assert signatures.mismatch(signatures.modelled()[name], parameters) is None


@pytest.mark.parametrize(
    "function", [lambda src, dst: 0, lambda dst, src, *, mask=0: 0, lambda dst, src=0: 0]
)
def test_a_signature_that_binds_differently_is_found(function):
    assert signatures.mismatch(function, "dst src engine=")
