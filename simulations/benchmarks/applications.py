"""The default planner on the examples, the campaigns and maintenance, beside tuned rules, on common random numbers.

uv run python simulations/benchmarks/applications.py [--episodes N] [--save FILE] [--baseline FILE] [SECTION[:NAME,…]…]

`--save` writes the payoffs of `examples` and `campaigns`. Another version of the agent is compared with them, episode
by episode, under `--baseline`.
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from baseline_policies import HEURISTIC_POLICIES, PlayedEpisode, play_episode
from harness import Rows, is_overrun, load_campaign, run_sections
from maintenance_fleets import (
    SYSTEMS,
    TUNED_RULES,
    Noise,
    System,
    adapt_controller,
    build_mission_data,
    evaluate_rule,
    sample_noise,
    simulate_costs,
    tune_rule,
)
from return_estimation import RecordingController, ReferencePolicy
from runs import TUNING_SEED, agent, format_estimate, format_sample_mean, hide_alternate_effects
from spellings import SPELLINGS, RenamingController, Spelling
from stratagem.agent import Mission, Settings
from stratagem.agent.responses import LookaheadSummary
from stratagem.agent.runtime.arrays import Floats
from stratagem.simulations import example
from stratagem.simulations.controllers import ReplanningController

EXAMPLES = ("storm", "rollout", "fleet")
CAMPAIGNS = ("s-1", "s-2", "m-1", "m-2", "l-1")
SPELLING_SYSTEMS = {"single": System(1, 100), "4-out-of-5": SYSTEMS["4-out-of-5"], "moderate": SYSTEMS["moderate"]}
ORIGINAL_SPELLING = Spelling(dict, {})
RULE_EPISODE_COUNT = 4000  # For a rule's own mean.
TUNING_COMPONENT_COUNT = 2500  # Over all episodes.


class SystemResult(NamedTuple):
    """The agent's `costs` [episode], its first decision's `lookahead`, and the `decision_seconds` of all episodes.

    A k-out-of-n system also has `estimated_costs` [episode], from `return_estimation`.
    """

    costs: Floats
    estimated_costs: list[float]
    lookahead: LookaheadSummary | None
    decision_seconds: list[float]


def create_settings(options: Namespace, episode_index: int) -> Settings:
    """Return the settings of one episode: one core, and the command line's limit."""
    seconds = None if options.evaluations else options.seconds
    return Settings(seconds=seconds, evaluations=options.evaluations, cores=1, seed=options.seed + episode_index)


def count_overruns(decision_seconds: Sequence[float], options: Namespace) -> str:
    """Return how many decisions overran the time limit, and of how many."""
    return f"{sum(is_overrun(seconds, options.seconds) for seconds in decision_seconds)} of {len(decision_seconds):,}"


def format_differences(values: Sequence[float] | Floats, references: Sequence[float] | Floats) -> str:
    """Return the mean of `values` less `references` over the episodes that both have; empty with fewer than two."""
    differences = [value - reference for value, reference in zip(values, references, strict=False)]
    return format_sample_mean(differences) if len(differences) > 1 else ""


def compare_with_rule(mission: Mission, episodes: Sequence[PlayedEpisode], seed: int) -> tuple[str, str]:
    """Return the gain of `episodes` over the example's rule, by their payoffs and by `return_estimation`."""
    create_rule = HEURISTIC_POLICIES[mission.name]
    rule_episodes = [play_episode(mission, create_rule(mission), seed, index) for index in range(len(episodes))]
    reference = ReferencePolicy.train(mission)
    groups = (episodes, rule_episodes)
    payoffs = ([episode.payoff for episode in group] for group in groups)
    estimates = (
        [reference.estimate_return(episode.reports, index) for index, episode in enumerate(group)] for group in groups
    )
    return format_differences(*payoffs), format_differences(*estimates)


def compare_missions(names: Sequence[str], load: Callable[[str], Mapping[str, Mission]], options: Namespace) -> Rows:
    """Simulate the missions that `load` returns by label for each name, and compare them with rules and baselines."""
    baselines = json.loads(options.baseline.read_text()) if options.baseline else {}
    saved = json.loads(options.save.read_text()) if options.save and options.save.exists() else {}
    yield ["mission", "payoff", "over the baseline", "over the rule", "by estimates", "late"]
    for label, mission in (entry for name in options.missions_filter or names for entry in load(name).items()):
        episodes = []
        decision_seconds = []
        for index in range(options.episodes):
            with closing(ReplanningController(agent, mission, create_settings(options, index))) as controller:
                episodes.append(play_episode(mission, controller, options.seed, index))
            decision_seconds += controller.decision_seconds
        payoffs = [episode.payoff for episode in episodes]
        key = f"{label}, seed {options.seed}"
        saved[key] = payoffs
        if options.save:
            options.save.write_text(json.dumps(saved))
        yield [
            label,
            format_sample_mean(payoffs),
            format_differences(payoffs, baselines.get(key, ())),
            *(compare_with_rule(mission, episodes, options.seed) if label in HEURISTIC_POLICIES else ("", "")),
            count_overruns(decision_seconds, options),
        ]


