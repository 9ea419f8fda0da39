"""A small FSDP2 training run, for the ranks of a gloo world."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map

import tensorstore_py as tsp
from tests.support.values import random_array


class Run:
    def __init__(self, tensor_parallel=1, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5), nn.Linear(5, 1))
        shape = dist.get_world_size() // tensor_parallel, tensor_parallel
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))
        if tensor_parallel > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.model, mesh["model"], plan)
        fully_shard(self.model, mesh=mesh["data"])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.data = torch.Generator().manual_seed(100 * seed + mesh.get_local_rank("data"))
        self.step = 0

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "data": tsp.PerRank(self.data)}

    def values(self):
        moments = [dict(sorted(self.optimizer.state[p].items())) for p in self.model.parameters()]
        rate = self.optimizer.param_groups[0]["lr"]
        return {"model": dict(self.model.state_dict()), "moments": moments, "rate": rate}

    def steps(self, count):
        losses = []
        for _ in range(count):
            loss = self.model(torch.randn(4, 7, generator=self.data)).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
            losses.append(loss.item())
        return losses


def whole(tree):
    """Gather every DTensor, by torch's own means, into a copy."""

    def gathered(value):
        value = value.full_tensor() if isinstance(value, DTensor) else value
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    return tree_map(gathered, tree)


def world():
    return dist.group.WORLD


def values(*shape, seed=0):
    return torch.from_numpy(random_array(shape, "int32", seed))


def sharded(tensor, *placements, shape=None):
    mesh = init_device_mesh("cpu", shape or (dist.get_world_size(),))
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
