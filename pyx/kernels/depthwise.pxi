# Convolution by register tiles along a row, in which each input serves every tap that reads it. That is for groups
# that lie within one channel block (depthwise, or a few channels per group), and for narrow stems.
# Weights are packed as usual, which for one block is [tap][channel of the group][LANES].

cdef enum Grouping:
    SINGLE
    PART_OF_BLOCK
    WHOLE_BLOCK
    PLAIN_IMAGE  # a stem: every lane reads all channels of a plain source
    PLAIN_PAIR   # the same for two blocks, which share their loads

cdef struct DepthwiseRow:  # a cursor on the output rows of one image and block
    const float* image     # where its input row 0 is, or would be
    const float* filter
    Range left             # this row and the ones to come
    const float* source    # the first input row that lies inside the image
    idx row_step, rows
    const float* weights   # of that row
    Axis y, x
    int group              # channels per group; a power of two, unless the source is plain
    Grouping grouping
    float* target
    Ending ending
    idx block_step, plane  # PLAIN_PAIR: floats to the second block's weights and target,
    Ending second_ending   # and its ending

cdef enum:
    WIDE_TILE = 7  # outputs in registers; with a kernel row of 7 and an input, 15 of AVX2's 16
    NARROW_TILE = 3
    STEM_TILE = 14


cdef inline ivec group_member(int group, int member) noexcept nogil:
    """For each lane, the lane that holds one member of its group."""
    return (v_lanes() & -group) + member


cdef inline int pixel_floats(Grouping grouping) noexcept nogil:
    return 1 if grouping >= PLAIN_IMAGE else LANES


cdef inline vec load_member(Grouping grouping, const float* pixel, int group, int member) noexcept nogil:
    if grouping >= PLAIN_IMAGE:  # `pixel` is in the member's plane
        return v_splat(pixel[0])
    if grouping == WHOLE_BLOCK:
        return v_splat(pixel[member])
    return v_load(pixel) if grouping == SINGLE else v_permute_halves(v_load(pixel), group_member(group, member))


cdef inline void begin_row(DepthwiseRow* row) noexcept nogil:
    cdef idx top = row.left.start * row.y.stride - row.y.before
    cdef Range taps = inside(top, row.y.dilation, row.y.kernel, row.y.size)
    row.rows = taps.stop - taps.start
    row.source = row.image + top * row.x.size * pixel_floats(row.grouping) + taps.start * row.row_step
    row.weights = row.filter + taps.start * row.x.kernel * row.group * LANES


cdef inline void next_row(DepthwiseRow* row) noexcept nogil:
    row.left.start += 1
    row.target += row.x.out * LANES
    if row.ending.residual:
        row.ending.residual += row.x.out * LANES


