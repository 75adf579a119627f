// Each verb, blocking and not, and what its op reports.

#include "harness.h"

#include <pthread.h>

static const char *const KEYS[] = {"a", "b", "c"};

// Three filled sources and three zeroed targets, for KEYS.
typedef struct {
    uint8_t source[3][100], target[3][100];
    tw_view sources[3], targets[3];
} buffers;

static void buffers_init(buffers *b) {
    memset(b, 0, sizeof *b);
    for (int i = 0; i < 3; i++) {
        fill(b->source[i], 100, (uint64_t)i);
        b->sources[i] = view_of(b->source[i], 100, NULL);
        b->targets[i] = view_of(b->target[i], 100, NULL);
    }
}

static void buffers_free(buffers *b) {
    OK(tw_view_free_many(b->sources, 3));
    OK(tw_view_free_many(b->targets, 3));
}

static void succeeds(tw_op op) {
    OK(tw_op_wait(op, PATIENCE_NS));
    OK(tw_op_free(op));
}

static void keys_of_a_batch_succeed_or_fail_on_their_own(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    OK(tw_peer_publish(c.owner, &KEYS[0], &b.sources[0], 1, 5, NULL));
    OK(tw_peer_publish(c.owner, &KEYS[2], &b.sources[2], 1, 0, NULL));

    tw_op op;
    OK(tw_peer_fetch_async(c.reader, KEYS, b.targets, 3, TW_NEWEST, 0, NULL, &op));
    FAILS(TW_NOT_FOUND, "\"b\"", tw_op_wait(op, TW_FOREVER));
    CHECK(tw_last_error_index() == 1);
    CHECK(is_filled(b.target[0], 100, 0) && is_filled(b.target[2], 100, 2));

    tw_status statuses[3];
    uint64_t versions[3];
    OK(tw_op_statuses(op, 3, statuses));
    OK(tw_op_versions(op, 3, versions));
    CHECK(statuses[0] == TW_OK && statuses[1] == TW_NOT_FOUND && statuses[2] == TW_OK);
    CHECK(versions[0] == 5 && versions[1] == TW_NO_VERSION && versions[2] == 0);

    SIZED(tw_receipt, receipt);
    SIZED(tw_key_receipt, key);
    OK(tw_op_receipt(op, &receipt));
    OK(tw_op_key(op, 1, &key));
    cluster_stop(c);
    CHECK(receipt.status == TW_NOT_FOUND && receipt.failed_count == 1 && receipt.key_count == 3);
    CHECK(receipt.bytes == 200 && receipt.transports == 1u << TW_TRANSPORT_SHM);
    CHECK(key.status == TW_NOT_FOUND && strcmp(key.key, "b") == 0 && !key.has_tensor);
    CHECK(strstr(key.message, "\"b\"") && strcmp(key.message, receipt.message) == 0);
    OK(tw_op_free(op));
    buffers_free(&b);
}

static void chosen_keys_can_be_awaited_while_others_run(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    tw_op op, published;
    const size_t first = 0, second = 1;
    OK(tw_peer_fetch_async(c.reader, KEYS, b.targets, 2, TW_NEWEST, TW_FOREVER, NULL, &op));
    OK(tw_peer_publish_async(c.owner, &KEYS[1], &b.sources[1], 1, 0, NULL, &published));
    succeeds(published);
    OK(tw_op_wait_keys(op, &second, 1, PATIENCE_NS));
    CHECK(is_filled(b.target[1], 100, 1));

    SIZED(tw_receipt, receipt);
    SIZED(tw_key_receipt, key);
    tw_status statuses[2];
    RETURNS(TW_PENDING, tw_op_wait(op, 1000));
    RETURNS(TW_PENDING, tw_op_wait_keys(op, &first, 1, 0));
    RETURNS(TW_PENDING, tw_op_receipt(op, &receipt));
    RETURNS(TW_PENDING, tw_op_key(op, 0, &key));
    OK(tw_op_statuses(op, 2, statuses));
    CHECK(statuses[0] == TW_PENDING && statuses[1] == TW_OK);

    OK(tw_op_cancel(op));
    RETURNS(TW_CANCELLED, tw_op_wait_keys(op, &first, 1, PATIENCE_NS));
    OK(tw_op_wait_keys(op, &second, 1, 0));
    OK(tw_op_free(op));
    buffers_free(&b);
    cluster_stop(c);
}

