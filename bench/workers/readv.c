// The limit of reading another process's ordinary memory: bare process_vm_readv.

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "harness.h"

static const job *plan;
static pid_t owner;
// `source` is an address in the owner.
static uint8_t *source, *target;

static void serve(void) {
    source = pool_fill(pool_new(plan->pool_bytes), plan->pool_bytes);
    owner_announce(&source, sizeof source);
    owner_linger();
}

static void read_range(const workload *work, size_t thread, size_t from, size_t to) {
    (void)thread;
    struct iovec sources[RUNS_MAX], targets[RUNS_MAX];
    while (from < to) {
        size_t count = pool_runs(work, source, work->source_ids, from, to, sources);
        pool_runs(work, target, work->target_ids, from, to, targets);
        ssize_t moved = process_vm_readv(owner, targets, count, sources, count, 0);
        if (moved < 0 && (errno == EPERM || errno == ENOSYS)) {
            perror("process_vm_readv is forbidden here");
            _Exit(EXIT_UNAVAILABLE);
        }
        require(moved > 0, "process_vm_readv");
        from += (size_t)moved;
    }
}

static void transfer(const workload *work) { split_on_demand(work, plan->threads, read_range); }

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "");
    owner = owner_start(serve, &source, sizeof source);
    target = pool_new(plan->pool_bytes);
    trials_init(owner, target, 0);
    for (size_t i = 0; i < plan->workload_count; i++) {
        trial_run(&plan->workloads[i], transfer);
        trial_report("");
    }
    owner_stop(owner);
    return 0;
}
