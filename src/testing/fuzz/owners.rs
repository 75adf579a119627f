//! Nonsense from a reader or a writer, for an owner and for the store.

use std::time::Duration;

use rustix::net::{self, RecvFlags, SendFlags};

use super::arbitrary::no_address;
use super::mock::{CANARY, CanaryView, MockLink, PATIENCE, Testbed, cancel, eventually, keys, new_peer_id};
use super::shared::SharedWords;
use super::{FuzzRng, cases};
use crate::id::{OfferId, OpId, ReadId};
use crate::layout::Selection;
use crate::link::{Rings, UNSENT_BYTES_PAUSE};
use crate::os::Fd;
use crate::wire::directory::{Contact, Reply, Request, Want};
use crate::wire::message::{Ask, Greeting, ToOwner, ToReader, Transport};
use crate::wire::store::{FromStore, StoreAnswer};
use crate::{DType, FOREVER, FetchOptions, OfferOptions, Peer, PutOptions, View};

fn locate(bed: &Testbed, key: &str) -> (Contact, OfferId) {
    let mut session = bed.session(&no_address(new_peer_id()));
    let want = Want { key: key.into(), wait: PATIENCE, ..Want::default() };
    session.send(&Request::Resolve { op: OpId(1), wants: vec![want] });
    let located = session.until(|reply| {
        let Reply::Resolved { mut answers, mut contacts, .. } = reply else { return None };
        Some((contacts.remove(0), answers.remove(0).1.unwrap().sources[0].offer))
    });
    located.unwrap()
}

/// The reader's end of a link, with one lane.
struct Reader {
    link: MockLink,
    lane: Fd,
    /// The ring and the hazards.
    shared: Option<(SharedWords, SharedWords)>,
}

impl Reader {
    fn open(bed: &Testbed, owner: &Contact, transport: Transport) -> Self {
        let greeting = Greeting::Owner { reader: new_peer_id(), owner: owner.peer, transport };
        let mut link = bed.dial(owner, transport, greeting);
        link.receive::<crate::Result<()>>().unwrap().unwrap();
        if transport == Transport::Shm {
            link.receive::<(usize, u64, u64, u64)>().unwrap();
            let (ring, lane) = (SharedWords::on(&link.0.take_fd().unwrap()), link.0.take_fd().unwrap());
            let (_table, hazards) = (link.0.take_fd().unwrap(), SharedWords::on(&link.0.take_fd().unwrap()));
            let messages = Rings::open(&link.0.take_fd().unwrap()).unwrap();
            link.send(&());
            link.0.move_to(messages);
            return Self { link, lane, shared: Some((ring, hazards)) };
        }
        link.send(&1usize);
        let lane = bed.dial(owner, transport, Greeting::Lane { ticket: link.receive().unwrap() });
        link.receive::<()>().unwrap();
        Self { link, lane: lane.0.into_socket().unwrap(), shared: None }
    }

    /// False once the owner has hung up.
    fn say(&mut self, rng: &mut FuzzRng, message: &ToOwner) -> bool {
        self.link.send(message);
        self.link.send(&ToOwner::Ping);
        let answered =
            std::iter::from_fn(|| self.link.receive_with_payload()).find_map(|(answer, payload)| {
                assert!(!payload.contains(&CANARY), "{message:?}");
                match answer {
                    ToReader::Pong => return Some(()),
                    ToReader::Store(FromStore::Answers { answers, .. }) => {
                        for answer in answers {
                            if let Ok(StoreAnswer::At { value, .. }) = answer.1 {
                                rng.learn("OfferId", value.0);
                            }
                        }
                    }
                    _ => {}
                }
                None
            });
        answered.is_some()
    }

    fn pull(&self, rng: &mut FuzzRng) {
        let request = [rng.number(), rng.number(), rng.number()].map(u64::to_le_bytes);
        let _ = net::send(&self.lane, request.as_flattened(), SendFlags::NOSIGNAL);
        let mut bytes = vec![0; 4096];
        let _ = net::recv(&self.lane, &mut bytes[..], RecvFlags::empty());
        if let Some((ring, hazards)) = &self.shared {
            bytes.extend((512..520).flat_map(|index| ring.read(index).to_ne_bytes()));
            let counter = rng.pick(&[0, 1, 16, 17]);
            ring.mutate(rng, counter);
            let word = rng.below(8);
            hazards.mutate(rng, word);
        }
        assert!(!bytes.contains(&CANARY));
    }
}

