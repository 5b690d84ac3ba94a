"""The views of one session and of several, in Chromium."""

import re

import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file

import gradwire

MARKUP = "<img src=x onerror=alert(1)>&amp;\"'/#?%2F+ é"


def chart(page, title):
    return page.get_by_role("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def stat(page, label):
    return page.locator(".stat", has=page.get_by_text(label, exact=True)).locator("dd")


def pointed_at(page, title, share):
    """The tooltip at this share of a chart's width."""
    area = chart(page, title).locator(".u-over")
    area.hover(position={"x": 1 + (area.bounding_box()["width"] - 2) * share, "y": 100})
    return chart(page, title).locator(".tip")


def line_height(page, title, share):
    """Where the drawn line is at this share of the width: 0 at the plot's bottom, and 1 at its top."""
    return chart(page, title).evaluate(
        """(figure, share) => {
          const canvas = figure.querySelector("canvas"), over = figure.querySelector(".u-over");
          const x = over.offsetLeft + over.offsetWidth * share, height = over.offsetHeight;
          const pixels = canvas.getContext("2d").getImageData(x, over.offsetTop, 1, height).data;
          const rows = [...Array(height).keys()].filter((row) => pixels[4 * row + 2] - pixels[4 * row] > 80);
          return 1 - rows.reduce((sum, row) => sum + row, 0) / rows.length / height;
        }""",
        share,
    )


def test_curves_are_live_and_have_a_log_scale(page, visit, make):
    session = make(groups=[{"match": ["w"], "optimizer": {"momentum": 0.25}}])
    visit(session=session.name)
    expect(page.get_by_text("No steps yet")).to_be_visible()
    expect(page.locator(".settings")).to_contain_text("momentum 0.25")
    expect(page.get_by_role("row", name="w group 0 float64 2 2")).to_be_visible()
    for loss in (100, 10, 1):
        session.step({"w": [3, 4]}, metrics={"loss": loss})
    expect(stat(page, "Version")).to_have_text("3")
    for title, latest in (("loss", "1"), ("Gradient norm", "5"), ("Learning rate", "0.5")):
        expect(chart(page, title).locator(".latest")).to_have_text(latest)
    expect(pointed_at(page, "loss", 0.5)).to_have_text(f"version 2{session.name}10")
    assert line_height(page, "loss", 0.5) == pytest.approx(0.5, abs=0.03)
    chart(page, "loss").get_by_role("button", pressed=True).click()
    assert line_height(page, "loss", 0.5) == pytest.approx((9 / 99 + 0.06) / 1.12, abs=0.03)  # 6% margins
    chart(page, "loss").get_by_role("button", name="Smooth").click()
    # The running means of three points are 100, 55 and 37.
    assert line_height(page, "loss", 0.5) == pytest.approx((18 / 63 + 0.06) / 1.12, abs=0.03)


def test_zoom_outlasts_new_steps_and_extreme_values_are_drawn(page, visit, make):
    session = make()
    for value in (1.7e308, -1.7e308, 5e-324, 0, 1e-300):
        session.step({"w": [0, 0]}, metrics={"wild": value, "tiny": 5e-324, "close": 1 + value % 1 * 1e-16})
    visit(session=session.name)
    chart(page, "wild").get_by_role("button", name="Log scale").click()
    expect(chart(page, "wild")).to_contain_text("2 at or below 0 not drawn")
    box = chart(page, "wild").locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.2, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.55, box["y"] + 50, steps=3)
    page.mouse.up()
    session.step({"w": [0, 0]}, metrics={"wild": 7})
    expect(chart(page, "wild").locator(".latest")).to_have_text("7")
    expect(pointed_at(page, "wild", 1)).to_contain_text("version 3")
    page.get_by_role("button", name="Reset zoom").click()
    expect(pointed_at(page, "wild", 1)).to_contain_text("version 6")
    expect(page.locator("#trouble")).to_be_hidden()


def test_history_is_read_in_pages_then_only_its_end_and_late_metrics_arrive(page, visit, make):
    session, asked = make(), []
    for step in range(1, 61):
        session.step({"w": [0, 0]}, metrics={"loss": step})

    def in_small_pages(route):
        asked.append(int(route.request.url.split("after=")[1]))
        route.continue_(url=f"{route.request.url}&limit=25")

    page.route(re.compile(r"/history\?after=-?\d+$"), in_small_pages)
    visit(session=session.name)
    expect(chart(page, "loss").locator(".latest")).to_have_text("60")
    session.report({"accuracy": 0.75}, version=3)
    expect(chart(page, "accuracy").get_by_role("img")).to_have_accessible_name(
        re.compile("0.75 at version 3$")
    )
    assert asked[:3] == [-1, 24, 49]
    assert set(asked[3:]) == {40}


def test_a_replaced_or_deleted_session_shows_nothing_old(page, visit, make):
    make().step({"w": [0, 0]}, metrics={"old": 1})
    visit(session=make(if_exists="keep").name)
    expect(chart(page, "old")).to_be_visible()
    page.get_by_role("button", name="Delete").click()
    session = make(if_exists="replace")
    session.step({"w": [0, 0]}, metrics={"new": 1})
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(chart(page, "new")).to_be_visible()
    expect(chart(page, "old")).to_have_count(0)
    session.delete()
    expect(page.get_by_text("There is no session of this name")).to_be_visible()


