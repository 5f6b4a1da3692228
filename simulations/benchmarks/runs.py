"""Quality of the online agent: beside the competition planners, its own simpler policies, and heuristics.

uv run python simulations/benchmarks/runs.py [--seconds S] [--episodes N] [--competition DIRECTORY] [SECTION[:NAME,…]…]
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import product
from math import hypot
from pathlib import Path
from statistics import fmean, median, stdev
from time import perf_counter
from typing import Any

import numpy as np

from backward_induction import MAX_EFFECT_COUNT, OptimalPolicy
from baseline_policies import HEURISTIC_POLICIES, PARAMETER_GRIDS, simulate_payoff
from harness import CAMPAIGN_DIRECTORY, Rows, is_overrun, load_campaign, run_sections
from stratagem.agent import LocalAgent, Mission, Settings, load_mission
from stratagem.agent.formats.overrides import replace_at_path
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.simulations import Simulation, example, simulate
from stratagem.simulations.episodes import Episode, create_episode_world

COMPETITION_PLANNERS = ("prost", "jaxplan", "gurobiplan")
POLICY_MISSIONS = ("coupons", "seaport", "rollout", "storm", "fleet", "s-1", "s-2", "m-1", "m-2", "l-1", "l-2")
REFITTING_MISSIONS = ("storm", "fleet", "s-1", "m-1", "l-1")
TUNING_SEED = 1000

agent = LocalAgent()


def load_named_mission(name: str) -> Mission:
    """Return the campaign or the example of that name."""
    return load_campaign(name) if (CAMPAIGN_DIRECTORY / f"{name}.yaml").exists() else example(name)


def format_estimate(mean: float, stderr: float | None) -> str:
    """Return `mean ± stderr`, with two significant digits in the error."""
    digit_count = max(0, 1 - int(np.floor(np.log10(stderr)))) if stderr else 2
    return f"{mean:,.{digit_count}f} ± {stderr or 0:,.{digit_count}f}"


def format_sample_mean(values: Sequence[float]) -> str:
    """Return the mean of `values` with its standard error."""
    if len(values) == 1:
        return f"{values[0]:,.2f}"
    return format_estimate(fmean(values), stdev(values) / len(values) ** 0.5)


def format_overruns(episodes: list[Episode], time_limit: float) -> str:
    """Return the longest decision as a multiple of the limit, and how many exceeded it by over 10% and 5 ms."""
    decision_seconds = [seconds for episode in episodes for seconds in episode.decision_seconds]
    overrun_count = sum(is_overrun(seconds, time_limit) for seconds in decision_seconds)
    return f"{max(decision_seconds) / time_limit:.2f}× ({overrun_count} of {len(decision_seconds):,})"


def simulate_episodes(mission: Mission, options: Namespace, **arguments: Any) -> tuple[Simulation, list[Episode]]:
    """Call `simulate` with further `arguments`, and return its result and its episodes."""
    episodes: list[Episode] = []
    result = simulate(
        agent,
        mission,
        options.episodes,
        settings=Settings(seconds=options.seconds, seed=options.seed),
        on_episode=lambda _, episode: episodes.append(episode),
        **arguments,
    )
    return result, episodes


def compare_with_competition(options: Namespace) -> Rows:
    """Compare mean returns with the best published planner's at 1 s and, where it is known, with the optimum."""
    index = json.loads((options.competition / "index.json").read_text())
    yield ["mission", "ours", "best planner", "z-score", "longest (late)", "first policy", "less regret", "optimum"]
    for name in options.missions_filter or index:
        published = index[name]
        offset = published["offset"]  # From the mission's value to the competition's return.
        mission = load_mission(options.competition / f"{name}.yaml")
        result, episodes = simulate_episodes(mission, options)
        best_planner = max(COMPETITION_PLANNERS, key=published.get)
        best_mean = published[best_planner]
        best_stderr = published[f"{best_planner}_se"]
        z_score = (result.mean + offset - best_mean) / (hypot(result.stderr or 0, best_stderr) or 1)

        first_policy_value = ""
        lookahead = agent.start_run(mission, Settings(seconds=options.seconds, cores=1)).decision.lookahead
        if lookahead and lookahead.value:
            first_policy_value = format_estimate(lookahead.value + offset, lookahead.stderr)
        optimum_less_regret = ""
        if len(mission.effects) <= MAX_EFFECT_COUNT:
            optimum = OptimalPolicy(mission)
            values = [optimum.value + offset - optimum.compute_regret(episode.reports) for episode in episodes]
            optimum_less_regret = format_sample_mean(values)
        yield [
            name,
            format_estimate(result.mean + offset, result.stderr),
            f"{format_estimate(best_mean, best_stderr)} {best_planner}",
            f"{z_score:+.1f}",
            format_overruns(episodes, options.seconds),
            first_policy_value,
            optimum_less_regret,
            str(published["optimum"] or ""),
        ]


