//! Finds an owner's offers by the hash of their key, in the order of their versions.
//!
//! Most keys have one offer, which a hash table finds with one cache miss; a tree of a million takes several.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use crate::id::OfferId;

type VersionedId = (u64, OfferId);

#[derive(Default)]
pub(super) struct ByKey {
    first: FxHashMap<u64, VersionedId>,
    /// Each comes after its hash's `first`.
    rest: BTreeSet<(u64, VersionedId)>,
}

fn span(hash: u64, versions: &RangeInclusive<u64>) -> RangeInclusive<(u64, VersionedId)> {
    (hash, (*versions.start(), OfferId(0)))..=(hash, (*versions.end(), OfferId(u64::MAX)))
}

impl ByKey {
    /// Those of one version, or of all.
    pub fn find(&self, hash: u64, version: Option<u64>) -> impl DoubleEndedIterator<Item = OfferId> {
        let versions = version.unwrap_or(0)..=version.unwrap_or(u64::MAX);
        let first = self.first.get(&hash).filter(|first| versions.contains(&first.0));
        let rest = self.rest.range(span(hash, &versions)).map(|(_, offer)| offer);
        first.into_iter().chain(rest).map(|offer| offer.1)
    }

    pub fn insert(&mut self, hash: u64, offer: VersionedId) {
        let first = self.first.entry(hash).or_insert(offer);
        if *first != offer {
            self.rest.insert((hash, offer.max(*first)));
            *first = offer.min(*first);
        }
    }

    pub fn remove(&mut self, hash: u64, offer: VersionedId) {
        match self.first.entry(hash) {
            Entry::Occupied(mut first) if *first.get() == offer => {
                match self.rest.extract_if(span(hash, &(0..=u64::MAX)), |_| true).next() {
                    Some((_, next)) => first.insert(next),
                    None => first.remove(),
                };
            }
            _ => _ = self.rest.remove(&(hash, offer)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_one_ordered_set(changes in prop::collection::vec((0..3u64, 0..3u64, 0..3u64), 0..80)) {
            let (mut index, mut model) = (ByKey::default(), BTreeSet::new());
            for (hash, version, id) in changes {
                let offer = (version, OfferId(id));
                if model.insert((hash, offer)) {
                    index.insert(hash, offer);
                } else {
                    model.remove(&(hash, offer));
                    index.remove(hash, offer);
                }
                for wanted in [None, Some(0), Some(1), Some(2)] {
                    let matches = |entry: &&(u64, VersionedId)| entry.0 == hash && wanted.is_none_or(|v| v == entry.1.0);
                    prop_assert!(index.find(hash, wanted).eq(model.iter().filter(matches).map(|entry| entry.1.1)));
                }
            }
        }
    }
}
