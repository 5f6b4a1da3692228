"""Monte Carlo evaluation of a policy over simulated episodes, with paired comparisons against baseline policies.

All policies meet the same worlds (common random numbers), so their differences have smaller errors than their means.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import not_
from statistics import NormalDist, fmean, median, stdev
from time import perf_counter
from typing import get_args

from pydantic import Field

from stratagem.agent import Agent, InvalidInput, LocalAgent, Mission, Settings
from stratagem.agent.errors import format_unknown_name
from stratagem.agent.execution.ongoing.truncation import bound_omitted_return
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.policy.file_format import POLICY_FILE_PATH, PolicyFileArgument, read_policy_file
from stratagem.agent.requests import PlanStepList
from stratagem.agent.responses import ResponseModel
from stratagem.agent.runtime.cpu import count_cpus
from stratagem.simulations.episodes import Episode, Experiment, SimulatedPolicy
from stratagem.simulations.ongoing import compute_default_step_count, repeat_plan
from stratagem.simulations.parallel import run_in_processes, run_on_cluster

# Worker processes take seconds to start, so they are used only if enough work remains.
_MAX_SERIAL_EPISODE_SECONDS = 10.0  # If one episode may take longer, they start at once.
_MIN_MEASUREMENT_SECONDS = 1.0  # Otherwise the remaining time is extrapolated from at least this much.
_MAX_SERIAL_REMAINING_SECONDS = 4.0

_MAX_STEP_COUNT = 1_000_000  # An episode keeps the report of each step.

_CONFIDENCE_LEVEL = 0.95
_EXACT_T_QUANTILES = {1: 12.706, 2: 4.303}  # At that level, by degrees of freedom.


class DecisionTiming(ResponseModel):
    """The computation time of one decision, in seconds.

    Attributes:
        median: The median over all decisions.
        max: The maximum.
    """

    median: float
    max: float


class PolicyComparison(ResponseModel):
    """A baseline policy, simulated in the same worlds. The errors are None for a single episode.

    Attributes:
        policy: The baseline's name.
        mean: Its mean payoff.
        stderr: The standard error of `mean`.
        lead: The advantage of the evaluated policy: the mean paired difference of the payoffs.
        lead_stderr: The standard error of `lead`.
        lead_interval: The 95% confidence interval of `lead`, as its two limits.
    """

    policy: str
    mean: float
    stderr: float | None
    lead: float
    lead_stderr: float | None
    lead_interval: list[float] | None


def _is_none(value: object) -> bool:
    return value is None


class Simulation(ResponseModel):
    """The result of `simulate`.

    Attributes:
        episodes: The number of episodes.
        policy: The evaluated policy.
        mean: Its mean payoff.
        stderr: The standard error of `mean`, or None for a single episode.
        rewards: The mean discounted total of each of the mission's `rewards`, which is its share of `mean`.
        rewards_stderr: The standard error of each of `rewards`; empty for a single episode.
        steps: For an ongoing mission, the number of steps of an episode.
        truncation_bounds: For an ongoing mission, a lower and an upper bound on the discounted value that `mean` omits
            after `steps`, provided that later steps can earn only what those of the first window can.
        mean_per_step: For an ongoing mission, the mean over the episodes of the undiscounted reward per step.
        mean_per_step_stderr: Its standard error; None for a single episode.
        decision_seconds: The computation time of its decisions.
        against: The comparison with each baseline policy.
    """

    episodes: int
    policy: str
    mean: float
    stderr: float | None
    rewards: dict[str, float] = Field({}, exclude_if=not_)
    rewards_stderr: dict[str, float] = Field({}, exclude_if=not_)
    steps: int | None = Field(None, exclude_if=_is_none)
    truncation_bounds: list[float] = Field([], exclude_if=not_)
    mean_per_step: float | None = Field(None, exclude_if=_is_none)
    mean_per_step_stderr: float | None = Field(None, exclude_if=_is_none)
    decision_seconds: DecisionTiming
    against: list[PolicyComparison] = Field([], exclude_if=not_)


def simulate(
    agent: Agent,
    mission: Mission,
    episodes: int = 100,
    policy: SimulatedPolicy = "replan",
    settings: Settings | None = None,
    *,
    against: Sequence[SimulatedPolicy] = (),
    world: Mission | None = None,
    lost_orders: float = 0.0,
    on_episode: Callable[[int, Episode], None] | None = None,
    cluster: str | None = None,
    steps: int | None = None,
    policy_file: PolicyFileArgument = None,
) -> Simulation:
    """Estimate the expected payoff of a policy by simulation.

    Args:
        agent: A local or remote agent.
        mission: The agent's model.
        episodes: The number of episodes.
        policy: "replan" or "open-loop-feedback" for a run, "fixed" for the best open-loop plan, or "idle" for no
            actions.
        settings: The settings of each decision. Their seed also determines the worlds.
        against: Baseline policies to simulate in the same worlds.
        world: The true model, which determines the outcomes, the observations and the payoff; by default `mission`.
        lost_orders: The action failure probability: that a recommended action is not executed.
        on_episode: Called with the index and the result of each episode of `policy`, in order.
        cluster: The address of a Dask scheduler whose workers run the episodes.
        steps: The length of an episode of an ongoing mission; by default until the discount factor is below 1%, and at
            most 10,000.
        policy_file: A policy that the runs of "replan" start from, as in `Agent.start_run`.

    Raises:
        InvalidInput: An argument is out of range, or `world` is incompatible with `mission`.
        Unavailable: The cluster failed.
    """
    settings = settings or Settings()
    _validate_arguments(episodes, policy, against, lost_orders)
    if cluster:
        _validate_cluster_use(agent, settings)
    _validate_true_mission(mission, world or mission)
    step_count = _resolve_step_count(world or mission, steps)
    policy_content = read_policy_file(policy_file)
    if policy_content and "replan" not in (policy, *against):
        raise InvalidInput(f"needs the policy replan, got {policy}; omit one of them", POLICY_FILE_PATH)

    decision_seconds = []
    plan_by_policy: dict[SimulatedPolicy, PlanStepList | None] = dict.fromkeys([policy, *against])
    if "idle" in plan_by_policy:
        plan_by_policy["idle"] = [{}] * step_count
    if "fixed" in plan_by_policy:
        plan = agent.plan(mission, settings)
        plan_by_policy["fixed"] = repeat_plan(mission, plan.steps, step_count) if mission.is_ongoing else plan.steps
        if policy == "fixed":
            decision_seconds.append(plan.seconds)

    experiment = Experiment(
        mission, world or mission, settings, lost_orders, plan_by_policy, step_count, policy_content
    )
    if cluster:
        results = run_on_cluster(experiment, range(episodes), cluster)
    else:
        results = _run_locally(agent, experiment, episodes)
    payoff_rows = []  # [episode, policy]
    summaries = []  # The episodes of `policy`, without their logs.
    for index, policy_episodes in enumerate(results):
        summaries.append(policy_episodes[0]._replace(reports=[], decision_seconds=[], decisions=[]))
        payoff_rows.append([episode.payoff for episode in policy_episodes])
        decision_seconds += policy_episodes[0].decision_seconds
        if on_episode:
            on_episode(index, policy_episodes[0])

    payoffs_by_policy = dict(zip(plan_by_policy, zip(*payoff_rows, strict=True), strict=True))
    payoffs = payoffs_by_policy.pop(policy)
    simulation = Simulation(
        episodes=episodes,
        policy=policy,
        mean=fmean(payoffs),
        stderr=_compute_stderr(payoffs),
        decision_seconds=DecisionTiming(median=median(decision_seconds or [0]), max=max(decision_seconds, default=0)),
        against=[_compare_with_baseline(payoffs, name, baseline) for name, baseline in payoffs_by_policy.items()],
    )
    return _add_reward_statistics(simulation, experiment, summaries)


def _resolve_step_count(mission: Mission, steps: int | None) -> int:
    """Return the length of an episode, given the `steps` of `simulate`, or raise `InvalidInput`."""
    if steps is None:
        return compute_default_step_count(mission) if mission.is_ongoing else mission.step_count
    if not mission.is_ongoing:
        message = f"applies only to an ongoing mission, but the horizon is {mission.horizon}; omit it, or set `horizon`"
        raise InvalidInput(message, ("steps",))
    if not 1 <= steps <= _MAX_STEP_COUNT:
        raise InvalidInput(f"must be from 1 to {_MAX_STEP_COUNT:,}, got {steps}", ("steps",))
    return steps


def _add_reward_statistics(simulation: Simulation, experiment: Experiment, episodes: Sequence[Episode]) -> Simulation:
    """Return `simulation` with the share of each reward in `episodes`, and with the fields of an ongoing mission."""
    totals = {name: [episode.rewards[name] for episode in episodes] for name in episodes[0].rewards}
    fields: dict[str, object] = {"rewards": {name: fmean(values) for name, values in totals.items()}}
    if len(episodes) > 1:
        fields["rewards_stderr"] = {name: _compute_stderr(values) for name, values in totals.items()}
    if experiment.true_mission.is_ongoing:
        mean_rewards = [episode.mean_reward for episode in episodes]
        fields |= {
            "steps": experiment.step_count,
            "truncation_bounds": bound_omitted_return(compile_mission(experiment.true_mission), experiment.step_count),
            "mean_per_step": fmean(mean_rewards),
            "mean_per_step_stderr": _compute_stderr(mean_rewards),
        }
    return simulation.model_copy(update=fields)


def _validate_arguments(
    episode_count: int, policy: SimulatedPolicy, baselines: Sequence[SimulatedPolicy], failure_probability: float
) -> None:
    """Raise `InvalidInput`, with the name of `simulate`'s parameter, if an argument is out of range."""
    if episode_count < 1:
        raise InvalidInput(f"must be at least 1, got {episode_count}", ("episodes",))
    if not 0 <= failure_probability <= 1:
        raise InvalidInput(f"must be a probability from 0 to 1, got {failure_probability}", ("lost_orders",))
    if policy in baselines:
        raise InvalidInput(f"{policy} is the evaluated policy itself; choose another baseline", ("against",))
    known_policies = get_args(SimulatedPolicy)
    unknown_policies = {policy, *baselines}.difference(known_policies)
    if unknown_policies:
        raise InvalidInput(format_unknown_name("policy", min(unknown_policies), known_policies), ("policy",))


