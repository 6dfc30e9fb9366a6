"""Seventeen things that the converter in SGLang 0.5.4 gets wrong."""

import json

import pytest

from gpuprof_auto import rpd_to_chrome_trace
from tests.support import perfetto
from tests.support.rpd import Rpd
from tests.support.traces import converted

FRAME = "gpu_user_annotation"


def test_01_any_text_stays_text(rpd, caplog):
    label, kernel = 'a\\b\n"c"\t\x01é', 'gemm<"x">'
    rpd.marker(label, 1000, 9000)
    rpd.launch(kernel, 2000, 3000, 4000)
    rpd.monitor("sclk", "N/A", 1000, 2000)
    rpd.monitor("sclk", "800", 2000, 3000)
    output = converted(rpd.save())
    assert [name for name, *_ in output.slices("user_annotation", "kernel", FRAME)] == [label, label, kernel]
    assert output.counter("sclk") == [(2000, 800), (3000, 800)]
    assert "monitor samples that are not numbers left out: 1" in caplog.text


def test_02_schema_3_labels_come_from_their_own_table(tmp_path, caplog):
    rpd = Rpd(tmp_path / "three.rpd", schema=3)
    rpd.marker("first", 1000, 2000)
    rpd.marker("second", 3000, 4000)
    rpd.call("aten::mm", 5000, 6000, "sizes", domain_id=rpd.string("torch"))
    rpd.launch("gemm", 5100, 7000, 8000)
    rpd.database.execute("delete from rocpd_ustring where string = 'second'")
    output = converted(rpd.save())
    assert [name for name, *_ in output.slices("user_annotation")] == ["first", "UserMarker", "aten::mm"]
    assert output.slices(FRAME) == [("aten::mm", 7000, 8000)]
    assert "whose name the tracer had not yet written: 1" in caplog.text


def test_03_the_first_call_is_kept(rpd):
    rpd.call("hipMalloc", 1500, 2500)
    assert converted(rpd.save()).slices() == [("hipMalloc", 1500, 2500)]


def test_04_a_kernel_after_the_last_call_is_kept(rpd):
    rpd.launch("late", 1000, 50_000, 60_000)
    assert converted(rpd.save()).slices("kernel") == [("late", 50_000, 60_000)]


def test_05_the_last_marker_has_its_frame(rpd):
    for label, at in (("A", 1000), ("B", 5000)):
        rpd.marker(label, at, at + 1000)
        rpd.launch("kernel", at + 100, at + 2000, at + 3000)
    assert converted(rpd.save()).slices(FRAME) == [("A", 3000, 4000), ("B", 7000, 8000)]


def test_06_a_window_clips(rpd):
    rpd.marker("step", 1000, 9000)
    rpd.launch("kernel", 2000, 3000, 20_000)
    output = converted(rpd.save(), start="5", end="12.5")
    assert sorted(output.slices()) == [("kernel", 5000, 12_500), ("step", 5000, 9000), ("step", 5000, 12_500)]
    assert output.counter("QueueDepth") == [(5000, 1), (12_500, 1)]
    assert output.of("s") == output.of("f") == []


def test_07_process_1_and_gpu_1_stay_apart(rpd):
    rpd.launch("kernel", 1000, 2000, 3000, pid=1, gpu=1)
    names = "select p.name from slice join thread_track t on track_id = t.id join thread using (utid)"
    rows = perfetto.query(converted(rpd.save()).path, f"{names} join process p using (upid) order by ts")
    assert rows == [[("process 1",), ("GPU 1",)]]


def test_08_hsa_calls_have_a_track(rpd):
    rpd.call("hipMalloc", 1000, 5000)
    rpd.call("hsa_memory_allocate", 2000, 6000, "size=4", table="hsaApi")
    hip, hsa = converted(rpd.save()).of("X")
    assert (hsa["name"], hsa["args"]["desc"], hsa["pid"]) == ("hsa_memory_allocate", "size=4", 100)
    assert hsa["tid"] != hip["tid"]


def test_09_numbers_are_numbers(rpd):
    rpd.launch("kernel", 1000, 2000, 3000)
    events = json.loads(rpd_to_chrome_trace(rpd.save(), rpd.path.with_suffix(".json")).read_text())[
        "traceEvents"
    ]
    types = {
        type(event[key]) for event in events for key in ("pid", "tid", "ts", "dur", "id") if key in event
    }
    assert types == {int, float}


def test_10_times_since_1970_keep_their_nanoseconds(rpd):
    now = 1_798_216_023_156_370_401
    rpd.call("first", now, now + 50)
    rpd.call("second", now + 123, now + 150)
    output = converted(rpd.save())
    assert output.slices() == [("first", now, now + 50), ("second", now + 123, now + 150)]
    assert perfetto.query(output.path, "select max(ts) - min(ts) gap from slice") == [[(123,)]]


def test_11_a_percentage_may_have_decimals(rpd):
    rpd.marker("all", 0, 8000)
    assert converted(rpd.save(), start="12.5%", end=" 50 % ").slices() == [("all", 1000, 4000)]


def test_12_ops_without_calls(rpd):
    rpd.op("kernel", 1000, 2000)
    output = converted(rpd.save())
    assert output.slices() == [("kernel", 1000, 2000)]
    assert output.counter("Idle") == [(1000, 0), (2000, 1)]


def test_13_a_missing_input_creates_nothing(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        rpd_to_chrome_trace(tmp_path / "absent.rpd")
    assert list(tmp_path.iterdir()) == []


def test_14_a_marker_that_ends_before_it_starts(rpd, caplog):
    rpd.marker("backwards", 5000, 1000)
    rpd.launch("kernel", 2000, 3000, 4000)
    assert converted(rpd.save()).slices("user_annotation", FRAME) == [("backwards", 5000, 5000)]
    assert "end before they start" in caplog.text


def test_15_compression_follows_the_name(rpd, tmp_path):
    rpd.op("kernel", 1000, 2000)
    rpd.save()
    assert rpd_to_chrome_trace(rpd.path, tmp_path / "a.json").read_bytes()[:2] == b'{"'
    assert rpd_to_chrome_trace(rpd.path, tmp_path / "a.json.gz").read_bytes()[:2] == b"\x1f\x8b"


def test_16_a_kernel_belongs_to_the_markers_open_at_its_launch(rpd):
    for label, start, end in (("A", 1000, 3000), ("B", 2000, 5000), ("C", 5000, 7000)):
        rpd.marker(label, start, end)
    for at in (1500, 4000, 5000):
        rpd.launch("kernel", at, at + 10_000, at + 10_500)
    output = converted(rpd.save())
    assert output.slices(FRAME) == [("A", 11_500, 12_000), ("B", 14_000, 14_500), ("C", 15_000, 15_500)]
    assert perfetto.query(output.path, "select count(*) n from slice") == [[(12,)]]


def test_17_overlapping_kernels_keep_their_times_and_arrows(rpd):
    for index in range(6):
        rpd.marker(f"marker {index}", index * 200, index * 200 + 150)
        rpd.launch(f"kernel {index}", index * 200, 5000 + index * 1000, 6500 + index * 1000)
    targets = "select s.name, s.dur from flow join slice s on slice_in = s.id order by s.ts"
    arrows, slices = perfetto.query(converted(rpd.save()).path, targets, "select count(*) n from slice")
    assert (arrows, slices) == ([(f"kernel {index}", 1500) for index in range(6)], [(24,)])
