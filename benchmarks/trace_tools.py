"""Converting and merging, beside the code in the sglang 0.5.4 wheel.

The argument is a real torch trace, from which the ranks to merge are made.
"""

import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.large_traces import write_ranks, write_rpd
from benchmarks.processes import Cost, cost_of, median_cost_of
from benchmarks.ratios import Ratio, print_ratios
from tests.engines.downloads import wheel
from tests.support.programs import BIN

RANK_MEGABYTES = 366 / 8


def sglang_cost(folder: Path, module: str, call: str) -> Cost:
    """The one module alone, so that importing SGLang does not count against it."""
    with zipfile.ZipFile(wheel("sglang", "0.5.4")) as archive:
        source = archive.read(f"sglang/srt/utils/{module}.py").decode()
    (script := folder / f"{module}.py").write_text(f"{source}\n{call}\n")
    return cost_of(sys.executable, script)


def converting(folder: Path) -> Iterator[Ratio]:
    rpd, output = folder / "trace.rpd", folder / "out.json.gz"
    write_rpd(rpd, 1_000_000)
    theirs = sglang_cost(folder, "rpd_utils", f"rpd_to_chrome_trace({str(rpd)!r})")
    ours = median_cost_of(BIN / "gpuprof", "convert", rpd, "-o", output)
    yield Ratio("Convert 1,000,000 ops: CPU", ours.cpu_s, theirs.cpu_s, "s", most_ratio=1 / 10)
    yield Ratio("Convert 1,000,000 ops: memory", ours.peak_mb, theirs.peak_mb, "MB", below=500)
    rpd.unlink()
    write_rpd(rpd, 10_000_000)
    larger = cost_of(BIN / "gpuprof", "convert", rpd, "-o", output)
    yield Ratio("Convert 10,000,000 ops: CPU", larger.cpu_s, None, "s", below=round(11 * ours.cpu_s))
    yield Ratio("Convert 10,000,000 ops: memory", larger.peak_mb, None, "MB", below=2000)


def merging(folder: Path, source: Path) -> Iterator[Ratio]:
    for ranks in (8, 32):
        write_ranks(traces := folder / f"{ranks}-ranks", source, ranks, RANK_MEGABYTES)
        ours = median_cost_of(BIN / "gpuprof", "merge", traces, "-o", folder / "out.json.gz")
        theirs = None
        if ranks == 8:
            theirs = sglang_cost(
                folder, "profile_merger", f"ProfileMerger({str(traces)!r}, 'run').merge_chrome_traces()"
            )
            yield Ratio("Merge 8 ranks, 366 MB: CPU", ours.cpu_s, theirs.cpu_s, "s", most_ratio=1 / 8)
        yield Ratio(f"Merge {ranks} ranks: memory", ours.peak_mb, theirs and theirs.peak_mb, "MB", below=250)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        ratios = [*merging(Path(name), Path(sys.argv[1])), *converting(Path(name))]
    sys.exit(not print_ratios("SGLang", ratios))
