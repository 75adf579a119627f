//! `tensorwire rm`: deletes keys, by name or by prefix.

use std::{collections::BTreeSet, sync::Arc};

use tensorwire::{Peer, limits::BATCH_KEYS_MAX};

use crate::{
    checkpoint::{
        manifest,
        prefix::{self, Fit},
    },
    connection::Connection,
    failure::{Exit, Result},
    terminal, units,
};

#[derive(clap::Args)]
pub struct Args {
    /// The keys to delete; one that does not exist is no error
    #[arg(value_name = "KEY", required_unless_present = "all")]
    keys: Vec<String>,
    /// Take each KEY as a prefix, and delete every key under it: m1 takes m1/w, and not m10/w
    #[arg(short, long, short_alias = 'r')]
    prefix: bool,
    /// Delete every key, except the bookkeeping of programs under .tensorwire/
    #[arg(long, conflicts_with_all = ["keys", "prefix"])]
    all: bool,
    /// Delete only this version [default: all]
    #[arg(long, value_name = "N")]
    version: Option<u64>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: &Args) -> Result<()> {
    // An unset shell variable must not empty the directory.
    if args.keys.iter().any(String::is_empty) {
        return Err(Exit::Usage.because("a key or prefix is empty; to delete every key, use --all"));
    }
    let peer = args.connection.connect()?;
    let mut keys = BTreeSet::<Arc<str>>::new();
    if args.all {
        keys.extend(keys_under(&peer, "")?);
    }
    for name in &args.keys {
        if args.prefix {
            keys.extend(keys_under(&peer, name)?);
        } else {
            warn_if_missing(&peer, name)?;
            keys.insert(name.as_str().into());
        }
    }

    // Manifests go first, so that no fetch takes a half-deleted checkpoint for a whole one.
    let (manifests, keys): (Vec<_>, Vec<_>) =
        keys.into_iter().partition(|key| manifest::strip_reserved(key).is_some());
    for batch in manifests.chunks(BATCH_KEYS_MAX) {
        peer.delete(batch, args.version)?;
    }
    let mut deleted = 0;
    for batch in keys.chunks(BATCH_KEYS_MAX) {
        deleted += peer.stat(batch, args.version)?.iter().flatten().count();
        peer.delete(batch, args.version)?;
    }
    terminal::print([format!("deleted {}", units::count(deleted, "key"))])
}

/// The keys that the prefix names, with the manifests and parts of the checkpoints among them.
fn keys_under(peer: &Peer, prefix: &str) -> Result<Vec<Arc<str>>> {
    let mut listing = peer.list(prefix)?;
    listing.extend(manifest::list_reserved(peer, prefix)?);
    let (others, named): (Vec<_>, Vec<_>) =
        prefix::judge(prefix, listing).into_iter().partition(|(fit, _)| *fit == Fit::Other);
    if let Some(note) = prefix::passed_over(prefix, &others) {
        terminal::remark("note", note);
    }
    Ok(named.into_iter().map(|(_, stat)| stat.key).collect())
}

fn warn_if_missing(peer: &Peer, key: &str) -> Result<()> {
    if peer.stat([key], None)?[0].is_none() {
        let judged = prefix::judge(key, peer.list(key)?);
        let hint = match judged.iter().filter(|(fit, _)| *fit != Fit::Other).count() {
            0 => String::new(),
            n => format!("; --prefix deletes the {} under it", units::count(n, "key")),
        };
        terminal::remark("warning", format!("there is no key {key:?}{hint}"));
    }
    Ok(())
}
