//! Nonsense from a reader or a writer, for an owner and for the store.

use std::time::Duration;

use rustix::net::{self, RecvFlags, SendFlags};

use super::dice::nowhere;
use super::mock::{CANARY, Guarded, PATIENCE, Site, Wire, cancel, eventually, new_peer_id};
use super::shared::Scribble;
use super::{Dice, cases};
use crate::id::{OfferId, OpId, ReadId};
use crate::layout::Selection;
use crate::link::UNSENT_BYTES_PAUSE;
use crate::os::Fd;
use crate::wire::directory::{Contact, Reply, Request, Want};
use crate::wire::message::{Ask, Greeting, ToOwner, ToReader, Transport};
use crate::wire::store::{FromStore, StoreAnswer};
use crate::{DType, FOREVER, FetchOptions, OfferOptions, Peer, PutOptions, View};

fn locate(site: &Site, key: &str) -> (Contact, OfferId) {
    let mut session = site.session(&nowhere(new_peer_id()));
    let (footprint, version, epoch, avoid, relay, in_place) = Default::default();
    let want =
        Want { index: 0, key: key.into(), footprint, version, epoch, avoid, wait: PATIENCE, relay, in_place };
    session.send(&Request::Resolve { op: OpId(1), wants: vec![want] });
    let located = session.until(|reply| {
        let Reply::Resolved { mut answers, mut contacts, .. } = reply else { return None };
        Some((contacts.remove(0), answers.remove(0).1.unwrap().sources[0].offer))
    });
    located.unwrap()
}

/// The reader's end of a link, with one lane.
struct Reader {
    wire: Wire,
    lane: Fd,
    ring: Option<Scribble>,
}

impl Reader {
    fn open(site: &Site, owner: &Contact, transport: Transport) -> Self {
        let mut wire = site.dial(
            owner,
            transport,
            Greeting::Owner { reader: new_peer_id(), owner: owner.peer, transport },
        );
        wire.receive::<crate::Result<()>>().unwrap().unwrap();
        if transport == Transport::Shm {
            wire.receive::<(usize, u64, u64, u64)>().unwrap();
            let (ring, lane) = (Scribble::on(&wire.0.take_fd().unwrap()), wire.0.take_fd().unwrap());
            wire.send(&());
            return Self { wire, lane, ring: Some(ring) };
        }
        wire.send(&1usize);
        let stream = site.dial(owner, transport, Greeting::Lane { ticket: wire.receive().unwrap() });
        wire.receive::<()>().unwrap();
        Self { wire, lane: stream.0.into_socket().unwrap(), ring: None }
    }

    /// False once the owner has hung up.
    fn say(&mut self, dice: &mut Dice, message: &ToOwner) -> bool {
        self.wire.send(message);
        self.wire.send(&ToOwner::Ping);
        let answered = self.wire.until(|answer| {
            match answer {
                ToReader::Pong => return Some(()),
                ToReader::Verdict { bytes, .. } => assert!(!bytes.contains(&CANARY), "{message:?}"),
                ToReader::Store(FromStore::Answers { answers, .. }) => {
                    for answer in answers {
                        if let Ok(StoreAnswer::At { value, .. }) = answer.1 {
                            dice.learn("OfferId", value.0);
                        }
                    }
                }
                _ => {}
            }
            None
        });
        answered.is_some()
    }

    fn pull(&self, dice: &mut Dice) {
        let request = [dice.number(), dice.number(), dice.number()].map(u64::to_le_bytes);
        let _ = net::send(&self.lane, request.as_flattened(), SendFlags::NOSIGNAL);
        let mut bytes = vec![0; 4096];
        let _ = net::recv(&self.lane, &mut bytes[..], RecvFlags::empty());
        if let Some(ring) = &self.ring {
            bytes.extend((512..520).flat_map(|index| ring.read(index).to_ne_bytes()));
            let counter = dice.pick(&[0, 1, 16, 17]);
            ring.spoil(dice, counter);
        }
        assert!(!bytes.contains(&CANARY));
    }
}

/// It comes back whenever the owner hangs up.
fn pester(site: &Site, owner: &Contact, dice: &mut Dice, message: fn(&mut Dice) -> ToOwner) {
    let (transport, mut link) = (dice.pick(&[Transport::Shm, Transport::Tcp]), None);
    for _ in 0..60 {
        let (reader, message) =
            (link.get_or_insert_with(|| Reader::open(site, owner, transport)), message(dice));
        if !reader.say(dice, &message) {
            link = None;
        } else if dice.one_in(4) {
            reader.pull(dice);
        }
    }
}

