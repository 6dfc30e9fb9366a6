import pytest

from gpuprof_auto.errors import InputError
from gpuprof_auto.settings.probe_table import Location, Probe, read_table

TABLE = 'version = 1\n[[probe]]\nat = ["app:Model.run", "old:run"]\nstep = "Decode"\nsince = "0.5"\n'


@pytest.mark.parametrize("content", [TABLE, "\ufeff" + TABLE.replace("\n", "\r\n")])
def test_a_table_reads_the_same_from_windows(content, tmp_path):
    (tmp_path / "t.toml").write_bytes(content.encode())
    locations = (Location("app", "Model.run"), Location("old", "run"))
    assert read_table(tmp_path / "t.toml").probes == (
        Probe("Model.run", locations, step="decode", since=(0, 5)),
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must begin with `version = 1`"),
        (b"version = 2", "this gpuprof reads `version = 1`"),
        (b"version = 1", "no [[probe]] entry"),
        (b"version = 1\n[probe]\nat = 'a:b'", "double brackets"),
        (b"version = 1\n[[probe]]\nname = 'x'", "entry 1: it needs at"),
        (b"version = 1\n[[probe]]\nat = 'a:b'\ncolour = 'red'", "unknown key 'colour': expected name, at"),
        (b"version = 1\n[[probe]]\nat = 3", "at: expected text in quotes"),
        (b"version = 1\n[[probe]]\nat = a:b", "line 3"),
        (b"version = 1\nx = " + b"[" * 5000, "nested too deeply"),
        (TABLE.encode("utf-16"), "save it as UTF-8"),
        (b"#" * (2 << 20), "at most 1048576 bytes"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals(content, message, tmp_path):
    (tmp_path / "t.toml").write_bytes(content)
    with pytest.raises(InputError) as refusal:
        read_table(tmp_path / "t.toml")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.4.5", False),
        ("0.4.6.post5", True),
        ("0.4.10rc1", True),
        ("0.5.0", False),
        ("main", True),
        (None, True),
    ],
)
def test_version_ranges(version, expected):
    assert Probe("p", (), since=(0, 4, 6), until=(0, 5)).expected_in(version) == expected
