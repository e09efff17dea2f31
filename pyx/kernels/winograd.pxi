# Winograd convolution for square kernels at stride 1, and for undilated 3x3 ones at stride 2.
#
# A task takes a batch of tiles through the input transform, one product per point and the output transform,
# so that the intermediates stay in cache. A dilated convolution is a dense one on interleaved grids.

cdef struct Winograd:
    Filter filter
    Tensor source, target
    Tensor pooled     # optional: the maxima of 2x2 outputs. `target` may then be absent, if there is no residual.
    # Weights as [block][point][channel][LANES], then a vector per block that is nonzero if `has_integer_weights`.
    Slot transformed  # or none, to transform the filter's on the fly
    Packing packing   # with `transformed`, the filter has no weights: the rare direct sum packs its own
    int pairs
    Dot dot           # of `transformed`. With shorts, each point's weights are followed by their factors.
    idx images, groups
    idx task_tiles, task_blocks
    idx pass_blocks    # output blocks between two output transforms
    idx pass_channels  # on the fly: input channels transformed at a time, a multiple of LANES

cdef struct WinogradWeights:
    Packing packing
    int pairs, kernel, stride
    Dot dot

cdef struct Tile:
    idx image, y, x    # its first output
    idx rows, columns  # the outputs that lie inside the image
    idx source, target  # floats from the start of a plane to its first input and its first output
    bint interior       # whether it reads no padding
    # Masks of its outputs, with bit `row * MOST_POINTS + column`:
    uint64_t inaccurate  # those that failed the guard in the block just transformed
    uint64_t nan_free    # those inside the image whose windows hold no NaN; ALL_OUTPUTS until they have been scanned

cdef uint64_t ALL_OUTPUTS = <uint64_t>-1

cdef struct Batch:  # a task's scratch. Both sides are [point][block][tile][LANES].
    Tile* tiles
    idx count, plane
    Range whole_rows, whole_columns  # these ranges hold all the tiles that the image's edge does not cut
    int side  # points per axis. Loops over it stay loops, whose addresses fit the registers.
    float* inputs
    idx input_step
    float* sums
    idx sum_step
    float* weights
    float* outputs  # stands in for an absent target: one block, with the tiles side by side
    idx row_step    # of the target, or of `outputs`
    float* end


cdef inline idx tile_size(const Winograd* p) noexcept nogil:
    return tile_outputs(p.pairs, p.filter.y.kernel, p.filter.y.stride)


cdef inline idx tile_side(const Winograd* p) noexcept nogil:
    return tile_points(p.pairs, p.filter.y.stride)


cdef inline idx tiles_along(const Axis* axis, idx size) noexcept nogil:
    cdef idx stretch = size * axis.dilation
    return axis.out // stretch * axis.dilation + min(axis.out % stretch, axis.dilation)


cdef inline idx tile_count(const Winograd* p) noexcept nogil:
    return p.images * tiles_along(&p.filter.y, tile_size(p)) * tiles_along(&p.filter.x, tile_size(p))


