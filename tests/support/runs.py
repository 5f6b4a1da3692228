"""A driver for runs, and missions that several tests of runs share."""

from stratagem.agent import Amendment, Report, Settings, parse_mission
from stratagem.agent.execution.run_service import RunService
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.agent.storage import MemoryStore

# Both actions are profitable at every step with a goal, and the budget allows exactly that.
HARVEST_MISSION = parse_mission("""
    horizon: 4
    objective: sum
    cost_weight: 1
    budget: 10
    resources: {crews: 2}
    actions: {reap: {cost: 1, uses: {crews: 1}}, pick: {cost: 2, uses: {crews: 1}}, fish: {cost: 9, at: 4}}
    events: {rain: {p: {beta: [2, 8]}}}
    effects:
      grain: {rules: [{if: {reap: true, rain: false}, p: 1}, {p: 0}]}
      fruit: {rules: [{if: {pick: true}, p: 0.9}, {p: 0}]}
    goals: [{node: grain, at: 1..4, weight: 3}, {node: fruit, at: 1..3, weight: 3}]
""")
HARVEST_EVALUATIONS = 20_000
REAP_AND_PICK = {"reap": "true", "pick": "true"}


class RunDriver:
    """Starts a run, and sends events to it.

    Args:
        agent: The agent that holds the run.
        mission: A `Mission`, its text or its dictionary.
        **settings: Fields of `Settings`.

    Attributes:
        agent: The agent that receives the events. A test may replace it with another on the same store.
        id: The run's id.
        first_decision: The decision that the run started with.
    """

    def __init__(self, agent, mission, **settings):
        if isinstance(mission, str | dict):
            mission = parse_mission(mission)
        run = agent.start_run(mission, Settings(**settings))
        self.agent = agent
        self.id = run.id
        self.first_decision = run.decision

    def send_report(self, step, **fields):
        """Send a `Report` with these fields, and return the decision."""
        return self.agent.observe(self.id, Report.parse({"step": step, **fields}))

    def send_amendment(self, **fields):
        """Send an `Amendment` with these fields, and return the decision."""
        return self.agent.amend_run(self.id, Amendment.parse(fields))

    def get_run(self):
        """Return the stored `Run`."""
        return self.agent.get_run(self.id)


def start_harvest_run(agent, **settings):
    """Start a run of `HARVEST_MISSION`, under an evaluation limit that lets every search complete."""
    return RunDriver(agent, HARVEST_MISSION, evaluations=HARVEST_EVALUATIONS, **settings)


def start_run_with_planner(planner, mission, **settings):
    """Start a run of a `Mission` on a new `RunService` with `planner`, and return the service and the `Run`."""
    service = RunService(MemoryStore(), planner=planner)
    return service, service.start_run(compile_mission(mission), Settings(**settings), None, CancellationToken())


def dump_without_timings(result):
    """Return a plan or a decision as a dictionary, without the fields that depend on the clock."""
    return result.model_dump(exclude={"seconds": True, "plan": {"seconds"}})
