// tensorwire: move tensors between processes by name. SPDX-License-Identifier: Apache-2.0
//
// These rules hold for every function, unless its own comment says otherwise.
//
// Status    A call returns TW_OK, TW_PENDING (not ended yet) or an error, which tw_last_error()
//           describes. Outputs come last, are named out_*, and are written only with TW_OK.
// Threads   Any thread may make any call, on any handle, at the same time as any other. The library
//           never calls back, prints, or installs a signal handler.
// Handles   A handle is a value; all zeros is null. You own each handle that a call gives you, and
//           end it with its tw_*_free, in any order. Freeing null does nothing. Any other use of a
//           null or freed handle is TW_INVALID_HANDLE, and of one inherited across fork, TW_CLOSED.
// Inputs    Strings are NUL-terminated UTF-8. Strings, arrays and structs are copied before the
//           call returns; only a tensor's elements are used in place. An array of 0 entries may be
//           NULL. Every other pointer must be valid for its type and count.
// Batches   keys[i] goes with views[i]. A key may repeat. Keys succeed or fail on their own.
// Blocking  tw_peer_x is tw_peer_x_async, then tw_op_wait: it returns the first failed key's
//           status. An error from tw_peer_x_async itself means that nothing was started.
// Times     Nanoseconds, never negative. 0 does not wait; TW_FOREVER has no limit.
// Structs   Where a struct starts with struct_size, zero the struct and set that field to its
//           sizeof, for outputs too. Structs grow only at the end. In options, zero means the
//           default, and NULL means all defaults. An output's fields that the library does not know
//           read as zero.

#ifndef TENSORWIRE_H
#define TENSORWIRE_H

// Generated from src/ffi by `make header`. Do not edit.

#include <stddef.h>
#include <stdint.h>

// As a time: no limit.
#define TW_FOREVER INT64_MAX

// As the version to read: each key's newest complete one.
#define TW_NEWEST UINT64_MAX

// As the version to withdraw or delete: all of them.
#define TW_ALL_VERSIONS UINT64_MAX

// As a key's version in a result: it has none.
#define TW_NO_VERSION UINT64_MAX

// From `tw_last_error_index`: no single entry is known to be at fault.
#define TW_NO_INDEX -1

// Bytes in a key, which has at least one.
#define TW_KEY_BYTES_MAX 4096

// Bytes of an offer's `meta`.
#define TW_META_BYTES_MAX 1024

// Keys in a batch.
#define TW_BATCH_KEYS_MAX (1 << 20)

// Block ids in a view.
#define TW_BLOCKS_MAX (1 << 24)

// Dimensions of a view.
#define TW_DIMS_MAX 16

// The largest version.
#define TW_VERSION_MAX INT64_MAX

// Copies of one put.
#define TW_COPIES_MAX 16

// As the size of a node's store: none, so that put is `TW_UNSUPPORTED`.
#define TW_NO_STORE UINT64_MAX

// As a stream: there is no work to wait for.
#define TW_NO_STREAM UINT64_MAX

// Values of `tw_dtype.code`. DLPack's other codes work too; see `tw_dtype_from_name`.
#define TW_DTYPE_INT 0

#define TW_DTYPE_UINT 1

#define TW_DTYPE_FLOAT 2

#define TW_DTYPE_BFLOAT 4

#define TW_DTYPE_COMPLEX 5

#define TW_DTYPE_BOOL 6

// Room for any dtype's name and its NUL.
#define TW_DTYPE_NAME_BYTES 64

// The `tw_device.device_type` of host memory.
#define TW_DEVICE_CPU 1

// The device type of an NVIDIA GPU.
#define TW_DEVICE_CUDA 2

// The device type of an Ascend NPU: DLPack's `kDLExtDev`, as torch_npu has it.
#define TW_DEVICE_NPU 12

// In `tw_dlmanaged_versioned.flags`: the memory must not be written.
#define TW_DLPACK_READ_ONLY 1

// In `tw_dlmanaged_versioned.flags`: the memory is a copy that the producer made for this export.
#define TW_DLPACK_IS_COPIED 2

// As the length of a raw view: up to the end.
#define TW_TO_END UINT64_MAX

// As the source offset of a raw view: the whole offer, whose size must equal the view's.
#define TW_WHOLE_SOURCE UINT64_MAX

// Ranks in a group.
#define TW_RANKS_MAX 1024

// Log records that can wait. Further ones are dropped and counted.
#define TW_LOG_RECORDS_MAX 4096

// The outcome of a call or of one key: `TW_OK`, `TW_PENDING` or an error. Later releases add
// codes.
typedef int32_t tw_status;

// Options of `tw_node_start`.
typedef struct tw_node_options {
    size_t struct_size;
    // HOST:PORT to bind. Default: "127.0.0.1:0", a free port on loopback.
    const char *listen;
    // The address that clients dial, where that is not the bound one.
    const char *advertise;
    // The shared secret. Default: TENSORWIRE_TOKEN, TENSORWIRE_TOKEN_FILE, else a per-user file.
    const char *token;
    // How long a silent peer's keys stay listed. Default: 10 s. Only a leader takes one.
    int64_t lease_ns;
    // The size of the store, which takes memory only as it fills, or `TW_NO_STORE`. Default: 1 GiB.
    uint64_t store_bytes;
    // A folder on a disk to which the store moves cold values. Set both or neither.
    const char *spill_dir;
    // How much may lie there.
    uint64_t spill_bytes;
    // HOST:PORT of any node of a cluster to join, or several with commas. Default: this node leads.
    const char *join;
    // For selectors to match, as in "gpu=A100,zone=a". Keys under "tensorwire/" are built in.
    const char *labels;
    // For reservations to take, as in "cpu=4,fpga=0.5". cpu, gpu and npu default to what is found.
    const char *resources;
    // The RDMA ports of its store, as in `tw_peer_options`.
    const char *nics;
} tw_node_options;

// A node embedded in this process.
typedef struct tw_node {
    uint64_t id;
} tw_node;

// Options of `tw_peer_connect`. A zero field falls back on its environment variable, such as
// TENSORWIRE_TRANSPORTS or TENSORWIRE_STALL_TIMEOUT, and then on the default.
typedef struct tw_peer_options {
    size_t struct_size;
    // The shared secret, as in `tw_node_options`.
    const char *token;
    // The transports that it may use, such as "shm,tcp". Default: all that work here.
    const char *transports;
    // "cuda:N" or "npu:N" is opened and prepared at once. Default: "cpu". Any peer moves any memory.
    const char *device;
    // HOST:PORT to bind for other peers. Default: a free port on the interface to the node.
    const char *listen;
    // The address that other peers dial, where that is not the bound one.
    const char *advertise;
    // How long another peer may stay silent before it counts as lost. Default: 10 s.
    int64_t stall_timeout_ns;
    // The RDMA ports that it may use, such as "mlx5_0,mlx5_1:2/gid=3". Default: all.
    const char *nics;
} tw_peer_options;

// A client connected to a node.
typedef struct tw_peer {
    uint64_t id;
} tw_peer;

// A peer's present state.
typedef struct tw_stats {
    size_t struct_size;
    // Offers that stand.
    uint64_t offers;
    // Ops that run.
    uint64_t ops;
    // Links to other peers.
    uint64_t links;
    // Bit `1 << t` is set for each `tw_transport` t that the peer may use.
    uint64_t transports;
    // The RDMA ports that it may use.
    uint64_t nics;
} tw_stats;

// One of `TW_TRANSPORT_*`. They count up from 0, and later releases add more.
typedef uint32_t tw_transport;

// What a peer has moved over one transport. The last four fields add up to `received_bytes`.
typedef struct tw_transport_stats {
    size_t struct_size;
    uint64_t sent_bytes;
    uint64_t received_bytes;
    // Small payloads, carried in the owner's reply.
    uint64_t inline_bytes;
    // Copied from a mapping of the owner's memory.
    uint64_t mapped_bytes;
    // Read with `process_vm_readv`.
    uint64_t readv_bytes;
    // Through the ring on shm, the sockets on tcp, or the NICs on rdma.
    uint64_t streamed_bytes;
} tw_transport_stats;

