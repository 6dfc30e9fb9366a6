import gzip
import json
import zipfile

import pyarrow as pa
import pytest

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers import decompress
from tests.support.answers import ranks_of, report_of
from tests.support.traced_jobs import Job
from tests.support.traces import converted, event

EVENTS = [event(f"op {n}", 10 * n + 5) for n in range(3000)]
CONTENT = json.dumps({"traceEvents": EVENTS}).encode()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def names_in(path):
    return [name for name, _, _ in converted(path, output_json=path.with_name("out.json")).slices()]


@pytest.mark.parametrize(
    "save",
    [
        lambda path: path.write_bytes(zstd(CONTENT)),
        lambda path: path.write_bytes(zstd(CONTENT[:999]) + zstd(CONTENT[999:])),
        lambda path: zipped(path, {"trace.json": CONTENT}),
        lambda path: zipped(path, {"a\\b\\trace": CONTENT}, zipfile.ZIP_STORED),
        lambda path: zipped(path, {"../t.json.gz": gzip.compress(CONTENT), "README.txt": "notes"}),
        lambda path: zipped(path, {"t.json": CONTENT, "__MACOSX/._t.json": b"\0\5\26\7"}),
    ],
    ids=["zstd", "zstd frames", "zip", "zip of Windows", "gzip in zip", "zip of macOS"],
)
def test_a_packed_trace_is_the_plain_one(save, tmp_path):
    save(tmp_path / "trace")
    assert names_in(tmp_path / "trace") == [one["name"] for one in EVENTS]
    assert {path.name for path in tmp_path.iterdir()} == {"trace", "out.json"}


def test_a_packed_database(rpd, tmp_path):
    rpd.marker("span", 10, 20)
    content = rpd.save().read_bytes()
    (tmp_path / "t.rpd.zst").write_bytes(zstd(content))
    assert (
        names_in(tmp_path / "t.rpd.zst")
        == names_in(zipped(tmp_path / "t.zip", {"t.rpd": content}))
        == ["span"]
    )


def test_a_zip_is_a_folder(tmp_path):
    files = Job(ranks=3, cause="device").write(tmp_path / "job").iterdir()
    members = {f"job/{file.name}": file.read_bytes() for file in files}
    path = zipped(tmp_path / "job.zip", members)
    assert [one.rank for one in ranks_of(path).ranks if one.slow] == [1]
    assert len(report_of(path / "job" / "id-TP-2-DECODE.trace.json").traces) == 1
    with pytest.raises(ValueError, match="holds several traces"):
        converted(path)


def test_zstd_that_is_cut_short_gives_its_first_events(tmp_path, caplog):
    (path := tmp_path / "t.json.zst").write_bytes(zstd(CONTENT)[:-20])
    names = names_in(path)
    assert len(names) > 1000 and names == [one["name"] for one in EVENTS[: len(names)]]
    assert "zstd data is cut short" in caplog.text


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: path.write_bytes(zipped(path, {"t.json": CONTENT}).read_bytes()[:-30]), "cut short"),
        (lambda path: zipped(path, {"t.trace.json": CONTENT}, zipfile.ZIP_BZIP2), "unpack it first"),
        (lambda path: zipped(path, {"run/processes/1/journal.jsonl": ""}), "holds a run directory"),
        (lambda path: zipped(path, dict.fromkeys(map(str, range(2001)), "")), "over 2,000 files"),
        (lambda path: zipped(path, {}), "holds no traces"),
    ],
)
def test_a_zip_that_cannot_be_read_says_why(save, message, tmp_path):
    save(tmp_path / "t.zip")
    with pytest.raises(InputError, match=message):
        report_of(tmp_path / "t.zip")


@pytest.mark.parametrize("save", [lambda p, c: p.write_bytes(zstd(c)), lambda p, c: zipped(p, {"t.json": c})])
def test_what_expands_past_a_limit_is_refused(save, tmp_path, monkeypatch):
    monkeypatch.setattr(decompress, "_FREE_EXPANSION_BYTES", 1 << 20)
    save(tmp_path / "blank", b"[" + b" " * (8 << 20))
    with pytest.raises(ValueError, match="more than 500 times"):
        names_in(tmp_path / "blank")
    monkeypatch.setattr(decompress, "MAX_EXPANDED_BYTES", len(CONTENT) - 1)
    save(tmp_path / "large", CONTENT)
    with pytest.raises(ValueError, match="more than the limit"):
        names_in(tmp_path / "large")


def test_a_zip_for_each_rank_of_which_one_is_cut_short(tmp_path):
    for file in sorted(Job(ranks=3).write(tmp_path / "job").iterdir()):
        last = zipped(tmp_path / f"{file.name[:7]}.zip", {file.name: file.read_bytes()})
        file.unlink()
    last.write_bytes(last.read_bytes()[:999])
    report = report_of(tmp_path)
    assert len(report.traces) == 2 and any(last.name in note for note in report.notes)
