/* The vector type and its wrappers: all that differs between the ISA builds. */
#pragma once
#include <stdint.h>
#include <string.h>

#include "fp_mode.h"

/* ROWS_n: the most pixels of a register tile that is n channel blocks wide.
   UNROLL: the channels that a tile takes between two prefetches of weights.
   PANEL_BLOCKS: the width of the product that skips the zeros of single pixels.
   PIXEL_COST, GROUP_COST: a multiply-add of the products that skip zeros, in % of a dense one. */
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, REGISTERS = 32, ROWS_1 = 14, ROWS_2 = 14, ROWS_3 = 9, ROWS_4 = 6 };
enum { UNROLL = 2, PANEL_BLOCKS = 8, PIXEL_COST = 220, GROUP_COST = 110 };
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, REGISTERS = 16, ROWS_1 = 12, ROWS_2 = 6, ROWS_3 = 4, ROWS_4 = 0 };
enum { UNROLL = 4, PANEL_BLOCKS = 12, PIXEL_COST = 118, GROUP_COST = 135 };
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
enum { LANES = 4, REGISTERS = 16, ROWS_1 = 8, ROWS_2 = 5, ROWS_3 = 3, ROWS_4 = 0 };
enum { UNROLL = 4, PANEL_BLOCKS = 12, PIXEL_COST = 130, GROUP_COST = 120 };
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint64_t pair_vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));

