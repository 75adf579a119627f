//! The map from key and version to sources, and the rules for adding one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::WantId;
use super::key_map::{KeyMap, Newest};
use crate::error::{Result, ensure};
use crate::id::{Key, OfferId, PeerId};
use crate::layout::{Footprint, Plan, Region, Spec};
use crate::limits::{KEY_BYTES_MAX, MESSAGE_ITEMS_MAX, META_BYTES_MAX, SOURCES_MAX, VALUES_MAX};
use crate::wire::directory::{
    Consumer, Description, Found, KeyList, Listing, ListingReason, Located, OfferFlags,
};

/// Complete versions that a `stat` lists.
const VERSIONS_LISTED: usize = 64;

/// An offer of any peer.
pub(super) type SourceId = (PeerId, OfferId);

#[derive(Debug)]
pub(super) struct Source {
    pub id: SourceId,
    /// `None` for the whole tensor, which most sources are, to save the memory.
    part: Option<Box<Region>>,
    pub flags: OfferFlags,
    /// Readers sent here lately.
    pub picks: u16,
    /// Ascends in the order of listing, across leaders. Copies share theirs, and 0 is unknown.
    pub stamp: u64,
}

impl Source {
    /// `whole` is the region of its entry's whole tensor.
    pub fn region<'a>(&'a self, whole: &'a Region) -> &'a Region {
        self.part.as_deref().unwrap_or(whole)
    }

    pub fn locate(&self, whole: &Region) -> Located {
        Located { owner: self.id.0, offer: self.id.1, region: self.region(whole).clone(), flags: self.flags }
    }
}

/// A relay reader in flight: a replica to come, and a load on the sources that it reads.
#[derive(Debug)]
pub(super) struct RelayRead {
    pub id: WantId,
    pub region: Region,
    pub sources: SmallVec<[SourceId; 1]>,
}

/// One version of one key. It ends with its last source.
#[derive(Debug)]
pub(super) struct Entry {
    pub version: u64,
    /// Tells this entry from earlier and later ones of the same key and version.
    pub epoch: u64,
    pub spec: Spec,
    pub sources: SmallVec<[Source; 1]>,
    extras: Option<Box<Extras>>,
}

/// What few entries have.
#[derive(Debug, Default)]
struct Extras {
    meta: Box<[u8]>,
    relay_reads: Vec<RelayRead>,
}

/// Peers without a lease. Their sources are kept for their return, and are invisible meanwhile.
pub(super) type Away = FxHashSet<PeerId>;

impl Entry {
    pub fn meta(&self) -> &[u8] {
        self.extras.as_ref().map_or(&[], |extras| &extras.meta)
    }

    pub fn relay_reads(&self) -> &[RelayRead] {
        self.extras.as_ref().map_or(&[], |extras| &extras.relay_reads)
    }

    pub fn relay_reads_mut(&mut self) -> &mut Vec<RelayRead> {
        &mut self.extras.get_or_insert_default().relay_reads
    }

    pub fn visible<'a>(&'a self, away: &'a Away) -> impl Iterator<Item = &'a Source> + Clone {
        self.sources.iter().filter(|source| !away.contains(&source.id.0))
    }

    pub fn whole(&self) -> Region {
        Region::whole(&self.spec.shape)
    }

    /// The answer that sends a reader to these of its sources.
    pub fn found(&self, sources: SmallVec<[Located; 1]>, spread: bool) -> Found {
        Found { version: self.version, epoch: self.epoch, spec: self.spec.clone(), sources, spread }
    }

    pub fn is_complete(&self, away: &Away) -> bool {
        let parts = self.visible(away).filter_map(|source| source.part.as_deref());
        self.visible(away).any(|source| source.part.is_none())
            || (parts.clone().next().is_some()
                && Plan::new(&Footprint::whole(&self.spec), &self.spec)
                    .is_ok_and(|plan| plan.cover(parts).is_some()))
    }
}

