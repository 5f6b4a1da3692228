"""The correspondence between one step's choices, which are a row of a plan matrix, and the options of a `PlanSpace`."""

import numpy as np

from stratagem.agent.runtime.arrays import UNKNOWN, Ints, States
from stratagem.agent.search.space.plan_space import PlanSpace


class StepOptions:
    """The options that decide each action's choice at one step.

    Args:
        space: The plans.
        step: The first step that is not completed.
        preferred_options: Where several schedules have the same choice at `step`, one of these is used. Otherwise the
            cheapest is.

    Attributes:
        open_actions: [open action] the actions that some option starts at `step`.
        genes: [open action] the gene that decides the action's choice.
        option_by_choice: [open action, choice] the option's index in the constraint table, or `UNKNOWN`.
    """

    def __init__(self, space: PlanSpace, step: int, preferred_options: Ints | None = None) -> None:
        constraints = space.constraints
        starting_options = constraints.compute_step_options()[constraints.step == step]
        step_choice = np.zeros(len(constraints.choice), np.int64)  # [option]
        step_choice[starting_options] = constraints.choice[starting_options]
        self._space = space
        self.genes = np.unique(space.gene_by_option[starting_options])
        self.open_actions = constraints.action[self.genes]
        self.option_by_choice = np.full((len(self.genes), step_choice.max(initial=0) + 1), UNKNOWN)
        options = np.arange(len(step_choice))[::-1]  # Of several assignments to one element, the last remains.
        if preferred_options is not None:
            options = np.append(options, preferred_options)
        options = options[np.isin(space.gene_by_option[options], self.genes)]
        self.option_by_choice[self.genes.searchsorted(space.gene_by_option[options]), step_choice[options]] = options

    def find_options(self, choices: States) -> Ints:
        """Return the option [row, open action] of `choices` [row, action], or `UNKNOWN` where there is none."""
        open_choices = choices[:, self.open_actions]
        max_choice = self.option_by_choice.shape[1] - 1
        options = self.option_by_choice[np.arange(len(self.genes)), open_choices.clip(max=max_choice)]
        return np.where(open_choices <= max_choice, options, UNKNOWN)

    def encode_options(self, options: Ints) -> States:
        """Return the plans [row, gene] that take `options` [row, open action], and the default in all other groups."""
        plans = np.zeros((len(options), self._space.gene_count), np.int16)
        plans[:, self.genes] = options - self._space.constraints.option_offsets[self.genes]
        return plans