cdef inline void add_kernel_row(int width, int kernel, int stride, Grouping grouping, int member, bint at_edge,
                                const DepthwiseRow* row, idx left, vec* sums, const float* source,
                                const vec* w) noexcept nogil:
    """At an edge, up to kernel // 2 inputs on either side may be padding."""
    cdef int span = (width - 1) * stride + kernel, i, j, k
    cdef vec x
    source = at(source + member * row.y.size * row.x.size if grouping >= PLAIN_IMAGE else source)
    if grouping >= PLAIN_IMAGE:  # its rows are too short for the processor to see them coming
        for j in range(ceil_div(width * stride, LINE)):
            prefetch_l2(source + 2 * row.row_step + j * LINE)
    for j in range(span):
        if at_edge and ((j < kernel // 2 and left + j < 0) or (j >= span - kernel // 2 and left + j >= row.x.size)):
            continue
        x = load_member(grouping, source + j * pixel_floats(grouping), row.group, member)
        for k in range(kernel):
            i = (j - k) // stride
            if j >= k and (j - k) % stride == 0 and i < width:
                sums[i] = v_accumulate(x, w[k], sums[i])
                if grouping == PLAIN_PAIR:
                    sums[width + i] = v_accumulate(x, w[kernel + k], sums[width + i])


cdef inline void depthwise_tile(int width, int kernel, int stride, Grouping grouping, bint at_edge,
                                const DepthwiseRow* row, idx ox, const vec* held) noexcept nogil:
    """`width` outputs from `ox` on. `held` is NULL, or a whole 3x3 filter in registers."""
    cdef vec[2 * STEM_TILE] sums, w
    cdef int group = 1 if grouping == SINGLE else row.group, i, k, member
    cdef idx left = ox * stride - row.x.before, r
    cdef const float* source = row.source + left * pixel_floats(grouping)
    cdef const float* tap
    for i in range(width):
        sums[i] = row.ending.bias
        if grouping == PLAIN_PAIR:
            sums[width + i] = row.second_ending.bias
    if held:
        for i in range(3):
            add_kernel_row(width, 3, stride, SINGLE, 0, at_edge, row, left, sums, source + i * row.row_step,
                           held + 3 * i)
    else:
        for r in range(row.rows):
            for member in range(group):
                for k in range(kernel):
                    tap = row.weights + ((r * kernel + k) * group + member) * LANES
                    w[k] = v_load(tap)
                    if grouping == PLAIN_PAIR:
                        w[kernel + k] = v_load(tap + row.block_step)
                add_kernel_row(width, kernel, stride, grouping, member, at_edge, row, left, sums,
                               source + r * row.row_step, w)
    end_vectors(&row.ending, row.target, ox * LANES, sums, width)
    if grouping == PLAIN_PAIR:
        end_vectors(&row.second_ending, row.target + row.plane, ox * LANES, sums + width, width)


cdef inline void depthwise_tiles(int width, int kernel, int stride, Grouping grouping, const DepthwiseRow* row,
                                 const vec* held) noexcept nogil:
    cdef idx i, ox
    for i in range(ceil_div(row.x.out, width)):
        ox = min(i * width, row.x.out - width)  # the last tile overlaps the one before
        if ox * stride < row.x.before or (ox + width - 1) * stride + kernel - row.x.before > row.x.size:
            depthwise_tile(width, kernel, stride, grouping, True, row, ox, held)
        else:
            depthwise_tile(width, kernel, stride, grouping, False, row, ox, held)


cdef inline bint depthwise_rows_if(int kernel, int stride, Grouping grouping, const DepthwiseRow* first) noexcept nogil:
    if first.x.kernel != kernel or first.x.stride != stride or first.grouping != grouping:
        return False
    cdef DepthwiseRow row = first[0]  # a copy, which the stores cannot alias
    cdef bint holds = REGISTERS >= 32 and kernel == 3 and grouping == SINGLE and row.y.kernel == 3
    cdef vec[9] held
    cdef int k
    for k in range(9):
        held[k] = v_load(row.filter + k * LANES) if holds else v_splat(0)
    while row.left.start < row.left.stop:
        begin_row(&row)
        if row.x.out < WIDE_TILE:
            depthwise_tiles(NARROW_TILE, kernel, stride, grouping, &row, NULL)
        elif holds and row.rows == 3:
            depthwise_tiles(WIDE_TILE, kernel, stride, grouping, &row, held)
        else:
            depthwise_tiles(WIDE_TILE, kernel, stride, grouping, &row, NULL)
        next_row(&row)
    return True


cdef bint tiled_depthwise_rows(const DepthwiseRow* row) noexcept nogil:
    """False if there is no tile for this kernel width and stride."""
    return (depthwise_rows_if(3, 1, SINGLE, row) or depthwise_rows_if(3, 2, SINGLE, row)
            or depthwise_rows_if(5, 1, SINGLE, row) or depthwise_rows_if(5, 2, SINGLE, row)
            or depthwise_rows_if(7, 1, SINGLE, row) or depthwise_rows_if(7, 2, SINGLE, row)
            or depthwise_rows_if(3, 1, PART_OF_BLOCK, row) or depthwise_rows_if(3, 2, PART_OF_BLOCK, row)
            or depthwise_rows_if(3, 1, WHOLE_BLOCK, row) or depthwise_rows_if(3, 2, WHOLE_BLOCK, row))


cdef inline void any_depthwise_tiles(int width, Grouping grouping, const DepthwiseRow* row) noexcept nogil:
    cdef vec[WIDE_TILE] sums
    cdef vec w
    cdef Axis x = row.x
    cdef idx pixel_step = x.stride * LANES, tile, ox, r, k, ix
    cdef int group = 1 if grouping == SINGLE else row.group, i, member
    cdef const float* source
    for tile in range(ceil_div(x.out, width)):
        ox = min(tile * width, x.out - width)
        for i in range(width):
            sums[i] = row.ending.bias
        for k in range(x.kernel):
            ix = ox * x.stride + k * x.dilation - x.before
            for member in range(group):
                for r in range(row.rows):
                    w = v_load(row.weights + ((r * x.kernel + k) * group + member) * LANES)
                    source = row.source + r * row.row_step + ix * LANES
                    if ix >= 0 and ix + (width - 1) * x.stride < x.size:
                        for i in range(width):
                            sums[i] = v_fma(load_member(grouping, source + i * pixel_step, group, member), w, sums[i])
                        continue
                    for i in range(width):
                        if 0 <= ix + i * x.stride < x.size:
                            sums[i] = v_fma(load_member(grouping, source + i * pixel_step, group, member), w, sums[i])
        end_vectors(&row.ending, row.target, ox * LANES, sums, width)


cdef inline void any_depthwise_row_of(Grouping grouping, const DepthwiseRow* row) noexcept nogil:
    if row.x.out >= WIDE_TILE:
        any_depthwise_tiles(WIDE_TILE, grouping, row)
    else:
        any_depthwise_tiles(1, grouping, row)


cdef void any_depthwise_row(const DepthwiseRow* row) noexcept nogil:
    if row.grouping == SINGLE:
        any_depthwise_row_of(SINGLE, row)
    elif row.grouping == WHOLE_BLOCK:
        any_depthwise_row_of(WHOLE_BLOCK, row)
    else:
        any_depthwise_row_of(PART_OF_BLOCK, row)


cdef inline void start_rows(DepthwiseRow* row, Grouping grouping, const Filter* f, const Task* task, idx block,
                            idx pixel, Range rows, const float* source, float* target) noexcept nogil:
    row.image, row.filter, row.left = source, floats(task, f.weights) + block * block_floats(f), rows
    row.y, row.x, row.group, row.grouping, row.target = f.y, f.x, f.channels, grouping, target
    row.row_step = f.y.dilation * f.x.size * pixel_floats(grouping)
    row.ending = ending_of(&f.epilogue, task, block, pixel)


cdef void stem_rows(const Filter* f, const Task* task, const float* source, Range blocks, Range pixels,
                    Planes target) noexcept nogil:
    """Whole rows of a filter whose reading is PLAIN_ROWS."""
    cdef int width = STEM_TILE if REGISTERS >= 32 else 8
    cdef idx area = f.channels * f.y.size * f.x.size, line, block, oy, j
    cdef bint paired
    cdef DepthwiseRow row
    row.block_step, row.plane = block_floats(f), target.plane
    for line in range(pixels.start // f.x.out, pixels.stop // f.x.out):
        oy, block = line % f.y.out, blocks.start
        while block < blocks.stop:
            start_rows(&row, PLAIN_IMAGE, f, task, block, line * f.x.out, between(oy, oy + 1),
                       source + line // f.y.out * area, target.data + (block - blocks.start) * target.plane)
            begin_row(&row)
            paired = REGISTERS >= 32 and f.x.stride == 2 and block + 1 < blocks.stop  # stride 1 needs few loads anyway
            if paired:
                row.second_ending = ending_of(&f.epilogue, task, block + 1, line * f.x.out)
                depthwise_tiles(8, 3, 2, PLAIN_PAIR, &row, NULL)
            elif f.x.stride == 1:
                depthwise_tiles(width, 3, 1, PLAIN_IMAGE, &row, NULL)
            else:
                depthwise_tiles(width, 3, 2, PLAIN_IMAGE, &row, NULL)
            if needs_finish(&f.epilogue):
                for j in range(1 + paired):
                    finish(&f.epilogue, task, block + j, line * f.x.out, row.target + j * row.plane, f.x.out, LANES)
            block += 1 + paired
        target.data += f.x.out * LANES


cdef void depthwise_rows(const Filter* f, const Task* task, idx block, idx pixel, Range rows, const float* source,
                         float* target) noexcept nogil:
    """`rows` of one image and block. `source` is where the image's row 0 is, or would be; `target` is rows.start."""
    cdef DepthwiseRow row
    cdef Axis x = f.x
    cdef idx after = (x.out - 1) * x.stride + x.kernel - x.before - x.size
    cdef bint tiled = x.dilation == 1 and x.out >= NARROW_TILE and max(x.before, after) <= x.kernel // 2
    start_rows(&row, SINGLE if f.channels == 1 else WHOLE_BLOCK if f.channels == LANES else PART_OF_BLOCK, f, task,
               block, pixel, rows, source, target)
    if not (tiled and tiled_depthwise_rows(&row)):
        while row.left.start < row.left.stop:
            begin_row(&row)
            any_depthwise_row(&row)
            next_row(&row)
    if needs_finish(&f.epilogue):
        finish(&f.epilogue, task, block, pixel, target, (rows.stop - rows.start) * x.out, LANES)