static void freeing_a_running_op_cancels_it_unless_it_is_detached(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    tw_queue queue;
    OK(tw_queue_new(&queue));
    for (size_t i = 0; i < 2; i++) {
        tw_op op;
        OK(tw_peer_fetch_async(c.reader, &KEYS[i], &b.targets[i], 1, 0, TW_FOREVER, NULL, &op));
        OK(tw_op_notify(op, queue, 10 + i));
        if (i == 1) OK(tw_op_detach(op));
        OK(tw_op_free(op));
    }
    uint64_t tags[2];
    size_t count;
    OK(tw_queue_poll(queue, PATIENCE_NS, 2, tags, &count));
    CHECK(count == 1 && tags[0] == 10);

    OK(tw_peer_publish(c.owner, KEYS, b.sources, 2, 0, NULL));
    OK(tw_queue_poll(queue, PATIENCE_NS, 2, tags, &count));
    CHECK(count == 1 && tags[0] == 11 && is_filled(b.target[1], 100, 1));
    for (int i = 0; i < 100; i++) CHECK(b.target[0][i] == 0);
    OK(tw_queue_free(queue));
    buffers_free(&b);
    cluster_stop(c);
}

static void a_queues_fd_is_readable_exactly_while_tags_wait(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    tw_queue queue;
    tw_op op;
    int fd;
    uint64_t tag;
    size_t count = 9;
    OK(tw_queue_new(&queue));
    OK(tw_queue_fd(queue, &fd));
    OK(tw_peer_fetch_async(c.reader, KEYS, b.targets, 1, TW_NEWEST, TW_FOREVER, NULL, &op));
    OK(tw_op_notify(op, queue, 7));
    CHECK(!is_readable(fd, 0));
    RETURNS(TW_PENDING, tw_queue_poll(queue, 0, 1, &tag, &count));
    CHECK(count == 0);

    OK(tw_peer_publish(c.owner, KEYS, b.sources, 1, 0, NULL));
    CHECK(is_readable(fd, PATIENCE_MS) && is_filled(b.target[0], 100, 0));
    OK(tw_queue_push(queue, 8));
    OK(tw_op_notify(op, queue, 9));
    for (uint64_t expected = 7; expected <= 9; expected++) {
        CHECK(is_readable(fd, 0));
        OK(tw_queue_poll(queue, 0, 1, &tag, &count));
        CHECK(count == 1 && tag == expected);
    }
    CHECK(!is_readable(fd, 0));
    succeeds(op);
    OK(tw_queue_free(queue));
    buffers_free(&b);
    cluster_stop(c);
}

static void a_send_ends_once_its_readers_have_fetched_or_skipped(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    SIZED(tw_fetch_options, two);
    two.readers = 2;
    tw_op sent, skipped;
    OK(tw_peer_send(c.owner, KEYS, b.sources, 2, 0, TW_FOREVER, NULL, &sent));
    OK(tw_peer_fetch(c.reader, KEYS, b.targets, 2, TW_NEWEST, PATIENCE_NS, &two, NULL));
    CHECK(is_filled(b.target[0], 100, 0) && is_filled(b.target[1], 100, 1));
    OK(tw_peer_skip(c.owner, &KEYS[0], 1, TW_NEWEST, PATIENCE_NS, &two));
    RETURNS(TW_PENDING, tw_op_wait(sent, 0));
    OK(tw_peer_skip_async(c.owner, &KEYS[1], 1, TW_NEWEST, PATIENCE_NS, &two, &skipped));
    succeeds(skipped);
    succeeds(sent);

    OK(tw_peer_send(c.owner, &KEYS[2], b.sources, 1, 0, 1000000, NULL, &sent));
    FAILS(TW_TIMEOUT, "\"c\"", tw_op_wait(sent, PATIENCE_NS));
    OK(tw_op_free(sent));
    buffers_free(&b);
    cluster_stop(c);
}

