"""Regenerates device_sdk/conformance/real_calls.jsonl. Run it with PyTorch and Transformers.

Real architectures run through the PyTorch bridge on a plugin that takes every call, notes it, and
has no memory and computes nothing. So no weights are needed, and the sizes cost nothing.
"""

import json
import math
import random
import sys
from collections import defaultdict
from pathlib import Path

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.ops import CATALOGUE
from device_sdk.ops.evaluation import Types
from device_sdk.ops.values import Value
from device_sdk.plugin import Accepts, Device, DeviceInfo, Executable, Kernel, Plugin

EACH = 48  # calls of one op; an elementwise one shares its family's, and keeps a sixth of that
#: The script is also the plugin's file, so it is loaded twice. Both modules have this one list.
CALLS = sys.modules["__main__"].__dict__.setdefault("CALLS", [])


class Void(Device):
    def allocate(self, size):
        return size

    def upload(self, dst, offset, src, on):
        pass

    def download(self, dst, src, offset, on):
        dst[:] = bytes(len(dst))


def prepare(device, call):
    CALLS.append(call)
    return Executable(lambda launch: None)


class Recorder(Plugin):
    name, version, device_class = "recorder", "1", Void
    kernels = tuple(
        Kernel(op.qualified_name, prepare, accepts=Accepts(127)) for op in CATALOGUE.values()
    )

    def discover(self, config):
        return [DeviceInfo("Nothing")]


plugin = Recorder


def models():
    """Each one's name, class, configuration, the inputs' shapes, and whether it is also trained."""
    import transformers as t

    one = {"num_hidden_layers": 1}
    minilm = t.BertConfig(hidden_size=384, intermediate_size=1536, **one)
    llama = t.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256, **one)
    qwen = t.Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_attention_heads=14,
        num_key_value_heads=2,
        **one,
    )
    resnet = t.ResNetConfig(depths=[2, 2, 2, 2])
    basic = t.ResNetConfig(
        depths=[1, 1, 1, 1], layer_type="basic", hidden_sizes=[64, 128, 256, 512]
    )
    stages = t.ResNetConfig(depths=[1, 1, 1, 1], out_features=["stage4"])
    detr = t.DetrConfig(backbone_config=stages, encoder_layers=1, decoder_layers=1)
    rt_detr = t.RTDetrConfig(decoder_layers=1)
    whisper = t.WhisperConfig(encoder_layers=1, decoder_layers=1)
    images = [(1, 3, 224, 224), (2, 3, 64, 64)]
    return [
        ("BERT", t.BertForMaskedLM, t.BertConfig(**one), [(8, 128), (1, 512)], True),
        ("MiniLM", t.BertModel, minilm, [(1, 12), (32, 64)], False),
        ("GPT-2", t.GPT2LMHeadModel, t.GPT2Config(n_layer=1), [(1, 1024), (4, 1)], True),
        ("Llama 3", t.LlamaForCausalLM, llama, [(1, 8192), (1, 1)], False),
        ("Qwen2", t.Qwen2ForCausalLM, qwen, [(1, 32768), (2, 77)], True),
        ("Whisper", lambda c: t.WhisperModel(c).encoder, whisper, [(1, 80, 3000)], False),
        ("ViT", t.ViTForImageClassification, t.ViTConfig(**one), images[:1], True),
        ("ResNet-50", t.ResNetForImageClassification, resnet, images, True),
        ("ResNet-18", t.ResNetForImageClassification, basic, [(4, 3, 32, 32)], True),
        ("MobileNetV2", t.MobileNetV2Model, t.MobileNetV2Config(), images, True),
        ("ConvNeXt", t.ConvNextModel, t.ConvNextConfig(depths=[1, 1, 1, 1]), images, True),
        ("PoolFormer", t.PoolFormerModel, t.PoolFormerConfig(depths=[1, 1, 1, 1]), images, True),
        (
            "DeepLabV3",
            t.MobileNetV2ForSemanticSegmentation,
            t.MobileNetV2Config(output_stride=16),
            [(2, 3, 257, 257)],
            True,
        ),
        ("DETR", t.DetrForObjectDetection, detr, [(1, 3, 800, 1066)], True),
        ("RT-DETR", t.RTDetrForObjectDetection, rt_detr, [(1, 3, 640, 640)], False),
    ]


def run(device, kind, config, shapes, trains):
    import torch

    with torch.device("meta"):
        model = kind(config)
    model.to_empty(device=device)
    for shape in shapes:
        is_text = len(shape) == 2
        x = torch.empty(shape, dtype=torch.long if is_text else torch.float32, device=device)
        with torch.no_grad():
            result = model.eval()(x)
            if cache := getattr(result, "past_key_values", None):  # a step of decoding
                model(x[:, :1], past_key_values=cache).logits.argmax(-1)
        if trains:
            model.train()(x, **({"labels": x} if is_text else {}))[0].sum().backward()


def described(layout):
    """A shape, and the ranks of its strides."""
    ranks = sorted({0, *map(abs, layout.strides)})
    pairs = zip(layout.shape, layout.strides, strict=True)
    return [
        list(layout.shape),
        "".join(str(max(ranks.index(abs(s)), int(n == 1))) for n, s in pairs),
    ]


