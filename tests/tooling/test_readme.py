import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_example_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(example, names)
    assert names["out"].shape == names["q"].shape
    # The first query of a causal call sees only the first key.
    assert names["out"][:, 0].equal(names["v"][:, 0])


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
