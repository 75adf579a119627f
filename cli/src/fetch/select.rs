//! Decides which keys a fetch reads, and at which version, waiting until they are all there.
//!
//! The manifest of the checkpoint that the prefix names lists them. Otherwise they are whatever lies under the prefix.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tensorwire::{DType, Peer, Stat, limits::BATCH_KEYS_MAX};

use super::reader::Reader;
use crate::{
    checkpoint::{
        dtype,
        header::{self, Entry, Metadata},
        manifest::{self, Manifest, Mark, Segment},
        prefix::{self, Fit},
    },
    failure::{Exit, Result},
    terminal, units,
};

/// The directory parks waiters by key, not by prefix, so a fetch asks again at growing intervals.
const PAUSE_MIN: Duration = Duration::from_millis(10);
const PAUSE_MAX: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Query {
    /// The checkpoint, or what the keys lie under; the rest of each key is its tensor's name
    pub prefix: String,
    /// How long to wait for the tensors to be published, or `forever`
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = units::parse_seconds)]
    wait: Duration,
    /// Fetch this version [default: the newest that every key has]
    #[arg(long, value_name = "N")]
    version: Option<u64>,
    /// For keys that programs publish: take each key's newest version, even if they differ
    #[arg(long, conflicts_with = "version")]
    mixed_versions: bool,
    /// For keys that programs publish: wait until there are at least this many
    #[arg(long, value_name = "N")]
    count: Option<usize>,
}

/// One key to read, and the tensor that it becomes.
#[derive(Clone)]
pub struct Wanted {
    pub entry: Entry,
    pub stat: Stat,
    /// The key belongs to a file, but is no tensor of the model.
    pub is_part: bool,
}

pub struct SelectedFile {
    pub path: String,
    /// Everything before the tensor data.
    pub head: Vec<u8>,
    pub metadata: Metadata,
    pub tensors: Vec<Wanted>,
}

pub struct Selection {
    pub is_folder: bool,
    pub files: Vec<SelectedFile>,
    /// None where the keys' versions differ.
    pub version: Option<u64>,
    manifest: Option<Stat>,
}

