// A worker's processes and threads, and how it fails.

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

// A huge page, so that two threads never contend for the lock of one.
#define RANGE_BYTES ((size_t)2 << 20)

// A node and the hosts of `peers`.
#define OWNERS_MAX 15

// An owner's end of its socket to the reader.
static int control;

// The reader's ends.
static struct {
    pid_t pid;
    int control;
} owners[OWNERS_MAX];
static size_t owner_count;

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(1);
}

void require(bool succeeded, const char *what) {
    if (!succeeded) fail("%s failed: %s", what, strerror(errno));
}

void *allocate(size_t count, size_t size_bytes) {
    void *memory = calloc(count, size_bytes);
    require(memory != NULL, "calloc");
    return memory;
}

// The owner is the child because Yama lets a process read only its descendants' memory.
pid_t owner_start(void (*serve)(void), void *out_announcement, size_t len_bytes) {
    int ends[2];
    if (owner_count == OWNERS_MAX) fail("one owner too many");
    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0, "socketpair");
    pid_t owner = fork();
    require(owner >= 0, "fork");
    close(ends[owner != 0]);
    if (owner == 0) {
        control = ends[1];
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        // Tells the sides apart in a profile.
        prctl(PR_SET_NAME, "owner");
        serve();
        _exit(0);
    }
    owners[owner_count].pid = owner;
    owners[owner_count++].control = ends[0];
    if (recv(ends[0], out_announcement, len_bytes, 0) <= 0) fail("the owner did not start");
    return owner;
}

static int control_of(pid_t owner) {
    for (size_t i = 0; i < owner_count; i++)
        if (owners[i].pid == owner) return owners[i].control;
    fail("process %d is not an owner", (int)owner);
}

void owner_announce(const void *announcement, size_t len_bytes) {
    require(send(control, announcement, len_bytes, MSG_NOSIGNAL) > 0, "send");
}

void owner_linger(void) {
    char nothing;
    require(recv(control, &nothing, 1, 0) == 0, "recv");
}

bool owner_take_order(void *out_order, size_t len_bytes) {
    ssize_t received = recv(control, out_order, len_bytes, 0);
    require(received >= 0, "recv");
    return received > 0;
}

int64_t owner_order(pid_t owner, const void *order, size_t len_bytes) {
    int64_t answer;
    require(send(control_of(owner), order, len_bytes, MSG_NOSIGNAL) > 0, "send");
    if (recv(control_of(owner), &answer, sizeof answer, 0) <= 0) fail("the owner did not answer");
    return answer;
}

void owner_stop(pid_t owner) {
    int status;
    close(control_of(owner));
    require(waitpid(owner, &status, 0) == owner, "waitpid");
    if (WIFSIGNALED(status)) fail("the owner was killed by signal %d", WTERMSIG(status));
    if (WEXITSTATUS(status) != 0) fail("the owner exited with %d", WEXITSTATUS(status));
}

typedef struct {
    const workload *work;
    range_mover move;
    size_t thread, threads;
    size_t *next_byte;
} share;

static void *move_own_range(void *argument) {
    const share *mine = argument;
    size_t len_bytes = mine->work->len_bytes;
    mine->move(mine->work, mine->thread, len_bytes * mine->thread / mine->threads,
               len_bytes * (mine->thread + 1) / mine->threads);
    return NULL;
}

static void *move_free_ranges(void *argument) {
    const share *mine = argument;
    size_t len_bytes = mine->work->len_bytes, from;
    while ((from = __atomic_fetch_add(mine->next_byte, RANGE_BYTES, __ATOMIC_RELAXED)) < len_bytes)
        mine->move(mine->work, mine->thread, from,
                   len_bytes - from < RANGE_BYTES ? len_bytes : from + RANGE_BYTES);
    return NULL;
}

static void split(const workload *work, size_t threads, range_mover move, void *(*body)(void *)) {
    if (threads == 1 || work->len_bytes <= RANGE_BYTES) {
        move(work, 0, 0, work->len_bytes);
        return;
    }
    share shares[THREADS_MAX];
    pthread_t helpers[THREADS_MAX];
    size_t next_byte = 0;
    for (size_t i = 0; i < threads; i++) shares[i] = (share){work, move, i, threads, &next_byte};
    for (size_t i = 1; i < threads; i++) {
        errno = pthread_create(&helpers[i], NULL, body, &shares[i]);
        require(errno == 0, "pthread_create");
    }
    body(&shares[0]);
    for (size_t i = 1; i < threads; i++) pthread_join(helpers[i], NULL);
}

void split_evenly(const workload *work, size_t threads, range_mover move) {
    split(work, threads, move, move_own_range);
}

void split_on_demand(const workload *work, size_t threads, range_mover move) {
    split(work, threads, move, move_free_ranges);
}
