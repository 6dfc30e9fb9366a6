import random

import pytest

from gpuprof_auto import merge_traces, rpd_to_chrome_trace
from tests.support import perfetto
from tests.support.programs import Trace
from tests.support.snippets import DECODE, TOKEN_LOOP
from tests.support.traces import Output, event, write_trace

BASE = 1_790_857_026_000_000_000


def launch(at):
    """The same ids on every rank, as in real traces."""
    ids = {"External id": 9, "correlation": 5}
    arrow = {"cat": "ac2g", "name": "ac2g", "id": 5}
    return [
        event("aten::mm", at, 10, **{"External id": 9}),
        event("cudaLaunchKernel", at + 1, 2, "cuda_runtime", **ids),
        event("gemm", at + 20, 5, "kernel", pid=0, tid=7, **ids),
        arrow | {"ph": "s", "pid": 1, "tid": 1, "ts": at + 1},
        arrow | {"ph": "f", "pid": 0, "tid": 7, "ts": at + 20, "bp": "e"},
    ]


def merged(tmp_path, *paths):
    return Output(merge_traces(paths or tmp_path, tmp_path / "merged-all.json"))


def test_ids_are_renumbered_and_base_times_honoured(tmp_path):
    for rank, base_s in enumerate((0, -7_889_238, 2)):
        events = launch((10 - base_s) * 10**6 + rank)
        write_trace(
            tmp_path / f"a-TP-{rank}.trace.json.gz", events, baseTimeNanoseconds=BASE + base_s * 10**9
        )
    output = merged(tmp_path)
    operators, calls, kernels = (output.of("X", cat) for cat in ("cpu_op", "cuda_runtime", "kernel"))
    assert [e["start"] for e in operators] == [BASE + 10**10 + rank * 1000 for rank in range(3)]
    for key, lists in (("correlation", [calls, kernels]), ("External id", [operators, calls, kernels])):
        (ids,) = {tuple(e["args"][key] for e in events) for events in lists}
        assert len(set(ids)) == 3
    assert [e["id"] for e in output.of("s")] == [e["args"]["correlation"] for e in calls]
    assert list(output.processes.values()) == [
        f"[TP-{n}] {name}" for n in range(3) for name in ("process 1", "GPU 0")
    ]
    lags = "select b.ts - a.ts lag from flow join slice a on slice_out = a.id join slice b on slice_in = b.id"
    assert perfetto.query(output.path, lags) == [[(19_000,)] * 3]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (
            [
                "x-TP-0-DP-1-PP-0",
                "x-TP-1-DP-0-PP-1-EP-0",
                "x-TP-0-DP-0-PP-1-EP-1",
                "x-TP-10-DP-0-PP-0",
                "x-TP-2-DP-0-PP-0",
            ],
            [
                "TP-2-DP-0-PP-0",
                "TP-10-DP-0-PP-0",
                "TP-1-DP-0-PP-1-EP-0",
                "TP-0-DP-0-PP-1-EP-1",
                "TP-0-DP-1-PP-0",
            ],
        ),
        (["my-TP-8-test-17.5-TP-1-DECODE", "rpd-17.5-TP-0"], ["TP-0", "TP-1"]),
        (["rank10.179.pt", "rank2.178.pt", "mystery"], ["rank 2", "rank 10", "mystery.trace.json.gz"]),
        (
            ["dp0_pp1_tp0_dcp0_ep0_rank1.1.pt", "dp0_pp0_tp0_dcp0_ep0_rank0.2.pt"],
            ["TP-0-DP-0-PP-0-EP-0", "TP-0-DP-0-PP-1-EP-0"],
        ),
    ],
)
def test_ranks_are_labelled_and_sorted(tmp_path, names, labels):
    for name in names:
        write_trace(tmp_path / f"{name}.trace.json.gz", [event("op", 1)])
    assert list(merged(tmp_path).processes.values()) == [f"[{label}] process 1" for label in labels]


def test_the_rank_may_be_only_in_the_header(tmp_path):
    for name, rank in (("a", 1), ("b", 0)):
        write_trace(tmp_path / name, [event(name, 1)], distributedInfo={"rank": rank})
    output = merged(tmp_path)
    assert [output.processes[e["pid"]] for e in output.of("X") if e["name"] == "a"] == ["[rank 1] process 1"]
    assert list(output.processes.values()) == ["[rank 0] process 1", "[rank 1] process 1"]


