"""The batch simulator of a mission document without a run, and missions for the fitted value function."""

import numpy as np

from stratagem.agent import LocalAgent, Mission
from stratagem.agent.execution.events import apply_event
from stratagem.agent.execution.planners.value_function import ValueFunctionPlanner, find_circuit
from stratagem.agent.inference.belief.conditioning import compute_belief
from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.value_learning.circuit import get_circuit
from stratagem.agent.lookahead.value_learning.learner import LearnerState
from stratagem.agent.lookahead.value_learning.simulator import BatchSimulator, SimulationProblem
from stratagem.agent.lookahead.value_learning.vectors import LANE_COUNT
from stratagem.agent.model.constraint_counters import build_constraint_counters
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.runtime.arrays import UNKNOWN
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.space.options import compute_open_options
from stratagem.agent.search.space.plan_space import PlanSpace
from tests.support.lookahead_missions import generate_observable_mission
from tests.support.runs import RunDriver


class SimulatorSetup:
    """A batch simulator after some reports, with an untrained network."""

    def __init__(self, mission, reports=()):
        model = compile_mission(Mission.parse(mission))
        history = History.create_initial(model)
        for report in reports:
            _, history = apply_event(model, history, report)
        actions = model.actions
        space = PlanSpace(actions, history, compute_open_options(actions, history, {}), None, relax_limits=False)
        counters = build_constraint_counters(
            actions, space.constraints, history.executed_actions, model.objective.cost_weight
        )
        self._rng = np.random.default_rng(0)
        particles = compute_belief(model, history, self._rng).sample_particles(LANE_COUNT, self._rng)
        self.model = model
        self.circuit = get_circuit(model)
        self.simulator = BatchSimulator(SimulationProblem(model, self.circuit, history, particles, counters))
        self.network = LearnerState.create_initial(self.simulator, self._rng).network

    def fix_plan(self, steps):
        """Make the plan `steps` the only feasible one."""
        limits = self.simulator.simulation.limits
        plan_matrix = self.model.actions.parse_plan(steps, ())
        actions, choices = np.array(self.circuit.candidates).T
        limits.options[plan_matrix[:, actions] != choices] = UNKNOWN
        limits.is_required[:] = plan_matrix[:, self.circuit.layout.actions] != 0

    def estimate_value(self, batch_count=64):
        """Return the mean and the standard error of the greedy policy's return."""
        budget = ComputeBudget(max_evaluations=10**9)
        return self.simulator.estimate_value((self.network, None), budget, self._rng, batch_count).value

    def simulate_until(self, last_step):
        """Simulate the same batch at each call, up to `last_step`."""
        self.simulator.simulate_batch(self.network, np.uint64(1), last_step, ComputeBudget())

    def get_planes(self, node):
        """Return the true states and the beliefs [state, lane] of the node index `node` at the last simulated step."""
        scenarios = self.simulator.simulation.scenarios
        rows = self.circuit.layout.planes[node, 0]
        return scenarios.truth[rows], scenarios.belief[rows]


def start_value_function_run(mission, agent=None, evaluations=256, **settings):
    """Return a `RunDriver` on `agent`, by default a new one whose planner is the value function."""
    agent = agent or LocalAgent(planner=ValueFunctionPlanner())
    return RunDriver(agent, mission, evaluations=evaluations, **settings)


def generate_additive_mission(seed):
    """Return a mission of `generate_observable_mission` that has a circuit with a relevant action."""
    for attempt in range(1000):
        mission = generate_observable_mission(f"{seed} {attempt}")
        if mission.get("objective") == "sum" and find_circuit(compile_mission(Mission.parse(mission))):
            return mission
    raise AssertionError(f"no additive mission for seed {seed}")


def build_guessing_mission(signal, guess_step, revealed="prev.signal", **effects):
    """Return a mission that pays 1 if the action `guess` at `guess_step` equals the expression `revealed`."""
    return {
        "horizon": guess_step + 1,
        "actions": {"guess": {"at": guess_step}},
        "effects": {"signal": signal, **effects},
        "rewards": {"prize": f"(step == {guess_step}) * (guess == {revealed})"},
    }


def build_lock_mission(length):
    """Return a combination lock. It pays only after `length` correct actions in a row, and a wrong one resets it."""
    is_correct = "(left and not right if prev.depth % 3 == 0 else right and not left)"
    return {
        "horizon": length + 4,
        "resources": {"hands": 1},
        "actions": {"left": {"uses": {"hands": 1}}, "right": {"uses": {"hands": 1}}},
        "effects": {
            "depth": {
                "range": f"0..{length}",
                "value": f"{length} if prev.depth == {length} else (prev.depth + 1) * {is_correct}",
            }
        },
        "rewards": {"opened": f"depth == {length}"},
    }