// What a peer has done on one RDMA port.
typedef struct tw_nic_stats {
    size_t struct_size;
    // It lasts until this thread's next `tw_peer_nic_stats`.
    const char *name;
    // Read from owners.
    uint64_t read_bytes;
    // The part of that which either side copied through a buffer.
    uint64_t packed_bytes;
    // RDMA READ work requests for those bytes.
    uint64_t requests;
    // The chains in which they were posted.
    uint64_t doorbells;
    // Ranges of memory that it has registered.
    uint64_t registrations;
    // Times that a rail through it failed, or could not be opened.
    uint64_t failures;
} tw_nic_stats;

// Where memory lives, laid out as `DLDevice`: host memory is `{TW_DEVICE_CPU, 0}`.
typedef struct tw_device {
    int32_t device_type;
    int32_t device_id;
} tw_device;

// Memory with a dtype and a logical shape. A view never changes and belongs to no peer.
typedef struct tw_view {
    uint64_t id;
} tw_view;

// An element type, laid out as `DLDataType`: float16 is `{TW_DTYPE_FLOAT, 16, 1}`. An element is a
// whole number of bytes.
typedef struct tw_dtype {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} tw_dtype;

// Options of `tw_tensor_empty`.
typedef struct tw_tensor_options {
    size_t struct_size;
    // "cpu", the default, "cuda:N" or "npu:N".
    const char *device;
} tw_tensor_options;

// Row-major memory that the library allocated, or a value or slot in the store.
typedef struct tw_tensor {
    uint64_t id;
} tw_tensor;

// A tensor's description, laid out as `DLTensor`. A pointer to a `DLTensor` or a `DLManagedTensor`
// may be cast to a pointer to this.
typedef struct tw_dltensor {
    void *data;
    struct tw_device device;
    int32_t ndim;
    struct tw_dtype dtype;
    const int64_t *shape;
    // In elements. NULL means row-major.
    const int64_t *strides;
    // From `data` to the first element.
    uint64_t byte_offset;
} tw_dltensor;

// Laid out as `DLManagedTensor`.
typedef struct tw_dlmanaged {
    struct tw_dltensor dl_tensor;
    void *manager_ctx;
    void (*deleter)(struct tw_dlmanaged *managed);
} tw_dlmanaged;

// Laid out as `DLManagedTensorVersioned`.
typedef struct tw_dlmanaged_versioned {
    uint32_t version_major;
    uint32_t version_minor;
    void *manager_ctx;
    void (*deleter)(struct tw_dlmanaged_versioned *managed);
    uint64_t flags;
    struct tw_dltensor dl_tensor;
} tw_dlmanaged_versioned;

// A queue of 64-bit tags with a file descriptor to wait on.
typedef struct tw_queue {
    uint64_t id;
} tw_queue;

// Options of `tw_view_from_*`.
//
// The memory under a view must stay valid while an offer or an op uses it. To be told when that is
// over, give the view a release tag. The tag arrives in `release_queue` once the view and all
// views made from it are freed, and no offer or op uses any of them. A call that fails releases no
// tag.
typedef struct tw_view_options {
    size_t struct_size;
    // Not 0: the views can be offered, but not fetched into.
    uint64_t read_only;
    // Where release tags arrive.
    struct tw_queue release_queue;
    // Not 0: one tag for all views of the call, released after the last of them.
    uint64_t release_tag;
    // Not NULL: a tag for each view of the call. A view whose entry is 0 gets `release_tag`.
    const uint64_t *release_tags;
    // For `tw_view_from_pointer` and `tw_view_from_spans`: "cpu", the default, "cuda:N" or "npu:N".
    const char *device;
} tw_view_options;

// What a view looks like to the other side.
typedef struct tw_view_info {
    size_t struct_size;
    struct tw_dtype dtype;
    // 1 if it can be fetched into.
    uint32_t writable;
    size_t ndim;
    // Lasts until the view is freed.
    const int64_t *shape;
    uint64_t len_bytes;
} tw_view_info;

// Options of publish and send.
typedef struct tw_offer_options {
    size_t struct_size;
    // Not 0: a promise that any other offer of this key and version holds equal bytes.
    uint64_t replica;
    // Up to `TW_META_BYTES_MAX` bytes that `tw_stat` returns.
    const void *meta;
    size_t meta_len_bytes;
    // Not 0: the directory does not hear of the offers. Only readers that name this peer as their
    // `source` find them, they need no leader, and `tw_peer_delete` does not reach them.
    uint64_t unlisted;
} tw_offer_options;

// One batch in flight, and then its results.
typedef struct tw_op {
    uint64_t id;
} tw_op;

// Options of fetch, get, skip and pin.
typedef struct tw_fetch_options {
    size_t struct_size;
    // How many peers fetch or skip a sent key; all of them must say the same. Default: 1.
    uint32_t readers;
    // Not 0: fetch and get offer each key as a replica once it has landed, until it is withdrawn.
    uint32_t relay;
    // Where get allocates: "cpu", the default, "cuda:N" or "npu:N".
    const char *device;
    // Not NULL: the `tw_peer_contact` of the one peer to ask, and to wait at, in place of the directory.
    const char *source;
} tw_fetch_options;

// The result of a whole op. Pointers in this and the next three structs last until the op is
// freed.
typedef struct tw_receipt {
    size_t struct_size;
    // `TW_OK`, or the status of the first failed key, or that of an op without keys.
    tw_status status;
    // Keys that failed.
    uint32_t failed_count;
    // Describes `status`; empty with `TW_OK`.
    const char *message;
    // Bytes moved.
    uint64_t bytes;
    // Bit `1 << t` is set for each `tw_transport` t that moved them.
    uint64_t transports;
    // Keys in the batch.
    size_t key_count;
    // Keys that a list found.
    size_t listed_count;
    // Nodes that `tw_peer_nodes` found, or slots that a reservation has.
    size_t node_count;
} tw_receipt;

// What put and commit do where any offer of the key and version overlaps the new value.
typedef uint32_t tw_if_exists;

// Options of put and commit.
typedef struct tw_put_options {
    size_t struct_size;
    tw_if_exists if_exists;
    // Not 0: the store may drop the values to make room, least recently used first.
    uint32_t evictable;
    // How long a value stays once it is stored. Default: until it is deleted.
    int64_t ttl_ns;
    // Up to `TW_META_BYTES_MAX` bytes that `tw_stat` returns.
    const void *meta;
    size_t meta_len_bytes;
    // Selectors, as in `tw_reserve_options`. With either, the batch goes to the store of a node that
    // matches, and is `TW_TIMEOUT` if none has joined within the wait. Default: the peer's own node.
    const char *require;
    const char *prefer;
    // On how many nodes each value is stored, up to `TW_COPIES_MAX`. With fewer nodes than that within
    // the wait, the keys are `TW_TIMEOUT`. Default: 1.
    uint64_t copies;
} tw_put_options;

// This process's rank in a group.
typedef struct tw_group {
    uint64_t id;
} tw_group;

// How a reduction combines elements. Integers wrap, and min and max pass NaN on.
typedef uint32_t tw_reduce;

// The result of one key.
typedef struct tw_key_receipt {
    size_t struct_size;
    const char *key;
    // Describes `status`; empty with `TW_OK`.
    const char *message;
    // The version that was read, stored or found, or `TW_NO_VERSION`.
    uint64_t version;
    tw_status status;
    // 1 if `tw_op_tensor` has a tensor for the key.
    uint32_t has_tensor;
} tw_key_receipt;

