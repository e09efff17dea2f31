# Per-channel spatial work over bands of rows, with an optional dense convolution on either side.
#
# The producer fills `wide` with a few blocks of the rows that the band reads, the stage turns them into
# `narrow`, and the pointwise consumer reads that. So an inverted residual's large tensors never leave the cache.

cpdef enum Stage:
    DEPTHWISE
    RESAMPLE
    # A transposed convolution. The producer, or an earlier step, makes one block per tap, which the stage adds into
    # place. For a depthwise one the stage applies the weights itself.
    SPREAD

cdef struct Band:
    Stage stage
    Filter filter  # the stage's geometry, weights and epilogue; `blocks` counts all of its channel blocks
    Resampling resampling
    Filter producer, consumer  # absent if they have no weights
    Tensor source, target
    Tensor row_sums  # optional: the sum of each row that the stage makes, for a global pooling to finish
    idx images
    idx task_rows, task_blocks  # with a consumer, a task has every block
    idx pass_blocks             # blocks produced at a time

cdef struct BandScratch:  # offsets and plane sizes, in floats
    idx gathered, wide, wide_plane, carried, carried_plane, narrow, narrow_plane, uncoded, size


cdef inline idx produced_per_block(const Band* p) noexcept nogil:
    return p.filter.y.kernel * p.filter.x.kernel if p.stage == SPREAD else 1


cdef inline Range rows_read(const Band* p, Range rows) noexcept nogil:
    cdef const Axis* y = &p.filter.y
    cdef idx reach = (y.kernel - 1) * y.dilation, start, stop
    if p.stage == SPREAD:
        start = ceil_div(max(rows.start + y.before - reach, 0), y.stride)
        stop = ceil_div(max(rows.stop + y.before, 0), y.stride)
    else:
        start, stop = rows.start * y.stride - y.before, (rows.stop - 1) * y.stride - y.before + reach + 1
    start = min(max(start, 0), y.size)
    return between(start, max(min(stop, y.size), start))


cdef BandScratch band_scratch(const Band* p) noexcept nogil:
    cdef const Axis* y = &p.filter.y
    cdef idx width = p.filter.x.size, reach = (y.kernel - 1) * y.dilation, spread = produced_per_block(p)
    cdef idx rows = (p.task_rows - 1) * y.stride + reach + 1, shared = max(reach + 1 - y.stride, 0)
    cdef BandScratch s
    if p.stage == SPREAD:
        rows, shared = ceil_div(p.task_rows + reach, y.stride), ceil_div(reach, y.stride)
    rows = min(rows, y.size) if p.producer.weights else 0
    s.wide_plane = padded_plane(rows * width)
    s.carried_plane = min(shared, rows) * width * LANES if p.task_rows < y.out else 0
    s.narrow_plane = padded_plane(p.task_rows * p.filter.x.out) if p.consumer.weights else 0
    s.gathered = max(padded_plane(width + 1), sparse_floats())  # the start serves `resample_row` and `apply_filter`
    s.wide = s.gathered + (gathered_floats(&p.producer, rows * width, p.producer.channels) if rows else 0)
    s.narrow = s.wide + p.pass_blocks * spread * s.wide_plane
    if p.consumer.weights:  # it reads when the producer's part is free again
        s.narrow = max(s.narrow, s.gathered + gathered_floats(&p.consumer, p.task_rows * p.filter.x.out,
                                                              p.consumer.channels))
    s.uncoded = s.narrow + ceil_div(p.consumer.channels, LANES) * s.narrow_plane
    s.carried = s.uncoded + (s.narrow_plane if reads_codes(&p.consumer) else 0)
    s.size = s.carried + p.task_blocks * spread * s.carried_plane
    return s


cdef void spread_row(const Filter* f, const Task* task, idx block, idx oy, Planes taps, float* target) noexcept nogil:
    cdef Axis x = f.x, y = f.y
    cdef idx ky, kx, iy, i, offset, tap
    cdef Range columns
    cdef const float* source
    cdef float* out
    cdef vec bias = per_channel(task, f.epilogue.bias, block, 0), weight
    cdef bint tiles_exactly = (x.kernel == x.stride and y.kernel == y.stride and x.dilation == y.dilation == 1
                               and x.before == y.before == 0 and x.out == x.size * x.stride and oy < y.size * y.stride)
    if not tiles_exactly:
        fill_vectors(target, x.out, bias)
    for ky in range(y.kernel):
        iy = oy + y.before - ky * y.dilation
        if iy < 0 or iy % y.stride or iy // y.stride >= y.size:
            continue
        for kx in range(x.kernel):
            offset = kx * x.dilation - x.before
            columns = inside(offset, x.stride, x.size, x.out)
            tap = ky * x.kernel + kx
            source = taps.data + (0 if f.weights else tap * taps.plane) + iy // y.stride * x.size * LANES
            weight = per_channel(task, f.weights, block * y.kernel * x.kernel + tap, 1)
            for i in range(columns.start, columns.stop):
                out = target + (offset + i * x.stride) * LANES
                v_store(out, v_fma(v_load(source + i * LANES), weight, bias if tiles_exactly else v_load(out)))


