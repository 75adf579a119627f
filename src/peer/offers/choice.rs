//! Chooses among a peer's own offers for a reader that has named it as its source, as the directory does among all.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::table::{Offer, OfferMap};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::id::{OfferId, PeerId};
use crate::layout::{Footprint, Plan, Selection};
use crate::limits::{SOURCES_MAX, VALUES_MAX, check_count};
use crate::wire::directory::{Consumer, Found, Want};

/// What has been found for a key, and the pieces that a reader who walks it in row-major order would ask for.
pub(super) struct Choice {
    pub found: Found,
    pub pieces: SmallVec<[(OfferId, Selection); 1]>,
    pub len_bytes: u64,
}

/// `None` if the key is missing.
pub(super) fn choose(map: &OfferMap, owner: PeerId, want: &Want, reader: Consumer) -> Result<Option<Choice>> {
    if let Some(footprint) = &want.footprint {
        footprint.check()?;
    }
    #[cfg(test)]
    let want = &Want {
        version: want.version.filter(|_| !crate::testing::planted::Bug::AnyVersion.is_planted()),
        ..want.clone()
    };
    #[cfg(test)]
    if crate::testing::planted::Bug::OnlyNewestVersion.is_planted()
        && let Some((_, newest)) = map.of_key(&want.key, None).next_back()
        && want.version.is_some_and(|named| named < newest.version)
    {
        return Ok(None);
    }
    let is_usable = |(id, offer): &(OfferId, &Offer)| {
        let refusal = offer.handoff.as_ref().and_then(|handoff| handoff.admits(reader).err());
        let is_taken = refusal.is_some_and(|refusal| refusal.kind() == ErrorKind::NotFound);
        offer.is_visible() && !is_taken && !want.avoid.contains(&(owner, *id))
    };
    let offers: SmallVec<[_; 2]> = map.of_key(&want.key, want.version).filter(is_usable).collect();
    let versions = || offers.chunk_by(|a, b| a.1.version == b.1.version).rev();
    // A version that is only partly offered serves only when no complete one does.
    let has_choice = versions().nth(1).is_some();
    let complete =
        versions().filter(|offers| has_choice && matches!(cover(offers, owner, None), Ok(Some(_))));
    let mut choices = complete.chain(versions()).map(|offers| cover(offers, owner, want.footprint.as_ref()));
    choices.find_map(Result::transpose).transpose()
}

/// The offers are of one version, and there is at least one. Without a footprint, all of the tensor is wanted.
fn cover(offers: &[(OfferId, &Offer)], owner: PeerId, wanted: Option<&Footprint>) -> Result<Option<Choice>> {
    let (version, spec) = (offers[0].1.version, offers[0].1.view.layout().footprint().spec);
    let sources: SmallVec<[_; 1]> = offers.iter().map(|(id, offer)| offer.locate(owner, *id)).collect();
    let wanted = &*wanted.map_or_else(|| Cow::Owned(Footprint::whole(&spec)), Cow::Borrowed);
    let plan = Plan::new(wanted, &spec)?;
    let Some(cover) = plan.cover(sources.iter().map(|source| &source.region)) else { return Ok(None) };
    let (mut used, mut pieces) = (SmallVec::<[_; 1]>::new(), SmallVec::new());
    for piece in &cover {
        let source = &sources[piece.source];
        pieces.push((source.offer, plan.selections(piece, &source.region, &[]).0));
        used.push(source.clone());
    }
    used.dedup_by_key(|source| source.offer);
    // An empty view still takes one source, which may be a `send` to be counted.
    if used.is_empty() {
        pieces.push((sources[0].offer, Selection::Nothing));
        used.push(sources[0].clone());
    }
    let spread =
        sources.iter().any(|source| source.flags.sent && (source.flags.shard || source.flags.replica));
    let len_bytes = wanted.region.volume() * wanted.spec.dtype.size_bytes();
    Ok(Some(Choice { found: Found { version, epoch: 0, spec, sources: used, spread }, pieces, len_bytes }))
}

/// The answer for a key, if it does not depend on who asks: its newest version is one whole offer that stays.
pub(super) fn fixed_answer(map: &OfferMap, owner: PeerId, key: &str) -> Option<Found> {
    let mut offers = map.of_key(key, None).rev().filter(|(_, offer)| offer.is_visible());
    let newest = offers.next().filter(|(_, offer)| !offer.flags.sent && !offer.is_unconfirmed())?;
    let is_alone = offers.next().is_none_or(|(_, other)| other.version != newest.1.version);
    is_alone.then(|| Some(cover(&[newest], owner, None).ok()??.found))?
}

/// Why a key is missing.
pub(super) fn absence(map: &OfferMap, owner: PeerId, want: &Want) -> crate::Error {
    let versions =
        || map.of_key(&want.key, None).filter(|(_, offer)| offer.stands()).map(|(_, offer)| offer.version);
    match (want.version, versions().next_back()) {
        (_, None) => error!(NotFound, "its source, peer {owner}, does not offer it"),
        (Some(named), Some(newest)) if versions().all(|version| version != named) => {
            error!(
                NotFound,
                "its source, peer {owner}, does not offer version {named}; its newest is {newest}"
            )
        }
        (named, Some(newest)) => {
            let version = named.unwrap_or(newest);
            error!(
                NotFound,
                "what its source, peer {owner}, offers of version {version} does not cover the view"
            )
        }
    }
}

/// Refuses a new offer that clashes with one of this peer's, where the directory does not see both.
pub(super) fn check_clash(map: &OfferMap, new: &Offer) -> Result<()> {
    #[cfg(test)]
    if crate::testing::planted::Bug::NoClashCheck.is_planted() {
        return Ok(());
    }
    check_count(map.len() + 1, "offers", VALUES_MAX)?;
    let (version, mut sources) = (new.version, 1);
    for (_, other) in map.of_key(&new.key, Some(version)) {
        if (new.flags.unlisted || other.flags.unlisted) && other.stands() {
            let (ours, theirs) = (new.view.layout().footprint(), other.view.layout().footprint());
            let (spec, offered) = (&ours.spec, &theirs.spec);
            let meets = if spec == offered { ours.region.intersect(&theirs.region).is_some() } else { false };
            let are_whole = !new.view.layout().is_shard() && !other.view.layout().is_shard();
            ensure!(
                new.flags.replica || !(meets || are_whole),
                AlreadyExists,
                "this peer already offers these elements at version {version}; withdraw them, pass a new version, \
                 or mark equal bytes as a replica"
            );
            ensure!(
                spec == offered,
                Mismatch,
                "version {version} is offered as {offered}, but this offer is {spec}"
            );
            sources += 1;
        }
    }
    check_count(sources, "shards and replicas of one version", SOURCES_MAX)
}