#define WRAPPER static inline __attribute__((always_inline))
#ifdef __clang__
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (ivec){EACH_LANE(f)})
#endif
#define LANE_INDEX(i) i
#define LANE_X(i) x
#define LANE_UPPER(i, d) ((i) & (d) ? LANES + (i) - (d) : (i))
#define LANE_LOWER(i, d) (((i) & (d) ? LANES + (i) : (i) + (d)) % (2 * LANES))
#define LANE_UPPER_1(i) LANE_UPPER(i, 1)
#define LANE_UPPER_2(i) LANE_UPPER(i, 2)
#define LANE_UPPER_4(i) LANE_UPPER(i, 4)
#define LANE_UPPER_8(i) LANE_UPPER(i, 8)
#define LANE_LOWER_1(i) LANE_LOWER(i, 1)
#define LANE_LOWER_2(i) LANE_LOWER(i, 2)
#define LANE_LOWER_4(i) LANE_LOWER(i, 4)
#define LANE_LOWER_8(i) LANE_LOWER(i, 8)
#define SHUFFLE_BY(d, a, b, f) \
    (d == 1 ? SHUFFLE(a, b, f##_1) : d == 2 ? SHUFFLE(a, b, f##_2) : d == 4 ? SHUFFLE(a, b, f##_4) : SHUFFLE(a, b, f##_8))
#define LANE_EVEN(i) (2 * i)
#define LANE_ODD(i) (2 * i + 1)
#define LANE_EVEN_OF_OVERLAP(i) (2 * i + (2 * i >= LANES))
#define LANE_ZIP_LOW(i) (i / 2 + i % 2 * LANES)
#define LANE_ZIP_HIGH(i) (LANE_ZIP_LOW(i) + LANES / 2)

WRAPPER vec v_load(const float *p) { return *(const unaligned_vec *)p; }
WRAPPER void v_store(float *p, vec x) { *(unaligned_vec *)p = x; }
WRAPPER vec v_splat(float x) { return (vec){EACH_LANE(LANE_X)}; }
WRAPPER float v_first(vec x) { return x[0]; }
WRAPPER vec v_or(vec a, vec b) { return (vec)((ivec)a | (ivec)b); }
WRAPPER vec v_abs(vec x) { return (vec)((ivec)x & INT32_MAX); }
/* Two rows of a matrix after its off-diagonal runs of d lanes have changed places. */
WRAPPER vec v_swap_upper(vec a, vec b, int d) { return SHUFFLE_BY(d, a, b, LANE_UPPER); }
WRAPPER vec v_swap_lower(vec a, vec b, int d) { return SHUFFLE_BY(d, a, b, LANE_LOWER); }
/* Two vectors interleaved, in two halves; and the way back. */
WRAPPER vec v_zip_low(vec a, vec b) { return SHUFFLE(a, b, LANE_ZIP_LOW); }
WRAPPER vec v_zip_high(vec a, vec b) { return SHUFFLE(a, b, LANE_ZIP_HIGH); }
WRAPPER vec v_evens(vec a, vec b) { return SHUFFLE(a, b, LANE_EVEN); }
WRAPPER vec v_odds(vec a, vec b) { return SHUFFLE(a, b, LANE_ODD); }
/* p[0], p[1], p[0], p[1], ... */
WRAPPER vec v_splat_pair(const float *p) { uint64_t pair; memcpy(&pair, p, 8); return (vec)((pair_vec){0} + pair); }
/* p[0], p[2], ...; reads nothing beyond the last of them. */
#if defined(__AVX2__) && !defined(__AVX512F__) /* without a shuffle across the halves, which is slow */
WRAPPER vec v_load_evens(const float *p) { return _mm256_shuffle_ps(_mm256_loadu2_m128(p + 8, p), _mm256_loadu2_m128(p + 11, p + 3), 0xD8); }
#else
WRAPPER vec v_load_evens(const float *p) { return SHUFFLE(v_load(p), v_load(p + LANES - 1), LANE_EVEN_OF_OVERLAP); }
#endif
/* The float whose exponent field is the low bits of x. */
WRAPPER vec v_exponent_from_bits(vec x) { return (vec)((uvec)x << 23); }
WRAPPER ivec v_lanes(void) { return (ivec){EACH_LANE(LANE_INDEX)}; }
WRAPPER ivec v_load_indices(const int32_t *p) { return (ivec)v_load((const float *)p); }
WRAPPER vec v_blend(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
WRAPPER vec v_where_index(ivec indices, vec a, vec b) { return v_blend(indices >= 0, a, b); }
WRAPPER vec v_where_equal(vec x, vec y, vec a, vec b) { return v_blend(x == y, a, b); }
WRAPPER vec v_with_sign(vec size, vec x) { return (vec)((ivec)size | ((ivec)x & INT32_MIN)); }
/* For a positive normal x: the e for which x / 2 ** e lies within a factor of sqrt(2) of 1, and that quotient. */
#define NEAREST_EXPONENT(x) (((ivec)((uvec)x - 0x3f3504f3)) >> 23)
WRAPPER vec v_nearest_exponent(vec x) { return __builtin_convertvector(NEAREST_EXPONENT(x), vec); }
WRAPPER vec v_near_one(vec x) { return (vec)((uvec)x - ((uvec)NEAREST_EXPONENT(x) << 23)); }
WRAPPER vec v_keep_first(int count, vec a, vec b) { return v_blend(v_lanes() < count, a, b); }
WRAPPER int count_bits(uint64_t bits) { return __builtin_popcountll(bits); }
WRAPPER int lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }
/* Keeps an address whole and its loads in place: indexing costs extra on some cores, and hoisted loads spill. */
WRAPPER const vec *in_register(const vec *p) { __asm__ volatile("" : "+r"(p)); return p; }
WRAPPER void prefetch_l1(const void *p) { __builtin_prefetch(p, 0, 3); }
WRAPPER void prefetch_l2(const void *p) { __builtin_prefetch(p, 0, 2); }

/* v_max and v_min return b if either is NaN. v_where_less(x, y, a, b) is x < y ? a : b.
   The _part functions touch only the first `count` floats; other lanes load as zero. */
#if defined(__AVX512F__)
WRAPPER vec v_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
WRAPPER vec v_max(vec a, vec b) { return _mm512_max_ps(a, b); }
WRAPPER vec v_min(vec a, vec b) { return _mm512_min_ps(a, b); }
WRAPPER vec v_sqrt(vec x) { return _mm512_sqrt_ps(x); }
WRAPPER vec v_where_less(vec x, vec y, vec a, vec b) { return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(x, y, _CMP_LT_OQ), b, a); }
WRAPPER vec v_or_nan(vec x, vec other) { return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(other, other, _CMP_UNORD_Q), x, other); }
WRAPPER int v_any_nan(vec x) { return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q); }
WRAPPER unsigned v_nonzero_bits(vec x) { return _mm512_cmp_ps_mask(x, v_splat(0), _CMP_NEQ_UQ); }
WRAPPER vec v_permute(vec x, ivec indices) { return _mm512_permutexvar_ps((__m512i)indices, x); }
WRAPPER vec v_load_part(const float *p, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, p); }
WRAPPER void v_store_part(float *p, vec x, int count) { _mm512_mask_storeu_ps(p, (1u << count) - 1, x); }
#else
WRAPPER vec v_or_nan(vec x, vec other) { return (vec)((ivec)x | (other != other)); }
WRAPPER void v_store_part(float *p, vec x, int count) { for (int i = 0; i < LANES; i++) if (i < count) p[i] = x[i]; }
#if defined(__AVX2__)
WRAPPER vec v_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
WRAPPER vec v_max(vec a, vec b) { return _mm256_max_ps(a, b); }
WRAPPER vec v_min(vec a, vec b) { return _mm256_min_ps(a, b); }
WRAPPER vec v_sqrt(vec x) { return _mm256_sqrt_ps(x); }
WRAPPER vec v_where_less(vec x, vec y, vec a, vec b) { return _mm256_blendv_ps(b, a, (vec)(x < y)); }
WRAPPER int v_any_nan(vec x) { return _mm256_movemask_ps((vec)(x != x)); }
WRAPPER unsigned v_nonzero_bits(vec x) { return _mm256_movemask_ps((vec)(x != 0)); }
WRAPPER vec v_permute(vec x, ivec indices) { return _mm256_permutevar8x32_ps(x, (__m256i)indices); }
WRAPPER vec v_load_part(const float *p, int count) { return _mm256_maskload_ps(p, (__m256i)(v_lanes() < count)); }
#else
#if defined(__aarch64__)
#include <arm_neon.h>
WRAPPER vec v_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
#else
WRAPPER vec v_fma(vec a, vec b, vec c) { return a * b + c; }
#endif
#define LANE_SQRT(i) __builtin_sqrtf(x[i])
#define LANE_PERMUTE(i) x[indices[i] & (LANES - 1)]
#define LANE_PART(i) (i < count ? p[i] : 0)
WRAPPER vec v_where_less(vec x, vec y, vec a, vec b) { return v_blend(x < y, a, b); }
WRAPPER vec v_max(vec a, vec b) { return v_where_less(b, a, a, b); }
WRAPPER vec v_min(vec a, vec b) { return v_where_less(a, b, a, b); }
WRAPPER vec v_sqrt(vec x) { return (vec){EACH_LANE(LANE_SQRT)}; }
WRAPPER int v_any_nan(vec x) { ivec nan = x != x; return nan[0] | nan[1] | nan[2] | nan[3]; }
WRAPPER unsigned v_nonzero_bits(vec x) { ivec bit = (x != 0) & (ivec){1, 2, 4, 8}; return bit[0] | bit[1] | bit[2] | bit[3]; }
WRAPPER vec v_permute(vec x, ivec indices) { return (vec){EACH_LANE(LANE_PERMUTE)}; }
WRAPPER vec v_load_part(const float *p, int count) { return (vec){EACH_LANE(LANE_PART)}; }
#endif
#endif

