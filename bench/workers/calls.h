// The calls into tensorwire that its two C workers share.

#ifndef CALLS_H
#define CALLS_H

#include <stdio.h>
#include <stdlib.h>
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

static inline tw_peer connect_to(const char *address, tw_transport transport) {
    tw_peer_options options = {.struct_size = sizeof options,
                               .transports = tw_transport_name(transport)};
    tw_peer peer;
    OK(tw_peer_connect(address, &options, &peer));
    return peer;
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
    int64_t shape = (int64_t)work->block_bytes;
    for (size_t i = 0; i < work->key_count; i++)
        OK(tw_view_from_pointer(pool + ids[i] * shape, BYTE, &shape, NULL, 1, NULL, &out_views[i]));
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
