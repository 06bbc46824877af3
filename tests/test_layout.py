"""What the architecture page promises about the source, beyond import-linter's contracts."""

import re
from collections import defaultdict

import pytest

from tests.docs.manual import ROOT, page

FOLDERS = ("src", "topology", "outbox_relay", "producers", "consumers")
SOURCES = {
    file.relative_to(ROOT): file.read_text(encoding="utf-8")
    for folder in FOLDERS
    for pattern in ("*.py", "*.sql")
    for file in (ROOT / folder).rglob(pattern)
}
WRITE = re.compile(r"(?:INSERT INTO|UPDATE|DELETE FROM) fanline\.(\w+)")


def test_each_table_has_one_module_that_writes_it():
    writers = defaultdict(set)
    for file, text in SOURCES.items():
        for table in WRITE.findall(text):
            writers[table].add(file.with_suffix("").as_posix())
    assert len(writers) > 30
    # An erasure takes an event's data out of every table that has any.
    for modules in writers.values():
        modules.discard("src/fanline/store/erasing")
    # Moving a row to the log is one statement, which reads it once.
    moved = {"outbox": {"src/fanline/store/outbox", "src/fanline/store/event_log"}}
    assert {table: modules for table, modules in writers.items() if len(modules) > 1} == moved


def test_a_function_has_one_text_and_no_migration_has_another():
    created = re.compile(r"CREATE (?:OR REPLACE )?FUNCTION fanline\.(\w+)")
    texts = [text for file, text in SOURCES.items() if file.name != "clock.py"]  # A test's own.
    names = [name for text in texts for name in created.findall(text)]
    for file in (ROOT / "migrations").rglob("*.sql"):
        names += created.findall(file.read_text(encoding="utf-8"))
    assert len(names) > 50
    assert sorted(names) == sorted(set(names))


@pytest.mark.parametrize("name", ["docs/explanation/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_contributor_is_sent_to_exist(name):
    paths = [span for span in page(name).spans if re.fullmatch(r"[\w/]+(/|\.py|\.sql)", span)]
    places = (ROOT, ROOT / "src/fanline", ROOT / "src/fanline/worker")
    assert paths
    assert [path for path in paths if not any((at / path).exists() for at in places)] == []
