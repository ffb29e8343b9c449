"""Patterns of conventional column names. They match the result of `normalize_name`."""

import re

BASKET_COLUMN = "basket"
SOURCE_INDEX_COLUMN = "source_index"  # In an input of several sources.

_USER_NOUNS = "customer|visitor|member|reviewer|shopper|buyer"
_ITEM_NOUNS = "movie|product|book|article|song|track|video|film|game|anime"
_ID_SUFFIXES = "(code|key|no|number|uuid)"
_EVENT_NOUNS = "(event|rating|review|invoice|order|purchase|transaction|interaction)"
_EVENT_VERBS = "(rated|reviewed|ordered|purchased|played|viewed|watched|clicked)"

# Weak names describe an entity as often as they identify it, or need their values to confirm them.
_WEAK_PATTERNS = {
    "user": [_USER_NOUNS, "username", "client|account"],
    "item": [_ITEM_NOUNS, "artist|business", "(item|product)name", "title|content"],
    "rating": ["rate|feedback"],
    "weight": ["quantity|qty|hours(played)?|playtime|clicks"],
}
WEAK_NAME = re.compile(
    "|".join(pattern for patterns in _WEAK_PATTERNS.values() for pattern in patterns)
)

# Each role's patterns, highest priority first. Two columns that match the same one are ambiguous.
NAME_PATTERNS = {
    "user": [
        "userid|iduser",
        f"({_USER_NOUNS}|u|cust)id|id({_USER_NOUNS})",
        f"(user|{_USER_NOUNS}){_ID_SUFFIXES}",
        "user",
        "(client|account|userpseudo)id|id(client|account)",
        "id",
        *_WEAK_PATTERNS["user"],
    ],
    "item": [
        "itemid|iditem",
        f"({_ITEM_NOUNS})id|id({_ITEM_NOUNS})",
        f"(item|stock|{_ITEM_NOUNS}){_ID_SUFFIXES}|iid|sku(id)?|asin|isbn",
        "item",
        "(artist|content|business)id|id(artist|content|business)",
        "id",
        *_WEAK_PATTERNS["item"],
    ],
    "rating": [
        "(user|book|star|review)?rating",
        "stars",
        "ratings",
        "score",
        "overall",
        *_WEAK_PATTERNS["rating"],
    ],
    "timestamp": [
        "timestamp",
        "ts",
        "time",
        "datetime",
        "unix(review)?time",
        "epoch",
        "timestampms",
        f"{_EVENT_NOUNS}(date)?time(stamp)?",
        f"{_EVENT_VERBS}(at|on)",
        "createdat",
        "updatedat",
        "date",
        f"{_EVENT_NOUNS}date",
    ],
    "event": ["event", "eventtype", "eventname", "action", "interaction", "interactiontype"],
    "weight": ["weight", "confidence", "(play|listen)?count|plays", *_WEAK_PATTERNS["weight"]],
    "title": ["title", "(movie|book)title", "name", "(item|product)name", "label", "description"],
}

ENTITY_NOUNS = {
    "user": f"user|client|anonymous|person|{_USER_NOUNS}",
    "item": f"item|sku|{_ITEM_NOUNS}",
}
# The start of the name of an id column that identifies neither a user nor an item.
UNRELATED_ID_PATTERN = f"{_EVENT_NOUNS}|session|row|category|store|zip|id$"
TIME_OF_DAY_NAME = re.compile(f"{_EVENT_NOUNS}?time(ofday)?")
# A column that records whether the user's response was positive, and its possible values.
BINARY_FEEDBACK_NAME = re.compile(
    f"(is|was|has)?({_EVENT_VERBS}|click|(dis)?liked?|bought|converted|feedback|label)"
)
BINARY_FEEDBACK_VALUES = frozenset(
    ["true", "false", "yes", "no", "like", "dislike", "up", "down", "positive", "negative"]
)
# Numeric columns that are neither ratings nor weights. The last two are in spark-cf's outputs.
UNRELATED_NUMBER_NAME = re.compile(r"|index.*|unnamed\d+|year|month|day|hour|age|rank|prediction")


def normalize_name(name: str) -> str:
    """Fold the case of `name`, and remove punctuation and a RecBole type suffix (`:token`)."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.casefold())


def is_owner_column(name: str) -> bool:
    """Return whether the column `name` of a rule would identify the user or basket of each row."""
    nouns = f"{ENTITY_NOUNS['user']}|u|cust|account|e?mail(address)?|login|session|cart|basket"
    pattern = f"user.*|(id)?({nouns})(id|name|{_ID_SUFFIXES})?"
    return re.fullmatch(pattern, normalize_name(name)) is not None


def is_id_name(name: str) -> bool:
    """Return whether `name` ends like that of an id column. "paid", "valid" and "void" do not."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]", " ", name).lower()
    pattern = rf"\b(id|token|ref|upc|ean|{_ID_SUFFIXES})$|(?<!pa|.l|.o)id$"
    return re.search(pattern, words) is not None
