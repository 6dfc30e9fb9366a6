"""Run directories with step logs that no program wrote: for GPUs, sizes and exact times that we lack."""

import os
from dataclasses import dataclass, field

import numpy as np

from gpuprof_auto.outside.runs.step_log import StepLog, record_type, trim
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import ProcessStarted, WorkerReady, encode
from gpuprof_auto.rundir.step_log import COLLECTIVE_WAIT, SPAN_FIELDS, STEP_FIELDS, UNKNOWN_NS, Header
from gpuprof_auto.settings.windows import STAGES

SPAN_RECORD, STEP_RECORD = record_type(SPAN_FIELDS), record_type(STEP_FIELDS)
SCHEDULE, FORWARD = "scheduler.get_next_batch_to_run", "model_runner.forward"
CHRISTMAS_NS = 1_798_200_000 * 10**9


@dataclass
class Log:
    """Each step follows a scheduler span, and is a forward that ends in a wait. Times are in ms.

    A field is one value for all steps, or one for each.
    """

    forward: object
    schedule: object = 0.5
    wait: object = 0
    shows_waits: bool = True
    device: object = None
    stage: object = "decode"
    columns: dict = field(default_factory=dict)  # any other field of a step record
    pauses: list = field(default_factory=list)  # a name, a step number, and the ms before that step's end
    spans: list = field(default_factory=list)  # a name, a step number, and the ms before that step's start
    schedule_name: str = SCHEDULE

    def write(self, run, rank=None, host="node0", boot_ns=10**12, start_ns=CHRISTMAS_NS):
        rank = rank or Rank(0, 1, tp=0)
        folder = run / "processes" / f"{os.urandom(4).hex()}-{host}-{1000 + rank.number}"
        folder.mkdir(parents=True)
        records = ProcessStarted(host, 1000 + rank.number, "3"), WorkerReady(rank, "sglang", False, None)
        (folder / "journal.jsonl").write_bytes(b"".join(map(encode, records)))
        trim(folder / "steps.ring", self._step_log(boot_ns, start_ns))
        return run

    def _step_log(self, boot_ns, zero_ns):
        forward, schedule, wait = map(_ns, np.broadcast_arrays(self.forward, self.schedule, self.wait))
        end = boot_ns + np.cumsum(schedule + forward + wait + 4000)
        start = end - wait - forward - 2000
        steps = np.zeros(len(end), STEP_RECORD)
        stages, stage = np.unique(self.stage, return_inverse=True)
        columns = {"number": np.arange(len(end)) + 1, "batch_size": 8, "context": 800}
        columns |= {"stage": np.array([STAGES.index(name) for name in stages])[stage], **self.columns}
        columns |= {"device_ns": UNKNOWN_NS if self.device is None else _ns(self.device)}
        for name, values in {
            "tokens": columns["batch_size"],
            "start_ns": start,
            "end_ns": end,
            **columns,
        }.items():
            steps[name] = values
        names = []

        def records(intervals):
            parts = [np.zeros(0, SPAN_RECORD)]
            for name, start_ns, end_ns in intervals:
                names.extend({name} - set(names))
                parts.append(part := np.zeros(np.size(start_ns), SPAN_RECORD))
                part["name"], part["start_ns"], part["end_ns"] = names.index(name), start_ns, end_ns
            return np.sort(np.concatenate(parts), order="start_ns")  # as a process writes them

        spans = [
            (self.schedule_name, start - schedule - 1000, start - 1000),
            (FORWARD, start + 500, end - 500),
        ]
        spans += [(COLLECTIVE_WAIT, (end - wait)[wait > 0] - 1000, end[wait > 0] - 1000)] * self.shows_waits
        spans += [(name, start[step - 1] - _ns(ms), start[step - 1] - 2000) for name, step, ms in self.spans]
        pauses = [(name, end[step - 1] - _ns(ms), end[step - 1]) for name, step, ms in self.pauses]
        by_kind = {"steps": steps, "spans": records(spans), "pauses": records(pauses)}
        return StepLog(Header(zero_ns - boot_ns, 0, 1, []), names, {}, by_kind)


def _ns(ms):
    return (np.asarray(ms) * 1e6).astype(np.int64)


def jittered(ms, shape, seed=0, spread=0.02):
    return ms * np.random.default_rng(seed).lognormal(0, spread, shape)


def in_lockstep(forward, schedule, **fields):
    """Logs of ranks that leave each step together, from matrices of ranks by steps."""
    ready = forward + schedule
    last = ready.max(axis=0) + 0.05
    return [Log(f, s, last - r, **fields) for f, s, r in zip(forward, schedule, ready, strict=True)]


def write_ranks(run, logs, rank_of=lambda number, size: Rank(number, size, tp=number)):
    """Eight to a host, and each host with a clock of its own."""
    for number, log in enumerate(logs):
        log.write(run, rank_of(number, len(logs)), f"node{number // 8}", (1 + number // 8) * 10**12)
    return run