/* v_max_bits orders by bit pattern, which for magnitudes puts NaN above infinity. v_less_bits has a bit for each lane
   in which a < b. */
#if defined(__AVX512F__)
WRAPPER vec v_max_bits(vec a, vec b) { return (vec)_mm512_max_epi32((__m512i)a, (__m512i)b); }
WRAPPER unsigned v_less_bits(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
#elif defined(__AVX2__)
WRAPPER vec v_max_bits(vec a, vec b) { return (vec)_mm256_max_epi32((__m256i)a, (__m256i)b); }
WRAPPER unsigned v_less_bits(vec a, vec b) { return _mm256_movemask_ps((vec)(a < b)); }
#else
WRAPPER vec v_max_bits(vec a, vec b) { return v_blend((ivec)a > (ivec)b, a, b); }
WRAPPER unsigned v_less_bits(vec a, vec b) { return v_nonzero_bits((vec)((a < b) & (ivec)v_splat(1))); }
#endif

/* A store to an aligned address that goes past the cache. Other threads may read it only after `end_streaming`. */
#if defined(__AVX512F__)
WRAPPER void v_stream(float *p, vec x) { _mm512_stream_ps(p, x); }
#elif defined(__AVX2__)
WRAPPER void v_stream(float *p, vec x) { _mm256_stream_ps(p, x); }
#else
#define v_stream v_store
#endif
#if defined(__AVX2__)
#define end_streaming _mm_sfence
#else
#define end_streaming() ((void)0)
#endif

/* x - floor(x), a * 2 ** floor(x) and 1 / x to 14 bits: only where each is one instruction. */
#if defined(__AVX512F__)
enum { HAS_SCALING = 1 };
WRAPPER vec v_fraction(vec x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
WRAPPER vec v_scale(vec a, vec x) { return _mm512_scalef_ps(a, x); }
WRAPPER vec v_rough_inverse(vec x) { return _mm512_rcp14_ps(x); }
#else
enum { HAS_SCALING = 0 };
#define v_fraction(x) (__builtin_trap(), x)
#define v_scale(a, x) v_fraction(x)
#define v_rough_inverse v_fraction
#endif

/* v_permute where no lane leaves its half of the vector. */
#if defined(__AVX2__) && !defined(__AVX512F__)
WRAPPER vec v_permute_halves(vec x, ivec indices) { return _mm256_permutevar_ps(x, (__m256i)indices); }
#else
#define v_permute_halves v_permute
#endif

/* v_fma for a sum in a register tile. Left to itself, the compiler moves sums between registers and spills some. */
#if defined(__AVX2__)
WRAPPER vec v_accumulate(vec a, vec b, vec sum) { __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); return sum; }
WRAPPER vec v_accumulate_from(vec a, const vec *b, vec sum) { __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "m"(*b)); return sum; }
#else
#define v_accumulate v_fma
#define v_accumulate_from(a, b, sum) v_fma(a, *(b), sum)
#endif

