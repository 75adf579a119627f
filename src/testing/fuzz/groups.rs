//! Nonsense from another rank, over a socket and through the rings.

use super::arbitrary::no_address;
use super::cases;
use super::mock::{CANARY, CanaryView, MockLink, PATIENCE, Testbed, cancel, join, new_peer_id};
use crate::layout::{DType, SgList};
use crate::link::Rings;
use crate::wire::directory::Reply;
use crate::wire::group::{
    CollectiveKind, Frame, GenerationWord, Message, Proposal, Protocol, ReduceOp, Signature,
};
use crate::wire::message::{Greeting, Transport};

/// The rank finds this word in the mock's memory, and so reads what the mock describes.
static GENERATION: u64 = 1;

struct Rank {
    link: MockLink,
    rings: Option<Rings>,
}

impl Rank {
    fn say(&mut self, message: Message, attached_bytes: u64) {
        let Some(rings) = &mut self.rings else {
            return self.link.send(&Frame::Message(message, vec![1; attached_bytes as usize]));
        };
        assert!(rings.write(&message, attached_bytes, |_| ()).unwrap());
        self.link.send(&Frame::Wake);
    }

    /// Returns when the other rank has dealt with all that was said, or has hung up.
    fn catch_up(&mut self) {
        if let Some(rings) = &self.rings {
            rings.want_waking(true);
        }
        self.say(Message::Ping, 0);
        while let Some(frame) = self.link.receive() {
            if let Frame::Message(message, bytes) = frame {
                assert!(!bytes.contains(&CANARY));
                if matches!(message, Message::Pong) {
                    return;
                }
            }
            let Some(rings) = &mut self.rings else { continue };
            rings.want_waking(true);
            let mut messages = std::iter::from_fn(|| rings.take::<Message>().unwrap().map(|taken| taken.0));
            if messages.any(|message| matches!(message, Message::Pong)) {
                return;
            }
        }
    }
}

#[test]
fn a_rank_writes_only_its_views_whatever_another_says() {
    let bed = Testbed::new();
    let peer = bed.peer();
    cases(40, |rng| {
        let (id, transport) = (new_peer_id(), rng.pick(&[Transport::Shm, Transport::Tcp]));
        let (name, mut session) = (id.to_string(), bed.session(&no_address(id)));
        let (group, joined) = peer.group_async(&name, 0, 2, PATIENCE).unwrap();
        session.send(&join(1, &name, 1, 2));
        let roster_of = |reply| if let Reply::Roster { roster, .. } = reply { roster.ok() } else { None };
        let roster = session.until(roster_of).unwrap();
        let mut link = bed.dial(&roster[0].0, transport, Greeting::Rank { member: roster[0].1, rank: 1 });
        link.receive::<crate::Result<()>>().unwrap().unwrap();
        let address = (&raw const GENERATION).addr() as u64;
        let rings = (transport == Transport::Shm).then(|| {
            link.send(&Some(GenerationWord { address, value: GENERATION }));
            link.receive::<Option<GenerationWord>>().unwrap();
            Rings::open(&link.0.take_fd().unwrap()).unwrap()
        });
        let mut mock = Rank { link, rings };
        joined.result().unwrap();

        let (views, mut ops) = ([(); 4].map(|()| CanaryView::new(false)), Vec::new());
        ops.extend([group.recv_async(&views[0].view, 1, 0), group.send_async(&views[1].view, 1, 0)]);
        ops.push(group.all_reduce_async(&views[2].view, ReduceOp::Sum));
        let signature = Signature { dtype: Some(DType::U8), len_bytes: 8 };
        for _ in 0..rng.below(30) {
            let (tag, send) = (rng.pick(&[0, 1, 1 << 32]), rng.any());
            let signature = if rng.one_in(3) { rng.mutate(&signature) } else { signature };
            let send_by = |protocol| Message::Send { tag, send, signature, protocol };
            match rng.below(6) {
                0 => mock.say(send_by(Protocol::Eager), signature.len_bytes.min(8)),
                1 => {
                    let sound = SgList::contiguous(address, 8);
                    let sg_list = Box::new(if rng.one_in(2) { rng.mutate(&sound) } else { sound });
                    mock.say(send_by(Protocol::RendezvousRead { sg_list, generation: GENERATION }), 0);
                }
                2 => {
                    let kind = CollectiveKind::AllReduce(ReduceOp::Sum);
                    mock.say(Message::Propose(Proposal { kind, signature, ..rng.any() }), 0);
                }
                _ => mock.say(rng.any(), rng.pick(&[0, 0, 8])),
            }
        }
        mock.catch_up();
        ops.push(group.recv_async(&views[3].view, 1, 1));
        drop(mock);
        ops.iter().for_each(|op| cancel(op.as_ref().unwrap()));
        views.iter().for_each(CanaryView::assert_canaries_live);
        assert_eq!(views[1].view.to_vec(), CanaryView::CONTENTS);
    });
}
