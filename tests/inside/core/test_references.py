"""Every way through the core gives back the references and the memory that it took."""

import ast

PROGRAM = """
    import collections, contextlib, contextvars, gc, itertools, sys, tracemalloc
    from gpuprof_auto.inside import core
    from gpuprof_auto.rundir.step_log import PAUSES, SPANS, STACK, STACKS

    class Held(int):
        pass

    argument, token, memory, size = Held(1), Held(2), memoryview(bytearray(1 << 16)), 10**6
    describe = {"stage": "decode", "batch_size": size, "mode": token}
    namespace = {"_is_profiler_enabled": True}

    def answer(*args, **kwargs): return token
    def refuse(*args, **kwargs): return False
    def ignore(*args, **kwargs): pass
    def fail(*args, **kwargs): raise ValueError(argument)
    def interrupt(*args, **kwargs): raise KeyboardInterrupt(argument)
    def late(): return size
    def claim(ring, claimed): return memory, 4096, 1 << 16

    def scope(hook, begin, end):
        made = core.Scope()
        made.code, made.ring, made.when = 1, SPANS, 1
        made.hook, made.begin, made.end, made.fail = hook, begin, end, ignore
        return made

    def scopes():
        for hook in (None, answer, refuse, ignore, fail, interrupt):
            for begin in (answer, ignore, fail):
                for end in (None, answer, fail, interrupt):
                    both = (scope(None, answer, answer), scope(hook, begin, end))
                    with contextlib.suppress(KeyboardInterrupt):
                        core.enter(both, 1, argument, key=argument).leave()
                    with contextlib.suppress(KeyboardInterrupt), core.enter(both, 0, argument):
                        pass
        core.enter((scope(None, answer, answer),), 1, argument)  # never left

    class Source:
        stage, is_counted, step_begins, step_has_ended = "other", True, ignore, ignore
        def describe(self, change, key): return change if change is None else describe | change()
        def may_be_step(self): return self.is_counted

    source, progress, current = Source(), core.Progress(), contextvars.ContextVar("step", default=None)

    def steps():
        core.attach_recorder(progress, source, current, collections.deque(maxlen=1))
        for change in ({}, {"context": late}, {"context": fail}, {"context": answer}, {"stage": token},
                       {"tokens": argument}, {"warmup": argument}):
            for progress.is_armed, progress.notify_from_step in ((True, 0), (False, 2**60)):
                for source.step_begins, source.step_has_ended in itertools.product((answer, fail), repeat=2):
                    with contextlib.suppress(TypeError, ValueError):
                        step = core.begin_step(source, change.copy, key=argument)
                        core.begin_step(source, change.copy, key=argument)  # nested
                        step.device_marks = token
                        core.step_returns(step)
                        step.stop_clock()
                        step.set_device_time(size)
        progress.notify_from_step = 0
        for source.is_counted, change in ((False, dict), (True, None), (True, fail)):
            with contextlib.suppress(ValueError):
                core.begin_step(source, change, key=argument)

    def records():
        core.start_log(claim)
        core.use_tally(memory)
        core.log_span(PAUSES, 1, size)
        core.log_record(STACKS, STACK.pack(1, b"", 1))
        core.write(memory, 0, b"text")
        for phase in ("start", "stop"):
            core.on_gc(phase, {"generation": 2})
        core.log_idleness()
        core.clear_tally()
        core.watch_torch(namespace, ignore)
        core.holds(2)

    def shields():
        core.shielded(answer, argument, key=argument)
        with contextlib.suppress(ValueError):
            core.shielded(fail, argument)
        core.shielded(core.after_shield, ignore)
        core.call_on_main_thread(ignore)

    def leak():
        leaked.append([argument])

    def counts():
        gc.collect()
        held = [argument, token, memory, size, describe, namespace, answer, ignore, fail, late, claim]
        held += [source, progress, current]
        return sum(map(sys.getrefcount, held)), tracemalloc.get_traced_memory()[0]

    leaked, gained = [], {}
    tracemalloc.start()
    for work in (records, scopes, steps, shields, leak):
        for _ in range(20):
            work()
        before = counts()
        for _ in range(200):
            work()
        gained[work.__name__] = [round((now - then) / 200) for now, then in zip(counts(), before)]
    print(gained)
"""


def test_nothing_is_leaked(project):
    gained = ast.literal_eval(project.run("python", project.write("main.py", PROGRAM)).stdout)
    references, size = gained.pop("leak")
    assert references == 1 and size >= 56  # the check can fail
    assert {work: references for work, (references, _) in gained.items()} == dict.fromkeys(gained, 0)
    assert max(size for _, size in gained.values()) < 16  # the smallest object
