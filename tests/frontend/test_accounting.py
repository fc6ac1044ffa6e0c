"""torch's counter, profiler and selective checkpoints see the operators as they see its own."""

import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import flash_attn
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.backends import selection


def counted(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        result = function(*arguments, **options)
    return result, counter.get_total_flops()


def test_a_dense_call_counts_as_sdpa(backend, device):
    options = {"device": device, "dtype": torch.bfloat16, "requires_grad": True}
    q, k, v = (torch.randn(2, *sizes, 64, **options) for sizes in [(9, 4), (20, 2), (20, 2)])
    out, forward = counted(flash_attn_func, q, k, v, causal=True, backend=backend)
    with sdpa_kernel(SDPBackend.MATH):
        heads_first = (x.detach().cpu().float().transpose(1, 2) for x in (q, k, v))
        assert forward == counted(scaled_dot_product_attention, *heads_first, enable_gqa=True)[1]
    assert counted(out.backward, out.detach())[1] == 2.5 * forward


@pytest.mark.parametrize(("where", "pairs"), [("cpu", 4 * 10 + 5 * 20), ("meta", 9 * 30)])
def test_packed_sequences_count_their_own_pairs(where, pairs):
    q = torch.randn(9, 2, 8, device=where, requires_grad=True)
    k, v = torch.randn(30, 1, 8, device=where), torch.randn(30, 1, 16, device=where)
    starts = torch.tensor([[0, 4, 9], [0, 10, 30]], device=where)
    out, forward = counted(flash_attn_varlen_func, q, k, v, *starts, 5, 20)
    assert forward == 2 * 2 * pairs * (8 + 16)
    assert counted(out.backward, out.detach())[1] == 2 * 2 * pairs * (3 * 8 + 2 * 16)


@pytest.mark.parametrize("appended", [0, 3])
def test_a_cache_counts_the_slots_in_use(appended):
    q, caches = torch.randn(2, 3, 2, 8), torch.randn(2, 2, 64, 2, 8)
    options = {"cache_seqlens": torch.tensor([5, 20]), "cache_leftpad": torch.tensor([0, 4])}
    flops = counted(flash_attn_with_kvcache, q, *caches, *[q, q][:appended], **options)[1]
    assert flops == 4 * 2 * 8 * 3 * (5 + 16 + 2 * appended)


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("appends", [False, True])
def test_a_mixed_batch_counts_each_sequences_own_tokens(appends, with_out):
    q, caches = torch.randn(6, 2, 8), torch.randn(2, 2, 64, 2, 8)
    options = {"cache_seqlens": torch.tensor([5, 20]), "cu_seqlens_q": torch.tensor([0, 4, 5])}
    options["out"] = torch.empty_like(q) if with_out else None
    flops = counted(flash_attn_with_kvcache, q, *caches, *[q, q] * appends, **options)[1]
    assert flops == 4 * 2 * 8 * (4 * (5 + 4 * appends) + 1 * (20 + appends))


def test_the_profiler_lists_the_operators():
    qkv = torch.randn(2, 9, 3, 2, 8, requires_grad=True)
    q, k, v = (x.clone() for x in qkv.detach().unbind(2))
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        flash_attn_func(*qkv.unbind(2)).sum().backward()
        flash_attn.flash_attn_qkvpacked_func(qkv).sum().backward()
        flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=0)
    ours = [row for row in profile.key_averages(True) if row.key.startswith("flash_attn::")]
    assert {row.key.partition("::")[2] for row in ours} == {
        "attention_forward",
        "attention_backward",
        "append_and_attend",
    }
    assert all(row.input_shapes[0] == [2, 9, 2, 8] for row in ours)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_a_policy_decides_whether_attention_runs_again(backend, device, saved, compiled):
    rate = 0.0 if compiled else 0.2  # on a GPU, a compiled checkpoint has its own generator

    def block(x):
        return flash_attn_func(x.sin(), x, x, rate, deterministic=True, backend=backend).cos()

    kept = [torch.ops.flash_attn.attention_forward.default] if saved else []
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)

    def checkpointed(x):
        return checkpoint(block, x, use_reentrant=False, context_fn=contexts)

    def gradient(function):
        torch.manual_seed(0)
        return torch.autograd.grad(function(x).sum(), x)

    x = torch.randn(2, 9, 2, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    if compiled:
        torch.compiler.reset()
        checkpointed = torch.compile(checkpointed, backend="aot_eager", fullgraph=True)
    with selection.record() as runs:
        found = gradient(checkpointed)
    assert runs.count(("forward", backend)) == (1 if saved else 2)
    torch.testing.assert_close(found, gradient(block))


def test_an_exported_program_keeps_the_operator_whole():
    class Block(torch.nn.Module):
        def forward(self, x):
            return flash_attn_func(x, x, x, causal=True)

    x = torch.randn(2, 9, 2, 8)
    program = torch.export.export(Block(), (x,)).run_decompositions()
    out, flops = counted(program.module(), x)
    assert torch.equal(out, Block()(x)) and flops == 4 * 2 * 2 * 9 * 9 * 8
