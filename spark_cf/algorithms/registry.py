"""The algorithms, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spark_cf.algorithms import eifcf, gals, incpp
from spark_cf.algorithms.cluma import method
from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.incremental import IncrementalUpdate, solve_changed_rows
from spark_cf.engine.backend import Backend
from spark_cf.engine.placement import DatasetSize, ExecutionPlan, ResourceRequest, create_plan
from spark_cf.model.blend import Blend
from spark_cf.model.component import ModelComponent
from spark_cf.model.implicit_factors import ImplicitFactors
from spark_cf.model.state import Model
from spark_cf.settings import (
    CluMASettings,
    EIFCFSettings,
    GALSSettings,
    IncPlusPlusSettings,
    RatingSettings,
    Settings,
)


@dataclass(frozen=True)
class Algorithm:
    """An algorithm's entry points, and what the execution planner must know about it."""

    name: str
    settings_class: type[Settings]
    fit: Callable[[TrainingContext, Any], Model]
    # Maps the settings and the rating count to the rank of each component that has one.
    get_ranks: Callable[[Any, int], dict[type[ModelComponent], int]] = lambda *_: {
        ImplicitFactors: 1
    }
    update: Callable[[IncrementalUpdate], Model] = solve_changed_rows
    min_iterations: int = 0  # a lower maxIter loses accuracy
    user_block_solvers: tuple[str, ...] = ()  # the solvers that need no blocks by item

    @property
    def predicts_ratings(self) -> bool:
        """Whether the algorithm trains explicit factors."""
        return issubclass(self.settings_class, RatingSettings)

    def plan_execution(
        self, backend: Backend, size: DatasetSize, settings: Settings, key_histograms: Any = None
    ) -> ExecutionPlan:
        """Decide the placement and partitioning of a fit on data of `size`."""
        ranks = self.get_ranks(settings, size.ratings)
        blend_floats = 0
        if settings.uses_blend:
            blend_floats = Blend.estimate_floats_per_item(size.items, size.ratings)
        request = ResourceRequest(
            floats_per_row=tuple(
                component.count_row_floats(rank) for component, rank in ranks.items()
            ),
            placement=settings.placement,
            partition_count=settings.numPartitions,
            extra_item_floats=blend_floats,
            needs_item_blocks=getattr(settings, "solver", None) not in self.user_block_solvers,
        )
        return create_plan(backend, size, request, key_histograms)


ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm(
            name="eifcf",
            settings_class=EIFCFSettings,
            fit=eifcf.fit_eifcf,
            get_ranks=eifcf.get_ranks,
            min_iterations=15,
            user_block_solvers=("sgd",),
        ),
        Algorithm(
            name="gals",
            settings_class=GALSSettings,
            fit=gals.fit_gals,
            get_ranks=gals.get_ranks,
            min_iterations=6,
            user_block_solvers=("auto", "cg"),
        ),
        Algorithm(
            name="cluma",
            settings_class=CluMASettings,
            fit=method.fit_cluma,
            get_ranks=method.get_ranks,
            min_iterations=4,
        ),
        Algorithm(
            name="incpp",
            settings_class=IncPlusPlusSettings,
            fit=incpp.fit_incpp,
            get_ranks=incpp.get_ranks,
            update=incpp.update_incpp,
            min_iterations=6,
        ),
    )
}
