"""Files that are no trace, past a limit, or left by a killed writer."""

import gzip
import shutil
import sqlite3
import zlib
from contextlib import closing

import pytest

from tests.support.traces import converted


def database(*statements):
    def write(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(";".join(statements))

    return write


def bomb(path):
    stream = zlib.compressobj(wbits=31)
    path.write_bytes(
        stream.compress(b"[") + b"".join(stream.compress(b" " * 2**20) for _ in range(80)) + stream.flush()
    )


def sparse(path):
    with path.open("wb") as file:
        file.write(b'{"traceEvents": [')
        file.truncate(17 << 30)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent", None, "No such file"),
        ("folder", lambda path: path.mkdir(), "it is a folder"),
        ("empty.rpd", b"", "it is empty"),
        ("empty.gz", gzip.compress(b"\n"), "it is empty"),
        ("no-events.json", b'{"traceEvents": []}', "it holds no events"),
        ("config.json", b'{"hidden_size": 256}', 'it has no "traceEvents" list'),
        ("list.json", b"[1, 2]", "it holds no events"),
        ("notes.txt", b"hello", "expected a torch trace in JSON, an RPD or rocpd file, or an Nsight"),
        ("traces.zip", b"PK\3\4...", "damaged or cut short"),
        ("my run.nsys-rep", b"\0\1", "nsys export --type sqlite 'my run.nsys-rep'"),
        ("other.db", database("create table users (name)"), "some other SQLite database"),
        ("results.db", database("create table rocpd_kernel_dispatch_0a1b (id)"), "without its views"),
        (
            "odd.rpd",
            database("create table rocpd_op (id)", "insert into rocpd_op values (1)"),
            "no such column",
        ),
        ("junk.rpd", b"SQLite format 3\0" + b"x" * 5000, "SQLite cannot read it"),
        ("deep.json", b'[{"ph": "X", "args": ' + b"[" * 100_000, "nested deeper than the limit"),
        ("long.json", b'[{"name": "' + b"x" * (20 << 20), "over 16 MiB"),
        ("bomb.gz", bomb, "expands more than 500 times"),
        ("huge.json", sparse, "limit of 16 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_one_line_names_the_cause(project, name, content, message):
    if callable(content):
        content(project.path / name)
    elif content is not None:
        (project.path / name).write_bytes(content)
    before = set(project.path.iterdir())
    stderr = project.run("gpuprof", "convert", name, expect=2).stderr
    assert message in stderr and name in stderr and stderr.count("\n") - stderr.count("%\n") == 1
    assert set(project.path.iterdir()) == before


def test_a_newer_rpd_schema_is_refused(rpd):
    rpd.database.execute("update rocpd_metadata set value = '4'")
    with pytest.raises(ValueError, match="RPD schema 4, newer than 3"):
        converted(rpd.save())


def test_a_database_cut_short_gives_its_first_rows(rpd, caplog):
    for n in range(3000):
        rpd.launch("kernel", n * 1000, n * 1000 + 200, n * 1000 + 300)
    content = rpd.save().read_bytes()
    rpd.path.write_bytes(content[: len(content) // 2 + 100])
    starts = [start for _, start, _ in converted(rpd.path).slices("cuda_runtime")]
    assert starts == list(range(0, len(starts) * 1000, 1000)) and len(starts) > 1000
    assert "its table rocpd_api is cut short or damaged" in caplog.text


def test_rows_that_are_only_in_the_write_ahead_log_are_read_and_nothing_is_touched(rpd, tmp_path):
    rpd.database.execute("pragma journal_mode = wal")
    rpd.op("kernel", 1000, 2000)
    rpd.database.commit()
    (killed := tmp_path / "killed").mkdir()
    for name in ("trace.rpd", "trace.rpd-wal"):
        shutil.copy(tmp_path / name, killed)
    rpd.save()
    before = {path: path.read_bytes() for path in killed.iterdir()}
    assert converted(killed / "trace.rpd", output_json=tmp_path / "out.json").slices() == [
        ("kernel", 1000, 2000)
    ]
    assert {path: path.read_bytes() for path in killed.iterdir()} == before
