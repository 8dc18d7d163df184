"""What the model's source does with that which a line reads."""

from __future__ import annotations

import ast
import linecache
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType


@dataclass(frozen=True)
class Condition:
    """The test of an `if` or an `assert`."""

    lines: range
    raises: str | None
    """For a check, whose only other outcome is an exception: the expression of its class."""


def condition_at(filename: str, line: int) -> Condition | None:
    """The condition of which a line is part. A statement's goes before an expression's."""
    source = "".join(linecache.getlines(filename))
    return next((found for found in _conditions(source) if line in found.lines), None)


def goes_only_to_torch(filename: str, line: int) -> bool:
    """Whether the line is `n = len(...)`, and `n` is used only as an argument of `torch.*`."""
    for function in _definitions("".join(linecache.getlines(filename))):
        for node in ast.walk(function):
            match node:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name("len"), [ast.Name()])):
                    if node.lineno == line:
                        return _loads(function, name) <= _arguments_of_torch(function)
    return False


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    for node in _definitions("".join(linecache.getlines(code.co_filename))):
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        if (node.name, first) == (code.co_name, code.co_firstlineno):
            return node
    return None


@lru_cache(maxsize=64)
def _definitions(source: str) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(_tree(source)) if isinstance(node, ast.FunctionDef)]


def _loads(function: ast.AST, name: str) -> set[ast.AST]:
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    return {node for node in names if node.id == name and isinstance(node.ctx, ast.Load)}


def _arguments_of_torch(function: ast.AST) -> set[ast.AST]:
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    given = [a for call in calls if ast.unparse(call.func).startswith("torch.") for a in call.args]
    found: set[ast.AST] = set()
    while given:
        match node := given.pop():
            case ast.Tuple(items) | ast.List(items):
                given += items
            case ast.BinOp(left, ast.Add(), right):
                given += left, right
        found.add(node)
    return found


@lru_cache(maxsize=64)
def _tree(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.parse("")


@lru_cache(maxsize=64)
def _conditions(source: str) -> list[Condition]:
    return [
        Condition(range(node.test.lineno, (node.test.end_lineno or 0) + 1), _exception(node))
        for node in ast.walk(_tree(source))
        if isinstance(node, ast.Assert | ast.If | ast.IfExp)
    ]


def _exception(node: ast.Assert | ast.If | ast.IfExp) -> str | None:
    if isinstance(node, ast.Assert):
        return "AssertionError"
    if isinstance(node, ast.IfExp) or not isinstance(last := node.body[-1], ast.Raise):
        return None
    inner = (part for statement in node.body for part in ast.walk(statement))
    if any(isinstance(part, ast.Return | ast.Break | ast.Continue) for part in inner):
        return None
    raised = last.exc.func if isinstance(last.exc, ast.Call) else last.exc
    return ast.unparse(raised) if raised else "Exception"
