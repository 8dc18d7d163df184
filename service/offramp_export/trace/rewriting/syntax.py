"""Changes the source of the model's functions, so that sizes stay symbolic in them.

    for i in range(n):        if (loop := __offramp_loop__(range, n)).is_plain:
        BODY                      for i in loop.items: BODY
                              else:
                                  for turn in loop.turns():
                                      state = turn.enter(...)
                                      for i in turn.once: BODY
                                      state = turn.leave(...)

`len(x)` and `int(x)` become `__offramp_sizes__(len, x)`. All lines keep their numbers, and with
fixed sizes the code does what it did.
"""

from __future__ import annotations
import __future__

import ast
import copy
import re
from types import CodeType
from typing import Any

from offramp_export.trace.rewriting.loops import Names
from offramp_export.trace.source import definition_of

LOOP, SIZES, DETOUR = "__offramp_loop__", "__offramp_sizes__", "__offramp_detour__"
"""The globals that the new code needs."""

_TEMPLATE = """
if ({loop} := {new}).is_plain:
    for _ in {loop}.items: ...
else:
    for {turn} in {loop}.turns():
        {turn}.enter({names}, locals())
{assignments}
        for _ in {turn}.once: ...
        {turn}.leave(locals())
{assignments}
"""
_ASSIGNMENT = "        if {name!r} in {turn}.values: {name} = {turn}.values[{name!r}]"
_PRIVATE = re.compile(r"_[^_]\w*__\w+")
_EXPORTING = re.compile(r"(torch\.compiler\.)?is_(torchdynamo_)?exporting\(\)")
_JOINING = ("torch.stack", "torch.cat", "torch.concat")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_EXITS = (ast.Break, ast.Return, ast.Yield, ast.YieldFrom, ast.Delete, ast.Global, ast.Nonlocal)


