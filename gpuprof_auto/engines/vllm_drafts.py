"""Speculative decoding in vLLM: the tokens that a step verifies, and those that come of it."""

from itertools import count
from typing import Any

_ids = count()
_unsampled: int | None = None  # the id of the latest step, if it has drafts and no output yet


def describe_drafts(drafts: dict[str, list[int]]) -> dict[str, int]:
    global _unsampled
    _unsampled = next(_ids)
    return {"id": _unsampled, "drafted": sum(map(len, drafts.values()))}


def read_output(output: Any, *args: Any, **kwargs: Any) -> dict[str, int] | None:
    global _unsampled
    if output is None or _unsampled is None:
        return None
    step_id, _unsampled = _unsampled, None
    if hasattr(output, "get_output"):  # its tokens are still on the GPU
        output.gpuprof_id = step_id
        return None
    return _result(step_id, output)


def read_copied_output(output: Any, pending: Any, *args: Any, **kwargs: Any) -> dict[str, int] | None:
    return _result(pending.gpuprof_id, output) if hasattr(pending, "gpuprof_id") else None


def _result(step_id: int, output: Any) -> dict[str, int] | None:
    """Only a pipeline's last stage samples."""
    sampled = getattr(output, "sampled_token_ids", None)
    return {"id": step_id, "produced": sum(map(len, sampled))} if sampled else None
