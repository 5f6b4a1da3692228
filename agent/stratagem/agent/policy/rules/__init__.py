"""Short decision lists that a person can read, optimized by simulation. `fitting` is the entry point.

- `language`, `printing`: the rules, and their text.
- `families`, `features`, `vocabulary`: what the rules of one mission may read and start.
- `kernel`, `command_tables`, `simulator`: the returns of a list, in the simulator of `lookahead.value_learning`.
- `demonstrations`, `imitation`: first lists, fitted to the decisions of the solved policy.
- `mutation`, `search`: stochastic local search on those returns.
"""
