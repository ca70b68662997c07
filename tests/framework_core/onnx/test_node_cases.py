"""ONNX's own node tests. Each gives the right answer, or is refused as unsupported."""

import re
from collections import defaultdict

import numpy as np
import onnx
import pytest
from support import SAMPLED
from support.node_cases import RANDOM, check, collected

import device_sdk as sdk
import framework_core as fc
from framework_core.onnx import backend, library
from framework_core.onnx.operators import OPERATORS, SCHEMAS

# ONNX's own evaluator fails these, which a test below confirms.
FAULTY = r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?"
# These expect float32's rounding errors where the answer is 0, which a test below confirms too.
NOISY = r"test_dft_inverse(_opset19)?"
WITHOUT_CASES = {"RandomNormal", "RandomNormalLike", "RandomUniform", *SCHEMAS}
WITHOUT_CASES |= {
    "ConcatFromSequence",
    "Optional",
    "SequenceAt",
    "SequenceConstruct",
    "SequenceErase",
}

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def cases():
    return collected()


def has_no_strings(case):
    kinds = [info.type.tensor_type for info in (*case.model.graph.input, *case.model.graph.output)]
    return all(kind.elem_type != onnx.TensorProto.STRING for kind in kinds)


def verdict(case, optimize):
    device = fc.get_device()
    before = device.fallback_counts()
    try:
        with fc.fallback("allow"):  # sorting and inverse trigonometry have only host references
            check(case, backend.prepare(case.model, optimize=optimize).run)
    except sdk.UnsupportedError:
        return "unsupported"
    except (AssertionError, sdk.Error) as error:
        return f"wrong: {case.name}: {str(error)[:300]}"
    if re.fullmatch(RANDOM, case.name):
        return "random"
    return "passed" if device.fallback_counts() == before else "passed with host fallback"


@pytest.mark.parametrize("optimize", [True] if SAMPLED else [True, False])
def test_a_case_gives_the_right_answer_or_is_unsupported(cases, optimize):
    results = defaultdict(list)
    for case in cases:
        found = (
            "faulty" if re.fullmatch(f"{FAULTY}|{NOISY}", case.name) else verdict(case, optimize)
        )
        results[found].append(case)
    assert not [found for found in results if found.startswith("wrong")]
    counts = {found: sum(map(has_no_strings, group)) for found, group in results.items()}
    print(f"Of {sum(counts.values())} cases without strings: {counts}")
    assert counts["passed"] >= 2110
    assert counts["passed"] + counts.get("passed with host fallback", 0) >= 2133
    ran = results["passed"] + results["passed with host fallback"] + results["random"]
    exercised = {library.full_name(node) for case in ran for node in case.model.graph.node}
    assert exercised >= (OPERATORS.keys() | library.TYPED_FUNCTIONS) - WITHOUT_CASES


def test_onnxs_own_evaluator_fails_the_cases_that_are_set_apart(cases):
    from onnx.reference import ReferenceEvaluator

    faulty = [case for case in cases if re.fullmatch(FAULTY, case.name)]
    assert faulty
    for case in faulty:
        evaluator = ReferenceEvaluator(case.model)
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            check(
                case, lambda x, e=evaluator: e.run(None, dict(zip(e.input_names, x, strict=True)))
            )


def test_the_noisy_cases_pass_against_the_exact_answer_which_fails_them(cases):
    noisy = [case for case in cases if re.fullmatch(NOISY, case.name)]
    assert noisy
    for case in noisy:
        ((inputs, (stored,)),) = case.data_sets
        spectrum = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
        exact = np.stack([spectrum.real, spectrum.imag], -1)
        assert not np.allclose(exact, stored, case.rtol, case.atol)
        (result,) = backend.run_model(case.model, inputs)
        np.testing.assert_allclose(result, exact, case.rtol, case.atol)
