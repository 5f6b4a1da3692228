"""Missions and search problems for the tests of the search."""

from functools import cache

import numpy as np

from stratagem.agent import Mission, Settings, load_mission
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.search.planner import compute_initial_belief
from stratagem.agent.search.portfolio import PortfolioSearch
from tests.support.environment import PROJECT_ROOT

CAMPAIGN_DIRECTORY = PROJECT_ROOT / "simulations/benchmarks/campaign"
BEST_KNOWN_VALUES = {"s-1": 0.7057, "m-1": 0.5127, "l-1": 0.1691}


@cache
def load_campaign(name):
    """Return the benchmark campaign `name`, such as "s-1"."""
    return load_mission(CAMPAIGN_DIRECTORY / f"{name}.yaml")


def build_problem(document, seed=0, settings=None):
    """Return the `SearchProblem` for the start of the mission `document`."""
    model = compile_mission(Mission.parse(document))
    rng = np.random.default_rng(seed)
    settings = settings or Settings()
    belief = compute_initial_belief(model, rng)
    return PortfolioSearch(belief, model.objective, settings, settings.start_budget(), rng).problem


def list_starts(plan):
    """Return the set of triples (step index, action, state) of a `Plan`."""
    return {(index, *assignment) for index, step in enumerate(plan.steps) for assignment in step.items()}
