"""What only a GPU can make SGLang do. Its objects are doubles here; tests/engines has the real engine."""

from types import SimpleNamespace as Fields

import pytest

from gpuprof_auto.engines import sglang, sglang_drafts, sglang_group, sglang_idle, sglang_rank
from gpuprof_auto.rundir.names import Rank, step_label


@pytest.fixture(autouse=True)
def lone_rank(monkeypatch):
    monkeypatch.setattr(sglang_rank, "shares_collectives", False)
    monkeypatch.setattr(sglang_group, "_gathered", (0, None))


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
        batch("DECODE"),
        batch("EXTEND", "HEALTH_CHECK_1", "GPUPROF_WARMUP_1"),
    ],
)
def test_batches_that_are_no_step(unreal):
    assert sglang.describe_batch(None, unreal)["warmup"]


def test_a_prebuilt_batch_leaves_the_step_to_the_idle_one_inside_it():
    assert sglang.describe_batch(None, batch("PREBUILT", "a")) is None


def test_a_decode_that_runs_as_an_extend_beside_a_peers_prefill_is_decode():
    converted = batch("EXTEND", "a", "b")
    converted.decoding_reqs = converted.reqs
    step = sglang.describe_batch(None, converted)
    assert (step["stage"], step["tokens"]) == ("decode", 2)


@pytest.mark.parametrize("own", [batch("IDLE"), batch("DECODE", "HEALTH_CHECK_1")])
def test_before_0_5_10_every_batch_of_data_parallel_attention_is_a_step(own):
    sglang_rank.shares_collectives = True
    own.global_num_tokens, own.is_extend_in_batch = [len(own.reqs), 32], False
    step = sglang.describe_batch(None, own)
    assert (step["stage"], step["batch_size"], step["tokens"], step.get("warmup")) == ("other", 0, 0, None)
    assert step["group"] == {"stage": "decode", "batch_size": 32, "tokens": 32}


def test_0_5_4_has_only_its_queue_to_tell_which_batch_a_result_is_of():
    scheduler = Fields(
        forward_ct=6, draft_worker=Fields(), server_args=Fields(speculative_num_draft_tokens=4)
    )
    step = sglang.describe_batch(scheduler, decode := batch("DECODE", "a", "b"))
    scheduler.forward_ct, scheduler.result_queue = 8, ["the next batch's"]
    result = sglang_drafts.read_result(None, scheduler, decode, Fields(num_accepted_tokens=3))
    assert (step["tokens"], step["drafted"], result) == (8, 6, {"id": step["id"], "produced": 5})


def decode_queue(has_met_its_peer):
    return Fields(queue=[Fields(waiting_for_input=has_met_its_peer)], retracted_queue=[])


@pytest.mark.parametrize(
    ("state", "answer"),
    [
        ({"waiting_queue": ["a"]}, "waiting"),
        ({"running_batch": Fields(reqs=[Fields(finished=lambda: False)])}, "waiting"),
        ({"disagg_decode_prealloc_queue": decode_queue(True)}, "waiting"),
        ({"disagg_decode_prealloc_queue": decode_queue(False)}, True),
        ({"running_batch": Fields(reqs=[Fields(finished=lambda: True)]), "waiting_queue": []}, True),
        ({"waiting_queue": ["a"], "pause_state": Fields(paused=True)}, True),
        ({"waiting_queue": ["a"], "_engine_paused": True}, True),
    ],
)
def test_requests_without_a_batch_are_not_idleness(state, answer):
    assert sglang_idle.why_no_batch(Fields(**state)) == answer


@pytest.mark.parametrize(
    ("fields", "server_args", "rank"),
    [
        (
            {"tp_rank": 1, "dp_rank": 1},
            {"tp_size": 2, "dp_size": 2},
            Rank(3, 4, tp=1, dp=1, shares_collectives=False),
        ),
        ({"tp_rank": 0, "disaggregation_mode": Fields(value="prefill")}, {}, Rank(role="prefill")),
        (
            {"tp_rank": 3, "dp_rank": 1, "moe_ep_rank": 3, "moe_ep_size": 4},
            {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True},
            Rank(3, 4, tp=3, dp=1, ep=3, shares_collectives=True),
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
