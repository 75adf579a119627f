//! `tensorwire put`: copies each tensor of a checkpoint into the node's store, then its manifest.
//!
//! Every key carries the mark of this run, and `fetch` takes only tensors whose mark is their
//! manifest's. So however a put ends, its keys and those of another run never pass for one checkpoint.

use std::{iter, slice, time::Duration};

use tensorwire::{
    ErrorKind, IfExists, Peer, PutOptions, Stat, View,
    limits::{BATCH_KEYS_MAX, COPIES_MAX},
};

use crate::{
    checkpoint::manifest::Mark,
    failure::{Exit, Failure, Result},
    fetch,
    placement::Placement,
    publish::{self, Input},
    terminal, units,
};

/// `--wait` applies to each batch, so that the time spent on earlier ones does not count against it.
const BATCH_BYTES: u64 = 64 << 20;
const BATCH_KEYS: usize = 8192;
/// How often a running batch looks for signals and changed files.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// If the prefix is in use at this version: replace, keep (a whole checkpoint) or error
    #[arg(long, value_name = "RULE", default_value_t)]
    if_exists: IfExists,
    /// Delete each key this long after it is stored [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds)]
    ttl: Option<Duration>,
    /// Let a full store drop these keys
    #[arg(long)]
    evictable: bool,
    /// How long to wait for room in the store, or `forever`
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = units::parse_seconds)]
    wait: Duration,
    /// Store each key on this many nodes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(COPIES_MAX)))]
    copies: u32,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    input: publish::Args,
}

/// Why a put ended early.
enum Stop {
    Failed(Failure),
    Signalled(i32),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Stop::Failed(failure)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let input = Input::open(&args.input)?;
    let (peer, publish::Args { prefix, version, .. }) = (&input.peer, &args.input);
    let place = format!("under {prefix:?}, version {version}");
    match args.if_exists {
        IfExists::Replace => {}
        IfExists::Keep if fetch::is_whole(peer, prefix, *version)? => {
            return terminal::print([format!("kept the checkpoint {place}")]);
        }
        rule => {
            // `keep` writes over what is left of a checkpoint, but never over a program's keys.
            let is_obstacle = |stat: &Stat| rule != IfExists::Keep || !is_of_checkpoint(stat, prefix);
            if let Some(stat) = stat_own(&input, *version)?.into_iter().find(is_obstacle) {
                return Err(in_use(args, format_args!("key {:?} exists", stat.key)));
            }
        }
    }
    check_capacity(&input, &args.placement, args.copies)?;
    let earlier: Vec<_> = peer.list(prefix)?.into_iter().map(|stat| stat.key).collect();

    let Err(stop) = store(&input, args) else {
        // Tensors that only the replaced checkpoint had.
        let is_left_over = |stat: &Stat| is_of_checkpoint(stat, prefix) && !input.has_marked(stat);
        let stats = fetch::stat_all(peer, &earlier, *version)?.into_iter().flatten();
        delete(peer, stats.filter(is_left_over), *version)?;
        return terminal::print([format!("stored {} {place}", input.summary())]);
    };
    if !matches!(&stop, Stop::Failed(failure) if failure.exit == Exit::NoNode)
        && let Err(failure) = take_back(&input, *version)
    {
        terminal::remark("warning", format!("some keys may be left {place}: {failure}"));
    }
    drop(input);
    match stop {
        Stop::Failed(failure) => Err(failure),
        Stop::Signalled(signal) => signal_hook::low_level::emulate_default_handler(signal)
            .map_err(|error| Failure::io("end by the signal", error)),
    }
}

/// Whether the key belongs to a checkpoint at exactly `prefix`, given that it lies under it.
fn is_of_checkpoint(stat: &Stat, prefix: &str) -> bool {
    Mark::from_meta(&stat.meta).is_some_and(|mark| mark.prefix_bytes == prefix.len())
}

fn in_use(args: &Args, cause: impl std::fmt::Display) -> Failure {
    let publish::Args { prefix, version, .. } = &args.input;
    Exit::Other.because(format!(
        "{prefix:?} is already in use at version {version}; choose another --prefix or --version, \
         or pass --if-exists replace ({cause})"
    ))
}

