//! Nonsense from an owner, in its messages and in the memory that it shares.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::net::{self, SendFlags};

use super::dice::nowhere;
use super::mock::{Guarded, PATIENCE, Site, Wire, cancel, eventually, new_peer_id};
use super::shared::Scribble;
use super::{Dice, cases};
use crate::FetchOptions;
use crate::id::{OfferId, SegmentId};
use crate::layout::SgList;
use crate::memory::{SeqlockTable, sealed_memfd};
use crate::os::{self, Fd, socket};
use crate::wire::directory::{Contact, Listing, ListingReason, OfferFlags, Request};
use crate::wire::message::{ControlMessage, Exposure, Grant, ToOwner, ToReader, Transport};

const SEGMENT_ADDRESS: u64 = 64;
const SEGMENT_BYTES: u64 = 64;

/// The owner's end of a link, with one lane.
struct Owner {
    wire: Wire,
    lane: Fd,
    shared: Option<(Scribble, SeqlockTable<16_384, 8>)>,
}

impl Owner {
    fn over_shm(mut wire: Wire) -> Self {
        let (ring, (lane, theirs), (offer_table, memory)) =
            (sealed_memfd(4 << 20).unwrap(), socket::pair().unwrap(), SeqlockTable::create().unwrap());
        let shared = Some((Scribble::on(&ring), offer_table));
        [ring, theirs, memory].into_iter().for_each(|fd| wire.0.queue_fd(Arc::new(fd)));
        // The reader may use `process_vm_readv` once it has found this word.
        static COOKIE: u64 = 7;
        wire.send(&(1usize, (&raw const COOKIE).addr() as u64, COOKIE, 0u64));
        wire.receive::<()>().unwrap();
        let mut owner = Self { wire, lane, shared };
        owner.say(&ToReader::Control(ControlMessage::Segment {
            id: SegmentId(1),
            address: SEGMENT_ADDRESS,
            len_bytes: SEGMENT_BYTES,
        }));
        owner
    }

    fn say(&mut self, message: &ToReader) {
        if matches!(message, ToReader::Control(ControlMessage::Segment { .. })) && self.wire.0.is_local() {
            self.wire.0.queue_fd(Arc::new(sealed_memfd(4096).unwrap()));
        }
        self.wire.send(message);
    }

    fn feed(&self, dice: &mut Dice) {
        if let Some((ring, offer_table)) = &self.shared {
            let counter = dice.pick(&[0, 0, 1, 16, 17]);
            ring.spoil(dice, counter);
            offer_table.deadline().store(dice.pick(&[0, u64::MAX, u64::MAX]), Ordering::Relaxed);
            offer_table
                .insert(1, &(SEGMENT_ADDRESS + dice.below(80) as u64, 8u64, dice.any::<Option<SegmentId>>()));
        }
        let len = dice.below(32);
        let _ = net::send(&self.lane, &dice.bytes(len), SendFlags::NOSIGNAL);
    }
}

fn near_miss(dice: &mut Dice) -> Grant {
    let sound = dice.pick(&super::parsers::layouts(SEGMENT_ADDRESS)).sg_list();
    let sg_list: SgList = if dice.one_in(4) { sound } else { dice.spoil(&sound) };
    match dice.below(5) {
        0 => Grant::Served,
        1 => Grant::Exposed(Box::new(Exposure::Unmapped(sg_list))),
        2 => dice.any(),
        _ => Grant::Exposed(Box::new(Exposure::Mapped(sg_list))),
    }
}

#[test]
fn a_reader_writes_only_its_view_whatever_an_owner_says_or_shares() {
    let site = Site::new();
    let reader = site.peer();
    cases(30, |dice| {
        let (peer, transport, target) = (
            new_peer_id(),
            dice.pick(&[Transport::Shm, Transport::Shm, Transport::Tcp]),
            Guarded::new(false),
        );
        let (local, key) = (transport == Transport::Shm, peer.to_string());
        let door = site.listen(local.then_some(peer));
        let transports = [transport].into_iter().collect();
        let mut session = site.session(&Contact {
            machine: os::machine(),
            local,
            tcp: door.address,
            transports,
            ..nowhere(peer)
        });
        let (footprint, flags) = (target.view.layout().footprint(), OfferFlags::default());
        let listing = Listing {
            offer: OfferId(1),
            key: key.as_str().into(),
            version: 0,
            footprint,
            flags,
            meta: Vec::new(),
            reason: ListingReason::New,
        };
        session.send(&Request::Announce { listings: vec![listing] });
        let fetch = || {
            reader
                .fetch_async([(&key, target.view.clone())], &FetchOptions::default().wait(PATIENCE))
                .unwrap()
        };
        let mut op = fetch();

        let (mut wire, _) = door.accept();
        wire.send(&Ok::<_, crate::Error>(()));
        let mut sg_lists = Vec::new();
        let mut owner = if local {
            Owner::over_shm(wire)
        } else {
            let count: usize = wire.receive().unwrap();
            wire.send(&0u64);
            sg_lists.extend((0..count).map(|_| door.accept().0.0.into_socket().unwrap()));
            wire.send(&());
            Owner { wire, lane: sg_lists.remove(0), shared: None }
        };
        for _ in 0..20 {
            // Any message answers a ping.
            owner.say(&ToReader::Ping);
            let Some(first) = owner.wire.receive::<ToOwner>() else { break };
            let rest: Vec<ToOwner> = std::iter::from_fn(|| owner.wire.0.take().unwrap()).collect();
            for message in [first].into_iter().chain(rest) {
                match message {
                    ToOwner::Ask(ask) => {
                        dice.learn("ReadId", ask.read.0);
                        let grants = vec![near_miss(dice)];
                        owner.say(&if dice.one_in(4) {
                            dice.any()
                        } else {
                            ToReader::Granted { read: ask.read, grants }
                        });
                    }
                    ToOwner::Check { read, .. } => {
                        owner.say(&ToReader::Verdict { read, refused: dice.any(), bytes: Vec::new() })
                    }
                    _ => {}
                }
            }
            owner.feed(dice);
            if dice.one_in(3) {
                owner.say(&dice.any());
            }
            if op.is_done() {
                cancel(&std::mem::replace(&mut op, fetch()));
            }
        }
        cancel(&op);
        target.assert_canaries_live();
        drop((session, owner, sg_lists, door));
        eventually("the reader has dropped the link", || reader.stats().unwrap().links == 0);
    });
}
