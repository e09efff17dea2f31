# `multiply` for inputs that are largely zeros, as they are after a ReLU.
#
# A group of neighbouring pixels visits only the channels that are non-zero in one of them. Neighbours are alike, so a
# register tile can skip a third of them at no cost. Single pixels skip more, but need a load for every multiply-add
# and a panel of weights in L1. The sums run in the same order as the dense ones, so the choice never changes a result.

cdef enum:
    CHUNK = 64  # channels under one mask, and in one panel
    CHUNK_RUNS = CHUNK // LANES
    MOST_MASKS = 4096
    SAMPLES = 16
    MANY_GROUPS = 16  # so many each prefetch a share of a chunk at once; fewer prefetch steadily, as they go

cdef struct SparseScratch:
    vec[CHUNK * PANEL_BLOCKS] panel  # [channel][column]
    uint64_t[MOST_MASKS] masks       # [group][chunk], and then their union
    idx[CHUNK] offsets               # of a chunk's channels in the source

cdef struct Groups:  # of pixels; the first `taller` have one row more
    int count, rows, taller, chunks, share
    idx visits, live  # the set bits of all masks, and of their union


cdef inline idx sparse_floats() noexcept nogil:
    return sizeof(SparseScratch) // sizeof(float)


cdef inline vec any_bits(const float* source, int rows) noexcept nogil:
    cdef vec bits = v_load(source)
    cdef int i
    for i in range(1, rows):
        bits = v_or(bits, v_load(source + i * LANES))
    return bits


cdef inline uint64_t mask_of(int rows, const float* source, idx plane, idx runs) noexcept nogil:
    cdef uint64_t mask = 0
    cdef int k
    for k in range(CHUNK_RUNS):
        if k < runs:
            mask |= <uint64_t>v_nonzero_bits(any_bits(source + k * plane, rows)) << k * LANES
    return mask


cdef Groups mask_groups(const Product* product, int pixels, int most) noexcept nogil:
    """Fills the start of the task's scratch."""
    cdef SparseScratch* scratch = <SparseScratch*>product.task.scratch
    cdef const float* source
    cdef idx plane = product.source.plane, chunk, runs, k
    cdef uint64_t mask, live
    cdef Groups groups
    cdef int group, rows
    groups.count, groups.chunks = ceil_div(pixels, most), ceil_div(product.full_runs, CHUNK_RUNS)
    groups.rows, groups.taller = pixels // groups.count, pixels % groups.count
    groups.share, groups.visits, groups.live = ceil_div(CHUNK, groups.count), 0, 0
    for k in range(CHUNK):
        scratch.offsets[k] = k // LANES * plane + k % LANES
    for chunk in range(groups.chunks):
        source, runs = product.source.data + chunk * CHUNK_RUNS * plane, product.full_runs - chunk * CHUNK_RUNS
        live = 0
        for group in range(groups.count):
            rows = groups.rows + (group < groups.taller)
            mask = (mask_of(1, source, plane, runs) if rows == 1 else mask_of(4, source, plane, runs) if rows == 4
                    else mask_of(6, source, plane, runs) if rows == 6 else mask_of(rows, source, plane, runs))
            scratch.masks[group * groups.chunks + chunk] = mask
            groups.visits += count_bits(mask)
            live |= mask
            source += rows * LANES
        scratch.masks[groups.count * groups.chunks + chunk] = live
        groups.live += count_bits(live)
    return groups


cdef inline bint skipping_tile_if(int constant_rows, int rows, int columns, const Product* product, Strip* strip,
                                  const Groups* groups, int group) noexcept nogil:
    if rows != constant_rows or (constant_rows + 1) * columns >= REGISTERS:
        return False
    cdef const SparseScratch* scratch = <const SparseScratch*>product.task.scratch
    cdef const uint64_t* masks = &scratch.masks[group * groups.chunks]
    cdef const float* source = strip.source
    cdef const float* weights = strip.weights
    cdef const char* ahead = strip.ahead
    cdef vec[MOST_SUMS] sums
    cdef idx weight_step = product.weight_step, ahead_step = strip.ahead_step, chunk, k
    cdef Range share = piece(CHUNK, groups.share, group)
    cdef bint steady = groups.count < MANY_GROUPS
    cdef uint64_t mask
    cdef int j
    begin_tile(constant_rows, columns, sums, product, strip, product.resume)
    for chunk in range(groups.chunks):
        mask = masks[chunk]
        if not ahead_step:  # the next strip will need the same few channels
            ahead = strip.ahead + chunk * CHUNK * sizeof(vec)
        if not steady:
            for k in range(share.start, share.stop):
                for j in range(columns):
                    prefetch_l2(<const float*>ahead + k * LANES + j * weight_step)
        while mask:
            k = lowest_bit(mask)
            mask &= mask - 1
            if steady:
                for j in range(columns):
                    prefetch_l2(<const float*>(ahead if ahead_step else ahead + k * sizeof(vec)) + j * weight_step)
                ahead += ahead_step
            accumulate(FLOATS, constant_rows, columns, sums, at(source + scratch.offsets[k]), LANES,
                       at(weights + k * LANES), weight_step)
        source += CHUNK_RUNS * product.source.plane
        weights += CHUNK * LANES
    if ahead_step:
        strip.ahead = ahead
    add_short_runs(FLOATS, constant_rows, columns, LANES, sums, product, strip)
    end_tile(constant_rows, columns, sums, product, strip)
    strip.source += constant_rows * LANES
    return True


