"""What ran, where and when."""

import shlex
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise

from gpuprof_auto.outside.page.blocks import in_units
from gpuprof_auto.outside.report.build import Report, Series
from gpuprof_auto.outside.words import counted

_MODEL_FLAGS = ("--model-path", "--model")
_MOST_HOSTS = 3


def facts_of(report: Report, series: Series) -> dict[str, str | None]:
    """None where the input does not say."""
    period = _period(report, series)
    return {
        "Engine": _engines(series),
        "Model": _model(series),
        "Devices": _devices(report, series),
        "Ranks": _ranks(series),
        "Period": period and _describe_period(*period),
        "Time zone": period and ", then ".join(dict.fromkeys(map(_zone_of, period))),
    }


def commands_of(series: Series) -> list[str]:
    return list({shlex.join(r.manifest.command): None for r in series.sources.runs if r.manifest.command})


def _engines(series: Series) -> str | None:
    engines = {name: version for run in series.sources.runs for name, version in run.manifest.engines.items()}
    return ", ".join(f"{name} {version or ''}".strip() for name, version in engines.items()) or None


def _model(series: Series) -> str | None:
    found = next(iter(series.sources.models.values()), None)
    config = series.given.config or (found.config if found else {})
    layers = config.get("num_hidden_layers")
    words = [
        next(_models_in_commands(series), None),
        config.get("model_type"),
        counted(layers, "layer") if isinstance(layers, int) else None,
        found and found.weight_dtype,
    ]
    return ", ".join(str(word) for word in words if word) or None


def _models_in_commands(series: Series) -> Iterator[str]:
    for run in series.sources.runs:
        words = [part for word in run.manifest.command or () for part in word.split("=", 1)]
        yield from (value for flag, value in pairwise(words) if flag in _MODEL_FLAGS)


def _devices(report: Report, series: Series) -> str | None:
    devices = {trace.rank: trace.device for trace in series.traces if trace.device}
    devices |= {rank: model.device for rank, model in series.sources.models.items() if model.device}
    if series.given.device or devices:
        counts = Counter(devices.values()).items()
        return series.given.device or ", ".join(f"{n} \N{MULTIPLICATION SIGN} {name}" for name, n in counts)
    is_timed_on_gpu = any((leader.steps.device_ns > 0).any() for leader in series.leaders)
    if is_timed_on_gpu or report.gpus or any(trace.gpu for trace in series.traces):
        return "GPU, of unknown type"
    return "No GPU work recorded" if series.leaders or series.traces else None


def _ranks(series: Series) -> str | None:
    ranks = series.sources.ranks
    if not ranks:
        return None
    whole = sum({rank.job: rank.world_size for rank in ranks}.values())
    count = f"{len(ranks):,} of {whole:,}" if whole > len(ranks) else f"{len(ranks):,}"
    hosts = sorted({rank.host for rank in ranks if rank.host})
    where = ", ".join(hosts) if len(hosts) <= _MOST_HOSTS else counted(len(hosts), "host")
    return f"{count} on {where}" if hosts else count


def _period(report: Report, series: Series) -> tuple[datetime, datetime] | None:
    if report.period:
        since, until = map(datetime.fromisoformat, (report.period.since, report.period.until))
        return since.astimezone(), until.astimezone()
    times_ns = [
        trace.zero_unix_ns + int(time_ns)
        for trace in series.traces
        if trace.zero_unix_ns is not None and len(trace.steps)
        for time_ns in (trace.steps.start_ns.min(), trace.steps.done_ns.max())
    ]
    if not times_ns:
        return None
    since, until = (datetime.fromtimestamp(ns / 1e9).astimezone() for ns in (min(times_ns), max(times_ns)))
    return since, until


def _describe_period(since: datetime, until: datetime) -> str:
    end = f"{until:%T}" if since.date() == until.date() else f"{until:%F %T}"
    start, length = f"{since:%F %T}", in_units((until - since).total_seconds() * 1e3)
    return f"{start} ({length})" if start.endswith(end) else f"{start} to {end} ({length})"


def _zone_of(time: datetime) -> str:
    offset = f"{time:%z}"
    return f"{time:%Z} (UTC{offset[:3]}:{offset[3:]})" if time.utcoffset() else "UTC"
