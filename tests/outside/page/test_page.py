"""The page, in a real Chromium that has no network."""

import socket

import numpy as np
import pytest

from tests.support import simulated_traces
from tests.support.browser import opened
from tests.support.programs import RunFolder
from tests.support.simulated_logs import Log, in_lockstep, jittered, write_ranks
from tests.support.simulated_traces import LAYERS, Kernel

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><b>\x1b[2J{{7*7}}"


@pytest.fixture
def page_of(tmp_path):
    def write_and_open(*paths, **keywords):
        done = RunFolder(paths[0]).gpuprof("report", *paths[1:], "--html", tmp_path / "report.html")
        assert "\x1b" not in done.stdout + done.stderr
        return opened(tmp_path / "report.html", **keywords)

    return write_and_open


def test_charts_are_drawn_tables_sort_and_names_stay_text(page_of, tmp_path):
    forward = jittered(10, (4, 200))
    forward[1, 99] += 300
    logs = in_lockstep(forward, jittered(1, (4, 200)), schedule_name=HOSTILE)
    logs[1].pauses = [("gc generation 2", 100, 300)]
    kernels = [*LAYERS, Kernel(HOSTILE, 5, 99)]
    simulated_traces.write_ranks(tmp_path / "run", kernels, np.ones((4, 5)), np.full((4, 5), 100))
    with page_of(write_ranks(tmp_path / "run", logs)) as page:
        assert page.locator(".chart .main-svg .cartesianlayer .subplot").count() == 4
        legends = page.locator(".legendtext").all_text_contents()
        assert "stall: gc" in legends and HOSTILE in legends
        assert page.locator(".heatmaplayer image").count() == 1
        assert "step 100, rank 1: 310" in page.locator(".stalls li").first.inner_text()
        table = page.locator("section", has_text="Top kernels")
        assert table.locator("td").first.text_content() == "cutlass_gemm"
        for _ in range(2):
            table.get_by_role("button", name="ms").click()
        assert table.locator("td").first.text_content() == HOSTILE
        assert page.locator("img, b").count() == 0 and page.title().startswith("gpuprof")


def test_a_million_steps_become_a_few_thousand_points_that_keep_the_worst(page_of, tmp_path):
    forward = jittered(10, 1_000_000)
    forward[654_321] = 900
    with page_of(Log(forward).write(tmp_path / "run")) as page:
        series = page.evaluate("Object.fromEntries(charts[0][1].map(trace => [trace.name, trace.y]))")
        assert page.locator(".chart .point").count() < 4000
    assert (
        max(series["decode, slowest"]) == pytest.approx(900, abs=0.1) and len(series["stall: unknown"]) == 1
    )


def test_no_button_of_a_chart_offers_to_send_it_anywhere(page_of, tmp_path):
    logs = in_lockstep(jittered(10, (2, 200)), jittered(1, (2, 200)))
    with page_of(write_ranks(tmp_path / "run", logs)) as page:
        buttons = page.locator(".modebar-btn")
        titles = set(buttons.evaluate_all("all => all.map(button => button.dataset.title.toLowerCase())"))
        assert {title for title in titles if "png" not in title} == {
            "zoom",
            "pan",
            "zoom in",
            "zoom out",
            "reset axes",
        }
        assert page.locator("form, a[href]:not([href='https://ui.perfetto.dev'])").count() == 0
        with page.expect_download() as saved:
            buttons.first.dispatch_event("click")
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
