"""Runs PyTorch's OpInfo samples on a device, against the CPU.

    python opinfo.py RESULTS [--plugin NAME] [--samples N] [--share N] [--form FORM]

Each entry adds a line of JSON to RESULTS, and a run goes on after the entries that are there.
An entry is announced before it runs, so that one which ends the process is known as a crash.
"""

import argparse
import collections
import contextlib
import json
import random
import traceback
import warnings
from pathlib import Path

#: Their values are random or were never written, so only shapes and dtypes are compared.
BY_SHAPE = """
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided bernoulli cauchy
    exponential geometric log_normal multinomial normal rand_like randint randint_like randn
    randn_like uniform nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d
    nn.functional.dropout3d nn.functional.feature_alpha_dropout.with_train normal.in_place
    normal.number_mean
"""
#: Relative and absolute. It is 1e-4 for the other inexact types.
BOUNDS = {"torch.float16": 1e-2, "torch.bfloat16": 5e-2}


def is_random(name, sample):
    keywords = sample.kwargs
    if name == "nn.functional.multi_head_attention_forward":
        return sample.args[9] > 0  # dropout_p
    if name == "nn.functional.rrelu":
        return keywords.get("training", False)
    if name.startswith("nn.functional.fractional_max_pool"):
        return keywords.get("_random_samples") is None
    if name in ("svd_lowrank", "pca_lowrank"):
        return True
    return name in BY_SHAPE.split() or keywords.get("dropout_p", 0) > 0


def moved(x, device):
    """A copy with the same strides and offset, in a copy of the whole storage."""
    if isinstance(x, str | torch.device) and str(x) == "cpu":
        return device
    if not isinstance(x, torch.Tensor):
        return x
    if x.layout != torch.strided:
        return x.to(device)
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def plain(entry, first, rest, keywords):
    return entry.op(first, *rest, **keywords)


def in_place(entry, first, rest, keywords):
    """Into a view with gaps, which must keep their values."""
    base = first.new_full((*first.shape, 2), 7)
    base[..., 1] = first
    entry.inplace_variant(base[..., 1], *rest, **keywords)
    return base


def with_out(entry, first, rest, keywords):
    out = tree_map(lambda x: x.new_empty(0), plain(entry, first, rest, keywords))
    entry.op(first, *rest, **keywords, out=out)
    return out


def gradient(entry, first, rest, keywords):
    inputs = [x for x in tree_leaves((first, rest)) if getattr(x, "dtype", 0) == torch.float32]
    [x.requires_grad_() for x in inputs]
    results = [x for x in tree_leaves(plain(entry, first, rest, keywords)) if x.requires_grad]
    weights = [torch.linspace(1, 2, x.numel()).view(x.shape).to(x) for x in results]
    return torch.autograd.grad(results, inputs, weights, allow_unused=True)


def compiled(entry, first, rest, keywords):
    if all(x.is_cpu for x in tree_leaves((first, rest)) if isinstance(x, torch.Tensor)):
        return plain(entry, first, rest, keywords)
    torch.compiler.reset()
    function = entry.op
    run = torch.compile(lambda *x, **named: function(*x, **named), backend="device_sdk")
    return run(first, *rest, **keywords)


def replayed(entry, first, rest, keywords):
    """On other memory, so often that the shim has recorded the calls."""
    for _ in range(9):
        with contextlib.suppress(RuntimeError):  # a few samples reach outside their tensor
            plain(entry, first.clone() if torch.is_tensor(first) else first, rest, keywords)
    return plain(entry, first, rest, keywords)


def refused(entry, first, rest, keywords):
    """For the samples that are mistakes. Reading the result is the last chance to raise."""
    for x in tree_leaves(plain(entry, first, rest, keywords)):
        if isinstance(x, torch.Tensor):
            x.cpu()


FORMS = {x.__name__: x for x in (plain, in_place, with_out, gradient, compiled, replayed, refused)}


def call(form, entry, sample, device):
    def move(x):
        if type(x) in (list, tuple):
            return type(x)(map(move, x))
        return {k: move(v) for k, v in x.items()} if type(x) is dict else moved(x, device)

    first, rest, keywords = move((sample.input, sample.args, sample.kwargs))
    if entry.name == "tensor_split":  # whose indices must be on the CPU
        rest = sample.args
    return form(entry, first, rest, keywords)


