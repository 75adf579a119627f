// The limit of TCP on one machine: bare writev, or vmsplice and splice, and readv. Each thread has a stream.

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness.h"

#define PIPE_BYTES (1 << 20)

static const job *plan;
static int streams[THREADS_MAX], pipes[THREADS_MAX][2];
// The source in the owner, the target in the reader.
static uint8_t *pool;

static int without_delay(int stream) {
    int on = 1;
    require(stream >= 0, "opening a stream");
    require(setsockopt(stream, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "setsockopt");
    return stream;
}

static ssize_t write_runs(size_t thread, const struct iovec *runs, int count) {
    return writev(streams[thread], runs, count);
}

static ssize_t splice_runs(size_t thread, const struct iovec *runs, int count) {
    ssize_t len = vmsplice(pipes[thread][1], runs, (size_t)count, 0);
    for (ssize_t left = len, moved; left > 0; left -= moved) {
        moved = splice(pipes[thread][0], NULL, streams[thread], NULL, (size_t)left, 0);
        require(moved > 0, "splice");
    }
    return len;
}

static ssize_t read_runs(size_t thread, const struct iovec *runs, int count) {
    return readv(streams[thread], runs, count);
}

static void move_range(const workload *work, const int64_t *ids, size_t thread, size_t from, size_t to,
                       ssize_t (*move)(size_t, const struct iovec *, int)) {
    struct iovec runs[RUNS_MAX];
    while (from < to) {
        struct iovec *run = runs, *end = runs + pool_runs(work, pool, ids, from, to, runs);
        while (run < end) {
            ssize_t moved = move(thread, run, (int)(end - run));
            if (moved == 0) fail("the other side closed a stream");
            require(moved > 0, "moving bytes");
            size_t left = (size_t)moved;
            from += left;
            for (; run < end && left >= run->iov_len; run++) left -= run->iov_len;
            if (left) *run = (struct iovec){(uint8_t *)run->iov_base + left, run->iov_len - left};
        }
    }
}

static void write_range(const workload *work, size_t thread, size_t from, size_t to) {
    bool splices = strcmp(plan->mode, "splice") == 0;
    move_range(work, work->source_ids, thread, from, to, splices ? splice_runs : write_runs);
}

static void read_range(const workload *work, size_t thread, size_t from, size_t to) {
    move_range(work, work->target_ids, thread, from, to, read_runs);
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
    for (size_t i = 0; i < plan->threads; i++) {
        streams[i] = without_delay(accept(listener, NULL, NULL));
        require(pipe(pipes[i]) == 0, "pipe");
        // Where the system refuses, the default size is measured.
        (void)fcntl(pipes[i][1], F_SETPIPE_SZ, PIPE_BYTES);
    }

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
    plan = job_parse(argc, argv, "writev|splice");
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