// What the directory knows of a key: of the named version, else the newest complete, else the
// newest.
typedef struct tw_stat {
    size_t struct_size;
    const char *key;
    // 0 for a missing key; the fields below are then zero too.
    uint8_t found;
    // 1 if the offers cover the whole tensor.
    uint8_t complete;
    // 1 if it was offered as raw bytes.
    uint8_t raw;
    // 1 if it was offered by `tw_peer_send`.
    uint8_t sent;
    struct tw_dtype dtype;
    size_t ndim;
    const int64_t *shape;
    uint64_t len_bytes;
    uint64_t version;
    // Offers of this version: shards and replicas.
    uint64_t sources;
    const void *meta;
    size_t meta_len_bytes;
    // The newest 64 complete versions, ascending.
    const uint64_t *versions;
    size_t version_count;
    // 1 if it lies in a store.
    uint64_t stored;
} tw_stat;

// One node.
typedef struct tw_node_info {
    size_t struct_size;
    uint64_t id;
    const char *address;
    const char *host;
    // 1 if it holds the directory.
    uint64_t leader;
    // Peers that have connected to it.
    uint64_t peers;
    // Keys in the whole cluster; 0 unless it leads.
    uint64_t keys;
    // The size of its store, and how much of that values and slots take.
    uint64_t store_bytes;
    uint64_t store_used_bytes;
    // The size of its spill file, and how much of that values take.
    uint64_t spill_bytes;
    uint64_t spill_used_bytes;
    // Values in its store, spilled ones included.
    uint64_t values;
    // For `tw_op_node_label` and `tw_op_node_resource`.
    size_t label_count;
    size_t resource_count;
} tw_node_info;

// Options of `tw_peer_reserve`. One of the three strings needs an entry.
//
// A selector has the syntax of Kubernetes: terms with commas between them, all of which must hold.
// They are `key=value`, `key!=value`, `key in (a,b)`, `key notin (a,b)`, `key`, `!key`, `key>1` and
// `key<1`. A value with other characters than letters, digits and `-_./:+@` goes in double quotes.
typedef struct tw_reserve_options {
    size_t struct_size;
    // A selector. Only nodes that match are considered.
    const char *require;
    // A selector. Among the nodes with room, those that match go first.
    const char *prefer;
    // What each slot holds of its node, as in "cpu=4,gpu=0.5".
    const char *resources;
    // Slots, which are granted together or not at all. Default: 1.
    uint64_t count;
} tw_reserve_options;

// Slots on nodes, or a request for them.
typedef struct tw_reservation {
    uint64_t id;
} tw_reservation;

// The ops that a peer had in flight at one moment.
typedef struct tw_op_list {
    uint64_t id;
} tw_op_list;

// An op that was in flight. Its pointers last until the list is freed.
typedef struct tw_op_info {
    size_t struct_size;
    // Such as "fetch", "recv" or "all_reduce".
    const char *verb;
    // How long it had run, to a few milliseconds.
    int64_t age_ns;
    // The first of its keys that had not ended, or NULL.
    const char *key;
    // How many of its keys had not ended.
    uint64_t keys_left;
    // The name of its group, or NULL.
    const char *group;
    // The tag of a group's send or recv, or -1.
    int64_t tag;
    // "node", "offer", "owner", "reader", "store", "placement", "rank", "turn" or "device".
    const char *waits_for;
    // The ids of the peers that it waited for, where they are known.
    const uint64_t *peers;
    size_t peer_count;
    // In a group, the rank of each of those peers; else NULL.
    const uint32_t *ranks;
} tw_op_info;

// One region of memory from which tensors are taken.
typedef struct tw_pool {
    uint64_t id;
} tw_pool;

// A place in a pool's wait queue.
typedef struct tw_request {
    uint64_t id;
} tw_request;

// The state of a pool.
typedef struct tw_pool_usage {
    size_t struct_size;
    uint64_t len_bytes;
    // What no tensor uses.
    uint64_t free_bytes;
    // The largest tensor that would fit.
    uint64_t largest_hole_bytes;
    // Requests that wait.
    uint64_t waiting;
} tw_pool_usage;

// One of `TW_LOG_*`. Each level includes those before it.
typedef uint32_t tw_log_level;

// One log record. Its strings last until this thread's next `tw_log_next`.
typedef struct tw_log_record {
    size_t struct_size;
    tw_log_level level;
    // Records dropped since the last `tw_log_next` that gave one.
    uint32_t dropped;
    // Since the Unix epoch.
    int64_t time_ns;
    // The module, such as "tensorwire::peer".
    const char *target;
    // The text, followed by its fields as name=value: one line, with control characters escaped.
    const char *message;
} tw_log_record;

// Success.
#define TW_OK 0

// Not an error: the op still runs, or the queue is empty. Nothing was cancelled.
#define TW_PENDING 1

// An argument is wrong.
#define TW_INVALID_ARGUMENT 2

// A handle is null, freed or of another type.
#define TW_INVALID_HANDLE 3

// No offer covered the key before the wait ran out.
#define TW_NOT_FOUND 4

// An offer of this key and version overlaps another.
#define TW_ALREADY_EXISTS 5

// The two sides differ in dtype, shape or number of readers.
#define TW_MISMATCH 6

// The offer was withdrawn or deleted.
#define TW_WITHDRAWN 7

// The other peer is dead or frozen.
#define TW_PEER_LOST 8

// A time to live ran out, and the op has ended.
#define TW_TIMEOUT 9

// The op was cancelled.
#define TW_CANCELLED 10

// There is not enough memory.
#define TW_OUT_OF_MEMORY 11

// No node answers.
#define TW_UNAVAILABLE 12

// The tokens differ.
#define TW_UNAUTHORIZED 13

// This library or machine cannot do what was asked.
#define TW_UNSUPPORTED 14

// One of the `TW_*_MAX` limits was passed.
#define TW_LIMIT_EXCEEDED 15

// A device reported an error.
#define TW_DEVICE_ERROR 16

// The operating system reported an error.
#define TW_IO_ERROR 17

// The peer is closed, or the handle was inherited across `fork`.
#define TW_CLOSED 18

// A bug in tensorwire.
#define TW_INTERNAL 19

// Host memory on one machine.
#define TW_TRANSPORT_SHM 0

// Host memory anywhere.
#define TW_TRANSPORT_TCP 1

// InfiniBand and RoCE.
#define TW_TRANSPORT_RDMA 2

// This and the following are names only: `tw_transport_probe` reports them as unsupported.
#define TW_TRANSPORT_CUDA_IPC 3

#define TW_TRANSPORT_NCCL 4

#define TW_TRANSPORT_HCCL 5

// Replace it atomically. Readers in flight finish on the old value, and a failure leaves it.
#define TW_IF_EXISTS_REPLACE 0

// Succeed and move nothing. The key's version in the results is `TW_NO_VERSION`.
#define TW_IF_EXISTS_KEEP 1

// Fail the key with `TW_ALREADY_EXISTS`.
#define TW_IF_EXISTS_ERROR 2

#define TW_REDUCE_SUM 0

#define TW_REDUCE_PRODUCT 1

#define TW_REDUCE_MIN 2

#define TW_REDUCE_MAX 3

// No records.
#define TW_LOG_OFF 0

// Faults.
#define TW_LOG_ERROR 1

// Fallbacks and lost peers.
#define TW_LOG_WARN 2

// Starts and ends of nodes and peers.
#define TW_LOG_INFO 3

// Links and transfers.
#define TW_LOG_DEBUG 4

// Everything.
#define TW_LOG_TRACE 5

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0". The string is static.
const char *tw_version(void);

// The name of a status, such as "TW_NOT_FOUND", or "unknown". The string is static.
const char *tw_status_name(tw_status status);

// Describes this thread's latest call that did not return `TW_OK`. Never NULL. The library owns
// the string, which lasts until this thread's next such call.
const char *tw_last_error(void);

// The position, in its array or batch, of the entry that `tw_last_error` is about. `TW_NO_INDEX`
// if there is none, or if a verb refused a whole batch: the message then names the key at fault.
int64_t tw_last_error_index(void);

// Starts a node on a thread of this process. Free it with `tw_node_free`.
tw_status tw_node_start(const struct tw_node_options *options, struct tw_node *out_node);