/* Integers travel in `vec`, four bytes or two shorts to a lane. A dot product adds a lane's products to its 32-bit sum;
   `x` has unsigned bytes and `w` signed ones. None saturates. */
typedef int16_t short_vec __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_short_vec __attribute__((vector_size(4 * LANES)));
#if defined(__AVX512F__)
WRAPPER ivec v_widen(const uint8_t *p) { return (ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p)); }
WRAPPER void v_store_low_bytes(uint8_t *p, vec x) { _mm_storeu_si128((__m128i *)p, _mm512_cvtepi32_epi8((__m512i)x)); }
#elif defined(__AVX2__)
WRAPPER ivec v_widen(const uint8_t *p) { return (ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)p)); }
WRAPPER void v_store_low_bytes(uint8_t *p, vec x) {
    __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64((__m128i *)p, _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
#else
#if defined(__aarch64__)
WRAPPER ivec v_pair_sums(short_vec x, short_vec w) { return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(w)), vmull_high_s16(x, w)); }
#else
#include <emmintrin.h>
WRAPPER ivec v_pair_sums(short_vec x, short_vec w) { return (ivec)_mm_madd_epi16((__m128i)x, (__m128i)w); }
#endif
WRAPPER ivec v_widen(const uint8_t *p) { return (ivec){p[0], p[1], p[2], p[3]}; }
WRAPPER void v_store_low_bytes(uint8_t *p, vec x) { for (int i = 0; i < LANES; i++) p[i] = ((ivec)x)[i]; }
#endif
/* The nearest integers to four vectors, plus `zero`, as a vector of saturated bytes. Only for tiles four blocks wide. */
#if defined(__AVX512F__)
WRAPPER __m512i v_saturated_shorts(vec a, vec b, int zero) {
    return _mm512_adds_epi16(_mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b)), _mm512_set1_epi16(zero));
}
WRAPPER vec v_saturated_bytes(vec a, vec b, vec c, vec d, int zero) {
    vec quarters = (vec)_mm512_packus_epi16(v_saturated_shorts(a, b, zero), v_saturated_shorts(c, d, zero));
    return v_permute(quarters, (ivec){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15});
}
#else
#define v_saturated_bytes(a, b, c, d, zero) (__builtin_trap(), a)
#endif
WRAPPER vec v_splat_bits(uint32_t x) { return (vec)(uvec){EACH_LANE(LANE_X)}; }
WRAPPER vec v_from_integers(vec x) { return __builtin_convertvector((ivec)x, vec); }
WRAPPER vec v_load_bytes(const uint8_t *p) { return v_from_integers((vec)v_widen(p)); }
/* The low `width` bits of x, as field `index` of the lane. */
WRAPPER vec v_field(vec x, int width, int index) { return (vec)(((uvec)x & ((1u << width) - 1)) << (width * index)); }
WRAPPER vec v_even_bytes(vec x) { return (vec)((unsigned_short_vec)x & 255); }
WRAPPER vec v_odd_bytes(vec x) { return (vec)((unsigned_short_vec)x >> 8); }
WRAPPER vec v_dot_shorts(vec x, vec w, vec sum) {
#if defined(__AVX2__) /* as for v_accumulate */
    vec products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(x), "v"(w));
    return sum;
#else
    return (vec)((uvec)sum + (uvec)v_pair_sums((short_vec)x, (short_vec)w));
#endif
}

/* VNNI takes bytes too, in one instruction. It is assembled by name, so that one build serves CPUs with and without it. */
#if defined(__AVX512F__)
#define VNNI(name) __asm__(name " %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w))
#elif defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define VNNI(name) __asm__("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w))
#endif
#ifdef VNNI
#include <cpuid.h>
enum { VNNI_BUILT = 1 };
WRAPPER vec v_vnni_bytes(vec x, vec w, vec sum) { VNNI("vpdpbusd"); return sum; }
WRAPPER vec v_vnni_shorts(vec x, vec w, vec sum) { VNNI("vpdpwssd"); return sum; }
static inline int cpu_has_vnni(void) {
    unsigned a, b, c, d;
    __cpuid_count(7, 0, a, b, c, d);
    if (LANES == 16) return c >> 11 & 1;
    if (a < 1) return 0;
    __cpuid_count(7, 1, a, b, c, d);
    return a >> 4 & 1;
}
#else
enum { VNNI_BUILT = 0 };
#define v_vnni_bytes(x, w, sum) (__builtin_trap(), sum)
#define v_vnni_shorts v_dot_shorts
#define cpu_has_vnni() 0
#endif
