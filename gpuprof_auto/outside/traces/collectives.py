"""Which events are communication between ranks."""

import re
from functools import lru_cache

from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.traces.kernel_names import own_name
from gpuprof_auto.outside.traces.model import ANNOTATION, KERNEL, OPERATOR, Trace

_KERNEL = re.compile(
    r"nccl|rccl|msccl|hccl|oneccl|multimem|nvshmem|deep_?ep|cross_device_reduce|quick_?reduce|(one|two)_?shot"
    r"|all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all"
    r"|(?-i:Ep(Dispatch|Combine))|mori_shmem"  # MORI
    r"|moe_?a2a|(ipc|ulysses)_a2a|a2a_(dispatch|combine)"  # TensorRT-LLM, FlashInfer, SGLang, pplx-garden
    r"|ipc_\w*(rsag|remote_push)|nvlink_(push|pull)|pair_push"  # FlashInfer, SGLang
    r"|(mooncake|\bep|int(er|ra)node(_ll)?)::(\w+_)?(dispatch|combine)",  # also DeepEP under other names
    re.IGNORECASE,
)
_BY_INDUCTOR = re.compile(r"triton_(poi|red|per|tem|for)_")  # local, though named for the operators around it
_ON_CPU = re.compile(r"gloo:|mpi:|\w+::shm_(all_?reduce|all_?gather|gather|reduce_scatter)")


def is_collective(name: str) -> bool:
    return bool(_ON_CPU.match(name)) or _is_collective_kernel(name)


def find_collectives(trace: Trace) -> Column:
    """A mask of the collective kernels or, in a trace that has none, of the CPU's own collectives."""
    on_gpu = trace.slices_named(_is_collective_kernel, KERNEL)
    return on_gpu if on_gpu.any() else trace.slices_of(ANNOTATION, OPERATOR) & trace.named(_ON_CPU.match)


@lru_cache(1 << 14)
def _is_collective_kernel(name: str) -> bool:
    return bool(_KERNEL.search(own_name(name))) and not _BY_INDUCTOR.match(name)
