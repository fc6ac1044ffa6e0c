"""Small real transformers models, and their comparison with eager attention."""

import copy

import torch
import transformers

from dropin.support import assert_as_accurate, our_kernels, working_dtype

LENGTH, LAYERS, VOCABULARY = 40, 2, 50
DOCUMENTS = (13, 1, 26)
_SHARED = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
    # Large weights make attention sharp enough for a wrong mask or cap to show.
    "initializer_range": 0.15,
    "pad_token_id": 0,
}
_DECODER = {**_SHARED, "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": None}
_T5GEMMA2 = {
    **_DECODER,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
}
_CONFIGS = {
    "llama": _DECODER,
    "gemma2": {
        **_DECODER,
        "sliding_window": 7,
        "attn_logit_softcapping": 1.5,
        "query_pre_attn_scalar": 9,
    },
    # Every expert is chosen, since rounding could change a choice.
    "gpt_oss": {**_DECODER, "sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},
    # Its attention layers never get the window.
    "phimoe": {**_DECODER, "sliding_window": 7, "num_local_experts": 2},
    # Its attention layers never get the positions.
    "gpt_bigcode": {**_SHARED, "bos_token_id": None, "eos_token_id": None},
    "eurobert": {**_DECODER, "bos_token_id": 1, "mask_token_id": 1},
    "llama4_text": {
        **_DECODER,
        "attention_chunk_size": 9,
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
    "bert": {**_SHARED, "attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
    "modernbert": {**_SHARED, "local_attention": 10, "global_attn_every_n_layers": 2},
    "t5": {
        "d_model": 64,
        "d_ff": 64,
        "d_kv": 16,
        "num_heads": 4,
        "num_layers": LAYERS,
        "vocab_size": VOCABULARY,
        "dropout_rate": 0.0,
    },
    "t5gemma2": {
        "encoder": {"text_config": _T5GEMMA2, "vision_config": _SHARED, "mm_tokens_per_image": 4},
        "decoder": _T5GEMMA2,
    },
    "recurrent_gemma": {
        **_DECODER,
        "lru_width": 64,
        "attention_window_size": 7,
        "block_types": ["attention", "recurrent"],
    },
    "gemma4_text": {
        **_T5GEMMA2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": 2 * _T5GEMMA2["layer_types"],
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
    },
    "deepseek_v32": {
        **_SHARED,
        "eos_token_id": None,
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "index_topk": 9,
        "index_n_heads": 8,
    },
    "deepseek_v4": {
        **_SHARED,
        "eos_token_id": None,
        "num_hidden_layers": 3,
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "sliding_window": 7,
        "moe_intermediate_size": 16,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_topk": 3,
        "index_n_heads": 16,
    },
    "moshi": {**_DECODER, "ffn_dim": 64},
    "kolibri1_1": {
        **_DECODER,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_num_heads": 2,
    },
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 2, "vocab_size": VOCABULARY},
}


def build(kind, implementation, device="cpu", dtype=torch.float32, auto=transformers.AutoModel):
    """The weights depend on `kind` alone, and are exact in bf16."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_CONFIGS[kind]))
    model = auto.from_config(config, attn_implementation=implementation)
    for name, parameter in model.named_parameters():
        values = parameter.data.normal_() if name.endswith("sinks") else parameter.data
        parameter.data = values.bfloat16().to(dtype)
    return model.to(device)


def batch(layout, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    inputs = {"input_ids": torch.randint(1, VOCABULARY, (2, LENGTH), generator=generator)}
    if layout == "packed":
        inputs["input_ids"] = inputs["input_ids"][:1]
        inputs["position_ids"] = torch.cat([torch.arange(n) for n in DOCUMENTS])[None]
    elif layout != "full":
        padding = {"left": slice(11), "right": slice(-11, None), "holes": slice(3, 30, 4)}[layout]
        inputs["attention_mask"] = torch.ones(2, LENGTH, dtype=torch.int64)
        inputs["attention_mask"][0, padding] = 0
    return {name: x.to(device) for name, x in inputs.items()}


def results(model, inputs, apart=False, **extras):
    """The real tokens' outputs and every parameter's gradient. `apart` unpacks the documents."""
    if model.config.is_encoder_decoder:
        extras["decoder_input_ids"] = inputs["input_ids"][:, :17]
    calls = [inputs]
    if apart:
        calls = [{"input_ids": ids} for ids in inputs["input_ids"].split(DOCUMENTS, 1)]
    out = torch.cat([model(**x, **extras, use_cache=False).last_hidden_state for x in calls], 1)
    if "attention_mask" in inputs and not model.config.is_encoder_decoder:
        out = out[inputs["attention_mask"].bool()]
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(out, parameters, weights.to(out), materialize_grads=True)
    return {"out": out.detach(), **dict(zip(names, gradients, strict=True))}


def check_against_eager(kind, implementation, layout, device, **extras):
    inputs, dtype = batch(layout, device), working_dtype(device)
    model = build(kind, implementation, device, dtype)
    calls = {"t5": 3 * LAYERS, "t5gemma2": 2 * LAYERS, "recurrent_gemma": 1}.get(kind, LAYERS)
    with our_kernels(device, calls, calls, "mask" if kind == "llama4_text" else None):
        found = results(model, inputs, **extras)
    apart = layout == "packed"  # eager attention does not separate every model's documents
    exact = results(build(kind, "eager", device), inputs, apart)
    peer = exact if device == "cpu" else results(build(kind, "eager", device, dtype), inputs, apart)
    assert_as_accurate(found, peer, exact)
