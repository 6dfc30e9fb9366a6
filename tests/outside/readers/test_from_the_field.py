"""Jobs whose truth is known, saved and damaged as public reports show."""

import gzip
import json

import pytest

from tests.support.answers import ranks_of, report_of
from tests.support.traced_jobs import Job
from tests.support.traces import event, write_trace

SOUND, SLOW = Job(ranks=3, shares_clock=True), Job(ranks=3, shares_clock=True, cause="device")
BUSY_MS = pytest.approx(8.1, rel=0.05)


def events_of(job, tmp_path):
    return [json.loads(f.read_text())["traceEvents"] for f in sorted(job.write(tmp_path / "job").iterdir())]


def save(folder, ranks, name="id-TP-{}.trace.json"):
    for rank, events in enumerate(ranks):
        write_trace(folder / name.format(rank), events)
    return folder


def of_category(events, category):
    return [one for one in events if one["cat"] == category]


@pytest.mark.parametrize(
    ("every", "damage", "repair"),
    [
        (25, {"ts": 0, "dur": 0}, "a time of zero"),
        (25, {"ts": 0, "dur": 1.2e9}, "a time of zero"),
        (200, {"ts": 9e12}, "impossible times"),
        (200, {"ts": 1e9 + 5e6}, "impossible times"),
        (200, {"ts": 1e9 - 5e6}, "impossible times"),
        (25, {"dur": 1.6e6, "name": "fused_moe_kernel"}, "impossible time on the GPU"),
        (25, {"dur": 0, "name": "fused_moe_kernel"}, "end time was lost"),
        (200, {"dur": 1.6e6}, "impossible time on the GPU"),
        (200, {"dur": 1.8e13}, "outlast the trace"),
        (200, {"dur": -5000}, "end before they start"),
        (200, {"dur": 0}, "end time was lost"),
    ],
)
def test_times_that_cannot_be_are_counted_and_convict_nobody(every, damage, repair, tmp_path):
    ranks = events_of(SOUND, tmp_path)
    for events in ranks[:2]:
        for kernel in (damaged := of_category(events, "kernel")[26::every]):
            kernel.update(damage)
    report = report_of(folder := save(tmp_path / "saved", ranks))
    assert [line.split()[-1] for line in report.traces[0].repairs if repair in line] == [str(len(damaged))]
    assert report.traces[0].gpu_span_ms == pytest.approx(report.traces[2].gpu_span_ms, rel=0.01)
    assert {stall.step for stall in report.stalls} == {12}  # the job's own hiccup
    assert not any(one.slow for one in ranks_of(folder).ranks)


def test_a_trace_may_begin_at_zero(tmp_path):
    events = [event("gemm", ts, 10, "kernel", 0, 7) for ts in (0, 20, 40)]
    (trace,) = report_of(write_trace(tmp_path / "t.json", events)).traces
    assert (trace.kernels, trace.repairs) == (3, [])


def test_a_gpu_on_another_clock_is_moved_to_the_hosts(tmp_path):
    (events,) = events_of(Job(ranks=1, slow_rank=0), tmp_path)
    for kernel in of_category(events, "kernel"):
        kernel["ts"] += 1e12
    report = report_of(write_trace(tmp_path / "t.json", events))
    assert report.work["decode"].gpu.busy_ms == BUSY_MS
    assert "another clock" in report.traces[0].repairs[0]


@pytest.mark.parametrize("pid_of", [lambda r, pid: f"[TP{r:02}] {pid}", lambda r, pid: 1000 * r + pid])
def test_ranks_that_were_merged_with_their_ids_unchanged(pid_of, tmp_path):
    ranks = enumerate(events_of(SLOW, tmp_path))
    merged = [one | {"pid": pid_of(rank, one["pid"])} for rank, events in ranks for one in events]
    path = write_trace(tmp_path / "all.json", merged)
    assert [one.rank for one in ranks_of(path).ranks if one.slow] == [1]
    expected = report_of(tmp_path / "job").work["decode"].ms_by_kind["matmul"]
    assert report_of(path).work["decode"].ms_by_kind["matmul"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "name",
    [
        "rank{}/trace/pt.trace.json",
        "a/b/c/worker_{}/d/trace.json",
        "node/TP-{}/out.json.gz",
        "host_rank_{}.1700000000.pt.trace.json",
        "dp0_pp0_tp{0}_dcp0_ep0_rank{0}.1700000000.pt.trace.json.gz",
    ],
)
def test_ranks_by_name_or_folder(name, tmp_path):
    verdict = ranks_of(save(tmp_path / "saved", events_of(SLOW, tmp_path), name))
    assert sorted((one.rank, one.slow) for one in verdict.ranks) == [(0, False), (1, True), (2, False)]


