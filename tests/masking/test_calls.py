"""What a call with a mask or chunks promises beyond the conformance cases."""

import io

import pytest
import torch
from conformance.checks import poison_free_memory
from serving import calls

from flash_attn import flash_attn_func, flash_attn_with_kvcache, masks
from flash_attn._core.capabilities import Needs, Types, refusal
from flash_attn._verify import cases, oracle
from flash_attn._verify.cases import Case
from flash_attn.backends import selection
from tools.backend_table import declaration

pytestmark = pytest.mark.needs("mask")


def results(q, k, v, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out, lse = flash_attn_func(*leaves, return_lse=True, **options)
    return out, lse, *torch.autograd.grad(out, leaves, torch.ones_like(out))


def normal(device, length=256):
    generator = torch.Generator().manual_seed(0)
    dtype = torch.float16 if device == "cpu" else torch.bfloat16
    return torch.randn(3, 1, length, 2, 64, generator=generator).to(device, dtype)


def blocks(device, *rows):
    return masks.from_block_indices(torch.tensor([[rows]], device=device), 64, 256, 256)


def test_what_takes_no_part_gives_zeros(backend, device):
    poison_free_memory(device)
    mask = blocks(device, [0, 3], [-1, -1], [3, 3], [1, 0])
    out, lse, dq, dk, dv = results(*normal(device), mask=mask, backend=backend)
    assert (lse[..., 64:128] == -torch.inf).all()
    assert not any(x.any() for x in (out[:, 64:128], dq[:, 64:128], dk[:, 128:192], dv[:, 128:192]))
    assert all(x[:, :64].ne(0).any() and x.isfinite().all() for x in (out, dq, dk, dv))


def test_empty_cells_are_skipped(backend, device):
    """A zero weight would not hide the NaN."""
    if backend == "tiled" and device != "cpu":
        pytest.skip("it reads no cell back from an accelerator")
    q, k, v = normal(device)
    mask = blocks(device, [0, 1], [0, 1], [1, 0], [1, -1])
    clean = results(q, k, v, mask=mask, backend=backend)
    k[:, 128:] = v[:, 128:] = torch.nan
    torch.testing.assert_close(results(q, k, v, mask=mask, backend=backend), clean)


def test_a_bad_block_index_spoils_its_own_rows(backend, device, monkeypatch):
    monkeypatch.setattr("flash_attn.masks._blocks.checks_enabled", lambda _: False)
    good, bad = (
        results(*normal(device), causal=True, backend=backend, mask=mask)
        for mask in (blocks(device, [0], [0], [1], [index]) for index in (2, 2**31 - 1))
    )
    for n in (0, 2):  # out and dq
        assert bad[n][:, 192:].isnan().all()
        torch.testing.assert_close(bad[n][:, :192], good[n][:, :192])


def test_large_scores_have_the_gradients_of_a_bool_bias(backend, device):
    """The backward sums their rows again, along the same walk."""
    q, k, v = normal(device)
    q, k = torch.full_like(q, 128), torch.full_like(k, 128)
    mask = masks.neighborhood(256, 70, device=device)
    dv = results(q, k, v, mask=mask, backend=backend)[-1]
    expected = mask.to_dense()[0, 0].sum(0) / 70
    torch.testing.assert_close(dv[0, :, 0, 0].float(), expected, rtol=0.02, atol=0)


CHUNKED_CACHES = {
    "decode": {"leftpad": (7, 0, 30), "shuffled_rows": True},
    "rotary": {"queries": 5, "appended": 5, "rotary_dim": 32, "page_size": 16},
    "mixed": {"queries": (70, 1, 3), "appended": 1, "page_size": 48},
    "tree": {"queries": 9, "trees": 1, "lengths": (150, 3, 102)},
}


@pytest.mark.parametrize("splits", [0, 2])
@pytest.mark.parametrize("name", CHUNKED_CACHES)
def test_chunks_of_a_cache(backend, device, name, splits):
    options = {"attention_chunk": 50, "num_splits": splits, "causal": name == "mixed"}
    scenario = calls.Scenario(**CHUNKED_CACHES[name], options=options | {"backend": backend})
    calls.check(calls.build(scenario, device, torch.float16))


def test_pages_before_the_chunk_may_be_gone(backend, device):
    options = {"attention_chunk": 64, "backend": backend}
    call = calls.build(calls.Scenario(page_size=16, options=options), device, torch.float16)
    expected = calls.check(call)[0]
    call["block_table"][0, :8] = -1  # its query is at 149
    assert torch.equal(flash_attn_with_kvcache(**call), expected)
    if device == "cpu":
        call["block_table"][0, 8] = -1
        with pytest.raises(ValueError, match=r"block_table\[0, 8\] is -1"):
            flash_attn_with_kvcache(**call)


@pytest.mark.parametrize("name", ["neuron", "aten"])
@pytest.mark.parametrize("feature", ["mask", "attention_chunk"])
def test_the_other_backends_refuse_by_name(name, feature):
    needs = Needs(Types(*["bfloat16"] * 3), 64, 64, (feature,))
    assert refusal(declaration(name), needs) == f"it takes no {feature}"


class Documents(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return flash_attn_func(q, k, v, mask=mask, attention_chunk=100)


def document_mask(ends):
    keys = torch.arange(len(ends), device=ends.device)
    return masks.from_intervals(keys.view(1, 1, -1, 1), ends.view(1, 1, -1, 1), len(ends))


def ends_of(length, size, device="cpu"):
    return (torch.arange(length, device=device) // size + 1) * size


def test_a_compiled_function_takes_new_masks_without_compiling_again():
    torch.compiler.reset()
    compiled = torch.compile(Documents(), backend="aot_eager", fullgraph=True)
    qkv = normal("cpu").float().requires_grad_()
    for size in (70, 33):
        mask = document_mask(ends_of(256, size))
        with torch.compiler.set_stance("default" if size == 70 else "fail_on_recompile"):
            outs = compiled(*qkv, mask), Documents()(*qkv, mask)
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), qkv) for x in outs))


