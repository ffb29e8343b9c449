"""Upper limits on input. Larger values are rejected before any work starts."""

MAX_RANK = 512
MAX_LIST_LENGTH = 10_000  # Recommendations per query.
MAX_ITEM_COLUMNS = 100  # Columns in a catalogue.
MAX_VECTOR_LENGTH = 4_096  # Elements of an array value in a catalogue.
MAX_ID_LENGTH = 1_000  # Characters in a string id.
