"""Small models of ONNX Runtime's own operators, of old opsets and of the less common standard operators."""

import numpy as np
from onnx_support import make_model


def generate_integers(dtype, *shape, limit=64):
    """Magnitudes up to 64 cannot saturate ONNX Runtime's 8-bit kernels."""
    low = -limit if np.dtype(dtype).kind == "i" else 0
    return np.random.default_rng(shape).integers(low, limit, shape).astype(dtype)


def define_case(body, opset=20, tolerance=1e-4, **operands):
    return body.replace("ms.", "com.microsoft."), opset, tolerance, operands


def build_case(case):
    body, opset, _, operands = case
    model, feed = make_model(body, opset, **operands)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model, feed


IMAGE, TOKENS = (2, 4, 7, 6), (2, 5, 8)
CONV = {"x": IMAGE, "w": (3, 4, 3, 3), "b": (3,)}
PROJECTION = {"x": TOKENS, "w": (8, 24), "b": (24,)}
MASKS = [
    np.int32([5, 3]),
    np.int32([5, 4, 1, 2]),
    np.int32([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]]),
    generate_integers("uint8", 2, 5, 5, limit=2).astype(np.int32) | np.eye(5, dtype=np.int32),
]
EMBEDDINGS = {"x": np.int32([[1, 5, 2], [0, 3, 3]]), "w": (6, 8), "p": (4, 8), "g": (8,), "b": (8,)}
LSTM = {"x": (4, 2, 5), "w": generate_integers("int8", 2, 5, 12), "r": generate_integers("int8", 2, 3, 12)}

