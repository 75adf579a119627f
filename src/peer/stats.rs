//! A peer's counters.

use crate::progress::TransportStats;
use crate::transport::NicStats;

/// A peer's counters.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Its present offers.
    pub offers: u64,
    /// Its running ops.
    pub ops: u64,
    /// Its links, one to each owner that it has read and one from each reader.
    pub links: u64,
    /// One for each host transport that it may use, and each device transport that it has used.
    pub transports: Vec<TransportStats>,
    /// One for each NIC that it may use for `rdma`.
    pub nics: Vec<NicStats>,
}
