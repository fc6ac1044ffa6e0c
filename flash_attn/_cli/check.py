"""`flash-attn check`: a short comparison of each working backend with the oracle. Internal."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from flash_attn._cli import flags

if TYPE_CHECKING:
    import torch

    from flash_attn._verify.cases import Case, Inputs
    from flash_attn._verify.oracle import Results

SUMMARY = "Compare every backend that works here with the float64 oracle, gradients included."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: the first accelerator, and the CPU")
    parser.add_argument("--backend", help="check this backend only")


def run(arguments: argparse.Namespace) -> int:
    from flash_attn._verify import devices
    from flash_attn.backends import selection

    flags.check_device_holds_data(arguments.device)
    if arguments.backend:
        selection.check_name(arguments.backend)
    names = [arguments.device] if arguments.device else [None, "cpu"]
    outcomes: list[bool | None] = []
    for device in dict.fromkeys(map(devices.choose, names)):
        # Some calls on a GPU try `aten` first, though it is not in the device's order.
        tried = dict.fromkeys((*selection.order(device), *["aten"] * (device.type == "cuda")))
        for backend in [arguments.backend] if arguments.backend else tried:
            print(f"{backend} on {device} ({devices.describe(device)[0]})", flush=True)
            outcomes += [_check(case, device, backend) for case in _make_cases()]

    passed, failed = outcomes.count(True), outcomes.count(False)
    if passed + failed == 0:
        raise ValueError(f"{arguments.backend} takes no call here; `flash-attn info` says more")
    print(f"{passed} passed, {failed} failed, {outcomes.count(None)} not taken by their backend")
    return int(failed > 0)


def _make_cases() -> list[Case]:
    """Ragged and several tiles long. Between them they have every score option and mask."""
    import torch

    from flash_attn._verify.cases import Case

    decode = Case("paged decode", 3, 704, heads=4, kv_heads=2, causal=True, k_used=(700, 77))
    return [
        Case("plain", 333, head_dim=64),
        Case("causal, GQA", 261, 389, heads=4, kv_heads=2, head_dim=128, causal=True),
        Case("window, fp16", 300, head_dim=256, window=(70, 9), dtype=torch.float16),
        Case("packed", (150, 0, 1, 277), head_dim=128, causal=True, deterministic=True),
        Case("softcap, ALiBi, dropout", 197, softcap=2.0, alibi="h", dropout_p=0.2),
        Case("bias, segments, sink", 197, bias="1hqk", segments="sorted", sink=True),
        Case("mask of bitmaps", 197, 261, mask="bh"),
        Case("mask of intervals", 197, 261, mask="bh", mask_kind="intervals"),
        Case("chunks", 197, 261, causal=True, chunk=100),
        decode,
        decode.but(name="decode in chunks", chunk=300),
        decode.but(name="tree of drafts", q_length=13, tree=True),
        decode.but(name="FP8 cache", fp8="kv"),
        Case("FP8", 261, 389, heads=4, kv_heads=2, head_dim=128, causal=True, fp8="qkv"),
        Case(
            "MLA",
            1,
            304,
            heads=16,
            kv_heads=1,
            head_dim=576,
            value_dim=512,
            latent=True,
            k_used=(300, 77),
        ),
    ]


def _into_pages(case: Case, inputs: Inputs) -> Inputs:
    """The same keys and values in pages of 16, stored in reverse order."""
    import torch

    k, v = (
        x.view(torch.uint8)
        .reshape(-1, 16, x.shape[2], x.shape[3] * x.itemsize)
        .flip(0)
        .view(x.dtype)
        for x in (inputs.k, inputs.v)
    )
    v = k[..., : v.shape[-1]] if case.latent else v
    pages = torch.arange(len(k), dtype=torch.int32, device=k.device).flip(0)
    problem = inputs.problem._replace(block_table=pages.view(len(inputs.q), -1))
    return inputs._replace(k=k, v=v, problem=problem)


def _decode(case: Case, inputs: Inputs, backend: str) -> Results:
    from flash_attn import flash_attn_with_kvcache
    from flash_attn._verify import oracle

    out, lse = flash_attn_with_kvcache(
        inputs.q,
        inputs.k,
        inputs.v,
        cache_seqlens=inputs.problem.seqused_k,
        block_table=inputs.problem.block_table,
        causal=case.causal,
        return_softmax_lse=True,
        tree_mask=inputs.problem.tree_mask,
        attention_chunk=case.chunk,
        k_descale=inputs.problem.k_descale,
        v_descale=inputs.problem.v_descale,
        backend=backend,
    )
    return oracle.Results(out, lse)


def _check(case: Case, device: torch.device, backend: str) -> bool | None:
    """Prints the outcome. None: the backend does not claim to handle the case."""
    from flash_attn._verify import cases, oracle
    from flash_attn.backends import selection

    def say(outcome: str) -> None:
        print(f"  {case.name:24} {outcome}", flush=True)

    try:
        inputs, on_cpu = cases.build(case, device), cases.build(case)
        if case.k_used:
            inputs = _into_pages(case, inputs)
        if refusal := selection.explain(*inputs[:4], backend)[0].refusal:
            say(f"not taken: {refusal}")
            return None
        if case.k_used:
            results = _decode(case, inputs, backend)
        else:
            results, inputs = cases.run_public(case, inputs, backend, backward=not case.fp8)
        if (drawn := inputs.problem.rng_state) is not None:
            on_cpu = on_cpu._replace(problem=on_cpu.problem._replace(rng_state=drawn.cpu()))
        # Judged on the CPU, which has float64 and is not the device in doubt.
        comparisons = oracle.compare(results, *on_cpu[:4], None if case.fp8 else on_cpu.dout)
    except Exception as error:  # the other cases are still worth knowing
        say(f"FAILED: {type(error).__name__}: {error}")
        return False
    worst = max(comparisons, key=lambda comparison: comparison.error / comparison.allowed)
    verdict = "ok" if worst.ok else "FAILED"
    say(f"{verdict}: {worst.name} is off by {worst.error:.1e}, of {worst.allowed:.1e} allowed")
    return worst.ok
