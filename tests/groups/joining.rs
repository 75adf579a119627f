//! Joining a group at the node.

use super::*;

#[test]
fn a_rank_that_is_taken_is_refused_until_its_holder_closes() {
    scenario(|site| {
        let [first, second, late] = site.peers();
        let (group, joined) = first.group_async("g", 0, 2, PATIENCE).unwrap();
        assert_fails(group.barrier(), ErrorKind::InvalidArgument, &["not joined yet"]);
        let other = second.group("g", 1, 2, PATIENCE).unwrap();
        ended(&joined).unwrap();
        let holder = first.id().to_string();
        assert_fails(
            late.group("g", 0, 2, PATIENCE),
            ErrorKind::AlreadyExists,
            &["\"g\"", "rank 0", &holder],
        );

        let views = [(); 2].map(|()| floats(site, [1.0]));
        let early = group.all_reduce_async(&views[0], ReduceOp::Sum).unwrap();
        assert_running(&early);
        other.all_reduce(&views[1], ReduceOp::Sum).unwrap();
        eventually("the group's own thread ends it", || early.is_done());

        drop((group, other));
        // The node has answered both peers since they left.
        assert!(!exists(&first, "none") && !exists(&second, "none"));
        let (group, joined) = late.group_async("g", 0, 2, PATIENCE).unwrap();
        let other = second.group("g", 1, 2, PATIENCE).unwrap();
        ended(&joined).unwrap();
        let barrier = group.barrier_async().unwrap();
        other.barrier().unwrap();
        ended(&barrier).unwrap();
    });
}

#[test]
fn ranks_that_never_join_are_named_when_the_wait_ends() {
    scenario(|site| {
        let [patient, hasty] = site.peers();
        let (_group, joined) = patient.group_async("g", 2, 4, SHORT_TIMEOUT).unwrap();
        assert_fails(
            hasty.group("g", 0, 4, SHORT_TIMEOUT / 2),
            ErrorKind::Timeout,
            &["\"g\"", "ranks 1, 3 did not"],
        );
        assert_fails(ended(&joined), ErrorKind::Timeout, &["ranks 1, 3 did not"]);
    });
}

#[test]
fn ranks_that_disagree_on_the_size_all_get_a_mismatch_and_can_try_again() {
    scenario(|site| {
        let peers: [Peer; 3] = site.peers();
        let joining =
            [(0, 3), (1, 2)].map(|(rank, size)| peers[rank as usize].group_async("g", rank, size, PATIENCE));
        for (_group, joined) in joining.map(Result::unwrap) {
            assert_fails(ended(&joined), ErrorKind::Mismatch, &["size", "3", "2"]);
        }
        assert_fails(promptly(|| peers[2].group("g", 2, 3, PATIENCE)), ErrorKind::Mismatch, &["size"]);
        let joining = [0, 1, 2].map(|rank| peers[rank as usize].group_async("g", rank, 3, PATIENCE).unwrap());
        joining.iter().for_each(|(_, joined)| drop(ended(joined).unwrap()));
    });
}

#[test]
fn a_cancelled_join_frees_its_rank() {
    scenario(|site| {
        let peer = site.peer();
        let (group, joined) = peer.group_async("g", 0, 2, PATIENCE).unwrap();
        assert_running(&joined);
        joined.cancel();
        assert_fails(ended(&joined), ErrorKind::Cancelled, &[]);
        assert_fails(group.barrier(), ErrorKind::Cancelled, &[]);
        peer.group("g", 0, 1, PATIENCE).unwrap().barrier().unwrap();

        let (_group, joined) = peer.group_async("h", 0, 2, PATIENCE).unwrap();
        peer.close();
        assert_fails(ended(&joined), ErrorKind::Closed, &[]);
    });
}

