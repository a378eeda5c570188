"""Two gloo processes on loopback learn the scales that one process does."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from processes import join_group
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline.quantization import FakeQuantize, calibrate, convert, prepare

RANKS = 2
BATCHES = torch.randn(2, 2, 8, 16, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))


def whole(model):
    state = getattr(model, "module", model).state_dict()
    return {
        name: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        for name, tensor in state.items()
    }


def trained(model, rows=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for x, target in BATCHES:
        optimizer.zero_grad()
        F.mse_loss(model(x[rows]), target[rows]).backward()
        optimizer.step()
    return model


def run_rank(rank, folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    schemes = ("moving_average_abs_max", "token_wise_abs_max")
    expected = {scheme: trained(prepare(network(), activations=scheme)) for scheme in schemes}
    join_group(folder, rank, RANKS)
    mesh, own_rows, x = dist.init_device_mesh("cpu", (RANKS,)), slice(rank, None, RANKS), BATCHES[0, 0]

    def split(model):
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    def compare(model, scheme=schemes[0], rows=slice(None)):
        assert_close(whole(trained(model, rows)), whole(expected[scheme]))
        return model

    ddp = nn.parallel.DistributedDataParallel
    assert_close(
        convert(compare(ddp(prepare(network())), rows=own_rows))(x), convert(expected[schemes[0]])(x)
    )
    compare(ddp(fuseline.compile(prepare(network()), strict=True)), rows=own_rows)
    compare(fully_shard(prepare(network()), mesh=mesh), rows=own_rows)
    compare(fuseline.compile(split(prepare(network())), strict=True))
    for scheme in schemes:
        for model in (
            split(prepare(network(), activations=scheme)),
            prepare(split(network()), activations=scheme),
        ):
            assert_close(convert(compare(model, scheme))(x), convert(expected[scheme])(x))

    uneven = prepare(nn.Sequential(FakeQuantize(record_only=True), network()))
    calibrate(uneven, [x[:0] if rank else x])
    assert uneven[0].scale == uneven[1][0].input_scale == x.abs().max()

    if rank == 0:  # and nobody waits for the other
        alone = prepare(network(), across_ranks=False)
        calibrate(alone, [x])
        assert alone[0].input_scale == x.abs().max()
    dist.destroy_process_group()


@pytest.mark.sweep
def test_two_processes_match_one(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), RANKS)
