//! Nonsense for the directory, and from a leader.

use std::time::Duration;

use super::arbitrary::no_address;
use super::cases;
use super::mock::{CanaryView, PATIENCE, Testbed, announce, cancel, join, keys, new_peer_id};
use crate::directory::{Directory, Predecessor, Takeover};
use crate::id::{MemberId, NodeId, PeerId};
use crate::limits::{FRAME_BYTES_MAX, GROUPS_MAX, KEY_BYTES_MAX, MESSAGE_ITEMS_MAX, WAITERS_MAX};
use crate::wire::directory::{ClusterRequest, Keys, NodeInfo, Reply, Request};
use crate::wire::message::Welcome;
use crate::{
    ErrorKind, FOREVER, FetchOptions, IfExists, OfferOptions, Peer, PutOptions, ReserveOptions, Transport,
};

const PEERS: u64 = 3;

fn directory() -> Directory {
    let mut directory =
        Directory::new(NodeInfo::new(NodeId(0), String::new(), String::new()), Duration::from_secs(10));
    for peer in (0..PEERS).map(PeerId) {
        directory.handle_connect(Duration::ZERO, no_address(peer), 0);
        directory.handle_request(Duration::ZERO, peer, Request::Renew { sent_at: Duration::ZERO });
    }
    directory
}

fn settle(directory: &mut Directory, now: Duration) {
    for turn in 0.. {
        assert!(turn < 10_000, "a timer stays due");
        if directory.next_timeout().is_none_or(|due| due > now) {
            break;
        }
        directory.handle_timeout(now);
    }
    while directory.poll_change().is_some() || directory.poll_dismissal().is_some() {}
    while let Some((_, reply)) = directory.poll_reply() {
        crate::wire::frame::encode(&reply, &mut Vec::new()).unwrap();
    }
}

#[test]
fn the_directory_takes_any_requests_and_forgets_those_who_made_them() {
    cases(150, |rng| {
        let (mut directory, mut now) = (directory(), Duration::ZERO);
        if rng.one_in(2) {
            let predecessor =
                rng.pick(&[Predecessor::None, Predecessor::Traceless, Predecessor::Incarnation(1)]);
            directory.take_over(now, Takeover { incarnation: 2, predecessor, ..Takeover::default() });
        }
        for _ in 0..200 {
            let peer = PeerId(rng.below(PEERS as usize) as u64);
            let request = match rng.below(40) {
                0 => {
                    directory.handle_disconnect(now, peer);
                    continue;
                }
                1..4 => {
                    directory.handle_connect(now, no_address(peer), 0);
                    continue;
                }
                4..8 => Request::Renew { sent_at: now },
                8..14 => Request::Announce { listings: rng.any() },
                14..18 => Request::Cluster(rng.any()),
                18 => Request::Return(rng.any()),
                _ => rng.any(),
            };
            if request.check().is_ok() {
                directory.handle_request(now, peer, request);
            }
            now += Duration::from_millis(rng.pick(&[0, 0, 0, 1, 100, 2000]));
            settle(&mut directory, now);
        }
        (0..PEERS).for_each(|peer| directory.handle_disconnect(now, PeerId(peer)));
        settle(&mut directory, Duration::MAX);
        let nodes = directory.nodes();
        assert_eq!((nodes.len(), nodes[0].peers, nodes[0].keys, directory.next_timeout()), (1, 0, 0, None));
    });
}

#[test]
fn a_peer_with_too_many_keys_that_wait_for_an_owner_is_refused_until_they_end() {
    let (mut directory, now) = (directory(), Duration::ZERO);
    directory.handle_request(now, PeerId(0), announce("k", true));
    let mut names = vec!["absent"; MESSAGE_ITEMS_MAX];
    names[0] = "k";
    let refusals = |directory: &mut Directory| {
        let keys = keys(names.iter().collect());
        directory.handle_request(now, PeerId(1), Request::Hold { keys, time: PATIENCE });
        let replies = std::iter::from_fn(|| directory.poll_reply());
        let failures = replies.flat_map(|reply| {
            if let Reply::Finished { failures, .. } = reply.1 { failures } else { Vec::new() }
        });
        failures.filter(|failure| failure.1.kind() == ErrorKind::LimitExceeded).count()
    };
    assert!((0..WAITERS_MAX / MESSAGE_ITEMS_MAX).all(|_| refusals(&mut directory) == 0));
    assert_eq!(refusals(&mut directory), MESSAGE_ITEMS_MAX);
    directory.handle_request(now, PeerId(0), Request::Confirm { confirm_id: 1, refused: Vec::new() });
    assert_eq!(refusals(&mut directory), 0);
}

#[test]
fn a_peer_in_too_many_groups_is_refused_until_it_leaves_one() {
    let (mut directory, now) = (directory(), Duration::ZERO);
    let enter = |directory: &mut Directory, number: usize| {
        directory.handle_request(now, PeerId(0), join(number as u64, &number.to_string(), 0, 1));
        let roster = std::iter::from_fn(|| directory.poll_reply()).find_map(|(_, reply)| {
            if let Reply::Roster { roster, .. } = reply { Some(roster) } else { None }
        });
        roster.unwrap().map(drop).map_err(|error| error.kind())
    };
    assert!((0..GROUPS_MAX).all(|number| enter(&mut directory, number).is_ok()));
    assert_eq!(enter(&mut directory, GROUPS_MAX), Err(ErrorKind::LimitExceeded));
    directory.handle_request(now, PeerId(0), Request::Leave { member: MemberId(0) });
    assert_eq!(enter(&mut directory, GROUPS_MAX), Ok(()));
}

