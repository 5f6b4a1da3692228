"""A decision list's reported value is that of its printed rules, and the search finds good lists."""

from itertools import product
from math import hypot, prod

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Infeasible, InvalidInput, Mission, Settings, parse_mission
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.policy.interface import SolveTask
from stratagem.agent.policy.rules.families import find_families
from stratagem.agent.policy.rules.fitting import fit_decision_list, validate_rule_support
from stratagem.agent.policy.rules.language import Condition, Rule
from stratagem.agent.policy.rules.mutation import RuleMutator
from stratagem.agent.policy.rules.printing import describe_rule
from stratagem.agent.policy.rules.simulator import RuleSimulator, require_circuit
from stratagem.agent.policy.rules.vocabulary import Vocabulary
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.simulations import example
from tests.support.lookahead_missions import generate_observable_mission
from tests.support.reward_missions import generate_mission
from tests.support.rule_interpreter import Process, compute_list_value

PUMP_MISSION = """
horizon: 4
discount: 0.9
cost_weight: 1
sets: {pump: 1..2}
resources: {crews: 1}
actions:
  inspect_<pump>: {cost: 0.3}
  repair_<pump>: {cost: 3, uses: {crews: 1}, max_times: 1}
effects:
  damage_<pump>:
    states: [intact, worn, failed]
    seen: {when: {inspect_<pump>: true}}
    rules:
      - {if: {repair_<pump>: true}, is: intact}
      - {if: {prev.damage_<pump>: intact}, p: {intact: 0.625, worn: 0.375}}
      - {if: {prev.damage_<pump>: worn}, p: {worn: 0.5, failed: 0.5}}
      - {keep: true}
rewards: {output: "1 - 10 * sum([damage_<pump> == 'failed'])"}
"""
SHOP_MISSION = """
horizon: 4
actions:
  order: {range: 0..3, legal: prev.stock + prev.transit + order <= 4}
  advertise: {}
legal: [not (advertise and order > 1)]
events:
  demand: {range: 0..2, value: bernoulli(0.5) + bernoulli(0.5)}
effects:
  transit: {range: 0..3, value: order}
  stock: {range: 0..4, initial: 2, value: "clip(prev.stock + prev.transit - demand, 0, 4)"}
rewards:
  sales: (3 + advertise) * min(demand, prev.stock + prev.transit)
  holding: -0.5 * stock - 0.8 * advertise
"""
NEXT_DAMAGE = {
    "intact": {"intact": 0.625, "worn": 0.375},
    "worn": {"worn": 0.5, "failed": 0.5},
    "failed": {"failed": 1},
}
PUMPS = ["1", "2"]
MAX_Z_SCORE = 4.5


def is_pump_action_allowed(_, earlier_actions, action):
    repairs = [name for name in action if name.startswith("repair")]
    return len(repairs) <= 1 and not any(name in earlier for name in repairs for earlier in earlier_actions)


def list_pump_outcomes(state, action):
    cost = sum(3 if name.startswith("repair") else 0.3 for name in action)
    distributions = [
        {"intact": 1} if f"repair_{pump}" in action else NEXT_DAMAGE[state[f"damage_{pump}"]] for pump in PUMPS
    ]
    for damages in product(*distributions):
        probability = prod(distribution[damage] for distribution, damage in zip(distributions, damages, strict=True))
        damage_by_pump = dict(zip(PUMPS, damages, strict=True))
        observation = tuple(damage for pump, damage in damage_by_pump.items() if f"inspect_{pump}" in action)
        next_state = {f"damage_{pump}": damage for pump, damage in damage_by_pump.items()}
        yield probability, next_state, observation, 1 - 10 * damages.count("failed") - cost


def is_shop_action_allowed(state, _, action):
    order = action.get("order", 0)
    return state["stock"] + state["transit"] + order <= 4 and not ("advertise" in action and order > 1)


