// Hands one request's paged KV cache from a prefill process to a decode process.
//
// The two keep the request in different blocks of their pools. They share only a node's address and
// a key: no addresses or block ids pass through this program. `make demo` builds and runs it.

#define _POSIX_C_SOURCE 200809L

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <tensorwire.h>

// A layer is float16 [POOL_BLOCKS, 2 (K and V), TOKENS, HEADS, HEAD_SIZE].
enum { LAYERS = 32, POOL_BLOCKS = 32, TOKENS = 16, HEADS = 8, HEAD_SIZE = 128 };
enum { BLOCK_ELEMENTS = 2 * TOKENS * HEADS * HEAD_SIZE, REQUEST_BLOCKS = 12 };

static const int64_t PREFILL_BLOCKS[REQUEST_BLOCKS] = {4, 9, 2, 30, 31, 0, 17, 18, 19, 7, 25, 11};
static const int64_t DECODE_BLOCKS[REQUEST_BLOCKS] = {21, 3, 8, 9, 10, 28, 1, 15, 6, 31, 12, 20};
static const char *const KEY = "request-7/kv";
static const int64_t TEN_SECONDS_NS = 10000000000;

static void check(tw_status status) {
    if (status != TW_OK) {
        fprintf(stderr, "%s: %s\n", tw_status_name(status), tw_last_error());
        exit(1);
    }
}

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

// Stands in for the model: the value of one element of the request, never 0.
static uint16_t computed(int layer, int position, int element) {
    return (uint16_t)(((layer * REQUEST_BLOCKS + position) * 7919 + element) % 65535 + 1);
}

typedef struct {
    uint16_t *layers[LAYERS];
    tw_view view;  // [LAYERS, POOL_BLOCKS, ...]
} pool;

// Any memory would do. That of tw_tensor_empty is fastest, because a reader can map it.
static pool pool_new(tw_peer peer) {
    const tw_dtype float16 = {TW_DTYPE_FLOAT, 16, 1};
    const int64_t shape[] = {POOL_BLOCKS, 2, TOKENS, HEADS, HEAD_SIZE};
    pool kv;
    tw_view layers[LAYERS];
    for (int layer = 0; layer < LAYERS; layer++) {
        tw_tensor tensor;
        tw_dltensor description;
        check(tw_tensor_empty(float16, shape, 5, NULL, &tensor));
        check(tw_tensor_describe(tensor, &description));
        check(tw_tensor_view(tensor, &layers[layer]));
        check(tw_tensor_free(tensor));  // Views keep the memory alive.
        kv.layers[layer] = description.data;
        memset(kv.layers[layer], 0, sizeof(uint16_t) * POOL_BLOCKS * BLOCK_ELEMENTS);
    }
    check(tw_peer_register(peer, layers, LAYERS, &kv.view));
    check(tw_view_free_many(layers, LAYERS));
    return kv;
}

static void prefill(const char *address) {
    tw_peer peer;
    check(tw_peer_connect(address, NULL, &peer));
    pool kv = pool_new(peer);
    for (int layer = 0; layer < LAYERS; layer++)
        for (int position = 0; position < REQUEST_BLOCKS; position++) {
            uint16_t *block = kv.layers[layer] + PREFILL_BLOCKS[position] * BLOCK_ELEMENTS;
            for (int i = 0; i < BLOCK_ELEMENTS; i++) block[i] = computed(layer, position, i);
        }

    tw_view request;
    tw_op send;
    check(tw_view_blocks(kv.view, PREFILL_BLOCKS, REQUEST_BLOCKS, 1, &request));
    check(tw_peer_send(peer, &KEY, &request, 1, 0, TEN_SECONDS_NS, NULL, &send));
    printf("prefill: offered %d blocks of %d layers as \"%s\"\n", REQUEST_BLOCKS, LAYERS, KEY);
    check(tw_op_wait(send, TW_FOREVER));
    printf("prefill: the blocks were read, and can be reused\n");

    check(tw_op_free(send));
    check(tw_view_free(request));
    check(tw_view_free(kv.view));
    check(tw_peer_free(peer));
}

// Counts the elements that differ from the request in its blocks, or from 0 in all others.
static long count_wrong(const pool *kv) {
    long wrong = 0;
    for (int id = 0; id < POOL_BLOCKS; id++) {
        int position = REQUEST_BLOCKS - 1;
        while (position >= 0 && DECODE_BLOCKS[position] != id) position--;
        for (int layer = 0; layer < LAYERS; layer++) {
            const uint16_t *block = kv->layers[layer] + id * BLOCK_ELEMENTS;
            for (int i = 0; i < BLOCK_ELEMENTS; i++)
                wrong += block[i] != (position < 0 ? 0 : computed(layer, position, i));
        }
    }
    return wrong;
}

static void decode(const char *address) {
    tw_peer peer;
    check(tw_peer_connect(address, NULL, &peer));
    pool kv = pool_new(peer);

    tw_view request;
    tw_receipt receipt = {.struct_size = sizeof receipt};
    check(tw_view_blocks(kv.view, DECODE_BLOCKS, REQUEST_BLOCKS, 1, &request));
    double start_ms = now_ms();
    check(tw_peer_fetch(peer, &KEY, &request, 1, TW_NEWEST, TEN_SECONDS_NS, NULL, &receipt));
    printf("decode:  fetched %.0f MiB over %s, %.0f ms after asking\n",
           (double)receipt.bytes / (1 << 20),
           receipt.transports & 1 << TW_TRANSPORT_SHM ? "shm" : "tcp", now_ms() - start_ms);

    long wrong = count_wrong(&kv);
    if (wrong > 0) {
        fprintf(stderr, "decode:  %ld elements are wrong\n", wrong);
        exit(1);
    }
    printf("decode:  every element is right, and the other blocks are untouched\n");

    check(tw_view_free(request));
    check(tw_view_free(kv.view));
    check(tw_peer_free(peer));
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);

    // A deployment runs `tensorwire serve` instead. The node sees keys and shapes, never the data.
    tw_node node;
    const char *listening;
    char address[256];
    check(tw_node_start(NULL, &node));
    check(tw_node_address(node, &listening));
    snprintf(address, sizeof address, "%s", listening);
    printf("node:    listening on %s\n", address);

    pid_t child = fork();
    if (child < 0) {
        perror("fork");
        return 1;
    }
    if (child == 0) {
        decode(address);
        return 0;
    }
    prefill(address);

    int status;
    int decoded = waitpid(child, &status, 0) == child && status == 0;
    check(tw_node_free(node));
    return decoded ? 0 : 1;
}
