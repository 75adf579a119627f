// The C++ wrappers own their handles, and the layouts are the ones that DLPack and old binaries
// expect.

#include "harness.h"

#include <type_traits>
#include <vector>

#include <tensorwire.hpp>

static_assert(!std::is_copy_constructible_v<tw::Peer> && !std::is_copy_assignable_v<tw::Peer>);
static_assert(std::is_nothrow_move_constructible_v<tw::Op> && sizeof(tw::Op) == sizeof(tw_op));
static_assert(std::is_convertible_v<tw::View &, tw_view>);
static_assert(!std::is_convertible_v<tw::View, tw_view>);
static_assert(!std::is_convertible_v<tw::View &, tw_op>);

static_assert(sizeof(tw_dtype) == 4 && sizeof(tw_dltensor) == 48);
static_assert(offsetof(tw_dltensor, ndim) == 16 && offsetof(tw_dltensor, dtype) == 20);
static_assert(offsetof(tw_dltensor, shape) == 24 && offsetof(tw_dltensor, byte_offset) == 40);
static_assert(offsetof(tw_dlmanaged, dl_tensor) == 0 && offsetof(tw_dlmanaged, deleter) == 56);
static_assert(offsetof(tw_dlmanaged_versioned, flags) == 24);
static_assert(offsetof(tw_dlmanaged_versioned, dl_tensor) == 32);

static bool is_live(tw_queue queue) { return tw_queue_push(queue, 1) == TW_OK; }

static void a_handle_has_one_owner_which_frees_it() {
    tw_queue first, second, third;
    {
        tw::Queue queue;
        CHECK(!queue);
        OK(tw_queue_new(queue.out()));
        first = queue.get();
        OK(tw_queue_new(queue.out()));
        second = queue.get();
        CHECK(!is_live(first));

        tw::Queue moved = std::move(queue);
        CHECK(!queue && moved && is_live(moved));
        OK(tw_queue_new(&third));
        moved = tw::Queue(third);
        CHECK(!is_live(second) && is_live(third));
        queue.reset(moved.release());
        CHECK(!moved && is_live(third));
    }
    CHECK(!is_live(third));
}

static void an_exception_cancels_the_fetch_that_it_passes() {
    tw::Node node;
    tw::Peer peer;
    const char *address, *key = "never offered";
    OK(tw_node_start(nullptr, node.out()));
    OK(tw_node_address(node, &address));
    OK(tw_peer_connect(address, nullptr, peer.out()));
    SIZED(tw_stats, stats);
    try {
        std::vector<uint8_t> memory(100);
        tw::View view(view_of(memory.data(), memory.size(), nullptr));
        tw::Op op;
        const tw_view views[] = {view};
        OK(tw_peer_fetch_async(peer, &key, views, 1, TW_NEWEST, TW_FOREVER, nullptr, op.out()));
        OK(tw_peer_stats(peer, &stats));
        throw stats.ops;
    } catch (uint64_t running) {
        OK(tw_peer_stats(peer, &stats));
        CHECK(running == 1 && stats.ops == 0);
    }
}

static void a_request_leaves_the_line_with_its_scope() {
    const int64_t shape = 64;
    tw::Pool pool;
    tw::Tensor held;
    OK(tw_pool_new(64, pool.out()));
    OK(tw_pool_empty(pool, dtype_named("uint8"), &shape, 1, 0, held.out()));
    SIZED(tw_pool_usage, usage);
    {
        tw::Request request;
        OK(tw_pool_request(pool, dtype_named("uint8"), &shape, 1, TW_FOREVER, request.out()));
        OK(tw_pool_stats(pool, &usage));
        CHECK(usage.waiting == 1);
    }
    OK(tw_pool_stats(pool, &usage));
    CHECK(usage.waiting == 0);
}

static void exchange(const char *address, int rank) {
    const char *keys[] = {"from 0", "from 1"};
    std::vector<uint8_t> memory(1 << 20);
    fill(memory.data(), memory.size(), static_cast<uint64_t>(rank));
    tw::Peer peer(connect_over(address, nullptr));
    tw::View view(view_of(memory.data(), memory.size(), nullptr));
    tw::Op sent;
    tw::Tensor tensor;
    const tw_view views[] = {view};
    OK(tw_peer_send(peer, &keys[rank], views, 1, 0, PATIENCE_NS, nullptr, sent.out()));
    OK(tw_peer_get(peer, &keys[1 - rank], 1, TW_NEWEST, PATIENCE_NS, nullptr, tensor.out()));
    OK(tw_op_wait(sent, TW_FOREVER));

    tw_dltensor got;
    OK(tw_tensor_describe(tensor, &got));
    CHECK(got.shape[0] == 1 << 20);
    CHECK(is_filled(static_cast<uint8_t *>(got.data), 1 << 20, static_cast<uint64_t>(1 - rank)));
}

static void two_processes_swap_tensors() { run_ranks(2, exchange); }

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(a_handle_has_one_owner_which_frees_it),
        CASE(an_exception_cancels_the_fetch_that_it_passes),
        CASE(a_request_leaves_the_line_with_its_scope),
        CASE(two_processes_swap_tensors),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
