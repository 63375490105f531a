"""The two collectives that data-parallel experts need, and vLLM's CPU communicator lacks."""

import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def _all_gatherv(self, tensors, dim=0, sizes=None):
    if isinstance(tensors, list):
        return [_all_gatherv(self, tensor, dim, sizes) for tensor in tensors]
    sizes = sizes or [tensors.shape[dim]] * self.world_size
    whole = tensors.new_zeros(*tensors.shape[:dim], sum(sizes), *tensors.shape[dim + 1 :])
    whole.split(sizes, dim)[self.rank_in_group].copy_(tensors)
    dist.all_reduce(whole, group=self.device_group)
    return whole


def _reduce_scatterv(self, tensor, dim=-1, sizes=None):
    dist.all_reduce(total := tensor.contiguous().clone(), group=self.device_group)
    return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv


class Extension:
    """Naming it as vLLM's worker extension has each worker import this module."""
