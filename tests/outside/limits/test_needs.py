"""Bytes and FLOPs, against real models: their parameters, their caches, and torch's own count."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from gpuprof_auto.inside.log.model import describe_model
from gpuprof_auto.outside.limits.config import UnknownModel
from gpuprof_auto.outside.limits.devices import peaks_of
from gpuprof_auto.outside.limits.needs import Load, Model, Parallelism
from gpuprof_auto.outside.limits.shape import FAMILIES
from tests.support.models import QWEN3_8B

SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 200,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
SHARED = EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 1}
SHARED |= {"n_group": 1, "topk_group": 1}
LATENT = SHARED | {"num_key_value_heads": 4, "kv_lora_rank": 24, "v_head_dim": 20}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 12}
WINDOW = {"head_dim": 24, "sliding_window": 8}
OWN_SIZES = {
    "mistral": WINDOW,
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"head_dim": 24},
    "glm4": {"head_dim": 24},
    "gemma": {"head_dim": 24},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW | {"num_hidden_layers": 7},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 56, "mlp_only_layers": [1]},
    "qwen3_moe": EXPERTS | {"num_experts": 8, "decoder_sparse_step": 2},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "gpt_oss": WINDOW | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "glm4_moe": SHARED | {"head_dim": 24},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 32},
}
WITH_A_VECTOR = ("rotary_emb", "shared_expert_gate")  # too small to count
IN_ITS_LAYERS = 6_945_767_424  # Qwen's model card: 6.95B without the embeddings


def real_model(family):
    config = transformers.AutoConfig.for_model(family, **SIZES | OWN_SIZES.get(family, {}))
    torch.manual_seed(0)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options).eval()


def as_saved(model):
    return json.loads(model.config.to_json_string(use_diff=False))


def load(requests, tokens, context, is_decode):
    return Load(*(np.array([size]) for size in (requests, tokens, context, -1)), is_decode)


def counted(model, ids, **options):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        cache = model(ids, logits_to_keep=1, **options).past_key_values
    counts = counter.get_flop_counts()
    in_attention = sum(
        own.get(torch.ops.aten.bmm, 0) for name, own in counts.items() if name.endswith("self_attn")
    )
    with_vectors = sum(sum(own.values()) for name, own in counts.items() if name.endswith(WITH_A_VECTOR))
    return counter.get_total_flops() - in_attention - with_vectors, in_attention, cache


@pytest.mark.parametrize("family", FAMILIES)
def test_against_the_real_model(family):
    real = real_model(family)
    model = Model.of(as_saved(real), Parallelism())
    matrices = {n: p.nbytes for n, p in real.named_parameters() if p.squeeze().dim() > 1 and "bias" not in n}
    experts = sum(size for name, size in matrices.items() if ".experts." in name)
    in_layers = sum(size for name, size in matrices.items() if ".layers." in name)
    assert model.weight_bytes() == (in_layers - experts, experts)

    in_matmuls, in_attention, cache = counted(real, torch.randint(1, 200, (2, 19)))
    needs = model.needs(load(2, 38, 38, False))
    assert sum(needs[part].flops for part in ("matmul", "head", "moe")) == in_matmuls
    assert needs["head"].bytes == matrices["lm_head.weight"]
    if not model.shape.windowed_layers:  # eager attention also computes the half that it masks
        assert needs["attention"].flops == in_attention / 2

    # Engines decode on a latent cache as it is, where Transformers expands it.
    if not model.shape.latent:
        in_cache = sum(2 * (one.keys.nbytes + one.keys[:, :, :1].nbytes) for one in cache.layers)
        in_matmuls, in_attention, _ = counted(real, torch.ones(2, 1, dtype=int), cache=cache)
        needs = model.needs(load(2, 2, 40, True))
        assert sum(need.flops for need in needs.values()) == in_matmuls + in_attention
        assert (needs["attention"].flops, needs["attention"].bytes) == (in_attention, in_cache)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_run_records_is_as_good_as_the_config(family):
    found = describe_model(real := real_model(family), None)
    recorded, given = Model.of(found.config, Parallelism(), found), Model.of(as_saved(real), Parallelism())
    assert recorded.shape == given.shape
    assert recorded.weight_bytes() == pytest.approx(given.weight_bytes(), rel=0.03)  # norms and biases


def test_a_run_records_sizes_and_no_text_of_the_user():
    real = real_model("llama")
    vars(real.config).update(_name_or_path="/secret/model", note="secret", id2label={0: "secret"})
    assert "secret" not in repr(describe_model(real, None))


def test_weights_that_were_made_smaller_on_loading_count_as_they_are():
    real = real_model("llama")
    real.model.layers.to(torch.float8_e4m3fn)
    found = describe_model(real, "fp8_e4m3")
    precision = Model.of(found.config, Parallelism(), found).precision
    assert (precision.mlp, precision.head, precision.cache) == pytest.approx((1, 4, 1), rel=0.01)
    assert precision.arithmetic == "fp8"


def test_deepseek_v3_as_its_paper_counts_it():
    config = json.loads(transformers.DeepseekV3Config().to_json_string(use_diff=False))
    model, embeddings = Model.of(config, Parallelism()), 2 * 129_280 * 7168
    assert sum(model.weight_bytes()) / 2 + embeddings == pytest.approx(671e9, rel=0.002)
    needs = model.needs(load(1, 1, 1000, True))
    assert needs["attention"].bytes == 1000 * 70_272  # a token's cache takes 70.272 KB
    assert (needs["matmul"].bytes + needs["moe"].bytes) / 2 + embeddings == pytest.approx(37e9, rel=0.02)


def test_a_batch_reads_the_experts_that_any_of_its_tokens_chose():
    model, random = Model.of(as_saved(real_model("mixtral")), Parallelism()), np.random.default_rng(0)
    chosen = [len({*np.ravel([random.permutation(8)[:2] for _ in range(5)])}) for _ in range(2000)]
    read = model.needs(load(5, 5, 5, True))["moe"].bytes / model.weight_bytes()[1]
    assert read == pytest.approx(np.mean(chosen) / 8, rel=0.01)


@pytest.mark.parametrize(("ranks", "kv_heads"), [(1, 8), (4, 2), (16, 1)])
def test_tensor_parallelism_divides_all_but_the_last_kv_head(ranks, kv_heads):
    needs = Model.of(QWEN3_8B, Parallelism(ranks)).needs(load(1, 1, 100, True))
    keys_and_values = 36 * 2 * 128 * 4096
    weights = (IN_ITS_LAYERS - 8 * keys_and_values) / ranks + kv_heads * keys_and_values
    assert needs["matmul"].bytes == 2 * weights
    assert needs["attention"].bytes == 100 * 36 * 2 * kv_heads * 128 * 2


@pytest.mark.parametrize(
    ("scheme", "bits", "arithmetic"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8, "fp8"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + (16 + 4) / 128, "16 bits"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, "16 bits"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5, "fp4"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {
                    "group_0": dict.fromkeys(("weights", "input_activations"), {"num_bits": 8, "type": "int"})  # noqa: RUF024
                },
            },
            8,
            "int8",
        ),
    ],
)
def test_quantized_weights(scheme, bits, arithmetic):
    model = Model.of(QWEN3_8B | {"quantization_config": scheme}, Parallelism())
    assert (model.weight_bytes()[0], model.precision.arithmetic) == (IN_ITS_LAYERS * bits / 8, arithmetic)
    assert model.needs(load(1, 1, 1, True))["head"].bytes == 151936 * 4096 * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen3_next"}, "qwen3_next, is not known"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_attention_heads": 0}, "which is no size"),
        ({"vocab_size": "many"}, "which is no size"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq, is not known"),
    ],
)
def test_what_is_not_known_is_not_guessed(change, message):
    with pytest.raises(UnknownModel, match=message):
        Model.of(QWEN3_8B | change, Parallelism())


def test_a_device_is_known_by_its_whole_name():
    names = ("NVIDIA H200", "nvidia h20", "AMD Instinct MI300X", "NVIDIA H200 NVL", "NVIDIA A100-SXM4-40GB")
    assert [(peaks := peaks_of(name)) and peaks.gbps for name in names] == [4800, 4022, 5300, None, None]


def test_a_config_of_gemma_3_that_leaves_out_the_defaults():
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    whole = json.loads(transformers.Gemma3TextConfig(**sizes).to_json_string(use_diff=False))
    assert Model.of({"model_type": "gemma3", "text_config": sizes}, Parallelism()) == Model.of(
        whole, Parallelism()
    )
