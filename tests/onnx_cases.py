"""Small models with random weights that between them use every operator: (body, operands, opset)."""

from itertools import product

import numpy as np
from onnx_support import noise

CASES = []
IMAGE = (2, 5, 9, 11)


def case(body, opset=20, **operands):
    CASES.append((body, {"x": IMAGE} | operands, opset))


def ints(*shape, high=20, dtype=np.int64):
    return np.random.default_rng(shape).integers(0, high, shape).astype(dtype)


def positive(*shape):
    return np.abs(noise(*shape)) + np.float32(0.1)


# Convolution and pooling
for attributes in (
    "pads=[1,1,1,1]", "strides=[2,3], pads=[0,2,1,0]", "dilations=[2,3], pads=[2,1,0,3]", 'auto_pad="VALID"',
    'auto_pad="SAME_UPPER", strides=[2,2]', 'auto_pad="SAME_LOWER", strides=[3,2]',
):  # fmt: skip
    case(f"y = Conv<{attributes}>(x, w, b)", w=(17, 5, 3, 3), b=(17,))
    case(f"y = Conv<{attributes}, group=5>(x, w)", w=(10, 1, 2, 3))
    case(f"y = ConvTranspose<{attributes}>(x, w, b)", w=(5, 17, 3, 4), b=(17,))
    case(f"y, y1 = MaxPool<{attributes}, kernel_shape=[3,4]>(x)")
    for ceil in (0, 1):
        case(f"y = MaxPool<{attributes}, kernel_shape=[3,4], ceil_mode={ceil}>(x)")
    for ceil, count in product((0, 1), repeat=2):
        case(f"y = AveragePool<{attributes}, kernel_shape=[3,4], ceil_mode={ceil}, count_include_pad={count}>(x)")
for x, kernel in (((2, 6, 19), [3]), ((1, 6, 5, 6, 7), [2, 3, 2])):
    window = f"strides={[2] * len(kernel)}, pads={[1] * 2 * len(kernel)}"
    case(f"y = Conv<{window}, group=2>(x, w, b)", x=x, w=(18, 3, *kernel), b=(18,))
    case(f"y = ConvTranspose<{window}, group=3>(x, w, b)", x=x, w=(6, 2, *kernel), b=(6,))
    case(f"y = MaxPool<{window}, kernel_shape={kernel}>(x); y1 = AveragePool<{window}, kernel_shape={kernel}>(x)", x=x)
    case("y = GlobalAveragePool(x); y1 = GlobalMaxPool(x)", x=x)
case("y = Conv(x, x1, x2)", x1=(4, 5, 3, 3), x2=(4,))
case("y = ConvTranspose<strides=[2,3], output_padding=[1,2], pads=[1,1,1,1]>(x, w)", w=(5, 3, 3, 3))
case("y = ConvTranspose<strides=[2,2], output_shape=[18,20]>(x, w)", w=(5, 3, 3, 3))
case('y = ConvTranspose<strides=[3,3], auto_pad="SAME_UPPER">(x, w)', w=(5, 3, 2, 2))
case("y, y1 = MaxPool<kernel_shape=[2,3], storage_order=1>(x)")
case(
    "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x); y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)",
    x=(2, 3, 4, 6),
)

# Resampling and padding
for mode, coordinates in product(
    ("nearest", "linear", "cubic"),
    ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
):
    resize = f'Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">'
    case(f"y = {resize}(x, , s); y1 = {resize}(x, , t)", s=[1, 1, 2.0, 1.7], t=[1, 1, 0.6, 0.5])
    case(f"y = {resize}(x, , , s); y1 = {resize}(x, , , t)", s=[2, 5, 20, 7], t=[2, 5, 1, 33])
for rounding in ("floor", "ceil", "round_prefer_ceil"):
    case(
        f'y = Resize<nearest_mode="{rounding}", coordinate_transformation_mode="asymmetric">(x, , s)',
        s=[1, 1, 2.0, 0.6],
    )
