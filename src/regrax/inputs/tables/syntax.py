"""An expression of a formula, cut at its calls of transforms and compiled.

What lies between the transforms is plain Python on pandas series. Hooks are written into it:
`_seen` notes where a value is missing, `_compared` keeps a gap through a comparison, `_made`
notices a summary of the rows such as a mean, and `_number` keeps arithmetic on booleans from being
logic.
"""

import ast
import copy
import functools
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

import numpy as np

from regrax.inputs.tables.formulas import Variable, unquoted

LEARNING = ("center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc")
_TRANSFORMS = (*LEARNING, "C", "lag")
# These decide for themselves what a missing input gives.
_TESTS = {"isna", "isnull", "notna", "notnull", "isnan"}
_FILLS = {"fillna", "nan_to_num", "combine_first"}
_MOVES = {"shift", "diff", "pct_change", "ffill", "bfill", "interpolate"}
_ROW_WISE = _TESTS | _FILLS | {"I", "abs", "exp10", "where", "clip", "astype", "isin", "between"}
_RUNNING = {"cumsum", "cumprod", "cummax", "cummin", "cumcount", "expanding", "ewm", "interpolate"}
_POOLING = {"rank", "codes", "factorize", "duplicated", "transform"}
# How far an expression looks. One that looks `NEARBY` is missing where it lacks those rows.
OWN_ROW, NEARBY, EVERYWHERE = range(3)
_ARITHMETIC = (ast.Add, ast.Sub, ast.Div, ast.Pow, ast.USub)
_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Piece(NamedTuple):
    code: CodeType
    # The names that are read as values, and the column that each would stand for.
    names: dict[str, str]
    # The transforms within it, under the names by which it reads their results.
    transforms: dict[str, "Transform"]
    # Whether its text alone shows that each row's value comes from that row.
    is_row_wise: bool
    # What its words show: how far it looks at least, and whether the order of the rows matters.
    reach: int
    is_ordered: bool

    def all_names(self) -> Iterator[str]:
        yield from self.names.values()
        for call in self.transforms.values():
            for piece in (*call.args, *call.keywords.values()):
                yield from piece.all_names()


class Transform(NamedTuple):
    name: str
    args: list[Piece]
    keywords: dict[str, Piece]

    @property
    def has_lag(self) -> bool:
        inner = (x for piece in self.args for x in piece.transforms.values())
        return self.name == "lag" or any(x.has_lag for x in inner)


@functools.lru_cache(1024)
def compiled(text: str) -> Piece:
    plain, quoted = unquoted(text)
    return _piece(ast.parse(plain, mode="eval").body, quoted)


def columns_read(variables: Iterable[Variable]) -> Iterator[str]:
    """The names in some variables that stand for columns, if the frame has them."""
    for text, computed in variables:
        yield from compiled(text).all_names() if computed else [text]


