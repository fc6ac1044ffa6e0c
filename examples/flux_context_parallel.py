"""A small Flux transformer with its tokens split across processes, checked against one process.

    pip install ".[diffusers]"
    torchrun --nproc-per-node 4 examples/flux_context_parallel.py --ulysses 2

The weights and data are random. Each rank takes a GPU if there are enough, and otherwise the CPU.
"""

from __future__ import annotations

import argparse
import copy
import os

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, FluxTransformer2DModel
from torch import Tensor

from flash_attn.integrations.diffusers import enable

CHANNELS, TEXT_WIDTH = 16, 32


def build_model() -> FluxTransformer2DModel:
    return FluxTransformer2DModel(
        in_channels=CHANNELS,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=4,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(8, 12, 12),
    )


def build_inputs(side: int, text_tokens: int) -> dict[str, Tensor]:
    grid = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    return {
        "hidden_states": torch.randn(1, side * side, CHANNELS),
        "encoder_hidden_states": torch.randn(1, text_tokens, TEXT_WIDTH),
        "pooled_projections": torch.randn(1, TEXT_WIDTH),
        "timestep": torch.rand(1),
        "img_ids": grid.float(),
        "txt_ids": torch.zeros(text_tokens, 3),
    }


def run(model: torch.nn.Module, inputs: dict[str, Tensor], target: Tensor) -> tuple[Tensor, Tensor]:
    """The prediction, and the gradients of all parameters as one vector."""
    with torch.autocast(target.device.type, torch.bfloat16, enabled=target.is_cuda):
        prediction = model(**inputs, return_dict=False)[0].float()
    loss = torch.nn.functional.mse_loss(prediction, target)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return prediction.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ulysses", type=int, default=1, help="the other ranks form a ring")
    parser.add_argument("--side", type=int, default=24, help="the image has side x side tokens")
    parser.add_argument("--text-tokens", type=int, default=48)
    options = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks < 2:
        parser.error("start this with torchrun and at least two processes")
    if options.ulysses < 1 or ranks % options.ulysses:
        parser.error(f"--ulysses must divide the {ranks} processes")
    if options.side**2 % ranks or options.text_tokens % ranks:
        parser.error(f"the {ranks} processes must divide --side squared and --text-tokens")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")

    # Every rank has the same weights and the whole input. The model splits it.
    torch.manual_seed(0)
    model = build_model().to(device)
    native = copy.deepcopy(model)
    inputs = {n: x.to(device) for n, x in build_inputs(options.side, options.text_tokens).items()}
    target = torch.randn_like(inputs["hidden_states"])

    ring = ranks // options.ulysses
    enable(model, ContextParallelConfig(ring_degree=ring, ulysses_degree=options.ulysses))
    prediction, gradients = run(model, inputs, target)
    dist.all_reduce(gradients)  # a sum: each rank has the share of its own tokens

    if dist.get_rank() == 0:
        print(f"ring {ring} x Ulysses {options.ulysses} on {device.type}, against one process:")
        found = {"prediction": prediction, "gradients": gradients}
        for (name, ours), expected in zip(found.items(), run(native, inputs, target), strict=True):
            print(f"relative error of the {name}: {(ours - expected).norm() / expected.norm():.1e}")
    dist.barrier()  # a rank that exits right after a collective can abort in its teardown
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
