"""Calls of Paddle's API that between them reach every kernel of the bridge.

A case is an expression and its operands a, b, c..., each written as a kind and a shape. The extent
n is 3, and 0 in the empty variant. A shape of * is (n, 4), and () in the 0-d variant.
"""

import numpy as np

#: How each kind of operand is drawn. Only the lower-case float kinds get gradients.
KINDS = {
    "f": lambda rng, shape: rng.normal(0, 2.5, shape).astype("float32"),
    "d": lambda rng, shape: rng.normal(0, 1, shape),
    "p": lambda rng, shape: rng.uniform(0.1, 0.9, shape).astype("float32"),
    "t": lambda rng, shape: rng.integers(-2, 3, shape).astype("float32"),  # with ties
    "P": lambda rng, shape: rng.uniform(0.1, 0.9, shape).astype("float32"),
    "F": lambda rng, shape: rng.normal(0, 1, shape).astype("float32"),
    "N": lambda rng, shape: rng.choice([1, -np.inf, np.inf, np.nan], shape).astype("float32"),
    "i": lambda rng, shape: rng.integers(0, 3, shape),
    "j": lambda rng, shape: rng.choice([-7, -2, 3, 5], shape).astype("int32"),
    "u": lambda rng, shape: rng.permutation(int(np.prod(shape))).reshape(shape),  # all different
    "b": lambda rng, shape: rng.integers(0, 2, shape).astype(bool),
}


def each(template, names, operands):
    return [(template.replace("$", name), operands) for name in names.split()]


