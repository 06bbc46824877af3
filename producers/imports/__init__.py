"""Loads an existing app's history from files. See docs/post-service/importing.md.

`source` gives a file's lines, `records` splits them, `layout` and `columns` find the fields,
`values` and `times` read the cells, `reader` makes batches of them, and `loader` stores those.
"""

from fanline.producers.imports.loader import ImportStopped, import_file
from fanline.producers.imports.reader import Options, follow_pairs

__all__ = ["ImportStopped", "Options", "follow_pairs", "import_file"]
