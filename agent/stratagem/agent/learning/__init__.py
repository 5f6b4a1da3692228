"""Learning of a discrete Bayesian network from a table of cases.

`learner` is the entry point. `dataset`, `labels` and `discretization` encode the data as state indices.
`structure_learning` finds the arcs. `parameter_learning` and `latent_variables` fit the tables by
expectation-maximization, with the kernel in `expectation_step`.
"""
