// The workloads, the command line that chooses among them, and the data in the pools.

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "harness.h"

#define MIB ((size_t)1 << 20)
#define HUGE_PAGE_BYTES (2 * MIB)
// Odd, so that its multiples are all different.
#define WORD_STEP UINT64_C(0x9e3779b97f4a7c15)
#define OVERWRITE_BYTE 0xa5
// `weight` has a key for each so many bytes of the pool. A count that is a power of two leaves a
// hash table half empty, which is near its worst.
#define POOL_BYTES_PER_WEIGHED_KEY 1024
// A pool this small only shows that a worker works, for which a tenth of the transfers will do.
#define SMOKE_POOL_BYTES_MAX (32 * MIB)
#define USUAL_POOL_BYTES (256 * MIB)
#define SIZED_KINDS "piece|blocks|keys"
#define WORKLOAD_NAMES \
    "bulk|kv32|kv4|small|batch|keys32|weight|trip|a2a|allreduce|call|directory|peers|beside|idle"

// A size or count of 0 means as much as the pool holds.
static const struct {
    const char *name;
    size_t block_bytes, block_count;
    bool key_per_block;
    // Transfers for each repeat: a median of microseconds needs many. 0 for one in all.
    size_t multiplier;
    size_t rank_count;
    // The count is that of the usual pool, and grows and shrinks with the pool.
    bool scales;
} KINDS[] = {
    {"bulk", 0, 1, false, 1, 0, false},
    {"kv32", 32 << 10, 0, false, 1, 0, false},
    {"kv4", 4 << 10, 0, false, 1, 0, false},
    {"small", 4 << 10, 1, false, 250, 0, false},
    {"batch", 256, 10000, true, 1, 0, false},
    {"keys32", 32 << 10, 0, true, 1, 0, false},
    {"weight", 64, 0, true, 0, 0, false},
    {"trip", 4 << 10, 1, false, 2000, 2, false},
    {"a2a", MIB, 8, false, 5, 8, false},
    {"allreduce", 64 * MIB, 1, false, 2, 2, false},
    {"call", 256, 10000, true, 1, 0, true},
    {"directory", 64, 100000, true, 1, 0, true},
    {"peers", 4 << 10, 100, true, 1, 0, true},
    {"beside", 0, 1, false, 1000, 0, false},
    {"idle", 0, 1, false, 1, 0, false},
};

static uint64_t data_edition;

static const int64_t *shuffled_ids(size_t count, uint64_t seed) {
    int64_t *ids = allocate(count, sizeof *ids);
    for (size_t i = 0; i < count; i++) {
        seed = seed * UINT64_C(6364136223846793005) + 1;
        size_t other = (seed >> 32) % (i + 1);
        ids[i] = ids[other];
        ids[other] = (int64_t)i;
    }
    return ids;
}

static bool is_listed(const char *mode, const char *modes) {
    for (;; modes++) {
        size_t len = strcspn(modes, "|");
        if (len == strlen(mode) && strncmp(mode, modes, len) == 0) return true;
        modes += len;
        if (!*modes) return false;
    }
}

// A cell of the sweep, whose name gives its size: KIND:COUNTxBYTES.
static workload workload_sized(const char *name, size_t pool_bytes, size_t warmups, size_t repeats) {
    char kind[8], rest;
    size_t count, block_bytes;
    if (sscanf(name, "%7[a-z]:%zux%zu%c", kind, &count, &block_bytes, &rest) != 3 || !count ||
        !block_bytes || block_bytes % 8 || !is_listed(kind, SIZED_KINDS))
        fail("\"%s\" is not " SIZED_KINDS ":COUNTxBYTES, with a multiple of 8 bytes", name);
    if (block_bytes > pool_bytes / count) fail("%s needs a larger --pool-mib", name);
    return (workload){
        .name = name,
        .block_bytes = block_bytes,
        .block_count = count,
        .len_bytes = block_bytes * count,
        .key_count = strcmp(kind, "keys") == 0 ? count : 1,
        .source_ids = shuffled_ids(count, 1),
        .target_ids = shuffled_ids(count, 2),
        .warmup_count = warmups,
        .transfer_count = warmups + repeats,
    };
}

