"""What compilers look for: the patterns that they fuse, and the identities that they apply.

A matcher that checks too little is found by a graph that nearly matches, so each idiom is also
tried with every small change.
"""

from collections.abc import Iterator

from device_sdk.conformance.harness.graph_terms import (
    Term,
    Terms,
    replaced,
    subterms,
    with_each_operand,
)

_ROWS = "axes=-1, keepdims=True"
_CENTRED = f"(d := x - mean(x, {_ROWS}))"
_BY_SUM = f"(d := x - sum(x, {_ROWS}) * 0.03125)"
_CONV = "conv2d(x, KERNEL, CHANNEL, padding=1, groups=1)"
_NORM = "batch_norm({}, CHANNEL2, CHANNEL3_positive, CHANNEL4, CHANNEL5, epsilon=0.25)"


def softmax(x: str) -> str:
    return f"((e := exp({x} - max({x}, {_ROWS}))) / sum(e, {_ROWS}))"


#: Layers, written out. They are tried at real sizes too.
LAYERS = (
    "x @ y + row",
    "x @ Y + ROW",
    "x @ y + z",
    "x @ Y.T + row",
    "x @ y * s + z * t",
    "(x @ Y + ROW) * ROW2",
    "relu(x @ Y + ROW)",
    "maximum(x @ y + row, 0)",
    "relu(x @ y + row) + z",
    "relu(x @ y + row + z)",
    "tanh(x @ Y + ROW)",
    "gelu(x @ Y + ROW) @ Y2 + x",
    "(x @ Y) * (x @ Y2)",
    "x @ Y, x @ Y2, x @ Y3",
    "x @ y + z @ y",
    "x @ y @ z",
    "(x * 0.125) @ y.T",
    "(x * col) @ (y * row)",
    "(x @ y).T + z.T",
    "copy(x.T) @ copy(y.T).T",
    "relu(linear(x, Y, ROW)) + z",
    "gelu(linear(x, Y, ROW, activation='relu'))",
    "linear(x, Y, ROW) + ROW2",
    "linear(x, Y, ROW, activation='relu') + ROW2",
    "relu(linear(x, Y, None, z))",
    softmax("x"),
    f"(e := exp(x)) / sum(e, {_ROWS})",
    f"(d := x - max(x, {_ROWS})) - log(sum(exp(d), {_ROWS}))",
    f"log(sum(exp(x), {_ROWS}))",
    "log(softmax(x))",
    "softmax(x * 0.125 + row)",
    "softmax(where(P_triangle, x, -inf))",
    "softmax(x @ y.T * 0.125 + row) @ z",
    softmax("x @ y.T * 0.125") + " @ z",
    f"{_CENTRED} / sqrt(mean(d * d, {_ROWS}) + 0.25) * ROW + ROW2",
    f"{_CENTRED} * rsqrt(mean(d ** 2, {_ROWS}) + 1e-05)",
    f"{_BY_SUM} / sqrt(sum(d * d, {_ROWS}) * 0.03125 + 1e-05)",
    f"mean({_CENTRED} * d, {_ROWS})",
    f"x * rsqrt(mean(x * x, {_ROWS}) + 1e-06) * ROW",
    f"x / sqrt(sum(x * x, {_ROWS}))",
    f"sum(x * y, {_ROWS})",
    f"sum(x, {_ROWS}) / 4",
    "layer_norm(x + y, ROW, ROW2)",
    "layer_norm(x) * ROW + ROW2",
    "layer_norm(x, ROW, ROW2) * ROW3",
    "x * y + z",
    "x * 0.5 * (1 + erf(x * 0.7071067811865476))",
    "x * (erf(x / 1.4142135623730951) + 1) * 0.5",
    "0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x ** 3)))",
    "x * sigmoid(x) * y",
    "x / (1 + exp(-x))",
    "take(X, j) + ROW",
)
#: Attributes that differ only in their last digits or are tiny, with values on which that shows.
FINE_ATTRIBUTES = (
    "layer_norm(x_small, epsilon=1.234567e-10), layer_norm(x_small, epsilon=2.5e-10)",
    "layer_norm(x, epsilon=0.7512345), layer_norm(x, epsilon=0.7514)",
    "rms_norm(x_small, ROW, epsilon=1.234567e-10), rms_norm(x_small, ROW, epsilon=2.5e-10)",
)
#: These are tried on stacks of images.
IMAGES = (
    f"relu({_NORM.format(_CONV)})",
    _NORM.format("conv2d(x, KERNEL, padding=1, groups=1)"),
    _NORM.format("conv2d(x, HALVED, CHANNEL, groups=2)"),
    _NORM.format("fused_conv2d(x, KERNEL, CHANNEL, activation='relu')"),
    f"conv2d({_NORM.format('x')}, KERNEL, padding=1, groups=1)",
    "conv2d(x + PLANE, KERNEL, padding=1, groups=1)",
    f"relu({_CONV} + x)",
    f"relu({_CONV}) + x",
    f"{_CONV} * PLANE + PLANE2",
    f"clip({_CONV}, 0, 6)",
    f"{_CONV} + conv2d(x, POINTWISE, groups=1)",
    f"conv2d({_CONV}, POINTWISE, stride=2, groups=1)",
    f"max_pool2d(relu({_CONV}), kernel_size=2)",
    "max_pool2d(x * PLANE, kernel_size=3, padding=1)",
    "avg_pool2d(relu(x), kernel_size=3, stride=1, padding=1) + PLANE",
    "avg_pool2d(x + PLANE, kernel_size=3, stride=1, padding=1)",
    "max_pool2d(max_pool2d(x, kernel_size=2, stride=1), kernel_size=2)",
    f"mean({_CONV}, axes=(2, 3), keepdims=True)",
    "sum(sum(x, axes=1), axes=1)",
    "max(sum(x.rolled, axes=(0, 2)), axes=0)",
)
IDENTITIES = (
    "1 / (1 + exp(-x))",
    "(exp(x) - exp(-x)) / (exp(x) + exp(-x))",
    "log(1 + exp(x))",
    "exp(x) - 1",
    "log(x + 1)",
    "y * (1 / sqrt(x))",
    "1 / (1 / x)",
    "x * (1 / x)",
    "sqrt(x * x)",
    "sqrt(x) * sqrt(x)",
    "sqrt(x ** 2)",
    "(x ** 0.5) ** 2",
    "exp(log(x) * y)",
    "x * x - y * y",
    "x + s * (y - x)",
    "x * (1 - y) + z * y",
    "maximum(x, -x)",
    "maximum(x, 0) - maximum(-x, 0)",
    "maximum(x, x * 0.25)",
    "maximum(x, x * 2)",
    "-maximum(-x, -y)",
    "minimum(maximum(x, 0), 6)",
    "maximum(minimum(x, s), t)",
    "clip(clip(x, -1, 2), 0, 1)",
    "clip(clip(x, -2, -1), 0, 1)",
    "relu(clip(x, -2, -1))",
    "x * clip(x + 2, 0, 4) / 4",  # with 6, combining the constants would round
    "floor(x + 0.5)",
    "floor(x / y)",
    "x - floor(x / y) * y",
    "x // y * y",
    "x // y * y + x % y",
    "x * 4 // 4",
    "x // 2 // 3",
    "x % 4 % 3",
    "(x + 1) % 8",
    "x << 3 >> 3",
    "x >> 2 << 2",
    "x << 16 << 16",
    "x >> 16 >> 17",
    "x + 1 > x",
    "x - y < 0",
    "x * -2 < y * -2",
    "~(x < y)",
    "(x < y) | (x == y)",
    "(x > 0) & (x < 1)",
    "~x & ~y",
    "~x + 1",
    "sign(x) * abs(x)",
    "x / abs(x)",
    "where(x > 0, x, 0)",
    "where(x < 0, -x, x)",
    "where(x < 0, x * 0.25, x)",
    "where(x > 0, x, exp(x) - 1)",
    "where(x != x, 0, x)",
    "where(x == x, x, y)",
    "where(x == 0, 1, y / x)",
    "where(p, 1, 0) * x",
    "where(p, x, 0) + where(p, 0, y)",
    "where(p, x, x)",
    "where(~p, x, y)",
    "where(p, where(p, x, y), z)",
    "where(p, where(q, x, y), y)",
    "where(p, x + y, x + z)",
    "where(P_ones, x, y), where(P_zeros, x, y), -where(P_nearly_ones, x, y)",
    "p * x",
    "-(x @ Y_identity), -(Y_identity @ x), -(x @ Y_nearly_identity), -(x @ Y_permutation)",
    "x @ Y_diagonal, x @ Y_triangle, x @ Y_sparse, x @ Y_whole, x @ Y_ones, x @ Y_zeros + z",
    "x @ y + ROW_zeros, x @ z * ROW_ones, x @ y2 + ROW_sparse, x @ z2 * ROW_nearly_ones",
    "x @ x.T",
    "X @ Y @ x",
    "(X + Y).T * x",
    "copy(X.T) - x",
    "sum(X, axes=0, keepdims=True) + x",
    "X * s + x",
    "sum(x + ONE, axes=-1)",
    "sum(x * row, axes=-1)",
    "sum(x * col, axes=0)",
    "max(x * -2, axes=-1)",
    "max(x * s, axes=-1)",
    "sum(first_row(x + y), axes=0)",
    "sum(sum(x, axes=1), axes=0)",
    "sum(x, axes=-1) + y",
    "softmax(x + row), softmax(x + col)",
    "argmax(-x)",
    "gather(gather(x, i), i2)",
    "-gather(x, I_ramp), take(x + y, J)",
    "scatter_add(x + y, i, z) + (x + y)",
    "copy(copy(x.T).T)",
    "copy(copy(x.reshaped).T)",
    "copy(copy(x.T).flat)",
    "copy(copy(x.tail).odds)",
)

