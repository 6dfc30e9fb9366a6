"""The steps of Transformers' two loops: `generate` and continuous batching."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.spans.layers import layers
from gpuprof_auto.inside.spans.wrappers import Function, wrap_call
from gpuprof_auto.inside.steps.root_module import engine_loop
from gpuprof_auto.inside.steps.scope import StepScope
from gpuprof_auto.inside.steps.step import Step
from gpuprof_auto.inside.steps.stepper import stepper


@dataclass
class _Generation:
    model: Any
    is_draft: bool  # an assistant model's, inside the main one
    has_stepped: bool = False
    in_prefill: bool = False
    length: int = 0  # of each sequence so far; a static cache's own count is a tensor


class _ThreadState(threading.local):
    generation: _Generation | None = None


_thread = _ThreadState()
_compiled_step_fuse = Fuse("probe generate compiled step")


@contextmanager
def generating(model: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    layers.add_model(model)
    outer = _thread.generation
    _thread.generation = _Generation(model, is_draft=outer is not None and outer.model is not model)
    try:
        with engine_loop():
            yield
    finally:
        _thread.generation = outer
        if outer is None:
            stepper.idle()


@contextmanager
def prefilling(model: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """A chunked prefill calls the model several times."""
    generation = _thread.generation or _Generation(model, is_draft=False)
    generation.in_prefill = True
    try:
        yield
    finally:
        generation.in_prefill = False


def describe_model_call(model: Any, /, *args: Any, **kwargs: Any) -> Step | None:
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
    return Step(
        "prefill" if is_prefill else "decode", batch_size, tokens, engine_reports_idle=True, context=context
    )


def step_compiled_call(compiled: Function, model: Any, /, *args: Any, **kwargs: Any) -> Function | None:
    """The probe on `__call__` is inert inside the compiled model, so step around it."""
    if _thread.generation is None:
        return None
    scope = StepScope(
        "transformers", lambda _, kwargs: describe_model_call(model, **kwargs), _compiled_step_fuse
    )
    return wrap_call(compiled, scope)


def notice_idle(has_batch: bool, *args: Any, **kwargs: Any) -> None:
    if not has_batch:
        stepper.idle()


def describe_batch(manager: Any, *args: Any, **kwargs: Any) -> Step:
    layers.add_model(manager.model)
    entries = _batch_entries(manager.batch_processor)
    requests = [_describe_request(entry) for entry in entries]
    context = sum(getattr(entry, "state", entry).position_offset for entry in entries)
    kinds = {is_prefill for is_prefill, _ in requests}
    stage = "mixed" if len(kinds) > 1 else "prefill" if True in kinds else "decode"
    tokens = sum(length for _, length in requests)
    return Step(stage, len(requests), tokens, is_real=tokens > 0, engine_reports_idle=True, context=context)


def _batch_entries(processor: Any) -> Any:
    holder = getattr(processor, "inputs_and_outputs", processor)
    if hasattr(holder, "io_pairs"):  # asynchronous batching alternates between two sets of buffers
        holder = holder.io_pairs[holder.current_pair].host_io
    return holder.requests_in_batch


def _describe_request(entry: Any) -> tuple[bool, int]:
    """Whether it is in prefill, and its tokens in this batch."""
    state = getattr(entry, "state", entry)
    if not hasattr(state, "initial_tokens"):
        return state.status.name.startswith("PREFILLING"), len(state.prompt_ids)
    # From 5.0 the status already says DECODING during a prompt's last chunk.
    length = entry.query_length if hasattr(entry, "query_length") else len(state.tokens_to_process)
    return state.position_offset - length < len(state.initial_tokens), length
