"""How many bytes a weight and a cached value take, and in which precision the weights are multiplied."""

from dataclasses import dataclass, replace

from gpuprof_auto.outside.limits.config import Config, UnknownModel

BITS_16, FP8 = "16 bits", "fp8"


@dataclass(frozen=True)
class Precision:
    """Bytes, with scales."""

    head: float
    attention: float
    mlp: float
    experts: float
    cache: float
    arithmetic: str  # of the layers' matmuls; schemes that only store weights small multiply in 16 bits


def unquantized(dtype: str) -> Precision:
    size, arithmetic = (4, "float32") if dtype.endswith("float32") else (2, BITS_16)
    return Precision(size, size, size, size, size, arithmetic)


def with_cache_dtype(precision: Precision, dtype: str | None) -> Precision:
    """As an engine names it; `auto` is the model's."""
    sizes = {"fp8": 1, "float8": 1, "int8": 1, "fp4": 0.5625, "float16": 2, "bf16": 2}
    return replace(
        precision, cache=next((n for word, n in sizes.items() if word in (dtype or "")), precision.cache)
    )


def read_precision(config: Config, dtype: str) -> Precision:
    """Raises UnknownModel."""
    plain, scheme = unquantized(dtype), config.section("quantization_config")
    if not scheme.values:
        return plain
    size, arithmetic = _scheme(scheme)
    left_out = " ".join(
        str(name) for key in ("modules_to_not_convert", "ignore", "exclude") for name in scheme.items(key)
    )
    is_attention_plain = any(name.rstrip(".*").endswith(("attn", "o_proj")) for name in left_out.split())
    has_small_cache = scheme.section("kv_cache_scheme").values or scheme.text("kv_cache_quant_algo")
    if scheme.text("quant_method") == "mxfp4":  # only ever for experts
        return replace(plain, experts=size)
    return Precision(
        head=plain.head,
        attention=plain.attention if is_attention_plain else size,
        mlp=size,
        experts=size,
        cache=1 if has_small_cache else plain.cache,
        arithmetic=arithmetic,
    )


def _scheme(scheme: Config) -> tuple[float, str]:
    method = scheme.text("quant_method")
    if method in ("fp8", "fbgemm_fp8") or scheme.text("quant_algo") == "fp8":
        return 1, FP8  # its scales take under 0.1%
    if method == "mxfp4":
        return _grouped(4, 32, 1), BITS_16
    if scheme.text("quant_algo") == "nvfp4":
        return _grouped(4, 16, 1), "fp4"
    if method in ("awq", "gptq"):
        bits = scheme.size("bits", "w_bit")
        return _grouped(bits, scheme.values.get("group_size"), 2 + bits / 8), BITS_16  # a scale and a zero
    if method == "compressed-tensors" and len(groups := scheme.section("config_groups").values) == 1:
        group = scheme.section("config_groups").section(next(iter(groups)))
        weights, inputs = group.section("weights"), group.section("input_activations")
        size = _grouped(
            weights.size("num_bits"),
            weights.values.get("group_size"),
            1 if weights.text("type") == "float" else 2,
        )
        kind = "fp" if inputs.text("type") == "float" else "int"
        return size, f"{kind}{inputs.size('num_bits')}" if inputs.values else BITS_16
    quark = scheme.section("global_quant_config")
    stored, multiplied = (quark.section(key).text("dtype")[:3] for key in ("weight", "input_tensors"))
    if method == "quark" and stored in ("fp8", "fp4"):
        return 1 if stored == "fp8" else _grouped(4, 32, 1), multiplied or BITS_16
    raise UnknownModel(
        f"its quantization, {method or 'which has no quant_method'}, is not known in that form"
    )


def _grouped(bits: int, group_size: object, scale_bytes: float) -> float:
    return bits / 8 + (scale_bytes / group_size if type(group_size) is int and group_size > 0 else 0)
