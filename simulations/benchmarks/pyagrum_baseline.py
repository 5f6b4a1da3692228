"""A baseline planner for one-step missions on a Bayesian network, with pyAgrum's junction tree as the evaluator."""

import random
from itertools import product
from time import perf_counter
from typing import Any

import numpy as np
import pyagrum as gum
from deap import tools

from random_networks import STATES
from stratagem.agent import Mission
from stratagem.agent.formats.networks.bayesian_network import compute_full_table
from stratagem.agent.networks import Network

POPULATION_SIZE = 50
ELITE_COUNT = 2
TOURNAMENT_SIZE = 3
MEAN_MUTATION_COUNT = 1.5  # Genes per child.

Actions = dict[str, str]


def convert_to_pyagrum(network: Network) -> Any:
    """Return the network as a `pyagrum.BayesNet`."""
    result = gum.BayesNet()
    for name, variable in network.variables.items():
        result.add(gum.LabelizedVariable(name, name, list(variable.states)))
        for parent in reversed(variable.parents):
            result.addArc(parent, name)
        result.cpt(name).fillWith(compute_full_table(network, variable).ravel().tolist())
    return result


class PyAgrumPlanner:
    """Scores and searches the actions of `mission` on `network`, with one engine for each set of intervened nodes."""

    def __init__(self, network: Network, mission: Mission) -> None:
        self._network = convert_to_pyagrum(network)
        self._mission = mission
        self._engines: dict[frozenset[str], Any] = {}
        self._mutilated_networks: list[Any] = []  # An engine does not keep its network alive.

    def score_actions(self, actions: Actions) -> float:
        """Return the objective, or −∞ if the actions violate a constraint or make the evidence impossible."""
        mission = self._mission
        engine = self._get_engine(actions)
        engine.setEvidence(mission.observed | actions)

        def compute_probability(predicate: Any) -> float:
            posterior = engine.posterior(predicate.node)
            return float(sum(posterior[{predicate.node: state}] for state in predicate.is_))

        try:
            for constraint in mission.constraints:
                if not (constraint.min or 0) <= compute_probability(constraint) <= (constraint.max or 1):
                    return -np.inf
            if mission.objective == "sum":
                return sum(goal.weight * compute_probability(goal) for goal in mission.goals)
            evidence_probability = engine.evidenceProbability()
        except gum.GumException:
            return -np.inf
        goal_states = {goal.node: (goal.is_ or [""])[0] for goal in mission.goals}
        engine.setEvidence(mission.observed | actions | goal_states)
        try:
            return float(engine.evidenceProbability() / evidence_probability)
        except gum.GumException, ZeroDivisionError:
            return 0.0

    def search_exhaustively(self) -> float:
        """Return the best score among all combinations of actions within the budget."""
        mission = self._mission
        options = []
        for name, action in mission.actions.items():
            states = mission.effects[name].states or []
            options.append([None, *states] if action.optional else [*states])
        best_score = -np.inf
        for combination in product(*options):
            actions = {name: state for name, state in zip(mission.actions, combination, strict=True) if state}
            costs = [mission.actions[name].cost for name in actions]
            if sum(cost for cost in costs if isinstance(cost, float)) <= (mission.budget or np.inf):
                best_score = max(best_score, self.score_actions(actions))
        return best_score

    def search_genetically(self, seconds: float, seed: int) -> float:
        """Return the best score that a genetic algorithm on DEAP's operators finds on a random network."""
        random.seed(seed)
        names = list(self._mission.actions)
        deadline = perf_counter() + seconds
        score_cache: dict[tuple[int, ...], float] = {}

        def get_fitness(genes: list[int]) -> float:
            key = tuple(genes)
            if key not in score_cache:
                actions = {name: STATES[gene] for name, gene in zip(names, genes, strict=True)}
                score_cache[key] = self.score_actions(actions)
            return score_cache[key]

        population = [[random.randrange(len(STATES)) for _ in names] for _ in range(POPULATION_SIZE)]
        mutation_probability = MEAN_MUTATION_COUNT / len(names)
        while perf_counter() < deadline:
            children = [
                list(max(random.sample(population, TOURNAMENT_SIZE), key=get_fitness))
                for _ in range(POPULATION_SIZE - ELITE_COUNT)
            ]
            for first, second in zip(children[::2], children[1::2], strict=True):
                tools.cxUniform(first, second, 0.5)
            for child in children:
                tools.mutUniformInt(child, 0, len(STATES) - 1, mutation_probability)
            population = sorted(population, key=get_fitness)[-ELITE_COUNT:] + children
        return max(score_cache.values())

    def _get_engine(self, actions: Actions) -> Any:
        """Return the engine on the network without the arcs into the nodes on which `actions` intervene."""
        intervened = frozenset(name for name in actions if self._mission.actions[name].as_ == "intervention")
        if intervened not in self._engines:
            network = gum.BayesNet(self._network)
            for name in intervened:
                for parent in network.parents(name):
                    network.eraseArc(parent, network.idFromName(name))
                network.cpt(name).fillWith(1).normalize()
            engine = gum.LazyPropagation(network)
            engine.setNumberOfThreads(1)  # More are slower on networks of this size.
            engine.setTargets({predicate.node for predicate in (*self._mission.goals, *self._mission.constraints)})
            self._mutilated_networks.append(network)
            self._engines[intervened] = engine
        return self._engines[intervened]