cdef Batch batch_in(const Winograd* p, float* scratch) noexcept nogil:
    cdef Batch batch
    cdef idx side = tile_side(p), shortened = shortened_floats(p.filter.channels // LANES, p.task_tiles)
    batch.tiles, batch.count = <Tile*>scratch, p.task_tiles
    batch.whole_rows = batch.whole_columns = between(0, batch.count)
    batch.plane, batch.side = p.task_tiles * LANES, side
    batch.inputs = scratch + ceil_div(p.task_tiles * sizeof(Tile) // sizeof(float), LINE) * LINE
    batch.input_step = padded_plane(ceil_div(p.filter.channels, LANES) * p.task_tiles)
    batch.sums = batch.inputs + side * side * batch.input_step
    batch.sum_step = padded_plane(p.pass_blocks * p.task_tiles)
    batch.weights = batch.sums + side * side * batch.sum_step
    if p.transformed and p.pass_blocks == p.filter.blocks:
        # The inputs are read once, so each point's sums replace the inputs of the point before, which are in L1.
        batch.input_step = batch.sum_step = max(batch.input_step, batch.sum_step)
        batch.sums, batch.inputs = batch.inputs, batch.inputs + batch.input_step
        batch.weights = batch.inputs + side * side * batch.input_step
    batch.outputs = batch.weights + (max(2 * block_floats(&p.filter), shortened) if p.transformed
                                     else side * padded_plane(p.pass_blocks * p.pass_channels))
    batch.end, batch.row_step = batch.outputs, p.filter.y.dilation * p.filter.x.out * LANES
    if not p.target.slot:
        batch.row_step = padded_plane(p.task_tiles * tile_size(p))
        batch.end += tile_size(p) * batch.row_step
    return batch


cdef inline idx batch_floats(const Winograd* p) noexcept nogil:
    cdef float[1] origin
    return batch_in(p, origin).end - &origin[0]


cdef inline idx tile_extent(const Axis* axis, idx start, idx size) noexcept nogil:
    return min(size, axis.out - start if axis.dilation == 1 else ceil_div(axis.out - start, axis.dilation))


cdef inline bint reads_inside(const Axis* axis, idx start, idx side) noexcept nogil:
    return axis.before <= start * axis.stride < axis.size + axis.before - (side - 1) * axis.dilation


cdef void list_tiles(const Winograd* p, Tile* tiles, Range share) noexcept nogil:
    cdef Axis y = p.filter.y, x = p.filter.x
    cdef idx size = tile_size(p), side = tile_side(p), rows = tiles_along(&y, size), columns = tiles_along(&x, size)
    cdef idx row = share.start // columns, column = share.start % columns, i
    cdef Tile tile
    tile.image = tile.y = tile.rows = tile.inaccurate = 0
    tile.nan_free = ALL_OUTPUTS
    for i in range(share.stop - share.start):
        if i == 0 or column == 0:
            tile.image, tile.y = row // rows, row % rows // y.dilation * size * y.dilation + row % rows % y.dilation
            tile.rows = tile_extent(&y, tile.y, size)
        tile.x = column * size if x.dilation == 1 else column // x.dilation * size * x.dilation + column % x.dilation
        tile.columns = tile_extent(&x, tile.x, size)
        tile.source = ((tile.image * y.size + tile.y * y.stride - y.before) * x.size
                       + tile.x * x.stride - x.before) * LANES
        tile.target = ((tile.image * y.out + tile.y) * x.out + tile.x if p.target.slot else i * size) * LANES
        tile.interior = reads_inside(&y, tile.y, side) and reads_inside(&x, tile.x, side)
        tiles[i] = tile
        column += 1
        if column == columns:
            row, column = row + 1, 0


cdef inline int tile_rank(const Tile* tile, idx size) noexcept nogil:
    return (tile.rows == size) if tile.columns == size else 2 if tile.rows == size else 3


cdef void group_tiles(const Winograd* p, Batch* batch) noexcept nogil:
    """Sorts them: cut below, whole, cut at the side, cut in both ways. Only deep products repay that."""
    cdef idx size = tile_size(p), t, i
    cdef int rank
    cdef Tile tile
    batch.whole_rows = batch.whole_columns = between(0, batch.count)
    if p.filter.channels < 128:
        return
    batch.whole_rows = batch.whole_columns = between(0, 0)
    for t in range(batch.count):
        tile, i = batch.tiles[t], t
        rank = tile_rank(&tile, size)
        while i and tile_rank(&batch.tiles[i - 1], size) > rank:
            batch.tiles[i] = batch.tiles[i - 1]
            i -= 1
        batch.tiles[i] = tile
        batch.whole_rows.start += rank == 0
        batch.whole_columns.stop += rank <= 1
        batch.whole_rows.stop += rank <= 2


cdef inline Range tiles_at(const Batch* batch, int pairs, int row, int column) noexcept nogil:
    """Those that need this point. The point at infinity serves only a tile's last output."""
    cdef Range tiles = batch.whole_rows if row == 2 * pairs + 1 else between(0, batch.count)
    return between(tiles.start, batch.whole_columns.stop) if column == 2 * pairs + 1 else tiles


cdef inline int aim_at_point(Product* product, const Winograd* p, const Batch* batch, int row, int column,
                             idx first_block, idx blocks) noexcept nogil:
    """Sets the source, from `first_block` on, and the target. Returns the tiles to multiply; the others get zeros."""
    cdef Range tiles = tiles_at(batch, p.pairs, row, column)
    cdef idx k = row * batch.side + column, block
    cdef float* sums = batch.sums + k * batch.sum_step
    for block in range(blocks if tiles.stop - tiles.start < batch.count and not first_block else 0):
        fill_vectors(sums + block * batch.plane, tiles.start, v_splat(0))
        fill_vectors(sums + block * batch.plane + tiles.stop * LANES, batch.count - tiles.stop, v_splat(0))
    product.source = planes(batch.inputs + k * batch.input_step + first_block * batch.plane + tiles.start * LANES,
                            batch.plane)
    product.target = planes(sums + tiles.start * LANES, batch.plane)
    return tiles.stop - tiles.start


cdef inline vec transform_inputs(int pairs, int stride, const Filter* f, const Batch* batch, const float* source,
                                 idx plane, float* target) noexcept nogil:
    """One channel block of every tile. Returns the largest input magnitudes, which cost nothing if they are unused."""
    cdef int side = tile_points(pairs, stride), count = batch.side, i, j
    cdef vec[MOST_POINTS * MOST_POINTS] half
    cdef vec[MOST_POINTS] d
    cdef vec largest = v_splat(0)
    cdef idx row_step = f.y.dilation * f.x.size * LANES, column_step = f.x.dilation * LANES
    cdef idx point_step = batch.input_step, t
    cdef const float* row
    cdef const vec* column
    cdef float* point
    cdef const Tile* tile
    cdef Range rows, columns
    for t in range(batch.count):
        tile = &batch.tiles[t]
        row = source + tile.source
        if tile.interior:
            for i in range(count):
                prefetch_data(row + plane, side * LANES)
                for j in range(side):
                    d[j] = v_load(row + j * column_step)
                    largest = v_max_bits(largest, v_abs(d[j]))
                strided_input_transform(pairs, stride, <float*>&half[i], side * LANES, d)
                row += row_step
        else:
            rows = inside(tile.y * stride - f.y.before, f.y.dilation, side, f.y.size)
            columns = inside(tile.x * stride - f.x.before, f.x.dilation, side, f.x.size)
            for i in range(count):
                prefetch_data(row + plane, side * LANES)
                for j in range(side):
                    d[j] = v_splat(0)
                    if rows.start <= i < rows.stop and columns.start <= j < columns.stop:
                        d[j] = v_load(row + j * column_step)
                        largest = v_max_bits(largest, v_abs(d[j]))
                strided_input_transform(pairs, stride, <float*>&half[i], side * LANES, d)
                row += row_step
        point, column = target + t * LANES, half
        for j in range(count):
            point, column = <float*>in_register(<vec*>point), in_register(column)
            strided_input_transform(pairs, stride, point, side * point_step, column)
            point += point_step
            column += side
    return largest


cdef void transform_batch(const Winograd* p, const Batch* batch, Planes source) noexcept nogil:
    cdef idx block
    cdef const float* plane
    cdef float* target
    for block in range(ceil_div(p.filter.channels, LANES)):
        plane, target = source.data + block * source.plane, batch.inputs + block * batch.plane
        if p.filter.y.stride == 2:
            transform_inputs(1, 2, &p.filter, batch, plane, source.plane, target)
        elif p.pairs == 3:
            transform_inputs(3, 1, &p.filter, batch, plane, source.plane, target)
        elif p.pairs == 2:
            transform_inputs(2, 1, &p.filter, batch, plane, source.plane, target)
        else:
            transform_inputs(1, 1, &p.filter, batch, plane, source.plane, target)


cdef inline void transform_outputs(int pairs, int kernel, int stride, const Winograd* p, const Batch* batch,
                                   const float* sums, const Ending* shared, float* target) noexcept nogil:
    """One channel block of every tile, with the in-register part of its epilogue."""
    cdef int side = tile_points(pairs, stride), size = tile_outputs(pairs, kernel, stride), count = batch.side, i, j
    cdef vec[MOST_POINTS * MOST_POINTS] half
    cdef vec[MOST_POINTS] outputs
    cdef vec smallest, largest, threshold
    cdef Ending ending = shared[0]
    cdef idx row_step = batch.row_step, column_step = p.filter.x.dilation * LANES
    cdef idx point_step = batch.sum_step, plane = p.target.plane, t, offset, columns
    for t in range(batch.count):
        for j in range(count):
            strided_output_transform(pairs, kernel, stride, outputs, sums + t * LANES + j * point_step,
                                     side * point_step)
            for i in range(size):
                half[i * side + j] = outputs[i]
        smallest, largest = v_splat(INFINITY), v_splat(0)
        offset, columns = batch.tiles[t].target, batch.tiles[t].columns
        for i in range(batch.tiles[t].rows):
            strided_output_transform(pairs, kernel, stride, outputs, <float*>&half[i * side], LANES)
            prefetch_data(target + plane + offset, size * LANES)
            if ending.residual:
                prefetch_data(ending.residual + plane + offset, size * LANES)
            for j in range(size):
                if j == columns:
                    break
                smallest, largest = v_min(smallest, v_abs(outputs[j])), v_max_bits(largest, v_abs(outputs[j]))
                end_vector(&ending, target, offset + j * column_step, outputs[j] + ending.bias)
            offset += row_step
        threshold, batch.tiles[t].inaccurate = compute_threshold(largest), 0
        if exceeds_threshold(smallest, threshold):  # the usual case: one lane does in every pixel
            continue
        if v_any_nan(threshold - threshold):
            batch.tiles[t].inaccurate = ALL_OUTPUTS
            continue
        for i in range(batch.tiles[t].rows):
            strided_output_transform(pairs, kernel, stride, outputs, <float*>&half[i * side], LANES)
            for j in range(size):
                if j < columns and not exceeds_threshold(v_abs(outputs[j]), threshold):
                    batch.tiles[t].inaccurate |= <uint64_t>1 << (i * MOST_POINTS + j)


cdef void transform_block(const Winograd* p, const Batch* batch, const float* sums, const Ending* ending,
                          float* target) noexcept nogil:
    if p.filter.y.stride == 2:
        transform_outputs(1, 3, 2, p, batch, sums, ending, target)
    elif p.filter.y.kernel == 7:
        transform_outputs(3, 7, 1, p, batch, sums, ending, target)
    elif p.filter.y.kernel == 5:
        transform_outputs(3, 5, 1, p, batch, sums, ending, target)
    elif p.pairs == 3:
        transform_outputs(3, 3, 1, p, batch, sums, ending, target)
    elif p.pairs == 2:
        transform_outputs(2, 3, 1, p, batch, sums, ending, target)
    else:
        transform_outputs(1, 3, 1, p, batch, sums, ending, target)


cdef void pool_tiles(const Winograd* p, const Batch* batch, const float* source, float* pooled) noexcept nogil:
    cdef idx height = p.filter.y.out // 2, width = p.filter.x.out // 2, row_step = batch.row_step, t, i, j
    cdef const float* window
    cdef float* target
    cdef Tile tile
    for t in range(batch.count):
        tile = batch.tiles[t]
        for i in range(tile.rows // 2):
            target = pooled + ((tile.image * height + tile.y // 2 + i) * width + tile.x // 2) * LANES
            prefetch_l2(target + p.pooled.plane)
            for j in range(tile.columns // 2):
                window = source + tile.target + 2 * (i * row_step + j * LANES)
                v_store(target + j * LANES, max_or_nan(max_or_nan(v_load(window), v_load(window + LANES)),
                                                       max_or_nan(v_load(window + row_step),
                                                                  v_load(window + row_step + LANES))))


cdef inline idx point_floats(Dot dot, idx channels) noexcept nogil:
    """Of one block's transformed weights, for one point."""
    return (channels if dot == FLOATS else short_words(channels) + 1) * LANES


cdef inline OutputPixel get_tile_pixel(const Filter* f, const Batch* batch, const Tile* tile, int bit) noexcept nogil:
    cdef idx row = bit // MOST_POINTS, column = bit % MOST_POINTS
    return OutputPixel(tile.image, tile.y + row * f.y.dilation, tile.x + column * f.x.dilation,
                       tile.target + row * batch.row_step + column * f.x.dilation * LANES)


cdef void scan_for_nan(const Filter* f, const Batch* batch, Planes source, Tile* tile) noexcept nogil:
    cdef OutputPixel pixel
    cdef int row, bit
    tile.nan_free = 0
    for row in range(tile.rows):
        for bit in range(row * MOST_POINTS, row * MOST_POINTS + tile.columns):
            pixel = get_tile_pixel(f, batch, tile, bit)
            tile.nan_free |= <uint64_t>(not window_has_nan(f, source, &pixel)) << bit


cdef void recompute_inaccurate(const Winograd* p, const Task* task, const Batch* batch, idx block,
                               const Ending* ending, float* target) noexcept nogil:
    """Overwrite the outputs of `block` that failed the guard, or all of them if its weights are small integers."""
    cdef const Filter* f = &p.filter
    cdef idx side = weight_points(p.pairs, f.y.stride), t
    cdef idx flags_offset = p.groups * f.blocks * side * side * point_floats(p.dot, f.channels)
    cdef bint must_be_exact
    cdef uint64_t pending
    cdef Tile* tile
    cdef DirectQueue queue
    queue.filter, queue.ending, queue.target, queue.count = f, ending, target, 0
    queue.source = locate(task, p.source, block // f.blocks * ceil_div(f.channels, LANES), 0)
    if p.transformed:
        queue.weights, must_be_exact = NULL, floats(task, p.transformed)[flags_offset + block * LANES] != 0
    else:
        queue.weights = floats(task, f.weights) + block * block_floats(f)
        must_be_exact = has_integer_weights(queue.weights, block_floats(f) // LANES)
    for t in range(batch.count):
        tile = &batch.tiles[t]
        pending = ALL_OUTPUTS if must_be_exact else tile.inaccurate
        if pending and tile.nan_free == ALL_OUTPUTS:
            scan_for_nan(f, batch, queue.source, tile)
        pending &= tile.nan_free
        if pending and not queue.weights:
            pack_block(&p.packing, task, block, batch.weights, batch.weights + block_floats(f))
            queue.weights = batch.weights
        while pending:
            enqueue_pixel(&queue, get_tile_pixel(f, batch, tile, lowest_bit(pending)))
            pending &= pending - 1
    if queue.count:
        flush_queue(&queue)


cdef void write_block(const Winograd* p, const Task* task, const Batch* batch, const float* sums,
                      idx block) noexcept nogil:
    cdef const Filter* f = &p.filter
    cdef Ending ending = ending_of(&f.epilogue, task, block, 0)
    cdef float* target = locate(task, p.target, block, 0).data if p.target.slot else batch.outputs
    cdef idx row_step = batch.row_step, column_step = f.x.dilation * LANES
    cdef idx unfinished = 0, t, i, offset
    cdef const Tile* tile
    transform_block(p, batch, sums, &ending, target)
    recompute_inaccurate(p, task, batch, block, &ending, target)
    for t in range(batch.count if needs_finish(&f.epilogue) else 0):
        tile = &batch.tiles[t]
        # Tiles side by side are finished together, as whole rows.
        if (f.x.dilation == 1 and t + 1 < batch.count and tile[1].x
                and tile[1].target == tile.target + tile.columns * LANES):
            unfinished += tile.columns
            continue
        for i in range(tile.rows):
            offset = tile.target - unfinished * LANES + i * row_step
            finish(&f.epilogue, task, block, offset // LANES, target + offset, unfinished + tile.columns, column_step)
        unfinished = 0
    if p.pooled.slot:
        pool_tiles(p, batch, target, locate(task, p.pooled, block, 0).data)


cdef void transform_weights(int pairs, idx kernel, idx stride, int row, float* target, idx point_step,
                            const float* weights, idx channels, Range share) noexcept nogil:
    if stride == 2:
        transform_weight_row(1, 3, 2, row, target, point_step, weights, channels, share)
    elif kernel == 7:
        transform_weight_row(3, 7, 1, row, target, point_step, weights, channels, share)
    elif kernel == 5:
        transform_weight_row(3, 5, 1, row, target, point_step, weights, channels, share)
    elif pairs == 3:
        transform_weight_row(3, 3, 1, row, target, point_step, weights, channels, share)
    elif pairs == 2:
        transform_weight_row(2, 3, 1, row, target, point_step, weights, channels, share)
    else:
        transform_weight_row(1, 3, 1, row, target, point_step, weights, channels, share)


cdef void multiply_transformed(const Winograd* p, const Task* task, const Batch* batch, Range blocks) noexcept nogil:
    cdef int distinct = weight_points(p.pairs, p.filter.y.stride), row, column, tiles
    cdef idx points = distinct * distinct, depth = point_floats(p.dot, p.filter.channels), own
    cdef idx count = blocks.stop - blocks.start
    cdef Product product
    cdef const float* weights = floats(task, p.transformed) + blocks.start * points * depth
    product.weight_step, product.epilogue, product.resume = points * depth, NULL, False
    for row in range(batch.side):
        for column in range(batch.side):
            own = weight_point(p.pairs, row) * distinct + weight_point(p.pairs, column)
            set_depth(&product, p.filter.channels, 1)
            tiles = aim_at_point(&product, p, batch, row, column, 0, count)
            product.weights = weights + own * depth
            product.next_weights = weights + (own + 1 if own + 1 < points else count * points) * depth
            if p.dot != FLOATS and tiles:
                product.dot, product.factors = p.dot, planes(<float*>product.weights + depth - LANES, points * depth)
                shorten_source(&product, tiles, batch.weights, False)
            if p.filter.halves:
                multiply_pairs(&product, tiles, p.filter.halves)
            else:
                multiply(&product, tiles, count)


cdef void multiply_on_the_fly(const Winograd* p, const Task* task, const Batch* batch, Range blocks) noexcept nogil:
    cdef const Filter* f = &p.filter
    cdef int side = batch.side, row, column, tiles
    cdef idx taps = f.y.kernel * f.x.kernel, block_step = block_floats(f)
    cdef idx count = blocks.stop - blocks.start, point_step = padded_plane(p.pass_blocks * p.pass_channels)
    cdef idx passes = ceil_div(f.channels, p.pass_channels), i, j, k
    cdef idx stretch = ceil_div(p.pass_channels * taps * LANES, side * side * LINE) * LINE
    cdef const float* weights = floats(task, f.weights) + blocks.start * block_step
    cdef const float* ahead
    cdef Range channels
    cdef Product product
    product.weight_step, product.epilogue = p.pass_channels * LANES, NULL
    for i in range(passes):
        channels = piece(f.channels, p.pass_channels, i)
        set_depth(&product, channels.stop - channels.start, 1)
        product.resume = i > 0
        ahead = weights + (channels.stop * taps * LANES if i + 1 < passes else count * block_step)
        for row in range(side):
            if row == weight_point(p.pairs, row):  # or else it shares the weights of the row before
                for j in range(count):
                    transform_weights(p.pairs, f.y.kernel, f.y.stride, row, batch.weights + j * product.weight_step,
                                      point_step, weights + j * block_step, f.channels, channels)
            for column in range(side):
                k = row * side + column
                for j in range(count):
                    prefetch_floats(ahead + j * block_step + k * stretch, stretch)
                product.weights = product.next_weights = batch.weights + weight_point(p.pairs, column) * point_step
                tiles = aim_at_point(&product, p, batch, row, column, channels.start // LANES, count)
                multiply(&product, tiles, count)


cdef void winograd_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Winograd* p = <const Winograd*>parameters
    cdef const Filter* f = &p.filter
    cdef idx block_tasks = ceil_div(f.blocks, p.task_blocks), reading = task.index // block_tasks
    cdef idx group = reading % p.groups, i, block
    cdef Range tiles = piece(tile_count(p), p.task_tiles, reading // p.groups)
    cdef Range share = piece(f.blocks, p.task_blocks, task.index % block_tasks), blocks
    cdef idx first = group * f.blocks + share.start
    cdef Batch batch = batch_in(p, <float*>task.scratch)
    batch.count = tiles.stop - tiles.start
    list_tiles(p, batch.tiles, tiles)
    group_tiles(p, &batch)
    if task.previous < 0 or task.previous // block_tasks != reading:
        transform_batch(p, &batch, locate(task, p.source, group * ceil_div(f.channels, LANES), 0))
    for i in range(ceil_div(share.stop - share.start, p.pass_blocks)):
        blocks = piece(share.stop - share.start, p.pass_blocks, i)
        blocks = between(first + blocks.start, first + blocks.stop)
        if p.transformed:
            multiply_transformed(p, task, &batch, blocks)
        else:
            multiply_on_the_fly(p, task, &batch, blocks)
        for block in range(blocks.start, blocks.stop):
            write_block(p, task, &batch, batch.sums + (block - blocks.start) * batch.plane, block)


def winograd(Winograd p):
    tasks = ceil_div(tile_count(&p), p.task_tiles) * p.groups * ceil_div(p.filter.blocks, p.task_blocks)
    return step(winograd_task, &p, sizeof(p), tasks, batch_floats(&p))


cdef void winograd_weights_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const WinogradWeights* p = <const WinogradWeights*>parameters
    cdef int side = weight_points(p.pairs, p.stride), row, column
    cdef idx channels = p.packing.channels, depth = channels * LANES, point_step = point_floats(p.dot, channels)
    cdef float* packed = <float*>task.scratch
    cdef float* spare = packed + p.packing.taps * depth
    cdef float* target = floats(task, p.packing.target) + task.index * side * side * point_step
    cdef float* flags = floats(task, p.packing.target) + packed_blocks(&p.packing) * side * side * point_step
    pack_block(&p.packing, task, task.index, packed, spare)
    v_store(flags + task.index * LANES, v_splat(has_integer_weights(packed, channels * p.packing.taps)))
    for row in range(side):
        transform_weights(p.pairs, p.kernel, p.stride, row, target if p.dot == FLOATS else spare, depth, packed,
                          channels, between(0, channels))
        if p.packing.interleaved:
            interleave_rows(target, side * channels)
        elif p.dot != FLOATS:
            for column in range(side):
                shorten_weights(target + column * point_step, target + (column + 1) * point_step - LANES,
                                spare + column * depth, channels)
        target += side * point_step


def winograd_weights(dict fields):
    cdef WinogradWeights p = fields | {"packing": fields}
    tasks = p.packing.groups * ceil_div(p.packing.filters, LANES)
    return step(winograd_weights_task, &p, sizeof(p), tasks, 2 * p.packing.channels * p.packing.taps * LANES)
