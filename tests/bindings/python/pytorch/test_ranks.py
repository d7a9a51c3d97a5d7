"""The backend in two ranks that share a GPU, each with its own batch."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from rig import DEVICE, counting, in_new_process
from test_training import C, conv, randomised, state_after
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

RANKS = 2


class Block(nn.Module):
    """Not a Sequential, which PyTorch would leave uncompiled for a graph break in its loop."""

    def __init__(self):
        super().__init__()
        self.first, self.second = conv(), conv()
        self.first_norm, self.second_norm = nn.BatchNorm2d(C), nn.BatchNorm2d(C)

    def forward(self, x):
        y = self.first_norm(self.first(x)).relu()
        return (self.second_norm(self.second(y)) + x).relu()


def with_synchronised_norms(model):
    return nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh(DEVICE, (RANKS,)))


def run_rank(rank, store, wrap):
    # NCCL refuses ranks that share a GPU.
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    stock = randomised(nn.Sequential(Block(), conv()))
    ours = copy.deepcopy(stock)
    ours[0].compile(backend="kiln")
    torch.manual_seed(1 + rank)
    batches = [torch.randn(2, C, 5, 3, device=DEVICE) + rank for _ in range(2)]
    with counting() as calls:
        states = [state_after(each, globals()[wrap](each), batches) for each in (ours, stock)]
    assert_close(*tree_map_only(DTensor, DTensor.to_local, states), rtol=1e-3, atol=2e-4)
    dist.destroy_process_group()
    return calls.kiln


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("wrap", [with_synchronised_norms, sharded])
def test_each_rank_gets_what_eager_mode_gives_it(wrap, tmp_path):
    def start(rank):
        arguments = rank, str(tmp_path / "store"), wrap.__name__
        return in_new_process(run_rank, *arguments, GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=0)[0]

    with ThreadPoolExecutor(RANKS) as pool:
        assert list(pool.map(start, range(RANKS))) == [2 * 2 * 3] * RANKS  # batches, layers, passes
