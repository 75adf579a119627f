// Groups from C: the async twins, uneven splits, handles and bad input. examples/c/ranks.c has the
// blocking verbs, and the Python tests run it under each launcher.

#include "harness.h"

enum { RANKS = 3, LARGE_BYTES = 200000 };

static void finish(tw_op op) {
    OK(tw_op_wait(op, PATIENCE_NS));
    OK(tw_op_free(op));
}

static void run_rank(const char *address, int number) {
    static uint8_t outgoing[LARGE_BYTES], incoming[LARGE_BYTES];
    const uint32_t rank = (uint32_t)number, previous = (rank + RANKS - 1) % RANKS;
    tw_peer peer = connect_over(address, NULL);
    tw_group group;
    tw_op ops[5];
    OK(tw_peer_group_async(peer, "three", rank, RANKS, PATIENCE_NS, &group, &ops[0]));
    finish(ops[0]);

    uint8_t one = (uint8_t)(rank + 2), all[RANKS], least, parts[RANKS] = {9, one, 0};
    fill(outgoing, LARGE_BYTES, rank);
    const tw_view views[] = {view_of(outgoing, LARGE_BYTES, NULL),
                             view_of(incoming, LARGE_BYTES, NULL),
                             view_of(&one, 1, NULL),
                             view_of(all, RANKS, NULL),
                             view_of(&least, 1, NULL),
                             view_of(parts, RANKS, NULL)};
    OK(tw_group_recv_async(group, views[1], previous, 7, &ops[0]));
    OK(tw_group_send(group, views[0], (rank + 1) % RANKS, 7, NULL));
    finish(ops[0]);
    CHECK(is_filled(incoming, LARGE_BYTES, previous));

    // Collectives run in the order in which they were posted.
    OK(tw_group_all_gather_async(group, views[3], views[2], &ops[0]));
    OK(tw_group_all_reduce_async(group, views[2], TW_REDUCE_PRODUCT, &ops[1]));
    OK(tw_group_reduce_scatter_async(group, views[4], views[5], TW_REDUCE_MIN, &ops[2]));
    OK(tw_group_broadcast_async(group, views[0], 1, &ops[3]));
    OK(tw_group_barrier_async(group, &ops[4]));
    for (size_t i = 0; i < COUNT(ops); i++) finish(ops[i]);
    CHECK(memcmp(all, "\2\3\4", RANKS) == 0 && one == 24 && least == (uint8_t) "\11\2\0"[rank]);
    CHECK(is_filled(outgoing, LARGE_BYTES, 1));

    // Each rank sends r bytes to rank r.
    const uint64_t sent[RANKS] = {0, 1, 2}, received[RANKS] = {rank, rank, rank};
    const tw_view target = view_of(incoming, RANKS * rank, NULL);
    for (uint32_t i = 0; i < RANKS; i++) parts[i] = (uint8_t)(10 * rank + i);
    OK(tw_group_all_to_all_async(group, target, views[5], received, sent, &ops[0]));
    finish(ops[0]);
    CHECK(memcmp(incoming, rank == 1 ? "\0\12\24" : "\1\2\13\14\25\26", RANKS * rank) == 0);

    RETURNS(TW_MISMATCH, tw_group_all_reduce(group, views[rank ? 2 : 3], TW_REDUCE_SUM, NULL));
    OK(tw_group_barrier(group, NULL));
    OK(tw_view_free(target));
    OK(tw_view_free_many(views, COUNT(views)));
    OK(tw_group_free(group));
    OK(tw_peer_free(peer));
}

static void three_ranks_post_every_verb(void) { run_ranks(RANKS, run_rank); }

static void a_job_of_one_runs_its_own_node(void) {
    CHECK(setenv("TENSORWIRE_RANK", "0", 1) == 0 && setenv("TENSORWIRE_SIZE", "1", 1) == 0);
    CHECK(setenv("TENSORWIRE_JOB", "mine", 1) == 0);
    tw_peer peer;
    tw_group group;
    tw_op op;
    const char *name;
    OK(tw_group_from_env_async(NULL, PATIENCE_NS, NULL, &peer, &group, &op));
    finish(op);
    OK(tw_group_name(group, &name));
    CHECK(strcmp(name, "mine") == 0);

    // Handles end in any order.
    check_usable(peer, peer);
    OK(tw_peer_free(peer));
    RETURNS(TW_CLOSED, tw_group_barrier(group, NULL));
    OK(tw_group_free(group));
    FAILS(TW_INVALID_HANDLE, "has been freed", tw_group_barrier(group, NULL));
}

static void bad_arguments_are_refused_and_closing_ends_ops(void) {
    cluster c = cluster_start(NULL);
    tw_group group = {0};
    tw_op op;
    uint8_t byte = 0;
    const tw_view view = view_of(&byte, 1, NULL), null_view = {0};
    FAILS(TW_INVALID_ARGUMENT, "name is NULL", tw_peer_group(c.owner, NULL, 0, 1, 0, &group));
    FAILS(TW_INVALID_ARGUMENT, "out_peer", tw_group_from_env(c.address, 0, NULL, NULL, &group));
    RETURNS(TW_LIMIT_EXCEEDED, tw_peer_group(c.owner, "g", 0, TW_RANKS_MAX + 1, 0, &group));
    FAILS(TW_TIMEOUT, "rank 1", tw_peer_group(c.owner, "two", 0, 2, 1000000, &group));
    CHECK(group.id == 0);

    OK(tw_peer_group(c.owner, "one", 0, 1, PATIENCE_NS, &group));
    FAILS(TW_INVALID_ARGUMENT, "dst", tw_group_send(group, view, 1, 0, NULL));
    FAILS(TW_INVALID_ARGUMENT, "TW_REDUCE_", tw_group_all_reduce(group, view, 4, NULL));
    FAILS(TW_INVALID_ARGUMENT, "out_op", tw_group_send_async(group, view, 0, 0, NULL));
    FAILS(TW_INVALID_HANDLE, "tw_view", tw_group_recv(group, null_view, 0, 0, NULL));

    OK(tw_group_recv_async(group, view, 0, 0, &op));
    RETURNS(TW_PENDING, tw_op_wait(op, 0));
    OK(tw_group_close(group));
    RETURNS(TW_CLOSED, tw_op_wait(op, PATIENCE_NS));
    OK(tw_op_free(op));
    OK(tw_group_free(group));
    OK(tw_view_free(view));
    cluster_stop(c);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(three_ranks_post_every_verb),
        CASE(a_job_of_one_runs_its_own_node),
        CASE(bad_arguments_are_refused_and_closing_ends_ops),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
