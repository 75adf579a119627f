// A program of the frozen header's time: it is built against the copy beside it, and runs against
// today's library. It is changed only to use more of that header.

#include "../harness.h"

#include <sys/mman.h>

enum { LARGE = 300000 };

static uint8_t source[LARGE], target[LARGE];
static const char *const KEYS[] = {"a", "b", "c"};

// A zeroed struct at the very end of its memory, so that going past `struct_size` crashes.
static void *at_edge(size_t struct_size) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return memcpy(pages + page - struct_size, &struct_size, sizeof struct_size);
}

#define AT_EDGE(type, name) type *name = at_edge(sizeof(type))

static void finish(tw_op op) {
    OK(tw_op_wait(op, PATIENCE_NS));
    OK(tw_op_free(op));
}

static uint8_t *data_of(tw_tensor tensor) {
    tw_dltensor description;
    OK(tw_tensor_describe(tensor, &description));
    CHECK(description.device.device_type == TW_DEVICE_CPU);
    return (uint8_t *)description.data + description.byte_offset;
}

static void views_compose(void) {
    cluster c = cluster_start(NULL);
    const tw_dtype uint16 = {TW_DTYPE_UINT, 16, 1};
    uint16_t cache[2][4][3], found[2][2][3] = {{{0}}}, corner[2] = {0};
    for (int i = 0; i < 24; i++) cache[i / 12][i / 3 % 4][i % 3] = (uint16_t)i;
    const int64_t shape[] = {4, 3}, ids[] = {3, 1}, whole[] = {2, 2, 3};
    AT_EDGE(tw_view_options, options);
    options->read_only = 1;
    options->release_tag = 9;
    OK(tw_queue_new(&options->release_queue));
    tw_view v[10];
    const tw_dltensor second = {cache[1], {TW_DEVICE_CPU, 0}, 2, uint16, shape, NULL, 0};
    OK(tw_view_from_pointer(cache[0], uint16, shape, NULL, 2, options, &v[0]));
    OK(tw_view_from_dltensor(&second, NULL, &v[1]));
    OK(tw_peer_register(c.owner, v, 2, &v[2]));
    OK(tw_view_blocks(v[2], ids, 2, 1, &v[3]));
    AT_EDGE(tw_view_info, info);
    OK(tw_view_describe(v[3], info));
    CHECK(info->ndim == 3 && memcmp(info->shape, whole, sizeof whole) == 0);
    CHECK(info->len_bytes == sizeof found && info->dtype.bits == 16 && !info->writable);
    OK(tw_peer_publish(c.owner, KEYS, &v[3], 1, 0, NULL));

    const int64_t part[] = {2, 1, 1}, origin[] = {0, 1, 2};
    uint16_t first = 0;
    OK(tw_view_from_pointer(found, uint16, whole, NULL, 3, NULL, &v[4]));
    OK(tw_view_from_pointer(corner, uint16, part, NULL, 3, NULL, &v[5]));
    OK(tw_view_shard(v[5], origin, whole, 3, &v[6]));
    v[7] = view_of(&first, sizeof first, NULL);
    OK(tw_view_raw(v[7], 0, TW_TO_END, 2, &v[8]));
    const char *keys[] = {"a", "a", "a"};
    const tw_view targets[] = {v[4], v[6], v[8]};
    OK(tw_peer_fetch(c.reader, keys, targets, 3, TW_NEWEST, PATIENCE_NS, NULL, NULL));
    CHECK(found[0][0][0] == 9 && found[1][1][2] == 17);
    CHECK(corner[0] == 5 && corner[1] == 17 && first == 10);
    OK(tw_view_concat(&v[4], 2, &v[9]));
    OK(tw_view_copy_to(v[9], sizeof found + sizeof corner, target));
    CHECK(memcmp(target + sizeof found, corner, sizeof corner) == 0);

    OK(tw_peer_withdraw(c.owner, KEYS, 1, TW_ALL_VERSIONS, 0));
    OK(tw_view_free_many(v, COUNT(v)));
    uint64_t tag;
    size_t count;
    OK(tw_queue_poll(options->release_queue, PATIENCE_NS, 1, &tag, &count));
    CHECK(count == 1 && tag == 9);
    OK(tw_queue_free(options->release_queue));
    RETURNS(TW_INVALID_HANDLE, tw_view_describe(v[0], info));
    cluster_stop(c);
}

