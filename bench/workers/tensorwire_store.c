// tensorwire's store through the C API: a node, a writer and a reader, each in its own process.
//
// On both sides the clock covers making the views, the whole call, and freeing the views.

#include "calls.h"

// Small calls, so that what the node holds for a call in flight does not count as the keys' weight.
#define WEIGHED_KEYS_PER_CALL 1024

static const job *plan;
static const char *address;
static tw_peer peer;
static tw_transport_stats counted;

// The transfer in hand.
static tw_view pages, *views;

static void join(void) { peer = connect_to(address, TW_TRANSPORT_SHM); }

static void prepare(const workload *work, uint8_t *pool, const char *const *keys) {
    (void)keys;
    if (views) OK(tw_view_free(pages));
    free(views);
    views = allocate(work->key_count, sizeof *views);
    pages = pages_of(work, pool);
}

static size_t keys_in_call(const workload *work, size_t done) {
    size_t left = work->key_count - done;
    return work->weighs_keys && left > WEIGHED_KEYS_PER_CALL ? WEIGHED_KEYS_PER_CALL : left;
}

static void put(const workload *work, uint8_t *pool, const char *const *keys) {
    make_views(work, pool, pages, work->source_ids, views);
    for (size_t done = 0, count; (count = keys_in_call(work, done)); done += count)
        OK(tw_peer_put(peer, keys + done, views + done, count, 0, WAIT_NS, NULL, NULL));
    OK(tw_view_free_many(views, work->key_count));
}

static void get(const workload *work, uint8_t *pool, const char *const *keys) {
    make_views(work, pool, pages, work->target_ids, views);
    for (size_t done = 0, count; (count = keys_in_call(work, done)); done += count)
        OK(tw_peer_fetch(peer, keys + done, views + done, count, TW_NEWEST, WAIT_NS, NULL, NULL));
    OK(tw_view_free_many(views, work->key_count));
}

static void forget(const workload *work, uint8_t *pool, const char *const *keys) {
    (void)pool;
    for (size_t done = 0, count; (count = keys_in_call(work, done)); done += count)
        OK(tw_peer_delete(peer, keys + done, count, 0));
}

static const char *path(const workload *work) {
    tw_transport_stats before = counted;
    counted = stats_now(peer, TW_TRANSPORT_SHM);
    return path_between(work, "mapped", before, counted);
}

static void leave(void) { OK(tw_peer_free(peer)); }

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "");
    pid_t node = node_start(4 * plan->pool_bytes, &address);
    const store_client client = {.connect = join, .prepare = prepare, .put = put, .get = get,
                                 .forget = forget, .path = path, .disconnect = leave};
    store_run(plan, &client, node);
    owner_stop(node);
    return 0;
}
