from tests.support.gpu_double import gpu_double

TABLE = """
    version = 1
    [[probe]]
    name = "startup.load"
    at = ["__main__:load", "__main__:load_part"]
    phase = true
"""


def test_a_phase_is_recorded_once_and_one_that_never_ends_is_named(project):
    project.write("probes.toml", TABLE)
    project.write(
        "main.py",
        gpu_double(),
        """
        def load_part(dies):
            gpu.free_bytes -= 16_000_000_000
            if dies:
                os._exit(9)

        def load(dies):
            load_part(dies)

        load(False)
        load(True)
        """,
    )
    run = project.profile("--probes probes.toml", expect=9)
    free = [(phase["free_bytes_before"], phase["free_bytes_after"]) for phase in run.manifest["phases"]]
    assert free == [(80 * 10**9, 64 * 10**9), (64 * 10**9, None)]
    assert "startup: load 0.0 s (took 16.0 GB)" in run.stderr and "and never ended" in run.stderr


def test_endless_phases_do_not_fill_the_journal(project):
    project.write("probes.toml", TABLE)
    project.write("main.py", "def load(): pass\nfor _ in range(1500): load()")
    phases = project.profile("--probes probes.toml").manifest["phases"]
    assert (len(phases), phases[0]["freed_bytes"]) == (1000, None)
