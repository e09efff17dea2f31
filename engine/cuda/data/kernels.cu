// Each thread computes one element, so no kernel shares memory, synchronises or uses atomics.
// Images are [image][row][column][channel], and filters are [row][column][channel in its group][filter].

#define KERNEL(name, ...) extern "C" __global__ void name(Size count, __VA_ARGS__)
#define THIS_ELEMENT(i) \
    const Size i = (Size)blockIdx.x * blockDim.x + threadIdx.x; \
    if (i >= count) return

// The window of one output pixel. Pixels are counted through the whole batch.
struct Window {
    Axis rows, columns;
    bool transposed;
    Size image, row, column;

    __device__ Window(Axis rows, Axis columns, bool transposed, Size pixel)
        : rows(rows), columns(columns), transposed(transposed), image(pixel / columns.out / rows.out),
          row(pixel / columns.out % rows.out), column(pixel % columns.out) {}

    __device__ Size source(Size tap_row, Size tap_column) const {
        const Size y = rows.source(row, tap_row, transposed), x = columns.source(column, tap_column, transposed);
        return y < 0 || x < 0 ? -1 : (image * rows.size + y) * columns.size + x;
    }

    // Calls visit(tap, input pixel) for each tap that meets the image.
    template <typename Visit> __device__ void each_tap(Visit visit) const {
        for (Size tap_row = 0; tap_row < rows.kernel; tap_row++)
            for (Size tap_column = 0; tap_column < columns.kernel; tap_column++) {
                const Size pixel = source(tap_row, tap_column);
                if (pixel >= 0) visit(tap_row * columns.kernel + tap_column, pixel);
            }
    }
};

#define GEOMETRY \
    Size height, Size out_height, Size kernel_height, Size row_stride, Size row_dilation, Size top, Size width, \
    Size out_width, Size kernel_width, Size column_stride, Size column_dilation, Size left, Size transposed
#define WINDOW_OF(pixel) \
    Window({height, out_height, kernel_height, row_stride, row_dilation, top}, \
           {width, out_width, kernel_width, column_stride, column_dilation, left}, transposed != 0, pixel)

// patches: [output pixel, from `first`][tap][channel]
KERNEL(gather_patches, const float* x, float* patches, Size first, Size channels, GEOMETRY) {
    THIS_ELEMENT(i);
    const Size taps = kernel_height * kernel_width, tap = i / channels % taps;
    const Size pixel = WINDOW_OF(first + i / channels / taps).source(tap / kernel_width, tap % kernel_width);
    patches[i] = pixel < 0 ? 0.0f : x[pixel * channels + i % channels];
}

KERNEL(convolve, const float* x, const float* weight, float* y, Size channels, Size filters, Size groups, GEOMETRY) {
    THIS_ELEMENT(i);
    const Size filter = i % filters, depth = channels / groups, first = filter / (filters / groups) * depth;
    float sum = 0.0f;
    WINDOW_OF(i / filters).each_tap([&](Size tap, Size pixel) {
        for (Size c = 0; c < depth; c++)
            sum += x[pixel * channels + first + c] * weight[(tap * depth + c) * filters + filter];
    });
    y[i] = sum;
}

// parts: [share][tap][channel in its group][filter], where a share is `each` of dy's `pixels`
KERNEL(weight_gradient, const float* x, const float* dy, float* parts, Size pixels, Size each, Size channels,
       Size filters, Size groups, GEOMETRY) {
    THIS_ELEMENT(i);
    const Size filter = i % filters, depth = channels / groups, taps = kernel_height * kernel_width;
    const Size channel = filter / (filters / groups) * depth + i / filters % depth;
    const Size tap = i / filters / depth % taps, first = i / filters / depth / taps * each;
    float sum = 0.0f;
    for (Size output = first; output < first + each && output < pixels; output++) {
        const Size pixel = WINDOW_OF(output).source(tap / kernel_width, tap % kernel_width);
        if (pixel >= 0) sum += x[pixel * channels + channel] * dy[output * filters + filter];
    }
    parts[i] = sum;
}

// x: [outer][size][inner] -> y: [outer][out][inner], by tables [out][taps] in which source -1 stands for `fill`
KERNEL(resample, const float* x, const Size* sources, const float* weights, float* y, float fill, Size size, Size out,
       Size inner, Size taps) {
    THIS_ELEMENT(i);
    const Size first = i / inner % out * taps;
    const float* line = x + i / inner / out * size * inner + i % inner;
    float sum = 0.0f;
    for (Size tap = first; tap < first + taps; tap++)
        sum += weights[tap] * (sources[tap] < 0 ? fill : line[sources[tap] * inner]);
    y[i] = sum;
}

// Output i of SplitMix64 seeded with the key. Two 24-bit fractions of it make a normal number by Box and Muller.
KERNEL(draw, const Size* key, float* y, Size normal) {
    THIS_ELEMENT(i);
    unsigned long long bits = *key + (i + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
    bits ^= bits >> 31;
    const float first = (bits >> 40) / 16777216.0f, second = (bits & 0xffffff) / 16777216.0f;
    y[i] = normal ? sqrtf(-2.0f * logf(1.0f - first)) * cosf(6.2831853f * second) : first;
}

// Up to 120 copies, in pieces of 16 bytes. `ends` counts the pieces up to the end of each.
struct Copies {
    Size sources[120], targets[120], bytes[120], ends[120];
};

struct alignas(16) Piece {
    int words[4];
};

KERNEL(copy_many, const Copies copies) {
    THIS_ELEMENT(i);
    int copy = 0;
    for (int step = 64; step > 0; step /= 2)
        if (copy + step < 120 && copies.ends[copy + step - 1] <= i) copy += step;
    const Size start = 16 * (i - (copy ? copies.ends[copy - 1] : 0)), left = copies.bytes[copy] - start;
    const Size source = copies.sources[copy] + start, target = copies.targets[copy] + start;
    if (left >= 16 && (source | target) % 16 == 0)
        *(Piece*)target = *(const Piece*)source;
    else
        for (int byte = 0; byte < 16 && byte < left; byte++) ((char*)target)[byte] = ((const char*)source)[byte];
}
