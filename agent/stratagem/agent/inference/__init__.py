"""Probabilistic inference on a compiled mission: the belief given a history, and the value of a plan.

A plan is evaluated in four stages:

1. `pruning` unrolls the dynamic Bayesian network into a `graph.Graph` that holds only the relevant variables.
2. `query` states the outputs to compute, such as the objective and the probability of each constraint.
3. `engine` builds an `evaluator` on samples of the uncertain parameters (`parameters`). That computes the outputs for
   each sample by variable elimination (`exact`), Monte Carlo simulation (`sampling`, refined by `rare_events`) or
   `mean_field` propagation. `adaptive_evaluation` increases the number of samples until the result is precise enough.
4. `summary` reduces the samples to means, standard deviations and standard errors.

`plan_evaluation` runs all four stages for one plan, and `marginals` the last three for posterior marginals. `belief`
holds filtering and the posterior of a run.
"""
