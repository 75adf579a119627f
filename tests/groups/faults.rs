//! Ranks that die, freeze, come late, cancel or close.

use super::*;

/// Ranks 0 and 1 of three, and a process that is rank 2.
fn beside(site: &Site, connect: fn(&Site) -> Peer, third: fn(&Site, &Pipe)) -> ([Rank; 2], Process) {
    let process = site.spawn(third);
    std::thread::scope(|scope| {
        let joining = [0, 1].map(|rank| scope.spawn(move || Rank::join(connect(site), rank, 3)));
        (joining.map(|thread| thread.join().unwrap()), process)
    })
}

fn reduce_until_it_fails(site: &Site, rank: &Rank, mut after_each: impl FnMut()) -> tensorwire::Result<()> {
    let (ones, view) = (floats(site, vec![1.0; 100_000]).to_vec(), floats(site, vec![0.0; 100_000]));
    let threes = floats(site, vec![3.0; 100_000]).to_vec();
    loop {
        view.copy_from(&ones).unwrap();
        rank.all_reduce(&view, ReduceOp::Sum)?;
        assert_same(&view.to_vec(), &threes, "the sum");
        after_each();
    }
}

fn reduce_for_ever(site: &Site, parent: &Pipe) {
    let mut rounds = 0;
    let _ = reduce_until_it_fails(site, &Rank::join(site.peer(), 2, 3), || {
        rounds += 1;
        if rounds == 3 {
            parent.say("reducing");
        }
    });
}

fn survive(site: &Site, ranks: &[Rank], cause: &str) {
    together(ranks, |rank| {
        assert_fails(
            reduce_until_it_fails(site, rank, || ()),
            ErrorKind::PeerLost,
            &["all_reduce", "rank 2", cause],
        );
        assert_fails(rank.barrier(), ErrorKind::PeerLost, &["rank 2"]);
        let (other, target) = (1 - rank.rank(), site.target(LARGE));
        let send = rank.send_async(&site.source("m", rank.rank().into(), LARGE).view(), other, 0).unwrap();
        rank.recv(&target.view(), other, 0).unwrap();
        target.assert_holds(Payload::of("m", other.into()));
        ended(&send).unwrap();
    });
}

#[test]
fn a_killed_rank_fails_the_collectives_of_the_others_which_can_still_talk() {
    on_every_path(|site| {
        let (ranks, mut doomed) = beside(site, Site::peer, reduce_for_ever);
        std::thread::scope(|scope| {
            scope.spawn(|| promptly(|| survive(site, &ranks, "")));
            doomed.expect("reducing");
            doomed.kill();
        });
    });
}

#[test]
fn a_frozen_rank_is_lost_after_the_stall_timeout() {
    on_every_path(|site| {
        let (ranks, frozen) = beside(site, Site::impatient_peer, reduce_for_ever);
        let stopped_at = std::thread::scope(|scope| {
            scope.spawn(|| survive(site, &ranks, "1.5s"));
            frozen.expect("reducing");
            frozen.stop();
            Instant::now()
        });
        assert!(stopped_at.elapsed() < SHORT_TIMEOUT * 6, "it took {:?}", stopped_at.elapsed());
        frozen.resume();
        frozen.join();
    });
}

#[test]
fn a_rank_that_is_merely_late_is_waited_for_at_no_cost() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let (ranks, late) = beside(site, Site::impatient_peer, |site, parent| {
            let rank = Rank::join(site.peer(), 2, 3);
            parent.expect("go");
            rank.barrier().unwrap();
        });
        let cpu_time = || {
            let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
            Duration::try_from(time).unwrap()
        };
        let (barriers, before) = (ranks.each_ref().map(|rank| rank.barrier_async().unwrap()), cpu_time());
        assert!(!barriers[0].wait(SHORT_TIMEOUT * 3 / 2));
        let used = cpu_time() - before;
        assert!(used < SHORT_TIMEOUT / 10, "waiting took {used:?} of a core");
        late.say("go");
        barriers.iter().for_each(|barrier| drop(ended(barrier).unwrap()));
        late.join();
    });
}

#[test]
fn a_cancelled_collective_fails_itself_and_the_later_ones_on_every_rank() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let [first, second] = &ranks(site);
        let ops = [(); 3].map(|()| first.barrier_async().unwrap());
        ops[1].cancel();
        ops[1..].iter().for_each(|op| assert_fails(ended(op), ErrorKind::Cancelled, &["rank 0"]));
        second.barrier().unwrap();
        ended(&ops[0]).unwrap();
        for rank in [second, first] {
            assert_fails(
                promptly(|| rank.barrier()),
                ErrorKind::Cancelled,
                &["rank 0 cancelled its barrier"],
            );
        }
    });
}

