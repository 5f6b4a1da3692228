"""The representation of a rollout policy: a decision list, stored as an integer array [rule, `RuleColumn`].

A rule reads: from its first to its last step, in each scenario where its guard holds, take its ground action if the
limits and `legal` allow that. At each step all rules fire in order, so earlier rules have priority for shared
resources. A *ground action* is one choice of one action, or one whole schedule (see `ConstraintCounters`).

A guard is a conjunction of literals on the rows of `PolicyFeatures`. Those depend only on past observations and
actions, so no policy can read hidden state. An open-loop plan is the special case in which each rule has one step and
a true guard.
"""

from enum import IntEnum

import numpy as np

from stratagem.agent.lookahead.rollout.diagram_compiler import TRUE_LITERAL
from stratagem.agent.model.constraint_counters import ConstraintCounters
from stratagem.agent.runtime.arrays import Ints


class RuleColumn(IntEnum):
    """The columns of a decision list."""

    RANK = 0  # Increases with the position in the list, and identifies the rule across mutations.
    GROUND_ACTION = 1
    FIRST_STEP = 2
    LAST_STEP = 3
    JOINT_MODE = 4  # A `JointMode`.
    GUARD = 5  # The first of `GUARD_LENGTH` literals. Unused ones are `TRUE_LITERAL`.


class JointMode(IntEnum):
    """How an option is tested against the `legal` conditions that couple actions. Rules have one of the first three.

    Where a checked or forced rule has fired and a condition is false after all rules, the kernel *completes* the
    command. It tries each option that affects a false condition, in a strict pass, a loose one, and a strict one.
    """

    CHECKED = 0  # It is not taken where it would falsify a condition.
    FORCED = 1  # It is taken even there, and relies on completion. This reaches actions that are legal only together.
    PLANNED = 2  # It is taken as in a fixed plan, whose illegal command the network replaces.
    STRICT_COMPLETION = 3  # It is taken where it satisfies a false condition and falsifies none.
    LOOSE_COMPLETION = 4  # It is taken where it satisfies a false condition or falsifies none.


GUARD_LENGTH = 4  # Literals.
RULE_WIDTH = RuleColumn.GUARD.value + GUARD_LENGTH
RANK_SPACING = 2**30  # Between consecutive rules of a new list, which leaves gaps for insertions.
NO_OP_POLICY = np.empty((0, RULE_WIDTH), np.int64)


def create_rules(
    ground_actions: Ints,
    first_step: Ints | int,
    last_step: Ints | int,
    guard: Ints | int = TRUE_LITERAL,
    joint_mode: JointMode = JointMode.CHECKED,
) -> Ints:
    """Return one rule, with rank 0, for each of `ground_actions`. The other arguments are broadcast over the rules."""
    rules = np.zeros((len(ground_actions), RULE_WIDTH), np.int64)
    rules[:, RuleColumn.GROUND_ACTION] = ground_actions
    rules[:, RuleColumn.FIRST_STEP] = first_step
    rules[:, RuleColumn.LAST_STEP] = last_step
    rules[:, RuleColumn.JOINT_MODE] = joint_mode
    rules[:, RuleColumn.GUARD :] = guard
    return rules


def concatenate_rules(*rule_lists: Ints) -> Ints:
    """Return one policy with the given rules in order, and with new ranks."""
    policy = np.concatenate(rule_lists)
    policy[:, RuleColumn.RANK] = RANK_SPACING * np.arange(1, len(policy) + 1)
    return policy


def convert_plan_to_policy(counters: ConstraintCounters, options: Ints) -> Ints:
    """Return the open-loop policy that takes `options` whatever is observed."""
    sorted_options = options[counters.decision_step[options].argsort(kind="stable")]
    steps = counters.decision_step[sorted_options]
    ground_actions = counters.ground_action[sorted_options]
    return concatenate_rules(create_rules(ground_actions, steps, steps, joint_mode=JointMode.PLANNED))


def restrict_to_later_steps(policy: Ints, step: int) -> Ints:
    """Return a copy of `policy` that acts only after `step`."""
    later_rules: Ints = policy[policy[:, RuleColumn.LAST_STEP] > step]
    later_rules[:, RuleColumn.FIRST_STEP] = later_rules[:, RuleColumn.FIRST_STEP].clip(step + 1)
    return later_rules


def shift_policy(policy: Ints, step_count: int, horizon: int) -> Ints:
    """Return `policy` for a receding window that has advanced by `step_count` steps, and still ends at `horizon`.

    A rule that lasted for several steps up to the horizon still lasts up to it.
    """
    first_steps = policy[:, RuleColumn.FIRST_STEP]
    last_steps = policy[:, RuleColumn.LAST_STEP]
    shifted = policy.copy()
    shifted[:, RuleColumn.FIRST_STEP] = (first_steps - step_count).clip(1)
    shifted[(last_steps < horizon) | (first_steps == last_steps), RuleColumn.LAST_STEP] -= step_count
    return shifted


def select_multistep_rules(policy: Ints) -> Ints:
    """Return the rules of `policy` that apply at more than one step."""
    rules: Ints = policy[policy[:, RuleColumn.FIRST_STEP] < policy[:, RuleColumn.LAST_STEP]]
    return rules