// The HOST:PORT to pass to `tw_peer_connect`. The string lasts until the node is freed.
tw_status tw_node_address(struct tw_node node, const char **out_address);

// The node's random id.
tw_status tw_node_id(struct tw_node node, uint64_t *out_id);

// Stops the node and waits for its thread. The handle stays valid; closing again does nothing.
tw_status tw_node_close(struct tw_node node);

// Closes the node and ends the handle.
tw_status tw_node_free(struct tw_node node);

// Connects to the node at `address`: HOST:PORT, or a comma-separated list. NULL means
// TENSORWIRE_ADDRESS, else "127.0.0.1:7470". Blocks until connected. Free it with `tw_peer_free`.
tw_status tw_peer_connect(const char *address,
                          const struct tw_peer_options *options,
                          struct tw_peer *out_peer);

// Text that tells another peer how to reach this one, for the `source` of `tw_fetch_options`. It
// holds no secret, and lasts until this thread's next `tw_peer_contact`.
tw_status tw_peer_contact(struct tw_peer peer, const char **out_contact);

// The peer's random id.
tw_status tw_peer_id(struct tw_peer peer, uint64_t *out_id);

// Reads the peer's present state.
tw_status tw_peer_stats(struct tw_peer peer, struct tw_stats *out_stats);

// Reads the counters of one transport. `TW_UNSUPPORTED` for one that the peer may not use.
tw_status tw_peer_transport_stats(struct tw_peer peer,
                                  tw_transport transport,
                                  struct tw_transport_stats *out_stats);

// Reads the counters of one RDMA port. `index` is below `tw_stats.nics`.
tw_status tw_peer_nic_stats(struct tw_peer peer, size_t index, struct tw_nic_stats *out_stats);

// Ends the peer's running ops with `TW_CLOSED`, revokes its offers and waits for its threads; it
// then touches none of your memory. The handle stays valid, and its verbs return `TW_CLOSED`.
// Closing again does nothing.
tw_status tw_peer_close(struct tw_peer peer);

// Closes the peer and ends the handle. Its ops keep their results until they are freed.
tw_status tw_peer_free(struct tw_peer peer);

// The transport's name, such as "shm", or NULL past the last one. The string is static.
const char *tw_transport_name(tw_transport transport);

// `TW_OK` if the transport works on this machine; else the error says why not and what to do.
// `*out_notes` tells what limits it, one note a line, and may be empty. The string lasts until
// this thread's next probe.
tw_status tw_transport_probe(tw_transport transport, const char **out_notes);

// Gives how many devices of a kind, "cuda" or "npu", this process sees. It loads their runtime, and
// is `TW_UNSUPPORTED` if that is missing or too old.
tw_status tw_device_count(const char *kind, uint32_t *out_count);

// Finds the device that an address belongs to. One that belongs to none counts as the host's.
tw_status tw_device_of(const void *address, struct tw_device *out_device);

// Gives the device of each of `count` views.
tw_status tw_view_devices(const struct tw_view *views, size_t count, struct tw_device *out_devices);

// New views of the same memory, which is read or written only after the work that is queued on
// `stream` now. It records one event and does not block. Free each with `tw_view_free`.
//
// `stream` is a `CUstream` or an `aclrtStream` of the views' device, 0 for the default stream, or
// `TW_NO_STREAM`. A verb treats any other view of device memory as if it were after stream 0. Host
// memory waits for no stream.
tw_status tw_view_after(const struct tw_view *views,
                        size_t count,
                        uint64_t stream,
                        struct tw_view *out_views);

// The dtype with one of PyTorch's names, such as "bfloat16" or "float8_e4m3fn".
tw_status tw_dtype_from_name(const char *name, struct tw_dtype *out_dtype);

// Writes the dtype's name and a NUL into `out_name`, which has room for `capacity` bytes.
// `TW_DTYPE_NAME_BYTES` is always enough.
tw_status tw_dtype_name(struct tw_dtype dtype, size_t capacity, char *out_name);

// Allocates a row-major tensor that readers on this machine map, which is the fastest path. It is
// 64-byte aligned and its contents are unspecified. Needs no peer. Free it with `tw_tensor_free`.
tw_status tw_tensor_empty(struct tw_dtype dtype,
                          const int64_t *shape,
                          size_t ndim,
                          const struct tw_tensor_options *options,
                          struct tw_tensor *out_tensor);

// Gives the tensor's address, dtype, shape and strides. The pointers last until it is freed.
tw_status tw_tensor_describe(struct tw_tensor tensor, struct tw_dltensor *out_dltensor);

// Gives 0 for a value that is pinned in the store, else 1.
tw_status tw_tensor_is_writable(struct tw_tensor tensor, uint8_t *out_writable);

// A writable twin of a pinned value, which keeps it pinned. A write to the twin changes neither the
// stored value nor any other tensor, and above 64 KiB only the pages that are written are copied.
// Any other tensor is `TW_INVALID_ARGUMENT`. Free the twin with `tw_tensor_free`.
tw_status tw_tensor_copy_on_write(struct tw_tensor tensor, struct tw_tensor *out_tensor);

// A view of the whole tensor, writable if that is, which keeps the memory alive. Free it with
// `tw_view_free`.
tw_status tw_tensor_view(struct tw_tensor tensor, struct tw_view *out_view);

// Shares the tensor as a `DLManagedTensor`, which keeps the memory alive until you call its
// `deleter`: once, from any thread, also while the process exits or in a forked child. A
// read-only tensor is `TW_UNSUPPORTED`, because this struct cannot say so.
tw_status tw_tensor_export(struct tw_tensor tensor, struct tw_dlmanaged **out_managed);

// As `tw_tensor_export`, for a `DLManagedTensorVersioned`. A pinned value has the flag
// `TW_DLPACK_READ_ONLY`. PyTorch ignores that, so what is exported is its `tw_tensor_copy_on_write`.
tw_status tw_tensor_export_versioned(struct tw_tensor tensor,
                                     struct tw_dlmanaged_versioned **out_managed);

// Ends the handle. The memory goes, or returns to its pool or store, once no
// view, offer, op or export uses it.
tw_status tw_tensor_free(struct tw_tensor tensor);

// A view of memory whose first element is at `data`. `strides_bytes` has `ndim` entries,
// which may be zero or negative; NULL means row-major. No element is copied: see `tw_view_options`
// for how long the memory must live. An address that is not of the options' device is
// `TW_INVALID_ARGUMENT`. Free the view with `tw_view_free`.
tw_status tw_view_from_pointer(void *data,
                               struct tw_dtype dtype,
                               const int64_t *shape,
                               const int64_t *strides_bytes,
                               size_t ndim,
                               const struct tw_view_options *options,
                               struct tw_view *out_view);

// One raw view of `count` spans of memory in turn: `sizes_bytes[i]` bytes at `addresses[i]`.
// Otherwise as `tw_view_from_pointer`.
tw_status tw_view_from_spans(void *const *addresses,
                             const uint64_t *sizes_bytes,
                             size_t count,
                             const struct tw_view_options *options,
                             struct tw_view *out_view);

// As `tw_view_from_pointer`, from DLPack's description. That also names the device.
tw_status tw_view_from_dltensor(const struct tw_dltensor *tensor,
                                const struct tw_view_options *options,
                                struct tw_view *out_view);

// `tw_view_from_dltensor` for `count` tensors at once. It makes all the views or none;
// `tw_last_error_index` tells which tensor was refused.
tw_status tw_view_from_dltensors(const struct tw_dltensor *const *tensors,
                                 size_t count,
                                 const struct tw_view_options *options,
                                 struct tw_view *out_views);

// As `tw_view_from_dltensors`; a tensor flagged `TW_DLPACK_READ_ONLY` gives a read-only view. So does
// one flagged `TW_DLPACK_IS_COPIED`, since a fetch into it would not reach the original. The tensors
// stay yours: their deleters are never called.
tw_status tw_view_from_versioned(const struct tw_dlmanaged_versioned *const *tensors,
                                 size_t count,
                                 const struct tw_view_options *options,
                                 struct tw_view *out_views);

