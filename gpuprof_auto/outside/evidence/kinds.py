"""What a kernel, an operator or a layer is for, by its name."""

import re
from functools import lru_cache

from gpuprof_auto.outside.traces.collectives import is_collective
from gpuprof_auto.outside.traces.kernel_names import own_name

COMMUNICATION = "communication"
UNEVEN_KINDS = ("attention", "moe")  # their work follows the contexts and the routing

# The first that matches counts.
_KINDS = {
    kind: re.compile(pattern, re.IGNORECASE)
    for kind, pattern in {
        "copy": r"^mem(cpy|set)|^(copy|fill)(host|device|buffer)|rocclr_(copy|fill)|^aten::(_to_)?copy_?$",
        "kv cache": r"_and_cache|store_(kv_?)?cache|kv_buffer|append_?(paged_?)?kv"
        r"|^(?!.*(atte?n|fmha|with)).*kv_?cache",
        "attention": r"attention|attn|fmha|flash_?[fb]wd|mla_|PagedKV|RaggedKV|WithKVCache"
        r"|^_fwd_(grouped_)?kernel",
        "moe": r"moe|expert|routing|matmul_ogs|finalize_matmul_scatter|^bmm_|grouped_?gemm",
        "matmul": r"gemm|gemv|matmul|^Cijk_|nvjet|cublas|splitK|wvSpl|marlin|machete|::\w*mm$|linear",
        "norm": r"norm(?!al)|rms",
        "rotary": r"rotary|rope",
        "activation": r"act_and_mul|silu|gelu|relu|swiglu",
        "quantization": r"quant",
        "sampling": r"sampl|top_?[kp]|argmax|softmax|multinomial",
        "elementwise": r"elementwise|triton_poi|^aten::(add|sub|mul|div|neg|pow|sin|cos|exp|where)_?$",
    }.items()
}
_PARTS_OF_OPERATORS = ("other", "matmul", "sampling", "elementwise", "activation", "quantization")
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_BLOCKING_CALL = re.compile(r"(cuda|hip|cu)(\w*Synchronize|Memcpy)")
_WITHIN_DEVICE = re.compile(r"DtoD|PtoP|DeviceToDevice")
_COMPUTES_AND_WAITS = re.compile(r"mega_?moe", re.IGNORECASE)
_MAY_WAIT = re.compile(r"barrier|wait|signal|send|recv|dispatch|combine|a2a|shmem|p2p", re.IGNORECASE)
_LOCAL_LIBRARY = re.compile(r"at::native::|cub::|rocprim::|^triton_(red|per|tem)_")


def kind_of_work(name: str, operator: str = "", outer_operator: str = "") -> str:
    """A matmul or a top-k within an operator for experts or attention is a part of that."""
    kind, around = _kind_by_name(name), _kind_by_name(outer_operator)
    if kind in _PARTS_OF_OPERATORS and around in UNEVEN_KINDS:
        return around
    of_operator = _kind_by_name(operator)
    return of_operator if kind == "other" and of_operator not in ("copy", COMMUNICATION) else kind


@lru_cache(1 << 14)
def _kind_by_name(name: str) -> str:
    if is_collective(name):
        return COMMUNICATION
    own = own_name(name)
    text = name if own == "at::native::reduce_kernel" else own  # its type says what it works out
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(text)), "other")


def is_named_as_wait(name: str) -> bool:
    return is_collective(name) or bool(_COMPUTES_AND_WAITS.search(own_name(name)))


def is_compute(name: str) -> bool:
    """Whether its name says that its length depends on one GPU alone. A copy's depends on a link too."""
    own, kind = own_name(name), kind_of_work(name)
    if kind == "copy" or is_named_as_wait(name) or _MAY_WAIT.search(own):
        return False
    return kind != "other" or bool(_LOCAL_LIBRARY.search(own))


def kind_of_layer(path: str) -> str:
    """Such as model.layers.*.mlp."""
    return _INDEX.sub("*", path)


def waits_for_gpu(call: str) -> bool:
    """Whether it may. Of the copies, only those that did become spans."""
    return bool(_BLOCKING_CALL.match(call))


def is_copy_within_device(work: str) -> bool:
    return bool(_WITHIN_DEVICE.search(work))
