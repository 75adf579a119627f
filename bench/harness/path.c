// Holds tensorwire's counters against the path that a row of the table claims.

#include <stdio.h>
#include <string.h>

#include "harness.h"

// What may count as inline, which is in the owner's reply: a key of this size, or on tcp a transfer of that.
#define INLINE_BYTES_MAX (64 << 10)
#define TCP_INLINE_BYTES_MAX (4 << 20)

const char *path_check(const workload *work, const char *mode, uint64_t inline_bytes,
                       uint64_t mapped_bytes, uint64_t readv_bytes, uint64_t streamed_bytes) {
    bool is_mapped = strcmp(mode, "mapped") == 0;
    bool is_tcp = strcmp(mode, "tcp") == 0;
    bool may_be_inline = work->len_bytes / work->key_count <= INLINE_BYTES_MAX ||
                         (is_tcp && work->len_bytes <= TCP_INLINE_BYTES_MAX);
    const struct {
        const char *name;
        uint64_t len_bytes;
        bool allowed;
    } paths[] = {
        {"inline", inline_bytes, may_be_inline},
        {"mapped", mapped_bytes, is_mapped},
        {"readv", readv_bytes, strcmp(mode, "ordinary") == 0},
        {is_tcp ? "sockets" : "ring", streamed_bytes, !is_mapped},
    };
    static char used[64];
    size_t len = 0;
    unsigned long long total_bytes = 0, wanted_bytes = work->len_bytes * work->transfer_count;
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
        if (paths[i].len_bytes == 0) continue;
        if (!paths[i].allowed)
            fail("%s: mode %s took the path \"%s\"", work->name, mode, paths[i].name);
        total_bytes += paths[i].len_bytes;
        len += (size_t)sprintf(used + len, "%s%s", len ? "+" : "", paths[i].name);
    }
    if (total_bytes != wanted_bytes)
        fail("%s: the stats count %llu bytes, not %llu", work->name, total_bytes, wanted_bytes);
    return used;
}
