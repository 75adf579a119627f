// Views and tensors: their descriptions, DLPack in both directions, and release tags.

#include "harness.h"

static const char *const KEYS[] = {"a", "b", "c"};
static const tw_dtype INT32 = {TW_DTYPE_INT, 32, 1};

static tw_dltensor host_tensor(int32_t *data, int32_t ndim, const int64_t *shape) {
    return (tw_dltensor){data, {TW_DEVICE_CPU, 0}, ndim, INT32, shape, NULL, 0};
}

// Checks the view's elements, and frees it.
static void holds(tw_view view, const int32_t *expected, size_t count) {
    int32_t elements[16];
    OK(tw_view_copy_to(view, count * sizeof(int32_t), elements));
    CHECK(memcmp(elements, expected, count * sizeof(int32_t)) == 0);
    OK(tw_view_free(view));
}

static void strides_count_elements_in_dlpack_and_bytes_from_a_pointer(void) {
    int32_t data[] = {0, 1, 2, 3, 4, 5, 6};
    int64_t shape[] = {3, 2}, strides[] = {1, 3};
    tw_dltensor tensor = host_tensor(data, 2, shape);
    tensor.strides = strides;
    tensor.byte_offset = 4;
    tw_view transposed, reversed;
    OK(tw_view_from_dltensor(&tensor, NULL, &transposed));
    OK(tw_view_from_pointer(&data[5], INT32, shape, (int64_t[]){-8, -4}, 2, NULL, &reversed));
    shape[0] = strides[0] = 99;

    SIZED(tw_view_info, info);
    OK(tw_view_describe(transposed, &info));
    CHECK(info.ndim == 2 && info.shape[0] == 3 && info.shape[1] == 2 && info.len_bytes == 24);
    CHECK(info.writable && info.dtype.code == TW_DTYPE_INT && info.dtype.bits == 32);
    holds(transposed, (int32_t[]){1, 4, 2, 5, 3, 6}, 6);
    OK(tw_view_copy_from(reversed, (int32_t[]){10, 11, 12, 13, 14, 15}, 24));
    CHECK(data[5] == 10 && data[0] == 15 && data[6] == 6);
    OK(tw_view_free(reversed));
}

static void views_compose_and_outlive_their_parts(void) {
    int32_t first[] = {0, 1, 2}, second[] = {10, 11, 12};
    const int64_t shape = 3;
    const tw_dltensor tensors[] = {host_tensor(first, 1, &shape), host_tensor(second, 1, &shape)};
    const tw_dltensor *pointers[] = {&tensors[0], &tensors[1]};
    tw_view layers[2], stack, blocks, layer, raw;
    OK(tw_view_from_dltensors(pointers, 2, NULL, layers));
    OK(tw_view_stack(layers, 2, &stack));
    OK(tw_view_free_many(layers, 2));
    OK(tw_view_blocks(stack, (int64_t[]){2, 0}, 2, 1, &blocks));
    OK(tw_view_layer(stack, 1, &layer));
    OK(tw_view_raw(blocks, 4, TW_TO_END, TW_WHOLE_SOURCE, &raw));
    holds(stack, (int32_t[]){0, 1, 2, 10, 11, 12}, 6);
    holds(blocks, (int32_t[]){2, 0, 12, 10}, 4);
    holds(layer, second, 3);
    holds(raw, (int32_t[]){0, 12, 10}, 3);
}