static void verbs_over(const char *name, tw_transport transport) {
    cluster c = cluster_start(name);
    fill(source, LARGE, 1);
    memset(target, 0, LARGE);
    uint8_t spare[2];
    const tw_view v[] = {view_of(source, LARGE, NULL), view_of(target, LARGE, NULL),
                         view_of(&spare[0], 1, NULL), view_of(&spare[1], 1, NULL)};
    AT_EDGE(tw_offer_options, offer);
    offer->meta = "note";
    offer->meta_len_bytes = 4;
    OK(tw_peer_publish(c.owner, KEYS, v, 1, 7, offer));
    RETURNS(TW_ALREADY_EXISTS, tw_peer_publish(c.owner, KEYS, v, 1, 7, NULL));
    AT_EDGE(tw_receipt, receipt);
    OK(tw_peer_fetch(c.reader, KEYS, &v[1], 1, 7, PATIENCE_NS, NULL, receipt));
    CHECK(is_filled(target, LARGE, 1) && receipt->bytes == LARGE && receipt->key_count == 1);
    CHECK(receipt->transports == 1u << transport && !strcmp(tw_transport_name(transport), name));
    AT_EDGE(tw_stats, stats);
    AT_EDGE(tw_transport_stats, moved);
    OK(tw_peer_stats(c.owner, stats));
    OK(tw_peer_transport_stats(c.reader, transport, moved));
    CHECK(stats->offers == 1 && stats->links == 1 && moved->received_bytes == LARGE);

    tw_op op;
    AT_EDGE(tw_stat, stat);
    OK(tw_peer_list(c.reader, "", &op));
    OK(tw_op_stat(op, 0, stat));
    CHECK(stat->found && stat->complete && stat->version == 7 && stat->shape[0] == LARGE);
    CHECK(!stat->stored && stat->meta_len_bytes == 4 && memcmp(stat->meta, "note", 4) == 0);
    OK(tw_op_free(op));

    // Keys fail on their own.
    const char *keys[] = {"a", "missing", "a"};
    const tw_view targets[] = {v[1], v[2], v[3]};
    tw_status statuses[3];
    AT_EDGE(tw_key_receipt, key);
    OK(tw_peer_fetch_async(c.reader, keys, targets, 3, TW_NEWEST, 0, NULL, &op));
    RETURNS(TW_NOT_FOUND, tw_op_wait(op, PATIENCE_NS));
    OK(tw_op_statuses(op, 3, statuses));
    OK(tw_op_key(op, 1, key));
    CHECK(statuses[0] == TW_OK && statuses[1] == TW_NOT_FOUND && statuses[2] == TW_MISMATCH);
    CHECK(key->version == TW_NO_VERSION && strstr(key->message, "missing"));
    OK(tw_op_free(op));

    tw_tensor tensor;
    AT_EDGE(tw_fetch_options, fetch);
    fetch->readers = 2;
    OK(tw_peer_send(c.owner, &KEYS[1], v, 1, 0, PATIENCE_NS, NULL, &op));
    OK(tw_peer_get(c.reader, &KEYS[1], 1, TW_NEWEST, PATIENCE_NS, fetch, &tensor));
    RETURNS(TW_PENDING, tw_op_wait(op, 0));
    OK(tw_peer_skip(c.owner, &KEYS[1], 1, TW_NEWEST, PATIENCE_NS, fetch));
    finish(op);
    tw_dlmanaged_versioned *managed;
    OK(tw_tensor_export_versioned(tensor, &managed));
    OK(tw_tensor_free(tensor));
    CHECK(managed->version_major == 1 && is_filled(managed->dl_tensor.data, LARGE, 1));
    managed->deleter(managed);

    uint8_t exists;
    OK(tw_peer_delete(c.reader, KEYS, 1, TW_ALL_VERSIONS));
    OK(tw_peer_exists(c.reader, KEYS, 1, TW_NEWEST, 0, &exists));
    CHECK(!exists);
    OK(tw_peer_fetch_async(c.reader, KEYS, &v[1], 1, TW_NEWEST, TW_FOREVER, NULL, &op));
    OK(tw_op_cancel(op));
    RETURNS(TW_CANCELLED, tw_op_wait(op, PATIENCE_NS));
    OK(tw_op_free(op));
    OK(tw_view_free_many(v, COUNT(v)));
    cluster_stop(c);
}

static void verbs_move_bytes_and_report_them(void) {
    verbs_over("shm", TW_TRANSPORT_SHM);
    verbs_over("tcp", TW_TRANSPORT_TCP);
}

