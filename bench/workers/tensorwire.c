// tensorwire through its C API. The owner embeds the node.
//
// Every transfer fetches keys that were never read before, so no lookup or block list comes from a
// cache. The clock covers making the views, the fetch, and freeing the views.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

#define KEY_BYTES 48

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
    current.pages = pages_of(work, pool);
}

static void workload_close(void) {
    OK(tw_view_free(current.pages));
    free(current.views);
    free(current.keys);
    free(current.names);
}

static void finish_transfer(const workload *work) {
    OK(tw_view_free_many(current.views, work->key_count));
    current.next_keys += work->key_count;
}

static void publish(const workload *work) {
    make_views(work, current.pool, current.pages, work->source_ids, current.views);
    OK(tw_peer_publish(peer, current.next_keys, current.views, work->key_count, 0, NULL));
    finish_transfer(work);
}

static void fetch(const workload *work) {
    make_views(work, current.pool, current.pages, work->target_ids, current.views);
    OK(tw_peer_fetch(peer, current.next_keys, current.views, work->key_count, TW_NEWEST, WAIT_NS,
                     NULL, NULL));
    finish_transfer(work);
}

static void serve(void) {
    tw_node node;
    const char *address;
    uint8_t *source = (mode_is("mapped") ? mappable_pool : pool_new)(plan->pool_bytes);
    pool_fill(source, plan->pool_bytes);
    OK(tw_node_start(NULL, &node));
    OK(tw_node_address(node, &address));
    peer = connect_to(address, transport_of(plan));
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

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "mapped|ordinary|ring|tcp");
    set_random_token();
    char address[64];
    pid_t owner = owner_start(serve, address, sizeof address);
    forbid_readv_if_ring(plan);
    peer = connect_to(address, transport_of(plan));
    uint8_t *target = pool_new(plan->pool_bytes);
    trials_init(owner, target, mode_is("mapped") ? plan->pool_bytes : 0);
    for (size_t i = 0; i < plan->workload_count; i++) {
        const workload *work = &plan->workloads[i];
        tw_transport_stats before = stats_now(peer, transport_of(plan));
        workload_open(work, target);
        trial_run(work, fetch);
        trial_report(path_between(work, plan->mode, before, stats_now(peer, transport_of(plan))));
        workload_close();
    }
    OK(tw_peer_free(peer));
    owner_stop(owner);
    return 0;
}
