"""Large inputs, shaped like those of tensor-parallel serving."""

import json
import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path
from random import Random

from isal import igzip

from tests.support.programs import Trace
from tests.support.rpd import create_tables

GPUS = 4
LAYERS = 32
GEMM = "Cijk_Alik_Bljk_BBS_BH_Bias_HAS_SAV_UserArgs_MT{}x{}x64_MI16x16x1_SN_LDSB1_AFC1_AFEM1_ASEM1_CLR1_EPS0"
KERNELS = [
    GEMM.format(16, 16) + "_GRVWA8_GRVWB8_GSUAMB_ISA942_IU1_K1_LBSPPA256_LPA16_MIWT4_4_NTA0_PGR2_WG32_8_1",
    "rotary_embedding_kernel",
    "_fwd_grouped_kernel_stage1",
    "void vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>(c10::BFloat16*, c10::BFloat16 const*, int)",
    GEMM.format(64, 256) + "_GRVWA8_GRVWB8_GSUAMB_ISA942_IU1_K1_LBSPPA256_LPA16_MIWT4_4_NTA0_PGR2_WG32_8_1",
    "ncclDevKernel_Generic(ncclDevComm*, unsigned long, ncclWork*)",
]


class _Rank:
    """One process. A step is a copy and 32 layers of 10 kernels, under three levels of markers."""

    def __init__(self, database: sqlite3.Connection, rank: int) -> None:
        self._database, self._rank, self._random = database, rank, Random(rank)
        self._call_ids, self._op_ids = count((rank << 32) + 1), count((rank << 32) + 1)
        self._host_ns = self._gpu_ns = 3_456_789_012_345_678
        self._strings: dict[str, int] = {}
        self._rows: dict[str, list[tuple[object, ...]]] = {"api": [], "op": [], "api_ops": [], "monitor": []}

    def write(self, ops: int) -> None:
        for step in range(-(-ops // (1 + 10 * LAYERS))):
            self._step(step)
            for table, rows in self._rows.items():
                self._database.executemany(
                    f"insert into rocpd_{table} values ({','.join('?' * len(rows[0]))})", rows
                )
                rows.clear()
        self._database.executemany(
            "insert into rocpd_string(string, id) values (?, ?)", self._strings.items()
        )

    def _step(self, step: int) -> None:
        began_ns = self._tick(300)
        self._launch("hipMemcpyAsync", f"dst={self._random.getrandbits(48):#x}", "CopyHostToDevice", "")
        for layer in range(LAYERS):
            layer_began_ns = self._tick(300)
            for part, kernels in (("attn", KERNELS), ("mlp", KERNELS[2:])):
                part_began_ns = self._tick(300)
                for kernel in kernels:
                    self._launch("hipLaunchKernel", "", "KernelExecution", kernel)
                self._call("UserMarker", f"model.layers.{layer}.{part}", part_began_ns, 300)
            self._call("UserMarker", f"model.layers.{layer}", layer_began_ns, 300)
        self._call("hipStreamSynchronize", "", self._tick(100), max(self._gpu_ns - self._host_ns, 0) + 2000)
        self._call("UserMarker", f"decode step={step}", began_ns, 300)
        for gauge in ("sclk", "power", "temp"):
            value = self._random.randint(300, 2100)
            self._rows["monitor"].append((None, "gpu", self._rank, gauge, began_ns, self._host_ns, value))

    def _launch(self, call: str, args: str, op_type: str, kernel: str) -> None:
        between = self._random.randint
        call_id, op_id = (
            self._call(call, args, self._tick(between(500, 3000)), between(3000, 7000)),
            next(self._op_ids),
        )
        start_ns = max(self._gpu_ns + between(100, 1500), self._host_ns + 2000)
        self._gpu_ns = start_ns + between(2000, 22_000)
        names = self._string(kernel), self._string(op_type)
        self._rows["op"].append((op_id, self._rank + 2, 0, start_ns, self._gpu_ns, *names))
        self._rows["api_ops"].append((None, call_id, op_id))

    def _call(self, name: str, args: str, start_ns: int, more_ns: int) -> int:
        pid, call_id = 41_000 + self._rank, next(self._call_ids)
        self._rows["api"].append(
            (call_id, pid, pid, start_ns, self._tick(more_ns), self._string(name), self._string(args))
        )
        return call_id

    def _tick(self, duration_ns: int) -> int:
        self._host_ns += duration_ns
        return self._host_ns

    def _string(self, text: str) -> int:
        return self._strings.setdefault(text, (self._rank << 32) + len(self._strings) + 1)


def write_rpd(path: Path, ops: int) -> None:
    with closing(sqlite3.connect(path)) as database:
        create_tables(database, schema=2)
        for rank in range(GPUS):
            _Rank(database, rank).write(ops // GPUS)
        database.commit()


def write_ranks(folder: Path, source: Path, ranks: int, megabytes_each: float) -> None:
    """A real torch trace, repeated in time until it is large enough, once for each rank."""
    trace = Trace(source)
    slices = [event for event in trace.events if event["ph"] == "X"]
    period_us = max(e["ts"] + e["dur"] for e in slices) - min(e["ts"] for e in slices) + 1000
    lines: list[str] = []
    for repeat in range(round(megabytes_each * 1e6 / len(json.dumps(trace.events)))):
        for event in trace.events:
            event = event | {"ts": round(event.get("ts", 0) + repeat * period_us, 3)}
            if "id" in event:
                event["id"] += repeat * 10**7
            if "args" in event:
                ids = event["args"].keys() & {"correlation", "External id"}
                event["args"] = event["args"] | {key: event["args"][key] + repeat * 10**7 for key in ids}
            lines.append(json.dumps(event))
    folder.mkdir()
    for rank in range(ranks):
        header = trace.document | {"distributedInfo": {"rank": rank, "world_size": ranks}}
        del header["traceEvents"]
        text = json.dumps(header)[:-1] + ', "traceEvents": [\n' + ",\n".join(lines) + "]}"
        (folder / f"run-TP-{rank}.trace.json.gz").write_bytes(igzip.compress(text.encode()))
