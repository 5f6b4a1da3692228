"""The list of families, and the execution of their cases."""

import traceback
from dataclasses import dataclass
from importlib import import_module

from stratagem.agent import ImpossibleObservation, Infeasible
from tests.calibration.criteria import CaseResult


@dataclass(frozen=True)
class CaseCounts:
    """The number of seeds, from 0, in the default tests and in the slow tests."""

    sample: int
    full: int


FAMILIES = {
    "skewed_priors": CaseCounts(sample=12, full=500),
    "dirichlet_chains": CaseCounts(sample=5, full=200),
    "risk_criteria": CaseCounts(sample=6, full=250),
    "rare_narrow": CaseCounts(sample=8, full=400),
    "rare_wide": CaseCounts(sample=1, full=100),
    "common_causes": CaseCounts(sample=3, full=100),
    "hidden_chains": CaseCounts(sample=1, full=40),
    "extreme_runs": CaseCounts(sample=3, full=100),
    "extreme_queries": CaseCounts(sample=8, full=300),
    "grid_counts": CaseCounts(sample=1, full=30),
    "constrained_runs": CaseCounts(sample=6, full=150),
    "simulated_runs": CaseCounts(sample=0, full=8),
}


def generate_case(family, seed, **options):
    return import_module(f"tests.calibration.families.{family}").generate_case(seed, **options)


def run_case(agent, case, seed):
    """Return the `CaseResult` of `case`. Every case is feasible and possible, so any exception is a failure."""
    result = CaseResult(seed)
    try:
        case.check_agent(agent, result)
    except Infeasible as error:
        result.add_failure("false-infeasible", str(error))
    except ImpossibleObservation as error:
        result.add_failure("false-impossible", str(error))
    except Exception:
        result.add_failure("exception", traceback.format_exc(limit=-2))
    return result
