"""The manual's pages, split into prose and fenced blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    page: Path
    line: int  # of the opening fence
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks(page):
    text = page.read_text()
    return [
        Block(
            page,
            text.count("\n", 0, fence.start()) + 1,
            fence[2],
            re.sub(f"(?m)^{fence[1]}", "", fence[3]),
        )
        for fence in _FENCE.finditer(text)
    ]


def python_blocks(page):
    return [block for block in blocks(page) if block.language in ("python", "py")]


def prose(page):
    return _FENCE.sub("", page.read_text())


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))
