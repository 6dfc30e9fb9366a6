"""--last, --since and --until."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import click

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.period import LAST_UNIX_NS, WHOLE_RUN, Period, parse_length_ns, parse_time_ns
from gpuprof_auto.settings.options import parse_setting

if TYPE_CHECKING:
    from gpuprof_auto.outside.evidence.sources import Sources

_Callback = TypeVar("_Callback", bound=Callable[..., Any])


def period_options(callback: _Callback) -> _Callback:
    for flag, metavar, text in (
        ("--until", "TIME", "Only up to this time."),
        ("--since", "TIME", "Only from this time, such as 03:12, 'tue 03:12' or '2026-12-22 03:12'."),
        ("--last", "10m", "Only so long before --until, or before the end of the run."),
    ):
        callback = click.option(flag, metavar=metavar, help=text)(callback)
    return callback


def asked_period(sources: "Sources", last: str | None, since: str | None, until: str | None) -> Period:
    if (last, since, until) == (None, None, None):
        return WHOLE_RUN
    if last is not None and since is not None:
        raise InputError("give --last or --since, not both")
    end_ns = sources.life().until_ns
    until_ns, since_ns = LAST_UNIX_NS, 1
    if until is not None:
        until_ns = parse_setting("--until", until, partial(parse_time_ns, now_ns=end_ns + 3600 * 10**9))
    if since is not None:
        # A time of day is the last such before --until.
        since_ns = parse_setting(
            "--since", since, partial(parse_time_ns, now_ns=end_ns if until is None else until_ns)
        )
    if last is not None:
        since_ns = max(min(until_ns, end_ns) - parse_setting("--last", last, parse_length_ns), 1)
    if since_ns >= until_ns:
        raise InputError(f"{f'--since {since!r}' if since else 'the run'} is not before --until {until!r}")
    return Period(since_ns, until_ns)
