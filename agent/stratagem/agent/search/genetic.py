"""The genetic algorithm of Tu et al., on DEAP.

An individual is a plan's vector of integer genes. Each generation keeps two elites, selects parents by normalized
geometric ranking (the paper's equation 7), and varies them by one-point crossover and uniform mutation. Offspring are
repaired to feasibility, and scored in one batch.

DEAP's operators draw from the global `random` module. Each generation therefore seeds that module from the search's
generator, under a lock, and restores its state afterwards.
"""

import math
import random
from array import array
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import override

import numpy as np
from deap import algorithms, base, tools

from stratagem.agent.inference.fidelity import MEAN_SAMPLE_COUNT, Fidelity
from stratagem.agent.requests import Genetics
from stratagem.agent.runtime.arrays import States
from stratagem.agent.search.algorithm import InitialPlans, SearchAlgorithm
from stratagem.agent.search.problem import CLEANUP_END_FRACTION, SEARCH_END_FRACTION, SearchProblem
from stratagem.agent.search.redundant_actions import remove_redundant_actions
from stratagem.agent.search.scoring.fidelity import choose_heuristic_fidelity
from stratagem.agent.search.scoring.session import ScoringSession

_FIRST_PASS_END_FRACTION = 0.3  # Of the budget.
_SELECTION_PRESSURE = 4.0  # The expected number of times that the best individual is selected in a generation.
_MAX_BEST_SELECTION_PROBABILITY = 0.5
_CROSSOVER_PROBABILITY = 0.6
_MUTATIONS_PER_INDIVIDUAL = 2.0  # The expected number of genes that are sampled again.
_MAX_MUTATION_PROBABILITY = 0.5
_ELITE_COUNT = 2
_MIN_INITIAL_DENSITY = 0.05  # The fraction of random genes in the sparsest initial individual.
_MIN_IMPROVEMENT = 1e-9
_MAX_CACHED_FITNESS_COUNT = 1_000_000
_MAX_STALLED_RESTARTS = 8

_WORST_FITNESS_VALUES = (math.inf, -math.inf, 0.0, 0.0)  # Of an infeasible or unscored plan.

# DEAP compares this attribute of the individuals. Tuples compare like their `Fitness`, without its Python methods.
_FITNESS_ATTRIBUTE = "fitness.wvalues"

_random_module_lock = Lock()


class PlanFitness(base.Fitness):  # type: ignore[misc]
    """A fitness whose values are compared in this order: constraint violation, score, cost, number of actions."""

    weights = (-1.0, 1.0, -1.0, -1.0)

    def improves_on(self, other: PlanFitness) -> bool:
        """Return whether this has a clearly lower violation than `other`, or no higher and a clearly better score."""
        violation, score, _, _ = self.values
        other_violation, other_score, _, _ = other.values
        if violation < other_violation - _MIN_IMPROVEMENT:
            return True
        return bool(violation <= other_violation and score > other_score + _MIN_IMPROVEMENT)


class Individual(array[int]):
    """A plan [gene] of 16-bit integers, with a fitness. Construct it with `create_individual`."""

    fitness: PlanFitness


def create_individual(genes: bytes | Individual) -> Individual:
    """Return an individual with a copy of `genes` and no fitness values."""
    individual = Individual("h", genes)
    individual.fitness = PlanFitness()
    return individual


def select_by_geometric_ranking(
    population: Sequence[Individual], count: int, best_probability: float, rng: np.random.Generator
) -> list[Individual]:
    """Select `count` individuals, the one of rank r (from 0) with probability proportional to q (1 - q)^r.

    This runs as tournament selection. In a population of N, a tournament whose size is Poisson with mean -N ln(1 - q)
    has no aspirant among the best r with probability (1 - q)^r. Excluding the empty tournaments normalizes that.

    Args:
        population: Individuals with fitness values, in any order.
        count: The number of selections, with replacement.
        best_probability: The parameter q.
        rng: The source of the tournament sizes. The aspirants come from the `random` module.
    """
    mean_size = -len(population) * math.log1p(-best_probability)
    sizes: list[int] = []
    while len(sizes) < count:
        sizes += [size for size in rng.poisson(mean_size, count).tolist() if size > 0]
    return [tools.selTournament(population, 1, size, _FITNESS_ATTRIBUTE)[0] for size in sizes[:count]]


