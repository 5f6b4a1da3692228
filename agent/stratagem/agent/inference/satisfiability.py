"""Proves evidence impossible with a CDCL SAT solver, where the graph is too wide for variable elimination.

The encoding has a Boolean variable for each state of each graph variable ("the variable has this state"), and one for
each node of its decision diagram ("the parents' states lead to this node"). Literals are nonzero integers, as in the
DIMACS format.
"""

from collections.abc import Iterator

from stratagem.agent.inference.graph import LEAF, Graph
from stratagem.agent.runtime.arrays import UNKNOWN

# Limits on work rather than on time, so that a replayed log gets the same result.
_MAX_CONFLICT_COUNT = 10_000
_MAX_PROPAGATION_COUNT = 5_000_000

type Clause = tuple[int, ...]


def prove_impossible(graph: Graph) -> bool:
    """Return True if the plan-independent evidence has probability 0; False if it has not, or at the work limit."""
    from pysat.solvers import Glucose4  # Imported here because few missions need it.

    with Glucose4(bootstrap_with=_EvidenceEncoder(graph).iterate_clauses()) as solver:
        solver.conf_budget(_MAX_CONFLICT_COUNT)
        solver.prop_budget(_MAX_PROPAGATION_COUNT)
        # With `expect_interrupt` the solver releases the GIL and installs no signal handler.
        return solver.solve_limited(expect_interrupt=True) is False


class _EvidenceEncoder:
    """Encodes in CNF that some assignment of the plan-independent variables has a positive probability."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tested_variables: list[int] = graph.tested_variable.tolist()
        self._node_offsets: list[int] = graph.node_offset.tolist()
        self._branch_targets: list[int] = graph.branch_target.tolist()
        self._is_positive: list[bool] = (graph.probability > 0).tolist()
        self._state_literals: dict[int, range] = {}

    def iterate_clauses(self) -> Iterator[Clause]:
        """Yield the clauses of each variable, parents first."""
        graph = self._graph
        next_literal = 1
        for variable in graph.is_plan_independent.nonzero()[0].tolist():
            states = range(next_literal, next_literal + graph.state_count.item(variable))
            self._state_literals[variable] = states
            nodes = range(graph.diagram_start.item(variable), graph.diagram_start.item(variable + 1))
            literal_offset = states.stop - nodes.start  # Added to a diagram node, it gives the node's literal.
            next_literal = states.stop + len(nodes)
            # No clause limits a variable to one state: any choice among the true ones is a solution.
            observed_state = graph.observed_state.item(variable)
            yield tuple(states) if observed_state == UNKNOWN else (states[observed_state],)
            yield (literal_offset + nodes[-1],)  # The root is always reached.
            for node in nodes:
                if self._tested_variables[node] == LEAF:
                    yield from self._encode_leaf(node, literal_offset, states)
                else:
                    yield from self._encode_decision_node(node, literal_offset)

    def _encode_leaf(self, node: int, literal_offset: int, state_literals: range) -> Iterator[Clause]:
        """Yield clauses by which reaching the leaf excludes each state that has probability 0 there."""
        for entry, state_literal in enumerate(state_literals, self._node_offsets[node]):
            if not self._is_positive[entry]:
                yield -(literal_offset + node), -state_literal

    def _encode_decision_node(self, node: int, literal_offset: int) -> Iterator[Clause]:
        """Yield clauses by which reaching the node, with a state of the tested parent, reaches that state's child."""
        node_literal = literal_offset + node
        first_branch = self._node_offsets[node]
        parent_literals = self._state_literals.get(self._tested_variables[node])
        if parent_literals is None:  # An action that `fix_inputs` has fixed: all its branches are equal.
            yield -node_literal, literal_offset + self._branch_targets[first_branch]
            return
        children = self._branch_targets[first_branch : first_branch + len(parent_literals)]
        child_literals = [literal_offset + child for child in children]
        for parent_literal, child_literal in zip(parent_literals, child_literals, strict=True):
            yield -node_literal, -parent_literal, child_literal
        yield -node_literal, *dict.fromkeys(child_literals)  # Redundant, but strengthens unit propagation.