CASES = [
    *each(
        "P.$(a)",
        "sin cos atan sinh cosh asinh erf exp expm1 tanh floor ceil trunc round abs square",
        "f*",
    ),
    *each("P.$(a)", "tan asin acos atanh log log2 log10 log1p sqrt rsqrt reciprocal", "p*"),
    *each(
        "F.$(a)",
        "relu sigmoid gelu silu swish leaky_relu relu6 hardtanh hardsigmoid hardswish "
        "elu softplus log_sigmoid softmax log_softmax",
        "f*",
    ),
    *each("P.$(a)", "isnan isinf isfinite", "N*"),
    *each("P.$(a)", "abs sign square bitwise_not logical_not", "j*"),
    ("P.acosh(a + 1.5), P.sign(a.detach() - 0.5)", "p*"),
    ("F.gelu(a, approximate=True), F.softplus(a, 2, 3), F.elu(a, 0.5), F.relu(a - a)", "f*"),
    ("P.pow(a, 0), P.pow(a, 2), P.pow(a, 5), P.pow(a.astype('int64'), 3.0)", "j*"),
    ("a**2, a**0.5, a**-1.5, a**0", "p*"),
    ("P.scale(a, 2, 3), P.scale(a, 2, 3, False), a + 1, -a, a / 3", "f*"),
    ("P.scale(a, 2.7, 3), P.clip(a, -2, 4), a.astype('float64'), a.astype('bool')", "j*"),
    ("P.clip(a, -1, 1), P.clip(a, max=0.5)", "t*"),
    ("a.astype('float64'), a.astype('int32'), a.astype('float16'), P.assign(a)", "f*"),
    *each("P.$(a, b)", "add subtract multiply divide pow", "p* p*"),
    *each("P.$(a, b)", "add subtract multiply divide pow maximum", "p2,n,1 p4"),
    *each("P.$(a, b)", "add subtract multiply divide", "d dn,4"),
    *each("P.$(a, b)", "maximum minimum", "t* t*"),
    *each("P.$(a, b)", "atan2 remainder", "f* f*"),
    *each("P.$(a, b)", "remainder floor_divide", "F* P*"),
    *each(
        "P.$(a, b)",
        "add multiply maximum remainder floor_divide equal not_equal less_than "
        "less_equal greater_than greater_equal bitwise_and bitwise_or bitwise_xor",
        "j* j*",
    ),
    *each("P.$(a, b)", "equal less_than greater_equal", "N* N*"),
    *each("P.$(a, b)", "logical_and logical_or logical_xor bitwise_and", "b* b*"),
    ("P.where(a, b, c)", "b* f* f*"),
    ("P.add_n([a, b, a])", "f* f*"),
    ("P.masked_fill(a, b, c)", "f* b* F"),
    ("P.increment(a + 0, 2)", "F"),
    ("P.full(a.shape, 2.5), P.full(a.shape, 2.5, 'int32'), P.full(a.shape, True, 'bool')", "F*"),
    ("P.full_like(a, 3), P.zeros_like(a, 'int64')", "F*"),
    ("C.full_with_tensor(b, a.shape, a.dtype)", "F* F"),
    ("P.arange(a.shape[0]), P.arange(7, -2, -2, 'int32'), P.arange(0.5, 2, 0.4)", "Fn"),
    ("P.arange(a, a + b.shape[0], a * 0 + 2)", "i Fn"),
    ("P.eye(a.shape[0], 4), P.linspace(0, 1, 5)", "Fn"),
    ("P.assign(np.arange(6, dtype='float32').reshape(2, 3)), P.assign([True, False])", ""),
    *each("P.$(a), P.$(a, -1, keepdim=True)", "sum mean logsumexp", "t*"),
    *each("P.$(a, -1), P.$(a, -1, keepdim=True)", "max min amax amin", "t*"),
    *each("P.$(a), P.$(a, [0, 1])", "max min amax amin", "t3,4"),
    ("P.prod(a), P.prod(a, -1, keepdim=True)", "p*"),
    *each("P.$(a, [0, 2]), P.$(a, 1)", "sum mean prod logsumexp", "fn,2,4"),
    ("P.amax(a, [0, 2]), P.amax(a, 1)", "f3,2,4"),
    *each("P.$(a), P.$(a, -1)", "sum prod cumsum", "j*"),
    *each("P.$(a, -1)", "max min argmax argmin", "j*"),
    *each("P.$(a), P.$(a, -1, keepdim=True)", "any all sum", "b*"),
    ("C.mean_all(a), C.squared_l2_norm(a)", "f*"),
    ("P.sum(a, dtype='float64'), P.argmax(a), C.cumsum(a, -1, False, True, True)", "f3,4"),
    ("P.sum(a.astype('uint8')), P.sum(a.astype('int16')), P.clip(a, min=1)", "i3,4"),
    ("P.argmax(a, 1, True, 'int32')", "fn,4"),
    ("P.cumsum(a), P.cumsum(a, 0)", "f*"),
    ("C.p_norm(a, 2.0, -1, 1e-12, False, False), C.p_norm(a, 1.0, 0, 1e-12, True, True)", "fn,4"),
    ("P.sort(a), P.argsort(a, 0, True)", "f*"),
    ("*P.topk(a, 1), *P.topk(a, 1, -1, False)", "f*"),
    ("P.concat([a, b, a], -1)", "f2,4 f2,n"),
    ("P.stack([a, b], -1)", "f* f*"),
    ("P.expand(a, [2, *a.shape]), P.tile(a, [2, 1, 3]), P.flip(a, list(range(a.ndim)))", "f*"),
    ("P.expand_as(a, b), P.expand(a, [2, -1, 5])", "fn,1 Fn,4"),
    ("P.roll(a, 5), P.roll(a, [1, -1], [0, 1])", "fn,4"),
    ("P.tril(a, 1), P.triu(a, -1)", "fn,4"),
    ("F.pad(a, [1, 0, 2, 1], value=3.0)", "fn,4"),
    (
        "C.pad3d(a, [1, 0, 2, 1, 0, 1], 'constant', 2.0, 'NCDHW'), "
        "C.pad3d(a, [1, 0, 2, 1, 0, 1], 'constant', 2.0, 'NDHWC')",
        "fn,2,1,2,3",
    ),
    ("C.set_value(a + 0, [1], [4], [2], [1], [], [], [1], [7.0])", "fn,4"),
    ("C.set_value(a + 0, [1], [3], [1], [1], [], [], [2], [7.0, 8.0])", "Fn,4"),
    ("C.set_value_with_tensor(a + 0, b, [1], [2], [1], [1], [1], [])", "fn,4,2 fn,2"),
    ("C.set_value_with_tensor(a + 0, b, [1], [3], [1], [1], [], [])", "f3,4,2 f1,2"),
    ("P.gather(a, b, 1), P.index_select(a, b, -1)", "f2,4 in"),
    ("P.gather(a, b)", "f3,2 i"),
    ("P.gather_nd(a, b)", "f3,4,2 in,2"),
    ("P.take_along_axis(a, b, 1)", "fn,4 in,2"),
    ("P.put_along_axis(a, b, c, 1), P.put_along_axis(a, b, c, 1, 'add')", "Fn,4 in,1 Fn,1"),
    ("P.scatter(a, b, c), P.scatter(a, b, c, False)", "f4,2 un fn,2"),
    ("P.scatter_nd_add(a, b, c)", "F3,4,2 i5,2 F5,2"),
    ("P.scatter_nd_add(a, b, c)", "F3,n i5,1 F5,n"),
    ("P.index_add(a, b, 1, c)", "F2,4 in F2,n"),
    ("P.index_put(a, (b, b), c)", "F3,4 un Fn"),
    ("P.masked_select(a, b)", "f* b*"),
    ("P.index_sample(a, b)", "fn,4 in,2"),
    ("P.repeat_interleave(a, 2, 0), P.repeat_interleave(a, 3, -1)", "fn,4"),
    ("P.nonzero(a)", "in,4"),
    ("F.one_hot(a, 4)", "i*"),
    ("F.embedding(a, b), F.embedding(a, b, padding_idx=1)", "i* f3,5"),
    ("P._C_ops.c_embedding(b, a, 1, 4), P._C_ops.c_embedding(b, a, 0, -1)", "i* f3,5"),
    ("a @ b, P.matmul(b, a, True, True)", "fn,4 f4,2"),
    (
        "a @ b, a @ c, P.matmul(a, a, False, True), P.matmul(c, a, False, True), c @ c",
        "f2,n,4 f4,5 f4",
    ),
    ("a @ b", "f2,n fn,4"),
    ("a @ b", "jn,4 j4,2"),
    ("P.bmm(a, b)", "f2,n,4 f2,4,2"),
    ("P.mv(a, b)", "fn,4 f4"),
    ("P.addmm(a, b, c, 0.5, 3.0)", "fn,2 fn,4 f4,2"),
    ("F.label_smooth(a), F.label_smooth(a, b, 0.3)", "pn,4 P1,4"),
    ("C.bce_loss(a, b)", "p* P*"),
    ("F.log_loss(a, b), F.log_loss(a, b, 0.1)", "pn,1 Pn,1"),
    ("C.huber_loss(a, b, 1.5)", "f* f*"),
    ("F.group_norm(a, 2, weight=b, bias=c)", "fn,4,2,3 f4 f4"),
    ("F.group_norm(a, 2, weight=b, bias=c, data_format='NHWC')", "fn,2,3,4 f4 f4"),
    ("F.instance_norm(a, weight=b, bias=c)", "fn,4,2,3 f4 f4"),
    ("P.dot(a, b)", "fn fn"),
    (
        "F.linear(a, b, c), C.linear_v2(a, b, c, False), C.linear_v2(a, b.T, c, True)",
        "f2,n,4 f4,5 f5",
    ),
    ("F.cross_entropy(a, b), F.cross_entropy(a, b, ignore_index=1, reduction='none')", "fn,4 in"),
    ("F.cross_entropy(a, F.softmax(b), soft_label=True, reduction='none')", "fn,4 Fn,4"),
    ("F.softmax_with_cross_entropy(a, b, axis=1)", "fn,4,2 in,1,2"),
    ("C.sigmoid_cross_entropy_with_logits(a, b, None, False, -100)", "f* P*"),
    ("F.layer_norm(a, [2, 4], b, c), F.layer_norm(a, 4)", "fn,2,4 f8 f8"),
    ("F.batch_norm(a, d, e, b, c, False)", "fn,2,3,4 f2 f2 F2 P2"),
    *[
        (f"F.batch_norm(a, d, e, b, c, {rest}), d + 0, e + 0", f"f{shape} f2 f2 F2 P2")
        for rest, shape in [
            ("True", "3,2,3,4"),
            ("False", "3,2,3,4"),
            ("True", "5,2"),
            ("True, data_format='NHWC'", "3,3,4,2"),
        ]
    ],
    ("F.conv2d(a, b, c, 2, [1, 0, 2, 1]), F.conv2d(a, b, None, 1, 1, 2)", "fn,2,7,6 f4,2,3,2 f4"),
    ("F.conv2d(a, b, None, 2, 'SAME', groups=2, data_format='NHWC')", "fn,7,6,4 f6,2,3,3"),
    (
        "C.depthwise_conv2d(a, b, [1, 2], [1, 1], 'EXPLICIT', 2, [1, 1], 'NCHW')",
        "fn,2,5,6 f4,1,3,3",
    ),
    ("F.conv2d_transpose(a, b, None, 2, 1, 1), F.conv2d_transpose(a, b)", "fn,2,4,3 f2,3,3,3"),
    (
        "F.max_pool2d(a, 3, 2, 1), F.max_pool2d(a, 2, ceil_mode=True), F.avg_pool2d(a, 3, 2, 1), "
        "F.avg_pool2d(a, 3, 2, 1, exclusive=False), F.avg_pool2d(a, 2, ceil_mode=True), "
        "F.adaptive_avg_pool2d(a, (1, 2)), F.max_pool2d(a, 3, 2, 'SAME', data_format='NHWC')",
        "fn,2,7,6",
    ),
    ("F.prelu(a, b)", "f* f1"),
    ("F.prelu(a, b), F.prelu(a, b, 'NHWC')", "fn,2,3,2 f2"),
    ("C.prelu(a, b, 'NCHW', 'element')", "f3,2,4 f1,2,4"),
    ("P.einsum('ij,kj->ik', a, b), P.einsum('ij,ij', a, b)", "fn,4 fn,4"),
    ("P.einsum('ij,kl->li', a, b), P.einsum('ij,ij,kj->k', a, a, b)", "f3,4 f2,4"),
    ("P.einsum('...ij,...jk->...ik', a, b)", "f2,1,3,4 f5,4,2"),
    ("P.einsum('ii->i', a), P.einsum('ij->j', a), P.einsum('ii,i->i', a, b)", "f3,3 f3"),
    *[
        (
            f"F.interpolate(a, {size}, mode='{mode}'{options}), "
            f"F.interpolate(a, scale_factor=1.7, mode='{mode}'{options})",
            f"fn,2,{shape}",
        )
        for mode, size, shape in [
            ("nearest", [7, 3], "4,5"),
            ("nearest", [5, 1, 9], "2,3,3"),
            ("linear", [7], "4"),
            ("bilinear", [7, 3], "4,5"),
            ("bilinear", [1, 5], "4,5"),
            ("trilinear", [3, 5, 2], "2,3,3"),
            ("bicubic", [7, 3], "4,5"),
        ]
        for options in ("", ", align_corners=True", ", align_mode=1")
        if mode != "nearest" or not options
    ],
    ("F.interpolate(a, b + 2, mode='bilinear', data_format='NHWC')", "f2,4,5,3 i2"),
    ("F.interpolate(a, [b + 2, 6]), F.interpolate(a, scale_factor=[2, 0.5])", "f2,3,4,5 i"),
    *[
        (f"*recurrent('{mode}', a, b, c, {lengths}, {layers}, {both})", "f4,3,2 f4,3,2 p8,8,4 i3")
        for mode in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
        for lengths, layers, both in [("None", 2, True), ("d + 2", 2, False)]
    ],
    # Random kernels at settings that leave nothing to chance.
    ("F.dropout(a, 1.0), F.dropout(a, 0.3, training=False, mode='downscale_in_infer')", "fn,4"),
    ("F.dropout(a, 1e-12)", "f*"),
    ("C.truncated_gaussian_random(a.shape, 0.0, 1.0, 0, 0.5, 0.500001, a.dtype, place())", "F*"),
    (
        "P.uniform(a.shape, min=2, max=2.000001), P.normal(2.0, 0.0, a.shape), "
        "P.randint(4, 5, a.shape), P.bernoulli((a > 0).astype('float32'))",
        "F*",
    ),
]

