//! The wait queue of an allocator: requests wait for frees in order of arrival. Pure.
//!
//! Only the head of the queue may allocate, so a large request is never starved by small ones. Whoever
//! owns the queue attempts, joins and frees under one lock, so no free is missed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::error::{Error, Result};

pub(crate) enum AllocAttempt<G> {
    /// Granted, or failed in a way that no free would mend.
    Ended(Result<G>),
    /// Out of memory for now.
    Full,
    /// Room is being made. That takes as long as it takes, and no deadline runs out meanwhile.
    Busy,
}

pub(crate) trait Allocator<R> {
    type Grant;

    fn attempt(&mut self, request: &R) -> AllocAttempt<Self::Grant>;

    /// The error for a request that finds it full.
    fn shortage(&self, request: &R) -> Error;
}

#[derive(Debug)]
pub(crate) struct WaitQueue<R> {
    waiting: BTreeMap<u64, (R, Option<Instant>)>,
    deadlines: BTreeSet<(Instant, u64)>,
    last_ticket: u64,
    busy: bool,
}

impl<R> Default for WaitQueue<R> {
    fn default() -> Self {
        Self { waiting: BTreeMap::new(), deadlines: BTreeSet::new(), last_ticket: 0, busy: false }
    }
}

impl<R> WaitQueue<R> {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Returns the request's ticket. Without a deadline it waits for ever.
    pub fn join(&mut self, request: R, deadline: Option<Instant>) -> u64 {
        self.last_ticket += 1;
        self.waiting.insert(self.last_ticket, (request, deadline));
        self.deadlines.extend(deadline.map(|deadline| (deadline, self.last_ticket)));
        self.last_ticket
    }

    pub fn leave(&mut self, ticket: u64) -> Option<R> {
        let (request, deadline) = self.waiting.remove(&ticket)?;
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, ticket));
        }
        Some(request)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().filter(|_| !self.busy).map(|deadline| deadline.0)
    }

    /// The next request whose wait is over, with its ticket. Call it until there is none.
    pub fn serve<A: Allocator<R>>(
        &mut self,
        now: Instant,
        allocator: &mut A,
    ) -> Option<(u64, R, Result<A::Grant>)> {
        let (&first, (request, _)) = self.waiting.first_key_value()?;
        let attempt = allocator.attempt(request);
        self.busy = matches!(attempt, AllocAttempt::Busy);
        if let AllocAttempt::Ended(result) = attempt {
            return Some((first, self.leave(first)?, result));
        }
        self.next_deadline().filter(|&deadline| deadline <= now)?;
        // The first goes before any other that is due, since those behind it may then be served.
        let first_is_due = self.waiting[&first].1.is_some_and(|deadline| deadline <= now);
        let ticket = if first_is_due { first } else { self.deadlines.first()?.1 };
        let request = self.leave(ticket)?;
        let error = allocator.shortage(&request);
        let error = if first_is_due { error } else { error.context("an earlier request is first in line") };
        Some((ticket, request, Err(error)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::error::ErrorKind;
    use crate::memory::BestFit;

    fn free(len_bytes: u64) -> BestFit {
        let mut fit = BestFit::default();
        fit.give(0..len_bytes);
        fit
    }

    #[test]
    fn the_inner_error_survives_and_comes_no_sooner_than_the_deadline() {
        let (mut queue, start, wait) = (WaitQueue::default(), Instant::now(), Duration::from_millis(10));
        queue.join(100, Some(start + wait));
        assert!(queue.serve(start + wait - Duration::from_nanos(1), &mut free(64)).is_none());
        let error = queue.serve(start + wait, &mut free(64)).unwrap().2.unwrap_err();
        assert_eq!((error.kind(), error), (ErrorKind::OutOfMemory, free(64).shortage(&100)));
    }

    #[test]
    fn a_request_is_tried_once_more_at_its_deadline() {
        let (mut queue, now) = (WaitQueue::default(), Instant::now());
        queue.join(100, Some(now));
        assert!(queue.serve(now, &mut free(128)).unwrap().2.is_ok());
    }

    #[test]
    fn small_requests_wait_behind_a_large_one_until_it_gives_up() {
        let (mut queue, mut fit, now) = (WaitQueue::default(), free(64), Instant::now());
        let later = now + Duration::from_secs(1);
        queue.join(100, Some(later));
        queue.join(1, Some(now));
        queue.join(2, None);
        let mut served = |now| {
            let answers = std::iter::from_fn(|| queue.serve(now, &mut fit));
            answers.map(|(_, len, result)| (len, result.is_ok())).collect::<Vec<_>>()
        };
        assert_eq!(served(now), [(1, false)]);
        assert_eq!(served(later), [(100, false), (2, true)]);
    }
}
