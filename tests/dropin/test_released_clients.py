"""Released packages that import either distribution. They are downloaded; only xformers is run."""

import ast
import importlib
import inspect
import pkgutil
import subprocess
import sys
from math import inf

import pytest
import torch

from dropin.support import DEVICES, our_kernels
from flash_attn._problem import Problem
from flash_attn._verify import oracle

# xformers 0.0.36 moved its operators into another package.
RELEASES = {
    "nanotron": "0.4",
    "openrlhf": "0.11.2",
    "transformer_engine": "2.21.0",
    "verl": "0.9.1",
    "xformers": "0.0.35",
}
MODULES = ("flash_attn", "flash_attn_2_cuda", "flash_attn_3", "flash_attn_interface")
# Each fails on FlashAttention 2.8.3 too.
MISFITS = {
    "transformer_engine": {
        "flash_attn.cute.interface",  # imported only beside the distribution flash-attn-4
        "flash_attn_2_cuda.varlen_bwd()",  # with the arguments of 2.2, and off by default
    },
}


def install(folder, releases, *options):
    command = [sys.executable, "-m", "pip", "install", "-q", "--target", folder]
    wheels = "--only-binary :all: --no-deps --no-compile"
    pins = map("==".join, releases.items())
    subprocess.run([*command, *wheels.split(), *options, *pins], check=True)
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    target = "--python-version 3.11 --platform manylinux1_x86_64 --platform manylinux_2_28_x86_64"
    return install(tmp_path_factory.mktemp("clients"), RELEASES, *target.split())


def uses(source):
    """The dotted name of all that it imports from us or reaches through that, with any call."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if (prefix + alias.name).partition(".")[0] in MODULES:
                    imported[alias.asname or alias.name] = prefix + alias.name
    yield from ((name, None) for name in imported.values())
    for node in nodes:
        if isinstance(node, ast.Call):
            head, dot, rest = ast.unparse(node.func).partition(".")
            if head in imported and "(" not in rest:
                yield imported[head] + dot + rest, node


def misfit(name, call):
    try:
        value = pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return name.rpartition(".")[0]
    if call is None:
        return None
    positional = [x for x in call.args if not isinstance(x, ast.Starred)]
    keywords = {x.arg: x for x in call.keywords if x.arg}
    is_whole = len(positional) + len(keywords) == len(call.args) + len(call.keywords)
    signature = inspect.signature(value)
    try:
        (signature.bind if is_whole else signature.bind_partial)(*positional, **keywords)
    except TypeError:
        return f"{name}()"
    return None


def uses_in(package):
    sources = (path.read_text() for path in package.rglob("*.py"))
    return [use for text in sources if "flash_attn" in text for use in uses(text)]


@pytest.mark.parametrize("client", RELEASES)
def test_every_name_is_found_and_takes_its_arguments(site, fa3, client):
    found = uses_in(site / client)
    assert any(call for _, call in found)
    assert {misfit(*use) for use in found} - {None} == MISFITS.get(client, set())


@pytest.fixture(scope="module")
def fmha(site, fa3):
    """xformers' attention, with its FlashAttention-2 and 3 operators opened to the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        fmha = importlib.import_module("xformers.ops.fmha")
        two, three = fmha.flash, fmha.flash3
        for operator in (two._flash_fwd, two._flash_bwd, three.mha_fwd, three.mha_bwd):
            operator.register_kernel("cpu", operator._init_fn)
        for module in (two, three):
            module.FwOp.SUPPORTED_DEVICES.add("cpu")
        # It refuses a GPU unless its own extension loads, which needs CUDA 12 and is not used here.
        patch.setattr(fmha.common, "_built_with_cuda", True)
        yield fmha
    for name in [name for name in sys.modules if name.partition(".")[0] == "xformers"]:
        del sys.modules[name]  # or diffusers would find it


QUERIES, KEYS, SLOTS = [5, 1, 14], [30, 4, 14], 48
TRAINING = {
    "none": lambda masks, device: None,
    "causal": lambda masks, device: masks.LowerTriangularFromBottomRightMask(),
    "window": lambda masks, device: masks.LocalAttentionFromBottomRightMask(9, 3),
    "packed": lambda masks, device: masks.BlockDiagonalMask.from_seqlens(
        QUERIES, KEYS, device=device
    ).make_local_attention_from_bottomright(6),
}
SERVING = {
    "padded": lambda masks, device: masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        QUERIES, 16, [9, 4, 16], device=device
    ),
    "gappy": lambda masks, device: masks.BlockDiagonalGappyKeysMask.from_seqlens(
        QUERIES, [18, 0, 2, SLOTS], KEYS, device=device
    ),
    "paged": lambda masks, device: masks.PagedBlockDiagonalPaddedKeysMask.from_seqlens(
        QUERIES, [9, 4, 16], torch.tensor([[2], [0], [1]], device=device).int(), 16, device=device
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [*TRAINING, *SERVING])
@pytest.mark.parametrize("generation", ["flash", "flash3"])
def test_xformers_operator_matches_the_oracle(fmha, generation, kind, device):
    torch.manual_seed(0)
    module = getattr(fmha, generation)
    q, dout = torch.randn(2, 1, sum(QUERIES), 2, 64).to(device, torch.float16)
    k, v = torch.randn(2, 1, SLOTS, 2, 64).to(device, torch.float16)
    mask = (TRAINING | SERVING)[kind](fmha.attn_bias, torch.device(device))
    leaves = [x.clone().requires_grad_(kind in TRAINING) for x in (q, k, v)]
    with our_kernels(device, 1, kind in TRAINING):
        out = fmha.memory_efficient_attention(
            *leaves, mask, scale=0.2, op=(module.FwOp, module.BwOp)
        )
        gradients = torch.autograd.grad(out, leaves, dout) if kind in TRAINING else ()
    keep = mask and mask.materialize((1, 1, sum(QUERIES), SLOTS), device=device) > -inf
    oracle.verify(oracle.Results(out, None, *gradients), q, k, v, Problem(0.2, bias=keep), dout)
