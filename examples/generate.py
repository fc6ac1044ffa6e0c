"""Greedy generation for a batch of prompts, over a paged KV cache.

    pip install ".[transformers]"
    python examples/generate.py "What is the capital of France?" "Name three fish." --compare
    python examples/generate.py --random-weights --device cuda --dtype bfloat16

transformers supplies a Llama model's weights and its layers other than attention. One call of
`flash_attn_with_kvcache` per layer rotates, appends and attends. On a GPU the decode step is
captured once and replayed as the lengths advance and the block table grows.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from flash_attn import flash_attn_with_kvcache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("What is the capital of France?", "Explain in one sentence why the sky is blue.")


class PagedCache:
    """Every layer's pages, handed out as the sequences grow."""

    def __init__(self, model: Any, batch: int, longest: int, page_size: int) -> None:
        config, pages_each = model.config, -(-longest // page_size)
        shape = (batch * pages_each, page_size, config.num_key_value_heads, config.head_dim)
        self.keys, self.values = torch.empty(
            2, config.num_hidden_layers, *shape, dtype=model.dtype, device=model.device
        )
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=model.device)
        self.table = self.lengths.new_full((batch, pages_each), -1)
        self._page_size = page_size
        self._free_pages = list(range(batch * pages_each))
        self._pages_held = [0] * batch

    def reserve(self, sequence: int, tokens: int) -> None:
        """Gives a sequence enough pages for `tokens` in all."""
        while self._pages_held[sequence] * self._page_size < tokens:
            self.table[sequence, self._pages_held[sequence]] = self._free_pages.pop()
            self._pages_held[sequence] += 1


class Decoder:
    """A Llama model that keeps its history in a `PagedCache`."""

    def __init__(self, model: Any, cache: PagedCache, longest: int) -> None:
        self.model, self.cache = model, cache
        positions = torch.arange(longest, device=model.device)[None]
        tables = model.model.rotary_emb(cache.keys, positions)
        # transformers repeats each angle for the two halves of a head.
        self.cos, self.sin = (table[0].chunk(2, dim=-1)[0].contiguous() for table in tables)

    def next_tokens(self, tokens: Tensor, sequences: slice) -> Tensor:
        """Feeds (sequences, new tokens) to the model, and returns each one's likeliest next."""
        cache, body = self.cache, self.model.model
        hidden = body.embed_tokens(tokens)
        for layer, k_cache, v_cache in zip(body.layers, cache.keys, cache.values, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            q, k, v = (
                project(normed).unflatten(-1, (-1, attention.head_dim))
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            out = flash_attn_with_kvcache(
                q,
                k_cache,
                v_cache,
                k,
                v,
                rotary_cos=self.cos,
                rotary_sin=self.sin,
                rotary_interleaved=False,
                cache_seqlens=cache.lengths[sequences],
                block_table=cache.table[sequences],
                causal=True,
            )
            hidden = hidden + attention.o_proj(out.flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        cache.lengths[sequences] += tokens.shape[1]
        return self.model.lm_head(body.norm(hidden[:, -1:])).argmax(-1)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@torch.inference_mode()
def generate(
    model: Any, prompts: Sequence[list[int]], count: int, page_size: int, use_graph: bool
) -> list[list[int]]:
    """The `count` tokens that follow each prompt."""
    longest = max(map(len, prompts)) + count
    cache = PagedCache(model, len(prompts), longest, page_size)
    decoder = Decoder(model, cache, longest)
    latest = torch.empty(len(prompts), 1, dtype=torch.long, device=model.device)
    for i, prompt in enumerate(prompts):
        cache.reserve(i, len(prompt))
        tokens = torch.tensor([prompt], device=model.device)
        latest[i : i + 1] = decoder.next_tokens(tokens, slice(i, i + 1))

    def decode_step() -> None:
        latest.copy_(decoder.next_tokens(latest, slice(None)))

    step: Callable[[], None] = decode_step
    generated = [latest.clone()]
    for done in range(1, count):
        for i, prompt in enumerate(prompts):
            cache.reserve(i, len(prompt) + done)
        if use_graph and done == 2:  # the first step has loaded every kernel
            step = captured(decode_step)
        step()
        generated.append(latest.clone())
    return torch.cat(generated, dim=1).tolist()


def transformers_tokens(model: Any, prompt: list[int], count: int) -> list[int]:
    """What transformers generates by itself, up to and including an end token."""
    tokens = torch.tensor([prompt], device=model.device)
    result = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return list(result[0, len(prompt) :].tolist())


def random_model() -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).eval()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=MODEL, help="a Llama chat model's hub name or folder")
    source.add_argument("--random-weights", action="store_true", help="a tiny model over bytes")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--tokens", type=positive, default=32, help="how many to generate")
    parser.add_argument("--page-size", type=positive, default=16)
    parser.add_argument("--compare", action="store_true", help="fail unless transformers agrees")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    if options.random_weights:
        model, tokenizer = random_model(), None
        prompts = [[0, *text.encode()] for text in options.prompts]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
        if model.config.model_type != "llama":
            raise SystemExit(f"{options.model} is a {model.config.model_type} model, not a Llama")
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        chats = [[{"role": "user", "content": text}] for text in options.prompts]
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
    model = model.to(options.device, getattr(torch, options.dtype))

    use_graph = model.device.type == "cuda"
    answers = generate(model, prompts, options.tokens, options.page_size, use_graph)
    for text, prompt, answer in zip(options.prompts, prompts, answers, strict=True):
        if tokenizer is not None and tokenizer.eos_token_id in answer:
            answer = answer[: answer.index(tokenizer.eos_token_id) + 1]
        shown = answer if tokenizer is None else tokenizer.decode(answer, skip_special_tokens=True)
        print(f"> {text}\n{shown}")
        if options.compare:
            expected = transformers_tokens(model, prompt, options.tokens)
            if answer != expected:
                raise SystemExit(f"transformers generates {expected}, not {answer}")
            print(f"(all {len(answer)} tokens match transformers')")


if __name__ == "__main__":
    main()
