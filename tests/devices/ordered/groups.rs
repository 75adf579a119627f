//! Groups whose views are in device memory.

use super::*;

/// Runs `body` for each rank on a thread of its own, with peers from `connect`.
fn as_ranks(site: &Site, size: u32, connect: fn(&Site) -> Peer, body: impl Fn(&Group, u32) + Sync) {
    let run = |rank| {
        let peer = connect(site);
        let group = peer.group("test", rank, size, PATIENCE).unwrap();
        body(&group, rank);
        // It fails in a group that a test has broken.
        let _ = group.barrier();
    };
    std::thread::scope(|scope| (0..size).for_each(|rank| drop(scope.spawn(move || run(rank)))));
}

#[track_caller]
fn reduce_scatter(group: &Group, ordinal: u32, count: usize) -> Arc<Receipt> {
    let (rank, whole) = (group.rank(), count * group.size() as usize);
    let (input, out) = (holding(ordinal, &bytes_of(addends(1, rank, whole))), marked(ordinal, 4 * count));
    let receipt =
        group.reduce_scatter(&out.typed(DType::I32), &input.typed(DType::I32), ReduceOp::Sum).unwrap();
    let expected = bytes_of(sums(1, group.size(), whole));
    assert_same(&out.bytes(), &expected[4 * count * rank as usize..][..4 * count], "this rank's sums");
    receipt
}

#[test]
fn reductions_are_the_vendors_own_on_one_communicator() {
    on_both(|site| {
        as_ranks(site, 3, default_peer, |group, rank| {
            assert_eq!(all_reduce(group, rank, 1001).unwrap().transports, [vendor()]);
            assert_eq!(reduce_scatter(group, rank, 333).transports, [vendor()]);
        });
        let calls = ["AllReduce", "ReduceScatter", "Send"].map(|name| counter(&call(name)));
        assert_eq!((calls, counter("comms_made"), counter("d2h_bytes")), ([3, 3, 0], 3, 0));
    });
}

#[test]
fn every_operator_reduces_blocks_in_place_after_the_callers_stream() {
    on_both(|site| {
        as_ranks(site, 3, peer, |group, rank| {
            let floats = |values: [f32; 4]| values.map(f32::to_le_bytes).concat();
            let (stream, own) = (Stream::default_of(&device(rank).to_string()), rank as f32 + 2.0);
            for (op, result) in
                [(ReduceOp::Sum, 9.0), (ReduceOp::Product, 24.0), (ReduceOp::Min, 2.0), (ReduceOp::Max, 4.0)]
            {
                let memory = marked(rank, 16);
                stream.delay(MOMENT * rank);
                stream.write(memory.address(), &floats([own; 4]));
                group.all_reduce(&memory.typed(DType::F32).blocks(&[3, 0], 0).unwrap(), op).unwrap();
                assert_eq!(memory.bytes(), floats([result, own, own, result]), "{op}");
            }
        });
    });
}

#[test]
fn a_large_reduction_takes_several_steps() {
    on_both(|site| {
        as_ranks(site, 2, peer, |group, rank| {
            all_reduce(group, rank, STEP / 4 + 3).unwrap();
            reduce_scatter(group, rank, STEP / 8 + 3);
        });
        assert_eq!(["AllReduce", "ReduceScatter"].map(|name| counter(&call(name))), [4, 4]);
    });
}

#[test]
fn exchanges_go_through_the_vendors_library_by_default() {
    on_both(|site| {
        as_ranks(site, 3, default_peer, |group, rank| {
            let part = |rank: u32| Payload::of("part", rank.into()).bytes(SMALL);
            let whole = holding(rank, &part(rank).repeat(3));
            let own = whole.view().raw(u64::from(rank) * SMALL as u64, Some(SMALL as u64), None).unwrap();
            assert_eq!(group.all_gather(&whole.view(), &own).unwrap().transports, [vendor()]);
            assert_same(&whole.bytes(), &[0, 1, 2].map(part).concat(), "what was gathered in place");
            let (sent, received) = (holding(rank, &part(rank)), marked(rank, SMALL));
            let send = group.send_async(&sent.view(), (rank + 1) % 3, 7).unwrap();
            assert_eq!(group.recv(&received.view(), (rank + 2) % 3, 7).unwrap().transports, [vendor()]);
            assert_eq!(ended(&send).unwrap().transports, [vendor()]);
            assert_same(&received.bytes(), &part((rank + 2) % 3), "what came round the ring");
        });
        assert_eq!(counter("d2h_bytes") + counter("ipc_bytes"), 0);
    });
}