cdef void run_stage(const Band* p, const Task* task, idx block, idx image, Range rows, Planes source,
                    float* target) noexcept nogil:
    cdef const Filter* f = &p.filter
    cdef idx width = f.x.out, pixel = (image * f.y.out + rows.start) * width, oy
    cdef float* row
    if p.stage == DEPTHWISE:
        depthwise_rows(f, task, block, pixel, rows, source.data, target)
    else:
        for oy in range(rows.start, rows.stop):
            row = target + (oy - rows.start) * width * LANES
            if p.stage == SPREAD:
                spread_row(f, task, block, oy, source, row)
            else:
                resample_row(&p.resampling, task, oy, source.data, f.x.size, row, width, <float*>task.scratch)
            end_row(&f.epilogue, task, block, pixel + (oy - rows.start) * width, row, width)
    if p.row_sums.slot:
        for oy in range(rows.start, rows.stop):
            v_store(locate(task, p.row_sums, block, image * f.y.out + oy).data,
                    sum_vectors(target + (oy - rows.start) * width * LANES, width, LANES))


cdef void band_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Band* p = <const Band*>parameters
    cdef const Filter* f = &p.filter
    cdef idx bands = ceil_div(f.y.out, p.task_rows), block_tasks = ceil_div(f.blocks, p.task_blocks)
    cdef idx band = task.index % bands, image = task.index // bands // block_tasks
    cdef Range share = piece(f.blocks, p.task_blocks, task.index // bands % block_tasks)
    cdef Range rows = piece(f.y.out, p.task_rows, band), read = rows_read(p, rows), fresh, blocks
    cdef Range pixels = between((image * f.y.out + rows.start) * f.x.out, (image * f.y.out + rows.stop) * f.x.out)
    cdef BandScratch s = band_scratch(p)
    cdef float* scratch = <float*>task.scratch
    cdef idx width = f.x.size, spread = produced_per_block(p), kept = 0, passed_on = 0, i, j, block
    cdef Planes source, target = locate(task, p.target, share.start, pixels.start)
    cdef float* wide
    cdef float* carried
    cdef Product product

    if p.consumer.weights:
        target = planes(scratch + s.narrow, s.narrow_plane)
    if p.producer.weights:
        # Rows that neighbouring bands share are carried over rather than made twice.
        if band > 0 and task.previous == task.index - 1:
            kept = max(rows_read(p, piece(f.y.out, p.task_rows, band - 1)).stop - read.start, 0)
        if band + 1 < bands:
            passed_on = max(read.stop - rows_read(p, piece(f.y.out, p.task_rows, band + 1)).start, 0)
        fresh = between((image * f.y.size + read.start + kept) * width, (image * f.y.size + read.stop) * width)
        read_source(&product, &p.producer, task, locate(task, p.source, 0, 0), 0, p.producer.channels, fresh,
                    scratch + s.gathered, bands == 1 and task.previous >= 0 and task.previous // block_tasks == image)

    for i in range(ceil_div(share.stop - share.start, p.pass_blocks)):
        blocks = piece(share.stop - share.start, p.pass_blocks, i)
        if p.producer.weights:
            apply_filter(&product, &p.producer, 0,
                         between((share.start + blocks.start) * spread, (share.start + blocks.stop) * spread),
                         fresh.stop - fresh.start, planes(scratch + s.wide + kept * width * LANES, s.wide_plane))
            for j in range((blocks.stop - blocks.start) * spread):
                wide = scratch + s.wide + j * s.wide_plane
                carried = scratch + s.carried + (blocks.start * spread + j) * s.carried_plane
                copy_vectors(wide, carried, kept * width, LANES)
                copy_vectors(carried, wide + (read.stop - read.start - passed_on) * width * LANES, passed_on * width,
                             LANES)
        for block in range(blocks.start, blocks.stop):
            if p.producer.weights:
                wide = scratch + s.wide + (block - blocks.start) * spread * s.wide_plane
                source = planes(wide - read.start * width * LANES, s.wide_plane)
            else:
                source = locate(task, p.source, (share.start + block) * (1 if f.weights else spread),
                                image * f.y.size * width)
            if p.consumer.weights and reads_codes(&p.consumer):
                run_stage(p, task, block, image, rows, source, scratch + s.uncoded)
                encode(block_of_codes(target, block), scratch + s.uncoded, pixels.stop - pixels.start,
                       &p.consumer.integers.source, NULL)
            else:
                run_stage(p, task, share.start + block, image, rows, source, target.data + block * target.plane)

    if p.consumer.weights:
        read_source(&product, &p.consumer, task, planes(target.data - pixels.start * LANES, target.plane), 0,
                    p.consumer.channels, pixels, scratch + s.gathered, False)
        apply_filter(&product, &p.consumer, 0, between(0, p.consumer.blocks), pixels.stop - pixels.start,
                     locate(task, p.target, 0, pixels.start))


def band(Band p):
    tasks = p.images * ceil_div(p.filter.y.out, p.task_rows) * ceil_div(p.filter.blocks, p.task_blocks)
    return step(band_task, &p, sizeof(p), tasks, band_scratch(&p).size)
