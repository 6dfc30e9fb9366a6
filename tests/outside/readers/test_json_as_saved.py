"""A torch trace gives the same result however it was saved, and all that is left of it if it is damaged."""

import gzip
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprof_auto.outside.readers.kineto import read_kineto
from tests.support import perfetto
from tests.support.traces import converted, event

EVENTS = [event(f"op {n}", 10 + n * 2.001, 1.5, dims=[{"ts": 1}, {"name": '},{"ph":'}]) for n in range(6)]
DOCUMENT = {"baseTimeNanoseconds": 10**18, "traceEvents": EVENTS, "deviceProperties": [{"id": 0}, {"id": 1}]}
TEXT = json.dumps(DOCUMENT)
SLICES = [(f"op {n}", 10**18 + 10_000 + n * 2001, 10**18 + 11_500 + n * 2001) for n in range(6)]


def as_strings(events):
    return [e | {key: str(e[key]) for key in ("ts", "dur", "pid", "tid")} for e in events]


def as_pairs(events):
    ends = [{"ph": "E", "pid": 1, "tid": 1, "ts": round(e["ts"] + e["dur"], 3)} for e in events]
    return ends + [e | {"ph": "B", "dur": 0} for e in events]


def read(tmp_path, content, name="trace.dat"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return converted(tmp_path / name, output_json=tmp_path / "out.json")


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        gzip.compress(TEXT.encode()),
        gzip.compress(TEXT[:100].encode()) + gzip.compress(TEXT[100:].encode()) + bytes(9),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        "\n " + json.dumps(DOCUMENT, indent="\t", separators=(" ,", " : ")).replace("\n", "\r\n"),
        json.dumps(DOCUMENT, sort_keys=True),
        json.dumps(dict(reversed(DOCUMENT.items()))),
        json.dumps(DOCUMENT | {"traceEvents": [{}, *as_strings(EVENTS)]}),
        json.dumps(DOCUMENT | {"traceEvents": as_pairs(EVENTS)}),
        TEXT.replace("}}], ", "}},], "),
    ],
    ids=lambda _: "",
)
def test_the_same_trace(tmp_path, content, caplog):
    output = read(tmp_path, content)
    assert (output.slices(), caplog.text) == (SLICES, "")
    assert [(e["pid"], e["args"]) for e in output.of("X")] == [(1, e["args"]) for e in EVENTS]
    assert output.header["deviceProperties"] == DOCUMENT["deviceProperties"]


@pytest.mark.parametrize("ending", ["]", "", ",\n", ",]"])
def test_an_array_need_not_be_closed(tmp_path, ending, caplog):
    assert (len(read(tmp_path, json.dumps(EVENTS)[:-1] + ending).slices()), caplog.text) == (6, "")


@pytest.mark.parametrize("index", [2, 5])
@pytest.mark.parametrize(
    ("written", "name", "repair"),
    [
        (b'say "hi", "bye"', 'say "hi", "bye"', "bare quotes"),
        (b'one " quote', 'one " quote', "bare quotes"),
        (b'{"a": "b", "c": 1}', '{"a": "b", "c": 1}', "bare quotes"),
        (b"C:\\work\\", "C:\\work\\", "bare quotes or backslashes"),
        (b"bad \xff\xfe", "bad \ufffd\ufffd", "bytes that are not text replaced: 2"),
        (b"two\nlines\x01", "two\nlines\x01", "invalid values mended: 1"),
        (b"half \\ud800", "half ?", "invalid values mended: 1"),
    ],
)
def test_names_are_mended(tmp_path, caplog, index, written, name, repair):
    output = read(tmp_path, TEXT.encode().replace(b"op %d" % index, written))
    assert output.slices() == [(name, *s[1:]) if n == index else s for n, s in enumerate(SLICES)]
    assert repair in caplog.text and "lost" not in caplog.text


