import os
import runpy

import pytest

from tests.support.paths import ROOT

os.environ["KERAS_BACKEND"] = "torch"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("example", ["trainer", "lightning_fit", "keras_fit", "flax_loop"])
def test_an_example_learns_and_a_second_run_ends_where_the_first_did(client, capsys, example):
    def last_line():
        if example == "keras_fit":
            pytest.importorskip(
                "keras"
            ).backend.clear_session()  # A new process would number its layers from 0.
        runpy.run_path(str(ROOT / f"examples/{example}.py"))
        return capsys.readouterr().out.splitlines()[-1]

    assert last_line() == last_line()
    history = client.session(f"{example.partition('_')[0]}-example").history()
    norms = [record["gradient_norm"] for record in history if "lr" in record]
    assert len(norms) in (60, 80, 100)
    assert norms[-1] < norms[0]
