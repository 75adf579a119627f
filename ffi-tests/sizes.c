// The sizes that users bring. Valgrind is too slow for these, so they have a program of their own.

#include "harness.h"

static void a_call_takes_100000_keys_and_keys_of_1100_bytes(void) {
    enum { MANY = 100000 };
    static char names[MANY][16], long_name[1101];
    static const char *keys[MANY];
    static uint8_t source[MANY], target[MANY];
    static tw_view sources[MANY], targets[MANY];
    fill(source, MANY, 1);
    for (int i = 0; i < MANY; i++) {
        snprintf(names[i], sizeof names[i], "key%d", i);
        keys[i] = names[i];
        sources[i] = view_of(&source[i], 1, NULL);
        targets[i] = view_of(&target[i], 1, NULL);
    }
    keys[7] = memset(long_name, 'k', 1100);
    cluster c = cluster_start(NULL);
    OK(tw_peer_publish(c.owner, keys, sources, MANY, 0, NULL));
    OK(tw_peer_fetch(c.reader, keys, targets, MANY, TW_NEWEST, 0, NULL, NULL));
    CHECK(is_filled(target, MANY, 1));
    OK(tw_peer_fetch(c.reader, NULL, NULL, 0, TW_NEWEST, TW_FOREVER, NULL, NULL));
    cluster_stop(c);
    OK(tw_view_free_many(sources, MANY));
    OK(tw_view_free_many(targets, MANY));
}

static void a_view_takes_a_million_blocks(void) {
    enum { MANY = 1000000 };
    static uint8_t source[MANY], target[MANY];
    static int64_t ids[MANY];
    const char *key = "blocks";
    fill(source, MANY, 3);
    for (int64_t i = 0; i < MANY; i++) ids[i] = i * 7 % MANY;
    tw_view views[4] = {view_of(source, MANY, NULL), view_of(target, MANY, NULL)};
    OK(tw_view_blocks(views[0], ids, MANY, 0, &views[2]));
    OK(tw_view_blocks(views[1], ids, MANY, 0, &views[3]));
    cluster c = cluster_start(NULL);
    OK(tw_peer_publish(c.owner, &key, &views[2], 1, 0, NULL));
    OK(tw_peer_fetch(c.reader, &key, &views[3], 1, TW_NEWEST, 0, NULL, NULL));
    CHECK(is_filled(target, MANY, 3));
    OK(tw_view_free_many(views, 4));
    cluster_stop(c);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(a_call_takes_100000_keys_and_keys_of_1100_bytes),
        CASE(a_view_takes_a_million_blocks),
    };
    return run_case(argc, argv, cases, COUNT(cases));
}
