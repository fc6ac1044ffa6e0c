"""The benchmark's peers on AMD, against stand-ins with AITER's parameters and conventions."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import flash_attn
from flash_attn._cli.bench import choose_peers
from flash_attn.bench import contenders, measure, plot
from flash_attn.bench.cell import Cell
from flash_attn.bench.results import Machine, Settings

SMALL = Cell("small", False, 2, 32, 32, 4, 2, 16, causal=True, dtype="float32")
CACHED = replace(SMALL, seqlen_q=1, seqlen_k=272, causal=False, extra="decode")
PAGED = replace(CACHED, extra="paged", cache_lengths=(272, 48))
CELLS = {
    "dense": SMALL,
    "window-backward": replace(SMALL, window_left=9, backward=True),
    "whole-step": replace(SMALL, backward=True, whole_step=True),
    "packed-backward": replace(SMALL, extra="packed", batch=1, lengths=(20, 12), backward=True),
    "dropout": replace(SMALL, extra="dropout"),
    "decode": CACHED,
    "decode-ragged": replace(CACHED, seqlen_k=41),
    "decode-several": replace(CACHED, seqlen_q=3, causal=True),
    "paged": PAGED,
    "paged-window": replace(PAGED, window_left=9),
    "chunk": replace(PAGED, seqlen_q=20, causal=True),
    "chunk-in-part-of-a-page": replace(
        PAGED, seqlen_q=20, causal=True, cache_lengths=(272, 45), page_size=32
    ),
    "decode-on-small-pages": replace(PAGED, cache_lengths=(272, 45), page_size=4),
    "mixed": replace(PAGED, seqlen_q=20, causal=True, query_lengths=(20, 1)),
}
AITER_PEERS = ("aiter", "aiter-triton")


def training_function(ours):
    def function(q, k, v, *, deterministic=True, return_lse=False, **options):
        assert not deterministic
        assert return_lse or not q.requires_grad
        out = ours(q, k, v, **options)
        return (out, None) if return_lse else out

    return function


def on_pages(q, k, v, starts, lengths, table, **options):
    assert q.dim() == 3 and starts.dtype == lengths.dtype == table.dtype == torch.int32
    parts = [
        flash_attn.flash_attn_with_kvcache(
            q[None, start:end], k, v, cache_seqlens=int(length), block_table=row[None], **options
        )[0]
        for (start, end), length, row in zip(pairwise(starts), lengths, table, strict=True)
    ]
    return torch.cat(parts)


def paged_attention_v1(out, workspace, q, k, v, *, block_tables, context_lens, **options):
    partitions = -(-options["max_context_len"] // options["partition_size"])
    assert workspace.nbytes >= partitions * (out.nbytes + 8 * out[..., 0].numel())
    assert options["kv_cache_layout"] == "NHD"
    starts = torch.arange(len(q) + 1, dtype=torch.int32)
    rules = {"softmax_scale": options["scale"], "window_size": (options["sliding_window"] - 1, -1)}
    return out.copy_(on_pages(q, k, v, starts, context_lens, block_tables, **rules))


def mha_batch_prefill_func(q, k, v, *, cu_seqlens_q, kv_indptr, kv_page_indices, **options):
    assert len(kv_page_indices) >= kv_indptr[-1] + 256
    rows = [kv_page_indices[start:end] for start, end in pairwise(kv_indptr)]
    lengths = (kv_indptr.diff() - 1) * k.shape[1] + options["kv_last_page_lens"]
    mask = {name: options[name] for name in ("causal", "window_size")}
    return on_pages(q, k, v, cu_seqlens_q, lengths, pad_sequence(rows, batch_first=True), **mask)


def unified_attention(q, k, v, out, *, cu_seqlens_q, seqused_k, block_table, **options):
    assert options["causal"]
    rules = {name: options[name] for name in ("causal", "window_size", "softmax_scale")}
    out.copy_(on_pages(q, k, v, cu_seqlens_q, seqused_k, block_table, **rules))


@pytest.fixture
def modules(monkeypatch):
    """What imports."""
    training = {
        name: training_function(getattr(flash_attn, name))
        for name in ("flash_attn_func", "flash_attn_varlen_func")
    }
    found = {
        "aiter": SimpleNamespace(
            **training,
            paged_attention_v1=paged_attention_v1,
            mha_batch_prefill_func=mha_batch_prefill_func,
        ),
        "aiter.ops.triton.attention.mha": SimpleNamespace(
            **training, flash_attn_with_kvcache=flash_attn.flash_attn_with_kvcache
        ),
        "aiter.ops.triton.attention.unified_attention": SimpleNamespace(
            unified_attention=unified_attention
        ),
    }
    monkeypatch.setattr(contenders, "_import", found.get)
    return found


@pytest.fixture
def rocm(monkeypatch):
    """torch's switch between its two flash libraries, which refuses one that it lacks."""
    state = SimpleNamespace(library="aotriton", built={"aotriton", "ck"})

    def preferred(library=None):
        if library not in (None, *state.built):
            raise RuntimeError("Cannot set preferred SDPA backend to CK")
        state.library = library or state.library
        return state.library

    monkeypatch.setattr(torch.backends.cuda, "preferred_rocm_fa_library", preferred)
    return state


