"""Rotary embedding against multiplication by complex numbers."""

import pytest
import torch
from torch.testing import assert_close

from dropin.support import DEVICES
from flash_attn._problem import indices
from flash_attn.bench import rotary as benchmark
from flash_attn.layers import rotary
from flash_attn.ops.triton.rotary import apply_rotary

ANGLES = torch.arange(20.0)[:, None] * 100.0 ** (-torch.arange(4) / 4)
COS, SIN = ANGLES.cos(), ANGLES.sin()


def turned(x, angles, interleaved=False, gain=1.0):
    """x is (..., H, D), and `angles` holds (..., 4) for its tokens."""
    order = torch.arange(8) if interleaved else torch.arange(8).view(2, 4).T.flatten()
    pairs = torch.view_as_complex(x[..., order].unflatten(-1, (4, 2)).contiguous())
    product = pairs * (gain * torch.exp(1j * angles))[..., None, :].to(x.device)
    return torch.cat(
        (torch.view_as_real(product).flatten(-2)[..., order.argsort()], x[..., 8:]), -1
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("tokens", "offsets", "starts", "positions"),
    [
        ((2, 3), 17, None, [17, 18, 19]),
        ((2, 3), [4, 0], None, [[4, 5, 6], [0, 1, 2]]),
        ((6,), 3, [0, 2, 6], [3, 4, 3, 4, 5, 6]),
        ((6,), [9, 99, 1], [1, 3, 3, 5], [0, 9, 10, 1, 2, 0]),
    ],
)
def test_values_and_gradients(tokens, offsets, starts, positions, interleaved, device):
    x = torch.randn(*tokens, 2, 11, device=device, requires_grad=True)
    offsets, starts = (
        torch.tensor(a, device=device) if type(a) is list else a for a in (offsets, starts)
    )
    tables, angles = (COS.to(device), SIN.to(device)), ANGLES[torch.tensor(positions)]
    out = rotary.apply_rotary_emb(x, *tables, interleaved, False, offsets, starts, 4)
    assert_close(out, turned(x, angles, interleaved))
    assert_close(torch.autograd.grad(out, x, x)[0], turned(x, -angles, interleaved))
    assert_close(apply_rotary(out, *tables, offsets, starts, 4, interleaved, conjugate=True), x)


@pytest.mark.parametrize("kind", ["constant", "leaf", "intermediate", "unbound"])
def test_in_place(kind):
    source = torch.randn(2, 1, 5, 2, 8, requires_grad=kind != "constant")
    x = {"intermediate": (source * 1)[0], "unbound": (source * 1).unbind()[0]}.get(kind, source[0])
    expected = turned(source[0].detach(), ANGLES[:5])
    out = rotary.apply_rotary_emb(x, COS, SIN, inplace=True)
    assert_close(out, expected)
    assert_close(x, expected)
    if source.requires_grad:
        assert_close(
            torch.autograd.grad(out, source, expected)[0][0], turned(expected, -ANGLES[:5])
        )


@pytest.mark.parametrize("interleaved", [False, True])
def test_reference_helpers(interleaved):
    x = torch.randn(2, 20, 2, 8)
    assert_close(
        rotary.apply_rotary_emb_torch(x, COS, SIN, interleaved), turned(x, ANGLES, interleaved)
    )
    quarter_turn = torch.full((4,), torch.pi / 2)
    assert_close(rotary.rotate_half(x, interleaved), turned(x, quarter_turn, interleaved))


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("layout", ["stacked", "grouped", "separate"])
def test_module(layout, scale_base):
    qkv = torch.randn(2, 5, 3, 2, 10, requires_grad=True)
    gain = torch.ones(())
    if scale_base:
        gain = ((torch.arange(4) / 4 + 0.4) / 1.4) ** ((torch.arange(3, 8)[:, None] - 4) / 16)
    q, k, v = qkv.unbind(2)
    expected = turned(q, ANGLES[3:8], gain=gain), turned(k, ANGLES[3:8], gain=1 / gain), v
    expected = torch.stack(expected, 2)
    # Casting the module must not round its frequencies.
    module = rotary.RotaryEmbedding(8, 100, scale_base=scale_base).bfloat16()
    if layout == "stacked":
        found = module(qkv * 1, seqlen_offset=3)
    elif layout == "grouped":
        found = module(qkv.flatten(2, 3) * 1, seqlen_offset=3, num_heads_q=2).view(qkv.shape)
    else:
        q, kv = module(q * 1, qkv[:, :, 1:] * 1, torch.tensor([3, 3]), max_seqlen=8)
        found = torch.cat((q[:, :, None], kv), 2)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out, qkv, qkv) for out in (found, expected)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seqlen_offsets": 18}, "outside the 20 positions"),
        ({"seqlen_offsets": torch.tensor([0, 18])}, r"position\[1, 2\] is 20"),
        ({"seqlen_offsets": torch.tensor([0])}, "seqlen_offsets must have shape"),
        ({"sin": SIN[:, :1]}, "sin must have shape"),
        ({"cos": COS.repeat(1, 2)}, "at most 4 pairs"),
        ({"cu_seqlens": torch.tensor([0, 2])}, "x must have shape"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    x = torch.ones(2, 3, 1, 8)
    with pytest.raises(ValueError, match=message):
        apply_rotary(x, **{"cos": COS, "sin": SIN, **change}, inplace=True)
    assert x.eq(1).all()


def test_unchecked_bad_indices_give_nan(monkeypatch):
    monkeypatch.setattr(indices, "checks_enabled", lambda x: False)
    x = torch.ones(3, 1, 8)
    out = apply_rotary(x, COS, SIN, 18, torch.tensor([0, 3]))
    assert out.isnan().flatten(1).all(1).tolist() == [False, False, True]
    assert apply_rotary(x, COS, SIN, 0, torch.tensor([0, 4])).isnan().all()


def test_the_benchmark_times_every_variant(capsys):
    benchmark.main(["--device", "cpu", "--length", "8", "--heads", "1", "--rounds", "1"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert len(rows) == 6 and all(float(cell) > 0 for row in rows for cell in row[1:])
