# Weights in the order that `multiply` reads them: [group][filter block][spread][channel block][tap][channel][LANES].
# Filters that only fill up a block are zero. `spread` is a transposed convolution's taps, which are outputs.
# One more vector per block follows them all: zeros if the block's weights are finite, or else NaN.

cdef struct Packing:
    Slot source, target
    Slot scale  # optional, per filter: a folded batch norm
    idx groups, filters, spread, channels, taps  # filters and channels per group
    idx origin, group_step, filter_step, channel_step, tap_step  # of the source, in floats
    bint interleaved  # for narrow.pxi


cdef inline idx packed_row(idx channel, idx channels, idx taps, idx* tap_step) noexcept nogil:
    """Where a channel's first tap is in one block's weights, and how far apart its taps are, in floats."""
    cdef idx first = channel // LANES * LANES
    tap_step[0] = min(channels - first, <idx>LANES) * LANES
    return (first * taps + channel - first) * LANES


cdef void pack_block(const Packing* p, const Task* task, idx index, float* target, float* columns) noexcept nogil:
    """`columns` is scratch as large as the block, for [channel][tap][LANES]."""
    cdef idx blocks = ceil_div(p.filters, LANES), depth = p.channels * p.taps
    cdef idx spread = index % p.spread, group = index // p.spread // blocks
    cdef Range filters = piece(p.filters, LANES, index // p.spread % blocks)
    cdef idx count = filters.stop - filters.start, channel, tap, lane, row, row_step
    cdef const float* source = floats(task, p.source) + p.origin + group * p.group_step
    cdef vec scale = v_splat(1), weights
    cdef bint in_order = p.taps == 1 and not p.scale
    if in_order:
        columns = target
    source += filters.start * p.filter_step + spread * p.tap_step
    if p.scale:
        scale = load_up_to(floats(task, p.scale) + group * p.filters + filters.start, count)
    if p.channel_step == p.taps and p.tap_step == 1:
        transpose(columns, LANES, source, p.filter_step, count, depth, True)
    elif p.filter_step == 1:
        for channel in range(p.channels):
            for tap in range(p.taps):
                v_store(columns + (channel * p.taps + tap) * LANES,
                        load_up_to(source + channel * p.channel_step + tap * p.tap_step, count))
    elif p.tap_step == -1 and p.taps > 1:  # mirrored, for a gradient
        for channel in range(p.channels):
            transpose(columns + ((channel + 1) * p.taps - 1) * LANES, -LANES,
                      source + channel * p.channel_step - (p.taps - 1), p.filter_step, count, p.taps, True)
    else:
        fill_vectors(columns, depth, v_splat(0))
        for channel in range(p.channels):
            for tap in range(p.taps):
                for lane in range(count):
                    columns[(channel * p.taps + tap) * LANES + lane] = source[
                        lane * p.filter_step + channel * p.channel_step + tap * p.tap_step]
    if in_order:
        return
    for channel in range(p.channels):
        row = packed_row(channel, p.channels, p.taps, &row_step)
        for tap in range(p.taps):
            weights = v_load(columns + (channel * p.taps + tap) * LANES)
            v_store(target + row + tap * row_step, weights * scale if p.scale else weights)  # words keep their bits


cdef inline idx packed_blocks(const Packing* p) noexcept nogil:
    return p.groups * ceil_div(p.filters, LANES) * p.spread


cdef inline idx blocks_at_once(const Packing* p) noexcept nogil:
    """A transposed matrix is read along its rows, several blocks wide, or else memory would be read line by line."""
    return 8 if p.filter_step == p.taps == p.spread == p.groups == 1 and not p.scale else 1


cdef void pack_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Packing* p = <const Packing*>parameters
    cdef Range blocks = piece(packed_blocks(p), blocks_at_once(p), task.index)
    cdef idx depth = p.channels * p.taps, channel, i
    cdef const float* source = floats(task, p.source) + p.origin
    cdef float* target = floats(task, p.target)
    if blocks_at_once(p) == 1:
        pack_block(p, task, task.index, target + task.index * depth * LANES, <float*>task.scratch)
    else:
        for channel in range(depth):
            for i in range(blocks.start, blocks.stop):
                v_store(target + (i * depth + channel) * LANES,
                        load_up_to(source + channel * p.channel_step + i * LANES, p.filters - i * LANES))
    for i in range(blocks.start, blocks.stop):
        if p.interleaved:
            interleave_rows(target + i * depth * LANES, depth)
        v_store(target + (packed_blocks(p) * depth + i) * LANES,
                v_splat(0 if all_finite(planes(target + i * depth * LANES, 0), 1, depth) else NAN))


def pack(Packing p):
    return step(pack_task, &p, sizeof(p), ceil_div(packed_blocks(&p), blocks_at_once(&p)), p.channels * p.taps * LANES)
