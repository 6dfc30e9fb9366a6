"""The sizes of a transformer that decide what a step has to do."""

import re
from dataclasses import dataclass

from gpuprof_auto.outside.limits.config import Config, UnknownModel

# Each has attention and a gated MLP in every layer. The tests check each against the real model.
_DENSE = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "phi3",
    "olmo2",
    "granite",
    "glm4",
    "gemma",
    "gemma2",
    "gemma3_text",
)
_WITH_EXPERTS = ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "glm4_moe")
_LATENT = ("deepseek_v2", "deepseek_v3")
FAMILIES = (*_DENSE, *_WITH_EXPERTS, *_LATENT)

_ALIASES = {"kimik2": "deepseekv3", "gemma3": "gemma3text"}
# Gemma 3's configs leave out what equals Transformers' defaults.
_GEMMA_3 = {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention."""

    query_rank: int  # 0 if queries are not compressed
    rank: int
    rope_size: int
    value_size: int


@dataclass(frozen=True)
class Experts:
    layers: int = 0
    count: int = 1
    chosen: int = 0  # by each token
    width: int = 0
    shared_width: int = 0


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    window: int
    windowed_layers: int
    latent: Latent | None
    experts: Experts

    def attention_weights(self, ranks: int) -> float:
        """Of one layer, on one of `ranks`."""
        heads = self.heads / ranks
        if (latent := self.latent) is None:
            return 2 * self.hidden * self.head_size * (heads + self.own_kv_heads(ranks))
        whole = self.hidden * (latent.query_rank + latent.rank + latent.rope_size)
        queries = (latent.query_rank or self.hidden) * self.head_size
        keys_and_values = latent.rank * (self.head_size - latent.rope_size + latent.value_size)
        return whole + heads * (queries + keys_and_values + latent.value_size * self.hidden)

    def cached_values(self, ranks: int) -> float:
        """For a token in one layer. Every rank has all of a latent cache."""
        if self.latent:
            return self.latent.rank + self.latent.rope_size
        return 2 * self.own_kv_heads(ranks) * self.head_size

    def own_kv_heads(self, ranks: int) -> float:
        return max(self.kv_heads / ranks, 1)


def text_part(config: Config) -> Config:
    """The language model of a model that also sees or hears."""
    text = config.section("text_config")
    return Config({**config.values, **{k: v for k, v in text.values.items() if v is not None}})


def read_shape(config: Config) -> Shape:
    """Raises UnknownModel."""
    family, layers = _family(config), config.size("num_hidden_layers")
    if family == "gemma3_text":
        config = Config({**_GEMMA_3, **config.values})
    if layers > _MOST_LAYERS:
        raise UnknownModel(f"it has {layers:,} layers")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    latent, head_size = None, 0
    if family in _LATENT:
        sizes = (config.size(key) for key in ("kv_lora_rank", "qk_rope_head_dim", "v_head_dim"))
        latent = Latent(config.size("q_lora_rank", default=0), *sizes)
        head_size = config.size("qk_nope_head_dim") + latent.rope_size
    has_own_head_size = family.startswith(("gemma", "gpt_oss"))  # their defaults are not a head's share
    head_size = head_size or config.size("head_dim", default=None if has_own_head_size else hidden // heads)
    experts, window = _experts(config, family, layers), config.size("sliding_window", default=0)
    return Shape(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", default=None if has_own_head_size else heads),
        head_size=head_size,
        mlp_width=config.size("intermediate_size") if experts.layers < layers else 0,
        vocabulary=config.size("vocab_size"),
        window=window,
        windowed_layers=_windowed_layers(config, family, layers) if window else 0,
        latent=latent,
        experts=experts,
    )


def _family(config: Config) -> str:
    name = config.text("model_type") or str(next(iter(config.items("architectures")), "")).lower()
    plain = re.sub("_|forcausallm$", "", name)
    for family in FAMILIES:
        if family.replace("_", "") == _ALIASES.get(plain, plain):
            return family
    raise UnknownModel(f"its architecture, {name}, is not known" if name else "its config has no model_type")


def _experts(config: Config, family: str, layers: int) -> Experts:
    if family in _DENSE:
        return Experts()
    width = config.size("moe_intermediate_size", "intermediate_size")
    first = config.size("first_k_dense_replace", default=0)
    step, frequency = (config.size(key, default=1) or 1 for key in ("decoder_sparse_step", "moe_layer_freq"))
    dense = config.items("mlp_only_layers")
    shared_width = config.size("n_shared_experts", default=0) * width
    experts = Experts(
        layers=sum((n + 1) % step == n % frequency == 0 and n not in dense for n in range(first, layers)),
        count=config.size("n_routed_experts", "num_experts", "num_local_experts"),
        chosen=config.size("num_experts_per_tok", "experts_per_token"),
        width=width,
        shared_width=config.size("shared_expert_intermediate_size", default=shared_width),
    )
    if experts.chosen > experts.count:
        raise UnknownModel(f"it chooses {experts.chosen} of {experts.count} experts")
    return experts


def _windowed_layers(config: Config, family: str, layers: int) -> int:
    if kinds := config.items("layer_types"):
        return kinds[:layers].count("sliding_attention")
    if family.startswith("qwen"):
        is_on = config.values.get("use_sliding_window")
        return max(layers - config.size("max_window_layers", default=0), 0) if is_on else 0
    if family in ("gemma2", "gpt_oss"):
        return (layers + 1) // 2
    if family == "gemma3_text":
        return layers - layers // (config.size("sliding_window_pattern", default=6) or 6)
    return layers if family in ("mistral", "mixtral", "phi3") else 0
