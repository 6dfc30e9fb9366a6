"""`gpuprof requests` on real SGLang and vLLM, against clients, engines and injected troubles.

The arguments, if any, are the rounds and the engines.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.scores import Score, print_scores
from tests.engines.request_trials import found_by_id, has_its_cause, has_its_counts, is_close, trials_on
from tests.support.models import save_tiny_llama


def scores_of(engine: str, rounds: int, folder: Path) -> list[Score]:
    with trials_on(engine, save_tiny_llama(folder / "model"), folder) as (trials, run):
        for _ in range(rounds):
            for _ in range(5):
                trials.alone()
            trials.each_trouble()
        trials.server.stop()
    found = found_by_id(run)
    pairs = [(sent, found[sent.id]) for sent in trials.sent if sent.id in found]
    for sent, ours in pairs:
        if sent.cause and not has_its_cause(sent, ours):
            print(f"{engine}: {sent.cause} was called {ours['cause']}: {ours['parts_ms']}", file=sys.stderr)
        if sent.engine_ms and not is_close(ours["total_ms"], sent.engine_ms):
            print(f"{engine}: {sent.engine_ms:.1f} ms were counted as {ours['parts_ms']}", file=sys.stderr)
    outcomes = {
        "found, with its token counts": [
            s.id in found and has_its_counts(s, found[s.id]) for s in trials.sent
        ],
        "total time": [is_close(ours["total_ms"], s.engine_ms) for s, ours in pairs if s.engine_ms],
        "time to the first token": [
            is_close(ours["ttft_ms"], s.engine_ttft_ms) for s, ours in pairs if s.engine_ttft_ms
        ],
        "the cause": [has_its_cause(sent, ours) for sent, ours in pairs if sent.cause],
    }
    return [
        Score(f"{engine}: {name}", own, at_least=0.95 if name == "the cause" else 1)
        for name, own in outcomes.items()
        if own
    ]


if __name__ == "__main__":
    scores = []
    for engine in sys.argv[2:] or ["1.0.1", "0.5.4", "vllm"]:
        with tempfile.TemporaryDirectory() as name:
            scores += scores_of(engine, int(sys.argv[1]) if sys.argv[1:] else 10, Path(name))
    sys.exit(not print_scores(scores))
