"""Small valid ONNX models, and random changes to them that protobuf still accepts."""

import math

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from framework_core.onnx import library
from framework_core.onnx.operators import OPERATORS
from support import models
from support.fuzzing import EDGES
from support.quantizing import small_cnn, weighted

_FLOATS = (0.0, -1.0, 0.5, 3.0, 1e-30, 1e6, 3e38, math.inf, -math.inf, math.nan)
_KINDS = sorted({*OPERATORS, *library.TYPED_FUNCTIONS, "Constant", "Selu", "AffineGrid"})
_LOCATIONS = ("weights", "model.onnx", "", ".", "absent", "../weights", "a\0b", "x" * 300)


def _control():
    text = """(float[2, 3] x) => (float[2, 3] y, float[?, 2, 3] all, float[3] total) {
        [layer] a = MatMul(x, w)
        b = acme.Outer <slope = 0.2> (a)
        peak = ReduceMax <keepdims = 0> (b)
        high = Greater(peak, half)
        c = If(high) <then_branch = t () => (float[2, 3] u) { u = MatMul(b, w) },
                      else_branch = e () => (float[2, 3] v) { v = Neg(b) }>
        y, all = Loop(trips, go, c) <body = l (int64 i, bool on, float[2, 3] s)
            => (bool next, float[2, 3] r, float[2, 3] each) {
                next = Less(i, trips)  r = Mul(s, half)  each = Add(r, x) }>
        total = Scan(row, x) <num_scan_inputs = 1, body = s (float[3] sum, float[3] item)
            => (float[3] more) { more = Add(sum, item) }>
    }
    <domain: "acme", opset_import: ["" : 13, "acme" : 1]>
    Outer <slope> (p) => (q) { m = acme.Inner(p)  q = LeakyRelu <alpha: float = @slope> (m) }
    <domain: "acme", opset_import: ["" : 13]>
    Inner (p) => (q) { k = Constant <value = float[3] {1, 2, 3}> ()  q = Mul(p, k) }"""
    values = {"half": np.float32(0.5), "trips": np.int64(3), "go": np.bool_(True)}
    return weighted(text, w=(3, 3), row=(3,), **values)


def _shapes():
    text = """(float[1, 2, 4, 4] x) => (float[?, ?] y, int64[?, ?] where) {
        a = Pad <mode = "reflect"> (x, pads)
        b = Resize <mode = "linear"> (a, , scales)
        c = AveragePool <kernel_shape = [2, 2], strides = [2, 2], pads = [0, 1, 0, 1]> (b)
        d = ConvTranspose <strides = [1, 2]> (c, w)
        e = Slice(d, starts, ends, axes)
        f = Tile(e, repeats)
        g = Reshape(f, flat)
        h, i = Split <axis = 1, num_outputs = 2> (g)
        j = Einsum <equation = "ab,cb->ac"> (h, i)
        ones = ConstantOfShape <value = float[1] {1}> (flat2)
        k = Expand(j, flat2)
        l = RMSNormalization(k, ones)
        [layer] y = Gemm(l, square)
        where = NonZero(y)
    }"""
    lists = {
        "pads": [0, 0, 1, 0, 0, 0, 1, 2],
        "starts": [0, 1],
        "ends": [2, 4],
        "axes": [2, 3],
        "repeats": [1, 1, 2, 1],
        "flat": [2, -1],
        "flat2": [2, 2],
    }
    lists = {name: np.int64(values) for name, values in lists.items()}
    return weighted(
        text, 23, scales=np.float32([1, 1, 2, 1]), w=(2, 2, 2, 2), square=(2, 2), **lists
    )


def _stored():
    """With a sparse weight, and others that are large enough to be read apart from the graph."""
    text = """(float[2, 33] x) => (float[2, 33] y) {
        a = MatMul(x, w)  b = Add(a, sparse)  y = MatMul(b, literal) }"""
    model = weighted(text, 11, w=(33, 33))
    literal = helper.make_node("Constant", [], ["literal"], value=model.graph.initializer[0])
    model.graph.node.insert(0, literal)
    parts = (
        numpy_helper.from_array(np.float32([7, 8]), "sparse"),
        numpy_helper.from_array(np.int64([1, 5])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [33]))
    return model


