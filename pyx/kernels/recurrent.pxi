# The recurrence of an LSTM or GRU with the usual activations. A task takes a few sequences of one direction
# through every step. The operator's docstring gives the layouts; weights are packed with one group per gate.

cdef struct Recurrence:
    Slot projected, weights, hidden, cell, reset_bias  # the last three are optional
    Slot states, last_hidden, last_cell
    bint lstm, reverse, linear_before_reset
    idx steps, batch, directions, units, task_rows


cdef inline vec sigmoid(vec x) noexcept nogil:
    return function_of(SIGMOID, x, x, x)


cdef inline vec tanh(vec x) noexcept nogil:
    return function_of(TANH, x, x, x)


cdef inline void project(const Recurrence* p, const float* weights, float* source, float* sums, idx rows,
                         Range gates) noexcept nogil:
    cdef idx blocks = ceil_div(p.units, LANES), plane = p.task_rows * LANES
    cdef Product product
    set_depth(&product, p.units, 1)
    product.weight_step, product.epilogue, product.resume = p.units * LANES, NULL, False
    product.weights = product.next_weights = weights + gates.start * blocks * product.weight_step
    product.source, product.target = planes(source, plane), planes(sums + gates.start * blocks * plane, plane)
    multiply(&product, rows, (gates.stop - gates.start) * blocks)


cdef void recurrence_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const Recurrence* p = <const Recurrence*>parameters
    cdef idx direction = task.index % p.directions, gates = 4 if p.lstm else 3, units = p.units
    cdef Range share = piece(p.batch, p.task_rows, task.index // p.directions)
    cdef idx rows = share.stop - share.start, blocks = ceil_div(units, LANES), size = blocks * p.task_rows * LANES
    cdef const float* weights = floats(task, p.weights) + direction * gates * blocks * units * LANES
    cdef float* hidden = <float*>task.scratch  # all [block][row][LANES]
    cdef float* cell = hidden + size           # a GRU keeps its reset state here
    cdef float* sums = cell + size             # one after another for each gate
    cdef idx first = (direction * p.batch + share.start) * units, i, t, row, block, at, left, gate, own
    cdef bint two_rounds = not p.lstm and not p.linear_before_reset
    cdef const float* x
    cdef vec[4] inputs
    cdef vec h, c, carried
    for row in range(rows):
        for block in range(blocks):
            at, own, left = (block * p.task_rows + row) * LANES, row * units + block * LANES, units - block * LANES
            v_store(hidden + at, load_up_to(floats(task, p.hidden) + first + own, left) if p.hidden else v_splat(0))
            v_store(cell + at, load_up_to(floats(task, p.cell) + first + own, left) if p.cell else v_splat(0))

    for i in range(p.steps):
        t = p.steps - 1 - i if direction or p.reverse else i
        x = floats(task, p.projected) + ((t * p.batch + share.start) * p.directions + direction) * gates * units
        project(p, weights, hidden, sums, rows, between(0, 2 if two_rounds else gates))
        if two_rounds:
            for row in range(rows):
                for block in range(blocks):
                    at = (block * p.task_rows + row) * LANES
                    c = load_up_to(x + (row * p.directions * gates + 1) * units + block * LANES, units - block * LANES)
                    v_store(cell + at, sigmoid(c + v_load(sums + size + at)) * v_load(hidden + at))
            project(p, weights, cell, sums, rows, between(2, 3))
        for row in range(rows):
            for block in range(blocks):
                at, own, left = (block * p.task_rows + row) * LANES, row * units + block * LANES, units - block * LANES
                for gate in range(gates):
                    inputs[gate] = load_up_to(x + (row * p.directions * gates + gate) * units + block * LANES, left)
                    if p.lstm or gate < 2:
                        inputs[gate] = inputs[gate] + v_load(sums + gate * size + at)
                if p.lstm:
                    c = v_fma(sigmoid(inputs[2]), v_load(cell + at), sigmoid(inputs[0]) * tanh(inputs[3]))
                    h = sigmoid(inputs[1]) * tanh(c)
                    v_store(cell + at, c)
                    if i == p.steps - 1:
                        store_up_to(floats(task, p.last_cell) + first + own, c, left)
                else:
                    carried = v_load(sums + 2 * size + at)
                    if p.linear_before_reset:
                        if p.reset_bias:
                            carried = carried + load_up_to(
                                floats(task, p.reset_bias) + direction * units + block * LANES, left)
                        carried = carried * sigmoid(inputs[1])
                    h = tanh(inputs[2] + carried)
                    h = v_fma(sigmoid(inputs[0]), v_load(hidden + at) - h, h)
                v_store(hidden + at, h)
                store_up_to(floats(task, p.states) + t * p.directions * p.batch * units + first + own, h, left)
                if i == p.steps - 1:
                    store_up_to(floats(task, p.last_hidden) + first + own, h, left)


def recurrence(Recurrence p):
    scratch = 6 * ceil_div(p.units, LANES) * p.task_rows * LANES
    return step(recurrence_task, &p, sizeof(p), p.directions * ceil_div(p.batch, p.task_rows), scratch)
