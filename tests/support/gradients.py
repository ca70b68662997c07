"""Checks of gradients against finite differences."""

import numpy as np

import framework_core as fc


def leaf(values, dtype=None, device=None):
    x = fc.asarray(np.asarray(values, dtype or np.float64), device=device)
    x.requires_grad = True
    return x


def check_gradients(function, reference, operands, *, wanted=None, device=None, step=1e-6):
    """Compares `function`'s gradients with central differences of `reference`, in NumPy.

    Each float operand, or each at the positions `wanted`, is moved along two random directions.
    """
    rng = np.random.default_rng(0)
    arrays = [i for i, x in enumerate(operands) if isinstance(x, np.ndarray)]
    if wanted is None:
        wanted = [i for i in arrays if operands[i].dtype.kind == "f"]
    tensors = [fc.asarray(x, device=device) if i in arrays else x for i, x in enumerate(operands)]
    for i in wanted:
        tensors[i].requires_grad = True
    result = function(*tensors)
    weights = np.asarray(rng.standard_normal(result.shape), result.dtype)
    result.backward(fc.asarray(weights, device=device))

    def moved(i, shift):
        values = [x.copy() if isinstance(x, np.ndarray) else x for x in operands]
        values[i] = np.asarray(values[i] + shift)
        return np.asarray(reference(*values), np.float64)

    for i in wanted:
        grad = tensors[i].grad
        if grad is not None:
            assert (grad.shape, grad.dtype) == (operands[i].shape, operands[i].dtype)
        for direction in rng.standard_normal((2, *operands[i].shape)):
            terms = (
                weights * (moved(i, step * direction) - moved(i, -step * direction)) / (2 * step)
            )
            slope = 0.0 if grad is None else np.sum(grad.numpy() * direction)
            assert abs(slope - terms.sum()) <= step * (1 + 10 * np.abs(terms).sum()), (
                f"operand {i}: {slope} by the rule, {terms.sum()} by differences"
            )