def list_shop_outcomes(state, action):
    is_advertising = "advertise" in action
    available = state["stock"] + state["transit"]
    for demand, probability in enumerate([0.25, 0.5, 0.25]):
        stock = max(available - demand, 0)
        reward = (3 + is_advertising) * min(demand, available) - 0.5 * stock - 0.8 * is_advertising
        yield probability, {"stock": stock, "transit": action.get("order", 0)}, stock, reward


PUMP_PROCESS = Process(
    4, 0.9, {"damage_1": "intact", "damage_2": "intact"}, PUMPS, is_pump_action_allowed, list_pump_outcomes
)
SHOP_PROCESS = Process(4, 1, {"stock": 2, "transit": 0}, [], is_shop_action_allowed, list_shop_outcomes)
PROCESSES = pytest.mark.parametrize(
    ("mission", "process"), [(PUMP_MISSION, PUMP_PROCESS), (SHOP_MISSION, SHOP_PROCESS)], ids=["pumps", "shop"]
)


def fit_rules(mission, max_rule_count, evaluations=500, cores=1):
    model = compile_mission(parse_mission(mission) if isinstance(mission, str) else mission)
    task = SolveTask(model, Settings(cores=cores), np.random.default_rng(0), lambda *_: None)
    return fit_decision_list(task, max_rule_count, ComputeBudget(max_evaluations=evaluations))


def list_texts(decision_list):
    return [rule.text for rule in decision_list.rules]


@PROCESSES
@pytest.mark.parametrize("seed", range(10, 40))
def test_simulated_value_of_random_list_matches_its_text(mission, process, seed):
    model = compile_mission(parse_mission(mission))
    rng = np.random.default_rng(seed)
    vocabulary = Vocabulary(model, require_circuit(model))
    mutator = RuleMutator(vocabulary, 4, rng)
    rules = ()
    for _ in range(20):
        rules = mutator.mutate_rules(rules)
    simulator = RuleSimulator(model, vocabulary, rng)
    returns = simulator.sample_returns(simulator.compile_rules(rules), range(1000))
    expected_value = compute_list_value(process, [describe_rule(rule).text for rule in rules])
    assert returns.mean() == approx(expected_value, abs=MAX_Z_SCORE * returns.std() / returns.size**0.5 + 1e-5)


@PROCESSES
def test_reported_value_matches_printed_rules(mission, process):
    decision_list = fit_rules(mission, 3)
    expected_value = compute_list_value(process, list_texts(decision_list))
    assert decision_list.value.mean == approx(expected_value, abs=MAX_Z_SCORE * decision_list.value.stderr)


def convert_plan_to_rules(model, vocabulary, plan_matrix):
    """Return a rule for each start of a plan, with conditions on the step."""
    rules = []
    for action in vocabulary.actions:
        step_feature = vocabulary.get_features(action).features[-1]
        for amount_index, (name, choice, schedule) in enumerate(() if action.members else action.commands[0]):
            steps = np.flatnonzero(plan_matrix[:, model.actions.index_by_name[name]] == choice).tolist()
            if schedule:
                rules += [Rule(action, (0,))] * (tuple(steps) == schedule)
                continue
            for step in steps:
                conditions = [Condition(step_feature, step - 1, is_above=False)]
                conditions += [Condition(step_feature, step - 2, is_above=True)] * (step > 1)
                rules.append(Rule(action, (0,), tuple(conditions), amount_index=amount_index))
    return tuple(rules)


@pytest.mark.parametrize("seed", range(11, 30))
@pytest.mark.parametrize("generate", [generate_observable_mission, generate_mission])
def test_rules_of_fixed_plan_have_its_exact_value(agent, generate, seed):
    mission = Mission.parse(generate(seed))
    model = compile_mission(mission)
    try:
        validate_rule_support(model)
        plan = agent.plan(mission, Settings(evaluations=200))
    except InvalidInput, Infeasible:
        return
    vocabulary = Vocabulary(model, require_circuit(model))
    simulator = RuleSimulator(model, vocabulary, np.random.default_rng(seed))
    program = simulator.compile_rules(
        convert_plan_to_rules(model, vocabulary, model.actions.parse_plan(plan.steps, ()))
    )
    lane_means = []
    for _ in range(16):
        simulator.renew_scenarios()
        lane_means += simulator.sample_returns(program, range(16)).mean(axis=0).tolist()
    stderr = hypot(np.std(lane_means) / len(lane_means) ** 0.5, plan.value.stderr)
    assert np.mean(lane_means) == approx(plan.value.mean, abs=MAX_Z_SCORE * stderr + 1e-3)


