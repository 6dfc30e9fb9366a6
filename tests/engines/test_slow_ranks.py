"""Slow ranks and the report, on real SGLang with two ranks."""

import pytest

from tests.engines import sglang
from tests.support.programs import RunFolder

pytestmark = pytest.mark.engines

DELAY = """
    import time, torch

    def on_rank_1(*args, **kwargs):
        time.sleep(0.03 * torch.distributed.get_rank())
"""
PROBES = """
    version = 1
    [[probe]]
    at = "sglang.srt.managers.scheduler:Scheduler.process_batch_result"
    span = false
    before = "delay:on_rank_1"
"""


def serve(project, model, options, **variables):
    run = RunFolder(project.path / "run")
    launcher = ["gpuprof-run", "-o", run.directory, *options]
    with sglang.serving("1.0.1", model, project.path, ["--tp=2"], launcher, **variables) as server:
        for _ in range(3):
            server.generate([5, 6, 7], 50)
        server.stop()
    assert run.warnings == []
    return run, server.log.read_text()


def test_a_delayed_rank_is_named_by_its_log_and_by_its_traces(project, tiny_llama):
    project.write("delay.py", DELAY)
    run, log = serve(
        project, tiny_llama, ["--probes", project.write("p.toml", PROBES), "--capture=decode:20"]
    )
    traces = [run.directory / name for name in run.trace_names]
    for evidence in (run.json("ranks", expect=1), RunFolder(traces[0]).json("ranks", traces[1], expect=1)):
        assert [(rank["rank"], rank["cause"]) for rank in evidence["ranks"]] == [(1, "host"), (0, None)]
    assert "Rank 1 on" in log


@pytest.mark.exhaustive
def test_no_rank_is_named_without_a_delay_and_each_is_benchmarked_once(project, tiny_llama):
    run, _ = serve(project, tiny_llama, ["--preflight-threshold=0.1"], SGLANG_DETECT_SLOW_RANK="1")
    assert run.json("ranks")["verdict"] == "healthy"
    assert [rank["rank"] for rank in run.manifest["preflight"]["ranks"]] == [0, 1]
    assert run.json("report")["stages"]["decode"]["steps"] >= 147
