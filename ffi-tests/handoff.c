// A 32-layer paged KV cache moves between two processes whose block ids and pool sizes differ.

#include "harness.h"

// A layer is bfloat16 [2 (K and V), blocks, 16 tokens, 4 heads, 64], so blocks lie on its axis 1.
enum { LAYERS = 32, PAGE_BYTES = 16 * 4 * 64 * 2, REQUEST_BLOCKS = 7, SENDER = 0, RECEIVER = 1 };

static const int64_t POOL_BLOCKS[2] = {12, 17};
static const int64_t IDS[2][REQUEST_BLOCKS] = {{4, 9, 2, 3, 11, 0, 7}, {16, 1, 8, 9, 10, 5, 0}};
static const char *const KEY = "request/kv";

static struct {
    const char *transport;
    int mapped;
} variant;

// The seed of what a page holds: the request's data, or else something of this side's own.
static uint64_t page_seed(int side, int holds_request, int layer, int half, int64_t id) {
    uint64_t row = (uint64_t)(layer * 2 + half) * 100;
    for (int position = 0; holds_request && position < REQUEST_BLOCKS; position++)
        if (IDS[side][position] == id) return row + (uint64_t)position;
    return (uint64_t)(side + 1) * 10000 + row + (uint64_t)id;
}

static void transfer(tw_peer peer, int side, tw_view request) {
    if (side == SENDER) {
        tw_op op;
        OK(tw_peer_send(peer, &KEY, &request, 1, 3, PATIENCE_NS, NULL, &op));
        OK(tw_op_wait(op, TW_FOREVER));
        OK(tw_op_free(op));
        return;
    }
    SIZED(tw_receipt, receipt);
    tw_transport transport = strcmp(variant.transport, "shm") ? TW_TRANSPORT_TCP : TW_TRANSPORT_SHM;
    OK(tw_peer_fetch(peer, &KEY, &request, 1, TW_NEWEST, PATIENCE_NS, NULL, &receipt));
    CHECK(receipt.bytes == LAYERS * 2 * REQUEST_BLOCKS * PAGE_BYTES);
    CHECK(receipt.transports == 1u << transport);

    SIZED(tw_transport_stats, stats);
    OK(tw_peer_transport_stats(peer, transport, &stats));
    CHECK(stats.received_bytes == receipt.bytes);
    CHECK(stats.mapped_bytes == (variant.mapped ? receipt.bytes : 0));
}

static void run_side(const char *address, int side) {
    const int64_t blocks = POOL_BLOCKS[side], shape[] = {2, blocks, 16, 4, 64};
    const tw_dtype dtype = dtype_named("bfloat16");
    uint8_t *memory[LAYERS];
    tw_view layers[LAYERS], pool, request;
    for (int layer = 0; layer < LAYERS; layer++) {
        if (variant.mapped) {
            tw_tensor tensor;
            tw_dltensor description;
            OK(tw_tensor_empty(dtype, shape, 5, NULL, &tensor));
            OK(tw_tensor_describe(tensor, &description));
            OK(tw_tensor_view(tensor, &layers[layer]));
            OK(tw_tensor_free(tensor));
            memory[layer] = description.data;
        } else {
            memory[layer] = malloc((size_t)(2 * blocks * PAGE_BYTES));
            OK(tw_view_from_pointer(memory[layer], dtype, shape, NULL, 5, NULL, &layers[layer]));
        }
        for (int page = 0; page < 2 * blocks; page++)
            fill(memory[layer] + page * PAGE_BYTES, PAGE_BYTES,
                 page_seed(side, side == SENDER, layer, page >= blocks, page % blocks));
    }

    tw_peer peer = connect_over(address, variant.transport);
    OK(tw_peer_register(peer, layers, LAYERS, &pool));
    OK(tw_view_blocks(pool, IDS[side], REQUEST_BLOCKS, 2, &request));
    transfer(peer, side, request);

    for (int layer = 0; layer < LAYERS; layer++)
        for (int page = 0; page < 2 * blocks; page++)
            CHECK(is_filled(memory[layer] + page * PAGE_BYTES, PAGE_BYTES,
                            page_seed(side, 1, layer, page >= blocks, page % blocks)));

    OK(tw_view_free(request));
    OK(tw_view_free(pool));
    OK(tw_view_free_many(layers, LAYERS));
    OK(tw_peer_free(peer));
    for (int layer = 0; layer < LAYERS && !variant.mapped; layer++) free(memory[layer]);
}

static void hand_off(const char *transport, int mapped) {
    variant.transport = transport;
    variant.mapped = mapped;
    run_ranks(2, run_side);
}

static void only_the_named_blocks_change_from_mapped_memory(void) { hand_off("shm", 1); }

static void only_the_named_blocks_change_from_ordinary_memory(void) { hand_off("shm", 0); }

static void only_the_named_blocks_change_through_the_ring(void) {
    CHECK(setenv("TENSORWIRE_SHM_READV", "0", 1) == 0);
    hand_off("shm", 0);
}

static void only_the_named_blocks_change_over_tcp(void) { hand_off("tcp", 0); }

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(only_the_named_blocks_change_from_mapped_memory),
        CASE(only_the_named_blocks_change_from_ordinary_memory),
        CASE(only_the_named_blocks_change_through_the_ring),
        CASE(only_the_named_blocks_change_over_tcp),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