// If an earlier workload has warmed the pools and the links, only short transfers need a warm-up.
static workload workload_named(const char *name, size_t pool_bytes, size_t warmups, size_t repeats,
                               bool is_warm) {
    if (strchr(name, ':')) return workload_sized(name, pool_bytes, warmups, repeats);
    for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; i++) {
        if (strcmp(name, KINDS[i].name) != 0) continue;
        size_t block_bytes = KINDS[i].block_bytes ? KINDS[i].block_bytes : pool_bytes;
        size_t count = KINDS[i].block_count ? KINDS[i].block_count : pool_bytes / block_bytes;
        if (KINDS[i].scales) count = (count * pool_bytes + USUAL_POOL_BYTES - 1) / USUAL_POOL_BYTES;
        // So that small pools make a group's workloads small too.
        if (KINDS[i].rank_count && block_bytes * count > pool_bytes / 4) block_bytes = pool_bytes / 4 / count;
        bool weighs_keys = KINDS[i].multiplier == 0;
        if (weighs_keys) count = pool_bytes / POOL_BYTES_PER_WEIGHED_KEY;
        if (block_bytes * count > pool_bytes) fail("%s needs a larger --pool-mib", name);
        size_t multiplier = KINDS[i].multiplier;
        if (pool_bytes <= SMOKE_POOL_BYTES_MAX) multiplier = (multiplier + 9) / 10;
        if (is_warm && KINDS[i].multiplier == 1) warmups = 0;
        return (workload){
            .name = KINDS[i].name,
            .block_bytes = block_bytes,
            .block_count = count,
            .len_bytes = block_bytes * count,
            .key_count = KINDS[i].key_per_block ? count : 1,
            .source_ids = shuffled_ids(count, 1),
            .target_ids = shuffled_ids(count, 2),
            .warmup_count = warmups * multiplier,
            .transfer_count = weighs_keys ? 1 : (warmups + repeats) * multiplier,
            .weighs_keys = weighs_keys,
            .rank_count = KINDS[i].rank_count,
        };
    }
    fail("there is no workload \"%s\": use one of " WORKLOAD_NAMES, name);
}

static size_t number(const char *option, long least, long most) {
    char *end;
    long value = strtol(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > most)
        fail("%s is \"%s\", not a number from %ld to %ld", option, optarg, least, most);
    return (size_t)value;
}

static void usage(const char *program, const char *modes) {
    fail("usage: %s%s%s [--threads 1] [--pool-mib 256] [--warmups 1] [--repeats 5] "
         "[--warm-once] [--idle-ms 4000] " WORKLOAD_NAMES "...",
         program, *modes ? " --mode " : "", modes);
}

