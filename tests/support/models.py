"""ONNX models for tests."""

import contextlib
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_INT8 = "model_quantized.onnx"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "A chip vendor writes the backend once.",
    "Hi.",
    "Padding must not change what the shorter sentences in a batch come to mean, however long "
    "the longest one runs on.",
]


LIGHT_NETWORKS = (
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
)


def minilm(file="model.onnx"):
    """The real model's path, and tokenised, padded sentences. In int8 it is MINILM_INT8."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    ids = [[token for token in tokenizer.encode(text).ids if token] for text in SENTENCES]
    padded = np.array([row + [0] * (max(map(len, ids)) - len(row)) for row in ids])
    feed = {"input_ids": padded, "attention_mask": np.sign(padded), "token_type_ids": padded * 0}
    return hf_hub_download(MINILM, f"onnx/{file}"), feed


def tiny_encoder():
    """A block with MiniLM's operators and dynamic shapes, at a width of 8."""
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["" : 11]>
        encoder (int64[batch, length] ids) => (float[batch, length, 8] hidden) {
            zero = Constant <value = int64 {0}> ()
            two = Constant <value = float {2}> ()
            heads = Constant <value = int64[3] {-1, 2, 4}> ()
            x = Gather(table, ids)
            shape = Shape(x)
            batch = Gather(shape, zero)
            first = Unsqueeze <axes = [0]> (batch)
            split = Concat <axis = 0> (first, heads)
            q = MatMul(x, weight)
            q4 = Reshape(q, split)
            qt = Transpose <perm = [0, 2, 1, 3]> (q4)
            kt = Transpose <perm = [0, 2, 3, 1]> (q4)
            scores = MatMul(qt, kt)
            scaled = Div(scores, two)
            weights = Softmax <axis = 3> (scaled)
            mixed = MatMul(weights, qt)
            back = Transpose <perm = [0, 2, 1, 3]> (mixed)
            merged = Reshape(back, shape)
            y = Add(merged, x)
            mean = ReduceMean <axes = [-1]> (y)
            centred = Sub(y, mean)
            squares = Pow(centred, two)
            variance = ReduceMean <axes = [-1]> (squares)
            deviation = Sqrt(variance)
            normal = Div(centred, deviation)
            gate = Erf(normal)
            hidden = Mul(normal, gate)
        }""")
    rng = np.random.default_rng(0)
    for name, shape in (("table", (20, 8)), ("weight", (8, 8))):
        values = rng.normal(0, 0.6, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def parsed(text, opset=13):
    """A graph, and any functions of the domain "acme" after it, in ONNX's text form."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "acme" : 1]>'
    return onnx.parser.parse_model(f"{header} g {text}")


def _light_weight(rng, shape, user, position):
    """Scaled so that the signal neither fades nor explodes."""
    if user.op_type in ("Conv", "Gemm") and position == 1:
        fan_in = math.prod(shape[1:]) if user.op_type == "Conv" else shape[-1]
        return (rng.random(shape, np.float32) - 0.5) * math.sqrt(24 / fan_in)
    if user.op_type == "Mul" or (user.op_type == "BatchNormalization" and position in (1, 4)):
        return rng.uniform(0.7, 1.3, shape).astype(np.float32)
    return rng.normal(0, 0.05, shape).astype(np.float32)


def light_network(name, seed=0):
    """One of the onnx package's networks, whose own weights are all equal, with seeded random
    ones. It ends at the logits."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(seed)
    given = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {key: x.shape for key, x in given.items() if x.dtype == np.float32}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    shapes |= {node.output[0]: tuple(given[node.input[0]].tolist()) for node in fills}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    output = graph.output[0].name
    if nodes[-1].op_type == "Softmax":
        output = nodes.pop().input[0]
    users = {key: (node, position) for node in nodes for position, key in enumerate(node.input)}
    inputs = [info for info in graph.input if info.name not in given]
    outputs = [onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)]
    result = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, name, inputs, outputs),
        opset_imports=model.opset_import,
        ir_version=7,
    )
    for key, (user, position) in users.items():
        if key in shapes:
            if user.op_type in ("Reshape", "Unsqueeze"):
                user, position = users[user.output[0]]
            given[key] = _light_weight(rng, shapes[key], user, position)
        if key in given:
            result.graph.initializer.append(onnx.numpy_helper.from_array(given.pop(key), key))
    return result


def onnxruntime_outputs(model, feed, *, optimize=True):
    """Its optimiser turns QDQ into uint8 by int8 products, which saturate without VNNI."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def smollm(precision):
    """The folder to which ONNX Runtime's builder has exported SmolLM2, in "int4" or "fp32".

    The export is made once, and kept in the user's cache folder.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE).parents[1] / "device-sdk-tests" / f"smollm2-{precision}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOLLM]
            places = ["-o", f"{scratch}/model", "-c", HF_HUB_CACHE]
            options = ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
            subprocess.run([*builder, *places, *options], check=True, stdout=subprocess.DEVNULL)
            with contextlib.suppress(OSError):  # another process was faster
                Path(scratch, "model").rename(folder)
    return folder