// `TW_INVALID_ARGUMENT` if a write to one of these host addresses would fault; `tw_last_error_index`
// tells which. NULL is skipped. It is for bindings whose framework calls all memory writable, as
// PyTorch does a read-only file. It changes no byte, and costs a system call for each page.
tw_status tw_check_writable(void *const *addresses,
                            size_t count);

// Joins layers of one dtype and shape into a view of shape `[count, ...]`.
//
// This and the six functions after it give a new view, to be freed with `tw_view_free`. It does
// not depend on the handles that it was made from.
tw_status tw_view_stack(const struct tw_view *layers, size_t count, struct tw_view *out_view);

// `tw_view_stack`, prepared for the peer's transports. Do it once for a paged cache; each
// `tw_view_blocks` of the result then costs only its ids.
tw_status tw_peer_register(struct tw_peer peer,
                           const struct tw_view *layers,
                           size_t count,
                           struct tw_view *out_view);

// A raw view of the bytes of each part in turn. The parts may differ in size, dtype and strides.
tw_status tw_view_concat(const struct tw_view *parts, size_t count, struct tw_view *out_view);

// Entry `index` of the leading dimension, which is dropped.
tw_status tw_view_layer(struct tw_view view, uint64_t index, struct tw_view *out_view);

// The entries `ids` of dimension `axis`, in that order; the dimension's size becomes `count`. In a
// stacked or registered view the layers are axis 0, so a layer's own axis 0 is axis 1.
tw_status tw_view_blocks(struct tw_view view,
                         const int64_t *ids,
                         size_t count,
                         size_t axis,
                         struct tw_view *out_view);

// Places the view at `origin` inside a tensor of shape `of`. Both have `ndim` entries.
tw_status tw_view_shard(struct tw_view view,
                        const int64_t *origin,
                        const int64_t *of,
                        size_t ndim,
                        struct tw_view *out_view);

// `len_bytes` (or `TW_TO_END`) of the view's elements in row-major order, from `offset_bytes` on.
// It matches any dtype and shape. A fetch into it reads the offer from `source_offset_bytes` on;
// pass `TW_WHOLE_SOURCE` for the whole offer, and in a view that you will offer.
tw_status tw_view_raw(struct tw_view view,
                      uint64_t offset_bytes,
                      uint64_t len_bytes,
                      uint64_t source_offset_bytes,
                      struct tw_view *out_view);

// Gives the view's dtype, shape and size.
tw_status tw_view_describe(struct tw_view view, struct tw_view_info *out_info);

// Gives the view's place in the whole tensor, which is all of it unless the view is a shard. `ndim` is
// the view's, and the length of both arrays. `*out_raw` is 1 for raw bytes.
tw_status tw_view_place(struct tw_view view,
                        size_t ndim,
                        int64_t *out_origin,
                        int64_t *out_of,
                        uint32_t *out_raw);

// Copies the view's elements out, in row-major order. `out_bytes` must have the view's size and
// lie outside it. No fetch may be writing the memory meanwhile. Device memory waits for its stream.
tw_status tw_view_copy_to(struct tw_view view, size_t len_bytes, void *out_bytes);

// Fills a writable view from row-major `bytes`, which must have its size and lie outside it. No
// offer or op may be using the memory meanwhile.
tw_status tw_view_copy_from(struct tw_view view, const void *bytes, size_t len_bytes);

// Ends the handle. Offers, ops and other views that use the view are not affected, so it may be
// freed as soon as a verb has returned.
tw_status tw_view_free(struct tw_view view);

// `tw_view_free` for `count` views. It frees all that it can, and reports the first that it
// cannot.
tw_status tw_view_free_many(const struct tw_view *views, size_t count);

// Offers the views by reference, and blocks until readers can find them. Keep the memory valid
// and unchanged until the keys are withdrawn or the peer is closed.
tw_status tw_peer_publish(struct tw_peer peer,
                          const char *const *keys,
                          const struct tw_view *views,
                          size_t count,
                          uint64_t version,
                          const struct tw_offer_options *options);

// Starts `tw_peer_publish`. Free the op with `tw_op_free`.
tw_status tw_peer_publish_async(struct tw_peer peer,
                                const char *const *keys,
                                const struct tw_view *views,
                                size_t count,
                                uint64_t version,
                                const struct tw_offer_options *options,
                                struct tw_op *out_op);

// Offers the views for one hand-off, and never blocks. A key succeeds once its readers have
// fetched or skipped it, and is `TW_TIMEOUT` after `ttl_ns`. Keep its memory valid and unchanged
// until it has ended. Free the op with `tw_op_free`.
tw_status tw_peer_send(struct tw_peer peer,
                       const char *const *keys,
                       const struct tw_view *views,
                       size_t count,
                       uint64_t version,
                       int64_t ttl_ns,
                       const struct tw_offer_options *options,
                       struct tw_op *out_op);

// Ends this peer's offers of the keys, of one version or `TW_ALL_VERSIONS`. Blocks while readers
// in flight finish, for at most `grace_ns`, and then revokes. Afterwards the memory is yours
// again. A key that is not offered is no error.
tw_status tw_peer_withdraw(struct tw_peer peer,
                           const char *const *keys,
                           size_t count,
                           uint64_t version,
                           int64_t grace_ns);

// Starts `tw_peer_withdraw`; cancelling cuts the grace short. Free the op with `tw_op_free`.
tw_status tw_peer_withdraw_async(struct tw_peer peer,
                                 const char *const *keys,
                                 size_t count,
                                 uint64_t version,
                                 int64_t grace_ns,
                                 struct tw_op *out_op);

// Removes the keys from every source, of one version or `TW_ALL_VERSIONS`. Blocks until each
// source has confirmed or its lease has ended. A missing key is no error.
tw_status tw_peer_delete(struct tw_peer peer,
                         const char *const *keys,
                         size_t count,
                         uint64_t version);

// Starts `tw_peer_delete`. Free the op with `tw_op_free`.
tw_status tw_peer_delete_async(struct tw_peer peer,
                               const char *const *keys,
                               size_t count,
                               uint64_t version,
                               struct tw_op *out_op);

// Fills the views, waiting up to `wait_ns` for offers that cover them; a key that is still missing
// then is `TW_NOT_FOUND`. `version` may be `TW_NEWEST`. Blocks until every key has ended, and
// nothing writes the memory afterwards. Each byte of a key that fails is its old one, an offered
// one, or zero; `TW_NOT_FOUND` leaves them all as they were. No two views may share a byte.
// `out_receipt` may be NULL.
tw_status tw_peer_fetch(struct tw_peer peer,
                        const char *const *keys,
                        const struct tw_view *views,
                        size_t count,
                        uint64_t version,
                        int64_t wait_ns,
                        const struct tw_fetch_options *options,
                        struct tw_receipt *out_receipt);

// Fetches one key if that takes no message and no wait, and gives its version and size. That is so
// for a whole key of up to 64 KiB in host memory, published or put on the leader's machine by a peer
// that this one has read before. `TW_PENDING` says nothing about the key, and leaves the view
// as it was. It is for callers that must not block.
tw_status tw_peer_try_fetch(struct tw_peer peer,
                            const char *key,
                            struct tw_view view,
                            uint64_t version,
                            uint64_t *out_version,
                            uint64_t *out_len_bytes);

// Starts `tw_peer_fetch`. Keep a key's memory valid, and leave it alone, until that key has ended.
// Free the op with `tw_op_free`.
tw_status tw_peer_fetch_async(struct tw_peer peer,
                              const char *const *keys,
                              const struct tw_view *views,
                              size_t count,
                              uint64_t version,
                              int64_t wait_ns,
                              const struct tw_fetch_options *options,
                              struct tw_op *out_op);