def _word(node: ast.AST) -> str:
    """The name of what a node calls, or of the attribute that it reads."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", getattr(node, "id", ""))


def _piece(tree: ast.expr, quoted: dict[str, str]) -> Piece:
    cutter = _Cutter(quoted)
    tree = cutter.visit(tree)
    nodes = list(ast.walk(tree))
    words = {
        _word(x).removeprefix("_call_") for x in nodes if isinstance(x, ast.Call | ast.Attribute)
    }
    unknown = [x for x in words - _ROW_WISE if not isinstance(vars(np).get(x), np.ufunc)]
    is_row_wise = not unknown and not any(isinstance(x, ast.Subscript | ast.MatMult) for x in nodes)
    tested = {ast.dump(part) for x in nodes if _word(x) in _TESTS for part in _inputs(x)}
    hooked = ast.Expression(_hooked(tree, tested, False))
    code = compile(ast.fix_missing_locations(hooked), "<formula>", "eval")
    is_ordered = bool(words & (_MOVES | _RUNNING | {"rolling"}))
    moves = is_ordered or any(x.has_lag for x in cutter.transforms.values())
    options = {x.arg for x in nodes if isinstance(x, ast.keyword)}
    # Filling in for the rows that it lacks would hide that it lacks them.
    fills = moves and bool(words & (_FILLS | _TESTS) or options & {"fill_value", "min_periods"})
    reach = EVERYWHERE if fills or words & (_RUNNING | _POOLING) else NEARBY * is_ordered
    return Piece(code, cutter.names, cutter.transforms, is_row_wise, reach, is_ordered)


class _Cutter(ast.NodeTransformer):
    def __init__(self, quoted: dict[str, str]) -> None:
        self.quoted = quoted
        self.names: dict[str, str] = {}
        self.transforms: dict[str, Transform] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        self.names[node.id] = self.quoted.get(node.id, node.id)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name):
            return self.generic_visit(node)
        name, alias = node.func.id, f"_part{len(self.names) + len(self.transforms)}"
        if name == "Q" and node.args and isinstance(node.args[0], ast.Constant):
            self.names[alias] = str(node.args[0].value)
        elif name in _TRANSFORMS:
            args = [_piece(x, self.quoted) for x in node.args]
            keywords = {str(x.arg): _piece(x.value, self.quoted) for x in node.keywords}
            self.transforms[alias] = Transform(name, args, keywords)
        else:
            # A column may share its name with a function, as in log(log).
            args, keywords = [*map(self.visit, node.args)], [*map(self.visit, node.keywords)]  # type: ignore[assignment]
            return ast.Call(ast.Name(f"_call_{name}", ast.Load()), args, keywords)  # type: ignore[arg-type]
        return ast.Name(alias, ast.Load())


def _inputs(node: ast.AST) -> list[ast.expr]:
    """What a call works on: a method's series, or a function's arguments."""
    if not isinstance(node, ast.Call):
        return []
    return [*node.args, *([node.func.value] if isinstance(node.func, ast.Attribute) else [])]


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


def _hooked(node: ast.expr, tested: set[str], excused: bool) -> ast.expr:
    """A gap in a value that is `excused`, or whose gaps are `tested` for, spoils no result."""
    if isinstance(node, _SCOPES) or (
        _word(node).startswith("_call_") and isinstance(node, ast.Name)
    ):
        return node
    excused = excused or ast.dump(node) in tested
    names = tuple(x.id for x in ast.walk(node) if isinstance(x, ast.Name))
    handles_gaps = isinstance(node, ast.Call) and _word(node) in _FILLS | _MOVES
    is_arithmetic = isinstance(getattr(node, "op", None), _ARITHMETIC)

    is_ufunc = isinstance(vars(np).get(_word(node).removeprefix("_call_")), np.ufunc)
    is_numpys = isinstance(node, ast.Call) and _word(getattr(node.func, "value", node)) == "np"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        with_number = any(type(getattr(x, "value", None)) in (int, float) for x in node.args)
        if with_number and _word(node) == "fillna":
            node.func.value = _call("_number", node.func.value)

    def child(part: object) -> object:
        if isinstance(part, ast.keyword):
            return ast.keyword(part.arg, _hooked(part.value, tested, excused or handles_gaps))
        if not isinstance(part, ast.expr):
            return part
        part = _hooked(part, tested, excused or handles_gaps)
        if is_numpys and not isinstance(part, ast.Starred):
            return _call("_for_numpy", part)
        return _call("_number", part) if is_arithmetic else part

    for field, value in ast.iter_fields(node):
        setattr(node, field, [*map(child, value)] if isinstance(value, list) else child(value))
    if isinstance(node, ast.Compare) and excused:
        operands = ast.Tuple([node.left, *node.comparators], ast.Load())
        return _call("_compared", node, copy.deepcopy(operands))
    # What log or sqrt leaves undefined is no gap: it is an error, unless it goes unused.
    excused = excused or (is_ufunc and isinstance(node, ast.Call))
    if isinstance(node, ast.Call | ast.Subscript):
        node = _call("_made", node, ast.Constant(names))  # type: ignore[arg-type]
    return _call("_seen", node) if isinstance(node, ast.Call | ast.Name) and not excused else node
