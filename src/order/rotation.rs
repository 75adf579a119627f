//! Which owners a reader asks next.
//!
//! Every step that a reader requests takes a place in two queues. If all readers asked all owners
//! at once, the places would chain and few steps would run side by side.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::RankId;

const OWNERS_MAX: usize = 4;
/// One step runs while the next is agreed.
const STEPS_MAX: usize = 2;
/// An owner that has not answered for this long keeps nobody else waiting.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Debug)]
struct Owner<T> {
    waiting: VecDeque<T>,
    asked: usize,
    unanswered_since: Option<Duration>,
}

impl<T> Owner<T> {
    fn counts(&self, now: Duration) -> bool {
        self.asked > 0 && self.unanswered_since.is_none_or(|since| now < since + ANSWER_TIMEOUT)
    }
}

#[derive(Debug)]
pub(crate) struct Rotation<T> {
    owners: BTreeMap<RankId, Owner<T>>,
    /// The rotation goes on after this one.
    last: RankId,
}

impl<T> Rotation<T> {
    pub fn new(me: RankId) -> Self {
        Self { owners: BTreeMap::new(), last: me }
    }

    pub fn push(&mut self, owner: RankId, step: T) {
        let fresh = || Owner { waiting: VecDeque::new(), asked: 0, unanswered_since: None };
        self.owners.entry(owner).or_insert_with(fresh).waiting.push_back(step);
    }

    /// The next step to request. Each is to be followed by [`Self::end`].
    pub fn pop(&mut self, now: Duration) -> Option<(RankId, T)> {
        let has_room = self.owners.values().filter(|owner| owner.counts(now)).count() < OWNERS_MAX;
        // An owner that is being asked gets a second step only if no other waits for its place.
        let contested = self.owners.values().any(|owner| owner.asked == 0);
        let is_due = |owner: &Owner<T>| match owner.asked {
            0 => has_room,
            asked => asked < STEPS_MAX && !contested && !owner.waiting.is_empty(),
        };
        let after = self.owners.range(self.last..).filter(|(rank_id, _)| **rank_id != self.last);
        let (&rank_id, _) = after.chain(self.owners.range(..=self.last)).find(|(_, owner)| is_due(owner))?;
        let owner = self.owners.get_mut(&rank_id)?;
        owner.asked += 1;
        owner.unanswered_since.get_or_insert(now);
        self.last = rank_id;
        Some((rank_id, owner.waiting.pop_front()?))
    }

    pub fn hear(&mut self, rank_id: RankId) {
        if let Some(owner) = self.owners.get_mut(&rank_id) {
            owner.unanswered_since = None;
        }
    }

    pub fn end(&mut self, rank_id: RankId) {
        let Some(owner) = self.owners.get_mut(&rank_id) else { return };
        owner.asked -= 1;
        if owner.asked == 0 {
            owner.unanswered_since = None;
            if owner.waiting.is_empty() {
                self.owners.remove(&rank_id);
            }
        }
    }

    /// Takes the steps that have not been requested of an owner.
    pub fn take(&mut self, rank_id: RankId) -> VecDeque<T> {
        let waiting = self.owners.get_mut(&rank_id).map(|owner| std::mem::take(&mut owner.waiting));
        self.owners.retain(|_, owner| owner.asked > 0 || !owner.waiting.is_empty());
        waiting.unwrap_or_default()
    }

    /// When `pop` may have a step although nothing else has happened.
    pub fn next_timeout(&self, now: Duration) -> Option<Duration> {
        let deadlines =
            self.owners.values().filter_map(|owner| Some(owner.unanswered_since? + ANSWER_TIMEOUT));
        deadlines.filter(|&deadline| deadline > now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(rotation: &mut Rotation<()>, now: Duration) -> Vec<u64> {
        std::iter::from_fn(|| rotation.pop(now)).map(|(rank_id, ())| rank_id.0).collect()
    }

    #[test]
    fn a_reader_asks_four_owners_at_a_time_in_rotation_from_its_own_id() {
        let mut rotation = Rotation::new(RankId(5));
        [0, 1, 2, 3, 4, 6, 7].repeat(2).into_iter().for_each(|owner| rotation.push(RankId(owner), ()));
        assert_eq!(asked(&mut rotation, Duration::ZERO), [6, 7, 0, 1]);
        rotation.end(RankId(7));
        assert_eq!(asked(&mut rotation, Duration::ZERO), [2]);
    }

    #[test]
    fn a_silent_owner_stops_counting() {
        let mut rotation = Rotation::new(RankId(0));
        (1..8).for_each(|owner| rotation.push(RankId(owner), ()));
        assert_eq!(asked(&mut rotation, Duration::ZERO), [1, 2, 3, 4]);
        (1..4).for_each(|owner| rotation.hear(RankId(owner)));
        assert_eq!(rotation.next_timeout(Duration::ZERO), Some(ANSWER_TIMEOUT));
        assert_eq!(asked(&mut rotation, ANSWER_TIMEOUT / 2), [0; 0]);
        assert_eq!(asked(&mut rotation, ANSWER_TIMEOUT), [5]);
    }

    #[test]
    fn a_lone_owner_is_asked_for_two_steps() {
        let mut rotation = Rotation::new(RankId(0));
        (0..3).for_each(|_| rotation.push(RankId(1), ()));
        assert_eq!(asked(&mut rotation, Duration::ZERO), [1, 1]);
        assert_eq!(rotation.take(RankId(1)).len(), 1);
    }
}
