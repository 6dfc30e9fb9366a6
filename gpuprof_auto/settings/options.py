"""Every setting, with its flag and its variables. A flag only sets its variable."""

import difflib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuprof_auto.errors import InputError
from gpuprof_auto.settings import values
from gpuprof_auto.settings.activities import (
    ACTIVITIES,
    activities_under_nsys,
    is_under_nsys,
    parse_activities,
)
from gpuprof_auto.settings.probe_table import (
    NVTX_GROUPS,
    Probe,
    ProbeTable,
    parse_spans,
    parse_step_functions,
    read_table,
)
from gpuprof_auto.settings.windows import Window, parse_windows

DEFAULT_LAYERS = 4  # model.layers.3.self_attn


@dataclass(frozen=True)
class Settings:
    directory: Path | None = None
    windows: tuple[Window, ...] = ()
    activities: frozenset[str] = frozenset({"CPU", "GPU"})
    light: bool = False
    with_stack: bool = False
    record_shapes: bool = False
    profile_id: str | None = None
    prefix: str | None = None
    ranks: frozenset[int] | None = None
    merge: bool = True
    nvtx: frozenset[str] = frozenset()
    spans: tuple[Probe, ...] = ()
    step_functions: tuple[Probe, ...] = ()
    probe_table: ProbeTable | None = None
    layers: int = 0
    step_log: bool = True
    step_log_bytes: int = 100 << 20
    requests: bool = True
    preflight: bool = False
    preflight_threshold: float = 0.9
    max_disk_bytes: int = 10**10
    keep_disk_bytes: int | None = None
    metrics_file: Path | None = None
    nsys: bool = False  # asked for, or found to be so already
    memory_saver: bool = False
    disable: bool = False
    pure_python: bool = False
    force: bool = False
    record_graphs: bool = False

    def user_tables(self) -> list[ProbeTable]:
        # Step functions first: a --span of the same function is then already there.
        from_flags = ProbeTable(self.step_functions + self.spans)
        return [table for table in (from_flags, self.probe_table) if table and table.probes]


@dataclass(frozen=True)
class Option:
    field: str
    variable: str
    parse: Callable[[str], Any]
    flags: tuple[str, ...] = ()
    metavar: str | None = None  # None for a switch
    help: str = ""
    repeatable: bool = False
    sglang_variable: str | None = None

    @property
    def switch_value(self) -> str:
        return "0" if self.flags[-1].startswith("--no-") else "1"


def _parse_path(text: str) -> Path:
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise InputError("that home directory is unknown") from None


def _parse_nvtx(text: str) -> frozenset[str]:
    groups = values.parse_choices(text, (*NVTX_GROUPS, "all", "none"))
    return frozenset(NVTX_GROUPS) if "all" in groups else groups - {"none"}


def _parse_log_size(text: str) -> int:
    if not 10**6 <= (size := values.parse_size(text)) <= 4 << 30:
        raise InputError("expected a size from 1MB to 4GiB")
    return size


def _parse_kept_size(text: str) -> int:
    if (size := values.parse_size(text)) < 1000 or text.strip().isdecimal():
        raise InputError("expected a size with its unit, such as 10GB")  # a slip here would delete runs
    return size


def _parse_share(text: str) -> float:
    if not re.fullmatch(r"0?\.\d{1,6}|1(\.0*)?", text.strip()) or not float(text):
        raise InputError("expected a number above 0 and up to 1, such as 0.9")
    return float(text)


