"""What vLLM's worker is doing, from the scheduler's output. That holds plain Python values only."""

import re
from typing import Any

_WARMUP_ID = re.compile(r"_(\w+_)?warmup")  # _warmup_0_, _context_warmup_0_, _v2_mixed_warmup

_prompt_lengths: dict[str, int] = {}
_latest_decode: tuple[tuple[int, str, int], int] | None = None  # what the next one would be, and its context


def read_rank(worker: Any, *args: Any, **kwargs: Any) -> dict[str, int | None]:
    """Ranks count from 0 in each data-parallel replica, tensor-parallel ones fastest."""
    rank, config = worker.rank, worker.vllm_config.parallel_config
    stage_size = config.tensor_parallel_size * getattr(config, "prefill_context_parallel_size", 1)
    replica_size = stage_size * config.pipeline_parallel_size
    # The replicas of a dense model are told that they are alone; only the index gives them away.
    dp = getattr(config, "data_parallel_index", config.data_parallel_rank)
    replicas = max(config.data_parallel_size, dp + 1)
    pp, tp = divmod(rank % replica_size, stage_size)
    return {
        "number": dp * replica_size + rank % replica_size,
        "world_size": replicas * replica_size,
        "tp": tp,
        "dp": dp if replicas > 1 else None,
        "pp": pp if config.pipeline_parallel_size > 1 else None,
        "ep": dp * stage_size + tp if config.enable_expert_parallel else None,
    }


def loaded_model(result: None, worker: Any, *args: Any, **kwargs: Any) -> Any:
    return worker.get_model()


def has_output(output: Any, *args: Any, **kwargs: Any) -> bool:
    return output is not None


def describe_batch(worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The token count does not give the stage: a prompt may have one, and a speculative decode several."""
    global _latest_decode
    requests, tokens = scheduler_output.num_scheduled_tokens, scheduler_output.total_num_scheduled_tokens
    new, running = scheduler_output.scheduled_new_reqs, scheduler_output.scheduled_cached_reqs
    # Requests join at the end. So with the same count, and the same last one a token on, none came or went.
    is_plain = bool(tokens == len(requests) == len(running.req_ids) and tokens)
    state = (tokens, running.req_ids[-1], running.num_computed_tokens[-1]) if is_plain else None
    if _latest_decode and _latest_decode[0] == state and not scheduler_output.finished_req_ids:
        prefills, context = 0, _latest_decode[1] + tokens
    else:
        prefills = len(new) + _later_prompt_chunks(scheduler_output)
        context = (
            tokens + sum(request.num_computed_tokens for request in new) + sum(running.num_computed_tokens)
        )
    _latest_decode = ((tokens, state[1], state[2] + 1), context) if state and not prefills else None
    return {
        "stage": "decode" if not prefills else "prefill" if prefills == len(requests) else "mixed",
        "batch_size": len(requests),
        "tokens": tokens,
        "context": context,
        "warmup": not tokens or bool(_WARMUP_ID.match(next(iter(requests)))),
    }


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
