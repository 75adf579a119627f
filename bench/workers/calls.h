// The calls into tensorwire that its C workers share.

#ifndef CALLS_H
#define CALLS_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>

#include <tensorwire.h>

#include "harness.h"

#define WAIT_NS INT64_C(10000000000)
#define OK(call) \
    if ((call) != TW_OK) fail("%s: %s", #call, tw_last_error())

static const tw_dtype BYTE = {TW_DTYPE_UINT, 8, 1};

static inline void set_random_token(void) {
    unsigned long long random[2];
    char token[33];
    require(getrandom(random, sizeof random, 0) == sizeof random, "getrandom");
    snprintf(token, sizeof token, "%016llx%016llx", random[0], random[1]);
    require(setenv("TENSORWIRE_TOKEN", token, 1) == 0, "setenv");
}

static uint64_t node_store_bytes;

static inline void serve_as_node(void) {
    prctl(PR_SET_NAME, "node");
    tw_node_options options = {.struct_size = sizeof options, .store_bytes = node_store_bytes};
    tw_node node;
    const char *bound;
    OK(tw_node_start(&options, &node));
    OK(tw_node_address(node, &bound));
    owner_announce(bound, strlen(bound) + 1);
    owner_linger();
    OK(tw_node_free(node));
}

// Starts a node with a new token in a process of its own, which `owner_stop` ends.
static inline pid_t node_start(uint64_t store_bytes, const char **out_address) {
    static char address[64];
    set_random_token();
    node_store_bytes = store_bytes;
    *out_address = address;
    return owner_start(serve_as_node, address, sizeof address);
}

static inline tw_transport transport_of(const job *plan) {
    return strcmp(plan->mode, "tcp") == 0 ? TW_TRANSPORT_TCP : TW_TRANSPORT_SHM;
}

// Call it in the reader, before it connects.
static inline void forbid_readv_if_ring(const job *plan) {
    if (strcmp(plan->mode, "ring") == 0) require(setenv("TENSORWIRE_SHM_READV", "0", 1) == 0, "setenv");
}

static inline tw_view bytes_at(uint8_t *data, size_t len_bytes) {
    int64_t shape = (int64_t)len_bytes;
    tw_view view;
    OK(tw_view_from_pointer(data, BYTE, &shape, NULL, 1, NULL, &view));
    return view;
}

static inline void publish_one(tw_peer peer, const char *key, uint8_t *data, size_t len_bytes) {
    tw_view view = bytes_at(data, len_bytes);
    OK(tw_peer_publish(peer, &key, &view, 1, 0, NULL));
    OK(tw_view_free(view));
}

static inline void fetch_one(tw_peer peer, const char *key, uint8_t *data, size_t len_bytes) {
    tw_view view = bytes_at(data, len_bytes);
    OK(tw_peer_fetch(peer, &key, &view, 1, TW_NEWEST, WAIT_NS, NULL, NULL));
    OK(tw_view_free(view));
}

static inline tw_peer connect_to(const char *address, tw_transport transport) {
    tw_peer_options options = {.struct_size = sizeof options,
                               .transports = tw_transport_name(transport)};
    tw_peer peer;
    OK(tw_peer_connect(address, &options, &peer));
    return peer;
}

// It lasts as long as the process.
static inline uint8_t *mappable_pool(size_t len_bytes) {
    int64_t shape = (int64_t)len_bytes;
    tw_tensor tensor;
    tw_dltensor described;
    OK(tw_tensor_empty(BYTE, &shape, 1, NULL, &tensor));
    OK(tw_tensor_describe(tensor, &described));
    return (uint8_t *)described.data + described.byte_offset;
}

// The pool as a table of blocks.
static inline tw_view pages_of(const workload *work, uint8_t *pool) {
    int64_t shape[] = {(int64_t)work->block_count, (int64_t)work->block_bytes};
    tw_view pages;
    OK(tw_view_from_pointer(pool, BYTE, shape, NULL, 2, NULL, &pages));
    return pages;
}

// One view for each of a transfer's keys.
static inline void make_views(const workload *work, uint8_t *pool, tw_view pages, const int64_t *ids,
                       tw_view *out_views) {
    if (work->key_count < work->block_count) {
        OK(tw_view_blocks(pages, ids, work->block_count, 0, out_views));
        return;
    }
    for (size_t i = 0; i < work->key_count; i++)
        out_views[i] = bytes_at(pool + ids[i] * work->block_bytes, work->block_bytes);
}

static inline tw_transport_stats stats_now(tw_peer peer, tw_transport transport) {
    tw_transport_stats stats = {.struct_size = sizeof stats};
    OK(tw_peer_transport_stats(peer, transport, &stats));
    return stats;
}

static inline const char *path_between(const workload *work, const char *mode, tw_transport_stats before,
                                tw_transport_stats after) {
    return path_check(work, mode, after.inline_bytes - before.inline_bytes,
                      after.mapped_bytes - before.mapped_bytes,
                      after.readv_bytes - before.readv_bytes,
                      after.streamed_bytes - before.streamed_bytes);
}

#endif