cdef inline bint skipping_strip_if(int columns, int wanted, const Product* product, Strip* strip,
                                   const Groups* groups) noexcept nogil:
    cdef int group, rows
    if columns != wanted:
        return False
    for group in range(groups.count):
        rows = groups.rows + (group < groups.taller)
        (skipping_tile_if(6, rows, columns, product, strip, groups, group)
         or skipping_tile_if(5, rows, columns, product, strip, groups, group)
         or skipping_tile_if(4, rows, columns, product, strip, groups, group)
         or skipping_tile_if(3, rows, columns, product, strip, groups, group)
         or skipping_tile_if(2, rows, columns, product, strip, groups, group)
         or skipping_tile_if(1, rows, columns, product, strip, groups, group))
    return True


cdef inline int widest_strip(int rows) noexcept nogil:
    return min((REGISTERS - 1) // (rows + 1), 7)


cdef void multiply_by_groups(const Product* product, int pixels, idx blocks, int rows) noexcept nogil:
    cdef Groups groups = mask_groups(product, pixels, rows)
    cdef idx strips = ceil_div(blocks, widest_strip(rows)), i, block = 0
    cdef int n
    cdef Strip strip
    strip.ahead_step = 0
    if groups.count < MANY_GROUPS and groups.live > 0.6 * product.full_runs * LANES:
        strip.ahead_step = ceil_div(product.full_runs * LANES * sizeof(vec), groups.visits)
    for i in range(strips):
        n = ceil_div(blocks - block, strips - i)
        begin_strip(&strip, product, block, True)
        strip.ahead = weights_after(product, block + n, blocks)
        (skipping_strip_if(7, n, product, &strip, &groups) or skipping_strip_if(6, n, product, &strip, &groups)
         or skipping_strip_if(5, n, product, &strip, &groups) or skipping_strip_if(4, n, product, &strip, &groups)
         or skipping_strip_if(3, n, product, &strip, &groups) or skipping_strip_if(2, n, product, &strip, &groups)
         or skipping_strip_if(1, n, product, &strip, &groups))
        finish_strip(product, block, n, pixels)
        block += n


cdef inline bint single_pixels_if(int columns, int wanted, const Product* product, Strip strip, const Groups* groups,
                                  idx chunk) noexcept nogil:
    """One chunk of channels against the panel, if that has the constant width `columns`."""
    cdef const SparseScratch* scratch = <const SparseScratch*>product.task.scratch
    cdef vec[PANEL_BLOCKS + 1] sums
    cdef vec x
    cdef const vec* weights
    cdef idx k
    cdef uint64_t mask
    cdef int pixel, j
    if columns > PANEL_BLOCKS or columns != wanted:
        return False
    for pixel in range(groups.count):
        begin_tile(1, columns, sums, product, &strip, product.resume or chunk > 0)
        # The loop below ends in a mispredicted branch, so nothing of the next pixel is fetched ahead by itself.
        if pixel % (LINE // LANES) == 0:
            for j in range(columns):
                prefetch_l1(strip.target + j * product.target.plane + LINE)
            for j in range(CHUNK_RUNS):
                prefetch_l1(strip.source + j * product.source.plane + LINE)
            if strip.residual:
                for j in range(columns):
                    prefetch_l1(strip.residual + j * product.epilogue.residual.plane + LINE)
        if pixel < CHUNK * LANES // LINE:
            for j in range(columns):
                prefetch_l2(<const float*>strip.ahead + j * product.weight_step + pixel * LINE)
        mask = scratch.masks[pixel * groups.chunks + chunk]
        while mask:
            k = lowest_bit(mask)
            mask &= mask - 1
            x, weights = v_splat(strip.source[scratch.offsets[k]]), in_register(&scratch.panel[k * columns])
            for j in range(columns):
                sums[j] = v_accumulate_from(x, weights + j, sums[j])
        end_tile(1, columns, sums, product, &strip)
        strip.source += LANES
    return True


cdef void multiply_by_pixels(const Product* product, int pixels, idx blocks) noexcept nogil:
    """For whole runs only."""
    cdef SparseScratch* scratch = <SparseScratch*>product.task.scratch
    cdef Groups groups = mask_groups(product, pixels, 1)
    cdef idx panels = ceil_div(blocks, PANEL_BLOCKS), block = 0, chunk, i, k
    cdef Strip strip
    cdef int n, j
    for i in range(panels):
        n = ceil_div(blocks - block, panels - i)
        for chunk in range(groups.chunks):
            begin_strip(&strip, product, block, chunk + 1 == groups.chunks)
            strip.source += chunk * CHUNK_RUNS * product.source.plane
            strip.weights += chunk * CHUNK * LANES
            strip.ahead = (<const char*>(strip.weights + CHUNK * LANES) if chunk + 1 < groups.chunks
                           else weights_after(product, block + n, blocks))
            for j in range(n):
                for k in range(min(product.full_runs * LANES - chunk * CHUNK, <idx>CHUNK)):
                    scratch.panel[k * n + j] = v_load(strip.weights + j * product.weight_step + k * LANES)
            (single_pixels_if(12, n, product, strip, &groups, chunk)
             or single_pixels_if(11, n, product, strip, &groups, chunk)
             or single_pixels_if(10, n, product, strip, &groups, chunk)
             or single_pixels_if(9, n, product, strip, &groups, chunk)
             or single_pixels_if(8, n, product, strip, &groups, chunk)
             or single_pixels_if(7, n, product, strip, &groups, chunk)
             or single_pixels_if(6, n, product, strip, &groups, chunk)
             or single_pixels_if(5, n, product, strip, &groups, chunk)
             or single_pixels_if(4, n, product, strip, &groups, chunk))
        finish_strip(product, block, n, pixels)
        block += n


cdef inline int group_rows(int pixels, idx blocks) noexcept nogil:
    """The fewest that still keep the multipliers busy."""
    if REGISTERS < 32:
        return min(pixels, 6 if blocks in (1, 2, 4) else 4)
    return min(pixels, 5 if blocks % 5 == 0 else 4 if blocks % 6 == 0 else 6)


cdef bint multiplied_sparsely(const Product* product, int pixels, idx blocks) noexcept nogil:
    """False, with nothing done, if a sample of the source says that the dense product is faster."""
    cdef idx runs = product.full_runs, chunks = ceil_div(runs, CHUNK_RUNS), panels = ceil_div(blocks, PANEL_BLOCKS)
    cdef int rows = group_rows(pixels, blocks), i
    cdef float alone = 0, together = 0, share = 1.0 / (SAMPLES * LANES)  # the densities for one pixel and a group
    cdef const float* sample
    if pixels <= 0 or runs * LANES < 32 or (ceil_div(pixels, rows) + 1) * chunks > MOST_MASKS:
        return False
    for i in range(SAMPLES):
        sample = (product.source.data + runs * i // SAMPLES * product.source.plane
                  + (pixels - rows) * (i * 7 % SAMPLES) // SAMPLES * LANES)
        alone += share * count_bits(v_nonzero_bits(v_load(sample + rows // 2 * LANES)))
        together += share * count_bits(v_nonzero_bits(any_bits(sample, rows)))
        if i == 2 and alone == 3 * LANES * share:
            return False
    # In multiply-adds per pixel and channel. A narrow strip is bound by loads, a narrow panel by latency.
    cdef float by_groups = GROUP_COST / 100.0 * max(blocks, 1 + 0.7 * blocks) * together + 3.0 / LANES
    if pixels > rows and widest_strip(rows) >= 6:  # its prefetches crowd out multiply-adds
        by_groups *= 1.2
    cdef float by_pixels = PIXEL_COST / 100.0 * max(blocks + panels, 8 * panels) * alone + 4.0 / LANES
    by_pixels += (4.0 * blocks + 30 * panels) * chunks / (runs * LANES) + 4.0 * blocks / pixels
    if blocks < 4 or product.short_runs or (pixels + 1) * chunks > MOST_MASKS:
        by_pixels = INFINITY
    if min(by_groups, by_pixels) >= blocks:
        return False
    if by_pixels < by_groups:
        multiply_by_pixels(product, pixels, blocks)
    else:
        multiply_by_groups(product, pixels, blocks, rows)
    return True


cdef void multiply_skipping_zeros(const Product* product, int pixels, idx blocks, bint finite_weights) noexcept nogil:
    """Zero times a weight that is not finite counts, so then nothing is skipped."""
    if not (finite_weights and product.offsets == NULL and multiplied_sparsely(product, pixels, blocks)):
        multiply(product, pixels, blocks)
