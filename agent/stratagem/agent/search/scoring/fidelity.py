"""Chooses the screening fidelity: the inference method and the sample size at which a search scores its plans.

It only has to separate the contenders from the rest, because `reevaluation` then scores those on more samples.
"""

from stratagem.agent.inference.fidelity import MAX_SAMPLE_COUNT, Fidelity
from stratagem.agent.inference.parameters.sampling import build_mean_sample
from stratagem.agent.search.problem import SEARCH_END_FRACTION, SearchProblem

# Numbers of parameter samples.
_BASE_SAMPLE_COUNT = 32
_WEIGHTED_SAMPLE_COUNT = 128  # Where evidence gives the samples unequal weights.
_TILTED_SAMPLE_COUNT = 256
_MIN_TAIL_SAMPLE_COUNT = 8  # In the tail that CVaR averages.
_MIN_MONTE_CARLO_SAMPLE_COUNT = 64  # Each has one word of scenarios.
_MAX_MONTE_CARLO_SAMPLE_COUNT = 256
_MAX_SPARE_SAMPLE_COUNT = 1024
_QUADRATURE_COST_RATIO = 2  # A rule may have this many times more nodes than the samples that it replaces.

# The choice between exact inference and Monte Carlo.
_SCHEDULING_TIME_FRACTION = 0.05  # For finding an elimination order.
_CHEAP_PLAN_SECONDS = 5e-5
_EXPENSIVE_PLAN_SECONDS = 1e-3
_MAX_EXACT_COST_RATIO = 3  # To the cost of Monte Carlo.
_MIN_EXACT_PLAN_COUNT = 100  # That must fit the time limit, if an enumeration will be cut short.

# Time for extra samples that no caller will notice: before a mission starts, and while a run waits for a decision.
_INITIAL_SPARE_SECONDS = 6e-3
_REPLANNING_SPARE_SECONDS = 1e-4
_MAX_SPARE_TIME_FRACTION = 0.1

# Tabulation, which computes the values of all plans in one variable elimination.
_MAX_TABULATED_PLAN_COUNT = 2**20
_MIN_SECONDS_FOR_TABULATION = 4e-3  # Of scoring the plans one at a time.
_MIN_TABULATION_SPEEDUP = 8
_TABULATION_TIME_FRACTION = 0.25


def choose_exhaustive_fidelity(problem: SearchProblem) -> Fidelity | None:
    """Return the fidelity at which to score every plan; None if that is neither requested nor affordable."""
    budget = problem.budget
    is_required = problem.settings.search == "exhaustive" or not problem.space.gene_count
    if not is_required and problem.settings.search != "auto":
        return None
    fidelities = _list_screening_fidelities(problem)
    tabulated_fidelity = choose_tabulated_fidelity(problem, fidelities[0])
    if tabulated_fidelity:
        return tabulated_fidelity
    for fidelity in fidelities:
        plan_seconds = problem.estimate_plan_seconds(fidelity)
        max_plan_count = budget.estimate_max_evaluations(plan_seconds, SEARCH_END_FRACTION)
        if fidelity is not fidelities[-1] and plan_seconds > _EXPENSIVE_PLAN_SECONDS:
            max_plan_count = min(max_plan_count, budget.seconds / plan_seconds)  # An evaluation limit ignores the cost.
        if problem.space.is_enumerable(max_plan_count, budget, problem.rng):
            return _add_spare_samples(problem, fidelity)
    if not is_required:
        return None
    is_fast_enough = problem.estimate_plan_seconds(fidelities[0]) < budget.seconds / _MIN_EXACT_PLAN_COUNT
    return fidelities[0] if is_fast_enough else fidelities[-1]


def choose_tabulated_fidelity(problem: SearchProblem, fidelity: Fidelity) -> Fidelity | None:
    """Return `fidelity` with tabulation if that is clearly faster than one elimination for each plan; else None.

    With several steps it is not, because the eliminations of successive plans share their early steps.
    """
    engine = problem.engine
    space = problem.space
    is_single_step = engine.pruned.model.horizon == 1
    if fidelity.method != "exact" or not is_single_step or space.combination_count > _MAX_TABULATED_PLAN_COUNT:
        return None
    untabulated_seconds = space.combination_count * problem.estimate_plan_seconds(fidelity)
    if untabulated_seconds < _MIN_SECONDS_FOR_TABULATION:
        return None
    allowed_seconds = problem.budget.allocate_seconds(_TABULATION_TIME_FRACTION)
    max_seconds = min(untabulated_seconds / _MIN_TABULATION_SPEEDUP, allowed_seconds)
    if engine.estimate_tabulation_seconds(fidelity, problem.query) > max_seconds:
        return None
    table = engine.plan_value_table
    if not table or table.may_underflow(build_mean_sample(engine.pruned.distributions).probabilities):
        return None
    tabulated_fidelity = fidelity._replace(is_tabulated=True)
    max_plan_count = problem.budget.estimate_max_evaluations(
        problem.estimate_plan_seconds(tabulated_fidelity), SEARCH_END_FRACTION - _TABULATION_TIME_FRACTION
    )
    return tabulated_fidelity if space.is_enumerable(max_plan_count, problem.budget, problem.rng) else None


