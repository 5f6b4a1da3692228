"""Plans and their values under skewed priors, rare events and large losses, against closed forms."""

from fractions import Fraction
from math import comb, prod
from typing import NamedTuple

import numpy as np
import pytest
from scipy.stats import binom

from stratagem.agent import Mission, Report, Settings, parse_mission

EVALUATION_LIMIT = 2000


def compute_outage_probability(subsystems, horizon):
    """Return P(all pumps of some subsystem fail in one step), by inclusion-exclusion over the steps."""

    def compute_moment(counts, order):
        alpha, beta = map(Fraction, counts)
        return prod((alpha + index) / (alpha + beta + index) for index in range(order))

    survival = prod(
        sum(
            (-1) ** order * comb(horizon, order) * prod(compute_moment(counts, order) for counts in pumps)
            for order in range(horizon + 1)
        )
        for pumps in subsystems
    )
    return float(1 - survival)


def build_pump_mission(subsystems, horizon, backup_cost, weight=1e7):
    """Return a mission that gains `weight` without an outage. A subsystem lists its redundant pumps' Beta counts."""
    names = [[f"fails_{group}_{index}" for index in range(len(pumps))] for group, pumps in enumerate(subsystems)]
    outage_rules = [{"if": {"covered": False, **dict.fromkeys(pumps, True)}, "p": 1} for pumps in names]
    return {
        "horizon": horizon,
        "actions": {"backup": {"cost": backup_cost, "at": 1}},
        "events": {
            name: {"p": {"beta": list(counts)}}
            for pumps, all_counts in zip(names, subsystems, strict=True)
            for name, counts in zip(pumps, all_counts, strict=True)
        },
        "effects": {
            "covered": {"rules": [{"if": {"backup": True}, "p": 1}, {"keep": True}]},
            "outage": {"rules": [*outage_rules, {"p": 0}]},
        },
        "objective": "sum",
        "cost_weight": 1,
        "goals": [{"node": "outage", "during": f"1..{horizon}", "is": False, "weight": weight}],
    }


def generate_subsystems(rng):
    """Return one to three subsystems with random, strongly skewed Beta counts."""
    subsystem_count = int(rng.integers(1, 4))
    return [
        [
            (10 ** rng.uniform(-1.5, 0.2), 10 ** rng.uniform(0.7, 1.5))
            for _ in range(rng.integers(2, 9 - subsystem_count))
        ]
        for _ in range(subsystem_count)
    ]


def add_wide_fleet(mission, unit_count=30):
    """Add coupled units, which make exact inference intractable and the plans too many to enumerate."""
    rng = np.random.default_rng(0)
    for unit in range(unit_count):
        neighbors = {f"prev.up_{other}": True for other in rng.choice(unit_count, 2)}
        mission["actions"][f"fix_{unit}"] = {"cost": 1, "uses": {"crews": 1}}
        mission["effects"][f"up_{unit}"] = {
            "initial": True,
            "rules": [
                {"if": {f"fix_{unit}": True}, "p": 0.95},
                {"if": {f"prev.up_{unit}": True, **neighbors}, "p": 0.9},
                {"if": {f"prev.up_{unit}": True}, "p": 0.6},
                {"p": 0.05},
            ],
        }
        mission["goals"].append({"node": f"up_{unit}", "at": f"1..{mission['horizon']}", "weight": 3})
    mission["resources"] = {"crews": 3}
    return mission


def build_quake_mission(quake_probability, trigger=None):
    """A quake causes a lasting disaster at each step without `guard`, where the conditions of `trigger` hold."""
    causes = {"quake": True, "guard": False, **(trigger or {})}
    return add_wide_fleet(
        {
            "horizon": 10,
            "actions": {"guard": {"cost": 2}},
            "events": {"quake": {"p": quake_probability}},
            "effects": {"disaster": {"rules": [{"if": causes, "p": 1}, {"keep": True}]}},
            "objective": "sum",
            "cost_weight": 1,
            "goals": [],
        }
    )


def count_unguarded_steps(plan):
    return sum("guard" not in step for step in plan.steps)


class BackupCase(NamedTuple):
    """A mission with the cost of its backup, and the expected loss that the backup prevents."""

    mission: Mission
    backup_cost: float
    idle_loss: float


