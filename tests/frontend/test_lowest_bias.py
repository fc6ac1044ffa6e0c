"""Rows whose whole mask is `finfo.min`, or as good as that, in the diffusers backend."""

from contextlib import closing

import pytest
import torch
from distributed_attention.workers import Workers
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel

pytest.importorskip("diffusers")

from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn

from flash_attn.integrations import diffusers as integration
from flash_attn.integrations._swallowed_rows import level

LEVEL_ROW = 3


def results(name, q, k, v, mask, dout):
    leaves = [x.clone().requires_grad_() for x in (q, k, v, mask)]
    with sdpa_kernel(SDPBackend.MATH):
        out = dispatch_attention_fn(*leaves, backend=name)
    return out, *torch.autograd.grad(out, leaves, dout)


@pytest.mark.parametrize(
    ("dtype", "lowest"),
    [
        *((x, torch.finfo(x).min) for x in (torch.bfloat16, torch.float32, torch.float64)),
        (torch.bfloat16, -1e9),
        (torch.float32, -1e9),
    ],
)
def test_a_level_row_has_pytorchs_gradients(dtype, lowest):
    torch.manual_seed(0)
    q, k, v, dout = torch.randn(4, 2, 9, 2, 8, dtype=dtype)
    mask = torch.randn(2, 1, 9, 9, dtype=dtype)
    mask[..., 6:], mask[0, :, LEVEL_ROW] = lowest, lowest
    mask[0, :, LEVEL_ROW, 1], mask[1, :, 5] = -torch.inf, -torch.inf
    found, expected = (results(name, q, k, v, mask, dout) for name in (integration._NAME, "native"))
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, atol=2 * tolerance, rtol=tolerance)


def test_an_expanded_mask_is_not_written_out():
    q, mask = torch.zeros(2, 9, 4, 8), torch.zeros(9).expand(2, 4, 9, 9)
    assert level(q, mask, 9)[1].numel() == 9


def attend_across_three_ranks():
    rank, config = torch.distributed.get_rank(), ContextParallelConfig(ring_degree=3)
    mesh = init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    parallel = ParallelConfig(context_parallel_config=config)
    parallel.setup(rank, 3, torch.device("cpu"), mesh=mesh)
    torch.manual_seed(0)
    whole = torch.randn(1, 12, 2, 8)
    own, mask = whole.chunk(3, 1)[rank], torch.full((1, 4), torch.finfo(whole.dtype).min)
    with torch.no_grad():
        out = dispatch_attention_fn(
            own, own, own, mask, backend=integration._NAME, parallel_config=parallel
        )
    torch.testing.assert_close(out, whole.mean(1, keepdim=True).expand_as(out))


def test_a_ring_merges_level_rows():
    with closing(Workers(3)) as pool:
        pool.run(attend_across_three_ranks)
