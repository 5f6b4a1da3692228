"""Generation of the mission file's JSON Schema, for editors and other tools.

pydantic's schema describes a mission after set expansion. A file may have a `<set>` placeholder instead of any value,
so the generator also accepts such a string wherever it would expect another type.
"""

from typing import Any, override

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from stratagem.agent.model.schema.mission import Mission

_PLACEHOLDER_PATTERN = "<[^<>]+>"


def build_mission_schema() -> dict[str, Any]:
    """Return the JSON Schema of a mission file."""
    schema = Mission.model_json_schema(schema_generator=_MissionSchemaGenerator)
    return {"$schema": _MissionSchemaGenerator.schema_dialect} | schema


def _allow_placeholder(schema: JsonSchemaValue) -> JsonSchemaValue:
    """Extend the schema of one non-string type by strings that contain a placeholder."""
    return schema | {"type": [schema["type"], "string"], "pattern": _PLACEHOLDER_PATTERN}


class _MissionSchemaGenerator(GenerateJsonSchema):
    """A schema generator that allows placeholders and omits field titles."""

    @override
    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        # `oneOf` would be wrong: the alternatives overlap, since a name may look like a number.
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    @override
    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return _allow_placeholder(super().float_schema(schema))

    @override
    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return _allow_placeholder(super().int_schema(schema))

    @override
    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return _allow_placeholder(super().bool_schema(schema))

    @override
    def list_schema(self, schema: core_schema.ListSchema) -> JsonSchemaValue:
        json_schema = super().list_schema(schema)
        json_schema.pop("minItems", None)  # One item with a placeholder may expand to many.
        return _allow_placeholder(json_schema)

    @override
    def literal_schema(self, schema: core_schema.LiteralSchema) -> JsonSchemaValue:
        return {"anyOf": [super().literal_schema(schema), {"type": "string", "pattern": _PLACEHOLDER_PATTERN}]}

    @override
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
