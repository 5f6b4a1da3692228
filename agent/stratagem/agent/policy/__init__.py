"""Offline policy optimization, and the policy files that runs start from.

- `interface`: what a solution method implements; `methods` has the implementations.
- `solver`: the choice of a method, and the division of the time.
- `messages`: the policy file, and the input and results of `solve`.
- `stored_arrays`: numeric arrays in a policy file.
- `loading`: the validation of a file against its mission.
- `rules`: short decision lists for people to read.
"""
