"""The published JSON Schema of a mission file."""

import json

import jsonschema
import pytest
import yaml

from stratagem.agent.formats.json_schema import build_mission_schema
from tests.support.environment import PROJECT_ROOT
from tests.support.mission_texts import GRID_MISSION, SMALL_MISSION


@pytest.fixture(scope="module")
def published_schema():
    return json.loads((PROJECT_ROOT / "docs/mission.schema.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def validator(published_schema):
    return jsonschema.validators.validator_for(published_schema)(published_schema)


def test_published_schema_is_current(published_schema):
    assert published_schema == build_mission_schema(), "regenerate it with `stratagem schema`"


def test_published_schema_is_valid(validator, published_schema):
    validator.check_schema(published_schema)


def test_schema_accepts_examples(validator):
    for path in (PROJECT_ROOT / "simulations").rglob("*.yaml"):
        validator.validate(json.loads(json.dumps(yaml.safe_load(path.read_text()))))


def test_schema_rejects_unknown_key(validator):
    assert not validator.is_valid(yaml.safe_load(SMALL_MISSION) | {"horizn": 2})


def test_schema_accepts_placeholder_for_number(validator):
    validator.validate(yaml.safe_load(GRID_MISSION))


def test_schema_rejects_other_text_for_number(validator):
    assert not validator.is_valid(yaml.safe_load(GRID_MISSION.replace("<line.homes>", "heavy")))