CASES = [
    *(
        define_case(f'y = ms.FusedConv<activation="{name}"{parameters}, strides=[2, 1]>(x, w, b)', **CONV)
        for name, parameters in [
            ("Relu", ""),
            ("Tanh", ""),
            ("LeakyRelu", ", activation_params=[0.2]"),
            ("Clip", ", activation_params=[-1.0, 2.0]"),
            ("HardSigmoid", ", activation_params=[0.1, 0.4]"),
        ]
    ),
    define_case('y = ms.FusedConv<activation="Relu", pads=[1, 1, 1, 1]>(x, w, b, xz)', **CONV, xz=(2, 3, 7, 6)),
    *(
        define_case(
            f"y = ms.FusedGemm<activation={activation}, transB=1, alpha=0.5>(x, w, b)", x=(3, 4), w=(5, 4), b=(5,)
        )
        for activation in [
            '"Sigmoid"',
            '"LeakyRelu", activation_alpha=0.3',
            '"Selu", activation_alpha=1.5, activation_gamma=0.7',
            '"ScaledTanh", activation_alpha=1.5, activation_beta=0.7',
        ]
    ),
    define_case("y = ms.FusedMatMul<transA=1, transB=1, alpha=0.3>(x, xb)", x=(2, 4, 3), xb=(5, 4)),
    define_case("y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, xb)", x=(5, 2, 3, 4), xb=(6, 2, 3, 4)),
    define_case("s = Squeeze(x); y = ms.TransposeMatMul<transA=1>(s, w)", x=(2, 1, 4, 3), w=(4, 5)),
    define_case(
        "y = ms.Gelu(x); y1 = ms.BiasGelu(x, b); y2 = ms.FastGelu(x, b); y3 = ms.QuickGelu(x)", x=TOKENS, b=(8,)
    ),
    define_case("y = ms.SkipLayerNormalization(x, xs, g)", x=TOKENS, xs=(5, 8), g=(8,)),
    define_case(
        'y, "", "", y1 = ms.SkipLayerNormalization<epsilon=0.1>(x, xs, g, b, c)',
        x=TOKENS,
        xs=TOKENS,
        g=(8,),
        b=(8,),
        c=(8,),
    ),
    define_case(
        'y, "", "", y1 = ms.SkipSimplifiedLayerNormalization(x, xs, g, b)', x=TOKENS, xs=TOKENS, g=(8,), b=(8,)
    ),
    define_case("y = SimplifiedLayerNormalization<axis=-1, epsilon=0.1>(x, g)", x=TOKENS, g=(8,)),
    define_case('y, y1 = ms.EmbedLayerNormalization(x, "", w, p, "", g, b)', **EMBEDDINGS),
    define_case(
        "y, y1, y2 = ms.EmbedLayerNormalization(x, xs, w, p, s, g, b, xm, xp)",
        **EMBEDDINGS,
        s=(2, 8),
        xs=np.int32([[0, 0, 1], [0, 1, 1]]),
        xm=np.int32([[1, 1, 1], [1, 1, 0]]),
        xp=np.int32([[3, 1, 0]]),
    ),
    *(define_case("y = ms.Attention<num_heads=2>(x, w, b, xm)", **PROJECTION, xm=mask) for mask in MASKS),
    define_case("y = ms.Attention<num_heads=2, unidirectional=1, scale=0.1>(x, w, b)", **PROJECTION),
    define_case(
        'y = ms.Attention<num_heads=2, qkv_hidden_sizes=[6, 6, 12]>(x, w, b, "", "", xa)', **PROJECTION, xa=(1, 2, 5, 5)
    ),
    *(
        define_case(
            "y = ms.MultiHeadAttention<num_heads=2, mask_filter_value=-2.0>(x, xk, xv, b, xm)",
            x=TOKENS,
            xk=TOKENS,
            xv=(2, 5, 4),
            b=(20,),
            xm=mask,
        )
        for mask in (MASKS[0], *MASKS[2:])
    ),
    define_case(
        "y = ms.MultiHeadAttention<num_heads=2>(x, xk, xv, b)", x=TOKENS, xk=(2, 2, 3, 4), xv=(2, 2, 3, 4), b=(24,)
    ),
    *(
        define_case("y = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, xk, xk)", x=(2, length, 8), xk=TOKENS)
        for length in (1, 3, 5)
    ),
    define_case(
        "y = ms.QAttention<num_heads=2>(x, w, b, s, ws, xm, z, wz)",
        x=generate_integers("uint8", *TOKENS),
        w=generate_integers("int8", 8, 24),
        b=(24,),
        s=0.02,
        ws=0.01,
        xm=MASKS[2],
        z=np.uint8(30),
        wz=np.int8(0),
    ),
    define_case("y = ms.DynamicQuantizeMatMul(x, w, s)", x=TOKENS, w=generate_integers("int8", 8, 6), s=0.1),
    define_case(
        "y = ms.DynamicQuantizeMatMul(x, w, s, z, b)",
        x=TOKENS,
        w=generate_integers("uint8", 8, 6),
        s=(6,),
        z=generate_integers("uint8", 6),
        b=(6,),
    ),
    define_case(
        "y = ms.MatMulIntegerToFloat(x, w, xs, s, xz, z, b)",
        x=generate_integers("uint8", *TOKENS),
        w=generate_integers("int8", 8, 6),
        xs=0.1,
        s=(6,),
        xz=np.uint8(9),
        z=generate_integers("int8", 6),
        b=(6,),
    ),
    *(
        define_case(
            'y, y1, y2 = ms.DynamicQuantizeLSTM<hidden_size=3, direction="bidirectional">'
            '(x, w, r, b, "", "", "", "", s, z, s, z)',
            tolerance=5e-3,  # ONNX Runtime also quantises the hidden state
            **LSTM,
            b=(2, 24),
            s=np.linspace(0.005, 0.01, np.prod(shape), dtype=np.float32).reshape(shape),
            z=np.zeros(shape, np.int8),
        )
        for shape in [(2,), (2, 12)]
    ),
    *(
        define_case(
            f'y = ms.MatMulNBits<K=40, N=3, bits={bits}, block_size=16>(x, w, s, "{"z" if zeros else ""}", "", b)',
            x=(2, 5, 40),
            w=generate_integers("uint8", 3, 3, 2 * bits, limit=256),
            s=(9,),
            b=(3,),
            **zeros,
        )
        for bits, zeros in [
            (2, {}),
            (4, {}),
            (4, {"z": generate_integers("uint8", 3, 2, limit=256)}),
            (4, {"z": (3, 3)}),
            (8, {"z": generate_integers("uint8", 3, 3, limit=256)}),
        ]
    ),
    define_case(
        "y = ImageScaler<scale=0.5, bias=[0.0, 1.0, 2.0, 3.0]>(x); y1 = Affine<alpha=2.0, beta=1.0>(x)", 7, x=IMAGE
    ),
    define_case("y = Crop<border=[1, 2, 1, 0]>(x); y1 = Crop<border=[1, 2, 0, 0], scale=[3, 4]>(x)", 7, x=IMAGE),
    define_case("y = Scale<scale=3.0>(x); y1 = ParametricSoftplus<alpha=2.0, beta=0.5>(x)", 7, x=IMAGE),
    define_case("y = ScaledTanh<alpha=2.0, beta=0.5>(x)", 7, x=IMAGE),
    define_case("c = Conv(x, w, b); y = Relu(c)", 6, **CONV),
    define_case(
        "v = Abs(s); y = BatchNormalization<spatial=0>(x, s, b, m, v)",
        7,
        x=IMAGE,
        s=IMAGE[1:],
        b=IMAGE[1:],
        m=IMAGE[1:],
    ),
    define_case(
        "y, y1, y2 = BatchNormalization<training_mode=1>(x, s, b, m, v)", x=IMAGE, s=(4,), b=(4,), m=(4,), v=(4,)
    ),
    define_case(
        "y = DeformConv<group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 2]>(x, w, xo, b, xm)",
        x=IMAGE,
        w=(6, 2, 3, 2),
        xo=(2, 24, 4, 6),
        b=(6,),
        xm=(2, 12, 4, 6),
    ),
    define_case("y = DeformConv(x, w, xo)", x=IMAGE, w=(3, 4, 3, 3), xo=(2, 18, 5, 4)),
    *(
        define_case(f"y = LpPool<kernel_shape=[3, 2], strides=[2, 3], {attributes}>(x)", x=IMAGE)
        for attributes in [
            "p=1, pads=[1, 0, 1, 1]",
            "ceil_mode=1, pads=[1, 0, 0, 0]",
            'p=3, auto_pad="SAME_UPPER"',
            "dilations=[2, 2], ceil_mode=1",
        ]
    ),
    define_case("y = GlobalLpPool<p=3>(x)", x=IMAGE),
    define_case(
        "y = MaxRoiPool<pooled_shape=[2, 3], spatial_scale=0.5>(x, xr)",
        x=IMAGE,
        xr=[[0, 1, 3, 9, 8.0], [1, -5, 2, 30, 7], [1, 4, 4, 2, 2]],
    ),
    define_case(
        "y = Col2Im<strides=[2, 1], pads=[1, 0, 0, 1], dilations=[1, 2]>(x, s, k)", x=(2, 12, 12), s=[6, 5], k=[3, 2]
    ),
    define_case("y = CenterCropPad<axes=[-1, 2]>(x, s); y1 = CenterCropPad(x, t)", x=IMAGE, s=[9, 4], t=[1, 5, 7, 3]),
    define_case("y = EyeLike<k=1>(x); y1 = EyeLike<k=-2, dtype=7>(x)", x=(4, 5)),
    define_case("y = Hardmax<axis=1>(x); y1 = Hardmax(x)", x=IMAGE),
    define_case("y = Hardmax<axis=2>(x)", 11, x=IMAGE),
    define_case('y = NegativeLogLikelihoodLoss<reduction="sum">(x, xl)', x=(2, 4), xl=[3, 0]),
    define_case("y = Det(x)", x=(2, 3, 4, 4)),
    define_case(
        "y, y1, y2, y3 = Unique<sorted=0>(x); y4 = Unique<axis=1>(x)", x=np.int64([[3, 1, 3, 0], [2, 1, 2, 5]])
    ),
    define_case("y = DFT<onesided=1>(x, n); y1 = DFT<axis=2, inverse=1>(y)", 17, x=(2, 6, 5, 1), n=8),
    define_case('y = DFT(x, n); y1 = DFT<inverse=1, onesided=1>(x, "", a)', x=(2, 6, 5, 2), n=4, a=1),
    define_case(
        "y = HannWindow(x); y1 = HammingWindow<periodic=0>(x); y2 = BlackmanWindow<output_datatype=11>(x)", x=9, xs=(1,)
    ),
    define_case("y = MelWeightMatrix(x, n, r, low, high)", x=20, n=128, r=16000, low=20.0, high=7600.0, xs=(1,)),
    *(
        define_case(
            f'y, y1 = SoftmaxCrossEntropyLoss<ignore_index=1, reduction="{reduction}">(x, xl, w)',
            x=(2, 4, 3),
            xl=[[0, 1, 3], [2, 2, 1]],
            w=(4,),
        )
        for reduction in ("none", "mean")
    ),
    *(
        define_case(
            f"c = Conv(x, w); y = {pool}kernel_shape=[3, 3], strides=[2, 2]>(c)", x=(2, 4, 2, 6), w=(20, 4, 1, 1)
        )
        for pool in ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ")
    ),
    define_case(
        'y, y1 = ms.QEmbedLayerNormalization(x, "", w, p, "", g, g, "", s, t, "", t, s, z, u, "", z, u)',
        x=EMBEDDINGS["x"],
        **{name: generate_integers("uint8", *EMBEDDINGS[name]) for name in "wpg"},
        s=0.1,
        t=0.03,
        z=np.uint8(9),
        u=np.uint8(30),
    ),
    define_case(
        "y = ms.QLinearWhere(xc, x, s, z, w, t, z, t, z)",
        xc=[True, False, True],
        x=generate_integers("uint8", 2, 3),
        w=generate_integers("uint8", 3),
        s=0.1,
        t=0.03,
        z=np.uint8(9),
    ),
]
