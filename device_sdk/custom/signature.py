"""The signature of a custom op: its grammar, and the shape rule that follows from it.

    x[..., k], weight[k, n], bias[n]?, rows[r]: int64, beta=1.0, mode="a"|"b" -> out[..., 2 * n]

Extents and defaults are parsed as Python expressions, and never executed.
"""

import ast
import keyword
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeAlias

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.abi import C
from device_sdk.dtypes import DType, Shape
from device_sdk.errors import DTypeError, InvalidArgumentError, suggestion
from device_sdk.ops import rules
from device_sdk.ops.definition import AttributeValue
from device_sdk.ops.expression import check_integers

#: The most tensors and the most attributes in a signature, and the most characters in an extent.
MAX_TENSORS, MAX_ATTRIBUTES, MAX_EXTENT_LENGTH = 16, 16, 100
_LIMITS = f"an op has at most {MAX_TENSORS} tensors and {MAX_ATTRIBUTES} attributes"
#: What stands for `?` in an output's shape until it is known.
UNKNOWN = -1

#: None is `?`.
Extent: TypeAlias = ast.expr | EllipsisType | None

_TOKEN = re.compile(r"""\s*("[^"]*"|'[^']*'|->|[][(),]|(?:[^][(),"'-]|-(?!>))+|.)""", re.DOTALL)
_ATTRIBUTE = re.compile(r"(\w+)\s*=(.*)", re.DOTALL)
_TENSOR = re.compile(r"(\w+)\s*(?:\[(.*)\])?\s*(\?)?\s*(?::\s*(\w+)\s*(\?)?)?", re.DOTALL)
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
KINDS: dict[type, str] = {bool: "int", int: "int", float: "float", str: "string", tuple: "ints"}
_DTYPES = {str(dtype): dtype for dtype in dtypes.ALL}


def dtype_named(name: str) -> DType:
    if name not in _DTYPES:
        raise InvalidArgumentError(f"{name!r} is not a dtype. {suggestion(name, _DTYPES)}")
    return _DTYPES[name]


