//! The keys under which NICs find registered memory.

use std::cmp::Reverse;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::limits::NICS_MAX;

/// Registered addresses, with their key on each of a peer's NICs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Region {
    pub addresses: Range<u64>,
    pub keys: SmallVec<[u32; 4]>,
}

impl Region {
    /// An upper bound on its size on the wire.
    pub const DESCRIPTION_BYTES: usize = 32 + 6 * NICS_MAX;
}

/// Regions in ascending order, none inside another.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Table(Vec<Region>);

impl Table {
    pub fn new(mut regions: Vec<Region>) -> Self {
        regions.sort_unstable_by_key(|region| (region.addresses.start, Reverse(region.addresses.end)));
        regions.dedup_by(|later, earlier| later.addresses.end <= earlier.addresses.end);
        Self(regions)
    }

    /// An upper bound on its size on the wire.
    pub fn description_bytes(&self) -> usize {
        self.0.len() * Region::DESCRIPTION_BYTES
    }

    /// The key of an address on one NIC, and how many bytes from there on have it.
    pub fn find(&self, address: u64, nic: usize) -> Option<(u32, u64)> {
        let region =
            &self.0[self.0.partition_point(|region| region.addresses.start <= address).checked_sub(1)?];
        Some((*region.keys.get(nic)?, region.addresses.end.checked_sub(address).filter(|&len| len > 0)?))
    }
}
