//! What the failed attempts at one key leave behind, and whether there is to be another.

use crate::error::{Error, ErrorKind, error};
use crate::id::{OfferId, PeerId};
use crate::limits::AVOIDED_MAX;

/// Attempts at one key. Each is caused by a source that went away.
const ATTEMPTS_MAX: u32 = 64;
/// Times that an owner without a lease is asked again, since that may be on its way.
const SECOND_CHANCES: u32 = 4;

#[derive(Default)]
pub(super) struct RetryState {
    attempts: u32,
    pub avoid: Vec<(PeerId, OfferId)>,
    /// This attempt has failed, and if `is_fault`, not only because an offer had gone.
    pub has_failed: bool,
    is_fault: bool,
    /// The key fails with this at once.
    fatal: Option<Error>,
    /// The key fails with this, without more waiting, if no other source has it.
    pub loss: Option<Error>,
    /// A source was withdrawn in mid-read: only replicas of the same bytes will do.
    pub needs_same_epoch: bool,
}

impl RetryState {
    /// A piece of this attempt has failed.
    pub fn record(&mut self, source: (PeerId, OfferId), error: Error) {
        self.has_failed = true;
        self.is_fault |= error.kind() != ErrorKind::NotFound;
        match error.kind() {
            // The directory's answer was out of date, or another reader has taken the `send`.
            ErrorKind::NotFound => self.avoid.push(source),
            ErrorKind::Unavailable if self.attempts < SECOND_CHANCES => {}
            ErrorKind::Withdrawn | ErrorKind::PeerLost | ErrorKind::Unavailable | ErrorKind::Unsupported => {
                self.needs_same_epoch |= error.kind() == ErrorKind::Withdrawn;
                self.avoid.push(source);
                self.loss.get_or_insert(error);
            }
            _ => _ = self.fatal.get_or_insert(error),
        }
    }

    /// Ends a failed attempt, and returns the key's error if there is to be no other.
    pub fn end_attempt(&mut self, is_waiting: bool) -> Option<Error> {
        // Losing races for a `send` is part of waiting, and does not count while `wait` lasts.
        self.attempts += u32::from(std::mem::take(&mut self.is_fault) || !is_waiting);
        self.has_failed = false;
        self.avoid.drain(..self.avoid.len().saturating_sub(AVOIDED_MAX));
        self.fatal.take().or_else(|| {
            (self.attempts >= ATTEMPTS_MAX)
                .then(|| error!(NotFound, "its sources went away {ATTEMPTS_MAX} times in a row"))
        })
    }
}