def compare_examples(options: Namespace) -> Rows:
    """The payoff of the examples that have a rule."""
    return compare_missions(EXAMPLES, lambda name: {name: example(name)}, options)


def compare_campaigns(options: Namespace) -> Rows:
    """The success rate of the campaigns, also with every second effect hidden."""

    def load_variants(name: str) -> dict[str, Mission]:
        mission = load_campaign(name)
        return {name: mission, f"{name}, half hidden": hide_alternate_effects(mission)}

    return compare_missions(CAMPAIGNS, load_variants, options)


@cache
def train_reference(system: System) -> ReferencePolicy | None:
    """Return the reference policy of a k-out-of-n system. Other systems have precise forecasts, and need none."""
    return (
        None if system.min_working_count is None else ReferencePolicy.train(Mission.parse(build_mission_data(system)))
    )


def simulate_system(system: System, spelling: Spelling, noise: Noise, options: Namespace) -> SystemResult:
    """Run the agent on the mission of `system` in `spelling`, in the independent simulator."""
    mission = Mission.parse(spelling.rewrite(build_mission_data(system)))
    reference = train_reference(system)
    costs = []
    estimated_costs = []
    lookaheads = []
    decision_seconds = []
    for index in range(noise.readings.shape[1]):
        with closing(ReplanningController(agent, mission, create_settings(options, index))) as controller:
            lookaheads.append(controller.decision.lookahead)
            recorder = RecordingController(RenamingController(controller, spelling))
            policy = adapt_controller(recorder, system)
            costs += simulate_costs(system, policy, Noise._make(numbers[:, [index]] for numbers in noise)).tolist()
        decision_seconds += controller.decision_seconds
        if reference:
            estimated_costs.append(-reference.estimate_return(recorder.reports, index))
    return SystemResult(np.array(costs), estimated_costs, lookaheads[0], decision_seconds)


def format_forecast(lookahead: LookaheadSummary | None) -> list[str]:
    """Return the method of a decision, and the cost that it expects."""
    if lookahead is None or lookahead.value is None:
        return [lookahead.method if lookahead else "", ""]
    return [lookahead.method, format_estimate(-lookahead.value, lookahead.stderr)]


def compare_maintenance(options: Namespace) -> Rows:
    """The cost of inspection and repair. The saving is over the extended rule, in the same episodes."""
    yield [
        "system",
        "rule",
        "extended rule",
        "ours",
        "saving, %",
        "ours by estimates",
        "method",
        "first forecast",
        "late",
    ]
    for name in options.missions_filter or SYSTEMS:
        system = SYSTEMS[name]
        many_episodes = sample_noise(system, RULE_EPISODE_COUNT, options.seed)
        rule_costs = [evaluate_rule(system, parameters, many_episodes) for parameters in TUNED_RULES[name]]
        noise = Noise._make(numbers[:, : options.episodes] for numbers in many_episodes)
        result = simulate_system(system, ORIGINAL_SPELLING, noise, options)
        savings = rule_costs[-1][: options.episodes] - result.costs
        yield [
            name,
            *(format_sample_mean(costs.tolist()) for costs in (*rule_costs, result.costs)),
            format_sample_mean((100 * savings / rule_costs[-1].mean()).tolist()),
            format_sample_mean(result.estimated_costs) if result.estimated_costs else "",
            *format_forecast(result.lookahead),
            count_overruns(result.decision_seconds, options),
        ]


def compare_spellings(options: Namespace) -> Rows:
    """The cost under each spelling of a mission, and its difference from that under the original one."""
    yield ["system", "spelling", "cost", "difference", "by estimates", "method", "first forecast"]
    for name in options.missions_filter or SPELLING_SYSTEMS:
        system = SPELLING_SYSTEMS[name]
        noise = sample_noise(system, options.episodes, options.seed)
        results = []
        for label, spelling in {"original": ORIGINAL_SPELLING, **SPELLINGS}.items():
            results.append(simulate_system(system, spelling, noise, options))
            yield [
                name,
                label,
                format_sample_mean(results[-1].costs.tolist()),
                format_differences(results[-1].costs, results[0].costs),
                format_differences(results[-1].estimated_costs, results[0].estimated_costs),
                *format_forecast(results[-1].lookahead),
            ]


def tune_maintenance_rules(options: Namespace) -> Rows:
    """The entries of `TUNED_RULES`, by grid search on episodes that the other sections do not use."""
    yield ["system", "rule", "extended rule"]
    for name in options.missions_filter or SYSTEMS:
        system = SYSTEMS[name]
        noise = sample_noise(system, TUNING_COMPONENT_COUNT // system.component_count, TUNING_SEED)
        yield [name, *(str(tuple(tune_rule(system, noise, is_extended=is_extended))) for is_extended in (False, True))]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.1)
    parser.add_argument("--evaluations", type=int, help="a limit in place of --seconds")
    parser.add_argument("--episodes", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="a JSON file to add the payoffs to")
    parser.add_argument("--baseline", type=Path, help="a file from --save to compare the payoffs with")
    sections = {
        "examples": compare_examples,
        "campaigns": compare_campaigns,
        "maintenance": compare_maintenance,
        "spellings": compare_spellings,
        "tuning": tune_maintenance_rules,
    }
    run_sections(parser, sections)
