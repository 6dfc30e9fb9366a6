"""The metrics, and the examples for them, against real promtool, node_exporter and Prometheus."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tests.support.gpu_runs import live_run_with_gpus
from tests.support.long_runs import STEADY_LOOP, STEADY_OPTIONS, samples_in, samples_of, summarized
from tests.support.programs import RunFolder, eventually
from tests.support.scripted_server import ScriptedServer
from tests.support.simulated_logs import Log, in_lockstep, write_ranks

EXAMPLES = Path(__file__).parents[3] / "examples" / "monitoring"
needs_prometheus = pytest.mark.skipif(
    not shutil.which("promtool") or not shutil.which("prometheus-node-exporter"),
    reason="needs Debian's prometheus and prometheus-node-exporter",
)


@pytest.fixture
def late_rank(tmp_path):
    """Rank 1 is 2 ms late in each of 1,000 steps of 12.55 ms, and collects once for 500 ms."""
    forward, schedule = np.full((3, 1000), 10.0), np.full((3, 1000), 0.5)
    schedule[1] += 2
    forward[1, 400] += 500
    logs = in_lockstep(forward, schedule)
    logs[1].pauses = [("gc generation 2", 401, 500)]
    return RunFolder(write_ranks(tmp_path / 'a "run"\\', logs))


def test_the_figures_of_a_known_run(late_rank):
    before = sorted(late_rank.directory.rglob("*"))
    found = samples_of(late_rank.gpuprof("metrics").stdout)
    buckets = [
        found["step_duration_seconds_bucket", le, "decode"] for le in ("0.01", "0.016", "0.4", "0.63", "+Inf")
    ]
    assert buckets == [0, 999, 999, 1000, 1000]
    assert found["step_duration_seconds_sum", "decode"] == pytest.approx(12.55, abs=0.01)
    stalls = {key[1]: value for key, value in found.items() if key[0] == "stall_seconds_total" and value}
    assert stalls == pytest.approx({"gc": 0.5}, abs=0.005) and found["stalls_total", "gc"] == 1
    late = [found["rank_lateness_seconds_total", rank] for rank in "012"]
    assert late == pytest.approx([0, 2.1, 0], abs=0.5)
    assert (found[("hang",)], found[("live",)], found[("lost_steps_total",)]) == (0, 0, 0)
    assert sorted(late_rank.directory.rglob("*")) == before


def test_request_time_by_part(tmp_path):
    server = ScriptedServer(has_gpu=True)
    for name in "abc":
        server.serve_alone(name, prompt=300, output=21)
    found = samples_of(RunFolder(server.write(tmp_path / "run")).gpuprof("metrics").stdout)
    parts = {key[1]: round(value, 3) for key, value in found.items() if key[0] == "request_seconds_total"}
    assert (found[("requests_total",)], parts["prefill"], parts["decode"], parts["queued"]) == (
        3,
        0.12,
        0.6,
        0,
    )


def test_the_file_is_fresh_whole_and_never_counts_back(project):
    project.write("main.py", STEADY_LOOP)
    file, seen = project.path / "gpuprof.prom", [{}]
    with project.serving(f"{STEADY_OPTIONS} --metrics-file gpuprof.prom") as live:
        while len(seen) < 3:
            count = seen[-1].get(("step_duration_seconds_count", "decode"), 0)
            eventually(lambda n=count: samples_in(file).get(("step_duration_seconds_count", "decode"), 0) > n)
            seen.append(samples_in(file))
        seen.append(samples_of(live.gpuprof("metrics").stdout))
        run = live.end()
    seen.append(samples_in(file))
    for earlier, later in pairwise(seen):
        assert all(later[key] >= n for key, n in earlier.items() if key[0].endswith(("_total", "_bucket")))
    assert seen[-1]["step_duration_seconds_count", "decode"] == int(run.stdout)
    assert (seen[1][("live",)], seen[-1][("live",)], file.stat().st_mode & 0o777) == (1, 0, 0o644)


@pytest.mark.slow
def test_a_stopped_program_is_a_hang(project):
    project.write(
        "main.py", STEADY_LOOP.replace("time.sleep(0.001)", "time.sleep(0.001 if steps < 50 else 999)")
    )
    file = project.path / "gpuprof.prom"
    with project.serving(f"{STEADY_OPTIONS} --metrics-file {file}") as live:
        (rank,) = live.wait_for_steps()
        eventually(lambda: live.status()[0]["step"] > 50)
        os.kill(rank["pid"], signal.SIGSTOP)
        eventually(lambda: samples_in(file).get(("hang",)))
        assert samples_in(file)["hang_waiting_for", "0", "stopped"] == 1


def test_another_file_is_never_replaced(project, late_rank):
    other = project.write("notes.prom", "mine 1\n")
    assert "other than our metrics" in late_rank.gpuprof("metrics", "-o", other, expect=2).stderr
    assert "other than our metrics" in project.profile("--metrics-file notes.prom", "true", expect=2).stderr
    assert "there is no folder" in late_rank.gpuprof("metrics", "-o", "no/m.prom", expect=2).stderr
    assert other.read_text() == "mine 1\n"


@needs_prometheus
def test_the_alert_rules():
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts.test.yml")], check=True)


def get(port, path):
    with suppress(OSError):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{port}{path}", timeout=30).read().decode()
    return ""


@contextmanager
def listening(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"]) as server:
        try:
            eventually(lambda: get(port, "/metrics"))
            yield port
        finally:
            server.kill()


@needs_prometheus
@pytest.mark.slow
def test_every_query_of_the_examples_has_an_answer(project, late_rank, tmp_path):
    (folder := tmp_path / "textfiles").mkdir()
    served = summarized(ScriptedServer().warm_up().write(tmp_path / "served"))
    other = Log(np.full(50, 10.0)).write(tmp_path / "other")
    late_rank.gpuprof("metrics", served, "-o", folder / "two.prom")
    RunFolder(other).gpuprof("metrics", "-o", folder / "other.prom")
    with live_run_with_gpus(tmp_path / "gpus") as run:
        RunFolder(run).gpuprof("metrics", "-o", folder / "gpus.prom")
    for file in folder.iterdir():
        subprocess.run(["promtool", "check", "metrics"], input=file.read_bytes(), check=True)
    flags = "--collector.disable-defaults", "--collector.textfile", f"--collector.textfile.directory={folder}"
    with listening("prometheus-node-exporter", *flags) as exporter:
        text = get(exporter, "/metrics")
        written = sum(file.read_text().count("\ngpuprof_") for file in folder.iterdir())
        assert "\nnode_textfile_scrape_error 0" in text and text.count("\ngpuprof_") == written
        job = {
            "job_name": "node",
            "scrape_interval": "1s",
            "static_configs": [{"targets": [f"127.0.0.1:{exporter}"]}],
        }
        config = project.write("prometheus.yml", json.dumps({"scrape_configs": [job]}))
        with listening("prometheus", f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/db") as port:

            def ask(query):
                query = re.sub(r"\$(run|instance)", ".*", query).replace("$__rate_interval", "1m")
                reply = get(port, f"/api/v1/query?{urllib.parse.urlencode({'query': query})}")
                return json.loads(reply)["data"]["result"] if reply else []

            eventually(lambda: ask("rate(gpuprof_requests_total[1m])"))
            panels = json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]
            queries = [target["expr"] for panel in panels for target in panel["targets"]]
            of_rules = set(re.findall(r"gpuprof_\w+", (EXAMPLES / "alerts.yml").read_text()))
            queries += of_rules - {"gpuprof_hang_waiting_for"}  # there only in a hang
            assert len(queries) > 20 and [query for query in queries if not ask(query)] == []