def _quantized():
    text = """(float[1, 2, 4, 4] x) => (float[1, 3] y, float[1, 3] z) {
        q = QuantizeLinear(x, s, zero)
        d = DequantizeLinear(q, s, zero)
        wf = DequantizeLinear <axis = 0> (w, ws, wz)
        c = Conv <pads = [1, 1, 1, 1]> (d, wf)
        r = Relu(c)
        q2 = QuantizeLinear(r, s, zero)
        q3 = QLinearConv(q2, s, zero, w, ws, wz, s, zero, bias)
        q4 = com.microsoft.QLinearAdd(q3, s, zero, q3, s, zero, s, zero)
        flat = Flatten(q4)
        q5 = QLinearMatMul(flat, s, zero, m, ms, mz, s, zero)
        y = DequantizeLinear(q5, s, zero)
        f = DequantizeLinear(flat, s, zero)
        dq, ds, dz = DynamicQuantizeLinear(f)
        sums = MatMulInteger(dq, m, dz, mz)
        wide = Cast <to = 1> (sums)
        both = Mul(ds, ms)
        z = Mul(wide, both)
    }"""
    model = weighted(
        text,
        s=np.float32(0.1),
        zero=np.uint8(128),
        w=np.ones((2, 2, 3, 3), "i1"),
        ws=np.float32([0.1, 0.2]),
        wz=np.int8([0, 0]),
        bias=np.int32([5, -5]),
        m=np.ones((8, 3), "i1"),
        ms=np.float32([1, 2, 3]),
        mz=np.int8([0, 1, 0]),
    )
    model.opset_import[1].domain = "com.microsoft"
    return model


def float_models():
    return [models.tiny_encoder(), small_cnn(), _control(), _shapes(), _stored()]


def sound_models():
    return [*float_models(), _quantized()]


# ---- Changes. Each may raise IndexError if the model has nothing for it to change. -------------


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(each)


def _any(model, rng, kind):
    return rng.choice([each for each in _messages(model) if isinstance(each, kind)])


def _integer(rng):
    return rng.choice(EDGES) if rng.random() < 0.5 else rng.randint(-4, 5)


def _name(model, rng):
    """Of any value in any scope, so it may make a cycle, or lead into or out of a subgraph."""
    node = _any(model, rng, onnx.NodeProto)
    return rng.choice([*node.input, *node.output, *node.input, *node.output, "", "unknown"])


def _edit(items, rng, new):
    """Of a repeated field of scalars."""
    values, at = list(items), rng.randrange(len(items) or 1)
    rest = values[:at], values[at + 1 :]
    replaced = [*rest[0], new, *rest[1]]
    others = [*rest[0], *rest[1]], [*values, new], values[::-1], [new] * len(values), [], [new] * 20
    items[:] = rng.choice([*[replaced] * 4, *others])


def _attribute(model, rng):
    node = _any(model, rng, onnx.NodeProto)
    if rng.random() < 0.5 and onnx.defs.has(node.op_type):
        name, formal = rng.choice(sorted(onnx.defs.get_schema(node.op_type).attributes.items()))
        given = [a for a in node.attribute if a.name == name]
        a = given[0] if given else node.attribute.add(name=name, type=int(formal.type))
    else:
        a = _any(model, rng, AttributeProto)
    if rng.random() < 0.1:
        a.type = rng.randrange(15)
    elif rng.random() < 0.05:
        a.ref_attr_name = rng.choice(["slope", "unknown"])
    elif a.type == AttributeProto.INT:
        a.i = _integer(rng)
    elif a.type == AttributeProto.INTS:
        a.ints[:] = a.ints or [1] * rng.choice([1, 2, 4])
        _edit(a.ints, rng, _integer(rng))
    elif a.type == AttributeProto.FLOAT:
        a.f = rng.choice(_FLOATS)
    elif a.type == AttributeProto.FLOATS:
        _edit(a.floats, rng, rng.choice(_FLOATS))
    else:
        a.s = rng.choice([b"", b"\xff", a.s[1:], a.s * 2, b"SAME_UPPER", b"cubic", b"wrap", b"max"])
        _edit(a.strings, rng, a.s)


