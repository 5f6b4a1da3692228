"""The compiler that lowers a mission to a dynamic Bayesian network of decision diagrams. See `compiler`."""
