//! The permits that a reader has from one owner, and its claims on them.
//!
//! A permit may be out of date, since its recall takes time to come. Only a [`Look`] shows that it stands. The owner
//! holds a recalled offer until the permit is returned, which waits for the claims on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::{FxHashMap, FxHashSet};

use super::look::Look;
use super::registrar::has_few_requests;
use crate::error::{Result, ensure};
use crate::id::{Key, OfferId, ReadId};
use crate::layout::{Description, Selection};
use crate::transport::{Claimer, Exposures};
use crate::wire::directory::Found;
use crate::wire::message::Exposure;
use crate::wire::permit::{PERMITS_BYTES_MAX, Permit, WordArray};

struct Claim {
    offers: Vec<OfferId>,
    stands: Arc<AtomicBool>,
    /// Until its pull begins.
    look: Option<Look>,
}

#[derive(Default)]
pub(crate) struct Permits {
    words: WordArray,
    by_offer: FxHashMap<OfferId, Permit>,
    by_key: FxHashMap<Key, OfferId>,
    size_bytes: usize,
    claims: FxHashMap<ReadId, Claim>,
    /// Those that have been recalled and not returned.
    recalled: FxHashSet<OfferId>,
}

impl Permits {
    pub fn insert(&mut self, words: WordArray, permits: Vec<Permit>) -> Result<()> {
        self.words = words;
        for permit in permits {
            self.size_bytes += permit.size_bytes();
            let is_sound = self.size_bytes <= PERMITS_BYTES_MAX
                && permit.word.value != 0
                && !self.by_offer.contains_key(&permit.offer);
            ensure!(is_sound, Io, "it sent permits that the protocol does not allow");
            self.by_key.insert(Key::clone(&permit.key), permit.offer);
            self.by_offer.insert(permit.offer, permit);
        }
        Ok(())
    }

    /// No read claims these offers from here on.
    pub fn recall(&mut self, offers: &[OfferId]) {
        for permit in offers.iter().filter_map(|offer| self.by_offer.remove(offer)) {
            self.size_bytes -= permit.size_bytes();
            self.recalled.insert(permit.offer);
            if self.by_key.get(&permit.key) == Some(&permit.offer) {
                self.by_key.remove(&permit.key);
            }
        }
    }

    /// The recalled offers that no read has claimed any more.
    pub fn take_returned(&mut self) -> Vec<OfferId> {
        if self.recalled.is_empty() {
            return Vec::new();
        }
        let claimed: FxHashSet<_> = self.claims.values().flat_map(|claim| &claim.offers).collect();
        self.recalled.extract_if(|offer| !claimed.contains(offer)).collect()
    }

    /// What must precede and follow the pull of a read, if that is claimed.
    pub(super) fn take_look(&mut self, read: ReadId) -> Option<Look> {
        self.claims.get_mut(&read)?.look.take()
    }
}

impl Claimer for Permits {
    fn find(&self, key: &str) -> Option<Found> {
        Some(self.by_offer[self.by_key.get(key)?].found.clone())
    }

    fn claim(
        &mut self,
        read: ReadId,
        pieces: &mut dyn ExactSizeIterator<Item = (OfferId, &Selection, u64)>,
    ) -> Exposures {
        let (mut offers, mut expected) = (Vec::new(), Vec::new());
        let locate = |(offer, selection, len_bytes): (OfferId, &Selection, u64)| {
            let permit = self.by_offer.get(&offer)?;
            let source = Description::select(&permit.view, selection)?;
            (source.len() == len_bytes && has_few_requests(&source)).then(|| {
                offers.push(offer);
                expected.push(permit.word);
                Exposure::Registered(source, permit.table.clone())
            })
        };
        let located = pieces.map(locate).collect();
        if !offers.is_empty() {
            let stands = Arc::default();
            let look = Some(Look::new(self.words.clone(), expected, Arc::clone(&stands)));
            self.claims.insert(read, Claim { offers, stands, look });
        }
        located
    }

    fn stands(&self, read: ReadId) -> bool {
        self.claims.get(&read).is_some_and(|claim| claim.stands.load(Ordering::Acquire))
    }

    /// The owner waits only for what [`Self::take_returned`] names.
    fn release(&mut self, read: ReadId, _is_copied: bool) -> bool {
        self.claims.remove(&read);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::layout::Layout;
    use crate::wire::permit::WordValue;

    const LEN_BYTES: u64 = 1000;

    /// For version `offer` of "key", in runs of one byte if it `is_strided`.
    fn permit(offer: u64, is_strided: bool) -> Permit {
        let layout = Layout::strided(4096, DType::U8, &[LEN_BYTES], is_strided.then_some(&[2])).unwrap();
        let (spec, sources) = (layout.footprint().spec, Default::default());
        Permit {
            key: "key".into(),
            found: Found { version: offer, epoch: 0, spec, sources, spread: false },
            offer: OfferId(offer),
            word: WordValue { position: 0, value: 1 },
            view: postcard::to_stdvec(&layout.describe(9).unwrap()).unwrap(),
            table: Default::default(),
        }
    }

    fn holding(permits: impl IntoIterator<Item = Permit>) -> Result<Permits> {
        let mut held = Permits::default();
        held.insert(WordArray::default(), permits.into_iter().collect()).map(|()| held)
    }

    fn claims(permits: &mut Permits, read: u64, offer: u64) -> bool {
        let mut pieces = [(OfferId(offer), &Selection::All, LEN_BYTES)].into_iter();
        permits.claim(ReadId(read), &mut pieces)[0].is_some()
    }

    #[test]
    fn a_recalled_permit_serves_no_new_read_and_is_returned_after_the_one_in_flight() {
        let mut permits = holding([permit(1, false)]).unwrap();
        assert!(claims(&mut permits, 1, 1) && !permits.stands(ReadId(1)));
        permits.recall(&[OfferId(1)]);
        assert!(permits.find("key").is_none() && !claims(&mut permits, 2, 1));
        assert_eq!(permits.take_returned(), []);
        permits.release(ReadId(1), true);
        assert_eq!((permits.take_returned(), permits.size_bytes), (vec![OfferId(1)], 0));
    }

    #[test]
    fn the_recall_of_an_old_version_leaves_the_new_one() {
        let mut permits = holding([permit(1, false), permit(2, false)]).unwrap();
        permits.recall(&[OfferId(1)]);
        assert_eq!(permits.find("key").unwrap().version, 2);
    }

    #[test]
    fn many_short_runs_and_a_malformed_view_are_not_claimed() {
        let mut permits =
            holding([permit(1, true), Permit { view: vec![0xFF], ..permit(2, false) }]).unwrap();
        assert!(!claims(&mut permits, 1, 1) && !claims(&mut permits, 2, 2) && permits.claims.is_empty());
    }

    #[test]
    fn permits_that_repeat_or_pass_the_bound_are_refused() {
        assert!(holding([permit(1, false), permit(1, false)]).is_err());
        assert!(holding([Permit { view: vec![0; PERMITS_BYTES_MAX], ..permit(1, false) }]).is_err());
    }
}
