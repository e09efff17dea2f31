# Types and small helpers that all kernels share.

# A blocked tensor is [channel block][pixel][LANES], where pixels run over the batch and all spatial axes.
# Lanes beyond the last channel hold anything, NaN included, and never reach a result.
cdef struct Tensor:
    Slot slot
    idx plane  # floats from one channel block to the next

cdef struct Planes:  # a Tensor at an address, or rows of one in scratch
    float* data
    idx plane

# Output o reads input o * stride - before + k * dilation, for k below `kernel`.
cdef struct Axis:
    idx size, out, kernel, stride, dilation, before

cdef struct Range:
    idx start, stop

cdef enum:
    LINE = 16  # floats in a cache line
    ROUNDER = 12582912  # adding it rounds a float to an integer, and leaves that in the low bits


cdef tuple step(Kernel kernel, const void* parameters, size_t size, idx tasks, idx scratch_floats):
    return <size_t>kernel, (<const char*>parameters)[:size], tasks, scratch_floats * sizeof(float)


def address(array):
    """Of an array's first element."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    result = <size_t>view.buf
    PyBuffer_Release(&view)
    return result


cdef inline void keep_subnormals(bint enabled) noexcept nogil:
    """Tasks start with subnormals flushed to zero, and must end so. Flushing only speeds up chains of products."""
    fp_set(FP_DEFAULT if enabled else FP_KERNELS)


cdef inline float* floats(const Task* task, Slot slot) noexcept nogil:
    return <float*>task.operands[slot]


cdef inline const float* at(const float* address) noexcept nogil:
    return <const float*>in_register(<const vec*>address)


cdef inline Planes planes(float* data, idx plane) noexcept nogil:
    cdef Planes result
    result.data, result.plane = data, plane
    return result


cdef inline Planes locate(const Task* task, Tensor tensor, idx block, idx pixel) noexcept nogil:
    return planes(floats(task, tensor.slot) + block * tensor.plane + pixel * LANES, tensor.plane)


cdef inline Range between(idx start, idx stop) noexcept nogil:
    cdef Range result
    result.start, result.stop = start, stop
    return result


cdef inline idx ceil_div(idx count, idx size) noexcept nogil:
    return (count + size - 1) // size


cdef inline Range piece(idx total, idx size, idx index) noexcept nogil:
    """Piece `index` of `total` items cut into pieces of `size`."""
    return between(index * size, min((index + 1) * size, total))


cdef inline Range inside(idx offset, idx stride, idx count, idx size) noexcept nogil:
    """The i below `count` for which offset + i * stride is in [0, size)."""
    cdef idx start = 0, stop = count
    if stride == 1:
        start = min(max(-offset, 0), count)
        return between(start, max(start, min(size - offset, count)))
    if offset < 0:
        start = min(ceil_div(-offset, stride), count)
    if offset + (count - 1) * stride >= size:
        stop = ceil_div(max(size - offset, 0), stride)
    return between(start, max(start, stop))


cdef inline idx padded_plane(idx pixels) noexcept nogil:
    """Floats for a plane of scratch: an odd number of cache lines, so that planes spread over the cache's sets."""
    return (ceil_div(pixels * LANES, LINE) | 1) * LINE


cdef inline void fill_vectors(float* target, idx count, vec value) noexcept nogil:
    cdef idx i
    for i in range(count):
        v_store(target + i * LANES, value)


cdef inline void copy_vectors(float* target, const float* source, idx count, idx source_step) noexcept nogil:
    cdef idx i
    for i in range(count):
        v_store(target + i * LANES, v_load(source + i * source_step))


cdef inline void prefetch_floats(const float* start, idx count) noexcept nogil:
    cdef idx i
    for i in range(ceil_div(count, LINE)):
        prefetch_l2(start + i * LINE)


cdef inline void prefetch_data(const float* start, idx count) noexcept nogil:
    """Of activations. Where a vector is a whole line, that takes as many loads as reading them, and only slows."""
    if LANES < LINE:
        prefetch_floats(start, count)


cdef inline vec load_up_to(const float* source, idx count) noexcept nogil:
    return v_load(source) if count >= LANES else v_load_part(source, count)


cdef inline void store_up_to(float* target, vec value, idx count) noexcept nogil:
    if count >= LANES:
        v_store(target, value)
    else:
        v_store_part(target, value, count)


cdef inline void store_cold(float* target, vec value, idx count) noexcept nogil:
    """To memory that no cache holds, which an ordinary store would first read. The task must `end_streaming`."""
    if count >= LANES and <size_t>target % sizeof(vec) == 0:
        v_stream(target, value)
    else:
        store_up_to(target, value, count)


cdef inline void copy_cold(float* target, const float* source, idx count) noexcept nogil:
    cdef idx i
    for i in range(ceil_div(count, LANES)):
        store_cold(target + i * LANES, v_load(source + i * LANES), count - i * LANES)


cdef inline vec max_or_nan(vec a, vec b) noexcept nogil:
    return v_or_nan(v_max(a, b), a)


cdef inline vec clamp(vec x, vec low, vec high) noexcept nogil:
    return v_min(high, v_max(low, x))  # in this order NaN passes


cdef inline void clamp_all(vec* values, int count, float low, float high) noexcept nogil:
    """For a constant `count`. A ReLU costs one instruction each."""
    cdef int i
    for i in range(count):
        values[i] = v_max(v_splat(low), values[i])
    if high < INFINITY:
        for i in range(count):
            values[i] = v_min(v_splat(high), values[i])


cdef inline bint all_finite(Planes vectors, idx blocks, idx count) noexcept nogil:
    """Of `count` vectors in each of some blocks."""
    cdef vec bits = v_splat(0), x
    cdef idx block, i
    for block in range(blocks):
        for i in range(count):
            x = v_load(vectors.data + block * vectors.plane + i * LANES)
            bits = v_or(bits, x - x)
    return not v_any_nan(bits)
