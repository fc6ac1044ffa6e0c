"""`register()` against transformers' eager attention."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers
from transformers import masking_utils

from dropin.models import LAYERS, LENGTH, batch, build, check_against_eager, results
from dropin.support import DEVICES, our_kernels
from flash_attn.integrations.transformers import register

pytestmark = pytest.mark.sampled(4)

NAME = register()
CAUSAL_LM = transformers.AutoModelForCausalLM
DECODERS = ["llama", "gemma2", "gpt_oss"]
CASES = [
    *((kind, layout) for kind in DECODERS for layout in ("full", "left", "holes", "packed")),
    *((kind, layout) for kind in ("bert", "modernbert", "t5") for layout in ("full", "right")),
    ("llama4_text", "left"),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_outputs_and_gradients_match_eager(kind, layout, device):
    check_against_eager(kind, NAME, layout, device)


@pytest.mark.slow
def test_pretrained_model_gives_eager_logits_and_greedy_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = ["The capital of France is", "Count with me: one, two, three, four, five, six,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    assert not real.all()
    model = CAUSAL_LM.from_pretrained(name, dtype=torch.float32, attn_implementation=NAME)

    @torch.no_grad()
    def run():
        tokens = model.generate(**inputs, max_new_tokens=8, min_new_tokens=8, do_sample=False)
        return model(**inputs).logits[real], tokens

    with our_kernels("cpu", forward=9 * model.config.num_hidden_layers):
        logits, tokens = run()
    model.set_attn_implementation("eager")
    with our_kernels("cpu", forward=0):
        eager_logits, eager_tokens = run()
    torch.testing.assert_close(logits, eager_logits, atol=1e-3, rtol=1e-4)
    assert torch.equal(tokens, eager_tokens)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_matches_eager(kind, cache):
    def logits(implementation):
        return (
            build(kind, implementation, auto=CAUSAL_LM)
            .eval()
            .generate(
                **batch("left"),
                max_new_tokens=4,
                do_sample=False,
                cache_implementation=cache,
                output_logits=True,
                return_dict_in_generate=True,
            )
            .logits
        )

    with our_kernels("cpu", forward=4 * LAYERS):
        found = logits(NAME)
    torch.testing.assert_close(found, logits("eager"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("all_ones_mask", [False, True])
def test_collator_offsets_separate_documents(all_ones_mask):
    inputs, starts = batch("packed"), torch.tensor([0, 13, 14, LENGTH], dtype=torch.int32)
    expected = results(build("gemma2", "eager"), inputs)["out"]
    if all_ones_mask:  # but for the last token, so that the mask is not dropped
        inputs["attention_mask"] = (torch.arange(LENGTH) < LENGTH - 1)[None]
    model = build("gemma2", NAME)
    found = model(**inputs, cu_seq_lens_q=starts, cu_seq_lens_k=starts).last_hidden_state
    torch.testing.assert_close(found[:, :-1], expected[:, :-1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["full", "left", "packed"])
@pytest.mark.parametrize(
    "create", [masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask]
)
def test_usual_masks_are_not_written_out(create, layout):
    inputs = batch(layout)
    embeddings = torch.empty(*inputs["input_ids"].shape, 0)
    padding, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    mask = create(build("gemma2", NAME).config, embeddings, padding, None, position_ids=positions)
    assert mask.written_out is None
    assert (mask.real_keys is not None) == (layout == "left")
    assert (mask.documents is not None) == (layout == "packed")


@pytest.mark.parametrize("source", ["overlay", "tensor"])
def test_any_other_mask_is_obeyed(source):
    def run(implementation):
        model = build("llama", implementation)
        mask = masking_utils.create_causal_mask(
            (model if source == "overlay" else build("llama", "eager")).config,
            torch.empty(2, LENGTH, 0),
            None,
            None,
            or_mask_function=lambda batch, head, query, key: key < 9,
        )
        return model(**batch("full"), attention_mask=mask).last_hidden_state

    torch.testing.assert_close(run(NAME), run("eager"), atol=1e-4, rtol=1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("kind", "layout", "part", "written_out"),
    [
        ("llama", "left", "model", False),
        ("gemma2", "packed", "model", True),
        ("gemma2", "packed", "layers", False),
    ],
)
def test_compiles_without_graph_breaks(kind, layout, part, written_out):
    model, inputs, has_bias = build(kind, NAME), batch(layout), set()

    def backend(graph, example_inputs):
        for node in graph.graph.nodes:
            if "attention_forward" in str(node.target):
                names = [argument.name for argument in node.target._schema.arguments]
                has_bias.add(node.args[names.index("bias")] is not None)
        return graph

    expected = results(model, inputs)
    torch.compiler.reset()
    for module in [model] if part == "model" else model.layers:
        module.compile(fullgraph=True, backend=backend)
    torch.testing.assert_close(results(model, inputs), expected, atol=1e-4, rtol=1e-4)
    assert has_bias == {written_out}


def test_gradient_checkpointing():
    model, inputs = build("gemma2", NAME).train(), batch("left")
    expected = results(model, inputs)
    model.gradient_checkpointing_enable()
    with our_kernels("cpu", 2 * LAYERS, LAYERS):
        torch.testing.assert_close(results(model, inputs), expected)


def test_mask_moves_between_devices():
    model, inputs = build("llama", NAME), batch("left")
    embeddings = torch.empty(2, LENGTH, 0)
    mask = masking_utils.create_causal_mask(
        model.config, embeddings, inputs["attention_mask"], None
    )
    assert mask.to("meta").real_keys.is_meta


def test_model_with_its_own_attention_is_refused():
    with pytest.raises(TypeError, match="outside transformers' attention interface"):
        build("bloom", NAME)(**batch("full"))


def test_what_is_not_implemented_is_named():
    model, inputs = build("llama", NAME), batch("full")
    with pytest.raises(NotImplementedError, match="'indices'"):
        model(**inputs, indices=torch.zeros(1))
    with pytest.warns(UserWarning, match="output_attentions"):
        model(**inputs, output_attentions=True)


def test_timing_example(capsys):
    main = runpy.run_path(Path(__file__).parents[2] / "examples" / "time_llama_step.py")["main"]
    with our_kernels("cpu", 2, 2):
        main(
            [
                "--tokens=16",
                "--layers=1",
                "--kv-heads=1",
                "--vocabulary=50",
                "--steps=1",
                "--device=cpu",
            ]
        )
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["sdpa", NAME]
    assert float(rows[0][-1]) == pytest.approx(float(rows[1][-1]), abs=0.02)


def test_indices_beside_a_mask_that_lacks_them_are_refused():
    model, tokens = build("llama", NAME), batch("full")["input_ids"]
    for layer in model.layers:
        layer.self_attn.indexer = None  # as in layers that leave their indices to the attention
    everything = torch.ones(len(tokens), 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool)
    with pytest.raises(NotImplementedError, match="'indices'"):
        model(tokens, attention_mask=everything, indices=torch.zeros(1))
