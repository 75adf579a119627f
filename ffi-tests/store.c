// The store, with writers and readers in processes of their own.

#include "harness.h"

#include <sys/socket.h>

// Two LARGE values do not fit in the store together.
enum { STORE_BYTES = 1 << 20, LARGE = 3 << 18, MEDIUM = 1 << 18, BRIEFLY_NS = 50000000 };

static const char *const KEYS[] = {"a", "b", "c"};
static const char *transport = "shm";
static uint8_t buffer[LARGE];

// A child that is forked before this process uses the library, and runs once it gets an address.
typedef struct {
    pid_t pid;
    int socket;
} worker;

static worker worker_fork(void (*body)(tw_peer peer, int socket)) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    worker w = {fork_child(), ends[0]};
    if (w.pid == 0) {
        char address[128] = {0};
        CHECK(read(ends[1], address, sizeof address - 1) > 0);
        tw_peer peer = connect_over(address, transport);
        body(peer, ends[1]);
        OK(tw_peer_free(peer));
        exit(0);
    }
    CHECK(close(ends[1]) == 0);
    return w;
}

static void worker_start(worker w, const char *address) {
    CHECK(write(w.socket, address, strlen(address)) > 0);
}

static void tell(int socket) { CHECK(write(socket, "", 1) == 1); }

static void hear(int socket) {
    char byte;
    CHECK(is_readable(socket, PATIENCE_MS) && read(socket, &byte, 1) == 1);
}

static cluster store_start(const char *spill_dir) {
    SIZED(tw_node_options, options);
    options.store_bytes = STORE_BYTES;
    options.spill_dir = spill_dir;
    options.spill_bytes = spill_dir ? 4 * STORE_BYTES : 0;
    return cluster_start_with(&options, transport);
}

static tw_status put(tw_peer peer, const char *key, size_t len_bytes, uint64_t seed,
                     int64_t wait_ns, const tw_put_options *options) {
    fill(buffer, len_bytes, seed);
    tw_view view = view_of(buffer, len_bytes, NULL);
    tw_status status = tw_peer_put(peer, &key, &view, 1, 0, wait_ns, options, NULL);
    OK(tw_view_free(view));
    return status;
}

static uint8_t *data_of(tw_tensor tensor, int64_t len_bytes) {
    tw_dltensor description;
    OK(tw_tensor_describe(tensor, &description));
    CHECK(description.ndim == 1 && description.shape[0] == len_bytes);
    return description.data;
}

static void check_value(tw_peer peer, const char *key, size_t len_bytes, uint64_t seed) {
    tw_tensor tensor;
    OK(tw_peer_get(peer, &key, 1, TW_NEWEST, PATIENCE_NS, NULL, &tensor));
    CHECK(is_filled(data_of(tensor, (int64_t)len_bytes), len_bytes, seed));
    OK(tw_tensor_free(tensor));
}

static void check_no_room(tw_peer peer) {
    FAILS(TW_OUT_OF_MEMORY, "786432", put(peer, "probe", LARGE, 0, BRIEFLY_NS, NULL));
}

static void check_room(tw_peer peer) {
    const char *key = "probe";
    OK(put(peer, key, LARGE, 0, PATIENCE_NS, NULL));
    OK(tw_peer_delete(peer, &key, 1, TW_ALL_VERSIONS));
}

// Puts "a" from two spans in reverse order, and fills "b" in place.
static void write_two_values(tw_peer peer, int socket) {
    (void)socket;
    void *const addresses[] = {buffer + MEDIUM, buffer};
    const uint64_t sizes[] = {1000, MEDIUM - 1000}, slot_bytes = MEDIUM;
    static uint8_t value[MEDIUM];
    fill(value, MEDIUM, 1);
    memcpy(addresses[0], value, 1000);
    memcpy(addresses[1], value + 1000, MEDIUM - 1000);
    tw_view views[2];
    OK(tw_view_from_spans(addresses, sizes, 2, NULL, &views[0]));
    SIZED(tw_put_options, options);
    options.meta = "note";
    options.meta_len_bytes = 4;
    SIZED(tw_receipt, receipt);
    OK(tw_peer_put(peer, &KEYS[0], &views[0], 1, 5, PATIENCE_NS, &options, &receipt));
    tw_transport used = strcmp(transport, "shm") ? TW_TRANSPORT_TCP : TW_TRANSPORT_SHM;
    CHECK(receipt.bytes == MEDIUM && receipt.transports == 1u << used);

    tw_tensor slot;
    OK(tw_peer_create(peer, &KEYS[1], &slot_bytes, 1, PATIENCE_NS, &slot));
    fill(data_of(slot, MEDIUM), MEDIUM, 2);
    OK(tw_tensor_view(slot, &views[1]));
    OK(tw_peer_commit(peer, &KEYS[1], &views[1], 1, 0, PATIENCE_NS, NULL, NULL));
    OK(tw_view_free_many(views, 2));
    OK(tw_tensor_free(slot));
}

