// The fastest ways to copy blocks, for the limit and for peers that leave copying to their caller.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"

// `next` is the source of the following run.
typedef void (*run_copier)(uint8_t *to, const uint8_t *from, size_t len, const uint8_t *next);

static struct {
    run_copier copy_run;
    size_t threads;
    block_locator target, source;
} chosen;

#ifdef __x86_64__
#include <immintrin.h>

// From 512 to 4096 measured alike on an AMD EPYC; no prefetch was slower on `kv4`.
#define AHEAD_BYTES 512

// Runs are multiples of 64 bytes. The prefetch crosses into the next run, which the hardware cannot
// predict.
__attribute__((target("avx2"))) static void copy_streaming(uint8_t *to, const uint8_t *from,
                                                           size_t len, const uint8_t *next) {
    // Non-temporal stores need the alignment.
    if ((uintptr_t)to % 32) {
        memcpy(to, from, len);
        return;
    }
    size_t ahead = len < AHEAD_BYTES ? len : AHEAD_BYTES;
    for (size_t at = 0; at < len; at += 64) {
        __builtin_prefetch(at + ahead < len ? from + at + ahead : next + (at + ahead - len));
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
        _mm256_stream_si256((__m256i *)(to + at), low);
        _mm256_stream_si256((__m256i *)(to + at + 32), high);
    }
}

static run_copier streaming_copier(void) {
    return __builtin_cpu_supports("avx2") ? copy_streaming : NULL;
}
#else
static run_copier streaming_copier(void) { return NULL; }
#endif

static void copy_plainly(uint8_t *to, const uint8_t *from, size_t len, const uint8_t *next) {
    __builtin_prefetch(next);
    memcpy(to, from, len);
}

void copier_choose(const job *plan) {
    chosen.threads = plan->threads;
    chosen.copy_run = strcmp(plan->mode, "non-temporal") == 0 ? streaming_copier() : copy_plainly;
    if (chosen.copy_run) return;
    fputs("the non-temporal copy needs AVX2\n", stderr);
    exit(EXIT_UNAVAILABLE);
}

static void copy_range(const workload *work, size_t thread, size_t from, size_t to) {
    (void)thread;
    size_t block = from / work->block_bytes, skipped = from % work->block_bytes;
    const uint8_t *source = chosen.source(work, block) + skipped;
    for (; from < to; block++, skipped = 0) {
        size_t len = work->block_bytes - skipped;
        if (len > to - from) len = to - from;
        from += len;
        const uint8_t *next = from < to ? chosen.source(work, block + 1) : source;
        chosen.copy_run(chosen.target(work, block) + skipped, source, len, next);
        source = next;
    }
    // Non-temporal stores are complete only after a fence on their own thread.
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void copier_run(const workload *work, block_locator target, block_locator source) {
    chosen.target = target;
    chosen.source = source;
    split_on_demand(work, chosen.threads, copy_range);
}
