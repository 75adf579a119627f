// What the test programs share: checks, a node with peers, child processes and test data.
//
// A program lists its cases when run with no argument, and runs the one that is named. A case that
// passes prints nothing, so any output at all, the library's included, is a failure.

#ifndef HARNESS_H
#define HARNESS_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tensorwire.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
// For events that must come. Only a failing test waits this long.
#define PATIENCE_MS 60000
#define PATIENCE_NS (PATIENCE_MS * INT64_C(1000000))

#define CHECK(condition) check_at((condition) ? 1 : 0, #condition, __FILE__, __LINE__)
#define RETURNS(status, call) returns_at(call, status, "", #call, __FILE__, __LINE__)
#define OK(call) returns_at(call, TW_OK, "", #call, __FILE__, __LINE__)
// The call returns `status`, with `words` in its message.
#define FAILS(status, words, call) returns_at(call, status, words, #call, __FILE__, __LINE__)

static inline void check_at(int holds, const char *condition, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s is false; last error: %s\n", file, line, condition, tw_last_error());
    _exit(1);
}

static inline void returns_at(tw_status got, tw_status wanted, const char *words, const char *call,
                              const char *file, int line) {
    if (got == wanted && strstr(tw_last_error(), words)) return;
    fprintf(stderr, "%s:%d: %s\n  wanted %s \"%s\"\n  got %s \"%s\"\n", file, line, call,
            tw_status_name(wanted), words, tw_status_name(got), got ? tw_last_error() : "");
    _exit(1);
}

// Declares a zeroed struct with its size set.
#define SIZED(type, name)          \
    type name;                     \
    memset(&name, 0, sizeof name); \
    name.struct_size = sizeof name

typedef struct {
    const char *name;
    void (*run)(void);
} test_case;

#define CASE(function) {#function, function}

static inline int run_case(int argc, char **argv, const test_case *cases, size_t count) {
    CHECK(setenv("TENSORWIRE_TOKEN", "the token of the C tests", 1) == 0);
    for (size_t i = 0; i < count; i++) {
        if (argc < 2) {
            puts(cases[i].name);
        } else if (strcmp(argv[1], cases[i].name) == 0) {
            cases[i].run();
            return 0;
        }
    }
    return argc < 2 ? 0 : 2;
}

static inline tw_dtype dtype_named(const char *name) {
    tw_dtype dtype;
    OK(tw_dtype_from_name(name, &dtype));
    return dtype;
}

// A 1-D uint8 view.
static inline tw_view view_of(void *data, size_t len_bytes, const tw_view_options *options) {
    int64_t shape = (int64_t)len_bytes;
    tw_view view;
    OK(tw_view_from_pointer(data, dtype_named("uint8"), &shape, NULL, 1, options, &view));
    return view;
}

// Differs by seed and by offset, so that a misplaced piece shows.
static inline uint8_t pattern(uint64_t seed, uint64_t offset) {
    uint64_t mixed = (seed * UINT64_C(0x100000007) + offset) * UINT64_C(0x9e3779b97f4a7c15);
    return (uint8_t)(((mixed ^ mixed >> 29) * UINT64_C(0xd6e8feb86659fd93)) >> 56);
}

static inline void fill(uint8_t *data, size_t len_bytes, uint64_t seed) {
    for (size_t i = 0; i < len_bytes; i++) data[i] = pattern(seed, i);
}

static inline int is_filled(const uint8_t *data, size_t len_bytes, uint64_t seed) {
    for (size_t i = 0; i < len_bytes; i++)
        if (data[i] != pattern(seed, i)) return 0;
    return 1;
}

static inline int is_readable(int fd, int timeout_ms) {
    struct pollfd wanted = {fd, POLLIN, 0};
    return poll(&wanted, 1, timeout_ms) == 1;
}

// NULL allows every transport.
static inline tw_peer connect_over(const char *address, const char *transports) {
    SIZED(tw_peer_options, options);
    options.transports = transports;
    tw_peer peer;
    OK(tw_peer_connect(address, &options, &peer));
    return peer;
}

// A node and two peers in this process.
typedef struct {
    tw_node node;
    char address[128];
    tw_peer owner, reader;
} cluster;

static inline cluster cluster_start_with(const tw_node_options *options, const char *transports) {
    cluster c;
    const char *address;
    memset(&c, 0, sizeof c);
    OK(tw_node_start(options, &c.node));
    OK(tw_node_address(c.node, &address));
    snprintf(c.address, sizeof c.address, "%s", address);
    c.owner = connect_over(address, transports);
    c.reader = connect_over(address, transports);
    return c;
}

static inline cluster cluster_start(const char *transports) {
    return cluster_start_with(NULL, transports);
}

static inline void cluster_stop(cluster c) {
    OK(tw_peer_free(c.reader));
    OK(tw_peer_free(c.owner));
    OK(tw_node_free(c.node));
}

// Moves fresh bytes from one peer to the other.
static inline void check_usable(tw_peer owner, tw_peer reader) {
    const char *key = "check_usable";
    uint8_t source[300], target[300] = {0};
    fill(source, sizeof source, 99);
    tw_view views[] = {view_of(source, sizeof source, NULL), view_of(target, sizeof target, NULL)};
    OK(tw_peer_publish(owner, &key, &views[0], 1, 0, NULL));
    OK(tw_peer_fetch(reader, &key, &views[1], 1, TW_NEWEST, PATIENCE_NS, NULL, NULL));
    CHECK(is_filled(target, sizeof target, 99));
    OK(tw_peer_withdraw(owner, &key, 1, TW_ALL_VERSIONS, 0));
    OK(tw_view_free_many(views, 2));
}

// fork(), with a child that cannot outlive a failing test.
static inline pid_t fork_child(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
    return child;
}

static inline void join(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 0);
}

// Runs a node here, and `body` in `count` children that share no library state with this process.
static inline void run_ranks(int count, void (*body)(const char *address, int rank)) {
    char address[128] = {0};
    pid_t children[16];
    int ends[2];
    CHECK(count <= (int)COUNT(children) && pipe(ends) == 0);
    for (int rank = 0; rank < count; rank++) {
        children[rank] = fork_child();
        if (children[rank] == 0) {
            CHECK(read(ends[0], address, sizeof address) == (ssize_t)sizeof address);
            body(address, rank);
            exit(0);
        }
    }
    tw_node node;
    const char *listening;
    OK(tw_node_start(NULL, &node));
    OK(tw_node_address(node, &listening));
    snprintf(address, sizeof address, "%s", listening);
    for (int rank = 0; rank < count; rank++)
        CHECK(write(ends[1], address, sizeof address) == (ssize_t)sizeof address);
    for (int ended = 0; ended < count; ended++) {
        int status;
        CHECK(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == 0);
    }
    OK(tw_node_free(node));
}

#endif  // HARNESS_H
