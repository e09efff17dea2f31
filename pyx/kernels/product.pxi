# What a matrix product is given, and how its register tiles begin and end.

# With integers, a "channel" is a 32-bit word of four bytes or two shorts, and all else stays the same.
cpdef enum Dot:
    FLOATS
    BYTES  # widened to shorts, since the older instruction for bytes saturates
    BYTES_VNNI
    SHORTS
    SHORTS_VNNI
    PAIRS  # of floats; only names the tiles of narrow.pxi

cdef struct Integers:
    Dot dot
    Codes source       # bytes: only its scale and zero
    Slot corrections   # bytes: int32 per filter, the sum's start, which cancels the source's zero
    Slot factors       # per filter, from a sum to its value
    Codes residual     # optional, in place of one of the epilogue's
    bint residual_is_late
    Codes target       # optional, in place of the product's

# The left operand is blocked (runs of LANES channels, then runs of `tail` channels) or planar (one row of
# pixels per channel). Weights are [block][depth][LANES]. Every sum runs through the depth in order, so
# how the work is cut never changes a result.
cdef struct Product:
    Dot dot
    Planes source
    int pixel_step                   # of the source: 1 if it is planar, or one or two vectors
    idx full_runs, short_runs, tail  # a planar source has only `tail`, its whole depth
    const idx* offsets               # where each run or planar channel starts; NULL if runs are a plane apart
    const float* weights
    idx weight_step                  # floats from one block's weights to the next
    const float* next_weights        # what will be read afterwards, to prefetch
    const Integers* integers         # bytes only
    Planes factors                   # integers: a vector for each block, from its sums to their values
    const float* pixel_factors       # shorts: the value of one step, for each pixel of the source
    Planes target
    bint resume                      # start from the sums in `target`
    bint partial                     # more depth follows: store bare sums
    const Epilogue* epilogue         # or NULL
    const Task* task
    idx block, pixel                 # where `target` starts in the output, for the epilogue

cdef enum:
    MOST_SUMS = 2 * ROWS_2 + 3
    BUSY_ROWS = 9  # sums enough to hide the latency of two multipliers
    MOST_HALVES = 3
    MANY_PIXELS = 1000
    OUTER = 0  # in place of a pixel step: the tiles of `add_outer_products`

cdef struct Strip:  # a few blocks of a product, and a cursor that moves down its pixels
    const float* source
    const float* weights
    const char* ahead
    idx ahead_lines, ahead_step  # prefetches for each block and run, and the bytes between them
    const float* next_source  # OUTER only, to prefetch
    float* target
    const float* bias
    const float* residual
    bint clips
    # Integers: values are sum * factor + offset, counted in the target's steps if that is codes.
    vec[4] factors, offsets  # the narrow product starts its sums from the latter
    const float* pixel_factors
    const unsigned char* residual_codes[4]
    unsigned char* codes[4]
    idx coded  # bytes from those to the cursor
    float residual_factor, low, high, zero
    bint adds_codes, encodes, fills_vectors


cdef inline void set_depth(Product* product, idx channels, idx taps) noexcept nogil:
    product.dot, product.pixel_step, product.offsets = FLOATS, LANES, NULL
    product.full_runs = channels // LANES * taps
    product.tail = channels % LANES
    product.short_runs = taps if product.tail else 0


cdef inline void begin_tile(int rows, int columns, vec* sums, const Product* product, const Strip* strip,
                            bint resume) noexcept nogil:
    cdef idx plane = product.target.plane
    cdef int i, j
    cdef vec bias
    if resume:
        for j in range(columns):
            for i in range(rows):
                sums[j * rows + i] = v_load(strip.target + j * plane + i * LANES)
    else:
        for j in range(columns):
            bias = v_load(strip.bias + j * LANES) if strip.bias else v_splat(0)
            for i in range(rows):
                sums[j * rows + i] = bias


cdef inline void store_tile(int rows, int columns, const vec* sums, const Product* product,
                            Strip* strip) noexcept nogil:
    cdef float* target = strip.target
    cdef idx plane = product.target.plane
    cdef int i, j
    for j in range(columns):
        for i in range(rows):
            v_store(target + j * plane + i * LANES, sums[j * rows + i])
    strip.target = target + rows * LANES


cdef inline void end_tile(int rows, int columns, vec* sums, const Product* product, Strip* strip) noexcept nogil:
    cdef idx plane
    cdef int i, j
    if strip.residual:
        plane = product.epilogue.residual.plane
        for j in range(columns):
            for i in range(rows):
                sums[j * rows + i] = sums[j * rows + i] + v_load(strip.residual + j * plane + i * LANES)
        strip.residual += rows * LANES
    if strip.clips:
        clamp_all(sums, rows * columns, product.epilogue.activation.alpha, product.epilogue.activation.beta)
    store_tile(rows, columns, sums, product, strip)