/// Refuses what can never fit, before anything is replaced or evicted for it.
fn check_capacity(input: &Input, placement: &Placement, copies: u32) -> Result<()> {
    let (mut nodes, require) = (input.peer.nodes()?, placement.require());
    nodes.retain(|node| require.matches(&node.labels));
    // One that matches may join within the wait.
    if nodes.len() < copies as usize {
        return Ok(());
    }
    let sizes = || input.tensors.iter().chain([&input.manifest]).map(|(_, view)| view.len_bytes());
    let (total, largest) = (sizes().sum::<u64>().saturating_mul(copies.into()), sizes().max().unwrap_or(0));
    let memory = nodes.iter().map(|node| node.store_bytes).max().unwrap_or(0);
    let rooms = nodes.iter().map(|node| node.store_bytes.saturating_add(node.spill_bytes));
    // Each batch is placed on its own.
    let spreads = copies > 1 || !(require.is_empty() && placement.prefer().is_empty());
    let room = rooms.fold(0, if spreads { u64::saturating_add } else { u64::max });
    let (what, needed, held) =
        if total > room { ("the checkpoint", total, room) } else { ("its largest key", largest, memory) };
    if needed <= held {
        return Ok(());
    }
    Err(Exit::Other.because(format!(
        "the store is too small: {what} takes {}, and it holds {}; start the node with a larger --store",
        units::size(needed),
        units::size(held)
    )))
}

fn store(input: &Input, args: &Args) -> std::result::Result<(), Stop> {
    let version = args.input.version;
    let rule = if args.if_exists == IfExists::Keep { IfExists::Replace } else { args.if_exists };
    let mut options = PutOptions::default().version(version).meta(input.mark.to_meta());
    (options.if_exists, options.evictable, options.ttl, options.wait) =
        (rule, args.evictable, args.ttl, args.wait);
    let options =
        options.require(args.placement.require()).prefer(args.placement.prefer()).copies(args.copies);
    let failed = |error: tensorwire::Error| match error.kind() {
        ErrorKind::AlreadyExists | ErrorKind::Mismatch => in_use(args, error),
        _ => error.into(),
    };

    let progress = terminal::progress(input.len_bytes());
    for batch in batches(&input.tensors).chain([slice::from_ref(&input.manifest)]) {
        // Before the manifest, this vouches for every byte that was copied.
        if let Some(signal) = input.watch(Duration::ZERO)? {
            return Err(Stop::Signalled(signal));
        }
        let op = input.peer.put_async(batch.iter().cloned(), &options).map_err(failed)?;
        while !op.wait(WATCH_INTERVAL) {
            if let Some(signal) = input.watch(Duration::ZERO)? {
                return Err(Stop::Signalled(signal));
            }
        }
        progress.inc(op.result().map_err(failed)?.bytes);
    }
    match input.tensors.len() + 1
        - stat_own(input, version)?.iter().filter(|stat| input.has_marked(stat)).count()
    {
        0 => Ok(()),
        lost => Err(Stop::Failed(Exit::Other.because(format!(
            "the checkpoint lost {} before it was whole, by eviction, expiry or another writer",
            units::count(lost, "key")
        )))),
    }
}

fn batches(mut tensors: &[(String, View)]) -> impl Iterator<Item = &[(String, View)]> {
    iter::from_fn(move || {
        let mut len_bytes = 0;
        let fitting = tensors.iter().take(BATCH_KEYS).take_while(|(_, view)| {
            len_bytes += view.len_bytes();
            len_bytes <= BATCH_BYTES
        });
        tensors.split_off(..fitting.count().max(1))
    })
}

/// What exists under the keys that this put writes, the manifest first.
fn stat_own(input: &Input, version: u64) -> Result<Vec<Stat>> {
    let keys: Vec<_> = iter::once(&input.manifest).chain(&input.tensors).map(|(key, _)| key).collect();
    Ok(fetch::stat_all(&input.peer, &keys, version)?.into_iter().flatten().collect())
}

/// Deletes what this put has stored.
fn take_back(input: &Input, version: u64) -> Result<()> {
    let stats = stat_own(input, version)?.into_iter();
    delete(&input.peer, stats.filter(|stat| input.has_marked(stat)), version)
}

fn delete(peer: &Peer, stats: impl Iterator<Item = Stat>, version: u64) -> Result<()> {
    let keys: Vec<_> = stats.map(|stat| stat.key).collect();
    for batch in keys.chunks(BATCH_KEYS_MAX) {
        peer.delete(batch, Some(version))?;
    }
    Ok(())
}
