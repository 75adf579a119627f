//! Nonsense from an owner, in its messages and in the memory that it shares.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::net::{self, SendFlags};

use super::mock::{CanaryView, MockLink, PATIENCE, Testbed, announce, cancel, eventually, new_peer_id};
use super::shared::SharedWords;
use super::{FuzzRng, cases};
use crate::FetchOptions;
use crate::id::SegmentId;
use crate::layout::SgList;
use crate::link::Rings;
use crate::memory::sealed_memfd;
use crate::os::{self, Fd, socket};
use crate::transport::{OfferEntries, Terms};
use crate::wire::directory::Contact;
use crate::wire::message::{ControlMessage, Exposure, Grant, ToOwner, ToReader, Transport};

const SEGMENT_ADDRESS: u64 = 64;
const SEGMENT_BYTES: u64 = 64;

/// The owner's end of a link, with one lane.
struct Owner {
    link: MockLink,
    lane: Fd,
    shared: Option<(SharedWords, OfferEntries)>,
}

impl Owner {
    fn over_shm(mut link: MockLink) -> Self {
        let (ring, (lane, theirs), (offer_table, memory)) =
            (sealed_memfd(4 << 20).unwrap(), socket::pair().unwrap(), OfferEntries::create().unwrap());
        let shared = Some((SharedWords::on(&ring), offer_table));
        let (messages, rings) = Rings::create().unwrap();
        [ring, theirs, memory, sealed_memfd(1 << 20).unwrap(), rings]
            .into_iter()
            .for_each(|fd| link.0.queue_fd(Arc::new(fd)));
        // The reader may use `process_vm_readv` once it has found this word.
        static COOKIE: u64 = 7;
        link.send(&(1usize, (&raw const COOKIE).addr() as u64, COOKIE, 0u64));
        link.receive::<()>().unwrap();
        link.0.move_to(messages);
        let mut owner = Self { link, lane, shared };
        let (id, address, len_bytes) = (SegmentId(1), SEGMENT_ADDRESS, SEGMENT_BYTES);
        owner.say(&ToReader::Control(ControlMessage::Segment { id, address, len_bytes }));
        owner
    }

    fn say(&mut self, message: &ToReader) {
        if matches!(message, ToReader::Control(ControlMessage::Segment { .. })) && self.link.0.is_local() {
            self.link.0.queue_fd(Arc::new(sealed_memfd(4096).unwrap()));
        }
        self.link.send(message);
    }

    fn feed(&self, rng: &mut FuzzRng) {
        if let Some((ring, offer_table)) = &self.shared {
            let counter = rng.pick(&[0, 0, 1, 16, 17]);
            ring.mutate(rng, counter);
            offer_table.deadline().store(rng.pick(&[0, u64::MAX, u64::MAX]), Ordering::Relaxed);
            let address = SEGMENT_ADDRESS + rng.below(80) as u64;
            let layout = rng.pick(&super::parsers::layouts(address));
            let sound = layout.describe(usize::MAX);
            let view = sound.map(|sound| if rng.one_in(2) { sound } else { rng.mutate(&sound) });
            let segments = if rng.one_in(2) { vec![SegmentId(1)] } else { rng.any() };
            if let Some(view) = view {
                offer_table.insert(1, &(rng.any::<Terms>(), segments, view));
            }
        }
        let len = rng.below(32);
        let _ = net::send(&self.lane, &rng.bytes(len), SendFlags::NOSIGNAL);
    }
}

fn near_miss(rng: &mut FuzzRng) -> Grant {
    let sound = rng.pick(&super::parsers::layouts(SEGMENT_ADDRESS)).sg_list();
    let sg_list: SgList = if rng.one_in(4) { sound } else { rng.mutate(&sound) };
    match rng.below(5) {
        0 => Grant::Served,
        1 => Grant::Exposed(Box::new(Exposure::Unmapped(sg_list))),
        2 => rng.any(),
        _ => Grant::Exposed(Box::new(Exposure::Mapped(sg_list))),
    }
}

#[test]
fn a_reader_writes_only_its_view_whatever_an_owner_says_or_shares() {
    let bed = Testbed::new();
    let reader = bed.peer();
    cases(30, |rng| {
        let (peer, target) = (new_peer_id(), CanaryView::new(false));
        let transport = rng.pick(&[Transport::Shm, Transport::Shm, Transport::Tcp]);
        let (local, key) = (transport == Transport::Shm, peer.to_string());
        let listener = bed.listen(local.then_some(peer));
        let transports = [transport].into_iter().collect();
        let contact = Contact { peer, machine: os::machine(), local, tcp: listener.address, transports };
        let mut session = bed.session(&contact);
        session.send(&announce(&key, false));
        let waiting = FetchOptions::default().wait(PATIENCE);
        let fetch = || reader.fetch_async([(&key, target.view.clone())], &waiting).unwrap();
        let mut op = fetch();

        let (mut link, _) = listener.accept();
        link.send(&Ok::<_, crate::Error>(()));
        let mut lanes = Vec::new();
        let mut owner = if local {
            Owner::over_shm(link)
        } else {
            let count: usize = link.receive().unwrap();
            link.send(&0u64);
            lanes.extend((0..count).map(|_| listener.accept().0.0.into_socket().unwrap()));
            link.send(&());
            Owner { link, lane: lanes.remove(0), shared: None }
        };
        for _ in 0..20 {
            // Any message answers a ping.
            owner.say(&ToReader::Ping);
            let Some(first) = owner.link.receive::<ToOwner>() else { break };
            let rest: Vec<ToOwner> = std::iter::from_fn(|| owner.link.0.take().unwrap()).collect();
            for message in [first].into_iter().chain(rest) {
                match message {
                    ToOwner::Ask(ask) => {
                        rng.learn("ReadId", ask.read.0);
                        let granted = ToReader::Granted { read: ask.read, grants: vec![near_miss(rng)] };
                        owner.say(&if rng.one_in(4) { rng.any() } else { granted });
                    }
                    ToOwner::Check { read, .. } => {
                        owner.say(&ToReader::Verdict { read, refused: rng.any(), payload_bytes: 0 })
                    }
                    _ => {}
                }
            }
            owner.feed(rng);
            if rng.one_in(3) {
                owner.say(&rng.any());
            }
            if op.is_done() {
                cancel(&std::mem::replace(&mut op, fetch()));
            }
        }
        cancel(&op);
        target.assert_canaries_live();
        drop((session, owner, lanes, listener));
        eventually("the reader has dropped the link", || reader.stats().unwrap().links == 0);
    });
}
