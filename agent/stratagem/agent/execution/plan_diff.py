"""The differences between two plans."""

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.responses import PlanChange
from stratagem.agent.runtime.arrays import States


def diff_plans(model: CompiledMission, old_plan: States, new_plan: States, first_step: int) -> list[PlanChange]:
    """Return each step and action at which two plan matrices [step, action] differ, from `first_step` on, in order."""
    step_offsets, actions = (old_plan[first_step:] != new_plan[first_step:]).nonzero()
    changes = []
    for step_offset, action in zip(step_offsets.tolist(), actions.tolist(), strict=True):
        step = first_step + step_offset
        spec = model.actions.specs[action]
        old_choice = old_plan.item(step, action)
        new_choice = new_plan.item(step, action)
        old_state = spec.format_choice(old_choice) if old_choice else None  # Choice 0 is idle.
        new_state = spec.format_choice(new_choice) if new_choice else None
        changes.append(PlanChange(step=step, action=spec.node.name, was=old_state, now=new_state))
    return changes
