//! Counts the readers of one `send`. Pure.
//!
//! A `send` has a place for each of its readers. Any number may be reading, though those that have no place left for
//! them first wait a while. The first check that passes claims a place for good, and so does a skip. The `send` ends
//! when every place is claimed and each of those readers has reported.

use rustc_hash::FxHashMap;

use crate::error::{Error, Result, ensure, error};
use crate::id::{OpId, PeerId};
use crate::progress::Traffic;
use crate::wire::directory::Consumer;

#[derive(Debug)]
struct Claim {
    reader: PeerId,
    op: Option<OpId>,
    reported: bool,
}

#[derive(Debug, Default)]
pub(super) struct Handoff {
    /// Fixed by the first to take a place.
    readers: Option<u32>,
    claims: Vec<Claim>,
    /// The pieces that each fetch is reading.
    reading: FxHashMap<(PeerId, Option<OpId>), u32>,
    /// A fetch has been made to wait for those.
    is_contested: bool,
    failure: Option<Error>,
    pub traffic: Traffic,
}

impl Handoff {
    fn claim_of(&self, reader: PeerId, op: Option<OpId>) -> Option<usize> {
        self.claims.iter().position(|claim| claim.reader == reader && claim.op == op)
    }

    pub fn is_full(&self) -> bool {
        self.readers.is_some_and(|readers| self.claims.len() >= readers as usize)
    }

    fn ensure_agrees(&self, consumer: Consumer) -> Result<()> {
        let (fixed, asked) = (self.readers.unwrap_or(consumer.readers), consumer.readers);
        ensure!(
            fixed == asked,
            Mismatch,
            "an earlier reader gave readers={fixed}, but this one readers={asked}"
        );
        Ok(())
    }

    /// Whether this fetch has a place or may still get one.
    pub fn admits(&self, consumer: Consumer) -> Result<()> {
        let claim = self.claim_of(consumer.reader, consumer.op);
        let open = claim.map_or(!self.is_full(), |index| !self.claims[index].reported);
        #[cfg(test)]
        let open = open || crate::testing::planted::Bug::ExtraReader.is_planted();
        if open { self.ensure_agrees(consumer) } else { Err(taken()) }
    }

    /// Whether this fetch is to wait, since every free place goes to one that is already reading if that passes.
    pub fn makes_wait(&mut self, consumer: Consumer) -> bool {
        let waits = self.claims.len() + self.reading.len() >= consumer.readers as usize
            && !self.reading.contains_key(&(consumer.reader, consumer.op))
            && self.claim_of(consumer.reader, consumer.op).is_none()
            && self.admits(consumer).is_ok();
        self.is_contested |= waits;
        waits
    }

    /// A piece has been granted.
    pub fn begin_read(&mut self, consumer: Consumer) {
        *self.reading.entry((consumer.reader, consumer.op)).or_default() += 1;
    }

    /// A grant has ended. True if other fetches may be waiting for that.
    pub fn end_read(&mut self, consumer: Consumer) -> bool {
        let fetch = (consumer.reader, consumer.op);
        if let Some(pieces @ 2..) = self.reading.get_mut(&fetch) {
            *pieces -= 1;
            return false;
        }
        self.reading.remove(&fetch);
        std::mem::take(&mut self.is_contested)
    }

    fn take(&mut self, consumer: Consumer, reported: bool) {
        self.readers = Some(consumer.readers);
        self.claims.push(Claim { reader: consumer.reader, op: consumer.op, reported });
    }

    /// A check has passed.
    pub fn consume(&mut self, consumer: Consumer) -> Result<()> {
        self.admits(consumer)?;
        if self.claim_of(consumer.reader, consumer.op).is_none() {
            self.take(consumer, false);
        }
        Ok(())
    }

    pub fn skip(&mut self, consumer: Consumer) -> Result<()> {
        let counted = |claim: &Claim| {
            claim.reader == consumer.reader && (consumer.op.is_none() || claim.op == consumer.op)
        };
        if !self.is_full() && !self.claims.iter().any(counted) {
            self.ensure_agrees(consumer)?;
            self.take(consumer, true);
        }
        Ok(())
    }

    /// A reader's key has ended. It means nothing unless that reader holds a place.
    pub fn report(&mut self, reader: PeerId, op: OpId, result: Result<()>) {
        if let Some(index) = self.claim_of(reader, Some(op))
            && !std::mem::replace(&mut self.claims[index].reported, true)
        {
            self.failure = self.failure.take().or(result.err());
        }
    }

    pub fn awaits_report(&self) -> bool {
        self.claims.iter().any(|claim| !claim.reported)
    }

    /// How the `send` ends, once it does.
    pub fn result(&self) -> Option<Result<Traffic>> {
        (self.is_full() && !self.awaits_report()).then(|| self.failure.clone().map_or(Ok(self.traffic), Err))
    }
}

pub(super) fn taken() -> Error {
    error!(NotFound, "other readers have taken it")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    fn fetch(reader: u64, readers: u32) -> Consumer {
        Consumer { reader: PeerId(reader), op: Some(OpId(1)), readers }
    }

    fn skip(reader: u64, readers: u32) -> Consumer {
        Consumer { op: None, ..fetch(reader, readers) }
    }

    #[test]
    fn of_two_racing_readers_the_first_check_wins() {
        let mut handoff = Handoff::default();
        assert!(handoff.admits(fetch(1, 1)).is_ok() && handoff.admits(fetch(2, 1)).is_ok());
        handoff.consume(fetch(2, 1)).unwrap();
        assert_eq!(handoff.consume(fetch(1, 1)).unwrap_err().kind(), ErrorKind::NotFound);
        handoff.report(PeerId(1), OpId(1), Err(error!(NotFound, "lost the race")));
        assert_eq!(handoff.result(), None);
        handoff.report(PeerId(2), OpId(1), Ok(()));
        assert!(handoff.result().unwrap().is_ok());
    }

    #[test]
    fn a_reader_waits_only_while_others_read_for_every_free_place() {
        let mut handoff = Handoff::default();
        [1, 1].into_iter().for_each(|reader| handoff.begin_read(fetch(reader, 2)));
        assert!(!handoff.makes_wait(fetch(2, 2)));
        handoff.begin_read(fetch(2, 2));
        assert!(!handoff.makes_wait(fetch(1, 2)) && handoff.makes_wait(fetch(3, 2)));
        assert!(!handoff.end_read(fetch(1, 2)) && handoff.end_read(fetch(1, 2)));
        assert!(!handoff.makes_wait(fetch(3, 2)));
    }

    #[test]
    fn a_skip_counts_once_and_not_after_a_read() {
        let mut handoff = Handoff::default();
        handoff.consume(fetch(1, 3)).unwrap();
        handoff.report(PeerId(1), OpId(1), Ok(()));
        for reader in [1, 2, 2] {
            handoff.skip(skip(reader, 3)).unwrap();
        }
        assert_eq!(handoff.result(), None);
        assert_eq!(handoff.skip(skip(3, 2)).unwrap_err().kind(), ErrorKind::Mismatch);
        handoff.skip(skip(3, 3)).unwrap();
        assert!(handoff.result().unwrap().is_ok());
    }

    #[test]
    fn a_reader_that_fails_after_its_check_fails_the_send() {
        let mut handoff = Handoff::default();
        handoff.consume(fetch(1, 1)).unwrap();
        handoff.report(PeerId(1), OpId(1), Err(error!(Cancelled, "gave up")));
        assert_eq!(handoff.result().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    }
}
