# Activation functions, on spans of vectors. The smooth ones are within a few units of 1e-7, and all pass NaN on.

cpdef enum Function:
    IDENTITY
    CLIP  # the two that kernels apply in registers come first
    LEAKY_RELU
    ELU
    HARD_SIGMOID
    HARD_SWISH
    SIGMOID
    SILU
    TANH
    MISH
    GELU
    GELU_TANH
    ERF
    EXP
    SQRT
    ABS
    NEG
    RECIPROCAL
    LOG
    LOG1P
    SOFTPLUS
    SIGN
    ROUND
    FLOOR
    CEIL
    SIN
    COS
    QUANTIZED  # to the nearest of 256 steps of size alpha, of which number beta is zero

cdef struct Activation:
    Function kind
    float alpha, beta

# target = function(source) [* scale + shift] [+ addend]. All three have vectors `step` floats apart.
cdef struct Span:
    vec alpha, beta, scale, shift
    const float* source
    const float* addend
    float* target
    idx count, step
    bint scaled


cdef inline Span span_of(const Activation* activation, const float* source, float* target, idx count) noexcept nogil:
    cdef Span span
    span.alpha, span.beta = v_splat(activation.alpha), v_splat(activation.beta)
    span.scale = span.shift = v_splat(0)
    span.source, span.target, span.addend = source, target, NULL
    span.count, span.step, span.scaled = count, LANES, False
    return span


cdef inline vec then(vec total, vec x, float coefficient) noexcept nogil:
    """One step of Horner's rule."""
    return v_fma(total, x, v_splat(coefficient))


cdef inline vec exp2_plus(vec x, vec addend) noexcept nogil:
    cdef vec magic = v_splat(ROUNDER + 127)  # with the exponent's bias
    cdef vec f, p
    if HAS_SCALING:
        f = v_fraction(x)
        p = then(then(v_splat(0.00186713103), f, 0.00901702829), f, 0.0557999146)  # minimax on [0, 1]
        return v_scale(then(then(then(p, f, 0.24016445), f, 0.693151312), f, 1), x) + addend
    x = clamp(x, v_splat(-127), v_splat(128))
    cdef vec shifted = x + magic
    f = x - (shifted - magic)
    p = then(then(v_splat(0.0013264742), f, 0.0096715176), f, 0.055507336)  # minimax on [-1/2, 1/2]
    return v_fma(then(then(then(p, f, 0.24022242), f, 0.69314700), f, 1), v_exponent_from_bits(shifted), addend)


cdef inline vec exp_of(vec x) noexcept nogil:
    return exp2_plus(x * v_splat(1.4426950408889634), v_splat(0))


cdef inline vec exp_full_range(vec x) noexcept nogil:
    """`exp_of`, also where the result is subnormal or above 2 ** 127.5, whose exponent fields it cannot build."""
    cdef vec exponent = x * v_splat(1.4426950408889634)
    if not v_less_bits(v_splat(100), v_abs(exponent)):
        return exp2_plus(exponent, v_splat(0))
    cdef vec shift = v_where_less(v_splat(100), v_abs(exponent), v_with_sign(v_splat(32), x), v_splat(0))
    return exp2_plus(exponent - shift, v_splat(0)) * v_exponent_from_bits(shift + v_splat(ROUNDER + 127))


cdef inline vec one_plus_exp(vec x, float factor) noexcept nogil:
    return exp2_plus(x * v_splat(factor * 1.4426950408889634), v_splat(1))


cdef inline vec over(vec x, vec divisor) noexcept nogil:
    """x / divisor within a unit of the last place, for a divisor of at least 1."""
    if not HAS_SCALING:
        return x / divisor
    divisor = v_min(v_splat(FLT_MAX), divisor)
    cdef vec inverse = v_rough_inverse(divisor)
    x = x * inverse
    return v_fma(x, v_fma(-divisor, inverse, v_splat(1)), x)