@dataclass(frozen=True)
class Tensor:
    name: str
    extents: tuple[Extent, ...]
    optional: bool
    dtype: DType | None  # None for the op's shared one
    text: str

    @property
    def names(self) -> set[str]:
        trees = (x for x in self.extents if isinstance(x, ast.expr))
        return {node.id for x in trees for node in ast.walk(x) if isinstance(node, ast.Name)}

    def split(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        """The extents before `...`, those that it stands for, and those after it."""
        listed = len(self.extents) - (... in self.extents)
        if len(shape) < listed or (len(shape) > listed and ... not in self.extents):
            rank = f"{'at least ' * (... in self.extents)}{listed}"
            raise InvalidArgumentError(f"{self.text} must have rank {rank}, not {len(shape)}")
        start = self.extents.index(...) if ... in self.extents else 0
        end = start + len(shape) - listed
        return shape[:start], shape[start:end], shape[end:]

    def shape(self, names: Mapping[str, Any], batch: Shape) -> Shape:
        result: list[int] = []
        for extent in self.extents:
            if extent is ...:
                result += batch
            elif extent is None:
                result.append(UNKNOWN)
            elif 0 <= (value := _value(extent, names)) < 2**63:
                result.append(value)
            else:
                raise InvalidArgumentError(f"{ast.unparse(extent)} in {self.text} is {value}")
        return tuple(result)


@dataclass(frozen=True)
class Attribute:
    """The first choice is the default. With several, there is no other value."""

    name: str
    choices: tuple[AttributeValue, ...]

    @property
    def default(self) -> AttributeValue:
        return self.choices[0]

    @property
    def kind(self) -> str:
        return KINDS[type(self.default)]

    def normalized(self, value: Any) -> AttributeValue:
        """The value as a kernel gets it."""
        result: AttributeValue
        if self.kind == "int":
            result = int(views.as_int(value, self.name))
        elif self.kind == "ints":
            items = value if isinstance(value, tuple | list) else (value,)
            result = tuple(int(views.as_int(x, f"each of {self.name}")) for x in items)
        elif self.kind == "float" and isinstance(value, int | float):
            result = float(value)
        elif self.kind == "string" and isinstance(value, str) and "\0" not in value:
            result = value
        else:
            raise DTypeError(f"{self.name} must be a {self.kind}, not {value!r}")
        numbers = result if isinstance(result, tuple) else (result,)
        if any(isinstance(x, int) and abs(x) >= 2**63 for x in numbers):
            raise InvalidArgumentError(f"{self.name}={value} does not fit in 64 bits")
        if len(self.choices) > 1 and result not in self.choices:
            listed = ", ".join(map(repr, self.choices))
            raise InvalidArgumentError(f"{self.name} must be one of {listed}, not {value!r}")
        return result


@dataclass(frozen=True)
class Form:
    """A parsed signature, with the dtypes that its tensors may share."""

    inputs: tuple[Tensor, ...]
    attributes: Mapping[str, Attribute]
    outputs: tuple[Tensor, ...]
    dtypes: tuple[DType, ...]

    @property
    def extent_names(self) -> set[str]:
        """The names that every call gives a value."""
        named = (x.names for x in self.inputs if not x.optional)
        return set().union(*named) - self.attributes.keys()

    @property
    def defaults(self) -> dict[str, AttributeValue]:
        return {name: x.default for name, x in self.attributes.items()}

    def bind(
        self, operands: Sequence[Any], attributes: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Shape]:
        """The value of each attribute and named extent, and the shape that `...` stands for."""
        names, origins = dict(attributes), dict.fromkeys(attributes, "the attributes")
        batches = []
        for tensor, operand in zip(self.inputs, operands, strict=True):
            if operand is None:
                continue
            before, batch, after = tensor.split(operand.shape)
            batches.append(batch)
            listed = (x for x in tensor.extents if x is not ...)
            for extent, actual in zip(listed, before + after, strict=True):
                if isinstance(extent, ast.Name):
                    origin = origins.setdefault(extent.id, tensor.text)
                    if (first := names.setdefault(extent.id, actual)) != actual:
                        raise InvalidArgumentError(
                            f"{extent.id} is {first} in {origin}, but {actual} in {tensor.text}"
                        )
                elif extent is not None and _value(extent, {}) != actual:
                    raise InvalidArgumentError(f"{operand.shape} is not the shape {tensor.text}")
        return names, views.broadcast_shapes(*batches)

    def shared_dtype(self, operands: Sequence[Layout | None]) -> DType:
        sharing = [x for t, x in zip(self.inputs, operands, strict=True) if x and t.dtype is None]
        if not sharing:
            return self.dtypes[0]
        dtype = dtypes.promote(x.dtype for x in sharing)
        if dtype not in self.dtypes:
            listed = ", ".join(map(str, self.dtypes))
            raise DTypeError(f"it is defined for {listed}, not for {dtype}")
        return dtype

    def views(
        self, operands: Sequence[Layout | None], dtype: DType, batch: Shape
    ) -> list[Layout | None]:
        """The operands as a kernel gets them."""
        pairs = zip(self.inputs, operands, strict=True)
        return [x and _view(t, x, dtype if t.dtype is None else t.dtype, batch) for t, x in pairs]


def _view(tensor: Tensor, operand: Layout, dtype: DType, batch: Shape) -> Layout:
    lossless = dtypes.promote((operand.dtype, dtype)) == dtype
    if not (lossless or (operand.dtype in dtypes.FLOATS and dtype in dtypes.FLOATS)):
        raise DTypeError(f"{tensor.name} must be {dtype}, not {operand.dtype}")
    before, own, after = tensor.split(operand.shape)
    view = rules.view(operand, dtype)
    if ... not in tensor.extents or own == batch:
        return view
    padded = views.index(view, (slice(None),) * len(before) + (None,) * (len(batch) - len(own)))[0]
    return views.broadcast_to(padded, before + batch + after)


def _value(node: ast.expr, names: Mapping[str, Any]) -> int:
    match node:
        case ast.BinOp(left, function, right):
            try:
                return _ARITHMETIC[type(function)](_value(left, names), _value(right, names))
            except ZeroDivisionError:
                raise InvalidArgumentError(f"{ast.unparse(node)} divides by zero") from None
        case ast.Name(name):
            return int(names[name])
    return int(ast.literal_eval(node))


# Parsing.


def _tree(text: str) -> ast.expr:
    try:
        tree = ast.parse(" ".join(text.strip().splitlines()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InvalidArgumentError(f"cannot read {text.strip()!r:.80}") from None
    check_integers(tree)
    return tree


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(left, function, right):
            return type(function) in _ARITHMETIC and all(map(_is_arithmetic, (left, right)))
        case ast.Constant(value):
            return type(value) is int
    return isinstance(node, ast.Name)


def _extent(text: str) -> Extent:
    if text in ("...", "?"):
        return ... if text == "..." else None
    if len(text) > MAX_EXTENT_LENGTH:
        raise InvalidArgumentError(f"an extent has at most {MAX_EXTENT_LENGTH} characters")
    if not _is_arithmetic(node := _tree(text)):
        raise InvalidArgumentError(f"{text!r} is not made of names, integers and + - * // %")
    return node


def _literal(node: ast.expr) -> AttributeValue:
    match node:
        case ast.Name("inf"):
            return math.inf
        case ast.Constant(int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float()) | ast.Name("inf") as inner):
            number: Any = _literal(inner)
            negated: AttributeValue = -number
            return negated
        case ast.Tuple(items):
            numbers = tuple(n for item in items if type(n := _literal(item)) is int)
            if len(numbers) == len(items):
                return numbers
    raise InvalidArgumentError("a default is a number, a bool, a string or a tuple of integers")


def _attribute(name: str, text: str) -> Attribute:
    node = _tree(text)
    choices: list[AttributeValue] = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        choices.insert(0, _literal(node.right))
        node = node.left
    attribute = Attribute(name, (_literal(node), *choices))
    if len(set(map(type, attribute.choices))) > 1:
        raise InvalidArgumentError("its choices differ in type")
    if name in ("out", "device", "dtype"):
        raise InvalidArgumentError(f"{name} is a keyword of the host's own")
    for choice in attribute.choices:
        attribute.normalized(choice)
    return attribute


def _item(text: str) -> Tensor | Attribute:
    try:
        if found := _ATTRIBUTE.fullmatch(text):
            return _attribute(*found.groups())
        if not (found := _TENSOR.fullmatch(text)):
            raise InvalidArgumentError("expected NAME[EXTENTS]?: DTYPE or NAME=DEFAULT")
        name, listed, optional, dtype, late = found.groups()
        parts = ["..."] if listed is None else listed.split(",") if listed.strip() else []
        extents = tuple(_extent(part.strip()) for part in parts)
        if extents.count(...) > 1:
            raise InvalidArgumentError("... may appear once")
        if len(extents) - extents.count(...) > C.DSDK_MAX_RANK:
            raise InvalidArgumentError(f"the highest rank is {C.DSDK_MAX_RANK}")
        shown = f"{name}[{', '.join(part.strip() for part in parts)}]"
        fixed = dtype_named(dtype) if dtype else None
        return Tensor(name, extents, bool(optional or late), fixed, shown)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{text!r:.80}: {error}") from None


def _sides(text: str) -> list[list[str]]:
    """Splits at arrows, and at the commas outside brackets and strings."""
    sides, depth = [[""]], 0
    for token in _TOKEN.findall(text):
        depth += (token in "[(") - (token in "])")
        if token == "->":
            sides.append([""])
        elif token == "," and not depth:
            sides[-1].append("")
        else:
            sides[-1][-1] += token + " " * (token == ",")
    if depth:
        raise InvalidArgumentError("its brackets do not match")
    return [[] if side == [""] else [item.strip() for item in side] for side in sides]


def _check_names(form: Form, declared: list[str]) -> None:
    extents = set().union(*(x.names for x in form.inputs))
    integers = {name for name, x in form.attributes.items() if x.kind == "int"}
    names = declared + sorted(extents - integers)
    for name in names:
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            raise InvalidArgumentError(f"{name!r} cannot be a name")
        if name in ("inf", "pi"):
            raise InvalidArgumentError(f"{name} is a number, and cannot be a name")
        if names.count(name) > 1:
            raise InvalidArgumentError(f"{name} names two things")
    for tensor in form.outputs:
        for name in sorted(tensor.names - form.extent_names - integers):
            raise InvalidArgumentError(
                f"{name} in {tensor.text} is neither an extent of a required operand nor an "
                "integer attribute"
            )


def _check_tensors(form: Form) -> None:
    required = [x for x in form.inputs if not x.optional]
    for tensor in form.inputs:
        if any(isinstance(x, ast.BinOp) for x in tensor.extents):
            raise InvalidArgumentError(f"{tensor.text}: only an output's extents may be computed")
    for tensor in form.outputs:
        if tensor.optional:
            raise InvalidArgumentError(f"{tensor.text}: an output cannot be optional")
        if ... in tensor.extents and not any(... in x.extents for x in required):
            raise InvalidArgumentError(f"{tensor.text}: no required operand has ...")
    if len(form.dtypes) > 1 and all(x.dtype is not None for x in required):
        raise InvalidArgumentError("no required operand chooses among the op's dtypes")
    first, last = form.outputs[0], form.outputs[-1]
    counts = not last.extents and last.dtype is dtypes.int64 and bool(first.extents)
    if last.name == "count" and not counts:
        raise InvalidArgumentError("count is the first output's true extent: `count[]: int64`")


def parse(text: str, dtype_names: str) -> Form:
    sides = _sides(text)
    if len(sides) != 2 or not sides[1]:
        raise InvalidArgumentError("expected OPERANDS, ATTRIBUTES -> OUTPUTS")
    if sum(map(len, sides)) > MAX_TENSORS + MAX_ATTRIBUTES:
        raise InvalidArgumentError(_LIMITS)
    left, right = ([_item(item) for item in side] for side in sides)
    inputs, outputs = (tuple(x for x in side if isinstance(x, Tensor)) for side in (left, right))
    attributes = {x.name: x for x in left if isinstance(x, Attribute)}
    if len(outputs) < len(right):
        raise InvalidArgumentError("an attribute belongs before the arrow")
    if len(inputs + outputs) > MAX_TENSORS or len(attributes) > MAX_ATTRIBUTES:
        raise InvalidArgumentError(_LIMITS)
    shared = tuple(dict.fromkeys(map(dtype_named, dtype_names.replace(",", " ").split())))
    if not shared:  # conformance files an op's cases under a dtype, even if none is shared
        for tensor in (x for x in inputs + outputs if x.dtype is None):
            raise InvalidArgumentError(f"{tensor.name} has no dtype, and the op lists no dtypes")
        shared = (dtypes.as_dtype(outputs[0].dtype),)
    form = Form(inputs, attributes, outputs, shared)
    _check_names(form, [x.name for x in left + right])
    _check_tensors(form)
    return form
