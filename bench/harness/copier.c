// The fastest ways to copy blocks, for the limit and for peers that leave copying to their caller.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"

// Short runs are prefetched this many side by side.
#define RUNS_AHEAD 4
#define SHORT_RUN_BYTES_MAX 8192

// `next` has the sources of the following runs, and `next_to` is the target of the first of them.
typedef void (*run_copier)(uint8_t *to, const uint8_t *from, size_t len, const uint8_t *const *next,
                           const uint8_t *next_to);

static struct {
    run_copier copy_run;
    size_t threads;
    block_locator target, source;
} chosen;

#ifdef __x86_64__
#include <immintrin.h>

// Runs are multiples of 64 bytes. The prefetch crosses into the next runs, which the hardware cannot
// predict.
__attribute__((target("avx2,prfchw"), always_inline)) static inline void
copy_lines(uint8_t *to, const uint8_t *from, size_t len, const uint8_t *const *next,
           const uint8_t *next_to, size_t ahead, bool streams, bool passes) {
    if ((uintptr_t)to % 32) {
        memcpy(to, from, len);
        return;
    }
    if (len < ahead) ahead = len;
    const uint8_t *parts[RUNS_AHEAD];
    for (size_t i = 0; i < RUNS_AHEAD; i++) parts[i] = next[i] + len / RUNS_AHEAD * (RUNS_AHEAD - 1 - i);
    for (size_t at = 0; at < len; at += 64) {
        const uint8_t *coming = at + ahead < len ? from + at + ahead : next[0] + (at + ahead - len);
        if (streams && len <= SHORT_RUN_BYTES_MAX)
            coming = parts[at / 64 % RUNS_AHEAD] + at / (64 * RUNS_AHEAD) * 64;
        if (passes)
            _mm_prefetch(coming, _MM_HINT_NTA);
        else
            _mm_prefetch(coming, _MM_HINT_T0);
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
        if (streams) {
            _mm256_stream_si256((__m256i *)(to + at), low);
            _mm256_stream_si256((__m256i *)(to + at + 32), high);
        } else {
            __builtin_prefetch(at + ahead < len ? to + at + ahead : next_to + (at + ahead - len), 1);
            _mm256_store_si256((__m256i *)(to + at), low);
            _mm256_store_si256((__m256i *)(to + at + 32), high);
        }
    }
}

__attribute__((target("avx2,prfchw"))) static void
copy_streaming(uint8_t *to, const uint8_t *from, size_t len, const uint8_t *const *next,
               const uint8_t *next_to) {
    copy_lines(to, from, len, next, next_to, 512, true, false);
}

// The fastest on an AMD EPYC, where longer distances are slower.
__attribute__((target("avx2,prfchw"))) static void
copy_passing(uint8_t *to, const uint8_t *from, size_t len, const uint8_t *const *next,
             const uint8_t *next_to) {
    copy_lines(to, from, len, next, next_to, 512, true, true);
}

// The fastest on a Skylake Xeon.
__attribute__((target("avx2,prfchw"))) static void
copy_prefetching(uint8_t *to, const uint8_t *from, size_t len, const uint8_t *const *next,
                 const uint8_t *next_to) {
    copy_lines(to, from, len, next, next_to, 2048, false, false);
}

static run_copier vector_copier(bool streams) {
    if (!__builtin_cpu_supports("avx2")) return NULL;
    if (!streams) return copy_prefetching;
    return __builtin_cpu_is("amd") ? copy_passing : copy_streaming;
}
#else
static run_copier vector_copier(bool streams) {
    (void)streams;
    return NULL;
}
#endif

static void copy_plainly(uint8_t *to, const uint8_t *from, size_t len, const uint8_t *const *next,
                         const uint8_t *next_to) {
    (void)next_to;
    __builtin_prefetch(next[0]);
    memcpy(to, from, len);
}

void copier_choose(const job *plan) {
    bool streams = strcmp(plan->mode, "non-temporal") == 0;
    chosen.threads = plan->threads;
    chosen.copy_run = strcmp(plan->mode, "memcpy") == 0 ? copy_plainly : vector_copier(streams);
    if (chosen.copy_run) return;
    fprintf(stderr, "the %s copy needs AVX2\n", plan->mode);
    exit(EXIT_UNAVAILABLE);
}

static void copy_range(const workload *work, size_t thread, size_t from, size_t to) {
    (void)thread;
    size_t block = from / work->block_bytes, skipped = from % work->block_bytes;
    size_t last = (to - 1) / work->block_bytes;
    // This run's source, and those of the next.
    const uint8_t *sources[RUNS_AHEAD + 1];
    for (size_t i = 0; i < RUNS_AHEAD; i++)
        sources[i] = chosen.source(work, block + i < last ? block + i : last);
    uint8_t *target = chosen.target(work, block);
    for (; from < to; block++, skipped = 0) {
        size_t len = work->block_bytes - skipped;
        if (len > to - from) len = to - from;
        from += len;
        sources[RUNS_AHEAD] = chosen.source(work, block + RUNS_AHEAD < last ? block + RUNS_AHEAD : last);
        uint8_t *next_to = from < to ? chosen.target(work, block + 1) : target;
        chosen.copy_run(target + skipped, sources[0] + skipped, len, sources + 1, next_to);
        memmove(sources, sources + 1, RUNS_AHEAD * sizeof *sources);
        target = next_to;
    }
    // Non-temporal stores are complete only after a fence on their own thread.
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void copier_run(const workload *work, block_locator target, block_locator source) {
    chosen.target = target;
    chosen.source = source;
    split_on_demand(work, chosen.threads, copy_range);
}
