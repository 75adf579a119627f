//! Decides which keys a fetch reads, and at which version, waiting until they are all there.
//!
//! A manifest at exactly the prefix lists them. Otherwise they are whatever lies under the prefix.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tensorwire::{DType, Peer, Stat, limits::BATCH_KEYS_MAX};

use super::{Args, transfer::Transfer};
use crate::{
    checkpoint::{
        dtype,
        header::{self, Entry, Metadata},
        manifest::{self, Manifest, Mark},
    },
    failure::{Exit, Failure, Result},
    terminal, units,
};

/// The directory parks waiters by key, not by prefix, so a fetch asks again at growing intervals.
const PAUSE_MIN: Duration = Duration::from_millis(10);
const PAUSE_MAX: Duration = Duration::from_millis(500);

/// One key to read, and the tensor that it becomes.
#[derive(Clone)]
pub struct Wanted {
    pub entry: Entry,
    pub stat: Stat,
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
    has_manifest: bool,
}

impl Selection {
    pub fn tensors(&self) -> impl Iterator<Item = &Wanted> {
        self.files.iter().flat_map(|file| &file.tensors)
    }

    pub fn len_bytes(&self) -> u64 {
        self.tensors().fold(0, |sum, tensor| sum.saturating_add(tensor.entry.len_bytes))
    }

    /// Called after the last byte. A transfer is many reads, and between two of them another
    /// publisher may have taken over the same keys and version, or a program may have added keys.
    pub fn still_stands(&self, peer: &Peer, prefix: &str) -> Result<bool> {
        let mut by_version = BTreeMap::<_, Vec<_>>::new();
        for tensor in self.tensors() {
            by_version.entry(tensor.stat.version).or_default().push(&tensor.stat);
        }
        for (version, before) in by_version {
            let keys: Vec<_> = before.iter().map(|stat| &stat.key).collect();
            for (before, now) in before.iter().zip(stat_all(peer, &keys, version)?) {
                match now {
                    Some(now) if now.meta != before.meta => return Ok(false),
                    None if Mark::from_meta(&before.meta).is_some() => {
                        return Err(Exit::SourceLost
                            .because(format!("key {:?} was withdrawn during the transfer", before.key)));
                    }
                    _ => {}
                }
            }
        }
        if self.has_manifest {
            return Ok(true);
        }
        let read: HashSet<_> = self.tensors().map(|tensor| &tensor.stat.key).collect();
        let belongs = |stat: &Stat| {
            self.version.is_none_or(|version| stat.version == version || stat.versions.contains(&version))
        };
        Ok(list(peer, prefix)?.iter().all(|stat| read.contains(&stat.key) || !belongs(stat)))
    }
}

/// One look at the directory: the selection, or what is still missing.
enum Look {
    Ready(Selection),
    Missing(String),
}

