"""The marginal query, with each way to evaluate it."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import parse_mission
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.marginals import build_marginal_query, compute_marginals, estimate_marginals
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.model.lowering.compiler import compile_mission

MODEL = compile_mission(
    parse_mission("""
        events: {sky: {states: [sun, cloud, rain], p: {sun: 0.5, cloud: 0.3, rain: 0.2}, seen: never}}
        effects:
          wet: {parents: [sky], table: [0.1, 0.5, 1]}
          cold: {parents: [sky], table: [0, 0.5, 0.5], seen: never}
        observed: {wet: true}
        goals: [{node: sky, is: [cloud, rain]}]
    """)
)
HISTORY = History.create_initial(MODEL)
SKY, WET, COLD = (MODEL.get_variable(1, MODEL.chance_nodes[name]) for name in ("sky", "wet", "cold"))
EXPECTED = {COLD: [0.5625, 0.4375], WET: [0, 1], SKY: [0.125, 0.375, 0.5]}


def compute_by_method(method, variables, predicates=()):
    pruned = prune_network(MODEL, HISTORY, HISTORY.executed_actions, list(EXPECTED))
    engine = InferenceEngine(pruned, None)
    query = build_marginal_query(pruned, variables, predicates)
    rng = np.random.default_rng(0)
    if method == "auto":
        return estimate_marginals(query, engine, HISTORY.executed_actions, method, 0.01, rng)
    return compute_marginals(query, engine.build_evaluator(Fidelity(method, 64), rng), HISTORY.executed_actions)


@pytest.mark.parametrize("method", ["exact", "sampled", "auto"])
def test_marginals_of_hidden_and_known_variables_match_bayes_rule(method):
    marginals = compute_by_method(method, list(EXPECTED))

    assert list(marginals.probabilities) == list(EXPECTED)
    for variable, expected in EXPECTED.items():
        assert marginals.probabilities[variable] == approx(expected, abs=1e-12 + 4 * marginals.max_stderr)


@pytest.mark.parametrize("variables", [[], [COLD]])
def test_predicate_sums_its_states(variables):
    marginals = compute_by_method("exact", variables, MODEL.objective.goals)

    assert marginals.predicate_probabilities == approx([0.875])


def test_exact_marginals_have_no_error():
    marginals = compute_by_method("exact", [SKY])

    assert (marginals.is_sampled, marginals.max_stderr) == (False, 0)


def test_sampled_error_is_at_least_one_scenario():
    marginals = compute_by_method("sampled", [SKY, WET])

    assert min(marginals.stderr_by_variable.values()) >= 1 / marginals.evaluator.scenario_count
