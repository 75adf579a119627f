//! What an operator sees: a peer's ops in flight, and those of every peer of the cluster.
//!
//! It is all worked out on request, from the state that the ops need anyway.

use std::cmp::Reverse;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Peer;
use super::setup::Setup;
use crate::error::{Result, ensure};
use crate::limits::{SURVEY_KEY_BYTES_MAX, SURVEY_OPS_MAX, SURVEY_PEERS_MAX};
use crate::wire::directory::{Activity, OpInfo, PeerInfo, SurveyReply};

impl Peer {
    /// Its ops in flight and those of its groups, oldest first, each with whom it waits for.
    pub fn ops(&self) -> Result<Vec<OpInfo>> {
        let driver = self.driver.get()?;
        let mut activity = driver.shared.with_engine(|engine| engine.activity(usize::MAX))?;
        driver.setup.add_groups(&mut activity, usize::MAX);
        Ok(activity.ops)
    }

    /// Asks every peer of the cluster what it is doing, and waits up to `timeout` for the answers.
    ///
    /// They come through the leader, from each peer's own threads, and are sorted by host and process.
    /// A peer that is frozen is listed without its [`PeerInfo::activity`].
    pub fn survey(&self, timeout: Duration) -> Result<Vec<PeerInfo>> {
        let (shared, started, (sender, replies)) =
            (&self.driver.get()?.shared, Instant::now(), mpsc::channel());
        let survey = shared.with_engine(|engine| engine.start_survey(sender))?;
        let (mut peers, mut is_called, mut awaited) = (FxHashMap::<_, PeerInfo>::default(), false, 0);
        while (!is_called || awaited > 0)
            && let Ok(reply) = replies.recv_timeout(timeout.saturating_sub(started.elapsed()))
        {
            match reply {
                SurveyReply::Called { peers: page, is_last, .. } => {
                    awaited += page.iter().filter(|peer| peer.has_lease).count();
                    peers.extend(page.into_iter().map(|peer| (peer.id, peer)));
                    is_called = is_last;
                }
                SurveyReply::Answer { peer, activity, .. } => {
                    if let Some(peer) = peers.get_mut(&peer).filter(|peer| peer.has_lease) {
                        awaited -= usize::from(peer.activity.replace(*activity).is_none());
                    }
                }
                SurveyReply::Question { .. } => {}
            }
        }
        shared.with_engine(|engine| engine.end_survey(survey))?;
        ensure!(is_called, Unavailable, "the leader did not answer within {timeout:?}");
        let mut peers: Vec<_> = peers.into_values().collect();
        peers.sort_by(|a, b| (&a.host, a.pid, a.id).cmp(&(&b.host, b.pid, b.id)));
        Ok(peers)
    }
}

impl Setup {
    /// Keeps the oldest `ops_max` ops. It takes the groups' locks, so the engine's must not be held.
    fn add_groups(&self, activity: &mut Activity, ops_max: usize) {
        self.guests.all().iter().for_each(|guest| guest.describe(activity, ops_max));
        activity.groups.sort_by(|a, b| a.group.cmp(&b.group));
        // The engine's own order is exact, and ages are not.
        if !activity.groups.is_empty() {
            activity.ops.sort_by_key(|op| Reverse(op.age));
        }
        activity.ops.truncate(ops_max);
    }

    /// Adds the groups to the engine's own answer to a survey, and bounds it.
    pub fn complete_answer(&self, activity: &mut Activity) {
        self.add_groups(activity, SURVEY_OPS_MAX);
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
}
