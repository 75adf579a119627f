// The openYuanrong store through its C++ client. `launch.py` starts this and the servers.
//
// Blocks are packed into one value, in place in the store's shared memory, and unpacked from there.
// Its key lists are built, and its buffers released, off the clock.

#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include <datasystem/kv_client.h>

#include "harness.h"

namespace {

namespace ds = datasystem;

// Up to this size, one request that carries the bytes beats the two of creating and setting.
constexpr size_t CARRIED_BYTES_MAX = 4096;

const job *plan;
std::unique_ptr<ds::KVClient> client;

// The transfer in hand.
uint8_t *pool;
std::vector<std::string> keys;
std::vector<uint64_t> sizes;
std::vector<std::shared_ptr<ds::Buffer>> created;
std::vector<ds::Optional<ds::ReadOnlyBuffer>> fetched;
std::vector<uint8_t *> values;

void check(const ds::Status &status, const char *what) {
    if (status.IsError()) fail("%s: %s", what, status.ToString().c_str());
}

int setting(const char *name) {
    const char *text = getenv(name);
    if (!text) fail("%s is not set: start this through bench.workers.launch", name);
    return atoi(text);
}

uint8_t *source_block(const workload *work, size_t index) {
    return pool + work->source_ids[index] * work->block_bytes;
}

uint8_t *target_block(const workload *work, size_t index) {
    return pool + work->target_ids[index] * work->block_bytes;
}

uint8_t *stored_block(const workload *work, size_t index) {
    return work->key_count > 1 ? values[index] : values[0] + index * work->block_bytes;
}

void connect() {
    ds::ConnectOptions options;
    options.host = "127.0.0.1";
    options.port = setting("BENCH_STORE_PORT");
    options.enableExclusiveConnection = true;
    client = std::make_unique<ds::KVClient>(options);
    check(client->Init(), "Init");
}

void prepare(const workload *work, uint8_t *own_pool, const char *const *names) {
    pool = own_pool;
    keys.assign(names, names + work->key_count);
    sizes.assign(work->key_count, work->len_bytes / work->key_count);
    values.resize(work->key_count);
}

void put(const workload *work, uint8_t *, const char *const *) {
    if (work->len_bytes <= CARRIED_BYTES_MAX) {
        ds::StringView value(reinterpret_cast<char *>(source_block(work, 0)), work->len_bytes);
        return check(client->Set(keys[0], value), "Set");
    }
    check(client->MCreate(keys, sizes, {}, created), "MCreate");
    for (size_t i = 0; i < keys.size(); i++)
        values[i] = static_cast<uint8_t *>(created.at(i)->MutableData());
    copier_run(work, stored_block, source_block);
    check(client->MSet(created), "MSet");
}

void get(const workload *work, uint8_t *, const char *const *) {
    check(client->Get(keys, fetched), "Get");
    for (size_t i = 0; i < keys.size(); i++) {
        if (!fetched.at(i)) fail("Get: %s is missing", keys[i].c_str());
        values[i] = static_cast<uint8_t *>(const_cast<void *>(fetched[i]->ImmutableData()));
    }
    copier_run(work, target_block, stored_block);
}

void release(const workload *, uint8_t *, const char *const *) { fetched.clear(); }

void forget(const workload *, uint8_t *, const char *const *) {
    created.clear();
    std::vector<std::string> failed;
    check(client->Del(keys, failed), "Del");
    if (!failed.empty()) fail("Del: %zu keys remain", failed.size());
}

void disconnect() { client.reset(); }

}  // namespace

int main(int argc, char **argv) {
    plan = job_parse(argc, argv, "memcpy|non-temporal|prefetching");
    copier_choose(plan);
    const store_client steps = {connect, prepare, put, get, release, forget, nullptr, disconnect};
    store_run(plan, &steps, setting("BENCH_STORE_PID"));
    return 0;
}
