# Gradients of activation functions. `v` is the result of CLIP, SIGMOID and TANH, and the input of the others.

cdef struct Stream:  # vectors `step` floats apart
    const float* data
    idx step


cdef inline vec unless_at_most(vec a, vec b, vec value, vec otherwise) noexcept nogil:
    """`otherwise` where a <= b; so `value` where either is NaN."""
    return v_where_less(b, v_min(a, v_splat(INFINITY)), value, otherwise)


cdef inline vec gradient_of(Function kind, vec dy, vec v, vec alpha, vec beta) noexcept nogil:
    cdef vec zero = v_splat(0), one = v_splat(1), t
    if kind == IDENTITY:
        return dy
    if kind == CLIP:
        return unless_at_most(v, alpha, unless_at_most(beta - v, zero, dy, zero), zero)
    if kind == SIGMOID:
        return dy * v * (one - v)
    if kind == TANH:
        return dy * (one - v * v)
    if kind == LEAKY_RELU:
        return v_where_less(zero, v, dy, dy * alpha)
    if kind == SILU:
        t = one / one_plus_exp(v, -1)
        return dy * t * v_fma(v, one - t, one)
    if kind == GELU:
        t = normal_tail(v)
        return dy * v_fma(v * v_splat(0.3989422804014327), exp_of(v * v * v_splat(-0.5)),
                          v_where_less(v, zero, t, one - t))
    t = v * alpha + beta  # not fused: at the kinks it must round to exactly 0 and 1
    if kind == HARD_SIGMOID:
        return unless_at_most(t, zero, unless_at_most(one - t, zero, dy * alpha, zero), zero)
    return unless_at_most(t, zero, unless_at_most(one - t, zero, dy * v_fma(v, alpha, t), dy), zero)


cdef inline bint backpropagate_if(Function constant, const Activation* function, Stream dy, Stream v, float* target,
                                  idx count) noexcept nogil:
    cdef vec alpha = v_splat(function.alpha), beta = v_splat(function.beta)
    cdef idx i
    if function.kind != constant:
        return False
    for i in range(count):
        v_store(target + i * LANES,
                gradient_of(constant, v_load(dy.data + i * dy.step), v_load(v.data + i * v.step), alpha, beta))
    return True


cdef bint backpropagate(const Activation* f, Stream dy, Stream v, float* target, idx count) noexcept nogil:
    return (backpropagate_if(CLIP, f, dy, v, target, count) or backpropagate_if(HARD_SWISH, f, dy, v, target, count)
            or backpropagate_if(SILU, f, dy, v, target, count) or backpropagate_if(GELU, f, dy, v, target, count)
            or backpropagate_if(LEAKY_RELU, f, dy, v, target, count) or backpropagate_if(TANH, f, dy, v, target, count)
            or backpropagate_if(SIGMOID, f, dy, v, target, count)
            or backpropagate_if(HARD_SIGMOID, f, dy, v, target, count))