static void get_returns_new_tensors(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    OK(tw_peer_publish(c.owner, KEYS, b.sources, 2, 0, NULL));
    tw_tensor tensors[3] = {{0}};
    FAILS(TW_NOT_FOUND, "\"c\"", tw_peer_get(c.reader, KEYS, 3, TW_NEWEST, 0, NULL, tensors));
    CHECK(tw_last_error_index() == 2 && tensors[0].id == 0);
    OK(tw_peer_get(c.reader, KEYS, 2, TW_NEWEST, 0, NULL, tensors));

    tw_op op;
    OK(tw_peer_get_async(c.reader, &KEYS[1], 2, TW_NEWEST, 0, NULL, &op));
    RETURNS(TW_NOT_FOUND, tw_op_wait(op, PATIENCE_NS));
    FAILS(TW_NOT_FOUND, "\"c\"", tw_op_tensor(op, 1, &tensors[2]));
    OK(tw_op_tensor(op, 0, &tensors[2]));
    OK(tw_op_free(op));
    buffers_free(&b);
    cluster_stop(c);

    for (int i = 0; i < 3; i++) {
        tw_dltensor got;
        OK(tw_tensor_describe(tensors[i], &got));
        CHECK(got.ndim == 1 && got.shape[0] == 100 && got.dtype.code == TW_DTYPE_UINT);
        CHECK(is_filled(got.data, 100, i == 0 ? 0 : 1));
        OK(tw_tensor_free(tensors[i]));
    }
}

static void withdraw_and_delete_end_one_version_or_all(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    for (uint64_t version = 0; version < 3; version++)
        OK(tw_peer_publish(c.owner, KEYS, b.sources, 3, version, NULL));
    tw_op op;
    OK(tw_peer_withdraw(c.owner, &KEYS[0], 1, 2, 0));
    OK(tw_peer_withdraw_async(c.owner, &KEYS[1], 1, TW_ALL_VERSIONS, 0, &op));
    succeeds(op);
    OK(tw_peer_delete(c.reader, &KEYS[2], 1, 2));
    OK(tw_peer_delete_async(c.reader, &KEYS[2], 1, 1, &op));
    succeeds(op);

    uint8_t found[3];
    uint64_t versions[3];
    OK(tw_peer_exists(c.owner, KEYS, 3, 1, 0, found));
    CHECK(found[0] == 1 && found[1] == 0 && found[2] == 0);
    OK(tw_peer_exists_async(c.owner, KEYS, 3, TW_NEWEST, 0, &op));
    OK(tw_op_wait(op, PATIENCE_NS));
    OK(tw_op_versions(op, 3, versions));
    CHECK(versions[0] == 1 && versions[1] == TW_NO_VERSION && versions[2] == 0);
    OK(tw_op_free(op));
    buffers_free(&b);
    cluster_stop(c);
}

static void a_second_offer_must_be_a_replica_and_a_relay_is_one(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    SIZED(tw_offer_options, replica);
    SIZED(tw_fetch_options, relay);
    replica.replica = relay.relay = 1;
    OK(tw_peer_publish(c.owner, KEYS, b.sources, 2, 0, NULL));
    FAILS(TW_ALREADY_EXISTS, "\"a\"", tw_peer_publish(c.reader, KEYS, b.sources, 1, 0, NULL));
    OK(tw_peer_publish(c.reader, KEYS, b.sources, 1, 0, &replica));
    OK(tw_peer_fetch(c.reader, &KEYS[1], &b.targets[2], 1, TW_NEWEST, 0, &relay, NULL));
    OK(tw_peer_withdraw(c.owner, KEYS, 2, TW_ALL_VERSIONS, 0));
    OK(tw_peer_fetch(c.owner, KEYS, b.targets, 2, TW_NEWEST, PATIENCE_NS, NULL, NULL));
    CHECK(is_filled(b.target[0], 100, 0) && is_filled(b.target[1], 100, 1));
    buffers_free(&b);
    cluster_stop(c);
}

