"""SGLang's own hooks, around calls that do nothing. Each call is one event."""

import json
import timeit
from types import SimpleNamespace

from gpuprof_auto.engines import sglang_rank


def queue(scheduler: object, req: object) -> None: ...
def release(retirer: object, req: object) -> None: ...
def bare(owner: object, req: object) -> None: ...


sglang_rank.follows_requests = True
req = SimpleNamespace(rid="f" * 32, is_retracted=False, origin_input_ids=[1] * 100, output_ids=[1] * 50)
req.finished, req.finished_reason = lambda: True, None


def cost_us(function: object) -> float:
    return min(timeit.repeat(lambda: function(None, req), number=2000, repeat=50)) / 2000 * 1e6


cases = {"A request is queued, with its id": queue, "Any other event": release}
print(json.dumps({name: cost_us(function) - cost_us(bare) for name, function in cases.items()}))
