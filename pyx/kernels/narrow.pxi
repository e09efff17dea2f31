# Products with so few filters that the usual tile would leave lanes idle, or load a float for every multiply-add.
#
# A vector here holds half a block of filters for two neighbouring channels, which one load broadcasts together. Each
# two rows of the packed weights are interleaved to match. Even and odd channels meet only at the end of the depth,
# which must therefore be taken in one pass.

cdef void interleave_rows(float* weights, idx rows) noexcept nogil:
    cdef vec even, odd
    cdef idx i
    for i in range(rows // 2):
        even, odd = v_load(weights + 2 * i * LANES), v_load(weights + (2 * i + 1) * LANES)
        v_store(weights + 2 * i * LANES, v_zip_low(even, odd))
        v_store(weights + (2 * i + 1) * LANES, v_zip_high(even, odd))


cdef inline void accumulate_pair(int rows, int halves, vec* sums, const float* source, idx pixel_step,
                                 const float* weights, idx weight_step) noexcept nogil:
    cdef vec[8] w
    cdef vec x
    cdef int i, j
    for j in range(halves):
        w[j] = v_load(weights + j // 2 * weight_step + j % 2 * LANES)
    for i in range(rows):
        x = v_splat_pair(source + i * pixel_step)
        for j in range(halves):
            sums[j * rows + i] = v_accumulate(x, w[j], sums[j * rows + i])


cdef inline void paired_tile(int rows, int halves, int pixel_step, const Product* product, Strip* strip) noexcept nogil:
    cdef vec[MOST_SUMS] sums
    cdef const float* weights = strip.weights
    cdef const float* source
    cdef const float* end
    cdef const char* ahead = strip.ahead
    cdef idx weight_step = product.weight_step, middle = rows // 2 * pixel_step, run
    cdef int columns = (halves + 1) // 2, i, j
    cdef vec low, high
    for j in range(halves):
        for i in range(rows):
            sums[j * rows + i] = strip.offsets[j]
    for run in range(product.full_runs + product.short_runs):
        source = run_start(product, strip, run) + middle
        end = at(source + (LANES if run < product.full_runs else product.tail))  # unrolled, the loop would spill
        while source < end:
            accumulate_pair(rows, halves, sums, at(source) - middle, pixel_step, weights, weight_step)
            ahead = prefetch_weights(columns, strip, ahead, weight_step)
            source += 2
            weights += 2 * LANES
    for j in range(columns):
        for i in range(rows):
            low, high = sums[2 * j * rows + i], sums[min(2 * j + 1, halves - 1) * rows + i]
            sums[j * rows + i] = v_evens(low, high) + v_odds(low, high)
    end_tile(rows, columns, sums, product, strip)
    strip.source += rows * pixel_step
    strip.ahead = ahead


cdef void paired_tiles(Tiles t) noexcept nogil:
    if t.product.pixel_step == LANES:
        tiles_of(PAIRS, LANES, t)
    else:
        tiles_of(PAIRS, 2 * LANES, t)


cdef void multiply_pairs(const Product* product, int pixels, int halves) noexcept nogil:
    """All of the filters, which fill so many half blocks."""
    cdef Strip strip
    cdef int count = ceil_div(pixels, most_rows(PAIRS, halves)), j
    cdef vec bias
    if count == 0:
        return
    begin_strip(&strip, product, 0, True)
    strip.ahead, strip.ahead_step = <const char*>product.next_weights, min(ceil_div(2 * sizeof(vec), count), 64)
    for j in range(halves):
        bias = v_load(strip.bias + j // 2 * LANES) if strip.bias else v_splat(0)
        strip.offsets[j] = v_zip_high(bias, v_splat(0)) if j % 2 else v_zip_low(bias, v_splat(0))
    paired_tiles(Tiles(pixels // count + 1, halves, pixels % count, product, &strip))
    paired_tiles(Tiles(pixels // count, halves, count - pixels % count, product, &strip))
    finish_strip(product, 0, (halves + 1) // 2, pixels)
