"""Episodes in pyRDDLGym, played by a run of the agent, the no-op policy or a random legal policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from time import perf_counter, process_time

from network_probe import NetworkProbe
from rddl_oracle import RddlOracle, States, Transition
from return_estimation import ReferencePolicy
from stratagem.agent import LocalAgent, Mission, Report, Settings
from stratagem.agent.model.compiled_mission import CompiledMission

_RANDOM_WALK_LENGTH = 32  # Proposals for each action of the random policy.
_REMOVAL_PROBABILITY = 0.25  # That a proposal of the random policy only removes an action.


@dataclass
class EpisodeResult:
    """The outcome of an episode.

    Attributes:
        total_reward: The discounted return.
        step_count: The number of steps that were played.
        illegal_count: The number of steps with an illegal joint action.
        decision_seconds: The wall-clock time of each decision: that of the call to `observe` or, for the first one,
            that which it reports.
        decision_cpu_seconds: The CPU time of each call to `observe`.
        start_seconds: The wall-clock time of `start_run`, with the mission's precomputation and the first decision.
        estimated_return: The low-variance estimate of the policy's value (see `return_estimation`), if requested.
    """

    total_reward: float = 0
    step_count: int = 0
    illegal_count: int = 0
    decision_seconds: list[float] = field(default_factory=list)
    decision_cpu_seconds: list[float] = field(default_factory=list)
    start_seconds: float = 0
    estimated_return: float | None = None

    def play_step(self, oracle: RddlOracle, act: States) -> Transition:
        """Execute `act` in `oracle`, and add the step to this result."""
        self.illegal_count += not oracle.is_legal(act)
        transition = oracle.take_step(act)
        self.total_reward += oracle.discount**self.step_count * transition.reward
        self.step_count += 1
        return transition

    @contextmanager
    def measure_decision(self) -> Iterator[None]:
        """Add the duration of the context to this result."""
        start_time = perf_counter()
        start_cpu_time = process_time()
        yield
        self.decision_seconds.append(round(perf_counter() - start_time, 5))
        self.decision_cpu_seconds.append(round(process_time() - start_cpu_time, 5))


def play_episode(
    agent: LocalAgent,
    mission: Mission,
    oracle: RddlOracle,
    settings: Settings,
    policy_file: Path | None = None,
    reference: ReferencePolicy | None = None,
) -> EpisodeResult:
    """Execute the decisions of a run in `oracle`, and report its observations, until the run is over."""
    start_time = perf_counter()
    run = agent.start_run(mission, settings, policy_file=policy_file)
    decision = run.decision
    result = EpisodeResult(decision_seconds=[decision.seconds], start_seconds=perf_counter() - start_time)
    reports = []
    while decision.step is not None:
        transition = result.play_step(oracle, decision.act)
        report = Report(step=decision.step, observed=transition.observed, done=decision.act)
        reports.append(report)
        with result.measure_decision():
            decision = agent.observe(run.id, report)
    agent.delete_run(run.id)
    if reference:
        result.estimated_return = reference.estimate_return(reports, settings.seed)
    return result


def play_noop_episode(oracle: RddlOracle) -> EpisodeResult:
    """Execute no action in any step, even where a precondition forbids that."""
    result = EpisodeResult()
    for _ in range(oracle.horizon):
        if result.play_step(oracle, {}).is_terminal:
            break
    return result


def play_random_episode(model: CompiledMission, oracle: RddlOracle, seed: int) -> EpisodeResult:
    """Execute, in each step, the end of a random walk over the joint actions that `oracle` accepts.

    The walk starts from the mission's default legal action, since rejection sampling rarely finds a legal one.
    """
    rng = Random(seed)
    probe = NetworkProbe(model)
    result = EpisodeResult()
    for _ in range(oracle.horizon):
        probe.set_step({}, {})
        act = probe.get_executed_actions()
        for _ in range(_RANDOM_WALK_LENGTH):
            is_removal = rng.random() < _REMOVAL_PROBABILITY
            proposal = _remove_random_action(act, rng) if is_removal else propose_joint_action(model, act, rng)
            if oracle.is_legal(proposal):
                act = proposal
        transition = result.play_step(oracle, act)
        if transition.is_terminal:
            break
        probe.set_step(act, {name: state for name, state in transition.values.items() if name in model.chance_nodes})
        probe.advance_step()
    return result


def propose_joint_action(model: CompiledMission, act: States, rng: Random) -> States:
    """Return `act` with a random action added, and at most one removed."""
    node = model.nodes[rng.randrange(len(model.actions.specs))]
    return _remove_random_action(act, rng) | {node.name: rng.choice(node.states[1:])}


def _remove_random_action(act: States, rng: Random) -> States:
    """Return `act` without one of its actions, or unchanged, each with the same probability."""
    removed_name = rng.choice([*act, None])
    return {name: state for name, state in act.items() if name != removed_name}
