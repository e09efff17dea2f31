# Keeps Winograd's rounding error local.
#
# That error is relative to the largest value of a tile, so an outlier, a masked region or a non-finite value would
# change outputs that do not depend on it. An output pixel is recomputed by direct convolution if, before the bias, all
# its channels in one block are MAX_MAGNITUDE_RATIO times smaller than the largest output of the tile in that block.
# Tiles and blocks follow from the shape alone, so the decision does not depend on the thread count.

cdef enum:
    MAX_MAGNITUDE_RATIO = 1024
    MAX_INTEGER_WEIGHT = 256
    QUEUE_CAPACITY = 8  # accumulators enough to hide the FMA latency

cdef struct OutputPixel:
    idx image, y, x
    idx offset  # floats from the queue's target

cdef struct DirectQueue:  # outputs of one channel block that await direct convolution
    const Filter* filter
    Planes source  # blocked, or NCHW if the filter reads BUNDLES
    const float* weights  # packed, of this block
    const Ending* ending
    float* target
    int count
    OutputPixel[QUEUE_CAPACITY] pixels


cdef inline vec max_across_lanes(vec magnitudes) noexcept nogil:
    cdef int level
    for level in range(2 if LANES == 4 else 3 if LANES == 8 else 4):
        magnitudes = v_max_bits(magnitudes, v_permute(magnitudes, v_lanes() ^ (1 << level)))
    return magnitudes


cdef inline vec compute_threshold(vec largest) noexcept nogil:
    """Return the magnitude that an accurate output exceeds: negative for a tile of zeros, non-finite if the tile is."""
    return v_fma(max_across_lanes(largest), v_splat(1.0 / MAX_MAGNITUDE_RATIO), v_splat(-FLT_MIN))


cdef inline bint exceeds_threshold(vec magnitudes, vec threshold) noexcept nogil:
    """Return whether any lane does."""
    return v_less_bits(threshold, magnitudes) != 0


cdef bint has_integer_weights(const float* weights, idx count) noexcept nogil:
    """Return whether `count` vectors hold small integers, not all zero. Sums of those must be exact."""
    cdef unsigned nonzero_lanes = 0
    cdef vec magnitudes
    cdef idx i
    for i in range(count):
        magnitudes = v_abs(v_load(weights + i * LANES))
        if v_nonzero_bits(magnitudes - v_min(rounded(magnitudes), v_splat(MAX_INTEGER_WEIGHT))):
            return False
        nonzero_lanes |= v_nonzero_bits(magnitudes)
    return nonzero_lanes != 0


cdef inline const float* locate_tap(const Filter* f, const float* source, const OutputPixel* pixel, idx ky,
                                    idx kx) noexcept nogil:
    """Return the address of channel 0 of the input that a tap reads, or NULL in the padding."""
    cdef idx y = pixel.y * f.y.stride - f.y.before + ky * f.y.dilation
    cdef idx x = pixel.x * f.x.stride - f.x.before + kx * f.x.dilation
    if not (0 <= y < f.y.size and 0 <= x < f.x.size):
        return NULL
    if f.reading == BUNDLES:
        return source + (pixel.image * f.channels * f.y.size + y) * f.x.size + x
    return source + ((pixel.image * f.y.size + y) * f.x.size + x) * LANES


cdef bint window_has_nan(const Filter* f, Planes source, const OutputPixel* pixel) noexcept nogil:
    """Such an output is NaN by either algorithm, so it is not recomputed. `source` is blocked."""
    cdef const float* tap
    cdef idx ky, kx, block
    for ky in range(f.y.kernel):
        for kx in range(f.x.kernel):
            tap = locate_tap(f, source.data, pixel, ky, kx)
            for block in range(ceil_div(f.channels, LANES) if tap else 0):
                if v_any_nan(load_up_to(tap + block * source.plane, f.channels - block * LANES)):
                    return True
    return False


cdef void flush_queue(DirectQueue* queue) noexcept nogil:
    """Convolve the queued outputs in one register tile, and store them with the in-register epilogue."""
    cdef const Filter* f = queue.filter
    cdef idx segment_size = 1 if f.reading == BUNDLES else LANES  # channels that are adjacent in the source
    cdef idx tap_count = f.y.kernel * f.x.kernel, tap, segment, channel, tap_step
    cdef const float* taps[QUEUE_CAPACITY]
    cdef const float* inputs[QUEUE_CAPACITY]
    cdef const float* weights
    cdef float[LANES] padding
    cdef vec[QUEUE_CAPACITY] sums
    cdef vec weight
    cdef int i
    v_store(padding, v_splat(0))
    for i in range(QUEUE_CAPACITY):
        sums[i] = v_splat(0)
    for tap in range(tap_count):
        for i in range(QUEUE_CAPACITY):
            taps[i] = locate_tap(f, queue.source.data, &queue.pixels[min(i, queue.count - 1)], tap // f.x.kernel,
                                 tap % f.x.kernel)
        for segment in range(ceil_div(f.channels, segment_size)):
            weights = queue.weights + packed_row(segment * segment_size, f.channels, tap_count, &tap_step)
            weights += tap * tap_step
            for i in range(QUEUE_CAPACITY):
                inputs[i] = taps[i] + segment * queue.source.plane if taps[i] else &padding[0]
            for channel in range(min(segment_size, f.channels - segment * segment_size)):
                weight = v_load(weights + channel * LANES)
                for i in range(QUEUE_CAPACITY):
                    sums[i] = v_accumulate(v_splat(inputs[i][channel]), weight, sums[i])
    for i in range(QUEUE_CAPACITY):
        if i < queue.count:
            end_vector(queue.ending, queue.target, queue.pixels[i].offset, sums[i] + queue.ending.bias)
    queue.count = 0


cdef inline void enqueue_pixel(DirectQueue* queue, OutputPixel pixel) noexcept nogil:
    queue.pixels[queue.count] = pixel
    queue.count += 1
    if queue.count == QUEUE_CAPACITY:
        flush_queue(queue)
