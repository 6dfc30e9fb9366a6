import pytest


@pytest.fixture
def unharmed(project):
    """Runs main.py bare and profiled, each inside `around`. They must print and exit alike."""

    def run(options="", around=(), **variables):
        directory, program = project.path / "out" / "run", ["python", "main.py"]
        bare = project.run(*around, *program, expect=None, **variables)
        assert bare.stdout, bare.stderr
        launcher = ["gpuprof-run", "-o", directory, "--profile-id=id", *options.split()]
        profiled = project.run(
            *around, *launcher, *program, directory=directory, expect=bare.returncode, **variables
        )
        assert profiled.stdout == bare.stdout
        assert profiled.stderr.count("Traceback") == bare.stderr.count("Traceback"), profiled.stderr
        return profiled

    return run