#[derive(Debug, Default)]
pub(super) struct Catalog {
    pub keys: KeyMap,
    by_owner: FxHashMap<PeerId, BTreeMap<OfferId, (Key, u64)>>,
    pub away: Away,
    /// Who has skipped each `send` that is still listed.
    pub skips: BTreeMap<SourceId, BTreeSet<Consumer>>,
    next_epoch: u64,
    pub last_stamp: u64,
    /// The keys whose entries in the index have to be renewed.
    pub changed: Vec<Key>,
    pub all_changed: bool,
    /// The peers whose contacts the index no longer needs.
    pub departed: Vec<PeerId>,
}

impl Catalog {
    pub fn new(first_epoch: u64) -> Self {
        Self { next_epoch: first_epoch, ..Self::default() }
    }

    /// Keeps its epochs apart from those of earlier leaders, also of the same node.
    pub fn begin_incarnation(&mut self, incarnation: u64) {
        self.next_epoch = self.next_epoch.wrapping_add(incarnation);
    }

    /// A stamp for an event that is no listing.
    pub fn next_stamp(&mut self) -> u64 {
        self.last_stamp = self.last_stamp.saturating_add(1);
        self.last_stamp
    }

    /// The named version of a key, or all of them, newest first.
    pub fn entries(&self, key: &str, version: Option<u64>) -> impl Iterator<Item = &Entry> + Clone {
        self.keys.versions(self.keys.newest(key), version)
    }

    fn entry_for(&self, listing: &Listing) -> Option<&Entry> {
        self.entries(&listing.key, Some(listing.version)).next()
    }

    pub fn has_offers(&self, owner: PeerId) -> bool {
        self.by_owner.contains_key(&owner)
    }

    pub fn offers_of(&self, owner: PeerId) -> impl Iterator<Item = OfferId> {
        self.by_owner.get(&owner).into_iter().flat_map(|offers| offers.keys().copied())
    }

    /// `span` is not empty.
    pub fn offers_in(&self, owner: PeerId, span: RangeInclusive<OfferId>) -> impl Iterator<Item = OfferId> {
        self.by_owner.get(&owner).map(|offers| offers.range(span)).unwrap_or_default().map(|(&id, _)| id)
    }

    /// The key of a listed offer.
    pub fn key_of(&self, (owner, offer): SourceId) -> Option<&Key> {
        Some(&self.by_owner.get(&owner)?.get(&offer)?.0)
    }

    /// A listed offer, and the entry that it is a source of.
    pub fn find(&self, id: SourceId) -> Option<(&Entry, &Source)> {
        let (key, version) = self.by_owner.get(&id.0)?.get(&id.1)?;
        let entry = self.entries(key, Some(*version)).next()?;
        Some((entry, entry.sources.iter().rfind(|source| source.id == id)?))
    }

