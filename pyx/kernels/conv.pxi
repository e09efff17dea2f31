# Direct convolution: `multiply` on the input itself, or on its windows gathered into scratch.

cpdef enum Reading:
    IN_PLACE    # 1x1, stride 1, no padding
    GATHERED    # any window over a blocked source
    PLANAR      # an undilated window over a plain NCHW source of at most LANES channels: a network's stem
    PLAIN_ROWS  # the same read where it lies, in whole rows: floats, 3 wide, stride 1 or 2, padded by at most 1
    BUNDLES     # the same as PLANAR, in whole rows of floats, by the Winograd transform of winograd_stem.pxi

cpdef enum Shortcut:  # ways round gathering, for a task with all channels in one pass
    NO_SHORTCUT
    WINDOWS_IN_PLACE  # stride 1 or 2: only the windows near padding are gathered
    GATED_WEIGHTS     # 1x1: the gate scales the weights instead of the inputs

cdef struct Filter:
    Reading reading
    Axis y, x
    idx channels, blocks  # input channels and output blocks, per group
    idx lead              # BUNDLES: the rows by which an image's first bundle starts above it
    int halves            # if not 0, the product is that of narrow.pxi, on so many half blocks
    Slot weights
    idx verdicts          # floats from the weights to the vectors that tell whether they are finite
    Tensor gate           # optional factors per image and input channel (squeeze-excite); needs GATHERED
    Slot input_shift      # optional: the gate is then the same for all images, and this and a ReLU follow it
    Epilogue epilogue
    Integers integers     # with bytes, `channels` counts words

cdef struct Convolution:
    Filter filter
    Tensor source, target
    idx images, groups
    idx task_pixels, task_blocks
    idx pass_channels  # input channels multiplied at a time, a multiple of LANES
    Shortcut shortcut


cdef inline idx block_floats(const Filter* f) noexcept nogil:
    """Of one block's packed weights."""
    cdef idx depth = f.channels * f.y.kernel * f.x.kernel
    return (short_words(depth) if f.integers.dot >= SHORTS else 2 * depth if f.integers.dot == BYTES
            else depth) * LANES


cdef inline bint reads_codes(const Filter* f) noexcept nogil:
    return f.integers.dot == BYTES or f.integers.dot == BYTES_VNNI


cdef inline vec padding_of(const Filter* f) noexcept nogil:
    return v_splat_bits(<unsigned>f.integers.source.zero * 0x01010101U)


# A planar source is staged once per stretch of an output row, as [kernel row][channel][phase][pixel], where a
# phase holds every stride-th pixel, padding included. Each tap then is a plain run of pixels at some offset.

cdef inline idx staged_phases(const Filter* f) noexcept nogil:
    return min(f.x.stride, f.x.kernel)


