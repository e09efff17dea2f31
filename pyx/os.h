/* Thin wrappers over atomics, the processor and POSIX threads, for Linux and macOS on x86-64 and AArch64. */
#ifndef BLOCKDNN_OS_H
#define BLOCKDNN_OS_H

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "fp_mode.h"

/* threadpoolctl recognises the library by this symbol. */
__attribute__((visibility("default"), used)) const int blockdnn_thread_pool = 1;

/* Atomics. All are sequentially consistent, except that a store only releases. */

typedef uint64_t atomic_word;
typedef struct { atomic_word value; } __attribute__((aligned(128))) padded_word; /* lines are fetched in pairs */

static inline uint64_t word_load(const atomic_word *word) { return __atomic_load_n(word, __ATOMIC_SEQ_CST); }
static inline void word_store(atomic_word *word, uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
static inline uint64_t word_add(atomic_word *word, int64_t delta) {
    return __atomic_add_fetch(word, (uint64_t)delta, __ATOMIC_SEQ_CST);
}
static inline int word_replace(atomic_word *word, uint64_t expected, uint64_t value) {
    return __atomic_compare_exchange_n(word, &expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}
static inline void full_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

/* The processor. */

#if defined(__x86_64__)
static inline void cpu_relax(void) { __builtin_ia32_pause(); }
/* The builtin also checks that the operating system saves the wide registers. */
#define CPU_HAS(feature) (__builtin_cpu_init(), __builtin_cpu_supports(feature) != 0)
#else
static inline void cpu_relax(void) { __asm__ volatile("isb"); }
#define CPU_HAS(feature) 0
#endif

static inline int cpu_has_avx2(void) { return CPU_HAS("avx2") && CPU_HAS("fma") && CPU_HAS("bmi") && CPU_HAS("bmi2"); }
static inline int cpu_has_avx512(void) {
    return CPU_HAS("avx512f") && CPU_HAS("avx512dq") && CPU_HAS("avx512bw") && CPU_HAS("avx512vl");
}

/* Time. */

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

/* A binary semaphore for one waiter. */

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    int posted;
} os_semaphore;

static inline void semaphore_init(os_semaphore *semaphore) {
    pthread_mutex_init(&semaphore->mutex, NULL);
    pthread_cond_init(&semaphore->condition, NULL);
    semaphore->posted = 0;
}

static inline void semaphore_post(os_semaphore *semaphore) {
    pthread_mutex_lock(&semaphore->mutex);
    semaphore->posted = 1;
    pthread_mutex_unlock(&semaphore->mutex);
    pthread_cond_signal(&semaphore->condition);
}

/* May return early. A timeout of 0 means none. */
static inline void semaphore_take(os_semaphore *semaphore, int64_t timeout_ns) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + timeout_ns) / 1000000000;
    until.tv_nsec = (until.tv_nsec + timeout_ns) % 1000000000;
    pthread_mutex_lock(&semaphore->mutex);
    if (!semaphore->posted && timeout_ns) pthread_cond_timedwait(&semaphore->condition, &semaphore->mutex, &until);
    else if (!semaphore->posted) pthread_cond_wait(&semaphore->condition, &semaphore->mutex);
    semaphore->posted = 0;
    pthread_mutex_unlock(&semaphore->mutex);
}

/* Threads. */

static inline void signals_get(sigset_t *mask) { pthread_sigmask(SIG_SETMASK, NULL, mask); }
static inline void signals_set(const sigset_t *mask) { pthread_sigmask(SIG_SETMASK, mask, NULL); }

/* Starts a detached thread that blocks every signal but its own faults. Returns whether it could. */
static inline int thread_start(void *(*function)(void *), void *argument) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGFPE);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, 8 << 20); /* Python code needs more than macOS and musl give */
    pthread_t thread;
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(&thread, &attributes, function, argument);
    signals_set(&before);
    pthread_attr_destroy(&attributes);
    return !error;
}

static inline uint64_t thread_self(void) { return (uintptr_t)pthread_self(); }

#ifdef __APPLE__
static inline void thread_set_name(const char *name) { pthread_setname_np(name); }
static inline uint64_t thread_kernel_id(void) { return pthread_mach_thread_np(pthread_self()); }
#else
static inline void thread_set_name(const char *name) { pthread_setname_np(pthread_self(), name); }
static inline uint64_t thread_kernel_id(void) { return (uint64_t)syscall(SYS_gettid); }
#endif

#endif
