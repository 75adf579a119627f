//! What callers have offered and been told, and what the promises then allow.
//!
//! It knows only what the callers do, and when an owner's answer was sent. It never looks into an engine.

use std::ops::Range;

use super::memory::{self, Buffer, OFFSET_MAX};
use super::random::index;
use super::scenario::{KeySpec, Scenario, Time};
use crate::memory::Tensor;

/// Counts the turns and calls of all processes, and so orders them.
pub(super) type StepNumber = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Invariant {
    RightBytes,
    /// An error is of a kind that the circumstances explain.
    TypedError,
    EndedMeansUntouched,
    /// No read succeeds once `withdraw`, `delete` or a replacement has returned.
    GoneMeansGone,
    /// A `send` is taken by no more than its readers, and succeeds only if they took it.
    SendsAreCounted,
    /// A value that is not evictable, or an offer of a live owner, can still be read.
    NothingIsLost,
    /// No fetch is told that such a key is missing, because its leader is new or by the source that has it.
    NothingIsMissed,
    /// An unlisted offer is found only at its owner.
    UnlistedIsUnseen,
    NoHang,
    NothingIsLeft,
}

/// How much a run has exercised.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Counts {
    pub ops: u64,
    pub faults: u64,
    pub reads: u64,
    pub failures: u64,
    pub sends: u64,
    /// The reads that named their source, and the sends that were unlisted.
    pub direct_reads: u64,
    pub unlisted_sends: u64,
    /// Keys that had to be there at the end, and were.
    pub survivors: u64,
    /// Those of them that had been listed by an earlier leader.
    pub inherited: u64,
    pub microseconds: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.ops += other.ops;
        self.faults += other.faults;
        self.reads += other.reads;
        self.failures += other.failures;
        self.sends += other.sends;
        self.direct_reads += other.direct_reads;
        self.unlisted_sends += other.unlisted_sends;
        self.survivors += other.survivors;
        self.inherited += other.inherited;
        self.microseconds += other.microseconds;
    }
}

/// The bytes of one offer or put, or of the shards and replicas of one version. No two are equal.
#[derive(Debug, Default)]
pub(super) struct Content {
    pub key: usize,
    pub version: u64,
    made: StepNumber,
    pub made_at: Time,
    pub is_unlisted: bool,
    /// When a `delete` or a replacement that came after it returned, and whether that waited for its owners.
    pub removed: Option<(StepNumber, bool)>,
    reads: u32,
}

