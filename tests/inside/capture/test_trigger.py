from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprof_auto.inside.capture.trigger import EndCapture, StartPiece, StopPiece, Trigger
from gpuprof_auto.rundir.names import STAGE_SUFFIXES
from gpuprof_auto.rundir.records import StepRecord
from gpuprof_auto.settings.windows import STAGES, Window, parse_windows

seeded = settings(derandomize=True, max_examples=300, database=None, deadline=None)
small = st.integers(1, 4)
windows = st.builds(
    Window, st.sampled_from([*STAGES, "any"]), small, st.integers(1, 9), small, small, small, small, small
)
events = st.lists(st.none() | st.tuples(st.sampled_from(STAGES[:3]), small, small), max_size=60)  # None: idle

EMPTY, CUT = ("other", 0, 0), "cut"


class Replay:
    """Feeds a trigger, one second an event, and keeps the books that a real recorder would."""

    def __init__(self, windows, events, stop_after_steps=False):
        self.trigger = Trigger()
        self.trigger.arm(windows)
        self.recording, self.steps, self.seen = None, [], []
        self.pieces, self.ended = defaultdict(list), {}
        for now, event in enumerate([*events, None]):
            if event is None:
                self.apply(self.trigger.suspend(now))
                continue
            if event == CUT:
                self.apply(self.trigger.cut(now))
                continue
            self.steps.append(StepRecord(len(self.steps) + 1, *event))
            self.apply(self.trigger.step_begins(self.steps[-1], now))
            self.seen += self.steps[-1:] * (event != EMPTY)
            if stop_after_steps:
                self.apply(self.trigger.stop_if_complete(now + 0.5))
        assert self.recording is None

    def apply(self, actions):
        for action in actions:
            assert action.capture not in self.ended
            match action:
                case StartPiece():
                    assert self.recording is None
                    assert action.is_first == (action.capture not in self.pieces)
                    self.recording, self.seen = action.capture, []
                case StopPiece():
                    assert action.capture == self.recording
                    assert list(action.steps) == self.seen  # it claims what the profiler really saw
                    self.pieces[action.capture].append([step.number for step in action.steps])
                    self.recording = None
                case EndCapture():
                    assert self.recording != action.capture
                    self.ended[action.capture] = action.shortfall

    def numbers(self, capture):
        return [number for piece in self.pieces[capture] for number in piece]


def fits(window, step):
    return (
        window.stage in (step.stage, "any")
        and step.number >= window.start_step
        and step.batch_size >= window.min_batch
        and step.tokens >= window.min_tokens
    )


@seeded
@given(st.lists(windows, max_size=4), events, st.booleans())
def test_captures_hold_only_matching_steps_within_their_limits(windows, events, stop_after_steps):
    replay = Replay(windows, events, stop_after_steps)
    for capture, pieces in replay.pieces.items():
        window, numbers = capture.window, replay.numbers(capture)
        assert all(fits(window, replay.steps[number - 1]) for number in numbers)
        assert 1 <= len(numbers) <= min(window.steps, window.max_seconds)
        assert len(pieces) <= window.max_pieces and capture.repeat_index < window.repeat
        assert (len(numbers) == window.steps) == (replay.ended.get(capture, "open") is None)
    every_number = [number for capture in replay.pieces for number in replay.numbers(capture)]
    assert len(every_number) == len(set(every_number))
    names = {(STAGE_SUFFIXES.get(capture.window.stage), capture.ordinal) for capture in replay.pieces}
    assert len(names) == len(replay.pieces)


@seeded
@given(windows, events)
def test_a_lone_window_without_limits_takes_the_first_matching_steps(window, events):
    window = Window(**{**vars(window), "max_seconds": 1000, "max_pieces": 1000})
    replay = Replay([window], events)
    matching = [step.number for step in replay.steps if fits(window, step)][: window.steps * window.repeat]
    expected = [matching[start : start + window.steps] for start in range(0, len(matching), window.steps)]
    assert [replay.numbers(capture) for capture in replay.pieces] == expected


