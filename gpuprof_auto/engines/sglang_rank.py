"""An SGLang worker's rank, which has moved three times between versions."""

import inspect
import sys
from typing import Any

shares_collectives = False  # with other data-parallel ranks
follows_requests = False  # one rank does, of those that run the same scheduler
role: str | None = None
_replica: int | None = None


def remember_replica(owner: Any, *args: Any, **kwargs: Any) -> None:
    """Up to 0.4.6 the replica's number is an argument of `__init__`, and is not kept."""
    global _replica
    arguments = inspect.signature(type(owner).__init__).bind_partial(owner, *args, **kwargs).arguments
    _replica = arguments.get("dp_rank", arguments.get("dp_worker_id"))


def read_rank(scheduler: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    global shares_collectives, follows_requests, role
    if hasattr(scheduler, "tp_rank"):
        source = scheduler
    elif hasattr(scheduler, "ps"):
        source = scheduler.ps
    else:
        source = sys.modules["sglang.srt.runtime_context"].get_parallel()
    server_args = getattr(scheduler, "server_args", None)

    def size(name: str) -> int:
        return getattr(source, name, None) or getattr(server_args, name, None) or 1

    tp_size, pp_size = size("tp_size"), size("pp_size")
    dp_size = getattr(source, "num_dp_ranks", None) or size("dp_size")
    dp = getattr(source, "dp_rank", _replica) or 0
    pp = getattr(source, "pp_rank", 0)
    # Data-parallel attention splits one tensor-parallel group; plain data parallelism repeats it.
    splits_attention = size("attn_dp_size") > 1 or getattr(server_args, "enable_dp_attention", False)
    replica, replicas = (0, 1) if splits_attention else (dp, dp_size)
    # With distributed weights (DWDP), the ranks of data-parallel attention do not wait for each other.
    shares_collectives = bool(splits_attention and dp_size > 1 and size("dwdp_size") == 1)
    mode = getattr(getattr(scheduler, "disaggregation_mode", None), "value", None)
    role = mode if mode in ("prefill", "decode") else None
    follows_requests = (
        pp == 0 and source.tp_rank % max(tp_size // dp_size if splits_attention else tp_size, 1) == 0
    )
    return {
        "number": (replica * pp_size + pp) * tp_size + source.tp_rank,
        "world_size": replicas * pp_size * tp_size,
        "tp": source.tp_rank,
        "dp": dp if dp_size > 1 else None,
        "pp": pp if pp_size > 1 else None,
        "ep": source.moe_ep_rank if size("moe_ep_size") > 1 else None,
        "role": role,
        "shares_collectives": shares_collectives if dp_size > 1 else None,
    }
