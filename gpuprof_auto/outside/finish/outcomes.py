"""What became of each window on each rank, and why."""

from collections.abc import Iterator, Mapping

import msgspec
from msgspec.structs import replace

from gpuprof_auto.outside.finish.publish import Published
from gpuprof_auto.outside.runs.manifest import CaptureOutcome
from gpuprof_auto.outside.runs.processes import ArmedWindow, Process, RecordedCapture
from gpuprof_auto.outside.words import counted, moment
from gpuprof_auto.rundir.records import Warned, WorkerReady
from gpuprof_auto.rundir.tally import StageTotals
from gpuprof_auto.settings.windows import Window


def capture_outcomes(process: Process, published: list[Published], ended: bool) -> Iterator[CaptureOutcome]:
    """While the run goes on, only the captures that have ended."""
    worker = process.last(WorkerReady)
    if worker is None:
        return
    own = [entry for entry in published if entry.process == process.folder.path.name]
    ended = ended or process.had_ended
    for armed in process.windows():
        blank = CaptureOutcome(
            str(armed.window), "failed", worker.rank.number, stage=armed.window.stage, request=armed.order_id
        )
        for capture in armed.captures:
            if capture.ended or ended:
                yield from _outcomes_of(process, armed, capture, own, blank)
        if (ended or armed.closed_because) and (left := armed.window.repeat - len(armed.captures)):
            reason = _why_no_more(process, armed)
            if armed.captures:
                reason = f"{left} of its {armed.window.repeat} repeats were left when {reason}"
            yield replace(blank, status="never_fired", reason=reason)


def _outcomes_of(
    process: Process,
    armed: ArmedWindow,
    capture: RecordedCapture,
    published: list[Published],
    blank: CaptureOutcome,
) -> Iterator[CaptureOutcome]:
    window = armed.window
    if capture.ended:
        shortfall = capture.ended.shortfall
    elif (
        process.folder.recording_marker.exists() and sum(len(p.steps) for p in capture.pieces) < window.steps
    ):
        shortfall = "the process ended abruptly, or is still running, with steps recorded but not yet written"
    else:
        shortfall = _why_no_more(process, armed)
    if not capture.pieces:
        yield replace(blank, reason=shortfall, id=capture.started.capture_id)
    for entry in published:
        if pieces := [piece for piece in capture.pieces if piece.number in entry.pieces]:
            steps = [step for piece in pieces for step in piece.steps]
            is_short = len(steps) < window.steps
            yield replace(
                blank,
                status="failed" if entry.problem else "short" if is_short else "complete",
                reason=entry.problem or ((shortfall or "the rest is in another file") if is_short else None),
                id=entry.capture_id,
                prefix=capture.started.prefix,
                file=entry.file,
                other_files=entry.other_files,
                activities=list(pieces[0].activities),
                steps=steps,
                pieces=len(pieces),
                pause_ms=round(sum(piece.pause_ns for piece in pieces) / 1e6, 3),
                repairs=entry.repairs,
                started=moment(ns) if (ns := capture.started.unix_time_ns) else msgspec.UNSET,
            )


def _why_no_more(process: Process, armed: ArmedWindow) -> str:
    window = armed.window
    if armed.closed_because:
        return armed.closed_because
    if unmet := unmet_condition(window, process.totals()):
        return unmet
    if any(warning.name == "other-profiler" for warning in process.every(Warned)):
        return "another torch profiler was running"
    if window.slower and all(capture.ended for capture in armed.captures):
        return f"no {'further ' if armed.captures else ''}step took {window.slower} times its expected time"
    return _ran_out(window, process.totals())


def unmet_condition(window: Window, totals: Mapping[str, StageTotals]) -> str | None:
    """A condition of the window that no step met."""
    if not totals:
        return "no step ran (warm-up and health checks do not count)"
    matching = _matching(window, totals)
    stage = "" if window.stage == "any" else f"{window.stage} "
    if not matching:
        advice = ": use --capture any:5" if set(totals) == {"other"} else ""
        return f"no {stage}step ran, only {' and '.join(totals)} ones{advice}"
    if (largest := max(total.largest_batch for total in matching)) < window.min_batch:
        return f"the largest {stage}batch was {largest}" if largest else "the steps have no known batch size"
    if (most := max(total.most_tokens for total in matching)) < window.min_tokens:
        return f"the largest {stage}step had {most} tokens" if most else "the steps have no known token count"
    if (steps := sum(total.steps for total in totals.values())) < window.start_step:
        return f"the last step was number {steps}"
    return None


def _ran_out(window: Window, totals: Mapping[str, StageTotals]) -> str:
    steps = sum(total.steps for total in _matching(window, totals))
    stage = "" if window.stage == "any" else f"{window.stage} "
    return f"the run ended after {counted(steps, f'{stage}step')}, with no more for this window"


def _matching(window: Window, totals: Mapping[str, StageTotals]) -> list[StageTotals]:
    return [total for stage, total in totals.items() if window.stage in ("any", stage)]