def mutate_genes(individual: Individual, option_counts: Sequence[int], probability: float) -> tuple[Individual]:
    """Replace each gene, with the given probability, by a uniform sample from `range(option_counts[gene])`.

    It has the distribution of DEAP's `mutUniformInt`, which would draw a random number for each of thousands of genes.
    This function samples the geometric gaps between the mutations instead.
    """
    log_survival = math.log1p(-probability)
    gene = -1
    while True:
        gene += 1 + int(math.log1p(-random.random()) / log_survival)
        if gene >= len(individual):
            return (individual,)
        individual[gene] = random.randrange(option_counts[gene])


@contextmanager
def _seed_random_module(rng: np.random.Generator) -> Iterator[None]:
    """Seed the `random` module from `rng` for the duration of the block, and exclude the other searches."""
    with _random_module_lock:
        previous_state = random.getstate()
        random.seed(int(rng.integers(2**63)))
        try:
            yield
        finally:
            random.setstate(previous_state)


class GeneticSearch(SearchAlgorithm):
    """Evolves plans in two passes: a cheap one at the parameters' means, whose best plans seed one on true scores."""

    def __init__(self, problem: SearchProblem, initial_plans: InitialPlans) -> None:
        self._problem = problem
        self._requested_plans = initial_plans.requested
        self._options = problem.settings.genetics or Genetics()
        self._session: ScoringSession | None = None

    @property
    @override
    def session(self) -> ScoringSession | None:
        return self._session

    @property
    @override
    def incumbent(self) -> States | None:
        return self._session.incumbent if self._session else None

    @property
    @override
    def is_complete(self) -> bool:
        return False

    @property
    @override
    def relaxation(self) -> None:
        return None

    @override
    def run(self) -> Iterator[None]:
        problem = self._problem
        fidelity = choose_heuristic_fidelity(problem)
        first_pass: ScoringSession | None = None
        elite_plans = self._requested_plans[:0]
        if fidelity.method == "sampled" or problem.engine.pruned.distributions:
            mean_fidelity = Fidelity("exact" if fidelity.method == "exact" else "factored", MEAN_SAMPLE_COUNT)
            first_pass = ScoringSession(problem, mean_fidelity, _FIRST_PASS_END_FRACTION)
            yield from self._run_pass(first_pass, elite_plans)
            if not first_pass.archive.is_empty:
                elite_plans = first_pass.archive.select_best(self._options.population // 2).plans

        session = ScoringSession(problem, fidelity, SEARCH_END_FRACTION)
        if first_pass and first_pass.scorer.has_seen_success and len(elite_plans):
            best_scores = session.scorer.score_plans(problem.space.decode_plans(elite_plans[:1]))
            if session.is_success_too_rare(best_scores.mean[0]):
                session = first_pass
                session.extend_until(SEARCH_END_FRACTION)
        yield from self._run_pass(session, elite_plans)

        session.extend_until(CLEANUP_END_FRACTION)
        mean_field_scorer = first_pass.scorer if first_pass and session.fidelity.method == "sampled" else None
        yield from remove_redundant_actions(problem, session, mean_field_scorer)

    def _run_pass(self, session: ScoringSession, elite_plans: States) -> Iterator[None]:
        """Evolve from the caller's plans, `elite_plans` [plan, gene] and the cheapest plan."""
        self._session = session
        seed_plans = np.concatenate((self._requested_plans, elite_plans, self._problem.space.cheapest_plan_batch))
        yield from _Evolution(self._problem, session, self._options).run_with_restarts(seed_plans)


class _Evolution:
    """One pass of the genetic algorithm, under the scores of one session."""

    def __init__(self, problem: SearchProblem, session: ScoringSession, options: Genetics) -> None:
        self._space = problem.space
        self._rng = problem.rng
        self._session = session
        self._options = options
        self._generation_count = 0
        self._fitness_cache: dict[int, PlanFitness] = {}  # By the hash of the genes.
        gene_count = problem.space.gene_count
        self._crossover_probability = _CROSSOVER_PROBABILITY if gene_count > 1 else 0.0

        best_probability = min(_MAX_BEST_SELECTION_PROBABILITY, _SELECTION_PRESSURE / options.population)
        mutation_probability = min(_MAX_MUTATION_PROBABILITY, _MUTATIONS_PER_INDIVIDUAL / gene_count)
        option_counts = problem.space.option_counts
        self._toolbox = base.Toolbox()
        self._toolbox.register("clone", create_individual)
        self._toolbox.register("select", select_by_geometric_ranking, best_probability=best_probability, rng=self._rng)
        self._toolbox.register("mate", tools.cxOnePoint)
        self._toolbox.register("mutate", mutate_genes, option_counts=option_counts, probability=mutation_probability)

    def run_with_restarts(self, seed_plans: States) -> Iterator[None]:
        """Replace each population that stops, until several in a row find no improvement. Yield at each generation."""
        best_fitness = PlanFitness(_WORST_FITNESS_VALUES)
        stalled_count = 0
        while stalled_count < _MAX_STALLED_RESTARTS:
            fitness = yield from self._evolve_population(seed_plans)
            if self._is_over:
                return
            if fitness.improves_on(best_fitness):
                best_fitness = fitness
                stalled_count = 0
            else:
                stalled_count += 1
            # Every second population keeps the incumbent. The others are free to find another local optimum.
            incumbent = self._session.incumbent
            seed_plans = incumbent[None] if incumbent is not None and stalled_count % 2 == 0 else seed_plans[:0]

    @property
    def _is_over(self) -> bool:
        return self._generation_count >= self._options.generations or self._session.is_over

    def _evolve_population(self, seed_plans: States) -> Generator[None, None, PlanFitness]:
        """Evolve one population, and return its best fitness.

        The paper's three rules stop it: the limit on generations, too many without improvement, or convergence.
        """
        size = self._options.population
        initial_plans = np.concatenate((seed_plans[:size], self._sample_plans(size)))[:size]
        population = [create_individual(plan.tobytes()) for plan in initial_plans]
        self._evaluate_individuals(population)
        population = tools.selBest(population, size, _FITNESS_ATTRIBUTE)
        best_fitness: PlanFitness = population[0].fitness
        stalled_count = 0
        yield
        while not self._is_over and stalled_count < self._options.patience:
            # Convergence counts only after a stalled generation, since all initial plans may score 0.
            if stalled_count and not population[0].fitness.improves_on(population[-1].fitness):
                break
            with _seed_random_module(self._rng):
                parents = self._toolbox.select(population, size - _ELITE_COUNT)
                offspring = algorithms.varAnd(parents, self._toolbox, cxpb=self._crossover_probability, mutpb=1.0)
            self._evaluate_individuals(offspring)
            population = tools.selBest(population[:_ELITE_COUNT] + offspring, size, _FITNESS_ATTRIBUTE)
            if population[0].fitness.improves_on(best_fitness):
                best_fitness = population[0].fitness
                stalled_count = 0
            else:
                stalled_count += 1
            self._generation_count += 1
            yield
        return best_fitness

    def _sample_plans(self, count: int) -> States:
        """Return random plans [plan, gene] from dense to almost idle, since a mission may reward either."""
        plans = self._space.sample_uniform_plans(count, self._rng)
        densities = np.geomspace(1, _MIN_INITIAL_DENSITY, count)
        plans[self._rng.random(plans.shape) > densities[:, None]] = 0
        return plans

    def _evaluate_individuals(self, individuals: list[Individual]) -> None:
        """Repair `individuals` in place and set their fitness, scoring the new plans in one batch.

        Equal individuals share one fitness object. That is safe because variation changes only clones.
        """
        plans = np.frombuffer(bytearray().join(individuals), np.int16).reshape(len(individuals), -1)
        is_feasible = self._space.repair_plans(plans, self._rng).tolist()
        repaired_genes = [plan.tobytes() for plan in plans]
        cache = self._fitness_cache
        if len(cache) > _MAX_CACHED_FITNESS_COUNT:
            cache.clear()
        keys = list(map(hash, repaired_genes))
        new_indices = {key: index for index, key in enumerate(keys) if is_feasible[index] and key not in cache}
        if new_indices:
            scores = self._session.score_plans(plans[list(new_indices.values())]).scores
            columns = (
                scores.violation.tolist(),
                scores.score.tolist(),
                scores.cost.tolist(),
                scores.action_count.tolist(),
            )
            # The session scores only a prefix of the plans if its budget runs out.
            cache.update(zip(new_indices, map(PlanFitness, zip(*columns, strict=True)), strict=False))
        worst_fitness = PlanFitness(_WORST_FITNESS_VALUES)
        for individual, genes, key in zip(individuals, repaired_genes, keys, strict=True):
            individual[:] = array("h", genes)
            individual.fitness = cache.get(key, worst_fitness)
