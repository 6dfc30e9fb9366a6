"""One merged trace for each capture that several ranks made."""

from collections import defaultdict
from collections.abc import Iterator

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.runs.manifest import CaptureOutcome, MergeOutcome
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import TRACE_SUFFIX, Rank, merged_name
from gpuprof_auto.rundir.records import WorkerReady
from gpuprof_auto.settings.options import Settings


def merge_captures(
    run: RunDirectory,
    settings: Settings,
    processes: list[Process],
    captures: list[CaptureOutcome],
    earlier: list[MergeOutcome],
    ended: bool,
) -> list[MergeOutcome]:
    """Each role has its own, since each numbers its ranks from 0."""
    workers = [(process, worker.rank) for process in processes if (worker := process.last(WorkerReady))]
    outcomes = [outcome for outcome in earlier if outcome.file]
    done = {tuple(outcome.sources) for outcome in outcomes}
    for role in dict.fromkeys(rank.role for _, rank in workers):
        its_workers = [(process, rank) for process, rank in workers if rank.role == role]
        its_captures = [capture for capture in captures if (capture.role or None) == role]
        for name, files, missing in _due_merges(settings, its_workers, its_captures, ended):
            if tuple(sources := [files[rank] for rank in sorted(files)]) not in done:
                outcomes.append(_merge(run, name, sources, sorted(files), sorted(missing)))
    return outcomes


def _due_merges(
    settings: Settings, workers: list[tuple[Process, Rank]], captures: list[CaptureOutcome], ended: bool
) -> Iterator[tuple[str, dict[int, str], set[int]]]:
    """While the run goes on, a capture waits for every live rank that may still write it."""
    world = range(max((rank.world_size for _, rank in workers), default=0))
    expected: defaultdict[str | None, set[int]] = defaultdict(set)
    expected[None] = {rank for rank in world if settings.ranks is None or rank in settings.ranks}
    awaited: defaultdict[str | None, set[int]] = defaultdict(set)
    awaited[None] = expected[None] - {rank.number for _, rank in workers}
    unmerged = set()
    for process, rank in workers:
        for window in process.windows():
            expected[window.order_id].add(rank.number)
            if not window.merge:
                unmerged.add(window.order_id)
            if window.is_open and not process.had_ended:
                awaited[window.order_id].add(rank.number)

    for (name, order_id), files in _files_by_merge(captures).items():
        missing = expected[order_id] - files.keys()
        is_due = order_id not in unmerged and (ended or not missing & awaited[order_id])
        if is_due and len(files) > 1:
            yield name, files, missing


def _files_by_merge(captures: list[CaptureOutcome]) -> dict[tuple[str, str | None], dict[int, str]]:
    """Each rank's file, by the merged file's name and the order."""
    by_merge: defaultdict[tuple[str, str | None], dict[int, str]] = defaultdict(dict)
    for capture in captures:
        if capture.file and capture.id and capture.stage and capture.rank is not None:
            traces = [file for file in (capture.file, *capture.other_files) if file.endswith(TRACE_SUFFIX)]
            # RPD's trace, where it lies beside torch's, is on another clock.
            prefixes = (capture.prefix, "-".join(filter(None, ["rpd", capture.prefix])))
            for file, prefix in zip(traces, prefixes, strict=False):
                name = merged_name(prefix, capture.id, capture.stage, capture.role or None)
                by_merge[name, capture.request][capture.rank] = file
    return by_merge


def _merge(
    run: RunDirectory, name: str, sources: list[str], ranks: list[int], missing: list[int]
) -> MergeOutcome:
    from gpuprof_auto.outside.merge.merge import merge  # loads Arrow, which most runs can do without

    stem, attempt = name.removesuffix(TRACE_SUFFIX), 1
    while (run.path / name).exists():  # an earlier finish had fewer ranks
        name = f"{stem}.{(attempt := attempt + 1)}{TRACE_SUFFIX}"
    try:
        notes = merge([run.path / source for source in sources], run.path / name).notes
    except (InputError, OSError) as error:
        return MergeOutcome(None, sources, ranks, missing, [f"could not write {name}: {error}"])
    return MergeOutcome(name, sources, ranks, missing, notes)
