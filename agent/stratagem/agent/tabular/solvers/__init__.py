"""Solvers for Markov decision processes, fully or partially observed, whose states are enumerated.

- `problem`: their input, as sparse arrays.
- `solver`: the entry point, which selects the method from the problem's structure.
- `dynamic_programming`: backward induction and modified policy iteration.
- `partition`: the mixed-observability structure of a problem.
- `value_bounds`, `alpha_vectors`, `sawtooth`, `columns`: lower and upper bounds on the value of beliefs.
- `expansion`, `backup`, `belief_batches`: the kernels that improve those bounds.
- `point_based`, `policy_trials`, `heuristic_trials`, `search_state`: the search that selects the beliefs to back up.
- `offline_search`, `packed_vectors`, `policy_evaluation`: a long search, its compact result, and that policy's value.
- `nominal_plan`: an open-loop plan from the solution.
"""
