"""Monte Carlo inference: bit-sliced forward simulation, and sampling of the hidden ancestors of evidence."""