impl Content {
    /// `None` names every version.
    pub fn is_named(&self, key: usize, version: Option<u64>) -> bool {
        self.key == key && version.is_none_or(|named| named == self.version)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum SourceKind {
    #[default]
    Published,
    Sent,
    Relayed,
    /// `stores` are the processes that have it for good, unless it is evictable or expires.
    Stored {
        stores: [Option<usize>; 2],
    },
}

#[derive(Debug, Default)]
pub(super) struct Source {
    pub key: usize,
    /// `None` for a relay whose fetch is running.
    pub content: Option<usize>,
    pub kind: SourceKind,
    pub process: usize,
    /// `None` for a slot that is filled in place.
    pub buffer: Option<usize>,
    /// When a `withdraw` could first find it.
    pub offered: StepNumber,
    /// When its `publish` or `put` returned, also if it is unlisted.
    pub listed: Option<StepNumber>,
    pub withdrawing: bool,
    /// When its caller knew it to have ended.
    pub ended: Option<StepNumber>,
    /// The reads of a `send` that took some of this shard.
    reads: u32,
}

impl Source {
    pub fn stands(&self) -> bool {
        self.listed.is_some() && self.ended.is_none()
    }
}

#[derive(Debug)]
pub(super) struct Deletion {
    pub key: usize,
    pub version: Option<u64>,
    /// One that fails may take effect at any time.
    pub succeeded: Option<StepNumber>,
}

#[derive(Debug)]
pub(super) struct Skip {
    pub key: usize,
    /// The process that it named as its source.
    pub from: Option<usize>,
    pub wait: Time,
    /// One that fails may take effect at any time.
    pub succeeded_at: Option<Time>,
}

/// A key of a fetch, get or pin that has succeeded.
pub(super) struct Read<'a> {
    pub key: usize,
    pub version: Option<u64>,
    /// The process that it named as its source.
    pub from: Option<usize>,
    pub tensor: &'a Tensor,
    pub range: Range<usize>,
    pub started: StepNumber,
    /// Its last verdict was given no earlier.
    pub judged: StepNumber,
    /// That verdict was also its grant.
    pub inline: bool,
}

#[derive(Default)]
pub(super) struct Oracle {
    pub step: StepNumber,
    pub now: Time,
    pub broken: Option<(Invariant, String)>,
    pub counts: Counts,
    keys: Vec<KeySpec>,
    readers: u32,
    /// Where the first content lies in the noise. Each later one lies a byte further.
    first_offset: usize,
    pub contents: Vec<Content>,
    pub sources: Vec<Source>,
    pub buffers: Vec<Buffer>,
    pub deletions: Vec<Deletion>,
    pub skips: Vec<Skip>,
    /// The key and the sender of each place in a whole `send` that only a direct skip can have taken.
    skipped_places: Vec<(usize, usize)>,
    /// A machine was suspended, so a skip may have stayed for longer than its `wait`.
    pub stopped_a_clock: bool,
    /// A connection to the leader was reset. The leader may have ended a lease before its holder heard of that.
    pub lost_a_session: bool,
}

impl Oracle {
    pub fn new(scenario: &Scenario) -> Self {
        let first_offset = index(OFFSET_MAX / 2);
        Self { keys: scenario.keys.clone(), readers: scenario.readers, first_offset, ..Self::default() }
    }

    pub fn report(&mut self, invariant: Invariant, how: String) {
        self.broken.get_or_insert((invariant, how));
    }

    pub fn add_content(&mut self, key: usize, version: u64) -> usize {
        let content = Content { key, version, made: self.step, made_at: self.now, ..Content::default() };
        self.contents.push(content);
        self.contents.len() - 1
    }

    pub fn bytes(&self, content: usize, range: &Range<usize>) -> &'static [u8] {
        memory::content(self.first_offset + content, range)
    }

    pub fn add_buffer(&mut self, range: Range<usize>, content: Option<usize>) -> usize {
        let bytes = content.map(|content| self.bytes(content, &range));
        self.buffers.push(Buffer::new(range, bytes));
        self.buffers.len() - 1
    }

    pub fn add_source(
        &mut self,
        key: usize,
        content: Option<usize>,
        kind: SourceKind,
        process: usize,
        buffer: Option<usize>,
    ) -> usize {
        let offered = if kind == SourceKind::Relayed { StepNumber::MAX } else { self.step };
        self.sources.push(Source { key, content, kind, process, buffer, offered, ..Source::default() });
        self.sources.len() - 1
    }

    /// Its memory is the caller's again. What a store has copied stays.
    pub fn end_source(&mut self, source: usize) {
        let source = &mut self.sources[source];
        if let Some(buffer) = source.buffer {
            self.buffers[buffer].reuse();
        }
        if !matches!(source.kind, SourceKind::Stored { .. }) {
            source.ended.get_or_insert(self.step);
        }
    }

    /// The offers that a `withdraw` ends, if it started at that step.
    pub fn withdrawn_by(
        &self,
        process: usize,
        key: usize,
        version: Option<u64>,
        started: StepNumber,
    ) -> Vec<usize> {
        let is_ended = |source: &Source| {
            source.process == process
                && source.offered < started
                && !matches!(source.kind, SourceKind::Stored { .. })
                && source.content.is_some_and(|content| self.contents[content].is_named(key, version))
        };
        (0..self.sources.len()).filter(|&source| is_ended(&self.sources[source])).collect()
    }

    /// Its sources, without the relays.
    fn origins(&self, content: usize) -> impl Iterator<Item = &Source> {
        let sources = self.sources.iter().filter(move |source| source.content == Some(content));
        sources.filter(|source| source.kind != SourceKind::Relayed)
    }

