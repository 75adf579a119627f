// `directory`: an owner publishes many keys, and a reader looks them up. The node is a third process.

#include "calls.h"

static const workload *work;
static const char *address;
static tw_peer peer;
static uint8_t *pool;

// The answers to the batch in hand.
static uint8_t found[BATCH_KEYS];
static tw_op described;

static void view_blocks(const int64_t *ids, size_t count, tw_view *out_views) {
    for (size_t i = 0; i < count; i++)
        out_views[i] = bytes_at(pool + ids[i] * work->block_bytes, work->block_bytes);
}

static void publish(const char *const *keys, const int64_t *ids, size_t count) {
    tw_view views[BATCH_KEYS];
    view_blocks(ids, count, views);
    OK(tw_peer_publish(peer, keys, views, count, 0, NULL));
    OK(tw_view_free_many(views, count));
}

static void serve(void) {
    pool = pool_fill(pool_new(work->len_bytes), work->len_bytes);
    peer = connect_to(address, TW_TRANSPORT_SHM);
    owner_announce("", 1);
    for (char order; owner_take_order(&order, 1);) {
        int64_t total_ns = (int64_t)(pass_ns(work, work->source_ids, publish, NULL) * (double)work->key_count);
        owner_announce(&total_ns, sizeof total_ns);
    }
    OK(tw_peer_free(peer));
}

static void exists(const char *const *keys, const int64_t *ids, size_t count) {
    (void)ids;
    OK(tw_peer_exists(peer, keys, count, TW_NEWEST, 0, found));
}

static void check_found(const char *const *keys, const int64_t *ids, size_t count) {
    (void)ids;
    for (size_t i = 0; i < count; i++)
        if (!found[i]) fail("%s is missing", keys[i]);
    memset(found, 0, sizeof found);
}

static void stat_keys(const char *const *keys, const int64_t *ids, size_t count) {
    (void)ids;
    OK(tw_peer_stat(peer, keys, count, TW_NEWEST, &described));
}

static void check_described(const char *const *keys, const int64_t *ids, size_t count) {
    (void)ids;
    for (size_t i = 0; i < count; i++) {
        tw_stat stat = {.struct_size = sizeof stat};
        OK(tw_op_stat(described, i, &stat));
        if (!stat.found || stat.len_bytes != work->block_bytes || strcmp(stat.key, keys[i]) != 0)
            fail("%s is described wrongly", keys[i]);
    }
    OK(tw_op_free(described));
}

static void fetch(const char *const *keys, const int64_t *ids, size_t count) {
    tw_view views[BATCH_KEYS];
    view_blocks(ids, count, views);
    OK(tw_peer_fetch(peer, keys, views, count, TW_NEWEST, WAIT_NS, NULL, NULL));
    OK(tw_view_free_many(views, count));
}

int main(int argc, char **argv) {
    work = only_workload(job_parse(argc, argv, ""), "directory");
    char ready;
    pid_t node = node_start(TW_NO_STORE, &address), owner = owner_start(serve, &ready, 1);
    peer = connect_to(address, TW_TRANSPORT_SHM);
    double count = (double)work->key_count;

    int64_t base_bytes = resident_bytes(node);
    double publish_ns = (double)owner_order(owner, "", 1) / count;
    double key_bytes = (double)(resident_bytes(node) - base_bytes) / count;
    double exists_ns = lookup_ns(work, exists, check_found);
    double stat_ns = lookup_ns(work, stat_keys, check_described);

    // Key i is block i on both sides.
    workload in_place = *work;
    in_place.source_ids = work->target_ids;
    pool = pool_new(work->len_bytes);
    double fetch_ns = pass_ns(work, work->target_ids, fetch, NULL);
    target_check(&in_place, pool);

    figures_report(work, (figure[]){{"publish_ns", publish_ns},
                                    {"key_bytes", key_bytes},
                                    {"lookup_ns", exists_ns},
                                    {"stat_ns", stat_ns},
                                    {"fetch_ns", fetch_ns},
                                    {NULL, 0}});
    OK(tw_peer_free(peer));
    owner_stop(owner);
    owner_stop(node);
    return 0;
}
