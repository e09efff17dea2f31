# The rest of a training step: the gradients of batch norm and max pooling, and the optimiser's update.

# A task is one channel block. All but the first three tensors have one pixel.
cdef struct NormGradient:
    Tensor gradient, source, target
    Tensor scale, mean, variance, scale_gradient, bias_gradient
    Activation activation  # the gradient first goes back through it, at source * factor + offset
    Tensor factor, offset
    idx pixels, blocks
    float epsilon
    bint cold  # whether the target, unless it replaces the gradient, is unlikely to stay in cache

cdef struct FilterVariance:  # see the operator; a task is one block of filters
    Tensor source
    Slot weights, estimate, least, target
    idx pixels, channels, filters

cdef struct MaxPoolGradient:
    Tensor gradient, source, target
    Axis y, x
    idx images, blocks

cdef struct UpdateRule:  # see the operator
    float gradient_factor, l2, first_decay, first_gain, second_decay, second_gain
    float keep, direct, smoothed, root_factor, epsilon

cdef struct Update:
    Slot parameter, gradient, rule, first, second, new_parameter, new_first, new_second
    idx length, task_length


cdef inline vec one_pixel(const Task* task, Tensor tensor) noexcept nogil:
    return v_load(locate(task, tensor, task.index, 0).data) if tensor.slot else v_splat(0)


