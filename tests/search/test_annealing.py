"""The neighborhood moves, the incremental evaluation and the compiled objective of simulated annealing."""

from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

from stratagem.agent.model.criteria import CRITERIA_BY_NAME, DECIBELS_PER_NEPER
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.annealing.chain import AnnealingChain, TemperatureSetting
from stratagem.agent.search.annealing.kernel import compute_objective
from stratagem.agent.search.annealing.schedule import AnnealingInputs
from stratagem.agent.search.annealing.surrogate import build_criterion_surrogate
from tests.support import enumeration_oracle
from tests.support.reference_lowering import CONSTRUCTS, ReferencePlanChecker, generate_short_form_mission
from tests.support.search_problems import build_problem


@pytest.mark.parametrize("seed", range(40))
def test_every_neighbor_is_feasible(seed):
    document = generate_short_form_mission(seed, CONSTRUCTS) | {"horizon": 8, "budget": 5}
    document["goals"] = [
        {"node": name, "is": enumeration_oracle.get_states(document, name)[1:], "at": "1..8"}
        for name in document["actions"]
    ]
    problem = build_problem(document, seed)
    space = problem.space
    if not space.gene_count:
        return
    move_state = space.create_move_state(problem.rng)
    plan = space.cheapest_plan_batch[0]
    for _ in range(30):
        neighbors = space.sample_neighbors(move_state, plan, 5)
        for plan_matrix in space.decode_plans(neighbors).plan_matrices:
            steps = problem.belief.model.actions.serialize_plan(plan_matrix)
            assert ReferencePlanChecker(document, steps).violations == set()
            assert enumeration_oracle.compute_plan_cost(document, steps) <= 5
        if len(neighbors):
            plan = neighbors[-1]


@pytest.mark.parametrize("seed", range(30))
def test_incremental_means_equal_a_full_evaluation_after_many_moves(seed):
    overrides = {"horizon": 7, "objective": "sum" if seed % 2 else "all"}
    problem = build_problem(generate_short_form_mission(seed, CONSTRUCTS) | overrides, seed)
    if not problem.space.gene_count:
        return
    inputs = AnnealingInputs.from_problem(problem, chain_count=1)
    chain = AnnealingChain(problem, problem.rng)

    def restart_chain(plan):
        factory = inputs.scenario_sets
        scenario_set = factory.sample_scenario_set(40, 8, factory.allocate_buffer(40), np.random.default_rng(seed))
        chain.restart_from(plan, inputs.criterion_surrogate, scenario_set)

    restart_chain(problem.space.cheapest_plan_batch[0])
    budget = ComputeBudget(max_evaluations=2000)
    list(chain.run_cooling_stage(budget, TemperatureSetting(9, 0.5), TemperatureSetting(1, 0.2)))
    incremental_means = chain.output_means.copy()
    restart_chain(chain.current_plan)
    assert incremental_means == approx(chain.output_means, abs=1e-9)


@pytest.mark.parametrize("objective_kind", ["sum", "all"])
@pytest.mark.parametrize("criterion_spec", [*CRITERIA_BY_NAME, {"cvar": 0.1}])
def test_kernel_objective_equals_the_criterion(criterion_spec, objective_kind):
    document = {
        "actions": {"act": {}},
        "effects": {name: {"parents": ["act"], "table": [0.2, 0.7]} for name in ("first", "second")},
        "objective": objective_kind,
        "criterion": criterion_spec,
        "goals": [{"node": "first", "weight": 1}, {"node": "second", "weight": 3}],
    }
    problem = build_problem(document)
    objective = problem.objective
    output_count = len(problem.query.constant)
    means = np.linspace(0.8, 0.3, output_count)
    stds = np.linspace(0.1, 0.2, output_count)
    moments = [
        SimpleNamespace(mean=mean, second_moment=mean**2 + std**2, mean_change=0.0, second_moment_change=0.0)
        for mean, std in zip(means, stds, strict=True)
    ]

    # Python cannot call a compiled subroutine, so this runs its source.
    score, _ = compute_objective.py_func(build_criterion_surrogate(problem).objective, moments, 1.0, 64)
    outputs = objective.criterion_outputs
    expected = objective.criterion.score_moments(means[None, outputs], stds[None, outputs], objective.criterion_weights)
    if objective.criterion.is_signal_to_noise:
        score *= DECIBELS_PER_NEPER
    elif objective.is_conjunctive:  # The kernel scores a probability on a logarithmic scale.
        score = np.exp(score)
    assert score == approx(expected.item())
