//! Stands in for etcd: it keeps the leaders' journal, late but in order, and not during an outage.

use std::collections::VecDeque;

use super::scenario::{SECOND, Time};
use super::timeline::Timeline;
use super::world::World;
use crate::directory::Directory;
use crate::wire::directory::{JournalCopy, JournalPage};

const RETRY: Time = SECOND / 10;

#[derive(Default)]
pub(super) struct Election {
    journal: JournalCopy,
    /// Pages on their way to the journal, each with its leader.
    unstored: VecDeque<(usize, JournalPage)>,
    outages: u32,
}

impl Election {
    pub fn is_out(&self) -> bool {
        self.outages > 0
    }

    pub fn count_outages(&mut self, change: i32) {
        self.outages = self.outages.strict_add_signed(change);
    }

    /// The journal for a new leader. What earlier leaders have yet to store is lost.
    pub fn begin_term(&mut self) -> JournalCopy {
        let mut journal = JournalCopy::default();
        self.journal.pages().iter().for_each(|page| journal.push(page.clone()));
        self.unstored.clear();
        journal
    }

    pub fn write(&mut self, timeline: &mut Timeline, leader: usize, page: JournalPage) {
        self.unstored.push_back((leader, page));
        timeline.send(store_page);
    }
}

/// The next page reaches the election.
fn store_page(World { election, timeline, .. }: &mut World) {
    if election.is_out() && !election.unstored.is_empty() {
        return timeline.after(RETRY, store_page);
    }
    let Some((leader, page)) = election.unstored.pop_front() else { return };
    if page.ends_write {
        let serial = page.header.serial;
        let confirm = move |directory: &mut Directory, now| directory.handle_stored(now, serial);
        timeline.send(move |world| world.tell_leader(leader, confirm));
    }
    election.journal.push(page);
}
