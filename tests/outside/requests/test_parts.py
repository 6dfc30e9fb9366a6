"""A request's parts and cause, on a scripted server: with a GPU behind it, and without."""

import random

import pytest

from tests.support.answers import report_of, requests_of
from tests.support.scripted_server import ScriptedServer


@pytest.fixture(params=["cpu", "gpu", "scheduler apart"])
def setting(request):
    return request.param


@pytest.fixture
def server(setting):
    return ScriptedServer(has_gpu=setting != "cpu").warm_up()


@pytest.fixture
def ask(server, setting, tmp_path):
    def ask(name="it"):
        if not (tmp_path / "run").exists():
            server.write(tmp_path / "run", is_apart=setting == "scheduler apart")
        (found,) = (one for one in requests_of(tmp_path / "run").requests if one.id == name)
        assert sum(found.parts_ms.values()) == pytest.approx(found.total_ms, abs=1e-4)
        return found

    return ask


def parts(request):
    return {part: round(ms) for part, ms in request.parts_ms.items() if round(ms)}


def test_a_request_alone_is_not_blamed_on_anything(server, ask):
    server.serve_alone("it", prompt=300, output=21)
    it = ask()
    assert (parts(it), it.cause, it.next_step) == ({"prefill": 40, "decode": 200}, "decode", None)
    assert (round(it.ttft_ms), round(it.tpot_ms), it.prompt_tokens, it.output_tokens) == (40, 10, 300, 21)
    assert "about what a request of its size takes alone" in it.sentence


@pytest.mark.parametrize(
    ("held_by", "words"),
    [("limit", "behind the limit of 8 running"), ("cache", "the KV cache was full"), (None, "for no reason")],
)
def test_the_reason_for_a_queue_is_the_schedulers_own(server, ask, held_by, words):
    server.arrive("it", 100)
    server.load(8, 1, held_by, cache_use=0.95)
    server.decode(180, batch=8)
    server.load(8, 0)
    server.start("it", 100)
    server.decode(300)  # longer than the wait, but no longer than alone
    server.finish("it", 301)
    it = ask()
    assert (parts(it), it.cause, it.reason) == (
        {"queued": 1800, "prefill": 20, "decode": 3000},
        "queued",
        held_by,
    )
    assert it.sentence.startswith("1.8 s to the first token, 1.8 s of it queued") and words in it.sentence


def test_the_prefills_that_held_up_its_decode_are_named(server, ask):
    server.arrive("it", 100)
    server.start("it", 100)
    for name, tokens in (("a", 900), ("b", 1900), ("c", 900)):
        server.decode(20)
        server.arrive(name, tokens)
        server.start(name, tokens)
        server.finish(name, 1)
    server.finish("it", 61)
    it = ask()
    assert (parts(it), it.cause) == ({"prefill": 20, "decode": 600, "other_prefills": 400}, "other_prefills")
    assert (it.behind[0], set(it.behind)) == ("b", {"a", "b", "c"})
    assert "40% of its decode" in it.sentence and "b (1,900 tokens)" in it.sentence


def test_a_scheduler_that_is_busy_with_a_prefill_is_no_slow_front_end(server, ask):
    server.arrive("long", 4900)
    server.event("long", "scheduled")
    server.event("it", "arrived")
    server.event("it", "sent")
    server.prefill(4900)  # on a GPU the host is back at once, and schedules the next request behind it
    server.event("it", "queued", 100)
    server.start("it", 100)
    server.event("long", "first_token")
    server.finish("long", 1)
    server.finish("it", 1)
    it = ask()
    assert (parts(it), it.cause, it.reason, it.behind) == (
        {"queued": 500, "prefill": 20},
        "queued",
        "prefills",
        ["long"],
    )


def test_a_short_prompt_that_shares_a_step_with_a_long_one(server, ask):
    for name, tokens in (("it", 100), ("long", 4001)):
        server.arrive(name, tokens)
        server.event(name, "scheduled")
    server.prefill(4101, batch=2)
    server.sync()
    for name in ("it", "long"):
        server.event(name, "first_token")
        server.finish(name, 1)
    assert (parts(ask()), ask().behind) == ({"prefill": 20, "other_prefills": 400}, ["long"])
    assert (ask("long").cause, ask("long").next_step) == ("prefill", None)


def test_its_own_chunks_are_its_own_prefill(server, ask):
    server.arrive("it", 1500)
    for cached in (300, 700, 1100):
        server.event("it", "scheduled", cached=cached)
        server.prefill(400)
    server.sync()
    server.event("it", "first_token")
    server.finish("it", 1)
    assert (parts(ask()), ask().cached_tokens) == ({"prefill": 150}, 300)


def test_a_preemption_lasts_until_its_context_is_back(server, ask):
    server.arrive("it", 100)
    server.start("it", 100)
    for _ in range(2):
        server.decode(10)
        server.event("it", "preempted")
        server.decode(30)
        server.event("it", "resumed")
        server.prefill(400)
        server.sync()
    server.finish("it", 23)
    it = ask()
    assert (parts(it), it.cause, it.preemptions) == (
        {"prefill": 20, "decode": 200, "preempted": 700},
        "preempted",
        2,
    )


