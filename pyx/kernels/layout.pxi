# Copies that change layout: plain to blocked and back, and between any two strided arrangements.

cdef enum:
    COPY_RANK = 6

cdef struct Relayout:
    Tensor blocked
    Slot plain
    bint to_blocked
    idx images, channels, pixels              # pixels per image
    idx image_step, channel_step, pixel_step  # of the plain side, in floats; one of the last two is 1
    idx task_blocks, task_pixels

# Axes are padded in front to COPY_RANK. The target's last axis has step 1.
cdef struct Copy:
    Slot source, target
    bint from_bytes   # the source holds uint8 or booleans
    bint to_booleans  # the target holds whether each float is not 0
    idx[COPY_RANK] sizes, source_steps, target_steps
    idx task_rows, task_columns  # a task's share of the last two axes


cdef inline void transpose_square(float* target, idx target_step, const float* source, idx source_step,
                                  idx rows, idx columns, bint spill) noexcept nogil:
    cdef vec[LANES] a
    cdef int i, level, distance
    for i in range(LANES):
        a[i] = load_up_to(source, columns) if i < rows else v_splat(0)
        source = at(source + source_step)  # or else the compiler keeps a pointer for every row, on the stack
    for level in range(2 if LANES == 4 else 3 if LANES == 8 else 4):
        distance = 1 << level
        for i in range(LANES):
            if not i & distance:
                a[i], a[i + distance] = (v_swap_upper(a[i], a[i + distance], distance),
                                         v_swap_lower(a[i], a[i + distance], distance))
    for i in range(LANES):
        if i < columns:
            store_up_to(target, a[i], LANES if spill else rows)
            target = <float*>at(target + target_step)


cdef void transpose(float* target, idx target_step, const float* source, idx source_step, idx rows, idx columns,
                    bint spill) noexcept nogil:
    """target[c][r] = source[r][c]. With `spill`, the target's rows are filled with zeros to whole vectors."""
    cdef idx i, j, r, c
    if columns * 8 < LANES and not spill:  # a square would be mostly idle
        for c in range(columns):
            for r in range(rows):
                target[c * target_step + r] = source[r * source_step + c]
        return
    for i in range(ceil_div(rows, LANES)):
        for j in range(ceil_div(columns, LANES)):
            r, c = i * LANES, j * LANES
            if rows - r >= LANES and columns - c >= LANES:
                transpose_square(target + c * target_step + r, target_step, source + r * source_step + c,
                                 source_step, LANES, LANES, False)
            else:
                transpose_square(target + c * target_step + r, target_step, source + r * source_step + c,
                                 source_step, rows - r, columns - c, spill)


