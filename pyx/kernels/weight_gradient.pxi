# Gradients of convolution weights.
#
# The sum over pixels is cut into shards that the shape alone decides. Each shard leaves its part in the packed
# weight layout, and `unpack` adds the parts in order. A lone shard's tasks unpack their own shares, from scratch.
# In the products, the output's gradient plays the weights' role, which its layout already suits, and the input's
# lanes are the rows.

cdef struct WeightGradient:
    Filter filter
    Tensor source, gradient
    Slot parts   # [shard][packed weights], if there are several shards
    Slot target  # or else the plain weights
    idx filters  # per group
    int pairs    # Winograd only
    idx images, groups, shards
    idx pass_size  # the pixels, tiles or rows that are taken at a time
    idx task_channels, task_blocks
    idx panel_channels, panel_blocks  # Winograd only: the weights whose totals are finished together, in cache

cdef struct GradientShare:
    idx shard, group
    Range channels, blocks  # within the group
    Planes target           # their packed weights
    float* scratch

cdef struct Unpacking:
    Slot parts, target
    idx shards, groups, filters, channels, taps

cdef enum:
    TAPS_AT_ONCE = 9
    MAX_TASK_BLOCKS = 32  # Winograd only: of input channels, and of filters


cdef inline idx gradient_tasks(const WeightGradient* p) noexcept nogil:
    return (p.shards * p.groups * ceil_div(p.filter.channels, p.task_channels)
            * ceil_div(p.filter.blocks, p.task_blocks))


cdef inline idx own_plane(const WeightGradient* p) noexcept nogil:
    return padded_plane(p.task_channels * p.filter.y.kernel * p.filter.x.kernel)


cdef inline idx own_floats(const WeightGradient* p) noexcept nogil:
    return p.task_blocks * own_plane(p) if p.shards == 1 else 0


