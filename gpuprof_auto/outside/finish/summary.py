"""The few lines that a run ends with."""

from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from gpuprof_auto.outside.runs.manifest import CaptureOutcome, Manifest
from gpuprof_auto.outside.words import as_ranges, counted, in_time, listed, name_of_records, name_ranks
from gpuprof_auto.rundir.layout import RunDirectory

_MOST_LINES = 20  # of one kind
_NO_PYTHON = (
    "nothing was profiled: no Python process loaded gpuprof. It has to be installed in the program's own"
    " environment, and the program must keep PYTHONPATH and not run under python -I, -E or -S."
    " If it was left running in the background, then once it ends: "
)
_NO_STEPS = (
    "no steps were found: no known engine ran a batch and no torch module was called."
    " Name your loop's step with --step-function MODULE:NAME"
)


def summarize(run: RunDirectory, manifest: Manifest) -> list[str]:
    if not run.bootstrap_marker.exists() and not run.process_folders():
        return [_NO_PYTHON + run.command("finish")]
    if not manifest.ranks and (nested := [w.message for w in manifest.warnings if w.name == "nested-run"]):
        return nested
    lines = [
        *_engines(manifest),
        *_preflight(manifest),
        *_latest(_phases(manifest)),
        *_latest(_steps(manifest)),
        *_latest(_overwritten(manifest)),
        *_captures(manifest),
        *_nsys(run, manifest),
    ]
    if manifest.why_not_native:
        risk = "is slower, and crashes the program if a step log is cut short"
        lines.append(f"the pure-Python core ran, which {risk}: {manifest.why_not_native}")
    repeated = ("probe-missing", "capture-failed")
    lines += _latest(
        f"warning: {warning.message} [{warning.name}]"
        for warning in manifest.warnings
        if warning.name not in repeated or not (manifest.probes.missing or manifest.captures)
    )
    return [f"summary of {run.path}", *(f"  {line}" for line in lines)]


def describe_order(manifest: Manifest, order_id: str) -> tuple[list[str], list[str], bool]:
    """What became of an order: lines to show, its files, and whether it got all that it asked for."""
    captures = [capture for capture in manifest.captures if capture.request == order_id]
    files = [file for capture in captures for file in (capture.file, *capture.other_files) if file]
    merges = [merged for merged in manifest.merges if set(merged.sources) <= set(files)]
    own = msgspec.structs.replace(manifest, captures=captures, merges=merges, timeline=None)
    lines = list(_captures(own)) if captures else ["nothing has been written yet"]
    steps_of = {
        c.rank: [step.number for o in captures if o.rank == c.rank for step in o.steps] for c in captures
    }
    if len(set(map(tuple, steps_of.values()))) > 1:
        lines.append("the ranks captured different steps")
    is_whole = bool(captures) and all(capture.status == "complete" for capture in captures)
    return lines, files + [merged.file for merged in merges if merged.file], is_whole


def describe_news(manifest: Manifest) -> Iterator[str]:
    """What is worth saying while the program runs."""
    if manifest.preflight and not manifest.preflight.missing_ranks:
        yield from _preflight(manifest)
    yield from (f"wrote {line}" for line in _files(manifest))


def _latest(lines: Iterable[str]) -> list[str]:
    every = list(lines)
    more = [f"({len(every) - _MOST_LINES:,} more lines like the next are left out; run.json has all)"]
    return more + every[-_MOST_LINES:] if len(every) > _MOST_LINES else every


def _preflight(manifest: Manifest) -> Iterator[str]:
    if manifest.preflight:
        yield from (f"preflight: {sentence}" for sentence in manifest.preflight.sentences())


def _files(manifest: Manifest) -> Iterator[str]:
    captures = (one for one in manifest.captures if (one.file or one.other_files) and not one.is_deleted)
    yield from map(_describe_capture, captures)
    for merged in manifest.merges:
        if merged.file:
            missing = [f"missing rank {as_ranges(merged.missing_ranks)}"] if merged.missing_ranks else []
            yield "; ".join([f"{merged.file}: ranks {as_ranges(merged.ranks)}", *missing, *merged.notes])


def _describe_capture(capture: CaptureOutcome) -> str:
    stages = " + ".join(
        f"{count} {stage}" for stage, count in Counter(s.stage for s in capture.steps).items()
    )
    files = ", ".join(filter(None, [capture.file, *capture.other_files]))
    breaks = f" with {counted(capture.pieces - 1, 'break')} in the recording" if capture.pieces > 1 else ""
    return (
        f"{files or capture.window}: {stages} {'step' if len(capture.steps) == 1 else 'steps'}"
        f" ({as_ranges(step.number for step in capture.steps)}){breaks},"
        f" paused the program for {in_time(capture.pause_ms * 1e6)}"
    ) + "".join(f"; {repair}" for repair in capture.repairs)


def _engines(manifest: Manifest) -> Iterator[str]:
    probes = manifest.probes
    # SGLang imports Transformers, for one, without running its loops.
    stepping = [name for name in manifest.engines if any(w.step_source == name for w in manifest.ranks)]
    for engine in [*(stepping or manifest.engines), None]:
        attached = sum(probe.engine == engine for probe in probes.attached)
        missing = [probe for probe in probes.missing if probe.engine == engine]
        if engine or attached or missing:
            title = f"{engine} {manifest.engines[engine] or '(version unknown)'}" if engine else "your code"
            yield f"{title}: {counted(attached, 'probe')} attached, {len(missing)} missing"
            yield from (f"  missing {probe.name}: {probe.reason}" for probe in missing)
    if not probes.attached and not manifest.ranks:
        yield "nothing attached: the program imported no known engine, and no --span or --probes target"