def with_parts(op, inputs, attributes):
    """The call, and those of its decomposition, which a plugin with fewer kernels gets."""
    found = []

    class Parts(Types):
        def _apply(self, op, signature, inputs):
            found.append(
                (op.name, [x and described(x) for x in signature.inputs], signature.attributes)
            )
            if op.decomposition and not op.elementwise:
                op.decomposition(self, *inputs, **signature.attributes)
            return super()._apply(op, signature, inputs)

    keywords = {key: x for key, x in attributes.items() if key in op.keywords}
    operands = [x and Value(Layout(x.dtype, x.shape, x.strides)) for x in inputs]
    if op.name in ("cast", "iota"):
        keywords["dtype"] = "float32"
    Parts({})._call(op, operands, keywords)
    return found


def with_fused(name, operands, attributes):
    """The call, and those that passes and quantisation make of it."""

    def dense(*shape):
        return [list(shape), "".join(map(str, range(len(shape), 0, -1)))]

    yield name, operands, attributes
    if name == "conv2d":
        filters, one = dense(operands[1][0][0]), dense()
        yield "fused_conv2d", [*operands[:2], filters], attributes
        yield "integer_conv2d", [*operands[:2], one, filters], attributes
        yield (
            "quantized_conv2d",
            [*operands[:2], one, filters, one, filters, filters, None, one, one],
            attributes,
        )
        yield "quantize", [operands[0], one, one], {"axis": 0}
        yield "dequantize", [operands[1], filters, filters], {"axis": 0}
    if name == "linear":
        (m, k), n, one = operands[0][0], operands[1][0][1], dense()
        columns = dense(n)
        yield "integer_matmul", [*operands[:2], one, columns], {}
        yield (
            "quantized_linear",
            [*operands[:2], one, columns, one, columns, columns, dense(m, n), one, one],
            {},
        )
        yield "dynamic_quantize", operands[:1], {}
        if k < n <= 4 * k:
            yield "feed_forward", [*operands[:2], columns, dense(n, k), dense(k), dense(m, k)], {}
            yield "gated_feed_forward", [*operands[:2], operands[1], dense(n, k), dense(m, k)], {}
        if k % 32 == 0:
            packed = [dense(n, k // 2), dense(n, k // 32), dense(n, k // 32)]
            yield "linear_nbits", [operands[0], *packed, columns], {"bits": 4, "group_size": 32}
    if name == "max_pool2d":
        x = Layout(dtypes.float32, tuple(operands[0][0]))
        (out,) = CATALOGUE[name].signature([x], attributes).outputs
        yield "max_pool2d_grad", [operands[0], dense(*out.shape)], attributes
    if name == "log_softmax" and len(operands[0][0]) == 2:
        yield "cross_entropy", [operands[0], dense(operands[0][0][0])], {"axis": 1}
    if name == "attention" and len(operands[0][0]) == 4:
        (batch, heads, queries, depth), keys = operands[0][0], operands[1][0][2]
        cache = dense(batch, heads // math.gcd(heads, 4), keys, depth)
        scale = {"scale": attributes["scale"], "causal": 1}
        yield "grouped_attention", [dense(batch, queries, heads, depth), cache, cache], scale
    if name == "layer_norm":
        yield "rms_norm", operands[:2], {"epsilon": 1e-6}


def varied(rows, count):
    """Those that add the most that is new: attributes, layouts, extents and models."""

    def features(row):
        _, model, operands, attributes = row
        given = [x for x in operands if x]
        window = given[1][0][2:] if "groups" in attributes else ()
        kind = {
            k: min(x, 2) if k == "groups" else x for k, x in attributes.items() if k != "input_size"
        }
        extents = {(i, a, n) for i, x in enumerate(given[:2]) for a, n in enumerate(x[0])}
        return {
            *((repr((kind, window)), copy) for copy in range(8)),
            model,
            repr([x[1] for x in given]),
            *extents,
        }

    left, chosen, seen = [(row, features(row)) for row in rows], [], set()
    random.Random(0).shuffle(left)
    while left and len(chosen) < count:
        row, new = left.pop(max(range(len(left)), key=lambda i: len(left[i][1] - seen)))
        chosen.append(row)
        seen |= new
    return sorted(chosen, key=json.dumps)


def main():
    from device_sdk.conformance.harness.real_calls import TABLE
    from framework_core.bridges.torch import register

    device, rows = register(__file__), defaultdict(dict)
    for model, *how in models():
        run(device, *how)
        print(model, len(CALLS), "calls", flush=True)
        for call in CALLS:
            op = CATALOGUE[call.op.removeprefix("dsdk.")]
            for part in with_parts(op, call.inputs, call.attributes):
                for name, operands, attributes in with_fused(*part):
                    own = {k: x for k, x in attributes.items() if k != "activation"}
                    if any(x and math.prod(x[0]) > 100 for x in operands) or "length" in own:
                        rows[name].setdefault(repr((operands, own)), [name, model, operands, own])
        CALLS.clear()
    table = [
        json.dumps(row, separators=(",", ":"))
        for name, own in sorted(rows.items())
        for row in varied([*own.values()], EACH // (6 if CATALOGUE[name].elementwise else 1))
    ]
    Path(str(TABLE)).write_text("\n".join(table) + "\n")


if __name__ == "__main__":
    main()
