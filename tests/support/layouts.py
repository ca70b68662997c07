"""Operands in awkward layouts, with values that every order of summation adds up exactly."""

import numpy as np

import framework_core as fc

LAYOUTS = ("rows", "columns", "gaps")


def whole_numbers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def place(values, layout, device):
    """`values` on the device: row-major, with the last two axes swapped, or reversed with gaps."""
    if layout == "rows":
        return fc.asarray(values, device=device)
    if layout == "columns":
        return fc.asarray(values.swapaxes(-1, -2).copy(), device=device).mT
    return fc.asarray(values[..., ::-1].repeat(2, -1), device=device)[..., ::-2]
