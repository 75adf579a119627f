//! What an operator sees of an engine: its counters and its ops in flight, also in answer to another peer's survey.
//!
//! It is all worked out on request, from the state that the ops need anyway.

use std::sync::{Arc, mpsc};

use rustc_hash::FxHashMap;

use super::{Engine, Mail, Role};
use crate::limits::{SURVEY_KEY_BYTES_MAX, SURVEY_OPS_MAX, SURVEY_PEERS_MAX};
use crate::progress::{Counters, TransportStats, Verb};
use crate::transfer::Connector;
use crate::transport::NicStats;
use crate::wire::directory::{Activity, Awaited, Request, SurveyReply, SurveyRequest};

/// Further questions go unanswered.
const ANSWERING_MAX: usize = 64;

/// A peer's counters.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Its present offers.
    pub offers: u64,
    /// Its running ops.
    pub ops: u64,
    /// Its links, one to each owner that it has read and one from each reader.
    pub links: u64,
    /// One for each host transport that it may use, and each device transport that it has used.
    pub transports: Vec<TransportStats>,
    /// One for each NIC that it may use for `rdma`.
    pub nics: Vec<NicStats>,
}

#[derive(Default)]
pub(super) struct Surveys {
    /// Where the replies to this engine's own surveys go.
    askers: FxHashMap<u64, mpsc::Sender<SurveyReply>>,
    /// Questions of others whose answer is being completed.
    answering: usize,
}

impl<R: Role> Engine<R> {
    pub fn stats(&self) -> Stats {
        let counters = Counters::default();
        counters.add(&self.cx.connector.counters);
        self.groups.add_counters_to(&counters);
        let Connector { config, backends, .. } = &*self.cx.connector;
        let shared = config.transports.iter().find(|transport| transport.shares_memory());
        if let (Some(transport), Some(offer_table)) = (shared, &backends.offer_table) {
            counters.count_sent(transport, offer_table.read_bytes());
        }
        Stats {
            offers: self.role.offer_count() as u64,
            ops: self.cx.ops.len() as u64,
            links: (self.server.link_count() + self.cx.reader.link_count()) as u64,
            transports: counters.to_stats(self.cx.connector.config.transports),
            nics: self.cx.connector.backends.nic_stats(),
        }
    }

    /// Without its groups, and with the oldest `ops_max` ops.
    pub fn activity(&self, ops_max: usize) -> Activity {
        let ids = self.cx.ops.select(|verb| !matches!(verb, Verb::Lend | Verb::Borrow));
        let shown = &ids[..ops_max.min(ids.len())];
        let describe = |(&op, (awaited, mut peers)): (_, (_, Vec<_>))| {
            peers.sort_unstable();
            peers.dedup();
            // Whatever has no other peer yet finds one through the leader.
            let needs_leader = peers.is_empty() && self.cx.ops.verb(op) != Some(Verb::Withdraw);
            let is_away = needs_leader && !self.cx.session.is_connected();
            self.cx.ops.describe(op, if is_away { Awaited::Node } else { awaited }, peers)
        };
        let (waits, stats) = (self.role.describe(&self.cx, &self.server, shown), self.stats());
        let traffic =
            stats.transports.iter().map(|moved| (moved.transport, moved.sent_bytes, moved.received_bytes));
        Activity {
            offers: stats.offers,
            links: stats.links,
            traffic: traffic.collect(),
            groups: Vec::new(),
            op_count: ids.len() as u64,
            ops: shown.iter().zip(waits).filter_map(describe).collect(),
        }
    }

    pub fn start_survey(&mut self, replies: mpsc::Sender<SurveyReply>) -> u64 {
        let survey = self.cx.ops.spare_id().0;
        self.surveys.askers.insert(survey, replies);
        self.cx.session.push(Request::Survey(SurveyRequest::Start { survey }));
        survey
    }

    pub fn end_survey(&mut self, survey: u64) {
        self.surveys.askers.remove(&survey);
    }

    /// An answer has had its groups added.
    pub(super) fn send_answer(&mut self, answer: SurveyRequest) {
        self.surveys.answering -= 1;
        self.cx.session.push(Request::Survey(answer));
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
                let (groups, mailer) = (Arc::clone(&self.groups), self.inbox.mailer(Mail::Survey));
                // A group takes the engine's lock under its own, so its own is taken elsewhere.
                self.cx.connector.runtime.spawn(mailer.clone().supervise(async move {
                    groups.describe(&mut activity, SURVEY_OPS_MAX);
                    shorten(&mut activity);
                    mailer.post(SurveyRequest::Answer { asker, survey, activity });
                }));
            }
        }
    }
}

/// Holds an answer to the limits of a survey.
fn shorten(activity: &mut Activity) {
    activity.groups.truncate(SURVEY_OPS_MAX);
    let names = activity.ops.iter_mut().flat_map(|op| {
        op.peers.truncate(SURVEY_PEERS_MAX);
        op.ranks.truncate(SURVEY_PEERS_MAX);
        op.key.iter_mut().chain(&mut op.group)
    });
    for name in names.chain(activity.groups.iter_mut().map(|membership| &mut membership.group)) {
        if name.len() > SURVEY_KEY_BYTES_MAX {
            name.replace_range(name.floor_char_boundary(SURVEY_KEY_BYTES_MAX).., "...");
        }
    }
}
