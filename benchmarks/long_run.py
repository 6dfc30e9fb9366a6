"""What an old run costs: to keep fresh, to end, to store, and to ask."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil

from benchmarks.processes import cost_of
from benchmarks.ratios import Ratio, print_ratios
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.health.answer import Health
from gpuprof_auto.outside.history.refresh import refresh
from gpuprof_auto.outside.history.store import State, Store
from gpuprof_auto.outside.history.summary import LatenessSums, Summary
from gpuprof_auto.outside.period import MINUTE_NS
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import WorkerReady, encode
from tests.support.programs import BIN
from tests.support.scripted_server import ScriptedServer

PROGRAM = Path(__file__).with_name("programs") / "full_logs.py"
PROBES = ["--step-function=__main__:step=decode", "--span=__main__:schedule,__main__:forward,__main__:sample"]
SETTLE_S, MEASURED_S, MONTH_MINUTES = 100, 180, 30 * 24 * 60


def cpu_s(launcher: psutil.Process) -> float:
    """Of the launcher, its forks and its helper."""
    helpers = [child for child in launcher.children() if "gpuprof_auto" in " ".join(child.cmdline())]
    return sum(launcher.cpu_times()[:4]) + sum(sum(helper.cpu_times()[:2]) for helper in helpers)


def live_costs(run: Path) -> list[Ratio]:
    command = [BIN / "gpuprof-run", "-o", run, f"--metrics-file={run}.prom", *PROBES, sys.executable, PROGRAM]
    with psutil.Popen(command, stdout=subprocess.PIPE) as launcher:
        try:
            assert [launcher.stdout.readline() for _ in range(8)] == [b"full\n"] * 8
            time.sleep(SETTLE_S)
            before_s = cpu_s(launcher)
            time.sleep(MEASURED_S)
            share = (cpu_s(launcher) - before_s) / MEASURED_S
        finally:
            began_s = time.monotonic()
            launcher.terminate()
            launcher.wait()
    exit_s = time.monotonic() - began_s
    assert (run / "report.html").exists()
    subprocess.run([BIN / "gpuprof", "finish", run], check=True, capture_output=True)
    return [
        Ratio("The launcher and its helper, with metrics", 100 * share, None, "% of a core", below=2),
        Ratio("From SIGTERM to the launcher's exit", exit_s, None, "s", below=5),
        Ratio("The timeline", (run / "timeline.trace.json.gz").stat().st_size / 1e6, None, "MB"),
    ]


def busy_minute(folder: Path) -> Summary:
    """With stalls and slow requests, each kept in full."""
    server = ScriptedServer().warm_up()
    for number in range(20):
        server.arrive(name := f"chatcmpl-{number:032}", 100)
        server.collect(200)
        server.start(name, 100)
        for batch in range(1, 13):
            server.decode(10, batch)
            server.collect(50 * (batch == 6))
        server.finish(name, 121)
    return refresh(Sources([server.write(folder)]), saves=False).total


def give_a_month(run: RunDirectory, minute: Summary, ranks: int) -> None:
    """Up to the end of its logs."""
    shutil.rmtree(run.history, ignore_errors=True)
    run.history.mkdir()
    names = [f"rank {rank}" for rank in range(ranks)]
    gpus = dict.fromkeys(names, Health(60, 1712.5, 1980, {"its power cap": 31}, 1650.2, 71, 698, 0, 0))
    lateness = dict.fromkeys(names, LatenessSums(123_456_789, MINUTE_NS))
    end_ns = Sources([run.path]).life().until_ns // MINUTE_NS * MINUTE_NS
    start_ns, store = end_ns - MONTH_MINUTES * MINUTE_NS, Store(run, [])
    state = State(Summary(start_ns, start_ns))
    for since_ns in range(start_ns, end_ns, MINUTE_NS):
        times = {"since_ns": since_ns, "until_ns": since_ns + MINUTE_NS}
        store.add(state, msgspec.structs.replace(minute, **times, gpus=gpus, lateness=lateness))
    store.write_state(state)


def with_80_ranks(run: RunDirectory, copy: RunDirectory) -> RunDirectory:
    """Ten links to each log, so they are read from memory."""
    workers = [folder for folder in run.process_folders() if folder.tally.exists()]
    for rank in range(80):
        original = workers[rank % 8]
        (folder := copy.processes / f"{rank:04x}-{original.host}-{original.pid}").mkdir(parents=True)
        for file in (original.step_log, original.tally):
            (folder / file.name).hardlink_to(file)
        ready = WorkerReady(Rank(rank, 80, tp=rank), "step", False, None)
        (folder / "journal.jsonl").write_bytes(original.journal.read_bytes() + encode(ready))
    return copy


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        ratios = live_costs((run := RunDirectory(Path(name, "run"))).path)
        minute, large = (
            busy_minute(Path(name, "minute")),
            with_80_ranks(run, RunDirectory(Path(name, "large"))),
        )
        give_a_month(run, minute, 8)
        give_a_month(large, minute, 80)
        size_mb = sum(file.stat().st_size for file in run.path.rglob("*")) / 1e6
        ratios.append(Ratio("30 days of 8 ranks, on disk", size_mb, None, "MB", below=2000))
        for title, one, most_s, most_mb in (("8 ranks", run, 10, 1000), ("80 ranks", large, 60, None)):
            cost = cost_of(BIN / "gpuprof", "report", one.path, "--html", Path(name, "page.html"))
            ratios.append(Ratio(f"report and page, {title}", cost.cpu_s, None, "s", below=most_s))
            ratios.append(Ratio("Its memory", cost.peak_mb, None, "MB", below=most_mb))
        ratios.append(
            Ratio(
                "status, 80 ranks", cost_of(BIN / "gpuprof", "status", large.path).cpu_s, None, "s", below=1
            )
        )
        if len(sys.argv) > 1:  # to look at them
            subprocess.run(["cp", "-a", name, sys.argv[1]], check=True)
    sys.exit(not print_ratios("", ratios))