cdef inline void end_integer_tile(bint bytes, int rows, int columns, vec* sums, const Product* product,
                                  Strip* strip) noexcept nogil:
    cdef idx plane, coded = strip.coded
    cdef unsigned char* codes
    cdef const unsigned char* addend
    cdef int i, j
    cdef vec x
    for j in range(columns):
        for i in range(rows):
            x = v_from_integers(sums[j * rows + i])
            x = x if bytes else x * v_splat(strip.pixel_factors[i])
            sums[j * rows + i] = v_fma(x, strip.factors[j], strip.offsets[j])
    if not bytes:
        strip.pixel_factors += rows
        end_tile(rows, columns, sums, product, strip)
        return
    strip.coded += rows * CODE_STEP
    x = v_splat(strip.residual_factor)
    if strip.adds_codes:
        for j in range(columns):
            addend = strip.residual_codes[j] + coded
            for i in range(rows):
                sums[j * rows + i] = v_accumulate(v_load_bytes(addend + i * CODE_STEP), x, sums[j * rows + i])
    elif strip.residual:
        plane = product.epilogue.residual.plane
        for j in range(columns):
            for i in range(rows):
                sums[j * rows + i] = v_accumulate(v_load(strip.residual + j * plane + i * LANES), x, sums[j * rows + i])
        strip.residual += rows * LANES
    x, codes = v_splat(strip.zero), strip.codes[0] + coded
    if columns == 4 and strip.fills_vectors:
        for i in range(rows * columns):
            sums[i] = v_min(v_splat(strip.high), sums[i])
        for i in range(rows):
            v_store(<float*>(codes + i * CODE_STEP),
                    v_saturated_bytes(sums[i], sums[rows + i], sums[2 * rows + i], sums[3 * rows + i], <int>strip.zero))
        return
    if strip.clips:
        clamp_all(sums, rows * columns, strip.low, strip.high)
    if not strip.encodes:
        store_tile(rows, columns, sums, product, strip)
        return
    for j in range(columns):
        codes = strip.codes[j] + coded
        for i in range(rows):
            v_store_low_bytes(codes + i * CODE_STEP, code_of(sums[j * rows + i], x))


cdef inline void begin_strip(Strip* strip, const Product* product, idx block, bint is_last) noexcept nogil:
    """`is_last`: whether the strip covers the end of the product's depth."""
    cdef const Epilogue* epilogue = product.epilogue
    strip.source = product.source.data
    strip.weights = product.weights + block * product.weight_step
    strip.target = product.target.data + block * product.target.plane
    strip.bias = strip.residual = NULL
    strip.clips = False
    if epilogue and epilogue.bias:
        strip.bias = floats(product.task, epilogue.bias) + (product.block + block) * LANES
    if epilogue and is_last and not product.partial:
        strip.residual = optional(product.task, epilogue.residual, product.block + block, product.pixel)
        strip.clips = epilogue.activation.kind == CLIP


cdef inline bint ends_in_registers(const Integers* n, const Epilogue* epilogue) noexcept nogil:
    return not (needs_finish(epilogue) or (n.residual.tensor.slot and n.residual_is_late))


cdef void begin_integer_strip(Strip* strip, const Product* product, idx block, int columns) noexcept nogil:
    """After `begin_strip`."""
    cdef const Integers* n = product.integers
    cdef const Task* task = product.task
    cdef idx first = product.block + block
    cdef float inverse = 1, shift = 0
    cdef int j
    strip.pixel_factors, strip.coded = product.pixel_factors, 0
    if product.dot < SHORTS:
        strip.adds_codes = n.residual.tensor.slot and not n.residual_is_late
        strip.encodes = n.target.tensor.slot and ends_in_registers(n, product.epilogue)
        strip.low = product.epilogue.activation.alpha if strip.clips else -INFINITY
        strip.high = product.epilogue.activation.beta if strip.clips else INFINITY
        strip.zero, strip.residual_factor = n.target.zero, 1
        if strip.adds_codes:
            strip.residual_factor, shift = n.residual.scale, -n.residual.zero * n.residual.scale
        if strip.encodes:
            inverse, strip.clips = 1 / n.target.scale, True
            strip.residual_factor *= inverse
            strip.low = min(max(strip.low * inverse, -strip.zero), 255 - strip.zero)
            strip.high = min(max(strip.high * inverse, -strip.zero), 255 - strip.zero)
        strip.fills_vectors = strip.encodes and first % 4 == 0 and strip.low == -strip.zero
        for j in range(columns):
            strip.residual_codes[j] = locate_codes(task, &n.residual, first + j, product.pixel)
            strip.codes[j] = locate_codes(task, &n.target, first + j, product.pixel)
    for j in range(columns):
        strip.factors[j] = v_load(product.factors.data + (block + j) * product.factors.plane) * v_splat(inverse)
        strip.offsets[j] = v_load(strip.bias + j * LANES) if strip.bias else v_splat(0)
        strip.offsets[j] = (strip.offsets[j] + v_splat(shift)) * v_splat(inverse)
    strip.bias = floats(task, n.corrections) + first * LANES if product.dot < SHORTS else NULL


cdef inline void finish_strip(const Product* product, idx block, int columns, int pixels) noexcept nogil:
    cdef idx j
    if product.epilogue and not product.partial and needs_finish(product.epilogue):
        for j in range(block, block + columns):
            finish(product.epilogue, product.task, product.block + j, product.pixel,
                   product.target.data + j * product.target.plane, pixels, LANES)


cdef inline const char* weights_after(const Product* product, idx block, idx blocks) noexcept nogil:
    return <const char*>(product.weights + block * product.weight_step if block < blocks else product.next_weights)
