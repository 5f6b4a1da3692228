"""What the simulation of an ongoing mission needs: its length, the move to a later window, and a periodic plan."""

from dataclasses import replace
from itertools import chain, cycle, islice

import numpy as np

from stratagem.agent import Mission
from stratagem.agent.execution.ongoing.truncation import count_effective_steps
from stratagem.agent.inference.parameters.sampling import sample_parameters
from stratagem.agent.lookahead.mission_simulator import MissionState
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.model.ongoing.node_keys import match_nodes
from stratagem.agent.model.ongoing.window import MissionWindow
from stratagem.agent.model.schema.actions import Supply
from stratagem.agent.requests import PlanStepList
from stratagem.agent.runtime.arrays import UNKNOWN, Floats

_TAIL_WEIGHT = 0.01  # By default an episode ends where the discount factor falls below this.


def compute_default_step_count(mission: Mission) -> int:
    """Return the default length of an episode of an ongoing mission."""
    return count_effective_steps(mission.discount, _TAIL_WEIGHT)


def repeat_plan(mission: Mission, steps: PlanStepList, step_count: int) -> PlanStepList:
    """Extend a plan for the window of an ongoing mission periodically, to `step_count` steps.

    The repetitions omit each start that could exceed a limit there.
    """
    actions = compile_mission(mission).actions
    repeated = actions.make_idle_plan()
    for action, interval in actions.iterate_intervals(actions.parse_plan(steps, ())):
        spec = actions.specs[action]
        entry = mission.actions[actions.names[action]]
        has_varying_supply = any(
            isinstance(mission.resources[name], Supply) for name in spec.resource_demands[interval.choice]
        )
        uses_budget = mission.budget is not None and spec.costs[interval.choice] > 0
        is_limited = entry.at or entry.staff or entry.max_times is not None or has_varying_supply or uses_budget
        if not is_limited and interval.end <= actions.horizon:
            repeated[interval.start, action] = interval.choice
    return list(islice(chain(steps, cycle(actions.serialize_plan(repeated))), step_count))


def move_to_next_window(
    window: MissionWindow, state: MissionState, rng: np.random.Generator
) -> tuple[MissionWindow, MissionState]:
    """Return the window whose current step follows the last step of `window`, and `state` in its steps and nodes.

    Args:
        window: The window whose steps have all been executed.
        state: The state after them.
        rng: The source of the redrawn parameters of the new steps.
    """
    position = window.position
    for _ in range(window.current_step, state.step):
        first_row = position.step_offset - window.step_offset
        executed_actions = state.executed_actions[first_row : first_row + position.past_step_count + 2]
        position = replace(window, position=position).compute_next_position(executed_actions)
    next_window = window.move_to(position)
    model = next_window.model

    kept_rows = slice(next_window.step_offset - window.step_offset, state.step)
    node_map = match_nodes(window.model, model)
    node_states = np.full((model.horizon + 1, model.node_count), UNKNOWN, np.int16)
    node_states[: next_window.current_step, list(node_map.values())] = state.node_states[kept_rows, list(node_map)]
    executed_actions = model.actions.make_idle_plan()
    executed_actions[1 : next_window.current_step] = state.executed_actions[kept_rows][1:]
    next_state = state._replace(
        step=next_window.current_step,
        parameter_values=_transfer_parameters(window.model, model, state.parameter_values, rng),
        node_states=node_states,
        executed_actions=executed_actions,
        conditioned_states={},
    )
    return next_window, next_state


def _transfer_parameters(
    old_model: CompiledMission, new_model: CompiledMission, old_values: Floats, rng: np.random.Generator
) -> Floats:
    """Return the values [column] for `new_model`: those of the persistent parameters, and new samples of the others."""
    priors = {offset: parameter.prior for offset, parameter in new_model.parameters.items()}
    values: Floats = sample_parameters(priors, 1, 1, None, rng).probabilities[:, 0]
    old_offsets = {parameter.name: offset for offset, parameter in old_model.parameters.items()}
    for offset, parameter in new_model.parameters.items():
        if not parameter.is_redrawn and parameter.name in old_offsets:
            values[offset:][: parameter.label_count] = old_values[old_offsets[parameter.name] :][
                : parameter.label_count
            ]
    return values
