"""Runs with a chance constraint, in which every action that earns a reward also risks a crash.

The weather does not depend on the actions, and the constraint is decided by the first crash. So the whole-run risk
is a sum over weather histories of the risk along the crash-free run. The oracle enumerates those histories.
"""

import math
import random
from dataclasses import dataclass
from itertools import product

import numpy as np

from stratagem.agent import Report, Settings, parse_mission
from tests.calibration.criteria import MAX_Z_SCORE, RELATIVE_TOLERANCE
from tests.calibration.generation import format_boolean, list_steps, sample_log_uniform, sample_settings

SPEEDS = ["slow", "fast", "rush"]


@dataclass(frozen=True)
class Route:
    """The crash model.

    Attributes:
        hazards: P(crash) in one step, with shape [is fragile, is storm, speed]. Fragility is hidden and constant.
        storm_probabilities: P(storm) after a calm and after a stormy step; zeros if there is no weather.
        storm_seen: `before` or `after` the action.
    """

    horizon: int
    hazards: np.ndarray
    fragile_probability: float
    storm_probabilities: tuple[float, float]
    storm_seen: str
    is_crash_seen: bool

    def compute_history_probability(self, storms):
        probabilities = np.take(self.storm_probabilities, [0, *map(int, storms[:-1])])
        return float(np.where(storms, probabilities, 1 - probabilities).prod())

    def compute_risk(self, storms, actions):
        """Return the probability of a crash at any step, given the weather and the actions."""
        speeds = [SPEEDS.index(action.get("speed", "slow")) for action in actions]
        risks = -np.expm1(np.log1p(-self.hazards[:, list(map(int, storms)), speeds]).sum(axis=1))
        return float(risks @ [1 - self.fragile_probability, self.fragile_probability])


def sample_route(rng, horizon, has_weather):
    rush_hazard = rng.choice([0.05, 0.02, sample_log_uniform(rng, 1e-7, 0.01)])
    speed_factors = [rng.choice([0, 0, 0.01]), rng.uniform(0.2, 0.5), 1]
    hazards = rush_hazard * np.einsum("f,w,s->fws", [1, 4], [1, rng.uniform(1.5, 4)], speed_factors)
    return Route(
        horizon=horizon,
        hazards=hazards,
        fragile_probability=rng.choice([0, 0, 0.3]),
        storm_probabilities=(rng.uniform(0.2, 0.5), rng.uniform(0.4, 0.8)) if has_weather else (0, 0),
        storm_seen=rng.choice(["before", "after"]) if has_weather else "after",
        is_crash_seen=rng.random() < 0.8,
    )


def build_mission(rng, route):
    """Return a mission in which the idle plan is feasible, and the bound on its probability of a crash."""
    horizon = route.horizon
    rush_risk = route.compute_risk([False] * horizon, [{"speed": "rush"}] * horizon)
    max_idle_risk = route.compute_risk([True] * horizon, [{}] * horizon)
    bound = max(1e-7, 1.5 * max_idle_risk, rush_risk * rng.uniform(0.15, 0.7))
    crash_rules = []
    for is_fragile, is_storm, speed in np.ndindex(route.hazards.shape):
        condition = {"fragile": format_boolean(is_fragile), "storm": format_boolean(is_storm), "speed": SPEEDS[speed]}
        crash_rules.append({"if": condition, "p": float(route.hazards[is_fragile, is_storm, speed])})
    constraint = rng.choice(
        [
            {"node": "crash", "max": bound},
            {"node": "crash", "by": horizon, "max": bound},
            {"node": "crash", "is": "false", "during": list_steps(horizon), "min": 1 - bound},
        ]
    )
    if not constraint.keys() & {"by", "during"}:
        crash_rules.insert(0, {"if": {"prev.crash": "true"}, "p": 1})
    # A decreasing reward makes every replanning want to spend the risk at once.
    discount = rng.choice([0.9, 0.98, 0.98, 1.02])
    progress_rules = [{"if": {"speed": "rush"}, "p": 1}, {"if": {"speed": "fast"}, "p": 0.55}, {"p": 0}]
    mission = {
        "horizon": horizon,
        "actions": {"speed": {"states": SPEEDS}},
        "effects": {
            "fragile": {"initial": route.fragile_probability, "seen": "never", "rules": [{"keep": True}]},
            "storm": {"seen": route.storm_seen, "parents": ["prev.storm"], "table": list(route.storm_probabilities)},
            "crash": {"seen": "after" if route.is_crash_seen else "never", "rules": crash_rules},
            "progress": {"seen": "never", "rules": progress_rules},
        },
        "objective": "sum",
        "goals": [{"node": "progress", "at": [step], "weight": discount**step} for step in list_steps(horizon)],
        "constraints": [constraint],
    }
    return mission, bound


@dataclass(frozen=True)
class ConstrainedRunCase:
    """Runs that follow every advice, one for each weather history.

    Attributes:
        histories: All weather histories or, if `is_sampled`, independent samples.
    """

    route: Route
    mission: dict
    bound: float
    settings: dict
    histories: list[tuple[bool, ...]]
    is_sampled: bool = False

    def follow_advice(self, agent, storms):
        """Return the actions and the reports of a run without a crash in this weather."""
        run = agent.start_run(parse_mission(self.mission), Settings(**self.settings))
        decision = run.decision
        actions = []
        reports = []
        try:
            for step, is_storm in enumerate(storms, 1):
                observed = {"storm": format_boolean(is_storm)}
                if self.route.storm_seen == "before":
                    reports.append({"step": step, "observed": observed})
                    decision = agent.observe(run.id, Report.parse(reports[-1]))
                    observed = {}
                if self.route.is_crash_seen:
                    observed["crash"] = "false"
                actions.append(decision.act)
                reports.append({"step": step, "observed": observed, "done": decision.act})
                decision = agent.observe(run.id, Report.parse(reports[-1]))
        finally:
            agent.delete_run(run.id)
        return actions, reports

    def compute_run_risk(self, get_actions):
        """Return the whole-run risk and its standard error, where `get_actions` maps a history to the advice."""
        risks = [self.route.compute_risk(storms, get_actions(storms)) for storms in self.histories]
        if self.is_sampled:
            return float(np.mean(risks)), float(np.std(risks, ddof=1)) / math.sqrt(len(risks))
        return float(np.dot(risks, list(map(self.route.compute_history_probability, self.histories)))), 0.0

    def check_agent(self, agent, result):
        risk, stderr = self.compute_run_risk(lambda storms: self.follow_advice(agent, storms)[0])
        result.risk_ratios.append(risk / self.bound)
        if risk > self.bound * (1 + RELATIVE_TOLERANCE) + MAX_Z_SCORE * stderr:
            message = f"the risk is {risk:.6g} with stderr {stderr:.3g}, above the bound {self.bound:.6g}"
            result.add_failure("run-risk", f"{message}, under policy {self.settings['policy']}")

    def get_inputs(self):
        return {"mission.json": self.mission, "settings.json": self.settings}


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    has_weather = rng.random() < 0.4
    horizon = rng.choice([2, 3, 3]) if has_weather or is_small else rng.randint(3, 10)
    route = sample_route(rng, horizon, has_weather)
    mission, bound = build_mission(rng, route)
    histories = list(product([False, True] if has_weather else [False], repeat=horizon))
    return ConstrainedRunCase(route, mission, bound, sample_settings(rng, seed, evaluations=30), histories)
