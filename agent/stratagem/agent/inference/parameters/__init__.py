"""Integration over the uncertain parameters of a mission, by importance sampling or by quadrature.

A parameter is a probability vector over its *labels*, with a Dirichlet or a discrete prior. Its *offset* is the first
of its columns in the packed network, and identifies it.

| module | content |
|---|---|
| `sample_layout` | the rows and dimensions of a matrix of parameter samples |
| `sampling` | Latin hypercube sampling with importance weights |
| `proposal` | importance proposals, and the Gaussian copula prior |
| `adaptive_importance` | fits a proposal to the posterior |
| `importance_trials`, `proposal_updates`, `mode_search` | the steps of that fit |
| `tilting`, `tilt_fitting` | a defensive mixture proposal for rare outcomes, and its fit |
| `quadrature`, `component_quadrature` | exact integration by tensor products of Gauss rules |
| `grids` | finite grids of parameter values, for the filter's forward message |
"""
