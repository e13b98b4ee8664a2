"""The manual's links, quoted messages and table of settings stay true to the repository."""

import ast
import re
from collections import Counter
from pathlib import Path

from colo_plugin.config import _READERS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def code_in_first_column(text):
    cells = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    return [code for cell in cells for code in re.findall(r"`([^`]+)`", cell)]


def strings_in(node):
    """Every string but docstrings, with "…" for each field of an f-string."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def test_every_quoted_message_is_in_the_source():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "colo_plugin").rglob("*.py")]
    messages = "\n".join(text.replace("\n", " ") for tree in trees for text in strings_in(tree))
    quotes = code_in_first_column(prose(ROOT / "docs/errors.md"))
    assert quotes
    assert [quote for quote in quotes if not re.search(".*".join(map(re.escape, quote.split("…"))), messages)] == []


def test_the_table_of_settings_has_exactly_the_keys_of_the_colo_section():
    section = prose(ROOT / "docs/configuration.md").split("\n## Settings\n")[1].split("\n## ")[0]
    assert set(code_in_first_column(section)) == set(_READERS)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from the headings. A repeated one gets a number."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{index}" if index else name for name, count in counts.items() for index in range(count)}


def test_every_relative_link_resolves():
    broken = [
        f"{page.name} -> {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links(PAGES[0])} == set()
