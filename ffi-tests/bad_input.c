// Bad input gets an error that names the cause, writes nothing, and leaves the peer usable.

#include "harness.h"

#include <arpa/inet.h>
#include <sys/socket.h>

#define INVALID(words, call) FAILS(TW_INVALID_ARGUMENT, words, call)

static const char *const KEYS[] = {"a", "b"};
static const tw_dtype UINT8 = {TW_DTYPE_UINT, 8, 1};

static void stop_if_usable(cluster c) {
    check_usable(c.owner, c.reader);
    cluster_stop(c);
}

static void null_handles_are_refused_except_by_free(void) {
    uint64_t id = 7;
    tw_view view;
    FAILS(TW_INVALID_HANDLE, "tw_node handle is null", tw_node_id((tw_node){0}, &id));
    FAILS(TW_INVALID_HANDLE, "tw_peer handle is null", tw_peer_delete((tw_peer){0}, KEYS, 1, 0));
    FAILS(TW_INVALID_HANDLE, "tw_view handle is null", tw_view_layer((tw_view){0}, 0, &view));
    FAILS(TW_INVALID_HANDLE, "tw_tensor handle is null", tw_tensor_view((tw_tensor){0}, &view));
    FAILS(TW_INVALID_HANDLE, "tw_op handle is null", tw_op_wait((tw_op){0}, 0));
    FAILS(TW_INVALID_HANDLE, "tw_queue handle is null", tw_queue_push((tw_queue){0}, 1));
    CHECK(id == 7);
    OK(tw_node_free((tw_node){0}));
    OK(tw_peer_free((tw_peer){0}));
    OK(tw_view_free((tw_view){0}));
    OK(tw_tensor_free((tw_tensor){0}));
    OK(tw_op_free((tw_op){0}));
    OK(tw_queue_free((tw_queue){0}));
}

static void a_stale_handle_never_reaches_its_successor(void) {
    cluster c = cluster_start(NULL);
    uint8_t data[4] = {0};
    tw_view stale = view_of(data, 4, NULL);
    OK(tw_view_free(stale));
    tw_view fresh = view_of(data, 4, NULL), views[] = {fresh, stale};
    FAILS(TW_INVALID_HANDLE, "has been freed", tw_view_free(stale));
    FAILS(TW_INVALID_HANDLE, "views[1]", tw_peer_publish(c.owner, KEYS, views, 2, 0, NULL));
    CHECK(tw_last_error_index() == 1);
    uint8_t found[2];
    OK(tw_peer_exists(c.owner, KEYS, 2, TW_NEWEST, 0, found));
    CHECK(!found[0] && !found[1]);

    FAILS(TW_INVALID_HANDLE, "another type", tw_op_cancel((tw_op){fresh.id}));
    FAILS(TW_INVALID_HANDLE, "uninitialised", tw_peer_close((tw_peer){UINT64_MAX}));
    FAILS(TW_INVALID_HANDLE, "views[0]", tw_view_free_many((tw_view[]){stale, fresh}, 2));
    FAILS(TW_INVALID_HANDLE, "has been freed", tw_view_free(fresh));
    stop_if_usable(c);
    FAILS(TW_INVALID_HANDLE, "has been freed", tw_peer_free(c.owner));
    FAILS(TW_INVALID_HANDLE, "has been freed", tw_node_free(c.node));
}

static void a_closed_peer_refuses_verbs(void) {
    cluster c = cluster_start(NULL);
    tw_op op;
    OK(tw_peer_get_async(c.reader, KEYS, 1, TW_NEWEST, TW_FOREVER, NULL, &op));
    OK(tw_peer_close(c.reader));
    OK(tw_peer_close(c.reader));
    RETURNS(TW_CLOSED, tw_op_wait(op, 0));
    OK(tw_op_free(op));
    FAILS(TW_CLOSED, "closed", tw_peer_list(c.reader, "", &op));
    OK(tw_node_close(c.node));
    cluster_stop(c);
}

