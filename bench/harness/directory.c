// Passes over many keys in batches, the same for tensorwire's directory and for Redis.

#include <stdlib.h>
#include <string.h>

#include "harness.h"

double pass_ns(const workload *work, const int64_t *ids, batch_step step, batch_step check) {
    static const char *const *keys;
    if (!keys) keys = keys_new(0, work->key_count);
    int64_t total_ns = 0;
    for (size_t done = 0, count; done < work->key_count; done += count) {
        // A caller has just made its keys. Cache misses on the long list would count as the server's.
        static char made[BATCH_KEYS][KEY_BYTES_WITH_END];
        const char *batch[BATCH_KEYS];
        count = work->key_count - done < BATCH_KEYS ? work->key_count - done : BATCH_KEYS;
        for (size_t i = 0; i < count; i++) batch[i] = memcpy(made[i], keys[ids[done + i]], sizeof *made);
        int64_t start_ns = now_ns();
        step(batch, ids + done, count);
        total_ns += now_ns() - start_ns;
        if (check) check(batch, ids + done, count);
    }
    return (double)total_ns / (double)work->key_count;
}

double lookup_ns(const workload *work, batch_step step, batch_step check) {
    size_t count = work->transfer_count - work->warmup_count;
    int64_t *totals_ns = allocate(count, sizeof *totals_ns);
    for (size_t i = 0; i < work->warmup_count; i++) pass_ns(work, work->target_ids, step, check);
    for (size_t i = 0; i < count; i++)
        totals_ns[i] = (int64_t)(pass_ns(work, work->target_ids, step, check) * (double)work->key_count);
    double median_ns = (double)percentile_ns(totals_ns, count, 0.5);
    free(totals_ns);
    return median_ns / (double)work->key_count;
}
