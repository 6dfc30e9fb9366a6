"""vLLM's CPU worker, with the two collectives that experts over replicas need and it lacks."""

import amx  # noqa: F401
import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.worker.cpu_worker import CPUWorker


def gathered(communicator, tensor):
    parts = [None] * communicator.world_size
    torch.distributed.all_gather_object(parts, tensor, communicator.cpu_group)
    return parts


def all_gatherv(communicator, tensors, dim, sizes):
    return [torch.cat(gathered(communicator, tensor), dim) for tensor in tensors]


def reduce_scatterv(communicator, tensor, dim, sizes):
    return sum(gathered(communicator, tensor)).split(list(sizes), dim)[communicator.rank_in_group]


class ExpertsWorker(CPUWorker):
    def init_device(self):
        CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
        super().init_device()
