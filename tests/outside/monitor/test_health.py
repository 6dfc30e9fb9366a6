"""GPU health: through the real pynvml and a stand-in library, and on simulated samples."""

import sys
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import pytest

from gpuprof_auto.outside.health import samples
from gpuprof_auto.outside.health.drivers import sampler_of
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import DeviceFound
from tests.support import nvml
from tests.support.answers import ranks_of, report_of, sentence_of
from tests.support.gpu_runs import add_samples
from tests.support.long_runs import STEADY_LOOP, STEADY_OPTIONS, summarized, without_early_steps
from tests.support.programs import eventually
from tests.support.simulated_logs import Log, in_lockstep, jittered, write_ranks

ON_THE_DOUBLE = f"""
    import sys
    sys.path.append({str(Path(__file__).parents[3])!r})
    from tests.support.gpu_double.in_torch import install
    install()
"""


def test_the_launcher_samples_the_gpu_that_the_worker_names(project, tmp_path):
    gpus = nvml.StandInGpus(tmp_path)
    gpus.set(0)
    gpus.set(3, mhz=1200, reasons=nvml.HEAT, celsius=91, watts=412, errors=5)
    project.write(
        "main.py", ON_THE_DOUBLE, STEADY_LOOP, "print('libnvidia-ml' in open('/proc/self/maps').read())"
    )
    with project.serving(STEADY_OPTIONS, **gpus.variables, GPU_UUID=nvml.uuid_of(3)) as live:
        live.wait_for_steps()
        eventually(lambda: live.status()[0]["gpu"])
        assert "GPU: 1,200 MHz of 1,980, throttled by heat; 91 °C; 412 W" in live.gpuprof("status").stdout
        gpus.set(3, mhz=1200, reasons=nvml.HEAT, celsius=91, errors=7)
        (file,) = live.directory.glob("history/gpu-*")
        size = file.stat().st_size
        eventually(lambda: file.stat().st_size >= size + 3 * samples.RECORD.size)
        run = live.end()
    said = " ".join(run.stderr.split())
    assert "Rank 0 ran at 1,200 MHz of 1,980, throttled by heat (91 °C), for 100% of its busy time" in said
    assert "2 uncorrected memory errors" in said
    assert run.stdout.split()[1] == "False"  # the worker never started NVML


def test_a_gpu_that_cannot_be_found_costs_one_warning(project, tmp_path):
    project.write("main.py", ON_THE_DOUBLE, STEADY_LOOP)
    with project.serving(
        STEADY_OPTIONS, **nvml.StandInGpus(tmp_path).variables, GPU_UUID=nvml.uuid_of(0)
    ) as live:
        eventually((live.directory / "processes" / "warnings.jsonl").exists)
        run = live.end()
    assert (run.returncode, run.warnings) == (0, ["no-gpu-health"])


@pytest.mark.slow
def test_a_driver_that_crashes_leaves_the_metrics(project):
    project.write("main.py", ON_THE_DOUBLE, STEADY_LOOP)
    library = project.write("library/pynvml.py", "import ctypes\ndef nvmlInit(): ctypes.string_at(0)")
    variables = {"PYTHONPATH": f"{library.parent}:{Path(__file__).parents[3]}", "GPU_UUID": nvml.uuid_of(0)}
    with project.serving(f"{STEADY_OPTIONS} --metrics-file m.prom", **variables) as live:
        eventually((live.directory / "processes" / "warnings.jsonl").exists)
        (file := project.path / "m.prom").unlink(missing_ok=True)
        eventually(file.exists)
        assert live.end().warnings == ["no-gpu-health"]


