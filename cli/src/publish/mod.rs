//! `tensorwire publish`: offers each tensor of a checkpoint as a key, straight from its file.

mod config;
mod folder;
mod input;
mod source;
mod tree;
mod weights;

use std::time::Duration;

use tensorwire::{ErrorKind, OfferOptions, limits::BATCH_KEYS_MAX};

pub use self::input::{Args, Input};
use crate::{
    failure::{Exit, Result},
    terminal,
};

/// How often the files are checked for changes that no lease announces.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

pub fn run(args: &Args) -> Result<()> {
    let (input, Args { prefix, version, .. }) = (Input::open(args, false)?, args);
    input.check_unchanged()?;
    let options = OfferOptions::default().version(*version).meta(input.mark.to_meta());
    let (contents, manifest) = input.offers.split_at(input.offers.len() - 1);
    for offers in contents.chunks(BATCH_KEYS_MAX).chain([manifest]) {
        input.peer.publish(offers.iter().cloned(), &options).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists | ErrorKind::Mismatch => Exit::Other.because(format!(
                "{prefix:?} is already in use at version {version}; choose another --prefix or \
                 --version, or stop its publisher ({error})"
            )),
            _ => error.into(),
        })?;
    }
    let summary = input.summary();
    terminal::print([format!(
        "published {summary} under {prefix:?}, version {version}; serving until interrupted"
    )])?;
    while input.watch(WATCH_INTERVAL)?.is_none() {}
    Ok(())
}
