"""The views of a federated session, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.service.static.parts import MARKUP, chart, stat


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
    expect(stat(page, "ε spent")).to_contain_text("at δ = 1e-5, 1 round")


@pytest.mark.parametrize("federation", [{"mode": "async"}, {"mode": "buffered", "quorum": 1}])
def test_staleness(page, visit, make, federation):
    session = make(federation=federation, optimizer={"name": "fedavg"})
    for version, client in enumerate("abc"):
        session.submit(deltas={"w": [1, 1]}, client=client, base_version=0)
        session.parameters(after=version)
    visit(session=session.name)
    expect(page.get_by_role("row", name=re.compile("^c ")).get_by_role("cell").last).to_have_text("2")
    expect(chart(page, "Mean staleness").locator(".latest")).to_have_text("2")
