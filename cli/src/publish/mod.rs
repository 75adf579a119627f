//! `tensorwire publish`: offers each tensor of a checkpoint as a key, straight from its file.

mod folder;
mod input;
mod source;

use std::{slice, time::Duration};

use tensorwire::{ErrorKind, OfferOptions, limits::BATCH_KEYS_MAX};

pub use self::input::{Args, Input};
use crate::{
    failure::{Exit, Result},
    terminal,
};

/// How often the files are checked for changes that no lease announces.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

pub fn run(args: &Args) -> Result<()> {
    let (input, Args { prefix, version, .. }) = (Input::open(args)?, args);
    input.check_unchanged()?;
    let options = OfferOptions::default().version(*version).meta(input.mark.to_meta());
    for offers in input.tensors.chunks(BATCH_KEYS_MAX).chain([slice::from_ref(&input.manifest)]) {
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
