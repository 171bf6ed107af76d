"""The expressions inside a formula, such as `log(x + 1)`: what they may hold, and their values.

formulaic would hand an expression to `eval`. Here its syntax tree is turned into the three kinds of
node below, which can name nothing but a column, a literal and an entry of this file's tables. So
neither a formula nor a model file can have code run.
"""

import ast
import importlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

_LARGEST_BASIS = 200
"""The most degrees of freedom or powers that a transform may be asked for."""
_MOST_CHARACTERS = 2000
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`([^`]*)`""")

_FUNCTIONS: dict[str, np.ufunc] = {
    name: getattr(np, name)
    for name in (
        *("abs", "ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log10", "log1p", "log2"),
        *("maximum", "minimum", "power", "sign", "sin", "sqrt", "square", "tan", "tanh"),
    )
}
_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_BOUNDS = ("lower_bound", "upper_bound")
_CUBIC = ("df", "knots", *_BOUNDS, "constraints", "extrapolation")
_TRANSFORMS = {
    "bs": ("df", "knots", "degree", "include_intercept", *_BOUNDS, "extrapolation"),
    "cc": _CUBIC,
    "cr": _CUBIC,
    "poly": ("degree", "raw"),
    "center": (),
    "scale": ("center", "scale", "ddof"),
    "standardize": ("center", "rescale", "ddof"),
}
"""formulaic's transforms that learn from the training rows, with the names of their options."""
_CONTRASTS = {
    "Treatment": ("reference",),
    "Sum": (),
    "Helmert": (),
    "Diff": (),
    "Poly": (),
}
_CONTRAST_NAMES = {name: name for name in _CONTRASTS} | {
    f"contr.{name.lower()}": name for name in _CONTRASTS
}
_KNOWN = ", ".join(["C", "I", "Q", *_TRANSFORMS, *_FUNCTIONS])


class Lookup(NamedTuple):
    """A column of the table."""

    column: str


class Apply(NamedTuple):
    """An operator or a function that works row by row."""

    function: np.ufunc
    arguments: tuple["Expression", ...]


class Transform(NamedTuple):
    """One of `_TRANSFORMS`. What it learns is kept under its `source`."""

    name: str
    argument: "Expression"
    options: dict[str, Any]
    source: str


Expression: TypeAlias = Lookup | Apply | Transform | float | str


class Coding(NamedTuple):
    """What `C(...)` asks for."""

    contrast: str = "Treatment"
    reference: str | None = None
    levels: tuple[str, ...] | None = None


class Parsed(NamedTuple):
    """A factor of a formula. It has a `coding` if it is inside `C(...)`."""

    expression: Expression
    coding: Coding | None


def parse(source: str) -> Parsed:
    """A factor's tree, or a `ValueError` if it holds anything but known transforms."""
    if not isinstance(source, str) or len(source) > _MOST_CHARACTERS:
        raise ValueError(f"A formula's term must be at most {_MOST_CHARACTERS} characters of text.")
    code = _QUOTED.sub(lambda m: m[0] if m[1] is None else f"Q({m[1]!r})", source).strip()
    try:
        return _Reader(code).factor(ast.parse(code, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, OverflowError):
        raise ValueError(f"The formula's term {source!r} is not a valid expression.") from None
    except ValueError as error:
        raise ValueError(f"In the formula's term {source!r}, {error}") from None


def without_spaces(source: str) -> str:
    """A factor's text without the spaces outside its quotes, which change nothing."""
    return re.sub(rf"{_QUOTED.pattern}|\s+", lambda match: match[0].strip(), source)


def level_name(value: object) -> str:
    """A value of a categorical factor as the text of its level."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return f"{value + 0:.15g}" if is_number else str(value)  # type: ignore[operator]


class _Reader:
    """Turns Python's tree of one factor into an `Expression`, and refuses what it does not know."""

    def __init__(self, code: str) -> None:
        self._code = code

    def factor(self, node: ast.expr) -> Parsed:
        if not (isinstance(node, ast.Call) and self._name(node.func) == "C" and node.args):
            return Parsed(self._expression(node), None)
        options = self._options(node, node.args[1:], ("contrasts", "levels"))
        coding = self._coding(options["contrasts"]) if "contrasts" in options else Coding()
        if "levels" in options:
            levels = self._literal(options["levels"])
            if not isinstance(levels, list) or len(set(map(level_name, levels))) < len(levels):
                raise ValueError("levels must be a list of distinct values.")
            coding = coding._replace(levels=tuple(map(level_name, levels)))
        return Parsed(self._expression(node.args[0]), coding)

    def _coding(self, node: ast.expr) -> Coding:
        name = self._name(node.func if isinstance(node, ast.Call) else node)
        if name not in _CONTRAST_NAMES:
            raise ValueError(f"the contrast must be one of {', '.join(_CONTRASTS)}.")
        contrast = _CONTRAST_NAMES[name]
        if not isinstance(node, ast.Call):
            return Coding(contrast)
        names = ("base",) if name == "contr.treatment" else _CONTRASTS[contrast]
        given = list(self._options(node, node.args, names).values())
        return Coding(contrast, level_name(self._literal(given[0])) if given else None)

    def _expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.Constant(value=int(number) | float(number)):
                return float(number)
            case ast.Name() | ast.Attribute() if name := self._name(node):
                return np.pi if name == "np.pi" else Lookup(name)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [operand])
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [left, right])
            case ast.Compare(left=left, ops=[test], comparators=[right]) if (
                type(test) in _OPERATORS
            ):
                return self._apply(_OPERATORS[type(test)], [left, right])
            case ast.Call():
                return self._call(node)
        raise ValueError(
            f"{self._text(node)!r} is not allowed. A term may hold columns, numbers, arithmetic, "
            f"comparisons and these functions: {_KNOWN}."
        )

    def _call(self, node: ast.Call) -> Expression:
        name = self._name(node.func) or self._text(node.func)
        match name, node.args, node.keywords:
            case "I", [argument], []:
                return self._expression(argument)
            case "Q", [ast.Constant(value=str(column))], []:
                return Lookup(column)
            case _, [argument, *rest], _ if name in _TRANSFORMS:
                given = self._options(node, rest, _TRANSFORMS[name])
                options = {key: self._literal(value) for key, value in given.items()}
                for key in options.keys() & {"df", "degree"}:
                    if type(options[key]) is not int or not 0 <= options[key] <= _LARGEST_BASIS:
                        raise ValueError(f"{key} must be a whole number up to {_LARGEST_BASIS}.")
                return Transform(name, self._expression(argument), options, self._text(node))
        function = _FUNCTIONS.get(name.removeprefix("np."))
        if function is not None and len(node.args) == function.nin and not node.keywords:
            return self._apply(function, node.args)
        if function is not None or name in ("C", "I", "Q", *_TRANSFORMS):
            raise ValueError(f"{name} cannot take those arguments, or stand in that place.")
        raise ValueError(f"{name!r} is not a known transform. Those are {_KNOWN}.")

    def _apply(self, function: np.ufunc, arguments: list[ast.expr]) -> Apply:
        return Apply(function, tuple(map(self._expression, arguments)))

    def _options(
        self, call: ast.Call, positional: list[ast.expr], names: tuple[str, ...]
    ) -> dict[str, ast.expr]:
        options = dict(zip(names, positional, strict=False))
        options |= {k.arg: k.value for k in call.keywords if k.arg is not None and k.arg in names}
        if len(options) != len(positional) + len(call.keywords):
            takes = f"the options {', '.join(names)}, each once" if names else "no options"
            raise ValueError(f"{self._text(call.func)} takes {takes}.")
        return options

    def _literal(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=None | str() | int() | float() as value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(size) | float(size))):
                return -size
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._literal(item) for item in items]
        raise ValueError(f"{self._text(node)!r} must be a plain number, string or list.")

    def _name(self, node: ast.expr) -> str | None:
        """A name, with any dots, as it was written. Python's own tree would turn µ into μ."""
        base = node
        while isinstance(base, ast.Attribute):
            base = base.value
        return self._text(node) if isinstance(base, ast.Name) else None

    def _text(self, node: ast.expr) -> str:
        return ast.get_source_segment(self._code, node) or ""


def columns_in(expression: Expression) -> Iterator[str]:
    """The columns that an expression reads."""
    match expression:
        case Lookup(column):
            yield column
        case Transform(argument=argument):
            yield from columns_in(argument)
        case Apply(arguments=arguments):
            for argument in arguments:
                yield from columns_in(argument)


def formulaic_transform(name: str) -> Callable[..., Any]:
    """One of formulaic's transforms or contrasts. Its import waits until a formula is used."""
    assert name in _TRANSFORMS or name in _CONTRASTS
    return importlib.import_module("formulaic.transforms").TRANSFORMS[name]


class Basis(NamedTuple):
    """The several columns that a spline or a polynomial gives."""

    names: tuple[str, ...]
    values: np.ndarray
    spans_intercept: bool


State: TypeAlias = dict[str, dict[str, Any]]
"""What each transform has learned, such as its knots, by the transform's source."""
Value: TypeAlias = np.ndarray | Basis
"""A vector of floats, a vector of objects that are labels, or a basis."""


def evaluate(
    expression: Expression, columns: Mapping[str, np.ndarray], state: State, beyond: set[str]
) -> Value:
    """An expression's value at each row.

    A transform that is not in `state` learns from these rows, and is added. A spline that meets
    values outside its bounds is added to `beyond`.
    """
    match expression:
        case Lookup(column):
            return columns[column]
        case Apply(function, arguments):
            values = [evaluate(argument, columns, state, beyond) for argument in arguments]
            is_match = function in (np.equal, np.not_equal) and all(map(are_labels, values))
            with np.errstate(all="ignore"):  # the caller names a value that is not finite
                return np.asarray(function(*(values if is_match else map(_numbers, values))), float)
        case Transform(name, argument, options, source):
            x = _numbers(evaluate(argument, columns, state, beyond))
            if x.ndim == 0 or not np.isfinite(x).all():
                return x
            learned = state.setdefault(source, {})
            if name == "bs":  # as in R. Otherwise a fold with the least or greatest row would fail.
                options = {"extrapolation": "extend"} | options
            with np.errstate(all="ignore"):
                result = formulaic_transform(name)(x, **options, _state=learned)
            low, high = learned.get("lower_bound", -np.inf), learned.get("upper_bound", np.inf)
            if name != "cc" and "extrapolation" not in expression.options:
                beyond.update([source] if ((x < low) | (x > high)).any() else [])
            return _as_value(result)
    return np.array(expression, object if isinstance(expression, str) else float)


def are_labels(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _numbers(value: Value) -> np.ndarray:
    if isinstance(value, Basis):
        raise ValueError("a spline or a polynomial cannot be part of a larger expression.")
    if are_labels(value):
        raise ValueError("labels are used as numbers. They can only be compared with a string.")
    return value


def _as_value(result: Any) -> Value:
    about = getattr(result, "__formulaic_metadata__", None)
    if isinstance(result, dict):
        values = np.column_stack(list(result.values()))
        return Basis(tuple(map(str, result)), values, bool(about and about.spans_intercept))
    values = np.asarray(result, float)
    if values.ndim == 1:
        return values
    names = about.column_names if about else range(values.shape[1])
    return Basis(tuple(map(str, names)), values, spans_intercept=False)
