"""The status page of a real server, in headless Chromium."""

import re
import shutil
import time
from datetime import datetime

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.harness.feeder import Feeder
from kvatlas import Client, NoEligibleNodeError
from kvatlas_core.keys import chain_keys, pack_tokens, root_seed
from tests.support.nodes import prompt
from tests.support.processes import run_kvatlas, wait_until

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    """Its own Playwright, whose event loop would be in the way of other tests."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, errors = browser.new_page(viewport={"width": 1280, "height": 900}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security" in line.text and errors.append(line.text))
        yield page
        browser.close()
    assert not errors


def feed(processes, server, model, names, **info):
    feeder = processes.closing(Feeder(server.address, model))
    for name in names:
        feeder.add(name, chain_keys(pack_tokens(prompt(name)), root_seed("", "", b"")), **info)
    feeder.settle()
    return feeder


def background(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor")


def test_the_page_follows_a_server_from_empty_to_busy_to_gone(processes, page):
    server, fetched = processes.server(), []
    page.on("request", lambda request: fetched.append(request.url))
    response = page.goto(f"http://{server.http}/")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    expect(page.locator("#notice")).to_contain_text("No agent has connected")

    feed(processes, server, MARKUP, [MARKUP, "b", "c", "__proto__"], version=MARKUP)
    with Client(server.address, timeout_s=30) as client:
        client.place(MARKUP, []).finish()
        expect(page.locator("#figures")).to_contain_text("no tokens counted")
        for _ in range(60):
            client.place(MARKUP, prompt(MARKUP), nodes=[MARKUP]).first_token(cached_tokens=128)
    expect(page.locator("#figures")).to_contain_text("99.2%")
    expect(page.locator("[data-bucket=hit_gpu]")).to_contain_text("99.2%")
    expect(page.locator("#figures")).to_contain_text("60% target")
    expect(page.locator("#nodes tbody tr")).to_have_count(4)
    for part in ("#pools", "#nodes", "#prefixes", "#node", "#warnings [data-kind=over_cap]"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    assert "NaN" not in page.content()
    assert all(url.startswith(f"http://{server.http}/") for url in fetched)

    page.set_viewport_size({"width": 400, "height": 800})
    wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 400)

    light = background(page)
    page.emulate_media(color_scheme="dark")
    assert background(page) != light

    server.kill()
    expect(page.locator("#notice")).to_contain_text("does not answer")
    expect(page.locator("#figures")).to_contain_text("99.2%")


def test_400_nodes_fit_one_screen_with_the_troubled_first_and_pools_have_tabs(processes, page):
    server = processes.server()
    feed(processes, server, "a small one", ["only"])
    feed(processes, server, "large", [f"gpu-{number}" for number in range(199)])
    feed(processes, server, "large", [f"gpu-{number}" for number in range(199, 399)])
    feed(processes, server, "large", ["odd"], stale_reason="its weights changed")
    page.goto(f"http://{server.http}/")
    expect(page.locator("#states")).to_have_text("1 ready")
    page.get_by_role("link", name="large").click()
    expect(page.locator("#states")).to_have_text("399 ready · 1 stale")
    assert page.locator(".load .map i").count() == page.locator(".cache .map i").count() == 400
    expect(page.locator("#nodes tbody tr").first).to_contain_text("its weights changed")
    assert page.locator("#nodes").bounding_box()["height"] < 600
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    page.locator(".load .map a").nth(7).click()
    expect(page.locator("#node")).to_have_value(re.compile(r"gpu-\d+"))
    page.get_by_role("button", name="List all 400").click()
    expect(page.locator("#nodes tbody tr")).to_have_count(400)
    page.evaluate("document.querySelector('#nodes .scroll').scrollLeft = 400")
    assert 0 < page.locator("#nodes tbody .name").first.bounding_box()["x"] < 40


def test_an_outage_of_any_pool_comes_first_and_nothing_is_green(processes, page):
    server = processes.server()
    feed(processes, server, "a well one", ["w"])
    feed(processes, server, "org/model", ["a", "b"])
    client = processes.closing(Client(server.address, timeout_s=30))
    client.place("org/model", prompt("a")).finish(cached_tokens=128)
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(f"http://{server.http}/#org/model")
    expect(page.locator("#figures strong.good")).to_have_text("99.2%")
    expect(page.locator("#outages")).to_be_empty()

    where = ["--model", "org/model", "--server", server.address]
    assert run_kvatlas("version", "invalidate", "default", *where).returncode == 0
    for _ in range(6):
        with pytest.raises(NoEligibleNodeError):
            client.place("org/model", prompt("a"))
    banner = (
        "Outage in org/model: The pool cannot serve: 2 stale (version 'default' is invalidated)."
    )
    expect(page.locator("#outages")).to_contain_text(banner)
    command = "kvatlas version move NEW_VERSION --flushed --model org/model"
    expect(page.locator("#outages code").first).to_have_text(command)
    assert "`" not in page.locator("body").inner_text()
    expect(page.locator("#figures")).to_contain_text("6 refused, 0 degraded")
    assert page.locator("#figures .good").count() == 0
    assert page.locator("#outages").bounding_box()["y"] < page.locator("h1").bounding_box()["y"]

    reason = page.locator(".reason").first.bounding_box()
    assert 280 < reason["width"] < 360 - reason["x"]
    assert page.locator("[data-bucket=hit_gpu] .bar").bounding_box()["width"] > 80
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.evaluate("scrollTo(0, 900)")
    expect(page.locator("#outages")).to_be_in_viewport()

    printed = run_kvatlas("status", *where).stdout
    assert printed.startswith(banner)
    words = page.locator("#nodes th, [data-bucket] > :first-child").all_text_contents()
    assert {word for word in words if word.lower() not in printed.lower()} == {"Queued tokens"}

    page.get_by_role("link", name="a well one").click()
    expect(page.locator("#states")).to_have_text("1 ready")
    expect(page.locator("#outages")).to_contain_text(banner)
    page.goto(f"http://{server.http}/#100%")
    expect(page.locator("#notice")).to_contain_text('No node serves the model "100%"')
    expect(page.locator("#pool")).to_be_hidden()

    server.kill()
    expect(page.locator("#notice")).to_contain_text("These figures are")
    page.locator("#pools a").last.click()
    expect(page.locator("#states")).to_have_text("2 stale")
    page.evaluate("scrollTo(0, 900)")
    assert "These figures are" in page.locator("#notice").text_content()
    expect(page.locator("#notice")).to_be_in_viewport()


def test_a_refresh_keeps_scroll_focus_selection_and_open_lists(processes, page):
    server = processes.server()
    feeder, names = processes.closing(Feeder(server.address, "m")), [f"n{n:02}" for n in range(40)]
    for name in names:
        feeder.add(name, chain_keys(pack_tokens(prompt(1)), root_seed("", "", b"")))
    feeder.settle()
    client = processes.closing(Client(server.address, timeout_s=30))

    def send(node, count):
        for _ in range(count):
            client.place("m", prompt(1), nodes=[node]).finish()

    for name in names[:8]:
        client.place("m", prompt(1), nodes=[name]).first_token()  # which stay open
    send("n38", 20)
    send("n39", 10)
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(f"http://{server.http}/")
    first_row = page.locator("#nodes tbody tr").first
    expect(first_row).to_contain_text(re.compile(r"n38.*52\.6%"))
    page.locator("#prefixes summary").click()
    assert all(name in page.locator("#prefixes details").inner_text() for name in names)
    page.evaluate("""() => {
        document.querySelector("#nodes .scroll").scrollLeft = 120;
        const row = document.querySelector("tr[data-key=n39]");
        const [name, state] = [".name", ".state"].map((part) => row.querySelector(part).firstChild);
        getSelection().setBaseAndExtent(name, 1, state, 3);
        document.querySelector("#prefixes summary").focus();
    }""")
    # What is above may grow, so the position is that of the focused element on the screen.
    state = """() => [Math.round(document.activeElement.getBoundingClientRect().top),
        getSelection().toString(), document.activeElement.tagName,
        document.querySelector("details").open,
        ...[...document.querySelectorAll("section:not([hidden]) .scroll")]
            .map((part) => part.scrollLeft)]"""
    before = page.evaluate(state)
    assert all(before)
    send("n39", 30)
    expect(first_row).to_contain_text(re.compile(r"n39.*58\.8%"))
    assert page.evaluate(state) == before


def test_a_browser_gets_in_with_the_admin_token_as_its_password(processes, page):
    server = processes.server(env={"KVATLAS_ADMIN_TOKEN": "sesame"})
    page.goto(f"http://admin:sesame@{server.http}/")
    expect(page.locator("#notice")).to_contain_text("No agent has connected")


def test_a_refused_token_is_not_taken_for_a_silent_server(processes, page):
    page.goto(f"http://{processes.server().http}/")
    expect(page.locator("#notice")).to_contain_text("No agent has connected")
    page.route("**/status.json", lambda route: route.fulfill(status=401))
    expect(page.locator("#notice")).to_contain_text("no longer accepts this browser's token")


def test_the_view_stays_on_its_pool_as_others_join_and_when_its_own_nodes_go(processes, page):
    server, long = processes.server(), "an-organisation/a-model-with-a-very-long-name-indeed-"
    feeder = feed(processes, server, f"{long}b", ["only"])
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(f"http://{server.http}/")
    expect(page.locator("#states")).to_have_text("1 ready")
    feed(processes, server, f"{long}a", ["x", "y"])
    expect(page.locator("#pools a")).to_have_count(2)
    expect(page.locator("#pools [aria-current=true]")).to_have_text(f"{long}b")
    assert page.evaluate(
        "[...document.querySelectorAll('#pools span')].every(s => s.scrollWidth <= s.clientWidth)"
    )

    feeder.close()
    expect(page.locator("#states")).to_have_text("1 silent")
    assert run_kvatlas("node", "remove", "only", "--server", server.address).returncode == 0
    with Client(server.address, timeout_s=30) as client, pytest.raises(NoEligibleNodeError):
        client.place(f"{long}b", prompt(1))
    expect(page.locator("#outages")).to_contain_text(f"Outage in {long}b: The pool has no nodes")
    expect(page.locator("#figures")).to_contain_text("no request was served")


def test_a_selected_name_stays_when_another_takes_its_place(processes, page):
    server = processes.server()
    feeder, keys = (
        feed(processes, server, "m", []),
        chain_keys(pack_tokens(prompt(1)), root_seed("", "", b"")),
    )
    feeder.add("gpu-2", keys)
    feeder.settle()
    with Client(server.address, timeout_s=30) as client:
        for _ in range(3):
            client.place("m", prompt(1)).finish()
    page.goto(f"http://{server.http}/")
    holders = page.locator("#prefixes tbody td").last
    expect(holders).to_have_text("gpu-2")
    holders.evaluate(
        "cell => getSelection().setBaseAndExtent(cell.firstChild, 0, cell.firstChild, 5)"
    )
    feeder.add("gpu-1", keys)
    feeder.settle()
    expect(page.locator("#states")).to_have_text("2 ready")
    assert page.evaluate("getSelection().toString()") == "gpu-2"
    page.evaluate("getSelection().removeAllRanges()")
    expect(holders).to_have_text("gpu-1, gpu-2")


def test_counts_that_start_over_say_so(processes, page):
    server = processes.server()
    feed(processes, server, "m", ["a"])
    with Client(server.address, timeout_s=30) as client:
        client.place("m", prompt(1)).finish()
    page.goto(f"http://{server.http}/")
    expect(page.locator("#counted")).to_contain_text(
        f"Counted by the server {server.address} since"
    )
    server.kill()
    server.start()
    feed(processes, server, "m", ["a"])
    expect(page.locator("#notice")).to_contain_text("The counts and the history started over")


def test_a_node_that_was_slow_and_cold_is_found_afterwards_with_its_time(processes, page):
    server, names = processes.server(), ["gpu-1", "gpu-2", "gpu-3"]
    feed(processes, server, "m", names)
    client = processes.closing(Client(server.address, timeout_s=30))
    warnings = page.locator("#warnings [data-kind=slow_node], #warnings [data-kind=cold_node]")

    def traffic_until(count, broken=None):
        def one_round():
            for name in sorted(names, key=lambda name: name == broken):
                placed = [client.place("m", prompt(name), nodes=[name]) for _ in range(8)]
                time.sleep(0.6 if name == broken else 0)  # its prefill
                for placement in placed:
                    placement.first_token()
                    placement.finish(0 if name == broken else 128)
            return warnings.count() == count

        wait_until(one_round, 60)

    page.goto(f"http://{server.http}/")
    broke_at = time.time()
    traffic_until(2, "gpu-2")
    mended_at = time.time()
    traffic_until(0)
    expect(page.locator("#events [data-kind=cold_node] time")).to_have_count(2)
    cleared_at = time.time()

    page.reload()
    for kind, said in (("slow_node", "Node gpu-2 is slow"), ("cold_node", "Node gpu-2 is cold")):
        event = page.locator(f"#events [data-kind={kind}]")
        expect(event).to_contain_text(said)
        began, ended = (
            on_the_clock(text, broke_at) for text in event.locator("time").all_inner_texts()
        )
        assert broke_at - 1 <= began <= mended_at + 1 and mended_at - 1 <= ended <= cleared_at + 1

    event.get_by_role("link", name="gpu-2").click()
    expect(page.locator("#first-token")).to_contain_text("pool's median")
    chart, read = page.locator("#first-token .u-over"), set()
    for x in range(int(chart.bounding_box()["width"]) - 2, 0, -8):
        chart.hover(position={"x": x, "y": 50})
        at, median, *_ = page.locator("#first-token .u-value").all_inner_texts()
        read.add((at, median, page.locator("#hit-rate .u-value").nth(1).inner_text()))
    bad = [
        on_the_clock(at, broke_at)
        for at, median, hits in read
        if hits == "0%" and re.fullmatch(r"[6-9]\d\d ms|.* s", median)
    ]
    assert bad and all(broke_at - 5 <= at <= mended_at + 5 for at in bad)
    _, _, latest = max(each for each in read if each[2].endswith("%"))
    assert int(latest.removesuffix("%")) > 50, sorted(read)


def on_the_clock(text, near):
    """The Unix time nearest to `near` at which the clock shows `text`."""
    day = datetime.fromtimestamp(near).date()
    at = datetime.combine(day, datetime.strptime(text, "%H:%M:%S").time()).timestamp()
    return near + (at - near + 43_200) % 86_400 - 43_200