def choose_heuristic_fidelity(problem: SearchProblem) -> Fidelity:
    """Return the fidelity for a search that scores only some plans: exact unless Monte Carlo is much cheaper."""
    fidelities = _list_screening_fidelities(problem)
    preferred = fidelities[0]
    fallback = fidelities[-1]
    max_seconds = max(_MAX_EXACT_COST_RATIO * problem.estimate_plan_seconds(fallback), _CHEAP_PLAN_SECONDS)
    return preferred if problem.estimate_plan_seconds(preferred) <= max_seconds else fallback


def choose_screening_fidelity(problem: SearchProblem, method: str) -> Fidelity:
    """Return the smallest useful fidelity of `method`, which is "exact", "sampled" or "factored"."""
    engine = problem.engine
    criterion = problem.objective.criterion
    has_sample_weights = engine.pruned.propagation.has_nonconjugate_evidence.any()
    sample_count = _WEIGHTED_SAMPLE_COUNT if has_sample_weights else _BASE_SAMPLE_COUNT
    while sample_count * criterion.tail_fraction < _MIN_TAIL_SAMPLE_COUNT and sample_count < MAX_SAMPLE_COUNT:
        sample_count *= 2
    if engine.tilts:
        sample_count = max(sample_count, _TILTED_SAMPLE_COUNT)
    if method == "sampled":
        sample_count = min(max(sample_count, _MIN_MONTE_CARLO_SAMPLE_COUNT), _MAX_MONTE_CARLO_SAMPLE_COUNT)
        return Fidelity("sampled", sample_count, replicate_count=1)
    if method == "factored":
        return Fidelity("factored", sample_count, replicate_count=1)
    quadrature = engine.find_quadrature(criterion.moment_order, problem.query, _QUADRATURE_COST_RATIO * sample_count)
    return quadrature or Fidelity("exact", sample_count, replicate_count=1)


def _list_screening_fidelities(problem: SearchProblem) -> list[Fidelity]:
    """Return the screening fidelity of each method that the settings and the graph allow, the most accurate first."""
    methods: list[str]
    if problem.settings.method != "auto":
        methods = [problem.settings.method]
    elif problem.engine.can_schedule_within(problem.budget.allocate_seconds(_SCHEDULING_TIME_FRACTION)):
        methods = ["exact", "sampled"]
    else:
        methods = ["sampled"]
    return [choose_screening_fidelity(problem, method) for method in methods]


def _add_spare_samples(problem: SearchProblem, fidelity: Fidelity) -> Fidelity:
    """Raise the sample count of an enumeration while that is nearly free, as few samples can miss a prior's tail."""
    plan_count = problem.space.combination_count
    if fidelity.method == "sampled" or fidelity.moment_order or plan_count < 2:
        return fidelity
    is_replanning = problem.belief.history.last_completed_step > 0
    spare_seconds = min(
        _REPLANNING_SPARE_SECONDS if is_replanning else _INITIAL_SPARE_SECONDS,
        problem.budget.allocate_seconds(_MAX_SPARE_TIME_FRACTION),
    )
    seconds = problem.engine.estimate_setup_seconds(fidelity) + plan_count * problem.estimate_plan_seconds(fidelity)
    sample_count = fidelity.sample_count
    while (
        sample_count < _MAX_SPARE_SAMPLE_COUNT and 2 * seconds * sample_count / fidelity.sample_count <= spare_seconds
    ):
        sample_count *= 2
    moment_order = problem.objective.criterion.moment_order if fidelity.method == "exact" else 0
    quadrature = problem.engine.find_quadrature(moment_order, problem.query, sample_count)
    return quadrature or fidelity._replace(sample_count=sample_count)
