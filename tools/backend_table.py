"""Rewrites the table of options in docs/backends.md: `python -m tools.backend_table`.

The columns are the backends' declarations, a native one's as a full build has it. Each row is a
call of a public function, so that the page speaks of arguments.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from build_tools import decode_kernels, hip_kernels, sm80_kernels, sm90_kernels
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, masks
from flash_attn._core.capabilities import Capability, Needs, refusal
from flash_attn._core.kernel_table import Family
from flash_attn.backends import selection

PAGE = Path(__file__).parents[1] / "docs" / "backends.md"
START, END = "<!-- Written by `python -m tools.backend_table`. -->", "<!-- End of the table. -->"
BATCH, LENGTH, HEADS = 2, 128, 2
_NVIDIA = (*decode_kernels.KERNELS, *sm90_kernels.KERNELS, *sm80_kernels.KERNELS)
KERNELS = {"sm90": _NVIDIA, "sm80": _NVIDIA, "hip": hip_kernels.KERNELS}

Call = Callable[[], object]


def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


def indices(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def dense(
    dtype: torch.dtype = torch.bfloat16, kv_heads: int = HEADS, value_dim: int = 64, **options: Any
) -> Call:
    shapes = (HEADS, 64), (kv_heads, 64), (kv_heads, value_dim)
    q, k, v = (zeros(BATCH, LENGTH, *shape, dtype=dtype) for shape in shapes)
    return partial(flash_attn_func, q, k, v, **options)


def packed(**options: Any) -> Call:
    q, starts = zeros(BATCH * LENGTH, HEADS, 64), indices(0, LENGTH, 2 * LENGTH)
    kv = q.view(BATCH, LENGTH, HEADS, 64) if "block_table" in options else q
    return partial(flash_attn_varlen_func, q, kv, kv, starts, starts, LENGTH, LENGTH, **options)


def cached(dtype: torch.dtype = torch.bfloat16, **options: Any) -> Call:
    q, cache = zeros(BATCH, 1, HEADS, 64), zeros(BATCH, LENGTH, HEADS, 64)
    q, cache = q[:, 0] if "cu_seqlens_q" in options else q, cache.to(dtype)
    return partial(flash_attn_with_kvcache, q, cache, cache, cache_seqlens=5, **options)


def calls() -> dict[str, Call]:
    new, angles, pages = zeros(BATCH, 1, HEADS, 64), zeros(LENGTH, 32), indices([1], [0])
    latent = zeros(BATCH, 1, 1, 576)
    on_latent_cache = partial(flash_attn_with_kvcache, latent, latent, latent[..., :512])
    return {
        "fp16": dense(torch.float16),
        "bf16": dense(torch.bfloat16),
        "fp32": dense(torch.float32),
        "fp64": dense(torch.float64),
        "e4m3": dense(torch.float8_e4m3fn),
        "V's head size apart from Q's": dense(value_dim=32),
        "grouped-query attention": dense(kv_heads=1),
        "`causal`": dense(causal=True),
        "`window_size`": dense(window_size=(16, 16)),
        "`dropout_p`": dense(dropout_p=0.1),
        "`softcap`": dense(softcap=30.0),
        "`alibi_slopes`": dense(alibi_slopes=torch.ones(HEADS)),
        "`learnable_sink`": dense(learnable_sink=torch.ones(HEADS)),
        "`bias`": dense(bias=zeros(LENGTH, LENGTH)),
        "`segment_ids`": dense(segment_ids=zeros(BATCH, LENGTH, dtype=torch.int64)),
        "`mask`": dense(mask=masks.from_dense(zeros(LENGTH, LENGTH, dtype=torch.bool))),
        "`attention_chunk`": dense(attention_chunk=4),
        "`qv`, 64 / 512": dense(value_dim=512, qv=zeros(BATCH, LENGTH, HEADS, 512)),
        "`deterministic`": dense(deterministic=True),
        "packed sequences": packed(),
        "packed queries with `block_table`": packed(block_table=pages),
        "`seqused_q`, `seqused_k`": packed(seqused_q=indices(1, 2), seqused_k=indices(3, 4)),
        "packed sequences with `num_splits`": packed(num_splits=2),
        "KV cache": cached(),
        "KV cache: append and rotary": cached(k=new, v=new, rotary_cos=angles, rotary_sin=angles),
        "KV cache: `block_table`": cached(block_table=pages),
        "KV cache: `cache_batch_idx`": cached(cache_batch_idx=indices(1, 0)),
        "KV cache: `cache_leftpad`": cached(cache_leftpad=indices(0, 2)),
        "KV cache: `num_splits`": cached(num_splits=2),
        "KV cache: `cu_seqlens_q`": cached(cu_seqlens_q=indices(0, 1, 2)),
        "KV cache: `tree_mask`": cached(tree_mask=torch.ones(1, 1, dtype=torch.bool)),
        "KV cache: `indices`, 576 / 512": partial(on_latent_cache, indices=indices([[0]], [[1]])),
        "KV cache: e4m3": cached(torch.float8_e4m3fn),
        "KV cache: latent, 576 / 512": on_latent_cache,
    }


def needs_of_call(call: Call) -> Needs:
    with mock.patch.object(selection, "select", wraps=selection.select) as asked:
        call()
    return selection.needs_of(*asked.call_args.args[:4])


def declaration(name: str) -> Sequence[Capability]:
    if name in KERNELS:
        return Family(name, (kernel.as_python_sees_it() for kernel in KERNELS[name])).capabilities
    backend = selection.load(name)
    if isinstance(backend, str):
        raise SystemExit(f"{name}: {backend}")
    return backend.capabilities()


def column(name: str, requests: list[Needs]) -> list[str]:
    """The largest head size, and then whether the backend takes each request."""
    declared = declaration(name)
    largest = max(min(each.head_dim, each.value_dim) for each in declared)
    answers = ("no" if refusal(declared, needs) else "yes" for needs in requests)
    return ["any" if largest == inf else str(largest), *answers]


def table() -> str:
    requests = {label: needs_of_call(call) for label, call in calls().items()}
    columns = [[f"`{name}`", *column(name, [*requests.values()])] for name in selection.NAMES]
    header, *rows = zip(["", "largest head size", *requests], *columns, strict=True)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=PAGE)
    page = parser.parse_args().page
    before, _, rest = page.read_text().partition(START)
    _, end, after = rest.partition(END)
    if not end:
        parser.error(f"{page} needs the lines {START} and {END}")
    os.environ.pop("FLASH_ATTN_BACKEND", None)
    page.write_text(f"{before}{START}\n\n{table()}\n\n{END}{after}")


if __name__ == "__main__":
    main()
