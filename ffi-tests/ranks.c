// Eight processes each publish 8 keys and fetch one from every rank, themselves included, for 200
// rounds. Every round reuses the keys under a new version, and overwrites withdrawn memory.

#include "harness.h"

enum { RANKS = 8, ROUNDS = 200, BYTES_MAX = 200000 };

static const char *transport;

// From a few bytes, which ride in the owner's reply, to well past that.
static size_t len_bytes(int from, int to) {
    static const size_t sizes[RANKS] = {1, 64, 1000, 4096, 8191, 20000, 65537, BYTES_MAX};
    return sizes[(from + to) % RANKS];
}

static uint64_t seed(int round, int from, int to) {
    return (uint64_t)((round * RANKS + from) * RANKS + to);
}

// Ends once every rank has called it: a send ends only when its readers have fetched it.
static void barrier(tw_peer peer, int rank) {
    char names[RANKS][32];
    const char *keys[RANKS];
    tw_view views[RANKS], nothing = view_of(NULL, 0, NULL);
    for (int other = 0; other < RANKS; other++) {
        snprintf(names[other], sizeof names[other], "finished/%d", other);
        keys[other] = names[other];
        views[other] = nothing;
    }
    SIZED(tw_fetch_options, options);
    options.readers = RANKS;
    tw_op sent;
    OK(tw_peer_send(peer, &keys[rank], &nothing, 1, 0, PATIENCE_NS, NULL, &sent));
    OK(tw_peer_fetch(peer, keys, views, RANKS, 0, PATIENCE_NS, &options, NULL));
    OK(tw_op_wait(sent, TW_FOREVER));
    OK(tw_op_free(sent));
    OK(tw_view_free(nothing));
}

static void run_rank(const char *address, int rank) {
    static uint8_t outgoing[2][RANKS][BYTES_MAX], incoming[RANKS][BYTES_MAX];
    char names[2][RANKS][32];
    const char *offered[RANKS], *wanted[RANKS];
    tw_view sources[2][RANKS], targets[RANKS];
    for (int other = 0; other < RANKS; other++) {
        snprintf(names[0][other], sizeof names[0][other], "from%d/to%d", rank, other);
        snprintf(names[1][other], sizeof names[1][other], "from%d/to%d", other, rank);
        offered[other] = names[0][other];
        wanted[other] = names[1][other];
        sources[0][other] = view_of(outgoing[0][other], len_bytes(rank, other), NULL);
        sources[1][other] = view_of(outgoing[1][other], len_bytes(rank, other), NULL);
        targets[other] = view_of(incoming[other], len_bytes(other, rank), NULL);
    }

    tw_peer peer = connect_over(address, transport);
    for (int round = 0; round < ROUNDS; round++) {
        const uint64_t version = (uint64_t)round;
        for (int other = 0; other < RANKS; other++)
            fill(outgoing[round % 2][other], len_bytes(rank, other), seed(round, rank, other));
        OK(tw_peer_publish(peer, offered, sources[round % 2], RANKS, version, NULL));
        OK(tw_peer_fetch(peer, wanted, targets, RANKS, version, PATIENCE_NS, NULL, NULL));
        for (int other = 0; other < RANKS; other++)
            CHECK(is_filled(incoming[other], len_bytes(other, rank), seed(round, other, rank)));
        // Every rank has published this round, so all have finished reading the one before.
        if (round > 0) OK(tw_peer_withdraw(peer, offered, RANKS, version - 1, 0));
    }
    barrier(peer, rank);

    OK(tw_peer_free(peer));
    OK(tw_view_free_many(sources[0], RANKS));
    OK(tw_view_free_many(sources[1], RANKS));
    OK(tw_view_free_many(targets, RANKS));
}

static void eight_ranks_exchange_200_rounds_over_shm(void) {
    transport = "shm";
    run_ranks(RANKS, run_rank);
}

static void eight_ranks_exchange_200_rounds_over_tcp(void) {
    transport = "tcp";
    run_ranks(RANKS, run_rank);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(eight_ranks_exchange_200_rounds_over_shm),
        CASE(eight_ranks_exchange_200_rounds_over_tcp),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