def build_backup_case(subsystems, horizon, backup_cost, idle_loss):
    mission = build_pump_mission(subsystems, horizon, backup_cost)
    mission["goals"][0] |= {"is": True, "weight": -1e7}
    return BackupCase(parse_mission(mission), backup_cost, idle_loss)


@pytest.fixture(
    scope="module",
    params=[([[(0.1, 5)] * 2], 3, 0.11, 10.94), ([[(0.5, 20)] * 3], 1, 110, 145.09)],
    ids=["noisy-tie", "mild"],
)
def backup_case(request):
    return build_backup_case(*request.param)


@pytest.mark.parametrize("seed", range(6))
def test_noise_does_not_favor_the_cheaper_plan(agent, backup_case, seed):
    plan = agent.plan(backup_case.mission, Settings(seed=seed))

    assert plan.steps[0] == {"backup": "true"}
    assert plan.value.mean == pytest.approx(-backup_case.backup_cost)
    assert (plan.optimal, plan.gap, plan.bound_stderr) == (True, 0, 0)


@pytest.mark.parametrize("seed", range(6))
def test_loss_under_few_skewed_priors_is_exact(agent, backup_case, seed):
    idle = agent.evaluate(backup_case.mission, [{}] * backup_case.mission.horizon, Settings(seed=seed))

    assert (idle.value.mean, idle.value.stderr) == (pytest.approx(-backup_case.idle_loss, abs=0.005), 0)


@pytest.fixture(scope="module")
def tail_constraint_mission():
    """A mission whose constraint is violated only because of the tails of the priors."""
    mission = build_pump_mission([[(0.1, 2)] * 3], 3, backup_cost=1)
    mission["goals"][0] |= {"is": True, "weight": -1}
    mission["constraints"] = [{"node": "outage", "during": "1..3", "max": 1e-7}]
    return parse_mission(mission)


@pytest.mark.parametrize("seed", range(3))
def test_search_meets_a_constraint_on_the_prior_tails(agent, tail_constraint_mission, seed):
    assert agent.plan(tail_constraint_mission, Settings(seed=seed)).steps[0] == {"backup": "true"}


@pytest.mark.parametrize("seed", range(3))
def test_constraint_probability_includes_the_prior_tails(agent, tail_constraint_mission, seed):
    idle = agent.evaluate(tail_constraint_mission, [{}] * 3, Settings(seed=seed))

    assert idle.constraints[0].p == pytest.approx(6.48e-7, rel=1e-3)
    assert idle.violated == ["constraints[0]"]


def generate_backup_case(seed):
    """Return a mission with up to 15 skewed priors, whose backup costs half or twice the expected loss."""
    rng = np.random.default_rng(seed)
    subsystems = generate_subsystems(rng)
    horizon = int(rng.integers(2, 9))
    idle_loss = 1e7 * compute_outage_probability(subsystems, horizon)
    backup_cost = idle_loss * rng.choice([0.5, 2])
    return BackupCase(parse_mission(build_pump_mission(subsystems, horizon, backup_cost)), backup_cost, idle_loss)


SKEWED_PRIOR_SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))]


@pytest.mark.parametrize("seed", SKEWED_PRIOR_SEEDS)
def test_mean_under_many_skewed_priors_is_accurate(agent, seed):
    mission, _, idle_loss = generate_backup_case(seed)

    idle = agent.evaluate(mission, [{}] * mission.horizon, Settings(seed=seed, evaluations=EVALUATION_LIMIT)).value

    assert abs(1e7 - idle.mean - idle_loss) <= 4 * idle.stderr + 1e-6
    assert idle.stderr <= 0.25 * idle_loss


@pytest.mark.parametrize("seed", SKEWED_PRIOR_SEEDS)
def test_search_under_many_skewed_priors_finds_the_better_plan(agent, seed):
    mission, backup_cost, idle_loss = generate_backup_case(seed)

    plan = agent.plan(mission, Settings(seed=seed, evaluations=EVALUATION_LIMIT))

    assert bool(plan.steps[0]) == (backup_cost < idle_loss)