static void values_outlive_their_writer(void) {
    worker writer = worker_fork(write_two_values);
    cluster c = store_start(NULL);
    worker_start(writer, c.address);
    join(writer.pid);

    tw_view views[3] = {view_of(buffer, 7, NULL), view_of(buffer + 7, MEDIUM - 7, NULL)};
    OK(tw_view_concat(views, 2, &views[2]));
    OK(tw_peer_fetch(c.reader, KEYS, &views[2], 1, 5, 0, NULL, NULL));
    CHECK(is_filled(buffer, MEDIUM, 1));
    OK(tw_view_free_many(views, 3));
    check_value(c.reader, "b", MEDIUM, 2);

    tw_op op;
    SIZED(tw_stat, stat);
    OK(tw_peer_stat(c.reader, KEYS, 1, TW_NEWEST, &op));
    OK(tw_op_stat(op, 0, &stat));
    CHECK(stat.stored && stat.raw && stat.meta_len_bytes == 4 && !memcmp(stat.meta, "note", 4));
    OK(tw_op_free(op));
    cluster_stop(c);
}

static void values_outlive_their_writer_over_tcp(void) {
    transport = "tcp";
    values_outlive_their_writer();
}

static void read_a_pin_late(tw_peer peer, int socket) {
    tw_tensor value;
    OK(tw_peer_pin(peer, KEYS, 1, TW_NEWEST, PATIENCE_NS, NULL, &value));
    uint8_t writable = 1;
    OK(tw_tensor_is_writable(value, &writable));
    CHECK(!writable);
    tw_dlmanaged *plain;
    tw_dlmanaged_versioned *managed;
    FAILS(TW_UNSUPPORTED, "read-only", tw_tensor_export(value, &plain));
    OK(tw_tensor_export_versioned(value, &managed));
    CHECK(managed->flags == TW_DLPACK_READ_ONLY);
    tw_tensor twin;
    tw_dltensor pinned, own;
    OK(tw_tensor_copy_on_write(value, &twin));
    OK(tw_tensor_describe(value, &pinned));
    OK(tw_tensor_describe(twin, &own));
    void *addresses[] = {own.data, NULL, managed->dl_tensor.data, pinned.data};
    FAILS(TW_INVALID_ARGUMENT, "addresses[3]", tw_check_writable(addresses, 4));
    fill(own.data, LARGE, 2);
    CHECK(is_filled(pinned.data, LARGE, 1));
    OK(tw_tensor_free(twin));
    OK(tw_tensor_free(value));
    tell(socket);
    hear(socket);
    CHECK(is_filled(managed->dl_tensor.data, LARGE, 1));
    managed->deleter(managed);
    hear(socket);
}

static void a_pin_is_read_only_and_keeps_a_deleted_value_until_it_is_freed(void) {
    worker reader = worker_fork(read_a_pin_late);
    cluster c = store_start(NULL);
    OK(put(c.owner, "a", LARGE, 1, PATIENCE_NS, NULL));
    worker_start(reader, c.address);
    hear(reader.socket);
    OK(tw_peer_delete(c.owner, KEYS, 1, TW_ALL_VERSIONS));
    check_no_room(c.owner);
    tell(reader.socket);
    check_room(c.owner);
    tell(reader.socket);
    join(reader.pid);
    cluster_stop(c);
}

