// Joined nodes, each in a process of its own, and reservations and puts placed on them by label.

#include "harness.h"

#include <sys/socket.h>

typedef struct {
    pid_t process;
    int orders;
    uint64_t id;
    char address[128];
} member;

// Forks while this process has no library state. The node starts once `member_start` is called.
static member member_fork(const char *labels, const char *resources) {
    member m;
    int ends[2];
    memset(&m, 0, sizeof m);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    m.process = fork_child();
    m.orders = ends[m.process == 0];
    CHECK(close(ends[m.process != 0]) == 0);
    if (m.process != 0) return m;

    CHECK(read(m.orders, m.address, sizeof m.address) == (ssize_t)sizeof m.address);
    SIZED(tw_node_options, options);
    options.join = m.address[0] ? m.address : NULL;
    options.labels = labels;
    options.resources = resources;
    tw_node node;
    const char *address;
    char stop;
    OK(tw_node_start(&options, &node));
    OK(tw_node_id(node, &m.id));
    OK(tw_node_address(node, &address));
    snprintf(m.address, sizeof m.address, "%s", address);
    CHECK(write(m.orders, &m, sizeof m) == (ssize_t)sizeof m && read(m.orders, &stop, 1) == 1);
    OK(tw_node_free(node));
    exit(0);
}

// `leader` is the member itself for the one that leads.
static void member_start(member *m, const member *leader) {
    member started;
    CHECK(write(m->orders, leader->address, sizeof m->address) == (ssize_t)sizeof m->address);
    CHECK(read(m->orders, &started, sizeof started) == (ssize_t)sizeof started);
    m->id = started.id;
    memcpy(m->address, started.address, sizeof m->address);
}

static void member_stop(member m) {
    CHECK(write(m.orders, "", 1) == 1);
    join(m.process);
}

static tw_reserve_options asking(const char *require, const char *prefer, const char *resources) {
    SIZED(tw_reserve_options, options);
    options.require = require;
    options.prefer = prefer;
    options.resources = resources;
    return options;
}

static uint64_t node_of(tw_reservation reservation, size_t slot) {
    uint64_t id;
    OK(tw_reservation_node_id(reservation, slot, &id));
    return id;
}

static int is_held(tw_reservation reservation) {
    uint8_t held;
    OK(tw_reservation_is_held(reservation, &held));
    return held;
}

static void requests_follow_labels_and_wake_on_a_release_or_a_new_node(void) {
    member fast = member_fork("gpu=A100,rack=\"row 3\"", "cpu=1"), plain = member_fork(NULL, "cpu=1");
    member late = member_fork("gpu=T100", "cpu=1");
    member_start(&fast, &fast);
    member_start(&plain, &fast);
    tw_peer peer = connect_over(plain.address, NULL);
    tw_reservation first, second, third, fourth;
    tw_op released, joined;
    uint64_t id;
    char why[200], cut[8];

    tw_reserve_options options = asking("gpu in (A100,H100), rack=\"row 3\"", NULL, "cpu=2");
    FAILS(TW_TIMEOUT, "a total of cpu=2", tw_peer_reserve(peer, 0, &options, &first));
    options = asking(NULL, "gpu", "cpu=1");
    OK(tw_peer_reserve(peer, 0, &options, &first));
    OK(tw_peer_reserve(peer, 0, &options, &second));
    CHECK(node_of(first, 0) == fast.id && node_of(second, 0) == plain.id);

    OK(tw_peer_reserve_async(peer, TW_FOREVER, &options, &third, &released));
    OK(tw_reservation_why_pending(third, sizeof why, why));
    OK(tw_reservation_why_pending(third, sizeof cut, cut));
    CHECK(strstr(why, "cpu=0 free") && strcmp(cut, "every n") == 0 && !is_held(third));
    RETURNS(TW_PENDING, tw_reservation_node_id(third, 0, &id));
    OK(tw_reservation_release(first));
    OK(tw_op_wait(released, PATIENCE_NS));
    OK(tw_op_free(released));
    OK(tw_reservation_why_pending(third, sizeof why, why));
    CHECK(node_of(third, 0) == fast.id && is_held(third) && !is_held(first) && !why[0]);

    options = asking("gpu,gpu!=A100", NULL, NULL);
    OK(tw_peer_reserve_async(peer, TW_FOREVER, &options, &fourth, &joined));
    RETURNS(TW_PENDING, tw_op_wait(joined, 1000000));
    member_start(&late, &plain);
    OK(tw_op_wait(joined, PATIENCE_NS));
    OK(tw_op_free(joined));
    CHECK(node_of(fourth, 0) == late.id);

    OK(tw_peer_free(peer));
    CHECK(!is_held(third));
    tw_reservation all[] = {first, second, third, fourth};
    for (size_t i = 0; i < COUNT(all); i++) OK(tw_reservation_free(all[i]));
    member_stop(late);
    member_stop(plain);
    member_stop(fast);
}

