import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprof_auto.errors import InputError
from gpuprof_auto.settings.windows import Window, parse_windows


@pytest.mark.parametrize(
    "text",
    ["prefill:2,decode:5", " Prefill : 2 , DECODE:5, ", "prefill:2 decode:5", "prefill:2,\r\ndecode:05"],
)
def test_windows_as_people_type_them(text):
    assert parse_windows(text) == (Window("prefill", 2), Window("decode", 5))


def test_every_key():
    text = "any:20:start_step=1000:min_batch=64:min_tokens=9:repeat=5:max_seconds=0.5:max_pieces=2"
    assert parse_windows(text) == (Window("any", 20, 1000, 64, 9, 5, 0.5, 2),)
    assert str(parse_windows(text)[0]) == text
    assert [window.max_pause for window in parse_windows("any:1,any:1:max_pause=0.25")] == [5, 0.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("decode", "is not STAGE:STEPS"),
        ("decod:5", "unknown stage 'decod': expected prefill, decode, mixed, other or any"),
        ("decode:0", "STEPS must be a whole number from 1"),
        ("decode:-1", "STEPS must be"),
        ("decode:5:batch=3", "unknown key 'batch' in 'decode:5:batch=3': expected start_step, min_batch"),
        ("decode:5:min_batch", "min_batch must be"),
        ("decode:5:repeat=0", "repeat must be a whole number from 1"),
        ("decode:5:repeat=2:repeat=3", "repeat is given twice"),
        ("decode:5:max_seconds=nan", "max_seconds must be a number above 0"),
        ("decode:5:max_seconds=0", "max_seconds must be a number above 0"),
        ("decode:5:max_pause=0", "max_pause must be a number above 0"),
        ("decode:" + "9" * 5000, "STEPS must be"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals_name_the_part_and_the_accepted_forms(text, message):
    with pytest.raises(InputError) as refusal:
        parse_windows(text)
    assert message in str(refusal.value)


WORDS = [
    "decode",
    "any",
    ":",
    ",",
    "=",
    " ",
    "5",
    "0",
    ".",
    "²",
    "٣",
    "-",
    "repeat",
    "max_seconds",
    "decode:3:",
]


@settings(derandomize=True, max_examples=500, database=None)
@given(st.lists(st.sampled_from(WORDS)).map("".join))
def test_any_text_is_refused_or_survives_being_written_out(text):
    try:
        windows = parse_windows(text)
    except InputError:
        return
    assert parse_windows(",".join(map(str, windows))) == windows