static void hold_a_pin_and_a_slot(tw_peer peer, int socket) {
    const uint64_t len_bytes = 2 * MEDIUM;
    tw_tensor value, slot;
    OK(tw_peer_pin(peer, KEYS, 1, TW_NEWEST, PATIENCE_NS, NULL, &value));
    OK(tw_peer_create(peer, &KEYS[1], &len_bytes, 1, PATIENCE_NS, &slot));
    tell(socket);
    for (;;) pause();
}

static void a_killed_process_gives_back_its_pins_and_slots(void) {
    worker holder = worker_fork(hold_a_pin_and_a_slot);
    cluster c = store_start(NULL);
    SIZED(tw_put_options, options);
    options.evictable = 1;
    OK(put(c.owner, "a", 2 * MEDIUM, 1, PATIENCE_NS, &options));
    worker_start(holder, c.address);
    hear(holder.socket);
    check_no_room(c.owner);
    int status;
    CHECK(kill(holder.pid, SIGKILL) == 0 && waitpid(holder.pid, &status, 0) == holder.pid);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    check_room(c.owner);
    cluster_stop(c);
}

static void an_existing_key_is_replaced_kept_or_an_error(void) {
    cluster c = store_start(NULL);
    OK(put(c.owner, "a", 100, 1, PATIENCE_NS, NULL));
    OK(put(c.owner, "a", MEDIUM, 2, PATIENCE_NS, NULL));
    SIZED(tw_put_options, options);
    options.if_exists = TW_IF_EXISTS_ERROR;
    RETURNS(TW_ALREADY_EXISTS, put(c.owner, "a", 100, 3, PATIENCE_NS, &options));
    options.if_exists = 3;
    FAILS(TW_INVALID_ARGUMENT, "if_exists", put(c.owner, "a", 100, 3, PATIENCE_NS, &options));

    options.if_exists = TW_IF_EXISTS_KEEP;
    const tw_view view = view_of(buffer, 100, NULL), views[] = {view, view};
    tw_op op;
    uint64_t versions[2];
    OK(tw_peer_put_async(c.owner, KEYS, views, 2, 0, PATIENCE_NS, &options, &op));
    OK(tw_op_wait(op, TW_FOREVER));
    OK(tw_op_versions(op, 2, versions));
    CHECK(versions[0] == TW_NO_VERSION && versions[1] == 0);
    OK(tw_op_free(op));
    OK(tw_view_free(view));
    check_value(c.reader, "a", MEDIUM, 2);
    check_value(c.reader, "b", 100, 3);
    cluster_stop(c);
}

static void a_ttl_or_eviction_makes_room_and_a_hold_prevents_it(void) {
    cluster c = store_start(NULL);
    SIZED(tw_put_options, brief);
    SIZED(tw_put_options, cached);
    brief.ttl_ns = BRIEFLY_NS;
    cached.evictable = 1;
    OK(put(c.owner, "a", LARGE, 1, PATIENCE_NS, &brief));
    OK(put(c.owner, "b", LARGE, 2, PATIENCE_NS, &cached));
    OK(put(c.owner, "c", LARGE, 3, PATIENCE_NS, &cached));
    uint8_t found[3];
    OK(tw_peer_exists(c.owner, KEYS, 3, TW_NEWEST, PATIENCE_NS, found));
    CHECK(!found[0] && !found[1] && found[2]);
    check_no_room(c.owner);
    check_value(c.reader, "c", LARGE, 3);
    cluster_stop(c);
}

