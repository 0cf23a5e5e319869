"""The JSON Schema and the settings tables, made from the model. `make reference` writes them."""

import json
import re
import sys
from pathlib import Path

from pgweir.config.load import FLAGGED, flag_of, variable_of
from pgweir.config.model import Config, Database, Section, User


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Config.model_json_schema()}
    return json.dumps(schema, indent=2) + "\n"


def with_tables(page: str) -> str:
    """`page`, with the text between each pair of markers made anew."""
    sections: dict[str, type[Section]] = {"top-level": Config, "database": Database, "user": User}
    for marker, section in sections.items():
        opening = f"<!-- {marker} settings -->\n"
        table = _table(section).replace("\\", "\\\\")
        page = re.sub(f"(?s){opening}.*?<!-- end -->", f"{opening}{table}<!-- end -->", page)
    return page


def _table(section: type[Section]) -> str:
    rows = ["| key | default | flag and variable | meaning |", "|---|---|---|---|"]
    for name, field in section.model_fields.items():
        default = "" if field.is_required() or field.default_factory else f"`{json.dumps(field.default)}`"
        flagged = f"`{flag_of(name)}`, `{variable_of(name)}`" if name in FLAGGED and section is not User else ""
        rows.append(f"| `{name}` | {default.replace(chr(34), '')} | {flagged} | {field.description} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    schema_file, page_file = map(Path, sys.argv[1:])
    schema_file.write_text(json_schema())
    page_file.write_text(with_tables(page_file.read_text()))
