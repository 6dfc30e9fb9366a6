"""The model's shape and size, and its device, for the distance to the hardware's limit."""

import re
from collections import Counter
from itertools import chain
from typing import Any

from gpuprof_auto.inside import accelerator
from gpuprof_auto.rundir.records import ModelFound

# Only sizes and the names of methods are kept. A config also holds paths, labels and whatever a user adds.
_TEXT_KEYS = re.compile(r"(model_|torch_d|d)?type|architectures|layer_types|\w*quant_(method|algo)")
_SECTIONS = re.compile(
    r"(text|quantization|global_quant)_config|config_groups|group_\d+|weights?|input_\w+|kv_cache_scheme"
)
_WORD = re.compile(r"[\w.-]{1,64}")
_IN_A_LAYER = re.compile(r"\.\d+\.")
_NOT_READ_BY_A_STEP = re.compile(r"visual|vision|audio|rotary|cache")
_MOST_ITEMS, _DEEPEST = 512, 5


def describe_model(model: Any, cache_dtype: object) -> ModelFound | None:
    """None unless it has a config as those of Transformers are."""
    config = getattr(model, "config", None)
    if not isinstance(getattr(config, "model_type", None), str):
        return None
    by_part, by_dtype, dtype = Counter[bool](), Counter[str](), ""
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if _IN_A_LAYER.search(name) and not _NOT_READ_BY_A_STEP.search(name):
            size = tensor.numel() * tensor.element_size()
            by_part[".experts." in name] += size
            by_dtype[str(tensor.dtype)] += size
        elif "embed_tokens" in name:
            dtype = dtype or str(tensor.dtype)
    return ModelFound(
        config=_sizes_in(config, _DEEPEST),
        dtype=dtype,
        weight_dtype=max(by_dtype, key=by_dtype.__getitem__, default=""),
        cache_dtype=None if cache_dtype is None else str(cache_dtype),
        layer_bytes=by_part[False],
        expert_bytes=by_part[True],
        device=accelerator.name(),
    )


def _sizes_in(config: Any, depth: int) -> dict[str, Any]:
    values = (
        config
        if isinstance(config, dict)
        else {"model_type": getattr(config, "model_type", None)} | vars(config)
    )
    kept: dict[str, Any] = {}
    for key, value in values.items():
        if not isinstance(key, str) or not _WORD.fullmatch(key) or "token_id" in key:
            continue
        if _SECTIONS.fullmatch(key) and depth and (isinstance(value, dict) or hasattr(value, "__dict__")):
            kept[key] = _sizes_in(value, depth - 1)
        elif isinstance(value, list | tuple):
            if key == "mlp_only_layers" or _TEXT_KEYS.fullmatch(key):
                kept[key] = [item for item in value[:_MOST_ITEMS] if _is_kept(key, item)]
        elif _is_kept(key, value):
            kept[key] = value
    return kept


def _is_kept(key: str, value: object) -> bool:
    if isinstance(value, str):
        return bool(_TEXT_KEYS.fullmatch(key) and _WORD.fullmatch(value))
    return isinstance(value, int) and abs(value) < 2**62
