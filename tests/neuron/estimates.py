"""Program sizes and speed ceilings from shape-only traces: `python -m tests.neuron.estimates`.

A ceiling is the time of the useful products at the tensor engine's peak, over the time for which
the busiest engine works. It assumes that all engines overlap perfectly.
"""

import itertools
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import torch

from flash_attn._problem import Gradients, Problem
from flash_attn.backends import neuron
from flash_attn.backends.neuron import sdk

from . import nki_model
from .nki_model import costs
from .simulation import simulated, to_numpy

NUMPY_TYPES = {torch.bfloat16: ml_dtypes.bfloat16, torch.float32: np.float32}
TORCH_TYPES = {np.dtype(numpy_type): dtype for dtype, numpy_type in NUMPY_TYPES.items()}
HEAD_DIM, TILE = 128, 128 * 512
# The matrix products of each pass.
PRODUCTS = {"forward": 2, "backward": 5}


class Trace(NamedTuple):
    name: str
    chip: nki_model.machine.Chip

    @property
    def instructions(self):
        """Of the longer program, since each core has its own."""
        return max(core.program.total() for core in self.chip.cores)

    @property
    def tiles(self):
        """Of 128 by 512 scores."""
        done = sum(core.work["products"] for core in self.chip.cores)
        return done / (PRODUCTS[self.name] * HEAD_DIM * TILE)

    def ceiling(self, visible_scores):
        useful = visible_scores * HEAD_DIM * PRODUCTS[self.name]
        return useful / (costs.PEAK * len(self.chip.cores)) / costs.busiest(self.chip)[1]


def unknown(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def trace(q, k, problem, generation="trn2", backward=True):
    """The passes of a call whose `unknown` tensors have only shapes. V is like K."""
    traces = []

    def kernel(name):
        def launch(*arguments):
            run = nki_model.trace(build(name))
            results = run(*map(_argument, arguments))
            traces.append(Trace(name, run.chip))
            return [unknown(*x.shape, dtype=TORCH_TYPES[x.dtype]) for x in results]

        return launch

    build, lse = sdk.kernel.__wrapped__, q[..., 0].mT.float()
    with simulated(generation, prefer_aws=False), mock.patch.object(sdk, "kernel", kernel):
        neuron.forward(q, k, k, problem, q, lse)
        if backward:
            ordinary = torch.zeros(lse.shape)  # a coarse LSE would add a pass
            neuron.backward(q, None, q, k, k, q, ordinary, problem, lse, Gradients(q, k, k))
    return traces


def _argument(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        return nki_model.Unknown(tuple(value.shape), NUMPY_TYPES[value.dtype])
    return to_numpy(value)


def dense(length, heads, kv_heads, batch=1, generation="trn2", **options):
    q, k = (unknown(batch, length, count, HEAD_DIM) for count in (heads, kv_heads))
    return trace(q, k, Problem(0.1, **options), generation)


def packed(lengths, heads, kv_heads, generation="trn2", **options):
    q, k = (unknown(sum(lengths), count, HEAD_DIM) for count in (heads, kv_heads))
    return trace(q, k, packed_problem(lengths, **options), generation)


def packed_problem(lengths, **options):
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return Problem(0.1, cu_seqlens_q=starts, cu_seqlens_k=starts, **options)


def decode(batch, length, heads, kv_heads, page_size=None):
    """The share of the DMA engines' bandwidth at which the cache could be read."""
    fields, rows = {"seqused_k": torch.full((batch,), length, dtype=torch.int32)}, (batch, length)
    if page_size:
        rows = batch * length // page_size, page_size
        fields["block_table"] = torch.arange(rows[0], dtype=torch.int32).view(batch, -1)
    q, k = unknown(batch, 1, heads, HEAD_DIM), unknown(*rows, kv_heads, HEAD_DIM)
    [(_, chip)] = trace(q, k, Problem(0.1, **fields), backward=False)
    engine, seconds = costs.busiest(chip)
    return 2 * k.nbytes / (costs.DMA_BYTES_PER_SECOND * len(chip.cores)) / seconds, engine


def causal_scores(length):
    return length * (length + 1) // 2


def main():
    def show(title, traces, scores):
        cells = (
            f"{x.instructions} instructions, {x.ceiling(scores):.0%} ({costs.busiest(x.chip)[0]})"
            for x in traces
        )
        print(title, *cells, sep=" | ")

    others = [(2**15, 8, 1), (2**13, 32, 32)]
    for length, heads, kv_heads in [(2**n, 32, 8) for n in (17, 15, 13, 11)] + others:
        traces = dense(length, heads, kv_heads, upper=0)
        show(f"causal {length}, {heads} on {kv_heads}", traces, heads * causal_scores(length))
    for length in (2**15, 2**13):
        show(f"unmasked {length}, 24 on 24", dense(length, 24, 24), 24 * length**2)
    traces = packed([2048] * 16, 32, 8, upper=0)
    show("16 packed causal 2048, 32 on 8", traces, 16 * 32 * causal_scores(2048))
    for page_size in (None, 16):
        share, engine = decode(16, 8192, 32, 8, page_size)
        print(f"decode 16 x 8192, 32 on 8, pages of {page_size} | {share:.0%} ({engine})")


if __name__ == "__main__":
    main()
