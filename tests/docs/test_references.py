"""What the manual points to exists: pages, headings, files and modules."""

import functools
import re

import pytest

from . import pages
from .pages import ROOT

FOLDERS = (".ci", "build_tools", "csrc", "docs", "examples", "flash_attn", "tests", "tools")
SUFFIXES = (".py", ".md", ".h", ".cuh", ".cu", ".cpp", ".cmake", ".csv", ".json", ".toml", ".txt")
# Made by a build, or another project's.
NOT_OURS = {"build/", ".venv-ci/", "dlpack.h"}

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)


def anchors(page):
    """As GitHub makes them from headings. A repeated one gets a number."""
    headings = re.findall(r"(?m)^#+ +(.+)$", pages.prose(page))
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    repeats = [slugs[:index].count(slug) for index, slug in enumerate(slugs)]
    return {f"{slug}-{n}" if n else slug for slug, n in zip(slugs, repeats, strict=True)}


def broken_links(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", pages.prose(page)))
    return [link for link in links if "://" not in link and not leads_somewhere(link)]


@functools.cache
def repository_paths():
    below = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    return [f"/{path.relative_to(ROOT).as_posix()}" for path in (*ROOT.iterdir(), *below)]


def missing_paths(page):
    """A path may leave out its first folders, which a table's row or heading often gives."""
    spans = pages.code_spans(page)
    commands = " ".join([*spans, *(block.text for block in pages.blocks(page))])
    rooted = re.findall(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./*-]*", commands)
    modules = [name.replace(".", "/") for name in re.findall(r"python -m ([\w.]+)", commands)]
    partial = [
        span
        for span in spans
        if re.fullmatch(r"[\w.][\w./-]*", span) and span.endswith((*SUFFIXES, "/"))
    ]

    def is_module(path):
        return (ROOT / f"{path}.py").exists() or (ROOT / path / "__main__.py").exists()

    def ends_a_path(span):
        return any(path.endswith(f"/{span.rstrip('/')}") for path in repository_paths())

    return [
        *(path for path in rooted if not any(ROOT.glob(path.rstrip("/.")))),
        *(path for path in modules if path.split("/")[0] in FOLDERS and not is_module(path)),
        *(span for span in partial if span not in {*NOT_OURS, *rooted} and not ends_a_path(span)),
    ]


@each_page
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


@each_page
def test_paths_exist(page):
    assert missing_paths(page) == []


def test_stale_references_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`, twice\n## A `title`, twice\n"
        "[a](#a-title-twice) [b](page.md#a-title-twice-1) [c](#gone) [d](gone.md)\n"
        "`setup.py` `core/api.h` `core/gone.h` `csrc/gone/`\n"
        "```sh\npytest tests/docs tests/gone\npython -m flash_attn\npython -m tools.gone\n```\n"
    )
    assert broken_links(page) == ["#gone", "gone.md"]
    assert missing_paths(page) == ["csrc/gone/", "tests/gone", "tools/gone", "core/gone.h"]
