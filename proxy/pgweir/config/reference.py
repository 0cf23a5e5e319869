"""Generates the JSON Schema and the settings tables in docs/ from the model and the ini keys: `make reference`."""

import json
import re
import sys
from pathlib import Path

from pgweir.config.fields import Section
from pgweir.config.ini.keys import AUTH_QUERY, KEYS, Support
from pgweir.config.load import FLAGGED, flag_of, variable_of
from pgweir.config.model import Config, FleetSettings, PeerSettings
from pgweir.config.schema import schema_of
from pgweir.config.sections import ApplicationSettings, Database, HostSettings, User


def json_schema() -> str:
    return json.dumps(schema_of(Config), indent=2) + "\n"


def with_tables(page: str) -> str:
    """Return `page` with the table between each pair of markers regenerated."""
    sections: dict[str, type[Section]] = {
        "top-level": Config,
        "fleet": FleetSettings,
        "peer": PeerSettings,
        "database": Database,
        "host": HostSettings,
        "user": User,
        "application": ApplicationSettings,
    }
    tables = {f"{name} settings": _table(section) for name, section in sections.items()}
    tables |= {f"keys: {support.value}": _keys(support) for support in Support}
    for marker, table in tables.items():
        opening = f"<!-- {marker} -->\n"
        page = re.sub(f"(?s){opening}.*?<!-- end -->", opening + table.replace("\\", "\\\\") + "<!-- end -->", page)
    return page


def _table(section: type[Section]) -> str:
    rows = ["| key | default | flag and variable | meaning |", "|---|---|---|---|"]
    for name, field in section.fields.items():
        default = "" if field.is_required or field.default == {} else f"`{json.dumps(field.default, default=str)}`"
        full_name = f"fleet_{name}" if section is FleetSettings else name
        has_flag = full_name in FLAGGED and section not in (User, ApplicationSettings, PeerSettings)
        flagged = f"`{flag_of(full_name)}`, `{variable_of(full_name)}`" if has_flag else ""
        rows.append(f"| `{name}` | {default.replace(chr(34), '')} | {flagged} | {field.description} |")
    return "\n".join(rows) + "\n"


def _keys(support: Support) -> str:
    rows = [f"| key | default | {'in YAML' if support is Support.WORKS else 'why'} |", "|---|---|---|"]
    for name, key in KEYS.items():
        if key.support is support:
            default = "a query of `pg_authid`" if key.default == AUTH_QUERY else key.default and f"`{key.default}`"
            meaning = "; ".join(filter(None, [key.setting and f"`{key.setting}`", key.note]))
            rows.append(f"| `{name}` | {default} | {meaning} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    schema_file, *page_files = map(Path, sys.argv[1:])
    schema_file.write_text(json_schema())
    for page_file in page_files:
        page_file.write_text(with_tables(page_file.read_text()))
