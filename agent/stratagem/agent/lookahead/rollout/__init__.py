"""Bit-parallel Monte Carlo evaluation of closed-loop policies.

The simulation is bit-sliced. A *row* is a 512-bit vector with one bit for each scenario of a *block*. A node with n
states has n - 1 rows, its *bit planes*: one for each state but state 0. A *literal* is twice a row's index, plus 1 if
it is negated. One instruction thus advances 512 scenarios, in each of which the policy may act differently.

- `multiplexers`, `diagram_compiler`, `step_program`: compile one step of the mission to bitwise instructions.
- `reward_terms`, `legality_checks`: compile the rewards, and the tests of `legal`, for those programs.
- `bernoulli_pool`: the random bit masks that those instructions read.
- `rollout_model`: caches that precomputation for a mission.
- `decision_list`: the representation of a policy.
- `kernel_data`, `inputs`: the kernel's arguments, and their construction from a belief.
- `kernel`: the simulation loop.
- `action_selection`, `joint_conditions`, `bit_operations`: its subroutines.
- `policy_evaluator`: scores policies on common random numbers.
- `policy_comparison`, `successive_halving`: compare policies within a budget.
"""