// `tw_peer_fetch` into new tensors, one for each key; a raw offer comes as 1-D uint8. Free each
// with `tw_tensor_free`. If any key fails, none is returned.
tw_status tw_peer_get(struct tw_peer peer,
                      const char *const *keys,
                      size_t count,
                      uint64_t version,
                      int64_t wait_ns,
                      const struct tw_fetch_options *options,
                      struct tw_tensor *out_tensors);

// Starts `tw_peer_get`; `tw_op_tensor` gives the results. Free the op with `tw_op_free`.
tw_status tw_peer_get_async(struct tw_peer peer,
                            const char *const *keys,
                            size_t count,
                            uint64_t version,
                            int64_t wait_ns,
                            const struct tw_fetch_options *options,
                            struct tw_op *out_op);

// Counts as a reader of sent keys without reading them, also if they only arrive within `wait_ns`.
// Blocks until that is recorded, not for the whole wait. Harmless on a key already read.
tw_status tw_peer_skip(struct tw_peer peer,
                       const char *const *keys,
                       size_t count,
                       uint64_t version,
                       int64_t wait_ns,
                       const struct tw_fetch_options *options);

// Starts `tw_peer_skip`. Free the op with `tw_op_free`.
tw_status tw_peer_skip_async(struct tw_peer peer,
                             const char *const *keys,
                             size_t count,
                             uint64_t version,
                             int64_t wait_ns,
                             const struct tw_fetch_options *options,
                             struct tw_op *out_op);

// Copies the views into the node's store, where they outlive this peer. A full store evicts what
// it may and waits up to `wait_ns` for room; a key that has none then is `TW_OUT_OF_MEMORY`.
// Blocks until every key has ended, and nothing reads the memory afterwards. `out_receipt` may be
// NULL.
tw_status tw_peer_put(struct tw_peer peer,
                      const char *const *keys,
                      const struct tw_view *views,
                      size_t count,
                      uint64_t version,
                      int64_t wait_ns,
                      const struct tw_put_options *options,
                      struct tw_receipt *out_receipt);

// Starts `tw_peer_put`. Keep a key's memory valid and unchanged until that key has ended. A
// cancelled key may still be stored. Free the op with `tw_op_free`.
tw_status tw_peer_put_async(struct tw_peer peer,
                            const char *const *keys,
                            const struct tw_view *views,
                            size_t count,
                            uint64_t version,
                            int64_t wait_ns,
                            const struct tw_put_options *options,
                            struct tw_op *out_op);

// Reserves a slot in the store for each size, waiting for room as `tw_peer_put` does. Slots are
// 1-D uint8 tensors to fill in place and commit; a peer that cannot map the store gets ordinary
// ones. The keys only name errors. Free each with `tw_tensor_free`, which gives an uncommitted
// slot back. If any key fails, none is returned.
tw_status tw_peer_create(struct tw_peer peer,
                         const char *const *keys,
                         const uint64_t *sizes_bytes,
                         size_t count,
                         int64_t wait_ns,
                         struct tw_tensor *out_tensors);

// Starts `tw_peer_create`; `tw_op_tensor` gives the slots. Free the op with `tw_op_free`.
tw_status tw_peer_create_async(struct tw_peer peer,
                               const char *const *keys,
                               const uint64_t *sizes_bytes,
                               size_t count,
                               int64_t wait_ns,
                               struct tw_op *out_op);

// `tw_peer_put`, except that a row-major or raw view of exactly one uncommitted slot of this peer
// is stored in the slot's room, and above 64 KiB with no copy. A later write changes only the slot's
// tensor. Until that and its views are freed, the value is pinned.
tw_status tw_peer_commit(struct tw_peer peer,
                         const char *const *keys,
                         const struct tw_view *views,
                         size_t count,
                         uint64_t version,
                         int64_t wait_ns,
                         const struct tw_put_options *options,
                         struct tw_receipt *out_receipt);

// Starts `tw_peer_commit`. Free the op with `tw_op_free`.
tw_status tw_peer_commit_async(struct tw_peer peer,
                               const char *const *keys,
                               const struct tw_view *views,
                               size_t count,
                               uint64_t version,
                               int64_t wait_ns,
                               const struct tw_put_options *options,
                               struct tw_op *out_op);

// `tw_peer_get`, except that a whole value in this machine's store comes in place, read-only: to
// write it, use `tw_tensor_copy_on_write`. It stays valid and unchanged until the tensor, its views
// and its exports are freed, even if it is replaced or deleted, or the peer is closed.
tw_status tw_peer_pin(struct tw_peer peer,
                      const char *const *keys,
                      size_t count,
                      uint64_t version,
                      int64_t wait_ns,
                      const struct tw_fetch_options *options,
                      struct tw_tensor *out_tensors);

// Starts `tw_peer_pin`; `tw_op_tensor` gives the values. Free the op with `tw_op_free`.
tw_status tw_peer_pin_async(struct tw_peer peer,
                            const char *const *keys,
                            size_t count,
                            uint64_t version,
                            int64_t wait_ns,
                            const struct tw_fetch_options *options,
                            struct tw_op *out_op);

// Connects as `tw_peer_connect` does, and joins the other ranks of this process's job, waiting up to
// `wait_ns` for them. The rank and size come from `tensorwire run`, `torchrun`, an `mpirun`, Slurm, Flux,
// PALS or PMI. Without a launcher the group has one rank, and under an unknown one the call fails.
// Free the group with
// `tw_group_free`, and then the peer with `tw_peer_free`.
//
// If `address` is NULL and TENSORWIRE_ADDRESS is unset, a job on several machines is
// `TW_UNAVAILABLE`, and in a job on one machine a rank runs a node. Closing that rank's peer waits
// up to 10 s for the others to close theirs.
tw_status tw_group_from_env(const char *address,
                            int64_t wait_ns,
                            const struct tw_peer_options *options,
                            struct tw_peer *out_peer,
                            struct tw_group *out_group);

// Connects, and starts the join of `tw_group_from_env`. The group is usable once the op has
// succeeded. Free all three handles, whether it does or not.
tw_status tw_group_from_env_async(const char *address,
                                  int64_t wait_ns,
                                  const struct tw_peer_options *options,
                                  struct tw_peer *out_peer,
                                  struct tw_group *out_group,
                                  struct tw_op *out_op);

// Joins the group `name` as `rank` of `size`, and blocks until all ranks have. `TW_TIMEOUT` names
// those that are missing after `wait_ns`, a rank that is taken is `TW_ALREADY_EXISTS`, and sizes
// that differ are `TW_MISMATCH`. A peer may be in many groups. Free it with `tw_group_free`.
tw_status tw_peer_group(struct tw_peer peer,
                        const char *name,
                        uint32_t rank,
                        uint32_t size,
                        int64_t wait_ns,
                        struct tw_group *out_group);

// Starts `tw_peer_group`. The group is usable once the op has succeeded. Free both handles,
// whether it does or not.
tw_status tw_peer_group_async(struct tw_peer peer,
                              const char *name,
                              uint32_t rank,
                              uint32_t size,
                              int64_t wait_ns,
                              struct tw_group *out_group,
                              struct tw_op *out_op);

// The group's name. The string lasts until the group is freed.
tw_status tw_group_name(struct tw_group group, const char **out_name);

// This member's rank, from 0.
tw_status tw_group_rank(struct tw_group group, uint32_t *out_rank);

// The number of ranks.
tw_status tw_group_size(struct tw_group group, uint32_t *out_size);

// Leaves the group, and ends its running ops with `TW_CLOSED`. The handle stays valid, and so does
// the peer. Closing again does nothing.
tw_status tw_group_close(struct tw_group group);

// Closes the group and ends the handle.
tw_status tw_group_free(struct tw_group group);

// Sends the view to rank `dst`, which may be this one, and blocks until its memory is yours again.
// Up to 16 KiB of host memory that is at once; a larger send waits for its `tw_group_recv`. Messages
// between two ranks with one tag arrive in order. In every verb of a group, `out_receipt` may be
// NULL, and each `_async` twin gives an op without keys, to free with `tw_op_free`.
tw_status tw_group_send(struct tw_group group,
                        struct tw_view view,
                        uint32_t dst,
                        uint32_t tag,
                        struct tw_receipt *out_receipt);

