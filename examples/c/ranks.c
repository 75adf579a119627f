// Every verb of a group, on any number of ranks, under any launcher.
//
//     cc ranks.c $(pkg-config --cflags --libs tensorwire) -o ranks
//     tensorwire run -n 8 -- ./ranks
//     mpirun -n 8 ./ranks

#include <stdio.h>
#include <stdlib.h>

#include <tensorwire.h>

enum { COUNT = 100000 };

static const int64_t MINUTE_NS = 60000000000;

static void check(tw_status status) {
    if (status != TW_OK) {
        fprintf(stderr, "%s: %s\n", tw_status_name(status), tw_last_error());
        exit(1);
    }
}

static void expect(int holds, const char *verb) {
    if (!holds) {
        fprintf(stderr, "%s gave wrong values\n", verb);
        exit(1);
    }
}

// A view may be used for any number of calls.
typedef struct {
    uint32_t *at;
    tw_view view;
} vector;

// first, first + step, and so on.
static vector vector_new(int64_t count, uint32_t first, uint32_t step) {
    vector made = {malloc((size_t)count * sizeof(uint32_t)), {0}};
    if (!made.at) abort();
    for (int64_t i = 0; i < count; i++) made.at[i] = first + (uint32_t)i * step;
    tw_dtype dtype;
    check(tw_dtype_from_name("uint32", &dtype));
    check(tw_view_from_pointer(made.at, dtype, &count, NULL, 1, NULL, &made.view));
    return made;
}

static void vector_free(vector old) {
    check(tw_view_free(old.view));
    free(old.at);
}

// Returns the transport. Posting the send first keeps every rank from waiting for its neighbour.
static const char *pass_around(tw_group group, uint32_t rank, uint32_t size) {
    const uint32_t next = (rank + 1) % size, previous = (rank + size - 1) % size;
    vector outgoing = vector_new(COUNT, rank, 1), incoming = vector_new(COUNT, 0, 0);
    tw_receipt receipt = {.struct_size = sizeof receipt};
    tw_op sending;
    check(tw_group_send_async(group, outgoing.view, next, 0, &sending));
    check(tw_group_recv(group, incoming.view, previous, 0, &receipt));
    check(tw_op_wait(sending, TW_FOREVER));
    check(tw_op_free(sending));
    for (uint32_t i = 0; i < COUNT; i++) expect(incoming.at[i] == previous + i, "recv");
    vector_free(outgoing);
    vector_free(incoming);
    tw_transport used = 0;
    while (receipt.transports >> used > 1) used++;
    return tw_transport_name(used);
}

static void run_collectives(tw_group group, uint32_t rank, uint32_t size) {
    vector weights = vector_new(COUNT, rank, 1);
    check(tw_group_broadcast(group, weights.view, 0, NULL));
    for (uint32_t i = 0; i < COUNT; i++) expect(weights.at[i] == i, "broadcast");
    check(tw_group_all_reduce(group, weights.view, TW_REDUCE_SUM, NULL));
    for (uint32_t i = 0; i < COUNT; i++) expect(weights.at[i] == i * size, "all_reduce");
    vector_free(weights);

    vector one = vector_new(1, rank, 0), all = vector_new(size, 0, 0);
    check(tw_group_all_gather(group, all.view, one.view, NULL));
    for (uint32_t i = 0; i < size; i++) expect(all.at[i] == i, "all_gather");

    vector parts = vector_new(size, rank * size, 1);
    check(tw_group_reduce_scatter(group, one.view, parts.view, TW_REDUCE_MAX, NULL));
    expect(one.at[0] == (size - 1) * size + rank, "reduce_scatter");
    check(tw_group_all_to_all(group, all.view, parts.view, NULL, NULL, NULL));
    for (uint32_t i = 0; i < size; i++) expect(all.at[i] == i * size + rank, "all_to_all");
    vector_free(one);
    vector_free(all);
    vector_free(parts);
    check(tw_group_barrier(group, NULL));
}

int main(void) {
    tw_peer peer;
    tw_group world, half;
    uint32_t rank, size;
    check(tw_group_from_env(NULL, MINUTE_NS, NULL, &peer, &world));
    check(tw_group_rank(world, &rank));
    check(tw_group_size(world, &size));
    const char *transport = pass_around(world, rank, size);
    run_collectives(world, rank, size);

    // The even ranks and the odd ones. Other jobs may use the node, so the name starts with ours.
    const uint32_t half_size = (size + 1 - rank % 2) / 2;
    const char *job;
    char name[256];
    check(tw_group_name(world, &job));
    snprintf(name, sizeof name, "%s/%u", job, rank % 2);
    check(tw_peer_group(peer, name, rank / 2, half_size, MINUTE_NS, &half));
    run_collectives(half, rank / 2, half_size);

    printf("rank %u of %u passed, over %s\n", rank, size, transport);
    check(tw_group_free(half));
    check(tw_group_free(world));
    check(tw_peer_free(peer));
    return 0;
}
