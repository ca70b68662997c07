"""NonMaxSuppression and RoiAlign, against ONNX Runtime."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import nodes
from support.nodes import floats

import device_sdk as sdk
from framework_core.lowering import detection

both, run = (functools.partial(f, domain="") for f in (nodes.both, nodes.run))
flags, seeds, f32 = st.booleans(), st.integers(0, 99), np.float32


@settings(max_examples=40)
@given(
    seeds,
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.sampled_from([0, 1, 5, 90])),
    st.sampled_from([-1, 0, 1, 3, 20, 2**63 - 1]),
    st.sampled_from([None, 0, 0.25, 0.5, 1]),
    st.sampled_from([None, -1, 0, 0.5, 9]),
    flags,
)
def test_suppression_keeps_the_same_boxes_in_the_same_order(
    seed, shape, limit, iou, least, centred
):
    """Coarse values make ties, overlaps right at the threshold, and flipped and empty boxes."""
    boxes = np.round(floats(shape[0], shape[2], 4, seed=seed) * 2) + centred
    scores = np.round(floats(*shape, seed=seed) * 4) / 4
    thresholds = [x if x is None else f32([x]) for x in (iou, least)]
    inputs = [boxes, scores, np.array([limit]), *thresholds]
    for pair in both("NonMaxSuppression", inputs, fed=2, center_point_box=centred):
        np.testing.assert_array_equal(*pair)


def test_a_score_of_minus_infinity_counts_and_nan_does_not():
    boxes = f32([[[i, 0, i + 1, 1] for i in range(4)]])
    scores = f32([[[np.nan, -np.inf, 1, np.inf]]])
    (kept,) = run("NonMaxSuppression", [boxes, scores, np.array([9])])
    assert kept[:, 2].tolist() == [3, 2, 1]


def regions(seed, count):
    """Some reach out of the image, and one has no size."""
    starts = floats(count, 2, seed=seed) * 5 + 4
    sizes = np.abs(floats(count, 2, seed=seed + 1)) * 9 * (np.arange(count) != 2)[:, None]
    return np.concatenate([starts, starts + sizes], 1), np.arange(count) % 2


@settings(max_examples=30)
@given(
    seeds,
    st.sampled_from([0, 1, 6]),
    st.sampled_from(["avg", "max"]),
    st.integers(0, 3),
    st.sampled_from([None, "half_pixel", "output_half_pixel"]),
    st.sampled_from([1.0, 0.3]),
)
def test_roi_align(seed, count, mode, samples, coordinates, scale):
    attributes = {"mode": mode, "sampling_ratio": samples, "spatial_scale": scale}
    attributes |= {"output_height": 2, "output_width": 3, "opset": 16 if coordinates else 10}
    attributes |= {"coordinate_transformation_mode": coordinates}
    inputs = [floats(2, 3, 9, 11), *regions(seed, count)]
    for pair in both("RoiAlign", inputs, fed=3, **attributes):
        np.testing.assert_allclose(*pair, atol=2e-5)


@pytest.mark.parametrize("samples", [0, 2])
def test_many_regions_are_pooled_a_few_at_a_time(monkeypatch, samples):
    monkeypatch.setattr(detection, "_MAX_TERMS", 100)
    inputs = [floats(2, 3, 9, 11), *regions(0, 9)]
    nodes.agree("RoiAlign", inputs, domain="", opset=16, sampling_ratio=samples, spatial_scale=0.2)


BOXES, IMAGES, ONE = floats(1, 3, 4), floats(2, 1, 4, 4), f32([[0, 0, 2, 2]])


@pytest.mark.parametrize(
    ("kind", "inputs", "text"),
    [
        ("NonMaxSuppression", [BOXES, floats(1, 1, 2)], "scores .batch, classes, boxes"),
        ("NonMaxSuppression", [BOXES, floats(1, 1, 3), None, f32(2)], "from 0 to 1, not 2"),
        ("RoiAlign", [IMAGES, ONE, np.array([2])], "out of range"),
        ("RoiAlign", [IMAGES, ONE, np.array([-1])], "must not be negative"),
        ("RoiAlign", [IMAGES, ONE, np.array([0, 0])], "rois must be"),
        ("RoiAlign", [IMAGES, ONE * np.nan, np.array([0])], "must be finite"),
        ("RoiAlign", [IMAGES, ONE * 1e9, np.array([0])], "taps"),
    ],
)
def test_bad_input_is_named(kind, inputs, text):
    with pytest.raises(sdk.Error, match=text):
        run(kind, inputs)
