"""A policy file is validated when it is read, and files of format version 1 stay readable."""

import base64
import gzip
import json
import zlib
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from operator import getitem

import numpy as np
import pytest

from stratagem.agent import InvalidInput, Mission, Report
from stratagem.agent.policy import file_format
from stratagem.agent.policy.stored_arrays import StoredArray
from tests.support.environment import PROJECT_ROOT
from tests.support.policy_missions import FOLLOWING, MACHINE, MISSION_BY_METHOD

REPLACEMENT_VALUES = [-1, 10**30, "x", None, [], {}, 0, 1e308, [[]], True]


def list_value_paths(value, path=()):
    """Return the path of each value in a JSON document, with only the first two elements of each list."""
    children = {}
    if isinstance(value, dict | list):
        children = value if isinstance(value, dict) else dict(enumerate(value[:2]))
    return [path, *(subpath for key, child in children.items() for subpath in list_value_paths(child, (*path, key)))]


def replace_value(policy_file, path, value):
    document = deepcopy(json.loads(policy_file))
    reduce(getitem, path[:-1], document)[path[-1]] = value
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"format": "stratagem-policy", "vers', "is not valid JSON"),
        (b"\x80\x04\x95", "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b'{"steps": []}', "is not a policy file"),
        (b"[]", "is not a policy file"),
        (b'{"format": "stratagem-policy", "version": 2}', "version: must be from 1 to 1, got 2; upgrade"),
        (b'{"format": "stratagem-policy", "version": 1}', "mission_digest: this key is required"),
        (b"\x1f\x8b\x00", "is a corrupt gzip file"),
    ],
    ids=range(9),
)
def test_malformed_file_is_rejected(any_agent, machine, content, message):
    with pytest.raises(InvalidInput, match=f"^policy_file.* ?{message}"):
        any_agent.start_run(machine.mission, policy_file=content)


def test_missing_file_is_rejected(agent, machine, tmp_path):
    with pytest.raises(InvalidInput, match="policy_file: cannot be read"):
        agent.start_run(machine.mission, policy_file=tmp_path / "missing.json")


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_oversized_file_is_rejected(agent, machine, monkeypatch, encode):
    monkeypatch.setattr(file_format, "MAX_POLICY_BYTES", 2**20)
    with pytest.raises(InvalidInput, match="is larger than 1 MiB"):
        agent.start_run(machine.mission, policy_file=encode(machine.policy_file + b" " * 2**20))


def test_policy_for_another_mission_is_rejected(any_agent, machine):
    with pytest.raises(InvalidInput, match="is a policy for another mission"):
        any_agent.start_run(Mission.parse(MACHINE | {"horizon": 5}), policy_file=machine.policy_file)


def test_unknown_method_is_rejected(agent, machine):
    with pytest.raises(InvalidInput, match=r"policy_file\.method: no method 'magic'"):
        agent.start_run(machine.mission, policy_file=replace_value(machine.policy_file, ["method"], "magic"))


@pytest.mark.parametrize("value_count", [2, pytest.param(len(REPLACEMENT_VALUES), marks=pytest.mark.slow)])
def test_any_replaced_value_is_rejected_or_harmless(agent, solved, value_count):
    parameters = json.loads(solved.policy_file)["parameters"]
    for path in list_value_paths(parameters, ("parameters",)):
        for value in REPLACEMENT_VALUES[:value_count]:
            with suppress(InvalidInput):
                policy_file = replace_value(solved.policy_file, path, value)
                run = agent.start_run(solved.mission, FOLLOWING, policy_file=policy_file)
                assert agent.observe(run.id, Report(step=1, done=run.decision.act)).step == 2


@pytest.mark.parametrize("states", [[[0], [2]], [[-1], [1]], [[1], [1]]])
def test_invalid_state_table_is_rejected(agent, machine, states):
    array = StoredArray.from_array(np.array(states), "int16").model_dump()
    policy_file = replace_value(machine.policy_file, ["parameters", "table", "states", "states"], array)
    with pytest.raises(InvalidInput, match="must list each of the mission's reachable states once"):
        agent.start_run(machine.mission, policy_file=policy_file)


def test_array_round_trip_is_exact():
    array = np.random.default_rng(0).normal(size=(3, 4))
    assert np.array_equal(StoredArray.from_array(array, "float64").to_array("float64", (3, None), ()), array)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "int64"}, "must be float64"),
        ({"shape": [1, 2]}, r"must be \[any\]"),
        ({"shape": [2**28]}, "must need at most"),
        ({"data": "?"}, "is not zlib data"),
        ({"data": base64.b64encode(zlib.compress(bytes(10**6))).decode()}, "must hold the 16 bytes"),
        ({"data": StoredArray.from_array(np.array([0, np.nan]), "float64").data}, "must have finite numbers"),
    ],
)
def test_invalid_array_is_rejected(fields, message):
    array = StoredArray.from_array(np.zeros(2), "float64").model_copy(update=fields)
    with pytest.raises(InvalidInput, match=message):
        array.to_array("float64", (None,), ())


@pytest.mark.parametrize("method", MISSION_BY_METHOD)
def test_file_of_version_1_is_readable(agent, method):
    path = PROJECT_ROOT / f"tests/policy/version_1/{method}.json"
    assert agent.start_run(MISSION_BY_METHOD[method], FOLLOWING, policy_file=path).decision.policy_source == "saved"
