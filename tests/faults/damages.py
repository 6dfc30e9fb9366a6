"""Ways to damage a run directory. Each takes the folder and a seeded Random, and says what it did."""

import json
import os
import shutil

from gpuprof_auto.rundir import records
from gpuprof_auto.rundir.names import Rank

ODD_VALUES = [
    None,
    True,
    0,
    -1,
    3,
    2**31,
    2**62,
    2**70,
    1e300,
    -0.5,
    "",
    "x",
    "../x",
    "\0",
    "x" * 999,
    [],
    [[]],
    ["x"],
    {},
    {"x": {}},
]
ODD_CONTENTS = [
    b"",
    b"\n",
    b"null\n",
    b"[]\n",
    b"{}\n",
    b'{"record": []}\n',
    b"\xff\xfe{\n",
    b'{"a": "\xff"}\n',
    bytes(4096),
    b'{"x": ' + b"[" * 100_000 + b"\n",
]
# The kinds that the released run lacks.
MORE_RECORDS = [
    records.PhaseBegan(0, "startup.load", 10**18, 100, {"bytes": 5}),
    records.PhaseEnded(0, 10**9, 50),
    records.PreflightMeasured(0, 2, "node0", rates={"matmul": {"64": [1.0, 2.0]}}),
    records.WorkerReady(Rank(0, 2, 0, 0, 0, 0), "sglang", False, None),
    records.EngineFound("sglang", "1"),
    records.ProbeMissing(None, "part", "absent"),
    records.LayersNamed(("model",)),
    records.Warned("max-disk", "full"),
    records.WindowsArmed("late", ("decode:2",), True),
    records.CaptureStarted("late.0", 2, "late", None, "decode", 2),
    records.PieceWritten("late.0", 9, (records.StepRecord(50, "decode", 1, 1),), 5, ("CPU",), 1, 2),
    records.WindowClosed(2, "stopped"),
    records.TimeSpent("imports", 10**18, 10**9, {"torch": 10**8}, "torch"),
    records.FirstStep(10**18 + 10**10),
    records.DeviceFound("6b1f0c52-0000-0000-0000-000000000000", False),
]


def _any_path(run, random, pattern="*"):
    return random.choice(sorted(path for path in run.rglob(pattern) if path.is_dir() or path.is_file()))


def _any_file(run, random, pattern="*"):
    return random.choice(sorted(path for path in run.rglob(pattern) if path.is_file()))


def _with_an_odd_value(value, random):
    if not value or not isinstance(value, dict | list) or random.random() < 0.05:
        return random.choice(ODD_VALUES)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.1:
        del value[key]
    else:
        value[key] = _with_an_odd_value(value[key], random)
    return value


def odd_value_in_the_manifest(run, random):
    path = run / "run.json"
    path.write_text(json.dumps(_with_an_odd_value(json.loads(path.read_text()), random)))
    return path


def odd_values_in_lines(run, random):
    path = _any_file(run, random, "*.jsonl")
    lines = path.read_bytes().splitlines() + [records.encode(record) for record in MORE_RECORDS]
    values = [json.loads(line) for line in lines if line]
    changed = (_with_an_odd_value(value, random) if random.random() < 0.15 else value for value in values)
    path.write_text("".join(f"{json.dumps(value)}\n" for value in changed))
    return path


def odd_content(run, random):
    path = _any_file(run, random, random.choice(["*", "*.json*"]))
    path.write_bytes(random.choice([b"", path.read_bytes()]) + random.choice(ODD_CONTENTS))
    return path


def cut_short(run, random):
    path = _any_file(run, random)
    os.truncate(path, random.randrange(path.stat().st_size + 1))
    return path


def something_else_in_its_place(run, random):
    path = _any_path(run, random)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    makers = [path.exists, path.touch, path.mkdir, lambda: os.mkfifo(path)]
    random.choice([*makers, lambda: path.symlink_to("absent"), lambda: path.symlink_to(path.name)])()
    return path


def a_backup(run, random):
    path = _any_path(run, random)
    name = random.choice(["{}.bak", "{} copy", "{}-2", "{}~", "old-{}", "backup"]).format(path.name)
    return (shutil.copytree if path.is_dir() else shutil.copy)(path, path.with_name(name))


def a_stray(run, random):
    names = [
        "lost+found",
        "1-2-3",
        "20260101-000000",
        "exited.x",
        "nsys.sqlite",
        "nsys.1.nsys-rep",
        "trace.rpd",
        "x.trace.json.gz",
        "report.html",
        "\udcff\n",
    ]
    path = random.choice([run, run / "processes"]) / random.choice(names)
    random.choice([path.mkdir, path.touch, lambda: path.write_bytes(random.randbytes(999))])()
    return path


def unreadable(run, random):
    (path := _any_path(run, random)).chmod(random.choice([0, 0o400]))
    return path


DAMAGES = [
    odd_value_in_the_manifest,
    odd_values_in_lines,
    odd_content,
    cut_short,
    something_else_in_its_place,
    a_backup,
    a_stray,
    unreadable,
]
