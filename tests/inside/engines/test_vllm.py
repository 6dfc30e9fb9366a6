"""What vLLM does only on a GPU. Its objects are doubles here; tests/engines has the real engine."""

from types import SimpleNamespace as Fields

import pytest

from gpuprof_auto.engines import vllm, vllm_drafts, vllm_idle, vllm_rank
from gpuprof_auto.rundir.names import Rank, step_label


@pytest.fixture(autouse=True)
def lone_rank(monkeypatch):
    monkeypatch.setattr(vllm_rank, "role", None)
    monkeypatch.setattr(vllm_rank, "group", None)
    monkeypatch.setattr(vllm_idle, "_hears_of_waves", False)


def description(tokens, new=(), finished=(), drafts=None, **running):
    output = Fields(
        num_scheduled_tokens=tokens,
        total_num_scheduled_tokens=sum(tokens.values()),
        scheduled_new_reqs=[
            Fields(req_id=name, prompt_token_ids=[0] * length, num_computed_tokens=0) for name, length in new
        ],
        scheduled_cached_reqs=Fields(**{"num_computed_tokens": [0] * len(running["req_ids"])} | running),
        finished_req_ids=finished,
        scheduled_spec_decode_tokens=drafts or {},
    )
    return vllm.describe_batch(None, output)


def describe(*args, **kwargs):
    step = description(*args, **kwargs)
    return (
        None
        if not step or step.get("warmup")
        else step_label(step["stage"], step["batch_size"], step["tokens"])
    )


def test_the_context_follows_plain_decodes_without_a_walk():
    class Unwalkable(list):
        __iter__ = count = None

    def context(kind=list, finished=(), **computed):
        fields = {
            "num_computed_tokens": kind(computed.values()),
            "num_output_tokens": kind([1] * len(computed)),
        }
        return description(dict.fromkeys(computed, 1), finished=finished, req_ids=list(computed), **fields)[
            "context"
        ]

    assert [context(a=10, b=20), context(Unwalkable, a=11, b=21), context(Unwalkable, a=12, b=22)] == [
        32,
        34,
        36,
    ]
    assert [context(finished=["a"], c=100, b=23), context(c=101, d=5), context(d=6)] == [125, 108, 7]
    in_a_pipeline = [context(e=1), context(f=50), context(Unwalkable, e=2), context(Unwalkable, f=51)]
    assert in_a_pipeline == [2, 51, 3, 52]


def test_an_asynchronous_output_is_counted_once_it_has_been_copied():
    steps, outputs = [], []
    for drafts in ([1, 2, 3], [4]):
        tokens = {"a": 1 + len(drafts)}
        steps.append(description(tokens, drafts={"a": drafts}, req_ids=["a"], num_output_tokens=[7]))
        outputs.append(Fields(get_output=None, sampled_token_ids="not there yet"))
        assert vllm_drafts.read_output(outputs[-1]) is None
    result = vllm_drafts.read_copied_output(Fields(sampled_token_ids=[[5, 6], []]), outputs[0])
    assert result == {"id": steps[0]["id"], "produced": 2} and steps[0]["id"] != steps[1]["id"]
    assert [step["drafted"] for step in steps] == [3, 1]


def test_replicas_that_share_experts_are_idle_only_together():
    empty, vllm_rank.group = Fields(total_num_scheduled_tokens=0), {"stage": "decode"}
    assert (vllm_idle.is_empty_batch(None, empty), vllm_idle.may_end_wave()) == ("maybe", "maybe")
    # With the engine's loop in the same process, nothing is left to guess.
    assert [vllm_idle.ends_wave(has_work) for has_work in (True, False)] == [False, True]
    assert (vllm_idle.is_empty_batch(None, empty), vllm_idle.may_end_wave()) == (False, False)


def test_0_10_has_only_prompt_lengths_to_go_by():
    assert [
        describe({"a": 1, "b": 63}, new=[("a", 1), ("b", 65)], req_ids=[], num_computed_tokens=[]),
        describe({"a": 1, "b": 2}, req_ids=["a", "b"], num_computed_tokens=[1, 63]),
        describe({"a": 1, "b": 1}, req_ids=["a", "b"], num_computed_tokens=[2, 65]),
        describe({}, finished=["a", "b"], req_ids=[], num_computed_tokens=[]),
    ] == ["step[EXTEND bs=2 toks=64]", "step[MIXED bs=2]", "step[DECODE bs=2]", None]
    assert not vllm._prompt_lengths


def test_speculative_decoding_is_decode():
    assert (
        describe({"a": 5}, drafts={"a": [1] * 4}, req_ids=["a"], num_output_tokens=[7]) == "step[DECODE bs=1]"
    )


def test_recomputing_after_preemption_is_prefill():
    assert describe({"a": 2048}, req_ids=["a"], num_output_tokens=[40]) == "step[EXTEND bs=1 toks=2048]"


@pytest.mark.parametrize("name", ["_warmup_0_", "_context_warmup_3_", "_v2_mixed_warmup_decode"])
def test_the_v2_runners_invented_batches_are_no_steps(name):
    assert describe({name: 8}, new=[(name, 8)], req_ids=[], num_output_tokens=[]) is None
    assert describe({f"cmpl-{name}": 8}, new=[(name, 8)], req_ids=[], num_output_tokens=[]) is not None


@pytest.mark.parametrize(
    ("rank", "fields", "expected"),
    [
        (3, {"pipeline_parallel_size": 2}, Rank(3, 4, tp=1, pp=1)),
        (
            1,
            {"data_parallel_size": 4, "data_parallel_rank": 2, "enable_expert_parallel": True},
            Rank(5, 8, 1, 2, ep=5, shares_collectives=True),
        ),
        (0, {"data_parallel_index": 1}, Rank(2, 4, tp=0, dp=1, shares_collectives=False)),
    ],
)
def test_ranks(rank, fields, expected):
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 1, "data_parallel_size": 1}
    config = Fields(**sizes | {"data_parallel_rank": 0, "enable_expert_parallel": False} | fields)
    assert (
        Rank(**vllm_rank.read_rank(Fields(rank=rank, vllm_config=Fields(parallel_config=config)))) == expected
    )
