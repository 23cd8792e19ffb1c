"""A package imports only from those before it, in Python and in C++."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent

PYTHON = (
    "_native v1 errors text sizes durations logs audit files threads addresses types credentials "
    "client __init__ connectors index tiers cluster node doctor workload cli __main__"
)
NATIVE = (
    "base types codec routing wire movers client dram index policy telemetry cache tiering store "
    "flash simulate server bindings bench tests fuzz"
)


def python_imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, part, *_ in (f"{name}.".split(".") for name in names):
            if top == "ctxmem":
                yield part if part in PYTHON.split() else "__init__"


def native_includes(file):
    return re.findall(r'#include "(\w+)/', file.read_text())


def upward_imports(folder, patterns, order, imports_of):
    rank = order.split().index
    files = [file for pattern in patterns for file in folder.rglob(pattern)]
    assert files
    return [
        f"{file.relative_to(ROOT)} imports {imported}"
        for file in files
        for imported in imports_of(file)
        if rank(imported) > rank(file.relative_to(folder).parts[0].removesuffix(".py"))
    ]


def test_python_imports_run_one_way():
    assert upward_imports(ROOT / "ctxmem", ["*.py"], PYTHON, python_imports) == []


def test_native_includes_run_one_way():
    assert upward_imports(ROOT / "native", ["*.h", "*.cc"], NATIVE, native_includes) == []
