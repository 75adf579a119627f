//! `tensorwire put`: copies a checkpoint into the node's store.
//!
//! Its values stay pending until the last is there, and then take their keys in one step, which also deletes
//! what only the old checkpoint had. However a put ends before that, the leader drops them with its lease.

use std::{iter, time::Duration};

use tensorwire::{ErrorKind, IfExists, PutOptions, Stat, View, limits::COPIES_MAX};

use crate::{
    checkpoint::manifest::{self, Mark},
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
const BOTH_MUST_FIT: &str = "the old checkpoint stays until the new one is whole, so make room or delete the old one first with `rm --prefix`";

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

pub fn run(args: &Args) -> Result<()> {
    let input = Input::open(&args.input, !args.evictable && args.ttl.is_none())?;
    let (peer, publish::Args { prefix, version, .. }) = (&input.peer, &args.input);
    let place = format!("under {prefix:?}, version {version}");
    let is_kept =
        || Ok::<_, Failure>(args.if_exists == IfExists::Keep && fetch::is_whole(peer, prefix, *version)?);
    let report_kept = || terminal::print([format!("kept the checkpoint {place}")]);
    // In this order, so that a checkpoint that is committed meanwhile is kept, and not taken for a remnant.
    let replaces = check_replacement(&input, args);
    if is_kept()? {
        return report_kept();
    }
    let replaces = replaces?;
    check_capacity(&input, args)?;

    if let Some(signal) = store_pending(&input, args)? {
        drop(input);
        return signal_hook::low_level::emulate_default_handler(signal)
            .map_err(|error| Failure::io("end by the signal", error));
    }
    let (keys, ours) = (keys(&input), Mark::meta_start(prefix));
    match peer.commit_pending(&keys, *version, replaces, &[prefix.clone(), manifest::parts_prefix(prefix)], &ours) {
        Ok(()) => terminal::print([format!("stored {} {place}", input.summary())]),
        Err(error) => Err(match error.kind() {
            // Another put has come first.
            ErrorKind::AlreadyExists if is_kept()? => return report_kept(),
            ErrorKind::AlreadyExists => in_use(args, error),
            ErrorKind::NotFound => Exit::Other.because(format!(
                "the checkpoint lost keys before it was whole, by eviction, expiry or a broken connection ({error})"
            )),
            _ => error.into(),
        }),
    }
}

fn keys(input: &Input) -> Vec<&str> {
    input.offers.iter().map(|(key, _)| key.as_str()).collect()
}

/// Whether the put is to replace keys. Fails if there are some that it may not.
fn check_replacement(input: &Input, args: &Args) -> Result<bool> {
    if args.if_exists == IfExists::Replace {
        return Ok(true);
    }
    let publish::Args { prefix, version, .. } = &args.input;
    let existing =
        Vec::from_iter(fetch::stat_all(&input.peer, &keys(input), *version)?.into_iter().flatten());
    // `keep` writes over what is left of a checkpoint, but never over a program's keys.
    let is_remnant =
        |stat: &Stat| args.if_exists == IfExists::Keep && stat.meta.starts_with(&Mark::meta_start(prefix));
    match existing.iter().find(|stat| !is_remnant(stat)) {
        Some(stat) => Err(in_use(args, format_args!("key {:?} exists", stat.key))),
        None => Ok(!existing.is_empty()),
    }
}

fn in_use(args: &Args, cause: impl std::fmt::Display) -> Failure {
    let publish::Args { prefix, version, .. } = &args.input;
    Exit::Other.because(format!(
        "{prefix:?} is already in use at version {version}; choose another --prefix or --version, \
         or pass --if-exists replace ({cause})"
    ))
}

/// Refuses what can never fit, before anything is evicted for it.
fn check_capacity(input: &Input, args: &Args) -> Result<()> {
    let Args { placement, copies, .. } = args;
    let (mut nodes, require) = (input.peer.nodes()?, placement.require());
    let has_one_store = nodes.iter().filter(|node| node.store_bytes > 0).count() == 1;
    nodes.retain(|node| require.matches(&node.labels));
    // A node that matches may join within the wait.
    if nodes.len() < *copies as usize {
        return Ok(());
    }
    let sizes = || input.offers.iter().map(|(_, view)| view.len_bytes());
    let (total, largest) =
        (sizes().sum::<u64>().saturating_mul((*copies).into()), sizes().max().unwrap_or(0));
    let memory = nodes.iter().map(|node| node.store_bytes).max().unwrap_or(0);
    let rooms = nodes.iter().map(|node| node.store_bytes.saturating_add(node.spill_bytes));
    // Each batch is placed on its own.
    let spreads = *copies > 1 || !(require.is_empty() && placement.prefer().is_empty());
    let room = rooms.fold(0, if spreads { u64::saturating_add } else { u64::max });
    // The directory does not say in which of several stores a key lies.
    let both = total.saturating_add(if has_one_store { lasting_bytes(input, args)? } else { 0 });
    let larger = "start the node with a larger --store";
    let demands = [
        ("the checkpoint takes", total, room, larger),
        ("its largest key takes", largest, memory, larger),
        ("both checkpoints take", both, room, BOTH_MUST_FIT),
    ];
    let Some((what, needed, held, remedy)) = demands.into_iter().find(|(_, needed, held, _)| needed > held)
    else {
        return Ok(());
    };
    let (needed, held) = (units::size(needed), units::size(held));
    Err(Exit::Other
        .because(format!("the store is too small: {what} {needed}, and it holds {held}; {remedy}")))
}

/// The room that the checkpoint to be replaced takes, unless it can expire or be evicted.
fn lasting_bytes(input: &Input, args: &Args) -> Result<u64> {
    let stats = fetch::stat_all(&input.peer, &keys(input), args.input.version)?.into_iter().flatten();
    let is_lasting =
        |stat: &Stat| stat.stored && Mark::from_meta(&stat.meta).is_some_and(|mark| mark.is_lasting);
    Ok(stats.filter(is_lasting).map(|stat| stat.len_bytes).fold(0, u64::saturating_add))
}

/// Returns the signal, if one asks the command to end.
fn store_pending(input: &Input, args: &Args) -> Result<Option<i32>> {
    let mut options = PutOptions::default().version(args.input.version).meta(input.mark.to_meta());
    (options.evictable, options.ttl, options.wait) = (args.evictable, args.ttl, args.wait);
    let options =
        options.require(args.placement.require()).prefer(args.placement.prefer()).copies(args.copies);

    let progress = terminal::progress(input.offers.iter().map(|(_, view)| view.len_bytes()).sum());
    for batch in batches(&input.offers) {
        let op = input.peer.put_pending(batch.iter().cloned(), &options)?;
        loop {
            let is_done = op.wait(WATCH_INTERVAL);
            // After the last batch, this vouches for every byte that was copied.
            if let Some(signal) = input.watch(Duration::ZERO)? {
                return Ok(Some(signal));
            }
            if is_done {
                break;
            }
        }
        match op.result() {
            Ok(receipt) => progress.inc(receipt.bytes),
            Err(error) if error.kind() == ErrorKind::OutOfMemory && lasting_bytes(input, args)? > 0 => {
                return Err(Exit::Other.because(format!("{error}; {BOTH_MUST_FIT}")));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(None)
}

fn batches(mut offers: &[(String, View)]) -> impl Iterator<Item = &[(String, View)]> {
    iter::from_fn(move || {
        let mut len_bytes = 0;
        let fitting = offers.iter().take(BATCH_KEYS).take_while(|(_, view)| {
            len_bytes += view.len_bytes();
            len_bytes <= BATCH_BYTES
        });
        offers.split_off(..fitting.count().max(1))
    })
}
