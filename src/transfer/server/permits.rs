//! The permits that the reader of one link has. Each is a grant that lasts until the reader returns it or is lost.

use rustc_hash::FxHashMap;

use super::{OfferSource, Permitted};
use crate::id::{OfferId, PeerId};
use crate::layout::DESCRIBED_ITEMS_MAX;
use crate::transport::{Reach, Words};
use crate::wire::directory::Consumer;
use crate::wire::message::ToReader;
use crate::wire::permit::{PERMITS_BYTES_MAX, Permit};

pub(super) struct IssuedPermits {
    consumer: Consumer,
    /// The size of each.
    standing: FxHashMap<OfferId, usize>,
    recalled: FxHashMap<OfferId, usize>,
    size_bytes: usize,
}

impl IssuedPermits {
    pub fn new(reader: PeerId) -> Self {
        let (standing, recalled) = Default::default();
        Self { consumer: Consumer { reader, op: None, readers: 1 }, standing, recalled, size_bytes: 0 }
    }

    /// What the source permits of an offer, unless the reader has that already.
    pub fn candidate(
        &self,
        offer: OfferId,
        words: &Words,
        source: &mut impl OfferSource,
    ) -> Option<Permitted> {
        let is_new = !(self.standing.contains_key(&offer) || self.recalled.contains_key(&offer));
        is_new.then(|| source.permit(offer, words))?
    }

    /// Issues the permits for those of the offers that NICs reach, as far as there is room.
    pub fn issue(
        &mut self,
        offers: &[OfferId],
        reach: Reach,
        words: &Words,
        source: &mut impl OfferSource,
    ) -> Option<ToReader> {
        let issue = |(&offer, table): (_, Option<_>)| {
            let (table, Permitted { key, found, view, word }) =
                (table?, self.candidate(offer, words, source)?);
            let view = postcard::to_stdvec(&view.layout().describe(DESCRIBED_ITEMS_MAX)?).ok()?;
            let permit = Permit { key, found, offer, word, view, table };
            (self.size_bytes + permit.size_bytes() <= PERMITS_BYTES_MAX).then(|| {
                self.size_bytes += permit.size_bytes();
                self.standing.insert(offer, permit.size_bytes());
                source.begin_grant(offer, self.consumer);
                permit
            })
        };
        let permits: Vec<_> = offers.iter().zip(reach.tables).filter_map(issue).collect();
        (!permits.is_empty()).then_some(ToReader::Permits { words: reach.words, permits })
    }

    /// Asks for those of these offers back that the reader has.
    pub fn recall(&mut self, offers: &[OfferId]) -> Option<ToReader> {
        let recall = |offer: &OfferId| {
            self.recalled.insert(*offer, self.standing.remove(offer)?);
            Some(*offer)
        };
        let offers: Vec<_> = offers.iter().filter_map(recall).collect();
        (!offers.is_empty()).then_some(ToReader::Recall { offers })
    }

    /// The offers that the reader may still be reading, although they were recalled.
    pub fn unreturned(&self) -> impl Iterator<Item = OfferId> {
        self.recalled.keys().copied()
    }

    pub fn take_back(&mut self, mut offers: Vec<OfferId>, source: &mut impl OfferSource) {
        offers.retain(|offer| self.recalled.remove(offer).inspect(|size| self.size_bytes -= size).is_some());
        source.end_grants(&offers, self.consumer);
    }

    /// The reader is lost.
    pub fn end(&mut self, source: &mut impl OfferSource) {
        self.recalled.extend(self.standing.drain());
        self.take_back(self.unreturned().collect(), source);
    }
}
