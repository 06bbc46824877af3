from types import SimpleNamespace

import pytest

from fanline.producers.imports import Options
from fanline.producers.imports.kinds import KINDS
from fanline.producers.imports.reader import Reader


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "export.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def read(saved):
    """Parses without a database. Rows come without their line numbers and trailing Nones."""

    def trimmed(row):
        while row[-1] is None:
            row.pop()
        return tuple(row[1:])

    def parse(content, kind="follows", **options):
        batches = list(Reader(KINDS[kind], saved(content), Options(**options)).batches())
        return SimpleNamespace(
            rows=[trimmed(row) for batch in batches for row in batch.rows],
            rejected=dict(rejection for batch in batches for rejection in batch.rejections),
            batches=batches,
        )

    return parse
