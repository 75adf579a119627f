//! What no peer of ours would ask. A node ends the connection that does, before the directory sees it.
//!
//! These bounds keep a turn short, and keep one peer from making another's answer too long for a frame.

use super::{ClusterRequest, Keys, Listing, NodeInfo, Request, Want};
use crate::error::{Result, ensure};
use crate::limits::{
    AVOIDED_MAX, BATCH_KEYS_MAX, DIMS_MAX, KEY_BYTES_MAX, MESSAGE_ITEMS_MAX, META_BYTES_MAX, NODES_MAX,
    READERS_MAX, RESOURCE_NAME_BYTES_MAX, RESOURCES_MAX, SELECTOR_BYTES_MAX, SLOTS_MAX, VERSION_MAX,
};
use crate::placement::{Labels, Resources};

/// A node's address and host name together.
const NAMES_BYTES_MAX: usize = 1024;
/// Two selectors, each of which may have been joined from several.
const DEMAND_BYTES_MAX: usize = 16 * SELECTOR_BYTES_MAX;

pub(in crate::wire) fn few<T>(items: &[T]) -> bool {
    items.len() <= MESSAGE_ITEMS_MAX
}

fn few_from(first: u32, count: usize) -> bool {
    count <= MESSAGE_ITEMS_MAX && first.checked_add(MESSAGE_ITEMS_MAX as u32).is_some()
}

pub(in crate::wire) fn sound_keys(Keys { first, keys, .. }: &Keys) -> bool {
    few_from(*first, keys.len()) && keys.iter().all(|key| key.len() <= KEY_BYTES_MAX)
}

fn sound_listing(listing: &Listing) -> bool {
    listing.version <= VERSION_MAX
        && listing.key.len() <= KEY_BYTES_MAX
        && listing.meta.len() <= META_BYTES_MAX
}

pub(in crate::wire) fn sound_want(want: &Want) -> bool {
    want.key.len() <= KEY_BYTES_MAX && want.avoid.len() <= AVOIDED_MAX
}

fn sound_resources(resources: &Resources) -> bool {
    resources.iter().len() <= RESOURCES_MAX
        && resources.iter().all(|(name, _)| name.len() <= RESOURCE_NAME_BYTES_MAX)
}

fn sound_node(node: &NodeInfo) -> bool {
    node.address.len() + node.host.len() <= NAMES_BYTES_MAX
        && Labels::new(node.labels.iter()).is_ok()
        && sound_resources(&node.resources)
        && sound_resources(&node.free)
}

impl Request {
    pub fn check(&self) -> Result<()> {
        let sound = match self {
            Self::Announce { listings } => few(listings) && listings.iter().all(sound_listing),
            Self::Retract { offers } => few(offers),
            Self::Resolve { wants, .. } => few(wants) && wants.iter().all(sound_want),
            Self::Settle { indices, .. } => indices.as_deref().is_none_or(few),
            Self::Skip { keys, consumer, read, .. } => {
                sound_keys(keys)
                    && (1..=READERS_MAX).contains(&consumer.readers)
                    && (read.is_empty() || keys.keys.len() == 1)
                    && read.iter().all(|source| source.region.origin.len() <= DIMS_MAX)
            }
            Self::Delete(keys) | Self::Exists(keys) | Self::Stat(keys) | Self::Hold { keys, .. } => {
                sound_keys(keys)
            }
            Self::AbortCopies { index, .. } => (*index as usize) < BATCH_KEYS_MAX,
            Self::Journal(page) => page.is_sound(),
            Self::Commit(commit) => commit.is_sound(),
            Self::Confirm { refused, .. } => few(refused),
            Self::CheckPut { first, listings, .. } => {
                few_from(*first, listings.len()) && listings.iter().flatten().all(sound_listing)
            }
            Self::List { prefix, after, .. } => {
                prefix.len().max(after.as_deref().map_or(0, str::len)) <= KEY_BYTES_MAX
            }
            Self::Cluster(ClusterRequest::Enlist(node)) => sound_node(node),
            Self::Cluster(ClusterRequest::Place { demand, .. }) => {
                let size = postcard::serialize_with_flavor(demand, postcard::ser_flavors::Size::default());
                sound_resources(&demand.resources) && size.is_ok_and(|size: usize| size <= DEMAND_BYTES_MAX)
            }
            Self::Cluster(ClusterRequest::Reclaim { resources, slots, .. }) => {
                sound_resources(resources)
                    && slots.len() <= NODES_MAX
                    && slots.iter().all(|slot| (1..=SLOTS_MAX).contains(&slot.1))
            }
            _ => true,
        };
        ensure!(sound, Io, "the peer asked for more than the protocol allows");
        Ok(())
    }
}
