# Floats as 16-bit integers, for precision="half". A word holds the same lane of two neighbouring runs.
#
# Each pixel's inputs, and each filter, are scaled to the Euclidean length LENGTH. No element can then exceed that,
# and by Cauchy and Schwarz no sum, whole or partial, can exceed about 2 ** 30.

cdef enum:
    LENGTH = 32700


cdef inline vec steps_per_unit(vec squares) noexcept nogil:
    return v_where_less(v_splat(0), squares, v_splat(LENGTH) / v_sqrt(squares), v_splat(0))


cdef inline vec step_size(vec squares) noexcept nogil:
    """NaN if anything was not finite."""
    return v_sqrt(squares) * v_splat(1.0 / LENGTH) + (squares - squares)


cdef inline vec word_of(const float* low, idx apart, vec factor) noexcept nogil:
    """With `apart` 0 there is no high half."""
    cdef vec word = v_field(v_fma(v_load(low), factor, v_splat(ROUNDER)), 16, 0)
    return v_or(word, v_field(v_fma(v_load(low + apart), factor, v_splat(ROUNDER)), 16, 1)) if apart else word


cdef inline void shorten_pixels(int count, Planes source, idx runs, Planes target, float* factors) noexcept nogil:
    """Up to LANES of them."""
    cdef vec[LANES] squares, stored, turned
    cdef vec x
    cdef float[LANES] steps
    cdef idx run
    cdef int i
    for i in range(LANES):
        squares[i] = v_splat(0)
    for run in range(runs):
        for i in range(LANES):
            if i < count:
                x = v_load(source.data + run * source.plane + i * LANES)
                squares[i] = v_fma(x, x, squares[i])
    for i in range(LANES):
        stored[i] = squares[i]
    transpose(<float*>turned, LANES, <float*>stored, LANES, LANES, LANES, True)
    x = sum_vectors(<float*>turned, LANES, LANES)
    v_store(factors, step_size(x))
    v_store(steps, steps_per_unit(x))
    for run in range(ceil_div(runs, 2)):
        for i in range(count):
            v_store(target.data + run * target.plane + i * LANES,
                    word_of(source.data + 2 * run * source.plane + i * LANES,
                            source.plane if 2 * run + 1 < runs else 0, v_splat(steps[i])))


cdef inline idx shortened_floats(idx runs, idx pixels) noexcept nogil:
    return ceil_div(pixels, LINE) * LINE + ceil_div(runs, 2) * padded_plane(pixels)


cdef void shorten_source(Product* product, idx pixels, float* scratch, bint done_already) noexcept nogil:
    """The product has whole runs only."""
    cdef Planes source = product.source, words = planes(scratch + ceil_div(pixels, LINE) * LINE, padded_plane(pixels))
    cdef idx runs = product.full_runs, first = pixels if done_already else 0
    product.source, product.full_runs, product.pixel_factors = words, ceil_div(runs, 2), scratch
    while first < pixels:
        if pixels - first >= LANES:
            shorten_pixels(LANES, source, runs, words, scratch + first)
        else:
            shorten_pixels(pixels - first, source, runs, words, scratch + first)
        source.data += LANES * LANES
        words.data += LANES * LANES
        first += LANES


cdef inline idx short_words(idx depth) noexcept nogil:
    return ceil_div(depth, 2 * LANES) * LANES


cdef void shorten_weights(float* target, float* factors, const float* weights, idx depth) noexcept nogil:
    """Of one block."""
    cdef vec squares = sum_of(True, weights, depth, LANES, v_splat(0)), steps = steps_per_unit(squares)
    cdef idx i, row
    v_store(factors, step_size(squares))
    for i in range(short_words(depth)):
        row = i + i // LANES * LANES
        v_store(target + i * LANES, word_of(weights + row * LANES, LANES * LANES if row + LANES < depth else 0, steps))


cdef void pack_shorts_task(const void* parameters, const Task* task) noexcept nogil:
    """As `pack`, but the vectors at the end hold the value of each filter's step."""
    cdef const Packing* p = <const Packing*>parameters
    cdef idx depth = p.channels * p.taps, words = short_words(depth)
    cdef float* block = <float*>task.scratch
    cdef float* target = floats(task, p.target)
    pack_block(p, task, task.index, block, block + depth * LANES)
    shorten_weights(target + task.index * words * LANES, target + (packed_blocks(p) * words + task.index) * LANES,
                    block, depth)


def pack_shorts(Packing p):
    return step(pack_shorts_task, &p, sizeof(p), packed_blocks(&p), 2 * p.channels * p.taps * LANES)
