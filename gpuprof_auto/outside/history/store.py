"""The history's files: a line for each minute and each hour, in a file for each day, and the state."""

import calendar
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import appear_by_rename, create_private, lines_of, open_private, read_file
from gpuprof_auto.outside.history.summary import EDGES_NS, Summary
from gpuprof_auto.outside.period import HOUR_NS, LAST_UNIX_NS, MINUTE_NS, Period
from gpuprof_auto.outside.runs.decoding import UNDECODABLE, may_have_unsound_numbers
from gpuprof_auto.rundir.layout import RunDirectory

_DAY_NS = 24 * HOUR_NS
_MOST_MINUTES_NS, _LAST_MINUTES_NS = 12 * HOUR_NS, 2 * HOUR_NS


class _Level(NamedTuple):
    name: str
    length_ns: int
    most_bytes: int


MINUTES, HOURS = _Level("minutes", MINUTE_NS, 400 * 10**6), _Level("hours", HOUR_NS, 100 * 10**6)


class State(msgspec.Struct):
    """All that a refresh needs to go on where the last one stopped."""

    total: Summary
    unwritten: dict[str, Summary] = {}  # the latest minute and hour
    oldest_request_ns: int = LAST_UNIX_NS  # that has not ended
    last_steps: dict[str, int] = {}  # by the rank's name
    cpu_s: float = 0.0  # that the refreshes have taken


class Store:
    def __init__(self, run: RunDirectory, problems: list[str]) -> None:
        self._run, self._problems = run, problems

    def read_state(self) -> State | None:
        """From the summaries, if the file is damaged or gone."""
        if not self._run.history_state.exists() and not self._files(MINUTES):
            return None
        with suppress(InputError, *UNDECODABLE):
            state = msgspec.json.decode(content := read_file(self._run.history_state), type=State)
            if all(_is_sound(one, content) for one in (state.total, *state.unwritten.values())):
                return state
        self._problems.append(
            f"{self._run.history_state} is damaged or gone, so its last minute may be missing"
        )
        hours = list(self._lines(HOURS, Period()))
        rest = Period(hours[-1].until_ns if hours else 0)
        minutes = [one for one in self._lines(MINUTES, rest) if one.since_ns >= rest.since_ns]
        if not (every := list({one.since_ns: one for one in hours + minutes}.values())):
            return None
        state = State(Summary(every[0].since_ns, every[0].since_ns))
        for summary in every:
            self.add(state, summary, saves=False)
        state.unwritten.pop(MINUTES.name, None)  # it is in its file
        return state

    def add(self, state: State, summary: Summary, saves: bool = True) -> None:
        """`summary` lies within one minute. A line that is written twice after a crash counts once."""
        state.total += summary
        for level in () if summary.is_empty else (MINUTES, HOURS):
            latest = state.unwritten.get(level.name)
            if latest and latest.since_ns // level.length_ns == summary.since_ns // level.length_ns:
                state.unwritten[level.name] = latest + summary
                continue
            if latest and saves:
                self._append(level, latest)
            state.unwritten[level.name] = summary

    def write_state(self, state: State) -> None:
        with appear_by_rename(self._run.history_state) as temporary:
            temporary.write_bytes(msgspec.json.encode(state))

    def summaries(self, period: Period) -> list[Summary]:
        """In order: minutes, but hours for the bulk of a long period and where the minutes are gone."""
        state, days = self.read_state(), self._files(MINUTES)
        if state is None:
            return []
        since_ns, until_ns = (
            max(period.since_ns, state.total.since_ns),
            min(period.until_ns, state.total.until_ns),
        )
        first_hour_ns = last_hour_ns = since_ns + -since_ns % HOUR_NS
        if until_ns - since_ns > _MOST_MINUTES_NS:
            last_hour_ns = (until_ns - _LAST_MINUTES_NS) // HOUR_NS * HOUR_NS
        if min(days, default=0) > since_ns:
            first_hour_ns, last_hour_ns = since_ns, max(last_hour_ns, min(days))
        parts = (MINUTES, since_ns, first_hour_ns), (HOURS, first_hour_ns, last_hour_ns)
        found = {}
        for level, start_ns, end_ns in (*parts, (MINUTES, last_hour_ns, until_ns)):
            part = Period(start_ns, min(end_ns, until_ns))
            for one in filter(None, (state.unwritten.get(level.name), *self._lines(level, part))):
                if max(one.since_ns, part.since_ns) < min(one.until_ns, part.until_ns):
                    found[one.since_ns - one.since_ns % level.length_ns] = one
        return [found[start_ns] for start_ns in sorted(found)]

    def _lines(self, level: _Level, period: Period) -> Iterator[Summary]:
        decode = msgspec.json.Decoder(Summary).decode
        for day_ns, path in self._files(level).items():
            if max(day_ns, period.since_ns) >= min(day_ns + _DAY_NS, period.until_ns):
                continue
            sound, lines = [], None
            with suppress(InputError):
                for line in (lines := list(filter(None, lines_of(path)))):
                    with suppress(*UNDECODABLE):
                        if _is_sound(summary := decode(line), line):
                            sound.append(summary)
            if lines is None or len(sound) < len(lines):
                self._problems.append(f"{path} is damaged, so some of its {level.name} are left out")
            yield from sound

    def _append(self, level: _Level, summary: Summary) -> None:
        day = time.strftime("%Y%m%d", time.gmtime(summary.since_ns // 10**9))
        if not (path := self._run.history / f"{level.name}-{day}.jsonl").exists():
            self._make_room(level)
            create_private(path)
        with open_private(path) as file:  # a line of its own, even after one that a full disk cut short
            file.write(b"\n" + msgspec.json.encode(summary))

    def _make_room(self, level: _Level) -> None:
        """For one more day, as large as the largest."""
        sizes = {path: path.stat().st_size for path in self._files(level).values()}
        while sum(sizes.values()) + max(sizes.values(), default=0) > level.most_bytes:
            (oldest := next(iter(sizes))).unlink()
            del sizes[oldest]

    def _files(self, level: _Level) -> dict[int, Path]:
        """By the start of their day, in UTC."""
        found = {}
        for path in sorted(self._run.history.glob(f"{level.name}-*.jsonl")):
            with suppress(ValueError):
                found[calendar.timegm(time.strptime(path.stem, f"{level.name}-%Y%m%d")) * 10**9] = path
        return found


def _is_sound(summary: Summary, content: bytes) -> bool:
    histograms = [stage.histogram for stage in summary.stages.values()]
    histograms += [summary.requests.first_token, summary.requests.between_tokens]
    has_bins = all(0 <= min(own) <= max(own) < len(EDGES_NS) for own in histograms if own)
    is_in_time = 0 <= summary.since_ns <= summary.until_ns < LAST_UNIX_NS
    return has_bins and is_in_time and not may_have_unsound_numbers(content)
