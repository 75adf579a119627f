// The pool: its line, its errors, and its tensors as another process reads them.

#include "harness.h"

enum { POOL_BYTES = 1 << 20, PIECE_BYTES = 3 << 18, ROUNDS = 4 };

static const tw_dtype UINT8 = {TW_DTYPE_UINT, 8, 1};

static tw_pool pool_new(void) {
    uint64_t len_bytes;
    tw_pool pool;
    OK(tw_parse_size("1 MiB", &len_bytes));
    OK(tw_pool_new(len_bytes, &pool));
    return pool;
}

static tw_status take(tw_pool pool, int64_t len_bytes, int64_t wait_ns, tw_tensor *out) {
    return tw_pool_empty(pool, UINT8, &len_bytes, 1, wait_ns, out);
}

static tw_request request(tw_pool pool, int64_t len_bytes) {
    tw_request made;
    OK(tw_pool_request(pool, UINT8, &len_bytes, 1, TW_FOREVER, &made));
    return made;
}

static void check_usage(tw_pool pool, uint64_t free_bytes, uint64_t waiting) {
    SIZED(tw_pool_usage, usage);
    OK(tw_pool_stats(pool, &usage));
    CHECK(usage.len_bytes == POOL_BYTES && usage.waiting == waiting);
    CHECK(usage.free_bytes == free_bytes && usage.largest_hole_bytes == free_bytes);
}

static void requests_are_served_in_order_and_may_leave_the_line(void) {
    tw_pool pool = pool_new();
    tw_tensor held, tensor;
    OK(take(pool, PIECE_BYTES, 0, &held));
    tw_request large = request(pool, POOL_BYTES), small = request(pool, 64);
    tw_request leaver = request(pool, 64);
    RETURNS(TW_PENDING, tw_request_wait(small, 1000000, &tensor));
    OK(tw_request_free(leaver));
    check_usage(pool, POOL_BYTES - PIECE_BYTES, 2);

    OK(tw_tensor_free(held));
    OK(tw_request_wait(large, 0, &tensor));
    FAILS(TW_INVALID_ARGUMENT, "already", tw_request_wait(large, 0, &held));
    check_usage(pool, 0, 1);
    OK(tw_tensor_free(tensor));
    check_usage(pool, POOL_BYTES - 64, 0);
    OK(tw_request_free(small));
    check_usage(pool, POOL_BYTES, 0);
    OK(tw_request_free(large));
    OK(tw_pool_free(pool));
}

static void errors_give_the_sizes_and_leave_the_pool_usable(void) {
    tw_pool pool = pool_new(), other;
    tw_tensor held, tensor;
    uint64_t len_bytes;
    FAILS(TW_INVALID_ARGUMENT, "512MiB", tw_parse_size("plenty", &len_bytes));
    RETURNS(TW_INVALID_ARGUMENT, tw_pool_new(0, &other));
    FAILS(TW_OUT_OF_MEMORY, "1099511627776", take(pool, INT64_C(1) << 40, TW_FOREVER, &tensor));
    FAILS(TW_INVALID_ARGUMENT, "negative", take(pool, -1, 0, &tensor));
    FAILS(TW_INVALID_ARGUMENT, "out_tensor", take(pool, 1, 0, NULL));
    OK(take(pool, PIECE_BYTES, 0, &held));
    FAILS(TW_OUT_OF_MEMORY, "262144", take(pool, PIECE_BYTES, 1000000, &tensor));
    check_usage(pool, POOL_BYTES - PIECE_BYTES, 0);
    OK(tw_pool_free(pool));
    RETURNS(TW_INVALID_HANDLE, take(pool, 1, 0, &tensor));
    OK(tw_tensor_free(held));
}

// The sender's pool has room for one message, so each round waits until the last has been read.
static void stream(const char *address, int rank) {
    static uint8_t target[PIECE_BYTES];
    const char *keys[ROUNDS] = {"0", "1", "2", "3"};
    tw_peer peer = connect_over(address, "shm");
    tw_pool pool = pool_new();
    tw_op sends[ROUNDS];
    for (uint64_t round = 0; round < ROUNDS; round++) {
        tw_view view;
        if (rank == 0) {
            tw_tensor tensor;
            tw_dltensor description;
            OK(take(pool, PIECE_BYTES, PATIENCE_NS, &tensor));
            OK(tw_tensor_describe(tensor, &description));
            fill(description.data, PIECE_BYTES, round);
            OK(tw_tensor_view(tensor, &view));
            OK(tw_tensor_free(tensor));
            OK(tw_peer_send(peer, &keys[round], &view, 1, 0, PATIENCE_NS, NULL, &sends[round]));
        } else {
            view = view_of(target, PIECE_BYTES, NULL);
            OK(tw_peer_fetch(peer, &keys[round], &view, 1, TW_NEWEST, PATIENCE_NS, NULL, NULL));
            CHECK(is_filled(target, PIECE_BYTES, round));
        }
        OK(tw_view_free(view));
    }
    for (int round = 0; round < ROUNDS && rank == 0; round++) {
        OK(tw_op_wait(sends[round], TW_FOREVER));
        OK(tw_op_free(sends[round]));
    }
    SIZED(tw_transport_stats, stats);
    OK(tw_peer_transport_stats(peer, TW_TRANSPORT_SHM, &stats));
    CHECK((rank == 0 ? stats.sent_bytes : stats.mapped_bytes) == ROUNDS * PIECE_BYTES);
    OK(tw_pool_free(pool));
    OK(tw_peer_free(peer));
}

static void a_sent_tensor_returns_once_another_process_has_read_it(void) { run_ranks(2, stream); }

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(requests_are_served_in_order_and_may_leave_the_line),
        CASE(errors_give_the_sizes_and_leave_the_pool_usable),
        CASE(a_sent_tensor_returns_once_another_process_has_read_it),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
