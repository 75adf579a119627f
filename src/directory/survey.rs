//! Lets one peer ask all the others what they are doing.
//!
//! The directory passes questions and answers on, and keeps only who each peer is. So an operator
//! needs to reach no more than the leader, and can still find the process of a peer that is frozen.

use super::Directory;
use crate::id::PeerId;
use crate::limits::MESSAGE_ITEMS_MAX;
use crate::wire::directory::{PeerInfo, Reply, SurveyReply, SurveyRequest};

/// Bytes of a host's or a program's name that the directory keeps.
const NAME_BYTES_MAX: usize = 255;

impl Directory {
    pub(super) fn handle_survey(&mut self, peer: PeerId, request: SurveyRequest) {
        match request {
            SurveyRequest::Introduce { host, pid, program, is_store } => {
                let [host, program] =
                    [host, program].map(|name| name[..name.floor_char_boundary(NAME_BYTES_MAX)].to_owned());
                let info =
                    PeerInfo { id: peer, host, pid, program, is_store, has_lease: true, activity: None };
                self.members.entry(peer).and_modify(|member| member.info = Some(Box::new(info)));
            }
            SurveyRequest::Start { survey } => self.start_survey(peer, survey),
            SurveyRequest::Answer { asker, survey, activity } => {
                self.reply(asker, Reply::Survey(SurveyReply::Answer { survey, peer, activity }))
            }
        }
    }

    fn start_survey(&mut self, asker: PeerId, survey: u64) {
        let connected = self.members.values().filter(|member| member.purge_at.is_none());
        let mut peers: Vec<_> = connected.filter_map(|member| member.info.as_deref().cloned()).collect();
        peers.iter_mut().for_each(|peer| peer.has_lease = !self.catalog.away.contains(&peer.id));
        let count = peers.len().div_ceil(MESSAGE_ITEMS_MAX).max(1);
        let mut pages = peers.chunks(MESSAGE_ITEMS_MAX);
        for number in 1..=count {
            let peers = pages.next().unwrap_or_default().to_vec();
            self.reply(asker, Reply::Survey(SurveyReply::Called { survey, peers, is_last: number == count }));
        }
        // Questions would only pile up for one that is frozen.
        for peer in peers.iter().filter(|peer| peer.has_lease) {
            self.reply(peer.id, Reply::Survey(SurveyReply::Question { asker, survey }));
        }
    }
}
