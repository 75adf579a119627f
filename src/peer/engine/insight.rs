//! Says what each running op waits for, to this peer's caller or in answer to a survey.

use std::sync::{Arc, mpsc};

use rustc_hash::FxHashMap;

use super::copies::Part;
use super::ops::Work;
use super::{Engine, Event};
use crate::id::{OfferId, OpId, PeerId};
use crate::limits::SURVEY_OPS_MAX;
use crate::wire::directory::{Activity, Awaited, Request, SurveyReply, SurveyRequest};

/// This peer's own surveys, and how many questions of others it is answering.
#[derive(Default)]
pub(super) struct Surveys {
    askers: FxHashMap<u64, mpsc::Sender<SurveyReply>>,
    answering: usize,
}

/// Further questions go unanswered.
const ANSWERING_MAX: usize = 64;

impl Engine {
    /// Without its groups, and with the oldest `ops_max` ops.
    pub fn activity(&mut self, ops_max: usize) -> Activity {
        let mut ids = self.ops.ids();
        ids.retain(|&op| !self.is_part(op));
        ids.sort_unstable();
        let mut readers = FxHashMap::<_, Vec<_>>::default();
        self.readers_in_flight().for_each(|(offer, reader)| readers.entry(offer).or_default().push(reader));
        let describe = |&op: &OpId| {
            let (verb, awaited, mut peers) = self.awaited_by(op, &readers)?;
            peers.sort_unstable();
            peers.dedup();
            self.ops.describe(op, verb, awaited, peers)
        };
        let (ops, stats) = (ids.iter().take(ops_max).filter_map(describe).collect(), self.stats());
        let traffic =
            stats.transports.iter().map(|moved| (moved.transport, moved.sent_bytes, moved.received_bytes));
        Activity {
            offers: stats.offers,
            links: stats.links,
            traffic: traffic.collect(),
            groups: Vec::new(),
            op_count: ids.len() as u64,
            ops,
        }
    }

    /// Such an op works for one of a group's, or for a put with copies, which stands for it.
    fn is_part(&mut self, op: OpId) -> bool {
        match self.ops.work(op) {
            Some(Work::Borrow(_)) => true,
            Some(Work::Put(put)) => matches!(put.part, Part::CopyOf(_)),
            Some(Work::Offer(offers)) => {
                offers.len() == 1 && self.offers.get_mut(offers[0]).is_some_and(|offer| offer.lent)
            }
            _ => false,
        }
    }

    fn awaited_by(
        &mut self,
        op: OpId,
        readers: &FxHashMap<OfferId, Vec<PeerId>>,
    ) -> Option<(&'static str, Awaited, Vec<PeerId>)> {
        let readers_of =
            |offers: &[OfferId]| offers.iter().filter_map(|id| readers.get(id)).flatten().copied().collect();
        let mut puts = match self.ops.put(op).map(|put| &put.part) {
            Some(Part::Whole(tally)) => tally.copies.clone(),
            _ => vec![op],
        };
        puts.retain(|&put| self.ops.work(put).is_some());
        let store_of = |put| Some(self.far_store(put).or(self.store.contact.as_ref())?.peer);
        let stores: Vec<_> = puts.into_iter().filter_map(store_of).collect();
        let (query, pins) =
            (self.ops.query_verb(op), self.store.pins.range((op, 0)..=(op, u32::MAX)).next().is_some());
        let (verb, awaited, peers) = match self.ops.work(op)? {
            Work::Offer(offers) => {
                let is_sent =
                    |&id: &OfferId| self.offers.get_mut(id).is_some_and(|offer| offer.handoff.is_some());
                match offers.iter().any(is_sent) {
                    true => ("send", Awaited::Reader, readers_of(offers)),
                    false => ("publish", Awaited::Node, Vec::new()),
                }
            }
            Work::Withdraw(withdrawal) => ("withdraw", Awaited::Reader, readers_of(&withdrawal.offers)),
            Work::Fetch(fetch) => {
                let owners: Vec<_> =
                    fetch.reads.iter().filter_map(|id| Some(self.reads.get(id)?.owner)).collect();
                match (owners.is_empty(), pins) {
                    (false, _) => ("fetch", Awaited::Owner, owners),
                    (true, true) => ("fetch", Awaited::Store, stores),
                    (true, false) => ("fetch", Awaited::Offer, owners),
                }
            }
            Work::Put(put) if put.placing_since.is_some() => ("put", Awaited::Placement, Vec::new()),
            Work::Put(_) => ("put", Awaited::Store, stores),
            Work::List(..) => ("list", Awaited::Node, Vec::new()),
            _ => match query {
                "reserve" => (query, Awaited::Placement, Vec::new()),
                "delete" | "skip" => (query, Awaited::Owner, Vec::new()),
                _ => (query, Awaited::Node, Vec::new()),
            },
        };
        // Whatever has no other peer yet finds one through the leader.
        let needs_node = peers.is_empty() && verb != "withdraw" && !self.session.is_connected();
        Some((verb, if needs_node { Awaited::Node } else { awaited }, peers))
    }

    pub(super) fn introduce(&mut self) {
        // A seed must replay the same bytes in any process.
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return;
        }
        let path = std::env::current_exe().unwrap_or_default();
        let program = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (host, pid, is_store) = (crate::os::host_name(), std::process::id(), self.keeper.is_some());
        self.session.push(Request::Survey(SurveyRequest::Introduce { host, pid, program, is_store }));
    }

    pub fn start_survey(&mut self, replies: mpsc::Sender<SurveyReply>) -> u64 {
        let survey = self.next_id();
        self.surveys.askers.insert(survey, replies);
        self.session.push(Request::Survey(SurveyRequest::Start { survey }));
        survey
    }

    pub fn end_survey(&mut self, survey: u64) {
        self.surveys.askers.remove(&survey);
    }

    pub(super) fn handle_survey(&mut self, reply: SurveyReply) {
        match reply {
            SurveyReply::Called { survey, .. } | SurveyReply::Answer { survey, .. } => {
                self.surveys.askers.get(&survey).map(|replies| replies.send(reply));
            }
            SurveyReply::Question { .. } if self.surveys.answering == ANSWERING_MAX => {}
            SurveyReply::Question { asker, survey } => {
                self.surveys.answering += 1;
                let mut activity = Box::new(self.activity(SURVEY_OPS_MAX));
                let (setup, mailbox) = (Arc::clone(&self.setup), Arc::clone(&self.mailbox));
                // A group takes the engine's lock under its own, so its own is taken elsewhere.
                self.setup.runtime.spawn(self.mailbox.supervise(async move {
                    setup.complete_answer(&mut activity);
                    mailbox.post(Event::Call(Box::new(move |engine| {
                        engine.surveys.answering -= 1;
                        engine.session.push(Request::Survey(SurveyRequest::Answer {
                            asker,
                            survey,
                            activity,
                        }));
                    })));
                }));
            }
        }
    }
}