/// It comes back whenever the owner hangs up.
fn send_nonsense(bed: &Testbed, owner: &Contact, rng: &mut FuzzRng, message: fn(&mut FuzzRng) -> ToOwner) {
    let (transport, mut connected) = (rng.pick(&[Transport::Shm, Transport::Tcp]), None);
    for _ in 0..60 {
        let reader = connected.get_or_insert_with(|| Reader::open(bed, owner, transport));
        let message = message(rng);
        if !reader.say(rng, &message) {
            connected = None;
        } else if rng.one_in(4) {
            reader.pull(rng);
        }
    }
}

fn any_read(rng: &mut FuzzRng) -> ToOwner {
    match rng.below(4) {
        0 => ToOwner::Ask(Ask { target_device: None, readers: 1, ..rng.any() }),
        1 => ToOwner::Ask(rng.any()),
        _ => rng.any(),
    }
}

#[track_caller]
fn assert_readable(reader: &Peer, key: &str) {
    assert_eq!(reader.get([key], &FetchOptions::default()).unwrap()[0].view().to_vec(), CanaryView::CONTENTS);
}

#[test]
fn an_owner_gives_a_senseless_reader_only_what_it_offers() {
    let bed = Testbed::new();
    let (owner, honest, sources) = (bed.peer(), bed.peer(), [false, true].map(CanaryView::new));
    owner.publish([("kept", sources[0].view.clone())], &OfferOptions::default()).unwrap();
    let (contact, kept) = locate(&bed, "kept");
    cases(15, |rng| {
        let view = sources[rng.below(2)].view.clone();
        let send = owner.send([("sent", view)], FOREVER, &OfferOptions::default()).unwrap();
        owner.exists(["sent"], None, Duration::ZERO).unwrap();
        [kept, locate(&bed, "sent").1].iter().for_each(|offer| rng.learn("OfferId", offer.0));
        send_nonsense(&bed, &contact, rng, any_read);
        cancel(&send);
        assert_readable(&honest, "kept");
        eventually("only the honest link is left", || owner.stats().unwrap().links == 1);
    });
    sources.iter().for_each(CanaryView::assert_canaries_live);
}

#[test]
fn the_store_keeps_nothing_for_a_senseless_writer_that_has_gone() {
    let bed = Testbed::new();
    let honest = bed.peer();
    honest.put([("kept", CanaryView::new(false).view)], &PutOptions::default()).unwrap();
    let (store, kept) = locate(&bed, "kept");
    cases(15, |rng| {
        rng.learn("OfferId", kept.0);
        send_nonsense(&bed, &store, rng, |rng| {
            if rng.one_in(4) { any_read(rng) } else { ToOwner::Store(rng.any()) }
        });
        assert_readable(&honest, "kept");
        // No call can name the empty key, which the mock may have put.
        let mut cleaner = bed.session(&no_address(new_peer_id()));
        eventually("only one value is left", || {
            let listed = honest.list("").unwrap().into_iter().map(|stat| stat.key);
            cleaner.send(&Request::Delete(keys(listed.filter(|key| &**key != "kept").collect())));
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
    let bed = Testbed::new();
    let (owner, honest) = (bed.peer(), bed.peer());
    let large = View::from_bytes(vec![1; LEN_BYTES as usize], DType::U8, &[LEN_BYTES]).unwrap();
    let batch = [("large", large), ("kept", CanaryView::new(false).view)];
    owner.publish(batch, &OfferOptions::default()).unwrap();
    let (contact, offer) = locate(&bed, "large");
    let (mut reader, rng) = (Reader::open(&bed, &contact, Transport::Shm), &mut FuzzRng::new(0));
    for read in (1..=ASKS).map(ReadId) {
        let pieces = vec![(offer, Selection::All)];
        let ask = Ask {
            read,
            readers: 1,
            inline: true,
            len_bytes: LEN_BYTES,
            target_device: None,
            pieces,
            ..rng.any()
        };
        reader.link.0.queue(&ToOwner::Ask(ask));
    }
    reader.link.send(&ToOwner::Ping);
    let sent_bytes = || owner.stats().unwrap().transports.iter().map(|stats| stats.sent_bytes).sum::<u64>();
    eventually("the owner has filled its buffer", || sent_bytes() >= UNSENT_BYTES_PAUSE as u64 - LEN_BYTES);
    assert_readable(&honest, "kept");
    assert!(sent_bytes() < 2 * UNSENT_BYTES_PAUSE as u64);
    let answers = std::iter::from_fn(|| {
        reader.link.receive_with_payload().filter(|answer| !matches!(answer.0, ToReader::Pong))
    });
    assert_eq!(answers.count() as u64, ASKS);
}
