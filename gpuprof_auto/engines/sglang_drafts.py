"""Speculative decoding in SGLang: the tokens that a step verifies, and those that come of it."""

from typing import Any


def describe_drafts(scheduler: Any, batch_size: int) -> dict[str, int]:
    """Each request feeds the model its latest token and its drafts."""
    worker, name = scheduler.draft_worker, "speculative_num_draft_tokens"
    width = (
        getattr(worker, name, None)
        or getattr(worker, "block_size", None)
        or getattr(scheduler.server_args, name, None)
    )
    if not width:
        return {}
    return {"tokens": batch_size * width, "drafted": batch_size * (width - 1), "id": scheduler.forward_ct + 1}


def read_result(
    returned: None, scheduler: Any, batch: Any, result: Any, *args: Any, **kwargs: Any
) -> dict[str, int] | None:
    accepted = getattr(result, "num_correct_drafts", getattr(result, "num_accepted_tokens", None))
    if accepted is None:
        return None
    # Under overlap, the results of later batches are still queued.
    number = getattr(batch, "forward_iter", None) or (
        scheduler.forward_ct - len(getattr(scheduler, "result_queue", ()))
    )
    sure = len(batch.reqs) * getattr(result, "num_non_draft_tokens_per_req", 1)
    return {"id": number, "produced": sure + accepted}