#[test]
fn wrong_arguments_are_refused_before_anything_is_sent() {
    scenario(|site| {
        let peer = site.peer();
        assert_fails(peer.group("", 0, 1, PATIENCE), ErrorKind::InvalidArgument, &["empty"]);
        assert_fails(peer.group("g", 2, 2, PATIENCE), ErrorKind::InvalidArgument, &["rank 2", "size 2"]);
        assert_fails(peer.group("g", 0, 0, PATIENCE), ErrorKind::InvalidArgument, &["size 0"]);
        assert_fails(
            peer.group("g", 0, limits::RANKS_MAX + 1, PATIENCE),
            ErrorKind::LimitExceeded,
            &["1024"],
        );

        let [rank, _] = &ranks(site);
        let (four, five) = (floats(site, [0.0; 4]), floats(site, [0.0; 5]));
        let (fixed, other) = (View::from_bytes([0; 16], DType::F32, &[4]).unwrap(), floats(site, [0.0; 4]));
        let (sum, halves) = (ReduceOp::Sum, site.buffer(8).shaped(DType::F16, &[4]));
        for (outcome, mention) in [
            (rank.send(&four, 2, 0), "dst 2"),
            (rank.recv(&four, 2, 0), "src 2"),
            (rank.broadcast(&four, 2), "root 2"),
            (rank.recv(&fixed, 1, 0), "read-only"),
            (rank.all_reduce(&fixed, sum), "read-only"),
            (rank.all_reduce(&four.raw(0, None, None).unwrap(), sum), "raw"),
            (rank.all_reduce(&site.buffer(8).shaped(DType::C64, &[1]), sum), "complex64"),
            (rank.all_gather(&five, &four), "2 times"),
            (rank.all_gather(&four, &halves), "float16"),
            (rank.all_gather(&four, &four.blocks(&[1, 2], 0).unwrap()), "overlaps"),
            (rank.reduce_scatter(&four, &five, sum), "2 times"),
            (rank.all_to_all(&four, &four, None, None), "overlaps"),
            (rank.all_to_all(&four, &five, None, None), "divide"),
            (rank.all_to_all(&four, &other, Some(&[4]), None), "1 splits"),
            (rank.all_to_all(&four, &other, None, Some(&[1, u64::MAX])), "add up"),
        ] {
            assert_fails(outcome, ErrorKind::InvalidArgument, &[mention]);
        }
    });
}

#[test]
fn groups_of_one_peer_do_not_meet_and_outlive_the_node() {
    scenario(|site| {
        let node = Node::start(&NodeOptions::default().listen(private_address())).unwrap();
        let ranks = ranks::<3>(&site.at(node.address()));
        let pair =
            [0, 1].map(|rank| ranks[2 - rank as usize].peer.group_async("pair", rank, 2, PATIENCE).unwrap());
        pair.iter().for_each(|(_, joined)| drop(ended(joined).unwrap()));
        node.close();
        together(&ranks, |rank| {
            let view = floats(site, vec![rank.rank() as f32 + 1.0; MIB]);
            if let Some((pair, _)) = pair.get(2 - rank.rank() as usize) {
                pair.broadcast(&view, 0).unwrap();
            }
            rank.all_reduce(&view, ReduceOp::Sum).unwrap();
            assert!(values(&view) == vec![7.0; MIB]);
        });
    });
}

#[test]
fn closing_groups_leaves_no_thread_or_descriptor() {
    scenario(|site| {
        let peers: [Peer; 2] = site.peers();
        let mut counts = (0..8).map(|round| {
            let name = format!("g{round}");
            let joining =
                [0, 1].map(|rank| peers[rank as usize].group_async(&name, rank, 2, PATIENCE).unwrap());
            joining.iter().for_each(|(_, joined)| drop(ended(joined).unwrap()));
            drop(joining);
            (procfs::threads().len(), procfs::descriptors().len())
        });
        let (first, last) = (counts.next().unwrap(), counts.last().unwrap());
        assert!(last.0 <= first.0 + 2 && last.1 <= first.1 + 4, "{first:?} grew to {last:?}");
    });
}
