// tensorwire through its C API. The owner embeds the node.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "transfers.h"

static const job *plan;

static bool mode_is(const char *mode) { return strcmp(plan->mode, mode) == 0; }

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
