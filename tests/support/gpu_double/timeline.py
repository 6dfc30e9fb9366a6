"""When each piece of work runs. That follows from the launches of all ranks, and from nothing else."""

import json
from collections import defaultdict, deque
from dataclasses import dataclass

KERNEL, COLLECTIVE, EVENT, WAIT = "kernel", "collective", "event", "wait"
LAUNCH_LATENCY_NS = 3000


@dataclass(slots=True)
class Work:
    kind: str
    stream: str
    launched_ns: int
    name: str = ""
    length_ns: int = 0  # of a collective: after the last rank has arrived
    awaited: int = -1  # the number of the event that a WAIT is for
    start_ns: int | None = None
    end_ns: int | None = None


class Timeline:
    """Work whose end is None waits, directly or not, for a launch that has not happened."""

    def __init__(self, ranks=1):
        self.work = [[] for _ in range(ranks)]
        self._queued = defaultdict(deque)  # by rank and stream
        self._free_ns = defaultdict(int)
        self._arrived = {}  # at the next collective, by rank

    def add(self, rank, work):
        self.work[rank].append(work)
        self._queued[rank, work.stream].append(work)

    def advance(self):
        while sum(self._advance_stream(*key) for key in self._queued):
            pass

    def _advance_stream(self, rank, stream):
        queue, length = self._queued[rank, stream], len(self._queued[rank, stream])
        has_met = False
        while queue:
            work = queue[0]
            if work.start_ns is None:
                work.start_ns = max(work.launched_ns + LAUNCH_LATENCY_NS, self._free_ns[rank, stream])
            if work.kind == COLLECTIVE and work.end_ns is None:
                has_met |= self._arrive(rank, work)
            elif work.kind == WAIT and (passed_ns := self.work[rank][work.awaited].end_ns) is not None:
                work.end_ns = max(work.start_ns, passed_ns)
            elif work.kind in (KERNEL, EVENT):
                work.end_ns = work.start_ns + work.length_ns
            if work.end_ns is None:
                break
            self._free_ns[rank, stream] = queue.popleft().end_ns
        return has_met or len(queue) < length

    def _arrive(self, rank, work):
        self._arrived.setdefault(rank, work)
        if len(self._arrived) < len(self.work):
            return False
        last_ns = max(other.start_ns for other in self._arrived.values())
        for other in self._arrived.values():
            other.end_ns = last_ns + work.length_ns
        self._arrived = {}
        return True


class SharedTimeline(Timeline):
    """For ranks in several processes. Each writes its launches to a file, and reads those of the others."""

    def __init__(self, ranks, rank, folder):
        super().__init__(ranks)
        self._files = [(folder / f"launches-{n}").open("a+b", buffering=0) for n in range(ranks)]
        self._unread = {n: b"" for n in range(ranks) if n != rank}
        for file in self._files:
            file.seek(0)

    def add(self, rank, work):
        fields = work.kind, work.stream, work.launched_ns, work.name, work.length_ns, work.awaited
        self._files[rank].write(json.dumps(fields).encode() + b"\n")
        super().add(rank, work)

    def advance(self):
        for rank, unread in self._unread.items():
            *lines, self._unread[rank] = (unread + self._files[rank].read()).split(b"\n")
            for line in lines:
                super().add(rank, Work(*json.loads(line)))
        super().advance()
