"""Cuts a function's source around a line that cannot be captured.

The statements on either side become functions of their own, inside loops and branches too. Dynamo's
own graph breaks will not do: one inside a loop gives up the whole function.
"""

import ast
import copy
import dis
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

# These bind names, or reach them, in ways that arguments and results cannot carry.
IMMOVABLE = (
    *(ast.Global, ast.Nonlocal, ast.Delete, ast.Import, ast.ImportFrom, ast.Match),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Yield, ast.YieldFrom),
)
FRAME_READERS = {"locals", "vars", "dir", "eval", "exec"}
JUMPS = (ast.Return, ast.Break, ast.Continue)
LOOPS = (ast.For, ast.While)
COMPOUND = (*LOOPS, ast.If, ast.With)
SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
UNBOUND = object()  # stands for a variable that has no value yet

Statements = Sequence[ast.stmt]


class Source(NamedTuple):
    function: Any
    tree: ast.FunctionDef


def nodes(trees: Iterable[ast.AST]) -> Iterator[Any]:
    return (node for tree in trees for node in ast.walk(tree))


def names(trees: Iterable[ast.AST], context: type) -> set[str]:
    return {n.id for n in nodes(trees) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def needed_by(statements: Statements, later: set[str]) -> set[str]:
    """The variables whose values before `statements` may be read in them or, if `later`, after."""
    needed = set(later)
    for statement in reversed(statements):
        if isinstance(statement, ast.Assign):
            for target in statement.targets:
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                needed -= {part.id for part in parts if isinstance(part, ast.Name)}
        updated = [n.target for n in ast.walk(statement) if isinstance(n, ast.AugAssign)]
        needed |= names([statement], ast.Load) | names(updated, ast.Store)
    return needed


def releases(ahead: Statements, branch: ast.stmt, needed: set[str], later: set[str]) -> list[Any]:
    """Before `if flag: ... return`, drops what only the other way needs, which a graph `ahead`
    would otherwise have to make and return."""
    if not (isinstance(branch, ast.If) and isinstance(branch.body[-1], ast.Return)):
        return []
    test = branch.test
    flag = test.operand if isinstance(test, ast.UnaryOp) and type(test.op) is ast.Not else test
    if not isinstance(flag, ast.Name):
        return []
    spare = (needed & names(ahead, ast.Store)) - needed_by(branch.body, later) - later - {flag.id}
    text = f"if {flag.id} is {flag is test}: {' = '.join(sorted(spare))} = None"
    return [parsed(text, ahead[-1])] if spare else []


def parsed(text: str, place: ast.stmt | ast.expr) -> Any:
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        node.lineno = node.end_lineno = place.lineno  # type: ignore[attr-defined]
        node.col_offset = node.end_col_offset = 0  # type: ignore[attr-defined]
    return statement


def compiled(tree: ast.FunctionDef, like: FunctionType, **extra: Any) -> FunctionType:
    """`tree` with the file, globals and closure of `like`, and `extra` in its closure too."""
    cells = dict(zip(like.__code__.co_freevars, like.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in extra.items()}
    inner = copy.copy(tree)
    inner.name, inner.decorator_list = "dudley_fast_inner", []  # its own name may be a global's
    outer = parsed(f"def outer({', '.join(cells)}): pass", tree)
    outer.body = [inner]
    code = compile(ast.Module([outer], []), like.__code__.co_filename, "exec", dont_inherit=True)
    for name in (outer.name, inner.name):
        (code,) = (c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    code = code.replace(co_name=tree.name, co_qualname=tree.name)
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, like.__globals__, tree.name, None, closure)


def outline(code: CodeType) -> list[Any]:
    """What `code` does, without what depends on the rest of its file."""
    steps: list[Any] = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            steps.append(outline(step.argval))
        elif step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            is_jump = step.opcode in dis.hasjrel
            steps.append((step.opname.replace("METHOD", "ATTR"), is_jump or step.argval))
    return steps


def source_of(function: Any) -> Source | None:
    """None unless the file still holds the very code that runs."""
    if type(function) is not FunctionType:
        return None
    try:
        lines, first = inspect.getsourcelines(function.__code__)
        indented = lines[0][0].isspace()
        module = ast.parse("if True:\n" * indented + "".join(lines))
        ast.increment_lineno(module, first - 1 - indented)
        tree = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
        same = outline(compiled(tree, function).__code__) == outline(function.__code__)
    except (OSError, SyntaxError, StopIteration):
        return None
    return Source(function, tree) if same and is_movable(tree) else None


def is_movable(tree: ast.FunctionDef) -> bool:
    lazy = [node for node in nodes(tree.body) if isinstance(node, ast.Lambda | ast.GeneratorExp)]
    # A closure would go on seeing the variable of the piece that made it.
    rebound = (names(lazy, ast.Load) - names(lazy, ast.Store)) & names(tree.body, ast.Store)
    return not (
        rebound
        or any(isinstance(node, IMMOVABLE) for node in nodes(tree.body))
        or FRAME_READERS & names(tree.body, ast.Load)
        or not (tree.args.posonlyargs or tree.args.args or tree.args.vararg)
    )


def has_call(trees: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, ast.Call) for node in nodes(trees))


def is_super(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"


class Cutter:
    def __init__(self, source: Source, line: int, runner: Callable[[Source], Any]) -> None:
        self.source, self.line, self.runner = source, line, runner
        code = source.function.__code__
        self.variables = {*code.co_varnames, *code.co_cellvars}
        self.first = code.co_varnames[0]  # `super()` looks for it
        self.pieces: dict[str, Any] = {}

    def stays(self, statement: ast.stmt) -> bool:
        jumps = any(isinstance(node, JUMPS) for node in ast.walk(statement))
        breaks = statement.lineno <= self.line <= (statement.end_lineno or 0)
        return breaks or (jumps and not isinstance(statement, ast.Return))

    def block(self, statements: Statements, later: set[str]) -> list[ast.stmt]:
        """`later` are the variables that may be read once the block is left, in whatever way."""
        result: list[ast.stmt] = []
        start = 0
        for index, statement in enumerate(statements):
            if self.stays(statement):
                after = later | needed_by(statements[index + 1 :], set())
                before = later | needed_by(statements[index:], set())
                ahead = statements[start:index]
                result += [
                    *self.piece([*ahead, *releases(ahead, statement, before, later)], before),
                    self.left_in_place(statement, after),
                ]
                start = index + 1
        return result + self.piece(statements[start:], later)

    def left_in_place(self, statement: Any, later: set[str]) -> Any:
        statement = copy.copy(statement)
        if isinstance(statement, SIMPLE) and statement.value is not None:
            statement.value = self.around(statement.value)
        otherwise = getattr(statement, "orelse", [])
        if not isinstance(statement, COMPOUND):
            return statement
        inside = later
        if isinstance(statement, LOOPS):
            test = [statement.test] if isinstance(statement, ast.While) else [statement.target]
            inside = later | names(test, ast.Load) | needed_by(statement.body, set())
            inside |= needed_by(otherwise, set())
        statement.body = self.block(statement.body, inside)
        if not isinstance(statement, ast.With):
            statement.orelse = self.block(otherwise, later)
        return statement

    def around(self, value: ast.expr) -> ast.expr:
        """`value`, with its operands as pieces, and with its function offered to `follow`."""
        value = copy.copy(value)
        if isinstance(value, ast.BinOp):
            value.left, value.right = self.operand(value.left), self.operand(value.right)
        elif isinstance(value, ast.Tuple | ast.List):
            value.elts = list(map(self.operand, value.elts))
        elif isinstance(value, ast.Call):
            value.args = list(map(self.operand, value.args))
            value.keywords = [
                ast.copy_location(ast.keyword(each.arg, self.operand(each.value)), each)
                for each in value.keywords
            ]
            function = copy.copy(value.func)
            if isinstance(function, ast.Attribute) and not is_super(function.value):
                function.value = self.operand(function.value)
            value.func = parsed("dudley_fast_follow()", value).value
            value.func.args = [function]
        return value

    def operand(self, value: ast.expr) -> ast.expr:
        if isinstance(value, ast.Starred) or names([value], ast.Store):
            return value
        (call,) = self.piece([ast.copy_location(ast.Return(value), value)], set())
        return call.value  # type: ignore[attr-defined, no-any-return]

    def piece(self, statements: Statements, later: set[str]) -> list[ast.stmt]:
        """One call in place of `statements`."""
        if not has_call(statements):
            return list(statements)
        returns = any(isinstance(statement, ast.Return) for statement in statements)
        outputs = set() if returns else names(statements, ast.Store) & later & self.variables
        inputs = needed_by(statements, outputs) & self.variables
        arguments = ", ".join([self.first, *sorted(inputs - {self.first})])
        results = "(" + "".join(f"{name}, " for name in sorted(outputs)) + ")"
        tree = parsed(f"def {self.source.tree.name}({arguments}): pass", statements[0])
        ending = [] if returns else [parsed(f"return {results}", statements[-1])]
        tree.body = [*statements, *ending]
        name = f"dudley_fast_piece_{len(self.pieces)}"
        self.pieces[name] = self.runner(Source(compiled(tree, self.source.function), tree))
        call = f"{name}({arguments})"
        return [parsed(f"return {call}" if returns else f"{results} = {call}", statements[0])]


def split(
    source: Source, line: int, runner: Callable[[Source], Any], follow: Callable[[Any], Any]
) -> FunctionType:
    """A function that does what `source` does.

    It calls `runner(piece)` in place of each piece, and `follow(f)` in place of the `f` on `line`.
    """
    function, tree = source.function, copy.copy(source.tree)
    cutter = Cutter(source, line, runner)
    parameters = {node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
    blank = " = ".join(["dudley_fast_blank", *sorted(cutter.variables - parameters)])
    start = parsed(f"{blank} = dudley_fast_unbound", tree.body[0])
    tree.body = [start, *cutter.block(tree.body, set())]
    extra = {"dudley_fast_unbound": UNBOUND, "dudley_fast_follow": follow, **cutter.pieces}
    result = compiled(tree, function, **extra)
    result.__defaults__, result.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return result
