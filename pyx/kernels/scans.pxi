# Walks along one axis: running sums, the position of the largest value, and the few largest or smallest values.

cdef struct Scan:  # over the middle axis of [plane][outer][length][inner]
    Tensor source, target
    bint finds_largest  # its first position, as int64 [outer][inner], where NaN counts as the largest
    bint skips_nan  # but see `find_largest_number`
    bint reverse, exclusive  # or else running sums
    idx planes, outer, length, inner
    idx task_rows, task_inner  # the latter is a multiple of LANES

cdef struct Ranking:  # of packed rows
    Slot source, values, positions
    bint largest
    idx rows, length, count, task_rows


cdef inline void running_sums(const Scan* p, const float* source, float* target, idx width,
                              double* totals) noexcept nogil:
    """Accumulates in float64, so the error does not grow with the length. `totals` is scratch for `width` sums."""
    cdef idx step = -p.inner if p.reverse else p.inner, offset = (p.length - 1) * p.inner if p.reverse else 0
    cdef idx i, _
    cdef double total = 0
    if p.exclusive:  # the same sums, one place further on
        memset(target + offset, 0, width * sizeof(float))
        target += step
    if p.inner == 1:
        for i in range(p.length - p.exclusive):
            total += source[offset + i * step]
            target[offset + i * step] = total
        return
    memset(totals, 0, width * sizeof(double))
    for _ in range(p.length - p.exclusive):
        for i in range(width):
            totals[i] += source[offset + i]
            target[offset + i] = totals[i]
        offset += step


cdef inline void find_largest(const Scan* p, const float* source, int64_t* target, idx width,
                              float* scratch) noexcept nogil:
    """Backwards, so that the first of equals wins. Positions are counted in floats."""
    cdef float* positions = scratch + p.task_inner
    cdef vec x, best, position
    cdef idx vectors = ceil_div(width, LANES), k, i
    fill_vectors(scratch, vectors, v_splat(-INFINITY))
    for k in range(p.length - 1, -1, -1):
        for i in range(vectors):
            x, best = load_up_to(source + k * p.inner + i * LANES, width - i * LANES), v_load(scratch + i * LANES)
            best = max_or_nan(best, x)
            position = v_where_equal(x, best, v_splat(k), v_load(positions + i * LANES))
            v_store(positions + i * LANES, v_where_equal(x, x, position, v_splat(k)))
            v_store(scratch + i * LANES, best)
    for i in range(width):
        target[i] = <int>positions[i]
    for i in range(width if p.skips_nan and not all_finite(planes(scratch, 0), 1, vectors) else 0):
        if scratch[i] != scratch[i]:
            target[i] = find_largest_number(source + i, p.length, LANES * p.inner, p.inner)


cdef void scan_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Scan* p = <const Scan*>parameters
    cdef idx inner_tasks = ceil_div(p.inner, p.task_inner), row, offset
    cdef Range rows = piece(p.planes * p.outer, p.task_rows, task.index // inner_tasks)
    cdef Range inner = piece(p.inner, p.task_inner, task.index % inner_tasks)
    cdef const float* source
    keep_subnormals(True)
    for row in range(rows.start, rows.stop):
        offset = row % p.outer * p.length * p.inner + inner.start
        source = locate(task, p.source, row // p.outer, 0).data + offset
        if p.finds_largest:
            find_largest(p, source, <int64_t*>task.operands[p.target.slot] + row * p.inner + inner.start,
                         inner.stop - inner.start, <float*>task.scratch)
        else:
            running_sums(p, source, locate(task, p.target, row // p.outer, 0).data + offset, inner.stop - inner.start,
                         <double*>task.scratch)
    keep_subnormals(False)


def scan(Scan p):
    tasks = ceil_div(p.planes * p.outer, p.task_rows) * ceil_div(p.inner, p.task_inner)
    return step(scan_task, &p, sizeof(p), tasks, 2 * p.task_inner)


cdef inline uint64_t rank_of(const float* row, idx position, bint largest) noexcept nogil:
    """Lower for what comes first: by value, with NaN above infinity, and then by position."""
    cdef unsigned bits, size, middle = 1U << 31
    memcpy(&bits, row + position, sizeof(bits))
    size = bits & (middle - 1)
    if size > 0x7f800000:  # all NaNs tie, whatever their sign and payload
        bits = size = 0x7f800001
    return <uint64_t>(middle - size if (bits >= middle) != largest else middle + size) << 32 | position


cdef inline void sift_down(uint64_t* heap, idx size, idx place, uint64_t rank) noexcept nogil:
    """In a heap whose top is the highest rank."""
    cdef idx child = 2 * place + 1
    while child < size:
        child += heap[min(child + 1, size - 1)] > heap[child]
        if heap[child] <= rank:
            break
        heap[place] = heap[child]
        place, child = child, 2 * child + 1
    heap[place] = rank


cdef void rank_row(const Ranking* p, const float* row, float* values, int64_t* positions) noexcept nogil:
    cdef uint64_t* heap = <uint64_t*>positions
    cdef uint64_t rank
    cdef idx count = p.count, start = count, i
    cdef vec sign = v_splat(-1 if p.largest else 1), worst
    cdef unsigned candidates
    for i in range(count - 1, -1, -1):
        sift_down(heap, count, i, rank_of(row, i, p.largest))
    while start < p.length:
        worst = v_splat(row[<unsigned>heap[0]]) * sign
        candidates = v_nonzero_bits(v_where_less(worst, load_up_to(row + start, p.length - start) * sign,
                                                 v_splat(0), v_splat(1)))
        while candidates and start + lowest_bit(candidates) < p.length:
            rank = rank_of(row, start + lowest_bit(candidates), p.largest)
            candidates &= candidates - 1
            if rank < heap[0]:
                sift_down(heap, count, 0, rank)
        start += LANES
    for i in range(count - 1, -1, -1):
        rank = heap[0]
        sift_down(heap, i, 0, heap[i])
        positions[i], values[i] = <unsigned>rank, row[<unsigned>rank]


cdef void ranking_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Ranking* p = <const Ranking*>parameters
    cdef Range rows = piece(p.rows, p.task_rows, task.index)
    cdef idx row
    for row in range(rows.start, rows.stop):
        rank_row(p, floats(task, p.source) + row * p.length, floats(task, p.values) + row * p.count,
                 <int64_t*>task.operands[p.positions] + row * p.count)


def ranking(Ranking p):
    return step(ranking_task, &p, sizeof(p), ceil_div(p.rows, p.task_rows), 0)
