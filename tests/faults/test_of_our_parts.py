"""Probes that no longer fit, and hooks and back ends that raise."""

import pytest

from tests.support.snippets import DECODE, TOKEN_LOOP


def test_an_engine_whose_targets_moved_changed_and_return_something_new(project, unharmed):
    project.write("sglang-1.0.1.dist-info/METADATA", "Name: sglang\nVersion: 1.0.1")
    project.write(
        "sglang/srt/managers/scheduler.py",
        """
        class Scheduler:
            def process_input_requests(self, *, inbox):
                return inbox
            def run_batch(self, *, plan):
                yield from plan
            async def process_batch_result(self):
                return "done"
            get_next_batch_to_run = property(lambda self: 5)
        """,
    )
    project.write(
        "main.py",
        """
        import asyncio, inspect
        from sglang.srt.managers.scheduler import Scheduler
        scheduler = Scheduler()
        for _ in range(2):
            print(scheduler.process_input_requests(inbox=1), list(scheduler.run_batch(plan="ab")))
            print(asyncio.run(scheduler.process_batch_result()), scheduler.get_next_batch_to_run)
        print(inspect.signature(Scheduler.run_batch))
        """,
    )
    summary = unharmed("--capture decode:2").stderr.partition("summary of")[2]
    assert "missing model_runner.forward: there is no module" in summary
    assert "probe scheduler.run_batch failed with TypeError and is now off" in summary
    assert "decode:2 never started" in summary


HOOKS = """
    import contextlib, itertools, os

    class Unprintable(Exception):
        __str__ = None

    def failing(result):
        calls = itertools.count(1)
        def hook(*args, **kwargs):
            if next(calls) == int(os.environ["FAILING_CALL"]):
                raise Unprintable
            return result
        return hook

    def context(enter, leave):
        kind = type("Context", (), {"__enter__": enter, "__exit__": leave})
        return lambda *args: kind()

    describe, label, details = failing({"stage": "decode"}), failing("label"), failing({})
    before, after, around = failing(None), failing(None), failing(contextlib.nullcontext())
    entering, leaving = context(failing(None), lambda *args: None), context(lambda self: None, failing(None))
"""
KEY_OF_HOOK = {name: name for name in ("describe", "label", "details", "before", "after", "around")}
KEY_OF_HOOK |= {"entering": "around", "leaving": "around"}


@pytest.mark.parametrize("failing_call", ["1", "3"])
def test_every_hook_of_a_plug_in_raises(project, unharmed, nvtx_listener, failing_call):
    probes = [
        f'[[probe]]\nat = "other.engine:{name}"\n{key} = "other.hooks:{name}"'
        + "\nphase = true" * (key == "details")
        for name, key in KEY_OF_HOOK.items()
    ]
    project.write("other/probes.toml", 'version = 1\nengine = "other"', *probes)
    project.write("other/__init__.py", "")
    project.write("other/hooks.py", HOOKS)
    project.write("other/engine.py", *(f"def {name}(n): return n + 1" for name in KEY_OF_HOOK))
    project.write("other-1.dist-info/METADATA", "Name: other\nVersion: 1")
    project.write("other-1.dist-info/entry_points.txt", "[gpuprof_auto.engines]\nother = other:probes.toml")
    project.write(
        "main.py",
        "from other import engine",
        f"print([getattr(engine, name)(n) for n in range(5) for name in {list(KEY_OF_HOOK)}])",
    )
    run = unharmed(
        "--nvtx all", PYTHONPATH=str(project.path), FAILING_CALL=failing_call, **nvtx_listener.variables
    )
    assert sorted(warning["message"] for warning in run.manifest["warnings"]) == [
        f"probe {name} failed with Unprintable and is now off" for name in sorted(KEY_OF_HOOK)
    ]


def test_every_call_of_a_back_end_raises_in_turn(project, unharmed):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        from unittest.mock import patch

        def fail(*args, **kwargs):
            raise RuntimeError("out of order")

        def stop_and_fail(stop=torch.autograd._disable_profiler):
            stop()
            fail()

        for target, replacement in {
            "torch.autograd.profiler.profile.config": fail,
            "torch.autograd._prepare_profiler": fail,
            "torch.autograd._enable_profiler": fail,
            "torch.autograd._disable_profiler": stop_and_fail,
            "torch._C._autograd._ProfilerResult.save": fail,
        }.items():
            with patch(target, replacement):
                print(generate(3), torch.autograd._profiler_enabled())
        print(generate(3))
        """,
    )
    windows = ",".join(f"decode:2:start_step={2 + 3 * turn}" for turn in range(6))
    run = unharmed(f"--capture {windows}")
    assert [status for status, _ in run.captured()] == ["failed"] * 5 + ["complete"]
    assert run.stderr.partition("summary of")[2].count("out of order") == 5
    assert run.trace().steps == [DECODE] * 2
