"""Splitting the lives of one scheduler's requests into parts that add up."""

import numpy as np

from gpuprof_auto.outside.requests.lives import NEVER, Lives, Preemptions
from gpuprof_auto.outside.requests.replica import SchedulerTimeline
from gpuprof_auto.outside.traces.columns import Column

PARTS = ("front_end", "queued", "prefill", "decode", "other_prefills", "preempted", "stalled")
FRONT_END, QUEUED, PREFILL, DECODE, OTHER_PREFILLS, PREEMPTED, STALLED = range(len(PARTS))

_NOTABLE_NS, _NOTABLE_SHARE = 50e6, 0.1


class RequestParts:
    """A GPU runs behind its scheduler, so a request's prefill begins when its step does, on the timeline."""

    def __init__(self, lives: Lives, preemptions: Preemptions, replica: SchedulerTimeline) -> None:
        self._lives, self._replica = lives, replica
        first, self.began_ns, _ = replica.prefill_after(lives.scheduled_ns, lives.first_token_ns)
        last, _, prefilled_ns = replica.prefill_after(lives.last_chunk_ns, lives.first_token_ns)
        self._request = request = preemptions.request
        self.preempted_ns = preemptions.start_ns.clip(self.began_ns[request], lives.left_ns[request])
        is_last = np.diff(request, append=len(lives)) != 0
        limit_ns = np.where(is_last, lives.left_ns[request], np.roll(self.preempted_ns, -1))
        resumed_ns = preemptions.resumed_ns.clip(self.preempted_ns, limit_ns)
        self.back_ns = replica.prefill_after(resumed_ns, limit_ns)[2]
        np.minimum.at(prefilled_ns, request, self.preempted_ns)
        self.prefilled_ns = np.maximum(prefilled_ns, self.began_ns)
        computed = lives.prompt_tokens - lives.cached_tokens.clip(min=0)
        self._prefill_alone_ns, self._own_share = replica.prefill_alone(computed, first, last)

    def whole(self) -> Column:
        """Nanoseconds by part and request."""
        parts_ns = self._until(self._lives.left_ns)
        parts_ns[FRONT_END] += self._lives.end_ns - self._lives.left_ns
        return parts_ns

    def until_first_token(self) -> Column:
        lives = self._lives
        parts_ns = self._until(lives.first_token_ns)
        parts_ns[FRONT_END] += np.where(
            lives.answered_ns == NEVER, 0, lives.answered_ns - lives.first_token_ns
        )
        return parts_ns

    def causes(self, parts_ns: Column) -> tuple[Column, Column]:
        """The part that most exceeds the request's time alone, and by how much. Else its longest, and 0."""
        lives, replica = self._lives, self._replica
        excess_ns = parts_ns.copy()
        is_known = (self._prefill_alone_ns > 0) & (lives.prompt_tokens > 0)
        # The engine may run one more step before it looks at the first token.
        alone_ns = self._prefill_alone_ns + (replica.decode_alone_ns or 0)
        excess_ns[PREFILL] = np.where(is_known, parts_ns[PREFILL] - alone_ns, 0)
        if replica.decode_alone_ns is None:
            excess_ns[DECODE] = 0
        else:
            steps = replica.decodes_within(lives.first_token_ns, lives.left_ns)
            steps = np.where(lives.output_tokens > 0, np.minimum(steps, lives.output_tokens - 1), steps)
            excess_ns[DECODE] = parts_ns[DECODE] - steps * replica.decode_alone_ns
        most_ns = excess_ns.max(axis=0)
        is_notable = most_ns >= np.minimum(_NOTABLE_NS, _NOTABLE_SHARE * lives.total_ns)
        return np.where(is_notable, excess_ns.argmax(axis=0), parts_ns.argmax(axis=0)), np.where(
            is_notable, most_ns, 0
        )

    def _until(self, limit_ns: Column) -> Column:
        lives, replica = self._lives, self._replica
        parts_ns = np.zeros((len(PARTS), len(lives)), np.int64)
        stalled_by = replica.stalled.until
        sent_ns, queued_ns, began_ns, prefilled_ns = (
            lives.sent_ns,
            lives.queued_ns,
            self.began_ns,
            self.prefilled_ns,
        )
        parts_ns[STALLED] = stalled_by(limit_ns) - stalled_by(sent_ns)
        # A scheduler takes new requests only between steps.
        unheard_ns = replica.busy_or_stalled.within(sent_ns, queued_ns)
        parts_ns[FRONT_END] = queued_ns - lives.arrived_ns - unheard_ns
        parts_ns[QUEUED] = unheard_ns + began_ns - queued_ns - replica.stalled.within(sent_ns, began_ns)
        in_steps_ns = prefilled_ns - began_ns - replica.stalled.within(began_ns, prefilled_ns)
        parts_ns[PREFILL] = in_steps_ns * self._own_share
        parts_ns[OTHER_PREFILLS] = in_steps_ns - parts_ns[PREFILL]
        for part, start_ns, end_ns in (
            (PREFILL, prefilled_ns, lives.first_token_ns),
            (DECODE, lives.first_token_ns, limit_ns),
        ):
            own_ns, others_ns = self._own_and_others(start_ns, end_ns)
            parts_ns[part] += own_ns
            parts_ns[OTHER_PREFILLS] += others_ns
            bounds = start_ns[self._request], end_ns[self._request]
            own_ns, others_ns = self._own_and_others(
                self.preempted_ns.clip(*bounds), self.back_ns.clip(*bounds)
            )
            for changed, by_ns in (
                (part, -own_ns),
                (OTHER_PREFILLS, -others_ns),
                (PREEMPTED, own_ns + others_ns),
            ):
                np.add.at(parts_ns[changed], self._request, by_ns)
        return parts_ns

    def _own_and_others(self, start_ns: Column, end_ns: Column) -> tuple[Column, Column]:
        held_ns = self._replica.prefilling_or_stalled.within(start_ns, end_ns)
        return end_ns - start_ns - held_ns, held_ns - self._replica.stalled.within(start_ns, end_ns)
