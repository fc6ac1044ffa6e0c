"""Trains a small byte-level GPT on packed documents.

    pip install ".[torch]"
    python examples/train_gpt.py              # on the GPU if there is one
    python examples/train_gpt.py --compare    # again on PyTorch's attention; the losses must agree

Documents are laid end to end and cut into rows, so nothing is padded. Segment IDs keep each
document from seeing its neighbours. The default text is the topics of Python's own `help()`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

from flash_attn import flash_attn_func

# (q, k, v, document IDs) -> output, all laid out as (batch, length, ...).
Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

HEAD_DIM = 32
NO_TARGET = -100


def flash_attention(q: Tensor, k: Tensor, v: Tensor, documents: Tensor) -> Tensor:
    return flash_attn_func(q, k, v, causal=True, segment_ids=documents)


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor, documents: Tensor) -> Tensor:
    mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.to_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, documents: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        x = x + self.to_output(self.attention(q, k, v, documents).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, length: int, attention: Attention) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(length, width) * 0.1)
        self.blocks = nn.ModuleList(Block(width, attention) for _ in range(layers))
        self.to_logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor, documents: Tensor) -> Tensor:
        x = self.bytes(tokens) + self.positions
        for block in self.blocks:
            x = block(x, documents)
        return self.to_logits(x)


def batches(text: str, batch: int, length: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Endless (tokens, document IDs, targets). Each paragraph is a document."""
    paragraphs = [paragraph.encode() for paragraph in text.split("\n\n") if paragraph.strip()]
    stream = torch.tensor(list(b"".join(paragraphs)))
    if len(stream) <= length:
        raise SystemExit(f"the text has {len(stream)} bytes, but a row needs {length + 1}")
    owners = torch.repeat_interleave(torch.tensor([len(paragraph) for paragraph in paragraphs]))
    generator = torch.Generator().manual_seed(0)
    while True:
        at = torch.randint(len(stream) - length, (batch, 1), generator=generator)
        at = at + torch.arange(length)
        targets = stream[at + 1].masked_fill(owners[at + 1] != owners[at], NO_TARGET)
        yield stream[at], owners[at], targets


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
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(tokens, documents)
            loss = functional.cross_entropy(logits.mT, targets, ignore_index=NO_TARGET)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 1 or step % 10 == 0:
            print(f"{attention.__name__}  step {step:4}  loss {losses[-1]:.4f}", flush=True)
    return losses


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a file with blank lines between documents")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEAD_DIM}")
    parser.add_argument("--compare", action="store_true", help="check against PyTorch's attention")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.length, options.layers, options.width) < 1:
        parser.error("sizes and counts must be at least 1")
    if options.width % HEAD_DIM:
        parser.error(f"--width must be a multiple of {HEAD_DIM}, not {options.width}")
    if options.text and not options.text.is_file():
        parser.error(f"--text must be a file, which {options.text} is not")
    return options


def run(
    train: Callable[..., list[float]], ours: Attention, peer: Attention, options: argparse.Namespace
) -> None:
    """Trains with `ours`, and under --compare again with `peer`."""
    losses = train(ours, options)
    if options.compare:
        gap = (torch.tensor(losses) - torch.tensor(train(peer, options))).abs().max()
        print(f"largest difference between the loss curves: {gap:.2e}")
        if not gap < 0.05:
            raise SystemExit("the loss curves disagree")


def main() -> None:
    run(train, flash_attention, pytorch_attention, parse())


if __name__ == "__main__":
    main()
