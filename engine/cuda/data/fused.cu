// The frame of every generated kernel, which fused.py fills in.
// Results are [group][row][column], or as sums [group][share][sum][column]. A block is `height` rows of `width`
// threads. Each thread keeps to LANES columns, so whatever depends on the column alone is computed once.

constexpr int LANES = $lanes, THREADS = $threads;
#define SUMS $sums

struct alignas(4 * LANES) Lanes {
    float at[LANES];
};

#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; lane++)

__device__ inline Lanes filled(float number) {
    Lanes x;
    EACH_LANE x.at[lane] = number;
    return x;
}

__device__ inline Lanes gathered(const float* first, Size step) {
    Lanes x;
    EACH_LANE x.at[lane] = first[lane * step];
    return x;
}

struct Arguments {
    Size columns, rows, width, height, tiles, shares, each;
    Size sizes[$sizes];
    float numbers[$numbers];
};

extern "C" __global__ void __launch_bounds__(THREADS) $name(const Arguments a, $pointers) {
    const Size across = (Size)threadIdx.x % a.width, down = (Size)threadIdx.x / a.width;
    const Size column = ((Size)blockIdx.x % a.tiles * a.width + across) * LANES, part = (Size)blockIdx.x / a.tiles;
    const Size start = part / a.shares * a.rows, first = start + part % a.shares * a.each * a.height;
    const Size end = first + a.each * a.height < start + a.rows ? first + a.each * a.height : start + a.rows;
#if SUMS
    __shared__ Lanes shared[SUMS][THREADS];
    Lanes sums[SUMS] = {};
#endif
    if (column < a.columns) {
        $before
        _Pragma("unroll $unroll") for (Size row = first + down; row < end; row += a.height) {
            $within
        }
    }
#if SUMS
    for (int sum = 0; sum < SUMS; sum++) shared[sum][threadIdx.x] = sums[sum];
    __syncthreads();
    if (column >= a.columns || down >= SUMS) return;
    Lanes total = {};
    for (Size row = 0; row < a.height; row++) EACH_LANE total.at[lane] += shared[down][row * a.width + across].at[lane];
    *(Lanes*)(y0 + (part * SUMS + down) * a.columns + column) = total;
#endif
}
