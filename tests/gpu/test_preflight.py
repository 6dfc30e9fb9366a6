"""The rank benchmark on real GPUs."""

import json
import os

import pytest
import torch

from tests.engines.servers import free_port

pytestmark = pytest.mark.gpu


def test_every_device_is_measured(project):
    ranks = json.loads(project.run("gpuprof", "preflight", "--json", "--threshold=0.1").stdout)["ranks"]
    assert [rank["device"] for rank in ranks] == list(map(torch.cuda.get_device_name, range(len(ranks))))
    assert len({rank["uuid"] for rank in ranks}) == torch.cuda.device_count()
    assert all(rank["rates"]["matmul"] > 1e12 and rank["rates"]["increment"] > 1e10 for rank in ranks)


def test_it_fits_beside_a_model_and_leaves_no_trace_in_the_program(project):
    project.write(
        "main.py",
        """
        import torch, gpuprof_auto
        weights = torch.empty(torch.cuda.mem_get_info()[0] - (3 << 29), dtype=torch.uint8, device="cuda")
        before = torch.cuda.memory_reserved(), torch.cuda.get_rng_state().tolist()
        (rank,) = gpuprof_auto.detect_slow_ranks()["ranks"]
        assert rank["error"] is None and rank["rates"]["matmul"] > 1e12, rank
        assert before == (torch.cuda.memory_reserved(), torch.cuda.get_rng_state().tolist())
        """,
    )
    project.run("python", "main.py")


def test_two_ranks_on_one_gpu_are_not_called_healthy(project):
    torchrun = ("python", "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    command = (*torchrun, f"--master-port={free_port()}", "-m", "gpuprof_auto", "preflight")
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    shown = project.run(*command, expect=1, CUDA_VISIBLE_DEVICES=first).stdout
    assert shown.count("2 ranks ran on the same GPU") == 2
