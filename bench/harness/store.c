// Takes a store through its workloads: a writer puts, then a reader in another process gets.
//
// A transfer's time is the put's, on the writer's clock, plus the get's. Each transfer has new keys
// and new data, because a store reuses its memory and old bytes would otherwise pass the check.

#include <stdlib.h>
#include <sys/prctl.h>

#include "harness.h"

typedef struct {
    enum { PREPARE, PUT, FORGET } step;
    size_t workload;
    // Counts the transfers of all workloads. It starts from the time, since a store may outlive a worker.
    size_t serial;
} order;

static const job *plan;
static const store_client *client;
static uint8_t *pool;

static const char *const *keys;

static void prepare(const workload *work, size_t serial) {
    free((void *)keys);
    keys = keys_new(serial, work->key_count);
    data_choose(serial);
    if (client->prepare) client->prepare(work, pool, keys);
}

static int64_t timed(store_step step, const workload *work) {
    int64_t start_ns = now_ns();
    step(work, pool, keys);
    return now_ns() - start_ns;
}

static void serve_as_writer(void) {
    prctl(PR_SET_NAME, "writer");
    if (client->connect) client->connect();
    pool = pool_new(plan->pool_bytes);
    owner_announce("", 1);
    for (order next; owner_take_order(&next, sizeof next);) {
        const workload *work = &plan->workloads[next.workload];
        int64_t elapsed_ns = 0;
        if (next.step == PREPARE) {
            prepare(work, next.serial);
            pool_fill(pool, work->len_bytes);
        } else if (next.step == PUT) {
            elapsed_ns = timed(client->put, work);
        } else if (client->forget) {
            client->forget(work, pool, keys);
        }
        owner_announce(&elapsed_ns, sizeof elapsed_ns);
    }
    if (client->disconnect) client->disconnect();
}

static void transfer(pid_t writer, size_t index, size_t serial) {
    const workload *work = &plan->workloads[index];
    owner_order(writer, &(order){PREPARE, index, serial}, sizeof(order));
    prepare(work, serial);
    trial_arm();
    int64_t put_ns = owner_order(writer, &(order){PUT, index, serial}, sizeof(order));
    trial_record(put_ns + timed(client->get, work));
    if (client->release) client->release(work, pool, keys);
    owner_order(writer, &(order){FORGET, index, serial}, sizeof(order));
}

void store_run(const job *chosen_plan, const store_client *chosen_client, pid_t store) {
    plan = chosen_plan;
    client = chosen_client;
    char ready;
    pid_t writer = owner_start(serve_as_writer, &ready, sizeof ready);
    if (client->connect) client->connect();
    pool = pool_new(plan->pool_bytes);
    trials_init(writer, pool, 0);
    trials_add_store(store);
    for (size_t index = 0, serial = (size_t)now_ns(); index < plan->workload_count; index++) {
        const workload *work = &plan->workloads[index];
        trial_begin(work);
        for (size_t i = 0; i < work->transfer_count; i++) transfer(writer, index, ++serial);
        trial_report(client->path ? client->path(work) : "");
    }
    if (client->disconnect) client->disconnect();
    owner_stop(writer);
}
