// `peers`: many peers, in ten host processes, connect to one node, and one reader reads from each.
//
// Peer i offers block `source_ids[i]` under two keys. The first fetch also makes the link.

#include <sys/resource.h>

#include "calls.h"

#define HOSTS 10
// For each peer, in the process that has the most: a link's, and a tenth of a peer's own.
#define DESCRIPTORS_PER_PEER 4

static const workload *work;
static const char *address;
static const char *const *keys[2];
static size_t host_index;

static void serve_as_host(void) {
    uint8_t *pool = pool_fill(pool_new(work->len_bytes), work->len_bytes);
    tw_peer *peers = allocate(work->key_count, sizeof *peers);
    owner_announce("", 1);
    for (char order; owner_take_order(&order, 1);) {
        int64_t start_ns = now_ns();
        for (size_t i = host_index; i < work->key_count; i += HOSTS) {
            uint8_t *block = pool + work->source_ids[i] * work->block_bytes;
            peers[i] = connect_to(address, TW_TRANSPORT_SHM);
            publish_one(peers[i], keys[0][i], block, work->block_bytes);
            publish_one(peers[i], keys[1][i], block, work->block_bytes);
        }
        int64_t elapsed_ns = now_ns() - start_ns;
        owner_announce(&elapsed_ns, sizeof elapsed_ns);
    }
    for (size_t i = host_index; i < work->key_count; i += HOSTS) OK(tw_peer_free(peers[i]));
}

static double fetch_from_each_ns(tw_peer reader, const char *const *names, uint8_t *target) {
    target_overwrite(work, target);
    int64_t start_ns = now_ns();
    for (size_t i = 0; i < work->key_count; i++)
        fetch_one(reader, names[i], target + work->target_ids[i] * work->block_bytes, work->block_bytes);
    int64_t elapsed_ns = now_ns() - start_ns;
    target_check(work, target);
    return (double)elapsed_ns / (double)work->key_count;
}

static void allow_descriptors(void) {
    struct rlimit limit;
    require(getrlimit(RLIMIT_NOFILE, &limit) == 0, "getrlimit");
    limit.rlim_cur = limit.rlim_max;
    require(setrlimit(RLIMIT_NOFILE, &limit) == 0, "setrlimit");
    if (limit.rlim_max >= DESCRIPTORS_PER_PEER * work->key_count) return;
    fprintf(stderr, "%zu peers need a higher `ulimit -Hn`\n", work->key_count);
    exit(EXIT_UNAVAILABLE);
}

int main(int argc, char **argv) {
    const job *plan = job_parse(argc, argv, "");
    work = only_workload(plan, "peers");
    allow_descriptors();
    for (size_t i = 0; i < 2; i++) keys[i] = keys_new(i, work->key_count);
    // The hosts, and then the node.
    pid_t processes[HOSTS + 1], node = processes[HOSTS] = node_start(TW_NO_STORE, &address);
    char ready;
    for (host_index = 0; host_index < HOSTS; host_index++)
        processes[host_index] = owner_start(serve_as_host, &ready, 1);
    tw_peer reader = connect_to(address, TW_TRANSPORT_SHM);
    uint8_t *target = pool_new(work->len_bytes);

    int64_t base_bytes = resident_bytes(node), connect_ns = 0;
    for (size_t i = 0; i < HOSTS; i++) connect_ns += owner_order(processes[i], "", 1);
    int64_t node_bytes = resident_bytes(node) - base_bytes;
    double first_ns = fetch_from_each_ns(reader, keys[0], target);
    double later_ns = fetch_from_each_ns(reader, keys[1], target);
    double shares[HOSTS + 1], hosts_share = 0, count = (double)work->key_count;
    idle_watch(plan, processes, HOSTS + 1, shares);
    for (size_t i = 0; i < HOSTS; i++) hosts_share += shares[i];

    figures_report(work, (figure[]){{"connect_ns", (double)connect_ns / count},
                                    {"node_bytes", (double)node_bytes / count},
                                    {"first_fetch_ns", first_ns},
                                    {"fetch_ns", later_ns},
                                    {"node_share", shares[HOSTS] / count},
                                    {"peer_share", hosts_share / count},
                                    {NULL, 0}});
    OK(tw_peer_free(reader));
    for (size_t i = HOSTS; i-- > 0;) owner_stop(processes[i]);
    owner_stop(node);
    return 0;
}
