# Winograd down the columns of a stem with a tall kernel, for BUNDLE output rows at a time.
#
# At stride s, each s rows count as one row of s times the channels, which leaves a kernel 3 to 5 tall at stride 1.
# Along the rows it stays a direct product, since so few channels would not repay a second transform.

cdef enum:
    BUNDLE = 4
    BUNDLE_BLOCKS = 4  # taken at a time,
    BUNDLE_COLUMNS = 60  # and so many outputs of each row


cdef inline int bundle_points(const Filter* f) noexcept nogil:
    return ceil_div(f.y.kernel, f.y.stride) + BUNDLE - 1


cdef inline idx point_depth(const Filter* f) noexcept nogil:
    return f.y.stride * f.x.kernel * f.channels


cdef inline Filter bundled(const Filter* f) noexcept nogil:
    """The filter whose windows are what whole bundles read."""
    cdef Filter tall = f[0]
    tall.y.kernel, tall.y.stride = MOST_POINTS * f.y.stride, BUNDLE * f.y.stride
    tall.y.before, tall.y.out = f.y.before + f.lead * f.y.stride, ceil_div(f.y.out + f.lead, BUNDLE)
    return tall


cdef inline Range bundles_of(const Filter* f, const Filter* tall, Range pixels) noexcept nogil:
    """Counted over all images, as the pixels are."""
    cdef idx first = pixels.start // f.x.out, last = pixels.stop // f.x.out - 1
    if last < first:
        return between(0, 0)
    return between(first // f.y.out * tall.y.out + (first % f.y.out + f.lead) // BUNDLE,
                   last // f.y.out * tall.y.out + (last % f.y.out + f.lead) // BUNDLE + 1)


cdef struct BundleScratch:  # floats from the offsets of the staged taps, which come first
    idx weights, sums  # both [point][block][depth or column][LANES]
    idx weight_step, sum_step  # from one point to the next
    idx staged, staged_step


cdef BundleScratch bundle_scratch(const Filter* f) noexcept nogil:
    cdef Filter tall = bundled(f)
    cdef BundleScratch s
    s.weight_step = padded_plane(BUNDLE_BLOCKS * point_depth(f))
    s.sum_step = padded_plane(BUNDLE_BLOCKS * BUNDLE_COLUMNS)
    s.weights = offset_floats(&tall)
    s.sums = s.weights + MOST_POINTS * s.weight_step
    s.staged, s.staged_step = s.sums + MOST_POINTS * s.sum_step, staged_floats(&tall, f.x.out)
    return s


cdef idx bundle_floats(const Filter* f, idx pixels) noexcept nogil:
    cdef BundleScratch s = bundle_scratch(f)
    cdef idx rows = ceil_div(pixels, f.x.out), images = ceil_div(rows, f.y.out) + 1
    return s.staged + (rows // BUNDLE + 2 * images) * s.staged_step


cdef void stage_bundles(const Filter* f, const float* source, Range pixels, float* scratch) noexcept nogil:
    cdef Filter tall = bundled(f)
    cdef BundleScratch s = bundle_scratch(f)
    cdef Range bundles = bundles_of(f, &tall, pixels)
    cdef idx point_step = s.staged_step // MOST_POINTS, bundle, i
    cdef float* staged = scratch + s.staged
    cdef bint is_short = bundle_points(f) == 6
    cdef vec[MOST_POINTS] d
    cdef int k
    for bundle in range(bundles.start, bundles.stop):
        stage_planar(&tall, source, between(bundle * f.x.out, (bundle + 1) * f.x.out), <idx*>scratch, planes(staged, 0))
        for i in range(point_step // LANES):
            for k in range(MOST_POINTS):
                d[k] = v_load(staged + k * point_step + i * LANES)
            if is_short:
                input_transform(2, staged + i * LANES, point_step, d)
            else:
                input_transform(3, staged + i * LANES, point_step, d)
        staged += s.staged_step


cdef inline void transform_stem_weights(int pairs, const Filter* f, const float* weights, float* target,
                                        idx point_step) noexcept nogil:
    """Of one block. Taps past the kernel's end are zeros."""
    cdef vec[MOST_POINTS] g
    cdef idx depth = point_depth(f), end = block_floats(f), i, tap
    cdef int kernel = 2 * pairs + 3 - BUNDLE, k
    for i in range(depth):
        for k in range(kernel):
            tap = (k * depth + i) * LANES
            g[k] = v_load(weights + tap) if tap < end else v_splat(0)
        weight_transform(pairs, kernel, target + i * LANES, point_step, g)


cdef inline void write_bundle(int pairs, const Filter* f, const Product* reader, idx image, idx block, idx top,
                              Range rows, Range columns, const float* sums, idx point_step, idx pixel,
                              float* target) noexcept nogil:
    """`rows` of the bundle that starts at output row `top`. `pixel` and `target` are where that row starts."""
    cdef Ending ending = ending_of(&f.epilogue, reader.task, block, pixel), queue_ending = ending
    cdef vec[BUNDLE] outputs
    cdef vec smallest, largest, threshold
    cdef idx width = f.x.out, ox
    cdef int i
    cdef DirectQueue queue
    queue.filter, queue.ending, queue.target, queue.count = f, &queue_ending, target, 0
    queue.source = planes(reader.source.data, f.y.size * f.x.size)
    queue.weights = floats(reader.task, f.weights) + block * block_floats(f)
    cdef bint must_be_exact = has_integer_weights(queue.weights, block_floats(f) // LANES)
    for ox in range(columns.start, columns.stop):
        output_transform(pairs, 2 * pairs + 3 - BUNDLE, outputs, sums + (ox - columns.start) * LANES, point_step)
        smallest = largest = v_abs(outputs[0])
        for i in range(1, BUNDLE):
            smallest, largest = v_min(smallest, v_abs(outputs[i])), v_max_bits(largest, v_abs(outputs[i]))
        for i in range(BUNDLE):
            if rows.start <= i < rows.stop:
                end_vector(&ending, target, (i * width + ox) * LANES, outputs[i] + ending.bias)
        threshold = compute_threshold(largest)
        if exceeds_threshold(smallest, threshold) and not must_be_exact:
            continue
        for i in range(BUNDLE):
            if rows.start <= i < rows.stop and (must_be_exact or not exceeds_threshold(v_abs(outputs[i]), threshold)):
                enqueue_pixel(&queue, OutputPixel(image, top + i, ox, (i * width + ox) * LANES))
    if queue.count:
        flush_queue(&queue)


cdef inline void multiply_bundles_of(int pairs, const Filter* f, const Product* reader, Range blocks, idx count,
                                     Planes target) noexcept nogil:
    cdef Filter tall = bundled(f)
    cdef BundleScratch s = bundle_scratch(f)
    cdef Range pixels = between(reader.pixel, reader.pixel + count), bundles = bundles_of(f, &tall, pixels)
    cdef Range rows, columns
    cdef float* scratch = <float*>reader.offsets
    cdef idx width = f.x.out, size = blocks.stop - blocks.start, bundle, image, top, pixel, i, j
    cdef idx share = ceil_div(width, ceil_div(width, BUNDLE_COLUMNS) * 6) * 6  # in whole tiles
    cdef int k
    cdef Product product = reader[0]
    product.tail, product.weight_step, product.epilogue = point_depth(f), point_depth(f) * LANES, NULL
    for j in range(size):
        transform_stem_weights(pairs, f, floats(reader.task, f.weights) + (blocks.start + j) * block_floats(f),
                               scratch + s.weights + j * product.weight_step, s.weight_step)
    for k in range(bundle_points(f), 2 * pairs + 2):  # the point at infinity, if its weights are all zeros
        fill_vectors(scratch + s.sums + k * s.sum_step, BUNDLE_BLOCKS * BUNDLE_COLUMNS, v_splat(0))
    for bundle in range(bundles.start, bundles.stop):
        image, top = bundle // tall.y.out, bundle % tall.y.out * BUNDLE - f.lead
        pixel = (image * f.y.out + top) * width
        rows = between(max(-top, (pixels.start - pixel) // width), min(f.y.out - top, (pixels.stop - pixel) // width))
        rows = between(max(rows.start, 0), min(rows.stop, <idx>BUNDLE))
        for i in range(ceil_div(width, share)):
            columns = piece(width, share, i)
            for k in range(bundle_points(f)):
                product.source.data = (scratch + s.staged + (bundle - bundles.start) * s.staged_step
                                       + k * (s.staged_step // MOST_POINTS) + columns.start)
                product.weights = product.next_weights = scratch + s.weights + k * s.weight_step
                product.target = planes(scratch + s.sums + k * s.sum_step, BUNDLE_COLUMNS * LANES)
                multiply(&product, columns.stop - columns.start, size)
            for j in range(size):
                write_bundle(pairs, f, reader, image, blocks.start + j, top, rows, columns,
                             scratch + s.sums + j * BUNDLE_COLUMNS * LANES, s.sum_step, pixel,
                             target.data + j * target.plane + (pixel - pixels.start) * LANES)
        if needs_finish(&f.epilogue):
            pixel += rows.start * width
            for j in range(size):
                finish(&f.epilogue, reader.task, blocks.start + j, pixel,
                       target.data + j * target.plane + (pixel - pixels.start) * LANES,
                       (rows.stop - rows.start) * width, LANES)


cdef void multiply_bundles(const Filter* f, const Product* reader, Range blocks, idx pixels,
                           Planes target) noexcept nogil:
    """Whole rows, from what `stage_bundles` left where the reader's offsets are."""
    cdef Range part
    while blocks.start < blocks.stop:
        part = between(blocks.start, min(blocks.start + BUNDLE_BLOCKS, blocks.stop))
        if bundle_points(f) == 6:
            multiply_bundles_of(2, f, reader, part, pixels, target)
        else:
            multiply_bundles_of(3, f, reader, part, pixels, target)
        blocks.start, target.data = part.stop, target.data + BUNDLE_BLOCKS * target.plane