    /// Whether all of a content was listed before that step.
    fn was_listed(&self, content: usize, step: StepNumber) -> bool {
        !self.contents[content].is_unlisted
            && self.origins(content).all(|source| source.listed.is_some_and(|listed| listed < step))
    }

    /// The part of its key that an offer has.
    pub fn range_of(&self, source: &Source) -> Range<usize> {
        source.buffer.map_or(0..self.keys[source.key].len, |buffer| self.buffers[buffer].range.clone())
    }

    /// A `delete`, or else a replacement, that started at that step has succeeded.
    pub fn remove(&mut self, key: usize, version: Option<u64>, started: StepNumber, is_delete: bool) {
        for index in 0..self.contents.len() {
            if self.contents[index].is_named(key, version) && self.was_listed(index, started) {
                self.contents[index].removed.get_or_insert((self.step, is_delete));
            }
        }
    }

    /// Returns the content that it got.
    pub fn check_read(&mut self, read: &Read<'_>) -> Option<usize> {
        let (name, version) = (self.keys[read.key].name, read.version);
        let Some(index) = (0..self.contents.len()).find(|&index| {
            (self.contents[index].key, Some(self.contents[index].version)) == (read.key, version)
                && memory::holds(read.tensor, self.bytes(index, &read.range))
        }) else {
            let how = format!("a read of {name} got bytes that were never version {version:?}");
            self.report(Invariant::RightBytes, how);
            return None;
        };
        self.counts.reads += 1;
        self.counts.direct_reads += u64::from(read.from.is_some());
        self.contents[index].reads += 1;
        let may_have_served = |source: &Source| {
            let range = self.range_of(source);
            let is_stored = matches!(source.kind, SourceKind::Stored { .. });
            source.key == read.key
                && source.content.is_none_or(|content| content == index)
                && range.start.max(read.range.start) < range.end.min(read.range.end)
                && read.from.is_none_or(|from| from == source.process && !is_stored)
        };
        let served = (0..self.sources.len()).filter(|&source| may_have_served(&self.sources[source]));
        let (mut stood, mut most_reads) = (false, 0);
        for source in served.collect::<Vec<_>>() {
            let source = &mut self.sources[source];
            source.reads += u32::from(source.kind == SourceKind::Sent);
            stood |= source.ended.is_none_or(|ended| ended >= read.judged);
            most_reads = most_reads.max(source.reads);
        }
        let content = &self.contents[index];
        // A store lets readers in flight finish, and so does an owner without a lease once it has granted.
        let is_fenced = read.inline
            && !self.lost_a_session
            && self.origins(index).all(|source| source.kind == SourceKind::Published);
        let was_removed = content.removed.is_some_and(|(at, confirmed)| {
            at < if confirmed && is_fenced { read.judged } else { read.started }
        });
        if content.is_unlisted && read.from.is_none() {
            let how = format!("content {index} of {name} is unlisted, and was read without a source");
            self.report(Invariant::UnlistedIsUnseen, how);
        } else if !stood || was_removed {
            let cause = if stood { "been deleted or replaced" } else { "ended" };
            let how = format!("content {index} of {name} was read after it had {cause}");
            self.report(Invariant::GoneMeansGone, how);
        } else if most_reads > self.readers {
            let how = format!("content {index} of {name} went to a reader too many");
            self.report(Invariant::SendsAreCounted, how);
        }
        Some(index)
    }

    /// A key of a fetch has failed. It must not have left what the owner's memory held next.
    pub fn check_failed_read(&mut self, read: &Read<'_>) {
        let of_key = (0..self.contents.len()).filter(|&index| self.contents[index].key == read.key);
        let offered: Vec<_> = of_key.map(|index| self.bytes(index, &read.range)).collect();
        if memory::has_leak(read.tensor, &offered) {
            let name = self.keys[read.key].name;
            let how = format!("a failed read of {name} left bytes that were never offered");
            self.report(Invariant::RightBytes, how);
        }
    }