static void an_op_holds_its_slots_and_pins_until_it_frees_them(void) {
    cluster c = store_start(NULL);
    const uint64_t len_bytes = LARGE;
    tw_op ops[3];
    tw_tensor tensor;
    tw_view view;
    OK(tw_peer_create_async(c.owner, KEYS, &len_bytes, 1, PATIENCE_NS, &ops[0]));
    OK(tw_peer_pin_async(c.reader, KEYS, 1, TW_NEWEST, PATIENCE_NS, NULL, &ops[1]));
    RETURNS(TW_PENDING, tw_op_free_tensors(ops[1]));
    OK(tw_op_wait(ops[0], TW_FOREVER));
    OK(tw_op_tensor(ops[0], 0, &tensor));
    OK(tw_op_free_tensors(ops[0]));
    fill(data_of(tensor, LARGE), LARGE, 1);
    OK(tw_tensor_view(tensor, &view));
    SIZED(tw_put_options, options);
    options.evictable = 1;
    OK(tw_peer_commit_async(c.owner, KEYS, &view, 1, 0, 0, &options, &ops[2]));
    OK(tw_view_free(view));
    OK(tw_tensor_free(tensor));
    OK(tw_op_wait(ops[2], TW_FOREVER));

    OK(tw_op_wait(ops[1], TW_FOREVER));
    OK(tw_op_tensor(ops[1], 0, &tensor));
    CHECK(is_filled(data_of(tensor, LARGE), LARGE, 1));
    OK(tw_tensor_free(tensor));
    check_no_room(c.owner);
    OK(tw_op_free_tensors(ops[1]));
    FAILS(TW_INVALID_ARGUMENT, "tw_op_free_tensors", tw_op_tensor(ops[1], 0, &tensor));
    check_room(c.owner);
    for (size_t i = 0; i < COUNT(ops); i++) OK(tw_op_free(ops[i]));
    cluster_stop(c);
}

static void cold_values_spill_and_come_back(void) {
    char folder[] = "/var/tmp/tensorwire-test-XXXXXX";
    CHECK(mkdtemp(folder));
    cluster c = store_start(folder);
    CHECK(rmdir(folder) == 0);  // The spill file has no name.
    for (uint64_t i = 0; i < 3; i++) OK(put(c.owner, KEYS[i], LARGE, i, PATIENCE_NS, NULL));
    tw_op op;
    SIZED(tw_node_info, info);
    OK(tw_peer_nodes(c.owner, &op));
    OK(tw_op_node(op, 0, &info));
    CHECK(info.store_bytes == STORE_BYTES && info.store_used_bytes == LARGE && info.values == 3);
    CHECK(info.spill_bytes == 4 * STORE_BYTES && info.spill_used_bytes == 2 * LARGE);
    OK(tw_op_free(op));
    for (uint64_t i = 0; i < 3; i++) check_value(c.reader, KEYS[i], LARGE, i);
    cluster_stop(c);
}

static void a_node_without_a_store_refuses_puts(void) {
    SIZED(tw_node_options, options);
    options.store_bytes = TW_NO_STORE;
    cluster c = cluster_start_with(&options, NULL);
    RETURNS(TW_UNSUPPORTED, put(c.owner, "a", 100, 1, PATIENCE_NS, NULL));
    check_usable(c.owner, c.reader);
    cluster_stop(c);
}

static void a_wrong_call_reserves_nothing(void) {
    cluster c = store_start(NULL);
    const uint64_t sizes[] = {LARGE, STORE_BYTES + 1};
    tw_tensor slots[2] = {{0}, {0}};
    FAILS(TW_INVALID_ARGUMENT, "sizes_bytes", tw_peer_create(c.owner, KEYS, NULL, 2, 0, slots));
    FAILS(TW_INVALID_ARGUMENT, "out_tensors", tw_peer_create(c.owner, KEYS, sizes, 1, 0, NULL));
    FAILS(TW_INVALID_ARGUMENT, "wait_ns", put(c.owner, "a", LARGE, 1, -1, NULL));
    RETURNS(TW_OUT_OF_MEMORY, tw_peer_create(c.owner, KEYS, sizes, 2, TW_FOREVER, slots));
    CHECK(tw_last_error_index() == 1 && slots[0].id == 0);
    check_room(c.reader);
    cluster_stop(c);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(values_outlive_their_writer),
        CASE(values_outlive_their_writer_over_tcp),
        CASE(a_pin_is_read_only_and_keeps_a_deleted_value_until_it_is_freed),
        CASE(a_killed_process_gives_back_its_pins_and_slots),
        CASE(an_existing_key_is_replaced_kept_or_an_error),
        CASE(a_ttl_or_eviction_makes_room_and_a_hold_prevents_it),
        CASE(an_op_holds_its_slots_and_pins_until_it_frees_them),
        CASE(cold_values_spill_and_come_back),
        CASE(a_node_without_a_store_refuses_puts),
        CASE(a_wrong_call_reserves_nothing),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
