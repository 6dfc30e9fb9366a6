"""Finding the steps of a trace, by our labels, SGLang's, vLLM's or torch's."""

import re
from typing import NamedTuple

import numpy as np

from gpuprof_auto.engines.sglang import STAGE_OF_MODE
from gpuprof_auto.outside.evidence.process_events import ProcessEvents
from gpuprof_auto.outside.evidence.steps import DECODE, MIXED, OTHER, PREFILL, UNKNOWN
from gpuprof_auto.outside.traces.columns import Column, map_rows
from gpuprof_auto.outside.traces.model import ANNOTATION, Events, Trace
from gpuprof_auto.settings.windows import STAGES

_COUNT = r"(\d{1,15})"
_PART = rf"{_COUNT}(?:\((?:sq)?{_COUNT}(?:sk{_COUNT}(?:sqsq{_COUNT}sqsk{_COUNT})?)?[^)]*\))?"
_VLLM = re.compile(rf"execute_(?:\d+_)?context_{_PART}_generation_{_PART}")
_OLDER_VLLM = re.compile(rf"execute_new_{_COUNT}_cached_{_COUNT}")
_SGLANG = re.compile(r"step\[(\w+)([^]]*)")
_SIZE = re.compile(rf"(\w+)={_COUNT}\b")
_BATCH = re.compile(r"scheduler\.run_batch$")
_VLLM_SCOPE = re.compile(r"(gpu_model_runner: p|P)reprocess$")
_TORCH = re.compile(r"ProfilerStep#\d+$")
_LABELS = (_VLLM, _OLDER_VLLM, _SGLANG, _BATCH, _VLLM_SCOPE, _TORCH)  # the most telling first
_EMPTY = -1
_STAGE_CODES = {mode: STAGES.index(stage) if stage else _EMPTY for mode, stage in STAGE_OF_MODE.items()}


class StepLabels(NamedTuple):
    start_ns: Column
    end_ns: Column
    track: Column
    stage: Column
    batch_size: Column
    tokens: Column
    context: Column
    pairs: Column  # of a query and a key


def is_step_label(name: str) -> bool:
    return any(label.match(name) for label in _LABELS if label not in (_BATCH, _VLLM_SCOPE))


def stage_of_capture(capture: str) -> int:
    """SGLang ends the name of a trace with its stage."""
    stage = _STAGE_CODES.get(capture.rpartition("-")[2], OTHER)
    return OTHER if stage == _EMPTY else stage


def steps_of(trace: Trace, process: ProcessEvents, default_stage: int = OTHER) -> StepLabels | None:
    annotations = trace.events[trace.slices_of(ANNOTATION) & process.on_host]
    return find_steps(annotations, trace.names.all, default_stage)


def find_steps(annotations: Events, names: list[str], default_stage: int) -> StepLabels | None:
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
    goes_on = (batch[1:] == batch[:-1]) & (found.end_ns <= batch_end_ns)[1:]
    if not len(batches):
        is_draft = map_rows(lambda code: names[code].startswith("step[DRAFT"), found.name) > 0
        goes_on = is_draft[:-1] & (described[0, 1:] == DECODE)
    first = np.flatnonzero(~np.r_[False, goes_on])
    end_ns = np.maximum.reduceat(found.end_ns, first)
    return StepLabels(found.start_ns[first], end_ns, found.track[first], *described[:, first])


def _outermost(events: Events) -> Events:
    events = events[np.lexsort((-events.duration_ns, events.start_ns))]
    reach_ns = np.r_[np.iinfo(np.int64).min, np.maximum.accumulate(events.end_ns)][:-1]
    return events[events.end_ns > reach_ns]


def _describe(label: str, default_stage: int) -> tuple[int, int, int, int, int]:
    """Stage, batch size, tokens, context and pairs."""
    if match := _VLLM.match(label):
        prompts, decodes = (tuple(int(count or 0) for count in match.groups()[at : at + 5]) for at in (0, 5))
        tokens = prompts[1] + (decodes[1] or decodes[0]) if prompts[1] or not prompts[0] else UNKNOWN
        context, pairs = prompts[2] + decodes[2], prompts[4] - prompts[3] // 2 + decodes[4]
        return (
            _stage_of(prompts[0], decodes[0]),
            prompts[0] + decodes[0],
            tokens,
            context or UNKNOWN,
            pairs or UNKNOWN,
        )
    if match := _OLDER_VLLM.match(label):
        new, running = map(int, match.groups())
        return _stage_of(new, running), new + running, UNKNOWN if new else running, UNKNOWN, UNKNOWN
    if match := _SGLANG.match(label):
        return _describe_sglangs(match[1], {key: int(size) for key, size in _SIZE.findall(match[2])})
    return default_stage, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN


def _stage_of(prompts: int, decodes: int) -> int:
    return (MIXED if decodes else PREFILL) if prompts else DECODE if decodes else _EMPTY


def _describe_sglangs(mode: str, sizes: dict[str, int]) -> tuple[int, int, int, int, int]:
    if mode == "IDLE":  # a rank without requests, which joins its peers' collectives
        return OTHER, 0, 0, 0, 0
    is_speculative = "VERIFY" in mode or "DRAFT" in mode
    stage = _STAGE_CODES.get(mode, DECODE if is_speculative else OTHER)
    batch_size = sizes.get("raw_bs", sizes.get("bs", UNKNOWN))
    if is_speculative:  # no label says how many drafts were accepted
        return stage, batch_size, UNKNOWN, UNKNOWN, UNKNOWN
    queries, context, pairs = (
        sizes.get(f"c_{key}", 0) + sizes.get(f"g_{key}", 0) for key in ("sq", "sk", "sqsk")
    )
    tokens = sizes.get("toks", queries or (batch_size if mode == "DECODE" else UNKNOWN))
    return stage, batch_size, tokens, context or UNKNOWN, pairs - sizes.get("c_sqsq", 0) // 2 or UNKNOWN
