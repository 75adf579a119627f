//! `stats` counts what groups move, by whichever way.

use tensorwire::Group;

use crate::harness::*;

pub fn pair(peers: &[Peer; 2], name: &str) -> [Group; 2] {
    let joining = [0, 1].map(|rank| peers[rank].group_async(name, rank as u32, 2, PATIENCE).unwrap());
    joining.map(|(group, joined)| ended(&joined).map(|_| group).unwrap())
}

#[test]
fn every_byte_of_a_groups_messages_is_counted_once_and_outlasts_the_group() {
    on_every_path(|site| {
        let (peers, mut total) = (site.peers(), 0);
        for name in ["first", "second", "third"] {
            let [sender, receiver] = pair(&peers, name);
            // Blocking calls that need no op.
            sender.send(&site.source("k", 0, SMALL).view(), 1, 0).unwrap();
            receiver.recv(&site.target(SMALL).view(), 0, 0).unwrap();
            total += SMALL as u64;
            for len_bytes in [SMALL, LARGE, 9 * MIB] {
                let target = site.target(len_bytes);
                let received = receiver.recv_async(&target.view(), 0, 0).unwrap();
                ended(&sender.send_async(&site.source("k", 0, len_bytes).view(), 1, 0).unwrap()).unwrap();
                ended(&received).unwrap();
                target.assert_holds(Payload::of("k", 0));
                total += len_bytes as u64;
            }
        }
        let [sent, received] = peers.each_ref().map(|peer| site.stats(peer));
        assert_eq!((sent.sent_bytes, sent.received_bytes), (total, 0));
        assert_eq!((received.sent_bytes, received.received_bytes), (0, total));
        assert_eq!(received.inline_bytes, 6 * SMALL as u64);
        let parts =
            [received.inline_bytes, received.mapped_bytes, received.readv_bytes, received.streamed_bytes];
        assert_eq!(parts.iter().sum::<u64>(), total);
    });
}

#[test]
fn the_counters_agree_with_the_receipt_of_a_collective() {
    on_every_path(|site| {
        let peers = site.peers();
        let groups = pair(&peers, "pair");
        let ops = groups.each_ref().map(|group| {
            let input = site.source("k", 0, LARGE).view();
            group.all_gather_async(&site.target(2 * LARGE).view(), &input).unwrap()
        });
        for (peer, op) in peers.iter().zip(&ops) {
            let (receipt, stats) = (ended(op).unwrap(), peer.stats().unwrap().transports);
            let counted: u64 = stats.iter().map(|stats| stats.sent_bytes + stats.received_bytes).sum();
            assert!(counted == receipt.bytes && counted >= 2 * LARGE as u64, "{stats:?} {receipt:?}");
        }
    });
}
