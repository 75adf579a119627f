// Takes the ranks of a group through their workloads. Every rank checks all that it receives.
//
// A collective's time runs from the first rank's start to the last rank's end, on the machine's one
// clock. Barriers keep the filling and checking out of it.

#include <stdlib.h>
#include <string.h>

#include "harness.h"

#define WORD_STEP UINT64_C(0x9e3779b97f4a7c15)

static const rank_client *client;
static uint8_t *source, *target;

// Differs between any two places, senders and transfers.
static uint64_t word_of(size_t from, size_t index, size_t serial) {
    return ((serial * RANKS_MAX + from) << 32 | index) * WORD_STEP;
}

static void fill(size_t len_bytes, size_t serial) {
    uint64_t *words = (uint64_t *)source;
    for (size_t i = 0; i < len_bytes / 8; i++) words[i] = word_of(client->rank, i, serial);
}

static void check(const workload *work, size_t at_bytes, size_t from, size_t from_bytes, size_t serial) {
    const uint64_t *words = (const uint64_t *)(target + at_bytes);
    uint64_t wrong_bits = 0;
    for (size_t i = 0; i < work->block_bytes / 8; i++)
        wrong_bits |= words[i] ^ word_of(from, from_bytes / 8 + i, serial);
    if (wrong_bits) fail("%s: rank %zu has wrong bytes from rank %zu", work->name, client->rank, from);
}

// Small integers, whose sums are exact in any order.
static float addend(size_t rank, size_t index, size_t serial) {
    return (float)(((uint32_t)(index + serial) * UINT32_C(2654435761) >> 16) * (rank + 1));
}

static int64_t timed(const workload *work, void (*collective)(const workload *work)) {
    client->barrier();
    int64_t times[2] = {-now_ns()};
    collective(work);
    times[1] = now_ns();
    client->maximum(times, 2);
    return times[0] + times[1];
}

// Rank 1 sends back what it was sent, so rank 0's check covers both ways.
static int64_t trip(const workload *work, size_t serial) {
    if (client->rank == 1) {
        client->recv(work, 0);
        client->send(work, 0, true);
        return 0;
    }
    fill(work->len_bytes, serial);
    int64_t start_ns = now_ns();
    client->send(work, 1, false);
    client->recv(work, 1);
    int64_t elapsed_ns = now_ns() - start_ns;
    check(work, 0, 0, 0, serial);
    return elapsed_ns;
}

static int64_t all_to_all(const workload *work, size_t serial) {
    fill(work->len_bytes, serial);
    int64_t elapsed_ns = timed(work, client->all_to_all);
    for (size_t from = 0; from < client->size; from++)
        check(work, from * work->block_bytes, from, client->rank * work->block_bytes, serial);
    return elapsed_ns;
}

static int64_t all_reduce(const workload *work, size_t serial) {
    float *values = (float *)target;
    size_t count = work->len_bytes / sizeof *values, wrong = 0;
    for (size_t i = 0; i < count; i++) values[i] = addend(client->rank, i, serial);
    int64_t elapsed_ns = timed(work, client->all_reduce);
    for (size_t i = 0; i < count; i++) wrong += values[i] != addend(0, i, serial) + addend(1, i, serial);
    if (wrong) fail("%s: rank %zu has %zu wrong sums", work->name, client->rank, wrong);
    return elapsed_ns;
}

void ranks_run(const job *plan, const rank_client *chosen_client) {
    client = chosen_client;
    for (size_t index = 0; index < plan->workload_count; index++) {
        const workload *work = &plan->workloads[index];
        int64_t (*transfer)(const workload *, size_t) = strcmp(work->name, "trip") == 0  ? trip
                                                        : strcmp(work->name, "a2a") == 0 ? all_to_all
                                                                                         : all_reduce;
        if (work->rank_count != client->size) fail("%s is not for %zu ranks", work->name, client->size);
        source = (client->pool ? client->pool : pool_new)(work->len_bytes);
        target = (client->pool ? client->pool : pool_new)(work->len_bytes);
        client->prepare(work, source, target);
        int64_t *times = allocate(work->transfer_count, sizeof *times);
        client->barrier();
        for (size_t i = 0; i < work->transfer_count; i++) times[i] = transfer(work, i);
        if (client->rank == 0) times_report(work, times);
        free(times);
    }
    client->barrier();
}