static void the_store_and_the_pool_hold_values(void) {
    AT_EDGE(tw_node_options, node);
    node->store_bytes = 1 << 20;
    cluster c = cluster_start_with(node, NULL);
    fill(source, LARGE, 2);
    tw_view v[2] = {view_of(source, LARGE, NULL)};
    AT_EDGE(tw_put_options, put);
    put->if_exists = TW_IF_EXISTS_ERROR;
    put->ttl_ns = PATIENCE_NS;
    OK(tw_peer_put(c.owner, KEYS, v, 1, 0, PATIENCE_NS, put, NULL));
    RETURNS(TW_ALREADY_EXISTS, tw_peer_put(c.owner, KEYS, v, 1, 0, PATIENCE_NS, put, NULL));
    const uint64_t sizes[] = {LARGE, 2 << 20};
    tw_tensor t[4];
    RETURNS(TW_OUT_OF_MEMORY, tw_peer_create(c.owner, &KEYS[2], &sizes[1], 1, 0, t));
    OK(tw_peer_create(c.owner, &KEYS[1], sizes, 1, PATIENCE_NS, t));
    fill(data_of(t[0]), LARGE, 3);
    OK(tw_tensor_view(t[0], &v[1]));
    OK(tw_peer_commit(c.owner, &KEYS[1], &v[1], 1, 0, PATIENCE_NS, NULL, NULL));
    OK(tw_peer_pin(c.reader, KEYS, 2, TW_NEWEST, PATIENCE_NS, NULL, &t[1]));
    CHECK(is_filled(data_of(t[1]), LARGE, 2) && is_filled(data_of(t[2]), LARGE, 3));

    tw_pool pool;
    uint64_t len_bytes;
    const int64_t shape = 1 << 18;
    AT_EDGE(tw_pool_usage, usage);
    OK(tw_parse_size("1MiB", &len_bytes));
    OK(tw_pool_new(len_bytes, &pool));
    OK(tw_pool_empty(pool, dtype_named("float16"), &shape, 1, 0, &t[3]));
    OK(tw_pool_stats(pool, usage));
    CHECK(usage->len_bytes == 1 << 20 && usage->free_bytes == 1 << 19);
    OK(tw_view_free_many(v, COUNT(v)));
    for (size_t i = 0; i < COUNT(t); i++) OK(tw_tensor_free(t[i]));
    OK(tw_pool_free(pool));
    cluster_stop(c);
}

static void run_rank(const char *address, int number) {
    const uint32_t rank = (uint32_t)number;
    AT_EDGE(tw_peer_options, options);
    options->stall_timeout_ns = PATIENCE_NS;
    tw_peer peer;
    tw_group group;
    tw_op op;
    OK(tw_peer_connect(address, options, &peer));
    OK(tw_peer_group(peer, "pair", rank, 2, PATIENCE_NS, &group));
    uint8_t one = (uint8_t)(rank + 2), both[2], swapped[2];
    fill(source, LARGE, rank);
    const tw_view v[] = {view_of(source, LARGE, NULL), view_of(target, LARGE, NULL),
                         view_of(&one, 1, NULL), view_of(both, 2, NULL), view_of(swapped, 2, NULL)};
    AT_EDGE(tw_receipt, receipt);
    OK(tw_group_send_async(group, v[0], 1 - rank, 7, &op));
    OK(tw_group_recv(group, v[1], 1 - rank, 7, receipt));
    finish(op);
    CHECK(receipt->bytes == LARGE && is_filled(target, LARGE, 1 - rank));
    OK(tw_group_broadcast(group, v[0], 1, NULL));
    OK(tw_group_all_gather(group, v[3], v[2], NULL));
    OK(tw_group_all_to_all(group, v[4], v[3], NULL, NULL, NULL));
    CHECK(is_filled(source, LARGE, 1) && both[0] == 2 && both[1] == 3 && swapped[1] == one);
    OK(tw_group_all_reduce(group, v[3], TW_REDUCE_PRODUCT, NULL));
    OK(tw_group_reduce_scatter(group, v[2], v[3], TW_REDUCE_SUM, NULL));
    CHECK(one == (rank ? 18 : 8));
    OK(tw_group_barrier(group, NULL));
    OK(tw_view_free_many(v, COUNT(v)));
    OK(tw_group_free(group));
    OK(tw_peer_free(peer));
}

static void ranks_exchange_and_reduce(void) { run_ranks(2, run_rank); }

