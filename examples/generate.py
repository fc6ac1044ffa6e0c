"""Greedy generation with continuous batching, over a paged KV cache.

    pip install ".[transformers]"
    python examples/generate.py "What is the capital of France?" "Name three fish." --compare
    python examples/generate.py --random-weights --device cuda --dtype bfloat16

transformers supplies a Llama model's weights and its layers other than attention. A step packs
the next token of each answer, and chunks of prompts, into one batch. One call of
`flash_attn_with_kvcache` per layer rotates, appends and attends for all of them. A finished request
gives its place and its pages to a waiting one, and the pages with which all prompts begin are
computed once. On a GPU one captured graph serves every step, whatever its mix.
"""

import argparse
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any

import torch
import transformers

from flash_attn import flash_attn_with_kvcache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("What is the capital of France?", "Explain in one sentence why the sky is blue.")
BATCH, STEP_TOKENS = 4, 16


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    limit: int  # of `tokens`
    cached: int = 0  # how many of them have their keys in `pages`
    pages: list[int] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached


# Requests, each with the number of its pending tokens that a step takes.
Step = list[tuple[Request, int]]


class Decoder:
    """A Llama model with a paged cache. Its inputs keep their addresses, as a graph needs."""

    def __init__(
        self, model: Any, batch: int, rows: int, longest: int, page_size: int, use_graph: bool
    ) -> None:
        config, pages_each = model.config, -(-longest // page_size)
        self.model, self.batch, self.rows, self.page_size = model, batch, rows, page_size
        self.free_pages = list(range(batch * pages_each))
        shape = (len(self.free_pages), page_size, config.num_key_value_heads, config.head_dim)
        self.keys, self.values = torch.empty(
            2, config.num_hidden_layers, *shape, dtype=model.dtype, device=model.device
        )
        positions = torch.arange(longest, device=model.device)[None]
        tables = model.model.rotary_emb(self.keys, positions)
        # transformers repeats each angle for the two halves of a head.
        self.cos, self.sin = (table[0].chunk(2, dim=-1)[0].contiguous() for table in tables)

        self.tokens, self.starts, self.lengths, self.table, self.likeliest = (
            torch.zeros(size, dtype=torch.int32, device=model.device)
            for size in (rows, batch + 1, batch, (batch, pages_each), batch)
        )
        self.use_graph = use_graph
        self.replay: Callable[[], None] | None = None

    def next_tokens(self, step: Step) -> list[int]:
        """The likeliest token after each request's chunk."""
        used = self.load(step)
        if not self.use_graph:
            self.forward(used)
        elif self.replay is None:
            self.forward(self.rows)  # which loads every kernel before the capture
            self.replay = captured(lambda: self.forward(self.rows))
        else:
            self.replay()
        return self.likeliest[: len(step)].tolist()

    def load(self, step: Step) -> int:
        """Spare places become sequences without tokens, and no sequence owns the spare rows."""
        tokens = [x for r, count in step for x in r.tokens[r.cached : r.cached + count]]
        counts = padded([count for _, count in step], self.batch, 0)
        pages = padded([r.pages for r, _ in step], self.batch, [])
        self.tokens.copy_(torch.tensor(padded(tokens, self.rows, 0)))
        self.starts.copy_(torch.tensor([0, *accumulate(counts)]))
        self.lengths.copy_(torch.tensor(padded([r.cached for r, _ in step], self.batch, 0)))
        self.table.copy_(torch.tensor([padded(row, self.table.shape[1], -1) for row in pages]))
        return len(tokens)

    def forward(self, rows: int) -> None:
        body = self.model.model
        hidden = body.embed_tokens(self.tokens[:rows])
        for layer, k_cache, v_cache in zip(body.layers, self.keys, self.values, strict=True):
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
                cu_seqlens_q=self.starts,
                cache_seqlens=self.lengths,
                block_table=self.table,
                causal=True,
            )
            hidden = hidden + attention.o_proj(out.flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        last_rows = hidden[self.starts[1:] - 1]
        self.likeliest.copy_(self.model.lm_head(body.norm(last_rows)).argmax(-1))


def padded(values: list[Any], length: int, filler: Any) -> list[Any]:
    return values + [filler] * (length - len(values))


def captured(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def schedule(running: Iterable[Request], rows: int) -> Step:
    """Answers advance first, and prompts fill the rows that remain."""
    step = []
    for request in sorted(running, key=lambda request: request.pending):
        if count := min(request.pending, rows):
            step.append((request, count))
            rows -= count
    return step


def serve(decoder: Decoder, requests: Iterable[Request], kept: int, end: int | None) -> None:
    """Runs each request to its limit or to the token `end`, and frees all but `kept` pages."""
    waiting = deque(requests)
    running: list[Request] = []
    while waiting or running:
        while waiting and len(running) < decoder.batch:
            running.append(waiting.popleft())
        step = schedule(running, decoder.rows)
        for request, count in step:
            while len(request.pages) * decoder.page_size < request.cached + count:
                request.pages.append(decoder.free_pages.pop())
        for (request, count), token in zip(step, decoder.next_tokens(step), strict=True):
            request.cached += count
            if request.pending == 0:
                request.tokens.append(token)
                if token == end or len(request.tokens) >= request.limit:
                    running.remove(request)
                    decoder.free_pages += request.pages[kept:]


@torch.inference_mode()
def generate(
    model: Any,
    prompts: Sequence[list[int]],
    count: int,
    page_size: int,
    use_graph: bool,
    batch: int = BATCH,
    step_tokens: int = STEP_TOKENS,
    end: int | None = None,
) -> list[list[int]]:
    """The `count` tokens that follow each prompt, or those up to and including `end`."""
    longest = max(map(len, prompts)) + count
    decoder = Decoder(model, min(batch, len(prompts)), step_tokens, longest, page_size, use_graph)
    # Only whole pages are shared, and a prompt's last token must run to give its answer's first.
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    kept = len(list(takewhile(lambda column: len(set(column)) == 1, columns))) // page_size
    prefix = Request(prompts[0][: kept * page_size], limit=0)
    if kept:
        serve(decoder, [prefix], kept, end)
    requests = [
        Request(list(x), len(x) + count, prefix.cached, list(prefix.pages)) for x in prompts
    ]
    serve(decoder, requests, kept, end)
    return [request.tokens[len(x) :] for request, x in zip(requests, prompts, strict=True)]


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
    parser.add_argument("--batch", type=positive, default=BATCH, help="requests served at once")
    parser.add_argument(
        "--step-tokens", type=positive, default=STEP_TOKENS, help="the most tokens in one step"
    )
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
    end = None if tokenizer is None else tokenizer.eos_token_id
    sizes = options.batch, options.step_tokens
    answers = generate(model, prompts, options.tokens, options.page_size, use_graph, *sizes, end)
    for text, prompt, answer in zip(options.prompts, prompts, answers, strict=True):
        shown = answer if tokenizer is None else tokenizer.decode(answer, skip_special_tokens=True)
        print(f"> {text}\n{shown}")
        if options.compare:
            expected = transformers_tokens(model, prompt, options.tokens)
            if answer != expected:
                raise SystemExit(f"transformers generates {expected}, not {answer}")
            print(f"(all {len(answer)} tokens match transformers')")


if __name__ == "__main__":
    main()
