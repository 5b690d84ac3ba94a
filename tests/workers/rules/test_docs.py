from docs.optimizers import PAGE, render


def test_the_page_of_optimizers_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run `python docs/optimizers.py`"
