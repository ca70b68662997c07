"""A language model with SmolLM2's operators and cache, but small, and the loop that feeds one."""

import numpy as np
import onnx

VOCABULARY, WIDTH, HIDDEN, HEADS, GROUPS, DEPTH, POSITIONS = 50, 64, 96, 6, 3, 64, 700


def tiny_decoder(precision="fp32", layers=2, **attention):
    """As ONNX Runtime's builder writes it, in "fp32" or "int4", with seeded random weights."""
    helper, rng, nodes, weights = onnx.helper, np.random.default_rng(0), [], []

    def weight(values):
        weights.append(onnx.numpy_helper.from_array(np.asarray(values), f"w{len(weights)}"))
        return weights[-1].name

    def node(kind, *inputs, outputs=None, **attributes):
        domain, _, kind = kind.rpartition(".")
        outputs = outputs or [f"t{len(nodes)}"]
        nodes.append(helper.make_node(kind, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def normal(*shape, mean=0, scale=1):
        return weight(rng.normal(mean, scale, shape).astype(np.float32))

    def product(x, k, n, **names):
        if precision == "fp32":
            return node("MatMul", x, normal(k, n, scale=k**-0.5), **names)
        packed = weight(rng.integers(0, 256, (n, k // 32, 16), np.uint8))
        sizes = {"K": k, "N": n, "block_size": 32}
        scales = normal(n, k // 32, scale=k**-0.5 / 4)
        return node("com.microsoft.MatMulNBits", x, packed, scales, **sizes, **names)

    def norm(x, added):
        outputs = [f"normal{len(nodes)}", "", "", f"sum{len(nodes)}"]
        kind, gain = "com.microsoft.SkipSimplifiedLayerNormalization", normal(WIDTH, mean=1)
        return node(kind, x, added, gain, outputs=outputs, epsilon=1e-5), outputs[3]

    one = weight([1])
    last = node(
        "Cast", node("Sub", node("ReduceSum", "attention_mask", one, keepdims=0), one), to=6
    )
    total = node("Cast", node("Gather", node("Shape", "attention_mask"), weight(1)), to=6)
    angles = np.arange(POSITIONS)[:, None] / 100 ** np.linspace(0, 1, DEPTH // 2)
    tables = [weight(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]
    if precision == "fp32":
        x = node("Gather", normal(VOCABULARY, WIDTH), "input_ids")
    else:
        table = weight(rng.integers(0, 256, (VOCABULARY, WIDTH // 2), np.uint8))
        operands = table, "input_ids", normal(VOCABULARY, WIDTH // 32)
        x = node("com.microsoft.GatherBlockQuantized", *operands, block_size=32)
    y = node("SimplifiedLayerNormalization", x, normal(WIDTH, mean=1))
    caches = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    for names in zip(caches[::2], caches[1::2], strict=True):
        attended = node(
            "com.microsoft.GroupQueryAttention",
            *(product(y, WIDTH, (HEADS + 2 * GROUPS) * DEPTH), "", ""),
            *(*(f"past_key_values.{name}" for name in names), last, total, *tables),
            outputs=[f"attended{len(nodes)}", *(f"present.{name}" for name in names)],
            **{"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1} | attention,
        )
        y, x = norm(x, product(attended, HEADS * DEPTH, WIDTH))
        gate, up = product(y, WIDTH, HIDDEN), product(y, WIDTH, HIDDEN)
        hidden = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        y, x = norm(x, product(hidden, HIDDEN, WIDTH))
    product(y, WIDTH, VOCABULARY, outputs=["logits"])

    def typed(name, *shape, kind=onnx.TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, ["batch_size", *shape])

    inputs = [
        typed("input_ids", "sequence_length", kind=onnx.TensorProto.INT64),
        typed("attention_mask", "total_sequence_length", kind=onnx.TensorProto.INT64),
        *(typed(f"past_key_values.{x}", GROUPS, "past_sequence_length", DEPTH) for x in caches),
    ]
    outputs = [
        typed("logits", "sequence_length", VOCABULARY),
        *(typed(f"present.{x}", GROUPS, "total_sequence_length", DEPTH) for x in caches),
    ]
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def session(model):
    """ONNX Runtime on one thread, so that no other spins while the tests go on."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


class Decoder:
    """Feeds `present` back as `past`. It drives a Model, or ONNX Runtime's InferenceSession."""

    def __init__(self, model):
        self.model, self.is_peer = model, hasattr(model, "get_outputs")
        self.outputs = [x.name for x in model.get_outputs()] if self.is_peer else model.outputs
        self.pasts = [name.replace("present", "past_key_values") for name in self.outputs[1:]]

    def feed(self, ids, past=None, mask=None):
        ids = np.asarray(ids, np.int64)
        empty = np.zeros((len(ids), GROUPS, 0, DEPTH), np.float32)
        past = past or [empty] * len(self.pasts)
        if mask is None:
            mask = np.ones((len(ids), past[0].shape[2] + ids.shape[1]), np.int64)
        return {
            "input_ids": ids,
            "attention_mask": mask,
            **dict(zip(self.pasts, past, strict=True)),
        }

    def __call__(self, ids, past=None, mask=None):
        """The logits as an array, and the presents."""
        feed = self.feed(ids, past, mask)
        logits, *present = (
            self.model.run(None, feed) if self.is_peer else self.model.run(feed).values()
        )
        return np.asarray(logits), present

    def greedy(self, ids, count, past=None):
        """The tokens that follow `ids`, and the presents."""
        tokens = []
        for _ in range(count):
            logits, past = self([tokens[-1:] or ids], past)
            tokens.append(int(logits[0, -1].argmax()))
        return tokens, past
