// The limit of any transfer: a copy within one process, by memcpy or by non-temporal stores.

#include <stdio.h>
#include <string.h>

#include "harness.h"

// `next` is the source of the following run.
typedef void (*run_copier)(uint8_t *to, const uint8_t *from, size_t len, const uint8_t *next);

static const job *plan;
static uint8_t *source, *target;
static run_copier copy_run;

#ifdef __x86_64__
#include <immintrin.h>

// From 512 to 4096 measured alike on an AMD EPYC; no prefetch was slower on `kv4`.
#define AHEAD_BYTES 512

// Runs are aligned to, and multiples of, 64 bytes. The prefetch crosses into the next run, which
// the hardware cannot predict.
__attribute__((target("avx2"))) static void copy_streaming(uint8_t *to, const uint8_t *from,
                                                           size_t len, const uint8_t *next) {
    size_t ahead = len < AHEAD_BYTES ? len : AHEAD_BYTES;
    for (size_t at = 0; at < len; at += 64) {
        __builtin_prefetch(at + ahead < len ? from + at + ahead : next + (at + ahead - len));
        __m256i low = _mm256_load_si256((const __m256i *)(from + at));
        __m256i high = _mm256_load_si256((const __m256i *)(from + at + 32));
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

static void copy_range(const workload *work, size_t thread, size_t from, size_t to) {
    (void)thread;
    struct iovec sources[RUNS_MAX], targets[RUNS_MAX];
    while (from < to) {
        size_t count = pool_runs(work, source, work->source_ids, from, to, sources);
        pool_runs(work, target, work->target_ids, from, to, targets);
        for (size_t i = 0; i < count; i++) {
            copy_run(targets[i].iov_base, sources[i].iov_base, sources[i].iov_len,
                     sources[i + 1 < count ? i + 1 : i].iov_base);
            from += sources[i].iov_len;
        }
    }
    // Non-temporal stores are complete only after a fence on their own thread.
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

static void transfer(const workload *work) { split_on_demand(work, plan->threads, copy_range); }

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "memcpy|non-temporal");
    copy_run = strcmp(plan->mode, "memcpy") == 0 ? copy_plainly : streaming_copier();
    if (!copy_run) {
        fputs("the non-temporal copy needs AVX2\n", stderr);
        return EXIT_UNAVAILABLE;
    }
    source = pool_fill(pool_new(plan->pool_bytes), plan->pool_bytes);
    target = pool_new(plan->pool_bytes);
    trials_init(0, target, 0);
    for (size_t i = 0; i < plan->workload_count; i++) {
        trial_run(&plan->workloads[i], transfer);
        trial_report("");
    }
    return 0;
}
