"""pyRDDLGym's simulator as an oracle, in the names of a mission, and with the exact distribution of each fluent.

The distributions come from replaying each cpf once for every combination of outcomes of its `Bernoulli` and `Discrete`
samples. pyRDDLGym ignores `state-action-constraints`, so they are passed to it as further preconditions.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rddlrepository
from ply.yacc import NullLogger
from pyRDDLGym.core.compiler.model import RDDLLiftedModel
from pyRDDLGym.core.debug.exception import RDDLInvalidActionError
from pyRDDLGym.core.parser.parser import RDDLParser
from pyRDDLGym.core.parser.reader import RDDLReader
from pyRDDLGym.core.simulator import RDDLSimulator

ARCHIVE_DIRECTORY = Path(rddlrepository.__file__).parent / "archive"
COMPETITION_DIRECTORY = ARCHIVE_DIRECTORY / "competitions"
DOMAIN_FILE_NAME = "domain.rddl"
_FINITE_COMPETITIONS = "IPPC201[148]"

type States = dict[str, str]  # The state of each ground fluent.
type Distribution = dict[str, float]


def find_competition_instances(domain_filter: Sequence[str], numbers: str) -> dict[str, list[Path]]:
    """Return the instance files of the finite competition domains, by directory, such as `IPPC2011/SysAdmin/MDP`.

    Args:
        domain_filter: Substrings, one of which the directory must contain. Empty selects all domains.
        numbers: Comma-separated instance numbers. Empty selects all instances.
    """
    instances = defaultdict(list)
    for path in sorted(COMPETITION_DIRECTORY.glob(f"{_FINITE_COMPETITIONS}/**/instance*.rddl")):
        # WildlifePreserve has a directory, with its own domain file, for each instance.
        domain = re.sub(r"/p\d+$", "", path.parent.relative_to(COMPETITION_DIRECTORY).as_posix())
        is_selected = not numbers or str(get_instance_number(path)) in numbers.split(",")
        if is_selected and any(part in domain for part in domain_filter or [""]):
            instances[domain].append(path)
    return {domain: sorted(paths, key=get_instance_number) for domain, paths in instances.items()}


def get_instance_number(instance: Path) -> int:
    """Return the number in the name of an instance file."""
    return int(instance.stem.removeprefix("instance"))


class Transition(NamedTuple):
    """The outcome of a step.

    Attributes:
        values: The next-state, intermediate and observation fluents, except the real-valued ones.
        observed: What the agent is told: the next state or, in a POMDP, the observation fluents.
        reward: The undiscounted reward.
        is_terminal: Whether the next state ends the episode.
    """

    values: States
    observed: States
    reward: float
    is_terminal: bool


class _ReplayingSimulator(RDDLSimulator):  # type: ignore[misc]
    """A simulator that can enumerate the outcomes of an expression in place of sampling them."""

    _outcomes: list[int] | None = None  # The outcome of each sample of the current replay; None while sampling.

    def enumerate_outcomes(self, expression: Any, values: dict[str, Any]) -> list[tuple[Any, Any]]:
        """Return pairs of a tensor of results and a tensor of their probabilities, by depth-first search."""
        results = []
        self._pending_outcomes: list[list[int]] = [[]]
        while self._pending_outcomes:
            self._outcomes = self._pending_outcomes.pop()
            self._sample_count = 0
            self._probability: Any = 1.0
            result = self._sample(expression, values)
            results.append((result, np.broadcast_to(self._probability, np.shape(result))))
        self._outcomes = None
        return results

    def _replay_sample(self, outcomes: list[int], probabilities: Any) -> Any:
        """Return the next outcome of the replay for every ground fluent, given `probabilities` [..., outcome]."""
        if self._sample_count == len(outcomes):
            first, *others = np.flatnonzero(probabilities.reshape(-1, probabilities.shape[-1]).any(axis=0)).tolist()
            self._pending_outcomes += [[*outcomes, other] for other in others]
            outcomes.append(first)
        outcome = outcomes[self._sample_count]
        self._sample_count += 1
        self._probability = self._probability * probabilities[..., outcome]
        return np.full(probabilities.shape[:-1], outcome)

    def _sample_bernoulli(self, expr: Any, subs: dict[str, Any]) -> Any:
        if self._outcomes is None:
            return super()._sample_bernoulli(expr, subs)
        probability = 1.0 * np.asarray(self._sample(expr.args[0], subs))
        return self._replay_sample(self._outcomes, np.stack([1 - probability, probability], axis=-1)) == 1

    def _sample_discrete_helper(self, pdf: Any, unnorm: bool, expr: Any) -> Any:
        if self._outcomes is None:
            return super()._sample_discrete_helper(pdf, unnorm, expr)
        return self._replay_sample(self._outcomes, pdf / pdf.sum(axis=-1, keepdims=True))


@cache
def _build_parser() -> Any:
    parser = RDDLParser()
    parser.build(debug=False, write_tables=False, errorlog=NullLogger())
    return parser


class RddlOracle:
    """An episode of an RDDL instance in pyRDDLGym.

    Attributes:
        horizon: The number of steps.
        discount: The discount factor.
    """

    def __init__(self, domain: Path, instance: Path | None, seed: int) -> None:
        syntax_tree = _build_parser().parse(RDDLReader(domain, instance).rddltxt)
        syntax_tree.domain.preconds = [*syntax_tree.domain.preconds, *syntax_tree.domain.constraints]
        syntax_tree.domain.constraints = []
        self._model = RDDLLiftedModel(syntax_tree)
        self._simulator = _ReplayingSimulator(self._model, rng=np.random.default_rng(seed), keep_tensors=True)
        self._simulator.reset()
        self._step_values: dict[str, Any] = {}  # The tensors that the cpfs of the last step could read.
        self.horizon: int = self._model.horizon
        self.discount: float = self._model.discount

    def get_state(self) -> States:
        """Return the current state."""
        return self._read_fluents(self._model.state_fluents, self._simulator.subs)

    def is_legal(self, act: Mapping[str, str]) -> bool:
        """Return whether the non-default actions `act` satisfy `max-nondef-actions` and all preconditions."""
        actions = self._convert_actions(act)
        try:
            self._simulator.check_default_action_count(actions)
        except RDDLInvalidActionError:
            return False
        return bool(self._simulator.check_action_preconditions(actions, silent=True))

    def take_step(self, act: Mapping[str, str]) -> Transition:
        """Execute the non-default actions `act`."""
        previous_state = {name: self._simulator.subs[name] for name in self._model.state_fluents}
        observed, reward, is_terminal = self._simulator.step(self._convert_actions(act))
        self._step_values = self._simulator.subs | previous_state
        values = self._read_fluents(self._list_finite_cpfs(), self._step_values)
        return Transition(values, self._read_fluents(observed, self._simulator.subs), reward, is_terminal)

    def compute_distributions(self) -> dict[str, Distribution]:
        """Return the distribution of each fluent in the last step, given the values of the fluents that it reads."""
        distributions: dict[str, Distribution] = defaultdict(lambda: defaultdict(float))
        for fluent in self._list_finite_cpfs():
            _, expression = self._model.cpfs[fluent]
            for result, probabilities in self._simulator.enumerate_outcomes(expression, self._step_values):
                states = self._read_fluents([fluent], {fluent: result})
                for (name, state), probability in zip(states.items(), probabilities.flat, strict=True):
                    distributions[name][state] += probability
        return distributions

    def _list_finite_cpfs(self) -> list[str]:
        return [fluent for fluent in self._model.cpfs if self._model.variable_ranges[fluent] != "real"]

    def _read_fluents(self, fluents: Iterable[str], tensors: Mapping[str, Any]) -> States:
        states = {}
        for fluent in fluents:
            name = fluent.removesuffix("'")
            range_type = self._model.variable_ranges[fluent]
            labels = ["false", "true"] if range_type == "bool" else self._model.type_to_objects.get(range_type)
            argument_tuples = self._model.ground_types(self._model.variable_params[fluent])
            for arguments, value in zip(argument_tuples, np.ravel(tensors[fluent]).tolist(), strict=True):
                ground_name = f"{name}({','.join(arguments)})" if arguments else name
                states[ground_name] = labels[value] if labels else str(int(value))
        return states

    def _convert_actions(self, act: Mapping[str, str]) -> Any:
        actions: dict[str, Any] = {}
        for name, state in act.items():
            fluent, _, arguments = name.removesuffix(")").partition("(")
            key = self._model.ground_var(fluent, arguments.split(",") if arguments else [])
            match self._model.variable_ranges[fluent]:
                case "bool":
                    actions[key] = state == "true"
                case "int":
                    actions[key] = int(state)
                case _:
                    actions[key] = self._model.object_to_index[state]
        return self._simulator.prepare_actions_for_sim(actions)