for mode in ("linear", "cubic"):
    case(f'y = Resize<mode="{mode}", antialias=1>(x, , , s)', s=[2, 5, 4, 17])
case('y = Resize<mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5>(x, , , s)', s=[2, 5, 14, 7])
case('y = Resize<mode="linear">(x, , s)', x=(1, 5, 6, 3), s=[1, 2.0, 2, 1])
case('y = Resize<mode="linear">(x, , s)', x=(1, 2, 3, 4, 5), s=[1, 1, 2.0, 2, 2])
case('y = Resize<mode="linear", axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, , , s)', s=[20, 20])
case(
    'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, r, r, s)',
    11,
    r=np.zeros(0, "f"),
    s=[2, 5, 20, 7],
)
case(
    'y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=7.0>'
    "(x, r, , s)",
    r=[0, 0, 0.1, -0.2, 1, 1, 1.3, 0.9],
    s=[2, 5, 6, 7],
)
for mode in ("nearest", "linear"):
    case(f'y = Resize<mode="{mode}">(x, s)', 10, s=[1, 1, 0.6, 2.5])
    case(f'y = Upsample<mode="{mode}">(x, s)', 9, s=[1, 1, 2.0, 3])
    case(f'y = Upsample<mode="{mode}", scales=[1.0, 1.0, 2.0, 1.5]>(x)', 7)
for mode in ("constant", "reflect", "edge", "wrap"):
    case(f'y = Pad<mode="{mode}">(x, p, v)', p=[0, 0, 2, 0, 0, 0, 1, 3], v=1.5)
    case(f'y = Pad<mode="{mode}">(x, p, , a)', p=[1, 2, 3, 1], a=[-1, 1])
    case(f'y = Pad<mode="{mode}">(x, p)', p=[0, 0, -2, 2, 0, 0, 3, -1])
