"""Requests for a terminal."""

from collections.abc import Iterator

from gpuprof_auto.outside.requests.answer import Percentiles, Requests
from gpuprof_auto.outside.requests.parts import PARTS
from gpuprof_auto.outside.tables import Table, bullet
from gpuprof_auto.outside.words import counted, in_time

_MOST_SENTENCES = 5


def requests_text(answer: Requests, shows_tails: bool) -> Iterator[str | Table]:
    yield headline(answer)
    if shows_tails:
        for tail in answer.tails:
            yield from bullet(tail.sentence, tail.next_step)
    advised = {tail.next_step for tail in answer.tails if shows_tails}
    for request in answer.requests[:_MOST_SENTENCES]:
        yield from bullet(
            f"{request.id}: {request.sentence}", None if request.next_step in advised else request.next_step
        )
        advised.add(request.next_step)
    yield request_table(answer)


def headline(answer: Requests) -> str:
    ends = [
        f"{count:,} {word}"
        for word, count in (("aborted", answer.aborted), ("unfinished", answer.unfinished))
        if count
    ]
    which = f" ({', '.join(ends)})" if ends else ""
    times = _percentiles("First token", answer.ttft_ms) + _percentiles("Between tokens", answer.tpot_ms)
    return f"{counted(answer.count, 'request')}{which}.{times}"


def request_table(answer: Requests) -> Table:
    def words(key: str) -> str:
        return key.replace("_", " ")

    return Table(
        "The slowest requests, in ms",
        ["id", "prompt", "output", "end", "first token", "total", "cause", *map(words, PARTS)],
        [
            [
                one.id,
                one.prompt_tokens,
                one.output_tokens,
                None if one.finish == "finished" else one.finish,
                one.ttft_ms,
                one.total_ms,
                words(one.cause),
                *(ms or None for ms in one.parts_ms.values()),
            ]
            for one in answer.requests
        ],
    )


def _percentiles(title: str, ms: Percentiles) -> str:
    if ms.p50 is None or ms.p99 is None:
        return ""
    return f" {title}: p50 {in_time(ms.p50 * 1e6)}, p99 {in_time(ms.p99 * 1e6)}."
