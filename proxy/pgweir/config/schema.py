"""The JSON Schema of the settings model."""

from pathlib import Path
from typing import Any

from pgweir.config.fields import Field, Section

Schema = dict[str, Any]


def schema_of(top: type[Section]) -> Schema:
    definitions: Schema = {}
    schema = _of_section(top, definitions)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "$defs": _sorted(definitions), **schema}


def _of_section(section: type[Section], definitions: Schema) -> Schema:
    required = [name for name, field in section.fields.items() if field.is_required]
    return {
        "additionalProperties": False,
        "description": section.__doc__,
        "properties": {name: _sorted(_of_field(name, field, definitions)) for name, field in section.fields.items()},
        **({"required": required} if required else {}),
        "title": section.__name__,
        "type": "object",
    }


def _of_field(name: str, field: Field, definitions: Schema) -> Schema:
    schema: Schema
    if field.section is not None:
        definitions[field.section.__name__] = _of_section(field.section, definitions)
        reference = {"$ref": f"#/$defs/{field.section.__name__}"}
        schema = {"additionalProperties": reference, "type": "object"} if field.is_named else reference
    else:
        schema = (field.syntax and field.syntax.schema) or {"enum": field.choices, "type": "string"}
    if field.nullable:
        schema = {"anyOf": [*schema.get("anyOf", [schema]), {"type": "null"}]}
    schema = schema | {"description": field.description}
    if field.section is None or field.is_named:
        schema["title"] = name.replace("_", " ").title()
    if not field.is_required and field.default != {}:
        schema["default"] = str(field.default) if isinstance(field.default, Path) else field.default
    return schema


def _sorted(value: Any) -> Any:
    """Put keywords in alphabetical order. Settings keep the order of the model."""
    if isinstance(value, dict):
        return {key: value[key] if key == "properties" else _sorted(value[key]) for key in sorted(value)}
    return [*map(_sorted, value)] if isinstance(value, list) else value
