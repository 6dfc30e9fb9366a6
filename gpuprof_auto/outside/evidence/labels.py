"""Finding the steps of a trace, by our labels, SGLang's, vLLM's or torch's."""

import re
from typing import NamedTuple

import numpy as np

from gpuprof_auto.engines.sglang import STAGE_OF_MODE
from gpuprof_auto.outside.evidence.steps import DECODE, MIXED, OTHER, PREFILL, UNKNOWN
from gpuprof_auto.outside.traces.columns import Column, map_rows
from gpuprof_auto.outside.traces.model import Events
from gpuprof_auto.settings.windows import STAGES

_COUNT = r"(\d{1,12})"
_PART = rf"{_COUNT}\((?:sq)?{_COUNT}(?:sk{_COUNT})?[^)]*\)"
_VLLM = re.compile(rf"execute_(?:\d+_)?context_{_PART}_generation_{_PART}")
_SGLANG = re.compile(rf"step\[(\w+)(?: bs={_COUNT})?(?: toks={_COUNT})?")
_BATCH = re.compile(r"scheduler\.run_batch$")
_TORCH = re.compile(r"ProfilerStep#\d+$")
_LABELS = (_VLLM, _SGLANG, _BATCH, _TORCH)  # the most telling first
_EMPTY = -1
_STAGE_CODES = {mode: STAGES.index(stage) if stage else _EMPTY for mode, stage in STAGE_OF_MODE.items()}


class Labelled(NamedTuple):
    start_ns: Column
    end_ns: Column
    track: Column
    stage: Column
    batch_size: Column
    tokens: Column
    context: Column


def is_step_label(name: str) -> bool:
    return any(label.match(name) for label in _LABELS if label is not _BATCH)


def stage_of_capture(capture: str) -> int:
    """SGLang ends the name of a trace with its stage."""
    stage = _STAGE_CODES.get(capture.rpartition("-")[2], OTHER)
    return OTHER if stage == _EMPTY else stage


def find_steps(annotations: Events, names: list[str], default_stage: int) -> Labelled | None:
    used = np.unique(annotations.name).tolist()

    def matching(label: re.Pattern[str]) -> Events:
        return _outermost(annotations[np.isin(annotations.name, [c for c in used if label.match(names[c])])])

    found = next((events for label in _LABELS if len(events := matching(label))), None)
    if found is None:
        return None
    described = map_rows(lambda code: _describe(names[code], default_stage), found.name)
    is_real = described[0] != _EMPTY
    found, described = found[is_real], described[:, is_real]
    if not len(found):
        return None
    # A speculative step has a label for each forward.
    batches = matching(_BATCH)
    batch = np.searchsorted(batches.start_ns, found.start_ns, "right") - 1
    batch_end_ns = np.r_[batches.end_ns, np.iinfo(np.int64).min][batch]
    first = np.flatnonzero(~np.r_[False, (batch[1:] == batch[:-1]) & (found.end_ns <= batch_end_ns)[1:]])
    end_ns = np.maximum.reduceat(found.end_ns, first)
    return Labelled(found.start_ns[first], end_ns, found.track[first], *described[:, first])


def _outermost(events: Events) -> Events:
    events = events[np.lexsort((-events.duration_ns, events.start_ns))]
    reach_ns = np.r_[np.iinfo(np.int64).min, np.maximum.accumulate(events.end_ns)][:-1]
    return events[events.end_ns > reach_ns]


def _describe(label: str, default_stage: int) -> tuple[int, int, int, int]:
    """Stage, batch size, tokens and context."""
    if match := _VLLM.match(label):
        prompts, prompt_tokens, prompt_context, decodes, new_tokens, context = (
            int(count or 0) for count in match.groups()
        )
        stage = (MIXED if decodes else PREFILL) if prompts else DECODE if decodes else _EMPTY
        return stage, prompts + decodes, prompt_tokens + new_tokens, prompt_context + context or UNKNOWN
    if match := _SGLANG.match(label):
        mode, batch_size = match[1], int(match[2] or UNKNOWN)
        if mode == "IDLE":  # a rank without requests, which joins its peers' collectives
            return OTHER, 0, 0, 0
        is_speculative = "VERIFY" in mode or "DRAFT" in mode
        stage = _STAGE_CODES.get(mode, DECODE if is_speculative else OTHER)
        return stage, batch_size, int(match[3] or (batch_size if mode == "DECODE" else UNKNOWN)), UNKNOWN
    return default_stage, UNKNOWN, UNKNOWN, UNKNOWN
