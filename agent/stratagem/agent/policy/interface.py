"""What a solution method implements: offline optimization, its part of a policy file, and the decisions of a run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from stratagem.agent.errors import FieldPath
from stratagem.agent.execution.planners.interface import PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.requests import Settings
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cpu import count_cpus
from stratagem.agent.validation import ValidatedModel

PARAMETERS_PATH: FieldPath = ("policy_file", "parameters")
"""The field path of a method's data, for its errors."""

type ProgressCallback = Callable[[float | None, float | None], None]
"""Takes an estimate of the incumbent policy's value, and an upper bound on the optimum. Either may be unknown."""


@dataclass(frozen=True)
class SolveTask:
    """The problem of one `solve`.

    Attributes:
        model: The mission. For an ongoing one, it is the window of step 1.
        settings: The request's settings.
        rng: The only source of randomness that a method may use.
        report_progress: It may be called at any rate, from the thread that called the method.
    """

    model: CompiledMission
    settings: Settings
    rng: np.random.Generator
    report_progress: ProgressCallback

    @property
    def thread_count(self) -> int:
        """The number of threads that a method should use."""
        return min(self.settings.cores or count_cpus(), count_cpus())


class MethodResult(NamedTuple):
    """A policy with its value, which is the mission's expected objective from step 1 if a run always follows it.

    Attributes:
        policy: The policy.
        mean: Its value: exact, or from episodes that were not used to optimize it.
        stderr: The standard error of `mean`.
        upper_bound: A value that no policy exceeds, if one is known.
        episode_count: The number of those episodes, or 0 if `mean` was not simulated.
        step_count: For an ongoing mission, the number of steps that `mean` covers, or None if it covers all.
        violated: The field paths of the limits and constraints that the policy violates.
    """

    policy: SavedPolicy
    mean: float
    stderr: float = 0.0
    upper_bound: float | None = None
    episode_count: int = 0
    step_count: int | None = None
    violated: Sequence[str] = ()


class SavedPolicy(ABC):
    """An immutable policy for one mission. Runs on several threads share an instance.

    Attributes:
        method: The name of the method in results and in policy files. It must never change.
        is_bayes_adaptive: Whether the policy accounts for what a run learns about the parameters. Otherwise a run plans
            online once their posterior is far from the prior.
    """

    method: ClassVar[str]
    is_bayes_adaptive: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def optimize_policy(cls, task: SolveTask, previous: Self | None, budget: ComputeBudget) -> MethodResult | None:
        """Optimize a policy and evaluate it, both within `budget`.

        Args:
            task: The problem.
            previous: A policy to continue from. The result must not be worse, and must not be None.
            budget: It may be untimed. If it is tiny or is stopped, the method returns what it has.

        Returns:
            None, as early as possible, if the method does not suit the mission or cannot fit `budget`.
        """

    @classmethod
    @abstractmethod
    def parse(cls, model: CompiledMission, parameters: object) -> Self:
        """Return the policy for `model` whose `serialize_parameters` gave `parameters`, which is untrusted JSON data.

        Raises:
            InvalidInput: A name, index, shape or number is invalid. Its field path starts with `PARAMETERS_PATH`.
        """

    @abstractmethod
    def serialize_parameters(self) -> ValidatedModel:
        """Return the policy as data that identifies nodes, states and actions by their names."""

    @property
    @abstractmethod
    def byte_count(self) -> int:
        """The approximate memory use."""

    @property
    def initial_plan(self) -> States | None:
        """The plan matrix [step, action] that a run's first decision starts from, if the policy has one."""
        return None

    def covers_history(self, history: History) -> bool:
        """Return False if the policy is known not to apply after `history`. A run on either engine asks this first."""
        return True

    @abstractmethod
    def create_warm_start(self, model: CompiledMission, step_offset: int) -> WarmStart | None:
        """Return the warm start of a run, in place of the mission's usual precomputation.

        It is called when a run starts or is restored, and whenever the window of an ongoing run has a new model.

        Args:
            model: The policy's mission, or one of its windows.
            step_offset: A step of the run minus its number in `model`.

        Returns:
            None if the usual precomputation is needed.
        """

    @abstractmethod
    def select_action(self, context: DecisionContext) -> PlannerOutput | None:
        """Return the policy's decision or, if there is time, one that is shown to be better.

        The mission has no amendment, and no remaining step has a pin. The current step's choices that may be illegal
        are forbidden. A run on the tabular engine does not call this method, and uses only the warm start.

        Returns:
            None if the policy does not cover the history, so that the run plans online.
        """
