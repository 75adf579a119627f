// Measures one workload's transfers: time, and the CPU time and memory of its processes.

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "harness.h"

// Reading another process's CPU clock would disturb a transfer shorter than this.
#define ACCOUNTED_BYTES_MIN (1 << 20)
#define SETTLE_US 100000

typedef struct {
    pid_t pid;
    clockid_t cpu_clock;
    int64_t base_bytes, base_shared_bytes;
    // How much of the other side's memory this one may map.
    int64_t mapped_bytes;
} side;

static side reader, owner, store;
static uint8_t *target;

static struct {
    const workload *work;
    size_t done_count;
    int64_t *elapsed_ns;
    // Leaves out the warm-ups.
    double *twin_ratios;
    size_t twin_count;
    int64_t armed_cpu_ns, cpu_ns;
    int64_t store_extra_bytes;
} trial;

static int64_t clock_ns(clockid_t clock) {
    struct timespec time;
    require(clock_gettime(clock, &time) == 0, "clock_gettime");
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

int64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

static bool is_accounted(void) { return trial.work->len_bytes >= ACCOUNTED_BYTES_MIN; }

static int64_t cpu_ns(void) {
    if (!is_accounted()) return 0;
    return clock_ns(reader.cpu_clock) + (owner.pid ? clock_ns(owner.cpu_clock) : 0) +
           (store.pid ? clock_ns(store.cpu_clock) : 0);
}

static FILE *proc_open(const side *process, const char *name, const char *mode) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)process->pid, name);
    return fopen(path, mode);
}

static int64_t status_bytes(const side *process, const char *field) {
    FILE *file = proc_open(process, "status", "r");
    require(file != NULL, "opening /proc/PID/status");
    char line[256];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, field, strlen(field)) != 0) continue;
        fclose(file);
        return atoll(line + strlen(field)) * 1024;
    }
    fail("/proc/%d/status has no %s", (int)process->pid, field);
}

// Where the kernel refuses, the peak since the process began stands in, which is never lower.
static void reset_peak(const side *process) {
    FILE *file = proc_open(process, "clear_refs", "w");
    if (!file) return;
    fputs("5", file);
    fclose(file);
}

// `field` is the peak or the present resident size.
static long long extra_bytes(const side *process, const char *field) {
    if (!process->pid) return 0;
    int64_t mapped = status_bytes(process, "RssShmem:") - process->base_shared_bytes;
    if (mapped > process->mapped_bytes) mapped = process->mapped_bytes;
    int64_t extra = status_bytes(process, field) - process->base_bytes - mapped;
    return extra > 0 ? extra : 0;
}

static side side_of(pid_t pid, size_t mapped_bytes) {
    side process = {.pid = pid, .mapped_bytes = (int64_t)mapped_bytes};
    errno = clock_getcpuclockid(pid, &process.cpu_clock);
    require(errno == 0, "clock_getcpuclockid");
    process.base_bytes = status_bytes(&process, "VmRSS:");
    process.base_shared_bytes = status_bytes(&process, "RssShmem:");
    return process;
}

int64_t resident_bytes(pid_t process) { return side_of(process, 0).base_bytes; }

void idle_watch(const job *plan, const pid_t *processes, size_t count, double *out_shares) {
    clockid_t *clocks = allocate(count, sizeof *clocks);
    for (size_t i = 0; i < count; i++) clocks[i] = side_of(processes[i], 0).cpu_clock;
    // What the last call set off is not idling.
    usleep(SETTLE_US);
    int64_t start_ns = now_ns();
    for (size_t i = 0; i < count; i++) out_shares[i] = (double)clock_ns(clocks[i]);
    usleep((useconds_t)plan->idle_ms * 1000);
    for (size_t i = 0; i < count; i++) out_shares[i] = (double)clock_ns(clocks[i]) - out_shares[i];
    int64_t elapsed_ns = now_ns() - start_ns;
    for (size_t i = 0; i < count; i++) out_shares[i] /= (double)elapsed_ns;
    free(clocks);
}

void trials_init(pid_t owner_pid, uint8_t *target_pool, size_t mapped_bytes) {
    target = target_pool;
    reader = side_of(getpid(), mapped_bytes);
    if (owner_pid) owner = side_of(owner_pid, 0);
}

void trials_add_store(pid_t store_pid) { store = side_of(store_pid, 0); }

