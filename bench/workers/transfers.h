// A workload's transfers through tensorwire's C API: the owner's side and the reader's.
//
// Every transfer fetches keys that were never read before, so no lookup or block list comes from a
// cache. The clock covers making the views, the fetch, and freeing the views.

#ifndef TRANSFERS_H
#define TRANSFERS_H

#include "calls.h"

#define KEY_BYTES 48

static tw_peer peer;
// NULL for the defaults.
static const tw_offer_options *offer_options;
static const tw_fetch_options *fetch_options;

// The workload in hand: every transfer's keys, one transfer's views, and the pool as blocks.
static struct {
    char *names;
    const char **keys, **next_keys;
    tw_view *views;
    uint8_t *pool;
    tw_view pages;
} current;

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
    OK(tw_peer_publish(peer, current.next_keys, current.views, work->key_count, 0, offer_options));
    finish_transfer(work);
}

static void fetch(const workload *work) {
    make_views(work, current.pool, current.pages, work->target_ids, current.views);
    OK(tw_peer_fetch(peer, current.next_keys, current.views, work->key_count, TW_NEWEST, WAIT_NS,
                     fetch_options, NULL));
    finish_transfer(work);
}

#endif
