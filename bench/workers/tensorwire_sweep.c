// A cell of the sweep through tensorwire's C API, in ordinary memory. The mode is a path and a form.
//
// The node is in a process of its own, which TENSORWIRE_ADDRESS names.

#include "transfers.h"

#define CONTACT_BYTES_MAX 4096

static const job *plan;
static tw_transport transport;
static bool is_direct;

static void serve(void) {
    const workload *work = &plan->workloads[0];
    tw_offer_options options = {.struct_size = sizeof options, .unlisted = 1};
    const char *contact = "";
    peer = connect_to(NULL, transport);
    if (is_direct) {
        offer_options = &options;
        OK(tw_peer_contact(peer, &contact));
    }
    workload_open(work, pool_fill(pool_new(plan->pool_bytes), plan->pool_bytes));
    for (size_t done = 0; done < work->transfer_count; done++) publish(work);
    workload_close();
    owner_announce(contact, strlen(contact) + 1);
    owner_linger();
    OK(tw_peer_free(peer));
}

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "shm-direct|shm-listed|tcp-direct|tcp-listed");
    const workload *work = only_workload(plan, plan->workloads[0].name);
    transport = strstr(plan->mode, "tcp") ? TW_TRANSPORT_TCP : TW_TRANSPORT_SHM;
    is_direct = strstr(plan->mode, "direct") != NULL;
    char contact[CONTACT_BYTES_MAX + 1] = "";
    pid_t owner = owner_start(serve, contact, CONTACT_BYTES_MAX);
    tw_fetch_options options = {.struct_size = sizeof options, .source = contact};
    if (is_direct) fetch_options = &options;
    peer = connect_to(NULL, transport);
    uint8_t *target = pool_new(plan->pool_bytes);
    trials_init(owner, target, 0);
    workload_open(work, target);
    trial_run(work, fetch);
    if (stats_now(peer, transport).received_bytes != work->len_bytes * work->transfer_count)
        fail("%s: the stats do not count every byte on the path of %s", work->name, plan->mode);
    trial_report("");
    workload_close();
    OK(tw_peer_free(peer));
    owner_stop(owner);
    return 0;
}
