"""A stretch of a run's life, and how users spell one."""

import re
from datetime import datetime, time, timedelta
from typing import NamedTuple

from gpuprof_auto.errors import InputError

LAST_UNIX_NS = 2**62
MINUTE_NS, HOUR_NS = 60 * 10**9, 3600 * 10**9

_UNIT_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800, "hrs": 3600}
_UNIT_S |= {"secs": 1, "mins": 60}
_LENGTH = r" ?(\d{1,9}(?:\.\d+)?) ?([a-z]+)"
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIME_FORMS = "03:12, 'tue 03:12', 'yesterday 03:12', '2026-12-22 03:12' or 2026-12-22T03:12:00+01:00"


class Period(NamedTuple):
    """In Unix nanoseconds."""

    since_ns: int = 0
    until_ns: int = LAST_UNIX_NS

    def on_clock(self, zero_unix_ns: int) -> "Period":
        return Period(self.since_ns - zero_unix_ns, self.until_ns - zero_unix_ns)

    def describe(self) -> str:
        since, until = (datetime.fromtimestamp(ns / 1e9).astimezone() for ns in self)
        end = f"{until:%T}" if since.date() == until.date() else f"{until:%F %T}"
        return f"{since:%F %T} to {end} {until:%Z}"


WHOLE_RUN = Period()


def parse_length_ns(text: str) -> int:
    spelt = " ".join(text.lower().split())
    parts = re.findall(_LENGTH, spelt) if re.fullmatch(f"({_LENGTH})+", spelt) else []
    units = [next((s for name, s in _UNIT_S.items() if name.startswith(unit)), 0) for _, unit in parts]
    seconds = sum(float(number) * unit_s for (number, _), unit_s in zip(parts, units, strict=True))
    if not seconds or not all(units):
        raise InputError("expected a length of time, such as 90s, 10m, 2h, 1h30m or 7d")
    return round(seconds * 1e9)


def parse_time_ns(text: str, now_ns: int) -> int:
    """Local time, unless it has an offset. Without a date, the last such time up to `now_ns`."""
    spelt = " ".join(text.lower().split())
    try:
        if found := re.fullmatch(r"(?:last )?(?:([a-z]{3,9}) )?(\d\d?):(\d\d)(?::(\d\d))?", spelt):
            moment = _last_such(found[1], time(int(found[2]), int(found[3]), int(found[4] or 0)), now_ns)
        else:
            moment = datetime.fromisoformat(re.sub(r" ?(Z|UTC)$", "+00:00", spelt.upper()))
        return min(max(round(moment.timestamp() * 1e6) * 1000, 0), LAST_UNIX_NS - 1)
    except (ValueError, OverflowError):
        raise InputError(f"expected a time such as {_TIME_FORMS}") from None


def _last_such(day: str | None, time_of_day: time, now_ns: int) -> datetime:
    now = datetime.fromtimestamp(now_ns / 1e9)
    if day in ("today", "yesterday"):
        return datetime.combine(datetime.now().date() - timedelta(day == "yesterday"), time_of_day)
    for days_ago in range(8):
        moment = datetime.combine(now.date() - timedelta(days_ago), time_of_day)
        if moment <= now and _WEEKDAYS[moment.weekday()].startswith(day or ""):
            return moment
    raise ValueError(day)