@pytest.mark.parametrize(("quake_probability", "bound"), [(2e-6, 1e-6), (3e-8, 1e-7), (1e-7, 0)])
def test_sampled_search_meets_a_tight_constraint(agent, quake_probability, bound):
    mission = build_quake_mission(quake_probability) | {"constraints": [{"node": "disaster", "max": bound}]}

    plan = agent.plan(parse_mission(mission), Settings(evaluations=20_000))

    expected = 1 - (1 - quake_probability) ** count_unguarded_steps(plan)
    assert count_unguarded_steps(plan) == int(bound / quake_probability)
    assert plan.constraints[0].p == pytest.approx(expected, rel=1e-6, abs=0)
    assert (plan.method, plan.constraints[0].confidence) == ("sampled", 1)


@pytest.mark.parametrize(("weight", "unguarded_step_count"), [(-1e9, 0), (-1e7, 10)])
def test_sampled_search_weighs_a_rare_large_loss(agent, weight, unguarded_step_count):
    mission = build_quake_mission(1e-8)
    mission["goals"].append({"node": "disaster", "weight": weight})

    plan = agent.plan(parse_mission(mission), Settings(evaluations=20_000))

    assert count_unguarded_steps(plan) == unguarded_step_count
    assert plan.value.stderr < 1


def test_rare_loss_with_wide_ancestry_is_estimated_by_importance_sampling(agent):
    """To first order in the quake's probability, the risk is that times the expected number of exposed steps."""
    mission = build_quake_mission(1e-8, trigger={"up_0": False})
    mission["constraints"] = [{"node": "disaster", "max": 1e-8}]

    plan = agent.evaluate(parse_mission(mission), [{}] * 10, Settings(evaluations=1))

    exposed_step_count = sum(1 - goal.p for goal in plan.goals if goal.node == "up_0")
    assert plan.constraints[0].p == pytest.approx(1e-8 * exposed_step_count, rel=0.25)
    assert plan.violated == ["constraints[0]"]
    assert plan.constraints[0].confidence < 0.01


def test_search_meets_a_tight_constraint_with_wide_ancestry(agent):
    mission = build_quake_mission(1e-7, trigger={"up_0": False})
    mission["constraints"] = [{"node": "disaster", "max": 1e-7}]

    plan = agent.plan(parse_mission(mission), Settings(evaluations=20_000))

    downtimes = [1 - goal.p for goal in plan.goals if goal.node == "up_0"]
    risk = 1e-7 * sum(p for p, step in zip(downtimes, plan.steps, strict=True) if "guard" not in step)
    assert risk <= 1e-7
    assert plan.constraints[0].confidence > 0.9


def test_skewed_priors_in_a_sampled_mission_give_the_better_plan(agent):
    subsystems = [[(0.1, 5)] * 2]
    mission = build_pump_mission(
        subsystems, 10, backup_cost=1e5 * compute_outage_probability(subsystems, 10) / 2, weight=1e5
    )

    plan = agent.plan(parse_mission(add_wide_fleet(mission)), Settings(evaluations=20_000))

    assert plan.steps[0].get("backup") == "true"


def build_cascade_mission(failure_rate, threshold):
    """Thirty units fail permanently, and much faster once two have failed. `out` needs `threshold` of them."""
    return {
        "horizon": 6,
        "sets": {"u": "1..30"},
        "actions": {"guard": {"cost": 1, "at": 1}},
        "effects": {
            "guarded": {"rules": [{"if": {"guard": True}, "p": 1}, {"keep": True}]},
            "many": {"rules": [{"if": {"at_least": 2, "of": ["prev.down_<u>"]}, "p": 1}, {"p": 0}]},
            "down_<u>": {
                "rules": [
                    {"if": {"prev.down_<u>": True}, "p": 1},
                    {"if": {"many": True}, "p": 0.05},
                    {"p": failure_rate},
                ]
            },
            "out": {"rules": [{"if": {"guarded": False, "at_least": threshold, "of": ["down_<u>"]}, "p": 1}, {"p": 0}]},
        },
        "objective": "sum",
        "cost_weight": 1,
    }


def compute_cascade_probability(failure_rate, threshold):
    """Return P(out) without the guard, by a Markov chain over the number of failed units."""
    counts = np.arange(31)
    rates = np.where(counts >= 2, 0.05, failure_rate)
    transition = binom.pmf(counts - counts[:, None], 30 - counts[:, None], rates[:, None])
    return np.linalg.matrix_power(transition, 6)[0, threshold:].sum()


