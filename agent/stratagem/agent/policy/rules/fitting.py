"""Finds a short decision list for a mission, and estimates its value on new episodes.

Several chains of local search start from imitations of the solved policy, or from the empty list. After each round
the worse half is dropped, as in successive halving, and the races get more episodes.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from math import ceil, log
from time import thread_time

import numpy as np

from stratagem.agent.errors import InvalidInput
from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.lookahead.value_learning.vectors import LANE_COUNT
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.model.lowering.plan_window import compile_for_plan
from stratagem.agent.model.schema.mission import Mission
from stratagem.agent.model.schema.size_limits import MAX_HORIZON
from stratagem.agent.policy.interface import SolveTask
from stratagem.agent.policy.loading import LoadedPolicy
from stratagem.agent.policy.rules.demonstrations import DemonstrationRecorder
from stratagem.agent.policy.rules.imitation import RuleImitator
from stratagem.agent.policy.rules.language import Rules
from stratagem.agent.policy.rules.messages import DecisionList, DecisionListValue
from stratagem.agent.policy.rules.mutation import RuleMutator
from stratagem.agent.policy.rules.printing import describe_rule
from stratagem.agent.policy.rules.search import RuleSearch
from stratagem.agent.policy.rules.simulator import RULES_PATH, RuleSimulator, require_circuit
from stratagem.agent.policy.rules.vocabulary import Vocabulary
from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import raise_if_cancelled

_CHAIN_COUNT = 4
# Fractions of the budget that remains at each point.
_SEARCH_FRACTION = 0.9  # The rest is for the final evaluation.
_RECORDING_FRACTION = 0.25
_IMITATION_FRACTION = 0.05
_ROUND_FRACTIONS = {4: 0.25, 2: 0.3, 1: 0.88}  # By the number of chains. The last leaves time to simplify.

_FULL_RACES_PER_ROUND = 50  # Sets the size of a race's last tier.
_MIN_RACE_BATCH_COUNT = 4
_MAX_RACE_BATCH_COUNT = 512
_MIN_IMITATION_SECONDS = 1.0  # With less time, too few decisions could be recorded.
_MIN_MEASURED_SECONDS = 1e-5
_MIN_EVALUATION_COUNT = 500  # Under an evaluation limit.
_BATCHES_PER_SAMPLE = 2  # In the final evaluation, for each sample of the parameters.
_MIN_SAMPLE_COUNT = 4
_MAX_SAMPLE_COUNT = 512
_OMITTED_DISCOUNT = 1e-4  # An ongoing mission is evaluated until its discount factor is below this.

_WARMUP_MISSION = {"actions": {"act": {}}, "goals": [{"node": "act"}]}

_SEMANTICS = (
    "At each step all rules apply in order. Each starts its action unless that has already been started or the limits "
    "or `legal` forbid it. Other actions stay idle, unless the mission requires them."
)
_BELIEF_PATTERN = re.compile(r"\b(P\(|E\[)")
_BELIEF_SEMANTICS = " P and E come from a filter that keeps a separate distribution for each node."


@cache
def load_rule_kernel() -> None:
    """Load the kernel from the cache or compile it, so that no time limit pays for that."""
    model = compile_mission(Mission.parse(_WARMUP_MISSION))
    simulator = RuleSimulator(model, _create_vocabulary(model), np.random.default_rng(0))
    simulator.sample_returns(simulator.compile_rules(()), range(1))


def validate_rule_support(model: CompiledMission) -> None:
    """Raise `InvalidInput` if decision lists cannot be simulated on `model`, or would not be safe to follow."""
    _create_vocabulary(model)


def _create_vocabulary(model: CompiledMission) -> Vocabulary:
    late_names = [
        name for name in model.mission.observed if model.nodes[model.chance_nodes[name]].observability != "before"
    ]
    feature = None
    if model.objective.constraints:
        feature = "`constraints`"
    elif model.evidence_actions:
        feature = "`as: evidence`"
    elif late_names:
        feature = f"`observed` for {late_names[0]}, which is not `seen: before`"
    if feature:
        raise InvalidInput(f"a decision list does not support {feature}; solve this mission without rules", RULES_PATH)
    vocabulary = Vocabulary(model, require_circuit(model))
    RuleSimulator(model, vocabulary, np.random.default_rng(0))
    return vocabulary


def fit_decision_list(
    task: SolveTask, max_rule_count: int, budget: ComputeBudget, teacher: LoadedPolicy | None = None
) -> DecisionList:
    """Return the best list of at most `max_rule_count` rules that is found within `budget`, with its value.

    Args:
        task: The mission, the cores and the random generator.
        max_rule_count: The greatest number of rules.
        budget: For the search and the evaluation. Its evaluations are batches of episodes.
        teacher: A policy for the mission, whose decisions give the search some of its starting points.

    Raises:
        InvalidInput: See `validate_rule_support`.
    """
    vocabulary = _create_vocabulary(task.model)
    evaluation_simulator, step_count = _create_evaluation_simulator(task.model, vocabulary, task.rng)
    max_evaluations = max(budget.get_remaining_evaluations(), _MIN_EVALUATION_COUNT)
    budget = budget.create_stage_budget(budget.get_remaining_seconds(), max_evaluations)
    rules: Rules = ()
    if vocabulary.actions:
        rules = _RuleFitter(task, vocabulary, max_rule_count).find_rules(
            teacher, budget.create_sub_budget(_SEARCH_FRACTION)
        )
    raise_if_cancelled()
    value, episode_count = _estimate_value(evaluation_simulator, rules, ceil(step_count / task.model.horizon), budget)
    described_rules = list(map(describe_rule, rules))
    reads_belief = any(_BELIEF_PATTERN.search(rule.text) for rule in described_rules)
    return DecisionList(
        rules=described_rules,
        otherwise=_SEMANTICS + _BELIEF_SEMANTICS * reads_belief,
        value=value,
        episodes=episode_count,
        steps=step_count if task.model.mission.is_ongoing else None,
    )


def _create_evaluation_simulator(
    model: CompiledMission, vocabulary: Vocabulary, rng: np.random.Generator
) -> tuple[RuleSimulator, int]:
    """Return the simulator of the reported value, and its number of steps: as many as matter and fit the limits."""
    mission = model.mission
    step_count = min(ceil(log(_OMITTED_DISCOUNT) / log(mission.discount)), MAX_HORIZON) if mission.is_ongoing else 0
    while step_count > model.horizon:
        with suppress(InvalidInput):
            return RuleSimulator(compile_for_plan(mission, step_count), vocabulary, rng), step_count
        step_count //= 2
    return RuleSimulator(model, vocabulary, rng), model.horizon


def _estimate_value(
    simulator: RuleSimulator, rules: Rules, evaluations_per_batch: int, budget: ComputeBudget
) -> tuple[DecisionListValue, int]:
    """Return the value of `rules` on new episodes, with a cluster-robust error, and the number of episodes."""
    program = simulator.compile_rules(rules)
    lane_means: list[Floats] = []
    while len(lane_means) < _MIN_SAMPLE_COUNT or (len(lane_means) < _MAX_SAMPLE_COUNT and not budget.is_exhausted):
        simulator.renew_scenarios()
        lane_means.append(simulator.sample_returns(program, range(_BATCHES_PER_SAMPLE)).mean(axis=0))
        budget.record_evaluations(_BATCHES_PER_SAMPLE * evaluations_per_batch)
    (value,) = PairedDifference.from_samples(np.concatenate(lane_means)[None]).split_alternatives()
    return DecisionListValue(mean=value.mean, stderr=value.stderr), len(lane_means) * _BATCHES_PER_SAMPLE * LANE_COUNT


class _RuleFitter:
    """Runs the chains of one search."""

    def __init__(self, task: SolveTask, vocabulary: Vocabulary, max_rule_count: int) -> None:
        self._task = task
        self._vocabulary = vocabulary
        self._max_rule_count = max_rule_count
        self._simulator = RuleSimulator(task.model, vocabulary, task.rng)
        start_time = thread_time()
        self._simulator.sample_returns(self._simulator.compile_rules(()), range(_MIN_RACE_BATCH_COUNT))
        self._batch_seconds = max(thread_time() - start_time, _MIN_MEASURED_SECONDS) / _MIN_RACE_BATCH_COUNT

    def find_rules(self, teacher: LoadedPolicy | None, budget: ComputeBudget) -> Rules:
        """Return the incumbent of the last remaining chain."""
        imitations = self._imitate_policy(teacher, budget) if teacher else []
        first_lists = imitations + [()] * (_CHAIN_COUNT - len(imitations))
        chains = list(map(self._create_chain, first_lists, self._task.rng.spawn(_CHAIN_COUNT), strict=True))
        while True:
            batch_count = self._run_round(chains, budget.create_sub_budget(_ROUND_FRACTIONS[len(chains)]))
            if len(chains) == 1:
                break
            chains = self._rank_chains(chains, batch_count, budget)[: len(chains) // 2]
        chains[0].simplify_rules(batch_count, budget)
        return chains[0].rules

    def _imitate_policy(self, teacher: LoadedPolicy, budget: ComputeBudget) -> list[Rules]:
        """Return a specific and a general imitation; none if all actions are integers, or time is short."""
        is_short = budget.get_remaining_seconds() < _MIN_IMITATION_SECONDS
        if is_short or all(action.amounts for action in self._vocabulary.actions):
            return []
        recorder = DemonstrationRecorder(teacher, self._vocabulary, self._task.rng)
        demonstrations = recorder.record_decisions(budget.create_sub_budget(_RECORDING_FRACTION))
        imitators = (RuleImitator(self._vocabulary, demonstrations, is_general=flag) for flag in (False, True))
        return [
            item.fit_rules(self._max_rule_count, budget.create_sub_budget(_IMITATION_FRACTION)) for item in imitators
        ]

    def _create_chain(self, rules: Rules, rng: np.random.Generator) -> RuleSearch:
        simulator = RuleSimulator(self._task.model, self._vocabulary, rng)
        return RuleSearch(simulator, RuleMutator(self._vocabulary, self._max_rule_count, rng), rules)

    def _run_round(self, chains: list[RuleSearch], budget: ComputeBudget) -> int:
        """Improve all `chains` within `budget`, and return the number of batches in a full race."""
        thread_count = min(self._task.thread_count, len(chains))
        seconds = budget.get_remaining_seconds() / ceil(len(chains) / thread_count)
        max_evaluations = budget.get_remaining_evaluations() / len(chains)
        affordable_count = min(seconds / self._batch_seconds, max_evaluations)
        batch_count = int(
            np.clip(affordable_count / _FULL_RACES_PER_ROUND, _MIN_RACE_BATCH_COUNT, _MAX_RACE_BATCH_COUNT)
        )

        def improve_chain(chain: RuleSearch) -> int:
            chain_budget = budget.create_stage_budget(seconds, max_evaluations)
            chain.improve_rules(batch_count, chain_budget)
            return chain_budget.evaluation_count

        with ThreadPoolExecutor(thread_count) as pool:
            budget.record_evaluations(sum(pool.map(improve_chain, chains)))
        return batch_count

    def _rank_chains(self, chains: list[RuleSearch], batch_count: int, budget: ComputeBudget) -> list[RuleSearch]:
        """Return `chains` in decreasing order of their incumbents' mean return on common new scenarios."""
        simulator = self._simulator
        simulator.renew_scenarios()
        budget.record_evaluations(len(chains) * batch_count)
        return sorted(
            chains,
            key=lambda chain: (
                -simulator.sample_returns(simulator.compile_rules(chain.rules), range(batch_count)).mean()
            ),
        )