// Starts `tw_group_send`.
tw_status tw_group_send_async(struct tw_group group,
                              struct tw_view view,
                              uint32_t dst,
                              uint32_t tag,
                              struct tw_op *out_op);

// Fills the view with the next message from rank `src` with this tag. The two sides must agree on
// the dtype and the number of elements, but not on the shape; a raw view matches any dtype.
tw_status tw_group_recv(struct tw_group group,
                        struct tw_view view,
                        uint32_t src,
                        uint32_t tag,
                        struct tw_receipt *out_receipt);

// Starts `tw_group_recv`.
tw_status tw_group_recv_async(struct tw_group group,
                              struct tw_view view,
                              uint32_t src,
                              uint32_t tag,
                              struct tw_op *out_op);

// Blocks until every rank has called it. This and the verbs below are collectives: all ranks post
// them in one order. Ranks that disagree all get `TW_MISMATCH`, and may go on. A collective that is
// cancelled or loses a rank fails on every rank, and so do all later ones of the group.
tw_status tw_group_barrier(struct tw_group group, struct tw_receipt *out_receipt);

// Starts `tw_group_barrier`.
tw_status tw_group_barrier_async(struct tw_group group, struct tw_op *out_op);

// Copies the view of rank `root` into those of all others.
tw_status tw_group_broadcast(struct tw_group group,
                             struct tw_view view,
                             uint32_t root,
                             struct tw_receipt *out_receipt);

// Starts `tw_group_broadcast`.
tw_status tw_group_broadcast_async(struct tw_group group,
                                   struct tw_view view,
                                   uint32_t root,
                                   struct tw_op *out_op);

// Replaces each element by its reduction over all ranks: integers, float16, bfloat16, float32 or
// float64. Every rank gets the same bits, in every run.
tw_status tw_group_all_reduce(struct tw_group group,
                              struct tw_view view,
                              tw_reduce reduce,
                              struct tw_receipt *out_receipt);

// Starts `tw_group_all_reduce`.
tw_status tw_group_all_reduce_async(struct tw_group group,
                                    struct tw_view view,
                                    tw_reduce reduce,
                                    struct tw_op *out_op);

// Fills `target` with the `source` of rank 0, of rank 1, and so on.
tw_status tw_group_all_gather(struct tw_group group,
                              struct tw_view target,
                              struct tw_view source,
                              struct tw_receipt *out_receipt);

// Starts `tw_group_all_gather`.
tw_status tw_group_all_gather_async(struct tw_group group,
                                    struct tw_view target,
                                    struct tw_view source,
                                    struct tw_op *out_op);

// Reduces `source` over all ranks, cuts the result into equal parts, and puts part r into the
// `target` of rank r.
tw_status tw_group_reduce_scatter(struct tw_group group,
                                  struct tw_view target,
                                  struct tw_view source,
                                  tw_reduce reduce,
                                  struct tw_receipt *out_receipt);

// Starts `tw_group_reduce_scatter`.
tw_status tw_group_reduce_scatter_async(struct tw_group group,
                                        struct tw_view target,
                                        struct tw_view source,
                                        tw_reduce reduce,
                                        struct tw_op *out_op);

// Sends part r of `source` to rank r, and fills part r of `target` from rank r. Splits have an entry
// for each rank, and count entries of dimension 0; NULL means equal parts.
tw_status tw_group_all_to_all(struct tw_group group,
                              struct tw_view target,
                              struct tw_view source,
                              const uint64_t *target_splits,
                              const uint64_t *source_splits,
                              struct tw_receipt *out_receipt);

// Starts `tw_group_all_to_all`.
tw_status tw_group_all_to_all_async(struct tw_group group,
                                    struct tw_view target,
                                    struct tw_view source,
                                    const uint64_t *target_splits,
                                    const uint64_t *source_splits,
                                    struct tw_op *out_op);

// Sets `out_found[i]` to 1 if `keys[i]` is offered completely at `version` (`TW_NEWEST`: at any),
// else to 0. Stored values that exist are not evicted for `hold_ns`. Blocks until the directory
// has answered.
tw_status tw_peer_exists(struct tw_peer peer,
                         const char *const *keys,
                         size_t count,
                         uint64_t version,
                         int64_t hold_ns,
                         uint8_t *out_found);

// Starts `tw_peer_exists`. A key exists if `tw_op_versions` gives other than `TW_NO_VERSION` for
// it. Free the op with `tw_op_free`.
tw_status tw_peer_exists_async(struct tw_peer peer,
                               const char *const *keys,
                               size_t count,
                               uint64_t version,
                               int64_t hold_ns,
                               struct tw_op *out_op);

// Describes the keys at `version`, or `TW_NEWEST`; a missing key is no error. Blocks, and gives an
// ended op that holds the answers: read them with `tw_op_stat`, then call `tw_op_free`.
tw_status tw_peer_stat(struct tw_peer peer,
                       const char *const *keys,
                       size_t count,
                       uint64_t version,
                       struct tw_op *out_op);

// Starts `tw_peer_stat`. Free the op with `tw_op_free`.
tw_status tw_peer_stat_async(struct tw_peer peer,
                             const char *const *keys,
                             size_t count,
                             uint64_t version,
                             struct tw_op *out_op);

// Describes the keys that start with `prefix`, sorted. Blocks, and gives an ended op that holds
// `tw_receipt.listed_count` answers: read them with `tw_op_stat`, then call `tw_op_free`.
tw_status tw_peer_list(struct tw_peer peer, const char *prefix, struct tw_op *out_op);

// Starts `tw_peer_list`. Free the op with `tw_op_free`.
tw_status tw_peer_list_async(struct tw_peer peer, const char *prefix, struct tw_op *out_op);

// Describes the nodes. Blocks, and gives an ended op that holds `tw_receipt.node_count` answers:
// read them with `tw_op_node`, then call `tw_op_free`.
tw_status tw_peer_nodes(struct tw_peer peer, struct tw_op *out_op);

// Starts `tw_peer_nodes`. Free the op with `tw_op_free`.
tw_status tw_peer_nodes_async(struct tw_peer peer, struct tw_op *out_op);

// Waits up to `timeout_ns` for the op to end. `TW_PENDING`: it still runs, and nothing is
// cancelled. Once it has ended, every wait returns its outcome: `TW_OK`, or the status of its
// first failed key, whose message and position are then in `tw_last_error` and
// `tw_last_error_index`.
tw_status tw_op_wait(struct tw_op op, int64_t timeout_ns);

// As `tw_op_wait`, for the keys at these positions of the batch only.
tw_status tw_op_wait_keys(struct tw_op op, const size_t *indices, size_t count, int64_t timeout_ns);

// Asks the op to end, and does not wait: its memory is in use until it has. Harmless on an ended
// op.
tw_status tw_op_cancel(struct tw_op op);

// Makes `tw_op_free` leave the op running. You still free the handle; `tw_op_notify` or a release
// tag can tell you when the op's memory is yours again.
tw_status tw_op_detach(struct tw_op op);

// Puts `tag` in the queue when the op ends, at once if it has. Each call adds one tag.
tw_status tw_op_notify(struct tw_op op, struct tw_queue queue, uint64_t tag);

// Ends the handle. Unless the op is detached, this cancels it and blocks until it has ended.
tw_status tw_op_free(struct tw_op op);

// Gives the result of an ended op, failed or not. `TW_PENDING` while it runs: like the functions
// after it, this never waits.
tw_status tw_op_receipt(struct tw_op op, struct tw_receipt *out_receipt);

// Gives every key's status, `TW_PENDING` for one that still runs. `count` is the batch's size.
tw_status tw_op_statuses(struct tw_op op, size_t count, tw_status *out_statuses);

// Gives every key's version, `TW_NO_VERSION` for one without. `count` is the batch's size.
tw_status tw_op_versions(struct tw_op op, size_t count, uint64_t *out_versions);