static void null_pointers_are_named_and_start_nothing(void) {
    cluster c = cluster_start(NULL);
    uint8_t data[4] = {0}, found;
    tw_view view = view_of(data, 4, NULL), made;
    tw_op op;
    INVALID("keys is NULL", tw_peer_publish(c.owner, NULL, &view, 1, 0, NULL));
    INVALID("views is NULL", tw_peer_publish(c.owner, KEYS, NULL, 1, 0, NULL));
    INVALID("keys[1]", tw_peer_delete(c.owner, (const char *[]){"a", NULL}, 2, 0));
    INVALID("out_op is NULL", tw_peer_publish_async(c.owner, KEYS, &view, 1, 0, NULL, NULL));
    INVALID("prefix is NULL", tw_peer_list(c.owner, NULL, &op));
    INVALID("out_peer is NULL", tw_peer_connect(c.address, NULL, NULL));
    INVALID("out_stats is NULL", tw_peer_stats(c.owner, NULL));
    INVALID("shape is NULL", tw_view_from_pointer(data, UINT8, NULL, NULL, 1, NULL, &made));
    INVALID("", tw_view_from_pointer(NULL, UINT8, (int64_t[]){4}, NULL, 1, NULL, &made));
    INVALID("tensor is NULL", tw_view_from_dltensor(NULL, NULL, &made));
    OK(tw_peer_exists(c.owner, KEYS, 1, TW_NEWEST, 0, &found));
    CHECK(!found);
    OK(tw_view_free(view));
    stop_if_usable(c);
}

static void bad_keys_times_and_counts_are_refused(void) {
    cluster c = cluster_start(NULL);
    static char long_key[TW_KEY_BYTES_MAX + 2];
    const char *too_long = memset(long_key, 'k', TW_KEY_BYTES_MAX + 1);
    uint8_t data[4] = {0};
    tw_view view = view_of(data, 4, NULL);
    INVALID("not UTF-8", tw_peer_publish(c.owner, (const char *[]){"\xff"}, &view, 1, 0, NULL));
    INVALID("empty", tw_peer_publish(c.owner, (const char *[]){""}, &view, 1, 0, NULL));
    FAILS(TW_LIMIT_EXCEEDED, "4096", tw_peer_publish(c.owner, &too_long, &view, 1, 0, NULL));
    FAILS(TW_LIMIT_EXCEEDED, "1048576", tw_peer_publish(c.owner, KEYS, &view, SIZE_MAX, 0, NULL));
    INVALID("version", tw_peer_publish(c.owner, KEYS, &view, 1, TW_NEWEST, NULL));
    INVALID("wait_ns is negative", tw_peer_fetch(c.reader, KEYS, &view, 1, 0, -1, NULL, NULL));
    INVALID("grace_ns is negative", tw_peer_withdraw(c.owner, KEYS, 1, 0, INT64_MIN));

    SIZED(tw_offer_options, options);
    options.meta = long_key;
    options.meta_len_bytes = TW_META_BYTES_MAX + 1;
    FAILS(TW_LIMIT_EXCEEDED, "meta", tw_peer_publish(c.owner, KEYS, &view, 1, 0, &options));
    OK(tw_view_free(view));
    stop_if_usable(c);
}

static void results_that_an_op_does_not_have_are_refused(void) {
    cluster c = cluster_start(NULL);
    tw_op op;
    tw_status statuses[2];
    tw_tensor tensor;
    SIZED(tw_key_receipt, key);
    SIZED(tw_stat, stat);
    SIZED(tw_node_info, node);
    OK(tw_peer_stat(c.reader, KEYS, 1, TW_NEWEST, &op));
    INVALID("out of range", tw_op_key(op, 1, &key));
    INVALID("out of range", tw_op_stat(op, 1, &stat));
    INVALID("out of range", tw_op_node(op, 0, &node));
    INVALID("", tw_op_wait_keys(op, (size_t[]){1}, 1, 0));
    INVALID("has 1 keys", tw_op_statuses(op, 2, statuses));
    INVALID("get", tw_op_tensor(op, 0, &tensor));
    INVALID("timeout_ns is negative", tw_op_wait(op, -1));
    OK(tw_op_free(op));
    stop_if_usable(c);
}

static void a_mismatch_shows_both_sides_and_writes_nothing(void) {
    cluster c = cluster_start(NULL);
    uint8_t source[24] = {0}, target[24];
    fill(target, 24, 1);
    const tw_dtype float32 = dtype_named("float32"), int32 = dtype_named("int32");
    tw_view v[3];
    OK(tw_view_from_pointer(source, float32, (int64_t[]){2, 3}, NULL, 2, NULL, &v[0]));
    OK(tw_view_from_pointer(target, int32, (int64_t[]){2, 3}, NULL, 2, NULL, &v[1]));
    OK(tw_view_from_pointer(target, float32, (int64_t[]){3, 2}, NULL, 2, NULL, &v[2]));
    OK(tw_peer_publish(c.owner, KEYS, &v[0], 1, 0, NULL));
    FAILS(TW_MISMATCH, "float32", tw_peer_fetch(c.reader, KEYS, &v[1], 1, 0, 0, NULL, NULL));
    CHECK(strstr(tw_last_error(), "int32"));
    FAILS(TW_MISMATCH, "[2, 3]", tw_peer_fetch(c.reader, KEYS, &v[2], 1, 0, 0, NULL, NULL));
    CHECK(strstr(tw_last_error(), "[3, 2]") && is_filled(target, 24, 1));
    OK(tw_view_free_many(v, 3));
    stop_if_usable(c);
}