#[test]
fn the_leader_counts_a_nodes_peers_and_keys_whatever_that_claims() {
    let mut directory = directory();
    let node = NodeInfo::new(NodeId(1), String::new(), String::new());
    let enlist = ClusterRequest::Enlist(Box::new(NodeInfo { peers: u64::MAX, keys: 7, ..node }));
    for (peer, request) in [(0, enlist), (1, ClusterRequest::Home(NodeId(1)))] {
        directory.handle_request(Duration::ZERO, PeerId(peer), Request::Cluster(request));
    }
    let counts: Vec<_> = directory.nodes().iter().map(|node| (node.peers, node.keys)).collect();
    assert_eq!(counts, [(1, 0), (1, 0)]);
}

#[test]
fn a_node_hangs_up_on_requests_past_the_protocols_bounds_and_serves_the_others() {
    let bed = Testbed::new();
    let honest = bed.peer();
    let repeated = |count, len| keys(std::iter::repeat_n("k".repeat(len), count).collect());
    let giant = NodeInfo::new(NodeId(1), String::new(), "h".repeat(FRAME_BYTES_MAX - 100));
    for request in [
        Request::Stat(repeated(MESSAGE_ITEMS_MAX + 1, 1)),
        Request::Delete(Keys { first: u32::MAX, ..repeated(2, 1) }),
        Request::Exists(repeated(1, KEY_BYTES_MAX + 1)),
        Request::Cluster(ClusterRequest::Enlist(Box::new(giant))),
    ] {
        let mut link = bed.session(&no_address(new_peer_id()));
        link.send(&request);
        assert!(link.until(|_: Reply| None::<()>).is_none());
        assert_eq!(honest.nodes().unwrap().len(), 1);
    }
}

#[test]
fn a_peer_takes_any_replies_from_its_leader() {
    let bed = Testbed::new();
    cases(15, |rng| {
        let listener = bed.listen(None);
        let welcome = Welcome { store: Some(no_address(PeerId(1))), ..bed.greet().1 };
        let options =
            bed.options().address(listener.address.unwrap().to_string()).transports([Transport::Tcp]);
        let connecting = std::thread::spawn(move || Peer::connect(&options).unwrap());
        let (mut link, _) = listener.accept();
        link.send(&Ok::<_, crate::Error>(welcome));
        link.receive::<crate::wire::directory::Contact>().unwrap();
        let peer = connecting.join().unwrap();
        let (source, target) = (CanaryView::new(false), CanaryView::new(false));
        let (offer, waiting) = (|key| [(key, source.view.clone())], FetchOptions::default().wait(PATIENCE));
        let (_held, reserve) =
            peer.reserve_async(&ReserveOptions::default().resources("cpu=1".parse().unwrap())).unwrap();
        let ops = [
            peer.fetch_async([("a", target.view.clone())], &waiting.clone().relay(rng.one_in(2))),
            peer.get_async(["a", "b"], &waiting),
            peer.pin_async(["a"], &waiting),
            peer.publish_async(offer("a"), &OfferOptions::default()),
            peer.send(offer("b"), FOREVER, &OfferOptions::default()),
            peer.put_async(offer("a"), &PutOptions::default().if_exists(IfExists::Keep)),
            peer.stat_async(["a", "b"], None),
            peer.list_async(""),
            Ok(reserve),
        ];
        (1..=ops.len() as u64).for_each(|op| rng.learn("OpId", op));
        (0..150).for_each(|_| link.send(&rng.any::<Reply>()));
        link.send(&Reply::Revoke { confirm_id: Some(12345), offers: Vec::new() });
        link.until(|request| matches!(request, Request::Confirm { confirm_id: 12345, .. }).then_some(()));
        peer.stats().unwrap();
        ops.iter().for_each(|op| cancel(op.as_ref().unwrap()));
        // The peer goes first, or it would dial a port that may be another test's by then.
        let closing = std::thread::spawn(move || drop(peer));
        link.until(|_: Request| None::<()>);
        drop(link);
        closing.join().unwrap();
        target.assert_canaries_live();
        assert_eq!(source.view.to_vec(), CanaryView::CONTENTS);
    });
}

#[test]
fn a_connection_that_introduces_itself_after_its_successor_does_not_displace_that() {
    let (bed, contact) = (Testbed::new(), no_address(new_peer_id()));
    let (mut earlier, _) = bed.greet();
    let mut later = bed.session(&contact);
    earlier.send(&contact);
    assert!(earlier.receive::<Reply>().is_none());
    later.send(&Request::Renew { sent_at: Duration::ZERO });
    later.until(|reply| matches!(reply, Reply::Renewed { .. }).then_some(())).unwrap();
}
