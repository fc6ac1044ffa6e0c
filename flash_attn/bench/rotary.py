"""Times rotary embedding, forward and backward, beside a copy of the same bytes."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from flash_attn.bench.results import REST_SECONDS
from flash_attn.bench.timing import stopwatch
from flash_attn.layers.rotary import apply_rotary_emb

Call = Callable[[], object]


def variants(x: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    """Functions of x, which is (B, S, H, D)."""
    batch, length, _, head_dim = x.shape
    angles = torch.randn(2 * length, head_dim // 2, device=x.device)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=x.device) * length
    whole = partial(apply_rotary_emb, cos=cos, sin=sin)
    half = {"cos": cos[:, : head_dim // 4].clone(), "sin": sin[:, : head_dim // 4].clone()}
    return {
        "plain": whole,
        "interleaved": partial(whole, interleaved=True),
        "half of the channels": partial(apply_rotary_emb, **half),  # type: ignore[arg-type]
        "offsets in a tensor": partial(whole, seqlen_offsets=starts[:-1] // batch),
        "packed": lambda x: whole(x.flatten(0, 1), cu_seqlens=starts).view(x.shape),
        "in place": partial(whole, inplace=True),
    }


def passes(rotate: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Call, Call]:
    leaf = x.clone().requires_grad_()
    out = rotate(leaf)
    return partial(rotate, x), partial(torch.autograd.grad, out, leaf, x, retain_graph=True)


def microseconds(call: Call, device: torch.device, rounds: int, rest: float) -> float:
    call()
    sample = stopwatch("rested", call, device, rest)
    return statistics.median(sample() for _ in range(rounds))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m flash_attn.bench.rotary", description=__doc__)
    defaults = {"batch": 4, "length": 4096, "heads": 32, "head-dim": 128, "rounds": 5}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--rest", type=float, default=REST_SECONDS, help="seconds before a burst")
    parser.add_argument("--device", default="cuda", help="default: cuda")
    options = parser.parse_args(argv)
    shape = options.batch, options.length, options.heads, options.head_dim
    if min(*shape, options.rounds) < 1 or options.head_dim < 4 or not options.rest >= 0:
        parser.error("sizes and --rounds must be at least 1, --head-dim 4, and --rest 0")
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no GPU; pass --device cpu with a small --length")

    x = torch.randn(shape, dtype=torch.bfloat16, device=options.device)
    time = partial(microseconds, device=x.device, rounds=options.rounds, rest=options.rest)
    copy = time(x.clone)
    print(f"bfloat16, x {shape}. A copy takes {copy:.1f} µs.\n")
    print("| call | forward µs | over a copy | backward µs | over a copy |\n" + "| --- " * 5 + "|")
    for name, rotate in variants(x).items():
        cells = (f"{us:.1f} | {us / copy:.2f}" for us in map(time, passes(rotate, x)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