    /// Lists an offer. Returns the sources that it replaces, and its stamp.
    pub fn insert(&mut self, owner: PeerId, listing: &Listing) -> Result<(Vec<SourceId>, u64)> {
        listing.footprint.check()?;
        let sound = listing.key.len() <= KEY_BYTES_MAX
            && listing.meta.len() <= META_BYTES_MAX
            && !listing.footprint.open_ended
            && self.key_of((owner, listing.offer)).is_none();
        ensure!(sound, InvalidArgument, "the announcement is malformed");
        let offers = self.by_owner.get(&owner).map_or(0, BTreeMap::len);
        ensure!(offers < VALUES_MAX, LimitExceeded, "this peer already has the limit of {VALUES_MAX} offers");
        let Listing { key, version, footprint: Footprint { spec, region, .. }, .. } = listing;

        if let ListingReason::Relayed(epoch) = listing.reason {
            let is_current = self.entry_for(listing).is_some_and(|entry| entry.epoch == epoch);
            ensure!(is_current, NotFound, "the key went away while it was being copied");
        }
        let replaced = self.displaced_by(owner, listing)?;
        for &source in &replaced {
            self.remove(source);
        }

        let stamp = match listing.reason {
            ListingReason::Kept(stamp) => stamp,
            ListingReason::Again => 0,
            _ => self.last_stamp.saturating_add(1),
        };
        self.last_stamp = self.last_stamp.max(stamp);
        self.next_epoch = self.next_epoch.wrapping_add(1);
        let (version, epoch) = (*version, self.next_epoch);
        let fresh = || Entry { version, epoch, spec: spec.clone(), sources: SmallVec::new(), extras: None };
        let (key, entry) = self.keys.entry_or(key, version, fresh);
        let replaces = matches!(listing.reason, ListingReason::Replacing | ListingReason::Kept(_))
            && !replaced.is_empty();
        if replaces {
            entry.epoch = epoch;
        }
        if (replaces || entry.meta().is_empty()) && entry.meta() != listing.meta.as_slice() {
            entry.extras.get_or_insert_default().meta = listing.meta.as_slice().into();
        }
        entry.sources.push(Source {
            id: (owner, listing.offer),
            part: (region.extent != spec.shape).then(|| Box::new(region.clone())),
            flags: listing.flags,
            picks: 0,
            stamp,
        });
        self.changed.push(Key::clone(&key));
        self.by_owner.entry(owner).or_default().insert(listing.offer, (key, version));
        Ok((replaced, stamp))
    }

    /// The owner's whole value that a whole one of the same dtype and shape is about to replace.
    pub fn predecessor(&self, owner: PeerId, listing: &Listing) -> Option<OfferId> {
        if listing.reason != ListingReason::Replacing || listing.flags.shard {
            return None;
        }
        let entry = self.entry_for(listing).filter(|entry| entry.spec == listing.footprint.spec)?;
        Some(entry.sources.iter().find(|source| source.id.0 == owner && !source.flags.shard)?.id.1)
    }

    /// Why an offer would be refused.
    pub fn check_listing(&self, owner: PeerId, listing: &Listing) -> Result<()> {
        listing.footprint.check()?;
        self.displaced_by(owner, listing).map(drop)
    }

    /// The sources that cannot stand beside a new offer; an error if one of them is live.
    fn displaced_by(&self, owner: PeerId, listing: &Listing) -> Result<Vec<SourceId>> {
        let Some(entry) = self.entry_for(listing) else { return Ok(Vec::new()) };
        let Listing { version, flags, footprint: Footprint { spec, region, .. }, .. } = listing;
        let (offered, whole) = (&entry.spec, entry.whole());
        let mut displaced = Vec::new();
        for source in &entry.sources {
            let (is_newer, is_older) = match listing.reason {
                ListingReason::Kept(stamp @ 1..) if stamp == source.stamp && offered == spec => continue,
                ListingReason::Kept(stamp) => (stamp > source.stamp, stamp < source.stamp),
                reason => (reason == ListingReason::Replacing, false),
            };
            let promised_equal = flags.replica || (listing.reason.is_old() && source.flags.replica);
            let both_whole = !flags.shard && !source.flags.shard;
            let overlaps = !promised_equal
                && (both_whole || (offered == spec && source.region(&whole).intersect(region).is_some()));
            let holder = source.id.0;
            if is_newer || (!is_older && holder != owner && self.away.contains(&holder)) {
                // An empty shard overlaps nothing, and would pile up in a store that is written in a loop.
                let repeated = source.flags.stored
                    && !flags.replica
                    && (!flags.shard || source.region(&whole) == region);
                displaced.extend((overlaps || repeated || offered != spec).then_some(source.id));
                continue;
            }
            ensure!(
                !overlaps || !source.flags.stored,
                AlreadyExists,
                "version {version} is already in the store; delete or replace it, or pass a new version"
            );
            ensure!(
                !overlaps,
                AlreadyExists,
                "peer {holder} already offers these elements at version {version}; withdraw or delete them, \
                 pass a new version, or mark equal bytes as a replica"
            );
            ensure!(
                offered == spec,
                Mismatch,
                "version {version} is offered as {offered}, but this offer is {spec}"
            );
        }
        ensure!(
            entry.sources.len() - displaced.len() < SOURCES_MAX,
            LimitExceeded,
            "version {version} has reached the limit of {SOURCES_MAX} shards and replicas"
        );
        Ok(displaced)
    }

