//! The entries by key in the leader's index and in an owner's offer table, which peers read from shared memory.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use super::{Contact, Found, Located, OfferFlags};
use crate::id::{Key, OfferId, PeerId};
use crate::layout::{Region, Spec};

/// The tag of a key's entry. Those of other entries lack the highest bit.
pub(crate) fn key_tag(key: &str) -> u64 {
    FxBuildHasher.hash_one(key) | 1 << 63
}

/// A [`Found`] that is one offer of all of the tensor, and no `send`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WholeOffer {
    pub version: u64,
    pub epoch: u64,
    pub owner: PeerId,
    pub offer: OfferId,
    pub flags: OfferFlags,
    pub spec: Spec,
}

impl WholeOffer {
    /// An entry is a key and then this. Another key may have the same tag.
    #[inline]
    pub fn decode(entry: &[u8], key: &str) -> Option<Self> {
        let (named, rest): (&[u8], _) = postcard::take_from_bytes(entry).ok()?;
        if named == key.as_bytes() { postcard::from_bytes(rest).ok() } else { None }
    }

    pub fn of(Found { version, epoch, spec, sources, .. }: &Found) -> Option<Self> {
        let [Located { owner, offer, ref region, flags }] = sources[..] else { return None };
        let is_whole = region.extent == spec.shape && !flags.sent;
        is_whole.then(|| Self { version: *version, epoch: *epoch, owner, offer, flags, spec: spec.clone() })
    }
}

impl From<WholeOffer> for Found {
    fn from(WholeOffer { version, epoch, owner, offer, flags, spec }: WholeOffer) -> Self {
        let source = Located { owner, offer, region: Region::whole(&spec.shape), flags };
        Self { version, epoch, spec, sources: [source].into(), spread: false }
    }
}

/// The directory's answer for one key.
#[derive(Debug)]
pub(crate) struct IndexEntry {
    pub key: Key,
    pub offer: WholeOffer,
    pub owner: Contact,
}

#[derive(Debug)]
pub(crate) enum IndexChange {
    Answer(Box<IndexEntry>),
    NoAnswer(Key),
    /// No answer names this peer any more.
    Departed(PeerId),
    /// An owner's lease has ended, and any answer may name it.
    All,
}