const job *job_parse(int argc, char **argv, const char *modes) {
    static const struct option OPTIONS[] = {
        {"mode", required_argument, NULL, 'm'},     {"threads", required_argument, NULL, 't'},
        {"pool-mib", required_argument, NULL, 'p'}, {"warmups", required_argument, NULL, 'w'},
        {"repeats", required_argument, NULL, 'r'},  {"idle-ms", required_argument, NULL, 'i'},
        {"warm-once", no_argument, NULL, 'o'},      {NULL, 0, NULL, 0},
    };
    static job parsed = {.mode = "", .threads = 1, .pool_bytes = USUAL_POOL_BYTES, .idle_ms = 4000};
    size_t warmups = 1, repeats = 5;
    bool warms_once = false;
    for (int option; (option = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;) {
        switch (option) {
        case 'm': parsed.mode = optarg; break;
        case 't': parsed.threads = number("--threads", 1, THREADS_MAX); break;
        case 'p': parsed.pool_bytes = number("--pool-mib", 1, 16383) * MIB; break;
        case 'w': warmups = number("--warmups", 0, 1000); break;
        case 'r': repeats = number("--repeats", 1, 10000); break;
        case 'i': parsed.idle_ms = number("--idle-ms", 1, 100000); break;
        case 'o': warms_once = true; break;
        default: usage(argv[0], modes);
        }
    }
    if (optind == argc || argc - optind > WORKLOADS_MAX || !is_listed(parsed.mode, modes))
        usage(argv[0], modes);
    for (int i = optind; i < argc; i++)
        parsed.workloads[parsed.workload_count++] =
            workload_named(argv[i], parsed.pool_bytes, warmups, repeats, warms_once && i > optind);
    // The keys of `call` need no larger pool, and two tenfold pools take seconds to touch.
    if (parsed.workload_count == 1 && strcmp(argv[optind], "call") == 0)
        parsed.pool_bytes = parsed.workloads[0].len_bytes;
    return &parsed;
}

const workload *only_workload(const job *plan, const char *name) {
    if (plan->workload_count != 1 || strcmp(plan->workloads[0].name, name) != 0)
        fail("this worker runs only the workload %s", name);
    return &plan->workloads[0];
}

uint8_t *pool_new(size_t len_bytes) {
    uint8_t *pool = mmap(NULL, len_bytes + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pool != MAP_FAILED, "mmap");
    pool += -(uintptr_t)pool % HUGE_PAGE_BYTES;
    // A kernel without huge pages refuses, and is then measured as it is.
    (void)madvise(pool, len_bytes, MADV_HUGEPAGE);
    for (size_t at = 0; at < len_bytes; at += 4096) pool[at] = OVERWRITE_BYTE;
    return pool;
}

const char *const *keys_new(size_t serial, size_t count) {
    const char **keys = allocate(count, sizeof *keys + KEY_BYTES_WITH_END);
    char *name = (char *)(keys + count);
    for (size_t i = 0; i < count; i++, name += KEY_BYTES_WITH_END) {
        snprintf(name, KEY_BYTES_WITH_END, "%031zu-%032zu", serial, i);
        keys[i] = name;
    }
    return keys;
}

void data_choose(uint64_t edition) { data_edition = edition; }

static uint64_t word_at(size_t offset_bytes) {
    return (offset_bytes / 8 + 1) * WORD_STEP + data_edition;
}

uint8_t *pool_fill(uint8_t *pool, size_t len_bytes) {
    uint64_t *words = (uint64_t *)pool, word = word_at(0);
    for (size_t i = 0; i < len_bytes / 8; i++, word += WORD_STEP) words[i] = word;
    return pool;
}

size_t pool_runs(const workload *work, uint8_t *pool, const int64_t *ids, size_t from, size_t to,
                 struct iovec *out_runs) {
    size_t block = from / work->block_bytes, skipped = from % work->block_bytes, count = 0;
    for (; from < to && count < RUNS_MAX; block++, skipped = 0) {
        size_t len = work->block_bytes - skipped;
        if (len > to - from) len = to - from;
        out_runs[count++] = (struct iovec){pool + ids[block] * work->block_bytes + skipped, len};
        from += len;
    }
    return count;
}

void target_overwrite(const workload *work, uint8_t *target) {
    memset(target, OVERWRITE_BYTE, work->len_bytes);
}

void target_check(const workload *work, const uint8_t *target) {
    size_t block_bytes = work->block_bytes;
    for (size_t block = 0; block < work->block_count; block++) {
        int64_t source_id = work->source_ids[block], target_id = work->target_ids[block];
        const uint64_t *words = (const uint64_t *)(target + target_id * block_bytes);
        uint64_t word = word_at(source_id * block_bytes), wrong_bits = 0;
        for (size_t i = 0; i < block_bytes / 8; i++, word += WORD_STEP)
            wrong_bits |= words[i] ^ word;
        if (wrong_bits)
            fail("%s: wrong bytes in block %lld, which should equal the owner's block %lld",
                 work->name, (long long)target_id, (long long)source_id);
    }
}
