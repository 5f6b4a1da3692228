"""Bayesian filtering: the joint posterior over hidden states and parameters, given the history of a run.

| module | content |
|---|---|
| `history`, `likelihoods` | the input: actions, observations and soft evidence |
| `filtering`, `checkpoint_policy` | the sliding-window filter, and when it replaces a window by a checkpoint |
| `conditioning`, `evidence_conflicts` | conditioning on a window, and the diagnosis of impossible evidence |
| `belief` | the result, whose queries are in `summary`, `parameter_posteriors`, `particles` and `preconditions` |
| `method_selection` | the choice between exact and sampled inference for those queries |
| `completed_rewards` | the rewards of the completed steps |
| `checkpoint` | the state of the filter at the start of a window |
| `message_checkpoint` | an exact checkpoint, from `forward_message`, `family_factors` and `log_factors` |
| `message_passing`, `message_ordering` | the variable elimination that advances a forward message |
| `conditional_tables`, `message_splicing`, `parameter_groups` | insert a forward message into a pruned graph |
| `projection` | an approximate checkpoint, from `projected_moments`, `clustering` and `projection_error` |
| `particle_statistics` | the estimates that a projection takes from one set of particles |
| `interface_checkpoint`, `interface_belief` | the checkpoint of an ongoing run, and its transfer to the next window |
"""
