// Prints the nanoseconds that a cache line takes from the first allowed core to the second and back.

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

#include "harness.h"

#define TRIPS 200
#define BATCHES 20
// Where other work takes the cores, fewer batches must do.
#define TIME_LIMIT_NS 50000000

// Odd while it is the echo's turn.
static long ball __attribute__((aligned(128)));

static void *echo(void *unused) {
    for (long seen;;)
        if ((seen = __atomic_load_n(&ball, __ATOMIC_ACQUIRE)) & 1)
            __atomic_store_n(&ball, seen + 1, __ATOMIC_RELEASE);
    return unused;
}

static void pin(pthread_t thread, const cpu_set_t *allowed, int position) {
    int core = 0;
    while (!CPU_ISSET(core, allowed) || position-- > 0) core++;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    errno = pthread_setaffinity_np(thread, sizeof one, &one);
    require(errno == 0, "pthread_setaffinity_np");
}

int main(void) {
    cpu_set_t allowed;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
    if (CPU_COUNT(&allowed) < 2) return EXIT_UNAVAILABLE;
    pthread_t other;
    errno = pthread_create(&other, NULL, echo, NULL);
    require(errno == 0, "pthread_create");
    pin(other, &allowed, 1);
    pin(pthread_self(), &allowed, 0);

    int64_t best_ns = INT64_MAX, deadline_ns = now_ns() + TIME_LIMIT_NS;
    long next = 0;
    for (int batch = 0; batch < BATCHES && (batch < 2 || now_ns() < deadline_ns); batch++) {
        int64_t start_ns = now_ns();
        for (int trip = 0; trip < TRIPS; trip++) {
            __atomic_store_n(&ball, next + 1, __ATOMIC_RELEASE);
            next += 2;
            while (__atomic_load_n(&ball, __ATOMIC_ACQUIRE) != next) {}
        }
        int64_t elapsed_ns = now_ns() - start_ns;
        if (elapsed_ns < best_ns) best_ns = elapsed_ns;
    }
    printf("%lld\n", (long long)(best_ns / TRIPS));
    return 0;
}
