"""run.json. The launcher writes how the run began; the rest is rebuilt from the journals."""

import os
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from typing import Annotated, Any, Literal

import msgspec

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import appear_by_rename, create_private, read_file
from gpuprof_auto.outside.hangs.record import Hang
from gpuprof_auto.outside.runs.decoding import UNDECODABLE, has_sound_numbers
from gpuprof_auto.preflight.compare import Preflight
from gpuprof_auto.rundir.layout import FORMAT_VERSION, RunDirectory
from gpuprof_auto.rundir.records import Details, StepRecord, Warned
from gpuprof_auto.settings.options import Settings, load_settings

Role = str | msgspec.UnsetType  # left out for a server that does both prefill and decode


class RankTotals(msgspec.Struct, frozen=True):
    rank: int
    label: str
    world_size: int
    host: str
    pid: int
    step_source: str
    stages_inferred: bool
    steps: dict[str, int]
    tokens: dict[str, int]
    step_time_ms: dict[str, float]
    role: Role = msgspec.UNSET


class ProbeOutcome(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    engine: str | None = None
    at: tuple[str, ...] = ()
    reason: str | None = None


class Probes(msgspec.Struct, frozen=True):
    asked: dict[str, list[str]] = {}  # the user's own, with their locations
    attached: list[ProbeOutcome] = []
    missing: list[ProbeOutcome] = []


class CaptureOutcome(msgspec.Struct, frozen=True):
    window: str
    status: Literal["complete", "short", "failed", "never_fired"]
    rank: int | None = None
    reason: str | None = None
    request: str | None = None
    id: str | None = None
    prefix: str | None = None
    stage: str | None = None
    activities: list[str] = []
    file: str | None = None
    other_files: list[str] = []
    steps: list[StepRecord] = []
    pieces: int = 0
    pause_ms: float = 0.0
    repairs: list[str] = []
    started: Annotated[datetime, msgspec.Meta(tz=True)] | msgspec.UnsetType = msgspec.UNSET
    is_deleted: bool | msgspec.UnsetType = msgspec.UNSET  # by --keep-disk
    role: Role = msgspec.UNSET


class MergeOutcome(msgspec.Struct, frozen=True):
    file: str | None
    sources: list[str]
    ranks: list[int]
    missing_ranks: list[int]
    notes: list[str]


class Phase(msgspec.Struct, frozen=True):
    name: str
    rank: int | None
    started: str
    duration_ms: float | None  # None if it never ended
    free_bytes_before: int | None
    free_bytes_after: int | None
    freed_bytes: int | None  # negative if it took memory
    details: Details


class Overwritten(msgspec.Struct, frozen=True):
    """A step log that has come round."""

    rank: int | None
    kinds: list[str]  # of record
    first_step: int | None


class Manifest(msgspec.Struct, frozen=True):
    format_version: int = FORMAT_VERSION
    command: list[str] | None = None
    started: str | None = None
    exit_status: int | None = None
    settings: dict[str, str] = {}
    versions: dict[str, str] = {}
    engines: dict[str, str | None] = {}
    engine_settings: dict[str, str] = {}
    ranks: list[RankTotals] = []
    hangs: list[Hang] = []
    probes: Probes = Probes()
    captures: list[CaptureOutcome] = []
    merges: list[MergeOutcome] = []
    timeline: str | None = None
    timeline_since: str | None = None  # if it holds only the end of the logs
    overwritten: list[Overwritten] = []
    why_not_native: str | None = None
    nsys_reports: list[str] = []
    phases: list[Phase] = []
    preflight: Preflight | None = None
    warnings: list[Warned] = []

    def recorded_settings(self) -> Settings:
        """Without the probe table, whose file may be gone by now."""
        return load_settings(self.settings | {"GPUPROF_PROBES": ""})

    @classmethod
    def for_new_run(
        cls, settings: Settings, variables: dict[str, str], command: list[str] | None
    ) -> "Manifest":
        from_file = settings.probe_table.probes if settings.probe_table else ()
        asked: dict[str, list[str]] = {}
        for probe in settings.step_functions + settings.spans + from_file:
            asked.setdefault(probe.name, []).extend(map(str, probe.at))
        return cls(
            command=command and [_as_text(argument) for argument in command],
            started=datetime.now().astimezone().isoformat(timespec="milliseconds"),
            settings={name: _as_text(value) for name, value in variables.items()},
            versions={"gpuprof": version("gpuprof-auto")},
            probes=Probes(asked),
        )


def claim_directory(run: RunDirectory, manifest: Manifest) -> bool:
    """Make the folder this run's. False if it already belongs to another."""
    run.create()
    if run.start_lock.exists():  # a plug-in's run has no manifest until it is finished
        return False
    try:
        create_private(run.manifest)
    except FileExistsError:
        return False
    run.manifest.write_bytes(_encode(manifest))
    with suppress(OSError):  # some file systems have no modes
        run.processes.chmod(0o700)  # it may have been there before
    return True


def read_manifest(run: RunDirectory) -> Manifest:
    return salvage_manifest(run)[0]


def salvage_manifest(run: RunDirectory) -> tuple[Manifest, str | None]:
    """With the keys that can be read, and what is wrong with the others. Refuses a folder that is no run."""
    if not os.path.lexists(run.manifest):
        if run.exists():  # the variables were set by hand
            return Manifest(), None
        if os.path.lexists(run.path) and not os.access(run.path, os.R_OK):
            raise InputError(f"cannot read {run.path}: only its owner can read a run")
        raise InputError(f"{run.path} is not a run directory: give the folder that holds run.json")
    try:
        keys = msgspec.json.decode(read_file(run.manifest), type=dict[str, Any])
    except UNDECODABLE as error:
        problem = str(error) if isinstance(error, InputError) else f"{run.manifest} is damaged ({error})"
        if not run.exists():
            raise InputError(f"{problem}, and there is no {run.processes.name}/ to rebuild it from") from None
        return Manifest(), f"{problem}, so the command and settings are unknown"
    if isinstance(found := keys.get("format_version"), int) and found > FORMAT_VERSION:
        raise InputError(f"{run.manifest} has format version {found}: upgrade gpuprof-auto to read it")
    if found is None and not run.exists():
        raise InputError(f"{run.path} is not a run directory: its run.json is another program's")
    sound = {key: value for key, value in keys.items() if _is_sound(key, value)}
    lost = ", ".join(key for key in keys if key not in sound)
    return msgspec.convert(
        sound, Manifest
    ), f"{run.manifest} is damaged: skipped its {lost}" if lost else None


def write_manifest(run: RunDirectory, manifest: Manifest) -> None:
    with appear_by_rename(run.manifest) as temporary:
        temporary.write_bytes(_encode(manifest))


def _is_sound(key: str, value: Any) -> bool:
    try:
        msgspec.convert({key: value}, Manifest).recorded_settings()
        return has_sound_numbers(value)
    except UNDECODABLE:
        return False


def _encode(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"


def _as_text(argument: str) -> str:
    return os.fsencode(argument).decode(errors="replace")
