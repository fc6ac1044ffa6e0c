"""`register()` on what the oldest transformers lacks."""

import pytest
import torch
import transformers

from dropin.models import batch, build, results
from dropin.support import our_kernels
from dropin.test_transformers_serving import CAUSAL_LM, generate_batch
from dropin.test_transformers_unusual import NAME, assert_as_eager
from flash_attn.integrations import _transformers_batching


@pytest.mark.skipif("kolibri1_1" not in transformers.CONFIG_MAPPING, reason="upgrade transformers")
@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_that_an_indexer_would_mix_are_refused(use_cache):
    def run(implementation, layout="left"):
        return build("kolibri1_1", implementation).eval()(**batch(layout), use_cache=use_cache)[0]

    assert_as_eager(run)
    assert_as_eager(lambda name: run(name, "full"))
    with pytest.raises(NotImplementedError, match="indexed_attention layers choose their keys"):
        run(NAME, "packed")


@pytest.mark.slow
def test_a_compiled_step_appends_to_overlapping_pages(monkeypatch):
    model, attend = build("llama", NAME, auto=CAUSAL_LM), _transformers_batching.attend
    expected = generate_batch(model)
    compiled = torch.compile(attend, backend="aot_eager", dynamic=True)

    def compiled_if_paged(layer, query, key, value, step, *rest):
        chosen = attend if step["block_table"] is None else compiled
        return chosen(layer, query, key, value, step, *rest)

    monkeypatch.setattr(_transformers_batching, "attend", compiled_if_paged)
    torch.testing.assert_close(generate_batch(model), expected)


@pytest.mark.parametrize("layout", ["full", "left"])
@pytest.mark.parametrize("kind", ["deepseek_v32", "deepseek_v4"])
def test_deepseek_trains_and_generates_as_eager(kind, layout):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("upgrade transformers")

    def run(implementation):
        model = build(kind, implementation, auto=CAUSAL_LM).eval()
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        logits = model.generate(**batch(layout), max_new_tokens=5, **options).logits
        return {"logits": torch.stack(logits), **results(model.model, batch(layout))}

    layers = build(kind, NAME).config.num_hidden_layers
    with our_kernels("cpu", 6 * layers, layers):
        found = run(NAME)
    torch.testing.assert_close(found, run("eager"), atol=1e-3, rtol=1e-3)
    if kind == "deepseek_v4":  # the other makes its masks itself
        with pytest.raises(NotImplementedError, match="layers choose their keys"):
            build(kind, NAME)(**batch("packed"), use_cache=False)