# fmt: off
OPTIONS = (
    Option("directory", "GPUPROF_DIR", _parse_path, ("-o", "--output"), "DIR",
           "The run directory. Default: a new folder under ./gpuprof-runs."),
    Option("windows", "GPUPROF_CAPTURE", parse_windows, ("--capture",), "WINDOWS",
           "What to capture: STAGE:STEPS[:KEY=VALUE]..., such as prefill:2,decode:5.", repeatable=True),
    Option("activities", "GPUPROF_ACTIVITIES", parse_activities,
           ("--activities",), "LIST", f"What to record, of {', '.join(ACTIVITIES)}. Default: CPU,GPU."),
    Option("light", "GPUPROF_LIGHT", values.parse_bool, ("--light",),
           help="Capture spans and kernels, without operators."),
    Option("with_stack", "GPUPROF_WITH_STACK", values.parse_bool, ("--with-stack",),
           help="Capture Python stacks.", sglang_variable="SGLANG_PROFILE_WITH_STACK"),
    Option("record_shapes", "GPUPROF_RECORD_SHAPES", values.parse_bool, ("--record-shapes",),
           help="Capture the shapes of operators' inputs.", sglang_variable="SGLANG_PROFILE_RECORD_SHAPES"),
    Option("profile_id", "GPUPROF_PROFILE_ID", values.parse_name_part, ("--profile-id",), "ID",
           "The ID in trace names. Default: the start time."),
    Option("prefix", "GPUPROF_PREFIX", values.parse_name_part, ("--prefix",), "TEXT",
           "What trace names begin with."),
    Option("ranks", "GPUPROF_RANKS", values.parse_ranks, ("--ranks",), "LIST",
           "Which ranks capture, such as 0,4-7. Default: all."),
    Option("merge", "GPUPROF_MERGE", values.parse_bool, ("--no-merge",), help="Skip the merge of ranks."),
    Option("nvtx", "GPUPROF_NVTX", _parse_nvtx, ("--nvtx",), "GROUPS",
           f"Emit NVTX ranges for {', '.join(NVTX_GROUPS)} or all.", repeatable=True),
    Option("spans", "GPUPROF_SPANS", parse_spans, ("--span",), "MODULE:NAME",
           "One more function or method to span; __main__ works.", repeatable=True),
    Option("step_functions", "GPUPROF_STEP_FUNCTIONS", parse_step_functions, ("--step-function",),
           "MODULE:NAME[=STAGE]", "A call that is one step of your own loop.", repeatable=True),
    Option("probe_table", "GPUPROF_PROBES", lambda text: read_table(_parse_path(text)), ("--probes",), "FILE",
           "A TOML probe table."),
    Option("layers", "GPUPROF_LAYERS", values.parse_depth, ("--layers",), "DEPTH",
           "Spans for submodules whose path has up to this many parts; model.layers.3.mlp has 4."),
    Option("step_log", "GPUPROF_STEP_LOG", values.parse_bool, ("--no-step-log",),
           help="Switch the step log off."),
    Option("step_log_bytes", "GPUPROF_STEP_LOG_SIZE", _parse_log_size, ("--step-log-size",), "SIZE",
           "The size of each process's step log. Default: 100MiB."),
    Option("requests", "GPUPROF_REQUESTS", values.parse_bool, ("--no-requests",),
           help="Do not follow requests."),
    Option("preflight", "GPUPROF_PREFLIGHT", values.parse_bool, ("--preflight",),
           help="Benchmark every rank once, at start-up.", sglang_variable="SGLANG_DETECT_SLOW_RANK"),
    Option("preflight_threshold", "GPUPROF_PREFLIGHT_THRESHOLD", _parse_share, ("--preflight-threshold",),
           "SHARE", "A rank under this share of the fastest's speed is slow. Default: 0.9."),
    Option("max_disk_bytes", "GPUPROF_MAX_DISK", values.parse_size, ("--max-disk",), "SIZE",
           "Start no capture once the run directory is this large. Default: 10GB."),
    Option("keep_disk_bytes", "GPUPROF_KEEP_DISK", _parse_kept_size, ("--keep-disk",), "SIZE",
           "Delete the oldest runs and captures, to stay under this size."),
    Option("metrics_file", "GPUPROF_METRICS_FILE", _parse_path, ("--metrics-file",), "FILE",
           "Keep Prometheus metrics in this file, for node_exporter's textfile collector."),
    Option("nsys", "GPUPROF_NSYS", values.parse_bool, ("--nsys",), help="Launch under Nsight Systems."),
    Option("memory_saver", "GPUPROF_MEMORY_SAVER", values.parse_bool, ("--memory-saver",),
           help="Preload torch-memory-saver."),
    Option("force", "GPUPROF_FORCE", values.parse_bool, ("--force",),
           help="Capture even on a ROCm version where that is known to hang the server."),
    Option("record_graphs", "GPUPROF_RECORD_GRAPHS", values.parse_bool, ("--record-graphs",),
           help="Trace the engine as it builds its graphs, so that replayed kernels get their operators."),
    Option("disable", "GPUPROF_DISABLE", values.parse_bool),
    Option("pure_python", "GPUPROF_PURE_PYTHON", values.parse_bool),
)
# fmt: on

