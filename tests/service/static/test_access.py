"""A first visit, the key, and a server that stops answering, in Chromium."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.service.static.parts import KEY, chart, fill_dialog, stat
from tests.support.processes import Process, Server, environment


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    with Server(folder, "--device", "numpy", env={"GRADWIRE_API_KEY": KEY}) as running:
        yield running


@pytest.fixture
def session(locked, name):
    with locked.client() as client:
        made = client.create(name, parameters={"w": [1]}, federation={"quorum": 1})
        yield made
        made.delete()


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
def test_each_command_of_the_welcome_page_gives_a_curve(page, locked, tmp_path):
    page.goto(f"{locked.url}/#key={KEY}")
    expect(page.locator("pre")).to_have_count(2)
    curl, demo = page.locator("pre").all_inner_texts()
    assert KEY not in page.content()
    variables = {"GRADWIRE_API_KEY": KEY, "no_proxy": "*"}
    subprocess.run(["sh", "-ec", curl], env=environment(**variables), check=True)
    expect(page.get_by_role("row", name="demo adam 1 2.5")).to_be_visible()

    # As after `make serve`: the command is in that environment, and not on the PATH.
    (tmp_path / ".venv-serve").symlink_to(Path(sys.executable).parents[1])
    arguments = ["/bin/sh", "-c", f"cd {tmp_path} && {demo.replace(' gradwire ', ' exec gradwire ')}"]
    with Process(arguments, tmp_path / "demo.log", variables | {"PATH": str(tmp_path)}):
        expect(chart(page, "accuracy")).to_be_visible()


def test_a_typed_key_outlasts_a_reload(page, locked, session):
    page.goto(f"{locked.url}/#session={session.name}")
    expect(fill_dialog(page, "Unlock", API_key="wrong")).to_contain_text("That is not this server's key")
    fill_dialog(page, "Unlock", API_key=f" {KEY} ")
    expect(stat(page, "Version")).to_have_text("0")
    page.reload()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.suggested_filename == f"{session.name}.safetensors"
    assert (page.context.cookies(), page.evaluate("localStorage.length")) == ([], 0)


def test_a_link_brings_the_key_and_a_token_is_not_enough(page, locked, session):
    token = session.create_token("site")["token"]
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(f"{locked.url}/#session={session.name}&key={token}")
    expect(page.get_by_role("dialog")).to_contain_text("a site's token, which is not enough")
    expect(fill_dialog(page, "Unlock", API_key="wrong")).to_contain_text("not this server's key")
    expect(fill_dialog(page, "Unlock", API_key=token)).to_contain_text("a site's token")
    page.goto(f"{locked.url}/#key={KEY}&session={session.name}")
    expect(stat(page, "Version")).to_have_text("0")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert page.url == f"{locked.url}/#session={session.name}"
    assert [address for address in addresses if "long-enough" in address] == []


def test_a_frozen_or_stopped_server_is_reported_until_it_is_back(page, locked, session):
    page.goto(f"{locked.url}/#key={KEY}&session={session.name}")
    expect(stat(page, "Version")).to_have_text("0")
    trouble = page.locator("#trouble")
    failed = []
    page.on("requestfailed", lambda request: failed.append(request.url))
    locked.process.send_signal(signal.SIGSTOP)
    try:
        expect(trouble).to_contain_text("does not answer")
        assert failed == [], "the silence itself must be noticed"
    finally:
        locked.process.send_signal(signal.SIGCONT)
    session.submit(deltas={"w": [1]}, client="a", base_version=0)
    expect(stat(page, "Version")).to_have_text("1")
    expect(trouble).to_be_hidden()

    locked.stop()
    expect(trouble).to_contain_text("does not answer")
    locked.start()
    expect(trouble).to_be_hidden()
