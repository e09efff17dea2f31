# Everything that treats the two axes separately and each channel alike: pooling, resizing and padding.
# Per axis, a table lists the inputs of each output, with their weights. The input -1 stands for `fill`.

cpdef enum Blend:
    PICK  # one tap, no weights
    WEIGHTED
    MAXIMUM

cdef struct Taps:
    idx count
    Slot indices, weights  # int32 and float, [out][count]
    Slot divisors  # optional, float [out]: an average divides its sum, since a reciprocal would be inexact

cdef struct Resampling:
    Blend blend
    float fill
    Taps y, x

# Adds each pixel of the source to one of the target, in place. A task is one image of one block.
cdef struct SpacedSum:
    Tensor source, target
    Axis y, x  # of a transposed convolution with one tap
    idx images, blocks


cdef inline vec blended(bint maximum, bint first, vec total, vec x, const float* weight) noexcept nogil:
    if maximum:
        return x if first else max_or_nan(x, total)
    return x * v_splat(weight[0]) if first else v_fma(x, v_splat(weight[0]), total)


cdef inline void blend_columns(bint maximum, idx taps, const int* indices, const float* weights, const float* row,
                               float* target, idx count) noexcept nogil:
    cdef idx i, k
    cdef vec total
    for i in range(count):
        total = blended(maximum, True, v_splat(0), v_load(row + <idx>indices[i * taps] * LANES), weights + i * taps)
        for k in range(i * taps + 1, (i + 1) * taps):
            total = blended(maximum, False, total, v_load(row + <idx>indices[k] * LANES), weights + k)
        v_store(target + i * LANES, total)


cdef inline void blend_row(bint maximum, const Resampling* r, const Task* task, idx oy, const float* source,
                           idx width, float* target, idx out_width, float* row) noexcept nogil:
    cdef const int* indices = <const int*>task.operands[r.y.indices] + oy * r.y.count
    cdef const float* weights = floats(task, r.y.weights) + oy * r.y.count
    cdef const float* upper
    cdef const float* lower
    cdef float[2] weight
    cdef idx k = 0, i, upper_step, lower_step, second
    cdef vec total
    while k < r.y.count:  # two input rows at a time; row[-1] holds the fill
        second = min(k + 1, r.y.count - 1)
        upper, upper_step = source + indices[k] * width * LANES, LANES
        lower, lower_step = source + indices[second] * width * LANES, LANES
        if indices[k] < 0:
            upper, upper_step = row - LANES, 0
        if indices[second] < 0:
            lower, lower_step = row - LANES, 0
        if not maximum:
            weight[0], weight[1] = weights[k], weights[second]
        for i in range(width):
            total = v_load(row + i * LANES) if k else v_splat(0)
            total = blended(maximum, k == 0, total, v_load(upper + i * upper_step), &weight[0])
            if second > k:
                total = blended(maximum, False, total, v_load(lower + i * lower_step), &weight[1])
            v_store(row + i * LANES, total)
        k += 2
    indices, weights = <const int*>task.operands[r.x.indices], floats(task, r.x.weights)
    if r.x.count == 2:
        blend_columns(maximum, 2, indices, weights, row, target, out_width)
    elif r.x.count == 3:
        blend_columns(maximum, 3, indices, weights, row, target, out_width)
    else:
        blend_columns(maximum, r.x.count, indices, weights, row, target, out_width)


cdef inline void divide_row(const Resampling* r, const Task* task, idx oy, float* target, idx count) noexcept nogil:
    cdef float row_divisor = floats(task, r.y.divisors)[oy] if r.y.divisors else 1
    cdef const float* divisors = floats(task, r.x.divisors)
    cdef idx i
    for i in range(count):
        v_store(target + i * LANES,
                v_load(target + i * LANES) / v_splat(row_divisor * divisors[i] if divisors else row_divisor))


cdef void resample_row(const Resampling* r, const Task* task, idx oy, const float* source, idx width, float* target,
                       idx out_width, float* scratch) noexcept nogil:
    """One output row of one block. `source` is the image's row 0; `scratch` holds width + 1 vectors."""
    cdef const int* columns = <const int*>task.operands[r.x.indices]
    cdef idx iy, i
    cdef vec fill = v_splat(r.fill)
    v_store(scratch, fill)
    if r.blend == MAXIMUM:
        blend_row(True, r, task, oy, source, width, target, out_width, scratch + LANES)
    elif r.blend == WEIGHTED:
        blend_row(False, r, task, oy, source, width, target, out_width, scratch + LANES)
        if r.y.divisors or r.x.divisors:
            divide_row(r, task, oy, target, out_width)
    else:
        iy = (<const int*>task.operands[r.y.indices])[oy]
        for i in range(out_width):
            v_store(target + i * LANES,
                    fill if iy < 0 or columns[i] < 0 else v_load(source + (iy * width + columns[i]) * LANES))


cdef void spaced_sum_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const SpacedSum* p = <const SpacedSum*>parameters
    cdef Axis y = p.y, x = p.x
    cdef idx block = task.index // p.images, image = task.index % p.images, row, i
    cdef Range rows = inside(-y.before, y.stride, y.size, y.out), columns = inside(-x.before, x.stride, x.size, x.out)
    cdef const float* source
    cdef float* target
    for row in range(rows.start, rows.stop):
        source = locate(task, p.source, block, (image * y.size + row) * x.size).data
        target = locate(task, p.target, block, (image * y.out + row * y.stride - y.before) * x.out - x.before).data
        for i in range(columns.start, columns.stop):
            prefetch_l2(target + (y.stride * x.out + i * x.stride) * LANES)
            v_store(target + i * x.stride * LANES, v_load(target + i * x.stride * LANES) + v_load(source + i * LANES))


def spaced_sum(SpacedSum p):
    return step(spaced_sum_task, &p, sizeof(p), p.images * p.blocks, 0)