pub fn wait(peer: &Peer, args: &Args, transfer: &mut Transfer) -> Result<Selection> {
    let started = Instant::now();
    let mut pause = PAUSE_MIN;
    let mut announced = false;
    loop {
        let look = match peer.stat([manifest::key(&args.prefix)], args.version)?.pop().flatten() {
            Some(manifest) => from_manifest(peer, &args.prefix, &manifest, transfer)?,
            None => from_listing(peer, args, transfer)?,
        };
        let missing = match look {
            Look::Ready(selection) => match (selection.tensors().count(), args.count) {
                (found, Some(count)) if found < count => {
                    format!("only {found} of {count} keys are under {:?}", args.prefix)
                }
                _ => return Ok(selection),
            },
            Look::Missing(missing) => missing,
        };
        let left = args.wait.saturating_sub(started.elapsed());
        if left.is_zero() {
            let waited = args.wait.as_secs_f64();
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

/// Whether a checkpoint at exactly this prefix and version has its manifest and every tensor.
pub fn is_whole(peer: &Peer, prefix: &str, version: u64) -> Result<bool> {
    let Some(stat) = peer.stat([manifest::key(prefix)], Some(version))?.pop().flatten() else {
        return Ok(false);
    };
    Ok(matches!(from_manifest(peer, prefix, &stat, &mut Transfer::new(peer))?, Look::Ready(_)))
}

fn from_manifest(peer: &Peer, prefix: &str, stat: &Stat, transfer: &mut Transfer) -> Result<Look> {
    let Stat { key, version, .. } = stat;
    let Some(mark) = Mark::from_meta(&stat.meta).filter(|_| stat.len_bytes <= manifest::BYTES_MAX) else {
        return Err(Exit::BadInput.because(format!(
            "key {key:?} is not a manifest that this tensorwire can read; use the publisher's release"
        )));
    };
    let manifest = match transfer.get(stat) {
        Ok(bytes) => Manifest::decode(&bytes)?,
        // Nothing is written yet, so a publisher that restarts within the wait still serves.
        Err(lost)
            if lost.exit == Exit::SourceLost && !peer.exists([key], Some(*version), Duration::ZERO)?[0] =>
        {
            return Ok(Look::Missing(format!("the publisher of {prefix:?} has gone")));
        }
        Err(failure) => return Err(failure),
    };
    if manifest.mark != mark {
        return Ok(Look::Missing(format!("{prefix:?} is being published anew")));
    }

    let mut files = Vec::new();
    for file in manifest.files {
        let (mut metadata, mut tensors) = (Metadata::new(), Vec::new());
        if file.is_safetensors {
            let header =
                header::parse(&file.head).map_err(|reason| Failure::bad_input(file.path.as_ref(), reason))?;
            metadata = header.metadata;
            let key_of = |entry: &Entry| format!("{prefix}{}", entry.name);
            let keys: Vec<_> = header.tensors.iter().map(key_of).collect();
            for (entry, found) in header.tensors.into_iter().zip(stat_all(peer, &keys, *version)?) {
                let Some(stat) = found.filter(|found| found.meta == stat.meta) else {
                    return Ok(Look::Missing(format!(
                        "key {:?}, version {version}, was deleted from the checkpoint, or was evicted or replaced",
                        key_of(&entry)
                    )));
                };
                tensors.push(Wanted { entry, stat });
            }
        }
        files.push(SelectedFile { path: file.path, head: file.head, metadata, tensors });
    }
    let is_folder = manifest.is_folder;
    Ok(Look::Ready(Selection { is_folder, files, version: Some(*version), has_manifest: true }))
}

fn from_listing(peer: &Peer, args: &Args, transfer: &mut Transfer) -> Result<Look> {
    let prefix = &args.prefix;
    let listing = list(peer, prefix)?;
    if listing.is_empty() {
        return Ok(Look::Missing(format!("nothing is published under {prefix:?}")));
    }
    let stats = match pin_versions(peer, args, &listing)? {
        Ok(stats) => stats,
        Err(missing) => return Ok(Look::Missing(missing)),
    };

    // The prefix cuts into checkpoints or spans them. Each is whole once its manifest is there.
    let checkpoints: BTreeSet<_> = stats
        .iter()
        .filter_map(|stat| {
            let own_prefix = stat.key.get(..Mark::from_meta(&stat.meta)?.prefix_bytes)?;
            Some((own_prefix, stat.version, &stat.meta))
        })
        .collect();
    for &(own_prefix, version, meta) in &checkpoints {
        let found = peer.stat([manifest::key(own_prefix)], Some(version))?.pop().flatten();
        let Some(found) = found.filter(|found| own_prefix != prefix && found.meta == *meta) else {
            return Ok(Look::Missing(format!("{own_prefix:?} is only partly published")));
        };
        // A stored manifest can outlast some of its tensors.
        if found.stored
            && let missing @ Look::Missing(_) = from_manifest(peer, own_prefix, &found, transfer)?
        {
            return Ok(missing);
        }
    }
    // The first listing may have caught a checkpoint that has only since become whole.
    if !list(peer, prefix)?.iter().map(|stat| &stat.key).eq(stats.iter().map(|stat| &stat.key)) {
        return Ok(Look::Missing(format!("the keys under {prefix:?} are still changing")));
    }
    if let Some((own_prefix, ..)) = checkpoints.first()
        && own_prefix.strip_suffix('/') == Some(prefix)
    {
        let warning = format!("names will begin with \"/\"; did you mean {own_prefix:?}?");
        terminal::remark("warning", warning);
    }

    let version = Some(stats[0].version).filter(|&v| stats.iter().all(|stat| stat.version == v));
    let tensors = stats.into_iter().map(|stat| describe(stat, prefix));
    let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
    align(&mut tensors);
    let metadata = Metadata::new();
    let head = header::write(&metadata, tensors.iter().map(|tensor| &tensor.entry))
        .map_err(|reason| Exit::Other.because(format!("cannot write {prefix:?}: {reason}")))?;
    let files = vec![SelectedFile { path: "model.safetensors".into(), head, metadata, tensors }];
    Ok(Look::Ready(Selection { is_folder: false, files, version, has_manifest: false }))
}

/// Widest elements first, which keeps every tensor aligned in a file that has no gaps.
pub fn align(tensors: &mut [Wanted]) {
    tensors.sort_by_key(|tensor| Reverse(tensor.entry.stored_dtype.bitsize()));
}

/// Describes each listed key at the version to read, or says what is missing.
fn pin_versions(
    peer: &Peer,
    args: &Args,
    listing: &[Stat],
) -> Result<std::result::Result<Vec<Stat>, String>> {
    if let Some(stat) = listing.iter().find(|stat| !stat.complete) {
        return Ok(Err(format!("some shards of key {:?} are not published", stat.key)));
    }
    if args.mixed_versions {
        return Ok(Ok(listing.to_vec()));
    }
    let newest = listing.iter().max_by_key(|stat| stat.version).expect("the listing has keys");
    let all_have = |version: &u64| listing.iter().all(|stat| stat.versions.contains(version));
    let shared = || newest.versions.iter().copied().rfind(all_have);
    let version = args.version.or_else(shared).unwrap_or(newest.version);

    let keys: Vec<&Arc<str>> = listing.iter().map(|stat| &stat.key).collect();
    let mut stats = Vec::with_capacity(keys.len());
    for (key, stat) in keys.iter().zip(stat_all(peer, &keys, version)?) {
        match stat.filter(|stat| stat.complete) {
            Some(stat) => stats.push(stat),
            None if args.version.is_some() => {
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
    if args.version.is_none() && version < newest.version {
        let behind = listing.iter().filter(|stat| stat.version < newest.version).count();
        let (newest, behind) = (newest.version, units::count(behind, "key"));
        terminal::remark("note", format!("version {newest} lacks {behind}; taking {version}"));
    }
    Ok(Ok(stats))
}

fn describe(stat: Stat, prefix: &str) -> Result<Wanted> {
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
    let name = match key.strip_prefix(prefix) {
        Some(name) if !name.is_empty() => name,
        _ => key.rsplit('/').find(|part| !part.is_empty()).unwrap_or(key),
    };
    let (name, len_bytes) = (name.to_owned(), stat.len_bytes);
    Ok(Wanted { entry: Entry { name, stored_dtype, stored_shape, dtype, shape, len_bytes }, stat })
}

fn list(peer: &Peer, prefix: &str) -> Result<Vec<Stat>> {
    let mut listing = peer.list(prefix)?;
    listing.retain(|stat| !manifest::is_reserved(&stat.key));
    Ok(listing)
}

pub fn stat_all(peer: &Peer, keys: &[impl AsRef<str>], version: u64) -> Result<Vec<Option<Stat>>> {
    let mut stats = Vec::with_capacity(keys.len());
    for batch in keys.chunks(BATCH_KEYS_MAX) {
        stats.extend(peer.stat(batch, Some(version))?);
    }
    Ok(stats)
}
