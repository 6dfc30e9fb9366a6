"""Operators and layers for the kernels of a graph replay."""

import json
import shutil
from itertools import count

import pytest

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.diff.compare import compare
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.graphs.library import GraphLibrary
from tests.support import perfetto
from tests.support.answers import report_of, sentence_of
from tests.support.traces import converted, event, write_trace

# An operator, its shapes, its kernel, and that kernel's microseconds.
LAYER = [
    ("aten::rms_norm", [[8, 64]], "rms_norm_kernel", 10),
    ("aten::mm", [[8, 64], [64, 192]], "gemm_kernel", 100),
    ("aten::silu", [[8, 96]], "silu_kernel", 20),
    ("aten::addmm", [[8, 96], [96, 64]], "gemm_kernel", 300),
]
WHOLE = [[(layer, *one) for layer in range(3) for one in LAYER]]
PIECEWISE = [[(layer, *one) for one in LAYER] for layer in range(3)]
MS_A_STEP = {"aten::addmm": 0.9, "aten::mm": 0.3, "aten::silu": 0.06, "aten::rms_norm": 0.03}


def capture(graphs, names_kernels=True):
    events, times = [], count(1000, 100)
    for graph in graphs:
        events.append(event("hipStreamBeginCapture", next(times), cat="cuda_runtime"))
        for layer, operator, shapes, kernel, _ in graph:
            ts, name = next(times), {"kernel": kernel} if names_kernels else {}
            events += [
                event(f"nn.Module: DecoderLayer_{layer}", ts, 50, "python_function"),
                event(operator, ts + 1, 40, **{"Input Dims": shapes}),
                event("hipLaunchKernel", ts + 2, 5, "cuda_runtime", correlation=ts, **name),
            ]
        events.append(event("hipStreamEndCapture", next(times), cat="cuda_runtime"))
    return events


def replays(graphs, streams=1, slowness=1):
    """After each graph, attention runs outside it."""
    events, links = [], count(1)
    for step in range(5):
        host_us = gpu_us = 10_000 * (step + 1)
        events.append(event("step[DECODE bs=8]", host_us, 5000, "user_annotation"))
        for graph in graphs:
            link, eager, host_us = next(links), next(links), host_us + 30
            events += [
                event("hipGraphLaunch", host_us, 5, "cuda_runtime", correlation=link),
                event("vllm::attention", host_us + 10, 10),
                event("hipLaunchKernel", host_us + 12, 5, "cuda_runtime", correlation=eager),
            ]
            gpu_us = max(gpu_us, host_us + 20)
            for index, (_, operator, _, kernel, us) in enumerate(graph):
                us *= slowness if operator == "aten::addmm" else 1
                events.append(event(kernel, gpu_us, us, "kernel", 0, 7 + index % streams, correlation=link))
                gpu_us += us
            events.append(event("flash_fwd_kernel", gpu_us, 50, "kernel", 0, 7, correlation=eager))
            gpu_us += 50
    return events


def named(tmp_path, captured, replayed):
    graphs = write_trace(tmp_path / "capture.json", captured)
    return report_of(write_trace(tmp_path / "trace.json", replayed), graph_capture=graphs)


def ms_by_operator(report):
    return {one.name: one.ms_per_step for one in report.work["decode"].operators}


@pytest.mark.parametrize("names_kernels", [True, False], ids=["ROCm", "CUDA"])
@pytest.mark.parametrize("graphs", [WHOLE, PIECEWISE], ids=["whole", "piecewise"])
def test_every_kernel_gets_its_operator(graphs, names_kernels, tmp_path):
    report = named(tmp_path, capture(graphs, names_kernels), replays(graphs))
    assert ms_by_operator(report) == pytest.approx(MS_A_STEP | {"vllm::attention": 0.05 * len(graphs)})
    assert (report.traces[0].graph_kernels, report.traces[0].named_graph_kernels) == (60, 60)
    assert report.work["decode"].operators[0].ms_by_shapes == {"[8, 96] [96, 64]": pytest.approx(0.9)}


@pytest.mark.parametrize("graphs", [WHOLE, PIECEWISE], ids=["whole", "piecewise"])
@pytest.mark.parametrize("folder", ["graph_capture_profile", "capture_traces"])
def test_a_capture_is_found_where_engines_put_it_and_names_lie_above_the_kernels(folder, graphs, tmp_path):
    write_trace(tmp_path / folder / "bs_8_rank0.json.gz", capture(graphs))
    (tmp_path / folder / "times_rank0.txt").write_text("Name  Self CPU")
    output = converted(write_trace(tmp_path / "id" / "id-TP-0.trace.json", replays(graphs)))
    above = output.slices("gpu_user_annotation")
    in_graphs = [one for one in output.slices("kernel") if one[0] != "flash_fwd_kernel"]

    def names_above(start, end):
        return {name for name, first, last in above if first <= start and end <= last}

    for (_, *times), (layer, operator, *_) in zip(in_graphs, WHOLE[0] * 5, strict=True):
        assert names_above(*times) - {"step[DECODE bs=8]", "hipGraphLaunch"} == {f"layer {layer}", operator}
    assert perfetto.query(output.path, "select count(*) n from slice where name = 'aten::mm'") == [[(15,)]]


