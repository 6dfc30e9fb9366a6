"""Programs and histories for runs that outlast their step logs."""

from prometheus_client.parser import text_string_to_metric_families

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.history.refresh import refresh
from gpuprof_auto.outside.runs.step_log import read_step_log, trim

# It ends with its standard input, and prints how many steps it ran.
STEADY_LOOP = """
    import select, sys, time

    def step():
        time.sleep(0.001)

    steps = 0
    while not select.select([sys.stdin], [], [], 0)[0]:
        step()
        steps += 1
    print(steps)
"""
STEADY_OPTIONS = "--step-function __main__:step=decode"


def summarized(run):
    refresh(Sources([run]))
    return run


def without_early_steps(run, kept):
    """As if the ring had come round, with the last `kept` steps left."""
    logs = {path: read_step_log(path) for path in run.glob("processes/*/steps.ring")}
    latest_ns = max(log.steps["start_ns"][-kept] for log in logs.values() if len(log.steps))
    for path, log in logs.items():
        since_ns = log.steps["start_ns"][-kept] if len(log.steps) else latest_ns
        for kind, records in log.records.items():
            log.records[kind] = records[records["start_ns"] >= since_ns]
        trim(path, log)
    return run


def samples_of(text):
    """By name and the values of the labels but `run`, in the order of their names."""
    return {
        (
            sample.name.removeprefix("gpuprof_"),
            *(v for k, v in sorted(sample.labels.items()) if k != "run"),
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def samples_in(file):
    return samples_of(file.read_text()) if file.exists() else {}