def _validate_cluster_use(agent: Agent, settings: Settings) -> None:
    """Raise `InvalidInput` if the cluster's workers, which have their own agents, could not stand in for `agent`."""
    if not isinstance(agent, LocalAgent):
        raise InvalidInput("its workers plan locally; omit either the server or the cluster", ("cluster",))
    if agent.planner is not None:
        raise InvalidInput("its workers use the default planner; omit either the planner or the cluster", ("cluster",))
    if settings.advisor:
        raise InvalidInput("its workers have no advisors; omit either the advisor or the cluster", ("cluster",))


def _validate_true_mission(mission: Mission, true_mission: Mission) -> None:
    """Raise `InvalidInput` unless `true_mission` accepts every action of `mission`, and shows only states it knows."""
    model = compile_mission(mission)
    true_model = compile_mission(true_mission)
    if true_mission.horizon != mission.horizon:
        message = f"must equal the mission's horizon {mission.horizon}, got {true_mission.horizon}"
        raise InvalidInput(message, ("world", "horizon"))
    idle_plan = true_model.actions.make_idle_plan()
    for name, spec in zip(model.actions.names, model.actions.specs, strict=True):
        # An action that sets an effect can choose any of its states. Otherwise state 0 is the no-op.
        active_states = spec.node.states if spec.sets_effect else spec.node.states[1:]
        for state in active_states:
            true_model.actions.parse_executed_actions(idle_plan, 1, {name: state}, ("world", "actions"))
    for name in sorted(model.chance_nodes.keys() & true_model.chance_nodes.keys()):
        node = true_model.nodes[true_model.chance_nodes[name]]
        if node.observability != "never":
            for state in node.states:
                model.parse_observation(name, state, ("world",))


