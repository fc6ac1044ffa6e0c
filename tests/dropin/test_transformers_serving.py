"""`generate_batch` and static caches on `register()`, against `generate` in eager attention."""

from unittest import mock

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import input_outputs, model_runner

from dropin.models import LAYERS, LENGTH, VOCABULARY, batch, build
from dropin.support import DEVICES, assert_as_accurate, our_kernels, working_dtype
from flash_attn.integrations import _transformers_batching
from flash_attn.integrations.transformers import register

pytestmark = pytest.mark.sampled(4)

NAME = register()
CAUSAL_LM = transformers.AutoModelForCausalLM
NEW_TOKENS = 9
# The longest takes several chunks, and the last starts like it.
PROMPTS = [[7 * n % (VOCABULARY - 1) + 1 for n in range(*r)] for r in ((37,), (2, 5), (21,))]


@pytest.fixture
def calls(monkeypatch):
    """The public functions that continuous batching calls, by name."""
    spies = {}
    for name in ("flash_attn_varlen_func", "flash_attn_with_kvcache"):
        spies[name] = mock.Mock(wraps=getattr(_transformers_batching, name))
        monkeypatch.setattr(_transformers_batching, name, spies[name])
    return spies


def generate_batch(model, **options):
    """Each prompt's greedy tokens, and their log-probabilities."""
    greedy = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    page = (
        "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    )
    config = transformers.ContinuousBatchingConfig(
        num_blocks=64, max_batch_tokens=16, return_logprobs=True, **{page: 4}, **options
    )
    outputs = list(model.generate_batch(PROMPTS, greedy, config).values())
    assert [(x.prompt_ids, x.error) for x in outputs] == [(prompt, None) for prompt in PROMPTS]
    return [x.generated_tokens for x in outputs], torch.tensor([x.logprobs for x in outputs])


@torch.no_grad()
def eager_logprobs(kind, tokens, device, dtype):
    model, rows = build(kind, "eager", device, dtype, CAUSAL_LM).eval(), []
    for prompt, new in zip(PROMPTS, tokens, strict=True):
        ids = torch.tensor([prompt + new], device=device)
        logits = model(ids).logits[0, len(prompt) - 1 : -1]
        rows.append(logits.float().log_softmax(1)[range(len(new)), new])
    return {"out": torch.stack(rows).cpu()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "phimoe"])
