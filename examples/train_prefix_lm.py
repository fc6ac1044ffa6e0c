"""Trains the model of train_gpt.py as a prefix LM, with a new mask at every step.

    python examples/train_prefix_lm.py     # takes train_gpt.py's options

The first half of each packed document is its prompt, whose tokens all see each other. The rest is
predicted causally. So each key is seen by one interval of queries.
"""

from __future__ import annotations

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from train_gpt import GPT, NO_TARGET, Attention, batches, parse, run

from flash_attn import flash_attn_func, masks


def flash_attention(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    return flash_attn_func(q, k, v, mask=mask)


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask.to_dense()).transpose(1, 2)


def prefix_mask(documents: Tensor) -> tuple[masks.Mask, Tensor]:
    """From ascending IDs (batch, length): the mask, and which tokens are prompts."""
    length = documents.shape[1]
    position = torch.arange(length, device=documents.device)
    first = torch.searchsorted(documents, documents)
    end = torch.searchsorted(documents, documents, right=True)
    is_prompt = position < (first + end) // 2
    start = torch.where(is_prompt, first, position)
    return masks.from_intervals(start[:, None, :, None], end[:, None, :, None], length), is_prompt


def train(attention: Attention, options: argparse.Namespace) -> list[float]:
    torch.manual_seed(0)
    device = torch.device(options.device)
    model = GPT(options.width, options.layers, options.length, attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    text = options.text.read_text() if options.text else "\n\n".join(topics.values())
    data = batches(text, options.batch, options.length)
    losses = []
    for step in range(1, options.steps + 1):
        tokens, documents, targets = (x.to(device) for x in next(data))
        mask, is_prompt = prefix_mask(documents)  # once, for all layers
        targets = targets.masked_fill(is_prompt, NO_TARGET)  # a prompt sees its own next token
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = functional.cross_entropy(model(tokens, mask).mT, targets, ignore_index=NO_TARGET)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 1:
            print(mask)
        if step == 1 or step % 10 == 0:
            print(f"{attention.__name__}  step {step:4}  loss {losses[-1]:.4f}", flush=True)
    return losses


def main() -> None:
    run(train, flash_attention, pytorch_attention, parse())


if __name__ == "__main__":
    main()
