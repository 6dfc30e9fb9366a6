"""The page, in a real Chromium that has no network."""

import re
import socket
import tarfile
from datetime import datetime, timedelta
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pytest

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.graphs.library import GraphLibrary
from gpuprof_auto.outside.hangs.record import Hang, save_hang
from gpuprof_auto.outside.history.coverage import select_period
from gpuprof_auto.outside.limits.answer import Given
from gpuprof_auto.outside.page.write import write_page
from gpuprof_auto.outside.report.build import build_report
from gpuprof_auto.rundir.layout import RunDirectory
from tests.support import simulated_traces
from tests.support.browser import drawn, launched, opened_in, rows_of, zoomed
from tests.support.gpu_runs import add_samples
from tests.support.long_runs import summarized, without_early_steps
from tests.support.models import QWEN3_8B
from tests.support.programs import RunFolder
from tests.support.scripted_server import ScriptedServer
from tests.support.simulated_logs import CHRISTMAS_NS, Log, in_lockstep, jittered, write_ranks
from tests.support.simulated_traces import LAYERS, Kernel

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><b>\x1b[2J{{7*7}}"
UNREADABLE = re.compile(r"cpu_starved|other_prefills|\d,\d{3} ms|\b\d+\.00\b(?! m?s)|\bnan\b|\bNone\b")


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture
def page_of(browser, tmp_path):
    def write_and_open(path, graph_captures=(), config=None, **keywords):
        sources = Sources([path], GraphLibrary(graph_captures))
        write_page(tmp_path / "report.html", path.name, *build_report(select_period(sources), Given(config)))
        return opened_in(browser, tmp_path / "report.html", **keywords)

    return write_and_open


def contents(page):
    return page.locator("nav a").all_inner_texts()


def facts(page):
    return dict(zip(page.locator("dt").all_inner_texts(), page.locator("dd").all_inner_texts(), strict=True))


def assert_readable(page):
    assert not UNREADABLE.findall(page.inner_text("body"))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    targets = page.locator("a[href^='#']").evaluate_all("all => all.map(link => link.hash)")
    assert [target for target in set(targets) if page.locator(target).count() != 1] == []


def hover_text(page, point):
    point.scroll_into_view_if_needed()
    point.hover(force=True)
    return page.locator(".hovertext").text_content()


def test_a_real_run_opens_on_its_costliest_finding_and_leads_to_its_longest_stall(
    page_of, real_traces, tmp_path
):
    with tarfile.open(real_traces / "runs/sglang-mixed-traffic.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with page_of(tmp_path / "sglang-mixed-traffic", width=800) as page:
        assert_readable(page)
        assert (
            facts(page)["Engine"].startswith("sglang 1.0.1") and facts(page)["Model"] == "/srv/deploy/model"
        )
        assert contents(page)[:3] == ["Findings", "Steps", "Stalls"]
        assert page.locator(".cards h3").first.inner_text().startswith("Waiting for a core")
        costs = [float(text.rstrip("%")) for text in page.locator(".cost strong").all_inner_texts()]
        assert len(costs) == 3 and costs == sorted(costs, reverse=True)
        assert rows_of(page, "stall-list")[0][2:5] == ["384", "0", "3.9 s"]
        assert "Shorter stalls are left out" in page.inner_text("#step-times")
        markers, steps = (page.locator(f"#step-times .subplot.{id} .point") for id in ("xy2", "xy"))
        edges = "all => all.map(point => point.getBoundingClientRect().SIDE)"
        lowest_marker = max(markers.evaluate_all(edges.replace("SIDE", "bottom")))
        assert lowest_marker < min(steps.evaluate_all(edges.replace("SIDE", "top")))

        page.get_by_role("link", name="Show the moment").press("Enter")
        since, until = zoomed(page, "step-times")
        assert 3.9 < until - since < 8
        assert re.search("prefill.*step 384, rank 0: 3.9 s", hover_text(page, markers.first))

        link = page.locator("#files a").evaluate("link => link.href")
        assert Path(unquote(urlparse(link).path)).samefile(next(tmp_path.glob("*/*.trace.json.gz")))


def test_one_real_step_opens_on_its_kernels_and_its_limit(page_of, real_traces):
    trace, capture = (
        real_traces / f"kineto/inference/sglang-mi300x-decode{end}.json.gz" for end in ("", "-capture")
    )
    with page_of(trace, [capture], QWEN3_8B, width=800) as page:
        assert_readable(page)
        assert contents(page)[1] == "Inside a decode step" and "MI300X" in facts(page)["Devices"]
        assert page.locator(".chart").count() == 1 and len(drawn(page, "timeline-decode")[0]["x"]) >= 555
        assert rows_of(page, "gpu-decode")[0][1] == "9.77 ms"
        assert all(rows_of(page, f"{part}-decode") for part in ("limit", "operators", "layers"))
        kernels = page.locator("#kernels-decode")
        kernels.get_by_role("button", name="Show all").press("Enter")
        names = [row[0] for row in rows_of(page, "kernels-decode")]
        assert len(set(names)) == len(names) > 20 and max(map(len, names)) < 90
        kernels.get_by_role("searchbox").fill("userargs_mt256x32")
        assert [row[:3] for row in rows_of(page, "kernels-decode")] == [
            ["Cijk BBS MT256x32x64", "Matmul", "36"]
        ]
        kernels.locator("summary:visible").press("Enter")
        assert kernels.locator("pre:visible").inner_text().startswith("Cijk_Alik_Bljk_BBS_BH_Bias")


def test_on_an_unknown_device_the_limit_gives_the_rates_reached(page_of, tmp_path):
    server = ScriptedServer()
    server.decode(300, batch=8, ms=100)
    with page_of(server.write(tmp_path / "run"), [], QWEN3_8B) as page:
        (_, read), _ = rows_of(page, "limit-decode")
    # A step reads 7.6 billion weights of two bytes, and a little cache.
    assert float(read.removesuffix(" GB/s")) == pytest.approx(15.1 / 0.1, rel=0.02)


def test_real_ranks_are_pictured_by_who_is_waited_for(page_of, real_traces):
    with page_of(real_traces / "kineto/training-8-ranks") as page:
        rows = rows_of(page, "suspects")
        widths = page.locator("#suspects .bar i").evaluate_all("all => all.map(bar => bar.offsetWidth)")
        assert "first suspect is rank 7" in page.inner_text("#findings")
    assert (rows[0][:2], rows[-1][:2], rows[-2][0]) == (
        ["rank 7", "1.75 ms"],
        ["rank 1", "11.3 ms"],
        "rank 3",
    )
    assert widths[0] > max(widths[1:]) and widths[-2:] == [0, 0]


@pytest.mark.parametrize("file", ["nsys/two-gpus-before.sqlite", "kineto/cpu/sglang-0.5.4-tp2"])
def test_other_real_traces_open_on_their_work(page_of, real_traces, file):
    with page_of(real_traces / file, width=800) as page:
        assert_readable(page)
        assert contents(page)[1].startswith("Inside")


def test_a_freeze_of_one_rank_shows_in_its_row_alone(page_of, tmp_path):
    schedule = jittered(1, (4, 8000))
    schedule[2, 2999] += 20_000
    run = write_ranks(tmp_path / "run", in_lockstep(jittered(10, (4, 8000)), schedule))
    began = datetime.fromtimestamp(CHRISTMAS_NS / 1e9 + 34).astimezone()
    ended = began + timedelta(seconds=20)
    save_hang(
        RunDirectory(run),
        Hang([2], 20, "blocked", "", HOSTILE, [0, 1, 3], "", began, ended, False, "stuck.", ""),
    )
    add_samples(run, 0, np.full(100, 1980))
    add_samples(run, 3, np.full(100, 1200), reasons=1)
    with page_of(run) as page:
        assert_readable(page)
        assert page.locator(".cards h3").first.inner_text() == "A hang of rank 2 held the run up"
        assert page.text_content("#hang-list pre") == HOSTILE
        page.locator("#hang-list a").click()
        assert np.mean(zoomed(page, "step-times")) == pytest.approx(began.timestamp() + 10, abs=0.01)
        cells, extremes = drawn(page, "lateness")
        page.locator(".cards > li", has_text="A pause of rank 2").get_by_role("link").click()
        first, last = zoomed(page, "lateness")
        assert [row[0] for row in rows_of(page, "gpus")] == ["rank 3", "rank 0"]
    ((row, column),) = np.argwhere(np.array(cells["z"]) > 0.03)
    assert row == 2 and cells["x"][column] < 3000 < cells["x"][column + 1] and cells["z"][row][column] > 0.9
    assert extremes["hovertext"] == ["step 3,000: its peers waited 20.0 s for rank 2"]
    assert first < 3000 < last < first + 1000


@pytest.mark.parametrize("is_host", [False, True])
def test_on_gpus_the_late_rank_is_coloured_and_those_that_wait_are_not(page_of, tmp_path, is_host):
    gpu_factor, schedule_us = np.ones((4, 12)), np.full((4, 12), 100)
    if is_host:
        schedule_us[1] = 3000
    else:
        gpu_factor[1] = 1.3
    with page_of(simulated_traces.write_ranks(tmp_path / "run", LAYERS, gpu_factor, schedule_us)) as page:
        shares = np.array(drawn(page, "lateness")[0]["z"])
        assert f"A slow {'host' if is_host else 'GPU'} on rank 1" in page.inner_text("#findings")
    assert shares[1].min() > 0.15 and np.delete(shares, 1, axis=0).max() < 0.05


def test_of_many_ranks_the_late_one_has_a_row_with_its_name(page_of, tmp_path):
    schedule = jittered(1, (64, 100))
    schedule[41] += 3
    with page_of(write_ranks(tmp_path / "run", in_lockstep(jittered(10, (64, 100)), schedule))) as page:
        names = page.locator("#lateness .ytick text").all_text_contents()
        assert names[np.mean(drawn(page, "lateness")[0]["z"], axis=1).argmax()] == "rank 41"
        assert "most suspect of 64" in page.inner_text("#lateness")


def test_the_summaries_show_in_which_minute_a_rank_was_waited_for(page_of, tmp_path):
    forward = jittered(99.4, (2, 3000), spread=0.002)
    forward[1, 2000] += 3000
    run = summarized(write_ranks(tmp_path / "run", in_lockstep(forward, np.full((2, 3000), 0.5))))
    with page_of(without_early_steps(run, 200), width=800) as page:
        assert_readable(page)
        assert contents(page)[1] == "The whole period"
        shares = np.array(drawn(page, "history-lateness")[0]["z"])
    assert np.argwhere(shares > 0.01).tolist() == [[1, 3]] and shares[1, 3] == pytest.approx(
        3 / 60, abs=0.002
    )


def test_a_request_is_drawn_in_the_order_of_its_life(page_of, tmp_path):
    server = ScriptedServer(has_gpu=True).warm_up()
    server.arrive("slow", 100)
    server.load(8, 1, "limit")
    server.decode(300, batch=8, ms=10)
    server.load(1, 0)
    server.start("slow", 100)
    server.decode(100, ms=10)
    server.finish("slow", 101)
    with page_of(server.write(tmp_path / "run"), width=800) as page:
        assert_readable(page)
        assert contents(page)[1] == "Requests" and "queue" in page.locator(".cards h3").first.inner_text()
        assert max(drawn(page, "first-token")[0]["x"]) == pytest.approx(3020, rel=0.01)
        bars = page.locator("#slowest tbody tr").first.locator("i")
        parts = bars.evaluate_all("all => all.filter(i => i.offsetWidth).map(i => [i.title, i.offsetWidth])")
    assert (parts[0][0], parts[-1][0]) == ("queued: 3.0 s", "decode: 1.0 s")
    assert parts[0][1] / parts[-1][1] == pytest.approx(3, rel=0.05)


def test_names_stay_text_and_tables_sort(browser, tmp_path):
    forward, schedule = jittered(10, (4, 200)), jittered(1, (4, 200))
    schedule[1, 99] += 300
    run = tmp_path / "<b>run #1"
    simulated_traces.write_ranks(
        run, [*LAYERS, Kernel(HOSTILE, 5, 99)], np.ones((4, 5)), np.full((4, 5), 100)
    )
    write_ranks(run, in_lockstep(forward, schedule, schedule_name=HOSTILE))
    done = RunFolder(run).gpuprof("report", "--html", tmp_path / "report.html")
    assert "\x1b" not in done.stdout + done.stderr
    with opened_in(browser, tmp_path / "report.html") as page:
        assert HOSTILE in page.text_content("#findings") and HOSTILE in page.text_content("#spans-decode")
        assert HOSTILE in hover_text(page, page.locator("#step-times .xy2 .point"))
        assert rows_of(page, "kernels-decode")[0][0] == "cutlass_gemm"
        for _ in range(2):
            page.locator("#kernels-decode").get_by_role("button", name="Time").press("Enter")
        assert HOSTILE in page.locator("#kernels-decode td").first.text_content()
        link = page.locator("#files a").first.evaluate("link => link.href")
        assert Path(unquote(urlparse(link).path)).parent == run
        assert page.locator("img, b").count() == 0 and page.title() == f"gpuprof: {run}"


def test_many_steps_become_a_few_thousand_points_that_keep_the_extremes(page_of, tmp_path):
    forward = jittered(10, 200_000)
    forward[54_321], forward[123] = 900, 2
    with page_of(Log(forward).write(tmp_path / "run")) as page:
        steps, stalls = drawn(page, "step-times")
        assert "of 200,000 steps are drawn" in page.inner_text("#step-times")
        page.locator("#stall-list a").click()
        since, until = zoomed(page, "step-times")
        assert page.locator("#step-times .xy .point").count() > 20
    assert len(steps["y"]) < 2000 and len(stalls["x"]) == 1
    assert (min(steps["y"]), max(steps["y"])) == pytest.approx((2, 900), abs=0.1)
    assert since < CHRISTMAS_NS / 1e9 + (forward[:54_321] + 0.504).sum() / 1e3 < until < since + 2


def test_a_chart_works_by_keyboard_keeps_its_numbers_and_follows_dark_mode(page_of, tmp_path):
    forward = jittered(10, 200)
    forward[99] = 32_651
    with page_of(Log(forward).write(tmp_path / "run")) as page:
        assert_readable(page)
        chart = page.locator("#step-times .chart")
        for low_ms, high_ms in ((0.01, 1e6), (11, 90), (21, 24), (10.001, 10.002), (30_000, 34_000)):
            zoom = "async (plot, range) => { await Plotly.relayout(plot, { 'yaxis.range': range }) }"
            chart.evaluate(zoom, np.log10([low_ms, high_ms]).tolist())
            ticks = [text.split() for text in chart.locator(".ytick text").all_text_contents()]
            ticks_ms = {
                float(n.replace(",", "")) * {"µs": 1e-3, "ms": 1, "s": 1e3}[unit] for n, unit in ticks
            }
            assert len(ticks_ms) >= 3 and low_ms * 0.999 <= min(ticks_ms) < max(ticks_ms) <= high_ms * 1.001

        span = "plot => plot.layout.xaxis.range.map(asNumber).reduce((low, high) => high - low)"
        whole = chart.evaluate(span)
        page.get_by_role("button", name="Zoom in").press("Enter")
        assert chart.evaluate(span) == pytest.approx(whole / 2, rel=0.01)
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert chart.evaluate(span) == pytest.approx(whole, rel=0.01)

        page.emulate_media(color_scheme="dark")
        page.wait_for_function("""() => ["body", ".main-svg"].every((part) =>
            getComputedStyle(document.querySelector(part)).backgroundColor.match(/\\d+/)[0] < 50)""")


def test_nothing_offers_to_send_the_page_anywhere(page_of, tmp_path):
    with page_of(Log(jittered(10, 200)).write(tmp_path / "run")) as page:
        assert page.locator(".modebar-btn, form, a[href*='//']").count() == 0
        with page.expect_download() as saved:
            page.get_by_role("button", name="Save as PNG").click()
        assert saved.value.path().read_bytes().startswith(b"\x89PNG")


SENDERS = {
    "fetch(url).catch(() => {})": "connect-src",
    "navigator.sendBeacon(url, 'data')": "connect-src",
    "new WebSocket(url.replace('http', 'ws'))": "connect-src",
    "new Image().src = url": "img-src",
    "add('script', { src: url })": "script-src-elem",
    "add('iframe', { src: url })": "frame-src",
    "add('form', { action: url, method: 'post' }).submit()": "form-action",
    "add('base', { href: url })": "base-uri",
}
REFUSAL_OF = """url => new Promise(resolve => {
    const add = (tag, own) => document.body.appendChild(Object.assign(document.createElement(tag), own));
    document.addEventListener("securitypolicyviolation", event => resolve(event.effectiveDirective));
    setTimeout(resolve, 30000);
    SENDER;
})"""


def test_the_browser_refuses_to_send_anything_for_the_page(page_of, tmp_path):
    run = Log(jittered(10, 200)).write(tmp_path / "run")
    with socket.create_server(("127.0.0.1", 0)) as server, page_of(run, expects_errors=True) as page:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        assert {code: page.evaluate(REFUSAL_OF.replace("SENDER", code), url) for code in SENDERS} == SENDERS
