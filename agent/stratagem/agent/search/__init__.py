"""The search for the best open-loop plan.

`planner` has the entry points. `portfolio` chooses a `SearchAlgorithm` (see `algorithm`) for a `SearchProblem`:
`exhaustive`, `genetic`, `local_search`, or local search with branch and bound (`hybrid_search`). The algorithms take
their plans from `space` and score them through `scoring`.
"""
