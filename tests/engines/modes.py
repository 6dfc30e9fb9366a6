"""What the tests of the engines' production modes share."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

from gpuprof_auto.outside.runs.step_log import read_step_log
from gpuprof_auto.settings.windows import STAGES


def variant(model, folder, **fields):
    """Another architecture of the same size, for an engine to fill with dummy weights."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


def together(*requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: request(), requests))


def logs_by_rank(run):
    folders = [next(run.directory.glob(f"processes/*-{rank['pid']}")) for rank in run.manifest["ranks"]]
    return [read_step_log(folder / "steps.ring") for folder in folders]


def of_stage(log, *stages):
    return log.steps[[STAGES[code] in stages for code in log.steps["stage"]]]


def pauses(log, name):
    return log.pauses[[log.name(code) == name for code in log.pauses["name"]]]


def pieces_and_steps(run, **fields):
    """Of each rank's capture that has these fields."""
    captures = [c for c in run.manifest["captures"] if fields.items() <= c.items()]
    assert {capture["status"] for capture in captures} == {"complete"}, captures
    return [(c["pieces"], [step["number"] for step in c["steps"]]) for c in captures]