static void stat_and_list_describe_keys(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    SIZED(tw_offer_options, options);
    options.meta = "x\0y";
    options.meta_len_bytes = 3;
    OK(tw_peer_publish(c.owner, KEYS, b.sources, 2, 4, NULL));
    OK(tw_peer_publish(c.owner, KEYS, b.sources, 2, 6, &options));

    tw_op stats[2], lists[2];
    OK(tw_peer_stat(c.reader, &KEYS[1], 2, TW_NEWEST, &stats[0]));
    OK(tw_peer_stat_async(c.reader, &KEYS[1], 2, 6, &stats[1]));
    OK(tw_peer_list(c.reader, "", &lists[0]));
    OK(tw_peer_list_async(c.reader, "b", &lists[1]));
    for (size_t i = 0; i < 2; i++) {
        SIZED(tw_stat, stat);
        OK(tw_op_wait(stats[i], PATIENCE_NS));
        OK(tw_op_stat(stats[i], 0, &stat));
        CHECK(strcmp(stat.key, "b") == 0 && stat.found && stat.complete && !stat.raw && !stat.sent);
        CHECK(stat.dtype.bits == 8 && stat.ndim == 1 && stat.shape[0] == 100);
        CHECK(stat.len_bytes == 100 && stat.version == 6 && stat.sources == 1);
        CHECK(stat.meta_len_bytes == 3 && memcmp(stat.meta, "x\0y", 3) == 0);
        CHECK(stat.version_count == 2 && stat.versions[0] == 4 && stat.versions[1] == 6);
        OK(tw_op_stat(stats[i], 1, &stat));
        CHECK(strcmp(stat.key, "c") == 0 && !stat.found);

        SIZED(tw_receipt, receipt);
        OK(tw_op_wait(lists[i], PATIENCE_NS));
        OK(tw_op_receipt(lists[i], &receipt));
        CHECK(receipt.listed_count == 2 - i);
        OK(tw_op_stat(lists[i], 0, &stat));
        CHECK(strcmp(stat.key, KEYS[i]) == 0 && stat.version == 6);
        OK(tw_op_free(stats[i]));
        OK(tw_op_free(lists[i]));
    }
    buffers_free(&b);
    cluster_stop(c);
}

static void nodes_and_peers_describe_themselves(void) {
    cluster c = cluster_start("tcp");
    uint64_t node_id, owner_id, reader_id;
    OK(tw_node_id(c.node, &node_id));
    OK(tw_peer_id(c.owner, &owner_id));
    OK(tw_peer_id(c.reader, &reader_id));
    CHECK(owner_id != reader_id);

    tw_op ops[2];
    OK(tw_peer_nodes(c.reader, &ops[0]));
    OK(tw_peer_nodes_async(c.reader, &ops[1]));
    for (int i = 0; i < 2; i++) {
        SIZED(tw_receipt, receipt);
        SIZED(tw_node_info, info);
        OK(tw_op_wait(ops[i], PATIENCE_NS));
        OK(tw_op_receipt(ops[i], &receipt));
        OK(tw_op_node(ops[i], 0, &info));
        CHECK(receipt.node_count == 1 && info.id == node_id && info.leader && info.peers == 2);
        CHECK(strcmp(info.address, c.address) == 0 && info.host[0]);
        OK(tw_op_free(ops[i]));
    }

    SIZED(tw_stats, stats);
    SIZED(tw_transport_stats, moved);
    check_usable(c.owner, c.reader);
    OK(tw_peer_stats(c.reader, &stats));
    CHECK(stats.offers == 0 && stats.links == 1 && stats.transports == 1u << TW_TRANSPORT_TCP);
    OK(tw_peer_transport_stats(c.reader, TW_TRANSPORT_TCP, &moved));
    CHECK(moved.received_bytes == 300 && moved.sent_bytes == 0);
    FAILS(TW_UNSUPPORTED, "shm", tw_peer_transport_stats(c.reader, TW_TRANSPORT_SHM, &moved));
    cluster_stop(c);
}

static void transports_and_statuses_have_names(void) {
    const char *notes = NULL;
    OK(tw_transport_probe(TW_TRANSPORT_TCP, &notes));
    CHECK(notes && strlen(notes) < 4096);
    FAILS(TW_UNSUPPORTED, "hccl", tw_transport_probe(TW_TRANSPORT_HCCL, &notes));
    CHECK(strcmp(tw_transport_name(TW_TRANSPORT_SHM), "shm") == 0);
    CHECK(tw_transport_name(TW_TRANSPORT_HCCL + 1) == NULL);
    for (tw_status status = TW_OK; status <= TW_INTERNAL; status++)
        CHECK(strncmp(tw_status_name(status), "TW_", 3) == 0);
    CHECK(strcmp(tw_status_name(TW_PEER_LOST), "TW_PEER_LOST") == 0);
    CHECK(strcmp(tw_status_name(-1), "unknown") == 0);
    CHECK(strchr(tw_version(), '.'));
}

