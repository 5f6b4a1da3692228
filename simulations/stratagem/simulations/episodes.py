"""The agent-environment loop of one episode, and its repetition for several policies on common random numbers."""

from collections.abc import Iterator
from contextlib import closing
from math import inf
from typing import Literal, NamedTuple

import numpy as np

from stratagem.agent import Agent, Decision, Mission, Report, Settings
from stratagem.agent.requests import PlanStepList
from stratagem.simulations.controllers import Controller, FixedPlanController, ReplanningController
from stratagem.simulations.world import World

SimulatedPolicy = Literal["replan", "open-loop-feedback", "fixed", "idle"]

_WORLD_STREAM = 1  # Makes the worlds' random numbers independent of the agent's, although both come from one seed.


class Episode(NamedTuple):
    """The result of one policy in one world.

    Attributes:
        payoff: The value of the true mission's objective.
        reports: The reports that the policy received, which `replay` accepts.
        decision_seconds: The computation time of each decision. It is empty for a fixed plan.
        decisions: The first decision, and one for each report. Only episode 0 keeps them.
        rewards: The share of `payoff` of each of the true mission's `rewards`.
        mean_reward: The undiscounted reward per step.
    """

    payoff: float
    reports: list[Report]
    decision_seconds: list[float]
    decisions: list[Decision]
    rewards: dict[str, float]
    mean_reward: float


class Experiment(NamedTuple):
    """Everything that is needed to simulate any episode of a comparison, in this process or in another.

    Attributes:
        mission: The agent's model.
        true_mission: The model that determines the outcomes, the observations and the payoff.
        settings: The agent's settings. Their seed also determines the worlds.
        action_failure_probability: The probability that a requested action is not executed.
        plan_by_policy: The policies to compare, each with its fixed plan, or with None if it replans.
        step_count: The number of steps of an episode, unless `terminal` ends it earlier.
        policy_file: The content of a policy file that the policy "replan" starts from, if any.
    """

    mission: Mission
    true_mission: Mission
    settings: Settings
    action_failure_probability: float
    plan_by_policy: dict[SimulatedPolicy, PlanStepList | None]
    step_count: int
    policy_file: bytes | None = None

    def run_policies(self, agent: Agent, episode_index: int) -> list[Episode]:
        """Return one episode for each policy, all with the same noise."""
        return [self._run_policy(agent, policy, episode_index) for policy in self.plan_by_policy]

    def _run_policy(self, agent: Agent, policy: SimulatedPolicy, episode_index: int) -> Episode:
        world = create_episode_world(
            self.true_mission, self.settings.seed, episode_index, self.action_failure_probability
        )
        plan = self.plan_by_policy[policy]
        if plan is not None:
            reports = list(run_episode(world, FixedPlanController(plan), self.mission, self.step_count))
            return _summarize_episode(world, reports, [], [])
        keeps_decisions = episode_index == 0
        settings = self.settings.model_copy(update={"policy": policy})
        policy_file = self.policy_file if policy == "replan" else None
        with closing(ReplanningController(agent, self.mission, settings, policy_file=policy_file)) as controller:
            reports = []
            decisions = [controller.decision] if keeps_decisions else []
            for report in run_episode(world, controller, self.mission, self.step_count):
                reports.append(report)
                if keeps_decisions:
                    decisions.append(controller.decision)
        return _summarize_episode(world, reports, controller.decision_seconds, decisions)


def _summarize_episode(
    world: World, reports: list[Report], decision_seconds: list[float], decisions: list[Decision]
) -> Episode:
    """Return the episode that has ended in `world`."""
    payoff = world.compute_payoff()
    return Episode(payoff, reports, decision_seconds, decisions, world.get_rewards(), world.compute_mean_reward())


def create_episode_world(mission: Mission, seed: int, episode: int, action_failure_probability: float = 0.0) -> World:
    """Return the world of the episode with index `episode`, in a simulation with the given `seed`."""
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_WORLD_STREAM, episode)))
    return World(mission, rng, action_failure_probability)


def run_episode(world: World, controller: Controller, mission: Mission, step_count: float = inf) -> Iterator[Report]:
    """Let `controller` act in `world` until the episode ends, and yield each report once it has been processed.

    A step has one report after its action, and one before it if the step has `seen: before` observations. Nodes that
    the controller's model, `mission`, does not have are left out. The episode is cut off after
    `step_count` steps.
    """
    modeled_nodes = mission.events.keys() | mission.effects.keys()

    def select_modeled(observations: dict[str, str]) -> dict[str, str]:
        return {name: state for name, state in observations.items() if name in modeled_nodes}

    while not world.is_terminated and world.step <= step_count:
        step = world.step
        early_observations = select_modeled(world.observe_before_action())
        if early_observations:
            yield controller.observe(Report(step=step, observed=early_observations))
        report = world.advance(controller.select_action(step))
        yield controller.observe(report.model_copy(update={"observed": select_modeled(report.observed)}))
