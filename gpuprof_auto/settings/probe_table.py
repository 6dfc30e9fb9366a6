"""Probe tables: which functions to wrap, and what their calls mean. docs/probes.md has the format."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuprof_auto.errors import InputError
from gpuprof_auto.settings.values import split_list
from gpuprof_auto.settings.windows import STAGES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TABLE_VERSION = 1
MAX_TABLE_BYTES = 1 << 20
NVTX_GROUPS = ("scheduler", "forward", "operations", "startup", "memory", "layers", "user")
COLORS = ("blue", "cyan", "darkgreen", "green", "orange", "purple", "red", "white", "yellow")
INFERRED_STAGE = "auto"
ROLES = ("schedule", "forward", "sample", "results", "wait", "sleep", "wake")


@dataclass(frozen=True)
class Location:
    module: str
    attribute: str  # may be dotted: Class.method

    def __str__(self) -> str:
        return f"{self.module}:{self.attribute}"


@dataclass(frozen=True)
class Probe:
    name: str
    at: tuple[Location, ...]
    group: str = "user"
    color: str | None = None
    role: str | None = None
    span: bool = True
    label: Location | None = None
    returns_context: bool = False
    returns_function: bool = False
    device_work: bool | Location = False
    phase: bool = False
    details: Location | None = None
    step: str | None = None
    describe: Location | None = None
    ends_step: bool | Location = False
    idle_follows: bool = False
    idle: bool | Location = False
    idle_after: bool | Location = False
    engine_loop: bool = False
    graph_replay: bool | Location = False
    builds_graphs: bool = False
    result: Location | None = None
    requests: Location | None = None
    requests_after: Location | None = None
    load: Location | None = None
    settings: Location | None = None
    rank: Location | None = None
    model: Location | None = None
    model_after: Location | None = None
    preflight: str | None = None
    shutdown: bool = False
    forward_thread: str | None = None
    before: Location | None = None
    around: Location | None = None
    after: Location | None = None
    emitted_if: tuple[Location, ...] = ()
    nvtx_emitted_if: tuple[Location, ...] = ()
    step_emitted_if: tuple[Location, ...] = ()
    step_nvtx_emitted_if: tuple[Location, ...] = ()
    since: tuple[int, ...] = ()
    until: tuple[int, ...] | None = None

    @property
    def is_step(self) -> bool:
        return bool(self.step or self.describe)

    @property
    def only_follows_requests(self) -> bool:
        rest = replace(self, requests=None, requests_after=None, load=None, since=(), until=None)
        follows = self.requests or self.requests_after or self.load
        return bool(follows) and rest == Probe(self.name, self.at, span=False)

    def expected_in(self, version: str | None) -> bool:
        """Whether this version of the engine should have the probe, so that its absence is news."""
        if version is None or not version[:1].isdecimal():
            return True
        release = _release(version)
        return self.since <= release and (self.until is None or release < self.until)


@dataclass(frozen=True)
class ProbeTable:
    probes: tuple[Probe, ...]
    engine: str | None = None  # None for the user's own code
    distributions: tuple[str, ...] = ()

    @property
    def has_steps(self) -> bool:
        return any(probe.is_step for probe in self.probes)

    @property
    def packages(self) -> set[str]:
        """Those that its steps are in."""
        return {at.module.partition(".")[0] for probe in self.probes if probe.is_step for at in probe.at}


def parse_location(text: str) -> Location:
    module, _, attribute = text.strip().partition(":")
    if module.endswith(".py"):
        raise InputError(f"{text!r} names a file: give the module, or __main__ for the script itself")
    if not all(part.isidentifier() for part in f"{module.replace('-', '_')}.{attribute}".split(".")):
        raise InputError(f"{text!r} is not MODULE:NAME, such as app.model:Model.forward or __main__:step")
    return Location(module, attribute)


def parse_spans(text: str) -> tuple[Probe, ...]:
    return tuple(Probe(at.attribute, (at,)) for at in map(parse_location, split_list(text)))


def parse_step_functions(text: str) -> tuple[Probe, ...]:
    probes = []
    for item in split_list(text):
        target, has_stage, stage = item.partition("=")
        at = parse_location(target)
        step = _one_of(*STAGES)(stage) if has_stage else INFERRED_STAGE
        probes.append(Probe(at.attribute, (at,), step=step))
    return tuple(probes)


def read_table(path: Path, package: str | None = None) -> ProbeTable:
    """A hook that begins with a dot is looked for in `package`. The caller's message names the file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TABLE_BYTES + 1)
        if len(content) > MAX_TABLE_BYTES:
            raise InputError(f"a probe table may have at most {MAX_TABLE_BYTES} bytes")
        table = _parse_table(tomllib.loads(content.decode("utf-8-sig")))
        return replace(table, probes=tuple(_with_whole_hooks(probe, package) for probe in table.probes))
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text: save it as UTF-8") from None
    except RecursionError:
        raise InputError("its values are nested too deeply") from None
    except ValueError as error:
        raise InputError(str(error)) from None


