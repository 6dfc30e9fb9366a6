"""What vLLM's worker is doing, from the scheduler's output. That holds plain Python values only."""

import re
from typing import Any

from gpuprof_auto.inside.spans.layers import layers
from gpuprof_auto.inside.steps.step import Step
from gpuprof_auto.inside.steps.stepper import stepper
from gpuprof_auto.rundir.names import Rank

_WARMUP_ID = re.compile(r"_(\w+_)?warmup")  # _warmup_0_, _context_warmup_0_, _v2_mixed_warmup

_prompt_lengths: dict[str, int] = {}


def become_worker(worker: Any, *args: Any, **kwargs: Any) -> None:
    stepper.become_worker(read_rank(worker.rank, worker.vllm_config.parallel_config), "vllm")


def read_rank(rank: int, config: Any) -> Rank:
    """Ranks count from 0 in each data-parallel replica, tensor-parallel ones fastest."""
    stage_size = config.tensor_parallel_size * getattr(config, "prefill_context_parallel_size", 1)
    replica_size = stage_size * config.pipeline_parallel_size
    # The replicas of a dense model are told that they are alone; only the index gives them away.
    dp = getattr(config, "data_parallel_index", config.data_parallel_rank)
    replicas = max(config.data_parallel_size, dp + 1)
    pp, tp = divmod(rank % replica_size, stage_size)
    return Rank(
        number=dp * replica_size + rank % replica_size,
        world_size=replicas * replica_size,
        tp=tp,
        dp=dp if replicas > 1 else None,
        pp=pp if config.pipeline_parallel_size > 1 else None,
        ep=dp * stage_size + tp if config.enable_expert_parallel else None,
    )


def name_layers(result: None, worker: Any, *args: Any, **kwargs: Any) -> None:
    layers.add_model(worker.get_model())


def describe_batch(worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Step:
    """The token count does not give the stage: a prompt may have one, and a speculative decode several."""
    requests, tokens = scheduler_output.num_scheduled_tokens, scheduler_output.total_num_scheduled_tokens
    prefills = len(scheduler_output.scheduled_new_reqs) + _later_prompt_chunks(scheduler_output)
    stage = "decode" if not prefills else "prefill" if prefills == len(requests) else "mixed"
    is_real = tokens > 0 and not _WARMUP_ID.match(next(iter(requests)))
    earlier = sum(request.num_computed_tokens for request in scheduler_output.scheduled_new_reqs)
    context = tokens + earlier + sum(scheduler_output.scheduled_cached_reqs.num_computed_tokens)
    return Step(stage, len(requests), tokens, is_real=is_real, is_continued=True, context=context)


def finish_step_with_output(output: Any, *args: Any, **kwargs: Any) -> None:
    if output is not None:
        stepper.finish()


def finish_step(*args: Any, **kwargs: Any) -> None:
    """A complete capture is written before the tokens go out, since shutdown gives a worker no time."""
    stepper.finish()


def notice_idle(*args: Any, **kwargs: Any) -> None:
    stepper.idle()


def _later_prompt_chunks(scheduler_output: Any) -> int:
    running = scheduler_output.scheduled_cached_reqs
    if hasattr(running, "num_output_tokens"):
        tokens, drafts = scheduler_output.num_scheduled_tokens, scheduler_output.scheduled_spec_decode_tokens
        if scheduler_output.total_num_scheduled_tokens == len(tokens):
            return int(running.num_output_tokens.count(0))
        # After preemption, a request that has output computes its whole context again.
        progress = zip(running.req_ids, running.num_output_tokens, strict=True)
        return sum(not output or tokens[name] > 1 + len(drafts.get(name, ())) for name, output in progress)
    for request_id in scheduler_output.finished_req_ids:
        _prompt_lengths.pop(request_id, None)
    for request in scheduler_output.scheduled_new_reqs:
        _prompt_lengths[request.req_id] = len(request.prompt_token_ids or ())
    progress = zip(running.req_ids, running.num_computed_tokens, strict=True)
    return sum(computed < _prompt_lengths.get(request_id, 0) for request_id, computed in progress)