def test_amdsmi_is_asked_by_serial_number(monkeypatch):
    """A double, with the keys and the "N/A" of amdsmi 7.0.2."""
    thermal = {f"active_{part}_thrm": part == "hbm" for part in ("prochot", "socket", "vr", "hbm")}
    smi = SimpleNamespace(
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handles=lambda: [0, 1],
        amdsmi_get_gpu_asic_info=lambda gpu: {"asic_serial": f"0x00AB00000000000{gpu}"},
        AmdSmiClkType=SimpleNamespace(GFX=0),
        AmdSmiTemperatureType=SimpleNamespace(HOTSPOT=1),
        AmdSmiTemperatureMetric=SimpleNamespace(CURRENT=0),
        amdsmi_get_clock_info=lambda gpu, _: {"clk": 2100 - 900 * gpu, "max_clk": 2100},
        amdsmi_get_violation_status=lambda gpu: thermal | {"active_ppt_pwr": "N/A"},
        amdsmi_get_temp_metric=lambda *_: 97,
        amdsmi_get_power_info=lambda gpu: {"current_socket_power": "N/A", "average_socket_power": 700},
        amdsmi_get_gpu_total_ecc_count=lambda gpu: {"correctable_count": 4, "uncorrectable_count": "N/A"},
    )
    monkeypatch.setitem(sys.modules, "amdsmi", smi)
    sample = sampler_of(DeviceFound(str(UUID(bytes=b"00ab000000000001")), is_amd=True))()
    assert sample[1:] == (1200, 2100, samples.HEAT, 97, 700, 4, samples.UNKNOWN)


def job(tmp_path, forward):
    return write_ranks(tmp_path / "run", in_lockstep(forward, np.full(forward.shape, 0.5)))


@pytest.mark.parametrize(
    ("mhz", "of_peers", "reasons", "words"),
    [
        (1200, 1980, samples.HEAT, "Rank 3 ran at 1,200 MHz of 1,980, throttled by heat"),
        (1200, 1700, samples.POWER_CAP, "Rank 3 ran at 1,200 MHz of 1,980, throttled by its power cap"),
        (1650, 1700, samples.POWER_CAP, None),  # as sound GPUs are under load
        (345, 1980, 0, None),  # idle
    ],
)
def test_a_throttled_gpu_is_named_unless_that_is_usual(tmp_path, mhz, of_peers, reasons, words):
    run = job(tmp_path, jittered(10, (4, 2000)))
    for rank in range(4):
        add_samples(run, rank, np.full(20, mhz if rank == 3 else of_peers), reasons)
    told = [finding.sentence for finding in report_of(run).findings if finding.kind == "gpu_health"]
    assert [sentence[: len(words or "")] for sentence in told] == ([words] if words else [])
    assert ("MHz" in " ".join(ranks_of(run).sentences)) == bool(words)


def test_a_prefill_gpu_at_its_power_cap_is_not_compared_with_a_decode_one(tmp_path):
    for number, (role, mhz) in enumerate([("prefill", 1500), ("decode", 1980)]):
        Log(np.full(2000, 10.0), stage=role).write(tmp_path, Rank(number, role=role))
        add_samples(tmp_path, number, np.full(20, mhz), samples.POWER_CAP)
    report = report_of(tmp_path)
    assert len(report.gpus) == 2 and "gpu_health" not in [finding.kind for finding in report.findings]


def test_a_slow_rank_comes_with_its_physical_cause(tmp_path):
    forward = jittered(10, (4, 2000))
    forward[3] *= 1.4
    add_samples(run := job(tmp_path, forward), 3, np.full(25, 1200), samples.HEAT)
    report = report_of(run)
    assert "throttled by heat" in (sentence := sentence_of(report, "slow_rank")) and "cooling" in sentence
    assert "gpu_health" not in [finding.kind for finding in report.findings]


def test_a_stall_comes_with_the_dip_in_the_clock_even_from_the_history(tmp_path):
    forward, mhz = np.full(9000, 9.5), np.full(95, 1980)
    forward[[1000, 5000]], mhz[11] = 2000, 400
    run = Log(forward).write(tmp_path / "run")
    add_samples(run, 0, mhz, np.where(mhz < 1000, samples.POWER_BRAKE, 0))
    expected = {1001: "rank 0 ran at 400 MHz of 1,980, throttled by the power brake", 5001: None}
    assert {stall.step: stall.gpu for stall in report_of(run).stalls} == expected
    history = report_of(without_early_steps(summarized(run), 50)).history
    assert {stall.step: stall.gpu for stall in history.stalls} == expected


def test_the_samples_have_a_fixed_size(tmp_path):
    run = RunDirectory(tmp_path)
    for second in range(50_000):
        samples.save_sample(run, "a", samples.Sample(second, *[0] * 7))
    seconds = [record[0] for record in samples.RECORD.iter_unpack(samples.read_records(run, "a"))]
    assert seconds == list(range(seconds[0], 50_000)) and 4 * 3600 < len(seconds) < 10 * 3600
