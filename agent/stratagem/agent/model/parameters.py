"""Parameters: the uncertain probabilities of a mission.

A parameter is a categorical distribution over its *labels*, with a prior. A parameter sample is a vector with one
*column* for each label of each parameter. A redrawn parameter has a separate block of columns for each step from 0.
The first column of a block, its *offset*, identifies it.
"""

from dataclasses import dataclass

from stratagem.agent.errors import FieldPath
from stratagem.agent.model.distributions import ParameterDistribution


@dataclass(frozen=True)
class Parameter:
    """An uncertain probability or categorical distribution.

    Attributes:
        name: Its name in results.
        labels: The state names that its columns refer to; None for a single probability, which has the columns
            true and false.
        prior: Its prior distribution.
        is_redrawn: Whether it has an independent value at each step.
        first_column: The offset of its columns, at step 0 if it is redrawn.
        label_count: The number of its columns per block.
        forgetting_rate: The fraction of the evidence that is discarded at each step.
        field_path: The path of its prior in the mission.
    """

    name: str
    labels: tuple[str, ...] | None
    prior: ParameterDistribution
    is_redrawn: bool
    first_column: int
    label_count: int
    forgetting_rate: float
    field_path: FieldPath

    def list_offsets(self, horizon: int) -> range:
        """Return the offset of each of its blocks: one, or one for each step from 0 to `horizon` if it is redrawn."""
        block_count = horizon + 1 if self.is_redrawn else 1
        return range(self.first_column, self.first_column + block_count * self.label_count, self.label_count)

    def apply_forgetting(self, posterior: ParameterDistribution, step_count: int) -> ParameterDistribution:
        """Return `posterior` after `step_count` steps of exponential forgetting toward the prior."""
        if not self.forgetting_rate:
            return posterior
        forgotten_fraction = 1 - (1 - self.forgetting_rate) ** step_count
        # A posterior has the class of its prior, which the types cannot express.
        return posterior.shrink_to_prior(self.prior, forgotten_fraction)  # type: ignore[arg-type]
