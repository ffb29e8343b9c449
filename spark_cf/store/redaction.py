"""Removal of deleted users' ids from the paths and messages in manifests and reports.

A store has only the digests of those ids. So every substring that could be an id is hashed, and
replaced if it has a tombstone. Sources are identified by digests, so a redacted path still matches.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote

from spark_cf.events.deletions import Deletions, digest_id
from spark_cf.store.manifest import Manifest

REDACTED = "***"

_COMPONENT_PATTERN = re.compile(r"[^/]+")
_TOKEN_PATTERN = re.compile(r"[^\W_]+|.", re.DOTALL)
# The index after a prefix that no separator follows, as in "user12345" and "exportAlice77".
_PREFIX_END_PATTERN = re.compile(r"(?<![^\W_])(?:[A-Za-z]+(?=\d+(?![^\W_]))|[a-z]+(?=[A-Z]))")
_MAX_ID_CHARACTERS = 256
# Spark generates these names. A store may list very many, and each has hundreds of substrings.
_PART_FILE_PATTERN = re.compile(
    r"part-\d+-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}[.-]c\d+(?:\.[a-z]+\d?)*"
)
# Such an id occurs by coincidence in dates, sequence numbers and counts.
_SHORT_ID_PATTERN = re.compile(r"\d{1,4}|\w{1,2}|\W+")
_USER_PREFIX_PATTERN = re.compile(
    r"(?:user|customer|member|visitor|account|client|(?<![a-z])u)(?:[_-]?id)?[_=-]?$", re.IGNORECASE
)
_PARTITION_KEY_PATTERN = re.compile(
    r"(?!(?:year|quarter|month|week|day|date|dt|hour|hr|minute|batch|part|version)=)[^=]+=",
    re.IGNORECASE,
)
_EXTENSION_PATTERN = re.compile(r"(?:\.[A-Za-z]\w*)*")
_DATE_DIRECTORIES_PATTERN = re.compile(r"(?<![^/])(?:19|20)\d\d(?:/\d\d?(?!\w)){1,3}")
_COLUMN_NAME_PATTERN = re.compile(r"[^\W\d]+")


class Redactor:
    """Replaces the ids of the users who have a tombstone in `deletions` with REDACTED."""

    def __init__(self, deletions: Deletions) -> None:
        self._digests = deletions.get_deleted_user_digests()
        # Most directories occur in many paths.
        self._redact_component = cache(self._replace_ids)

    def __bool__(self) -> bool:
        """Return whether any user has a tombstone."""
        return bool(self._digests)

    def is_deleted_id(self, text: str) -> bool:
        """Return whether `text` is a deleted user's id, possibly percent-encoded as by Hive."""
        if digest_id(text) in self._digests:
            return True
        return "%" in text and digest_id(unquote(text)) in self._digests

    def redact_text(self, text: str) -> str:
        """Redact a path, or a message that may contain paths."""
        date_spans = [range(*date.span()) for date in _DATE_DIRECTORIES_PATTERN.finditer(text)]

        def redact_match(component: re.Match[str]) -> str:
            is_date = any(component.start() in span for span in date_spans)
            return self._redact_component(component[0], is_date)

        return _COMPONENT_PATTERN.sub(redact_match, text)

    def redact_json(self, value: Any) -> Any:
        """Redact every string in `value`, and every dictionary key that is a path."""
        if isinstance(value, str):
            return self.redact_text(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self.redact_json, value))
        if not isinstance(value, dict):
            return value
        entries = {}
        for index, (key, entry) in enumerate(value.items()):
            redacted_key = self.redact_text(key) if "/" in str(key) else key
            if redacted_key in entries:  # Two paths differed only in their ids.
                redacted_key = f"{redacted_key} ({index + 1})"
            entries[redacted_key] = self.redact_json(entry)
        return entries

    def _replace_ids(self, component: str, is_date: bool) -> str:
        if _PART_FILE_PATTERN.fullmatch(component):
            return component
        parts = []
        offset = 0
        for start, end in _list_candidate_spans(component):
            if start < offset or not self.is_deleted_id(component[start:end]):
                continue
            is_short = _SHORT_ID_PATTERN.fullmatch(component, start, end)
            if is_short and (is_date or not _is_id_position(component[:start], component[end:])):
                continue
            parts += [component[offset:start], REDACTED]
            offset = end
        return "".join(parts) + component[offset:]


def redact_manifest(manifest: Manifest, deletions: Deletions) -> Manifest:
    """Return `manifest` without the id of any user who has a tombstone in `deletions`."""
    redactor = Redactor(deletions)
    if not redactor:
        return manifest
    batches = tuple(
        batch.replace(name=redactor.redact_text(batch.name)) for batch in manifest.batch_log.batches
    )
    inputs = manifest.inputs.redact_paths(redactor.redact_text)
    if inputs.inferred_schema:
        inputs = inputs.replace(inferred_schema=_redact_schema(inputs.inferred_schema, redactor))
    # The selected settings are keywords that code reads back, and never come from the input.
    summary = {
        key: value if key == "chosen" else redactor.redact_json(value)
        for key, value in manifest.summary.items()
    }
    return manifest.replace(
        batch_log=manifest.batch_log.replace(batches=batches), inputs=inputs, summary=summary
    )


def _redact_schema(schema: dict[str, Any], redactor: Redactor) -> dict[str, Any]:
    """Redact the column names that are ids, as when a data row was read as the header.

    A plain word that names a role's column is kept, because later batches are read by that name.
    """
    role_indices = set(schema.get("roles", {}).values())
    names = list(schema.get("names", []))
    for index, name in enumerate(names):
        is_required = index in role_indices and _COLUMN_NAME_PATTERN.fullmatch(name)
        if not is_required and redactor.is_deleted_id(name):
            names[index] = REDACTED
    return schema | {"names": names}


def _list_candidate_spans(component: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each run of tokens, by start and then longest first."""
    token_ends = [token.end() for token in _TOKEN_PATTERN.finditer(component)]
    prefix_ends = (prefix.end() for prefix in _PREFIX_END_PATTERN.finditer(component))
    for start in sorted({0, *token_ends, *prefix_ends}):
        for end in reversed(token_ends):
            if start < end <= start + _MAX_ID_CHARACTERS:
                yield start, end


def _is_id_position(prefix: str, suffix: str) -> bool:
    """Return whether a path component would have a user id between `prefix` and `suffix`."""
    if _USER_PREFIX_PATTERN.search(prefix):
        return True
    is_value_start = not prefix or _PARTITION_KEY_PATTERN.fullmatch(prefix)
    return bool(is_value_start and _EXTENSION_PATTERN.fullmatch(suffix))
