"""Rules about the source that no linter checks."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "proxy/pgweir"
SESSION_MODULE = "session/state.py"
NAMES_OF_A_SESSION = {"session", "self.session", "self._session"}


@pytest.fixture(scope="module")
def modules():
    return {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def assigned(tree, owners):
    """The attributes of any of `owners` that are the target of an assignment of any form, or of del."""
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load) and ast.unparse(node.value) in owners
    ]


def child(tree, name):
    return next(node for node in tree.body if getattr(node, "name", None) == name)


def test_every_module_has_a_docstring(modules):
    assert SESSION_MODULE in modules
    assert [name for name, tree in modules.items() if not ast.get_docstring(tree)] == []


def test_only_its_own_module_assigns_a_sessions_fields(modules):
    constructor = child(child(modules[SESSION_MODULE], "Session"), "__init__")
    fields = {node.attr for node in assigned(constructor, {"self"})}
    assert fields
    outside = [
        f"{name}:{node.lineno}: {ast.unparse(node)}"
        for name, tree in modules.items()
        if name != SESSION_MODULE
        for node in assigned(tree, NAMES_OF_A_SESSION)
        if node.attr in fields
    ]
    assert outside == [], "call a method of Session instead"


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("session.pin = None", True),
        ("self.session.pin |= more", True),
        ("before, self._session.pin = 1, 2", True),
        ("self.session = session.pin", False),
    ],
)
def test_which_statements_count_as_assignments(code, found):
    assert bool(assigned(ast.parse(code), NAMES_OF_A_SESSION)) == found
