//! What an operator sees: a peer's ops in flight, and those of every peer of the cluster.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Peer;
use crate::error::{Result, ensure};
use crate::wire::directory::{OpInfo, PeerInfo, SurveyReply};

impl Peer {
    /// Its ops in flight and those of its groups, oldest first, each with whom it waits for.
    pub fn ops(&self) -> Result<Vec<OpInfo>> {
        let shared = self.shared()?;
        let mut activity = shared.with_engine(|engine| engine.activity(usize::MAX))?;
        shared.groups.describe(&mut activity, usize::MAX);
        Ok(activity.ops)
    }

    /// Asks every peer of the cluster what it is doing, and waits up to `timeout` for the answers.
    ///
    /// They come through the leader, from each peer's own threads, and are sorted by host and process.
    /// A peer that is frozen is listed without its [`PeerInfo::activity`].
    pub fn survey(&self, timeout: Duration) -> Result<Vec<PeerInfo>> {
        let (shared, started, (sender, replies)) = (self.shared()?, Instant::now(), mpsc::channel());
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
