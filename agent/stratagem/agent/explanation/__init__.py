"""Explanations of a plan. `explainer` is the entry point, and each analysis is a module that uses `context`.

| module | analysis |
|---|---|
| `ablation` | the contribution of each action |
| `sensitivity`, `switching_thresholds` | one-way sensitivity to each parameter, and where the best plan changes |
| `value_of_information` | the expected value of perfect information about each variable |
| `failure_modes` | the likeliest failed goals, with the states that are associated with them |
| `pareto_front` | the trade-off between cost, mean and risk |

`run_explainer` explains the advice of a run instead, by the values of the joint actions from `candidate_actions`.
"""
