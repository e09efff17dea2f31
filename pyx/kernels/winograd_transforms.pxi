# Winograd's three transforms along one axis, for the points 0, +p, -p (for each of `pairs` values p) and infinity.
#
# That makes 2 * pairs + 2 products, which give that many outputs less `kernel` - 1. `pairs` and `kernel` are
# constants at every call, so the loops unroll and the coefficients fold. Lagrange's denominators are all in
# the output transform, which leaves the weight transform cheap enough to run on the fly.
#
# At stride 2 the kernel is 3 wide. Its outer taps are a kernel of 2 on the even inputs, which takes those points. Its
# middle tap meets each odd input once, at one further point per output; these all share one weight.

cdef enum:
    MOST_POINTS = 8


cdef inline int tile_outputs(int pairs, int kernel, int stride) noexcept nogil:
    return 2 * pairs + 3 - kernel if stride == 1 else 2 * pairs + 1


cdef inline int tile_points(int pairs, int stride) noexcept nogil:
    """Also the inputs that a tile reads."""
    return 2 * pairs + 2 if stride == 1 else 4 * pairs + 3


cdef inline int weight_points(int pairs, int stride) noexcept nogil:
    return 2 * pairs + 1 + stride


cdef inline int weight_point(int pairs, int point) noexcept nogil:
    return min(point, 2 * pairs + 2)


cdef inline double point(int pairs, int k) noexcept nogil:
    if pairs == 2:
        return 0.625 if k == 0 else 1.5  # about a third of the error of the usual 1 and 2
    return 1 if k == 0 else 2 if k == 1 else 0.5


cdef inline double root(int pairs, int k, int skipped) noexcept nogil:
    return point(pairs, k) * point(pairs, k) if k < pairs and k != skipped else 0


cdef inline double power(double x, int n) noexcept nogil:
    cdef double square = x * x
    return (x if n & 1 else 1) * (square if n & 2 else 1) * (square * square if n & 4 else 1)


cdef inline double denominator(int pairs, int k) noexcept nogil:
    """Of Lagrange's polynomial for pair k, or for the point 0 if k is -1."""
    cdef double square = root(pairs, k, -1) if k >= 0 else 0
    return ((2 * square if k >= 0 else 1)
            * (square - root(pairs, 0, -1) if k != 0 else 1)
            * (square - root(pairs, 1, -1) if k != 1 and pairs > 1 else 1)
            * (square - root(pairs, 2, -1) if k != 2 and pairs > 2 else 1))


cdef inline vec times_roots(int pairs, int skipped, const vec* d) noexcept nogil:
    """d[0], d[2], ... weighted by the coefficients of the product of (x * x - p * p) over all pairs but one."""
    cdef double a = root(pairs, 0, skipped), b = root(pairs, 1, skipped), c = root(pairs, 2, skipped)
    cdef int top = 2 * (pairs - (skipped >= 0))
    cdef vec total = d[top]
    if top >= 2:
        total = v_fma(v_splat(-(a + b + c)), d[top - 2], total)
    if top >= 4:
        total = v_fma(v_splat(a * b + a * c + b * c), d[top - 4], total)
    if top >= 6:
        total = v_fma(v_splat(-a * b * c), d[top - 6], total)
    return total


cdef inline void input_transform(int pairs, float* target, idx target_step, const vec* d) noexcept nogil:
    cdef vec even, odd
    cdef int k
    v_store(target, times_roots(pairs, -1, &d[0]))
    for k in range(pairs):
        even, odd = times_roots(pairs, k, &d[2]), times_roots(pairs, k, &d[1])
        v_store(target + (2 * k + 1) * target_step, v_fma(v_splat(point(pairs, k)), odd, even))
        v_store(target + (2 * k + 2) * target_step, v_fma(v_splat(-point(pairs, k)), odd, even))
    v_store(target + (2 * pairs + 1) * target_step, times_roots(pairs, -1, &d[1]))


cdef inline void strided_input_transform(int pairs, int stride, float* target, idx target_step,
                                         const vec* d) noexcept nogil:
    cdef vec[MOST_POINTS] evens
    cdef int k
    for k in range(2 * pairs + 2):
        evens[k] = d[k * stride]
    input_transform(pairs, target, target_step, evens)
    for k in range(2 * pairs + 2, tile_points(pairs, stride)):
        v_store(target + k * target_step, d[2 * (k - 2 * pairs - 2) + 1])


