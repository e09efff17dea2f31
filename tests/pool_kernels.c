/* Kernels that record how the executor ran them. Slot 1 is their output, and the parameter is one int64. */
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <time.h>

typedef struct { char **operands; char *scratch; intptr_t index, previous; } Task; /* as in task.pxd */

static int64_t *output(const Task *task) { return (int64_t *)task->operands[1]; }

static void pause_for(int64_t microseconds) {
    struct timespec time = {microseconds / 1000000, microseconds % 1000000 * 1000};
    if (microseconds) nanosleep(&time, 0);
}

void count(const int64_t *amount, const Task *task) { output(task)[task->index] += *amount; }

void nap(const int64_t *microseconds, const Task *task) {
    pause_for(*microseconds);
    output(task)[task->index] += 1;
}

/* Reads slot 2 far from its own index, through scratch, so a step that starts early or shared scratch shows. */
void mix(const int64_t *size, const Task *task) {
    const int64_t *input = (const int64_t *)task->operands[2 - (*size < 0)];
    int64_t *result = (int64_t *)task->operands[1 + (*size < 0)], n = *size < 0 ? -*size : *size;
    volatile int64_t *scratch = (int64_t *)task->scratch;
    *scratch = input[n - 1 - task->index];
    for (int i = 0; i < 50; i++) *scratch = (*scratch * 3 + input[task->index]) % 1000003;
    result[task->index] = *scratch;
}

void describe(const int64_t *microseconds, const Task *task) {
    volatile float tiny = 1e-40f, one = 1, bit = 0x1.8p-24f;
    sigset_t blocked;
    pthread_sigmask(SIG_SETMASK, 0, &blocked);
    pause_for(*microseconds);
    int64_t *row = output(task) + 8 * task->index, *last = (int64_t *)task->scratch;
    row[0] = (intptr_t)pthread_self();
    row[1] = (intptr_t)task->scratch;
    row[2] = task->previous;
    row[3] = *last;
    row[4] = tiny * 1e20f == 0 && one + bit > 1 && one + bit / 2 == 1; /* flushes, and rounds to nearest */
    row[5] = sigismember(&blocked, SIGINT);
    row[6] = (intptr_t)microseconds;
    row[7] = (intptr_t)task->operands[0];
    *last = task->index;
}