def test_a_ranks_stages_share_its_process_but_copies_do_not(tmp_path):
    for name, at in (("a-TP-0-EXTEND", 0), ("a-TP-0-DECODE", 100), ("copy-TP-0-DECODE", 105)):
        write_trace(tmp_path / f"{name}.trace.json", [event("op", at, 10)])
    first, second, copy = (e["pid"] for e in merged(tmp_path).of("X"))
    assert first == second != copy


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a-TP-0": (0, 8), "a-TP-4": (4, 8)}, "missing ranks 1-3,5-7 of 8"),
        ({"a-TP-0-PP-0": (0, 2)}, "missing rank 1 of 2"),
        (
            {"a-TP-0-DP-0": (0, 2), "a-TP-1-DP-0": (1, 2), "a-TP-0-DP-1": (0, 2)},
            "missing rank 1 of 2 in DP-1",
        ),
        (
            {"a-TP-0-EXTEND": (0, 2), "a-TP-1-EXTEND": (1, 2), "a-TP-0-DECODE": (0, 2)},
            "a-DECODE is missing rank 1 of 2",
        ),
        ({"a-TP-0-PP-0": None, "a-TP-1-PP-0": None, "a-TP-1-PP-1": None}, "missing TP-0-PP-1"),
        ({"a-TP-0-DP-0": (0, 1), "a-TP-0-DP-2": (0, 1)}, "missing DP-1"),
        ({"a-TP-0-DP-0": (0, 2), "a-TP-1-DP-1": (1, 2)}, None),
    ],
)
def test_missing_ranks_are_named(tmp_path, files, message, caplog):
    for name, rank in files.items():
        info = dict(zip(("rank", "world_size"), rank or (), strict=False))
        write_trace(tmp_path / f"{name}.trace.json", [event("op", 1)], distributedInfo=info)
    merged(tmp_path)
    assert caplog.messages == ([message] if message else [])


def all_reduces(rank, skew_us, skip=0):
    """Uneven steps; the ranks arrive up to a millisecond apart, and leave within a few microseconds."""
    steps, own, end, events = random.Random(0), random.Random(rank + 1), 10**7, []
    for _ in range(60):
        end += steps.randint(2000, 2600)
        wait = own.randint(20, 1000)
        events.append(
            event("ncclDevKernel_AllReduce", end + own.randint(-3, 3) - wait + skew_us, wait, "kernel")
        )
    return events[skip:]


@pytest.mark.parametrize(("skew_us", "skip"), [(123_456, 0), (-5_000_000, 0), (700, 9)])
def test_another_nodes_clock_is_shifted_by_its_collectives(project, skew_us, skip):
    for rank in range(4):
        events = all_reduces(rank, skew_us, skip) if rank >= 2 else all_reduces(rank, 0)
        write_trace(project.path / f"node{rank // 2}" / f"a-TP-{rank}.trace.json.gz", events)
    stderr = project.run("gpuprof", "merge", "node1", "node0", "-o", "all.json").stderr
    output = Output(project.path / "all.json")
    assert output.header["gpuprof_merge"]["clock_offsets_ns"]["node1"] == pytest.approx(
        -skew_us * 1000, abs=2000
    )
    last_ends = sorted(end for _, _, end in output.slices())[-4:]
    assert last_ends[-1] - last_ends[0] < 10_000
    assert f"the clock of node1 shifted by {-skew_us / 1000:+.1f}"[:-2] in stderr and "4 ranks" in stderr
    assert "[TP-3 on node1] GPU 1" in output.processes.values()


def test_an_offset_found_late_applies_to_the_nodes_earlier_files_too(tmp_path):
    write_trace(tmp_path / "a-TP-0.json", all_reduces(0, 0), host_name="alpha")
    write_trace(tmp_path / "a-TP-1.json", [event("quiet", 10**7 + 50_000)], host_name="beta")
    write_trace(tmp_path / "a-TP-2.json", all_reduces(2, 50_000), host_name="beta")
    assert merged(tmp_path).slices("cpu_op")[0][1] == pytest.approx(10**10, abs=2000)


def test_clocks_are_left_alone_on_one_host_or_without_evidence(tmp_path, caplog):
    write_trace(tmp_path / "a-TP-0.json", all_reduces(0, 0), host_name="alpha")
    write_trace(tmp_path / "a-TP-1.json", all_reduces(1, 300), host_name="alpha")
    write_trace(tmp_path / "a-TP-2.json", [event("quiet", 5)], host_name="beta")
    expected = sorted(found for path in tmp_path.iterdir() for found in Output(path).slices())
    assert sorted(merged(tmp_path).slices()) == expected
    assert caplog.messages == [
        "the clock of beta is left as it is: it has no collectives that match another node's"
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["a-TP-0-DP-0", "a-TP-0-DP-1"],
        ["rank0.1.pt", "rank0.2.pt"],
        ["before", "after"],
        ["rank0.1.pt", "rank0.2.pt", "rank1.2.pt"],
    ],
    ids=["replicas", "two servers", "no ranks", "two captures"],
)
def test_ranks_that_never_talked_set_no_clock(tmp_path, names):
    for index, name in enumerate(names):
        node = "other" if name == names[-1] else "first"
        write_trace(tmp_path / node / f"{name}.trace.json", all_reduces(index, 3_000_000 * index))
    assert merged(tmp_path).header["gpuprof_merge"]["clock_offsets_ns"] == {}


