"""Renders a comparison as one self-contained HTML page."""

import base64
import io
import re
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.evaluation.plots import plot_clusters
from spark_cf.experiments.comparison import ModelResult, format_verdict
from spark_cf.experiments.samples import UserSample

_ALGORITHM_COLOUR = "#1c6dd0"
_BASELINE_COLOUR = "#9aa5b1"
_BAR_CHART_TITLES = {
    "ndcg": "NDCG (higher is better)",
    "rmse": "RMSE (lower is better)",
    "seconds": "Seconds to train",
}
# By the `stage` and the value of a record in `summary.lossHistory`.
_CURVE_TITLES = {
    ("exposure", "loss"): "Implicit stage: loss per entry",
    ("ratings", "loss"): "Ratings: training RMSE",
    ("ratings", "heldOutRmse"): "Ratings: held-out RMSE",
}


def render_report(
    results: list[ModelResult],
    header_fields: dict[str, Any],
    split_sizes: list[dict[str, Any]],
    samples: list[UserSample],
    item_titles: dict[str, str],
) -> str:
    """Return the page for `results`. Ids and `item_titles` are escaped, and images are embedded."""
    algorithm_results = [result for result in results if result.name in ALGORITHMS]
    cluma_model = next((result.model for result in results if result.name == "cluma"), None)
    environment = Environment(loader=PackageLoader("spark_cf.experiments", "."), autoescape=True)
    return environment.get_template("report.html").render(
        header_fields=header_fields,
        verdict=format_verdict(results),
        results=results,
        algorithms=ALGORITHMS,
        metrics_image=_to_data_uri(_plot_metrics(results)),
        curves_image=_to_data_uri(_plot_curves(algorithm_results)) if algorithm_results else None,
        clusters_image=_to_data_uri(plot_clusters(cluma_model.state)) if cluma_model else None,
        split_sizes=split_sizes,
        samples=samples,
        get_title=lambda item: item_titles.get(str(item)) or item,
        split_camel_case=lambda name: re.sub("[A-Z]", r" \g<0>", name).lower(),
    )


def _to_data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def _plot_metrics(results: list[ModelResult]) -> Figure:
    """Return a bar chart for each of NDCG, RMSE and training time that any of `results` has."""
    metrics = [
        metric
        for metric in _BAR_CHART_TITLES
        if any(metric in result.metrics for result in results)
    ]
    names = [result.name for result in results]
    colours = [_ALGORITHM_COLOUR if name in ALGORITHMS else _BASELINE_COLOUR for name in names]
    figure = Figure(figsize=(11, 0.9 + 0.36 * len(results)), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        values = [result.metrics.get(metric, 0) for result in results]
        errors = [result.metrics.get(f"{metric}StdError", np.nan) for result in results]
        bars = axes.barh(names, values, color=colours, xerr=errors if metric == "ndcg" else None)
        axes.bar_label(bars, [f"{value:.3g}" if value else "" for value in values], padding=3)
        axes.set_title(_BAR_CHART_TITLES[metric])
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    return figure


def _plot_curves(results: list[ModelResult]) -> Figure:
    """Return the learning curves of `results`. A model has the same colour in every panel."""
    figure = Figure(figsize=(11, 3.4), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(_CURVE_TITLES))
    for axes, ((stage, key), title) in zip(panels, _CURVE_TITLES.items(), strict=True):
        for index, result in enumerate(results):
            loss_history = result.model.summary.lossHistory
            records = [record for record in loss_history if record["stage"] == stage]
            values = [record[key] for record in records if key in record]
            iterations = [record["iteration"] for record in records if key in record]
            if values:
                axes.plot(iterations, values, ".-", label=result.name, color=f"C{index}")
        axes.set(title=title, xlabel="iteration")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if axes.lines:
            axes.legend(frameon=False)
        else:
            axes.set_visible(False)
    return figure
