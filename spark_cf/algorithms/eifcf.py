"""EIFCF: collaborative filtering that combines explicit and implicit feedback.

B.-Y. Chen, L. Huang, C.-D. Wang and L.-P. Jing, "Explicit and implicit feedback based
collaborative filtering algorithm", Journal of Software 31(3), 2020.

Stage one (GALS) learns P and Q from the interactions. Stage two holds them fixed and learns U, V
and the biases from the ratings:

    r̂ = μ + b_u + b_i + (αP_u + U_u)·(αQ_i + V_i)

Both stages first train with a holdout excluded, to select the unset settings, and then on all data.
"""

from spark_cf.algorithms import gibbs
from spark_cf.algorithms.assembly import assemble_model
from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.hyperparameters import implicit_als
from spark_cf.algorithms.hyperparameters.prior_scale import select_prior_scale
from spark_cf.algorithms.hyperparameters.ranking_weights import select_ranking
from spark_cf.algorithms.implicit_stage import fit_implicit_stage
from spark_cf.algorithms.sgd_trainer import SGDTrainer
from spark_cf.model.component import ModelComponent
from spark_cf.model.explicit_factors import ExplicitFactors
from spark_cf.model.implicit_factors import ImplicitFactors
from spark_cf.model.state import Model
from spark_cf.settings import EIFCFSettings


def fit_eifcf(context: TrainingContext, settings: EIFCFSettings) -> Model:
    """Fit both stages, with the solver that `settings` selects for stage two."""
    if settings.solver == "gibbs":
        return _fit_by_gibbs_sampling(context, settings)
    return _fit_by_sgd(context, settings)


def _fit_by_sgd(context: TrainingContext, settings: EIFCFSettings) -> Model:
    """Fit the paper's model. With α = 0 it is the paper's baseline, Bias LFM."""
    rank = get_ranks(settings, context.statistics.size.ratings)[ExplicitFactors]
    is_bias_lfm = settings.implicitWeight == 0 and settings.ranking == "rating"
    implicit_trainer = None if is_bias_lfm else fit_implicit_stage(context, settings, rank)

    explicit_trainer = SGDTrainer(context, settings, rank)
    alpha = 0.0
    if implicit_trainer:
        alpha, mean_product = select_prior_scale(context, implicit_trainer.tables, settings)
        explicit_trainer.set_prior_means(implicit_trainer.tables, alpha, mean_product)
    explicit_trainer.fit_with_holdout()
    ranking = select_ranking(context, implicit_trainer, explicit_trainer)

    if implicit_trainer:
        implicit_trainer.fit_on_all_data()
        explicit_trainer.set_prior_means(implicit_trainer.tables, alpha, mean_product)
    explicit_trainer.fit_on_all_data()
    context.training_log.selected_settings |= {"rank": rank, "implicitWeight": alpha}
    return assemble_model(context, ranking, implicit_trainer, explicit_trainer)


def _fit_by_gibbs_sampling(context: TrainingContext, settings: EIFCFSettings) -> Model:
    """Fit stage two as Bayesian matrix factorisation, with P and Q as side information."""
    implicit_trainer = fit_implicit_stage(context, settings)
    sampler = gibbs.GibbsSampler(context, settings)
    # There are no samples yet, so the ranking weights are selected with the baseline's biases.
    ranking = select_ranking(context, implicit_trainer, sampler)
    implicit_trainer.fit_on_all_data()
    sampler.sample_posterior(implicit_trainer.tables)
    return assemble_model(context, ranking, implicit_trainer, sampler)


def get_ranks(settings: EIFCFSettings, rating_count: int) -> dict[type[ModelComponent], int]:
    """Return the rank of each component that a fit would create."""
    implicit_rank = settings.exposureRank or implicit_als.get_default_rank(rating_count)
    if settings.solver == "gibbs":
        sample_rank = settings.rank or gibbs.get_default_rank(rating_count)
        # The average of the samples is kept at twice their rank.
        return {ImplicitFactors: implicit_rank, ExplicitFactors: 2 * sample_rank}
    rank = settings.rank or implicit_rank
    return {ImplicitFactors: rank, ExplicitFactors: rank}