def test_unnamed_ranks_are_compared_and_never_healthy(tmp_path):
    name = "node_81{}.1700000000.pt.trace.json"
    ranks = ranks_of(save(tmp_path / "slow", events_of(SLOW, tmp_path), name)).ranks
    assert [(one.label, one.path.endswith(name.format(1))) for one in ranks if one.slow] == [
        ("unnamed", True)
    ]
    assert (
        ranks_of(save(tmp_path / "sound", events_of(SOUND, tmp_path), name)).verdict == "not_enough_evidence"
    )


def test_a_front_end_is_no_rank_and_hides_no_folder(tmp_path):
    folder = SOUND.write(tmp_path / "workers")
    for place in (folder, tmp_path):
        write_trace(place / "node_99.async_llm.1700000000.pt.trace.json.gz", [event("aten::empty", 5)])
    verdict = ranks_of(tmp_path)
    assert (verdict.verdict, len(verdict.ranks)) == ("healthy", 3)


@pytest.mark.parametrize("content", [b"", gzip.compress(b"", mtime=0), b"\0" * 999, b'{"traceEvents": 3}'])
def test_a_bad_file_is_named_and_its_rank_is_not_called_healthy(content, tmp_path):
    (bad := SOUND.write(tmp_path) / "id-TP-2-DECODE.trace.json").write_bytes(content)
    report = report_of(tmp_path)
    assert report.stages["decode"].steps == 20
    assert any(bad.name in note for note in report.notes)
    assert ranks_of(tmp_path).verdict == "not_enough_evidence"


@pytest.mark.parametrize(
    ("label", "stage", "batch_size"),
    [
        ("step[DECODE bs=8]", "decode", 8),
        ("step[DECODE bs=8 g_sq=8 g_sqsq=8 g_sqsk=800 g_sk=800]", "decode", 8),
        ("step[EXTEND bs=2 toks=100]", "prefill", 2),
        ("step[MIXED bs=5]", "mixed", 5),
        ("step[TARGET_VERIFY bs=4]", "decode", 4),
        ("execute_new_0_cached_8", "decode", 8),
        ("execute_new_2_cached_0", "prefill", 2),
        ("execute_context_0_generation_8", "decode", 8),
        ("execute_context_1(512)_generation_3(3)", "mixed", 4),
        ("execute_8_context_0(sq0sk0sqsq0sqsk0)_generation_8(sq8sk900sqsq8sqsk900)", "decode", 8),
    ],
)
def test_the_engines_step_labels(label, stage, batch_size, tmp_path):
    events = [event(label, 1000 * n, 900, "user_annotation") for n in range(1, 6)]
    stages = report_of(write_trace(tmp_path / "t.json", events)).stages
    assert {name: (one.steps, one.batch_size.p50) for name, one in stages.items()} == {stage: (5, batch_size)}


@pytest.mark.parametrize("name", ["rank{}.json", "rank{}/out.json.gz"])
def test_a_bad_file_that_is_only_named_like_the_others(name, tmp_path):
    (bad := save(folder := tmp_path / "saved", events_of(SOUND, tmp_path), name) / name.format(2)).write_text(
        ""
    )
    assert any(str(bad) in note for note in report_of(folder).notes)
    assert ranks_of(folder).verdict == "not_enough_evidence"


def test_below_traces_only_further_ranks_count(tmp_path):
    ranks = events_of(SLOW, tmp_path)
    for name, rank in (
        ("rank0", 0),
        ("node/rank1", 1),
        ("node/rank2", 2),
        ("old/rank0", 0),
        ("old/rank3", 0),
    ):
        write_trace(tmp_path / "saved" / f"{name}.json", ranks[rank])
    verdict = ranks_of(tmp_path / "saved")
    assert sorted((one.rank, one.slow) for one in verdict.ranks) == [(0, False), (1, True), (2, False)]


def test_a_pods_folder_is_no_rank(tmp_path):
    save(tmp_path / "vllm-worker-0", events_of(SLOW, tmp_path), "node_81{}.1700000000.pt.trace.json")
    ranks = ranks_of(tmp_path / "vllm-worker-0").ranks
    assert [(one.label, one.slow) for one in ranks] == [("unnamed", True), *[("unnamed", False)] * 2]


def test_sglangs_merge_counts_where_there_is_nothing_else(tmp_path):
    write_trace(tmp_path / "merged-id.trace.json.gz", [event("gemm", 5, 10, "kernel")])
    assert report_of(tmp_path).traces[0].kernels == 1