cdef inline bint norm_gradient_if(Function kind, const NormGradient* p, const Task* task) noexcept nogil:
    if kind != p.activation.kind:
        return False
    cdef const float* source = locate(task, p.source, task.index, 0).data
    cdef const float* dy = locate(task, p.gradient, task.index, 0).data
    cdef float* dx = locate(task, p.target, task.index, 0).data
    cdef vec mean = one_pixel(task, p.mean), factor = one_pixel(task, p.factor), offset = one_pixel(task, p.offset)
    cdef vec inverse = v_splat(1) / v_sqrt(one_pixel(task, p.variance) + v_splat(p.epsilon))
    cdef vec alpha = v_splat(p.activation.alpha), beta = v_splat(p.activation.beta)
    cdef vec level = v_splat(0), slope = v_splat(0), levels, slopes, x, g
    cdef bint cold = p.cold and dx != dy
    cdef Range pixels
    cdef idx stretch, i
    for stretch in range(ceil_div(p.pixels, SUM_STRETCH // 4)):
        pixels = piece(p.pixels, SUM_STRETCH // 4, stretch)
        levels = slopes = v_splat(0)
        for i in range(pixels.start, pixels.stop):
            x = v_load(source + i * LANES)
            g = gradient_of(kind, v_load(dy + i * LANES), v_fma(x, factor, offset), alpha, beta)
            levels, slopes = levels + g, v_fma(g, x - mean, slopes)
        level, slope = level + levels, slope + slopes
    v_store(locate(task, p.bias_gradient, task.index, 0).data, level)
    v_store(locate(task, p.scale_gradient, task.index, 0).data, slope * inverse)

    cdef vec gain = inverse * one_pixel(task, p.scale)
    level, slope = level / v_splat(p.pixels), -slope * inverse * inverse / v_splat(p.pixels)
    for i in range(p.pixels - 1, -1, -1):  # backwards, from what is still in cache
        x = v_load(source + i * LANES)
        g = gradient_of(kind, v_load(dy + i * LANES), v_fma(x, factor, offset), alpha, beta)
        g = v_fma(x - mean, slope, g - level) * gain
        if cold:
            store_cold(dx + i * LANES, g, LANES)
        else:
            v_store(dx + i * LANES, g)
    end_streaming()
    return True


cdef void norm_gradient_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const NormGradient* p = <const NormGradient*>parameters
    if not (norm_gradient_if(IDENTITY, p, task) or norm_gradient_if(CLIP, p, task) or norm_gradient_if(SILU, p, task)
            or norm_gradient_if(HARD_SWISH, p, task) or norm_gradient_if(LEAKY_RELU, p, task)):
        norm_gradient_if(GELU, p, task)


def norm_gradient(NormGradient p):
    return step(norm_gradient_task, &p, sizeof(p), p.blocks, 0)


cdef void filter_variance_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const FilterVariance* p = <const FilterVariance*>parameters
    cdef idx first = task.index * LANES, count = min(p.filters - first, <idx>LANES), i
    cdef vec estimate = load_up_to(floats(task, p.estimate) + first, count), squares = v_splat(0)
    cdef vec least = load_up_to(floats(task, p.least) + first, count)
    cdef float* sums = <float*>task.scratch
    cdef float* weights = sums + SUM_STRETCH * LANES
    cdef Product product
    cdef Range pixels
    if v_nonzero_bits(v_where_less(estimate, least, v_splat(1), v_splat(0))):
        transpose(weights, LANES, floats(task, p.weights) + first * p.channels, p.channels, count, p.channels, True)
        set_depth(&product, p.channels, 1)
        product.weights = product.next_weights = weights
        product.weight_step, product.target, product.epilogue, product.resume = 0, planes(sums, 0), NULL, False
        for i in range(ceil_div(p.pixels, SUM_STRETCH)):
            pixels = piece(p.pixels, SUM_STRETCH, i)
            product.source = locate(task, p.source, 0, pixels.start)
            multiply(&product, pixels.stop - pixels.start, 1)
            squares = squares + sum_of(True, sums, pixels.stop - pixels.start, LANES, v_splat(0))
    store_up_to(floats(task, p.target) + first, v_where_less(estimate, least, squares / v_splat(p.pixels), estimate),
                count)


def filter_variance(FilterVariance p):
    return step(filter_variance_task, &p, sizeof(p), ceil_div(p.filters, LANES), (SUM_STRETCH + p.channels) * LANES)


cdef void max_pool_gradient_task(const void* parameters, const Task* task) noexcept nogil:
    cdef const MaxPoolGradient* p = <const MaxPoolGradient*>parameters
    cdef Axis y = p.y, x = p.x
    cdef idx image = task.index // p.blocks, block = task.index % p.blocks, oy, ox, ky, kx, origin, at
    cdef const float* source = locate(task, p.source, block, image * y.size * x.size).data
    cdef const float* gradient = locate(task, p.gradient, block, image * y.out * x.out).data
    cdef float* target = locate(task, p.target, block, image * y.size * x.size).data
    cdef Range rows, columns
    cdef vec best, left, taken, top = v_splat(INFINITY), zero = v_splat(0)
    fill_vectors(target, y.size * x.size, zero)
    for oy in range(y.out):
        rows = inside(oy * y.stride - y.before, y.dilation, y.kernel, y.size)
        for ox in range(x.out):
            columns = inside(ox * x.stride - x.before, x.dilation, x.kernel, x.size)
            origin = (oy * y.stride - y.before) * x.size + ox * x.stride - x.before
            best, left = -top, v_load(gradient + (oy * x.out + ox) * LANES)
            for ky in range(rows.start, rows.stop):
                for kx in range(columns.start, columns.stop):
                    at = (origin + ky * y.dilation * x.size + kx * x.dilation) * LANES
                    best = v_max(best, v_min(v_load(source + at), top))  # NaN counts as the largest
            for ky in range(rows.start, rows.stop):
                for kx in range(columns.start, columns.stop):
                    at = (origin + ky * y.dilation * x.size + kx * x.dilation) * LANES
                    taken = v_where_less(v_load(source + at), best, zero, left)
                    left = v_where_less(v_load(source + at), best, left, zero)
                    v_store(target + at, v_load(target + at) + taken)


def max_pool_gradient(MaxPoolGradient p):
    return step(max_pool_gradient_task, &p, sizeof(p), p.images * p.blocks, 0)


cdef void update_task(const void* parameters, const Task* task) noexcept nogil:
    cdef Update p = (<const Update*>parameters)[0]
    cdef UpdateRule r = (<const UpdateRule*>task.operands[p.rule])[0]
    cdef Range share = piece(p.length, p.task_length, task.index)
    cdef idx i, at, left
    cdef vec parameter, g, change, moment
    for i in range(ceil_div(share.stop - share.start, LANES)):
        at = share.start + i * LANES
        left = share.stop - at
        parameter = load_up_to(floats(task, p.parameter) + at, left)
        g = load_up_to(floats(task, p.gradient) + at, left) * v_splat(r.gradient_factor)
        g = v_fma(parameter, v_splat(r.l2), g)
        change = g * v_splat(r.direct)
        if p.first:
            moment = load_up_to(floats(task, p.first) + at, left) * v_splat(r.first_decay)
            moment = v_fma(g, v_splat(r.first_gain), moment)
            store_cold(floats(task, p.new_first) + at, moment, left)
            change = v_fma(moment, v_splat(r.smoothed), change)
        if p.second:
            moment = load_up_to(floats(task, p.second) + at, left) * v_splat(r.second_decay)
            moment = v_fma(g * g, v_splat(r.second_gain), moment)
            store_cold(floats(task, p.new_second) + at, moment, left)
            change = change / v_fma(v_sqrt(moment), v_splat(r.root_factor), v_splat(r.epsilon))
        store_cold(floats(task, p.new_parameter) + at, v_fma(parameter, v_splat(r.keep), -change), left)
    end_streaming()


def update(Update p):
    return step(update_task, &p, sizeof(p), ceil_div(p.length, p.task_length), 0)
