//! `tensorwire rm`: deletes keys, by name or by prefix.

use std::{collections::BTreeSet, sync::Arc};

use tensorwire::{Peer, limits::BATCH_KEYS_MAX};

use crate::{
    checkpoint::manifest,
    connection::Connection,
    failure::{Exit, Result},
    terminal, units,
};

#[derive(clap::Args)]
pub struct Args {
    /// The keys to delete; one that does not exist is no error
    #[arg(value_name = "KEY", required_unless_present = "all")]
    keys: Vec<String>,
    /// Take each KEY as a prefix, and delete every key that begins with it
    #[arg(short, long, short_alias = 'r')]
    prefix: bool,
    /// Delete every key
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
        keys.extend(peer.list("")?.into_iter().map(|stat| stat.key));
    }
    for name in &args.keys {
        if args.prefix {
            for prefix in [name, &manifest::key(name)] {
                keys.extend(peer.list(prefix)?.into_iter().map(|stat| stat.key));
            }
        } else {
            warn_if_missing(&peer, name)?;
            keys.insert(name.as_str().into());
        }
    }

    // Manifests go first, so that no fetch takes a half-deleted checkpoint for a whole one.
    let (manifests, keys): (Vec<_>, Vec<_>) = keys.into_iter().partition(|key| manifest::is_reserved(key));
    peer.delete(&manifests, args.version)?;
    let mut deleted = 0;
    for batch in keys.chunks(BATCH_KEYS_MAX) {
        deleted += peer.stat(batch, args.version)?.iter().flatten().count();
        peer.delete(batch, args.version)?;
    }
    terminal::print([format!("deleted {}", units::count(deleted, "key"))])
}

fn warn_if_missing(peer: &Peer, key: &str) -> Result<()> {
    if peer.stat([key], None)?[0].is_none() {
        let hint = match peer.list(key)?.len() {
            0 => String::new(),
            n => format!("; --prefix deletes the {} beginning with it", units::count(n, "key")),
        };
        terminal::remark("warning", format!("there is no key {key:?}{hint}"));
    }
    Ok(())
}