def compare(actual, expected, by_shape):
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b) if isinstance(b, float) else _same(a, b)
        elif by_shape:
            _same((a.shape, a.dtype), (b.shape, b.dtype))
        else:
            bound = BOUNDS.get(str(b.dtype), 1e-4 * (b.is_floating_point() or b.is_complex()))
            torch.testing.assert_close(a.cpu(), b, rtol=bound, atol=bound, equal_nan=True)


def _same(a, b):
    assert a == b, f"{a} is not {b}"


def raises(entry, sample, device):
    try:
        call(refused, entry, sample, device)
    except Exception as error:
        return error
    return None


def judge_mistakes(entry, device):
    """Whether the device raises for each of PyTorch's mistaken calls for which the CPU does."""
    mistakes = entry.error_inputs("cpu") if entry.error_inputs_func else ()
    found = [
        (error, raises(entry, x.sample_input, device))
        for x in mistakes
        if (error := raises(entry, x.sample_input, torch.device("cpu")))
    ]
    if accepted := [str(expected) for expected, actual in found if actual is None]:
        return "differs", "\n".join(accepted)
    return ("match", "") if found else ("unrun", "there are no samples")


def judge(form, entry, device, dtype, limit):
    """match, differs or raises, with the reason; or unrun, if the CPU runs no sample."""
    torch.manual_seed(0)
    if form is refused:
        return judge_mistakes(entry, device)
    try:
        samples = list(entry.sample_inputs("cpu", dtype))
    except Exception as error:
        return "unrun", f"no samples: {error}"
    if form is in_place:  # which cannot make its operand larger
        samples = [sample for sample in samples if not sample.broadcasts_input]
    if limit and len(samples) > limit:
        samples = random.Random(0).sample(samples, limit)
    verdict = "unrun", "there are no samples"
    for sample in samples:
        try:
            expected = call(form, entry, sample, torch.device("cpu"))
        except Exception as error:
            verdict = verdict if verdict[0] == "match" else ("unrun", f"on the CPU: {error}")
            continue
        try:
            actual = call(form, entry, sample, device)
        except Exception:
            return "raises", f"{sample.summary()}\n{traceback.format_exc(-2)}"
        try:
            compare(actual, expected, is_random(entry.full_name, sample))
        except Exception as error:
            return "differs", f"{sample.summary()}\n{error}"
        verdict = "match", ""
    return verdict


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["name"]: record for record in map(json.loads, lines)}


def main():
    global torch, tree_leaves, tree_map
    parser = argparse.ArgumentParser()
    parser.add_argument("results", type=Path)
    parser.add_argument("--plugin", default="custom_cpu")
    parser.add_argument("--samples", type=int, help="at most this many of each entry")
    parser.add_argument("--share", type=int, help="a seeded choice of this many entries")
    parser.add_argument("--form", choices=FORMS, default="plain")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", nargs="+")
    options = parser.parse_args()

    import torch
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.utils._pytree import tree_leaves, tree_map

    from framework_core.bridges.torch import register

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    device = register(options.plugin)
    counts = torch.get_device_module(device).fallback_counts
    dtype = getattr(torch, options.dtype)
    entries = [x for x in op_db if dtype in x.supported_dtypes("cpu")]
    if options.share:
        entries = random.Random(0).sample(entries, options.share)
    done = read(options.results)
    with options.results.open("a", buffering=1) as log:
        for entry in entries:
            name = entry.full_name
            if name in done or (options.only and name not in options.only):
                continue
            print(json.dumps({"name": name, "verdict": "crash"}), file=log)
            before = collections.Counter(counts())
            verdict, reason = judge(FORMS[options.form], entry, device, dtype, options.samples)
            fallbacks = sorted(collections.Counter(counts()) - before)
            record = {"name": name, "verdict": verdict, "reason": reason, "fallbacks": fallbacks}
            print(json.dumps(record), file=log)


if __name__ == "__main__":
    main()
