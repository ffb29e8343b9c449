"""Encoding of a catalogue's attribute columns as one sparse matrix, with scikit-learn.

Columns have no declared role, so each is encoded in every way that suits its values: as numbers, as
categories and as text. The regression then finds the encodings that are predictive.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import SplineTransformer

from spark_cf.engine.columns import Columns
from spark_cf.model.catalogue_table import LABEL_SEPARATOR, is_text_column

Encoder = Callable[[Any], sparse.csr_array]

_MAX_TERMS_PER_ENCODER = 40_000
_MAX_TOTAL_TERMS = 200_000
_MAX_ENCODERS_PER_COLUMN = 3
_MIN_NUMERIC_FRACTION = 0.9  # of the non-empty values of a numeric column
_SPLINE_KNOT_COUNT = 8

# In a column of free text, labels are kept only if this fraction of the rows has a repeated one.
_MIN_LABEL_COVERAGE = 0.2
_WORD_OPTIONS = {"ngram_range": (1, 2), "strip_accents": "unicode", "sublinear_tf": True}
_CHARACTER_OPTIONS = {"analyzer": "char_wb", "ngram_range": (3, 4), "sublinear_tf": True}
# Text with a greater mean length has enough words without character n-grams.
_MAX_SHORT_TEXT_LENGTH = 100


@dataclass(frozen=True)
class Vectoriser:
    """The fitted encoders of each usable stored column. It can be sent to tasks."""

    encoders: dict[str, list[Encoder]]

    @staticmethod
    def from_sample(rows: Columns, column_names: list[str]) -> Vectoriser:
        """Fit encoders for the columns `column_names` of `rows`."""
        max_encoder_count = _MAX_ENCODERS_PER_COLUMN * max(1, len(column_names))
        max_terms = min(_MAX_TERMS_PER_ENCODER, _MAX_TOTAL_TERMS // max_encoder_count)
        encoders = {}
        for name in column_names:
            if is_text_column(name):
                column_encoders = _fit_text_encoders(rows[name], max_terms)
            else:
                column_encoders = _fit_vector_encoders(rows[name])
            if column_encoders:
                encoders[name] = column_encoders
        return Vectoriser(encoders)

    def encode_rows(self, rows: Columns) -> sparse.csr_array:
        """Return the feature matrix, in which each column's features have a norm of about 1."""
        feature_blocks = [
            encode(rows[name]) / len(column_encoders) ** 0.5
            for name, column_encoders in self.encoders.items()
            for encode in column_encoders
        ]
        return sparse.csr_array(sparse.hstack(feature_blocks, "csr", np.float32))


def _fit_text_encoders(column: pa.Array, max_terms: int) -> list[Encoder]:
    """Fit encoders for labels, and for numbers or free text if `column` holds those."""
    texts = [text for text in column.to_pylist() if text]
    if not texts:
        return []
    numbers = _parse_numbers(column)
    numbers = numbers[np.isfinite(numbers)]
    is_numeric = len(numbers) >= _MIN_NUMERIC_FRACTION * len(texts)
    is_free_text = not is_numeric and (
        any(" " in text for text in texts) or 2 * len(set(texts)) > len(texts)
    )

    label_tfidf = _fit_tfidf(texts, max_terms, analyzer=_split_labels)
    tfidf_models = [label_tfidf]
    if is_free_text:
        # In a column of titles, the only repeated labels are a few accidental duplicates.
        if label_tfidf and _compute_label_coverage(label_tfidf, texts) <= _MIN_LABEL_COVERAGE:
            tfidf_models = []
        tfidf_models.append(_fit_tfidf(texts, max_terms, **_WORD_OPTIONS))
        if np.mean([len(text) for text in texts]) <= _MAX_SHORT_TEXT_LENGTH:
            tfidf_models.append(_fit_tfidf(texts, max_terms, **_CHARACTER_OPTIONS))
    encoders = _fit_number_encoders(numbers) if is_numeric else []
    return encoders + [partial(_encode_terms, tfidf) for tfidf in tfidf_models if tfidf]


def _fit_tfidf(texts: list[str], max_terms: int, **options: Any) -> TfidfVectorizer | None:
    """Fit TF-IDF on the terms that occur in two or more `texts`. Return None if there are none."""
    tfidf = TfidfVectorizer(min_df=2, max_features=max_terms, dtype=np.float32, **options)
    try:
        return tfidf.fit(texts)
    except ValueError:
        return None


def _split_labels(text: str) -> list[str]:
    labels = (label.strip() for label in text.split(LABEL_SEPARATOR))
    return [label for label in labels if label]


def _compute_label_coverage(tfidf: TfidfVectorizer, texts: list[str]) -> float:
    """Return the fraction of `texts` that have a label in the vocabulary of `tfidf`."""
    is_covered = [
        any(label in tfidf.vocabulary_ for label in _split_labels(text)) for text in texts
    ]
    return float(np.mean(is_covered))


def _encode_terms(tfidf: TfidfVectorizer, column: pa.Array) -> sparse.csr_array:
    return tfidf.transform(column.to_pylist())


def _parse_numbers(column: pa.Array) -> np.ndarray:
    """Parse numbers, with a decimal point or comma, and dates, as days. Other text is NaN."""
    texts = column.to_pandas()
    numbers = pd.to_numeric(texts.str.replace(r"^(-?\d+),(\d+)$", r"\1.\2", regex=True), "coerce")
    dates = pd.to_datetime(texts.str.extract(r"^(\d{4}-\d\d-\d\d)(?:[ T]\d|$)")[0], "coerce")
    days = (dates - pd.Timestamp(0)) / pd.Timedelta(days=1)
    return numbers.fillna(days).to_numpy(float)


def _fit_number_encoders(numbers: np.ndarray) -> list[Encoder]:
    """Fit linear splines with knots at quantiles, which are robust to units and outliers."""
    knots = np.unique(np.quantile(numbers, np.linspace(0, 1, _SPLINE_KNOT_COUNT)))[:, None]
    if len(knots) < 2:
        return []
    splines = SplineTransformer(degree=1, knots=knots).fit(knots)
    return [partial(_encode_numbers, splines)]


def _encode_numbers(splines: SplineTransformer, column: pa.Array) -> sparse.csr_array:
    numbers = _parse_numbers(column)
    is_number = np.isfinite(numbers)
    features = splines.transform(np.where(is_number, numbers, 0)[:, None])
    return sparse.csr_array(features * is_number[:, None])


def _fit_vector_encoders(vectors: np.ndarray) -> list[Encoder]:
    """Fit centring and scaling to unit total variance. A zero vector is a missing value."""
    present_vectors = vectors[vectors.any(1)].astype(float)
    total_std = np.sqrt(present_vectors.var(0).sum()) if len(present_vectors) else 0
    return [partial(_encode_vectors, present_vectors.mean(0), total_std)] if total_std else []


def _encode_vectors(mean: np.ndarray, total_std: float, vectors: np.ndarray) -> sparse.csr_array:
    is_present = vectors.any(1, keepdims=True)
    return sparse.csr_array(np.float32((vectors - mean) / total_std * is_present))
