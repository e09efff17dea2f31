/* The floating-point control register. Both modes round to nearest and mask every trap; FP_KERNELS also flushes
   subnormal operands and results to zero. No load or store moves across fp_set. */
#pragma once
#include <stdint.h>

#if defined(__x86_64__)
#define FP_DEFAULT 0x1f80
#define FP_KERNELS 0x9fc0
static inline uint64_t fp_get(void) { return __builtin_ia32_stmxcsr(); }
static inline void fp_set(uint64_t mode) {
    uint32_t bits = (uint32_t)mode;
    __asm__ volatile("ldmxcsr %0" : : "m"(bits) : "memory");
}
#elif defined(__aarch64__)
#define FP_DEFAULT 0
#define FP_KERNELS (1 << 24)
static inline uint64_t fp_get(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void fp_set(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "blockdnn supports x86-64 and AArch64"
#endif