void trial_begin(const workload *work) {
    free(trial.elapsed_ns);
    free(trial.twin_ratios);
    memset(&trial, 0, sizeof trial);
    trial.work = work;
    trial.elapsed_ns = allocate(work->transfer_count, sizeof *trial.elapsed_ns);
    trial.twin_ratios = allocate(work->transfer_count, sizeof *trial.twin_ratios);
    reset_peak(&reader);
    if (owner.pid) reset_peak(&owner);
    if (!work->weighs_keys) return;
    if (!store.pid) fail("%s needs a store", work->name);
    // The values are not extra, as far as they are resident in the store's shared memory.
    store = side_of(store.pid, work->len_bytes);
}

void trial_arm(void) {
    target_overwrite(trial.work, target);
    trial.armed_cpu_ns = cpu_ns();
}

void trial_record(int64_t elapsed_ns) {
    if (trial.done_count == trial.work->transfer_count) fail("one transfer too many");
    if (trial.done_count >= trial.work->warmup_count) trial.cpu_ns += cpu_ns() - trial.armed_cpu_ns;
    trial.elapsed_ns[trial.done_count++] = elapsed_ns;
    target_check(trial.work, target);
    if (trial.work->weighs_keys) trial.store_extra_bytes = extra_bytes(&store, "VmRSS:");
}

void trial_record_twin(int64_t elapsed_ns) {
    target_check(trial.work, target);
    if (trial.done_count <= trial.work->warmup_count) return;
    if (trial.twin_count + trial.work->warmup_count == trial.done_count) fail("one twin too many");
    trial.twin_ratios[trial.twin_count++] = (double)elapsed_ns / trial.elapsed_ns[trial.done_count - 1];
}

void trial_run(const workload *work, void (*transfer)(const workload *work)) {
    trial_begin(work);
    for (size_t i = 0; i < work->transfer_count; i++) {
        trial_arm();
        int64_t start_ns = now_ns();
        transfer(work);
        trial_record(now_ns() - start_ns);
    }
}

static int ascending(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

int64_t percentile_ns(int64_t *times_ns, size_t count, double share) {
    qsort(times_ns, count, sizeof *times_ns, ascending);
    size_t index = (size_t)(share * (double)count);
    return times_ns[index < count ? index : count - 1];
}

// Leaves the object open.
static void print_times(const workload *work, const char *path, int64_t *elapsed_ns) {
    size_t count = work->transfer_count - work->warmup_count;
    int64_t *times = elapsed_ns + work->warmup_count;
    qsort(times, count, sizeof *times, ascending);
    long long median_ns = (times[(count - 1) / 2] + times[count / 2]) / 2;

    printf("{\"workload\": \"%s\", \"path\": \"%s\", \"gb_per_s\": %.2f, \"median_ns\": %lld, "
           "\"min_ns\": %lld, \"max_ns\": %lld, \"len_bytes\": %zu, \"block_count\": %zu",
           work->name, path, (double)work->len_bytes / median_ns, median_ns, (long long)times[0],
           (long long)times[count - 1], work->len_bytes, work->block_count);
}

static void end_report(void) {
    puts("}");
    require(fflush(stdout) == 0, "writing the report");
}

void times_report(const workload *work, int64_t *elapsed_ns) {
    print_times(work, "", elapsed_ns);
    end_report();
}

void figures_report(const workload *work, const figure *figures) {
    printf("{\"workload\": \"%s\", \"len_bytes\": %zu, \"block_count\": %zu, \"figures\": {",
           work->name, work->len_bytes, work->block_count);
    for (const figure *next = figures; next->name; next++)
        printf("%s\"%s\": %.9g", next == figures ? "" : ", ", next->name, next->value);
    putchar('}');
    end_report();
}

void trial_report(const char *path) {
    const workload *work = trial.work;
    if (trial.done_count != work->transfer_count) fail("%s: transfers are missing", work->name);
    size_t count = work->transfer_count - work->warmup_count;
    print_times(work, path, trial.elapsed_ns);
    if (is_accounted())
        printf(", \"cpu_s_per_gb\": %.4f, "
               "\"reader_extra_bytes\": %lld, \"owner_extra_bytes\": %lld",
               (double)trial.cpu_ns / count / work->len_bytes, extra_bytes(&reader, "VmHWM:"),
               extra_bytes(&owner, "VmHWM:"));
    for (size_t i = 0; i < trial.twin_count; i++)
        printf("%s%.4f%s", i ? ", " : ", \"twin_ratios\": [", trial.twin_ratios[i],
               i + 1 == trial.twin_count ? "]" : "");
    if (work->weighs_keys)
        printf(", \"bytes_per_key\": %.1f", (double)trial.store_extra_bytes / work->key_count);
    end_report();
}
