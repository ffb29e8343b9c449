"""Plots the rating matrix before and after it is reordered by co-cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from spark_cf.engine.columns import Columns
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.errors import InputError
from spark_cf.kernels.hashing import draw_uniform
from spark_cf.model.state import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_SAMPLED_USERS = 3_000
_MAX_SAMPLED_ITEMS = 10_000
_MAX_BINS = 400  # on each axis
_GAMMA = 0.6  # below 1, so that sparse regions stay visible
_SATURATION_QUANTILE = 0.97  # of the non-zero densities; higher ones are black
_OUTLINE_COLOUR = "#d9480f"


def get_block_records(model: Model) -> list[dict[str, Any]]:
    """Return a record for each co-cluster of `model`, or raise InputError if it has none."""
    if model.parameters.clusters is None:
        raise InputError(f"Only a CluMA model has clusters; this one is {model.algorithm}.")
    return model.parameters.clusters.blocks


def plot_clusters(model: Model) -> Figure:
    """Return the plot of a CluMA `model`. A large matrix is shown by a sample of its ids."""
    from matplotlib.figure import Figure  # slow to import

    dense_blocks = [block for block in get_block_records(model) if block["dense"]]
    matrix = _sample_interactions(model)
    tables = model.tables.select("id", "cluster")
    users = tables.users.lookup_rows(matrix.row_labels["key"])
    items = tables.items.lookup_rows(matrix.column_labels["key"])

    figure = Figure(figsize=(11, 5.2), dpi=110, layout="constrained")
    id_axes, cluster_axes = figure.subplots(1, 2, sharey=True)
    _draw_density(id_axes, matrix, _argsort_by_id(users), _argsort_by_id(items))
    id_axes.set(xlabel="items", ylabel="users", title="By id")
    _draw_density(cluster_axes, matrix, _argsort_by_cluster(users), _argsort_by_cluster(items))
    cluster_axes.set(xlabel="items", title="By co-cluster; dense blocks outlined")
    for block in dense_blocks:
        _outline_block(cluster_axes, block, users, items)
    return figure


def _sample_interactions(model: Model) -> CooMatrix:
    user_fraction = _MAX_SAMPLED_USERS / model.size.users
    item_fraction = _MAX_SAMPLED_ITEMS / model.size.items

    def sample_partition(pairs: CooMatrix) -> CooMatrix:
        is_user_sampled = draw_uniform(pairs.row_labels["key"]) < user_fraction
        is_item_sampled = draw_uniform(pairs.column_labels["key"]) < item_fraction
        is_sampled = is_user_sampled[pairs.row_indices] & is_item_sampled[pairs.column_indices]
        return pairs.drop_ids().filter(is_sampled).drop_empty_labels()

    return CooMatrix.concat(model.get_event_log().interactions.map(sample_partition).collect())


def _argsort_by_id(rows: Columns) -> np.ndarray:
    return pc.sort_indices(rows["id"]).to_numpy()


def _argsort_by_cluster(rows: Columns) -> np.ndarray:
    order = _argsort_by_id(rows)
    return order[np.argsort(rows["cluster"][order], kind="stable")]


def _draw_density(
    axes: Axes, matrix: CooMatrix, user_order: np.ndarray, item_order: np.ndarray
) -> None:
    """Draw a 2-D histogram of `matrix`, with its rows and columns in these orders."""
    from matplotlib.colors import PowerNorm

    shape = (len(user_order), len(item_order))
    bin_edges = [np.linspace(0, size, min(size, _MAX_BINS) + 1).round() for size in shape]
    row_positions = np.argsort(user_order)[matrix.row_indices]
    column_positions = np.argsort(item_order)[matrix.column_indices]
    counts, row_edges, column_edges = np.histogram2d(row_positions, column_positions, bin_edges)
    density = counts / np.outer(np.diff(row_edges), np.diff(column_edges))
    norm = PowerNorm(_GAMMA, 0, np.quantile(density[density > 0], _SATURATION_QUANTILE))
    axes.imshow(density, cmap="Greys", norm=norm, aspect="auto", extent=(0, shape[1], shape[0], 0))


def _outline_block(axes: Axes, block: dict[str, Any], users: Columns, items: Columns) -> None:
    from matplotlib.patches import Rectangle

    top = (users["cluster"] < block["userCluster"]).sum()
    height = (users["cluster"] == block["userCluster"]).sum()
    left = (items["cluster"] < block["itemCluster"]).sum()
    width = (items["cluster"] == block["itemCluster"]).sum()
    axes.add_patch(
        Rectangle((left, top), width, height, fill=False, edgecolor=_OUTLINE_COLOUR, linewidth=0.8)
    )
