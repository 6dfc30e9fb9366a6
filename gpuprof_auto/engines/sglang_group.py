"""Steps under data-parallel attention: each rank has a batch of its own, and all run theirs together."""

from typing import Any

from . import sglang_warmup

_TOKENS, _IS_HEALTH_CHECK = 0, 9  # columns of the table that the ranks gather before each step
_NO_REQUESTS = {"stage": "other", "mode": "IDLE", "batch_size": 0, "tokens": 0}

_gathered: tuple[int, Any] = (0, None)  # the id of a batch, and what its rank heard from the others


def remember_gathered(batch: Any, mlp_sync_info: Any, *args: Any, **kwargs: Any) -> None:
    global _gathered
    _gathered = id(batch), mlp_sync_info


def is_unreal(is_health_check: bool, request: Any) -> bool:
    """Ranks tell each other who has only health checks. This has them tell of the warm-up too."""
    return is_health_check or str(request.rid).startswith(sglang_warmup.unreal_ids)


def describe_in_group(step: dict[str, Any], batch: Any) -> dict[str, Any]:
    """All ranks number a step or none does, so only what all of them know can make it a warm-up."""
    heard = _gathered[1] if _gathered[0] == id(batch) else batch
    if getattr(heard, "any_health_check", False) and all(
        row[_IS_HEALTH_CHECK] or not row[_TOKENS] for row in heard.tp0_info_cpu.tolist()
    ):
        return {"warmup": True}
    step = dict(_NO_REQUESTS) if step["warmup"] else step
    tokens = getattr(heard, "global_num_tokens", None)
    if tokens and hasattr(heard, "is_extend_in_batch"):
        group = step["group"] = {"stage": "prefill" if heard.is_extend_in_batch else "decode"}
        if len(tokens) > 1:  # before 0.5.10, a rank may keep only its own count
            group["tokens"] = max(tokens)
            if not heard.is_extend_in_batch:
                group["batch_size"] = max(tokens)
    return step