CASCADES = [(1e-7, 8), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0.002, 10), (0.002, 16), (1e-5, 8)])]


def build_cascade_loss_mission(failure_rate, threshold):
    """Return a cascade mission whose expected loss without the guard is 5."""
    weight = -5 / compute_cascade_probability(failure_rate, threshold)
    return parse_mission(
        build_cascade_mission(failure_rate, threshold) | {"goals": [{"node": "out", "weight": weight}]}
    )


@pytest.mark.parametrize(("failure_rate", "threshold"), CASCADES)
def test_rare_cascade_loss_is_within_its_stderr(agent, failure_rate, threshold):
    mission = build_cascade_loss_mission(failure_rate, threshold)

    idle = agent.evaluate(mission, [{}] * 6, Settings(evaluations=1)).value

    assert idle.mean == pytest.approx(-5, abs=4 * idle.stderr)
    assert idle.stderr < 0.5


@pytest.mark.parametrize(("failure_rate", "threshold"), CASCADES)
def test_search_guards_against_a_rare_cascade_loss(agent, failure_rate, threshold):
    plan = agent.plan(build_cascade_loss_mission(failure_rate, threshold), Settings(evaluations=100))

    assert plan.steps[0] == {"guard": "true"}


@pytest.mark.parametrize(("failure_rate", "threshold"), CASCADES)
@pytest.mark.parametrize("bound_ratio", [0.2, pytest.param(5, marks=pytest.mark.slow)])
def test_rare_cascade_constraint_decides_the_guard(agent, failure_rate, threshold, bound_ratio):
    bound = bound_ratio * compute_cascade_probability(failure_rate, threshold)
    statements = {"goals": [{"node": "guarded", "weight": 0}], "constraints": [{"node": "out", "max": bound}]}

    plan = agent.plan(
        parse_mission(build_cascade_mission(failure_rate, threshold) | statements), Settings(evaluations=100)
    )

    assert bool(plan.steps[0]) == (bound_ratio < 1)
    assert plan.constraints[0].confidence > 0.99


def test_run_with_wide_evidence_and_a_rare_loss_advances(agent):
    mission = parse_mission("""
        horizon: 6
        sets: {u: 1..30}
        actions: {guard: {cost: 1, at: 6}}
        events: {storm: {p: 0.0001, seen: never}}
        effects:
          down_<u>:
            seen: never
            rules: [{if: {prev.down_<u>: true}, p: 0.9}, {if: {storm: true}, p: 0.5}, {p: 0.001}]
          out: {rules: [{if: {guard: false, at_least: 10, of: [down_<u>]}, p: 1}, {p: 0}]}
        objective: sum
        cost_weight: 1
        goals: [{node: out, weight: -1000000}]
    """)
    run = agent.start_run(mission, Settings(evaluations=10, policy="open-loop-feedback"))

    decision = agent.observe(run.id, Report(step=1, observed={"out": False}, done={}))

    assert decision.step == 2
    assert decision.plan.steps[-1] == {"guard": "true"}


@pytest.mark.parametrize(("allowed_step_count", "cost"), [(140.5, 4), (33.3, 111)])
def test_tight_constraint_is_met_at_minimum_cost(agent, allowed_step_count, cost):
    """Each of 144 unguarded unit-steps adds a risk of 0.3 * 1e-6."""
    mission = parse_mission(f"""
        horizon: 6
        sets: {{u: 1..24}}
        actions: {{guard_<u>: {{cost: 1}}}}
        events: {{storm: {{p: 0.3}}}}
        effects:
          up_<u>:
            initial: true
            rules:
              - {{if: {{prev.up_<u>: false}}, p: 0}}
              - {{if: {{guard_<u>: false, storm: true}}, p: 0.999999}}
              - {{p: 1}}
          safe: {{rules: [{{if: {{up_<u>: true}}, p: 1}}, {{p: 0}}]}}
        objective: sum
        cost_weight: 1
        goals: [{{node: safe}}]
        constraints: [{{node: safe, min: {1 - allowed_step_count * 3e-7}}}]
    """)

    assert agent.plan(mission, Settings(evaluations=20_000)).cost == cost