def _steps(manifest: Manifest) -> Iterator[str]:
    if not manifest.ranks:
        yield _NO_STEPS
    lone_workers = Counter(worker.role for worker in manifest.ranks if worker.world_size == 1)
    alike: dict[tuple[str, str], list[int]] = {}
    for worker in manifest.ranks:
        counts = ", ".join(f"{count} {stage}" for stage, count in worker.steps.items()) or "none"
        source = (
            "" if worker.step_source in manifest.engines else f"; a step is a call of {worker.step_source}"
        )
        inferred = "; stages inferred from the length of input_ids" if worker.stages_inferred else ""
        shares_its_rank = worker.world_size == 1 and lone_workers[worker.role] > 1
        who = f" of pid {worker.pid}" if shares_its_rank else ""
        alike.setdefault((who, counts + source + inferred), []).append(worker.rank)
    for (who, text), ranks in alike.items():
        yield f"steps{who or _on_ranks(ranks, manifest)}: {text}"


def _overwritten(manifest: Manifest) -> Iterator[str]:
    alike: dict[str, list[int]] = {}
    for log in manifest.overwritten:
        begins = (
            f", and it now begins at step {log.first_step:,}"
            if "steps" in log.kinds and log.first_step
            else ""
        )
        kinds = listed(map(name_of_records, log.kinds))
        text = f"its oldest {kinds} are overwritten{begins}"
        alike.setdefault(text, []).extend([] if log.rank is None else [log.rank])
    for text, ranks in alike.items():
        yield f"the step log is full{_on_ranks(ranks, manifest)}: {text}; --step-log-size keeps more"


def _captures(manifest: Manifest) -> Iterator[str]:
    yield from _latest(_files(manifest))
    if deleted := sum(bool(capture.is_deleted) for capture in manifest.captures):
        yield f"--keep-disk has deleted {counted(deleted, 'older trace')}"
    for_other_tools = [c for c in manifest.captures if c.activities == ["CUDA_PROFILER"]]
    yield from _latest(
        f"rank {capture.rank} marked {_describe_capture(capture)}" for capture in for_other_tools
    )
    yield from _latest(note for merged in manifest.merges if not merged.file for note in merged.notes)
    troubles: dict[tuple[str, str | None], list[int | None]] = {}
    for capture in manifest.captures:
        verbs = {"short": "got too few steps", "failed": "failed", "never_fired": "never started"}
        if capture.status in verbs:
            troubles.setdefault((f"{capture.window} {verbs[capture.status]}", capture.reason), []).append(
                capture.rank
            )
    yield from _latest(
        f"{what}{_on_ranks([rank for rank in ranks if rank is not None], manifest)}: {reason}"
        for (what, reason), ranks in troubles.items()
    )
    if manifest.timeline and manifest.timeline_since:
        yield (
            f"{manifest.timeline}: every step and span since {manifest.timeline_since[:19].replace('T', ' ')}"
        )
    elif manifest.timeline:
        yield f"{manifest.timeline}: every step and span that the step logs hold"
    if manifest.timeline or any(capture.file for capture in manifest.captures):
        yield "open a trace at https://ui.perfetto.dev"
    if any("MEM" in capture.activities for capture in manifest.captures):
        yield "open a snapshot at https://pytorch.org/memory_viz"
    if not manifest.captures and not manifest.nsys_reports:
        yield "no capture was asked for: for kernels and operators, add --capture prefill:2,decode:5"


def _phases(manifest: Manifest) -> Iterator[str]:
    """For each phase, the rank that spent longest in it."""
    totals: dict[str, dict[int | None, tuple[float, int]]] = {}
    for phase in manifest.phases:
        if phase.duration_ms is None:
            where = _on_ranks([] if phase.rank is None else [phase.rank], manifest)
            yield f"{phase.name} began at {phase.started}{where} and never ended"
        else:
            duration_ms, freed_bytes = totals.setdefault(phase.name, {}).get(phase.rank, (0, 0))
            totals[phase.name][phase.rank] = (
                duration_ms + phase.duration_ms,
                freed_bytes + (phase.freed_bytes or 0),
            )
    by_group: dict[str, list[str]] = {}
    for name, by_rank in totals.items():
        duration_ms, freed_bytes = max(by_rank.values())
        memory = f" ({'freed' if freed_bytes > 0 else 'took'} {abs(freed_bytes) / 1e9:.1f} GB)"
        group, _, part = name.rpartition(".")
        by_group.setdefault(group, []).append(
            f"{part} {duration_ms / 1000:.1f} s" + (memory if freed_bytes else "")
        )
    yield from (f"{group or 'phases'}: {', '.join(parts)}" for group, parts in by_group.items())


def _nsys(run: RunDirectory, manifest: Manifest) -> Iterator[str]:
    if manifest.nsys_reports:
        first, rest = manifest.nsys_reports[:2], manifest.nsys_reports[2:]
        yield f"Nsight Systems wrote {', '.join(first)}" + (f" and {len(rest)} more" if rest else "")
        is_scrubbed = not any(".sqlite" in warning.message for warning in manifest.warnings)
        of_export = "; the .sqlite does not" if is_scrubbed else ""
        yield f"an .nsys-rep may hold the program's arguments and environment{of_export}"
    elif run.nsys_log.exists():
        yield f"Nsight Systems wrote no report: see {run.nsys_log}"


def _on_ranks(ranks: list[int], manifest: Manifest) -> str:
    if not ranks or len(manifest.ranks) < 2:
        return ""
    return f" on {name_ranks(ranks)}"
