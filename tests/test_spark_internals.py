"""Only spark/internals.py and spark/serializer.py use PySpark's private APIs or Py4J."""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "spark_cf"
EXEMPT_FILES = {PACKAGE_DIRECTORY / "spark" / name for name in ("internals.py", "serializer.py")}

PRIVATE_MODULE_PATTERN = r"py4j|pyspark\.(serializers|java_gateway)|pyspark(\.\w+)*\._[^_]"
# Flagged even if spark-cf defines the same name, or this version of PySpark does not.
JVM_ATTRIBUTE_PATTERN = r"_j(vm|sc|df|rdd\w*|sparkSession|broadcast)|_gateway|_java_\w+"
# pyspark.ml's protocol for subclasses.
ML_EXTENSION_HOOKS = {
    "_fit",
    "_transform",
    "_evaluate",
    "_set",
    "_setDefault",
    "_resetUid",
    "_paramMap",
    "_defaultParamMap",
}
NAMEDTUPLE_MEMBERS = {"_replace", "_asdict", "_fields", "_make"}


@cache
def list_pyspark_private_names():
    """Return the private methods and attributes that the installed PySpark defines."""
    root = Path(find_spec("pyspark").origin).parent
    paths = [*root.glob("*.py")]
    for subpackage in ("core", "sql", "ml", "errors"):
        paths.extend((root / subpackage).rglob("*.py"))
    pattern = re.compile(r"(?:def |self\.|^    )(_[a-zA-Z]\w*)", re.MULTILINE)
    names = {name for path in paths for name in pattern.findall(path.read_text("utf-8"))}
    return names - ML_EXTENSION_HOOKS - NAMEDTUPLE_MEMBERS


def is_self_attribute(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def list_defined_names(tree):
    """Return the functions, variables and instance attributes that a module defines."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and is_self_attribute(node):
            names.add(node.attr)
    return names


def find_private_uses(source):
    """Yield the line number and name of each private PySpark attribute or import in `source`."""
    tree = ast.parse(source)
    private_names = list_pyspark_private_names() - list_defined_names(tree)
    for node in ast.walk(tree):
        attribute_names = []
        imported_names = []
        match node:
            case ast.Attribute(attr=name):
                attribute_names = [name]
            case ast.Call(
                func=ast.Name("getattr" | "setattr" | "hasattr"),
                args=[_, ast.Constant(str(name)), *_],
            ):
                attribute_names = [name]
            case ast.Import(names=aliases):
                imported_names = [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases):
                imported_names = [f"{module}.{alias.name}" for alias in aliases]
        for name in attribute_names:
            if name in private_names or re.fullmatch(JVM_ATTRIBUTE_PATTERN, name):
                yield node.lineno, name
        for name in imported_names:
            if re.match(PRIVATE_MODULE_PATTERN, name):
                yield node.lineno, name


def test_package_uses_private_pyspark_apis_only_in_exempt_files():
    violations = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{line_number}: {name}"
        for path in sorted(set(PACKAGE_DIRECTORY.rglob("*.py")) - EXEMPT_FILES)
        for line_number, name in find_private_uses(path.read_text("utf-8"))
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("source", "expected_names"),
    [
        ("spark._jvm.System.gc()", ["_jvm"]),
        ("self._jdf = dataframe._jdf", ["_jdf", "_jdf"]),
        ("SparkContext._ensure_initialized()", ["_ensure_initialized"]),
        ("getattr(context, '_temp_dir')", ["_temp_dir"]),
        ("import py4j.protocol", ["py4j.protocol"]),
        ("from pyspark import serializers", ["pyspark.serializers"]),
        ("from pyspark.sql.types import _parse", ["pyspark.sql.types._parse"]),
        ("from pyspark import __version__", []),
        ("model._resetUid(uid)", []),
        ("self._conf = other._conf", []),
    ],
)
def test_scanner_reports_only_private_pyspark_names(source, expected_names):
    assert [name for _, name in find_private_uses(source)] == expected_names
