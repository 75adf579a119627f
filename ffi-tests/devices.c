// Device memory from C, on the simulated devices.

#include "harness.h"

#include <doubles.h>

enum { BLOCKS = 8, BLOCK_BYTES = 32768, POOL_BYTES = BLOCKS * BLOCK_BYTES, SENDER = 0 };

static const int64_t SHAPE[] = {BLOCKS, BLOCK_BYTES};
static const int64_t IDS[2][3] = {{5, 0, 2}, {1, 7, 6}};
static const char *const KEY = "request/kv";
static const char *devices[2], *transports;
static unsigned expected_transport;
static uint8_t bytes[POOL_BYTES];

static tw_status pool_view(void *data, const char *device, tw_view *out_view) {
    SIZED(tw_view_options, options);
    options.device = device;
    return tw_view_from_pointer(data, dtype_named("uint8"), SHAPE, NULL, 2, &options, out_view);
}

// Each side's kernel is still running when it makes its call.
static void run_side(const char *address, int side) {
    void *memory = doubles_alloc(devices[side], POOL_BYTES, 1);
    void *stream = doubles_stream(devices[side]);
    tw_peer peer = connect_over(address, transports);
    tw_view views[3];
    for (int block = 0; block < BLOCKS; block++)
        fill(bytes + block * BLOCK_BYTES, BLOCK_BYTES, (uint64_t)(side * 100 + block));
    doubles_stream_delay(stream, 100);
    doubles_stream_write(stream, memory, bytes, POOL_BYTES);
    OK(pool_view(memory, devices[side], &views[0]));
    OK(tw_view_blocks(views[0], IDS[side], 3, 0, &views[1]));
    OK(tw_view_after(&views[1], 1, (uint64_t)(uintptr_t)stream, &views[2]));
    if (side == SENDER) {
        tw_op op;
        OK(tw_peer_send(peer, &KEY, &views[2], 1, 0, PATIENCE_NS, NULL, &op));
        OK(tw_op_wait(op, TW_FOREVER));
        OK(tw_op_free(op));
    } else {
        SIZED(tw_receipt, receipt);
        OK(tw_peer_fetch(peer, &KEY, &views[2], 1, TW_NEWEST, PATIENCE_NS, NULL, &receipt));
        CHECK(receipt.transports == 1u << expected_transport);
        doubles_read(bytes, memory, POOL_BYTES);
        for (int position = 0; position < 3; position++)
            CHECK(is_filled(bytes + IDS[1][position] * BLOCK_BYTES, BLOCK_BYTES,
                            (uint64_t)IDS[0][position]));
        CHECK(is_filled(bytes, BLOCK_BYTES, 100));
    }
    OK(tw_view_free_many(views, 3));
    OK(tw_peer_free(peer));
    doubles_free(memory);
}

static void blocks_move_between_two_gpus_in_stream_order(void) {
    devices[0] = "cuda:0", devices[1] = "cuda:1", expected_transport = TW_TRANSPORT_CUDA_IPC;
    run_ranks(2, run_side);
}

static void blocks_move_over_nccl_if_it_is_named(void) {
    devices[0] = "cuda:0", devices[1] = "cuda:1", expected_transport = TW_TRANSPORT_NCCL;
    transports = "nccl";
    run_ranks(2, run_side);
}

static void blocks_move_between_two_npus_over_hccl(void) {
    devices[0] = "npu:0", devices[1] = "npu:1", expected_transport = TW_TRANSPORT_HCCL;
    run_ranks(2, run_side);
}

static void blocks_move_from_a_gpu_to_an_npu(void) {
    devices[0] = "cuda:0", devices[1] = "npu:1", expected_transport = TW_TRANSPORT_SHM;
    run_ranks(2, run_side);
}

static void a_pools_tensor_goes_through_the_store_to_another_device(void) {
    cluster c = cluster_start(NULL);
    tw_pool pool;
    tw_tensor source, copy;
    tw_view view;
    tw_device device;
    tw_dltensor described;
    OK(tw_pool_new_on("npu:2", POOL_BYTES, &pool));
    OK(tw_pool_empty(pool, dtype_named("uint8"), SHAPE, 2, 0, &source));
    OK(tw_tensor_view(source, &view));
    OK(tw_view_devices(&view, 1, &device));
    CHECK(device.device_type == TW_DEVICE_NPU && device.device_id == 2);
    fill(bytes, POOL_BYTES, 7);
    OK(tw_view_copy_from(view, bytes, POOL_BYTES));
    OK(tw_peer_put(c.owner, &KEY, &view, 1, 0, PATIENCE_NS, NULL, NULL));

    SIZED(tw_fetch_options, options);
    options.device = "cuda:3";
    OK(tw_peer_get(c.reader, &KEY, 1, TW_NEWEST, PATIENCE_NS, &options, &copy));
    OK(tw_tensor_describe(copy, &described));
    OK(tw_device_of(described.data, &device));
    CHECK(device.device_type == TW_DEVICE_CUDA && device.device_id == 3);
    CHECK(memcmp(&device, &described.device, sizeof device) == 0);
    doubles_read(bytes, described.data, POOL_BYTES);
    CHECK(is_filled(bytes, POOL_BYTES, 7));
    cluster_stop(c);
}

static void wrong_devices_addresses_and_sizes_are_refused(void) {
    const int64_t huge = INT64_C(1) << 40;
    void *memory = doubles_alloc("cuda:0", POOL_BYTES, 1);
    tw_view view;
    tw_tensor tensor;
    uint32_t count;
    OK(tw_device_count("cuda", &count));
    CHECK(count == 8);
    FAILS(TW_INVALID_ARGUMENT, "not host memory", pool_view(memory, NULL, &view));
    FAILS(TW_INVALID_ARGUMENT, "it is host memory", pool_view(bytes, "cuda:0", &view));
    FAILS(TW_INVALID_ARGUMENT, "unknown device", pool_view(memory, "gpu", &view));
    FAILS(TW_UNSUPPORTED, "cuda:8", pool_view(memory, "cuda:8", &view));
    SIZED(tw_tensor_options, options);
    options.device = "cuda:0";
    FAILS(TW_OUT_OF_MEMORY, "cuda:0",
          tw_tensor_empty(dtype_named("uint8"), &huge, 1, &options, &tensor));
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(blocks_move_between_two_gpus_in_stream_order),
        CASE(blocks_move_over_nccl_if_it_is_named),
        CASE(blocks_move_between_two_npus_over_hccl),
        CASE(blocks_move_from_a_gpu_to_an_npu),
        CASE(a_pools_tensor_goes_through_the_store_to_another_device),
        CASE(wrong_devices_addresses_and_sizes_are_refused),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