    /// A `send` has succeeded.
    pub fn check_send(&mut self, source: usize) {
        let Source { key, content, process, .. } = self.sources[source];
        let index = content.expect("only a relay has none");
        let Content { reads, made_at, is_unlisted, .. } = self.contents[index];
        // The sender had a direct skip before it answered, and its clock is less than a tenth slow.
        let has_expired = |skip: &Skip| {
            !self.stopped_a_clock && skip.succeeded_at.is_some_and(|at| at + skip.wait * 11 / 10 < made_at)
        };
        let of_key = || self.skips.iter().filter(|skip| skip.key == key);
        let direct = || of_key().filter(|skip| skip.from == Some(process));
        let through_directory = of_key().filter(|skip| skip.from.is_none() && !is_unlisted).count();
        let skips = through_directory + direct().filter(|skip| !has_expired(skip)).count();
        if through_directory == 0 && !self.keys[key].spread {
            self.skipped_places.extend((reads..self.readers).map(|_| (key, process)));
        }
        let places = self.skipped_places.iter().filter(|&&place| place == (key, process)).count();
        let is_overdrawn = places > direct().count();
        self.counts.sends += 1;
        self.counts.unlisted_sends += u64::from(is_unlisted);
        if reads + (skips as u32) < self.readers {
            let how = format!(
                "the send of content {index} succeeded after {reads} reads and at most {skips} skips"
            );
            self.report(Invariant::SendsAreCounted, how);
        } else if is_overdrawn {
            let how = format!("the send of content {index} counted a skip that an earlier one had used up");
            self.report(Invariant::SendsAreCounted, how);
        }
    }

    /// The directory has said that a version of a key exists.
    pub fn check_listed(&mut self, key: usize, version: u64) {
        if !self.contents.iter().any(|content| content.is_named(key, Some(version)) && !content.is_unlisted) {
            let how = format!("the directory has version {version} of {}", self.keys[key].name);
            self.report(Invariant::UnlistedIsUnseen, how);
        }
    }

    /// Whether its key and version must be in the directory once every fault is over, if these owners keep what they have.
    pub fn is_owed(&self, index: usize, keeps: impl Fn(usize) -> bool) -> bool {
        let Content { key, version, made, .. } = self.contents[index];
        let is_kept = |source: &Source| matches!(source.kind, SourceKind::Stored { stores } if stores.into_iter().flatten().any(&keeps));
        let stands = |source: &Source| {
            let is_offered = source.kind == SourceKind::Published && source.stands() && !source.withdrawing;
            (is_offered && keeps(source.process)) || (source.listed.is_some() && is_kept(source))
        };
        let may_delete = |deletion: &Deletion| {
            self.contents[index].is_named(deletion.key, deletion.version)
                && deletion.succeeded.is_none_or(|at| at >= made)
        };
        // Even an earlier offer may arrive later, and takes the place of one whose owner is away.
        let may_displace = |other: usize| {
            self.contents[other].is_named(key, Some(version))
                && other != index
                && !self.contents[other].is_unlisted
                && !self.origins(other).all(is_kept)
        };
        !self.contents[index].is_unlisted
            && self.origins(index).all(stands)
            && !self.deletions.iter().any(may_delete)
            && !(0..self.contents.len()).any(may_displace)
    }

    /// The content that a fetch which started at that step wants, if that was listed and there is no other.
    pub fn only_match(&self, key: usize, version: Option<u64>, started: StepNumber) -> Option<usize> {
        let mut matches =
            (0..self.contents.len()).filter(|&index| self.contents[index].is_named(key, version));
        matches.next().filter(|&index| matches.next().is_none() && self.was_listed(index, started))
    }

    /// Whether no other content has its key and version, and so may have replaced it.
    pub fn is_only_one(&self, index: usize) -> bool {
        let Content { key, version, .. } = self.contents[index];
        self.contents.iter().filter(|content| content.is_named(key, Some(version))).count() == 1
    }

    /// Every peer has closed.
    pub fn check_memory(&mut self) {
        if let Some(buffer) = self.buffers.iter().position(Buffer::was_touched_after_reuse) {
            let how = format!("buffer {buffer} was written after its op had ended");
            self.report(Invariant::EndedMeansUntouched, how);
        }
    }
}
