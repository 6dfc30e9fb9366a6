"""The steps of Transformers' two loops: `generate` and continuous batching."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any


@dataclass
class _Generation:
    model: Any
    is_draft: bool  # an assistant model's, inside the main one
    has_stepped: bool = False
    in_prefill: bool = False
    length: int = 0  # of each sequence so far; a static cache's own count is a tensor
    prompt_tokens: int = 0
    first_token_ns: int = 0


class _ThreadState(threading.local):
    generation: _Generation | None = None
    ended: _Generation | None = None
    request_id = ""


_thread, _numbers = _ThreadState(), count(1)
# No hook can report on a call that raises, so the next call does.
_aborted: deque[dict[str, Any]] = deque(maxlen=1024)


def own_model(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model


def managed_model(manager: Any, /, *args: Any, **kwargs: Any) -> Any:
    return manager.model


def batching_settings(manager: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return dict(getattr(getattr(manager, "continuous_batching_config", None), "__dict__", {}))


@contextmanager
def generating(model: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    outer, handled = _thread.generation, sys.exc_info()[1]
    _thread.generation = generation = _Generation(
        model, is_draft=outer is not None and outer.model is not model
    )
    try:
        yield
    finally:
        _thread.generation, _thread.ended = outer, generation
        generation.model = None  # or the program could not free it
        if outer is None and sys.exc_info()[1] is not handled:
            _aborted.append({"id": _thread.request_id, "event": "aborted", "time_ns": time.monotonic_ns()})


def generation_begins(*args: Any, **kwargs: Any) -> list[dict[str, Any]] | None:
    """The outermost call is one request, whatever its batch."""
    if _thread.generation is not None:
        return None
    _thread.request_id = f"generate-{next(_numbers)}"
    events = [{"id": _thread.request_id, "event": name} for name in ("arrived", "queued", "scheduled")]
    with suppress(IndexError):  # another thread may take the last
        while True:
            events.append(_aborted.popleft())
    return events


def generation_ends(result: Any, *args: Any, **kwargs: Any) -> list[dict[str, Any]] | None:
    """Lengths are those of one padded row."""
    ended, _thread.ended = _thread.ended, None
    if _thread.generation is not None or ended is None:
        return None
    shape = getattr(getattr(result, "sequences", result), "shape", None)
    sizes = {"prompt_tokens": ended.prompt_tokens or None}
    if shape and ended.prompt_tokens and "inputs_embeds" not in kwargs:
        sizes["output_tokens"] = max(shape[-1] - ended.prompt_tokens, 0)
    return [
        {"id": _thread.request_id, "event": "first_token", "time_ns": ended.first_token_ns},
        {"id": _thread.request_id, "event": "finished", **sizes},
    ]


@contextmanager
def prefilling(model: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """A chunked prefill calls the model several times."""
    generation = _thread.generation or _Generation(model, is_draft=False)
    generation.in_prefill = True
    try:
        yield
    finally:
        generation.in_prefill = False


def describe_model_call(model: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    """The stage comes from the order of calls: a one-token prompt is prefill too."""
    generation = _thread.generation
    if generation is None or generation.model is not model:
        return None
    is_prefill = (generation.in_prefill or not generation.has_stepped) and not generation.is_draft
    generation.has_stepped = True
    inputs = (kwargs.get(name) for name in ("decoder_input_ids", "input_ids", "inputs_embeds"))
    shape = next((tensor.shape for tensor in inputs if tensor is not None and tensor.dim() > 1), None)
    batch_size, tokens = (shape[0], shape[0] * shape[1]) if shape else (None, None)
    generation.length += shape[1] if shape else 0
    context = shape[0] * generation.length if shape else None
    if is_prefill:
        generation.prompt_tokens = generation.length
    elif not generation.first_token_ns:
        generation.first_token_ns = time.monotonic_ns()
    stage = "prefill" if is_prefill else "decode"
    return {"stage": stage, "batch_size": batch_size, "tokens": tokens, "context": context}


def has_no_batch(has_batch: bool, processor: Any, *args: Any, **kwargs: Any) -> bool | str:
    return not has_batch and ("waiting" if processor.scheduler.has_pending_requests() else True)


def compute_stream(owner: Any, *args: Any, **kwargs: Any) -> Any:
    """False for a processor that leaves the launch to its model runner, and then waits for it."""
    if hasattr(owner, "model_runner"):
        return False
    return getattr(getattr(owner, "inputs_and_outputs", None), "compute_stream", None)


def describe_batch(manager: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    if not (entries := entries_with_prompts(manager)) and (size := len(_inputs(manager).requests_in_batch)):
        context = _inputs(manager).total_seqlen_k["full_attention"]
        return {"stage": "decode", "batch_size": size, "tokens": size, "context": context}
    requests = [describe_request(entry) for entry in entries]
    kinds, tokens = {is_prefill for is_prefill, _ in requests}, sum(length for _, length in requests)
    return {
        "stage": "mixed" if len(kinds) > 1 else "prefill" if True in kinds else "decode",
        "batch_size": len(requests),
        "tokens": tokens,
        "context": sum(getattr(entry, "state", entry).position_offset for entry in entries),
        "warmup": not tokens,
    }


def entries_with_prompts(manager: Any) -> Sequence[Any]:
    """The whole batch, or nothing if it is plain to see that all of it decodes."""
    inputs = _inputs(manager)
    entries: Sequence[Any] = inputs.requests_in_batch
    is_plain = getattr(inputs, "total_seqlen_q", None) == len(entries) > 0
    is_plain = is_plain and bool(getattr(inputs, "total_seqlen_k", {}).get("full_attention"))
    # Its schedulers put prompts at one end of the batch.
    return () if is_plain and not any(describe_request(entries[end])[0] for end in (0, -1)) else entries


def _inputs(manager: Any) -> Any:
    holder = getattr(manager.batch_processor, "inputs_and_outputs", manager.batch_processor)
    # Asynchronous batching alternates between two sets of buffers.
    return holder.io_pairs[holder.current_pair].host_io if hasattr(holder, "io_pairs") else holder


def describe_request(entry: Any) -> tuple[bool, int]:
    """Whether it is in prefill, and its tokens in this batch."""
    state = getattr(entry, "state", entry)
    if not hasattr(state, "initial_tokens"):
        return state.status.name.startswith("PREFILLING"), len(state.prompt_ids)
    # From 5.0 the status already says DECODING during a prompt's last chunk.
    length = entry.query_length if hasattr(entry, "query_length") else len(state.tokens_to_process)
    return state.position_offset - length < len(state.initial_tokens), length
