"""Every kind of callable behaves as before, and its work lies inside the span."""

import asyncio
import contextlib
import functools
import inspect
import pickle

import pytest
import torch

from gpuprof_auto import profile_method, profile_range

spanned = profile_method("span")


def work():
    torch.ones(1)


@contextlib.contextmanager
def expect_spans(*work_in_each):
    with torch.profiler.profile() as profile:
        yield
    spans = [event for event in profile.events() if event.name == "span"]
    assert all(span.is_user_annotation for span in spans)
    assert tuple(len(span.cpu_children) for span in spans) == work_in_each


@spanned
def add(a, b=2, *, c=3):
    """Adds."""
    work()
    return a + b + c


def test_function():
    assert (add.__name__, add.__doc__, str(inspect.signature(add))) == ("add", "Adds.", "(a, b=2, *, c=3)")
    assert pickle.loads(pickle.dumps(add)) is add
    with expect_spans(1, 1):
        assert add(1, c=4) == 7
        with pytest.raises(TypeError):
            add("text")


def test_every_kind_of_parameter():
    def function(a, b=1, /, c=2, *rest, span, opened=3, **others):
        return locals()

    for args, kwargs in [
        ((0,), {"span": 4}),
        ((0, 1, 2, 3), {"span": 4, "a": 5}),
        ((0,), {"c": 6, "span": 7}),
    ]:
        assert spanned(function)(*args, **kwargs) == function(*args, **kwargs)
    with pytest.raises(TypeError, match=r"function\(\) missing 1 required keyword-only argument: 'span'"):
        spanned(function)(0)
    assert spanned(lambda *, only: only)(only=8) == 8


def test_methods():
    class Base:
        method = spanned(lambda self, x: (self, x))
        static = spanned(staticmethod(lambda x: x))
        of_class = spanned(classmethod(lambda cls, x: (cls, x)))
        cached = spanned(functools.cache(lambda self, x: (self, x)))
        builtin = spanned(len)

    class Child(Base):
        pass

    child = Child()
    with expect_spans(*[0] * 8):
        assert (
            child.method(1)
            == Child.method(child, 1)
            == child.cached(1)
            == Child.cached(child, 1)
            == (child, 1)
        )
        assert (child.static(2), Child.static(2), child.builtin("abc")) == (2, 2, 3)
        assert child.of_class(3) == (Child, 3)
    assert Child.cached.cache_info().hits == 1


def test_methods_written_in_c():
    class Store(torch.distributed.HashStore):
        add = spanned(vars(torch.distributed.Store)["add"])  # pybind11

    class Stack(list):
        append = spanned(list.append)

    store, stack = Store(), Stack()
    with expect_spans(0, 0, 0):
        assert (store.add("key", 2), Store.add(store, "key", 3)) == (2, 5)
        stack.append(1)
    assert stack == [1]


def test_generator_has_a_span_each_time_it_runs():
    closed = []

    @spanned
    def echo():
        work()
        try:
            work()
            received = yield "first"
            yield received
        except KeyError:
            yield "caught"
        finally:
            closed.append(True)
        return "result"

    assert inspect.isgeneratorfunction(echo)
    with expect_spans(2, 0, 0, 0):
        generator = echo()
        assert next(generator) == "first"
        work()
        assert (generator.send("sent"), generator.throw(KeyError())) == ("sent", "caught")
        with pytest.raises(StopIteration, match="result"):
            next(generator)
    abandoned = echo()
    next(abandoned)
    abandoned.close()
    assert closed == [True, True]


def test_interleaved_coroutines_do_not_take_each_others_work():
    @spanned
    async def task(amount):
        for _ in range(amount):
            work()
        await asyncio.sleep(0)
        work()
        return amount

    async def main():
        return await asyncio.gather(task(2), task(3))

    assert inspect.iscoroutinefunction(task)
    with expect_spans(2, 3, 1, 1):
        assert asyncio.run(main()) == [2, 3]


def test_cancelling_reaches_the_coroutine():
    @spanned
    async def forever():
        try:
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            return "cancelled"

    async def main():
        task = asyncio.create_task(forever())
        await asyncio.sleep(0)
        task.cancel()
        return await task

    assert asyncio.run(main()) == "cancelled"


def test_async_generator():
    closed = []

    @spanned
    async def echo():
        try:
            work()
            await asyncio.sleep(0)
            yield (yield "first")
        except KeyError:
            yield "caught"
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    async def main():
        generator = echo()
        with expect_spans(1, 0, 0, 0):
            items = [
                await anext(generator),
                await generator.asend("sent"),
                await generator.athrow(KeyError()),
            ]
        await generator.aclose()
        return items, [item async for item in echo()]

    assert inspect.isasyncgenfunction(echo)
    assert asyncio.run(main()) == (["first", "sent", "caught"], ["first", None])
    assert closed == [True, True]


def test_a_context_managers_span_covers_the_block():
    @spanned
    @contextlib.contextmanager
    def forgiving():
        with contextlib.suppress(KeyError):
            yield "value"

    with expect_spans(1), forgiving() as value:
        work()
        raise KeyError
    assert value == "value"


def test_profile_range():
    with profile_range("span"):
        work()
    with expect_spans(1), profile_range("span", color="red"):
        work()


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="not a function or method"):
        spanned(dict)
