"""Times one training step of a transformers Llama under each attention implementation.

    pip install ".[transformers]"
    python examples/time_llama_step.py

By default the layers have Llama-3-8B's shape, with random bf16 weights. A step is the forward, the
loss, the backward and an AdamW update. Implementations take turns, so that they share any drift.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Sequence

import torch
import transformers

from flash_attn.integrations.transformers import register

HEAD_SIZE = 128


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--kv-heads", type=int, default=8, help="each serves four query heads")
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--steps", type=int, default=10, help="timed for each implementation")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no GPU; on a CPU try --device cpu --tokens 256 --kv-heads 1")
    return options


def build_model(options: argparse.Namespace) -> transformers.PreTrainedModel:
    width = 4 * options.kv_heads * HEAD_SIZE
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_attention_heads=4 * options.kv_heads,
        num_key_value_heads=options.kv_heads,
        num_hidden_layers=options.layers,
        vocab_size=options.vocabulary,
        max_position_embeddings=options.tokens,
        use_cache=False,
    )
    with torch.device(options.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    torch.manual_seed(0)
    model = build_model(options)
    # The update does all its work at a rate of 0, and every step then has the same loss to compare.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    tokens = torch.randint(options.vocabulary, (1, options.tokens), device=options.device)
    names = ["sdpa", register(), *(["flash_attention_2"] if tokens.is_cuda else [])]

    def step(name: str) -> tuple[float, float]:
        model.set_attn_implementation(name)
        start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()  # which waits for the device
        return 1e3 * (time.perf_counter() - start), value

    losses = {name: step(name)[1] for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(options.steps):
        for name in names:
            times[name].append(step(name)[0])

    device = torch.cuda.get_device_name(tokens.device) if tokens.is_cuda else options.device
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'implementation':<20}{'median ms':>10}{'least':>10}{'most':>10}{'loss':>10}")
    for name, samples in times.items():
        figures = (statistics.median(samples), min(samples), max(samples))
        print(f"{name:<20}{''.join(f'{x:>10.1f}' for x in figures)}{losses[name]:>10.4f}")


if __name__ == "__main__":
    main()
