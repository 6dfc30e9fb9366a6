"""What only a GPU can make SGLang do. Its objects are doubles here; tests/engines has the real engine."""

from types import SimpleNamespace as Fields

import pytest

from gpuprof_auto.engines import sglang, sglang_rank
from gpuprof_auto.rundir.names import Rank, step_label


def batch(mode, *request_ids):
    requests = [Fields(rid=rid, origin_input_ids=[0] * 5, output_ids=[0]) for rid in request_ids]
    return Fields(forward_mode=Fields(_name_=mode), reqs=requests, extend_num_tokens=57)


@pytest.mark.parametrize(
    ("mode", "stage", "tokens", "label"),
    [
        ("EXTEND", "prefill", 57, "step[EXTEND bs=2 toks=57]"),
        ("DECODE", "decode", 2, "step[DECODE bs=2]"),
        ("TARGET_VERIFY", "decode", 2, "step[TARGET_VERIFY bs=2]"),
        ("DRAFT_EXTEND", "decode", 2, "step[DRAFT_EXTEND bs=2]"),
        ("MIXED", "mixed", 57, "step[MIXED bs=2]"),
        ("NOT_YET_INVENTED", "other", 57, "step[NOT_YET_INVENTED bs=2]"),
    ],
)
def test_stage_of_a_mode(mode, stage, tokens, label):
    step = sglang.describe_batch(None, batch(mode, "a", "HEALTH_CHECK_1"))
    assert (step["stage"], step["tokens"], step["context"], step["warmup"]) == (stage, tokens, 12, False)
    assert step_label(stage, step["batch_size"], tokens, step["mode"]) == label


def test_a_plain_decode_takes_its_context_from_the_forward_and_looks_at_one_request():
    decode = batch("DECODE", "a")
    decode.reqs += [None] * 255
    decode.seq_lens_sum = decode.spec_info = None
    step = sglang.describe_batch(None, decode)
    decode.seq_lens_sum = 9000
    assert (step["batch_size"], step["context"]()) == (256, 9000)


@pytest.mark.parametrize(
    "unreal",
    [
        batch("IDLE"),
        batch("PREBUILT", "a"),
        batch("DECODE"),
        batch("EXTEND", "HEALTH_CHECK_1", "GPUPROF_WARMUP_1"),
    ],
)
def test_batches_that_are_no_step(unreal):
    assert sglang.describe_batch(None, unreal)["warmup"]


@pytest.mark.parametrize(
    ("fields", "server_args", "rank"),
    [
        ({"tp_rank": 1, "dp_rank": 1}, {"tp_size": 2, "dp_size": 2}, Rank(3, 4, tp=1, dp=1)),
        (
            {"tp_rank": 3, "dp_rank": 1, "moe_ep_rank": 3, "moe_ep_size": 4},
            {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True},
            Rank(3, 4, tp=3, dp=1, ep=3),
        ),
        ({"ps": Fields(tp_rank=0, tp_size=2, pp_rank=1, pp_size=2, dp_rank=None)}, {}, Rank(2, 4, pp=1)),
    ],
)
def test_ranks(fields, server_args, rank):
    assert Rank(**sglang_rank.read_rank(Fields(**fields, server_args=Fields(**server_args)))) == rank


def test_0_2_has_no_scheduler(project):
    project.write(
        "sglang/srt/managers/tp_worker.py",
        """
        class ModelTpServer:
            tp_rank, tp_size = 1, 2
            def exposed_step(self, batch):
                self.forward_prefill_batch(batch)
                self.forward_decode_batch(batch)
            def forward_prefill_batch(self, batch): pass
            def forward_decode_batch(self, batch): pass
        """,
    )
    project.write("sglang-0.2.7.dist-info/METADATA", "Name: sglang\nVersion: 0.2.7")
    project.write(
        "main.py",
        """
        import torch
        from types import SimpleNamespace as Fields
        from sglang.srt.managers.tp_worker import ModelTpServer
        requests = [Fields(rid="a", extend_input_len=n, origin_input_ids=[], output_ids=[]) for n in (3, 4)]
        ModelTpServer().exposed_step(Fields(reqs=requests))
        """,
    )
    run = project.profile("--capture any:2")
    assert run.trace("id-TP-1").steps == ["step[EXTEND bs=2 toks=7]", "step[DECODE bs=2]"]
    assert "missing graph.replay: there is no module" in run.stderr and "missing draft" not in run.stderr


def test_a_forward_on_another_thread_is_warned_of_only_when_capturing(project):
    project.write(
        "sglang/srt/managers/tp_worker_overlap_thread.py",
        "class TpModelWorkerClient:\n    def forward_batch_generation(self): pass",
    )
    project.write(
        "sglang/srt/managers/scheduler.py",
        "class Scheduler:\n    tp_rank = 0\n    def process_input_requests(self): pass",
    )
    project.write(
        "main.py",
        """
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.managers.tp_worker_overlap_thread import TpModelWorkerClient
        Scheduler().process_input_requests()
        TpModelWorkerClient().forward_batch_generation()
        """,
    )
    assert "forward-thread" in project.profile("--capture decode:5").warnings
    assert "forward-thread" not in project.profile().warnings