def test_actions_on_a_session_with_markup_in_every_name(page, visit, make, client):
    session = make(MARKUP, parameters={MARKUP: [1, 2]})
    session.step({MARKUP: [2, 2]}, metrics={MARKUP: 1, "__proto__": 2, "lr": 3})
    visit()
    page.get_by_role("searchbox").fill(session.name)
    page.locator("aside").get_by_text(session.name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(session.name)
    titles = [MARKUP, "__proto__", "lr", "Gradient norm", "Learning rate"]
    expect(page.locator("figure h2")).to_have_count(5)
    assert sorted(page.locator("figure h2").all_text_contents()) == sorted(titles)
    expect(pointed_at(page, MARKUP, 0.5)).to_contain_text(session.name)
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    expect(page.locator("img")).to_have_count(1)  # the logo

    dialog = page.get_by_role("dialog")
    page.get_by_role("button", name="Change rate").click()
    for typed in ("0,25", " ", "1e999", "0x10"):
        dialog.get_by_label("Learning rate").fill(typed)
        page.keyboard.press("Enter")
        expect(dialog.get_by_role("alert")).to_contain_text("a number such as")
    assert session.status()["settings"]["optimizer"]["lr"] == 0.5
    dialog.get_by_label("Learning rate").fill(" 2.5e-1")
    page.keyboard.press("Enter")
    expect(stat(page, "Learning rate")).to_have_text("0.25")
    assert session.step({MARKUP: [4, 4]})[MARKUP].tolist() == [-1, 0]

    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert load_file(download.value.path())[MARKUP].tolist() == [-1, 0]

    page.get_by_role("button", name="Fork").click()
    dialog.get_by_label("Name").fill(session.name)
    page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_have_text("A session has that name already.")
    fork = client.session(f"{session.name}2")
    dialog.get_by_label("Name").fill(fork.name)
    dialog.get_by_label("Learning rate").fill("2")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(fork.name)
    assert fork.step({MARKUP: [1, 1]})[MARKUP].tolist() == [-3, -2]

    page.get_by_role("button", name="Delete").click()
    expect(dialog).to_contain_text(fork.name)
    page.keyboard.press("Enter")  # the focus starts on Cancel
    expect(dialog).to_have_count(0)
    assert fork.status()
    page.get_by_role("button", name="Delete").click()
    dialog.get_by_role("button", name="Delete").click()
    expect(page.locator("aside li")).to_have_count(1)
    with pytest.raises(gradwire.NotFound):
        fork.status()


def test_comparison_overlays_the_ticked_sessions(page, visit, make, name):
    short, long = make("a"), make("b")
    short.step({"w": [0, 0]}, metrics={"loss": 7})
    for loss in (3, 2):
        long.step({"w": [0, 0]}, metrics={"loss": loss})
    visit()
    page.get_by_role("searchbox").fill(f"{name}:")
    for session in (short, long):
        page.get_by_label(f"Compare {session.name}").check()
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Comparing 2 sessions")
    expect(page.get_by_role("row", name=f"{long.name} sgd 2 2 0 0.5")).to_be_visible()
    expect(pointed_at(page, "loss", 0)).to_have_text(f"version 1{short.name}7{long.name}3")
    expect(pointed_at(page, "loss", 1)).to_have_text(f"version 2{long.name}2")
    short.delete()
    expect(page.get_by_role("row", name=short.name)).to_contain_text("not found")


def test_a_round_shows_who_is_in_who_is_late_and_the_privacy_spent(page, visit, make):
    privacy = {"clip_norm": 1, "noise_multiplier": 1}
    session = make(federation={"cohort": ["a", "b", MARKUP], "deadline_s": 9000, "privacy": privacy})
    visit(session=session.name)
    expect(page.get_by_role("row", name="waiting")).to_have_count(3)
    for version in (0, 1):
        for client in "ab":
            session.submit(deltas={"w": [1, 1]}, client=client, base_version=version)
        if version == 0:
            session.close_round()
    expect(page.get_by_role("heading", name="Round 2")).to_be_visible()
    expect(page.locator(".ring")).to_have_text("2 of 3 in")
    expect(page.get_by_role("row", name="a in in 1 of the last 1 0")).to_be_visible()
    expect(page.get_by_role("row", name=f"{MARKUP} late in 0 of the last 1")).to_be_visible()
    expect(stat(page, "Deadline")).to_have_text("in 2 h")
    expect(stat(page, "ε spent")).to_have_text(
        f"{session.status()['privacy']['epsilon']:.3g}at δ = 1e-5, 1 round"
    )


@pytest.mark.parametrize("federation", [{"mode": "async"}, {"mode": "buffered", "quorum": 1}])
def test_staleness(page, visit, make, federation):
    session = make(federation=federation, optimizer={"name": "fedavg"})
    for version, client in enumerate("abc"):
        session.submit(deltas={"w": [1, 1]}, client=client, base_version=0)
        session.parameters(after=version)
    visit(session=session.name)
    expect(page.get_by_role("row", name=re.compile("^c ")).get_by_role("cell").last).to_have_text("2")
    expect(chart(page, "Mean staleness").locator(".latest")).to_have_text("2")
