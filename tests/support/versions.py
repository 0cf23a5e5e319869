"""Skipping what an old PostgreSQL cannot run."""

import re

import pytest

_STANDARD_BODY = re.compile(r"\breturns \w+ (immutable |stable )?(return|begin atomic)\b")


def since(rig, version):
    if rig.postgres.version < version:
        pytest.skip(f"it needs PostgreSQL {version}")


def needs_for(rig, definitions):
    if _STANDARD_BODY.search(definitions):
        since(rig, 14)
