//! What a reader asks of the peer that it has named as its source, in place of the directory.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::directory::{Answer, Consumer, Keys, Located, Want, few, sound_keys, sound_want};
use crate::error::{Error, Result, ensure};
use crate::id::{OpId, ReadId};
use crate::limits::{READERS_MAX, SOURCES_MAX};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum DirectRequest {
    /// Each key is answered once, by `Resolved`. One with a `wait` stays until it is offered or settled.
    Resolve { op: OpId, readers: u32, implied: Option<ImpliedAsk>, wants: Vec<Want> },
    /// Ends the waits of an op. Unless it `is_cancelled`, its keys are answered now.
    Settle { op: OpId, is_cancelled: bool },
    /// Answered by `Skipped`. A fetch's own skip names the sends that it has `read`, and has no answer.
    Skip { keys: Keys, consumer: Consumer, read: Vec<Located>, wait: Duration },
}

impl DirectRequest {
    /// An owner ends the link of a reader that fails this.
    pub fn check(&self) -> Result<()> {
        let has_readers = |readers: u32| (1..=READERS_MAX).contains(&readers);
        let sound = match self {
            Self::Resolve { readers, wants, .. } => {
                has_readers(*readers) && few(wants) && wants.iter().all(sound_want)
            }
            Self::Settle { .. } => true,
            Self::Skip { keys, consumer, read, .. } => {
                sound_keys(keys)
                    && has_readers(consumer.readers)
                    && read.len() * keys.keys.len() <= SOURCES_MAX
            }
        };
        ensure!(sound, Io, "the reader asked for more than the protocol allows");
        Ok(())
    }
}

/// Lets the owner go on as if the reader had asked for what it has found, which saves a round trip.
///
/// The reader's views are then in host memory, and are walked in row-major order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ImpliedAsk {
    /// The reader has set aside an id for each key, from this one on. A read takes that of its first key.
    pub first_read: ReadId,
    pub reaches_unmapped: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum DirectAnswer {
    /// With a `read`, the answer to an `Ask` follows: one for the pieces of all that was found, in this order.
    Resolved {
        op: OpId,
        answers: Vec<Answer>,
        read: Option<ReadId>,
    },
    Skipped {
        op: OpId,
        first: u32,
        count: u32,
        failures: Vec<(u32, Error)>,
    },
}
