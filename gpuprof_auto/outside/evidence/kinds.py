"""What a kernel, an operator or a layer is for, by its name."""

import re

from gpuprof_auto.outside.traces.collectives import is_collective, without_templates

COMMUNICATION = "communication"
UNEVEN_KINDS = ("attention", "moe")  # their work follows the contexts and the routing

# The first that matches counts.
_KINDS = {
    kind: re.compile(pattern, re.IGNORECASE)
    for kind, pattern in {
        "copy": r"^mem(cpy|set)|^(copy|fill)(host|device|buffer)|rocclr_(copy|fill)|^aten::(_to_)?copy_?$",
        "kv cache": r"kv_?cache|_and_cache|set_(mla_)?kv_buffer",
        "attention": r"attention|attn|fmha|flash_?[fb]wd|mla_|PagedKV|RaggedKV|^_fwd_(grouped_)?kernel",
        "moe": r"moe|expert|routing|matmul_ogs|^bmm_|grouped_?gemm",
        "matmul": r"gemm|gemv|matmul|^Cijk_|nvjet|cublas|splitK|wvSpl|marlin|machete|::\w*mm$|linear",
        "norm": r"norm(?!al)|rms",
        "rotary": r"rotary|rope",
        "activation": r"act_and_mul|silu|gelu|relu|swiglu",
        "quantization": r"quant",
        "sampling": r"sampl|top_?[kp]|argmax|softmax|multinomial",
        "elementwise": r"elementwise|triton_poi|^aten::(add|sub|mul|div|neg|pow|sin|cos|exp|where)_?$",
    }.items()
}
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_BLOCKING_CALL = re.compile(r"(cuda|hip|cu)(\w*Synchronize|Memcpy)")
_WITHIN_DEVICE = re.compile(r"DtoD|PtoP|DeviceToDevice")
_COMPUTES_AND_WAITS = re.compile(r"mega_?moe", re.IGNORECASE)
_MAY_WAIT = re.compile(r"barrier|wait|signal|send|recv|dispatch|combine|a2a|shmem|p2p", re.IGNORECASE)
_LOCAL_LIBRARY = re.compile(r"at::native::|cub::|rocprim::|^triton_(red|per|tem)_")


def kind_of_work(name: str) -> str:
    if is_collective(name):
        return COMMUNICATION
    for text in (without_templates(name), name):  # its arguments count only if its own name says nothing
        if kind := next((kind for kind, pattern in _KINDS.items() if pattern.search(text)), None):
            return kind
    return "other"


def is_named_as_wait(name: str) -> bool:
    return is_collective(name) or bool(_COMPUTES_AND_WAITS.search(without_templates(name)))


def is_compute(name: str) -> bool:
    """Whether its name says that its length depends on one GPU alone. A copy's depends on a link too."""
    own_name, kind = without_templates(name), kind_of_work(name)
    if kind == "copy" or is_named_as_wait(name) or _MAY_WAIT.search(own_name):
        return False
    return kind != "other" or bool(_LOCAL_LIBRARY.search(own_name))


def kind_of_layer(path: str) -> str:
    """Such as model.layers.*.mlp."""
    return _INDEX.sub("*", path)


def waits_for_gpu(call: str) -> bool:
    """Whether it may. Of the copies, only those that did become spans."""
    return bool(_BLOCKING_CALL.match(call))


def is_copy_within_device(work: str) -> bool:
    return bool(_WITHIN_DEVICE.search(work))
