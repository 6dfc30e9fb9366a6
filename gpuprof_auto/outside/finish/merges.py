"""One merged trace for each capture that several ranks made."""

from collections import defaultdict

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.finish.manifest import CaptureOutcome, MergeOutcome, Worker
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import TRACE_SUFFIX, merged_name
from gpuprof_auto.settings.options import Settings


def merge_captures(
    run: RunDirectory,
    settings: Settings,
    workers: list[Worker],
    captures: list[CaptureOutcome],
    earlier: list[MergeOutcome],
    ended: bool,
) -> list[MergeOutcome]:
    """While the run goes on, a capture waits until all its ranks have written it."""
    world = range(max((worker.world_size for worker in workers), default=0))
    expected = {rank for rank in world if settings.ranks is None or rank in settings.ranks}
    by_name: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for capture in captures:
        if capture.file and capture.id and capture.stage and capture.rank is not None:
            traces = [file for file in (capture.file, *capture.other_files) if file.endswith(TRACE_SUFFIX)]
            # RPD's trace, where it lies beside torch's, is on another clock.
            for file, prefix in zip(
                traces, (settings.prefix, "-".join(filter(None, ["rpd", settings.prefix]))), strict=False
            ):
                by_name[merged_name(prefix, capture.id, capture.stage)][capture.rank] = file
    outcomes = [outcome for outcome in earlier if outcome.file]
    done = {tuple(outcome.sources) for outcome in outcomes}
    for name, files in by_name.items():
        sources, missing = [files[rank] for rank in sorted(files)], sorted(expected - files.keys())
        if len(files) > 1 and tuple(sources) not in done and (ended or not missing):
            outcomes.append(_merge(run, name, sources, sorted(files), missing))
    return outcomes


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
