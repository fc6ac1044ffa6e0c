"""Compiles the kernels of one call for a GPU that need not be present, and prints JSON lines.

    python -m tests.triton_backend.compile_ahead gfx942 --dtype float32 --width 512

It runs in a process of its own because Triton either interprets or compiles, never both.
"""

import argparse
import contextlib
import json
from dataclasses import replace
from itertools import product
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget

from flash_attn import masks
from flash_attn._problem import FP8, Gradients, Problem
from flash_attn._torch.buffers import empty_results
from flash_attn.backends.portable_append import Update
from flash_attn.backends.triton import (
    _append,
    _assist,
    _backward,
    _bias_gradient,
    _cells,
    _forward,
    _merge,
    _plan,
    _quantise,
    _rotary,
    _splits,
)
from flash_attn.backends.triton._device import Gpu
from flash_attn.backends.triton._launch import compile_kernel
from flash_attn.backends.triton._tiles import Tile

from .machine_code import inspect

GPUS = {
    "gfx90a": Gpu(GPUTarget("hip", "gfx90a", 64), 104, 65536),
    "gfx942": Gpu(GPUTarget("hip", "gfx942", 64), 304, 65536),
    "gfx950": Gpu(GPUTarget("hip", "gfx950", 64), 256, 163840),
    "gfx1100": Gpu(GPUTarget("hip", "gfx1100", 32), 48, 65536),
    "gfx1201": Gpu(GPUTarget("hip", "gfx1201", 32), 32, 65536),
    "sm80": Gpu(GPUTarget("cuda", 80, 32), 108, 166912),
    "sm86": Gpu(GPUTarget("cuda", 86, 32), 82, 101376),
    "sm90": Gpu(GPUTarget("cuda", 90, 32), 132, 232448),
    "sm100": Gpu(GPUTarget("cuda", 100, 32), 148, 232448),
    "sm120": Gpu(GPUTarget("cuda", 120, 32), 170, 101376),
}
SERVING = ("decode", "prefill", "tree", "odd", "join", "plan")
KERNELS = ("forward", "laps", "dq", "dkdv", "dbias", "merge", "walk", *SERVING)
OTHERS = (
    "rotary",
    "positions",
    "delta",
    "search",
    "redo_dq",
    "redo_dkdv",
    "survey",
    "round",
    "append",
)
# Forwards without a backward: q's shape, the two head sizes, key heads, and what else they have.
INFERENCE = {
    "mla16": ((1, 1, 16), 576, 512, 1, {"latent", "paged"}),
    "mla128": ((1, 1, 128), 576, 512, 1, {"latent", "paged"}),
    "mla_apart": ((1, 1, 128), 576, 512, 1, {"paged"}),
    "mla_kv8": ((1, 1, 128), 576, 512, 1, {"latent", "paged", "kv8"}),
    "qv": ((1, 1, 128), 64, 512, 1, {"qv", "paged"}),
    "chosen": ((1, 1, 128), 576, 512, 1, {"latent", "chosen"}),
    "kv8": ((1, 1, 4), None, None, 1, {"paged", "small_pages", "kv8"}),
    "kv8_prefill": ((1, 256, 4), None, None, 1, {"paged", "kv8"}),
    "fp8": ((1, 256, 4), None, None, 1, {"kv8", "fp8"}),
}


def record_launches(gpu, call):
    """What `call` would launch on `gpu`, as {name: (kernel, variant, arguments)}."""
    launches = {}

    def record(kernel, variant, programs, device, *arguments):
        launches[kernel.__name__.removesuffix("_kernel")] = (kernel, variant, arguments)

    with contextlib.ExitStack() as patches:
        for module in (
            _forward,
            _backward,
            _bias_gradient,
            _cells,
            _merge,
            _append,
            _plan,
            _quantise,
            _splits,
            _assist,
            _rotary,
        ):
            patches.enter_context(mock.patch.object(module, "launch", record))
        for module in (_forward, _backward, _quantise, _append):
            patches.enter_context(mock.patch.object(module, "describe", lambda device: gpu))
        call()
    return launches


def train(q, problem):
    out, lse = empty_results(q, q.shape[-1])
    _forward.run_forward(q, q, q, problem, out, lse)
    dbias = None if problem.bias is None else torch.empty(problem.bias.shape)
    _backward.run_backward(q, None, q, q, q, out, lse, problem, lse, Gradients(q, q, q, dbias))