static void slots_describe_their_nodes_and_a_put_chooses_its_own(void) {
    member near = member_fork("tier=hot", "cpu=0,fpga=1"), far = member_fork("tier=cold", "fpga=2.5");
    member_start(&near, &near);
    member_start(&far, &near);
    tw_peer peer = connect_over(near.address, NULL);
    tw_reserve_options options = asking(NULL, "tier=hot", "fpga=1");
    options.count = 3;
    tw_reservation slots;
    tw_op op;
    OK(tw_peer_reserve(peer, 0, &options, &slots));
    CHECK(node_of(slots, 0) == near.id && node_of(slots, 1) == far.id && node_of(slots, 2) == far.id);
    OK(tw_reservation_nodes(slots, &op));
    SIZED(tw_node_info, info);
    const char *name, *value;
    double total, left;
    OK(tw_op_node(op, 2, &info));
    CHECK(strcmp(info.address, far.address) == 0 && !info.leader);
    OK(tw_op_node_label(op, 2, info.label_count - 1, &name, &value));
    CHECK(strcmp(name, "tier") == 0 && strcmp(value, "cold") == 0);
    OK(tw_op_node_resource(op, 2, 1, &name, &total, &left));
    CHECK(strcmp(name, "fpga") == 0 && total == 2.5 && left == 0.5);
    FAILS(TW_INVALID_ARGUMENT, "range", tw_op_node_label(op, 2, info.label_count, &name, &value));
    FAILS(TW_INVALID_ARGUMENT, "range", tw_op_node_resource(op, 3, 0, &name, &total, &left));
    OK(tw_op_free(op));
    CHECK(is_held(slots));
    OK(tw_reservation_free(slots));

    static uint8_t source[200000], target[sizeof source];
    const char *key = "k";
    uint8_t found = 1;
    fill(source, sizeof source, 5);
    tw_view views[] = {view_of(source, sizeof source, NULL), view_of(target, sizeof target, NULL)};
    SIZED(tw_put_options, put);
    put.require = "tier=cold";
    OK(tw_peer_put(peer, &key, &views[0], 1, 0, PATIENCE_NS, &put, NULL));
    OK(tw_peer_fetch(peer, &key, &views[1], 1, TW_NEWEST, 0, NULL, NULL));
    CHECK(is_filled(target, sizeof target, 5));
    member_stop(far);
    OK(tw_peer_exists(peer, &key, 1, TW_NEWEST, 0, &found));
    CHECK(!found);
    FAILS(TW_TIMEOUT, "tier=cold", tw_peer_put(peer, &key, &views[0], 1, 0, 0, &put, NULL));
    put.require = NULL;
    put.copies = 2;
    FAILS(TW_TIMEOUT, "2 copies need 2 nodes", tw_peer_put(peer, &key, &views[0], 1, 0, 0, &put, NULL));
    put.copies = UINT64_C(1) << 32;
    FAILS(TW_LIMIT_EXCEEDED, "copies", tw_peer_put(peer, &key, &views[0], 1, 0, 0, &put, NULL));
    OK(tw_view_free_many(views, 2));
    OK(tw_peer_free(peer));
    member_stop(near);
}

static void bad_input_is_named_with_its_position(void) {
    cluster c = cluster_start(NULL);
    tw_reservation reservation;
    tw_node node;
    tw_op op;
    tw_reserve_options options = asking("gpu in A100", NULL, NULL);
    FAILS(TW_INVALID_ARGUMENT, "require: in the selector \"gpu in A100\" at position 7",
          tw_peer_reserve(c.owner, 0, &options, &reservation));
    options = asking(NULL, "gpu notin ()", NULL);
    FAILS(TW_INVALID_ARGUMENT, "at least one value", tw_peer_reserve(c.owner, 0, &options, &reservation));
    options = asking(NULL, NULL, "cpu=-1");
    FAILS(TW_INVALID_ARGUMENT, "\"cpu\" is -1", tw_peer_reserve(c.owner, 0, &options, &reservation));
    FAILS(TW_INVALID_ARGUMENT, "require, prefer", tw_peer_reserve(c.owner, 0, NULL, &reservation));
    options = asking("absent", NULL, NULL);
    FAILS(TW_INVALID_ARGUMENT, "out_op", tw_peer_reserve_async(c.owner, 0, &options, &reservation, NULL));
    options.count = UINT64_C(1) << 32;
    FAILS(TW_LIMIT_EXCEEDED, "count", tw_peer_reserve(c.owner, 0, &options, &reservation));

    options.count = 1;
    OK(tw_peer_reserve_async(c.owner, TW_FOREVER, &options, &reservation, &op));
    FAILS(TW_INVALID_ARGUMENT, "capacity", tw_reservation_why_pending(reservation, 0, NULL));
    OK(tw_reservation_free(reservation));
    RETURNS(TW_CANCELLED, tw_op_wait(op, PATIENCE_NS));
    OK(tw_op_free(op));
    FAILS(TW_INVALID_HANDLE, "freed", tw_reservation_release(reservation));

    SIZED(tw_node_options, joining);
    joining.join = c.address;
    joining.labels = "zone";
    FAILS(TW_INVALID_ARGUMENT, "position 4", tw_node_start(&joining, &node));
    cluster_stop(c);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(requests_follow_labels_and_wake_on_a_release_or_a_new_node),
        CASE(slots_describe_their_nodes_and_a_put_chooses_its_own),
        CASE(bad_input_is_named_with_its_position),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