static void a_box_is_read_across_shards_and_a_raw_range_across_dtypes(void) {
    int32_t rows[2][3] = {{0, 1, 2}, {3, 4, 5}}, column[2] = {0}, range[2] = {0};
    const int64_t of[] = {2, 3};
    cluster c = cluster_start(NULL);
    tw_view v[9];
    for (int64_t row = 0; row < 2; row++) {
        OK(tw_view_from_pointer(rows[row], INT32, (int64_t[]){1, 3}, NULL, 2, NULL, &v[row]));
        OK(tw_view_shard(v[row], (int64_t[]){row, 0}, of, 2, &v[2 + row]));
    }
    OK(tw_view_from_pointer(rows, INT32, of, NULL, 2, NULL, &v[4]));
    OK(tw_peer_publish(c.owner, (const char *[]){"a", "a", "b"}, &v[2], 3, 0, NULL));

    OK(tw_view_from_pointer(column, INT32, (int64_t[]){2, 1}, NULL, 2, NULL, &v[5]));
    v[6] = view_of(range, sizeof range, NULL);
    OK(tw_view_shard(v[5], (int64_t[]){0, 1}, of, 2, &v[7]));
    int64_t origin[2], whole[2];
    uint32_t raw;
    OK(tw_view_place(v[7], 2, origin, whole, &raw));
    CHECK(origin[0] == 0 && origin[1] == 1 && whole[0] == of[0] && whole[1] == of[1] && !raw);
    CHECK(tw_view_place(v[7], 1, origin, whole, &raw) == TW_INVALID_ARGUMENT);
    OK(tw_view_raw(v[6], 0, 8, 12, &v[8]));
    OK(tw_peer_fetch(c.reader, KEYS, &v[7], 2, TW_NEWEST, 0, NULL, NULL));
    CHECK(column[0] == 1 && column[1] == 4 && range[0] == 3 && range[1] == 4);
    OK(tw_view_free_many(v, COUNT(v)));
    cluster_stop(c);
}

static void dtype_names_go_both_ways(void) {
    const char *names[] = {"bool", "int64", "bfloat16", "complex128", "float8_e4m3fn"};
    for (size_t i = 0; i < COUNT(names); i++) {
        char name[TW_DTYPE_NAME_BYTES];
        OK(tw_dtype_name(dtype_named(names[i]), sizeof name, name));
        CHECK(strcmp(name, names[i]) == 0);
    }
    CHECK(dtype_named("bool").code == TW_DTYPE_BOOL);
    CHECK(dtype_named("float16").code == TW_DTYPE_FLOAT);
    CHECK(dtype_named("bfloat16").code == TW_DTYPE_BFLOAT);
    CHECK(dtype_named("complex64").code == TW_DTYPE_COMPLEX);
}

static void an_exported_tensor_lives_until_its_deleter_runs(void) {
    tw_tensor tensor;
    tw_dlmanaged *plain;
    tw_dlmanaged_versioned *versioned;
    OK(tw_tensor_empty(INT32, (int64_t[]){2, 3}, 2, NULL, &tensor));
    OK(tw_tensor_export(tensor, &plain));
    OK(tw_tensor_export_versioned(tensor, &versioned));
    OK(tw_tensor_free(tensor));
    CHECK((uintptr_t)plain->dl_tensor.data % 64 == 0);
    fill(plain->dl_tensor.data, 24, 5);
    plain->deleter(plain);

    const tw_dltensor *t = &versioned->dl_tensor;
    CHECK(versioned->version_major == 1 && versioned->flags == 0 && is_filled(t->data, 24, 5));
    CHECK(t->device.device_type == TW_DEVICE_CPU && t->ndim == 2 && t->byte_offset == 0);
    CHECK(t->shape[0] == 2 && t->shape[1] == 3 && t->strides[0] == 3 && t->strides[1] == 1);
    versioned->deleter(versioned);
}

static void dlpacks_read_only_flag_is_kept(void) {
    int32_t scalar = 4;
    tw_dlmanaged_versioned open = {1, 0, NULL, NULL, 0, host_tensor(&scalar, 0, NULL)};
    tw_dlmanaged_versioned sealed = open;
    sealed.flags = TW_DLPACK_READ_ONLY;
    const tw_dlmanaged_versioned *pointers[] = {&open, &sealed};
    tw_view views[2];
    OK(tw_view_from_versioned(pointers, 2, NULL, views));
    for (uint32_t i = 0; i < 2; i++) {
        SIZED(tw_view_info, info);
        OK(tw_view_describe(views[i], &info));
        CHECK(info.writable == 1 - i && info.ndim == 0);
        holds(views[i], &scalar, 1);
    }
    SIZED(tw_view_info, copied);
    sealed.flags = TW_DLPACK_IS_COPIED;
    OK(tw_view_from_versioned(&pointers[1], 1, NULL, views));
    OK(tw_view_describe(views[0], &copied));
    CHECK(!copied.writable);
    holds(views[0], &scalar, 1);
    sealed.version_major = 2;
    FAILS(TW_UNSUPPORTED, "tensors[1]: DLPack 2", tw_view_from_versioned(pointers, 2, NULL, views));
}

