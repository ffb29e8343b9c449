"""Selection of α, the scale of stage one's factors in EIFCF's stage two."""

import numpy as np

from spark_cf.algorithms.context import TrainingContext
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.kernels.top_k import compute_dot_products
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.settings import EIFCFSettings

_MAX_ALPHA = 0.75
_ALPHA_WITHOUT_VALIDATION = _MAX_ALPHA / 2
# Of the mean α²P·Q between training and held-out pairs, in standard deviations of a rating.
_MAX_GENERALISATION_GAP = 0.05


def select_prior_scale(
    context: TrainingContext, implicit_tables: EntityTables, settings: EIFCFSettings
) -> tuple[float, float]:
    """Return α (implicitWeight, if set), and the mean of P·Q over the training ratings.

    P·Q is higher on its training pairs than on unseen ones, especially on sparse data. Stage two
    trains only on the former, so α is lowered until the gap is at most _MAX_GENERALISATION_GAP.
    """

    def compute_mean_product(pairs: CooMatrix) -> float:
        users = implicit_tables.users.lookup_rows(pairs.row_labels["key"])
        items = implicit_tables.items.lookup_rows(pairs.column_labels["key"])
        products = compute_dot_products(
            users[IMPLICIT_FACTORS],
            pairs.row_indices,
            items[IMPLICIT_FACTORS],
            pairs.column_indices,
        )
        return float(products.mean())

    validation_set = context.validation_set
    if validation_set and validation_set.has_ratings:
        training_mean = compute_mean_product(validation_set.training_ratings)
        gap = max(training_mean - compute_mean_product(validation_set.holdout_ratings), 1e-9)
        alpha = float(min(_MAX_ALPHA, np.sqrt(_MAX_GENERALISATION_GAP / gap)))
    else:
        training_mean = 0.0
        alpha = _ALPHA_WITHOUT_VALIDATION
    if settings.implicitWeight is not None:
        alpha = settings.implicitWeight
    return alpha, training_mean
