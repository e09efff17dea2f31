# Tensors of 8-bit codes, each of which stands for (code - zero) * scale.
#
# They are blocked tensors of 32-bit words, with four neighbouring channels to a word. So a vector holds a pixel of
# four blocks of channels, and whatever moves floats moves codes too.

cdef struct Codes:
    Tensor tensor
    float scale, zero

cdef struct Coding:
    Tensor values, gate  # the optional gate has a factor per image and channel
    Codes codes
    bint decodes
    idx pixels, area, blocks, task_pixels

cdef struct PlanarCoding:  # from plain [image][channel][pixel] of up to four channels, to words [image][pixel]
    Slot values
    Codes codes
    idx images, channels, area, task_pixels

cdef enum:
    CODE_STEP = 4 * LANES  # bytes from one pixel to the next


cdef inline unsigned char* block_of_codes(Planes words, idx block) noexcept nogil:
    return <unsigned char*>(words.data + (block >> 2) * words.plane) + (block & 3) * LANES


cdef inline unsigned char* locate_codes(const Task* task, const Codes* codes, idx block, idx pixel) noexcept nogil:
    return block_of_codes(locate(task, codes.tensor, 0, pixel), block)


cdef inline vec code_of(vec steps, vec zero) noexcept nogil:
    """In the low byte, from a multiple of the scale that lies within the codes' range. Ties go to the even step."""
    return (steps + v_splat(ROUNDER)) + zero


cdef inline vec nearest_code(vec x, vec inverse_scale, vec zero) noexcept nogil:
    return code_of(clamp(x * inverse_scale, -zero, v_splat(255) - zero), zero)


cdef void encode(unsigned char* target, const float* source, idx count, const Codes* codes,
                 const float* gate) noexcept nogil:
    cdef vec factor = v_splat(1 / codes.scale), zero = v_splat(codes.zero)
    cdef idx i
    if gate:
        factor = factor * v_load(gate)
    for i in range(count):
        v_store_low_bytes(target + i * CODE_STEP, nearest_code(v_load(source + i * LANES), factor, zero))


cdef void decode(float* target, const unsigned char* source, idx count, const Codes* codes, bint adds) noexcept nogil:
    cdef vec scale = v_splat(codes.scale), zero = v_splat(codes.zero), x
    cdef idx i
    for i in range(count):
        x = (v_load_bytes(source + i * CODE_STEP) - zero) * scale
        v_store(target + i * LANES, x + v_load(target + i * LANES) if adds else x)


cdef void coding_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Coding* p = <const Coding*>parameters
    cdef idx block_tasks = ceil_div(p.blocks, 4), block, count
    cdef Range pixels = piece(p.pixels, p.task_pixels, task.index // block_tasks)
    cdef Range blocks = piece(p.blocks, 4, task.index % block_tasks)
    cdef unsigned char* codes
    cdef float* values
    while pixels.start < pixels.stop:
        count = min(pixels.stop - pixels.start, p.area - pixels.start % p.area)
        for block in range(blocks.start, blocks.stop):
            codes = locate_codes(task, &p.codes, block, pixels.start)
            values = locate(task, p.values, block, pixels.start).data
            if p.decodes:
                decode(values, codes, count, &p.codes, False)
            else:
                encode(codes, values, count, &p.codes, optional(task, p.gate, block, pixels.start // p.area))
        pixels.start += count


def coding(Coding p):
    return step(coding_task, &p, sizeof(p), ceil_div(p.pixels, p.task_pixels) * ceil_div(p.blocks, 4), 0)


cdef void planar_coding_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const PlanarCoding* p = <const PlanarCoding*>parameters
    cdef idx pixel_tasks = ceil_div(p.area, p.task_pixels), image = task.index // pixel_tasks, channel
    cdef Range pixels = piece(p.area, p.task_pixels, task.index % pixel_tasks)
    cdef const float* source = floats(task, p.values) + image * p.channels * p.area
    cdef float* target = floats(task, p.codes.tensor.slot) + image * p.area
    cdef vec factor = v_splat(1 / p.codes.scale), zero = v_splat(p.codes.zero), word, x
    while pixels.start < pixels.stop:
        word = v_splat(0)
        for channel in range(p.channels):
            x = load_up_to(source + channel * p.area + pixels.start, pixels.stop - pixels.start)
            word = v_or(word, v_field(nearest_code(x, factor, zero), 8, channel))
        store_up_to(target + pixels.start, word, pixels.stop - pixels.start)
        pixels.start += LANES


def planar_coding(PlanarCoding p):
    return step(planar_coding_task, &p, sizeof(p), p.images * ceil_div(p.area, p.task_pixels), 0)