def serve(q, cache, problem):
    table, lengths = torch.zeros(1, 4, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    problem = problem._replace(seqused_k=lengths, block_table=table, num_splits=2)
    _forward.run_forward(q, cache, cache, problem, *empty_results(q, q.shape[-1]))


def infer(name, dtype, width):
    shape, head_dim, value_dim, kv_heads, options = INFERENCE[name]
    head_dim, value_dim = head_dim or width, value_dim or width
    stored = FP8 if "kv8" in options else dtype
    q = torch.empty(*shape, head_dim, dtype=FP8 if "fp8" in options else dtype)
    k, v = (
        torch.empty(1, 16 if "small_pages" in options else 256, kv_heads, size, dtype=stored)
        for size in (head_dim, value_dim)
    )
    table = torch.zeros(1, 1, 64, dtype=torch.int32)
    problem = Problem(
        0.1,
        block_table=table[0] if "paged" in options else None,
        indices=table if "chosen" in options else None,
        qv=q.new_empty(*shape, value_dim) if "qv" in options else None,
    )
    v = k[..., :value_dim] if "latent" in options else v
    _forward.run_forward(q, k, v, problem, *empty_results(q, value_dim))


def rotate_and_assist(x, problem):
    table, lse = x[0, :, 0, ::2], empty_results(x, x.shape[-1])[1]
    positions = _rotary.packed_positions(x.new_empty(3, dtype=torch.int32), 0, 64)
    _rotary.rotate(x, torch.empty_like(x), table, table, 2, 0, positions, True, False)
    sums, bounds = _quantise.survey(x)
    _quantise.rounded(x, sums, bounds, True)
    cache, ends = x.to(FP8), x.new_empty(len(x), dtype=torch.int32)
    update = Update(x, x, table, table, True)
    _append.append(x, cache, cache, update, problem._replace(seqused_k=ends))
    _assist.fill_delta(x, x, lse)
    _assist.redo_if_coarse((x, x, x, x, x, lse), problem, Gradients(x, x, x))


def sample_launch(gpu, kernel, dtype, width, options, large=False, pattern=None):
    """A launch of one of `KERNELS`. Its tensors hold no memory."""
    if kernel in INFERENCE:
        return record_launches(gpu, lambda: infer(kernel, dtype, width))["forward"]
    x = torch.empty(1 << 20 if large else 1, 64, 2, width, dtype=dtype, device="meta")
    problem = Problem(0.1, softcap=float(options != "none"))
    if pattern == "chunks":
        problem = problem._replace(attention_chunk=48)
    elif pattern or kernel == "walk":
        keys = torch.zeros(1, 1, 64, 1, dtype=torch.int32)
        mask = masks.from_intervals(keys, keys, 64)
        if pattern != "intervals":
            mask = masks.from_block_indices(keys, 1, 64, 64)
        problem = problem._replace(
            mask_cells=mask.cells, mask_bitmaps=mask.bitmaps, mask_intervals=mask.intervals
        )
    if kernel == "merge":
        lse = empty_results(x, width)[1]
        stacks = [x[None]] * 2, [lse[None]] * 2
        return record_launches(gpu, lambda: _merge.merge(*stacks, x, lse))[kernel]
    if kernel in OTHERS:
        return record_launches(gpu, lambda: rotate_and_assist(x, problem))[kernel]
    if kernel == "tree":
        problem = problem._replace(tree_mask=torch.ones(1, 64, 64, dtype=torch.bool))
    if kernel == "odd":  # decoding from unaligned heads
        x = x[..., 1:]
    if kernel in SERVING:
        q = x[:1] if kernel in ("prefill", "tree") else x[:1, :1]
        launches = record_launches(gpu, lambda: serve(q, x, problem))
        return launches.get(kernel, launches["forward"])
    if options != "none":
        problem = problem._replace(dropout_p=0.1, rng_state=torch.tensor([1, 2]))
    if options != "none" or kernel == "dbias":
        bias = torch.empty(1, 1, 64, 64 + (options == "unaligned"), dtype=dtype)
        problem = problem._replace(bias=bias[..., :64])
    launches = record_launches(gpu, lambda: train(x, problem))
    if kernel == "laps":
        function, variant, arguments = launches["forward"]
        return function, replace(variant, laps=True), arguments
    return launches[kernel]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("gpus", nargs="+", choices=GPUS)
    add(
        "--kernels",
        nargs="+",
        choices=(*KERNELS, *OTHERS, *INFERENCE),
        default=KERNELS,
        help="from decode on, with pages",
    )
    add("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    add("--tf32", action="store_true", help="allow it in products of float32")
    add("--width", type=int, nargs="+", default=[128])
    add(
        "--options",
        nargs="+",
        choices=("none", "all", "unaligned"),
        default=["none"],
        help="all: a bias and every other option; unaligned: the same with an unaligned bias",
    )
    add("--pattern", choices=("chunks", "bitmaps", "intervals"), help="the last two are masks")
    add("--large", action="store_true", help="with tensors beyond the reach of buffer loads")
    add("--tile", type=int, nargs=4, help="rows, step, warps and stages, in place of the table's")
    given = parser.parse_args()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if given.tf32 else "ieee"
    dtype = getattr(torch, given.dtype)
    for name, width, options, kernel in product(
        given.gpus, given.width, given.options, given.kernels
    ):
        gpu = GPUS[name]
        function, variant, arguments = sample_launch(
            gpu, kernel, dtype, width, options, given.large, given.pattern
        )
        variant = replace(variant, **dict(zip(Tile._fields, given.tile or (), strict=False)))
        binary = compile_kernel(function, variant, arguments, gpu)
        report = {"gpu": name, "kernel": kernel, "width": width, "options": options}
        print(json.dumps(report | inspect(binary, gpu)), flush=True)


if __name__ == "__main__":
    main()