@pytest.mark.parametrize("is_idle", [False, True], ids=["in decode", "before the scheduler sees it"])
def test_a_stall_keeps_its_own_cause(server, ask, is_idle):
    server.event("it", "arrived")
    server.event("it", "sent")
    server.collect(400 * is_idle)
    server.event("it", "queued", 100)
    server.start("it", 100)
    server.decode(10)
    server.collect(400 * (not is_idle))
    server.decode(10)
    server.finish("it", 21)
    it = ask()
    assert (parts(it), it.cause, it.reason) == (
        {"prefill": 20, "decode": 200, "stalled": 400},
        "stalled",
        "gc",
    )
    assert "gc.freeze()" in it.next_step


def test_a_short_prompt_whose_prefill_stalls_is_not_called_long(server, ask):
    server.arrive("it", 100)
    server.event("it", "scheduled")
    server.step("prefill", 720, 1, 100)
    server.sync()
    server.event("it", "first_token")
    server.finish("it", 1)
    assert parts(ask()) == pytest.approx({"prefill": 20, "stalled": 700}, abs=2)  # its usual time is a fit
    assert ask().cause == "stalled"


def test_a_slow_front_end_counts_on_both_ways(server, ask):
    server.event("it", "arrived")
    server.wait(100)
    server.event("it", "sent")
    server.event("it", "queued", 100)
    server.start("it", 100)
    server.decode(10)
    server.event("it", "finished", output=11)
    server.collect(300, server.front_end)
    server.event("it", "delivered")
    it = ask()
    assert (parts(it), it.cause, it.reason) == (
        {"front_end": 400, "prefill": 20, "decode": 100},
        "front_end",
        "gc",
    )


def test_a_large_batch_makes_decode_the_cause(server, ask):
    server.arrive("it", 100)
    server.start("it", 100)
    server.load(8, 0)
    server.decode(100, batch=8, ms=25)
    server.finish("it", 101)
    assert (
        ask().sentence
        == "2.5 s in all, 2.5 s of it in decode, among 8 running requests. Alone, that takes 1.0 s."
    )


def test_how_requests_end(server, ask):
    server.arrive("gave-up", 100)
    server.arrive("stop-string", 100)
    server.start("stop-string", 100)
    server.event("gave-up", "aborted")
    server.event("stop-string", "delivered", output=4)
    server.event("stop-string", "aborted", output=5)
    server.event("unheard", "arrived")
    server.event("unheard", "sent")
    server.decode(50)
    assert (ask("gave-up").finish, ask("gave-up").ttft_ms, parts(ask("gave-up"))) == (
        "aborted",
        None,
        {"queued": 20},
    )
    assert (ask("stop-string").finish, ask("stop-string").output_tokens) == ("finished", 4)
    assert (ask("unheard").finish, parts(ask("unheard"))) == ("unfinished", {"queued": 500})


def test_an_id_that_is_used_again_is_another_request(tmp_path):
    server = ScriptedServer()
    for output in (11, 31, 21):
        server.serve_alone("same", output=output)
    found = requests_of(server.write(tmp_path)).requests
    assert [(one.id, round(one.total_ms)) for one in found] == [("same", 320), ("same", 220), ("same", 120)]


@pytest.mark.parametrize("seed", range(20))
def test_parts_add_up_whatever_events_were_logged(seed, tmp_path):
    choose, server = random.Random(seed), ScriptedServer(has_gpu=seed % 2).warm_up()
    events = [
        "arrived",
        "sent",
        "queued",
        "scheduled",
        "first_token",
        "preempted",
        "resumed",
        "finished",
        "delivered",
    ]
    for _ in range(400):
        server.event(
            choose.choice("abcdef"), choose.choice(events), choose.randrange(500), output=choose.randrange(9)
        )
        choose.choice(
            [lambda: server.decode(1), lambda: server.prefill(300), lambda: server.collect(50), server.idle]
        )()
    for one in requests_of(server.write(tmp_path)).requests:
        assert min(one.parts_ms.values()) >= 0 and sum(one.parts_ms.values()) == pytest.approx(
            one.total_ms, abs=1e-4
        )
        assert (one.ttft_ms or 0) <= one.total_ms


def test_the_report_leads_with_what_sets_the_slowest_apart(tmp_path):
    server = ScriptedServer()
    for number in range(200):
        server.arrive(name := f"r{number}", 100)
        server.load(8, 1, "limit")
        server.decode(790 * (number in (50, 150)), batch=8)
        server.load(1, 0)
        server.start(name, 100)
        server.decode(5)
        server.collect(200 * (number in (7, 9)))
        server.decode(5)
        server.finish(name, 11)
    first, between = report_of(server.write(tmp_path)).findings[:2]
    assert first.sentence == (
        "The time to the first token is 7.9 s for the slowest 1% of 200 requests, and 20.0 ms for the"
        " median one."
        " Of the difference, 7.9 s is spent queued behind the limit of 8 running requests."
    )
    assert "--max-running-requests" in first.next_step
    assert between.sentence.endswith(
        "and 10.0 ms for the median one. Of the difference, 20.0 ms is spent in stalls (generation-2 GC)."
    )


def test_even_requests_are_no_finding(tmp_path):
    kinds = [finding.kind for finding in report_of(ScriptedServer().warm_up().write(tmp_path)).findings]
    assert kinds == ["healthy", "request_times", "request_times"]