def test_generate_batch_gives_the_tokens_of_generate(kind, device, calls):
    """In fp32, where no near tie decides a token."""
    model, eager = (build(kind, name, device, auto=CAUSAL_LM).eval() for name in (NAME, "eager"))
    tokens, logprobs = generate_batch(model, use_cuda_graph=False)
    assert model.config._attn_implementation == NAME
    assert calls["flash_attn_varlen_func"].called
    # transformers has no block table for a model with sliding layers.
    assert calls["flash_attn_with_kvcache"].called == (kind == "llama")
    for prompt, found in zip(PROMPTS, tokens, strict=True):
        ids = torch.tensor([prompt], device=device)
        expected = eager.generate(ids, max_new_tokens=NEW_TOKENS, eos_token_id=-1)
        assert found == expected[0, len(prompt) :].tolist()
    exact = eager_logprobs(kind, tokens, device, torch.float32)["out"]
    torch.testing.assert_close(logprobs, exact, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_generate_batch_with_padded_steps(kind, device, monkeypatch):
    """A GPU pads them anyway, for its graphs."""
    initialise, dtype = model_runner.ModelRunner.__init__, working_dtype(device)

    def with_padding(runner, *arguments, **keywords):
        initialise(runner, *arguments, **keywords)
        assert runner.pad_inputs == (device != "cpu")
        runner.pad_inputs = True

    monkeypatch.setattr(model_runner.ModelRunner, "__init__", with_padding)
    model = build(kind, NAME, device, dtype, CAUSAL_LM)
    tokens, logprobs = generate_batch(model, max_requests_per_batch=4)
    peer, exact = (eager_logprobs(kind, tokens, device, x) for x in (dtype, torch.float32))
    assert_as_accurate({"out": logprobs}, peer, exact)


def test_a_reset_of_the_inputs_is_awaited(monkeypatch):
    buffers, synchronize = mock.Mock(io_pairs=[]), mock.Mock()
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    input_outputs.ContinuousBatchingAsyncIOs.reset(buffers)
    synchronize.assert_called_with(buffers.compute_stream.device)


@pytest.mark.gpu
def test_generate_batch_waits_for_a_slow_reset_of_its_inputs(monkeypatch):
    reset = input_outputs.HostDeviceIOPair.reset

    def late_reset(pair):
        torch.cuda._sleep(200_000_000)
        reset(pair)

    monkeypatch.setattr(input_outputs.HostDeviceIOPair, "reset", late_reset)
    model = build("llama", NAME, "cuda", torch.bfloat16, CAUSAL_LM)
    tokens, logprobs = generate_batch(model, use_async_batching=True, max_requests_per_batch=4)
    dtypes = torch.bfloat16, torch.float32
    assert_as_accurate(
        {"out": logprobs}, *(eager_logprobs("llama", tokens, "cuda", x) for x in dtypes)
    )


def test_other_implementations_are_left_to_transformers(calls):
    generate_batch(build("llama", "paged|eager", auto=CAUSAL_LM))
    assert not any(function.called for function in calls.values())


@pytest.mark.parametrize(
    "extra",
    [{"dropout": 0.1}, {"position_bias": torch.zeros(1)}, {"attention_mask": torch.ones(1)}],
)
def test_what_the_paged_cache_cannot_take_is_named(extra):
    attend, x = transformers.AttentionInterface()[NAME], torch.zeros(1, 1, 1, 8)
    name = next(iter(extra)).replace("attention_mask", "a mask")
    with pytest.raises(NotImplementedError, match=f"passes {name} .* paged cache"):
        attend(None, x, x, x, **{"attention_mask": None, **extra}, write_index=[])


def last_step(kind, implementation, layout, device, dtype, prepare=lambda model, cache: model):
    """The last token on a static cache, with its masks made in advance as in `generate`."""
    model, inputs = build(kind, implementation, device, dtype).eval(), batch(layout, device)
    ids, padding = inputs["input_ids"], inputs.get("attention_mask")
    cache = transformers.StaticCache(transformers.LlamaConfig(num_hidden_layers=LAYERS), 300)
    with torch.no_grad():
        model(ids[:, :-1], None if padding is None else padding[:, :-1], past_key_values=cache)
    embeddings = torch.empty(2, 1, 0, dtype=dtype, device=device)
    masks = transformers.masking_utils.create_masks_for_generate(
        model.config, embeddings, padding, cache
    )
    return model, prepare(model, cache)(ids[:, -1:], masks, past_key_values=cache)[0]


def poison_unused_slots(model, cache):
    for layer in cache.layers:
        layer.keys[:, :, LENGTH:] = layer.values[:, :, LENGTH:] = torch.nan
    return model


@torch.no_grad()
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "layout", "is_compiled"),
    [("llama", "full", True), ("gemma2", "left", True), ("gpt_oss", "left", False)],
)
def test_a_static_step_reads_no_unused_slot(kind, layout, is_compiled, device):
    def prepare(model, cache):
        torch.compiler.reset()
        poison_unused_slots(model, cache)
        return torch.compile(model, fullgraph=True, backend="eager", disable=not is_compiled)

    dtype = working_dtype(device)
    with our_kernels(device, 2 * LAYERS):
        found = last_step(kind, NAME, layout, device, dtype, prepare)[1]
    peer, exact = (last_step(kind, "eager", layout, device, x)[1] for x in (dtype, torch.float32))
    assert_as_accurate({"out": found}, {"out": peer}, {"out": exact})


@torch.no_grad()
@pytest.mark.parametrize("layout", ["holes", "right"])
def test_a_static_step_with_other_padding(layout):
    found, exact = (last_step("llama", x, layout, "cpu", torch.float32)[1] for x in (NAME, "eager"))
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=1e-4)


def test_a_static_step_has_gradients():
    def run(implementation):
        model, out = last_step("gemma2", implementation, "left", "cpu", torch.float32)
        return torch.autograd.grad(out[..., 0].sum(), list(model.parameters()))

    torch.testing.assert_close(run(NAME), run("eager"), atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("device", DEVICES)
def test_one_compiled_step_serves_every_length(device):
    """Here the mask is made inside the graph."""
    ids, dtype, graphs = batch("full", device)["input_ids"], working_dtype(device), []

    def run(implementation, dtype):
        model = step = build("llama", implementation, device, dtype).eval()
        cache = transformers.StaticCache(model.config, 300)
        model(ids[:, :-3], past_key_values=cache)
        if implementation == NAME:
            torch.compiler.reset()
            poison_unused_slots(model, cache)
            step = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        tokens = [x.clone() for x in ids[:, -3:].split(1, 1)]
        return {"out": torch.cat([step(x, past_key_values=cache)[0] for x in tokens], 1)}

    assert_as_accurate(run(NAME, dtype), run("eager", dtype), run("eager", torch.float32))
    assert len(graphs) == 1
