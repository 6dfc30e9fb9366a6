"""What the database readers share: a trace under construction, and the layout of its tracks."""

from collections import Counter
from itertools import count
from typing import Any

import msgspec

from gpuprof_auto.outside.traces.columns import Codes
from gpuprof_auto.outside.traces.model import INSTANT, SLICE, EventsBuilder, Kind, Trace, args_table
from gpuprof_auto.outside.traces.tracks import FIRST_ADDED_PID, Caption, Track, Tracks

_ROOM_BESIDE = 4  # in sort indexes, for the tracks that are added next to one


class TraceBuilder:
    def __init__(self, repairs: Counter[str]) -> None:
        self.repairs = repairs
        self.events = EventsBuilder()
        self.kinds, self.names, self.tracks = Codes[Kind](), Codes[str](), Tracks()
        self._args = Codes([""])
        self._device_pids: dict[str, int] = {}

    def describe(
        self, category: str, name: str, args: dict[str, Any], is_instant: bool = False
    ) -> tuple[int, ...]:
        """The codes of an event's kind, name and arguments."""
        kind = Kind(INSTANT, category, (("s", "t"),)) if is_instant else Kind(SLICE, category)
        return self.kinds[kind], self.names[name], self.args(args)

    def args(self, args: dict[str, Any]) -> int:
        return self._args[msgspec.json.encode(args).decode() if args else ""]

    def host_track(self, pid: int, tid: int, process_name: str, thread_name: str) -> int:
        self.tracks.processes[pid] = Caption(process_name, pid, "CPU")
        return self._track(Track(pid, tid), thread_name)

    def device_track(self, device_name: str, tid: int, track_name: str | None) -> int:
        """Add these after all host tracks, so that a device gets a pid that no process has."""
        if device_name not in self._device_pids:
            pid = next(pid for pid in count(FIRST_ADDED_PID) if pid not in self.tracks.processes)
            self._device_pids[device_name] = pid
            self.tracks.processes[pid] = Caption(device_name)
        return self._track(Track(self._device_pids[device_name], tid), track_name)

    def finish(self, base_ns: int = 0, header: dict[str, Any] | None = None) -> Trace:
        after_hosts = (
            max((caption.sort_index or 0 for caption in self.tracks.processes.values()), default=0) + 1
        )
        in_order = sorted(self._device_pids, key=lambda name: (len(name), name))
        for index, name in enumerate(in_order, after_hosts):
            self.tracks.processes[self._device_pids[name]].sort_index = index
        events, args = self.events.build(), args_table(self._args.all)
        return Trace(
            events, self.kinds, self.names, self.tracks, args, base_ns, header or {}, True, self.repairs
        )

    def _track(self, track: Track, name: str | None) -> int:
        if name:
            self.tracks.threads[track] = Caption(name, (int(track.tid) + 1) * _ROOM_BESIDE)
        return self.tracks[track]
