"""What a model asks of a frame: its terms, from a formula or from a list of column names.

Only text that the user wrote is parsed. A frame's own names are looked up, and never evaluated.
"""

import functools
import itertools
import keyword
import operator
import re
from typing import Any, NamedTuple

from regrax.inputs.extras import require

_STRING_OR_QUOTED_NAME = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")


class Variable(NamedTuple):
    """A column's name or, if `computed`, a Python expression."""

    text: str
    computed: bool = False


Term = tuple[Variable, ...]
# One block of a term's columns: its variables, and whether each has its first level left out.
Block = tuple[tuple[Variable, bool], ...]


class Formula(NamedTuple):
    responses: tuple[Variable, ...]
    terms: tuple[Term, ...]
    intercept: bool

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(dict.fromkeys(variable for term in self.terms for variable in term))

    @property
    def plain_columns(self) -> tuple[str, ...] | None:
        """The predictors' names, if each term is just a column."""
        if any(len(term) > 1 or term[0].computed for term in self.terms):
            return None
        return tuple(term[0].text for term in self.terms)


@functools.lru_cache(32)
def of_columns(responses: tuple[str, ...], predictors: tuple[str, ...]) -> Formula:
    terms = tuple((Variable(name),) for name in predictors)
    return Formula(tuple(map(Variable, responses)), terms, True)


def unquoted(text: str) -> tuple[str, dict[str, str]]:
    """`text` with an identifier for each `quoted name`, and the name that each stands for."""
    aliases: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        string, name = match.groups()
        if string or (name.isascii() and name.isidentifier() and not keyword.iskeyword(name)):
            return string or name
        return aliases.setdefault(name, f"_quoted{len(aliases)}_")

    return _STRING_OR_QUOTED_NAME.sub(alias, text), {v: name for name, v in aliases.items()}


@functools.lru_cache(256)
def parse(text: str, available: tuple[str, ...] = ()) -> Formula:
    """`available` is what a dot stands for."""
    formulaic = require("formulaic", "frames")
    parser = _parser()
    # The parser would take a column named 1 for the intercept, and garbles some quoted names.
    plain, names = unquoted(text)
    plain = _at_bar(plain)[0]
    aliases = {"1": "_one_"} | {name: alias for alias, name in names.items()}
    names["_one_"] = "1"
    context = {"__formulaic_variables_available__": [aliases.get(x, x) for x in available]}
    try:
        _check_tokens(list(parser.get_tokens(plain, context=dict(context))))
        parsed = formulaic.Formula.from_spec(plain, parser=parser, context=context)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        reason = str(error).partition("\n")[0]
        reason += ". Wrap a chain of methods in I(...)." * (")." in text)
        raise ValueError(f"Cannot read the formula {text!r}: {reason}") from None
    if not hasattr(parsed, "lhs") or not len(parsed.lhs):
        raise ValueError(f"The formula {text!r} needs a response, as in 'y ~ x'.")
    responses, terms = ([_term(x, names) for x in side] for side in (parsed.lhs, parsed.rhs))
    if any(len(term) != 1 for term in responses):
        raise ValueError("Left of ~ a formula takes columns or expressions, such as I(a * b).")
    return Formula(tuple(x for (x,) in responses), tuple(filter(None, terms)), () in terms)


def _at_bar(plain: str) -> tuple[str, str | None]:
    """What comes before and after a | that is outside all brackets and strings."""
    depth = 0
    for found in re.finditer(_STRING_OR_QUOTED_NAME.pattern + r"|[][(){}|]", plain):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if found[0] == "|" and depth == 0:
            return plain[: found.start()], plain[found.end() :]
    return plain, None


