# Images read at the points of a grid, between the four nearest pixels or at the nearest.

cdef struct GridSampling:
    Tensor source, target
    Slot grid  # [point][x, y], each from -1 to 1
    idx images, blocks, height, width
    idx points, task_points  # the former per image
    bint nearest, aligns_corners, repeats_border

cdef struct Neighbours:  # along one axis; one that lies outside has no weight
    idx[2] index
    float[2] weight

cdef enum:
    POINTS_AT_ONCE = 64


cdef inline Neighbours neighbours_of(const GridSampling* p, float coordinate, idx size) noexcept nogil:
    cdef float one = 1, half = 0.5, low = 0 if p.repeats_border else -2, high = size - 1 - low, first
    cdef float position = ((coordinate + one) * half * (size - 1) if p.aligns_corners
                           else ((coordinate + one) * size - one) * half)
    cdef Neighbours n
    cdef int k
    position = (position if position < high else high) if position > low else low  # NaN lies far before the image
    first = rintf(position) if p.nearest else floorf(position)
    n.weight[1] = 0 if p.nearest else position - first
    n.weight[0] = one - n.weight[1]
    for k in range(2):
        n.index[k] = <idx>first + (0 if p.nearest else k)
        if not 0 <= n.index[k] < size:
            n.index[k], n.weight[k] = min(max(n.index[k], 0), size - 1), 0
    return n


cdef void grid_sampling_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const GridSampling* p = <const GridSampling*>parameters
    cdef Range share = piece(p.images * p.points, p.task_points, task.index)
    cdef const float* grid = floats(task, p.grid)
    cdef idx[4 * POINTS_AT_ONCE] offsets
    cdef float[4 * POINTS_AT_ONCE] weights
    cdef Neighbours x, y
    cdef idx count, block, i, k, top
    cdef const float* source
    cdef float* target
    cdef vec total
    while share.start < share.stop:
        count = min(share.stop - share.start, p.points - share.start % p.points, <idx>POINTS_AT_ONCE)
        top = share.start // p.points * p.height
        for i in range(count):
            x = neighbours_of(p, grid[2 * (share.start + i)], p.width)
            y = neighbours_of(p, grid[2 * (share.start + i) + 1], p.height)
            for k in range(4):
                offsets[4 * i + k] = ((top + y.index[k // 2]) * p.width + x.index[k % 2]) * LANES
                weights[4 * i + k] = y.weight[k // 2] * x.weight[k % 2]
        for block in range(p.blocks):
            source, target = locate(task, p.source, block, 0).data, locate(task, p.target, block, share.start).data
            for i in range(count):
                total = v_splat(0)
                for k in range(4 * i, 4 * i + 4):
                    if weights[k]:  # or an infinity would reach points that do not read it
                        total = v_fma(v_load(source + offsets[k]), v_splat(weights[k]), total)
                v_store(target + i * LANES, total)
        share.start += count


def grid_sampling(GridSampling p):
    return step(grid_sampling_task, &p, sizeof(p), ceil_div(p.images * p.points, p.task_points), 0)
