// `idle`: what a node, an owner and a reader take of a core once a large transfer has ended.
//
// Their link is still open, the two are the ranks of a group, and the copy threads have been started.

#include <unistd.h>

#include "calls.h"

static const job *plan;
static const char *address;

static tw_group join(tw_peer peer, uint32_t rank) {
    tw_group group;
    OK(tw_peer_group(peer, "idle", rank, 2, WAIT_NS, &group));
    OK(tw_group_barrier(group, NULL));
    return group;
}

static void serve(void) {
    tw_peer peer = connect_to(address, transport_of(plan));
    publish_one(peer, "bulk", pool_fill(pool_new(plan->pool_bytes), plan->pool_bytes), plan->pool_bytes);
    owner_announce("", 1);
    tw_group group = join(peer, 0);
    owner_linger();
    OK(tw_group_free(group));
    OK(tw_peer_free(peer));
}

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "shm|tcp");
    const workload *work = only_workload(plan, "idle");
    char ready;
    pid_t node = node_start(0, &address), owner = owner_start(serve, &ready, 1);
    tw_peer peer = connect_to(address, transport_of(plan));
    tw_group group = join(peer, 1);
    uint8_t *target = pool_new(plan->pool_bytes);
    fetch_one(peer, "bulk", target, plan->pool_bytes);
    target_check(work, target);

    double shares[3];
    idle_watch(plan, (pid_t[]){node, owner, getpid()}, 3, shares);
    figures_report(work, (figure[]){{"node_share", shares[0]},
                                    {"owner_share", shares[1]},
                                    {"reader_share", shares[2]},
                                    {NULL, 0}});
    OK(tw_group_free(group));
    OK(tw_peer_free(peer));
    owner_stop(owner);
    owner_stop(node);
    return 0;
}
