"""Prefill and decode servers of one deployment, and replicas that share collectives."""

import numpy as np
import pytest

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.ranks.compare import judge_ranks
from gpuprof_auto.outside.ranks.peers import working_groups
from gpuprof_auto.rundir.names import Rank
from tests.support.programs import Trace
from tests.support.simulated_logs import Log, jittered, write_ranks

TABLE = """
    version = 1
    engine = "toy"

    [[probe]]
    at = "toy:step"
    rank = "toy:rank"
    describe = "toy:describe"
"""
ENGINE = """
    def step(role, number): pass
    def rank(role, number): return {"number": number, "world_size": 2, "tp": number, "role": role}
    def describe(role, number): return {"stage": role, "batch_size": 1, "tokens": 1}
"""
# The decode server is far ahead. Within a server, a pipe each way keeps the two ranks in step.
DEPLOYMENT = """
    import os, select, torch, toy
    role = "decode" if os.fork() else "prefill"
    pipes = os.pipe(), os.pipe()
    number = int(os.fork() == 0)
    for _ in range(50_000 * (role == "decode")):
        toy.step(role, number)
    while not select.select([0], [], [], 0.01)[0]:
        os.write(pipes[number][1], b".")
        if select.select([pipes[1 - number][0], 0], [], [])[0] != [0]:
            os.read(pipes[1 - number][0], 1)
            toy.step(role, number)
"""


@pytest.mark.slow
def test_two_roles_in_one_run_are_captured_merged_and_named_apart(project):
    project.write("probes.toml", TABLE)
    project.write("toy.py", ENGINE)
    project.write("main.py", DEPLOYMENT)
    with project.serving("--probes probes.toml") as live:
        live.wait_for_steps(4)
        live.gpuprof("capture", "prefill:2,decode:3", "--profile-id=both")
        live.gpuprof("capture", "decode:1", "--profile-id=one")
        run = live.end()

    ranks = [(role, number) for role in ("decode", "prefill") for number in (0, 1)]
    assert [(rank["role"], rank["rank"]) for rank in run.manifest["ranks"]] == ranks
    both = [capture for capture in run.manifest["captures"] if capture["request"] == "both"]
    assert [(capture["role"], capture["rank"]) for capture in both] == ranks
    assert both[0]["steps"] == both[1]["steps"] and both[2]["steps"] == both[3]["steps"]
    assert both[2]["steps"][0]["number"] < 50_000
    assert {merge["file"]: merge["sources"] for merge in run.manifest["merges"]} == {
        f"merged-{name}-{stage}.trace.json.gz": [f"{name}-TP-{n}-{stage}.trace.json.gz" for n in (0, 1)]
        for name, stage in [("both-decode", "DECODE"), ("both-prefill", "EXTEND"), ("one-decode", "DECODE")]
    }
    assert [one.name for one in Sources([run.directory]).ranks] in (
        names := [f"{role} rank {number}" for role, number in ranks],
        names[2:] + names[:2],
    )
    project.run("gpuprof", "merge", *(run.directory / c["file"] for c in both), "-o", "all.json")
    merged = Trace(project.path / "all.json").document["gpuprof_merge"]
    assert (merged["ranks"], merged["missing"]) == ([f"{role}-TP-{number}" for role, number in ranks], [])


@pytest.mark.parametrize("folders", [("run", "run"), ("prefill", "decode")])
def test_a_server_is_not_compared_with_one_of_the_other_role(folders, tmp_path):
    for folder, role, ms in zip(folders, ("prefill", "decode"), (20, 10), strict=True):
        device = jittered(ms, 200)
        Log(np.full(200, 0.3), device, device=device).write(tmp_path / folder, Rank(role=role))
    sources = Sources([tmp_path])
    assert {one.name for one in sources.ranks} == {"prefill rank 0", "decode rank 0"}
    assert not any(rank.slow for rank in judge_ranks(sources).ranks)


@pytest.mark.parametrize(("shares_collectives", "groups"), [(True, [2]), (False, [1, 1]), (None, [1, 1])])
def test_more_load_on_a_replica_that_shares_experts_is_no_slow_gpu(shares_collectives, groups, tmp_path):
    device = jittered(np.repeat([10, 20], 200), 400)
    batches = np.full(400, 8), np.repeat([8, 64], 200)
    logs = [Log(np.full(400, 0.3), device, device=device, columns={"batch_size": size}) for size in batches]
    write_ranks(tmp_path, logs, lambda n, size: Rank(n, size, dp=n, shares_collectives=shares_collectives))
    sources = Sources([tmp_path])
    assert list(map(len, working_groups(sources.ranks))) == groups
    causes = [rank.cause for rank in judge_ranks(sources).ranks if rank.slow]
    assert ("device" in causes) == (not shares_collectives)