    /// Unlists an offer, and returns its key if it was listed.
    pub fn remove(&mut self, id: SourceId) -> Option<Key> {
        let offers = self.by_owner.get_mut(&id.0)?;
        let (key, version) = offers.remove(&id.1)?;
        self.skips.remove(&id);
        if offers.is_empty() {
            self.by_owner.remove(&id.0);
        }
        let sources = &mut self.keys.entry_mut(&key, version)?.sources;
        sources.retain(|source| source.id != id);
        if sources.is_empty() {
            self.keys.remove(&key, version);
        }
        self.changed.push(Key::clone(&key));
        Some(key)
    }

    /// The named version if it is complete, or the newest complete one.
    pub fn complete_entry(&self, key: &str, version: Option<u64>) -> Option<&Entry> {
        self.entries(key, version).find(|entry| entry.is_complete(&self.away))
    }

    /// The version of [`Self::complete_entry`] for each key.
    pub fn complete_versions(&self, keys: &KeyList, version: Option<u64>) -> Vec<Option<u64>> {
        let complete = |entry: &Entry| entry.is_complete(&self.away).then_some(entry.version);
        self.keys.map_each(keys, |newest| self.keys.versions(newest, version).find_map(complete))
    }

    pub fn describe_each(&self, keys: &KeyList, version: Option<u64>) -> Vec<Option<Description>> {
        self.keys.map_each(keys, |newest| self.describe(newest, version))
    }

    fn describe(&self, newest: Option<&Newest>, version: Option<u64>) -> Option<Description> {
        let (entries, away) = (|version| self.keys.versions(newest, version), &self.away);
        let complete = entries(None).filter(|entry| entry.is_complete(away));
        let mut versions: SmallVec<_> = complete.map(|entry| entry.version).take(VERSIONS_LISTED).collect();
        let mut described = entries(version.or(versions.first().copied()));
        let entry = described.find(|entry| entry.visible(away).next().is_some())?;
        versions.reverse();
        Some(Description {
            spec: entry.spec.clone(),
            len_bytes: entry.spec.len_bytes(),
            version: entry.version,
            complete: entry.is_complete(away),
            sources: entry.visible(away).count() as u32,
            sent: entry.visible(away).any(|source| source.flags.sent),
            stored: entry.visible(away).any(|source| source.flags.stored),
            meta: entry.meta().to_vec(),
            versions,
        })
    }

    /// One page of the keys with a prefix, and the key after which the next page starts.
    pub fn list(&mut self, prefix: &str, after: Option<&str>) -> (Vec<(Key, Description)>, Option<Key>) {
        self.keys.order();
        let page: Vec<_> = self.keys.under(prefix, after).take(MESSAGE_ITEMS_MAX).collect();
        let more = page.get(MESSAGE_ITEMS_MAX - 1).map(|&key| Key::clone(key));
        let described = |key: &Key| Some((Key::clone(key), self.describe(self.keys.newest(key), None)?));
        (page.into_iter().filter_map(described).collect(), more)
    }

    /// Every key with a prefix, hidden ones too.
    pub fn keys_under(&mut self, prefix: &str) -> Vec<Key> {
        self.keys.order();
        self.keys.under(prefix, None).cloned().collect()
    }

    pub fn visible_keys(&self) -> usize {
        if !self.away.iter().any(|&peer| self.has_offers(peer)) {
            return self.keys.len();
        }
        self.keys.count(|entry| entry.visible(&self.away).next().is_some())
    }
}
