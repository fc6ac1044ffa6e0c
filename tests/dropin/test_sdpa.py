"""Our kernels behind aten's flash operators."""

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from dropin.support import DEVICES, assert_as_accurate, our_kernels, randn
from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn.integrations import sdpa


@pytest.fixture
def active(device):
    """SDPA never calls these operators on a CPU, so there the tests call them directly."""
    if device == "cpu":
        overrides = sdpa._Overrides("CPU")
        yield
        overrides.remove()
    else:
        sdpa.activate()
        yield
        attention.restore_flash_attention_impl()


def flash(q, k, v, lower_right=False, **options):
    if q.is_cpu:
        options.update({"is_causal": True} if lower_right else {})
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, **options)[0]
    return through(SDPBackend.FLASH_ATTENTION, q, k, v, lower_right, **options)


def math(q, k, v, lower_right=False, **options):
    if lower_right:
        rows, keys = q.shape[2], k.shape[2]
        options["attn_mask"] = q.new_ones(rows, keys, dtype=torch.bool).tril(keys - rows)
    return through(SDPBackend.MATH, q, k, v, **options)


def through(backend, q, k, v, lower_right=False, **options):
    if lower_right:
        options["attn_mask"] = causal_lower_right(q.shape[2], k.shape[2])
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def results(function, tensors, dout, dtype, **options):
    leaves = [x.to(dtype).detach().requires_grad_() for x in tensors]
    out = function(*leaves, **options)
    gradients = torch.autograd.grad(out, leaves, dout.to(dtype))
    return {"out": out.detach(), **dict(zip("qkv", gradients, strict=True))}


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("heads_first", [True, False])
@pytest.mark.parametrize(
    ("keys", "kv_heads", "head_dim", "options"),
    [
        (150, 4, 64, {"is_causal": True}),
        (77, 2, 128, {"scale": 0.05}),
        (150, 4, 20, {}),
        (200, 4, 64, {"lower_right": True}),
    ],
)
def test_matches_the_math_backend(keys, kv_heads, head_dim, options, heads_first, device):
    sizes = [(150, 4), (keys, kv_heads), (keys, kv_heads), (150, 4)]
    views = [randn(2, *size, head_dim, device=device).transpose(1, 2) for size in sizes]
    *tensors, dout = [x.contiguous() for x in views] if heads_first else views
    with our_kernels(device, 1, 1):
        found = results(flash, tensors, dout, dout.dtype, **options)
    peer, exact = (results(math, tensors, dout, x, **options) for x in (dout.dtype, torch.float64))
    assert_as_accurate(found, peer, exact)
    if head_dim % 8 == 0:  # otherwise SDPA pads
        assert found["out"].stride() == tensors[0].stride()


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("device", DEVICES)
def test_dropout_backward_uses_the_forward_mask(device):
    q, k, dout = randn(3, 1, 2, 64, 64, device=device)
    identity = torch.eye(64).to(q).repeat(1, 2, 1, 1)
    with our_kernels(device, 1, 1):
        found = results(flash, (q, k, identity), dout, q.dtype, dropout_p=0.25)
    weights = found["out"]
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(found["v"], weights.mT @ dout, atol=0.03, rtol=0.02)


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("device", DEVICES)
def test_varlen_operator(device):
    *tensors, dout = randn(4, 90, 2, 64, device=device)
    starts = torch.tensor([0, 20, 90], dtype=torch.int32, device=device)
    sequences = (starts, starts, 70, 70)

    def aten(q, k, v):
        return torch.ops.aten._flash_attention_forward(
            q, k, v, *sequences, 0.0, False, False, window_size_left=5, window_size_right=2
        )[0]

    def direct(q, k, v):
        return flash_attn_varlen_func(q, k, v, *sequences, window_size=(5, 2))

    with our_kernels(device, 1, 1):
        found = results(aten, tensors, dout, dout.dtype)
    torch.testing.assert_close(found, results(direct, tensors, dout, dout.dtype))


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("device", ["cpu"])
def test_paged_call_into_a_given_output(device):
    (q, out), (k, v) = randn(2, 5, 2, 8), randn(2, 2, 4, 2, 8)
    starts, lengths, table = (torch.tensor(x).int() for x in ([0, 5], [7], [[1, 0]]))
    # torch 2.11 lacks the operator, so there the test calls our kernel for it.
    name = "_flash_attention_forward_no_dropout_inplace"
    operator = getattr(torch.ops.aten, name, sdpa._KERNELS[name])
    options = {"seqused_k": lengths, "block_table": table}
    operator(out, q, k, v, starts, None, 5, 7, 0.0, True, False, **options)
    keys, values = (x.flip(0).flatten(0, 1)[None, :7] for x in (k, v))
    torch.testing.assert_close(out, flash_attn_func(q[None], keys, values, causal=True)[0])


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("device", ["cpu"])
def test_compiled_code_accepts_our_layouts(device):
    *tensors, dout = randn(4, 2, 4, 150, 64)
    with our_kernels(device, 1, 1):
        found = results(torch.compile(flash, fullgraph=True), tensors, dout, dout.dtype)
    peer, exact = (results(math, tensors, dout, x) for x in (dout.dtype, torch.float64))
    assert_as_accurate(found, peer, exact)


@pytest.mark.gpu
def test_restoring_gives_torch_its_kernel_back():
    q = randn(1, 2, 64, 64, device="cuda")
    sdpa.activate()
    with our_kernels("cuda", 1):
        ours = flash(q, q, q)
    attention.restore_flash_attention_impl()
    with our_kernels("cuda", 0):
        torch.testing.assert_close(flash(q, q, q), ours, atol=0.02, rtol=0.02)


def test_activation_goes_through_the_registry():
    def overridden():
        return "integrations/sdpa.py" in torch._C._dispatch_dump(name)

    name = "aten::_scaled_dot_product_flash_attention"
    sdpa.activate()
    try:
        assert attention.current_flash_attention_impl() == sdpa.NAME
        assert overridden()
    finally:
        attention.restore_flash_attention_impl()
    assert not overridden()
