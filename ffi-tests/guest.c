// The library as a guest in a C program: fork, signals, descriptors, exit and logs.

#include "harness.h"

#include <dirent.h>
#include <time.h>

static const char *const KEY = "key";

static void a_forked_child_starts_afresh_and_leaves_its_parent_alone(void) {
    cluster c = cluster_start(NULL);
    static uint8_t source[100000], target[100000];
    fill(source, sizeof source, 1);
    tw_view view = view_of(source, sizeof source, NULL);
    tw_tensor tensor;
    tw_dlmanaged *exported;
    tw_op running;
    const char *late = "late";
    OK(tw_peer_publish(c.owner, &KEY, &view, 1, 0, NULL));
    OK(tw_peer_get(c.reader, &KEY, 1, TW_NEWEST, 0, NULL, &tensor));
    OK(tw_tensor_export(tensor, &exported));
    OK(tw_peer_get_async(c.reader, &late, 1, TW_NEWEST, TW_FOREVER, NULL, &running));

    pid_t child = fork_child();
    if (child == 0) {
        // These take the slots that the inherited handles name.
        tw_peer peer = connect_over(c.address, NULL);
        tw_view own = view_of(target, sizeof target, NULL);
        FAILS(TW_CLOSED, "fork", tw_peer_withdraw(c.owner, &KEY, 1, TW_ALL_VERSIONS, 0));
        FAILS(TW_CLOSED, "fork", tw_op_wait(running, TW_FOREVER));
        FAILS(TW_CLOSED, "fork", tw_view_free(view));
        FAILS(TW_CLOSED, "fork", tw_peer_free(c.owner));
        FAILS(TW_CLOSED, "fork", tw_node_free(c.node));
        exported->deleter(exported);
        OK(tw_peer_fetch(peer, &KEY, &own, 1, TW_NEWEST, 0, NULL, NULL));
        CHECK(is_filled(target, sizeof target, 1));
        OK(tw_peer_free(peer));
        exit(0);
    }
    join(child);

    CHECK(is_filled(exported->dl_tensor.data, sizeof source, 1));
    OK(tw_peer_publish(c.owner, &late, &view, 1, 0, NULL));
    OK(tw_op_wait(running, PATIENCE_NS));
    exported->deleter(exported);
    OK(tw_op_free(running));
    OK(tw_tensor_free(tensor));
    OK(tw_view_free(view));
    cluster_stop(c);
}

// SIGPIPE keeps its default, which would kill this process.
static void outlive_readers(const char *transport) {
    enum { LARGE = 32 << 20 };
    CHECK(signal(SIGPIPE, SIG_DFL) != SIG_ERR && setenv("TENSORWIRE_SHM_READV", "0", 1) == 0);
    cluster c = cluster_start(transport);
    uint8_t *source = memset(malloc(LARGE), 1, LARGE);
    tw_view view = view_of(source, LARGE, NULL);
    OK(tw_peer_publish(c.owner, &KEY, &view, 1, 0, NULL));
    for (int round = 0; round < 3; round++) {
        pid_t child = fork_child();
        if (child == 0) {
            uint8_t *target = calloc(LARGE, 1);
            tw_view own = view_of(target, LARGE, NULL);
            tw_op op;
            tw_peer peer = connect_over(c.address, transport);
            OK(tw_peer_fetch_async(peer, &KEY, &own, 1, 0, 0, NULL, &op));
            // Leaves, with its sockets open, as soon as bytes are arriving.
            while (*(volatile uint8_t *)target == 0) {
                tw_status status = tw_op_wait(op, 100000);
                CHECK(status == TW_PENDING || status == TW_OK);
            }
            _exit(0);
        }
        join(child);
    }
    OK(tw_view_free(view));
    check_usable(c.owner, c.reader);
    cluster_stop(c);
    free(source);
}

static void a_reader_that_dies_over_tcp_raises_no_sigpipe(void) { outlive_readers("tcp"); }

static void a_reader_that_dies_over_shm_raises_no_sigpipe(void) { outlive_readers("shm"); }

