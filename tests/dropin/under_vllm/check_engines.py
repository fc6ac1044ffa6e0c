"""Whole engines on tiny random models, against transformers in fp32."""

import contextlib

import pytest
import tokenizers
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from dropin.support import DEVICES
from dropin.under_vllm import machine
from flash_attn.backends import selection

machine.prepare()

SIZES = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 64}
# Between them: windows, a softcap, ALiBi, sinks and shared caches.
MODELS = {
    "llama": transformers.LlamaConfig(**GROUPED),
    "gemma2": transformers.Gemma2Config(
        **GROUPED, sliding_window=12, attn_logit_softcapping=2.0, query_pre_attn_scalar=64
    ),
    "bloom": transformers.BloomConfig(**SIZES),
    "granite": transformers.AutoConfig.for_model(
        "granite_swa", **GROUPED, sliding_window=12, attention_multiplier=0.125
    ),
    "gemma4": transformers.Gemma4TextConfig(
        **GROUPED | {"num_hidden_layers": 4},
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=12,
        num_kv_shared_layers=2,
        global_head_dim=128,
        vocab_size_per_layer_input=128,
        hidden_size_per_layer_input=16,
    ),
}
# Of a token's log-probability.
TOLERANCES = {"cpu": 1e-3, "cuda": 0.05}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


@contextlib.contextmanager
def engine(model, folder, device, backend="CUSTOM", **options):
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(SIZES["vocab_size"])}, "0")
    tokenizer = transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    if device == "cpu":  # where vLLM's own operators are missing
        options |= {"dtype": "float32", "enforce_eager": True}
        options["compilation_config"] = {"custom_ops": ["none"]}
    else:
        options |= {"dtype": "float16", "gpu_memory_utilization": 0.1}
        # In full graphs, vLLM's default backend strays from transformers.
        graphs = "FULL" if backend == "CUSTOM" else "NONE"
        options["compilation_config"] = {"mode": "NONE", "cudagraph_mode": graphs}
    with selection.record() as runs:
        llm = LLM(
            str(folder),
            attention_backend=backend,
            max_model_len=128,
            max_num_seqs=4,
            block_size=16,
            kv_cache_memory_bytes=1 << 22,
            **options,
        )
        yield llm
    llm.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()
    assert bool(runs) == (backend == "CUSTOM")


def prompts():
    """The last waits for a place in the batch, and then finds two of its pages in the cache."""
    first, *others = (torch.randint(3, 128, (n,)).tolist() for n in (50, 3, 20, 1, 9))
    return [{"prompt_token_ids": ids} for ids in (first, *others[:3], first[:40] + others[3])]


def chances(answer):
    """The log-probability of each token that was picked."""
    steps = zip(answer.logprobs, answer.token_ids, strict=True)
    return torch.tensor([each[token].logprob for each, token in steps])


def random_model(kind, config):
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_an_engine_picks_the_tokens_of_transformers(name, device, tmp_path):
    model = random_model(transformers.AutoModelForCausalLM, MODELS[name])
    with engine(model, tmp_path, device, max_num_batched_tokens=32) as llm:
        results = llm.generate(prompts(), GREEDY)
    if name in ("llama", "bloom"):  # the others have windows, whose pages vLLM has let go
        assert results[-1].num_cached_tokens == 32
    for result in results:
        prompt, answer = result.prompt_token_ids, result.outputs[0]
        logits = model(torch.tensor([prompt + answer.token_ids[:-1]])).logits
        expected = logits[0, len(prompt) - 1 :].log_softmax(-1)
        for peer in (expected[range(8), answer.token_ids], expected.amax(-1)):
            torch.testing.assert_close(chances(answer), peer, rtol=0, atol=TOLERANCES[device])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_an_engine_picks_the_tokens_of_the_default_backend(name, tmp_path):
    model, asked = random_model(transformers.AutoModelForCausalLM, MODELS[name]), prompts()
    answers = []
    for backend in ("CUSTOM", None):
        with engine(model, tmp_path, "cuda", backend, max_num_batched_tokens=32) as llm:
            answers.append([result.outputs[0] for result in llm.generate(asked, GREEDY)])
    for ours, theirs in zip(*answers, strict=True):
        # Where they part, the two tokens must have tied. What follows has different contexts.
        same = [a == b for a, b in zip(ours.token_ids, theirs.token_ids, strict=True)]
        steps = [*same, False].index(False) + 1
        found, expected = chances(ours)[:steps], chances(theirs)[:steps]
        torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCES["cuda"])


@pytest.mark.parametrize("device", DEVICES)
def test_an_encoder_gives_the_states_of_transformers(device, tmp_path):
    model, asked = random_model(transformers.AutoModel, transformers.BertConfig(**SIZES)), prompts()
    pooling = {"task": "token_embed", "use_activation": False}
    with engine(model, tmp_path, device, runner="pooling", pooler_config=pooling) as llm:
        results = llm.encode(asked, pooling_task="token_embed")
    for prompt, result in zip(asked, results, strict=True):
        expected = model(torch.tensor([prompt["prompt_token_ids"]])).last_hidden_state[0]
        found = result.outputs.data.float()
        torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCES[device])