#[test]
fn an_exchange_meets_one_partner_at_a_time() {
    on_both(|site| {
        let together = std::sync::Barrier::new(4);
        as_ranks(site, 4, peer, |group, rank| {
            let (out, own) = (marked(rank, 4 * SMALL), holding(rank, &[rank as u8; SMALL]));
            group.all_gather(&out.view(), &own.view()).unwrap();
            together.wait();
            let (before, stream) = (counter("received_bytes"), stream_on(device(rank)));
            together.wait();
            if rank == 3 {
                stream.hold();
            }
            let op =
                group.all_gather_async(&after(&out.view(), &stream), &after(&own.view(), &stream)).unwrap();
            if rank == 3 {
                // Ranks 1 and 2 meet in the first round. Each then waits for this rank, or for one that does.
                eventually("the first round ends", || counter("received_bytes") >= before + 2 * SMALL as u64);
                assert_running(&op);
                assert_eq!(counter("received_bytes"), before + 2 * SMALL as u64);
                stream.release();
            }
            ended(&op).unwrap();
            assert_same(&out.bytes(), &[0, 1, 2, 3].map(|rank| [rank; SMALL]).concat(), "what was gathered");
        });
    });
}

#[track_caller]
fn assert_reduced_on_the_host(group: &Group, ordinal: u32) {
    for receipt in [
        all_reduce(group, ordinal, 7).unwrap(),
        all_reduce(group, ordinal, MIB + 1).unwrap(),
        reduce_scatter(group, ordinal, 1001),
    ] {
        assert!(receipt.transports.contains(&Transport::Shm), "{receipt:?}");
    }
    assert_eq!(counter("reduced_bytes"), 0);
}

#[test]
fn reductions_are_staged_where_the_library_is_not_allowed_or_ranks_share_a_device() {
    on_both(|site| {
        as_ranks(site, 3, Site::peer, assert_reduced_on_the_host);
        as_ranks(site, 3, default_peer, |group, rank| assert_reduced_on_the_host(group, rank / 2));
    });
    let missing = || {
        Machine::new()
            .set("TENSORWIRE_NCCL_LIBRARY", "./missing.so")
            .set("TENSORWIRE_HCCL_LIBRARY", "./missing.so")
    };
    on_both_with(missing, |site| as_ranks(site, 2, default_peer, assert_reduced_on_the_host));
}

#[test]
fn reductions_are_staged_for_a_dtype_that_the_library_lacks_or_a_rank_in_host_memory() {
    on_both(|site| {
        as_ranks(site, 2, default_peer, |group, rank| {
            let shorts = holding(rank, &(rank as u16 + 300).to_le_bytes());
            assert_eq!(
                group.all_reduce(&shorts.typed(DType::U16), ReduceOp::Sum).unwrap().transports,
                [Transport::Shm]
            );
            assert_eq!(shorts.bytes(), 601u16.to_le_bytes());
            if rank == 0 {
                return drop(all_reduce(group, rank, 1001).unwrap());
            }
            let host = site.buffer(4004).shaped(DType::I32, &[1001]);
            host.copy_from(&bytes_of(addends(0, rank, 1001))).unwrap();
            group.all_reduce(&host, ReduceOp::Sum).unwrap();
            assert_eq!(host.to_vec(), bytes_of(sums(0, 2, 1001)));
        });
        assert_eq!(counter("reduced_bytes"), 0);
    });
}

#[test]
fn a_reduction_that_is_cancelled_or_fails_on_one_rank_fails_on_all() {
    on_both(|site| {
        as_ranks(site, 3, peer, |group, rank| {
            all_reduce(group, rank, 7).unwrap();
            let (stream, memory) = (Stream::default_of(&device(rank).to_string()), holding(rank, &[1; 8]));
            if rank == 1 {
                stream.hold();
            }
            let op = group.all_reduce_async(&memory.typed(DType::I32), ReduceOp::Sum).unwrap();
            if rank == 1 {
                assert_running(&op);
                op.cancel();
            }
            assert_fails(ended(&op), ErrorKind::Cancelled, &["rank 1"]);
            if rank == 1 {
                stream.release();
            }
            assert_eq!(memory.bytes(), [1; 8]);
        });
        fault(&format!("{}@2=3", call("AllReduce")));
        as_ranks(site, 3, peer, |group, rank| {
            assert_fails(all_reduce(group, rank, 7), ErrorKind::Device, &[&call("AllReduce")])
        });
        as_ranks(site, 3, peer, |group, rank| drop(all_reduce(group, rank, 7).unwrap()));
    });
}

#[test]
fn a_reduction_that_fails_after_its_first_step_leaves_only_old_bytes_and_zeros() {
    on_both(|site| {
        let mut other = site.spawn(|site, parent| {
            let peer = default_peer(site);
            let group = peer.group("pair", 1, 2, PATIENCE).unwrap();
            fault(&format!("{}@2=freeze:0", call("AllReduce")));
            let _ = all_reduce(&group, 1, (STEP + LARGE) / 4);
            parent.expect("nothing: it is killed");
        });
        let (peer, memory) = (default_peer(site), marked(0, (STEP + LARGE) / 4 * 4));
        let group = peer.group("pair", 0, 2, PATIENCE).unwrap();
        let op = group.all_reduce_async(&memory.typed(DType::I32), ReduceOp::Sum).unwrap();
        other.wait_until_stopped();
        other.kill();
        assert_fails(ended(&op), ErrorKind::PeerLost, &[]);
        memory.assert_cleared("the sums");
    });
}

