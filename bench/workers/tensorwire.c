// tensorwire through its C API. The owner embeds the node.
//
// Every transfer fetches keys that were never read before, so no lookup or block list comes from a
// cache. The clock covers making the views, the fetch, and freeing the views.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include <tensorwire.h>

#include "harness.h"

#define KEY_BYTES 48
#define WAIT_NS INT64_C(10000000000)
#define OK(call) \
    if ((call) != TW_OK) fail("%s: %s", #call, tw_last_error())

static const tw_dtype BYTE = {TW_DTYPE_UINT, 8, 1};

static const job *plan;
static tw_peer peer;

// The workload in hand: every transfer's keys, one transfer's views, and the pool as blocks.
static struct {
    char *names;
    const char **keys, **next_keys;
    tw_view *views;
    uint8_t *pool;
    tw_view pages;
} current;

static bool mode_is(const char *mode) { return strcmp(plan->mode, mode) == 0; }

static tw_transport transport(void) { return mode_is("tcp") ? TW_TRANSPORT_TCP : TW_TRANSPORT_SHM; }

static void connect_to(const char *address) {
    tw_peer_options options = {.struct_size = sizeof options,
                               .transports = tw_transport_name(transport())};
    OK(tw_peer_connect(address, &options, &peer));
}

static void workload_open(const workload *work, uint8_t *pool) {
    size_t count = work->transfer_count * work->key_count;
    current.names = allocate(count, KEY_BYTES);
    current.keys = current.next_keys = allocate(count, sizeof *current.keys);
    for (size_t i = 0; i < count; i++) {
        char *name = current.names + i * KEY_BYTES;
        snprintf(name, KEY_BYTES, "%s/%zu", work->name, i);
        current.keys[i] = name;
    }
    current.views = allocate(work->key_count, sizeof *current.views);
    current.pool = pool;
    int64_t shape[] = {(int64_t)work->block_count, (int64_t)work->block_bytes};
    OK(tw_view_from_pointer(pool, BYTE, shape, NULL, 2, NULL, &current.pages));
}

static void workload_close(void) {
    OK(tw_view_free(current.pages));
    free(current.views);
    free(current.keys);
    free(current.names);
}

static void make_views(const workload *work, const int64_t *ids) {
    if (work->key_count < work->block_count) {
        OK(tw_view_blocks(current.pages, ids, work->block_count, 0, current.views));
        return;
    }
    int64_t shape = (int64_t)work->block_bytes;
    for (size_t i = 0; i < work->key_count; i++)
        OK(tw_view_from_pointer(current.pool + ids[i] * shape, BYTE, &shape, NULL, 1, NULL,
                                &current.views[i]));
}

static void finish_transfer(const workload *work) {
    OK(tw_view_free_many(current.views, work->key_count));
    current.next_keys += work->key_count;
}

static void publish(const workload *work) {
    make_views(work, work->source_ids);
    OK(tw_peer_publish(peer, current.next_keys, current.views, work->key_count, 0, NULL));
    finish_transfer(work);
}

static void fetch(const workload *work) {
    make_views(work, work->target_ids);
    OK(tw_peer_fetch(peer, current.next_keys, current.views, work->key_count, TW_NEWEST, WAIT_NS,
                     NULL, NULL));
    finish_transfer(work);
}

// It lasts as long as the process.
static uint8_t *mappable_pool(size_t len_bytes) {
    int64_t shape = (int64_t)len_bytes;
    tw_tensor tensor;
    tw_dltensor described;
    OK(tw_tensor_empty(BYTE, &shape, 1, NULL, &tensor));
    OK(tw_tensor_describe(tensor, &described));
    return (uint8_t *)described.data + described.byte_offset;
}

static void serve(void) {
    tw_node node;
    const char *address;
    uint8_t *source = (mode_is("mapped") ? mappable_pool : pool_new)(plan->pool_bytes);
    pool_fill(source, plan->pool_bytes);
    OK(tw_node_start(NULL, &node));
    OK(tw_node_address(node, &address));
    connect_to(address);
    for (size_t i = 0; i < plan->workload_count; i++) {
        const workload *work = &plan->workloads[i];
        workload_open(work, source);
        for (size_t done = 0; done < work->transfer_count; done++) publish(work);
        workload_close();
    }
    owner_announce(address, strlen(address) + 1);
    owner_linger();
    OK(tw_peer_free(peer));
    OK(tw_node_free(node));
}

static tw_transport_stats stats_now(void) {
    tw_transport_stats stats = {.struct_size = sizeof stats};
    OK(tw_peer_transport_stats(peer, transport(), &stats));
    return stats;
}

static const char *path_since(const workload *work, tw_transport_stats before) {
    tw_transport_stats now = stats_now();
    return path_check(work, plan->mode, now.inline_bytes - before.inline_bytes,
                      now.mapped_bytes - before.mapped_bytes, now.readv_bytes - before.readv_bytes,
                      now.streamed_bytes - before.streamed_bytes);
}

static void set_random_token(void) {
    unsigned long long random[2];
    char token[33];
    require(getrandom(random, sizeof random, 0) == sizeof random, "getrandom");
    snprintf(token, sizeof token, "%016llx%016llx", random[0], random[1]);
    require(setenv("TENSORWIRE_TOKEN", token, 1) == 0, "setenv");
}

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "mapped|ordinary|ring|tcp");
    set_random_token();
    char address[64];
    pid_t owner = owner_start(serve, address, sizeof address);
    if (mode_is("ring")) require(setenv("TENSORWIRE_SHM_READV", "0", 1) == 0, "setenv");
    connect_to(address);
    uint8_t *target = pool_new(plan->pool_bytes);
    trials_init(owner, target, mode_is("mapped") ? plan->pool_bytes : 0);
    for (size_t i = 0; i < plan->workload_count; i++) {
        const workload *work = &plan->workloads[i];
        tw_transport_stats before = stats_now();
        workload_open(work, target);
        trial_run(work, fetch);
        trial_report(path_since(work, before));
        workload_close();
    }
    OK(tw_peer_free(peer));
    owner_stop(owner);
    return 0;
}