_SIBLINGS = (
    ("add", "subtract", "multiply"),
    ("multiply", "divide"),
    ("maximum", "minimum"),
    ("max", "sum", "mean", "min"),
    ("less", "less_equal", "greater"),
    ("greater", "greater_equal"),
    ("relu", "abs", "gelu"),
    ("tanh", "erf", "sigmoid"),
    ("exp", "tanh"),
    ("sqrt", "rsqrt"),
    ("softmax", "log_softmax"),
    ("floor", "trunc"),
    ("bitwise_and", "bitwise_or"),
    ("bitwise_left_shift", "bitwise_right_shift"),
)
_OTHER_LEAVES = {
    "row": ("col", "z8", "one"),
    "col": ("row", "z8"),
    "ROW": ("COL", "Z8", "ONE", "row8"),
    "PLANE": ("ROW", "ONE", "plane8"),
    "KERNEL": ("kernel",),
    "CHANNEL": ("channel",),
    "Y": ("y8",),
    "s": ("row", "col"),
}
#: Each change has a cost, by which the likeliest to find something come first.
Mutant = tuple[float, Terms]


def _other_leaves(leaf: Term) -> Iterator[Term]:
    if leaf.kind:
        yield from map(Term, _OTHER_LEAVES.get(leaf.name.rstrip("0123456789"), ("z8",)))
    elif not leaf.operands and leaf.name != "None":
        value = float(leaf.name)
        yield from map(Term, (f"{value * 2 + 1:g}", repr(value * (1 + 2**-12) or 2**-12), "s"))