static void labels_place_reservations_and_puts(void) {
    cluster c = cluster_start(NULL);
    AT_EDGE(tw_node_options, options);
    options->join = c.address;
    options->labels = "gpu=A100";
    options->resources = "fpga=2";
    tw_node joined;
    uint64_t id, chosen;
    OK(tw_node_start(options, &joined));
    OK(tw_node_id(joined, &id));
    AT_EDGE(tw_reserve_options, reserve);
    reserve->require = "gpu in (A100,H100)";
    reserve->resources = "fpga=1";
    reserve->count = 2;
    tw_reservation held, refused;
    OK(tw_peer_reserve(c.owner, PATIENCE_NS, reserve, &held));
    OK(tw_reservation_node_id(held, 1, &chosen));
    CHECK(chosen == id);
    RETURNS(TW_TIMEOUT, tw_peer_reserve(c.reader, 0, reserve, &refused));

    tw_op op;
    AT_EDGE(tw_node_info, info);
    OK(tw_peer_nodes(c.reader, &op));
    OK(tw_op_node(op, 1, info));
    CHECK(info->id == id && !info->leader && info->label_count > 0 && info->resource_count > 1);
    OK(tw_op_free(op));
    OK(tw_reservation_free(held));

    AT_EDGE(tw_put_options, put);
    put->require = "gpu";
    fill(source, LARGE, 4);
    const tw_view v[] = {view_of(source, LARGE, NULL), view_of(target, LARGE, NULL)};
    OK(tw_peer_put(c.owner, KEYS, v, 1, 0, PATIENCE_NS, put, NULL));
    OK(tw_peer_fetch(c.reader, KEYS, &v[1], 1, TW_NEWEST, PATIENCE_NS, NULL, NULL));
    CHECK(is_filled(target, LARGE, 4));
    put->require = "absent";
    RETURNS(TW_TIMEOUT, tw_peer_put(c.owner, &KEYS[1], v, 1, 0, 0, put, NULL));
    OK(tw_view_free_many(v, COUNT(v)));
    OK(tw_node_free(joined));
    cluster_stop(c);
}

static void logs_and_ops_in_flight_can_be_read(void) {
    int fd;
    AT_EDGE(tw_log_record, record);
    OK(tw_log_open(TW_LOG_INFO, &fd));
    cluster c = cluster_start(NULL);
    CHECK(is_readable(fd, PATIENCE_MS));
    OK(tw_log_next(record));
    CHECK(record->level <= TW_LOG_INFO && record->time_ns > 0 && record->message[0]);

    tw_op op;
    tw_op_list list;
    size_t count;
    AT_EDGE(tw_op_info, info);
    OK(tw_peer_get_async(c.reader, KEYS, 2, TW_NEWEST, TW_FOREVER, NULL, &op));
    OK(tw_peer_ops(c.reader, &list, &count));
    OK(tw_op_free(op));
    OK(tw_op_list_get(list, 0, info));
    CHECK(count == 1 && !strcmp(info->verb, "fetch") && !strcmp(info->waits_for, "offer"));
    CHECK(!strcmp(info->key, "a") && info->keys_left == 2 && !info->group && info->tag == -1);
    FAILS(TW_INVALID_ARGUMENT, "index 1", tw_op_list_get(list, 1, info));
    OK(tw_op_list_free(list));
    RETURNS(TW_INVALID_HANDLE, tw_op_list_get(list, 0, info));
    cluster_stop(c);
}

// Each stands for the struct of a still older header.
static void structs_of_every_shorter_size_are_taken(void) {
    cluster c = cluster_start(NULL);
    const tw_view view = view_of(source, 100, NULL), copy = view_of(target, 100, NULL);
    for (size_t size = sizeof(size_t); size <= sizeof(tw_node_options); size += sizeof(size_t)) {
#define CUT(type) (type *)at_edge(size < sizeof(type) ? size : sizeof(type))
        tw_node node;
        tw_peer peer;
        fill(source, 100, size);
        OK(tw_node_start(CUT(tw_node_options), &node));
        OK(tw_peer_connect(c.address, CUT(tw_peer_options), &peer));
        OK(tw_peer_put(peer, KEYS, &view, 1, 0, PATIENCE_NS, CUT(tw_put_options), CUT(tw_receipt)));
        OK(tw_peer_publish(peer, &KEYS[1], &view, 1, size, CUT(tw_offer_options)));
        OK(tw_peer_fetch(peer, KEYS, &copy, 1, 0, PATIENCE_NS, CUT(tw_fetch_options), NULL));
        CHECK(is_filled(target, 100, size));
        OK(tw_peer_stats(peer, CUT(tw_stats)));
        OK(tw_peer_free(peer));
        OK(tw_node_free(node));
    }
    OK(tw_view_free(view));
    OK(tw_view_free(copy));
    cluster_stop(c);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(views_compose),
        CASE(verbs_move_bytes_and_report_them),
        CASE(the_store_and_the_pool_hold_values),
        CASE(ranks_exchange_and_reduce),
        CASE(labels_place_reservations_and_puts),
        CASE(logs_and_ops_in_flight_can_be_read),
        CASE(structs_of_every_shorter_size_are_taken),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
