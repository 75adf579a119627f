// tensorwire on the workloads of a group, through the C API, under `tensorwire run`.
//
// The views are made before the clock starts, as MPI's datatypes are. The peer may use only the
// transport of the mode, so the bytes cannot go another way. `mapped` is `shm` with buffers from
// `tw_tensor_empty`.

#include <string.h>

#include "calls.h"

static tw_group group;
static tw_view source, target;

static tw_view view_of(void *data, tw_dtype dtype, size_t len_bytes) {
    int64_t count = (int64_t)len_bytes / (dtype.bits / 8);
    tw_view view;
    OK(tw_view_from_pointer(data, dtype, &count, NULL, 1, NULL, &view));
    return view;
}

static void prepare(const workload *work, uint8_t *source_pool, uint8_t *target_pool) {
    tw_dtype dtype = {TW_DTYPE_FLOAT, 32, 1};
    source = view_of(source_pool, dtype, work->len_bytes);
    target = view_of(target_pool, dtype, work->len_bytes);
}

static void barrier(void) { OK(tw_group_barrier(group, NULL)); }

static void maximum(int64_t *values, size_t count) {
    tw_view view = view_of(values, (tw_dtype){TW_DTYPE_INT, 64, 1}, count * sizeof *values);
    OK(tw_group_all_reduce(group, view, TW_REDUCE_MAX, NULL));
    OK(tw_view_free(view));
}

static void send_to(const workload *work, size_t rank, bool echoes) {
    (void)work;
    OK(tw_group_send(group, echoes ? target : source, (uint32_t)rank, 0, NULL));
}

static void recv_from(const workload *work, size_t rank) {
    (void)work;
    OK(tw_group_recv(group, target, (uint32_t)rank, 0, NULL));
}

static void all_to_all(const workload *work) {
    (void)work;
    OK(tw_group_all_to_all(group, target, source, NULL, NULL, NULL));
}

static void all_reduce(const workload *work) {
    (void)work;
    OK(tw_group_all_reduce(group, target, TW_REDUCE_SUM, NULL));
}

int main(int argc, char **argv) {
    const job *plan = job_parse(argc, argv, "shm|mapped|tcp");
    bool is_mapped = strcmp(plan->mode, "mapped") == 0;
    tw_peer_options options = {.struct_size = sizeof options,
                               .transports = is_mapped ? "shm" : plan->mode};
    tw_peer peer;
    uint32_t rank, size;
    OK(tw_group_from_env(NULL, WAIT_NS, &options, &peer, &group));
    OK(tw_group_rank(group, &rank));
    OK(tw_group_size(group, &size));
    ranks_run(plan, &(rank_client){.rank = rank, .size = size, .prepare = prepare,
                                   .barrier = barrier, .maximum = maximum, .send = send_to,
                                   .recv = recv_from, .all_to_all = all_to_all,
                                   .all_reduce = all_reduce,
                                   .pool = is_mapped ? mappable_pool : NULL});
    OK(tw_group_free(group));
    OK(tw_peer_free(peer));
    return 0;
}
