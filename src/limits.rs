//! The limits that callers can meet. Passing one is [`LimitExceeded`](crate::ErrorKind).

use std::time::Duration;

use crate::error::{Result, ensure};

/// Bytes of UTF-8 in a key.
pub const KEY_BYTES_MAX: usize = 4096;
/// Bytes of `meta` on an offer.
pub const META_BYTES_MAX: usize = 1024;
/// Keys in one call.
pub const BATCH_KEYS_MAX: usize = 1 << 20;
/// Block ids, or layers, in one view.
pub const BLOCKS_MAX: usize = 1 << 24;
/// Dimensions of a view.
pub const DIMS_MAX: usize = 16;
/// Bytes in one control message. Batches are split to fit, and tensors do not travel in these.
pub const FRAME_BYTES_MAX: usize = 32 << 20;
/// Ranks of one group.
pub const RANKS_MAX: u32 = 1024;
/// Groups of one peer.
pub const GROUPS_MAX: usize = 1024;
/// Running ops of one peer, and of one group.
pub const OPS_MAX: usize = 1 << 17;
/// Readers of one `send`.
pub const READERS_MAX: u32 = 1 << 16;
/// Shards and replicas of one version of one key.
pub const SOURCES_MAX: usize = 4096;
/// Keys that one peer may wait for, skips that it may have pending, and keys of its deletes, holds and
/// skips that owners have not confirmed, each.
pub const WAITERS_MAX: usize = 2 * BATCH_KEYS_MAX;
/// Values and slots in one store, and offers of one peer.
pub const VALUES_MAX: usize = 1 << 26;
/// Copies of one `put`.
pub const COPIES_MAX: u32 = 16;
/// Nodes of one cluster.
pub const NODES_MAX: usize = 2048;
/// Labels of one node, with those that are built in.
pub const LABELS_MAX: usize = 128;
/// Bytes in all their keys and values.
pub const LABELS_BYTES_MAX: usize = 8192;
/// Resources of one node or slot.
pub const RESOURCES_MAX: usize = 32;
/// Bytes in the name of one.
pub const RESOURCE_NAME_BYTES_MAX: usize = 64;
/// Bytes in the text of a selector.
pub const SELECTOR_BYTES_MAX: usize = 1 << 16;
/// Slots of one reservation.
pub const SLOTS_MAX: u32 = 1 << 14;
/// Reservations of one cluster, held or waiting.
pub const RESERVATIONS_MAX: usize = 1 << 16;
/// RDMA ports of one peer. It leaves further ones unused.
pub const NICS_MAX: usize = 16;
/// The largest version. A larger one is an invalid argument.
pub const VERSION_MAX: u64 = i64::MAX as u64;
/// Ops, and groups, that one peer describes to a survey. It counts the other ops.
pub const SURVEY_OPS_MAX: usize = 64;
/// Awaited peers that it names for each of those ops.
pub const SURVEY_PEERS_MAX: usize = 32;
/// Bytes that it gives of a key or a group's name.
pub const SURVEY_KEY_BYTES_MAX: usize = 256;

/// Slots of pinned memory that a process has for each device and direction. Transfers wait for one.
pub(crate) const STAGING_SLOTS: usize = 16;
pub(crate) const STAGING_SLOT_BYTES: u64 = 2 << 20;
/// Bytes in one step of `nccl` or `hccl`, and so in a device's staging buffer for them.
pub(crate) const DEVICE_STEP_BYTES: u64 = 16 << 20;
/// Communicators of pairs that a device keeps.
pub(crate) const COMMUNICATORS_DEFAULT: usize = 16;
/// Bytes that every transport carries in a message, and that `try_fetch` takes.
pub(crate) const SMALL_BYTES_MAX: u64 = 64 << 10;
/// Keys or pieces in one message, which bounds a turn of the node or of an owner.
pub(crate) const MESSAGE_ITEMS_MAX: usize = 1024;
/// Failed sources that a key of a fetch remembers. The directory has long dropped older ones.
pub(crate) const AVOIDED_MAX: usize = 256;
/// Skips on record, and relays in flight, of all peers together.
pub(crate) const RECORDS_MAX: usize = 4 * WAITERS_MAX;

const _: () = assert!(MESSAGE_ITEMS_MAX * (KEY_BYTES_MAX + META_BYTES_MAX) * 2 < FRAME_BYTES_MAX);
// A listed node has its resources twice: in total, and free.
const _: () = assert!(
    NODES_MAX * (LABELS_BYTES_MAX + 2 * RESOURCES_MAX * (RESOURCE_NAME_BYTES_MAX + 11) + 2048)
        < FRAME_BYTES_MAX
);
/// Sends that a peer remembers having read, and skips that it keeps until the directory answers.
pub(crate) const REMEMBERED_MAX: usize = 1 << 16;
/// Of every `wait`, and of the stall timeout.
pub(crate) const DEFAULT_TIME: Duration = Duration::from_secs(10);

/// Refuses more than `max` of the things that `what` names.
#[inline]
pub(crate) fn check_count<T: PartialOrd + std::fmt::Display>(count: T, what: &str, max: T) -> Result<()> {
    ensure!(count <= max, LimitExceeded, "{count} {what} are more than the limit of {max}");
    Ok(())
}

pub(crate) fn check_offer(version: u64, meta: &[u8]) -> Result<()> {
    check_count(meta.len(), "bytes of meta", META_BYTES_MAX)?;
    check_version(Some(version))
}

pub(crate) fn check_version(version: Option<u64>) -> Result<()> {
    let version = version.unwrap_or(0);
    ensure!(version <= VERSION_MAX, InvalidArgument, "version {version} is above the largest, {VERSION_MAX}");
    Ok(())
}
