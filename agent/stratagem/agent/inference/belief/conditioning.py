"""Conditions a model on the evidence in the filter's window, which gives a `Belief`.

This prunes the network, tests whether the evidence is possible, and fits an importance proposal to the parameters'
posterior. Evidence is rejected only on a proof that its probability is 0.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.completed_rewards import list_window_reward_variables
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.summary import get_past_goals
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.exact.variable_elimination import estimate_exact_seconds
from stratagem.agent.inference.parameters.adaptive_importance import fit_proposal
from stratagem.agent.inference.parameters.importance_trials import TrialSampler
from stratagem.agent.inference.parameters.proposal import Proposal
from stratagem.agent.inference.parameters.sample_layout import Distributions, get_parameter_rows
from stratagem.agent.inference.parameters.sampling import build_mean_sample, count_support_points, enumerate_support
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.inference.sampling.backward_sampling import compute_log_evidence
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.distributions import DiscreteMixture
from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.runtime.cost_model import PROPOSAL_FIT_SAMPLE_COUNT

_FITTING_TIME_FRACTION = 0.15  # Of the time limit, for fitting the proposal.
_MIN_TRIAL_COUNT = 3  # A fit with a search for modes runs these whatever the time.


def compute_belief(
    model: CompiledMission,
    history: History,
    rng: np.random.Generator,
    budget: ComputeBudget | None = None,
    for_checkpoint: bool = False,
) -> Belief | None:
    """Return the posterior given `history`, without adding checkpoints.

    Args:
        model: The compiled mission.
        history: The evidence, and the checkpoint to start from.
        rng: The source of the samples that fit the proposal.
        budget: Limits the time for fitting the proposal. None sets no limit.
        for_checkpoint: Whether the belief is to be projected. If so, the result does not depend on the clock, and its
            graph has the window's variables of goals and constraints and, if there are no parameters, of rewards.

    Returns:
        None if the evidence is proved impossible under every choice of the current step's actions.

    Raises:
        Cancelled: The request was cancelled.
    """
    raise_if_cancelled()
    plan_matrix = history.build_partial_plan_matrix()[: history.last_completed_step + 2]
    query_variables = _list_query_variables(model, history, for_checkpoint)
    pruned = prune_network(model, history, plan_matrix, query_variables, keep_all_evidence=True)
    if not pruned.is_consistent:
        return None
    copula = history.checkpoint.build_copula(model) if history.checkpoint else None
    prior_proposal = Proposal.from_copula(copula)
    engine = InferenceEngine(pruned, prior_proposal if copula else None)
    if engine.evidence_schedule is None:
        return Belief(model, history, engine)

    compute_log_likelihood = partial(compute_log_evidence, pruned.graph, engine.evidence_schedule)
    if compute_log_likelihood(_build_full_support_sample(pruned.distributions))[0] == -np.inf:
        return None
    if pruned.has_nonconjugate_evidence:
        can_continue = _make_time_check(engine, budget, is_deterministic=for_checkpoint)
        affordable_count = _count_affordable_samples(engine.evidence_schedule, budget)
        sampler = TrialSampler(pruned, compute_log_likelihood, can_continue, rng, affordable_count)
        proposal = fit_proposal(sampler, prior_proposal)
        if proposal is not None:
            engine.proposal = proposal
        elif _is_impossible_on_support(pruned.distributions, compute_log_likelihood):
            return None
    return Belief(model, history, engine)


def list_state_variables(model: CompiledMission, step: int) -> list[int]:
    """Return the sorted variables of `step` that a belief covers: the named chance nodes, and the forward interface."""
    first_variable = model.get_variable(step, 0)
    return [first_variable + node for node in sorted({*model.chance_nodes.values(), *model.interface_nodes})]


def _list_query_variables(model: CompiledMission, history: History, for_checkpoint: bool) -> list[int]:
    """Return the variables that the belief's graph must keep, besides the evidence."""
    last_step = history.last_completed_step
    variables = list_state_variables(model, last_step)
    if not for_checkpoint:
        return variables + [goal.variable for goal in get_past_goals(model, last_step).values()]
    objective_variables = model.objective.predicate_variables
    steps, _ = model.split_variable(objective_variables)
    window_variables: list[int] = objective_variables[(history.checkpoint_step < steps) & (steps <= last_step)].tolist()
    return variables + window_variables + ([] if model.parameters else list_window_reward_variables(model, history))


def _make_time_check(
    engine: InferenceEngine, budget: ComputeBudget | None, is_deterministic: bool
) -> Callable[[], bool]:
    """Return a function that tells whether another round of fitting has time, by the cost model or by the clock."""
    if budget is None:
        return lambda: True
    if not is_deterministic:
        return lambda: not budget.is_past_time_fraction(_FITTING_TIME_FRACTION)
    round_counter = count(1)
    seconds = _FITTING_TIME_FRACTION * budget.nominal_seconds
    return lambda: next(round_counter) * engine.estimate_proposal_fit_seconds() < seconds


def _count_affordable_samples(schedule: EliminationSchedule, budget: ComputeBudget | None) -> float:
    """Return how many parameter samples one trial can weight within its fraction of the nominal time limit."""
    if budget is None:
        return np.inf
    trial_seconds = _FITTING_TIME_FRACTION * budget.nominal_seconds / _MIN_TRIAL_COUNT
    return PROPOSAL_FIT_SAMPLE_COUNT * trial_seconds / estimate_exact_seconds(schedule, PROPOSAL_FIT_SAMPLE_COUNT)


def _build_full_support_sample(distributions: Distributions) -> Floats:
    """Return parameter values [row, 1] that are positive wherever any possible value is.

    Evidence with probability 0 under them is therefore impossible. They are the means, but with uniform weights in each
    discrete mixture, whose own weights may underflow.
    """
    unweighted = dict(distributions)
    for offset, distribution in distributions.items():
        if isinstance(distribution, DiscreteMixture):
            unweighted[offset] = replace(distribution, log_weights=np.zeros_like(distribution.log_weights))
    return build_mean_sample(unweighted).probabilities


def _is_impossible_on_support(distributions: Distributions, compute_log_likelihood: Callable[[Floats], Floats]) -> bool:
    """Return whether the evidence is proved impossible under every joint value of the discrete parameters.

    Evidence can be possible at the mean of a mixture and yet under none of its values. Continuous parameters are fixed
    at their means.
    """
    mixtures = {offset: mixture for offset, mixture in distributions.items() if isinstance(mixture, DiscreteMixture)}
    if not mixtures or count_support_points(mixtures) == np.inf:
        return False
    support = enumerate_support(mixtures)
    values = _build_full_support_sample(distributions).repeat(len(support.log_weights), axis=1)
    rows = get_parameter_rows(distributions)
    for offset, support_rows in get_parameter_rows(mixtures).items():
        values[rows[offset]] = support.probabilities[support_rows]
    return bool((compute_log_likelihood(values) + support.log_weights).max() == -np.inf)
