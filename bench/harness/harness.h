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

#ifdef __cplusplus
extern "C" {
#endif

// The exit status of a worker that this machine cannot run.
#define EXIT_UNAVAILABLE 77
#define THREADS_MAX 16
#define WORKLOADS_MAX 8
#define RANKS_MAX 8
// Keys in one call of `directory`.
#define BATCH_KEYS 1024
// A key from `keys_new`, and its terminating zero.
#define KEY_BYTES_WITH_END 65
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
    // The figure is a store's memory for each key, which only a fresh store's first transfer shows.
    bool weighs_keys;
    // 0 unless it is for a group, whose transfer is one rank's.
    size_t rank_count;
} workload;

typedef struct {
    // The worker gives it a meaning. Empty if there is none.
    const char *mode;
    size_t threads;
    size_t pool_bytes;
    // How long an idle process is watched.
    size_t idle_ms;
    size_t workload_count;
    workload workloads[WORKLOADS_MAX];
} job;

// Reads the command line. `modes` lists the values of --mode as "a|b", or is empty.
const job *job_parse(int argc, char **argv, const char *modes);

// For a worker that has one workload. Fails if the job has another.
const workload *only_workload(const job *plan, const char *name);

// Ordinary memory, touched, with huge pages advised.
uint8_t *pool_new(size_t len_bytes);

// Writes the owner's data, in which no two 8-byte words are equal, and returns `pool`.
uint8_t *pool_fill(uint8_t *pool, size_t len_bytes);

// Keys of 64 bytes, which differ for each `serial`. One `free` ends them all.
const char *const *keys_new(size_t serial, size_t count);

// Changes every word that `pool_fill` writes and `target_check` expects in this process.
void data_choose(uint64_t edition);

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

// Counts a third process's CPU time too, and its memory where a workload `weighs_keys`.
void trials_add_store(pid_t store);

int64_t now_ns(void);

// For each workload: `trial_begin`; for each of its transfers `trial_arm`, the timed transfer and
// `trial_record`; then `trial_report`. `path` says how the bytes moved, and may be empty.
void trial_begin(const workload *work);
void trial_arm(void);
void trial_record(int64_t elapsed_ns);
void trial_report(const char *path);

// After a `trial_record` and another `trial_arm`: the time of the same transfer, made again in another
// way. The report gives each such time over the first.
void trial_record_twin(int64_t elapsed_ns);

// The steps from `trial_begin` to the last `trial_record`.
void trial_run(const workload *work, void (*transfer)(const workload *work));

// The report of a worker that keeps the times of a workload's transfers itself.
void times_report(const workload *work, int64_t *elapsed_ns);

// The report of a workload whose figures have names. The list ends with a NULL name.
typedef struct {
    const char *name;
    double value;
} figure;
void figures_report(const workload *work, const figure *figures);

// Sorts the times, and gives the one that `share` of them do not exceed.
int64_t percentile_ns(int64_t *times_ns, size_t count, double share);

int64_t resident_bytes(pid_t process);

// Sleeps for the job's `idle_ms`, and gives the share of a core that each process took meanwhile.
void idle_watch(const job *plan, const pid_t *processes, size_t count, double *out_shares);

// ---- directory.c: many keys, written and looked up in batches ----

// A step takes one batch. It may leave checking its answers to `check`, which is off the clock.
typedef void (*batch_step)(const char *const *keys, const int64_t *ids, size_t count);

// Gives the time for each key of one pass over all keys, in the order of `ids`. `check` may be NULL.
double pass_ns(const workload *work, const int64_t *ids, batch_step step, batch_step check);

// The median of the workload's repeats of such a pass, in the reader's order.
double lookup_ns(const workload *work, batch_step step, batch_step check);

// ---- ranks.c: a group ----

// `source` and `target` have the workload's `len_bytes`. The transfers move all of them.
typedef struct {
    size_t rank, size;
    void (*prepare)(const workload *work, uint8_t *source, uint8_t *target);
    void (*barrier)(void);
    // Replaces each value with the largest of any rank.
    void (*maximum)(int64_t *values, size_t count);
    // Sends the source, or if it `echoes`, the target.
    void (*send)(const workload *work, size_t rank, bool echoes);
    void (*recv)(const workload *work, size_t rank);
    void (*all_to_all)(const workload *work);
    // Sums the targets as float32, in place.
    void (*all_reduce)(const workload *work);
    // Gives the memory of `source` and `target`. NULL means `pool_new`.
    uint8_t *(*pool)(size_t len_bytes);
} rank_client;

// Every rank calls it, and rank 0 reports.
void ranks_run(const job *plan, const rank_client *client);

// ---- store.c: a put in one process, then a get in another ----

// `pool` is the writer's or the reader's. `keys` are the transfer's `key_count` keys.
typedef void (*store_step)(const workload *work, uint8_t *pool, const char *const *keys);

// Only `put` and `get` are on the clock. Any other member may be NULL.
typedef struct {
    // Once in each process.
    void (*connect)(void);
    // In each process, before each transfer.
    store_step prepare;
    store_step put, get;
    // After each transfer: in the reader, and then in the writer, which deletes the keys.
    store_step release, forget;
    // In the reader, after each workload: how its bytes moved.
    const char *(*path)(const workload *work);
    void (*disconnect)(void);
} store_client;

// Forks the writer, which counts as the owner, and runs and reports every workload. `store` is the
// process that holds the values.
void store_run(const job *plan, const store_client *client, pid_t store);

// ---- copier.c: copies by the worker itself ----

// Where the `index`-th block of a transfer lies.
typedef uint8_t *(*block_locator)(const workload *work, size_t index);

// Takes the job's threads, and the kind of copy that its mode names.
void copier_choose(const job *plan);
void copier_run(const workload *work, block_locator target, block_locator source);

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

// In place of `owner_linger`, an owner may take orders until this returns false. It answers each
// with `owner_announce`.
bool owner_take_order(void *out_order, size_t len_bytes);
int64_t owner_order(pid_t owner, const void *order, size_t len_bytes);

// Ends `owner_linger`, and fails unless the owner then exits with 0. Stop the youngest first.
void owner_stop(pid_t owner);

// Moves bytes `from..to` of a transfer, counted in the order of its ids.
typedef void (*range_mover)(const workload *work, size_t thread, size_t from, size_t to);

// Gives thread i the i-th of `threads` equal ranges. The caller is thread 0.
void split_evenly(const workload *work, size_t threads, range_mover move);

// Lets threads take the next range whenever they are free, so that a late one delays nothing.
void split_on_demand(const workload *work, size_t threads, range_mover move);

#ifdef __cplusplus
}
#endif

#endif
