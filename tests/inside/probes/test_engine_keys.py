"""The keys that make a probe table an engine's, used from outside the package."""

import pytest

TABLE = """
    version = 1
    engine = "toy"

    [[probe]]
    name = "pick"
    at = "toy:Engine.pick"
    role = "schedule"
    rank = "hooks:rank"
    idle_after = "hooks:picked_nothing"

    [[probe]]
    name = "launch"
    at = "toy:Engine.launch"
    describe = "hooks:describe"

    [[probe]]
    name = "sample"
    at = "toy:Engine.sample"
    role = "sample"
"""
REPLAY = """
    [[probe]]
    at = "toy:replay"
    graph_replay = true
"""
ENGINE = """
    import time

    class Engine:
        number = 3
        def pick(self, batch): return batch
        def launch(self, batch): pass
        def sample(self): time.sleep(0.02)

        def serve(self, *batches):
            for batch in batches:
                if self.pick(batch):
                    self.launch(batch)
                    self.sample()
"""
HOOKS = """
    def rank(engine, batch): return {"number": engine.number, "world_size": 4, "tp": 1, "pp": 1}
    def picked_nothing(result, engine, batch): return not result
    def describe(engine, size): return {"stage": "decode", "batch_size": size, "context": lambda: 10 * size}
"""


@pytest.fixture
def engine(project):
    project.write("probes.toml", TABLE)
    project.write("toy.py", ENGINE)
    project.write("hooks.py", HOOKS)
    project.write("main.py", "import toy; toy.Engine().serve(1, 2, 0, 3)")


def test_rank_idleness_and_a_context_that_comes_late(project, engine):
    run = project.profile("--probes probes.toml")
    (rank,), steps = run.manifest["ranks"], run.step_logs[0].steps
    assert (rank["rank"], rank["label"], rank["world_size"], run.warnings) == (3, "TP-1-PP-1", 4, [])
    assert steps["follows_idle"].tolist() == [0, 0, 1]
    assert steps["context"].tolist() == [10, 20, 30]


def test_roles_and_graph_replays_reach_the_log(project, engine):
    project.write("probes.toml", TABLE, REPLAY)
    project.write(
        "toy.py", ENGINE.replace("batch): pass", "batch): replay(), replay()"), "def replay(): pass"
    )
    (log,) = project.profile("--probes probes.toml").step_logs
    assert {name: log.roles.get(name) for name in ("pick", "launch", "sample")} == {
        "pick": "schedule",
        "launch": None,
        "sample": "sample",
    }
    assert log.steps["graph_replays"].tolist() == [2, 2, 2]


def test_a_step_of_two_calls(project, engine):
    table = TABLE.replace(':describe"', ':describe"\nends_step = "hooks:never"') + "ends_step = true"
    project.write("probes.toml", table)
    project.write("hooks.py", HOOKS, "def never(result, engine, batch): return False")
    steps = project.profile("--probes probes.toml").step_logs[0].steps
    assert len(steps) == 3 and (steps["end_ns"] - steps["start_ns"]).min() >= 20e6


@pytest.mark.parametrize("wrong", ["'3'", "3, 'role': '../decode'"])
def test_a_wrong_rank_costs_its_probe_only(project, engine, wrong):
    project.write("hooks.py", HOOKS.replace("engine.number", wrong))
    run = project.profile("--probes probes.toml")
    assert (run.warnings, run.manifest["ranks"][0]["steps"]) == (["probe-failed"], {"decode": 3})
