"""Feeds our parsers mutated input. Each case must give a result or an InputError, in bounded time and memory.

python -m tests.faults.fuzzing TARGET SEED CASES
"""

import gzip
import re
import resource
import shutil
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from random import Random

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.finish.finish import finish_run
from gpuprof_auto.outside.history.coverage import select_period
from gpuprof_auto.outside.live.status import read_status
from gpuprof_auto.outside.page.write import render_page
from gpuprof_auto.outside.report.build import build_report
from gpuprof_auto.outside.report.text import whole_text
from gpuprof_auto.outside.writer.convert import convert
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.settings.probe_table import read_table
from gpuprof_auto.settings.windows import parse_windows

ROOT = Path(__file__).parents[2]
RUN = ROOT / "tests/released/run-v1"
SECONDS_A_CASE, MOST_BYTES = 60, 4 << 30
TOKEN = re.compile(rb'"[^"\n]*"|[\w.]+')
ODD_TOKENS = [
    *b'0 -1 1e999 -1e30 1e-9 NaN null true [] {} "" "\\ud800" "X" "B" "E" "M" "f" "kernel" "step[]"'.split(),
    *(b'"step[DECODE bs=%d]"' % size for size in (0, 10**30)),
    *(b"%d" % 2**bits for bits in (31, 53, 63, 64)),
    *(b"9" * 5000, b"[" * 5000, "\u0663\u00b2".encode(), b"\xff", b"\0"),
]
ODD_WORDS = [(n % 2**64).to_bytes(8, "little") for n in (0, 1, -1, 2**31, 2**40, 2**60, 2**63, 2**63 - 1)]


def mutate(content, random, is_text):
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 8])):
        at = random.randrange(min(len(content), random.choice([200, len(content), len(content)])) + 1)
        end, kind = at + random.choice([1, 8, 100]), random.random()
        if kind < 0.7 and not is_text:
            content[at // 8 * 8 : at // 8 * 8 + 8] = random.choice(ODD_WORDS)
        elif kind < 0.7 and (token := TOKEN.search(content, at)):
            content[token.start() : token.end()] = random.choice(ODD_TOKENS)
        elif kind < 0.85:
            content[at:end] = random.randbytes(end - at)
        elif kind < 0.95:
            content[at:end] = content[at:end] * random.choice([0, 2, 50])
        else:
            del content[at:]
    return bytes(content)


def report_on(path):
    report, series = build_report(select_period(Sources([path])))
    return list(whole_text(report)), render_page(path, "", report, series)


def windows(folder, random):
    sample = b"prefill:2, decode:5:min_batch=64:slower=1.5x:max_seconds=0.5,any:20:start_step=9:repeat=3"
    parsed = parse_windows(mutate(sample, random, is_text=True).decode(errors="surrogateescape"))
    assert parse_windows(",".join(map(str, parsed))) == parsed


def probe_table(folder, random):
    sample = (ROOT / "gpuprof_auto/engines/transformers.toml").read_bytes()
    (path := folder / "probes.toml").write_bytes(mutate(sample, random, is_text=True))
    read_table(path, "package")


def step_log(folder, random):
    run = RunDirectory(shutil.copytree(RUN, folder / "run", ignore=shutil.ignore_patterns("*.gz")))
    path = random.choice(sorted(run.processes.glob("*/steps.ring")))
    path.write_bytes(mutate(path.read_bytes(), random, is_text=False))
    read_status([run], [])
    report_on(run.path)
    finish_run(run)


def trace(folder, random):
    sample = gzip.decompress(min(RUN.glob("*-TP-0-DECODE*")).read_bytes())
    (path := folder / "trace.json").write_bytes(mutate(sample, random, is_text=True))
    report_on(path)
    convert(path, folder / "out.json", None, None, "object")


TARGETS = {target.__name__: target for target in (windows, probe_table, step_log, trace)}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("error")  # NumPy's would reach the user
    target, first, outcomes = TARGETS[sys.argv[1]], int(sys.argv[2]), Counter()
    for seed in range(first, first + int(sys.argv[3])):
        signal.alarm(SECONDS_A_CASE)
        with tempfile.TemporaryDirectory() as folder:
            try:
                target(Path(folder), Random(seed))
                outcomes["results"] += 1
            except InputError:
                outcomes["refusals"] += 1
            except Exception:
                outcomes["failures"] += 1
                sys.excepthook(*sys.exc_info())
                print(f"that was seed {seed}", file=sys.stderr)
    print(dict(outcomes))
    sys.exit(bool(outcomes["failures"]))
