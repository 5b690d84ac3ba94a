"""The views of one session and of several, in Chromium."""

import re

import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file

import gradwire
from tests.service.static.parts import MARKUP, chart, fill_dialog, pointed_at, stat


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
    session.step({"w": [3, 4]}, metrics={"loss": float("nan")})
    expect(chart(page, "loss").locator(".latest")).to_have_text("not finite")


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


def test_a_very_long_history_is_read_whole_only_once(page, visit, make):
    records = [{"version": version, "time": 0} for version in range(61_000)]
    asked = []

    def answer(route):
        after = int(route.request.url.split("after=")[1])
        asked.append(after)
        route.fulfill(json={"history": records[after + 1 :], "next": None})

    page.route(re.compile(r"/history\?after=-?\d+$"), answer)
    session = make()
    visit(session=session.name)
    expect(stat(page, "Version")).to_have_text("0")
    session.step({"w": [0, 0]})
    expect(stat(page, "Version")).to_have_text("1")
    assert asked.count(-1) == 1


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
    assert session.status()["settings"]["lr_scale"] == 1
    dialog.get_by_label("Learning rate").fill(" 2.5e-1")
    page.keyboard.press("Enter")
    expect(stat(page, "Learning rate")).to_have_text("0.25scaled by 0.5")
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


def test_a_damaged_session_does_not_hide_the_others_in_a_comparison(page, visit, make):
    sound, damaged = make("sound"), make("damaged")
    sound.step({"w": [0, 0]}, metrics={"loss": 7})
    problem = {"code": "damaged", "detail": "its head cannot be read"}
    page.route(re.compile("damaged"), lambda route: route.fulfill(status=500, json=problem))
    visit(compare=[sound.name, damaged.name])
    expect(page.get_by_role("row", name=damaged.name).locator(".badge")).to_have_text("damaged")
    expect(chart(page, "loss").locator(".latest")).to_have_text("7")
    expect(page.locator("#trouble")).to_be_hidden()
    page.unroute_all()
    expect(page.get_by_role("row", name=f"{damaged.name} sgd 0")).to_be_visible()


def test_both_losses_are_plotted_among_many_metrics_and_on_one_chart(page, visit, make):
    first, second = make("a"), make("b")
    others = {f"layer_{index}_norm": index for index in range(20)}
    for session, loss in ((first, 8), (second, 6)):
        session.step({"w": [0, 0]}, metrics={"train_loss": loss, **others})
        session.step({"w": [0, 0]}, metrics={"train_loss": loss / 2, "val_loss": loss - 1})
    visit(compare=[first.name, second.name])
    expect(page.get_by_role("row", name=f"{second.name} sgd 2 3 5")).to_be_visible()
    expect(pointed_at(page, "val_loss", 0.5)).to_have_text(f"version 2{first.name}7{second.name}5")
    expect(chart(page, "layer_19_norm")).to_have_count(0)
    page.get_by_label("Filter metrics").fill("_19")
    expect(chart(page, "layer_19_norm")).to_be_visible()
    page.get_by_label("Filter metrics").fill("LOSS")
    page.get_by_label("On one chart").check()
    tip = pointed_at(page, "train_loss, val_loss", 1)
    expect(tip).to_contain_text(f"{first.name}: train_loss4")
    expect(tip).to_contain_text(f"{second.name}: val_loss5")


def test_a_dialog_closes_when_its_session_is_left(page, visit, make):
    first, second = make("a"), make("b")
    visit(session=first.name)
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    visit(session=second.name)
    expect(page.get_by_role("heading", level=1)).to_have_text(second.name)
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_a_dialog_spares_a_session_that_took_the_name(page, visit, make, client, name):
    session = make()
    visit(session=session.name)
    for button, verb, fields in (
        ("Change rate", "Apply", {"Learning rate": "7"}),
        ("Keep", "Keep", {"Label": "best"}),
        ("Fork", "Fork", {}),
    ):
        page.get_by_role("button", name=button, exact=True).click()
        session = make(if_exists="replace", metadata={"made_during": button})
        expect(fill_dialog(page, verb, **fields)).to_contain_text("Another session has taken this name")
        page.keyboard.press("Escape")
        expect(page.locator(".settings")).to_contain_text(f"made_during {button}")
        assert session.status()["settings"]["lr_scale"] == 1
        assert session.versions()["labels"] == []
    assert len(client.sessions(search=f"{name}:")) == 1


def test_a_checkpoint_is_imported(page, visit, make, client, name, tmp_path):
    session = make()
    for _ in range(3):
        session.step({"w": [2, 2]})
    session.save(tmp_path / "saved.safetensors")
    (tmp_path / "notes.safetensors").write_text("These are no tensors.")
    visit()
    page.get_by_role("button", name="Import").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("File").set_input_files(tmp_path / "notes.safetensors")
    expect(dialog.get_by_label("Name")).to_have_value("notes")
    expect(fill_dialog(page, "Import", Name=f"{name}/copy").get_by_role("alert")).to_contain_text(
        "safetensors"
    )
    dialog.get_by_label("File").set_input_files(tmp_path / "saved.safetensors")
    expect(dialog.get_by_label("Name")).to_have_value(f"{name}/copy")
    expect(fill_dialog(page, "Import", Name=session.name)).to_contain_text("has that name already")
    fill_dialog(page, "Import", Name=f"{name}/copy")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{name}/copy")
    expect(stat(page, "Version")).to_have_text("3")
    expect(page.locator(".origin")).to_have_text("Imported from a checkpoint at version 3, after 3 steps.")
    expect(page.get_by_text("Curves begin with the next step")).to_be_visible()
    assert client.session(f"{name}/copy").step({"w": [2, 2]})["w"].tolist() == [-3, -2]
