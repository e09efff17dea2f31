# The one epilogue: activation(sum + bias + residual) * scale + shift + late_residual.
#
# Kernels add the bias and the residual and clamp while the sums are in registers. Whatever else is
# asked for is `finish`'s work, on spans that are still in L1.

cdef struct Epilogue:
    Slot bias, slopes, scale, shift  # one float per channel, padded to whole blocks
    Tensor residual, late_residual
    Activation activation

cdef struct Ending:  # the in-register part, for one channel block
    vec bias, low, high
    const float* residual
    bint clips


cdef inline bint needs_finish(const Epilogue* epilogue) noexcept nogil:
    return epilogue.activation.kind > CLIP or epilogue.scale or epilogue.late_residual.slot


cdef inline vec per_channel(const Task* task, Slot slot, idx block, float default) noexcept nogil:
    return v_load(floats(task, slot) + block * LANES) if slot else v_splat(default)


cdef inline const float* optional(const Task* task, Tensor tensor, idx block, idx pixel) noexcept nogil:
    return locate(task, tensor, block, pixel).data if tensor.slot else NULL


cdef inline Ending ending_of(const Epilogue* epilogue, const Task* task, idx block, idx pixel) noexcept nogil:
    cdef Ending ending
    cdef bint clips = epilogue.activation.kind == CLIP
    ending.bias = per_channel(task, epilogue.bias, block, 0)
    ending.low = v_splat(epilogue.activation.alpha if clips else -INFINITY)
    ending.high = v_splat(epilogue.activation.beta if clips else INFINITY)
    ending.clips = clips
    ending.residual = optional(task, epilogue.residual, block, pixel)
    return ending


cdef inline void end_vector(const Ending* ending, float* target, idx offset, vec value) noexcept nogil:
    """Store a sum that already includes the bias."""
    if ending.residual:
        value = value + v_load(ending.residual + offset)
    v_store(target + offset, clamp(value, ending.low, ending.high))


cdef inline void end_vectors(const Ending* ending, float* target, idx offset, vec* sums, int count) noexcept nogil:
    """The same for a constant count of neighbours, without the steps that would change nothing."""
    cdef int i
    if ending.residual:
        for i in range(count):
            sums[i] = sums[i] + v_load(ending.residual + offset + i * LANES)
    if ending.clips:
        clamp_all(sums, count, v_first(ending.low), v_first(ending.high))
    for i in range(count):
        v_store(target + offset + i * LANES, sums[i])


cdef void finish(const Epilogue* epilogue, const Task* task, idx block, idx pixel, float* target, idx count,
                 idx pixel_step) noexcept nogil:
    """Complete `count` vectors, `pixel_step` floats apart, of which the first is `pixel` of the output."""
    cdef Span span = span_of(&epilogue.activation, target, target, count)
    span.step = pixel_step
    if epilogue.slopes:
        span.alpha = per_channel(task, epilogue.slopes, block, 0)
    if epilogue.scale:
        span.scaled = True
        span.scale = per_channel(task, epilogue.scale, block, 1)
        span.shift = per_channel(task, epilogue.shift, block, 0)
    span.addend = optional(task, epilogue.late_residual, block, pixel)
    activate(IDENTITY if epilogue.activation.kind == CLIP else epilogue.activation.kind, &span)


cdef void end_row(const Epilogue* epilogue, const Task* task, idx block, idx pixel, float* target,
                  idx count) noexcept nogil:
    """The whole epilogue but the bias, for kernels that leave their sums in memory."""
    cdef Ending ending = ending_of(epilogue, task, block, pixel)
    cdef idx i
    if ending.residual or epilogue.activation.kind == CLIP:
        for i in range(count):
            end_vector(&ending, target, i * LANES, v_load(target + i * LANES))
    if needs_finish(epilogue):
        finish(epilogue, task, block, pixel, target, count, LANES)