@functools.lru_cache(256)
def absorbed_terms(text: str) -> tuple[tuple[str, ...], ...]:
    """The factors after a |, each as the names of the columns that it combines."""
    plain, names = unquoted(text)
    if (after := _at_bar(plain)[1]) is None:
        return ()
    after = re.sub(r"\bC\(\s*([\w.]+)\s*\)", r"\1", after)
    terms = [[x.strip() for x in re.split("[:^]", term)] for term in after.split("+")]
    if not all(re.fullmatch(r"[^\W\d][\w.]*", x) for term in terms for x in term):
        raise ValueError(
            f"After its |, {text!r} may have only columns, joined by + or combined by :, as in "
            "'y ~ x | worker + industry:year'."
        )
    return tuple(dict.fromkeys(tuple(names.get(x, x) for x in term) for term in terms))


@functools.cache
def _parser() -> Any:
    """formulaic's, but with R's `%in%`, which adds no main effect."""
    module = require("formulaic.parser", "frames")

    def within(nested: Any, parents: Any) -> Any:
        return type(nested)(functools.reduce(operator.mul, parents, term) for term in nested)

    class Operators(module.DefaultOperatorResolver):  # type: ignore[name-defined, misc]
        @property
        def operators(self) -> list[Any]:
            own = module.types.Operator(
                "in", arity=2, precedence=250, associativity="left", to_terms=within
            )
            return [own, *(x for x in super().operators if x.symbol != "in")]

    return module.DefaultFormulaParser(Operators())


@functools.lru_cache(256)
def bare_names(text: str) -> tuple[str, ...]:
    """The names outside expressions, including those that the formula takes away."""
    plain, names = unquoted(text)
    tokens = _parser().get_tokens(_at_bar(plain)[0], context={})
    return tuple(names.get(x.token, x.token) for x in tokens if x.kind.value == "name")


def _check_tokens(tokens: list[Any]) -> None:
    """Refuse what the parser would accept, but read otherwise than it was meant."""
    for before, token in itertools.pairwise(tokens):
        if token.kind.value != "operator":
            continue
        if token.token in ("**", "^") and before.kind.value in ("name", "python"):
            raise ValueError(f"In a formula {token} crosses terms. For a power, write I(x**2).")
        if "|" in token.token:
            raise ValueError("In a formula, | stands once, before the absorbed factors.")


def _term(term: Any, names: dict[str, str]) -> Term:
    def variable(factor: Any) -> Variable:
        if factor.eval_method.value == "lookup":
            return Variable(names.get(factor.expr, factor.expr))
        if factor.eval_method.value == "literal":
            raise ValueError(f"To compute with the number {factor}, wrap the term in I(...).")
        return Variable(re.sub(r"_quoted\d+_", lambda x: f"`{names[x[0]]}`", factor.expr), True)

    return () if str(term) == "1" else tuple(map(variable, term.factors))


@functools.lru_cache(256)
def blocks_of(formula: Formula, categorical: frozenset[Variable]) -> list[list[Block]]:
    """For each term, the blocks that code it without repeating what earlier terms span."""
    if not categorical or (formula.intercept and all(len(term) == 1 for term in formula.terms)):
        return [[tuple((x, x in categorical) for x in term)] for term in formula.terms]
    # The answer depends only on which variables are factors, so two made-up rows will do.
    formulaic, pandas = require("formulaic", "frames"), require("pandas", "frames")
    aliases = {variable: f"v{j}" for j, variable in enumerate(formula.variables)}
    levels = pandas.Categorical(["a", "b"])
    rows = {alias: levels if x in categorical else [0.0, 1.0] for x, alias in aliases.items()}
    terms = ["1"] * formula.intercept + [
        ":".join(map(aliases.__getitem__, t)) for t in formula.terms
    ]
    matrix = formulaic.Formula(terms, _ordering="none").get_model_matrix(pandas.DataFrame(rows))
    variables = {alias: variable for variable, alias in aliases.items()}
    return [
        [
            tuple((variables[part.factor.expr], part.reduced) for part in block.factors)
            for block in term.scoped_terms
        ]
        for term in matrix.model_spec.structure[formula.intercept :]
    ]
