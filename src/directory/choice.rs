//! Chooses the version and the sources for one key of a fetch.
//!
//! Readers that relay form a tree. The first reads from the publisher; the others wait for its
//! replica, and each replica feeds [`RELAY_FANOUT`] of them at a time. So the publisher sends a key
//! once however many readers start together, and the keys of a model flow down the tree in a pipeline.

use smallvec::SmallVec;

use super::catalog::{Away, Catalog, Entry, Source};
use crate::error::{Error, error};
use crate::id::PeerId;
use crate::layout::{Footprint, Plan, Region};
use crate::wire::directory::{Found, Want};

const RELAY_FANOUT: usize = 2;

#[derive(Debug)]
pub(super) enum Choice {
    Found(Found),
    /// Covered, but a relay will have it soon.
    Queued,
    Missing,
    Refused(Error),
}

/// Of several stored copies, the reader gets the one in the store `near` it.
pub(super) fn choose(catalog: &Catalog, reader: PeerId, near: Option<PeerId>, want: &Want) -> Choice {
    let away = &catalog.away;
    let is_wanted = |entry: &&Entry| want.epoch.is_none_or(|epoch| epoch == entry.epoch);
    let entries = catalog.entries(&want.key, want.version).filter(is_wanted);
    // A version that is only partly offered serves only when no complete one does.
    let complete = entries.clone().filter(|entry| want.version.is_none() && entry.is_complete(away));
    let mut choices = complete.chain(entries).map(|entry| choose_in(entry, away, reader, near, want));
    choices.find(|choice| !matches!(choice, Choice::Missing)).unwrap_or(Choice::Missing)
}

/// The visible sources that have not failed this reader.
fn usable<'a>(entry: &'a Entry, away: &'a Away, want: &'a Want) -> impl Iterator<Item = &'a Source> + Clone {
    entry.visible(away).filter(|source| !want.avoid.contains(&source.id))
}

fn choose_in(entry: &Entry, away: &Away, reader: PeerId, near: Option<PeerId>, want: &Want) -> Choice {
    let mut sources: SmallVec<[&Source; 4]> = usable(entry, away, want).collect();
    if sources.is_empty() {
        return Choice::Missing;
    }
    let all = Footprint::whole(&entry.spec);
    let (footprint, whole) = (want.footprint.as_ref().unwrap_or(&all), &all.region);
    let plan = match Plan::new(footprint, &entry.spec) {
        Ok(plan) => plan,
        Err(mismatch) => return Choice::Refused(mismatch),
    };
    let sent = sources.iter().any(|source| source.flags.sent);
    let relays = want.relay && !sent;
    if relays && footprint.spec.raw != entry.spec.raw {
        let (offered, asked) = (&entry.spec, &footprint.spec);
        let error = error!(Mismatch, "the offer is {offered}, which a view of {asked} cannot relay");
        return Choice::Refused(error);
    }

    let load =
        |source: &Source| entry.relay_reads().iter().filter(|read| read.sources.contains(&source.id)).count();
    if sources.len() > 1 {
        let has_near = sources.iter().any(|source| Some(source.id.0) == near);
        sources.sort_by_cached_key(|source| {
            let (copied, remote) = (want.in_place && !source.flags.stored, source.id.0 != reader);
            let far = has_near && source.flags.stored && Some(source.id.0) != near;
            (copied, remote, relays && !source.flags.relay, far, load(source), source.picks)
        });
    }
    let Some(mut chosen) = take_cover(&plan, &sources, whole) else { return Choice::Missing };
    if relays && footprint.region.volume() > 0 && chosen.iter().any(|source| source.id.0 != reader) {
        let replicas = sources.iter().copied().filter(|source| source.flags.relay);
        let free: Vec<_> = replicas.clone().filter(|source| load(source) < RELAY_FANOUT).collect();
        let in_flight = entry.relay_reads().iter().map(|read| &read.region);
        let coming = replicas.map(|source| source.region(whole)).chain(in_flight);
        match take_cover(&plan, &free, whole) {
            Some(from_replicas) => chosen = from_replicas,
            None if plan.cover(coming).is_some() => return Choice::Queued,
            None => {}
        }
    }
    let spread = sent && entry.sources.iter().any(|source| source.flags.shard || source.flags.replica);
    Choice::Found(entry.found(chosen.into_iter().map(|source| source.locate(whole)).collect(), spread))
}

/// The sources that a cover uses. An empty view still takes one, which may be a `send` to be counted.
fn take_cover<'a>(
    plan: &Plan<'_>,
    sources: &[&'a Source],
    whole: &Region,
) -> Option<SmallVec<[&'a Source; 1]>> {
    let pieces = plan.cover(sources.iter().map(|source| source.region(whole)))?;
    let mut used: SmallVec<[_; 1]> = pieces.iter().map(|piece| sources[piece.source]).collect();
    used.dedup_by_key(|source| source.id);
    if used.is_empty() {
        used.push(sources.first()?);
    }
    Some(used)
}

/// Why a key is not found.
pub(super) fn absence(catalog: &Catalog, want: &Want) -> Error {
    let entries = catalog.entries(&want.key, None);
    let mut entries = entries.filter(|entry| usable(entry, &catalog.away, want).next().is_some());
    let named = want.version.and_then(|version| entries.clone().find(|entry| entry.version == version));
    match (want.version, named.or_else(|| entries.next())) {
        (_, None) => error!(NotFound, "nobody offers it"),
        (Some(version), Some(newest)) if named.is_none() => {
            error!(NotFound, "nobody offers version {version}; the newest is {}", newest.version)
        }
        (_, Some(entry)) => error!(NotFound, "the shards of version {} do not cover the view", entry.version),
    }
}
