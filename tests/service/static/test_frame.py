"""The list, the key, the workers, the API reference and the look of the pages, in Chromium."""

import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.processes import Server, environment

KEY = "a-key-that-is-long-enough-for-a-server"


def test_the_list_pages_searches_and_works_by_keyboard(page, visit, make, name):
    for index in range(205):
        make(f"{index:03}", parameters=None)
    visit()
    names = page.locator("aside .name")
    expect(names).to_have_count(100)
    page.keyboard.press("/")
    page.keyboard.type(f"{name}:".upper())
    expect(names.first).to_have_text(f"{name}:000")
    for first in (100, 200):
        page.get_by_role("button", name="Next").click()
        expect(names.first).to_have_text(f"{name}:{first}")
    expect(page.get_by_role("status")).to_have_text("201–205")
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    page.get_by_role("button", name="Previous").click()
    expect(names.first).to_have_text(f"{name}:100")

    page.get_by_role("searchbox").fill(f"{name}:20")
    expect(names).to_have_count(5)
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    make("200-new")
    expect(names).to_have_count(6)  # the focus must outlast a refresh
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{name}:201")
    expect(page.get_by_text("No parameters yet")).to_be_visible()


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
def test_a_new_server_with_a_key(page, tmp_path):
    with Server(tmp_path, "--device", "numpy", env={"GRADWIRE_API_KEY": KEY}) as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That is not this server's key")).to_be_visible()
        page.get_by_label("API key").fill(f" {KEY} ")
        page.keyboard.press("Enter")
        commands = page.locator("pre").first.inner_text()
        assert KEY not in commands
        subprocess.run(
            ["sh", "-ec", commands], env=environment(GRADWIRE_API_KEY=KEY, no_proxy="*"), check=True
        )
        expect(page.get_by_role("row", name="demo adam 1 2.5")).to_be_visible()
        assert (page.context.cookies(), page.evaluate("localStorage.length")) == ([], 0)

        page.evaluate("sessionStorage.clear()")
        page.goto("about:blank")
        page.goto(f"{server.url}/#key={KEY}&session=demo")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert download.value.suggested_filename == "demo.safetensors"
        assert page.url == f"{server.url}/#session=demo"

        server.stop()
        expect(page.locator("#trouble")).to_contain_text("does not answer")
        server.start()
        expect(page.locator("#trouble")).to_be_hidden()


def test_workers(page, visit, client):
    (worker,) = client.workers()
    visit()
    page.get_by_role("link", name="Workers").click()
    row = page.get_by_role("row", name=f"{worker['id']} {worker['device']}")
    expect(row).to_contain_text("s ago")
    expect(row.get_by_role("progressbar")).to_have_attribute("max", str(worker["memory_bytes"]))


def test_nothing_is_wider_than_a_phone(page, visit, make):
    long = "W" * 180
    session = make(long, parameters={long: [1]}, federation={"cohort": [long, "b"]})
    session.report({long: 1, "loss": 2})
    page.set_viewport_size({"width": 340, "height": 700})
    for view in ({"session": session.name}, {"compare": session.name}, {"workers": ""}):
        page.goto("about:blank")
        visit(**view)
        expect(page.locator("main td").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_theme_follows_the_system_until_it_is_switched(page, visit):
    light, dark = "rgb(246, 247, 250)", "rgb(14, 16, 22)"
    visit()
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_the_api_reference_calls_the_server(page, server):
    page.goto(f"{server.url}/docs/")
    page.get_by_text("Whether this process answers").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"status": "ok"')


def test_only_the_pages_own_files_are_served(http):
    reply = http.get("/")
    assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
    assert "unsafe" not in reply.headers["Content-Security-Policy"]
    assert http.get("/", headers={"If-None-Match": reply.headers["ETag"]}).status_code == 304
    for path in ("js", "..%2Fapp.py", "%2E%2E/app.py", "js/%00.js"):
        assert http.get(f"/static/{path}").json()["code"] == "not_found"