def build_and_attend(q, k, v, ends, indices):
    chosen = masks.from_block_indices(indices, 32, 256, 256)
    return [flash_attn_func(q, k, v, mask=x) for x in (document_mask(ends), chosen)]


def test_masks_are_built_within_one_compiled_graph():
    torch.compiler.reset()
    inputs = *normal("cpu"), ends_of(256, 70), torch.randint(-1, 8, (1, 2, 8, 3))
    compiled = torch.compile(build_and_attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), build_and_attend(*inputs))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::flash_attn.FallbackWarning")
def test_a_cuda_graph_builds_the_masks_of_each_replay():
    qkv, graph = normal("cuda"), torch.cuda.CUDAGraph()
    ends, indices = ends_of(256, 70, "cuda"), torch.randint(-1, 8, (1, 2, 8, 3), device="cuda")
    build_and_attend(*qkv, ends, indices)
    with torch.cuda.graph(graph):
        outs = build_and_attend(*qkv, ends, indices)
    ends.copy_(ends_of(256, 33))
    indices.random_(-1, 8)
    graph.replay()
    torch.testing.assert_close(outs, build_and_attend(*qkv, ends, indices), rtol=0, atol=0)


def test_an_exported_program_takes_a_mask():
    qkv, saved = [x.clone() for x in normal("cpu")], io.BytesIO()
    first, second = (document_mask(ends_of(256, size)) for size in (70, 33))
    torch.export.save(torch.export.export(Documents(), (*qkv, first)), saved)
    loaded = torch.export.load(saved).module()
    assert torch.equal(loaded(*qkv, second), Documents()(*qkv, second))


def test_a_call_without_a_backend_is_right_and_goes_to_tiled():
    case = Case("automatic", 150, mask="b1", chunk=90, dropout_p=0.2)
    with selection.record() as runs:
        found, inputs = cases.run_public(case, cases.build(case))
    oracle.verify(found, *inputs)
    assert {run.backend for run in runs} == {"tiled"}