def test_one_rule_covers_all_members_of_a_set():
    (rule,) = fit_rules(PUMP_MISSION, 1, evaluations=1000).rules
    assert (sorted(rule.members), rule.action) == (PUMPS, "repair_<i>")


@pytest.mark.slow
def test_result_does_not_depend_on_cores():
    assert fit_rules(PUMP_MISSION, 3, cores=1) == fit_rules(PUMP_MISSION, 3, cores=2)


@pytest.mark.slow
def test_list_with_schedule_and_conjunction_reaches_optimum_of_seaport(agent):
    solution = agent.solve(example("seaport"), Settings(evaluations=6000), rules=6)
    assert solution.rules.value.mean == approx(solution.value.mean, abs=0.03)


@pytest.mark.slow
def test_imitation_finds_sequence_that_only_pays_when_complete(agent):
    mission = """
    horizon: 7
    resources: {hands: 1}
    actions: {left: {uses: {hands: 1}}, right: {uses: {hands: 1}}, push: {uses: {hands: 1}}}
    effects:
      stage:
        range: 0..7
        value: "min(prev.stage + 1, 7) if (left if prev.stage < 2 else right if prev.stage < 5 else push) else 0"
    rewards: {completion: stage == 7}
    """
    assert agent.solve(parse_mission(mission), Settings(evaluations=8000), rules=3).rules.value.mean == 1


def test_required_action_starts_without_a_rule():
    mission = """
    horizon: 2
    objective: sum
    cost_weight: 1
    actions: {mode: {cost: {slow: 1, fast: 5}}}
    effects: {mode: {states: [slow, fast], rules: [{is: slow}]}}
    goals: [{node: mode, is: fast, at: all, weight: 2}]
    """
    decision_list = fit_rules(mission, 2)
    assert (decision_list.rules, decision_list.value.mean) == ([], -2)


@pytest.mark.slow
def test_ongoing_value_covers_steps_beyond_window():
    decision_list = fit_rules(
        "{horizon: ongoing, discount: 0.8, window: 20, actions: {work: {}}, rewards: {pay: work}}", 1
    )
    assert (list_texts(decision_list), decision_list.value.mean) == (["always work"], approx(5, rel=2e-4))


@pytest.mark.slow
def test_value_integrates_over_uncertain_parameter():
    mission = """
    horizon: 2
    parameters: {rate: {beta: [1, 1]}}
    events: {success: {p: rate}}
    goals: [{node: success, at: 1..2}]
    """
    value = fit_rules(mission, 1).value
    assert value.mean == approx(1 / 3, abs=MAX_Z_SCORE * value.stderr)


def test_chance_constraint_is_rejected(agent):
    mission = parse_mission(SHOP_MISSION + "constraints: [{node: stock, is: 0, max: 0.5}]")
    with pytest.raises(InvalidInput, match="does not support `constraints`"):
        agent.solve(mission, rules=3)


@pytest.mark.parametrize(
    ("actions", "nodes", "expected_families"),
    [
        (["fix_1", "fix_2", "see_1", "see_2"], ["wear_1", "wear_2"], [(("1", "2"), ["fix_<i>", "see_<i>"])]),
        (["reboot(c10)", "reboot(c2)"], ["up(c10)", "up(c2)"], [(("c2", "c10"), ["reboot(<i>)"])]),
        (["north_fix", "south_fix"], ["north_down", "south_down"], [(("north", "south"), ["<i>_fix"])]),
        (["move_left", "move_right"], ["position"], []),
    ],
)
def test_families_follow_from_names(actions, nodes, expected_families):
    families = find_families(dict.fromkeys(actions), dict.fromkeys(nodes))
    assert [(family.members, family.action_patterns) for family in families] == expected_families
