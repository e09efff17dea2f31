# activation((a op b) + addend), or with a * b + c, over three outer loops and a contiguous inner one.
# The loops describe plain and blocked tensors alike.

cpdef enum Arithmetic:
    UNARY
    ADD
    SUB
    MUL
    DIV
    MAX
    MIN
    PRELU
    LESS  # comparisons give 1 or 0
    LESS_EQUAL
    EQUAL
    MUL_ADD
    WHERE  # b where a is not 0, or else c
    SLOPE  # a is a gradient, which goes back through the activation that saved b

cpdef enum Inner:  # what an operand supplies along the inner loop
    STREAM
    SCALAR
    VECTOR      # one vector, repeated: a value per channel of a blocked tensor
    FIRST_LANE  # a blocked tensor with one channel, for every channel

cdef struct Operand:
    Slot slot
    Inner inner
    idx[3] steps

cdef struct Elementwise:
    Arithmetic arithmetic
    Activation activation
    Operand a, b, c, addend, target
    idx[3] sizes
    idx length  # of the inner loop, in floats
    idx task_rows, task_length  # task_length is a multiple of LANES
    bint cold  # whether the target, unless it replaces an operand, is unlikely to be in cache

cdef enum:
    STRETCH = 1024  # floats between the arithmetic and the activation


cdef inline vec arithmetic_of(Arithmetic arithmetic, vec a, vec b, vec c) noexcept nogil:
    if arithmetic == ADD:
        return a + b
    if arithmetic == SUB:
        return a - b
    if arithmetic == MUL:
        return a * b
    if arithmetic == DIV:
        return a / b
    if arithmetic == MAX:
        return max_or_nan(a, b)
    if arithmetic == MIN:
        return v_or_nan(v_min(a, b), a)
    if arithmetic == PRELU:
        return v_where_less(a, v_splat(0), a * b, a)
    if arithmetic == LESS:
        return v_where_less(a, b, v_splat(1), v_splat(0))
    if arithmetic == LESS_EQUAL:
        return v_where_less(a, b, v_splat(1), v_where_equal(a, b, v_splat(1), v_splat(0)))
    if arithmetic == EQUAL:
        return v_where_equal(a, b, v_splat(1), v_splat(0))
    if arithmetic == WHERE:
        return v_where_equal(a, v_splat(0), c, b)
    return v_fma(a, b, c)


cdef inline bint combine_if(Arithmetic constant, Arithmetic arithmetic, const Stream* streams, float* target,
                            idx count) noexcept nogil:
    cdef Stream a = streams[0], b = streams[1], c = streams[2 if constant >= MUL_ADD else 1]
    cdef idx i
    if arithmetic != constant:
        return False
    for i in range(count):
        v_store(target + i * LANES, arithmetic_of(constant, v_load(a.data + i * a.step), v_load(b.data + i * b.step),
                                                  v_load(c.data + i * c.step)))
    return True


cdef void combine(const Elementwise* p, const Stream* streams, float* target, idx count) noexcept nogil:
    cdef Arithmetic op = p.arithmetic
    cdef Stream[2] terms
    if op == SLOPE:
        backpropagate(&p.activation, streams[0], streams[1], target, count)
        return
    cdef bint combined = (
        combine_if(ADD, op, streams, target, count) or combine_if(MUL, op, streams, target, count)
        or combine_if(MUL_ADD, op, streams, target, count) or combine_if(SUB, op, streams, target, count)
        or combine_if(DIV, op, streams, target, count) or combine_if(PRELU, op, streams, target, count)
        or combine_if(MAX, op, streams, target, count) or combine_if(MIN, op, streams, target, count)
        or combine_if(WHERE, op, streams, target, count) or combine_if(LESS, op, streams, target, count)
        or combine_if(LESS_EQUAL, op, streams, target, count) or combine_if(EQUAL, op, streams, target, count))
    cdef Span span = span_of(&p.activation, target, target, count)
    if p.addend.slot:
        terms[0], terms[1].data, terms[1].step = streams[3], target, LANES
        combine_if(ADD, ADD, terms, target, count)
    if not combined and streams[0].step:
        span.source = streams[0].data
    elif not combined:
        fill_vectors(target, count, v_load(streams[0].data))
    if span.source != target or p.activation.kind != IDENTITY:
        activate(p.activation.kind, &span)


cdef inline Stream stream_of(const Operand* operand, const float* row, idx start, idx length,
                             float* buffer) noexcept nogil:
    """`length` is whole vectors, or less than one."""
    cdef Stream stream
    cdef idx i
    stream.data, stream.step = buffer, LANES
    if operand.inner == STREAM and length >= LANES:
        stream.data = row + start
    elif operand.inner == STREAM:
        v_store(buffer, v_load_part(row + start, length))
    elif operand.inner == VECTOR:
        stream.data, stream.step = row, 0
    elif operand.inner == SCALAR:
        v_store(buffer, v_splat(row[0]))
        stream.step = 0
    else:
        for i in range(length // LANES):
            v_store(buffer + i * LANES, v_splat(row[start + i * LANES]))
    return stream


cdef inline float* row_of(const Task* task, const Operand* operand, const idx* position) noexcept nogil:
    return (floats(task, operand.slot) + position[0] * operand.steps[0] + position[1] * operand.steps[1]
            + position[2] * operand.steps[2])


cdef void elementwise_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Elementwise* p = <const Elementwise*>parameters
    cdef idx total_rows = p.sizes[0] * p.sizes[1] * p.sizes[2], row_tasks = ceil_div(total_rows, p.task_rows)
    cdef Range rows = piece(total_rows, p.task_rows, task.index % row_tasks)
    cdef Range share = piece(p.length, p.task_length, task.index // row_tasks)
    cdef idx[3] position = [rows.start // p.sizes[2] // p.sizes[1], rows.start // p.sizes[2] % p.sizes[1],
                            rows.start % p.sizes[2]]
    cdef const Operand* operands[4]
    cdef Stream[4] streams
    cdef float* scratch = <float*>task.scratch
    cdef float* target
    cdef idx _, start, length
    cdef int k
    cdef bint cold = p.cold
    operands[0], operands[1], operands[2], operands[3] = &p.a, &p.b, &p.c, &p.addend
    for k in range(3):
        cold &= floats(task, operands[k].slot) != floats(task, p.target.slot)
    keep_subnormals(p.arithmetic != SLOPE)
    for _ in range(rows.start, rows.stop):
        start = share.start
        while start < share.stop:
            length = min(share.stop - start, <idx>STRETCH)
            if length > LANES:
                length -= length % LANES
            for k in range(4):
                if operands[k].slot:
                    streams[k] = stream_of(operands[k], row_of(task, operands[k], position), start, length,
                                           scratch + k * STRETCH)
            target = row_of(task, &p.target, position) + start
            if length >= LANES and not cold:
                combine(p, streams, target, length // LANES)
            else:
                combine(p, streams, scratch + 4 * STRETCH, ceil_div(length, LANES))
                copy_cold(target, scratch + 4 * STRETCH, length)
            start += length
        for k in range(2, -1, -1):
            position[k] += 1
            if position[k] < p.sizes[k]:
                break
            position[k] = 0
    keep_subnormals(False)
    end_streaming()


def elementwise(Elementwise p):
    tasks = ceil_div(p.sizes[0] * p.sizes[1] * p.sizes[2], p.task_rows) * ceil_div(p.length, p.task_length)
    return step(elementwise_task, &p, sizeof(p), tasks, 5 * STRETCH)