static void *exchange_own_keys(void *shared) {
    const cluster *c = shared;
    char name[32];
    const char *key = name;
    buffers b;
    buffers_init(&b);
    snprintf(name, sizeof name, "%p", (void *)&b);
    for (uint64_t round = 0; round < 50; round++) {
        tw_op sent;
        fill(b.source[0], 100, round + (uintptr_t)&b);
        OK(tw_peer_send(c->owner, &key, b.sources, 1, round, PATIENCE_NS, NULL, &sent));
        OK(tw_peer_fetch(c->reader, &key, b.targets, 1, round, PATIENCE_NS, NULL, NULL));
        CHECK(is_filled(b.target[0], 100, round + (uintptr_t)&b));
        succeeds(sent);
    }
    FAILS(TW_NOT_FOUND, name, tw_peer_fetch(c->reader, &key, b.targets, 1, 50, 0, NULL, NULL));
    buffers_free(&b);
    return NULL;
}

static void threads_share_peers_and_keep_their_own_last_error(void) {
    cluster c = cluster_start(NULL);
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) CHECK(!pthread_create(&threads[i], NULL, exchange_own_keys, &c));
    for (int i = 0; i < 4; i++) CHECK(!pthread_join(threads[i], NULL));
    CHECK(tw_last_error()[0] == 0);
    cluster_stop(c);
}

static void *fetch_until_closed(void *shared) {
    tw_tensor tensor;
    RETURNS(TW_CLOSED, tw_peer_get(*(tw_peer *)shared, KEYS, 1, 0, TW_FOREVER, NULL, &tensor));
    return NULL;
}

static void freeing_a_peer_ends_a_call_that_blocks_on_another_thread(void) {
    cluster c = cluster_start(NULL);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, fetch_until_closed, &c.reader));
    SIZED(tw_stats, stats);
    while (stats.ops == 0) {
        sched_yield();
        OK(tw_peer_stats(c.reader, &stats));
    }
    cluster_stop(c);
    CHECK(!pthread_join(thread, NULL));
}

static void a_small_key_of_a_known_owner_is_fetched_at_once(void) {
    cluster c = cluster_start(NULL);
    buffers b;
    buffers_init(&b);
    uint64_t version = 0, len_bytes = 0;
    OK(tw_peer_publish(c.owner, KEYS, b.sources, 2, 5, NULL));
    CHECK(tw_peer_try_fetch(c.reader, "b", b.targets[1], TW_NEWEST, &version, &len_bytes) == TW_PENDING);
    OK(tw_peer_fetch(c.reader, KEYS, b.targets, 1, TW_NEWEST, 0, NULL, NULL));
    CHECK(tw_peer_try_fetch(c.reader, "b", b.targets[1], 4, &version, &len_bytes) == TW_PENDING);
    OK(tw_peer_try_fetch(c.reader, "b", b.targets[1], TW_NEWEST, &version, &len_bytes));
    CHECK(version == 5 && len_bytes == 100 && !memcmp(b.source, b.target, 200));
    CHECK(tw_peer_try_fetch(c.reader, "", b.targets[1], 5, &version, &len_bytes) == TW_INVALID_ARGUMENT);
    buffers_free(&b);
    cluster_stop(c);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(keys_of_a_batch_succeed_or_fail_on_their_own),
        CASE(chosen_keys_can_be_awaited_while_others_run),
        CASE(freeing_a_running_op_cancels_it_unless_it_is_detached),
        CASE(a_queues_fd_is_readable_exactly_while_tags_wait),
        CASE(a_send_ends_once_its_readers_have_fetched_or_skipped),
        CASE(get_returns_new_tensors),
        CASE(a_small_key_of_a_known_owner_is_fetched_at_once),
        CASE(withdraw_and_delete_end_one_version_or_all),
        CASE(a_second_offer_must_be_a_replica_and_a_relay_is_one),
        CASE(stat_and_list_describe_keys),
        CASE(nodes_and_peers_describe_themselves),
        CASE(transports_and_statuses_have_names),
        CASE(threads_share_peers_and_keep_their_own_last_error),
        CASE(freeing_a_peer_ends_a_call_that_blocks_on_another_thread),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
