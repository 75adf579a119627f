// A store in one shared mapping with a chosen fault, by which the tests check `harness/store.c`.
//
// The reader stands in for the store's process.

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness.h"

#define SLOW_STEP_US 20000
#define HEAVY_BYTES_PER_KEY 4096

static const job *plan;
static uint8_t *stored;

static bool fault_is(const char *fault) { return strcmp(plan->mode, fault) == 0; }

static void put(const workload *work, uint8_t *pool, const char *const *keys) {
    static size_t put_count;
    if (strlen(keys[work->key_count - 1]) != 64) fail("a key is not 64 bytes long");
    if (fault_is("only-first-put") && put_count++ > 0) return;
    if (fault_is("slow")) usleep(SLOW_STEP_US);
    for (size_t i = 0, len = work->block_bytes; i < work->block_count; i++)
        memcpy(stored + i * len, pool + work->source_ids[i] * len, len);
}

static void get(const workload *work, uint8_t *pool, const char *const *keys) {
    (void)keys;
    if (fault_is("slow")) usleep(SLOW_STEP_US);
    if (fault_is("heavy")) pool_new(work->key_count * HEAVY_BYTES_PER_KEY);
    for (size_t i = 0, len = work->block_bytes; i < work->block_count; i++)
        memcpy(pool + work->target_ids[i] * len, stored + i * len, len);
}

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "none|only-first-put|slow|heavy");
    stored = mmap(NULL, plan->pool_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(stored != MAP_FAILED, "mmap");
    store_run(plan, &(store_client){.put = put, .get = get}, getpid());
    return 0;
}
