"""The options and the results of `learn`."""

from typing import Annotated, NamedTuple

from pydantic import Field

from stratagem.agent.formats.networks.bayesian_network import Network
from stratagem.agent.learning.discretization import MAX_CATEGORIES
from stratagem.agent.responses import ResponseModel
from stratagem.agent.validation import Name, Names, ValidatedModel


class Learning(ValidatedModel):
    """The options for learning a network.

    Attributes:
        require: `(parent, child)` arcs that the learned structure must have.
        forbid: `(parent, child)` arcs that it must not have.
        ignore: Columns to leave out.
        exact_labels: Columns in which every spelling is a separate category, and only an empty cell is missing.
        normalize_labels: Columns in which letter case never matters, and every marker such as `NA` or `none` is a
            missing value.
        bins: The number of equal-frequency bins for a numeric column.
        max_parents: The maximum number of parents of a node in the learned structure.
        seed: The seed for restarts and for the sampling of missing values.
    """

    require: list[tuple[Name, Name]] = []
    forbid: list[tuple[Name, Name]] = []
    ignore: Names = []
    exact_labels: Names = []
    normalize_labels: Names = []
    bins: Annotated[int, Field(ge=2, le=MAX_CATEGORIES)] = 3
    max_parents: Annotated[int, Field(ge=0, le=12)] = 4
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0


class LearningNotes(ResponseModel):
    """How the data was interpreted, and what it leaves undetermined.

    Attributes:
        rows: The number of rows that have at least one value.
        empty_cells: The number of missing values in those rows.
        nodes: The number of nodes.
        arcs: The `(parent, child)` arcs of the network.
        reversible: The learned arcs whose direction the data cannot identify.
        cuts: The bin edges of each node that discretizes a number.
        left_out: The reason for each column that was not used.
        latent: The nodes that have no value in any row.
        merged_labels: By column, the state that each other spelling was read as.
        missing_markers: By column, the row count of each marker that was read as a missing value.
        kept_labels: By column, the states that resemble a marker or differ from another only by case.
    """

    rows: int
    empty_cells: int
    nodes: int
    arcs: list[tuple[str, str]]
    reversible: list[tuple[str, str]]
    cuts: dict[str, list[float]]
    left_out: dict[str, str]
    latent: list[str] = []
    merged_labels: dict[str, dict[str, str]] = {}
    missing_markers: dict[str, dict[str, int]] = {}
    kept_labels: dict[str, list[str]] = {}


class LearningResult(NamedTuple):
    """The result of `learn`.

    Attributes:
        network: The learned network. Its row counts become Dirichlet priors in a mission.
        notes: How the data was interpreted, and what it leaves undetermined.
    """

    network: Network
    notes: LearningNotes
