"""The base class of the immutable records that a store's manifest holds."""

from __future__ import annotations

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class FrozenModel(BaseModel):
    """An immutable record. A field's stored key is its alias if it has one, and else its name."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True
    )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`. Raises TypeError for a name that is not a field."""
        if unknown_names := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no fields {sorted(unknown_names)}.")
        return self.model_copy(update=changes)
