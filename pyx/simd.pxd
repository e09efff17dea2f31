cdef extern from "simd.h" nogil:
    # Declared as scalars so that Cython passes arithmetic operators through to the C vector types.
    ctypedef float vec
    ctypedef int ivec

    enum:
        LANES
        REGISTERS
        ROWS_1
        ROWS_2
        ROWS_3
        ROWS_4
        UNROLL
        PANEL_BLOCKS
        PIXEL_COST
        GROUP_COST
        HAS_SCALING
        VNNI_BUILT

    vec v_load(const float*)
    vec v_load_part(const float*, int count)
    vec v_load_evens(const float*)
    ivec v_load_indices(const int*)
    void v_store(float*, vec)
    void v_store_part(float*, vec, int count)
    vec v_splat(float)
    vec v_splat_pair(const float*)
    float v_first(vec)
    ivec v_lanes()

    vec v_fma(vec, vec, vec)
    vec v_accumulate(vec, vec, vec)
    vec v_accumulate_from(vec, const vec*, vec)
    vec v_max(vec, vec)
    vec v_min(vec, vec)
    vec v_max_bits(vec, vec)
    vec v_abs(vec)
    vec v_or(vec, vec)
    vec v_with_sign(vec, vec)
    vec v_sqrt(vec)
    vec v_nearest_exponent(vec)
    vec v_near_one(vec)
    vec v_exponent_from_bits(vec)
    vec v_fraction(vec)
    vec v_scale(vec, vec)
    vec v_rough_inverse(vec)

    vec v_where_less(vec, vec, vec, vec)
    vec v_where_equal(vec, vec, vec, vec)
    vec v_where_index(ivec, vec, vec)
    vec v_keep_first(int count, vec, vec)
    vec v_or_nan(vec, vec)
    bint v_any_nan(vec)
    unsigned v_nonzero_bits(vec)
    unsigned v_less_bits(vec, vec)
    int count_bits(unsigned long long)
    int lowest_bit(unsigned long long)

    vec v_permute(vec, ivec)
    vec v_permute_halves(vec, ivec)
    vec v_zip_low(vec, vec)
    vec v_zip_high(vec, vec)
    vec v_evens(vec, vec)
    vec v_odds(vec, vec)
    vec v_swap_upper(vec, vec, int)
    vec v_swap_lower(vec, vec, int)

    vec v_splat_bits(unsigned)
    vec v_from_integers(vec)
    vec v_load_bytes(const unsigned char*)
    void v_store_low_bytes(unsigned char*, vec)
    vec v_saturated_bytes(vec, vec, vec, vec, int zero)
    vec v_field(vec, int width, int index)
    vec v_even_bytes(vec)
    vec v_odd_bytes(vec)
    vec v_dot_shorts(vec, vec, vec)
    vec v_vnni_bytes(vec, vec, vec)
    vec v_vnni_shorts(vec, vec, vec)
    bint cpu_has_vnni()

    const vec* in_register(const vec*)
    void prefetch_l1(const void*)
    void prefetch_l2(const void*)
    void v_stream(float*, vec)
    void end_streaming()

    const unsigned long long FP_DEFAULT, FP_KERNELS
    void fp_set(unsigned long long mode)