#[test]
fn nothing_is_written_once_a_collective_has_been_cancelled() {
    on_every_path(|site| {
        let [first, second] = &ranks(site);
        let (source, target) = (site.source("m", 0, SIZES[2]), Buffer::ordinary(SIZES[2]));
        let ops = [first.broadcast_async(&source.view(), 0), second.broadcast_async(&target.view(), 0)];
        let [sending, receiving] = ops.map(Result::unwrap);
        eventually("bytes land", || target.has_begun_to_fill());
        drop(receiving);
        target.mark();
        if let Err(error) = ended(&sending) {
            assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
        }
        std::thread::sleep(MOMENT);
        target.assert_untouched();
    });
}

#[test]
fn closing_a_group_or_its_peer_ends_its_ops_and_tells_the_others() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let ranks = ranks::<3>(site);
        let buffer = site.target(SIZES[2]);
        let post = |rank: &Rank, other| {
            [
                rank.recv_async(&buffer.view(), other, 0),
                rank.send_async(&buffer.view(), other, 1 + rank.rank()),
            ]
            .map(Result::unwrap)
        };
        let ops = [post(&ranks[0], 2), post(&ranks[1], 2), post(&ranks[2], 0), post(&ranks[2], 1)];
        let barrier = ranks[0].barrier_async().unwrap();
        ranks[0].close();
        ranks[1].peer.close();
        for op in ops[..2].iter().flatten().chain([&barrier]) {
            assert!(op.is_done());
            assert_fails(op.result(), ErrorKind::Closed, &[]);
        }
        for (rank, ops) in ["rank 0", "rank 1"].into_iter().zip(&ops[2..]) {
            ops.iter().for_each(|op| assert_fails(ended(op), ErrorKind::PeerLost, &[rank]));
        }
        assert_fails(ranks[0].barrier(), ErrorKind::Closed, &["\"test\""]);
        assert!(!buffer.is_in_use());
    });
}

#[test]
fn a_forked_child_cannot_use_the_group_and_does_not_disturb_it() {
    scenario(|site| {
        let ranks = ranks::<2>(site);
        join_fork(fork(|| {
            assert_fails(ranks[0].barrier(), ErrorKind::Closed, &["fork"]);
            ranks[0].close();
        }));
        together(&ranks, |rank| drop(rank.barrier().unwrap()));
    });
}

#[test]
fn a_receiver_keeps_nothing_of_what_a_cancelled_senders_memory_holds_next() {
    on_every_path(|site| {
        // The receiver reads the first by itself, and its peer the second.
        for (len_bytes, is_broadcast) in [(8 * MIB, false), (LONG_READ, false), (8 * MIB, true)] {
            until_caught(|attempt| {
                let name = format!("{attempt} of {len_bytes} {is_broadcast}");
                let receiver = site.spawn_with((name.clone(), len_bytes, is_broadcast), receive_frozen);
                let (peer, source) = (site.peer(), site.source("m", 0, len_bytes));
                let group = peer.group(&name, 0, 2, PATIENCE).unwrap();
                let op = match is_broadcast {
                    true => group.broadcast_async(&source.view(), 0),
                    false => group.send_async(&source.view(), 1, 0),
                };
                receiver.wait_until_stopped();
                drop(op.unwrap());
                source.mark();
                receiver.resume();
                let has_failed = receiver.hear();
                receiver.join();
                has_failed
            });
        }
    });
}

/// Stops itself once bytes land, and then says whether the message has failed.
fn receive_frozen(site: &Site, parent: &Pipe, (name, len_bytes, is_broadcast): (String, usize, bool)) {
    let (peer, target) = (site.peer(), Buffer::ordinary(len_bytes));
    let group = peer.group(&name, 1, 2, PATIENCE).unwrap();
    let op = match is_broadcast {
        true => group.broadcast_async(&target.view(), 0),
        false => group.recv_async(&target.view(), 0, 0),
    };
    eventually("bytes land", || target.has_begun_to_fill());
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP).unwrap();
    parent.say(ended(&op.unwrap()).is_err());
    target.assert_unspoiled(0, Payload::of("m", 0));
}