def _other_calls(call: Term) -> Iterator[tuple[float, Term]]:
    if len(call.operands) > 1:
        *first, a, b = call.operands
        yield 1.1, call._replace(operands=(*first, b, a))
    keywords = dict(call.keywords)
    axis = {"axis": 0} if call.name.endswith("softmax") else {}
    for change in (axis, {"axes": 0}, {"keepdims": False}):
        if change and (change is axis or change.keys() <= keywords.keys()):
            yield 1.0, call._replace(keywords=tuple((keywords | change).items()))
    for names in (names for names in _SIBLINGS if call.name in names):
        yield from ((1.5, call._replace(name=name)) for name in names if name != call.name)
    yield from ((1.2, x) for x in with_each_operand(call, _other_leaves))


def mutants(terms: Terms, reader: Term) -> Iterator[Mutant]:
    """The idiom with one change. `reader` is a call that may read one of its inner values too."""
    calls = [x for x in subterms(terms) if x.operands]
    for call in calls:
        for cost, other in _other_calls(call):
            yield cost, replaced(terms, call, other)
        if call not in terms:
            yield 1.0, (*terms, call)
            yield 1.3, (*terms, reader(call))
            yield 1.4, replaced(terms, call, Term("T", (call,)))
    along_columns = terms
    for call in reversed(calls):
        if (keywords := dict(call.keywords)).get("axes") == -1:
            other = call._replace(keywords=tuple((keywords | {"axes": 0}).items()))
            along_columns = replaced(along_columns, call, other)
    if along_columns != terms:
        yield 1.0, along_columns
