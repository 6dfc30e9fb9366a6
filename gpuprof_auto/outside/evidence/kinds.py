"""What a kernel, an operator or a layer is for, by its name."""

import re

from gpuprof_auto.outside.traces.collectives import is_collective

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


def kind_of_work(name: str) -> str:
    if is_collective(name):
        return COMMUNICATION
    # A template's arguments name every kind of thing, so they count only if its own name says nothing.
    for text in (name.partition("<")[0], name):
        if kind := next((kind for kind, pattern in _KINDS.items() if pattern.search(text)), None):
            return kind
    return "other"


def kind_of_layer(path: str) -> str:
    """Such as model.layers.*.mlp."""
    return _INDEX.sub("*", path)


def waits_for_gpu(call: str) -> bool:
    return bool(_BLOCKING_CALL.match(call))