cdef inline void output_transform(int pairs, int kernel, vec* outputs, const float* source,
                                  idx source_step) noexcept nogil:
    cdef int size = 2 * pairs + 3 - kernel, k, i
    cdef vec plus, minus, even, odd, factor
    outputs[0] = v_load(source) * v_splat(1 / denominator(pairs, -1))
    outputs[size - 1] = v_load(source + (2 * pairs + 1) * source_step)
    for k in range(pairs):
        plus, minus = v_load(source + (2 * k + 1) * source_step), v_load(source + (2 * k + 2) * source_step)
        even, odd = plus + minus, plus - minus
        for i in range(size):
            factor = v_splat(power(point(pairs, k), i) / denominator(pairs, k))
            if k == 0 and 0 < i < size - 1:
                outputs[i] = factor * (odd if i % 2 else even)
            else:
                outputs[i] = v_fma(factor, odd if i % 2 else even, outputs[i])


cdef inline void strided_output_transform(int pairs, int kernel, int stride, vec* outputs, const float* source,
                                          idx source_step) noexcept nogil:
    cdef int k
    output_transform(pairs, kernel if stride == 1 else 2, outputs, source, source_step)
    for k in range(2 * pairs + 2, tile_points(pairs, stride)):
        outputs[k - 2 * pairs - 2] = outputs[k - 2 * pairs - 2] + v_load(source + k * source_step)


cdef inline vec horner(const vec* g, int first, int stride, int kernel, vec x) noexcept nogil:
    """The polynomial with the coefficients g[first], g[first + stride], ... at x."""
    cdef int count = (kernel - 1 - first) // stride, i
    cdef vec total = g[first + count * stride]
    for i in range(count):
        total = v_fma(total, x, g[first + (count - 1 - i) * stride])
    return total


cdef inline void weight_transform(int pairs, int kernel, float* target, idx target_step, const vec* g) noexcept nogil:
    cdef vec even, odd
    cdef int k
    v_store(target, g[0])
    for k in range(pairs):
        even = horner(g, 0, 2, kernel, v_splat(root(pairs, k, -1)))
        odd = horner(g, 1, 2, kernel, v_splat(root(pairs, k, -1)))
        v_store(target + (2 * k + 1) * target_step, v_fma(v_splat(point(pairs, k)), odd, even))
        v_store(target + (2 * k + 2) * target_step, v_fma(v_splat(-point(pairs, k)), odd, even))
    v_store(target + (2 * pairs + 1) * target_step, g[kernel - 1])


cdef inline void transform_weight_row(int pairs, int kernel, int stride, int row, float* target, idx point_step,
                                      const float* weights, idx channels, Range share) noexcept nogil:
    """One row of the points, for the channels `share` of one packed block: [point][channel][LANES]."""
    cdef vec[MOST_POINTS] column, g
    cdef int last = 2 * pairs + 1, ky, kx
    cdef vec x = v_splat(point(pairs, (row - 1) // 2) * (1 if row % 2 else -1))
    cdef idx run, channel, tap_step
    cdef const float* taps
    for run in range(share.start // LANES, ceil_div(share.stop, LANES)):
        taps = weights + packed_row(run * LANES, channels, kernel * kernel, &tap_step)
        if row >= last:
            taps += (kernel - 1 if row == last else 1) * kernel * tap_step
        for channel in range(min(share.stop - run * LANES, <idx>LANES)):
            if row == 0 or row >= last:
                for kx in range(kernel):
                    g[kx] = v_load(taps + channel * LANES + kx * tap_step)
            else:
                for kx in range(kernel):
                    for ky in range(kernel):
                        column[ky] = v_load(taps + channel * LANES + (ky * kernel + kx) * tap_step)
                    g[kx] = horner(column, 0, stride, kernel, x)
            if stride == 2:
                v_store(target + (last + 1) * point_step, g[1])
                g[1] = g[2]
            weight_transform(pairs, kernel + 1 - stride, target, point_step, g)
            target += LANES
