"""Measures what FP8 costs a language model: its perplexity with four kinds of attention.

    python examples/perplexity.py [--text FILE] [--length 2048] [--windows 8]

The default text is the Python reference that comes with the interpreter. The cache's descales are
1, so nothing is calibrated on the text.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from flash_attn import flash_attn_func, flash_attn_with_kvcache, fp8


def through_fp8_cache(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    k_cache, v_cache = (x.new_empty(x.shape, dtype=torch.float8_e4m3fn) for x in (k, v))
    return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0, **options)


def through_rotated_cache(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return through_fp8_cache(fp8.rotate(q), fp8.rotate(k), v, **options)


KINDS: dict[str, Callable[..., Tensor]] = {
    "bf16": flash_attn_func,
    "FP8 cache": through_fp8_cache,
    "rotated cache": through_rotated_cache,
    "fp8.attention": fp8.attention,
}


def layer_attention(
    attend: Callable[..., Tensor], layer: Any, *inputs: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """For a model whose layers are all plainly causal, on windows without padding."""
    q, k, v = (x.transpose(1, 2) for x in inputs[:3])
    return attend(q, k, v, softmax_scale=scaling, causal=True), None


@torch.no_grad()
def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one like Llama")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--length", type=int, default=2048, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    text = options.text.read_text() if options.text else "\n\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    count = options.length * options.windows
    if options.length < 2 or not 0 < count <= len(tokens):
        parser.error(f"--windows of --length 2 or more must fit the text's {len(tokens)} tokens")
    windows = torch.tensor(tokens[:count], device=options.device).view(-1, 1, options.length)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.to(options.device)
    found = {}
    for number, (name, attend) in enumerate(KINDS.items()):
        AttentionInterface.register(f"kind_{number}", partial(layer_attention, attend))
        model.set_attn_implementation(f"kind_{number}")
        losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in windows]
        found[name] = math.exp(sum(losses) / len(losses))
        print(f"{name:14} {found[name]:.3f}  {found[name] / found['bf16'] - 1:+.2%}", flush=True)
    return found


if __name__ == "__main__":
    main()
