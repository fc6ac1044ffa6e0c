"""vLLM's attention layers, builders and metadata on our backend, against the oracle."""

import dataclasses

import pytest
import torch
from serving import calls
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.config import AttentionConfig, CacheConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
)
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.utils import create_fast_prefill_custom_backend
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from dropin.support import DEVICES, our_kernels
from dropin.under_vllm import machine
from flash_attn._problem import FP8, Problem
from flash_attn._verify import oracle

machine.prepare()
pytestmark = pytest.mark.parametrize("device", DEVICES)

# A new prompt, a later chunk, decoding, drafts, and a request and five rows that only pad.
MIX = calls.Scenario(
    lengths=(0, 70, 150, 33, 0),
    queries=(40, 21, 1, 4, 0),
    appended=1,
    spare_rows=(0, 5),
    heads=8,
    kv_heads=2,
    page_size=16,
    options={"causal": True, "softmax_scale": 0.2},
)
SCALES = {"whole": (0.02, 0.03), "per head": ([0.02, 0.004], [0.05, 0.03])}


def mix(options=None, **changes):
    return dataclasses.replace(MIX, options=MIX.options | (options or {}), **changes)


def build(scenario, device, scales="whole"):
    """A cache call whose slopes and scales are a layer's, and so the same for each sequence."""
    call, batch = calls.build(scenario, device), len(scenario.lengths)
    if scenario.alibi:
        call["alibi_slopes"] = call["alibi_slopes"][0]
    for letter, scale in zip("kv", SCALES[scales], strict=True) if scenario.fp8 else ():
        call[f"{letter}_descale"] = torch.tensor(scale, device=device).expand(batch, 2)
    return call


def configuration(call):
    cache_dtype = "fp8" if call["k_cache"].dtype is FP8 else "auto"
    return VllmConfig(
        attention_config=AttentionConfig(backend="CUSTOM"),
        cache_config=CacheConfig(block_size=call["k_cache"].shape[1], cache_dtype=cache_dtype),
    )


class Layer:
    """One of vLLM's layers with the options and the cache of a call."""

    def __init__(self, call, kind=Attention, config=None, layout=KVCacheLayout.LBNHC, **options):
        q, k_cache, v_cache = call["q"], call["k_cache"], call["v_cache"]
        self.config = config = config or configuration(call)
        if "window_size" in call:
            options["per_layer_sliding_window"] = call["window_size"][0] + 1
        if "alibi_slopes" in call:
            options["alibi_slopes"] = call["alibi_slopes"].tolist()
        if v_cache.shape != k_cache.shape:
            options["head_size_v"] = v_cache.shape[-1]
        for ours, theirs in (("softcap", "logits_soft_cap"), ("learnable_sink", "sinks")):
            options |= {theirs: call[ours]} if ours in call else {}
        self.name = f"layers.{len(config.compilation_config.static_forward_context)}.attn"
        with set_current_vllm_config(config), set_default_torch_dtype(q.dtype), q.device:
            self.module = kind(
                *q.shape[1:], call["softmax_scale"], num_kv_heads=k_cache.shape[2],
                cache_config=config.cache_config, prefix=self.name, **options,
            )  # fmt: skip
        for letter in "kv" if "k_descale" in call else ():
            scale = call[f"{letter}_descale"][0]
            setattr(self.module, f"_{letter}_scale", scale if scale.stride(0) else scale[0])
        pages = stored(call)
        shape, order = (2, *pages.shape), layout.stride_order
        layers = torch.empty_permuted(shape, order, dtype=pages.dtype, device=q.device)
        self.module.kv_cache = layers[1].copy_(pages)
        _, heads, page_size, _ = pages.shape
        self.spec = AttentionSpec(
            block_size=page_size, num_kv_heads=heads, head_size=q.shape[2], dtype=pages.dtype
        )
        self.device = q.device

    def builder(self, backend=None):
        builder_class = (backend or self.module.get_attn_backend()).get_builder_cls()
        return builder_class(self.spec, [self.name], self.config, self.device)

    def context(self, metadata, step):
        slots = {self.name: step.slot_mapping}
        return set_forward_context({self.name: metadata}, self.config, slot_mapping=slots)

    def __call__(self, q, k, v, step, backend=None):
        with self.context(self.builder(backend).build(0, step), step):
            return self.module(q.flatten(1), k, v).unflatten(1, (q.shape[1], -1))


