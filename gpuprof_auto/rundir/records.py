"""What a process says about itself in its journal, one JSON line a record, as it happens."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from gpuprof_auto.rundir.names import Rank

Details = dict[str, str | int | bool]


@dataclass(frozen=True)
class StepRecord:
    number: int
    stage: str
    batch_size: int | None
    tokens: int | None


@dataclass(frozen=True)
class ProcessStarted:
    host: str
    pid: int
    python: str
    why_not_native: str | None = None
    parent_pid: int | None = None
    unix_time_ns: int | None = None


@dataclass(frozen=True)
class TimeSpent:
    """Before the first step."""

    what: str
    unix_time_ns: int
    duration_ns: int
    packages_ns: dict[str, int] = field(default_factory=dict)  # without the other packages that each imports
    importing: str | None = None  # the package whose import goes on


@dataclass(frozen=True)
class FirstStep:
    unix_time_ns: int


@dataclass(frozen=True)
class DeviceFound:
    uuid: str  # as torch spells it
    is_amd: bool


@dataclass(frozen=True)
class EngineFound:
    name: str
    version: str | None


@dataclass(frozen=True)
class EngineSettings:
    values: dict[str, str]


@dataclass(frozen=True)
class ProbeAttached:
    engine: str | None
    name: str
    at: str


@dataclass(frozen=True)
class ProbeMissing:
    engine: str | None
    name: str
    reason: str


@dataclass(frozen=True)
class LayersNamed:
    """The first parts of the paths that --layers gives to spans, which tell those from the program's own."""

    heads: tuple[str, ...]


@dataclass(frozen=True)
class ModelFound:
    config: dict[str, Any]  # its sizes, and the names of its architecture and quantization
    dtype: str
    weight_dtype: str  # that most of its layers' bytes have
    cache_dtype: str | None
    layer_bytes: int  # in this process, without the experts
    expert_bytes: int
    device: str | None


@dataclass(frozen=True)
class GraphsRecorded:
    number: int
    rank: int


@dataclass(frozen=True)
class Warned:
    name: str
    message: str


@dataclass(frozen=True)
class WorkerReady:
    """The process runs steps, or is about to. A later record replaces an earlier one."""

    rank: Rank
    step_source: str
    stages_inferred: bool
    torch: str | None


@dataclass(frozen=True)
class WindowsArmed:
    """A process numbers its windows from 0, in the order of these records."""

    request: str | None  # the id of an order to capture; None for those that the run began with
    windows: tuple[str, ...]
    merge: bool


@dataclass(frozen=True)
class WindowClosed:
    """It will make no further capture, though it has repeats left."""

    window: int
    reason: str


@dataclass(frozen=True)
class RequestDeclined:
    """An order to capture. Format 1 fixed these names."""

    request: str
    reason: str
    is_late: bool


@dataclass(frozen=True)
class CaptureStarted:
    """Replaces an earlier capture of the same key, pieces and all."""

    key: str
    window: int
    capture_id: str
    prefix: str | None
    stage: str
    steps_wanted: int
    unix_time_ns: int | None = None


@dataclass(frozen=True)
class PieceWritten:
    capture: str
    number: int
    steps: tuple[StepRecord, ...]
    pause_ns: int
    activities: tuple[str, ...]  # those really recorded
    began_ns: int  # on CLOCK_MONOTONIC, as RPD's rows are
    ended_ns: int


@dataclass(frozen=True)
class CaptureEnded:
    key: str
    shortfall: str | None  # why it holds fewer steps than asked for


@dataclass(frozen=True)
class PhaseBegan:
    number: int
    name: str
    unix_time_ns: int
    free_bytes: int | None  # of the device, once the process uses one
    details: Details


@dataclass(frozen=True)
class PhaseEnded:
    number: int
    duration_ns: int
    free_bytes: int | None


@dataclass(frozen=True)
class PreflightMeasured:
    rank: int
    world_size: int
    host: str
    device: str | None = None
    uuid: str | None = None
    rates: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by test and size, one a round
    clocks_mhz: dict[str, int] = field(default_factory=dict)
    throttle_reasons: list[str] = field(default_factory=list)
    error: str | None = None


Record = (
    ProcessStarted
    | TimeSpent
    | FirstStep
    | DeviceFound
    | EngineFound
    | EngineSettings
    | ProbeAttached
    | ProbeMissing
    | LayersNamed
    | ModelFound
    | GraphsRecorded
    | Warned
    | WorkerReady
    | CaptureStarted
    | PieceWritten
    | CaptureEnded
    | PhaseBegan
    | PhaseEnded
    | WindowsArmed
    | WindowClosed
    | RequestDeclined
    | PreflightMeasured
)


def encode(record: Record) -> bytes:
    return json.dumps({"record": type(record).__name__, **asdict(record)}).encode() + b"\n"
