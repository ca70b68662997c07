"""ONNX models for tests."""

import numpy as np
import onnx
import onnx.parser

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A chip vendor writes the backend once.",
    "Hi.",
    "Padding must not change what the shorter sentences in a batch come to mean, however long "
    "the longest one runs on.",
]


def minilm():
    """The real model's path, and tokenised, padded sentences."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()
    ids = [[token for token in tokenizer.encode(text).ids if token] for text in SENTENCES]
    padded = np.array([row + [0] * (max(map(len, ids)) - len(row)) for row in ids])
    feed = {"input_ids": padded, "attention_mask": np.sign(padded), "token_type_ids": padded * 0}
    return hf_hub_download(MINILM, "onnx/model.onnx"), feed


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


def onnxruntime_outputs(model, feed):
    import onnxruntime

    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source).run(None, feed)
