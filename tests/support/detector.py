"""A small two-stage detector with seeded weights, written as exporters write Faster R-CNN."""

import math

import numpy as np
import onnx

from support.models import parsed

CLASSES = 4

_DECODE = """
    <domain: "acme", opset_import: ["" : 16]>
    Decode (boxes, deltas) => (moved) {
        half = Constant <value = float {0.5}> ()
        low, high = Split <axis = -1> (boxes)
        shift, growth = Split <axis = -1> (deltas)
        size = Sub(high, low)
        middle = Mean(low, high)
        step = Mul(shift, size)
        centre = Add(middle, step)
        factor = Exp(growth)
        new_size = Mul(size, factor)
        reach = Mul(new_size, half)
        first = Sub(centre, reach)
        last = Add(centre, reach)
        moved = Concat <axis = -1> (first, last)
    }"""

_GRAPH = """(float[1, 3, height, width] image) => (boxes, labels, scores)
    <int64[1] zero = {0}, int64[1] most = {300}, int64[1] few = {20}, int64 one = {1},
     int64 two = {2}, int64 three = {3}, int64 nought = {0}, int64[3] row = {1, 1, -1},
     int64[3] quads = {1, -1, 4}, int64[4] across = {1, -1, 1, 1}, int64[4] down = {-1, 1, 1, 1},
     float[4] xs = {8, 0, 8, 0}, float[4] ys = {0, 8, 0, 8}, float loose = {0.7},
     float tight = {0.4}, float likely = {0.3}, float edge = {0}> {
    c1 = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (image, w1)
    r1 = Relu(c1)
    c2 = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (r1, w2)
    r2 = LeakyRelu <alpha = 0.1> (c2)
    features = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r2)

    shape = Shape(features)
    rows = Gather(shape, two)
    columns = Gather(shape, three)
    i = Range(nought, rows, one)
    j = Range(nought, columns, one)
    fi = Cast <to = 1> (i)
    fj = Cast <to = 1> (j)
    ri = Reshape(fi, down)
    rj = Reshape(fj, across)
    y = Mul(ri, ys)
    x = Mul(rj, xs)
    grid = Sum(y, x, cell)
    anchors = Reshape(grid, quads)

    logits = Conv <pads = [1, 1, 1, 1]> (features, objectness)
    logits_last = Transpose <perm = [0, 2, 3, 1]> (logits)
    logits_row = Reshape(logits_last, row)
    chances = Sigmoid(logits_row)
    deltas = Conv <pads = [1, 1, 1, 1]> (features, regression)
    deltas_last = Transpose <perm = [0, 2, 3, 1]> (deltas)
    deltas_rows = Reshape(deltas_last, quads)
    decoded = acme.Decode(anchors, deltas_rows)
    proposals = Max(decoded, edge)
    kept = NonMaxSuppression(proposals, chances, most, loose)
    which = Gather <axis = 1> (kept, two)
    images = Gather <axis = 1> (kept, nought)
    regions = Gather <axis = 1> (proposals, which)
    rois = Squeeze(regions, zero)

    pooled = RoiAlign <output_height = 3, output_width = 3, spatial_scale = 0.125>
        (features, rois, images)
    flat = Flatten(pooled)
    dense = Gemm(flat, w3)
    hidden = Relu(dense)
    votes = Gemm(hidden, classifier)
    shares = Softmax(votes)
    by_class = Transpose(shares)
    class_scores = Unsqueeze(by_class, zero)
    nudges = Gemm(hidden, refiner)
    refined = acme.Decode(regions, nudges)
    found = NonMaxSuppression(refined, class_scores, few, tight, likely)
    labels = Gather <axis = 1> (found, one)
    chosen = Gather <axis = 1> (found, two)
    boxes = Gather <axis = 1> (refined, chosen)
    scores = GatherND(class_scores, found)
}"""


def detector():
    model, rng = parsed(_GRAPH + _DECODE, 16), np.random.default_rng(0)

    def weight(*shape, gain=1.4):
        inputs = math.prod(shape[1:]) if len(shape) == 4 else shape[0]
        return rng.normal(0, gain / math.sqrt(inputs), shape)

    weights = {
        "w1": weight(8, 3, 3, 3),
        "w2": weight(16, 8, 3, 3),
        "cell": np.array([[-w, -h, w, h] for w, h in ((8, 8), (24, 12), (16, 32))]),
        "objectness": weight(3, 16, 3, 3, gain=0.5),
        "regression": weight(12, 16, 3, 3, gain=0.1),
        "w3": weight(16 * 9, 32),
        "classifier": weight(32, CLASSES, gain=0.5),
        "refiner": weight(32, 4, gain=0.05),
    }
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    return model