static void a_read_only_or_self_overlapping_destination_is_refused(void) {
    cluster c = cluster_start(NULL);
    uint8_t source[4] = {0}, target[4];
    fill(target, 4, 1);
    SIZED(tw_view_options, sealed);
    sealed.read_only = 1;
    tw_view v[5] = {view_of(source, 4, &sealed), view_of(target, 4, &sealed),
                    view_of(target, 4, NULL)};
    OK(tw_view_from_pointer(target, UINT8, (int64_t[]){4}, (int64_t[]){0}, 1, NULL, &v[3]));
    OK(tw_view_blocks(v[2], (int64_t[]){0, 1, 2, 1}, 4, 0, &v[4]));
    OK(tw_peer_publish(c.owner, KEYS, &v[0], 1, 0, NULL));
    INVALID("read-only", tw_peer_fetch(c.reader, KEYS, &v[1], 1, 0, 0, NULL, NULL));
    INVALID("read-only", tw_view_copy_from(v[1], source, 4));
    INVALID("overlap", tw_peer_fetch(c.reader, KEYS, &v[3], 1, 0, 0, NULL, NULL));
    INVALID("overlap", tw_peer_fetch(c.reader, KEYS, &v[4], 1, 0, 0, NULL, NULL));
    CHECK(strstr(tw_last_error(), "\"a\"") && is_filled(target, 4, 1));
    OK(tw_view_free_many(v, 5));
    stop_if_usable(c);
}

static void views_that_leave_their_tensor_are_refused(void) {
    uint8_t data[8] = {0};
    tw_view view = view_of(data, 8, NULL), made = {0};
    INVALID("41", tw_view_blocks(view, (int64_t[]){0, 41}, 2, 0, &made));
    INVALID("-1", tw_view_blocks(view, (int64_t[]){-1}, 1, 0, &made));
    INVALID("axis", tw_view_blocks(view, (int64_t[]){0}, 1, 1, &made));
    INVALID("8", tw_view_layer(view, 8, &made));
    INVALID("10", tw_view_shard(view, (int64_t[]){3}, (int64_t[]){10}, 1, &made));
    INVALID("origin[0]", tw_view_shard(view, (int64_t[]){-1}, (int64_t[]){9}, 1, &made));
    INVALID("8", tw_view_raw(view, 4, 5, TW_WHOLE_SOURCE, &made));
    INVALID("", tw_view_stack(NULL, 0, &made));
    INVALID("the view has 8", tw_view_copy_to(view, 7, data));
    CHECK(made.id == 0);
    OK(tw_view_free(view));
}

static void sizes_that_overflow_are_refused(void) {
    uint8_t data[8];
    const int64_t huge[] = {INT64_MAX, INT64_MAX}, four = 4, many[TW_DIMS_MAX + 1] = {0};
    tw_view view;
    tw_tensor tensor;
    INVALID("overflow", tw_view_from_pointer(data, UINT8, huge, NULL, 2, NULL, &view));
    INVALID("overflow", tw_view_from_pointer(data, UINT8, &four, huge, 1, NULL, &view));
    INVALID("overflow", tw_tensor_empty(UINT8, huge, 2, NULL, &tensor));
    RETURNS(TW_OUT_OF_MEMORY, tw_tensor_empty(UINT8, (int64_t[]){1LL << 45}, 1, NULL, &tensor));
    INVALID("shape[0] is negative", tw_tensor_empty(UINT8, (int64_t[]){-2}, 1, NULL, &tensor));
    FAILS(TW_LIMIT_EXCEEDED, "16", tw_tensor_empty(UINT8, many, COUNT(many), NULL, &tensor));

    tw_dltensor described = {data, {TW_DEVICE_CPU, 0}, 1, dtype_named("int16"), &four, huge, 0};
    INVALID("overflow", tw_view_from_dltensor(&described, NULL, &view));
    described.strides = NULL;
    described.byte_offset = UINT64_MAX;
    INVALID("byte_offset", tw_view_from_dltensor(&described, NULL, &view));
    described.ndim = -1;
    INVALID("ndim is negative", tw_view_from_dltensor(&described, NULL, &view));
}

