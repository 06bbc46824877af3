from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.manual import PAGES, ROOT, page


def leads_somewhere(source, link):
    parts = urlsplit(link)
    if parts.scheme:
        return True
    file = ROOT / source.name
    target = (file.parent / unquote(parts.path)).resolve() if parts.path else file
    if not target.exists() or not parts.fragment:
        return target.exists()
    return parts.fragment in page(target.relative_to(ROOT).as_posix()).anchors


@pytest.mark.parametrize("source", PAGES, ids=lambda each: each.name)
def test_relative_links_and_anchors_exist(source):
    assert [link for link in source.links if not leads_somewhere(source, link)] == []


def test_the_index_lists_every_page():
    listed = {f"docs/{urlsplit(link).path}" for link in page("docs/index.md").links}
    assert {each.name for each in PAGES if each.name.startswith("docs/")} - listed == {
        "docs/index.md"
    }
