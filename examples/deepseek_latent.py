"""Decodes a small DeepSeek-V3 from a paged latent cache, and compares with transformers' logits.

    python examples/deepseek_latent.py

transformers expands each token's latent vector into a key and a value for every head. Here the two
projections that do so are moved to the queries and to the result, as DeepSeek-V2's paper describes
(DeepSeek-AI, 2024). All heads then attend to the cache itself: 512 latent channels, which are the
values too, and 64 rotary ones. The weights are random.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave

from flash_attn import flash_attn_with_kvcache

PAGE_SIZE = 64


@dataclass
class Sequences:
    """What all layers' caches share."""

    lengths: Tensor
    block_table: Tensor


class LatentAttention(nn.Module):
    """Takes the place of a `DeepseekV3Attention`, with its weights."""

    def __init__(self, layer: Any, sequences: Sequences) -> None:
        super().__init__()
        self.layer, self.sequences = layer, sequences
        channels = layer.kv_lora_rank + layer.qk_rope_head_dim
        pages = sequences.block_table.numel()
        self.cache = layer.o_proj.weight.new_empty(pages, PAGE_SIZE, 1, channels)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> tuple[Tensor, None]:
        layer, rank, plain = self.layer, self.layer.kv_lora_rank, self.layer.qk_nope_head_dim
        expansion = layer.kv_b_proj.weight.unflatten(0, (layer.num_heads, -1))
        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden_states)))
        q = q.unflatten(-1, (layer.num_heads, -1))
        k = layer.kv_a_proj_with_mqa(hidden_states)[:, :, None]
        q_rotary, k_rotary = apply_rotary_pos_emb_interleave(
            q[..., plain:], k[..., rank:], *position_embeddings, unsqueeze_dim=2
        )
        q_latent = torch.einsum("bshd,hdr->bshr", q[..., :plain], expansion[:, :plain])
        latent = flash_attn_with_kvcache(
            torch.cat([q_latent, q_rotary], -1),
            self.cache,
            self.cache[..., :rank],
            k=torch.cat([layer.kv_a_layernorm(k[..., :rank]), k_rotary], -1),
            cache_seqlens=self.sequences.lengths,
            block_table=self.sequences.block_table,
            softmax_scale=layer.scaling,
            causal=True,
        )
        out = torch.einsum("bshr,hdr->bshd", latent, expansion[:, plain:])
        return layer.o_proj(out.flatten(2)), None


def small_model() -> DeepseekV3ForCausalLM:
    """With the real model's head sizes."""
    config = DeepseekV3Config(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=64,
        initializer_range=0.08,
        attn_implementation="eager",
    )
    return DeepseekV3ForCausalLM(config).eval()


def decode(model: Any, prompts: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """All the tokens that the model was given, and their logits. It decodes greedily."""
    batch, device = len(prompts), prompts.device
    pages = batch * -(-(prompts.shape[1] + steps) // PAGE_SIZE)
    table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)
    sequences = Sequences(torch.zeros(batch, dtype=torch.int32, device=device), table)
    for block in model.model.layers:
        block.self_attn = LatentAttention(block.self_attn, sequences)
    given, logits, tokens = [], [], prompts
    for _ in range(steps + 1):
        positions = sequences.lengths[:, None] + torch.arange(tokens.shape[1], device=device)
        given.append(tokens)
        logits.append(model(tokens, position_ids=positions, use_cache=False).logits)
        sequences.lengths += tokens.shape[1]
        tokens = logits[-1][:, -1:].argmax(-1)
    for block in model.model.layers:
        block.self_attn = block.self_attn.layer
    return torch.cat(given, 1), torch.cat(logits, 1)


@torch.no_grad()
def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    model = small_model().to(options.device, getattr(torch, options.dtype))
    tokens, logits = decode(model, torch.randint(512, (2, 60), device=options.device), steps=12)
    expected = model(tokens).logits.float()
    error = float((logits - expected).norm() / expected.norm())
    print(f"the logits of {tokens.numel()} tokens differ from transformers' by {error:.1e}")
    return error


if __name__ == "__main__":
    main()
