from pathlib import Path

import operator_table

DOCS = Path(__file__).parents[1] / "docs"


def test_the_table_of_operators_follows_the_rules():
    assert (DOCS / "operators.md").read_text(encoding="utf-8").strip() == operator_table.page()