def rewritten(code: CodeType) -> CodeType | None:
    if (original := definition_of(code)) is None:
        return None
    if any(_PRIVATE.fullmatch(name) for name in (*code.co_names, *code.co_varnames)):
        return None  # Outside its class, the compiler would not mangle such a name.
    function = copy.deepcopy(original)
    rewriter = _Rewriter(function, selects="nonzero" in code.co_names)
    rewriter.generic_visit(function)
    if not rewriter.count:
        return None
    # The function keeps its closure, so the new code must have the same free variables.
    module: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): ...")
    module.body[0].body = [function]
    flags = code.co_flags & __future__.annotations.compiler_flag
    new = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    for name in ("outer", code.co_name):
        new = next(c for c in new.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return new if new.co_freevars == code.co_freevars else None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef, *, selects: bool) -> None:
        self.count = 0
        self._reads = [n for n in ast.walk(function) if isinstance(n, ast.Name) and _is_read(n)]
        calls = (node for node in ast.walk(function) if isinstance(node, ast.Call) and node.args)
        self._joined = [call.args[0] for call in calls if ast.unparse(call.func) in _JOINING]
        tests = (node.test for node in ast.walk(function) if isinstance(node, ast.If | ast.IfExp))
        self._tests = [getattr(test, "operand", test) for test in tests]
        self._selects = selects

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, _SCOPES) else super().visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        match self.generic_visit(node):
            case ast.Call(ast.Name("len" | "int") as builtin, [argument], []):
                self.count += 1
                node.args = [builtin, argument]
                node.func = ast.copy_location(ast.Name(SIZES, ast.Load()), builtin)
        return node

    def visit_If(self, node: ast.If) -> Any:
        """A model may spell an operator out as a loop for exporters that lack it. Ours has it."""
        negated = isinstance(node.test, ast.UnaryOp) and isinstance(node.test.op, ast.Not)
        question = ast.unparse(node.test).removeprefix("not ")
        usual, detour = (node.body, node.orelse) if negated else (node.orelse, node.body)
        if _EXPORTING.fullmatch(question) and usual and _has_loop(detour) and not _has_loop(usual):
            self.count += 1
            note = ast.parse(f"{DETOUR}()").body[0]
            for part in ast.walk(note):
                ast.copy_location(part, node.test)
            return [note, *usual]
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> Any:
        names = self._names(node)
        self.generic_visit(node)
        arguments = self._arguments(node.iter)
        if arguments is None or names is None:
            return node
        self.count += 1
        loop, turn = (f"_offramp_{what}{self.count}" for what in ("loop", "turn"))
        changed = sorted({name for group in names for name in group})
        source = _TEMPLATE.format(
            loop=loop,
            turn=turn,
            new=f"{LOOP}({arguments})",
            names=tuple(names),
            assignments="\n".join(_ASSIGNMENT.format(name=name, turn=turn) for name in changed),
        )
        (statement,) = ast.parse(source).body
        parts = list(ast.walk(statement))
        for part in parts:
            ast.copy_location(part, node.iter)
        for part in parts:
            if isinstance(part, ast.For) and ast.unparse(part.target) == "_":
                part.target, part.body = node.target, node.body
        return statement

    def _arguments(self, items: ast.expr) -> str | None:
        """Those of `Loop`, as source."""
        match items:
            case ast.Call(ast.Name("range"), bounds, []):
                return ", ".join(["range", *map(ast.unparse, bounds)])
            case ast.Call(ast.Name("reversed"), [ast.Call(ast.Name("range"), bounds, [])], []):
                return ", ".join(["reversed", *map(ast.unparse, bounds)])
            case ast.Name(name) if self._selects:
                return f"iter, {name}"
        return None

    def _names(self, loop: ast.For) -> Names | None:
        """None if a turn can do more than change variables."""
        inside = [node for statement in loop.body for node in ast.walk(statement)]
        stored = [node for node in inside if isinstance(getattr(node, "ctx", None), ast.Store)]
        if loop.orelse or any(isinstance(node, _EXITS) for node in inside):
            return None
        bases = [node.value for node in stored if isinstance(node, ast.Subscript | ast.Attribute)]
        called = (node.func for node in inside if isinstance(node, ast.Call))
        methods = [
            each for each in called if isinstance(each, ast.Attribute) and _changes_owner(each)
        ]
        bases += [method.value for method in methods]
        has_attributes = any(isinstance(node, ast.Attribute) for node in stored)
        if has_attributes or not all(isinstance(base, ast.Name) for base in bases):
            return None
        own = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
        assigned = {node.id for node in stored if isinstance(node, ast.Name)} - own
        filled = {ast.unparse(base) for base in bases}
        # What is only appended to or assigned into, and never read, is collected turn by turn.
        updated = {
            ast.unparse(n.target).partition("[")[0] for n in inside if type(n) is ast.AugAssign
        }
        updated |= {ast.unparse(method.value) for method in methods if method.attr != "append"}
        read = {n.id for n in inside if isinstance(n, ast.Name) and _is_read(n) and n not in bases}
        collected = filled - read - updated - assigned
        outside = [node for node in self._reads if node not in inside]
        lists = {ast.unparse(method.value) for method in methods if method.attr == "append"}
        others = [node for node in outside if node.id in lists and node not in self._joined]
        if any(node not in self._tests for node in others) or lists - collected:
            return None  # A slice or the length of such a list would be that of one turn.
        afterwards = {node.id for node in outside}
        state = ((assigned | filled) - collected) & (_read_first(loop.body) | afterwards)
        return Names(sorted(state), sorted(collected), sorted({node.id for node in others}))


def _is_read(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Load)


def _changes_owner(method: ast.Attribute) -> bool:
    """`x.add_()` does. So does `f(x).add_()`, but to a tensor that no variable holds."""
    if isinstance(method.value, ast.Call | ast.BinOp):
        return False
    return method.attr == "append" or (method.attr.endswith("_") and method.attr[0] != "_")


def _read_first(body: list[ast.stmt]) -> set[str]:
    """The variables that a turn may read before it has assigned them."""
    read: set[str] = set()
    written: set[str] = set()
    for statement in body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        is_plain = isinstance(statement, ast.Assign)
        read |= {name.id for name in names if _is_read(name) or not is_plain} - written
        written |= {name.id for name in names if is_plain and not _is_read(name)}
    return read


def _has_loop(body: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.For) for statement in body for node in ast.walk(statement))
