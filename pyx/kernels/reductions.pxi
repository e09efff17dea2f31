# Sums and maxima, and what is built on them: global pooling, softmax and the normalisations.

cpdef enum Reduction:
    SUM  # over `divisor`
    LARGEST
    MOMENTS  # over pixels only: the mean and the variance
    SOFTMAX  # the rest over rows only
    LOG_SOFTMAX
    NORMALIZE
    FIRST_LARGEST  # its position, as int64; NaN counts as the largest
    FIRST_LARGEST_NUMBER  # the same, but see `find_largest_number`

# Over the pixels of each image of a blocked tensor, lane by lane.
cdef struct PixelReduction:
    Reduction reduction
    Tensor source, target, variance
    idx images, pixels, blocks
    idx task_planes, task_pixels  # each piece of an image has a result of its own
    float divisor

# A row is a plain tensor's last axis, or the channels of one pixel of a blocked tensor.
cdef struct RowLayout:
    Slot slot
    idx row_step, vector_step

cdef struct RowReduction:
    Reduction reduction
    RowLayout source, target
    Slot scale, shift  # NORMALIZE: optional, `length` floats
    idx rows, length, task_rows
    float divisor, epsilon

# From per-channel MOMENTS to the factor and offset of each image and channel.
cdef struct GroupStatistics:
    Tensor mean, variance, factor, offset  # all of one shape
    Slot scale, shift  # optional, per channel
    idx images, channels, group_channels
    idx task_channels  # whole groups
    float epsilon

cdef enum:
    SUM_STRETCH = 256  # vectors added up before they join the total, which bounds the rounding error


cdef inline vec sum_of(bint squares, const float* source, idx count, idx step, vec centre) noexcept nogil:
    cdef vec[4] sums
    cdef vec total = v_splat(0), x
    cdef idx i = 0, stop
    cdef int k
    while i < count:
        stop = min(i + SUM_STRETCH, count)
        for k in range(4):
            sums[k] = v_splat(0)
        while i < stop:
            for k in range(4):
                if i + k < stop:
                    x = v_load(source + (i + k) * step)
                    sums[k] = v_fma(x - centre, x - centre, sums[k]) if squares else sums[k] + (x - centre)
            i += 4
        total = total + ((sums[0] + sums[1]) + (sums[2] + sums[3]))
    return total


cdef inline vec sum_vectors(const float* source, idx count, idx step) noexcept nogil:
    return sum_of(False, source, count, step, v_splat(0))


cdef inline vec max_vectors(const float* source, idx count, idx step, vec start) noexcept nogil:
    cdef vec largest = start, nan = start, x
    cdef idx i
    for i in range(count):
        x = v_load(source + i * step)
        largest, nan = v_max(largest, x), v_or_nan(nan, x)
    return v_or_nan(largest, nan)


cdef inline vec across_lanes(bint maximum, vec x) noexcept nogil:
    """The sum or maximum of the lanes, in every lane."""
    cdef int distance = 1
    cdef vec other
    while distance < LANES:
        other = v_permute(x, v_lanes() ^ distance)
        x = max_or_nan(x, other) if maximum else x + other
        distance *= 2
    return x