cdef inline vec log_of(vec x) noexcept nogil:
    cdef vec normal = v_where_less(x, v_splat(FLT_MIN), x * v_splat(1 << 24), x)
    cdef vec exponent = v_nearest_exponent(normal) - v_where_less(x, v_splat(FLT_MIN), v_splat(24), v_splat(0))
    cdef vec m = v_near_one(normal), s = (m - v_splat(1)) / (m + v_splat(1)), square = s * s, zero = v_splat(0)
    cdef vec series = then(then(then(then(v_splat(2 / 9.0), square, 2 / 7.0), square, 0.4), square, 2 / 3.0), square, 2)
    cdef vec y = v_fma(exponent, v_splat(0.6931471805599453), s * series)
    y = v_where_less(zero, x, y, v_where_equal(x, zero, v_splat(-INFINITY), v_splat(NAN)))
    return v_where_less(x, v_splat(INFINITY), y, x)


cdef inline vec log1p_of(vec x) noexcept nogil:
    """The logarithm of the rounded sum, plus what the rounding lost."""
    cdef vec total = x + v_splat(1), lost = x - (total - v_splat(1))
    return log_of(total) + v_where_less(v_splat(0), v_abs(lost), lost / total, v_splat(0))


cdef inline vec rounded(vec x) noexcept nogil:
    cdef vec whole = v_splat(1 << 23)  # from here on there are no fractions
    return v_where_less(v_abs(x), whole, v_with_sign((v_abs(x) + whole) - whole, x), x)


cdef inline vec normal_tail(vec x) noexcept nogil:
    """The chance that a standard normal variable exceeds |x|."""
    cdef vec a = v_abs(x), near = v_min(v_splat(6), a)
    cdef vec p = then(then(v_splat(6.4673054e-06), near, -3.6183541e-05), near, -0.00047946730)  # minimax for its log2
    p = then(then(then(then(p, near, 0.0074775498), near, -0.052752938), near, -0.45913625), a, -1.1511117)
    return exp2_plus(then(p, a, -1), v_splat(0))


cdef inline vec odd_series_near_zero(vec x, float first, float third, float fifth, vec elsewhere) noexcept nogil:
    """Keeps the relative error small where the general formula cancels."""
    cdef vec square = x * x
    return v_where_less(square, v_splat(0.01), x * then(then(v_splat(fifth), square, third), square, first), elsewhere)


cdef vec sine_by_lanes(vec x, bint cosine) noexcept nogil:
    cdef float[LANES] lanes
    cdef int i
    v_store(lanes, x)
    for i in range(LANES):
        lanes[i] = cosf(lanes[i]) if cosine else sinf(lanes[i])
    return v_load(lanes)


cdef inline vec sine(vec x, bint cosine) noexcept nogil:
    """Of x less the nearest zero. Pi has three parts, whose multiples are exact up to the limit."""
    cdef vec limit = v_splat(8192), shift = v_splat(0.5 * cosine)
    cdef vec shifted = v_fma(x, v_splat(0.3183098861837907), shift) + v_splat(ROUNDER)
    cdef vec turns = (shifted - v_splat(ROUNDER)) - shift
    cdef vec r = v_fma(turns, v_splat(-9.67502593994140625e-4), v_fma(turns, v_splat(-3.140625), x))
    r = v_fma(turns, v_splat(-1.509957990978376432e-7), r)
    cdef vec square = r * r
    cdef vec p = then(then(v_splat(-1 / 39916800.0), square, 1 / 362880.0), square, -1 / 5040.0)
    p = v_fma(then(then(p, square, 1 / 120.0), square, -1 / 6.0) * square, r, r)
    p = p * v_or(v_splat(1), v_field(shifted, 1, 31))  # negative in odd half turns
    if v_nonzero_bits(v_where_less(limit, v_abs(x), limit, v_splat(0))):
        return v_where_less(limit, v_abs(x), sine_by_lanes(x, cosine), p)
    return p