def stored(call):
    """The call's caches as vLLM holds them."""
    halves = call["k_cache"], call["v_cache"]
    halves = [x.view(torch.uint8) if x.dtype is FP8 else x for x in halves]
    return torch.cat(halves, -1).transpose(1, 2)


def step_of(call, **fields):
    starts, before = call["cu_seqlens_q"], call["cache_seqlens"]
    ends, slots = before + starts.diff(), torch.full((len(call["q"]),), -1)
    for b in range(len(ends) if "k" in call else 0):
        pages, offsets = calls.address(call, b, int(before[b]), int(ends[b]))
        slots[calls.rows_of(call, b)] = pages * call["k_cache"].shape[1] + offsets
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts.cpu(),
        seq_lens=ends,
        seq_lens_cpu_upper_bound=ends.cpu(),
        num_reqs=len(ends),
        num_actual_tokens=int(starts[-1]),
        max_query_len=int(starts.diff().max()),
        max_seq_len=int(ends.max()),
        block_table_tensor=call["block_table"],
        slot_mapping=slots.to(starts.device),
        **{"causal": call["causal"], **fields},
    )


def judge(out, layer, call):
    expected = calls.after_append(call)
    calls.assert_same(layer.module.kv_cache, stored(expected))
    tensors = call["q"], expected["k_cache"], expected["v_cache"]
    oracle.verify(oracle.Results(out), *tensors, calls.problem_of(call))


def attend(layer, call):
    return layer(call["q"], call["k"], call["v"], step_of(call))