cdef inline vec moments(const float* source, idx count, float* variance) noexcept nogil:
    """Returns the mean. Memory is read once: stretches that fit L1 are centred on their own means, then merged."""
    cdef vec mean = v_splat(0), squares = v_splat(0), own, shift
    cdef idx done = 0, size
    while done < count:
        size = min(count - done, <idx>SUM_STRETCH)
        own = v_load(source + done * LANES)  # summing differences from it makes the mean of a constant exact
        own = own + sum_of(False, source + done * LANES, size, LANES, own) / v_splat(size)
        prefetch_floats(source + (done + size) * LANES, size * LANES // 4)
        shift = (own - mean) * v_splat(<double>size / (done + size))
        squares = squares + sum_of(True, source + done * LANES, size, LANES, own)
        if done:
            squares = v_fma(shift * (own - mean), v_splat(done), squares)
        mean, done = mean + shift, done + size
    v_store(variance, squares / v_splat(count))
    return mean


cdef void pixel_reduction_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const PixelReduction* p = <const PixelReduction*>parameters
    cdef idx plane_tasks = ceil_div(p.images * p.blocks, p.task_planes), part = task.index // plane_tasks
    cdef Range share = piece(p.images * p.blocks, p.task_planes, task.index % plane_tasks)
    cdef Range pixels = piece(p.pixels, p.task_pixels, part)
    cdef idx i, block = share.start // p.images, image = share.start % p.images
    cdef idx count = pixels.stop - pixels.start, parts = ceil_div(p.pixels, p.task_pixels)
    cdef const float* source
    cdef vec result
    keep_subnormals(p.reduction != MOMENTS)
    for i in range(share.start, share.stop):
        source = locate(task, p.source, block, image * p.pixels + pixels.start).data
        if p.reduction == LARGEST:
            result = max_vectors(source, count, LANES, v_splat(-INFINITY))
        elif p.reduction == MOMENTS:
            result = moments(source, count, locate(task, p.variance, block, image).data)
        else:
            result = sum_vectors(source, count, LANES) / v_splat(p.divisor)
        v_store(locate(task, p.target, block, image * parts + part).data, result)
        image += 1
        if image == p.images:
            block, image = block + 1, 0
    keep_subnormals(False)


def pixel_reduction(PixelReduction p):
    tasks = ceil_div(p.images * p.blocks, p.task_planes) * ceil_div(p.pixels, p.task_pixels)
    return step(pixel_reduction_task, &p, sizeof(p), tasks, 0)


cdef void group_statistics_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const GroupStatistics* p = <const GroupStatistics*>parameters
    cdef idx image = task.index % p.images, plane = p.mean.plane, group, c, at
    cdef const float* means = locate(task, p.mean, 0, image).data
    cdef const float* variances = locate(task, p.variance, 0, image).data
    cdef Range share = piece(p.channels, p.task_channels, task.index // p.images), channels
    cdef double mean, variance, factor
    for group in range(share.start // p.group_channels, share.stop // p.group_channels):
        channels = piece(p.channels, p.group_channels, group)
        mean = variance = 0
        for c in range(channels.start, channels.stop):
            mean += means[c // LANES * plane + c % LANES]
        mean /= p.group_channels
        for c in range(channels.start, channels.stop):
            at = c // LANES * plane + c % LANES
            variance += variances[at] + (means[at] - mean) * (means[at] - mean)
        variance /= p.group_channels
        for c in range(channels.start, channels.stop):
            at = c // LANES * plane + c % LANES
            factor = (floats(task, p.scale)[c] if p.scale else 1) / sqrt(variance + p.epsilon)
            locate(task, p.factor, 0, image).data[at] = factor
            locate(task, p.offset, 0, image).data[at] = (
                (floats(task, p.shift)[c] if p.shift else 0) - mean * factor)


def group_statistics(GroupStatistics p):
    return step(group_statistics_task, &p, sizeof(p), p.images * ceil_div(p.channels, p.task_channels), 0)


cdef struct Row:
    const float* source
    float* target
    vec last    # its last vector, of 1 to LANES floats
    vec centre  # its sum, mean or maximum
    vec factor  # or for LOG_SOFTMAX, a term


cdef inline idx whole_vectors(const RowReduction* p) noexcept nogil:
    """Of a row, before its last."""
    return (p.length - 1) // LANES


cdef inline vec last_or(const RowReduction* p, vec last, float padding) noexcept nogil:
    return v_keep_first(p.length - whole_vectors(p) * LANES, last, v_splat(padding))


cdef inline void find_centre(const RowReduction* p, Row* row) noexcept nogil:
    cdef idx whole = whole_vectors(p), step = p.source.vector_step
    row.last = load_up_to(row.source + whole * step, p.length - whole * LANES)
    if p.reduction == SUM or p.reduction == NORMALIZE:
        row.centre = across_lanes(False, sum_vectors(row.source, whole, step) + row.last) / v_splat(p.divisor)
    else:
        row.centre = across_lanes(True, max_vectors(row.source, whole, step, last_or(p, row.last, -INFINITY)))


cdef idx find_largest_number(const float* source, idx length, idx vector_step, idx lane_step) noexcept nogil:
    """Return ONNX Runtime's arg max of a row that holds NaN: a NaN is skipped, unless it is the first element."""
    cdef float largest = source[0], x
    cdef idx index = 0, i
    for i in range(1, length):
        x = source[i // LANES * vector_step + i % LANES * lane_step]
        if x > largest:
            largest, index = x, i
    return index


cdef inline void write_position(const RowReduction* p, const Row* row) noexcept nogil:
    cdef unsigned found
    cdef vec x
    cdef idx i
    if p.reduction == FIRST_LARGEST_NUMBER and v_any_nan(row.centre):
        (<int64_t*>row.target)[0] = find_largest_number(row.source, p.length, p.source.vector_step, 1)
        return
    for i in range(whole_vectors(p) + 1):
        x = v_load(row.source + i * p.source.vector_step) if i < whole_vectors(p) else row.last
        found = v_nonzero_bits(v_where_equal(x, row.centre, v_splat(1), v_or_nan(v_splat(0), x)))
        if found:  # lanes past the end come after the one that is sought
            (<int64_t*>row.target)[0] = i * LANES + lowest_bit(found)
            return


cdef inline void add_up(const RowReduction* p, Row* row, float* powers) noexcept nogil:
    """Leaves in `factor`, lane by lane, the sum of the squares or of the `powers` of e."""
    cdef idx whole = whole_vectors(p), step = p.source.vector_step, i
    cdef vec centre = row.centre, last = row.last - centre
    if p.reduction == NORMALIZE:
        row.factor = sum_of(True, row.source, whole, step, centre) + last_or(p, last * last, 0)
        return
    for i in range(whole):
        v_store(powers + i * LANES, exp_of(v_load(row.source + i * step) - centre))
    v_store(powers + whole * LANES, last_or(p, exp_of(last), 0))
    row.factor = sum_vectors(powers, whole + 1, LANES)


cdef inline void find_factors(const RowReduction* p, Row* rows, idx count) noexcept nogil:
    """With a row in each lane, so that they share the slow operations."""
    cdef float[LANES] totals
    cdef idx i
    for i in range(LANES):
        totals[i] = v_first(across_lanes(False, rows[i].factor)) if i < count else 1
    cdef vec x = v_load(totals)
    if p.reduction == NORMALIZE:
        x = v_sqrt(x / v_splat(p.divisor) + v_splat(p.epsilon))
    v_store(totals, log_of(x) if p.reduction == LOG_SOFTMAX else v_splat(1) / x)
    for i in range(count):
        rows[i].factor = v_splat(totals[i])


cdef inline vec row_result(const RowReduction* p, const Task* task, const Row* row, vec x, const float* powers, idx i,
                           idx count) noexcept nogil:
    """Of vector i, which is `x` and has `count` floats."""
    if p.reduction == SOFTMAX:
        return v_load(powers + i * LANES) * row.factor
    if p.reduction == LOG_SOFTMAX:
        return (x - row.centre) - row.factor
    x = (x - row.centre) * row.factor
    if p.scale:
        x = x * load_up_to(floats(task, p.scale) + i * LANES, count)
    return x + load_up_to(floats(task, p.shift) + i * LANES, count) if p.shift else x


cdef inline void write_row(const RowReduction* p, const Task* task, Row row, const float* powers) noexcept nogil:
    cdef idx whole = whole_vectors(p), tail = p.length - whole * LANES, step = p.target.vector_step, i
    for i in range(whole):
        v_store(row.target + i * step,
                row_result(p, task, &row, v_load(row.source + i * p.source.vector_step), powers, i, LANES))
    store_up_to(row.target + whole * step, row_result(p, task, &row, row.last, powers, whole, tail), tail)


cdef inline idx rows_at_once(const RowReduction* p) noexcept nogil:
    """Short rows wait on latency, so each stage takes several: as many as stay in L1."""
    return max(min(4096 // p.length, <idx>LANES), 1)


cdef void row_reduction_task(const void* parameters, const Task* task) noexcept nogil:
    cdef RowReduction p = (<const RowReduction*>parameters)[0]
    cdef Range share = piece(p.rows, p.task_rows, task.index)
    cdef Row[LANES] rows
    cdef float* powers = <float*>task.scratch
    cdef idx pitch = (whole_vectors(&p) + 1) * LANES, count, i
    keep_subnormals(not SOFTMAX <= p.reduction <= NORMALIZE)
    while share.start < share.stop:
        count = min(share.stop - share.start, rows_at_once(&p))
        for i in range(count):
            rows[i].source = floats(task, p.source.slot) + (share.start + i) * p.source.row_step
            rows[i].target = floats(task, p.target.slot) + (share.start + i) * p.target.row_step
            find_centre(&p, &rows[i])
        share.start += count
        for i in range(count):
            if p.reduction == SUM or p.reduction == LARGEST:
                rows[i].target[0] = v_first(rows[i].centre)
            elif p.reduction >= FIRST_LARGEST:
                write_position(&p, &rows[i])
            else:
                add_up(&p, &rows[i], powers + i * pitch)
        if SOFTMAX <= p.reduction <= NORMALIZE:
            find_factors(&p, rows, count)
            for i in range(count):
                write_row(&p, task, rows[i], powers + i * pitch)
    keep_subnormals(False)


def row_reduction(RowReduction p):
    scratch = rows_at_once(&p) * (p.length + LANES) if p.reduction == SOFTMAX or p.reduction == LOG_SOFTMAX else 0
    return step(row_reduction_task, &p, sizeof(p), ceil_div(p.rows, p.task_rows), scratch)