def replay(text, script):
    kinds = {"p": ("prefill", 1, 9), "d": ("decode", 1, 1), "m": ("mixed", 2, 9), ".": None}
    kinds |= {"e": EMPTY, "0": ("decode", 0, 0), "?": ("decode", None, None), "|": CUT}
    return Replay(parse_windows(text), [kinds[letter] for letter in script])


def test_a_window_resumes_after_other_steps_and_idling():
    assert list(replay("prefill:2,decode:5", "pddm.pd.ddd").pieces.values()) == [
        [[1], [5]],
        [[2, 3], [6], [7, 8]],
    ]


def test_limits_give_their_reason():
    assert list(replay("decode:9:max_pieces=2", "d.d.d").ended.values()) == ["it reached max_pieces=2"]
    assert list(replay("decode:9:max_seconds=3", "d....ddddd").ended.values()) == ["it reached max_seconds=3"]


def test_the_window_being_recorded_keeps_its_steps():
    assert list(replay("decode:2,any:3", "pddddd").pieces.values()) == [[[1, 2, 3]], [[4, 5]]]


def test_a_batch_that_only_keeps_ranks_in_step_neither_starts_counts_nor_cuts():
    for window in ("decode:3", "any:3"):
        assert list(replay(window, "eededeededd").pieces.values()) == [[[3, 5, 8]]]
    assert not replay("other:1", "eee").pieces
    assert list(replay("decode:9:max_seconds=3", "deeeed").pieces.values()) == [[[1]]]


def test_a_rank_without_a_share_of_a_step_counts_it_as_its_peers_do():
    assert list(replay("decode:3", "0d0d").pieces.values()) == [[[1, 2, 3]]]
    assert list(replay("decode:3:min_batch=1", "0d?|0d").pieces.values()) == [[[2, 3], [4]]]


def test_a_cut_uses_up_no_piece_and_hands_no_step_to_another_window():
    assert list(replay("decode:4:max_pieces=2", "d|d|d.d").ended.values()) == [None]
    assert list(replay("decode:4:max_pieces=2", "d|d.d.d").ended.values()) == ["it reached max_pieces=2"]
    assert list(replay("decode:2,any:3", "p|ed|dddd").pieces.values()) == [[[1], [3], [4]], [[5, 6]]]


def test_names_do_not_depend_on_the_order_of_firing():
    fired = replay("decode:1:start_step=3:repeat=2,decode:1,any:1:start_step=9", "dddd")
    assert {capture.ordinal: fired.numbers(capture) for capture in fired.pieces} == {3: [1], 1: [3], 2: [4]}


def decode_steps(trigger, numbers):
    """The steps of each piece."""
    actions = [a for number in numbers for a in trigger.step_begins(StepRecord(number, "decode", 1, 1), 0)]
    return [[step.number for step in action.steps] for action in actions if isinstance(action, StopPiece)]


def test_a_slower_window_waits_for_its_release_each_time():
    trigger = Trigger()
    trigger.arm(parse_windows("decode:2:slower=2x:repeat=2"))
    assert decode_steps(trigger, range(1, 5)) == []
    assert trigger.captures_released_by(StepRecord(4, "decode", 1, 1), 1.9) == []
    assert trigger.captures_released_by(StepRecord(4, "prefill", 1, 9), 5) == []
    assert len(trigger.captures_released_by(StepRecord(4, "decode", 1, 1), 2)) == 1
    trigger.release(0, 0, 7)
    trigger.release(0, 0, 9)  # another rank saw the same slow step
    assert decode_steps(trigger, range(5, 20)) == [[7, 8]] and trigger.awaits_slow_step


def test_a_cancelled_window_keeps_its_piece_and_leaves_the_others():
    trigger = Trigger()
    trigger.arm(parse_windows("decode:1:start_step=9"))
    live = trigger.arm(parse_windows("decode:50:repeat=3"))
    decode_steps(trigger, [1, 2])
    assert trigger.cancel(live, "stopped") == trigger.cancel(live, "stopped") == []
    assert decode_steps(trigger, range(3, 12)) == [[1, 2], [9]] and trigger.is_done