def compare_policies(options: Namespace) -> Rows:
    """Compare lookahead, open-loop feedback, the fixed plan and heuristics, on common random numbers."""
    yield ["mission", "lookahead", "open-loop feedback", "fixed", "over feedback", "longest (late)", "over the rule"]
    for name in options.missions_filter or POLICY_MISSIONS:
        mission = load_named_mission(name)
        result, episodes = simulate_episodes(mission, options, against=["open-loop-feedback", "fixed"])
        feedback, fixed = result.against
        advantage = ""
        if name in HEURISTIC_POLICIES:
            differences = [
                episode.payoff - simulate_payoff(mission, HEURISTIC_POLICIES[name](mission), options.seed, index)
                for index, episode in enumerate(episodes)
            ]
            advantage = format_sample_mean(differences)
        yield [
            name,
            format_estimate(result.mean, result.stderr),
            format_estimate(feedback.mean, feedback.stderr),
            format_estimate(fixed.mean, fixed.stderr),
            format_estimate(feedback.lead, feedback.lead_stderr),
            format_overruns(episodes, options.seconds),
            advantage,
        ]


def tune_heuristics(options: Namespace) -> Rows:
    """Search the grid of each example's rule, on common random numbers that the other sections do not use."""
    yield ["mission", "best parameters", "mean"]
    for name in options.missions_filter or PARAMETER_GRIDS:
        mission = example(name)
        grid = PARAMETER_GRIDS[name]
        payoffs = {}
        for values in product(*grid.values()):
            parameters = dict(zip(grid, values, strict=True))
            payoffs[str(parameters)] = [
                simulate_payoff(mission, HEURISTIC_POLICIES[name](mission, **parameters), TUNING_SEED, index)
                for index in range(options.episodes)
            ]
        best_parameters = max(payoffs, key=lambda key: fmean(payoffs[key]))
        yield [name, best_parameters, format_sample_mean(payoffs[best_parameters])]


def fix_parameters(mission: Mission, z_score: float) -> Mission:
    """Fix each persistent Boolean parameter at `z_score` standard deviations from its mean, in alternate directions."""
    model = compile_mission(mission)
    data = mission.model_dump(mode="json", exclude_defaults=True)
    for index, offset in enumerate(model.parameter_offsets):
        parameter = model.parameters[offset]
        if parameter.is_redrawn or parameter.labels:
            continue
        (mean, _), (std, _) = parameter.prior.moments
        lower_limit = max(getattr(parameter.prior, "low", 0), 0.01)
        upper_limit = min(getattr(parameter.prior, "high", 1), 0.99)
        probability = np.clip(mean + z_score * std * (-1) ** index, lower_limit, upper_limit)
        data = replace_at_path(data, parameter.field_path, float(probability))
    return Mission.parse(data)


def measure_refitting_gain(options: Namespace) -> Rows:
    """Put the true parameters three standard deviations from the prior means, which a non-refitting agent keeps."""
    yield ["mission", "refitting", "not refitting", "gain", "true parameters known"]
    for name in options.missions_filter or REFITTING_MISSIONS:
        mission = load_named_mission(name)
        true_mission = fix_parameters(mission, 3)
        refitting, not_refitting, informed = (
            [episode.payoff for episode in simulate_episodes(agent_mission, options, world=true_mission)[1]]
            for agent_mission in (mission, fix_parameters(mission, 0), true_mission)
        )
        gains = np.subtract(refitting, not_refitting).tolist()
        yield [name, *map(format_sample_mean, (refitting, not_refitting, gains, informed))]


def hide_alternate_effects(mission: Mission) -> Mission:
    """Return `mission` with every second effect hidden."""
    data = mission.model_dump(mode="json", exclude_defaults=True)
    for effect in list(data["effects"].values())[1::2]:
        effect["seen"] = "never"
    return Mission.parse(data)


def build_partially_observed_campaign(horizon: int) -> Mission:
    """Return campaign l-1 with every second effect hidden, and its budget scaled to `horizon`."""
    mission = hide_alternate_effects(load_campaign("l-1"))
    data = mission.model_dump(mode="json", exclude_defaults=True)
    return Mission.parse(data | {"horizon": horizon, "budget": data["budget"] * horizon / mission.step_count})


def measure_latency_by_age(options: Namespace) -> Rows:
    """Give the milliseconds per report in each fifth of one run, scoring 200 plans; the long run gets 0.1 s."""
    yield ["mission", "steps", *(f"fifth {fifth}" for fifth in range(1, 6))]
    fixed_work = Settings(evaluations=200, policy="open-loop-feedback")
    for name, mission, settings in (
        ("fleet", example("fleet"), fixed_work),
        ("l-1", load_campaign("l-1"), fixed_work),
        ("l-1, half hidden", build_partially_observed_campaign(30), fixed_work),
        ("the same, long", build_partially_observed_campaign(1000), Settings(seconds=0.1)),
    ):
        world = create_episode_world(mission, options.seed, 0)
        run = agent.start_run(mission, settings)
        decision = run.decision
        seconds = []
        while not world.is_terminated:
            report = world.advance(decision.act)
            start_time = perf_counter()
            decision = agent.observe(run.id, report)
            seconds.append(perf_counter() - start_time)
        agent.delete_run(run.id)
        yield [name, str(mission.step_count), *(f"{1000 * median(fifth):.1f}" for fifth in np.array_split(seconds, 5))]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.1)
    parser.add_argument("--episodes", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--competition", type=Path, help="a directory of missions, with their index.json")
    sections = {
        "competition": compare_with_competition,
        "policies": compare_policies,
        "tuning": tune_heuristics,
        "refitting": measure_refitting_gain,
        "ageing": measure_latency_by_age,
    }
    run_sections(parser, sections, {"competition": "competition"})