// Gives the result of the key at `index`, failed or not. `TW_PENDING` while that key runs.
tw_status tw_op_key(struct tw_op op, size_t index, struct tw_key_receipt *out_key);

// Gives the tensor of the key at `index` of a get, pin or create, or returns that key's status if
// it has none. Each call makes a new handle to the same memory, which outlives the op: free it
// with `tw_tensor_free`.
tw_status tw_op_tensor(struct tw_op op, size_t index, struct tw_tensor *out_tensor);

// Lets go of the op's own share of its tensors, as `tw_op_free` would, and keeps its other
// results. Pins and slots then last only as long as the handles from `tw_op_tensor`. `TW_PENDING`
// while the op runs.
tw_status tw_op_free_tensors(struct tw_op op);

// Gives answer `index` of a stat or a list. `TW_PENDING` while the op runs; for a key that failed,
// that key's status.
tw_status tw_op_stat(struct tw_op op, size_t index, struct tw_stat *out_stat);

// Gives answer `index` of `tw_peer_nodes`, or the node of a reservation's slot.
// `TW_PENDING` while the op runs.
tw_status tw_op_node(struct tw_op op, size_t index, struct tw_node_info *out_info);

// Holds resources on nodes that match, and blocks up to `wait_ns` for a release or a new node.
// The `TW_TIMEOUT` after that says why no node fits. The reservation ends with
// `tw_reservation_free`, or with the peer.
tw_status tw_peer_reserve(struct tw_peer peer,
                          int64_t wait_ns,
                          const struct tw_reserve_options *options,
                          struct tw_reservation *out_reservation);

// Starts `tw_peer_reserve`. The reservation is held once the op has succeeded, and `tw_op_node`
// then gives each slot's node. Free both; freeing either first cancels a request that still waits.
tw_status tw_peer_reserve_async(struct tw_peer peer,
                                int64_t wait_ns,
                                const struct tw_reserve_options *options,
                                struct tw_reservation *out_reservation,
                                struct tw_op *out_op);

// The id of a slot's node. `TW_PENDING` while the request waits; if it failed, its status.
tw_status tw_reservation_node_id(struct tw_reservation reservation, size_t slot, uint64_t *out_id);

// Gives an ended op that describes each slot's node, as `tw_peer_nodes` does, or fails as
// `tw_reservation_node_id` does. Free the op with `tw_op_free`.
tw_status tw_reservation_nodes(struct tw_reservation reservation, struct tw_op *out_op);

// Gives 1 if it has been granted and, as far as its peer has heard, has not ended; else 0.
tw_status tw_reservation_is_held(struct tw_reservation reservation, uint8_t *out_held);

// Asks the leader why no node fits, and writes that as a string, cut to `capacity` bytes with its
// NUL. The string is empty if the request no longer waits.
tw_status tw_reservation_why_pending(struct tw_reservation reservation,
                                     size_t capacity,
                                     char *out_text);

// Gives the slots back, or cancels the request, and blocks until the leader knows or is lost. The
// handle stays valid; releasing again does nothing.
tw_status tw_reservation_release(struct tw_reservation reservation);

// Ends the handle and releases the reservation, without waiting for the leader.
tw_status tw_reservation_free(struct tw_reservation reservation);

// Gives label `label`, below `tw_node_info.label_count`, of the node that `tw_op_node` gives for
// `index`. Labels are sorted by key. The strings last until the op is freed.
tw_status tw_op_node_label(struct tw_op op,
                           size_t index,
                           size_t label,
                           const char **out_key,
                           const char **out_value);

// The same for a resource, with its total and what reservations leave of it.
tw_status tw_op_node_resource(struct tw_op op,
                              size_t index,
                              size_t resource,
                              const char **out_name,
                              double *out_total,
                              double *out_free);

// Lists the ops in flight of the peer and its groups, oldest first. It asks no other process, and
// may be called while other threads wait in those ops. Read the `*out_count` entries with
// `tw_op_list_get`, then call `tw_op_list_free`.
tw_status tw_peer_ops(struct tw_peer peer, struct tw_op_list *out_list, size_t *out_count);

// Gives entry `index` of the list.
tw_status tw_op_list_get(struct tw_op_list list, size_t index, struct tw_op_info *out_info);

// Ends the handle. The ops that it lists go on.
tw_status tw_op_list_free(struct tw_op_list list);

// Makes an empty queue, for `tw_op_notify` or release tags. Needs no peer. Free it with
// `tw_queue_free`.
tw_status tw_queue_new(struct tw_queue *out_queue);

// A descriptor for `poll` or `epoll` that is readable exactly while tags wait. It lasts until the
// queue is freed. Never read, write or close it.
tw_status tw_queue_fd(struct tw_queue queue, int *out_fd);

// Takes from 1 to `capacity` tags, oldest first, waiting up to `timeout_ns` for the first.
// `TW_PENDING` if none came; `*out_count` is then 0. Each tag goes to one caller.
tw_status tw_queue_poll(struct tw_queue queue,
                        int64_t timeout_ns,
                        size_t capacity,
                        uint64_t *out_tags,
                        size_t *out_count);

// Adds a tag of your own, for example to wake a thread that polls.
tw_status tw_queue_push(struct tw_queue queue, uint64_t tag);

// Ends the handle; tags still due are lost. It does not wake a thread that polls: push a tag
// first.
tw_status tw_queue_free(struct tw_queue queue);

// Reads a size such as "4096", "512 MiB" or "1.5GB".
tw_status tw_parse_size(const char *text, uint64_t *out_len_bytes);

// Allocates a pool, of memory like `tw_tensor_empty`'s. It and its tensors take whole lines of 64
// bytes. Needs no peer. Free it with `tw_pool_free`.
tw_status tw_pool_new(uint64_t len_bytes, struct tw_pool *out_pool);

// `tw_pool_new` on a device: "cpu", "cuda:N" or "npu:N".
tw_status tw_pool_new_on(const char *device, uint64_t len_bytes, struct tw_pool *out_pool);

// Takes a tensor from the smallest hole that fits, and blocks up to `wait_ns` for others to be
// freed. Callers are served in order of arrival. `TW_OUT_OF_MEMORY` after the wait, or at once if
// the pool is too small. Free it with `tw_tensor_free`.
tw_status tw_pool_empty(struct tw_pool pool,
                        struct tw_dtype dtype,
                        const int64_t *shape,
                        size_t ndim,
                        int64_t wait_ns,
                        struct tw_tensor *out_tensor);

// Starts `tw_pool_empty`: joins the wait queue, and never blocks. Free the request with
// `tw_request_free`.
tw_status tw_pool_request(struct tw_pool pool,
                          struct tw_dtype dtype,
                          const int64_t *shape,
                          size_t ndim,
                          int64_t wait_ns,
                          struct tw_request *out_request);

// Gives the pool's present state.
tw_status tw_pool_stats(struct tw_pool pool, struct tw_pool_usage *out_usage);

// Ends the handle. The memory goes once no tensor or request uses it.
tw_status tw_pool_free(struct tw_pool pool);

// Waits up to `timeout_ns` for the request's tensor or error, which it gives once. `TW_PENDING`:
// it still waits, and keeps its place. Free the tensor with `tw_tensor_free`.
tw_status tw_request_wait(struct tw_request request,
                          int64_t timeout_ns,
                          struct tw_tensor *out_tensor);

// Ends the handle. Once no thread waits on it, the request leaves the queue, and gives back a
// tensor that was not collected.
tw_status tw_request_free(struct tw_request request);

// Collects this process's log records up to `level`; until then there are none. Call it again to
// change the level, and in a forked child to start afresh. `*out_fd` is readable exactly while
// records wait, and lasts as long as the process. Never read, write or close it.
tw_status tw_log_open(tw_log_level level, int *out_fd);

// Takes the oldest log record. `TW_PENDING` if none waits; it never blocks.
tw_status tw_log_next(struct tw_log_record *out_record);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENSORWIRE_H */
