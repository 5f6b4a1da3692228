"""The fidelity of an evaluation: an inference method with its sample sizes, which trade accuracy for time."""

from typing import Literal, NamedTuple

from stratagem.agent.inference.parameters.sampling import REPLICATE_COUNT

# Numbers of parameter samples.
MAX_SAMPLE_COUNT = 4096
MAX_MONTE_CARLO_SAMPLE_COUNT = 1024
# Selects the one sample at the parameters' means. It gives neither the mean nor a bound if a parameter is used twice.
MEAN_SAMPLE_COUNT = 1
MIN_SAMPLE_COUNT = 4 * REPLICATE_COUNT

# More parameter samples improve the mean, and more scenarios for each improve the standard deviation. To save time,
# the scenarios are reduced first if there are at most this many samples, in all or for each word.
_PREFERRED_SAMPLE_COUNT = 256
_PREFERRED_SAMPLES_PER_WORD = 32


class Fidelity(NamedTuple):
    """An inference method with its sample sizes.

    Attributes:
        method: The inference method.
        sample_count: The number of parameter samples. The exact and factored methods enumerate the parameters instead
            if they can, unless it is `MEAN_SAMPLE_COUNT`.
        words_per_sample: For the sampled method, the words of 64 scenarios for each parameter sample.
        replicate_count: The number of independent groups of parameter samples.
        is_tabulated: For the exact method, whether all plans are evaluated at the first call.
        moment_order: If above 0, the samples are quadrature nodes that give the moments up to this order exactly.
    """

    method: Literal["exact", "sampled", "factored"]
    sample_count: int
    words_per_sample: int = 1
    replicate_count: int = REPLICATE_COUNT
    is_tabulated: bool = False
    moment_order: int = 0

    def is_reducible(self, min_sample_count: int) -> bool:
        """Return whether the sample sizes are above one word for each of `min_sample_count` samples."""
        return self.sample_count > min_sample_count or self.words_per_sample > 1

    def halve_cost(self) -> Fidelity:
        """Return a copy with half the scenarios for each parameter sample, or half the parameter samples."""
        preferred_sample_count = max(_PREFERRED_SAMPLE_COUNT, _PREFERRED_SAMPLES_PER_WORD * self.words_per_sample)
        if self.words_per_sample > 1 and self.sample_count <= preferred_sample_count:
            return self._replace(words_per_sample=self.words_per_sample // 2)
        return self._replace(sample_count=self.sample_count // 2)