#: Eager mode makes views for these, unless it is told not to.
VIEW_CASES = [
    ("P.transpose(a, [2, 0, 1]) * 2", "fn,2,4"),
    (
        "P.transpose(a, list(range(a.ndim))) * 2, P.unsqueeze(a, [0, -1]) * 2, P.squeeze(a) * 2",
        "f*",
    ),
    ("P.squeeze(a, 1) * 2, a.reshape([4, a.shape[0]]) * 2, a.flatten(1) * 2", "fn,1,4"),
    ("a[1:, 1] * 2, a[:, -3:-1] * 2, a[..., 5:] * 2", "fn,4"),
    ("a[::2, ::-1] * 2, a[:, 3:0:-2] * 2", "fn,4"),
    ("*P.split(a, [1, -1, 2], 1), *P.split(a, 2, 1)", "fn,4"),
    ("*P.unbind(a, 1), *P.unstack(a, 1)", "fn,2"),
]

#: These use what only eager mode has.
EAGER_CASES = [
    ("a[b], a[:, b], a[1:, b, ::2], a[b, :, b - 2]", "f3,4,5 in"),
    ("a[:, b]", "fn,4 i2"),
    ("put(a, np.s_[:, b], 7.0), put(a, np.s_[1:, b], c)", "Fn,4,2 u3 F2"),
    ("put(a, np.s_[:, 1::2], 7.0), put(a, np.s_[:, 1], b)", "fn,4,2 fn,2"),
    ("put(a, np.s_[:, 1], b), put(a, ..., b), put(a, np.s_[::-2], b)", "f3,4,2 f2"),
    ("put(a, ..., 7.0), put(a, ..., b)", "Fn Fn"),
    ("a.clone().fill_(3), a.clone().uniform_(2, 2.000001), a.clone().normal_(2.0, 0.0)", "F*"),
    ("C.check_finite_and_unscale_([a, b], c)[1], a", "F* N* P"),
    ("C.sgd_(a, c, b, None, False)[0]", "F* F* P"),
    ("*C.momentum_(a, b, b + 1, c, None, 0.9, False, '', 0.0, False, 1.0)[:2]", "F* F* P"),
    *[
        (
            f"*C.{name}(a, b, c, b + 1, b * b, None, c / 2, c / 3, None, None, "
            f"0.9, 0.99, 1e-8, {extra}"
            "False, 1000, False, False, False)[:3]",
            "F* F* P1",
        )
        for name, extra in [("adam_", ""), ("adamw_", "1.0, 0.1, True, ")]
    ],
    ("P.expand_as(a, b), P.roll(a, 1), P.gather(b, P.zeros([], 'int64'))", "f f2,n"),
    *[
        (f"stepped(P.optimizer.{optimizer}, a, b)", "F* F*")
        for optimizer in (
            "SGD, dict(weight_decay=0.1)",
            "Momentum, dict(momentum=0.8)",
            "Momentum, dict(use_nesterov=True, weight_decay=0.1)",
            "Adam, dict(epsilon=0.01)",
            "Adam, dict(amsgrad=True, beta2=0.5)",
            "AdamW, dict(weight_decay=0.3)",
        )
    ],
]
