"""Merging partial results, in PyTorch and (on a GPU) in the fused kernel."""

from math import inf

import pytest
import torch

from flash_attn.distributed import _accumulate

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def operands(device, channels=24):
    torch.manual_seed(0)
    total = torch.randn(2, 70, 3, channels, device=device)
    part = torch.randn(2, 41, 3, channels, device=device).bfloat16()
    assert _accumulate._has_kernel(part) == (device == "cuda")
    return total, part, slice(9, 50)


@pytest.mark.parametrize("device", DEVICES)
def test_add_touches_only_its_rows(device):
    total, part, rows = operands(device)
    expected = total.clone()
    expected[:, rows] += part.float()
    _accumulate.add(total[:, rows], part)
    assert torch.equal(total, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_merge_with_huge_and_absent_sums(device):
    out, part, rows = operands(device)
    lse = torch.randn(2, 3, 70, device=device) + 1e4
    part_lse = torch.randn(2, 3, 41, device=device) + 1e4
    # Rows that have seen no key: on one side, on the other, and on both.
    lse[..., 9:19], out[:, 9:19] = -inf, 0
    part_lse[..., 5:15], part[:, 5:15] = -inf, 0

    both = torch.stack([lse[..., rows], part_lse]).double()
    weights = both.softmax(0).nan_to_num().mT[..., None]
    expected_out, expected_lse = out.clone(), lse.clone()
    expected_out[:, rows] = weights[0] * out[:, rows] + weights[1] * part
    expected_lse[..., rows] = both.logsumexp(0)
    _accumulate.merge(out[:, rows], lse[..., rows], part, part_lse)
    torch.testing.assert_close(out, expected_out)
    torch.testing.assert_close(lse, expected_lse)
