// `directory` on Redis, over its unix socket. `launch.py` starts this and the server.
//
// A key's value has 8 bytes, as a version has. Answers are read whole and compared off the clock,
// which no client library can beat.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "harness.h"

// An entry is "$8\r\n", the value and "\r\n".
#define VALUE_FORMAT "$8\r\n%08x\r\n"
#define VALUE_BYTES 14
#define KEY_BYTES 64
// Turns an answer that is too short into a failure.
#define WAIT_S 10

static int server;
static char request[BATCH_KEYS * 128], answer[BATCH_KEYS * 16], wanted[BATCH_KEYS * 16];

static const char *setting(const char *name) {
    const char *text = getenv(name);
    if (!text) fail("%s is not set: start this through bench.workers.launch", name);
    return text;
}

static char *add_key(char *end, const char *key) {
    return mempcpy(mempcpy(mempcpy(end, "$64\r\n", 5), key, KEY_BYTES), "\r\n", 2);
}

static void exchange(const char *end, size_t answer_bytes) {
    require(send(server, request, (size_t)(end - request), MSG_NOSIGNAL) == end - request, "send");
    if (recv(server, answer, answer_bytes, MSG_WAITALL) != (ssize_t)answer_bytes)
        fail("Redis's answer is too short: %.80s", answer);
}

static void mset(const char *const *keys, const int64_t *ids, size_t count) {
    char *end = request + sprintf(request, "*%zu\r\n$4\r\nMSET\r\n", 2 * count + 1);
    for (size_t i = 0; i < count; i++) {
        end = add_key(end, keys[i]);
        end += sprintf(end, VALUE_FORMAT, (unsigned)ids[i]);
    }
    exchange(end, 5);
    if (memcmp(answer, "+OK\r\n", 5) != 0) fail("MSET gave %.5s", answer);
}

static void mget(const char *const *keys, const int64_t *ids, size_t count) {
    (void)ids;
    char *end = request + sprintf(request, "*%zu\r\n$4\r\nMGET\r\n", count + 1);
    for (size_t i = 0; i < count; i++) end = add_key(end, keys[i]);
    exchange(end, (size_t)snprintf(NULL, 0, "*%zu\r\n", count) + count * VALUE_BYTES);
}

static void check_values(const char *const *keys, const int64_t *ids, size_t count) {
    char *end = wanted + sprintf(wanted, "*%zu\r\n", count);
    for (size_t i = 0; i < count; i++) end += sprintf(end, VALUE_FORMAT, (unsigned)ids[i]);
    if (memcmp(answer, wanted, (size_t)(end - wanted)) != 0)
        fail("wrong bytes in the answer to the MGET that starts with %s", keys[0]);
}

int main(int argc, char **argv) {
    const workload *work = only_workload(job_parse(argc, argv, ""), "directory");
    pid_t pid = atoi(setting("BENCH_STORE_PID"));
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", setting("BENCH_STORE_SOCKET"));
    server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(connect(server, (struct sockaddr *)&address, sizeof address) == 0, "connect");
    struct timeval wait = {.tv_sec = WAIT_S};
    require(setsockopt(server, SOL_SOCKET, SO_RCVTIMEO, &wait, sizeof wait) == 0, "setsockopt");

    int64_t base_bytes = resident_bytes(pid);
    double write_ns = pass_ns(work, work->source_ids, mset, NULL);
    double key_bytes = (double)(resident_bytes(pid) - base_bytes) / (double)work->key_count;
    figures_report(work, (figure[]){{"publish_ns", write_ns},
                                    {"key_bytes", key_bytes},
                                    {"lookup_ns", lookup_ns(work, mget, check_values)},
                                    {NULL, 0}});
    return 0;
}