cdef inline idx staged_pitch(const Filter* f, idx pixels) noexcept nogil:
    return padded_plane(ceil_div(min(pixels, f.x.out) + f.x.kernel // f.x.stride, LANES) + 1)


cdef inline idx staged_floats(const Filter* f, idx pixels) noexcept nogil:
    return f.y.kernel * f.channels * staged_phases(f) * staged_pitch(f, pixels)


cdef inline idx offset_floats(const Filter* f) noexcept nogil:
    return ceil_div(f.y.kernel * f.x.kernel * f.channels * sizeof(idx) // sizeof(float), LINE) * LINE


cdef inline idx gathered_floats(const Filter* f, idx pixels, idx channels) noexcept nogil:
    if f.reading == PLAIN_ROWS:
        return 0
    if f.reading == BUNDLES:
        return bundle_floats(f, pixels)
    if f.reading == PLANAR:
        return offset_floats(f) + (pixels // f.x.out + 2) * staged_floats(f, pixels)
    cdef idx runs = ceil_div(channels, LANES) * f.y.kernel * f.x.kernel
    return ((0 if f.reading == IN_PLACE else runs * padded_plane(pixels))
            + (shortened_floats(runs, pixels) if f.integers.dot >= SHORTS else 0)
            + (2 * runs * padded_plane(pixels) if f.integers.dot == BYTES else 0))


cdef void stage_planar(const Filter* f, const float* source, Range pixels, idx* offsets, Planes target) noexcept nogil:
    cdef idx pitch = staged_pitch(f, pixels.stop - pixels.start), phases = staged_phases(f), stride = f.x.stride
    cdef idx row = pixels.start // f.x.out, ox = pixels.start % f.x.out, count, phase, ky, kx, c, i, iy, ix
    cdef const float* image
    cdef float* out
    cdef Range columns, valid
    cdef vec padding = padding_of(f)
    for kx in range(f.x.kernel):
        ix = kx % stride * pitch + kx // stride
        for ky in range(f.y.kernel):
            for c in range(f.channels):
                offsets[(ky * f.x.kernel + kx) * f.channels + c] = (ky * f.channels + c) * phases * pitch + ix
    while pixels.start < pixels.stop:
        count = min(f.x.out - ox, pixels.stop - pixels.start)
        pixels.start += count
        count += (f.x.kernel - 1) // stride
        image = source + row // f.y.out * f.channels * f.y.size * f.x.size
        for phase in range(phases):
            ix = ox * stride - f.x.before + phase
            columns = inside(ix, stride, count, f.x.size)
            for ky in range(f.y.kernel):
                iy = row % f.y.out * f.y.stride - f.y.before + ky
                valid = columns if 0 <= iy < f.y.size else between(0, 0)
                for c in range(f.channels):
                    out = target.data + ((ky * f.channels + c) * phases + phase) * pitch
                    # Padding goes in whole vectors, left to right; what overshoots is written over.
                    for i in range(ceil_div(valid.start, LANES)):
                        v_store(out + i * LANES, padding)
                    copy_floats(out + valid.start, image + (c * f.y.size + iy) * f.x.size + ix + valid.start * stride,
                                valid.stop - valid.start, stride)
                    for i in range(ceil_div(count - valid.stop, LANES)):
                        v_store(out + valid.stop + i * LANES, padding)
        target.data += target.plane
        row, ox = row + 1, 0


cdef void gather(const Filter* f, const Task* task, Planes source, idx first_block, idx channels, Range pixels,
                 Planes target) noexcept nogil:
    """What the outputs `pixels` read, as [channel block][tap][pixel][LANES]."""
    cdef idx taps = f.y.kernel * f.x.kernel, area = f.y.size * f.x.size, blocks = ceil_div(channels, LANES)
    cdef idx row = pixels.start // f.x.out, ox = pixels.start % f.x.out, done = 0
    cdef idx image = row // f.y.out, oy = row % f.y.out
    cdef idx count, ky, kx, iy, ix, c, i, pixel, tap
    cdef Range columns, valid
    cdef vec padding = padding_of(f)
    cdef float* out
    cdef const float* read
    cdef vec gate, shift
    while done < pixels.stop - pixels.start:  # one stretch of an output row at a time
        count = min(f.x.out - ox, pixels.stop - pixels.start - done)
        for kx in range(f.x.kernel):
            ix = ox * f.x.stride - f.x.before + kx * f.x.dilation
            columns = inside(ix, f.x.stride, count, f.x.size)
            for ky in range(f.y.kernel):
                iy = oy * f.y.stride - f.y.before + ky * f.y.dilation
                valid = columns if 0 <= iy < f.y.size else between(0, 0)
                pixel = iy * f.x.size + ix + valid.start * f.x.stride
                tap = ky * f.x.kernel + kx
                for c in range(blocks):
                    out = target.data + (c * taps + tap) * target.plane + done * LANES
                    read = source.data + (first_block + c) * source.plane + (image * area + pixel) * LANES
                    fill_vectors(out, valid.start, padding)
                    fill_vectors(out + valid.stop * LANES, count - valid.stop, padding)
                    out += valid.start * LANES
                    if f.input_shift:
                        gate = v_load(locate(task, f.gate, first_block + c, 0).data)
                        shift = per_channel(task, f.input_shift, first_block + c, 0)
                        for i in range(valid.stop - valid.start):
                            v_store(out + i * LANES,
                                    v_max(v_splat(0), v_fma(v_load(read + i * f.x.stride * LANES), gate, shift)))
                    elif f.gate.slot:
                        gate = v_load(locate(task, f.gate, first_block + c, image).data)
                        for i in range(valid.stop - valid.start):
                            v_store(out + i * LANES, v_load(read + i * f.x.stride * LANES) * gate)
                    else:
                        copy_vectors(out, read, valid.stop - valid.start, f.x.stride * LANES)
        done += count
        ox, oy = 0, oy + 1
        if oy == f.y.out:
            oy, image = 0, image + 1


cdef void read_source(Product* product, const Filter* f, const Task* task, Planes source, idx first_block,
                      idx channels, Range pixels, float* scratch, bint gathered_already) noexcept nogil:
    """Make `channels` inputs of the outputs `pixels` the left operand of `product`."""
    cdef idx taps = f.y.kernel * f.x.kernel, count = pixels.stop - pixels.start
    set_depth(product, channels, taps)
    product.dot, product.weight_step = f.integers.dot, block_floats(f)
    product.epilogue, product.task, product.pixel = &f.epilogue, task, pixels.start
    product.resume = product.partial = False
    if f.reading == IN_PLACE:
        product.source = planes(source.data + first_block * source.plane + pixels.start * LANES, source.plane)
    elif f.reading == PLAIN_ROWS:
        product.source = source
    elif f.reading == BUNDLES:
        product.source, product.pixel_step, product.offsets = source, 1, <idx*>scratch
        if not gathered_already:
            stage_bundles(f, source.data, pixels, scratch)
    elif f.reading == PLANAR:
        product.pixel_step, product.tail, product.offsets = 1, channels * taps, <idx*>scratch
        product.source = planes(scratch + offset_floats(f), staged_floats(f, count))
        if not gathered_already:
            stage_planar(f, source.data, pixels, <idx*>scratch, product.source)
    else:
        product.source = planes(scratch, padded_plane(count))
        scratch += (product.full_runs + product.short_runs) * product.source.plane
        if not gathered_already:
            gather(f, task, source, first_block, channels, pixels, product.source)
    if product.dot >= SHORTS:
        shorten_source(product, count, scratch, gathered_already)
    elif product.dot == BYTES:
        widen_source(product, count, scratch, gathered_already)


cdef inline void multiply_filter(const Filter* f, const Product* product, idx pixels, idx blocks) noexcept nogil:
    cdef Planes verdicts = planes(floats(product.task, f.weights) + f.verdicts + product.block * LANES, LANES)
    if f.halves:
        multiply_pairs(product, pixels, f.halves)
    elif product.dot == FLOATS:
        multiply_skipping_zeros(product, pixels, blocks, all_finite(verdicts, blocks, 1))
    elif reads_codes(f):
        multiply_bytes(product, pixels, blocks)
    else:
        multiply(product, pixels, blocks)


cdef void multiply_staged(const Filter* f, Product product, idx pixels, idx blocks) noexcept nogil:
    cdef idx count = f.x.out - product.pixel % f.x.out
    while pixels > 0:
        count = min(count, pixels)
        multiply_filter(f, &product, count, blocks)
        product.source.data += product.source.plane
        product.target.data += count * LANES
        product.pixel += count
        pixels, count = pixels - count, f.x.out


cdef void apply_filter(Product* product, const Filter* f, idx depth_offset, Range blocks, idx pixels,
                       Planes target) noexcept nogil:
    """Multiply what `read_source` prepared by the filter's `blocks`, from row `depth_offset` of their weights.

    The task's scratch starts with `sparse_floats()` for it.
    """
    cdef idx count = blocks.stop - blocks.start
    if f.reading == PLAIN_ROWS:
        stem_rows(f, product.task, product.source.data, blocks, between(product.pixel, product.pixel + pixels), target)
        return
    if f.reading == BUNDLES:
        multiply_bundles(f, product, blocks, pixels, target)
        return
    product.weights = floats(product.task, f.weights) + blocks.start * product.weight_step + depth_offset * LANES
    if product.partial:  # the next pass comes back to the same blocks
        product.next_weights = product.weights + product.full_runs * LANES * LANES
    else:
        product.next_weights = product.weights + count * product.weight_step - depth_offset * LANES
    product.block, product.target = blocks.start, target
    product.integers = &f.integers
    product.factors = planes(floats(product.task, f.integers.factors) + blocks.start * LANES, LANES)
    if product.pixel_step == 1:
        multiply_staged(f, product[0], pixels, count)
    else:
        multiply_filter(f, product, pixels, count)


cdef void convolve_by_rows(const Convolution* p, const Task* task, idx first_block, Range blocks,
                           Range pixels) noexcept nogil:
    cdef const Filter* f = &p.filter
    cdef Axis x = f.x, y = f.y
    cdef Planes source = locate(task, p.source, first_block, 0)
    cdef idx* offsets = <idx*>(<float*>task.scratch + sparse_floats())
    cdef idx taps = y.kernel * x.kernel, run, row, ox, top, stop
    cdef idx edge = min(most_rows(f.integers.dot, strip_width(f.integers.dot, blocks.stop - blocks.start, x.out)),
                        <int>BUSY_ROWS)
    cdef Range clear = inside(-x.before, x.stride, x.out, x.size - (x.kernel - 1) * x.dilation), part
    cdef Product product
    cdef bint in_place
    # An edge takes a tile that keeps the multipliers busy, since a narrower one would be no faster.
    if clear.start > 0:
        clear.start = min(max(clear.start, edge), x.out)
    if clear.stop < x.out:
        clear.stop = min(clear.stop, x.out - edge)
    for run in range(ceil_div(f.channels, LANES) * taps):
        offsets[run] = run // taps * source.plane + (run % taps // x.kernel * y.dilation * x.size
                                                     + run % x.kernel * x.dilation) * LANES
    while pixels.start < pixels.stop:
        row, ox = pixels.start // x.out, pixels.start % x.out
        top = row % y.out * y.stride - y.before
        in_place, stop = False, x.out
        if 0 <= top < y.size - (y.kernel - 1) * y.dilation and ox < clear.stop:
            in_place = ox >= clear.start
            stop = clear.stop if in_place else clear.start
        part = between(pixels.start, min(pixels.start + stop - ox, pixels.stop))
        read_source(&product, f, task, source, 0, f.channels, part, <float*>offsets + offset_floats(f), in_place)
        if in_place:
            product.pixel_step, product.offsets = x.stride * LANES, offsets
            product.source.data = source.data + ((row // y.out * y.size + top) * x.size
                                                 + ox * x.stride - x.before) * LANES
        apply_filter(&product, f, 0, blocks, part.stop - part.start, locate(task, p.target, blocks.start, part.start))
        pixels.start = part.stop


cdef void convolve_with_gated_weights(const Convolution* p, const Task* task, Range blocks,
                                      Range pixels) noexcept nogil:
    cdef Filter f = p.filter
    cdef idx area = f.y.out * f.x.out, depth = block_floats(&f), image, block, channel
    cdef idx* held = <idx*>(<float*>task.scratch + sparse_floats())  # the image and first block of `gated`; if finite
    cdef float* gated = <float*>held + LINE
    cdef const float* weights = floats(task, f.weights) + blocks.start * depth
    cdef const float* gate
    cdef Product product
    cdef Range part
    f.reading = IN_PLACE
    for image in range(pixels.start // area, ceil_div(pixels.stop, area)):
        if task.previous < 0 or held[0] != image or held[1] != blocks.start:
            held[0], held[1], gate = image, blocks.start, locate(task, f.gate, 0, image).data
            for block in range(blocks.stop - blocks.start):
                for channel in range(f.channels):
                    v_store(gated + block * depth + channel * LANES, v_load(weights + block * depth + channel * LANES)
                            * v_splat(gate[<size_t>channel // LANES * f.gate.plane + <size_t>channel % LANES]))
            held[2] = all_finite(planes(gated, depth), blocks.stop - blocks.start, f.channels)
        part = between(max(pixels.start, image * area), min(pixels.stop, (image + 1) * area))
        read_source(&product, &f, task, locate(task, p.source, 0, 0), 0, f.channels, part, NULL, False)
        product.weights = product.next_weights = gated
        product.block, product.target = blocks.start, locate(task, p.target, blocks.start, part.start)
        multiply_skipping_zeros(&product, part.stop - part.start, blocks.stop - blocks.start, held[2])


cdef void convolution_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Convolution* p = <const Convolution*>parameters
    cdef const Filter* f = &p.filter
    cdef idx block_tasks = ceil_div(f.blocks, p.task_blocks), passes = ceil_div(f.channels, p.pass_channels)
    cdef idx reading = task.index // block_tasks, group = reading % p.groups, i
    cdef Range pixels = piece(p.images * f.y.out * f.x.out, p.task_pixels, reading // p.groups)
    cdef Range blocks = piece(f.blocks, p.task_blocks, task.index % block_tasks), channels
    cdef bint gathered_already = passes == 1 and task.previous >= 0 and task.previous // block_tasks == reading
    cdef Product product
    blocks = between(group * f.blocks + blocks.start, group * f.blocks + blocks.stop)
    if p.shortcut == WINDOWS_IN_PLACE:
        convolve_by_rows(p, task, group * ceil_div(f.channels, LANES), blocks, pixels)
        return
    if p.shortcut == GATED_WEIGHTS:
        convolve_with_gated_weights(p, task, blocks, pixels)
        return
    for i in range(passes):
        channels = piece(f.channels, p.pass_channels, i)
        read_source(&product, f, task, locate(task, p.source, 0, 0),
                    group * ceil_div(f.channels, LANES) + channels.start // LANES, channels.stop - channels.start,
                    pixels, <float*>task.scratch + sparse_floats(), gathered_already)
        product.resume, product.partial = i > 0, i < passes - 1
        apply_filter(&product, f, channels.start * f.y.kernel * f.x.kernel, blocks, pixels.stop - pixels.start,
                     locate(task, p.target, blocks.start, pixels.start))


def convolution(Convolution p):
    cdef idx tasks = ceil_div(p.images * p.filter.y.out * p.filter.x.out, p.task_pixels) * p.groups
    tasks *= ceil_div(p.filter.blocks, p.task_blocks)
    scratch = gathered_floats(&p.filter, p.task_pixels, min(p.filter.channels, p.pass_channels))
    if p.shortcut == WINDOWS_IN_PLACE:
        scratch = offset_floats(&p.filter) + gathered_floats(&p.filter, min(p.task_pixels, p.filter.x.out),
                                                             p.filter.channels)
    elif p.shortcut == GATED_WEIGHTS:
        scratch = LINE + p.task_blocks * block_floats(&p.filter)
    return step(convolution_task, &p, sizeof(p), tasks, sparse_floats() + scratch)