def _parse_table(document: dict[str, Any]) -> ProbeTable:
    if "version" not in document:
        raise InputError(f"the table must begin with `version = {TABLE_VERSION}`")
    if document["version"] != TABLE_VERSION:
        raise InputError(
            f"version is {document['version']!r}; this gpuprof reads `version = {TABLE_VERSION}`"
        )
    top = _parse_keys(document, _TABLE_KEYS)
    if not top.get("probe"):
        raise InputError("it has no [[probe]] entry")
    engine = top.get("engine")
    return ProbeTable(top["probe"], engine, top.get("distribution", (engine,) if engine else ()))


def _parse_probes(entries: object) -> tuple[Probe, ...]:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError("write each entry under [[probe]], with double brackets")
    probes = []
    for number, entry in enumerate(entries, 1):
        try:
            keys = _parse_keys(entry, _PROBE_KEYS)
            if not keys.get("at"):
                raise InputError('it needs at = "MODULE:NAME"')
        except InputError as error:
            raise InputError(f"entry {number}: {error}") from None
        probes.append(Probe(**{"name": keys["at"][0].attribute, **keys}))
    return tuple(probes)


def _with_whole_hooks(probe: Probe, package: str | None) -> Probe:
    hooks = {key: at for key, at in vars(probe).items() if isinstance(at, Location) and at.module[0] == "."}
    if hooks and package is None:
        raise InputError(f"{probe.name}: only a package's own table may name a hook as .MODULE:NAME")
    whole: dict[str, Any] = {
        key: Location(f"{package}{at.module}", at.attribute) for key, at in hooks.items()
    }
    return replace(probe, **whole) if hooks else probe


def _parse_keys(entry: dict[str, Any], parsers: dict[str, Callable[[Any], Any]]) -> dict[str, Any]:
    parsed = {}
    for key, value in entry.items():
        if key not in parsers:
            raise InputError(f"unknown key {key!r}: expected {', '.join(parsers)}")
        try:
            parsed[key] = parsers[key](value)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    return parsed


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"expected text in quotes, not {value!r}")
    return value.strip()


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"expected true or false, not {value!r}")
    return value


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise InputError(f"expected one of {', '.join(choices)}, not {value!r}")
        return word

    return parse


def _one_or_more(parse: Callable[[object], Any]) -> Callable[[object], tuple[Any, ...]]:
    return lambda value: tuple(map(parse, value if isinstance(value, list) else [value]))


def _location(value: object) -> Location:
    return parse_location(_text(value))


def _hook(value: object) -> Location:
    at = parse_location((text := _text(value)).removeprefix("."))
    return Location(f".{at.module}", at.attribute) if text.startswith(".") else at


def _flag_or_hook(value: object) -> bool | Location:
    return value if isinstance(value, bool) else _hook(value)


def _release(version: object) -> tuple[int, ...]:
    match = re.match(r"\d{1,9}(\.\d{1,9})*", _text(version))
    if not match:
        raise InputError(f'expected a version such as "0.5.4", not {version!r}')
    return tuple(map(int, match[0].split(".")))


_TABLE_KEYS: dict[str, Callable[[Any], Any]] = {
    "version": int,
    "engine": _text,
    "distribution": _one_or_more(_text),
    "probe": _parse_probes,
}
_PROBE_KEYS: dict[str, Callable[[Any], Any]] = {
    "name": _text,
    "at": _one_or_more(_location),
    "group": _one_of(*NVTX_GROUPS),
    "color": _one_of(*COLORS),
    "role": _one_of(*ROLES),
    "span": _flag,
    "label": _hook,
    "returns_context": _flag,
    "returns_function": _flag,
    "device_work": _flag_or_hook,
    "phase": _flag,
    "details": _hook,
    "step": _one_of(*STAGES, INFERRED_STAGE),
    "describe": _hook,
    "ends_step": _flag_or_hook,
    "idle_follows": _flag,
    "idle": _flag_or_hook,
    "idle_after": _flag_or_hook,
    "engine_loop": _flag,
    "graph_replay": _flag_or_hook,
    "builds_graphs": _flag,
    "result": _hook,
    "requests": _hook,
    "requests_after": _hook,
    "load": _hook,
    "settings": _hook,
    "rank": _hook,
    "model": _hook,
    "model_after": _hook,
    "preflight": _one_of("before", "instead"),
    "shutdown": _flag,
    "forward_thread": _text,
    "before": _hook,
    "around": _hook,
    "after": _hook,
    "emitted_if": _one_or_more(_location),
    "nvtx_emitted_if": _one_or_more(_location),
    "step_emitted_if": _one_or_more(_location),
    "step_nvtx_emitted_if": _one_or_more(_location),
    "since": _release,
    "until": _release,
}