cdef GradientShare gradient_share(const WeightGradient* p, const Task* task) noexcept nogil:
    cdef const Filter* f = &p.filter
    cdef idx block_tasks = ceil_div(f.blocks, p.task_blocks), channel_tasks = ceil_div(f.channels, p.task_channels)
    cdef idx part = task.index // block_tasks // channel_tasks
    cdef GradientShare share
    share.shard, share.group = part // p.groups, part % p.groups
    share.blocks = piece(f.blocks, p.task_blocks, task.index % block_tasks)
    share.channels = piece(f.channels, p.task_channels, task.index // block_tasks % channel_tasks)
    share.scratch = <float*>task.scratch + own_floats(p)
    share.target = planes(<float*>task.scratch, own_plane(p))
    if p.shards > 1:
        share.target = planes(floats(task, p.parts) + (part * f.blocks + share.blocks.start) * block_floats(f)
                              + share.channels.start * f.y.kernel * f.x.kernel * LANES, block_floats(f))
    return share


cdef void end_share(const WeightGradient* p, const Task* task, const GradientShare* share) noexcept nogil:
    cdef const Filter* f = &p.filter
    cdef Unpacking u = Unpacking(0, p.target, 1, p.groups, p.filters, f.channels, f.y.kernel * f.x.kernel)
    cdef idx block
    if p.shards == 1:
        for block in range(share.blocks.start, share.blocks.stop):
            unpack_block(&u, task, share.group, block, share.channels,
                         share.target.data + (block - share.blocks.start) * share.target.plane, share.scratch)
        end_streaming()


cdef tuple gradient_step(Kernel kernel, const WeightGradient* p, idx scratch):
    return step(kernel, p, sizeof(WeightGradient), gradient_tasks(p), own_floats(p) + max(scratch, 2 * own_plane(p)))


cdef inline Range shard_of(idx total, idx shards, idx shard) noexcept nogil:
    return between(total * shard // shards, total * (shard + 1) // shards)


cdef void add_outer_products(Planes inputs, idx channels, idx taps, Planes gradients, idx blocks, idx count,
                             Planes target, bint resume, const float* next_inputs,
                             const float* next_gradients) noexcept nogil:
    """target[block][channel block][tap][channel] += inputs[channel block][tap] times gradients, over `count` pixels.

    The last two arguments are where the next call will start, to prefetch.
    """
    cdef Product product
    cdef Strip strip
    cdef idx runs = ceil_div(channels, LANES) * taps, block = 0, run, rounds
    cdef int columns, most, rows, pieces
    product.tail, product.epilogue, product.resume = count, NULL, resume
    product.source, product.target = inputs, target
    product.weights, product.weight_step, product.next_weights = gradients.data, gradients.plane, next_gradients
    while block < blocks:
        columns = strip_width(FLOATS, blocks - block, MANY_PIXELS if ROWS_4 else LANES)
        most = most_rows(FLOATS, columns)
        begin_strip(&strip, &product, block, True)
        rounds = max(runs // columns, 1)
        strip.ahead_step = min(ceil_div(4 * sizeof(vec), rounds * ceil_div(LANES, most)), 128)
        for run in range(runs):
            if run % rounds == 0:  # each block of the next strip is prefetched in its turn
                strip.ahead = (weights_after(&product, block + columns, blocks)
                               + min(run // rounds, columns - 1) * gradients.plane * sizeof(float))
            strip.source = inputs.data + run * inputs.plane
            strip.next_source = strip.source + inputs.plane if run + 1 < runs else next_inputs
            rows = min(channels - run // taps * LANES, <idx>LANES)
            pieces = (rows - 1) // most + 1
            outer_tiles(Tiles(rows // pieces + 1, columns, rows % pieces, &product, &strip))
            outer_tiles(Tiles(rows // pieces, columns, pieces - rows % pieces, &product, &strip))
        block += columns


cdef void direct_gradient_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const WeightGradient* p = <const WeightGradient*>parameters
    cdef const Filter* f = &p.filter
    cdef GradientShare share = gradient_share(p, task)
    cdef Range all_pixels = shard_of(p.images * f.y.out * f.x.out, p.shards, share.shard), pixels
    cdef idx taps = f.y.kernel * f.x.kernel, channels = share.channels.stop - share.channels.start, i
    cdef idx blocks = share.blocks.stop - share.blocks.start
    cdef Planes gradients
    cdef Product reader
    for i in range(ceil_div(all_pixels.stop - all_pixels.start, p.pass_size)):
        pixels = between(all_pixels.start + i * p.pass_size, min(all_pixels.start + (i + 1) * p.pass_size,
                                                                 all_pixels.stop))
        read_source(&reader, f, task, locate(task, p.source, 0, 0),
                    share.group * ceil_div(f.channels, LANES) + share.channels.start // LANES, channels, pixels,
                    share.scratch, False)
        gradients = locate(task, p.gradient, share.group * f.blocks + share.blocks.start, pixels.start)
        add_outer_products(reader.source, channels, taps, gradients, blocks, pixels.stop - pixels.start, share.target,
                           i > 0, reader.source.data + p.pass_size * LANES, gradients.data + p.pass_size * LANES)
    end_share(p, task, &share)


cdef void stem_gradient_task(const void* parameters, const Task* task) noexcept nogil:
    """For a planar source, whose staged rows are turned already. A pass stays within one output row."""
    cdef const WeightGradient* p = <const WeightGradient*>parameters
    cdef const Filter* f = &p.filter
    cdef GradientShare share = gradient_share(p, task)
    cdef Range pixels = shard_of(p.images * f.y.out, p.shards, share.shard)
    cdef idx rows = f.channels * f.y.kernel * f.x.kernel, count, row, i
    cdef idx* offsets = <idx*>share.scratch
    cdef float* staged = share.scratch + offset_floats(f)
    cdef Product product
    pixels = between(pixels.start * f.x.out, pixels.stop * f.x.out)
    product.source = planes(staged + staged_floats(f, p.pass_size), padded_plane(rows))
    product.target, product.epilogue, product.resume = share.target, NULL, False
    product.weight_step = p.gradient.plane
    while pixels.start < pixels.stop:
        count = min(p.pass_size, f.x.out - pixels.start % f.x.out)
        stage_planar(f, floats(task, p.source.slot), between(pixels.start, pixels.start + count), offsets,
                     planes(staged, 0))
        for row in range(rows):
            for i in range(ceil_div(count, LANES)):
                v_store(product.source.data + i * product.source.plane + row * LANES,
                        v_load(staged + offsets[row] + i * LANES))
        set_depth(&product, count, 1)
        product.weights = locate(task, p.gradient, share.blocks.start, pixels.start).data
        product.next_weights = product.weights + count * LANES
        multiply(&product, rows, share.blocks.stop - share.blocks.start)
        product.resume = True
        pixels.start += count
    end_share(p, task, &share)


def stem_gradient(WeightGradient p):
    cdef const Filter* f = &p.filter
    turned = ceil_div(p.pass_size, LANES) * padded_plane(f.channels * f.y.kernel * f.x.kernel)
    scratch = offset_floats(f) + staged_floats(f, p.pass_size) + turned
    return gradient_step(stem_gradient_task, &p, scratch)


def direct_gradient(WeightGradient p):
    scratch = gathered_floats(&p.filter, p.pass_size, p.task_channels)
    return gradient_step(direct_gradient_task, &p, scratch)


# With Winograd, a tile of the gradient is the kernel and the weights are the outputs, so the transforms swap roles.

cdef inline Winograd tiles_for_gradient(const WeightGradient* p, idx channels) noexcept nogil:
    cdef Winograd w
    w.filter, w.source, w.target, w.pairs, w.images, w.groups = p.filter, p.source, p.gradient, p.pairs, p.images, 1
    w.filter.channels, w.task_tiles, w.transformed, w.pass_channels = channels, p.pass_size, 0, 0
    w.task_blocks = w.pass_blocks = p.panel_blocks
    return w


cdef inline void gradient_transform(int pairs, int size, int stride, float* target, idx target_step,
                                    const vec* g) noexcept nogil:
    cdef int k
    weight_transform(pairs, size, target, target_step, g)
    for k in range(2 * pairs + 2, tile_points(pairs, stride)):
        v_store(target + k * target_step, g[k - 2 * pairs - 2])


cdef inline void total_transform(int pairs, int size, int stride, vec* taps, const float* source,
                                 idx source_step) noexcept nogil:
    output_transform(pairs, size, taps, source, source_step)
    if stride == 2:
        taps[2] = taps[1]
        taps[1] = v_load(source + (2 * pairs + 2) * source_step)


cdef inline vec transform_gradients(int pairs, int size, int stride, const Filter* f, const Batch* batch,
                                    const float* source, float* target) noexcept nogil:
    """One block of every tile. Returns the largest magnitudes in `source`."""
    cdef vec largest = v_splat(0)
    cdef int side = tile_points(pairs, stride), i, j
    cdef vec[MOST_POINTS * MOST_POINTS] half
    cdef vec[MOST_POINTS] g
    cdef Axis y = f.y, x = f.x
    cdef idx t, rows, columns, point_step = batch.sum_step
    cdef const float* tile
    for t in range(batch.count):
        rows, columns, tile = batch.tiles[t].rows, batch.tiles[t].columns, source + batch.tiles[t].target
        for i in range(size):
            for j in range(size):
                g[j] = v_splat(0)
                if i < rows and j < columns:
                    g[j] = v_load(tile + (i * y.dilation * x.out + j * x.dilation) * LANES)
                    largest = v_max_bits(largest, v_abs(g[j]))
            gradient_transform(pairs, size, stride, <float*>&half[i], size * LANES, g)
        for j in range(batch.side):
            gradient_transform(pairs, size, stride, target + t * LANES + j * point_step, side * point_step,
                               &half[j * size])
    return largest


cdef inline void transform_totals(int pairs, int size, int stride, const float* totals, idx point_step, float* target,
                                  idx tap_step) noexcept nogil:
    cdef int side = weight_points(pairs, stride), kernel = side + 1 - size, i, j
    cdef vec[MOST_POINTS * MOST_POINTS] half
    cdef vec[MOST_POINTS] outputs
    for j in range(side):
        total_transform(pairs, size, stride, outputs, totals + j * point_step, side * point_step)
        for i in range(kernel):
            half[i * side + j] = outputs[i]
    for i in range(kernel):
        total_transform(pairs, size, stride, outputs, <float*>&half[i * side], LANES)
        for j in range(kernel):
            v_store(target + (i * kernel + j) * tap_step, outputs[j])


cdef inline idx panel_step(const WeightGradient* p) noexcept nogil:
    """A panel's totals are [point][block][channel][LANES]. This is from one point to the next."""
    return padded_plane(p.panel_blocks * p.panel_channels)


cdef inline idx panel_floats(const WeightGradient* p) noexcept nogil:
    cdef idx side = weight_points(p.pairs, p.filter.y.stride)
    return side * side * panel_step(p)


cdef void add_point_products(const WeightGradient* p, const Batch* batch, Range channels, idx blocks, float* totals,
                             bint resume) noexcept nogil:
    cdef idx count = channels.stop - channels.start
    cdef const float* inputs = batch.inputs + channels.start // LANES * batch.plane
    cdef int side = batch.side, k, down, across
    cdef Range needed
    for k in range(side * side):
        down, across = weight_point(p.pairs, k // side), weight_point(p.pairs, k % side)
        needed = tiles_at(batch, p.pairs, k // side, k % side)
        add_outer_products(planes(<float*>inputs + k * batch.input_step + needed.start * LANES, batch.plane), count, 1,
                           planes(batch.sums + k * batch.sum_step + needed.start * LANES, batch.plane), blocks,
                           needed.stop - needed.start,
                           planes(totals + (down * weight_points(p.pairs, p.filter.y.stride) + across) * panel_step(p),
                                  count * LANES), resume or k != down * side + across,
                           inputs + (k + 1) * batch.input_step, batch.sums + (k + 1) * batch.sum_step)


cdef bint is_gradient_accurate(const float* totals, idx channel_count, idx filter_count, idx tap_count,
                               vec largest_input, vec largest_gradient) noexcept nogil:
    """The guard of winograd_guard.pxi, for the [tap][channel][LANES] totals of one channel block and filter block.

    Their rounding error is relative to the product of the largest input and gradient, even if no window holds both.
    """
    cdef vec headroom = v_splat(1 << 12)  # values that could overflow in a transform overflow here, and fail
    cdef vec inputs = max_across_lanes(v_keep_first(channel_count, largest_input, v_splat(0))) * headroom
    cdef vec gradients = v_keep_first(filter_count, largest_gradient, v_splat(0)) * headroom
    cdef vec threshold = compute_threshold(v_abs(inputs * gradients) / (headroom * headroom))
    cdef idx tap, channel
    for tap in range(tap_count):
        for channel in range(channel_count):
            if exceeds_threshold(v_abs(v_load_part(totals + (tap * channel_count + channel) * LANES, filter_count)),
                                 threshold):
                break
        else:
            return False
    return True


cdef void recompute_gradient(const Winograd* w, Tile* tiles, Range shard, const float* source, const float* gradient,
                             idx channel_count, float* totals) noexcept nogil:
    """Overwrite those totals with direct sums over the tiles of `shard`. `tiles` is scratch."""
    cdef const Filter* f = &w.filter
    cdef idx tap_count = f.y.kernel * f.x.kernel, count, tap, t, i, j
    cdef vec[LANES] sums
    cdef float[LANES] padding
    cdef const float* inputs
    cdef float* total
    cdef OutputPixel pixel
    cdef vec dy
    cdef int channel
    v_store(padding, v_splat(0))
    fill_vectors(totals, tap_count * channel_count, v_splat(0))
    while shard.start < shard.stop:
        count = min(w.task_tiles, shard.stop - shard.start)
        list_tiles(w, tiles, between(shard.start, shard.start + count))
        shard.start += count
        for tap in range(tap_count):
            for channel in range(LANES):
                sums[channel] = v_splat(0)
            for t in range(count):
                for i in range(tiles[t].rows):
                    for j in range(tiles[t].columns):
                        pixel = OutputPixel(tiles[t].image, tiles[t].y + i * f.y.dilation,
                                            tiles[t].x + j * f.x.dilation, 0)
                        dy = v_load(gradient + ((pixel.image * f.y.out + pixel.y) * f.x.out + pixel.x) * LANES)
                        inputs = locate_tap(f, source, &pixel, tap // f.x.kernel, tap % f.x.kernel)
                        inputs = inputs if inputs else &padding[0]
                        for channel in range(LANES):
                            sums[channel] = v_fma(v_splat(inputs[channel]), dy, sums[channel])
            for channel in range(LANES):
                if channel < channel_count:
                    total = totals + (tap * channel_count + channel) * LANES
                    v_store(total, v_load(total) + sums[channel])


cdef void guard_gradient(const WeightGradient* p, const Winograd* w, const GradientShare* share, Range shard,
                         Planes source, Planes gradient, const vec* largest_inputs,
                         const vec* largest_gradients) noexcept nogil:
    cdef idx tap_count = p.filter.y.kernel * p.filter.x.kernel, channel_count, filter_count, block, i
    cdef float* totals
    for block in range(share.blocks.stop - share.blocks.start):
        filter_count = min(p.filters - (share.blocks.start + block) * LANES, <idx>LANES)
        for i in range(ceil_div(w.filter.channels, LANES)):
            channel_count = min(w.filter.channels - i * LANES, <idx>LANES)
            totals = share.target.data + block * share.target.plane + i * tap_count * LANES * LANES
            if not is_gradient_accurate(totals, channel_count, filter_count, tap_count, largest_inputs[i],
                                        largest_gradients[block]):
                recompute_gradient(w, <Tile*>share.scratch, shard, source.data + i * source.plane,
                                   gradient.data + block * gradient.plane, channel_count, totals)


cdef inline void winograd_gradient_of(int pairs, int size, int stride, const WeightGradient* p,
                                      const Task* task) noexcept nogil:
    cdef const Filter* f = &p.filter
    cdef GradientShare share = gradient_share(p, task)
    cdef idx all_channels = share.channels.stop - share.channels.start
    cdef idx all_blocks = share.blocks.stop - share.blocks.start, i, j, block, c, row, tap_step
    cdef Winograd w = tiles_for_gradient(p, all_channels)
    cdef Batch batch = batch_in(&w, share.scratch)
    cdef Range shard = shard_of(tile_count(&w), p.shards, share.shard), tiles = between(shard.start, shard.start)
    cdef Range blocks, channels
    cdef Planes gradient = locate(task, p.gradient, share.group * f.blocks + share.blocks.start, 0)
    cdef float* totals
    cdef const float* total
    cdef Planes source = locate(task, p.source,
                                share.group * ceil_div(f.channels, LANES) + share.channels.start // LANES, 0)
    cdef vec[MAX_TASK_BLOCKS] largest_inputs, largest_gradients
    for block in range(MAX_TASK_BLOCKS):
        largest_inputs[block] = largest_gradients[block] = v_splat(0)
    while tiles.stop < shard.stop:
        tiles = between(tiles.stop, min(tiles.stop + p.pass_size, shard.stop))
        batch.count, totals = tiles.stop - tiles.start, batch.end
        list_tiles(&w, batch.tiles, tiles)
        group_tiles(&w, &batch)
        for block in range(ceil_div(all_channels, LANES)):
            largest_inputs[block] = v_max_bits(largest_inputs[block], transform_inputs(
                pairs, stride, f, &batch, source.data + block * source.plane, source.plane,
                batch.inputs + block * batch.plane))
        for i in range(ceil_div(all_blocks, p.panel_blocks)):
            blocks = piece(all_blocks, p.panel_blocks, i)
            for block in range(blocks.start, blocks.stop):
                largest_gradients[block] = v_max_bits(largest_gradients[block], transform_gradients(
                    pairs, size, stride, f, &batch, gradient.data + block * gradient.plane,
                    batch.sums + (block - blocks.start) * batch.plane))
            for j in range(ceil_div(all_channels, p.panel_channels)):
                channels, total = piece(all_channels, p.panel_channels, j), totals
                add_point_products(p, &batch, channels, blocks.stop - blocks.start, totals, tiles.start > shard.start)
                for block in range(blocks.start, blocks.stop if tiles.stop == shard.stop else 0):
                    for c in range(channels.start, channels.stop):
                        row = packed_row(c, all_channels, f.y.kernel * f.x.kernel, &tap_step)
                        transform_totals(pairs, size, stride, total, panel_step(p),
                                         share.target.data + block * share.target.plane + row, tap_step)
                        total += LANES
                if shard.stop - shard.start > p.pass_size:  # or else the next panel can take its place
                    totals += panel_floats(p)
    guard_gradient(p, &w, &share, shard, source, gradient, largest_inputs, largest_gradients)
    end_share(p, task, &share)


cdef void winograd_gradient_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const WeightGradient* p = <const WeightGradient*>parameters
    if p.filter.y.stride == 2:
        winograd_gradient_of(1, 3, 2, p, task)
    elif p.filter.y.kernel == 7:
        winograd_gradient_of(3, 2, 1, p, task)
    elif p.filter.y.kernel == 4:
        winograd_gradient_of(3, 5, 1, p, task)
    elif p.filter.y.kernel == 5:
        winograd_gradient_of(3, 4, 1, p, task)
    elif p.pairs == 3:
        winograd_gradient_of(3, 6, 1, p, task)
    elif p.pairs == 2:
        winograd_gradient_of(2, 4, 1, p, task)
    else:
        winograd_gradient_of(1, 2, 1, p, task)


def winograd_gradient(WeightGradient p):
    cdef Winograd w = tiles_for_gradient(&p, p.task_channels)
    assert max(p.task_blocks, ceil_div(p.task_channels, LANES)) <= MAX_TASK_BLOCKS
    panels = ceil_div(p.task_blocks, p.panel_blocks) * ceil_div(p.task_channels, p.panel_channels)
    kept = panels if ceil_div(tile_count(&w), p.shards) > p.pass_size else 1
    return gradient_step(winograd_gradient_task, &p, batch_floats(&w) + kept * panel_floats(&p))


cdef inline idx padded_width(const Axis* x) noexcept nogil:
    return (x.out - 1) * x.stride + (x.kernel - 1) * x.dilation + 1


cdef inline idx padded_rows(const Axis* y, idx rows) noexcept nogil:
    return (rows - 1) * y.stride + (y.kernel - 1) * y.dilation + 1


cdef void stage_padded(const Filter* f, const float* image, Range rows, int member, float* target) noexcept nogil:
    """What the output `rows` read, with its padding, and with one member of each group in all of its lanes."""
    cdef idx width = padded_width(&f.x), row, iy, i
    cdef Range columns = inside(-f.x.before, 1, width, f.x.size)
    cdef const float* source
    for row in range(padded_rows(&f.y, rows.stop - rows.start)):
        iy = rows.start * f.y.stride - f.y.before + row
        if 0 <= iy < f.y.size:
            source = image + (iy * f.x.size - f.x.before) * LANES
            fill_vectors(target, columns.start, v_splat(0))
            for i in range(columns.start, columns.stop):
                v_store(target + i * LANES, v_permute(v_load(source + i * LANES), group_member(f.channels, member)))
            fill_vectors(target + columns.stop * LANES, width - columns.stop, v_splat(0))
        else:
            fill_vectors(target, width, v_splat(0))
        target += width * LANES


cdef void add_tap_products(const Filter* f, const float* staged, const float* gradient, idx rows, idx first_tap,
                           float* target) noexcept nogil:
    cdef vec[TAPS_AT_ONCE] sums
    cdef idx[TAPS_AT_ONCE] offsets
    cdef idx width = padded_width(&f.x), last = f.y.kernel * f.x.kernel - 1, out = f.x.out, stride = f.x.stride
    cdef idx tap, row, i
    cdef const float* source
    cdef vec g
    cdef int k
    for k in range(TAPS_AT_ONCE):
        tap = min(first_tap + k, last)
        offsets[k] = (tap // f.x.kernel * f.y.dilation * width + tap % f.x.kernel * f.x.dilation) * LANES
        sums[k] = v_splat(0)
    for row in range(rows):
        source = staged + row * f.y.stride * width * LANES
        for i in range(out):
            g = v_load(gradient + (row * out + i) * LANES)
            for k in range(TAPS_AT_ONCE):
                sums[k] = v_fma(g, v_load(source + offsets[k]), sums[k])
            source += stride * LANES
    for k in range(TAPS_AT_ONCE):
        if first_tap + k <= last:
            i = (first_tap + k) * f.channels * LANES
            v_store(target + i, v_load(target + i) + sums[k])


cdef void depthwise_gradient_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const WeightGradient* p = <const WeightGradient*>parameters
    cdef const Filter* f = &p.filter
    cdef GradientShare share = gradient_share(p, task)
    cdef idx bands = ceil_div(f.y.out, p.pass_size), taps = f.y.kernel * f.x.kernel, block, band, image, i
    cdef Range own = shard_of(p.images * bands, p.shards, share.shard), rows
    cdef float* target
    cdef int member
    for block in range(share.blocks.start, share.blocks.stop):
        target = share.target.data + (block - share.blocks.start) * share.target.plane
        fill_vectors(target, taps * f.channels, v_splat(0))
        for band in range(own.start, own.stop):
            image, rows = band // bands, piece(f.y.out, p.pass_size, band % bands)
            for member in range(f.channels):
                stage_padded(f, locate(task, p.source, block, image * f.y.size * f.x.size).data, rows, member,
                             share.scratch)
                for i in range(ceil_div(taps, TAPS_AT_ONCE)):
                    add_tap_products(f, share.scratch,
                                     locate(task, p.gradient, block, (image * f.y.out + rows.start) * f.x.out).data,
                                     rows.stop - rows.start, i * TAPS_AT_ONCE, target + member * LANES)
    end_share(p, task, &share)


def depthwise_gradient(WeightGradient p):
    scratch = padded_rows(&p.filter.y, p.pass_size) * padded_width(&p.filter.x) * LANES
    return gradient_step(depthwise_gradient_task, &p, scratch)


cdef void unpack_block(const Unpacking* p, const Task* task, idx group, idx block, Range channels, const float* parts,
                       float* scratch) noexcept nogil:
    """`parts` is where the first shard has the first of `channels`. The caller must `end_streaming`."""
    cdef Range filters = piece(p.filters, LANES, block)
    cdef idx count = channels.stop - channels.start, depth = count * p.taps, channel, tap, row, tap_step, i
    cdef idx whole_depth = p.channels * p.taps, shard_step = p.groups * ceil_div(p.filters, LANES) * whole_depth * LANES
    cdef float* target = floats(task, p.target) + (group * p.filters + filters.start) * whole_depth
    cdef const float* columns = parts  # [channel][tap][LANES]
    cdef float* rows = scratch + depth * LANES
    if p.taps > 1 or p.shards > 1:
        columns = scratch
        for channel in range(count):
            row = packed_row(channel, count, p.taps, &tap_step)
            for tap in range(p.taps):
                v_store(scratch + (channel * p.taps + tap) * LANES,
                        v_load(parts + row + tap * tap_step) if p.shards == 1
                        else sum_vectors(parts + row + tap * tap_step, p.shards, shard_step))
    transpose(rows, depth, columns, LANES, depth, filters.stop - filters.start, False)
    if depth == whole_depth:
        copy_cold(target, rows, (filters.stop - filters.start) * depth)
    else:
        for i in range(filters.stop - filters.start):
            copy_cold(target + i * whole_depth + channels.start * p.taps, rows + i * depth, depth)


cdef void unpack_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Unpacking* p = <const Unpacking*>parameters
    cdef idx blocks = ceil_div(p.filters, LANES)
    unpack_block(p, task, task.index // blocks, task.index % blocks, between(0, p.channels),
                 floats(task, p.parts) + task.index * p.channels * p.taps * LANES, <float*>task.scratch)
    end_streaming()


def unpack(Unpacking p):
    return step(unpack_task, &p, sizeof(p), p.groups * ceil_div(p.filters, LANES), 2 * p.channels * p.taps * LANES)