cdef inline vec function_of(Function kind, vec x, vec alpha, vec beta) noexcept nogil:
    cdef vec zero = v_splat(0), one = v_splat(1), t
    if kind == CLIP:
        return clamp(x, alpha, beta)
    if kind == LEAKY_RELU:
        return v_where_less(x, zero, x * alpha, x)
    if kind == ELU:
        t = v_where_less(x, v_splat(-0.02), exp_of(x) - one, x * then(then(v_splat(1 / 6.0), x, 0.5), x, 1))
        return v_where_less(x, zero, alpha * t, x)
    if kind == HARD_SIGMOID:
        return clamp(v_fma(x, alpha, beta), zero, one)
    if kind == HARD_SWISH:
        return x * clamp(v_fma(x, alpha, beta), zero, one)
    if kind == SIGMOID:
        return over(one, one_plus_exp(x, -1))
    if kind == SILU:
        return over(x, one_plus_exp(x, -1))
    if kind == TANH:
        return odd_series_near_zero(x, 1, -1 / 3.0, 2 / 15.0, one - v_splat(2) / one_plus_exp(x, 2))
    if kind == MISH:
        t = exp_of(v_min(v_splat(20), x))
        t = t * (t + v_splat(2))
        return x * (t / (t + v_splat(2)))
    if kind == GELU:
        t = normal_tail(x)
        return x * v_where_less(x, zero, t, one - t)
    if kind == GELU_TANH:
        return x / one_plus_exp(x * then(x * x, v_splat(0.044715), 1), -1.5957691216057308)
    if kind == ERF:
        t = then(normal_tail(x * v_splat(1.4142135623730951)), v_splat(-2), 1)
        return odd_series_near_zero(x, 1.1283791671, -0.3761263890, 0.1128379167, v_where_less(x, zero, -t, t))
    if kind == EXP:
        return exp_full_range(x)
    if kind == SQRT:
        return v_sqrt(x)
    if kind == ABS:
        return v_abs(x)
    if kind == NEG:
        return -x
    if kind == RECIPROCAL:
        return one / x
    if kind == LOG:
        return log_of(x)
    if kind == LOG1P:
        return log1p_of(x)
    if kind == SOFTPLUS:
        return v_max(zero, x) + log1p_of(exp_of(-v_abs(x)))
    if kind == SIGN:
        return v_where_less(zero, v_abs(x), v_with_sign(one, x), x * zero)
    if kind == ROUND:
        return rounded(x)
    if kind == FLOOR:
        return v_where_less(x, rounded(x), rounded(x) - one, rounded(x))
    if kind == CEIL:
        return v_where_less(rounded(x), x, rounded(x) + one, rounded(x))
    if kind == SIN or kind == COS:
        return sine(x, kind == COS)
    if kind == QUANTIZED:
        return ((clamp(x * (one / alpha), -beta, v_splat(255) - beta) + v_splat(ROUNDER)) - v_splat(ROUNDER)) * alpha
    return x


cdef inline bint activate_if(Function constant, Function kind, const Span* shared) noexcept nogil:
    if kind != constant:
        return False
    cdef Span span = shared[0]  # a copy, which the stores cannot alias
    cdef idx i, at
    cdef vec y
    for i in range(span.count):
        at = i * span.step
        y = function_of(constant, v_load(span.source + at), span.alpha, span.beta)
        if span.scaled:
            y = v_fma(y, span.scale, span.shift)
        if span.addend:
            y = y + v_load(span.addend + at)
        v_store(span.target + at, y)
    return True


cdef bint activate(Function kind, const Span* span) noexcept nogil:
    return (activate_if(HARD_SWISH, kind, span) or activate_if(SILU, kind, span) or activate_if(IDENTITY, kind, span)
            or activate_if(CLIP, kind, span) or activate_if(LEAKY_RELU, kind, span) or activate_if(GELU, kind, span)
            or activate_if(SIGMOID, kind, span) or activate_if(HARD_SIGMOID, kind, span)
            or activate_if(TANH, kind, span) or activate_if(ELU, kind, span) or activate_if(MISH, kind, span)
            or activate_if(GELU_TANH, kind, span) or activate_if(ERF, kind, span) or activate_if(EXP, kind, span)
            or activate_if(SQRT, kind, span) or activate_if(ABS, kind, span) or activate_if(NEG, kind, span)
            or activate_if(RECIPROCAL, kind, span) or activate_if(QUANTIZED, kind, span)
            or activate_if(LOG, kind, span) or activate_if(LOG1P, kind, span) or activate_if(SOFTPLUS, kind, span)
            or activate_if(SIGN, kind, span) or activate_if(ROUND, kind, span) or activate_if(FLOOR, kind, span)
            or activate_if(CEIL, kind, span) or activate_if(SIN, kind, span) or activate_if(COS, kind, span))