EVERYTHING = mix({"window_size": (19, 0), "softcap": 2.0}, alibi=True, sink=True)
SCENARIOS = {
    "plain": MIX,
    "fp16": mix(dtype=torch.float16),
    "decoding": mix(queries=(1, 1, 1, 1, 0)),
    "one key head": mix(kv_heads=1, head_dim=80, page_size=48),
    "narrower values": mix(head_dim=192, value_dim=128),
    "window": mix({"window_size": (19, 0)}),
    "softcap": mix({"softcap": 2.0}),
    "alibi": mix(alibi=True),
    "sinks": mix(sink=True),
    "not causal": mix({"causal": False}),
    "not causal, window": mix({"causal": False, "window_size": (7, 7)}),
    "everything": EVERYTHING,
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_mixed_batch_is_one_call(name, device):
    call = build(SCENARIOS[name], device)
    layer = Layer(call)
    with our_kernels(device, 1):
        out = attend(layer, call)
    judge(out, layer, call)


def test_fp32(device):
    call = build(mix(dtype=torch.float32), device)
    layer = Layer(call)
    judge(attend(layer, call), layer, call)


@pytest.mark.parametrize("layout", KVCacheLayout)
def test_each_layout_of_the_cache(layout, device):
    call = build(MIX, device)
    layer = Layer(call, layout=layout)
    judge(attend(layer, call), layer, call)


@pytest.mark.parametrize("scales", SCALES)
def test_an_fp8_cache(scales, device):
    call = build(dataclasses.replace(EVERYTHING, fp8="kv"), device, scales)
    layer = Layer(call)
    judge(attend(layer, call), layer, call)


def test_a_query_that_the_model_has_quantised(device):
    call = build(mix(fp8="kv"), device)
    layer, step = Layer(call), step_of(call)
    call["q"], call["q_descale"] = (call["q"] * 8).to(FP8), torch.full((5, 2), 0.125, device=device)
    layer.module._q_scale.fill_(0.125)
    with layer.context(layer.builder().build(0, step), step):
        out = layer.module(call["q"], call["k"], call["v"], output_dtype=torch.bfloat16)
    judge(out.view(call["q"].shape), layer, call)


def test_sinks_that_are_loaded_after_the_layer_is_made(device):
    call = build(mix(sink=True), device)
    sinks = torch.nn.Parameter(torch.zeros(8, dtype=torch.bfloat16, device=device), False)
    layer = Layer(call | {"learnable_sink": sinks})
    call["learnable_sink"] = sinks.copy_(call["learnable_sink"]).float()
    judge(attend(layer, call), layer, call)


def test_a_warm_up_writes_nothing(device):
    call = build(MIX, device)
    layer, step = Layer(call), step_of(call)
    step.slot_mapping.fill_(-1)
    layer(call["q"], call["k"], call["v"], step)
    calls.assert_same(layer.module.kv_cache, stored(call))
    with set_forward_context(None, layer.config):
        assert not layer.module(call["q"], call["k"], call["v"]).any()


@pytest.mark.parametrize("fp8", ["", "kv"])
def test_a_shared_cache_is_read_at_its_writers_scales(fp8, device):
    call = build(mix(fp8=fp8), device)
    writer = Layer(call)
    unscaled = {name: x for name, x in call.items() if "descale" not in name}
    reader = Layer(unscaled, config=writer.config, kv_sharing_target_layer_name=writer.name)
    reader.module.kv_cache = writer.module.kv_cache
    attend(writer, call)
    judge(reader(call["q"], -call["k"], -call["v"], step_of(call)), reader, call)


def test_a_shared_cache_in_a_fast_prefill(device):
    call = build(mix(lengths=MIX.lengths[:4], queries=MIX.queries[:4]), device)
    writer = Layer(call)
    reader = Layer(call, config=writer.config, kv_sharing_target_layer_name=writer.name)
    reader.module.kv_cache = writer.module.kv_cache
    attend(writer, call)
    last = call["cu_seqlens_q"][1:].long() - 1
    step = step_of(call, logits_indices_padded=last, num_logits_indices=4, max_logits_per_req=1)
    backend = create_fast_prefill_custom_backend("Fast", reader.module.get_attn_backend())
    out = reader(call["q"][last], None, None, step, backend)
    expected = calls.after_append(call)
    problem = calls.problem_of(call)._replace(cu_seqlens_q=torch.arange(5, device=device).int())
    tensors = call["q"][last], expected["k_cache"], expected["v_cache"]
    oracle.verify(oracle.Results(out), *tensors, problem)


def test_chunked_local_attention(device):
    scenario = mix({"attention_chunk": 32}, lengths=MIX.lengths[:4], queries=MIX.queries[:4])
    call = build(scenario, device)
    layer = Layer(call, ChunkedLocalAttention, attention_chunk_size=32)
    judge(attend(layer, call), layer, call)


@pytest.mark.parametrize("reach", [None, 7])
@pytest.mark.parametrize("kind", ["encoder_only", "encoder"])
def test_an_encoder_sees_both_ways_and_has_no_cache(kind, reach, device):
    window = {} if reach is None else {"window_size": (reach, reach)}
    call = build(mix(window, lengths=(0,) * 5, alibi=True, fp8="kv"), device)
    layer = Layer(call, EncoderOnlyAttention if kind != "encoder" else Attention, attn_type=kind)
    layer.module.kv_cache = torch.tensor([])
    starts = call["cu_seqlens_q"]
    problem = Problem(0.2, reach and -reach, reach, True, starts, starts)
    problem = problem._replace(alibi_slopes=call["alibi_slopes"])
    oracle.verify(oracle.Results(attend(layer, call)), call["q"], call["k"], call["v"], problem)


def test_cross_attention_fills_its_cache_once(device):
    encoded = build(mix({"causal": False}, lengths=(0,) * 3, queries=(40, 7, 18)), device)
    layer, expected = Layer(encoded, CrossAttention), calls.after_append(encoded)
    sources = encoded["cu_seqlens_q"].diff()
    for lengths, queries, k, v in [
        ((0, 0, 0), (3, 1, 2), encoded["k"], encoded["v"]),
        ((3, 1, 2), (1, 1, 1), None, None),
    ]:
        call = build(mix(lengths=lengths, queries=queries, appended=None), device)
        step = step_of(call, encoder_seq_lens=sources, encoder_seq_lens_cpu=sources.cpu().numpy())
        step.block_table_tensor = encoded["block_table"]
        out = layer(call["q"], k, v, step)
        problem = calls.problem_of(encoded)._replace(cu_seqlens_q=call["cu_seqlens_q"])
        tensors = call["q"], expected["k_cache"], expected["v_cache"]
        oracle.verify(oracle.Results(out), *tensors, problem)
        calls.assert_same(layer.module.kv_cache, stored(expected))


def captured(run, device):
    """What repeats its work on the same tensors. On a CPU a trace does, which reads no value."""
    if device == "cpu":
        return make_fx(run)()
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


# Of 6 requests and 80 rows. The first is the uniform batch on which vLLM captures.
REPLAYS = [
    ((0, 0, 0, 0, 0, 0), (1, 1, 1, 1, 1, 1)),
    ((0, 70, 150, 33, 0, 0), (40, 21, 1, 4, 0, 0)),
    ((220, 0, 0, 0, 0, 0), (80, 0, 0, 0, 0, 0)),
    ((9, 300, 15, 16, 17, 64), (1, 1, 1, 1, 1, 1)),
]


@pytest.mark.parametrize("fp8", ["", "kv"])
@pytest.mark.parametrize("scenario", [MIX, EVERYTHING], ids=["plain", "everything"])
def test_one_graph_replays_any_mix(scenario, fp8, device):
    def padded(lengths, queries):
        changes = {"lengths": lengths, "queries": queries, "spare_rows": (0, 80 - sum(queries))}
        call = build(dataclasses.replace(scenario, fp8=fp8, **changes), device)
        table = call["block_table"]
        call["block_table"] = torch.nn.functional.pad(table, (0, 24 - table.shape[1]))
        for name in ("k_cache", "v_cache"):
            pages, call[name] = call[name], call[name].new_zeros(40, *call[name].shape[1:])
            call[name][: len(pages)] = pages
        return call

    first, *others = (padded(*replay) for replay in REPLAYS)
    layer, step, out = Layer(first), step_of(first), torch.empty_like(first["q"])
    module, builder = layer.module, layer.builder()
    assert builder.get_cudagraph_support(layer.config, layer.spec) is AttentionCGSupport.ALWAYS
    metadata = builder.build_for_cudagraph_capture(step)
    q, k, v = first["q"], first["k"], first["v"]

    def run():
        module.impl.do_kv_cache_update(module, k, v, module.kv_cache, step.slot_mapping)
        module.impl.forward(module, q, k, v, module.kv_cache, metadata, out)

    replay = captured(run, device)
    for call in others:
        for name in ("query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping"):
            getattr(step, name).copy_(getattr(step_of(call), name))
        for name in "qkv":
            first[name].copy_(call[name])
        module.kv_cache.copy_(stored(call))
        builder.update_draft_decode_metadata(metadata)
        replay()
        options = {name: first[name] for name in ("alibi_slopes", "learnable_sink") if name in call}
        judge(out, layer, call | options)


@pytest.mark.parametrize(
    "field",
    [
        {"causal": torch.ones(5, dtype=torch.int32)},
        {"mm_req_doc_ranges": {0: [(2, 9)]}},
        {"rswa_prefix_lens": torch.ones(5, dtype=torch.int32)},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_step_that_needs_another_mask_raises(field, device):
    call = build(MIX, device)
    with pytest.raises(NotImplementedError, match=next(iter(field))):
        Layer(call).builder().build(0, step_of(call, **field))


def test_ranges_do_not_concern_a_layer_that_opts_out(device):
    call = build(MIX, device)
    layer, step = Layer(call, use_mm_prefix=False), step_of(call, mm_req_doc_ranges={0: [(2, 9)]})
    judge(layer(call["q"], call["k"], call["v"], step), layer, call)


@pytest.mark.parametrize("name", ["output_scale", "output_block_scale"])
def test_a_quantised_output_raises(name, device):
    call = build(MIX, device)
    module, q = Layer(call).module, call["q"]
    with pytest.raises(NotImplementedError, match=name):
        module.impl.forward(module, q, q, q, module.kv_cache, None, q, **{name: torch.ones(1)})


@pytest.mark.parametrize("name", ["use_alibi_sqrt", "dual_chunk_attention_config"])
def test_an_unknown_option_of_a_layer_raises(name, device):
    with pytest.raises((TypeError, ValueError), match=name):
        Layer(build(MIX, device), **{name: True})


@pytest.mark.parametrize("cache_dtype", ["fp8_e5m2", "float16"])
def test_a_model_that_names_the_backend_gets_its_refusals_too(cache_dtype, device):
    config = VllmConfig(cache_config=CacheConfig(cache_dtype=cache_dtype))
    backend = AttentionBackendEnum.CUSTOM.get_class()
    with pytest.raises(NotImplementedError, match=cache_dtype):
        Layer(build(MIX, device), config=config, attn_backend=backend)