impl Selection {
    fn keys(&self) -> impl Iterator<Item = &Wanted> {
        self.files.iter().flat_map(|file| &file.tensors)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Wanted> {
        self.keys().filter(|wanted| !wanted.is_part)
    }

    pub fn len_bytes(&self) -> u64 {
        self.tensors().fold(0, |sum, tensor| sum.saturating_add(tensor.entry.len_bytes))
    }

    /// Called after the last byte. A transfer is many reads, and between two of them another
    /// publisher may have taken over the same keys and version, or a program may have added keys.
    pub fn still_stands(&self, peer: &Peer, prefix: &str) -> Result<bool> {
        let mut by_version = BTreeMap::<_, Vec<_>>::new();
        for stat in self.keys().map(|wanted| &wanted.stat).chain(&self.manifest) {
            by_version.entry(stat.version).or_default().push(stat);
        }
        let mut withdrawn = None;
        for (version, before) in by_version {
            let keys: Vec<_> = before.iter().map(|stat| &stat.key).collect();
            for (before, now) in before.iter().zip(stat_all(peer, &keys, version)?) {
                match now {
                    Some(now) if now.meta != before.meta => return Ok(false),
                    None if Mark::from_meta(&before.meta).is_some() => {
                        withdrawn = withdrawn.or(Some(*before))
                    }
                    _ => {}
                }
            }
        }
        if let Some(Stat { key, .. }) = withdrawn {
            return Err(Exit::SourceLost.because(format!("key {key:?} was withdrawn during the transfer")));
        }
        if self.manifest.is_some() {
            return Ok(true);
        }
        let read: HashSet<_> = self.tensors().map(|tensor| &tensor.stat.key).collect();
        let belongs = |stat: &Stat| {
            self.version.is_none_or(|version| stat.version == version || stat.versions.contains(&version))
        };
        Ok(list(peer, prefix)?.named.iter().all(|stat| read.contains(&stat.key) || !belongs(stat)))
    }
}

/// One look at the directory: the selection, or what is still missing.
enum Look {
    Ready(Selection),
    Missing(String),
}

pub fn wait(peer: &Peer, query: &Query, reader: &mut Reader) -> Result<Selection> {
    let started = Instant::now();
    let mut pause = PAUSE_MIN;
    let mut announced = false;
    loop {
        let look = match find_manifest(peer, query)? {
            Some((prefix, manifest)) => from_manifest(peer, &prefix, &manifest, reader)?,
            None => from_listing(peer, query, reader)?,
        };
        let missing = match look {
            Look::Ready(selection) => match (selection.tensors().count(), query.count) {
                (found, Some(count)) if found < count => {
                    format!("only {found} of {count} keys are under {:?}", query.prefix)
                }
                _ => return Ok(selection),
            },
            Look::Missing(missing) => missing,
        };
        let left = query.wait.saturating_sub(started.elapsed());
        if left.is_zero() {
            let waited = query.wait.as_secs_f64();
            return Err(Exit::NotFound.because(format!("{missing} (after --wait {waited})")));
        }
        if !announced {
            terminal::remark("waiting", missing);
            announced = true;
        }
        thread::sleep(pause.min(left));
        pause = PAUSE_MAX.min(pause * 2);
    }
}

/// The prefix and manifest of the checkpoint that the user means, which for `m` may be `m/`.
fn find_manifest(peer: &Peer, query: &Query) -> Result<Option<(String, Stat)>> {
    let manifests = peer.list(&manifest::key(&query.prefix))?;
    let prefixes = manifests.iter().filter_map(|stat| manifest::strip_reserved(&stat.key));
    let meant: Vec<_> = prefixes.filter(|own| prefix::stands_for(&query.prefix, own)).collect();
    let own = match meant[..] {
        [] => return Ok(None),
        [first, second, ..] if first != query.prefix => {
            return Err(Exit::Usage.because(format!("{:?} may mean {first:?} or {second:?}", query.prefix)));
        }
        [own, ..] => own,
    };
    Ok(peer.stat([manifest::key(own)], query.version)?.pop().flatten().map(|stat| (own.into(), stat)))
}

/// Whether a checkpoint at exactly this prefix and version has its manifest and every tensor.
pub fn is_whole(peer: &Peer, prefix: &str, version: u64) -> Result<bool> {
    let Some(stat) = peer.stat([manifest::key(prefix)], Some(version))?.pop().flatten() else {
        return Ok(false);
    };
    Ok(matches!(from_manifest(peer, prefix, &stat, &mut Reader::new(peer))?, Look::Ready(_)))
}

fn from_manifest(peer: &Peer, prefix: &str, stat: &Stat, reader: &mut Reader) -> Result<Look> {
    let Stat { key, version, .. } = stat;
    let Some(mark) = Mark::from_meta(&stat.meta).filter(|_| stat.len_bytes <= manifest::BYTES_MAX) else {
        return Err(Exit::BadInput.because(format!(
            "key {key:?} is not a manifest that this tensorwire can read; use the publisher's release"
        )));
    };
    let has_changed = || {
        Ok::<_, tensorwire::Error>(
            peer.stat([key], Some(*version))?[0].as_ref().is_none_or(|now| now.meta != stat.meta),
        )
    };
    let manifest = match reader.get(stat) {
        Ok(bytes) => Manifest::decode(&bytes)?,
        // Nothing is written yet, so a publisher that restarts within the wait still serves.
        Err(lost) if lost.exit == Exit::SourceLost && has_changed()? => {
            return Ok(Look::Missing(format!("the publisher of {prefix:?} has gone")));
        }
        Err(failure) => return Err(failure),
    };
    if manifest.mark != mark {
        return Ok(Look::Missing(format!("{prefix:?} is being published anew")));
    }

    let mut files = Vec::new();
    for (position, file) in manifest.files.into_iter().enumerate() {
        let (metadata, segments) = file.segments(prefix, position)?;
        let stats = stat_all(peer, &Vec::from_iter(segments.iter().map(|segment| &segment.key)), *version)?;
        let mut tensors = Vec::with_capacity(segments.len());
        for (Segment { key, entry, is_part }, found) in segments.into_iter().zip(stats) {
            let Some(stat) = found.filter(|found| found.meta == stat.meta) else {
                return Ok(Look::Missing(format!(
                    "key {key:?}, version {version}, was deleted from the checkpoint, or was evicted or replaced"
                )));
            };
            tensors.push(Wanted { entry, stat, is_part });
        }
        files.push(SelectedFile { path: file.path, head: file.head, metadata, tensors });
    }
    let is_folder = manifest.is_folder;
    Ok(Look::Ready(Selection { is_folder, files, version: Some(*version), manifest: Some(stat.clone()) }))
}

fn from_listing(peer: &Peer, query: &Query, reader: &mut Reader) -> Result<Look> {
    let prefix = &query.prefix;
    let Listing { named: listing, passed_over } = list(peer, prefix)?;
    if listing.is_empty() {
        let hint = passed_over.map_or(String::new(), |note| format!(", {note}"));
        return Ok(Look::Missing(format!("nothing is published under {prefix:?}{hint}")));
    }
    let stats = match pin_versions(peer, query, &listing)? {
        Ok(stats) => stats,
        Err(missing) => return Ok(Look::Missing(missing)),
    };

    // The prefix cuts into checkpoints or spans them. Each is whole once its manifest is there.
    let checkpoints: BTreeSet<_> = stats
        .iter()
        .filter(|stat| !manifest::is_reserved(&stat.key))
        .filter_map(|stat| {
            let own_prefix = stat.key.get(..Mark::from_meta(&stat.meta)?.prefix_bytes)?;
            Some((own_prefix, stat.version, &stat.meta))
        })
        .collect();
    for &(own_prefix, version, meta) in &checkpoints {
        let found = peer.stat([manifest::key(own_prefix)], Some(version))?.pop().flatten();
        let Some(found) =
            found.filter(|found| !prefix::stands_for(prefix, own_prefix) && found.meta == *meta)
        else {
            return Ok(Look::Missing(format!("{own_prefix:?} is only partly published")));
        };
        // A stored manifest can outlast some of its tensors.
        if found.stored
            && let missing @ Look::Missing(_) = from_manifest(peer, own_prefix, &found, reader)?
        {
            return Ok(missing);
        }
    }
    // The first listing may have caught a checkpoint that has only since become whole.
    if !list(peer, prefix)?.named.iter().map(|stat| &stat.key).eq(stats.iter().map(|stat| &stat.key)) {
        return Ok(Look::Missing(format!("the keys under {prefix:?} are still changing")));
    }
    if let Some(note) = passed_over {
        terminal::remark("note", note);
    }

    let version = Some(stats[0].version).filter(|&v| stats.iter().all(|stat| stat.version == v));
    // Of `smol/w` under `smol`, the name is `w`.
    let lacks_separator = prefix::ends_in_word(prefix)
        && !stats.iter().any(|stat| stat.key[prefix.len()..].starts_with(char::is_alphanumeric));
    let tensors = stats.into_iter().map(|stat| describe(stat, prefix, lacks_separator));
    let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
    align(&mut tensors);
    let metadata = Metadata::new();
    let head = header::write(&metadata, tensors.iter().map(|tensor| &tensor.entry))
        .map_err(|reason| Exit::Other.because(format!("cannot write {prefix:?}: {reason}")))?;
    let files = vec![SelectedFile { path: "model.safetensors".into(), head, metadata, tensors }];
    Ok(Look::Ready(Selection { is_folder: false, files, version, manifest: None }))
}

/// Widest elements first, which keeps every tensor aligned in a file that has no gaps.
pub fn align(tensors: &mut [Wanted]) {
    tensors.sort_by_key(|tensor| Reverse(tensor.entry.stored_dtype.bitsize()));
}

/// Describes each listed key at the version to read, or says what is missing.
fn pin_versions(
    peer: &Peer,
    query: &Query,
    listing: &[Stat],
) -> Result<std::result::Result<Vec<Stat>, String>> {
    if let Some(stat) = listing.iter().find(|stat| !stat.complete) {
        return Ok(Err(format!("some shards of key {:?} are not published", stat.key)));
    }
    if query.mixed_versions {
        return Ok(Ok(listing.to_vec()));
    }
    let newest = listing.iter().max_by_key(|stat| stat.version).expect("the listing has keys");
    let all_have = |version: &u64| listing.iter().all(|stat| stat.versions.contains(version));
    let shared = || newest.versions.iter().copied().rfind(all_have);
    let version = query.version.or_else(shared).unwrap_or(newest.version);

    let keys: Vec<&Arc<str>> = listing.iter().map(|stat| &stat.key).collect();
    let mut stats = Vec::with_capacity(keys.len());
    for (key, stat) in keys.iter().zip(stat_all(peer, &keys, version)?) {
        match stat.filter(|stat| stat.complete) {
            Some(stat) => stats.push(stat),
            None if query.version.is_some() => {
                return Ok(Err(format!("key {key:?} has no complete version {version}")));
            }
            None => {
                return Ok(Err(format!(
                    "the keys share no version: {:?} has version {version} and {key:?} does not; \
                     --mixed-versions takes the newest of each",
                    newest.key
                )));
            }
        }
    }
    if query.version.is_none() && version < newest.version {
        let behind = listing.iter().filter(|stat| stat.version < newest.version).count();
        let (newest, behind) = (newest.version, units::count(behind, "key"));
        terminal::remark("note", format!("version {newest} lacks {behind}; taking {version}"));
    }
    Ok(Ok(stats))
}

fn describe(stat: Stat, prefix: &str, lacks_separator: bool) -> Result<Wanted> {
    let key = &stat.key;
    if stat.sent {
        return Err(Exit::Other.because(format!(
            "key {key:?} is a hand-off (`send`), and reading it would take it from its reader; \
             choose a prefix without it"
        )));
    }
    let (dtype, shape) =
        if stat.raw { (DType::U8, vec![stat.len_bytes]) } else { (stat.dtype, stat.shape.clone()) };
    let (stored_dtype, stored_shape) = dtype::to_stored(dtype, &shape).ok_or_else(|| {
        Exit::Other.because(format!("key {key:?} is {dtype}, which safetensors cannot hold"))
    })?;
    let mut rest = key[prefix.len()..].chars();
    if lacks_separator {
        rest.next();
    }
    let name = match rest.as_str() {
        "" => key.rsplit('/').find(|part| !part.is_empty()).unwrap_or(key),
        name => name,
    };
    let (name, len_bytes) = (name.to_owned(), stat.len_bytes);
    Ok(Wanted {
        entry: Entry { name, stored_dtype, stored_shape, dtype, shape, len_bytes },
        stat,
        is_part: false,
    })
}

struct Listing {
    named: Vec<Stat>,
    /// A remark on the keys that only begin with the prefix.
    passed_over: Option<String>,
}

fn list(peer: &Peer, prefix: &str) -> Result<Listing> {
    let judged = prefix::judge(prefix, peer.list(prefix)?);
    // A program may have put its prefix straight before its names, but then before all of them.
    let wanted = if judged.iter().any(|(fit, _)| *fit == Fit::Whole) { Fit::Whole } else { Fit::Partial };
    let (named, others): (Vec<_>, Vec<_>) = judged.into_iter().partition(|(fit, _)| *fit == wanted);
    let named = named.into_iter().map(|(_, stat)| stat).collect();
    Ok(Listing { named, passed_over: prefix::passed_over(prefix, &others) })
}

pub fn stat_all(peer: &Peer, keys: &[impl AsRef<str>], version: u64) -> Result<Vec<Option<Stat>>> {
    let mut stats = Vec::with_capacity(keys.len());
    for batch in keys.chunks(BATCH_KEYS_MAX) {
        stats.extend(peer.stat(batch, Some(version))?);
    }
    Ok(stats)
}
