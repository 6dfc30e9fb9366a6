import json
from collections import Counter
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprof_auto.outside.readers.kineto import read_kineto
from gpuprof_auto.outside.writer.lanes import separate_overlaps
from tests.support.traces import event

CATEGORIES = st.sampled_from(["user_annotation", "python_function"])


def cross(one, other):
    (a, b), (c, d) = sorted([one, other])
    return a < c < b < d


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 15), CATEGORIES), min_size=1, max_size=40))
def test_no_slices_cross_afterwards_and_only_crossing_ones_move(slices):
    text = json.dumps([event("slice", ts, dur, cat) for ts, dur, cat in slices])
    trace = read_kineto(iter([text.encode()]), Counter())
    separate_overlaps(trace)
    spans = [(ts, ts + dur) for ts, dur, _ in slices]
    tracks = trace.events.track.tolist()
    assert (trace.events.end_ns // 1000).tolist() == [end for _, end in spans]
    assert not any(
        tracks[i] == tracks[j] and cross(spans[i], spans[j]) for i, j in combinations(range(len(spans)), 2)
    )
    assert all(
        any(cross(span, other) for other in spans) for span, track in zip(spans, tracks, strict=True) if track
    )


def test_a_python_frame_gives_way_to_the_span_that_it_opens():
    events = [event("__enter__", 0, 4, "python_function"), event("step", 2, 10, "user_annotation")]
    trace = read_kineto(iter([json.dumps(events).encode()]), Counter())
    separate_overlaps(trace)
    assert trace.events.track.tolist() == [1, 0]
