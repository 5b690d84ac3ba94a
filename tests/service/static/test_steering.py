"""Changing the rate, and going back to a kept version, in Chromium."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file

from tests.service.static.parts import chart, fill_dialog, pointed_at, stat
from tests.support.processes import environment

# It takes a step for each line that it reads, and prints how far the weight moved.
SCRIPT = """
import sys
import torch
import gradwire.torch

weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
optimizer = gradwire.torch.remote(torch.optim.SGD([weight], lr=1.0), sys.argv[1])
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], gamma=0.5)
for _ in sys.stdin:
    before = weight.item()
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.step()
    scheduler.step()
    print(before - weight.item(), flush=True)
"""


def change_rate(page, **fields):
    page.get_by_role("button", name="Change rate").click()
    expect(fill_dialog(page, "Apply", **fields)).to_have_count(0)


def test_the_rate_changes_while_a_torch_script_runs(page, visit, server, name):
    pytest.importorskip("torch")
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment(GRADWIRE_URL=server.url),
    ) as script:

        def step():
            print(file=script.stdin, flush=True)
            return float(script.stdout.readline())

        assert [step(), step()] == [1, 0.5]
        visit(session=name)
        expect(stat(page, "Learning rate")).to_have_text("0.5from a script")
        change_rate(page, Learning_rate="0.125")
        expect(stat(page, "Learning rate")).to_have_text("0.125from a script · scaled by 0.25")
        assert [step(), step()] == [0.125, 0.0625]
        expect(chart(page, "Learning rate").locator(".latest")).to_have_text("0.0625")
        expect(pointed_at(page, "Learning rate", 1 / 3)).to_contain_text("2: lr_scale: 1 → 0.25")


def test_the_rate_of_groups_that_have_their_own(page, visit, make):
    groups = [{"match": [name], "optimizer": {"lr": lr}} for name, lr in (("a", 2), ("b", 4))]
    session = make(parameters={"a": 0, "b": 0}, groups=groups)
    visit(session=session.name)
    expect(stat(page, "Learning rate")).to_have_text("2other groups: 4")
    change_rate(page, Learning_rate="0.5")
    assert dict(session.step({"a": -1, "b": -1})) == {"a": 0.5, "b": 1}


def test_the_rate_under_a_schedule(page, visit, make):
    session = make(schedule={"name": "exponential", "rate": 0.5, "every": 1})
    session.step({"w": [0, 0]})
    visit(session=session.name)
    expect(stat(page, "Learning rate")).to_have_text("0.25on a schedule")
    page.get_by_role("button", name="Change rate").click()
    session.step({"w": [0, 0]})  # The schedule moves on while the dialog is open.
    expect(fill_dialog(page, "Apply", Learning_rate="2")).to_have_count(0)
    assert session.step({"w": [1, 1]})["w"].tolist() == [-1, 0]
    assert session.step({"w": [1, 1]})["w"].tolist() == [-2, -1]


def test_a_rate_of_zero_offers_the_multiplier(page, visit, make):
    session = make()
    session.step({"w": [1, 1]}, optimizer={"lr": 0})
    visit(session=session.name)
    change_rate(page, Rate_multiplier="3")
    assert session.step({"w": [1, 1]}, optimizer={"lr": 1})["w"].tolist() == [-2, -1]


def test_kept_versions_are_marked_and_a_click_on_the_curve_rewinds_or_forks(page, visit, make, client):
    session = make(keep={"every": 4})
    visit(session=session.name)
    for step in range(1, 11):
        session.step({"w": [2, 2]}, metrics={"loss": 100 - step})
        if step == 2:
            page.get_by_role("button", name="Keep").click()
            expect(fill_dialog(page, "Keep", Label="12")).to_contain_text("cannot be a label")
            expect(fill_dialog(page, "Keep", Label="best")).to_have_count(0)
    expect(stat(page, "Version")).to_have_text("10")
    expect(page.get_by_role("row", name="2 best 98")).to_be_visible()
    expect(pointed_at(page, "loss", 1 / 9)).to_contain_text("2: best")
    ticks = chart(page, "loss").evaluate(
        """(figure) => {
          const over = figure.querySelector(".u-over");
          const context = figure.querySelector("canvas").getContext("2d");
          return [1, 2, 3, 4, 5, 6, 7, 8, 9].filter((version) => {
            const x = Math.round(over.offsetLeft + (over.offsetWidth * (version - 1)) / 9);
            const [red, green] = context.getImageData(x, over.offsetTop + over.offsetHeight - 2, 1, 1).data;
            return green - red > 100;
          });
        }"""
    )
    assert ticks == [2, 4, 8]

    with page.expect_download() as download:
        page.get_by_role("button", name="Download version 8").click()
    assert load_file(download.value.path())["w"].tolist() == [-7, -6]

    area = chart(page, "loss").locator(".u-over")
    area.click(position={"x": area.bounding_box()["width"] * 0.42, "y": 100})
    chart(page, "loss").get_by_role("button", name="Rewind to version 4").click()
    expect(fill_dialog(page, "Rewind")).to_have_count(0)
    assert session.parameters()["w"].tolist() == [-3, -2]
    assert session.parameters(version="before-rewind-10")["w"].tolist() == [-9, -8]
    session.step({"w": [2, 2]}, metrics={"loss": 50})
    expect(chart(page, "loss").locator(".latest")).to_have_text("50")
    expect(pointed_at(page, "loss", 10 / 11)).to_contain_text("11: Rewound to version 4")

    page.get_by_role("button", name="Fork from version 2").click()
    fill_dialog(page, "Fork", Rate_multiplier="4")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{session.name}-v2")
    expect(page.locator(".origin")).to_have_text(f"Forked from {session.name} at version 2, after 2 steps.")
    assert client.session(f"{session.name}-v2").step({"w": [1, 1]})["w"].tolist() == [-3, -2]
    page.locator(".origin").get_by_role("link").click()
    expect(page.get_by_role("row", name=f"2 owner Forked as {session.name}-v2")).to_be_visible()
    expect(page.get_by_role("row", name="11 owner Rewound to version 4")).to_be_visible()


def test_what_a_click_on_a_curve_offers_ends_when_the_version_is_no_longer_kept(page, visit, make):
    session = make()
    for label in ("first", "second", "third"):
        session.step({"w": [2, 2]}, metrics={"loss": 1})
        session.keep(label)
    visit(session=session.name)
    chart(page, "loss").locator(".u-over").click(position={"x": 5, "y": 100})
    offer = chart(page, "loss").locator(".offer")
    expect(offer).to_contain_text("Kept version 1")
    session.forget("first")
    expect(offer).to_be_empty()


def test_a_refused_rewind_leaves_no_label(page, visit, make):
    session = make()
    session.keep("start")
    session.step({"w": [2, 2]})
    visit(session=session.name)
    page.get_by_role("button", name="Rewind to version 0").click()
    session.forget("start")
    expect(fill_dialog(page, "Rewind")).to_contain_text("version 0 is not kept")
    assert session.versions()["labels"] == []
    assert session.status()["version"] == 1
