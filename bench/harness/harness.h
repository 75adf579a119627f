// What every worker shares, so that all of them do the same work and are measured the same way.
//
// A worker is a reader and, except for the copy limit, an owner in another process. The reader
// takes every measurement and prints one line of JSON for each workload. Any failure ends the
// process with a message. `workers/harness.py` declares the same functions for Python.

#ifndef HARNESS_H
#define HARNESS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

// The exit status of a worker that this machine cannot run.
#define EXIT_UNAVAILABLE 77
#define THREADS_MAX 16
#define WORKLOADS_MAX 8
// What one system call takes.
#define RUNS_MAX 1024

// ---- workload.c: the work and the data ----

// One transfer takes block `source_ids[i]` of the owner's pool to block `target_ids[i]` of the
// reader's. The blocks cover the first `len_bytes` of each pool.
typedef struct {
    const char *name;
    size_t block_bytes;
    size_t block_count;
    size_t len_bytes;
    // 1, or `block_count` where each block is a tensor with its own key.
    size_t key_count;
    const int64_t *source_ids;
    const int64_t *target_ids;
    size_t warmup_count;
    // Includes the warm-ups.
    size_t transfer_count;
} workload;

typedef struct {
    // The worker gives it a meaning. Empty if there is none.
    const char *mode;
    size_t threads;
    size_t pool_bytes;
    size_t workload_count;
    workload workloads[WORKLOADS_MAX];
} job;

// Reads the command line. `modes` lists the values of --mode as "a|b", or is empty.
const job *job_parse(int argc, char **argv, const char *modes);

// Ordinary memory, touched, with huge pages advised.
uint8_t *pool_new(size_t len_bytes);

// Writes the owner's data, in which no two 8-byte words are equal, and returns `pool`.
uint8_t *pool_fill(uint8_t *pool, size_t len_bytes);

// Describes bytes `from..to` of a transfer, counted in the order of `ids`, or as many of them as
// `RUNS_MAX` runs hold. Returns the number of runs.
size_t pool_runs(const workload *work, uint8_t *pool, const int64_t *ids, size_t from, size_t to,
                 struct iovec *out_runs);

void target_overwrite(const workload *work, uint8_t *target);
void target_check(const workload *work, const uint8_t *target);

// ---- trial.c: clocks, memory and the report ----

// Call once, when the pools exist and nothing has moved yet: extra memory counts from here.
// `owner` is 0 if there is none. `mapped_bytes` of the owner's memory may appear in the reader
// without being extra.
void trials_init(pid_t owner, uint8_t *target, size_t mapped_bytes);

// For each workload: `trial_begin`; for each of its transfers `trial_arm`, the timed transfer and
// `trial_record`; then `trial_report`. `path` says how the bytes moved, and may be empty.
void trial_begin(const workload *work);
void trial_arm(void);
void trial_record(int64_t elapsed_ns);
void trial_report(const char *path);

// All of that but the report.
void trial_run(const workload *work, void (*transfer)(const workload *work));

// ---- path.c: for tensorwire's workers ----

// Takes the growth of the transport's counters over a workload. Fails unless every byte went a way
// that `mode` allows; returns the names of those ways.
const char *path_check(const workload *work, const char *mode, uint64_t inline_bytes,
                       uint64_t mapped_bytes, uint64_t readv_bytes, uint64_t streamed_bytes);

// ---- process.c: failure, the owner and threads ----

void fail(const char *format, ...) __attribute__((noreturn, format(printf, 1, 2)));

// Fails with `what` and the cause in errno, unless `succeeded`.
void require(bool succeeded, const char *what);

// Zeroed.
void *allocate(size_t count, size_t size_bytes);

// Forks a child that runs `serve`, which calls `owner_announce` once and `owner_linger` last.
// Returns when the announcement has arrived.
pid_t owner_start(void (*serve)(void), void *out_announcement, size_t len_bytes);
void owner_announce(const void *announcement, size_t len_bytes);
void owner_linger(void);

// Ends `owner_linger`, and fails unless the owner then exits with 0.
void owner_stop(pid_t owner);

// Moves bytes `from..to` of a transfer, counted in the order of its ids.
typedef void (*range_mover)(const workload *work, size_t thread, size_t from, size_t to);

// Gives thread i the i-th of `threads` equal ranges. The caller is thread 0.
void split_evenly(const workload *work, size_t threads, range_mover move);

// Lets threads take the next range whenever they are free, so that a late one delays nothing.
void split_on_demand(const workload *work, size_t threads, range_mover move);

#endif
