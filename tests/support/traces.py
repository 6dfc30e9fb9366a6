"""Reading the traces that we write, to the nanosecond."""

import gzip
import json
from decimal import Decimal

from gpuprof_auto import rpd_to_chrome_trace


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


class Output:
    def __init__(self, path):
        self.path = path
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        document = json.loads(content, parse_float=Decimal, parse_constant=_refuse)
        self.header = document if isinstance(document, dict) else {"traceEvents": document}
        self.events = self.header.pop("traceEvents")
        for event in self.events:
            event["start"] = int(event["ts"] * 1000) + self.header.get("baseTimeNanoseconds", 0)
            event["end"] = event["start"] + int(event.get("dur", 0) * 1000)

    def of(self, phase, *categories):
        found = [
            e for e in self.events if e["ph"] == phase and (not categories or e.get("cat") in categories)
        ]
        return sorted(found, key=lambda event: (event["start"], -event["end"]))

    def slices(self, *categories):
        return [(event["name"], event["start"], event["end"]) for event in self.of("X", *categories)]

    def counter(self, name):
        return [(e["start"], *e["args"].values()) for e in self.of("C") if e["name"] == name]

    @property
    def processes(self):
        """Names by pid, in their sort order."""
        captions = {(e["pid"], e["name"]): next(iter(e["args"].values())) for e in self.of("M")}
        pids = [pid for pid, key in captions if key == "process_name"]
        return {
            pid: captions[pid, "process_name"]
            for pid in sorted(pids, key=lambda p: captions[p, "process_sort_index"])
        }


def converted(path, **options):
    return Output(rpd_to_chrome_trace(path, **options))


def event(name, ts, dur=1, cat="cpu_op", pid=1, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def write_trace(path, events, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(header | {"traceEvents": events}).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path
