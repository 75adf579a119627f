//! Which sends one skip stands for. The directory keeps this for a skip, and so does a peer that is asked directly.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::wire::directory::Located;

/// Once a skip has reached one shard or replica, it waits for the others at least and at most this long.
const LINGER: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_secs(600);

#[derive(Debug)]
pub(crate) struct SkipReach {
    /// The version that it names, or has reached.
    pub version: Option<u64>,
    reached: Vec<Located>,
}

impl SkipReach {
    /// `read` are the sends that its reader has read, as that has named them.
    pub fn new(version: Option<u64>, read: &[Located]) -> Self {
        let is_sound = |source: &&Located| source.region.fits(&vec![u64::MAX; source.region.origin.len()]);
        Self { version, reached: read.iter().filter(is_sound).cloned().collect() }
    }

    /// Takes in a source if it belongs to the hand-off that was skipped, and not to a later one of that name.
    pub fn extend(&mut self, version: u64, source: Located) -> bool {
        let follows = |seen: &Located| {
            let replicas = seen.owner != source.owner && (seen.flags.replica || source.flags.replica);
            let reshaped = seen.region.origin.len() != source.region.origin.len();
            reshaped || (!replicas && seen.region.intersect(&source.region).is_some())
        };
        if !source.flags.sent
            || self.version.is_some_and(|named| named != version)
            || self.reached.iter().any(follows)
        {
            return false;
        }
        self.version = Some(version);
        self.reached.push(source);
        true
    }

    /// Whether it has reached a whole `send` that is no replica, so that no other source is expected.
    pub fn is_used_up(&self) -> bool {
        matches!(&self.reached[..], [only] if !only.flags.shard && !only.flags.replica)
    }

    /// How long it is to stay pending, if at all, for a caller that has given this `wait`.
    pub fn pending_for(&self, wait: Duration) -> Option<Duration> {
        let wait = if self.reached.is_empty() { wait } else { wait.clamp(*LINGER.start(), *LINGER.end()) };
        (!self.is_used_up() && !wait.is_zero()).then_some(wait)
    }
}