static void no_signal_handler_is_installed_and_no_signal_is_taken(void) {
    struct sigaction before[32], after;
    for (int number = 1; number < 32; number++) CHECK(!sigaction(number, NULL, &before[number]));
    cluster c = cluster_start(NULL);
    check_usable(c.owner, c.reader);
    for (int number = 1; number < 32; number++) {
        CHECK(!sigaction(number, NULL, &after));
        CHECK(after.sa_handler == before[number].sa_handler);
    }

    // Were it not blocked on one of the library's threads, that thread would take it and we would
    // die.
    sigset_t set;
    int number;
    CHECK(!sigemptyset(&set) && !sigaddset(&set, SIGUSR1) && !sigprocmask(SIG_BLOCK, &set, NULL));
    CHECK(!kill(getpid(), SIGUSR1));
    check_usable(c.owner, c.reader);
    CHECK(!sigwait(&set, &number) && number == SIGUSR1);
    cluster_stop(c);
}

static int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    CHECK(folder);
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void freed_nodes_and_peers_leave_no_descriptor(void) {
    int after_first = 0;
    for (int round = 0; round < 6; round++) {
        cluster c = cluster_start(round % 2 ? "tcp" : "shm");
        check_usable(c.owner, c.reader);
        cluster_stop(c);
        if (round == 0) after_first = count_descriptors();
        CHECK(count_descriptors() <= after_first);
    }
}

static cluster left_for_exit;

static void stop_at_exit(void) {
    check_usable(left_for_exit.owner, left_for_exit.reader);
    cluster_stop(left_for_exit);
    RETURNS(TW_INVALID_HANDLE, tw_peer_free(left_for_exit.owner));
}

static void calls_work_in_an_exit_handler(void) {
    left_for_exit = cluster_start(NULL);
    check_usable(left_for_exit.owner, left_for_exit.reader);
    FAILS(TW_INVALID_HANDLE, "null", tw_op_cancel((tw_op){0}));
    CHECK(atexit(stop_at_exit) == 0);
}

static void logs_are_collected_only_on_request_and_drained_through_an_fd(void) {
    SIZED(tw_log_record, record);
    int fd, again, count = 0;
    cluster_stop(cluster_start(NULL));
    RETURNS(TW_PENDING, tw_log_next(&record));
    OK(tw_log_open(TW_LOG_INFO, &fd));
    CHECK(!is_readable(fd, 0));

    cluster_stop(cluster_start(NULL));
    for (; is_readable(fd, 0); count++) {
        OK(tw_log_next(&record));
        CHECK(record.level >= TW_LOG_ERROR && record.level <= TW_LOG_INFO && record.dropped == 0);
        CHECK(strncmp(record.target, "tensorwire", 10) == 0 && record.message[0]);
        CHECK(!strstr(record.message, getenv("TENSORWIRE_TOKEN")));
        CHECK(llabs(record.time_ns / 1000000000 - time(NULL)) < 600);
    }
    CHECK(count > 0);

    OK(tw_log_open(TW_LOG_OFF, &again));
    cluster_stop(cluster_start(NULL));
    CHECK(again == fd);
    RETURNS(TW_PENDING, tw_log_next(&record));
}

static void a_forked_child_has_a_log_of_its_own(void) {
    SIZED(tw_log_record, record);
    int fd;
    OK(tw_log_open(TW_LOG_INFO, &fd));
    cluster_stop(cluster_start(NULL));
    pid_t child = fork_child();
    if (child == 0) {
        RETURNS(TW_PENDING, tw_log_next(&record));
        OK(tw_log_open(TW_LOG_INFO, &fd));
        cluster_stop(cluster_start(NULL));
        CHECK(is_readable(fd, 0));
        while (is_readable(fd, 0)) OK(tw_log_next(&record));
        exit(0);
    }
    join(child);
    CHECK(is_readable(fd, 0));
    OK(tw_log_next(&record));
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(a_forked_child_starts_afresh_and_leaves_its_parent_alone),
        CASE(a_reader_that_dies_over_tcp_raises_no_sigpipe),
        CASE(a_reader_that_dies_over_shm_raises_no_sigpipe),
        CASE(no_signal_handler_is_installed_and_no_signal_is_taken),
        CASE(freed_nodes_and_peers_leave_no_descriptor),
        CASE(calls_work_in_an_exit_handler),
        CASE(logs_are_collected_only_on_request_and_drained_through_an_fd),
        CASE(a_forked_child_has_a_log_of_its_own),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
