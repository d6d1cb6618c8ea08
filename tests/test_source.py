"""Rules that keep the source readable, which no linter checks. Nothing here is imported."""

import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "purejaxppo"
TREES = {x.relative_to(PACKAGE): ast.parse(x.read_text()) for x in sorted(PACKAGE.rglob("*.py"))}
NODES = [(file, node) for file, tree in TREES.items() for node in ast.walk(tree)]
DEFINITIONS = ast.Module | ast.ClassDef | ast.FunctionDef


def defined_name(node):
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return node.name
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return getattr(node, "attr", None) or getattr(node, "id", None)
    return None


def test_no_package_reads_anothers_private_names():
    owners = defaultdict(set)
    for file, node in NODES:
        owners[defined_name(node)].add(file.parts[0])
    read = [(file, x.attr) for file, x in NODES if isinstance(x, ast.Attribute)]
    read += [(file, x.name) for file, x in NODES if isinstance(x, ast.alias)]
    private = [(file, name) for file, name in read if re.match(r"_[^_]", name) and name in owners]
    # Named tuples have these two, and an adapter reads its suite's objects.
    private = [
        x for x in private if x[1] not in ("_fields", "_make") and "suites" not in x[0].parts
    ]
    assert private
    assert [(file, name) for file, name in private if file.parts[0] not in owners[name]] == []


def test_no_two_classes_have_one_name():
    names = Counter(node.name for _, node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["Config"]  # and language's


def test_a_docstring_names_its_subject():
    texts = [(file, ast.get_docstring(x) or "") for file, x in NODES if isinstance(x, DEFINITIONS)]
    assert [x for x in texts if re.match(r"(It|Its|They|Their|These|This is)\b", x[1])] == []
