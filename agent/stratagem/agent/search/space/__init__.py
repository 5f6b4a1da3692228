"""The search space: feasible plans as integer vectors, with enumeration, repair and neighborhood moves."""
