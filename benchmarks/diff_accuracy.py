"""How often `gpuprof diff --fail-above 3%` flags a 5% regression, and passes identical code, on real runs."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.scores import Score, print_scores
from tests.support.programs import Project

PROGRAM = Path(__file__).with_name("programs") / "steady_loop.py"
COMPARISONS = 20


def run_once(project: Project, seed: int, regression: float) -> Path:
    options = f"--probes {PROGRAM.with_suffix('.toml')}"
    return project.profile(options, "python", PROGRAM, seed, regression).directory


def compare(project: Project, old: Path, new: Path) -> tuple[int, str | None]:
    """The exit status, and the span that changed most."""
    done = project.run("gpuprof", "diff", old, new, "--fail-above=3%", "--json", expect=None)
    spans = json.loads(done.stdout)["stages"]["decode"]["spans"]
    return done.returncode, spans[0]["name"] if spans else None


if __name__ == "__main__":
    statuses, flagged = [], []
    with tempfile.TemporaryDirectory() as name:
        project = Project(Path(name))
        for seed in range(0, 3 * COMPARISONS, 3):
            old, same, slower = (run_once(project, seed + n, share) for n, share in enumerate((0, 0, 0.05)))
            statuses.append(compare(project, old, same)[0])
            flagged.append(compare(project, old, slower) == (1, "sample"))
    scores = [
        Score("A 5% regression is flagged, and its span named", flagged, at_least=0.95),
        Score("Identical code passes", [status == 0 for status in statuses], at_least=0.95),
        Score("Identical code is called slower", [status == 1 for status in statuses]),
    ]
    sys.exit(not print_scores(scores))