cdef void relayout_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Relayout* p = <const Relayout*>parameters
    cdef idx blocks = ceil_div(p.channels, LANES), block_tasks = ceil_div(blocks, p.task_blocks)
    cdef Range pixels = piece(p.images * p.pixels, p.task_pixels, task.index // block_tasks)
    cdef Range share = piece(blocks, p.task_blocks, task.index % block_tasks)
    cdef idx block, count, width, i, image = pixels.start // p.pixels, offset = pixels.start % p.pixels
    cdef float* blocked
    cdef float* plain
    while pixels.start < pixels.stop:
        count = min(pixels.stop - pixels.start, p.pixels - offset)
        if p.channel_step == 1 and share.stop - share.start > 1:  # few enough plain rows to walk along each
            count = min(count, 8)
        for block in range(share.start, share.stop):
            width = min(p.channels - block * LANES, <idx>LANES)
            blocked = locate(task, p.blocked, block, pixels.start).data
            plain = floats(task, p.plain) + image * p.image_step + block * LANES * p.channel_step
            plain += offset * p.pixel_step
            if p.channel_step != 1 and p.to_blocked:
                transpose(blocked, LANES, plain, p.channel_step, width, count, True)
            elif p.channel_step != 1:
                transpose(plain, p.channel_step, blocked, LANES, count, width, False)
            elif p.to_blocked:
                for i in range(count):
                    v_store(blocked + i * LANES, load_up_to(plain + i * p.pixel_step, width))
            elif width == 1:
                for i in range(count):
                    plain[i * p.pixel_step] = blocked[i * LANES]
            else:
                for i in range(count):
                    store_up_to(plain + i * p.pixel_step, v_load(blocked + i * LANES), width)
        pixels.start += count
        offset += count
        if offset == p.pixels:
            image, offset = image + 1, 0


def relayout(Relayout p):
    tasks = ceil_div(p.images * p.pixels, p.task_pixels) * ceil_div(ceil_div(p.channels, LANES), p.task_blocks)
    return step(relayout_task, &p, sizeof(p), tasks, 0)


cdef inline void copy_floats(float* target, const float* source, idx count, idx source_step) noexcept nogil:
    cdef idx i, start
    if count < LANES or not 1 <= source_step <= 2:
        for i in range(count):
            target[i] = source[i * source_step]
        return
    start = count - LANES  # of the last vector, which overlaps the one before
    if source_step == 1:
        for i in range((count - 1) // LANES):
            v_store(target + i * LANES, v_load(source + i * LANES))
        v_store(target + start, v_load(source + start))
    else:
        for i in range((count - 1) // LANES):
            v_store(target + i * LANES, v_load_evens(source + 2 * i * LANES))
        v_store(target + start, v_load_evens(source + 2 * start))


cdef void copy_matrix(float* target, idx target_step, const float* source, idx row_step, idx column_step,
                      idx rows, idx columns) noexcept nogil:
    cdef idx r, c
    if row_step == 1 and column_step != 1 and min(rows, columns) * 2 > LANES:
        transpose(target, target_step, source, column_step, columns, rows, False)
    elif columns * 2 <= LANES:
        for c in range(columns):
            for r in range(rows):
                target[r * target_step + c] = source[r * row_step + c * column_step]
    else:
        for r in range(rows):
            copy_floats(target + r * target_step, source + r * row_step, columns, column_step)


cdef void copy_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Copy* p = <const Copy*>parameters
    cdef idx[COPY_RANK] start
    cdef idx rest = task.index, source = 0, target = 0, share, pieces, r, c
    cdef int axis
    for axis in range(COPY_RANK - 1, -1, -1):
        share = p.task_columns if axis == COPY_RANK - 1 else p.task_rows if axis == COPY_RANK - 2 else 1
        pieces = ceil_div(p.sizes[axis], share)
        start[axis] = rest % pieces * share
        rest //= pieces
        source += start[axis] * p.source_steps[axis]
        target += start[axis] * p.target_steps[axis]
    cdef idx rows = min(p.task_rows, p.sizes[COPY_RANK - 2] - start[COPY_RANK - 2])
    cdef idx columns = min(p.task_columns, p.sizes[COPY_RANK - 1] - start[COPY_RANK - 1])
    cdef idx row_step = p.source_steps[COPY_RANK - 2], column_step = p.source_steps[COPY_RANK - 1]
    cdef idx target_step = p.target_steps[COPY_RANK - 2]
    cdef float* out = floats(task, p.target) + target
    cdef const unsigned char* octets = <const unsigned char*>task.operands[p.source] + source
    cdef const float* values = floats(task, p.source) + source
    cdef char* booleans = task.operands[p.target] + target
    if p.from_bytes:
        for r in range(rows):
            for c in range(columns):
                out[r * target_step + c] = octets[r * row_step + c * column_step]
    elif p.to_booleans:
        keep_subnormals(True)
        for r in range(rows):
            for c in range(columns):
                booleans[r * target_step + c] = values[r * row_step + c * column_step] != 0
        keep_subnormals(False)
    else:
        copy_matrix(out, target_step, values, row_step, column_step, rows, columns)


def copy(Copy p):
    cdef idx tasks = ceil_div(p.sizes[COPY_RANK - 2], p.task_rows) * ceil_div(p.sizes[COPY_RANK - 1], p.task_columns)
    cdef int axis
    for axis in range(COPY_RANK - 2):
        tasks *= p.sizes[axis]
    return step(copy_task, &p, sizeof(p), tasks, 0)