@pytest.mark.parametrize(
    ("args", "kept", "repair"),
    [
        ('{"rate": NaN, "n": 1}', {"rate": None, "n": 1}, "invalid values"),
        ('{"text": "a "b" c", "n": 1}', {"text": 'a "b" c', "n": 1}, "bare quotes"),
        ('{"rate": inf, "n": 1}', None, "without their unreadable arguments: 1"),
    ],
)
def test_arguments_are_mended_or_dropped(tmp_path, caplog, args, kept, repair):
    text = json.dumps([event("a", 1), event("b", 2, mark=1), event("c", 3)]).replace('{"mark": 1}', args)
    assert [e.get("args") for e in read(tmp_path, text).of("X")] == [{}, kept, {}]
    assert repair in caplog.text


def test_what_cannot_be_saved_is_counted(tmp_path, caplog):
    untimed = [{"ph": "X", "name": "no time"}, event("far", 1e300), {"ph": "E", "ts": 0, "pid": 1, "tid": 1}]
    text = json.dumps(
        [event("a", 1), event("junk", 2), *untimed, 7, event("open", 3) | {"ph": "B"}, event("z", 8)]
    )
    output = read(tmp_path, text.replace('"junk",', "\0\0\0"))
    assert output.slices() == [("a", 1000, 2000), ("open", 3000, 9000), ("z", 8000, 9000)]
    for note in (
        "unreadable events lost: 2",
        "valid time lost: 2",
        "a beginning lost: 1",
        "end of the trace: 1",
    ):
        assert note in caplog.text


def test_rarer_parts_of_the_format(tmp_path):
    where = {"pid": 1, "tid": 1, "cat": "c", "name": "n"}
    events = [
        *({"tts": 1, **event("thread", ts, 10, tid=str(2**47 + ts * 2**32))} for ts in (1, 5)),
        *(where | {"ph": phase, "ts": ts, "args": {phase: 1}} for phase, ts in (("B", 1), ("E", 2))),
        *(where | {"ph": "b", "ts": 1, "id2": {"local": id_}} for id_ in ("0x1", "0x2")),
        *(where | {"ph": "C", "ts": 1, "id": id_, "args": {"v": 1}} for id_ in (7, 8)),
    ]
    output = read(tmp_path, json.dumps(events))
    assert output.of("X", "c")[0]["args"] == {"B": 1, "E": 1}
    assert len({e["id"] for e in output.of("b")}) == 2 and [e["name"] for e in output.of("C")] == [
        "n 7",
        "n 8",
    ]
    assert perfetto.query(output.path, "select count(*) n from slice where name = 'thread'") == [[(2,)]]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (TEXT + TEXT, "a second trace follows"),
        (TEXT[: TEXT.index(', "device') - 1] + "\0" * (20 << 20), "cut short"),
    ],
    ids=["doubled", "zeros"],
)
def test_what_follows_the_events(tmp_path, caplog, content, note):
    assert read(tmp_path, content).slices() == SLICES and note in caplog.text


def test_times_since_1970_keep_their_nanoseconds(tmp_path):
    text = json.dumps([event("a", "TS")]).replace('"TS"', "1694128201435418.123")
    assert read(tmp_path, text).slices()[0][1] == 1694128201435418123


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.integers(TEXT.index("[") + 1, len(TEXT)), st.integers(4, 300))
def test_any_cut_in_blocks_of_any_size_keeps_every_whole_event(length, block):
    content, repairs = TEXT[:length].encode(), Counter()
    trace = read_kineto((content[n : n + block] for n in range(0, length, block)), repairs)
    names = [trace.names.all[code] for code in trace.events.name]
    assert names == [e["name"] for e in EVENTS if json.dumps(e) in TEXT[:length]]
    assert trace.base_ns == 10**18
    assert bool(trace.describe_repairs()) == (length < len(TEXT))


def test_a_large_gzip_cut_short(tmp_path, caplog):
    content = gzip.compress(
        json.dumps({"traceEvents": [event(f"op {n}", n) for n in range(60_000)]}).encode()
    )
    names = [name for name, *_ in read(tmp_path, content[: len(content) // 2]).slices()]
    assert names == [f"op {n}" for n in range(len(names))] and len(names) > 29_000
    assert "cut short" in caplog.text
