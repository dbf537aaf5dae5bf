"""Pruning for variational Bayes: trial merges, kept only if they raise the evidence lower bound (ELBO).

The plain updates empty a redundant component ever more slowly as the rows grow in number. So once the ELBO
has nearly converged, a component that overlaps another or has low occupancy is merged into its neighbour.
If the ELBO has not passed its earlier value within a few steps, the trial fails and the merge is undone.

Every ELBO here is divided by the number of rows.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins._axes import along_axes, as_stack

NO_ELBO = -1e30  # the ELBO offset of an initial or newly merged model, which comes from no posterior
MIN_OVERLAP = 1e-4  # two halves of one Gaussian have about 0.03; without it, up to 1.5 times the steps
LOW_OCCUPANCY = 2  # rows for each of a component's parameters
SETTLED_GAIN = 0.01  # while a step gains more ELBO than this, any trial would seem to succeed


class Iterate(NamedTuple):
    """A variational posterior, in the form that the training loop evaluates."""

    models: GMM  # a stack of one: the mixture that has the posterior's responsibilities
    elbo_offset: Array  # the ELBO, less that mixture's mean log-likelihood


class PruningState(NamedTuple):
    """The trial in progress, if any, and the record of earlier ones."""

    fallback: Iterate  # restored if the trial fails
    elbo_to_beat: Array  # that of the last accepted iterate
    steps_left: Array  # of the trial; 0 outside one
    tried: Array  # (K,) the components whose removal has been tried since the last success
    pending: Array  # whether any candidates remain


def init(first: Iterate) -> PruningState:
    xp = first.models.xp
    return PruningState(
        fallback=first,
        elbo_to_beat=first.elbo_offset - np.inf,
        steps_left=xp.zeros((), np.int32),
        tried=xp.zeros(first.models.num_components, bool),
        pending=xp.zeros((), bool),
    )


def rejects(state: PruningState, elbo: Array) -> Array:
    """Whether a trial is in progress and has not yet raised the ELBO. A NaN counts as no rise."""
    in_trial = state.steps_left > 0
    return in_trial & ~(elbo > state.elbo_to_beat)


def after_rejection(state: PruningState, update: Iterate) -> tuple[Iterate, PruningState]:
    """Continues the trial with ``update``, or undoes the merge if its steps have run out."""
    iterate = backend.choose(state.steps_left > 1, update, state.fallback)
    return iterate, state._replace(steps_left=state.steps_left - 1)


def after_acceptance(
    state: PruningState, update: Iterate, stats: jaxgmm.Stats, elbo: Array, trial_steps: int
) -> tuple[Iterate, PruningState]:
    """Goes on with ``update``, or begins a trial without the candidate that overlaps the others most.

    ``stats`` and ``elbo`` are those of the accepted iterate, from which ``update`` was made.
    """
    xp = stats.model.xp
    model = update.models[0]
    trial_succeeded = state.steps_left > 0
    tried = state.tried & ~trial_succeeded  # after a merge, earlier failures deserve another trial

    responsibilities = _responsibilities_at_means(model)
    overlaps = 1 - responsibilities.diagonal()
    candidates = ~tried & _may_be_redundant(model, stats, overlaps)
    no_trial = state._replace(
        elbo_to_beat=elbo, steps_left=0 * state.steps_left, tried=tried, pending=candidates.any()
    )

    removed = xp.arange(len(tried)) == xp.where(candidates, overlaps, -1).argmax()
    merged = _merge_into_neighbour(model, removed, responsibilities)
    trial_iterate = Iterate(models=merged[None], elbo_offset=xp.full_like(elbo, NO_ELBO))
    # One step more than asked for, since the merged model itself has no ELBO.
    trial = no_trial._replace(
        fallback=update, steps_left=no_trial.steps_left + trial_steps + 1, tried=tried | removed
    )

    settled = elbo - state.elbo_to_beat < SETTLED_GAIN
    return backend.choose(no_trial.pending & settled, (trial_iterate, trial), (update, no_trial))


def _may_be_redundant(model: GMM, stats: jaxgmm.Stats, overlaps: Array) -> Array:
    """(K,) which components are not yet empty, and either overlap another or have low occupancy."""
    assert stats.tolerance is not None
    occupied = stats.counts > 0.5
    may_prune = (occupied.sum() > 1) & (stats.tolerance > 0)  # a tolerance of 0 asks for the plain updates
    num_parameters = model.family.component_parameters(model.num_dimensions)
    low_occupancy = stats.counts < LOW_OCCUPANCY * num_parameters
    return may_prune & occupied & (low_occupancy | (overlaps > MIN_OVERLAP))


def _merge_into_neighbour(model: GMM, removed: Array, responsibilities: Array) -> GMM:
    """Merges the component in the one-hot mask ``removed`` into the one most responsible for its mean.

    Simply deleting it would leave its rows unexplained.
    """
    xp = model.xp
    index = removed.argmax()
    neighbour_index = xp.where(removed, -1, responsibilities[:, index]).argmax()
    is_neighbour = xp.arange(len(removed)) == neighbour_index

    weights = xp.where(is_neighbour, model.weights + model.weights[index], model.weights)
    proportions = xp.where(is_neighbour, model.weights[index] / weights, 0)[:, None]
    offsets = model.means[index][None] - model.means
    between_variances: Array | int = 0
    if not model.family.one_covariance:
        between_variances = proportions * (1 - proportions) * along_axes(model, offsets) ** 2
    return model.replace(
        weights=xp.where(removed, 0, weights),
        means=model.means + proportions * offsets,
        variances=model.variances + between_variances,
    )


def _responsibilities_at_means(model: GMM) -> Array:
    """(K, K) whose entry (i, j) is the responsibility of component i for the mean of component j."""
    xp = model.xp
    residuals = model.means[None] - model.means[:, None]
    log_normalisers = xp.log(model.weights) - xp.log(model.variances).sum(1) / 2
    if model.axes is not None:
        axes = as_stack(model.axes)
        residuals = backend.matmul(residuals, axes)
        log_normalisers = log_normalisers + xp.linalg.slogdet(axes)[1]
    squared_distances = (residuals**2 / model.variances[:, None]).sum(2)
    log_joint = log_normalisers[:, None] - squared_distances / 2
    unnormalised = xp.exp(log_joint - log_joint.max(0, keepdims=True))
    return unnormalised / unnormalised.sum(0, keepdims=True)