def test_on_several_streams_only_kernels_of_one_operator_are_named(tmp_path):
    report = named(tmp_path, capture(WHOLE), replays(WHOLE, streams=2))
    assert set(ms_by_operator(report)) == {"aten::silu", "aten::rms_norm", "vllm::attention"}


@pytest.mark.parametrize(
    ("captured", "streams"),
    [
        (capture([WHOLE[0][:-1]]), 1),
        (capture([WHOLE[0][1:] + WHOLE[0][:1]]), 1),
        (capture([WHOLE[0][1:] + WHOLE[0][:1]], names_kernels=False), 1),
        (capture(WHOLE, names_kernels=False), 2),
    ],
    ids=["shorter", "another order", "another order on CUDA", "several streams on CUDA"],
)
def test_a_capture_that_does_not_match_is_refused(captured, streams, tmp_path):
    with pytest.raises(InputError, match="does not match"):
        named(tmp_path, captured, replays(WHOLE, streams))


def test_a_trace_that_is_no_capture_is_refused(tmp_path):
    with pytest.raises(InputError, match="no trace of a graph's capture"):
        named(tmp_path, replays(WHOLE), replays(WHOLE))


def test_diff_names_the_operator_that_changed(project):
    write_trace(project.path / "capture.json", capture(WHOLE))
    for name, slowness in (("old", 1), ("new", 2)):
        write_trace(project.path / f"{name}.json", replays(WHOLE, slowness=slowness))
    done = project.run("gpuprof", "diff", "old.json", "new.json", "--graph-capture", "capture.json", "--json")
    (operator,) = json.loads(done.stdout)["stages"]["decode"]["operators"]
    assert (operator["name"], operator["old_ms"], operator["new_ms"]) == ("aten::addmm", 0.9, 1.8)


@pytest.mark.parametrize(
    ("name", "kernels", "expected_ms"),
    [
        ("sglang-mi300x-decode", 544, {"aten::mm": 5.7823, "aiter::add_rmsnorm": 0.3468}),
        ("vllm-decode-graph", 421, {"vllm::moe_forward": 7.1715, "aten::addmm": 0.9539}),
    ],
)
def test_real_graphs(name, kernels, expected_ms, real_traces):
    folder = real_traces / "kineto" / "inference"
    (trace,) = report_of(folder / f"{name}.json.gz", graph_capture=folder / f"{name}-capture.json.gz").traces
    assert (trace.graph_kernels, trace.named_graph_kernels) == (kernels, kernels)
    found = {one.name: one.gpu_ms for one in trace.operators if one.name in expected_ms}
    assert found == pytest.approx(expected_ms, rel=0.001)


def test_a_real_capture_of_another_model_gives_no_names(real_traces, tmp_path):
    folder = real_traces / "kineto" / "inference"
    (tmp_path / "capture_traces").mkdir()
    shutil.copy(folder / "vllm-decode-graph-capture.json.gz", tmp_path / "capture_traces")
    report = report_of(tmp_path / shutil.copy(folder / "sglang-mi300x-decode.json.gz", tmp_path))
    assert report.traces[0].named_graph_kernels == 0
    assert any("matches its replays" in note for note in report.notes)


def test_a_trace_with_replays_is_not_told_to_turn_graphs_on(tmp_path):
    advice = sentence_of(report_of(write_trace(tmp_path / "t.json", replays(WHOLE))), "host_bound")
    assert "graphs" not in advice


def test_on_cuda_attention_never_falls_to_another_operator(tmp_path):
    other = [[(*WHOLE[0][0][:3], "flash_fwd_kernel", 10), *WHOLE[0][1:] * 9]]
    with pytest.raises(InputError, match="does not match"):
        named(tmp_path, capture([WHOLE[0][:1] + WHOLE[0][1:] * 9], names_kernels=False), replays(other))


def test_a_capture_among_the_traces_is_no_rank_and_no_idle_gpu(real_traces, tmp_path):
    named(tmp_path, capture(WHOLE), replays(WHOLE))
    report = report_of(tmp_path)
    assert list(report.stages) == ["decode"] and "it is for --graph-capture" in report.notes[0]
    alone = report_of(real_traces / "kineto" / "inference" / "sglang-mi300x-decode-capture.json.gz")
    assert "host_bound" not in [finding.kind for finding in alone.findings]


def test_diff_of_one_step_gives_no_verdict_but_the_operator(tmp_path):
    graphs = GraphLibrary([write_trace(tmp_path / "capture.json", capture(WHOLE))])
    first_steps = ([e for e in replays(WHOLE, slowness=n) if e["ts"] < 20_000] for n in (1, 2))
    result = compare(
        *(Sources([write_trace(tmp_path / f"{n}.json", e)], graphs) for n, e in enumerate(first_steps))
    )
    assert (result.verdict, result.whole_trace_operators[0].name) == ("not_enough_evidence", "aten::addmm")
