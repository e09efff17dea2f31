# The matrix product under every dense convolution: [pixels, depth] times [depth, channel blocks].

cdef inline vec dot_of(Dot dot, vec x, vec w, vec total) noexcept nogil:
    if dot == BYTES_VNNI:
        return v_vnni_bytes(x, w, total)
    if dot == BYTES or dot == SHORTS:
        return v_dot_shorts(x, w, total)
    return v_vnni_shorts(x, w, total) if dot == SHORTS_VNNI else v_accumulate(x, w, total)


cdef inline void accumulate(Dot dot, int rows, int columns, vec* sums, const float* source, idx pixel_step,
                            const float* weights, idx weight_step) noexcept nogil:
    cdef vec[8] w
    cdef vec x
    cdef int i, j
    for j in range(columns):
        w[j] = v_load(weights + j * weight_step)
    for i in range(rows):
        x = v_splat(source[i * pixel_step])
        for j in range(columns):
            sums[j * rows + i] = dot_of(dot, x, w[j], sums[j * rows + i])


cdef inline void pace_prefetches(Strip* strip, idx tiles) noexcept nogil:
    """Over all its tiles, a strip prefetches the next strip's weights once: a prefetch costs as much as a load."""
    strip.ahead_lines = 1
    while strip.ahead_lines < LANES // UNROLL and strip.ahead_lines * tiles * LINE < LANES * LANES:
        strip.ahead_lines *= 2
    strip.ahead_step = min(ceil_div(LANES * sizeof(vec), tiles * strip.ahead_lines), 64)


cdef inline const char* prefetch_weights(int columns, const Strip* strip, const char* ahead,
                                         idx weight_step) noexcept nogil:
    cdef int j
    for j in range(columns):
        prefetch_l2(<const float*>ahead + j * weight_step)
    return ahead + strip.ahead_step


cdef inline void prefetch_rows(const float* source, int rows, int pixel_step) noexcept nogil:
    cdef int step = max(pixel_step, <int>LINE), i
    for i in range(ceil_div(rows * pixel_step, step)):
        prefetch_l1(source + i * step)


cdef inline const float* run_start(const Product* product, const Strip* strip, idx run) noexcept nogil:
    return strip.source + (product.offsets[run] if product.offsets else run * product.source.plane)


cdef inline void add_short_runs(Dot dot, int rows, int columns, int pixel_step, vec* sums, const Product* product,
                                const Strip* strip) noexcept nogil:
    cdef const float* weights = strip.weights + product.full_runs * LANES * LANES
    cdef const float* source
    cdef idx run, k
    for run in range(product.full_runs, product.full_runs + product.short_runs):
        source = run_start(product, strip, run)
        for k in range(product.tail):
            accumulate(dot, rows, columns, sums, at(source + k), pixel_step, weights, product.weight_step)
            weights += LANES