#[test]
fn a_rank_that_dies_or_freezes_in_a_reduction_fails_only_its_own_groups() {
    on_both(|site| {
        for (victim, dies) in [(0, true), (2, true), (0, false), (2, false)] {
            let body = |site: &Site, _: &Pipe, (rank, victim, dies): (u32, u32, bool)| {
                let peer = if dies { peer(site) } else { impatient_peer(site) };
                let all = peer.group(&format!("all{victim}{dies}"), rank, 3, PATIENCE).unwrap();
                all_reduce(&all, rank, 7).unwrap();
                if rank == victim {
                    fault(&format!("{}@1=freeze:64", call("AllReduce")));
                }
                assert_fails(all_reduce(&all, rank, 1001), ErrorKind::PeerLost, &["all_reduce"]);
                let rest = peer.group(&format!("rest{victim}{dies}"), rank % 2, 2, PATIENCE).unwrap();
                assert_eq!(all_reduce(&rest, rank, 1001).unwrap().transports, [vendor()]);
            };
            let mut ranks: Vec<_> = (0..3).map(|rank| site.spawn_with((rank, victim, dies), body)).collect();
            let mut lost = ranks.remove(victim as usize);
            lost.wait_until_stopped();
            if dies {
                lost.kill();
            }
            ranks.into_iter().for_each(Process::join);
        }
    });
}

#[test]
fn an_idle_group_gets_a_new_communicator_after_its_devices_have_lost_each_other() {
    on_both(|site| {
        let other = site.spawn(|site, parent| {
            let peer = peer(site);
            let group = peer.group("test", 1, 2, PATIENCE).unwrap();
            all_reduce(&group, 1, 7).unwrap();
            publish(&peer, 1, "k", LARGE);
            fault(&format!("{}@2=freeze:4096", call("Send")));
            parent.expect("again");
            all_reduce(&group, 1, 7).unwrap();
        });
        let peer = impatient_peer(site);
        let group = peer.group("test", 0, 2, PATIENCE).unwrap();
        all_reduce(&group, 0, 7).unwrap();
        assert!((0..2).any(|_| fetch(&peer, 0, "k", LARGE).is_err()));
        eventually("both communicators are retired", || counter("comms") == 0);
        other.resume();
        other.say("again");
        assert_eq!(all_reduce(&group, 0, 7).unwrap().transports, [vendor()]);
        other.join();
    });
}

#[test]
fn a_reduction_that_fails_on_one_npu_fails_on_all() {
    on_vendor("npu", Machine::new(), |site| {
        fault("HcclAllReduce@2=fail:507899");
        as_ranks(site, 3, peer, |group, rank| {
            assert_fails(all_reduce(group, rank, 1001), ErrorKind::Device, &["a task on the device failed"])
        });
    });
}

#[test]
fn a_small_message_reaches_a_device_although_its_sender_has_closed() {
    on_both(|site| {
        let (peers, target) = ([peer(site), peer(site)], marked(1, SMALL));
        let (sender, joined) = peers[0].group_async("test", 0, 2, PATIENCE).unwrap();
        let receiver = peers[1].group("test", 1, 2, PATIENCE).unwrap();
        ended(&joined).unwrap();
        let stream = stream_on(device(1));
        stream.delay(4 * MOMENT);
        let recv = receiver.recv_async(&after(&target.view(), &stream), 0, 0).unwrap();
        sender.send(&site.source("m", 0, SMALL).view(), 1, 0).unwrap();
        drop(sender);
        ended(&recv).unwrap();
        assert_same(&target.bytes(), &Payload::of("m", 0).bytes(SMALL), "the message");
    });
}

#[test]
fn collectives_of_no_elements_succeed_and_touch_nothing() {
    on_both(|site| {
        as_ranks(site, 2, default_peer, |group, rank| {
            let memory = marked(rank, 16);
            let none_chosen = memory.typed(DType::I32).blocks(&[], 0).unwrap();
            for empty in [none_chosen, memory.strided(0, DType::I32, &[0], &[4])] {
                group.all_reduce(&empty, ReduceOp::Sum).unwrap();
                group.reduce_scatter(&empty, &empty, ReduceOp::Sum).unwrap();
                group.all_gather(&empty, &empty).unwrap();
                group.all_to_all(&empty, &empty, None, None).unwrap();
                group.broadcast(&empty, 0).unwrap();
            }
            memory.assert_untouched();
            all_reduce(group, rank, 7).unwrap();
        });
    });
}

#[test]
fn a_group_loads_nccl_outside_its_peers_lock() {
    on_vendor("cuda", Machine::new(), |site| {
        let (peer, source, target) = (default_peer(site), of_key(0, "m", SMALL), marked(1, SMALL));
        let group = peer.group("alone", 0, 1, PATIENCE).unwrap();
        fault("ncclGetVersion=sleep:3000");
        std::thread::scope(|scope| {
            let sent = scope.spawn(|| group.send(&source.view(), 0, 0).unwrap());
            let received = scope.spawn(|| group.recv(&target.view(), 0, 0).unwrap());
            eventually("the loading begins", || counter("ncclGetVersion") > 0);
            assert_eq!(peer.stats().unwrap().ops, 0, "the peer answers only after the loading");
            assert!(!sent.is_finished() && !received.is_finished());
        });
        target.assert_holds("m");
    });
}