static void unknown_devices_dtypes_and_codes_are_refused(void) {
    uint8_t data = 0;
    const tw_dltensor host = {&data, {TW_DEVICE_CPU, 0}, 0, UINT8, NULL, NULL, 0};
    tw_dltensor vulkan = host;
    vulkan.device.device_type = 7;
    const tw_dltensor *pointers[] = {&host, &host, &vulkan};
    tw_view views[3] = {{0}};
    FAILS(TW_UNSUPPORTED, "only host memory", tw_view_from_dltensors(pointers, 3, NULL, views));
    CHECK(tw_last_error_index() == 2 && views[0].id == 0);

    SIZED(tw_tensor_options, options);
    options.device = "cuda:999";
    tw_tensor tensor;
    FAILS(TW_UNSUPPORTED, "cuda:999", tw_tensor_empty(UINT8, NULL, 0, &options, &tensor));
    CHECK(tw_last_error_index() == TW_NO_INDEX);

    tw_dtype dtype;
    char name[5];
    const char *notes;
    int fd;
    INVALID("float17", tw_dtype_from_name("float17", &dtype));
    INVALID("", tw_tensor_empty((tw_dtype){0, 0, 0}, NULL, 0, NULL, &tensor));
    INVALID("5 bytes", tw_dtype_name(UINT8, sizeof name, name));
    INVALID("tw_transport", tw_transport_probe(99, &notes));
    INVALID("tw_log_level", tw_log_open(99, &fd));
}

static void structs_of_older_and_newer_headers_work(void) {
    uint8_t data[4];
    const int64_t shape = 4;
    struct {
        tw_view_options known;
        uint64_t added;
    } newer = {{sizeof newer, 1, {0}, 0, NULL, NULL}, 0};
    const size_t older[] = {sizeof(size_t), 1};
    tw_view sealed = view_of(data, 4, &newer.known), made;
    tw_view open = view_of(data, 4, (const tw_view_options *)(const void *)older);
    newer.added = 1;
    FAILS(TW_UNSUPPORTED, "newer library",
          tw_view_from_pointer(data, UINT8, &shape, NULL, 1, &newer.known, &made));
    newer.known.struct_size = 0;
    INVALID("struct_size", tw_view_from_pointer(data, UINT8, &shape, NULL, 1, &newer.known, &made));

    struct {
        tw_view_info known;
        uint64_t added;
    } info = {{.struct_size = sizeof info}, 77};
    OK(tw_view_describe(sealed, &info.known));
    CHECK(info.known.struct_size == sizeof info && !info.known.writable && info.added == 0);
    info.known.struct_size = offsetof(tw_view_info, len_bytes);
    info.known.len_bytes = 77;
    OK(tw_view_describe(open, &info.known));
    CHECK(info.known.writable && info.known.len_bytes == 77);
    OK(tw_view_free_many((tw_view[]){sealed, open}, 2));
}

static void a_missing_node_says_how_to_start_one(void) {
    // A port that is ours and does not listen.
    struct sockaddr_in bound = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof bound;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(fd, (struct sockaddr *)&bound, size) == 0);
    CHECK(getsockname(fd, (struct sockaddr *)&bound, &size) == 0);
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%d", ntohs(bound.sin_port));
    tw_peer peer = {0};
    FAILS(TW_UNAVAILABLE, "tensorwire serve", tw_peer_connect(address, NULL, &peer));
    CHECK(strstr(tw_last_error(), address) && peer.id == 0);
    close(fd);
}

static void a_wrong_token_or_transport_is_refused(void) {
    cluster c = cluster_start(NULL);
    tw_peer peer = {0};
    SIZED(tw_peer_options, options);
    options.token = "another token";
    FAILS(TW_UNAUTHORIZED, "token", tw_peer_connect(c.address, &options, &peer));
    options.token = NULL;
    options.transports = "shm, pigeon";
    INVALID("pigeon", tw_peer_connect(c.address, &options, &peer));
    options.transports = "hccl";
    FAILS(TW_UNSUPPORTED, "hccl", tw_peer_connect(c.address, &options, &peer));
    CHECK(peer.id == 0);
    stop_if_usable(c);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(null_handles_are_refused_except_by_free),
        CASE(a_stale_handle_never_reaches_its_successor),
        CASE(a_closed_peer_refuses_verbs),
        CASE(null_pointers_are_named_and_start_nothing),
        CASE(bad_keys_times_and_counts_are_refused),
        CASE(results_that_an_op_does_not_have_are_refused),
        CASE(a_mismatch_shows_both_sides_and_writes_nothing),
        CASE(a_read_only_or_self_overlapping_destination_is_refused),
        CASE(views_that_leave_their_tensor_are_refused),
        CASE(sizes_that_overflow_are_refused),
        CASE(unknown_devices_dtypes_and_codes_are_refused),
        CASE(structs_of_older_and_newer_headers_work),
        CASE(a_missing_node_says_how_to_start_one),
        CASE(a_wrong_token_or_transport_is_refused),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
