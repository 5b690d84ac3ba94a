"""The example page as a site beside the example's Python sites, and the client's calls from a page."""

import re
import runpy
import sys

import pytest
import torch
from playwright.sync_api import expect

import gradwire
from tests.service.static import conftest as chromium
from tests.service.static import marionette
from tests.support.processes import Process, eventually
from tests.support.typescript import SOURCE

browser = chromium.browser
page = chromium.page

ROUNDS = 5


class Study(Process):
    def ready(self):
        if found := re.search(r"at (\S+)/#key=(\S+)\n.*Open (\S+)\n", self.output()):
            self.url, self.key, self.link = found.groups()
        return found


@pytest.fixture(scope="module")
def study(packed, tmp_path_factory):
    command = [sys.executable, packed / "example/study.py", "--rounds", ROUNDS]
    with Study(command, tmp_path_factory.mktemp("study") / "log") as running:
        yield running


def fedavg_in_torch():
    """The weights at the end, and the mean loss over all points before each round."""
    disc = runpy.run_path(SOURCE / "example/study.py")["disc"]
    sites = [torch.tensor(disc(label)) for label in range(3)]
    weights = torch.zeros(3, 3, dtype=torch.float64)
    losses = [0.0] * ROUNDS
    for version in range(ROUNDS):
        mean = torch.zeros_like(weights)
        for label, points in enumerate(sites):
            share = len(points) / sum(map(len, sites))
            own = weights.clone().requires_grad_()
            for epoch in range(5):
                loss = torch.nn.functional.cross_entropy(points @ own.T, torch.full([len(points)], label))
                own = own - 0.05 * torch.autograd.grad(loss, own)[0]
                losses[version] += share * loss.item() if epoch == 0 else 0
            mean += share * own.detach()
        weights = mean
    return weights.numpy(), losses


def test_the_page_trains_beside_python_sites(page, study):
    page.goto(study.link)
    expect(page.get_by_role("status")).to_have_text(f"Done after {ROUNDS} rounds.")
    eventually(lambda: "of all points right" in study.output())

    weights, losses = fedavg_in_torch()
    with gradwire.Client(study.url, api_key=study.key) as owner:
        session = owner.session("three-discs")
        assert session.parameters()["weights"] == pytest.approx(weights, abs=1e-12)
        history = session.history(after=0)
    sites = ["browser", "python-1", "python-2"]
    assert [sorted(each["participants"]) for each in history] == [sites] * ROUNDS
    assert [each["evaluation"]["loss"] for each in history[:-1]] == pytest.approx(losses[1:])


def test_a_large_step_from_a_page_applies_once_after_a_lost_reply(page, study):
    lost = []

    def lose_the_first_reply(route):
        if lost:
            return route.continue_()
        lost.append(route.fetch().status)
        return route.abort()

    page.goto(study.link.partition("#")[0])
    page.route("**/step", lose_the_first_reply)
    stepped = page.evaluate(
        """async ([url, api_key]) => {
          const { Client } = await import("/dist/index.js");
          const w = new Float32Array(100_000);
          const settings = { optimizer: { name: "sgd", lr: 1 }, parameters: { w } };
          const session = await new Client(url, { api_key }).create("large", settings);
          const { replayed, version, parameters } = await session.step({ w: w.fill(2) });
          return [replayed, version, [...new Set(parameters.w.data)]];
        }""",
        [study.url, study.key],
    )
    assert (lost, stepped) == ([200], [True, 1, [-2]])


@marionette.needs_firefox
def test_a_step_of_16_bit_floats_from_firefox(study, tmp_path):
    program = """async (url, api_key) => {
      const { Client } = await import("/dist/index.js");
      const settings = { optimizer: { name: "sgd", lr: 1 }, parameters: { w: Float16Array.of(1, 2) } };
      const session = await new Client(url, { api_key }).create("halves", settings);
      const { parameters } = await session.step({ w: Float16Array.of(0.5, 4) });
      return [parameters.w.dtype, ...parameters.w.data];
    }"""
    with marionette.launch(tmp_path / "profile") as firefox:
        firefox.call("Navigate", url=study.link.partition("#")[0])
        assert firefox.evaluate(f"({program})(...arguments)", study.url, study.key) == ["float16", 0.5, -2]


def test_the_page_shows_a_refusal_as_text(page, study):
    page.goto(study.link.replace("session=three-discs", "session=<b>other"))
    expect(page.get_by_role("status")).to_contain_text("Stopped: this token is good only for session")
    page.goto("about:blank")
    # The page's own file server is no gradwire, and its HTML is quoted in the error.
    page.goto(re.sub(r"url=[^&]*", f"url={study.link.partition('/example')[0]}", study.link))
    expect(page.get_by_role("status")).to_contain_text("<html")