def _run_locally(agent: Agent, experiment: Experiment, episode_count: int) -> Iterator[list[Episode]]:
    """Yield the episodes in order: from `agent` at first, and from worker processes once it pays to start them."""
    max_process_count = _count_usable_processes(agent, experiment)
    budget = experiment.settings.start_budget()
    has_replanning = None in experiment.plan_by_policy.values()
    max_episode_seconds = experiment.step_count * budget.seconds
    is_long = has_replanning and budget.is_timed and max_episode_seconds > _MAX_SERIAL_EPISODE_SECONDS
    start_time = perf_counter()
    for index in range(episode_count):
        process_count = min(max_process_count, episode_count - index)
        if is_long and process_count > 1:
            yield from run_in_processes(experiment, range(index, episode_count), process_count)
            return
        yield experiment.run_policies(agent, index)
        elapsed_seconds = perf_counter() - start_time
        remaining_seconds = elapsed_seconds / (index + 1) * (episode_count - index - 1)
        is_long = elapsed_seconds > _MIN_MEASUREMENT_SECONDS and remaining_seconds > _MAX_SERIAL_REMAINING_SECONDS


def _count_usable_processes(agent: Agent, experiment: Experiment) -> int:
    """Return the number of processes that may run episodes; 1 unless a new `LocalAgent` decides as `agent` does."""
    # Only `agent` has its custom planner, or the advisor for a roster.
    if type(agent) is not LocalAgent or agent.planner is not None or experiment.mission.roster:
        return 1
    return min(experiment.settings.cores or count_cpus(), count_cpus())


