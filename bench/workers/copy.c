// The limit of any transfer: a copy within one process, by each of the fastest ways.

#include "harness.h"

static uint8_t *source, *target;

static uint8_t *source_block(const workload *work, size_t index) {
    return source + work->source_ids[index] * work->block_bytes;
}

static uint8_t *target_block(const workload *work, size_t index) {
    return target + work->target_ids[index] * work->block_bytes;
}

static void transfer(const workload *work) { copier_run(work, target_block, source_block); }

int main(int argc, char **argv) {
    const job *plan = job_parse(argc, argv, "memcpy|non-temporal|prefetching");
    copier_choose(plan);
    source = pool_fill(pool_new(plan->pool_bytes), plan->pool_bytes);
    target = pool_new(plan->pool_bytes);
    trials_init(0, target, 0);
    for (size_t i = 0; i < plan->workload_count; i++) {
        trial_run(&plan->workloads[i], transfer);
        trial_report("");
    }
    return 0;
}