fn any_read(dice: &mut Dice) -> ToOwner {
    match dice.below(4) {
        0 => ToOwner::Ask(Ask { target_device: None, readers: 1, ..dice.any() }),
        1 => ToOwner::Ask(dice.any()),
        _ => dice.any(),
    }
}

#[track_caller]
fn assert_readable(reader: &Peer, key: &str) {
    assert_eq!(reader.get([key], &FetchOptions::default()).unwrap()[0].view().to_vec(), Guarded::CONTENTS);
}

#[test]
fn an_owner_gives_a_senseless_reader_only_what_it_offers() {
    let site = Site::new();
    let (owner, honest, sources) = (site.peer(), site.peer(), [false, true].map(Guarded::new));
    owner.publish([("kept", sources[0].view.clone())], &OfferOptions::default()).unwrap();
    let (contact, kept) = locate(&site, "kept");
    cases(15, |dice| {
        let send = owner
            .send([("sent", sources[dice.below(2)].view.clone())], FOREVER, &OfferOptions::default())
            .unwrap();
        owner.exists(["sent"], None, Duration::ZERO).unwrap();
        [kept, locate(&site, "sent").1].iter().for_each(|offer| dice.learn("OfferId", offer.0));
        pester(&site, &contact, dice, any_read);
        cancel(&send);
        assert_readable(&honest, "kept");
        eventually("only the honest link is left", || owner.stats().unwrap().links == 1);
    });
    sources.iter().for_each(Guarded::assert_canaries_live);
}

#[test]
fn the_store_keeps_nothing_for_a_senseless_writer_that_has_gone() {
    let site = Site::new();
    let honest = site.peer();
    honest.put([("kept", Guarded::new(false).view)], &PutOptions::default()).unwrap();
    let (store, kept) = locate(&site, "kept");
    cases(15, |dice| {
        dice.learn("OfferId", kept.0);
        pester(
            &site,
            &store,
            dice,
            |dice| if dice.one_in(4) { any_read(dice) } else { ToOwner::Store(dice.any()) },
        );
        assert_readable(&honest, "kept");
        // No call can name the empty key, which the mock may have put.
        let mut cleaner = site.session(&nowhere(new_peer_id()));
        eventually("only one value is left", || {
            let mut keys: Vec<_> = honest.list("").unwrap().into_iter().map(|stat| stat.key).collect();
            keys.retain(|key| &**key != "kept");
            cleaner.send(&Request::Delete(crate::wire::directory::Keys {
                op: OpId(1),
                first: 0,
                keys: keys.iter().collect(),
                version: None,
            }));
            cleaner.until(|reply| matches!(reply, Reply::Finished { .. }).then_some(())).unwrap();
            let node = honest.nodes().unwrap().remove(0);
            (node.values, node.store_used_bytes) == (1, 64)
        });
    });
}

#[test]
fn a_reader_that_asks_and_never_reads_costs_a_bounded_buffer_and_later_gets_every_answer() {
    const ASKS: u64 = 1500;
    const LEN_BYTES: u64 = 64 << 10;
    let site = Site::new();
    let (owner, honest) = (site.peer(), site.peer());
    let large = View::from_bytes(vec![1; LEN_BYTES as usize], DType::U8, &[LEN_BYTES]).unwrap();
    owner.publish([("large", large), ("kept", Guarded::new(false).view)], &OfferOptions::default()).unwrap();
    let (contact, offer) = locate(&site, "large");
    let (mut reader, dice) = (Reader::open(&site, &contact, Transport::Shm), &mut Dice::new(0));
    for read in (0..ASKS).map(ReadId) {
        let pieces = vec![(offer, Selection::All)];
        reader.wire.0.queue(&ToOwner::Ask(Ask {
            read,
            readers: 1,
            inline: true,
            target_device: None,
            pieces,
            ..dice.any()
        }));
    }
    reader.wire.send(&ToOwner::Ping);
    let sent_bytes = || owner.stats().unwrap().transports.iter().map(|stats| stats.sent_bytes).sum::<u64>();
    eventually("the owner has filled its buffer", || sent_bytes() >= UNSENT_BYTES_PAUSE as u64 - LEN_BYTES);
    assert_readable(&honest, "kept");
    assert!(sent_bytes() < 2 * UNSENT_BYTES_PAUSE as u64);
    let answers =
        std::iter::from_fn(|| reader.wire.receive().filter(|answer| !matches!(answer, ToReader::Pong)));
    assert_eq!(answers.count() as u64, ASKS);
}