def _compute_stderr(values: Sequence[float]) -> float | None:
    """Return the standard error of the mean of `values`, or None if there is only one."""
    return stdev(values) / len(values) ** 0.5 if len(values) > 1 else None


def _compare_with_baseline(
    payoffs: Sequence[float], baseline: str, baseline_payoffs: Sequence[float]
) -> PolicyComparison:
    """Return the paired t-interval for the advantage of `payoffs` over `baseline_payoffs`, both [episode]."""
    differences = [payoff - baseline_payoff for payoff, baseline_payoff in zip(payoffs, baseline_payoffs, strict=True)]
    advantage = fmean(differences)
    stderr = _compute_stderr(differences)
    interval = None
    if stderr is not None:
        half_width = stderr * _compute_t_quantile(len(differences) - 1)
        interval = [advantage - half_width, advantage + half_width]
    return PolicyComparison(
        policy=baseline,
        mean=fmean(baseline_payoffs),
        stderr=_compute_stderr(baseline_payoffs),
        lead=advantage,
        lead_stderr=stderr,
        lead_interval=interval,
    )


def _compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the two-sided quantile of Student's t for `_CONFIDENCE_LEVEL`, without the slow import of SciPy.

    From three degrees of freedom on, the Cornish-Fisher expansion is within 1%.
    """
    if degrees_of_freedom in _EXACT_T_QUANTILES:
        return _EXACT_T_QUANTILES[degrees_of_freedom]
    z = NormalDist().inv_cdf((1 + _CONFIDENCE_LEVEL) / 2)
    coefficients = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return float(sum(coefficient / degrees_of_freedom**power for power, coefficient in enumerate(coefficients)))
