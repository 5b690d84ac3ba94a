from scripts.generate_optimizer_docs import PAGE, render


def test_the_page_of_optimizers_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run `python scripts/generate_optimizer_docs.py`"
