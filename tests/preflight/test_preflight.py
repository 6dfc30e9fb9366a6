"""The rank benchmark, on real processes. The verdict is tested on recorded rates, never on timed ones."""

import json
from types import SimpleNamespace

import pytest

from gpuprof_auto.preflight.compare import compare_ranks
from gpuprof_auto.preflight.measure import own_device_index
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import PreflightMeasured, ProcessStarted, WorkerReady, encode
from tests.engines.servers import free_port

pytestmark = pytest.mark.slow

TESTS = {"matmul", "increment", "host_to_device", "host_cpu"}
TORCHRUN = ("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def measured(*rounds_by_rank, world_size=None, **more):
    return [
        PreflightMeasured(
            rank, world_size or len(rounds_by_rank), "host", rates={"matmul": {"8": rounds}}, **more
        )
        for rank, rounds in enumerate(rounds_by_rank)
    ]


def test_a_rank_is_slow_only_if_every_round_says_so():
    result = compare_ranks(measured([100, 99, 101], [80, 81, 79], [80, 70, 95], [91, 91, 91]))
    assert [rank.slow for rank in result.ranks] == [False, True, False, False]
    assert [rank.relative_speed["matmul"] for rank in result.ranks] == [1, 0.8, 0.8, 0.91]
    assert result.verdict == "slow_rank" and "rank 1 on host" in next(result.sentences())
    assert compare_ranks(measured([100], [80]), threshold=0.7).verdict == "healthy"


def test_ranks_are_compared_at_the_largest_size_that_fitted_on_all():
    roomy = PreflightMeasured(0, 2, "host", rates={"matmul": {"8192": [900], "4096": [500], "2048": [9]}})
    full = PreflightMeasured(1, 2, "host", rates={"matmul": {"4096": [490], "2048": [1]}})
    result = compare_ranks([roomy, full])
    assert result.verdict == "healthy" and [rank.rates["matmul"] for rank in result.ranks] == [500, 490]


@pytest.mark.parametrize("rates", [[[100]] * 8, [[100]] * 7 + [[40]]])
def test_ranks_that_measured_one_gpu_are_neither_healthy_nor_slow(rates):
    result = compare_ranks(measured(*rates, uuid="GPU-1"))
    assert result.verdict == "not_enough_evidence" and not any(rank.slow for rank in result.ranks)
    assert "8 ranks ran on the same GPU, GPU-1" in next(result.sentences())


@pytest.mark.parametrize(
    ("current", "local_rank", "with_tensors", "index"),
    [
        (None, "3", None, 3),
        (0, "3", None, 3),
        (0, "3", 0, 3),
        (2, "3", 2, 2),
        (0, "", 1, 1),
        (None, "", None, 0),
    ],
)
def test_a_rank_measures_its_own_gpu(monkeypatch, current, local_rank, with_tensors, index):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    cuda = SimpleNamespace(
        is_initialized=lambda: current is not None,
        current_device=lambda: current,
        device_count=lambda: 4,
        memory_reserved=lambda device: int(device == with_tensors),
    )
    assert own_device_index(SimpleNamespace(cuda=cuda)) == index


@pytest.mark.parametrize(
    ("slow_rates", "cause"),
    [
        ({"host_to_device": 35}, None),
        ({"host_to_device": 20, "host_cpu": 40}, "host"),
        ({"host_to_device": 20, "matmul": 40}, "device"),
    ],
)
def test_a_slow_copy_alone_drains_no_gpu(project, slow_rates, cause):
    directory = project.profile("", "true").directory
    for rank, own in enumerate([{}, slow_rates]):
        rates = {test: {"8": [own.get(test, 50)]} for test in TESTS}
        records = (
            ProcessStarted("host", rank, "3"),
            WorkerReady(Rank(rank, 2, tp=rank), "sglang", False, None),
            PreflightMeasured(rank, 2, "host", "H100", f"GPU-{rank}", rates),
        )
        project.write(
            f"{directory}/processes/a-host-{rank}/journal.jsonl", b"".join(map(encode, records)).decode()
        )
    verdict = json.loads(project.run("gpuprof", "ranks", directory, "--json", expect=1).stdout)
    assert [(rank["rank"], rank["cause"]) for rank in verdict["ranks"] if rank["slow"]] == [(1, cause)]
    assert ("Drain" in verdict["next_step"]) == (cause == "device")
    assert ("PCIe link" in verdict["sentences"][0]) == (cause is None)


def test_alone_it_measures_the_cpu(project):
    result = json.loads(project.run("gpuprof", "preflight", "--json").stdout)
    (rank,) = result["ranks"]
    assert set(rank["rates"]) == TESTS and min(rank["rates"].values()) > 0
    assert (result["schema"], result["verdict"], rank["device"]) == (1, "not_enough_evidence", "CPU")


def test_under_torchrun_one_rank_speaks_for_all(project):
    command = (
        *TORCHRUN,
        f"--master-port={free_port()}",
        "-m",
        "gpuprof_auto",
        "preflight",
        "--threshold=0.01",
    )
    shown = project.run(*command, **LOOPBACK).stdout
    assert shown.count("none of the 2 ranks stayed under 0.01") == 1 and shown.count("loops/s") == 2


@pytest.mark.parametrize(
    "rank, status, words", [(0, 1, "rank 1 never arrived"), (1, 2, "rank 0 never arrived")]
)
def test_a_rank_that_never_arrives_is_named(project, rank, status, words):
    job = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    result = project.run("gpuprof", "preflight", "--timeout=1", expect=status, **job)
    assert words in result.stdout + result.stderr


def test_in_a_process_group_it_leaves_the_program_as_it_was(project):
    project.write(
        "main.py",
        """
        import json, random, torch, gpuprof_auto
        torch.distributed.init_process_group("gloo")
        before = torch.get_rng_state(), random.getstate()
        result = gpuprof_auto.detect_slow_ranks(threshold=0.01)
        assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
        torch.distributed.barrier()
        json.dump(result, open(f"{torch.distributed.get_rank()}.json", "w"))
        """,
    )
    project.run(*TORCHRUN, f"--master-port={free_port()}", "main.py", **LOOPBACK)
    first, second = (json.loads((project.path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and first["verdict"] == "healthy" and len(first["ranks"]) == 2


def test_under_the_launcher_each_rank_is_measured_once_before_its_model(project):
    project.write(
        "main.py",
        """
        import glob, os, torch
        def results():
            (journal,) = glob.glob(f"run-1/processes/*-{os.getpid()}/journal.jsonl")
            return open(journal).read().count("PreflightMeasured")
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
        assert results() == 1
        model(torch.ones(2))
        """,
    )
    command = (*TORCHRUN, f"--master-port={free_port()}", "main.py")
    run = project.profile("--preflight-threshold 0.01", *command, SGLANG_DETECT_SLOW_RANK="1")
    assert [(r["rank"], set(r["rates"])) for r in run.manifest["preflight"]["ranks"]] == [
        (0, TESTS),
        (1, TESTS),
    ]
    assert "preflight: none of the 2 ranks" in run.stderr