_LIVE_FIELDS = (
    "activities",
    "light",
    "with_stack",
    "record_shapes",
    "profile_id",
    "prefix",
    "ranks",
    "merge",
    "layers",
    "force",
)
WATCH_OPTIONS = tuple(option for option in OPTIONS if option.field in ("keep_disk_bytes", "metrics_file"))
LIVE_OPTIONS = tuple(option for option in OPTIONS if option.field in _LIVE_FIELDS)

_SGLANG_NVTX_GATES = {
    group: f"SGLANG_ENABLE_NVTX_{group.upper()}" for group in ("scheduler", "forward", "operations")
}


def load_settings(environ: Mapping[str, str]) -> Settings:
    """Read the variables. An empty one counts as unset, and a GPUPROF_ one beats an SGLANG_ one."""
    environ = {name: value for name, value in environ.items() if value.strip()}
    if is_disabled(environ):
        return Settings(disable=True)
    _refuse_misspelt_variables(environ)
    chosen = {}
    for option in OPTIONS:
        for variable in (option.variable, option.sglang_variable):
            if variable in environ:
                chosen[option.field] = parse_setting(variable, environ[variable], option.parse)
                break
    if chosen.get("nsys") or is_under_nsys(environ):
        chosen["activities"] = activities_under_nsys(chosen.get("activities"), bool(chosen.get("nsys")))
        chosen["nsys"] = True
        chosen.setdefault("nvtx", frozenset(NVTX_GROUPS) - {"layers"})
    if "layers" in values.split_list(environ.get("GPUPROF_NVTX", "").lower()):
        chosen.setdefault("layers", DEFAULT_LAYERS)
    if "keep_disk_bytes" in chosen:
        chosen.setdefault("max_disk_bytes", max(Settings.max_disk_bytes, 2 * chosen["keep_disk_bytes"]))
    if "nvtx" not in chosen:
        chosen["nvtx"] = frozenset(
            group for group, gate in _SGLANG_NVTX_GATES.items() if _is_on(gate, environ)
        )
    return Settings(**chosen)


def is_disabled(environ: Mapping[str, str]) -> bool:
    return _is_on("GPUPROF_DISABLE", environ)


def wants_pure_python(environ: Mapping[str, str]) -> bool:
    """A bad value counts as no here. `load_settings` reports it."""
    with suppress(InputError):
        return _is_on("GPUPROF_PURE_PYTHON", environ)
    return False


def parse_setting(source: str, text: str, parse: Callable[[str], Any]) -> Any:
    """Parse a value, naming the flag or variable that it came from if it is bad."""
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"bad {source} {text!r}: {error}") from None


def _is_on(variable: str, environ: Mapping[str, str]) -> bool:
    return bool(parse_setting(variable, environ.get(variable, "").strip() or "0", values.parse_bool))


def _refuse_misspelt_variables(environ: Mapping[str, str]) -> None:
    # Only near misses: Kubernetes gives a service named gpuprof variables with our prefix.
    known = [option.variable.removeprefix("GPUPROF_") for option in OPTIONS]
    for variable in environ:
        name = variable.removeprefix("GPUPROF_")
        if (
            name != variable
            and name not in known
            and (near := difflib.get_close_matches(name, known, 1, 0.8))
        ):
            raise InputError(f"unknown variable {variable}: did you mean GPUPROF_{near[0]}?")
