// `beside`: small fetches by new keys, while the same reader fetches the same owner's whole pool.
//
// The owner embeds the node, as in `tensorwire.c`. Each small fetch that starts while the large
// one runs is a sample, however late it ends.

#include <unistd.h>

#include "calls.h"

#define SMALL_BYTES 4096
// Between small fetches, so that they leave the large one its cores.
#define PAUSE_US 50
// Ends the run although small fetches that wait give only one sample for each large one.
#define LARGE_FETCHES_MAX 40

static const job *plan;
static tw_peer peer;
static const char *const *keys;
static size_t key_count, next_key;

// Key i is this block of the pool.
static int64_t block_of(size_t key) { return (int64_t)(key % (plan->pool_bytes / SMALL_BYTES)); }

static void serve(void) {
    tw_node node;
    const char *address;
    uint8_t *pool = pool_fill(pool_new(plan->pool_bytes), plan->pool_bytes);
    OK(tw_node_start(NULL, &node));
    OK(tw_node_address(node, &address));
    peer = connect_to(address, transport_of(plan));
    publish_one(peer, "large", pool, plan->pool_bytes);
    for (size_t i = 0; i < key_count; i++)
        publish_one(peer, keys[i], pool + block_of(i) * SMALL_BYTES, SMALL_BYTES);
    owner_announce(address, strlen(address) + 1);
    owner_linger();
    OK(tw_peer_free(peer));
    OK(tw_node_free(node));
}

static int64_t small_fetch_ns(void) {
    static uint64_t words[SMALL_BYTES / 8];
    const int64_t source_id = block_of(next_key), target_id = 0;
    const workload small = {.name = "beside", .block_bytes = SMALL_BYTES, .block_count = 1,
                            .len_bytes = SMALL_BYTES, .source_ids = &source_id, .target_ids = &target_id};
    target_overwrite(&small, (uint8_t *)words);
    int64_t start_ns = now_ns();
    fetch_one(peer, keys[next_key++], (uint8_t *)words, SMALL_BYTES);
    int64_t elapsed_ns = now_ns() - start_ns;
    target_check(&small, (uint8_t *)words);
    usleep(PAUSE_US);
    return elapsed_ns;
}

// Takes samples while keys are left, into `times_ns` by key. Gives the time of the large fetch.
static int64_t large_fetch_ns(const workload *work, uint8_t *target, int64_t *times_ns) {
    const char *key = "large";
    tw_view view = bytes_at(target, work->len_bytes);
    tw_op op;
    target_overwrite(work, target);
    int64_t start_ns = now_ns();
    OK(tw_peer_fetch_async(peer, &key, &view, 1, TW_NEWEST, WAIT_NS, NULL, &op));
    do {
        size_t index = next_key;
        times_ns[index] = small_fetch_ns();
    } while (next_key < key_count && tw_op_wait(op, 0) == TW_PENDING);
    OK(tw_op_wait(op, TW_FOREVER));
    int64_t elapsed_ns = now_ns() - start_ns;
    target_check(work, target);
    OK(tw_op_free(op));
    OK(tw_view_free(view));
    return elapsed_ns;
}

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "ordinary|ring|tcp");
    const workload *work = only_workload(plan, "beside");
    // The workload's timed transfers are the samples beside the large fetch. Half as many run alone.
    size_t alone_count = (work->transfer_count - work->warmup_count) / 2;
    key_count = 3 * alone_count;
    keys = keys_new(0, key_count);
    set_random_token();
    char address[64];
    pid_t owner = owner_start(serve, address, sizeof address);
    forbid_readv_if_ring(plan);
    peer = connect_to(address, transport_of(plan));
    uint8_t *target = pool_new(plan->pool_bytes);
    int64_t *times_ns = allocate(key_count, sizeof *times_ns), large_ns[LARGE_FETCHES_MAX];

    // Opens the streams and starts the threads.
    fetch_one(peer, "large", target, work->len_bytes);
    for (size_t i = 0; i < alone_count; i++) times_ns[i] = small_fetch_ns();
    size_t large_count = 0;
    while (next_key < key_count && large_count < LARGE_FETCHES_MAX)
        large_ns[large_count++] = large_fetch_ns(work, target, times_ns);

    size_t count = next_key - alone_count;
    int64_t *beside_ns = times_ns + alone_count;
    figures_report(work, (figure[]){{"alone_p99_ns", (double)percentile_ns(times_ns, alone_count, 0.99)},
                                    {"median_ns", (double)percentile_ns(beside_ns, count, 0.5)},
                                    {"p99_ns", (double)percentile_ns(beside_ns, count, 0.99)},
                                    {"longest_ns", (double)percentile_ns(beside_ns, count, 1)},
                                    {"large_ns", (double)percentile_ns(large_ns, large_count, 0.5)},
                                    {"samples", (double)count},
                                    {NULL, 0}});
    OK(tw_peer_free(peer));
    owner_stop(owner);
    return 0;
}
