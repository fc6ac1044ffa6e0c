"""Processes that join one group on the loopback interface and run what a test hands them."""

import functools
import gc
import multiprocessing.connection
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

# A rank that waits this long for another has hung.
PATIENCE_SECONDS = 240
# NCCL lets ranks share a GPU if it takes them for different hosts, which only sockets connect.
_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    **dict.fromkeys(("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"), "1"),
}
_DIFFUSERS_MODELS = ["diffusers.models.transformers.transformer_flux"]


class Workers:
    """Started on first use, and again after a failure, which may have left messages under way."""

    def __init__(self, count, transport="gloo"):
        self.count, self.transport = count, transport
        self.processes, self.pipes = [], []

    def run(self, function, *arguments, ranks=None):
        """The results of `function(*arguments)` on the first `ranks` ranks, which is all of them
        by default. The function must be importable."""
        if not self.processes:
            self._start()
        pipes = self.pipes[:ranks]
        try:
            for pipe in pipes:
                pipe.send((function, arguments))
            results = {}
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
                assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    failure, results[pipe] = pipe.recv()
                    assert failure is None, f"rank {pipes.index(pipe)} failed:\n{failure}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def _start(self):
        # The ranks fork from one process, so the slow imports happen once.
        context = multiprocessing.get_context("forkserver")
        # diffusers may wake CUDA, which no forked process could then use.
        models = [] if torch.cuda.is_available() else _DIFFUSERS_MODELS
        context.set_forkserver_preload(["torch._dynamo", "pytest", *models])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            arguments = (rank, self.count, self.transport, f"{self.folder.name}/store", theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()


_groups = {}


def first_ranks(count):
    """In a worker, the group of the first `count` ranks."""
    return _groups[count]


def carrier():
    """In a worker, a type of device whose tensors the groups can move."""
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


@functools.cache
def mesh(ring, ulysses):
    """In a worker, a mesh of all ranks."""
    ranks = torch.arange(ring * ulysses).view(ring, ulysses)
    return DeviceMesh(carrier(), ranks, mesh_dim_names=("ring", "ulysses"))


def _serve(rank, count, transport, store, pipe):
    gc.freeze()  # or collecting would copy every page that was inherited
    os.environ.update(_LOOPBACK, NCCL_HOSTID=f"rank-{rank}")
    os.environ.pop("FLASH_ATTN_CHECK", None)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=PATIENCE_SECONDS)
    dist.init_process_group(transport, f"file://{store}", timeout, count, rank)
    _groups.update({size: dist.new_group(range(size), timeout) for size in range(1, count + 1)})
    while True:
        try:
            function, arguments = pipe.recv()
            pipe.send((None, function(*arguments)))
        except EOFError:
            return
        except BaseException:
            pipe.send((traceback.format_exc(), None))
