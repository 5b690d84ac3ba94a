"""One visit in Firefox, through every view."""

import signal

from tests.service.static import marionette
from tests.service.static.marionette import ENTER
from tests.service.static.parts import KEY, MARKUP
from tests.support.processes import Server

# How many pixels of the first chart have the first session's colour.
LINE_PIXELS = """(() => {
  const canvas = document.querySelector("canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((red, index) => index % 4 === 0 && data[index + 2] - red > 80).length;
})()"""


@marionette.needs_firefox
def test_a_visit(tmp_path):
    with (
        Server(tmp_path, "--device", "numpy", env={"GRADWIRE_API_KEY": KEY}) as server,
        server.client() as client,
        marionette.launch(tmp_path / "profile") as firefox,
    ):
        session = client.create(MARKUP, optimizer={"name": "sgd", "lr": 1}, parameters={"w": 0})
        for loss in (9, 3, 1):
            session.step({"w": -1}, metrics={"loss": loss})
            session.keep(f"at-{loss}")
        session.save(tmp_path / "saved.safetensors")
        shared = client.create("shared", parameters={"w": 0}, federation={"cohort": ["north", "south"]})
        shared.submit(deltas={"w": 1}, client="north", base_version=0)

        firefox.call("Navigate", url=server.url)
        firefox.type("//dialog//input", KEY + ENTER)
        firefox.wait_for("Gradient norm")
        firefox.call("Refresh")
        firefox.click("//a[@class='session']")
        firefox.wait_for("Kept versions")
        assert firefox.evaluate("document.querySelector('h1').textContent") == MARKUP
        assert firefox.evaluate(LINE_PIXELS) > 200

        firefox.click("//button[.='Change rate']")
        firefox.type("//dialog//input", "0.25" + ENTER)
        firefox.wait_for("scaled by 0.25")
        firefox.click("//button[@aria-label='Rewind to version 1']")
        firefox.click("//dialog//button[.='Rewind']")
        assert session.parameters(after=3)["w"] == 1
        assert session.step({"w": -1})["w"] == 1.25

        firefox.click("//button[.='Import']")
        firefox.type("//input[@type='file']", str(tmp_path / "saved.safetensors"))
        firefox.click("//dialog//button[.='Import']")
        firefox.wait_for("Curves begin with the next step")
        assert client.session("saved").parameters()["w"] == 3

        firefox.click("//aside//a[contains(., 'shared')]")
        firefox.wait_for("of 2 in")
        firefox.click("//a[.='Workers']")
        firefox.wait_for("Left on disk")
        server.process.send_signal(signal.SIGSTOP)
        firefox.wait_for("does not answer")
        server.process.send_signal(signal.SIGCONT)
