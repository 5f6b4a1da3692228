"""Applies an advisor's hard constraints to a mission's roster, so that no plan relies on an ineligible person."""

from stratagem.agent.errors import InvalidInput
from stratagem.agent.execution.staffing.protocol import StaffingAdvisor
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.model.schema.mission import Mission


def remove_ineligible_jobs(model: CompiledMission, advisor: StaffingAdvisor) -> CompiledMission:
    """Return the mission in which each person has only the jobs that `advisor` allows, which may be `model` itself."""
    mission = model.mission
    ineligible_pairs = advisor.find_ineligible(mission)
    if not ineligible_pairs:
        return model
    roster = {}
    for name, person in mission.roster.items():
        eligible_jobs = [job for job in person.jobs if (name, job) not in ineligible_pairs]
        roster[name] = person.model_copy(update={"jobs": eligible_jobs})
    # A job that nobody holds any more must be declared, or the actions that need it would name an unknown job.
    jobs = {job: dict[str, object]() for _, job in ineligible_pairs} | mission.jobs
    return compile_mission(mission.model_copy(update={"roster": roster, "jobs": jobs}))


def validate_eligibility(mission: Mission, advisor: StaffingAdvisor) -> None:
    """Raise `InvalidInput` if an amended mission's roster gives a person a job that `advisor` excludes."""
    for (name, job), reason in advisor.find_ineligible(mission).items():
        message = f"the advisor excludes {name} as {job}, because {reason}; remove that job from the list"
        raise InvalidInput(message, ("set", "roster", name, "jobs"))