case("y = Pad<pads=[0,1,0,2,0,0,3,0], value=2.0>(x)", 9)
for mode, padding, corners in product(("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)):
    case(f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, x1)', x1=(2, 4, 7, 2))
case("y = AffineGrid(x, s); y1 = AffineGrid<align_corners=1>(x, s)", x=(2, 2, 3), s=[2, 3, 4, 5])

# Detection
for mode, samples, opset in product(("avg", "max"), (0, 2), (10, 16)):
    regions = np.sort(noise(6, 2, 2) * 7 + 8, 1).reshape(6, 4)
    attributes = f'mode="{mode}", sampling_ratio={samples}, output_height=2, output_width=3, spatial_scale=0.5'
    case(f"y = RoiAlign<{attributes}>(x, x1, i)", opset, x1=regions, i=ints(6, high=2))
for centred in (0, 1):
    body = f"k = NonMaxSuppression<center_point_box={centred}>(x, x1, m, o, f)"
    body += "c = Gather<axis=1>(k, two); y = Gather<axis=1>(x, c)"
    case(body, x=positive(2, 60, 4), x1=(2, 3, 60), m=[9], o=[0.3], f=[0.1], two=2)
case("y, y1 = TopK<axis=1>(x, k); y2, y3 = TopK<largest=0>(x, k)", x=(3, 40, 5), k=[3])
case("y, y1 = TopK(x, k)", x=ints(4, 50, high=9), k=[5])
case("y, y1 = TopK<k=2>(x)", 9)

# Normalisation
vectors = {"s": (5,), "b": (5,)}
case("y = BatchNormalization<epsilon=0.01>(x, s, b, m, v)", **vectors, m=(5,), v=positive(5))
case("y = InstanceNormalization(x, s, b)", **vectors)
case("y = GroupNormalization<num_groups=3>(x, s, b)", 21, x=(2, 18, 3, 5), s=(18,), b=(18,))
case("y, y1, y2 = LayerNormalization<axis=2>(x, s, b)", s=(9, 11), b=(9, 11))
case("y = LayerNormalization(x, s); y1 = LayerNormalization<axis=1>(x, s, s)", s=(11,))
case("y = RMSNormalization(x, s)", 23, s=(11,))
case("y = LRN<size=3, alpha=0.1>(x); y1 = MeanVarianceNormalization(x); y2 = LpNormalization<axis=1>(x)")
for axis, opset in product((1, 2, -1), (11, 13)):
    case(f"y = Softmax<axis={axis}>(x); y1 = LogSoftmax<axis={axis}>(x)", opset)

# Elementwise
for name in (
    *(
        "Abs",
        "Neg",
        "Sign",
        "Floor",
        "Ceil",
        "Round",
        "Exp",
        "Erf",
        "Sin",
        "Cos",
        "Tan",
        "Atan",
        "Sinh",
        "Cosh",
        "Tanh",
    ),
    *("Asinh", "Sigmoid", "Softplus", "Softsign", "Mish", "Relu", "HardSwish", "Gelu", "Selu", "Identity", "Dropout"),
    *("LeakyRelu<alpha=0.2>", "Elu<alpha=0.7>", "Celu<alpha=2.0>", "ThresholdedRelu", "Shrink<bias=0.1>"),
    *("HardSigmoid<alpha=0.3, beta=0.4>", 'Gelu<approximate="tanh">', "Cast<to=6>", "Cast<to=9>", "Cast<to=11>"),
):
    case(f"y = {name}(x)", x=noise(*IMAGE) * 3)
for name in ("Reciprocal", "Sqrt", "Log", "Asin", "Acos", "Atanh"):
    case(f"y = {name}(x)", x=np.tanh(positive(*IMAGE)))
case("y = Acosh(x)", x=positive(7) + 1)
case("y = Swish(x); y1 = Swish<alpha=1.7>(x)", 24)
case("y = IsNaN(x); y1 = IsInf(x); y2 = IsInf<detect_negative=0>(x)", x=[0, np.nan, np.inf, -np.inf])
case("y = Clip(x, a, b); y1 = Clip(x, , b); y2 = Clip(x, x1); y3 = Clip(x, b, a)", a=-0.5, b=0.7, x1=0.1)
case("y = Clip<min=-0.5>(x)", 9)
case("y = Clip(x, a, b); y1 = CastLike(x, f)", x=ints(9), a=3, b=11, f=0.0)
for name, other in product(
    ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu"), ((), (11,), (5, 1, 1), (2, 5, 1, 1), IMAGE)
):
    case(f"y = {name}(x, c); y1 = {name}(x, x1)", c=other, x1=other)
case("y = Sub(c, x); y1 = Div(x1, x); y2 = Sum(x, c, x1); y3 = Mean(x, c, x1)", c=(3, 1, 1, 1, 11), x1=(9, 1))
case("y = Pow(x, c); y1 = Pow(x, i); y2 = Mod<fmod=1>(x, c)", x=positive(4, 7), c=(7,), i=3)
for name in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
    case(f"y = {name}(x, c)", x=ints(6, 4) - 9, c=[3, -2, 7, -5])
case("y = BitwiseAnd(x, c); y1 = BitwiseOr(x, c); y2 = BitwiseXor(x, c); y3 = BitwiseNot(x)", x=ints(6), c=ints(1, 6))
case('y = BitShift<direction="LEFT">(x, c)', x=ints(6, dtype=np.uint8), c=np.uint8(2))
case(
    "y = And(x, c); y1 = Or(x, c); y2 = Xor(x, c); y3 = Not(x); y4 = Where(x, a, b)",
    x=noise(3, 4) > 0,
    c=noise(4) > 0,
    a=(4,),
    b=(),
)
case("q = QuantizeLinear(x, s, z); y = DequantizeLinear(q, s, z)", s=positive(5) / 50, z=ints(5, dtype=np.int8))
INTEGERS = {"x": ints(2, 3, 4, 4, dtype=np.uint8), "w": ints(4, 3, 4, 4, dtype=np.uint8), "z": np.uint8(3)}
case("y = ConvInteger<pads=[1,0,1,2]>(x, w, z, z); y2 = MatMulInteger(x, x, z)", **INTEGERS)
case("y = QLinearConv(x, s, z, w, s, z, t, z); y2 = QLinearMatMul(x, s, z, x, s, z, t, z)", s=0.5, t=0.7071, **INTEGERS)
case("y, y2, y3 = DynamicQuantizeLinear(x)")

# Reductions and products
for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"):
    body = f"y = Reduce{name}(x, a); y1 = Reduce{name}<keepdims=0>(x, b); y2 = Reduce{name}<keepdims=0>(x, c)"
    case(body, x=positive(*IMAGE), a=[2, 3], b=[1], c=[-1, 0])
case("y = ReduceMean<axes=[-1]>(x); y1 = ReduceMax<keepdims=0>(x)", 11)
case(
    "y = ArgMax<axis=1>(x); y1 = ArgMin<axis=-1, keepdims=0, select_last_index=1>(x)",
    x=ints(4, 9, 7, high=3, dtype="f"),
)
case("y = CumSum(x, a); y1 = CumSum<exclusive=1, reverse=1>(x, a)", a=-2)
for a, b in (((7,), (7,)), ((7,), (3, 7, 2)), ((3, 5, 7), (7,)), ((2, 5, 7), (7, 19)), ((2, 1, 5, 7), (3, 7, 19))):
    case("y = MatMul(x, w); y1 = MatMul(x, x1)", x=a, w=b, x1=b)
for flip_a, flip_b, bias in product((0, 1), (0, 1), ((6,), (1, 6), (6, 1), ())):
    flips = f"transA={flip_a}, transB={flip_b}"
    case(f"y = Gemm<{flips}>(x, w, c); y1 = Gemm<{flips}, alpha=0.5, beta=2.0>(x, w, c)", x=(6, 6), w=(6, 6), c=bias)
case('y = Einsum<equation="bchw, kc -> bkhw">(x, w); y1 = Einsum<equation="...ij,...kj">(x, x)', w=(3, 5))
for attributes in ("scale=0.3", "is_causal=1", "softcap=2.0"):
    heads = {"x": (2, 4, 5, 8), "x1": (2, 4, 7, 8), "x2": (2, 4, 7, 3), "m": (5, 7), "k": noise(5, 7) > -1}
    case(f"y = Attention<{attributes}>(x, x1, x2); y1 = Attention<{attributes}>(x, x1, x2, m)", 23, **heads)
case("y = Attention(x, x1, x2, k)", 23, **heads)
case("y = Attention<q_num_heads=4, kv_num_heads=2>(x, x1, x1)", 23, x=(2, 5, 24), x1=(2, 7, 12))
for (name, gates), (direction, count) in product(
    (("RNN", 1), ("GRU", 3), ("LSTM", 4)), (("reverse", 1), ("bidirectional", 2))
):
    sizes = {
        "x": (5, 3, 7),
        "w": (count, gates * 4, 7),
        "r": (count, gates * 4, 4),
        "b": (count, gates * 8),
        "h": (count, 3, 4),
    }
    layer, lengths = f'{name}<hidden_size=4, direction="{direction}"', np.array([5, 2, 4], np.int32)
    case(f"y, y1 = {layer}>(x, w, r, b)", **sizes)
    case(f"y, y1 = {layer}, clip=1.5>(x, w, r, b, n, h)", **sizes, n=lengths)
    if name == "GRU":
        case(f"y, y1 = {layer}, linear_before_reset=1>(x, w, r, b, , h)", **sizes)
    if name == "LSTM":
        case(f"y, y1, y2 = {layer}>(x, w, r, b, , h, h, p)", **sizes, p=(count, 12))
        case(
            f"y = {layer}, input_forget=1, activations={['HardSigmoid', 'Relu', 'Softsign'] * count}>(x, w, r)".replace(
                "'", '"'
            ),
            **sizes,
        )

# Shapes, movement and indexing
case("y = Reshape(x, s); y1 = Flatten<axis=-1>(x); y2 = Shape<start=1, end=-1>(x); y3 = Size(x)", s=[0, -1, 3])
case("u = Unsqueeze(x, a); y = Squeeze(u, b); y1 = Squeeze(u)", a=[-1, 1], b=[1])
case("u = Unsqueeze<axes=[0, 3]>(x); y = Squeeze<axes=[0]>(u); y1 = Slice<starts=[1], ends=[-1], axes=[2]>(x)", 9)
case("y = Transpose(x); y1 = Transpose<perm=[0,2,3,1]>(x); y2 = Transpose<perm=[1,0,3,2]>(x)")
for axis in range(4):
    case(f"r = Relu(x); y = Concat<axis={axis}>(x, r, x); y1, y2 = Split<axis={axis}, num_outputs=2>(x)")
case("y, y1, y2 = Split<axis=1>(x, s)", s=[1, 0, 4])
case("y, y1 = Split<axis=-1, split=[4, 7]>(x)", 11)
for starts, ends, steps in (
    ([1, -7], [99, -1], [2, 3]),
    ([-1, 2**62], [-(2**62), 3], [-1, -2]),
    ([4, -99], [2, -99], [1, -1]),
):
    case("y = Slice(x, s, e, a, t)", s=starts, e=ends, a=[1, -1], t=steps)
case("y = Expand(x, s); y1 = Tile(x, s)", x=(3, 1, 2), s=[1, 4, 2])
case(
    'y = DepthToSpace<blocksize=2>(x); y1 = DepthToSpace<blocksize=2, mode="CRD">(x);y2 = SpaceToDepth<blocksize=2>(x)',
    x=(2, 12, 4, 6),
)
case("y = Gather<axis=1>(x, i); y1 = Gather<axis=-1>(x, x1); y2 = Trilu<upper=0>(x, k)", i=[[0, -1], [3, 3]], x1=4, k=1)
case("y = GatherElements<axis=2>(x, i)", i=ints(2, 4, 12, 7, high=9) - 4)
case("y = GatherND(x, i); y1 = GatherND<batch_dims=1>(x, i)", i=ints(2, 3, 2, high=2))
case('y = ScatterND(x, i, u); y1 = ScatterND<reduction="max">(x, i, u)', i=[[0, 1], [1, -1]], u=(2, 9, 11))
case('y = ScatterElements<axis=1, reduction="add">(x, i, u)', i=ints(2, 7, 3, 4, high=5), u=(2, 7, 3, 4))
case("y = Scatter(x, i, u)", 9, x=(3, 2), i=[[2, 0]], u=(1, 2))
case("y = ReverseSequence<batch_axis=0, time_axis=1>(x, n)", n=[3, 5])
case("y = STFT(x, s, w); y1 = STFT<onesided=0>(x, s, , n)", x=(2, 100, 1), s=7, w=(16,), n=20)
case("y = OneHot<axis=1>(x, d, v)", x=ints(3, 4, high=12) - 6, d=5, v=[0.5, 2.0])
case("y = NonZero(x); y1 = Compress<axis=1>(x, c)", x=noise(3, 4) > 0, c=[True, False, True])
case("s = Shape(x); y = ConstantOfShape(s); n = Size(x); a = Constant<value_int=3>(); y1 = Range(n, a, d)", d=-7)
for condition in (True, False):
    branches = "then_branch = a () => (t) { t = Conv(r, w) }, else_branch = b () => (e) { e = Add(r, x) }"
    case(f"r = Relu(x); i = If<{branches}>(x1); y = Neg(i)", w=(3, 5, 1, 1), x1=condition)
