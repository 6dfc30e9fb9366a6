"""What a request's event costs with warm caches, and what `gpuprof requests` costs for a million requests."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.processes import cost_of
from benchmarks.ratios import Ratio, print_ratios
from gpuprof_auto.outside.runs.step_log import record_type
from gpuprof_auto.rundir import requests
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.step_log import RINGS, UNKNOWN_COUNT, UNKNOWN_NS
from tests.support.programs import BIN
from tests.support.scripted_server import write_process

PROGRAM = Path(__file__).with_name("programs") / "request_events.py"
REQUESTS, AT_ONCE, STEPS_EACH = 1_000_000, 64, 25  # 390,000 steps, as many as a default log holds
STEP_NS = 10**7


def records(kind: str, **columns: object) -> np.ndarray:
    made = np.zeros(np.size(columns["start_ns"]), record_type(RINGS[kind][0]))
    for name, values in columns.items():
        made[name] = values
    return made


def write_run(run: Path) -> Path:
    """Waves of requests, each of which waits for the wave before it."""
    choose, number = np.random.default_rng(0), np.arange(REQUESTS // AT_ONCE * STEPS_EACH)
    is_prefill, start_ns = number % STEPS_EACH == 0, 10**12 + number * STEP_NS
    steps = records(
        "steps",
        start_ns=start_ns,
        end_ns=start_ns + STEP_NS - choose.integers(10**5, 10**6, len(number)),
        number=number + 1,
        stage=np.where(is_prefill, 0, 1),
        batch_size=AT_ONCE,
        tokens=np.where(is_prefill, 100 * AT_ONCE, AT_ONCE),
        device_ns=UNKNOWN_NS,
    )
    keys, wave_ns = choose.bytes(8 * REQUESTS), np.repeat(start_ns[is_prefill], AT_ONCE)
    key, arrived_ns = np.frombuffer(keys, "S8"), wave_ns - choose.integers(10**6, 10**9, REQUESTS)
    end_ns = wave_ns + STEPS_EACH * STEP_NS - 10**4

    def events(*timed: tuple[int, np.ndarray]) -> np.ndarray:
        sizes = {"prompt_tokens": 100, "cached_tokens": UNKNOWN_COUNT, "output_tokens": STEPS_EACH}
        every = np.concatenate(
            [records("request_events", key=key, event=e, start_ns=ns, **sizes) for e, ns in timed]
        )
        return np.roll(every[np.argsort(every["start_ns"], kind="stable")], 1000)  # as a ring lies

    ids = records("request_ids", key=key, text=np.frombuffer(keys.hex().encode(), "S16"), start_ns=arrived_ns)
    front_end = events(
        (requests.ARRIVED, arrived_ns),
        (requests.SENT, arrived_ns + 10**5),
        (requests.DELIVERED, end_ns + 10**6),
    )
    write_process(run, 1, {"request_events": front_end, "request_ids": ids})
    scheduler = events(
        (requests.QUEUED, arrived_ns + 2 * 10**5),
        (requests.SCHEDULED, wave_ns - 10**3),
        (requests.FIRST_TOKEN, wave_ns + STEP_NS - 10**4),
        (requests.FINISHED, end_ns),
    )
    loads = records(
        "loads", running=AT_ONCE, waiting=AT_ONCE, most_running=AT_ONCE, held_by=1, start_ns=start_ns
    )
    write_process(
        run, 2, {"steps": steps, "request_events": scheduler, "request_ids": ids, "loads": loads}, Rank()
    )
    return run


def event_costs(folder: Path) -> list[Ratio]:
    command = [
        BIN / "gpuprof-run",
        "-o",
        folder / "events",
        "--probes",
        PROGRAM.with_suffix(".toml"),
        sys.executable,
        PROGRAM,
    ]
    costs_us = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [Ratio(f"{name}, warm", us, None, "us", below=10) for name, us in costs_us.items()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        ratios = event_costs(Path(name))
        cost = cost_of(BIN / "gpuprof", "requests", write_run(Path(name) / "run"))
    ratios.append(Ratio("requests, of 1,000,000: CPU time", cost.cpu_s, None, "s", below=10))
    ratios.append(Ratio("Its memory", cost.peak_mb, None, "MB", below=1000))
    sys.exit(not print_ratios("", ratios))