cdef inline void add_outer_steps(int rows, int columns, vec* sums, const Product* product, Strip* strip) noexcept nogil:
    """The rows are lanes of one block, and the depth runs over its pixels."""
    cdef const float* source = strip.source
    cdef const float* weights = strip.weights
    cdef const float* next_source = strip.next_source
    cdef const char* ahead = strip.ahead
    cdef idx weight_step = product.weight_step, _
    cdef int i, j
    for _ in range(product.tail // 4):
        prefetch_l2(ahead)
        for i in range(ceil_div(2 * LANES, LINE)):
            prefetch_l1(next_source + i * LINE)
        ahead += strip.ahead_step
        next_source += 2 * LANES
        for i in range(4):
            accumulate(FLOATS, rows, columns, sums, at(source), 1, weights, weight_step)
            source += LANES
            weights += LANES
    for _ in range(product.tail % 4):
        accumulate(FLOATS, rows, columns, sums, at(source), 1, weights, weight_step)
        source += LANES
        weights += LANES
    strip.ahead, strip.next_source = ahead, next_source


cdef inline void tile(Dot dot, int rows, int columns, int pixel_step, const Product* product,
                      Strip* strip) noexcept nogil:
    """One register tile. The first four arguments are constants at every call."""
    cdef vec[MOST_SUMS] sums
    cdef const float* source = strip.source
    cdef const float* weights = strip.weights
    cdef const float* middle
    cdef const float* next_tile
    cdef const float* following
    cdef const char* ahead = strip.ahead
    cdef const idx* offsets = product.offsets
    cdef idx plane = product.source.plane, weight_step = product.weight_step, half = rows // 2 * pixel_step, run, k
    cdef int i, j
    begin_tile(rows, columns, sums, product, strip, dot == FLOATS and product.resume)
    if pixel_step == OUTER:
        add_outer_steps(rows, columns, sums, product, strip)
        store_tile(rows, columns, sums, product, strip)
        strip.source += rows
        return
    if pixel_step == 1:
        for k in range(product.tail):
            accumulate(dot, rows, columns, sums, at(source + offsets[k]), 1, weights, weight_step)
            weights += LANES
    else:
        following = run_start(product, strip, 0)
        next_tile = following + rows * pixel_step
        for run in range(product.full_runs):
            # Found a run early: a tile that waits for an address, and then for L2, loses a tenth of its speed.
            source = following
            following = (next_tile if run + 1 == product.full_runs else strip.source + offsets[run + 1] if offsets
                         else source + plane)
            prefetch_rows(following, rows, pixel_step)
            for k in range(LANES // UNROLL):
                if k == 0 or strip.ahead_lines >= LANES // UNROLL // (k & -k):  # evenly: a burst would stall
                    ahead = prefetch_weights(columns, strip, ahead, weight_step)
                middle = at(source + k * UNROLL + half)  # short displacements reach both ends from here
                for i in range(UNROLL):
                    accumulate(dot, rows, columns, sums, middle - half + i, pixel_step, weights, weight_step)
                    weights += LANES
        add_short_runs(dot, rows, columns, pixel_step, sums, product, strip)
    if dot == FLOATS:
        end_tile(rows, columns, sums, product, strip)
    else:
        end_integer_tile(dot < SHORTS, rows, columns, sums, product, strip)
    strip.source += rows * pixel_step
    strip.ahead = ahead


cdef inline int most_rows(Dot dot, int columns) noexcept nogil:
    if dot == PAIRS and (columns > MOST_HALVES or (columns == 3 and REGISTERS == 32)):
        return 8 if columns == 3 else 0  # their last shuffles keep two registers
    if columns == 3 and (dot == BYTES or dot == SHORTS):  # their products need one more register
        return (REGISTERS - 5) // 3
    return ROWS_1 if columns == 1 else ROWS_2 if columns == 2 else ROWS_3 if columns == 3 else ROWS_4


cdef struct Tiles:  # `count` equal tiles down a strip
    int rows, columns, count
    const Product* product
    Strip* strip


cdef inline void tiles_if(Dot dot, int rows, int columns, int pixel_step, Tiles t) noexcept nogil:
    cdef int _
    if rows <= most_rows(dot, columns) and t.rows == rows:
        for _ in range(t.count):
            if dot == PAIRS:
                paired_tile(rows, columns, pixel_step, t.product, t.strip)
            else:
                tile(dot, rows, columns, pixel_step, t.product, t.strip)


cdef inline void tiles_of_width(Dot dot, int columns, int pixel_step, Tiles t) noexcept nogil:
    # Spelled out, since each height must be a constant for its sums to live in registers.
    tiles_if(dot, 1, columns, pixel_step, t)
    tiles_if(dot, 2, columns, pixel_step, t)
    tiles_if(dot, 3, columns, pixel_step, t)
    tiles_if(dot, 4, columns, pixel_step, t)
    tiles_if(dot, 5, columns, pixel_step, t)
    tiles_if(dot, 6, columns, pixel_step, t)
    tiles_if(dot, 7, columns, pixel_step, t)
    tiles_if(dot, 8, columns, pixel_step, t)
    tiles_if(dot, 9, columns, pixel_step, t)
    tiles_if(dot, 10, columns, pixel_step, t)
    tiles_if(dot, 11, columns, pixel_step, t)
    tiles_if(dot, 12, columns, pixel_step, t)
    tiles_if(dot, 13, columns, pixel_step, t)
    tiles_if(dot, 14, columns, pixel_step, t)


cdef inline void tiles_of(Dot dot, int pixel_step, Tiles t) noexcept nogil:
    if t.columns == 4:
        tiles_of_width(dot, 4, pixel_step, t)
    elif t.columns == 3:
        tiles_of_width(dot, 3, pixel_step, t)
    elif t.columns == 2:
        tiles_of_width(dot, 2, pixel_step, t)
    else:
        tiles_of_width(dot, 1, pixel_step, t)


# A function for each family of tiles: the compiler is slow on one that holds them all.

cdef void blocked_tiles(Tiles t) noexcept nogil:
    tiles_of(FLOATS, LANES, t)


cdef void strided_tiles(Tiles t) noexcept nogil:
    tiles_of(FLOATS, 2 * LANES, t)


cdef void planar_tiles(Tiles t) noexcept nogil:
    tiles_of(FLOATS, 1, t)


cdef void outer_tiles(Tiles t) noexcept nogil:
    tiles_of(FLOATS, OUTER, t)


cdef void byte_tiles(Tiles t) noexcept nogil:
    tiles_of(BYTES, LANES, t)


cdef void blocked_vnni_tiles(Tiles t) noexcept nogil:
    tiles_of(BYTES_VNNI, LANES, t)


cdef void strided_vnni_tiles(Tiles t) noexcept nogil:
    tiles_of(BYTES_VNNI, 2 * LANES, t)


cdef void planar_vnni_tiles(Tiles t) noexcept nogil:
    tiles_of(BYTES_VNNI, 1, t)


cdef void short_tiles(Tiles t) noexcept nogil:
    tiles_of(SHORTS, LANES, t)


cdef void short_vnni_tiles(Tiles t) noexcept nogil:
    tiles_of(SHORTS_VNNI, LANES, t)


cdef inline void tiles(int rows, int columns, int count, const Product* product, Strip* strip) noexcept nogil:
    cdef Tiles t = Tiles(rows, columns, count, product, strip)
    cdef int step = product.pixel_step
    if count == 0:
        return
    if product.dot == FLOATS:
        (blocked_tiles if step == LANES else planar_tiles if step == 1 else strided_tiles)(t)
    elif VNNI_BUILT and product.dot == BYTES_VNNI:
        (blocked_vnni_tiles if step == LANES else planar_vnni_tiles if step == 1 else strided_vnni_tiles)(t)
    elif VNNI_BUILT and product.dot == SHORTS_VNNI:
        short_vnni_tiles(t)
    elif LANES == 8 and product.dot == SHORTS:  # elsewhere they are no faster than floats
        short_tiles(t)
    else:
        byte_tiles(t)


cdef inline int strip_width(Dot dot, idx blocks, int pixels) noexcept nogil:
    """Of the first strip of `blocks`. With registers enough, wide tiles win: they need the fewest loads."""
    cdef bint prefers_three = ROWS_4 < pixels <= ROWS_3 or ROWS_2 < pixels <= 2 * ROWS_3  # for its larger tiles
    if REGISTERS < 32 and (dot == BYTES or dot == SHORTS):
        return 3 if blocks == 3 else min(blocks, 2)
    if ROWS_4 and dot == BYTES_VNNI and blocks % 4 != 1 and blocks != 6:  # four blocks of codes fill a vector
        return min(blocks, 4)
    if ROWS_4:
        return blocks if blocks <= 4 else 3 if blocks % 3 == 0 or blocks == 5 or prefers_three else 4
    return 3 if blocks == 3 or (blocks > 4 and prefers_three) else min(blocks, 2)


cdef void multiply(const Product* product, int pixels, idx blocks) noexcept nogil:
    cdef Strip strip
    cdef idx block = 0
    cdef int columns, previous_columns = 0, count = 1, rows = 0, taller = 0
    while block < blocks and pixels > 0:
        columns = strip_width(product.dot, blocks - block, pixels)
        if columns != previous_columns:  # tiles of nearly equal height: a short one would wait on latency
            previous_columns = columns
            count = (pixels - 1) // most_rows(product.dot, columns) + 1
            rows, taller = pixels // count, pixels % count
            pace_prefetches(&strip, count)
        begin_strip(&strip, product, block, True)
        if product.dot != FLOATS:
            begin_integer_strip(&strip, product, block, columns)
        strip.ahead = weights_after(product, block + columns, blocks)
        tiles(rows + 1, columns, taller, product, &strip)
        tiles(rows, columns, count - taller, product, &strip)
        finish_strip(product, block, columns, pixels)
        block += columns


def first_strip_width(idx blocks):
    return strip_width(FLOATS, blocks, MANY_PIXELS)
