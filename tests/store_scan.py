"""Searches every byte, name and decoded Parquet value of a store for an id."""

import pyarrow as pa
import pyarrow.parquet as pq

PARQUET_MAGIC = b"PAR1"


def contains_text(content, text):
    """Return whether `text` is in the bytes of a file, or in a decoded value if it is Parquet."""
    if text.encode() in content:
        return True
    if not (content.startswith(PARQUET_MAGIC) and content.endswith(PARQUET_MAGIC)):
        return False
    return text in str(pq.read_table(pa.BufferReader(content)).to_pydict())


def find_files_containing(directory, text):
    """Return the relative path of each file under `directory` whose name or content has `text`."""
    paths = {str(path.relative_to(directory)): path for path in directory.rglob("*")}
    return sorted(
        name
        for name, path in paths.items()
        if text in name or (path.is_file() and contains_text(path.read_bytes(), text))
    )
