"""The algebra of a formula: its terms, and the codings that keep their columns of full rank.

formulaic does both. It sees each factor only as a name of our making, so it evaluates nothing.
"""

import importlib
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import pandas as pd

from jaxreg.io.formula_expressions import Lookup, parse, without_spaces

_OPERATOR = re.compile(r"[-+*/:^~]+")
_EXAMPLE = '"y ~ a * b + C(c) + bs(x, df=5)"'

Term: TypeAlias = tuple[str, ...]
"""The factors of one product, each as the formula spells it."""
Block: TypeAlias = tuple[tuple[int, bool], ...]
"""The number of each factor of a product, and whether it leaves out the constant that it spans."""


class Terms(NamedTuple):
    """A formula with its operators multiplied out."""

    left: str
    right: tuple[Term, ...]
    intercept: bool


def _spelling(column: str) -> str:
    """A factor that stands for a column, as plainly as its name allows."""
    for source in (column, f"`{column}`"):
        try:
            if parse(source) == (Lookup(column), None):
                return source
        except ValueError:
            continue
    return f"Q({column!r})"


def mentions_every_column(formula: str) -> bool:
    """Whether the formula has a dot, which stands for the columns other than the target."""
    return any(kind == "dot" for kind, _ in _tokens(formula))


def _tokens(formula: str) -> list[tuple[str, str]]:
    """The kind and the text of each token. Every factor has been checked."""
    if not isinstance(formula, str):
        raise ValueError(f"formula must be a string, such as {_EXAMPLE}; got {formula!r}.")
    tokenize = importlib.import_module("formulaic.parser.algos.tokenize").tokenize
    try:
        tokens = [(token.kind.value, token.token) for token in tokenize(formula)]
    except importlib.import_module("formulaic.errors").FormulaicError:
        raise ValueError(f"The formula {formula!r} has a stray quote or bracket.") from None
    checked = []
    for kind, text in tokens:
        if kind == "python":
            parse(text)
            checked.append(("factor", text.strip()))
        elif kind == "name":
            checked.append(("factor", _spelling(text)))
        elif text == ".":
            checked.append(("dot", text))
        elif (kind, text) == ("operator", "in"):
            checked.append((kind, "%in%"))
        elif text in ("(", ")") or _OPERATOR.fullmatch(text) or re.fullmatch("[0-9]", text):
            checked.append((kind, text))
        else:
            raise ValueError(f"The formula {formula!r} cannot have {text!r} between its terms.")
    return checked


def terms_of(formula: str, others: Sequence[str] = ()) -> Terms:
    """The terms, with those of fewer factors first. A dot stands for the columns `others`."""
    names: dict[str, str] = {}

    def name(source: str) -> str:
        return names.setdefault(without_spaces(source), f"f{len(names)}")

    sources: dict[str, str] = {}
    parts = []
    for kind, text in _tokens(formula):
        if kind not in ("factor", "dot"):
            parts.append(text)
            continue
        factors = [text] if kind == "factor" else list(map(_spelling, others))
        for source in factors:
            sources.setdefault(name(source), source)
        parts.append(f"({' + '.join(map(name, factors)) or 1})")
    wanted = f"The formula {formula!r} must have the form target ~ terms, such as {_EXAMPLE}."
    if "".join(parts).count("~") != 1:
        raise ValueError(wanted)
    formulaic = importlib.import_module("formulaic")
    try:
        sides = formulaic.Formula(" ".join(parts))
        left, right = (
            [tuple(factor.expr for factor in term.factors) for term in side]
            for side in (sides.lhs, sides.rhs)
        )
    except (formulaic.errors.FormulaicError, AttributeError, LookupError):
        raise ValueError(wanted) from None
    products = [term for term in right if term != ("1",)]
    if list(map(len, left)) != [1] or not sources.keys() >= set().union(*left, *products):
        raise ValueError(wanted)
    spelt = tuple(tuple(sources[factor] for factor in term) for term in products)
    return Terms(sources[left[0][0]], spelt, intercept=len(products) < len(right))


def blocks_of(
    terms: Sequence[Sequence[int]], spans_intercept: Sequence[bool], intercept: bool
) -> tuple[Block, ...]:
    """The products of coded factors that span the terms, with no column to spare."""
    stand_ins = pd.DataFrame(
        {
            f"f{k}": pd.Categorical(["a", "b"]) if spans else [0.0, 1.0]
            for k, spans in enumerate(spans_intercept)
        }
    )
    products = [":".join(f"f{k}" for k in term) for term in terms]
    formula = importlib.import_module("formulaic").Formula(
        " + ".join([f"{intercept:d}", *products])
    )
    return tuple(
        tuple((int(part.factor.expr[1:]), bool(part.reduced)) for part in block.factors)
        for term in formula.get_model_matrix(stand_ins, context={}).model_spec.structure
        for block in term.scoped_terms
        if block.factors
    )