// Takes the only tag in the queue. 0 if none comes.
static uint64_t released(tw_queue queue, int64_t timeout_ns) {
    uint64_t tags[2];
    size_t count;
    tw_status status = tw_queue_poll(queue, timeout_ns, 2, tags, &count);
    CHECK((status == TW_OK && count == 1) || status == TW_PENDING);
    return count ? tags[0] : 0;
}

static void a_tag_is_released_however_its_offer_ends(void) {
    int32_t data[4] = {1, 2, 3, 4};
    const char *keys[] = {"withdrawn", "deleted", "closed", "sent"};
    tw_dltensor tensors[4];
    const tw_dltensor *pointers[4];
    for (int i = 0; i < 4; i++) {
        tensors[i] = host_tensor(&data[i], 0, NULL);
        pointers[i] = &tensors[i];
    }
    SIZED(tw_view_options, options);
    OK(tw_queue_new(&options.release_queue));
    options.release_tags = (uint64_t[]){11, 12, 13, 14};
    cluster c = cluster_start(NULL);
    tw_view views[4];
    tw_op sent;
    OK(tw_view_from_dltensors(pointers, 4, &options, views));
    OK(tw_peer_publish(c.owner, keys, views, 3, 0, NULL));
    OK(tw_peer_send(c.owner, &keys[3], &views[3], 1, 0, TW_FOREVER, NULL, &sent));
    OK(tw_view_free_many(views, 4));
    CHECK(released(options.release_queue, 0) == 0);

    OK(tw_peer_withdraw(c.owner, &keys[0], 1, TW_ALL_VERSIONS, 0));
    CHECK(released(options.release_queue, PATIENCE_NS) == 11);
    OK(tw_peer_delete(c.reader, &keys[1], 1, TW_ALL_VERSIONS));
    CHECK(released(options.release_queue, PATIENCE_NS) == 12);
    OK(tw_peer_skip(c.reader, &keys[3], 1, TW_NEWEST, PATIENCE_NS, NULL));
    CHECK(released(options.release_queue, PATIENCE_NS) == 14);
    OK(tw_peer_close(c.owner));
    CHECK(released(options.release_queue, 0) == 13);
    OK(tw_op_free(sent));
    OK(tw_queue_free(options.release_queue));
    cluster_stop(c);
}

static void a_shared_tag_waits_for_the_last_view_and_a_failed_call_owes_none(void) {
    int32_t data[2] = {0};
    const int64_t shape = 2;
    const tw_dltensor tensor = host_tensor(data, 1, &shape);
    const tw_dltensor *pointers[] = {&tensor, &tensor, NULL};
    SIZED(tw_view_options, options);
    OK(tw_queue_new(&options.release_queue));
    options.release_tag = 5;
    tw_view views[3];
    RETURNS(TW_INVALID_ARGUMENT, tw_view_from_dltensors(pointers, 3, &options, views));
    OK(tw_view_from_dltensors(pointers, 2, &options, views));
    OK(tw_view_layer(views[0], 1, &views[2]));
    OK(tw_view_free_many(views, 2));
    CHECK(released(options.release_queue, 0) == 0);
    OK(tw_view_free(views[2]));
    CHECK(released(options.release_queue, 0) == 5);
    OK(tw_queue_free(options.release_queue));
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(strides_count_elements_in_dlpack_and_bytes_from_a_pointer),
        CASE(views_compose_and_outlive_their_parts),
        CASE(a_box_is_read_across_shards_and_a_raw_range_across_dtypes),
        CASE(dtype_names_go_both_ways),
        CASE(an_exported_tensor_lives_until_its_deleter_runs),
        CASE(dlpacks_read_only_flag_is_kept),
        CASE(a_tag_is_released_however_its_offer_ends),
        CASE(a_shared_tag_waits_for_the_last_view_and_a_failed_call_owes_none),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
