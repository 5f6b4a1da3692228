"""One step of a mission as an arithmetic circuit, in the tables that the kernels read.

A step has two *stages*: the early one precedes the action, and the late one follows it. A *routine* computes one
node's distribution. A *candidate* is one choice of one action, and its *cone* recomputes only what that choice changes.
Steps with the same diagrams share one *program*.
"""

from enum import IntEnum
from typing import NamedTuple

from stratagem.agent.lookahead.value_learning.vectors import Singles
from stratagem.agent.runtime.arrays import Ints, Rows


class NodeColumn(IntEnum):
    """The columns of a table of slots, which lists them in topological order."""

    NODE = 0  # The index in `RowLayout.nodes`; `UNKNOWN` for a slot that the stage does not compute.
    FIRST_PLANE = 1
    END_PLANE = 2
    IS_RANDOM = 3
    IS_KNOWN = 4
    IS_PREDICTED_EXACTLY = 5  # Whether the belief predicts the node's true distribution.
    OBSERVED_ROW = 6  # The row of the true state that is 1 where the stage observes the slot.
    FIRST_EDGE = 7
    END_EDGE = 8
    SENDS_MESSAGES = 9  # Whether the slot, or a hidden descendant in the stage, may be observed.


class EdgeColumn(IntEnum):
    """The columns of the table of edges from a hidden parent."""

    FIRST_PLANE = 0
    END_PLANE = 1
    FIRST_MESSAGE_ROW = 2


class Code(NamedTuple):
    """The routines of all nodes and cones.

    Attributes:
        instructions: [instruction, `InstructionColumn`].
        offsets: [routine + 1] offsets into `instructions`.
    """

    instructions: Rows
    offsets: Rows


class Stage(NamedTuple):
    """The slots of one stage, as tables [slot, `NodeColumn`].

    Attributes:
        sampled: The nodes of the true state.
        known: The nodes whose belief becomes their true state.
        derived: The known nodes whose belief is computed from that of their parents instead.
        filtered: The slots that take part in the belief update.
        edges: [edge, `EdgeColumn`] the edges into those slots.
    """

    sampled: Rows
    known: Rows
    derived: Rows
    filtered: Ints
    edges: Ints


class Circuit(NamedTuple):
    """The instructions of all steps. An *output* is a row that the policy reads: the features, then other reward rows.

    Attributes:
        code: The routines.
        program_by_step: [step] the index of its program.
        node_routines: [program, node] the routine of each of `RowLayout.nodes`.
        idle_routines: [program] the routine that predicts the outputs if no action starts.
        cone_routines: [program, candidate] the routine that writes the candidate's changes to the trial rows.
        probe_routines: [program, candidate] a short routine that changes a row wherever the cone does; 0 for none.
        changed_offsets: [routine + 1] offsets into `changed_rows`.
        changed_rows: The rows whose trial row a cone or a probe writes.
        output_offsets: [routine + 1] offsets into `changed_outputs`.
        changed_outputs: The outputs among those rows.
        trial_offset: The distance from a row to its trial row.
        early: The stage before the action.
        late: The stage after it.
        shifts: [copy, 2] the target and source rows that advance the slots by one step.
        action_planes: [relevant action, 2] the first and the end of its planes.
        candidate_plane: [candidate] the plane of its choice.
        output_rows: [output] the row.
        feature_count: The number of outputs that are features.
        reward_outputs: The outputs that have a reward at some step.
        reward_weights: [step, output] the undiscounted reward for each unit of the output.
        true_reward_weight: The weight of the true reward in training. The rest is that of the reward that the belief
            predicts, which has far less variance, but is biased if hidden nodes are correlated.
        value_scales: [step] the value of an afterstate for each unit of the network's output; 0 from the last reward.
        time_rows: The rows of the features of the remaining time.
        time_values: [step, time feature] their values.
    """

    code: Code
    program_by_step: Ints
    node_routines: Rows
    idle_routines: Rows
    cone_routines: Rows
    probe_routines: Rows
    changed_offsets: Rows
    changed_rows: Rows
    output_offsets: Rows
    changed_outputs: Rows
    trial_offset: int
    early: Stage
    late: Stage
    shifts: Rows
    action_planes: Rows
    candidate_plane: Rows
    output_rows: Rows
    feature_count: int
    reward_outputs: Rows
    reward_weights: Singles
    true_reward_weight: float
    value_scales: Singles
    time_rows: Rows
    time_values: Singles
