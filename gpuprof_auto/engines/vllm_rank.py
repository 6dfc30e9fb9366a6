"""A vLLM worker's rank."""

from typing import Any

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}

role: str | None = None
# For replicas that share collectives. They learn of each other's batches only once a step has begun.
group: dict[str, str] | None = None


def read_rank(worker: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Ranks count from 0 in each data-parallel replica, tensor-parallel ones fastest."""
    global role, group
    rank, config = worker.rank, worker.vllm_config.parallel_config
    stage_size = config.tensor_parallel_size * getattr(config, "prefill_context_parallel_size", 1)
    replica_size = stage_size * config.pipeline_parallel_size
    # Independent replicas are told that they are alone; only the index gives them away.
    dp = getattr(config, "data_parallel_index", config.data_parallel_rank)
    replicas, shares_collectives = max(config.data_parallel_size, dp + 1), config.data_parallel_size > 1
    pp, tp = divmod(rank % replica_size, stage_size)
    role = _ROLES.get(getattr(getattr(worker.vllm_config, "kv_transfer_config", None), "kv_role", ""))
    group = {"stage": role or "decode"} if shares_collectives else None
    return {
        "number": dp * replica_size + rank % replica_size,
        "world_size": replicas * replica_size,
        "tp": tp,
        "dp": dp if replicas > 1 else None,
        "pp": pp if config.pipeline_parallel_size > 1 else None,
        "ep": dp * stage_size + tp if config.enable_expert_parallel else None,
        "role": role,
        "shares_collectives": shares_collectives if replicas > 1 else None,
    }
