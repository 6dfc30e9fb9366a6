"""What is said of real traces. The figures were worked out apart from this code, from the traces' JSON."""

import json
import re

import pytest

from gpuprof_auto.outside.evidence.kinds import kind_of_work
from tests.support.answers import report_of, sentence_of
from tests.support.models import QWEN3_8B
from tests.support.traced_jobs import Job
from tests.support.traces import write_trace


@pytest.fixture
def traces(real_traces):
    return real_traces / "kineto" / "inference"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (
            "void ck_tile::kentry<2, ck_tile::FmhaBatchPrefillWithPagedKVCacheKernel<a::B<1>>>(int)",
            "attention",
        ),
        ("void paged_attention_ll4mi_QKV_kernel<bf16, (vllm::Fp8KVCacheDataType)0>(float*)", "attention"),
        (
            "_Z32paged_attention_ll4mi_QKV_kernelI14__hip_bfloat16LN4vllm18Fp8KVCacheDataTypeE0EEvPf",
            "attention",
        ),
        ("void vllm::reshape_and_cache_flash_kernel<bf16, (vllm::Fp8KVCacheDataType)0>(int)", "kv cache"),
        ("void (anonymous namespace)::rms_norm_kernel<cutlass::gemm::Shape<8>>(int)", "norm"),
        (
            "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<a> > >(int)",
            "attention",
        ),
        (
            "_ZN7cutlass13device_kernelIN5flash20enable_sm90_or_laterINS1_16FlashAttnFwdSm90IiEEEEEEvv",
            "attention",
        ),
        ("triton_poi_fused_add_all_reduce_0", "elementwise"),
    ],
)
def test_a_kernel_is_of_the_kind_of_its_own_name(name, kind):
    assert kind_of_work(name) == kind


def test_an_idle_gpu_is_told_which_operators_kept_the_host(traces):
    report = report_of(traces / "vllm-b200-rank0-of-8.json.gz")
    assert re.search("vllm::moe_forward .* aten::linear", sentence_of(report, "host_bound"))
    assert "vllm::all_reduce" in report.work["prefill"].gpu.idle_ms_by_operator


def test_a_decode_in_a_graph(traces):
    report = report_of(traces / "sglang-mi300x-decode.json.gz", config=QWEN3_8B)
    (limit,), gpu = report.limits, report.work["decode"].gpu
    assert (limit.device, limit.bound) == ("AMD Instinct MI300X", "memory")
    assert (limit.bytes, limit.share_of_peak) == pytest.approx((19.971e9, 0.386), rel=0.02)
    assert gpu.idle_ms < 0.2 * gpu.busy_ms and "host_bound" not in [one.kind for one in report.findings]
    assert "twice the batch" in sentence_of(report, "limit")


def test_a_prefill(traces):
    report = report_of(traces / "sglang-mi300x-prefill.json.gz", config=QWEN3_8B)
    (limit,), work = report.limits, report.work["prefill"]
    assert (limit.flops, limit.share_of_peak) == pytest.approx((218.031e12, 0.339), rel=0.02)
    assert limit.bound == "compute"
    assert work.gpu.busy_ms + work.gpu.idle_ms == pytest.approx(report.stages["prefill"].p50_ms, rel=0.001)
    assert work.gpu.busy_ms == pytest.approx(493, rel=0.01)
    assert (work.kernels[0].operator, work.kernels[0].kind) == ("aten::mm", "matmul")


def test_a_busy_gpu_is_told_where_its_time_is(traces):
    sentence = sentence_of(report_of(traces / "vllm-decode-graph.json.gz"), "time_spent")
    assert re.search("step: MoE (69|70)%", sentence)


@pytest.mark.parametrize(("name", "layers"), [("sglang-mi300x-decode", 36), ("vllm-decode-graph", 24)])
def test_layers_by_repetition(name, layers, traces):
    assert report_of(traces / f"{name}.json.gz").traces[0].layers == layers


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        ({}, "limit_unknown", "--device"),
        ({"device": "h200"}, "limit", "from the weights alone"),
        ({"peak_gbps": 4800}, "limit", "--peak-tflops"),
    ],
)
def test_what_a_limit_lacks_is_said(given, kind, words, tmp_path):
    report = report_of(Job(ranks=1, slow_rank=0).write(tmp_path), config=QWEN3_8B, **given)
    assert words in sentence_of(report, kind)
    assert report.limits[0].bytes == 2 * (6_945_767_424 + 151936 * 4096)


def test_a_step_that_beats_its_limit_gets_none(tmp_path):
    (limit,) = report_of(Job(ranks=1, slow_rank=0).write(tmp_path), config=QWEN3_8B, device="L4").limits
    assert (limit.share_of_peak, "check --model" in limit.notes[0]) == (None, True)


def test_the_flags(project):
    Job(ranks=2).write(project.path / "job")
    (project.path / "config.json").write_text(json.dumps(QWEN3_8B), encoding="utf-16")
    command = ("gpuprof", "report", "job", "--model", ".", "--device")
    (limit,) = json.loads(project.run(*command, "H200", "--json").stdout)["limits"]
    assert limit["least_ms"] == pytest.approx((6_945_767_424 + 151936 * 4096) / 4800e6, rel=0.001)
    assert "--peak-gbps" in project.run(*command, "H2000", expect=2).stderr


def test_how_the_model_is_split_is_not_guessed(tmp_path):
    events = json.loads((Job().write(tmp_path / "job") / "id-TP-0-DECODE.trace.json").read_text())[
        "traceEvents"
    ]
    for name, header in (("t.json", {}), ("id-TP-0-DP-0.json", {"distributedInfo": {"world_size": 4}})):
        report = report_of(path := write_trace(tmp_path / name, events, **header), config=QWEN3_8B)
        assert report.limits == [] and "--tp" in report.notes[-1]
        assert (
            report_of(path, config=QWEN3_8B, tensor_ranks=2).limits[0].bytes == 6_945_767_424 + 151936 * 4096
        )


def test_the_config_of_another_model_is_doubted(traces):
    report = report_of(traces / "vllm-decode-graph.json.gz", config=QWEN3_8B, device="MI300X")
    assert "shows 24 layers and the model has 36" in sentence_of(report, "limit")
