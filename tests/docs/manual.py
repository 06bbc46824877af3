"""The manual's pages, parsed."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Page:
    name: str
    text: str

    @cached_property
    def _tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.text)

    @property
    def _inline(self):
        return [child for token in self._tokens for child in token.children or ()]

    def blocks(self, *languages):
        return [t.content for t in self._tokens if t.type == "fence" and t.info in languages]

    @property
    def spans(self):
        """What stands between single backticks."""
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        found = (token.attrs.get("href") or token.attrs.get("src") for token in self._inline)
        return [link for link in found if link]

    @property
    def anchors(self):
        """As GitHub derives them from the headings."""
        anchors = []
        for heading, _ in self._headings_and_rows():
            slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            anchors.append(f"{slug}-{anchors.count(slug)}" if slug in anchors else slug)
        return anchors

    def rows(self, first_column):
        """The heading above, and the cells, of each row of the tables with that first column."""
        return [
            (heading, cells)
            for heading, rows in self._headings_and_rows()
            for column, cells in rows
            if column == first_column
        ]

    def _headings_and_rows(self):
        sections, column = [], None
        for index, token in enumerate(self._tokens):
            if token.type == "heading_open":
                sections.append((self._tokens[index + 1].content, []))
            elif token.type == "thead_open":
                column = self._tokens[index + 3].content
            elif token.type == "tr_open":
                cells = []
            elif token.type == "td_open":
                cells.append(self._tokens[index + 1].content)
            elif token.type == "tr_close" and cells:
                sections[-1][1].append((column, cells))
        return sections


@cache
def page(name):
    return Page(name, (ROOT / name).read_text(encoding="utf-8"))


PAGES = [
    page(file.relative_to(ROOT).as_posix())
    for pattern in ("*.md", "docs/**/*.md", "examples/*/README.md")
    for file in sorted(ROOT.glob(pattern))
]