def _values(model, rng):
    """A tensor that is sound in itself, with other values, another shape or another dtype."""
    tensor = _any(model, rng, TensorProto)
    try:
        x = numpy_helper.to_array(tensor).copy()
        match rng.randrange(6):
            case 0:
                x = x.astype(
                    rng.choice(["f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "?", "c8"])
                )
            case 1:
                x = rng.choice([x[None], x[..., None], x.T, x.ravel(), x.ravel()[:1].reshape(())])
            case 2:
                x = np.resize(x, [rng.choice([n, n, 0, 1, n + 1, 70]) for n in x.shape or (1,)])
            case 3 if rng.random() < 0.5:  # no memory stands in the way of these extents
                shape = [rng.choice([n, n, 2**20, 2**31, 2**40]) for n in x.shape or (1,)]
                shape[rng.randrange(len(shape))] = 0
                x = np.empty(shape, x.dtype)
            case _:
                new = rng.choice(_FLOATS) if x.dtype.kind == "f" else _integer(rng)
                x.flat[rng.choice([rng.randrange(x.size), slice(None)])] = np.array(new)
    except (ValueError, TypeError, KeyError, OverflowError, MemoryError):  # it is damaged already
        return
    tensor.CopyFrom(numpy_helper.from_array(x, tensor.name))


def _header(model, rng):
    tensor = _any(model, rng, TensorProto | onnx.SparseTensorProto)
    if isinstance(tensor, TensorProto) and rng.random() < 0.4:
        tensor.data_type = rng.randrange(-1, 30)
    else:
        _edit(tensor.dims, rng, _integer(rng))


def _external(model, rng):
    tensor = _any(model, rng, TensorProto)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=rng.choice(("weights",) * 8 + _LOCATIONS))
    for key in rng.sample(["offset", "length", "checksum"], rng.randrange(3)):
        tensor.external_data.add(key=key, value=str(rng.choice([_integer(rng), 0, "", "1e3"])))


def _declaration(model, rng):
    info = _any(model, rng, onnx.ValueInfoProto)
    kind = info.type.tensor_type
    match rng.randrange(7):
        case 0:
            info.name = _name(model, rng)
        case 1:
            kind.elem_type = rng.randrange(-1, 30)
        case 2:
            kind.shape.dim.add(dim_value=1)
        case 3:
            info.type.sequence_type.SetInParent()
        case _:
            rng.choice(kind.shape.dim).dim_value = _integer(rng)


def _opset(model, rng):
    entry = _any(model, rng, onnx.OperatorSetIdProto)
    entry.version = rng.choice([_integer(rng), *rng.sample(range(1, library.NEWEST_OPSET + 2), 3)])
    if rng.random() < 0.2:
        entry.domain, model.ir_version = rng.choice(["", "ai.onnx", "acme"]), _integer(rng)


def _wiring(model, rng):
    owner = _any(model, rng, onnx.NodeProto | onnx.FunctionProto)
    _edit(rng.choice([owner.input, owner.input, owner.output]), rng, _name(model, rng))


def _operator(model, rng):
    """Another standard one, or a function, which may thus call itself."""
    node = _any(model, rng, onnx.NodeProto)
    kind = rng.choice([*_KINDS, *[f"acme.{f.name}" for f in model.functions] * 50])
    node.domain, _, node.op_type = kind.rpartition(".")
    if rng.random() < 0.7:
        node.ClearField("attribute")


def _structure(model, rng):
    """Drops or repeats any part, or puts another of its kind in its place."""
    lists = [
        value
        for message in _messages(model)
        for field, value in message.ListFields()
        if field.message_type and not hasattr(value, "ListFields")
    ]
    items = rng.choice(lists)
    at = rng.randrange(len(items))
    other = type(items[at]).FromString(_any(model, rng, type(items[at])).SerializeToString())
    match rng.randrange(3):
        case 0:
            del items[at]
        case 1:
            items.append(other)
        case 2:
            items[at].CopyFrom(other)


_CHANGES = (
    *[_attribute] * 4,
    *[_values] * 5,
    _header,
    _external,
    _declaration,
    _declaration,
    _opset,
    _wiring,
    _wiring,
    _operator,
    _operator,
    _structure,
)


def mutated(sound, rng):
    """A copy with one to three changes. It may name external data in a file called "weights"."""
    model, left = onnx.ModelProto.FromString(sound.SerializeToString()), rng.choice([1, 1, 2, 3])
    while left:
        try:
            with np.errstate(all="ignore"):
                rng.choice(_CHANGES)(model, rng)
        except IndexError:
            continue
        left -= 1
    return model
