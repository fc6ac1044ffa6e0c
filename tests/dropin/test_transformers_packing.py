"""Packed `position_ids` on `register()`, against each document alone in eager attention."""

import pytest
import torch
import transformers
from transformers import masking_utils

from dropin.models import DOCUMENTS, LAYERS, LENGTH, batch, build
from dropin.support import DEVICES, assert_as_accurate, our_kernels, working_dtype
from flash_attn.integrations.transformers import register

NAME = register()
ROWS = [(13, 1, 26), (22, 18)]
IDS = batch("full")["input_ids"]
POSITIONS = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ROWS])

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def each_alone(kind, positions=POSITIONS):
    model = build(kind, "eager").eval()

    def row(ids, positions, lengths):
        pieces = zip(ids.split(lengths), positions.split(lengths), strict=True)
        return torch.cat([model(x[None], position_ids=p[None])[0][0] for x, p in pieces])

    return torch.stack(list(map(row, IDS, positions, ROWS)))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def cache_options(cache, config):
    if cache == "static":
        return {"past_key_values": transformers.StaticCache(config, max_cache_len=LENGTH + 5)}
    return {"use_cache": cache == "dynamic"}


@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "llama4_text", "gpt_bigcode"])
def test_documents_do_not_see_each_other(kind, cache):
    model = build(kind, NAME).eval()
    found = model(IDS, position_ids=POSITIONS, **cache_options(cache, model.config))[0]
    assert_same(found, each_alone(kind))


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_backend_separates_documents_beside_a_cache(device):
    inputs, dtype = batch("packed", device), working_dtype(device)

    def apart(dtype):
        model, documents = build("llama", "eager", device, dtype), inputs["input_ids"]
        return {"out": torch.cat([model(x)[0] for x in documents.split(DOCUMENTS, 1)], 1)}

    with our_kernels(device, LAYERS):
        found = build("llama", NAME, device, dtype)(**inputs, use_cache=True)[0]
    assert_as_accurate({"out": found}, apart(dtype), apart(torch.float32))


def test_an_encoder_separates_documents():
    found = build("eurobert", NAME).eval()(IDS, position_ids=POSITIONS)[0]
    assert_same(found, each_alone("eurobert"))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("kind", "cache"),
    [("llama", "dynamic"), ("llama", "static"), ("gpt_oss", "dynamic"), ("llama4_text", "dynamic")],
)
def test_compiled_model_separates_documents(kind, cache):
    model = build(kind, NAME).eval()
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="eager")
    found = model(IDS, position_ids=POSITIONS, **cache_options(cache, model.config))[0]
    assert_same(found, each_alone(kind))


def test_a_document_may_start_at_any_position_and_have_gaps():
    positions = POSITIONS + 2
    positions[0, :13] += 50
    positions[1, 30:] += 7
    found = build("llama", NAME)(IDS, position_ids=positions)[0]
    model = build("llama", "eager")
    assert_same(found[0], each_alone("llama", positions)[0])
    assert_same(found[1:, 22:], model(IDS[1:, 22:], position_ids=positions[1:, 22:])[0])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_used_cache_is_seen_whole(kind, compiled):
    def run(implementation):
        model = build(kind, implementation).eval()
        options = cache_options("static", model.config)
        model(IDS[:, :3], **options)
        if compiled and implementation == NAME:
            torch.compiler.reset()
            model.compile(fullgraph=True, backend="eager")
        return model(IDS, position_ids=POSITIONS, **options)[0]

    assert_same(run(NAME), run("eager"))


def test_a_mask_has_the_say():
    inputs = {"attention_mask": torch.ones_like(IDS), "position_ids": POSITIONS}
    assert_same(*(build("llama", name)(IDS, **inputs)[0] for name in (NAME, "eager")))


def test_a_mask_made_in_advance_follows_the_positions():
    model = build("llama", NAME)
    mask = masking_utils.create_causal_mask(model.config, torch.empty(2, LENGTH, 0), None, None)
    positions = torch.arange(LENGTH).repeat(2, 1)
    assert_same(model(IDS, mask, positions)[0], build("llama", "eager")(IDS)[0])
    assert_same(model(IDS, mask, positions.copy_(POSITIONS))[0], each_alone("llama"))


@pytest.mark.parametrize("is_packed", [False, True])
def test_only_packed_rows_pay_for_segment_ids(is_packed):
    config, embeddings = build("llama", NAME).config, torch.empty(2, LENGTH, 0)
    positions = POSITIONS if is_packed else torch.arange(LENGTH)[None]
    cache = transformers.DynamicCache(config=config)
    mask = masking_utils.create_causal_mask(config, embeddings, None, cache, position_ids=positions)
    assert mask.written_out is None
    assert (mask.documents is not None) == is_packed


def test_positions_that_python_cannot_read():
    model = build("llama", NAME).eval()
    found = torch.vmap(lambda ids, positions: model(ids[None], position_ids=positions[None])[0][0])
    assert_same(found(IDS, POSITIONS), each_alone("llama"))
    assert model.to("meta")(IDS.to("meta"))[0].shape == (*IDS.shape, model.config.hidden_size)
