import pytest

from gpuprof_auto.errors import InputError
from gpuprof_auto.settings.options import Settings, load_settings


def test_empty_variables_are_unset():
    assert load_settings({"GPUPROF_LIGHT": " ", "GPUPROF_CAPTURE": ""}) == Settings()


@pytest.mark.parametrize(
    ("variable", "text", "field", "value"),
    [
        *[("GPUPROF_LIGHT", word, "light", True) for word in ("1", "True", " YES ", "y", "on\r")],
        *[("GPUPROF_LIGHT", word, "light", False) for word in ("0", "FALSE", "no", "N", "Off")],
        ("GPUPROF_ACTIVITIES", "cpu", "activities", {"CPU"}),
        ("GPUPROF_ACTIVITIES", "gpu, Cpu", "activities", {"CPU", "GPU"}),
        ("GPUPROF_RANKS", "0, 4 - 7", "ranks", {0, 4, 5, 6, 7}),
        ("GPUPROF_RANKS", "All", "ranks", None),
        ("GPUPROF_MAX_DISK", "1.5 gb", "max_disk_bytes", 1_500_000_000),
        ("GPUPROF_MAX_DISK", "2MiB", "max_disk_bytes", 2 << 20),
        ("GPUPROF_MAX_DISK", "4096", "max_disk_bytes", 4096),
        ("GPUPROF_NVTX", "Scheduler user", "nvtx", {"scheduler", "user"}),
        ("SGLANG_ENABLE_NVTX_FORWARD", "y", "nvtx", {"forward"}),
        ("SGLANG_PROFILE_WITH_STACK", "true", "with_stack", True),
        ("SGLANG_PROFILE_RECORD_SHAPES", "1", "record_shapes", True),
    ],
)
def test_values(variable, text, field, value):
    assert getattr(load_settings({variable: text}), field) == value


def test_our_variables_beat_sglangs():
    sglangs = {"SGLANG_PROFILE_WITH_STACK": "1", "SGLANG_ENABLE_NVTX_SCHEDULER": "1"}
    settings = load_settings(sglangs | {"GPUPROF_WITH_STACK": "0", "GPUPROF_NVTX": "user"})
    assert (settings.with_stack, settings.nvtx) == (False, {"user"})


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("GPUPROF_LIGHT", "maybe", "expected 1/0, true/false"),
        ("SGLANG_ENABLE_NVTX_SCHEDULER", "2", "expected 1/0, true/false"),
        ("GPUPROF_ACTIVITIES", "CPU,TPU", "expected a list of CPU, GPU"),
        ("GPUPROF_RANKS", "7-4", "such as 0,4-7"),
        ("GPUPROF_RANKS", "0-999999999", "up to 1000000"),
        ("GPUPROF_MAX_DISK", "lots", "such as 500MB"),
        ("GPUPROF_PROFILE_ID", "../up", "it goes into file names"),
        ("GPUPROF_SPANS", "serve.py:step", "names a file"),
        ("GPUPROF_SPANS", "app.step", "is not MODULE:NAME"),
        ("GPUPROF_STEP_FUNCTIONS", "app:step=verify", "expected one of prefill, decode"),
        ("GPUPROF_PROBES", "absent.toml", "No such file"),
        ("GPUPROF_CAPTURES", "decode:5", "did you mean GPUPROF_CAPTURE?"),
    ],
)
def test_refusals_name_the_variable_and_the_accepted_forms(variable, text, message):
    with pytest.raises(InputError) as refusal:
        load_settings({variable: text})
    assert variable in str(refusal.value) and message in str(refusal.value)


def test_variables_of_a_kubernetes_service_are_not_ours():
    assert (
        load_settings({"GPUPROF_SERVICE_HOST": "10.0.0.1", "GPUPROF_PORT": "tcp://10.0.0.1:80"}) == Settings()
    )


def test_disable_overrides_even_bad_values():
    assert load_settings({"GPUPROF_DISABLE": "yes", "GPUPROF_CAPTURE": "nonsense"}).disable
