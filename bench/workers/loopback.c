// The limit of TCP on one machine: bare writev and readv, a stream for each thread.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness.h"

static const job *plan;
static int streams[THREADS_MAX];
// The source in the owner, the target in the reader.
static uint8_t *pool;

static int without_delay(int stream) {
    int on = 1;
    require(stream >= 0, "opening a stream");
    require(setsockopt(stream, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "setsockopt");
    return stream;
}

static void move_range(const workload *work, const int64_t *ids, int stream, size_t from, size_t to,
                       ssize_t (*move)(int, const struct iovec *, int)) {
    struct iovec runs[RUNS_MAX];
    while (from < to) {
        struct iovec *run = runs, *end = runs + pool_runs(work, pool, ids, from, to, runs);
        while (run < end) {
            ssize_t moved = move(stream, run, (int)(end - run));
            if (moved == 0) fail("the other side closed a stream");
            require(moved > 0, "writev or readv");
            size_t left = (size_t)moved;
            from += left;
            for (; run < end && left >= run->iov_len; run++) left -= run->iov_len;
            if (left) *run = (struct iovec){(uint8_t *)run->iov_base + left, run->iov_len - left};
        }
    }
}

static void write_range(const workload *work, size_t thread, size_t from, size_t to) {
    move_range(work, work->source_ids, streams[thread], from, to, writev);
}

static void read_range(const workload *work, size_t thread, size_t from, size_t to) {
    move_range(work, work->target_ids, streams[thread], from, to, readv);
}

static void serve(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    require(bind(listener, (struct sockaddr *)&address, len) == 0, "bind");
    require(listen(listener, THREADS_MAX) == 0, "listen");
    require(getsockname(listener, (struct sockaddr *)&address, &len) == 0, "getsockname");
    pool = pool_fill(pool_new(plan->pool_bytes), plan->pool_bytes);
    owner_announce(&address, len);
    for (size_t i = 0; i < plan->threads; i++)
        streams[i] = without_delay(accept(listener, NULL, NULL));

    for (size_t i = 0; i < plan->workload_count; i++) {
        for (size_t done = 0; done < plan->workloads[i].transfer_count; done++) {
            char request;
            require(read(streams[0], &request, 1) == 1, "reading a request");
            split_evenly(&plan->workloads[i], plan->threads, write_range);
        }
    }
    owner_linger();
}

static void transfer(const workload *work) {
    require(write(streams[0], "", 1) == 1, "writing a request");
    split_evenly(work, plan->threads, read_range);
}

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "");
    struct sockaddr_in address;
    pid_t owner = owner_start(serve, &address, sizeof address);
    for (size_t i = 0; i < plan->threads; i++) {
        streams[i] = without_delay(socket(AF_INET, SOCK_STREAM, 0));
        require(connect(streams[i], (struct sockaddr *)&address, sizeof address) == 0, "connect");
    }
    pool = pool_new(plan->pool_bytes);
    trials_init(owner, pool, 0);
    for (size_t i = 0; i < plan->workload_count; i++) {
        trial_run(&plan->workloads[i], transfer);
        trial_report("");
    }
    owner_stop(owner);
    return 0;
}