def run(cell, *peers):
    return measure.measure(cell, "rested", Settings("cpu", peers, rounds=1))


@pytest.mark.parametrize("name", CELLS)
def test_aiter_is_given_the_cells_problem(modules, name):
    result = run(CELLS[name], *AITER_PEERS)
    assert result.failures == {}
    assert set(AITER_PEERS) <= result.times_us.keys()


@pytest.mark.parametrize(
    ("cell", "timed"),
    [(replace(SMALL, extra="bias"), set()), (replace(PAGED, seqlen_q=5), {"aiter"})],
    ids=["bias", "pages without a causal mask"],
)
def test_aiter_skips_what_it_does_not_offer(modules, cell, timed):
    result = run(cell, *AITER_PEERS)
    assert result.failures == {}
    assert result.times_us.keys() & AITER_PEERS == timed


def test_ck_serves_both_passes_of_its_own_peer_alone(rocm, monkeypatch):
    served = []
    attend = contenders.scaled_dot_product_attention

    def noting(*arguments, **options):
        served.append(rocm.library)
        out = attend(*arguments, **options)
        out.register_hook(lambda _: served.append(rocm.library))
        return out

    monkeypatch.setattr(contenders, "scaled_dot_product_attention", noting)
    for peer, library in (("ck", "ck"), ("fa2", "aotriton")):
        served.clear()
        assert run(replace(SMALL, backward=True), peer).failures == {}
        assert len(served) > 2 and set(served) == {library}


def test_the_peers_are_those_that_the_machine_has(modules, rocm, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    gpu = torch.device("cuda")
    peers = contenders.available_peers(gpu)
    assert peers == ("fa2", "efficient", "ck", *AITER_PEERS)
    assert set(peers) <= plot.COLOURS.keys() and rocm.library == "aotriton"
    machine = Machine("cuda:0", "MI300X", "gfx942", "torch", peers)
    assert choose_peers(SimpleNamespace(peers=None, quick=False), machine) == peers
    assert choose_peers(SimpleNamespace(peers=None, quick=True), machine) == peers[:3]

    rocm.built.remove("ck")
    modules["aiter"] = SimpleNamespace()
    assert contenders.available_peers(gpu) == ("fa2", "efficient", "aiter-triton")
    modules.clear()
    assert contenders.available_peers(gpu) == ("fa2", "efficient")


def test_nvidia_gets_only_torchs_peers(modules):
    assert contenders.available_peers(torch.device("cuda")) == ("cudnn", "fa2", "efficient")
