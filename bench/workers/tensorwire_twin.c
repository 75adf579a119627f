// The fetch of `tensorwire.c` as a library, which the Python worker calls after each of its own.
//
// Both then have the same memory, link and cores, so their ratio is far steadier than that of two rows.

#include "calls.h"

void twin_fetch(const workload *work, tw_peer peer, const char *key, uint8_t *target) {
    tw_view pages = pages_of(work, target), view;
    int64_t start_ns = now_ns();
    make_views(work, target, pages, work->target_ids, &view);
    OK(tw_peer_fetch(peer, &key, &view, 1, TW_NEWEST, WAIT_NS, NULL, NULL));
    OK(tw_view_free(view));
    trial_record_twin(now_ns() - start_ns);
    OK(tw_view_free(pages));
}
