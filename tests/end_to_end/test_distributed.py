"""Two gloo processes on loopback, which share one cache, against one process in eager."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from processes import join_group
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline.diagnostics.explain.recorder import recording

RANKS = 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.norm = nn.Linear(16, 32), nn.Linear(32, 16), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.down(F.gelu(self.up(x))))


def train(model, rows=slice(None), compile=lambda step: step):
    """The parameters after three steps, on these rows of each batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    step = compile(optimizer.step)
    for x, target in torch.randn(3, 2, 8, 16, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        F.mse_loss(model(x[rows]), target[rows]).backward()
        step()
    return [
        weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()
    ]


def data_parallel(mesh):
    return nn.parallel.DistributedDataParallel(fuseline.compile(Model()))


def compiled_data_parallel(mesh):
    return fuseline.compile(nn.parallel.DistributedDataParallel(Model()))


def sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(fuseline.compile(Model()), mesh=mesh)


def compiled_sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    model = Model()
    fully_shard(model.up, mesh=mesh)
    return fuseline.compile(fully_shard(model, mesh=mesh))


def tensor_parallel(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return fuseline.compile(parallelize_module(Model(), mesh, plan))


def run_rank(rank, folder):
    join_group(folder, rank, RANKS)
    mesh, expected = dist.init_device_mesh("cpu", (RANKS,)), train(Model())
    for parallelize in (data_parallel, compiled_data_parallel, sharded, compiled_sharded, tensor_parallel):
        rows = slice(None) if parallelize is tensor_parallel else slice(rank, None, RANKS)
        with recording() as report:
            actual = train(parallelize(mesh), rows, fuseline.compile)
        assert_close(actual, expected, msg=parallelize.__name__)
        ops = {op for kernel in report.kernels for op in kernel.ops}
        assert ops >= {"aten.addmm.default", "aten.gelu_backward.default", "sgd"}, parallelize.__name__
    dist.destroy_process_group()


@pytest.mark.sweep
def test_two_processes_match_one(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), RANKS)