def test_traces_on_a_far_clock_keep_their_distance(tmp_path):
    for rank, (base, at) in enumerate([(BASE, 0), (0, 100), (0, 600)]):
        write_trace(tmp_path / f"a-TP-{rank}.json", [event("op", at)], baseTimeNanoseconds=base)
    assert [start - BASE for _, start, _ in merged(tmp_path).slices()] == [0, 0, 500_000]


def test_no_event_is_merged_twice(rpd, tmp_path, caplog):
    rpd.marker("step", 0, 5000)
    rpd.launch("kernel", 1000, 2000, 3000)
    rpd_to_chrome_trace(rpd.save())
    for name in ("merged-a-TP-1.trace.json", "merged-a-TP-1.trace.json.gz"):  # the prefix is the user's
        write_trace(tmp_path / name, [event("op", 1)])
    first = merged(tmp_path)
    assert [name for name, *_ in first.slices("kernel", "cpu_op")] == ["op", "kernel"]
    assert caplog.text.count("is a copy of") == 2
    assert Output(merge_traces(sorted(tmp_path.iterdir()), tmp_path / "again")).slices() == first.slices()


def test_a_merge_beside_the_nodes_folders_does_not_hide_them(tmp_path):
    write_trace(tmp_path / "node0" / "a-TP-0.json", [event("op", 1)])
    for _ in range(2):
        assert len(Output(merge_traces(tmp_path, tmp_path / "all.json.gz")).slices()) == 1


def test_a_folder_with_other_things_in_it_can_be_merged_again(project):
    write_trace(
        project.path / "a-TP-0.trace.json.gz", [event("op", 1)], distributedInfo={"rank": 0, "world_size": 2}
    )
    project.write("a-TP-1.trace.json.gz", "")
    project.write("server.log", "[info] started")
    project.write("config.json", "{}")
    for output in ("all.json", "all.json", "again.json"):
        stderr = project.run("gpuprof", "merge", ".", "-o", output).stderr
        assert "left out a-TP-1.trace.json.gz: it is empty" in stderr and "missing rank 1 of 2" in stderr
        assert len(Output(project.path / output).slices()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent -o out.json", "absent does not exist"),
        ("empty -o out.json", "empty holds no traces"),
        ("notes.txt -o out.json", "notes.txt: expected a torch trace"),
        (". -o a-TP-0.json", "would replace an input"),
    ],
)
def test_bad_input(project, arguments, message):
    before = write_trace(project.path / "a-TP-0.json", [event("op", 1)]).read_bytes()
    project.write("notes.txt", "hello")
    (project.path / "empty").mkdir()
    stderr = project.run("gpuprof", "merge", *arguments.split(), expect=2).stderr
    assert message in stderr and stderr.count("\n") == 1
    assert len(list(project.path.iterdir())) == 3 and (project.path / "a-TP-0.json").read_bytes() == before


@pytest.mark.slow
def test_the_merges_of_a_run_are_one_per_capture_and_stage(project):
    project.write("main.py", TOKEN_LOOP, "import os; generate(1 if os.environ['RANK'] == '2' else 6)")
    ranks = ("sh", "-c", "for n in 0 1 2; do RANK=$n WORLD_SIZE=3 python main.py; done")
    run = project.profile("--prefix p --capture prefill:1,decode:2:repeat=2", *ranks)
    names = ["merged-p-id-DECODE", "merged-p-id-EXTEND", "merged-p-id_2-DECODE"]
    project.run("gpuprof", "finish", run.directory)
    assert sorted(path.name for path in run.directory.glob("merged-*")) == [
        f"{n}.trace.json.gz" for n in names
    ]
    assert Trace(run.directory / f"{names[0]}.trace.json.gz").steps == [DECODE] * 4
    assert f"{names[0]}.trace.json.gz: ranks 0-1; missing rank 2\n" in run.stderr
    assert f"{names[1]}.trace.json.gz: ranks 0-2\n" in run.stderr


def test_the_merges_of_a_run_can_be_skipped(project):
    project.write("main.py", TOKEN_LOOP, "generate()")
    ranks = ("sh", "-c", "for n in 0 1; do RANK=$n WORLD_SIZE=2 python main.py; done")
    run = project.profile("--no-merge --capture decode:2", *ranks)
    assert len(run.trace_names) == 2 and not list(run.directory.glob("merged-*"))
