"""The stored form of choice sets (format 1), and the reconstruction of the decision history from stored batches.

A record is one line of JSON with the keys `ids`, `persons`, `start` (the offsets), `candidates`, `chosen` (the
indices of the chosen rows) and `columns`, in which null is a missing number.
"""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import compress
from typing import NamedTuple

import numpy as np
from pydantic_core import from_json, to_json

from stratagem.agent.advisor.choice_sets import ChoiceSets, concatenate_choice_sets
from stratagem.agent.formats.tables.column_values import ColumnValues
from stratagem.agent.runtime.arrays import to_int_array

_CHOICE_DIGEST_BYTES = 6


class StoredBatch(NamedTuple):
    """Decisions that were stored together.

    Attributes:
        keys: [case] The key of each decision. A later decision replaces an earlier one with the same key.
        record: The serialized cases.
    """

    keys: list[str]
    record: str


class _CaseLocation(NamedTuple):
    """The position of a case in a sequence of batches. `case_index` counts across all batches."""

    batch_index: int
    case_index: int


def serialize_choice_sets(choice_sets: ChoiceSets) -> str:
    """Return the record of `choice_sets`."""
    columns = {
        name: values if isinstance(values, list) else values.tolist() for name, values in choice_sets.columns.items()
    }
    record = {
        "ids": choice_sets.ids,
        "persons": choice_sets.persons,
        "start": choice_sets.offsets.tolist(),
        "candidates": choice_sets.candidates,
        "chosen": np.flatnonzero(choice_sets.chosen).tolist(),
        "columns": columns,
    }
    return to_json(record, inf_nan_mode="null").decode()


def deserialize_choice_sets(text: str) -> ChoiceSets:
    """Return the choice sets of a record."""
    record = from_json(text)
    chosen = np.zeros(len(record["candidates"]))
    chosen[record["chosen"]] = 1
    columns: dict[str, ColumnValues] = {
        name: values if isinstance(values[0], str) else np.array(values, np.float64)
        for name, values in record["columns"].items()
    }
    return ChoiceSets(
        ids=record["ids"],
        persons=record["persons"],
        offsets=to_int_array(record["start"]),
        candidates=record["candidates"],
        columns=columns,
        chosen=chosen,
    )


def compute_choice_digests(decisions: ChoiceSets, unlisted_names: Sequence[str] = ()) -> list[str]:
    """Return a hash of the set of chosen names in each case, which tells a duplicate from a correction.

    Args:
        decisions: The cases with their choices.
        unlisted_names: Further chosen names, which have no row.
    """
    chosen = decisions.chosen.tolist()
    digests = []
    for rows in decisions.iterate_row_slices():
        names = sorted([*compress(decisions.candidates[rows], chosen[rows]), *unlisted_names])
        digests.append(blake2b("\0".join(names).encode(), digest_size=_CHOICE_DIGEST_BYTES).hexdigest())
    return digests


def load_decision_history(batches: Iterable[StoredBatch], recent_count: int) -> ChoiceSets:
    """Return the last decision for each key, in the order in which the keys first occurred.

    Args:
        batches: All stored batches, the oldest first.
        recent_count: Only the columns that all of this many latest decisions have are kept, so that a new model never
            requires a column that callers have stopped sending.
    """
    parts: list[ChoiceSets] = []
    location_by_key: dict[str, _CaseLocation] = {}
    case_count = 0
    for batch_index, batch in enumerate(batches):
        for case_index, key in enumerate(batch.keys, case_count):
            location_by_key[key] = _CaseLocation(batch_index, case_index)
        parts.append(deserialize_choice_sets(batch.record))
        case_count += len(parts[-1])

    locations = list(location_by_key.values())
    recent_batch_indices = {location.batch_index for location in locations[-recent_count:]}
    common_columns = set.intersection(*(set(parts[index].columns) for index in recent_batch_indices))
    for part in parts:
        for name in part.columns.keys() - common_columns:
            del part.columns[name]
    history = concatenate_choice_sets(parts)
    parts.clear()  # Release the memory before the next copy.
    if len(locations) == case_count:
        return history
    return history.select_cases(to_int_array(location.case_index for location in locations))
