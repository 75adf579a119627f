//! `send` and `recv`.

use super::*;

#[test]
fn messages_of_every_size_cross_between_processes_and_name_their_transport() {
    const LENS: [usize; 6] = [0, 1, 16 * KIB, 16 * KIB + 1, SIZES[1], SIZES[2]];
    on_every_path(|site| {
        let echo = site.spawn(|site, _| {
            let rank = Rank::join(site.peer(), 1, 2);
            for len in LENS {
                let buffer = site.target(len);
                rank.recv(&buffer.view(), 0, 7).unwrap();
                rank.send(&buffer.view(), 0, 8).unwrap();
            }
        });
        let rank = Rank::join(site.peer(), 0, 2);
        for len in LENS {
            let (source, target) = (site.source("m", len as u64, len), site.target(len));
            for receipt in
                [rank.send(&source.view(), 1, 7), rank.recv(&target.view(), 1, 8)].map(Result::unwrap)
            {
                assert_eq!(
                    (receipt.bytes, &receipt.transports[..]),
                    (len as u64, &[site.path.transport()][..])
                );
            }
            target.assert_holds(Payload::of("m", len as u64));
            assert!(!source.is_in_use() && !target.is_in_use());
        }
        echo.join();
    });
}

#[test]
fn a_tag_keeps_its_order_whatever_the_sizes_and_tags_overtake_each_other() {
    on_every_path(|site| {
        let [sender, receiver] = &ranks(site);
        for (dst, receiver) in [(1, receiver), (0, sender)] {
            let messages = [(1, SIZES[2]), (2, SMALL), (1, SMALL), (1, LARGE), (2, LARGE), (1, SMALL)];
            let sends: Vec<_> = (0..)
                .zip(messages)
                .map(|(number, (tag, len))| {
                    sender.send_async(&site.source("m", number, len).view(), dst, tag).unwrap()
                })
                .collect();
            for number in [1, 4, 0, 2, 3, 5] {
                let (tag, len) = messages[number];
                let target = site.target(len);
                receiver.recv(&target.view(), 0, tag).unwrap();
                target.assert_holds(Payload::of("m", number as u64));
            }
            sends.iter().for_each(|send| drop(ended(send).unwrap()));
        }
    });
}

#[test]
fn messages_that_come_together_with_the_one_awaited_are_neither_lost_nor_reordered() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let lens = [(1, SMALL), (2, 100), (2, SMALL), (3, SMALL)];
        together(&ranks::<2>(site), |rank| {
            let sources = [0, 1, 2, 3].map(|number| site.source("m", number as u64, lens[number].1));
            let (turn, target) = (site.target(1), site.target(SMALL));
            for _ in 0..200 {
                if rank.rank() == 0 {
                    rank.recv(&turn.view(), 1, 0).unwrap();
                    for (source, (tag, _)) in sources.iter().zip(lens) {
                        rank.send(&source.view(), 1, tag).unwrap();
                    }
                    continue;
                }
                rank.send(&turn.view(), 0, 0).unwrap();
                rank.recv(&target.view(), 0, 1).unwrap();
                target.assert_holds(Payload::of("m", 0));
                assert_fails(rank.recv(&target.view(), 0, 2), ErrorKind::Mismatch, &[]);
                rank.recv(&target.view(), 0, 2).unwrap();
                target.assert_holds(Payload::of("m", 2));
                ended(&rank.recv_async(&target.view(), 0, 3).unwrap()).unwrap();
                target.assert_holds(Payload::of("m", 3));
            }
        });
    });
}

#[test]
fn a_rank_that_has_just_polled_its_socket_goes_on_answering() {
    on_paths(&[Path::Tcp], |site| {
        let join = |rank| Rank::join(site.impatient_peer(), rank, 2);
        let ranks = std::thread::scope(|scope| {
            [0, 1].map(|rank| scope.spawn(move || join(rank))).map(|joining| joining.join().unwrap())
        });
        together(&ranks, |rank| {
            let (source, target, other) = (site.source("m", 0, SMALL), site.target(SMALL), 1 - rank.rank());
            for round in 0..100 {
                if round == 99 && rank.rank() == 1 {
                    std::thread::sleep(2 * SHORT_TIMEOUT);
                }
                rank.send(&source.view(), other, 0).unwrap();
                rank.recv(&target.view(), other, 0).unwrap();
            }
            target.assert_holds(Payload::of("m", 0));
        });
    });
}

#[test]
fn small_sends_around_a_ring_of_ranks_never_wait_for_their_recvs() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        together(&ranks::<3>(site), |rank| {
            const LEN: usize = 16 * KIB;
            let (next, previous) = ((rank.rank() + 1) % 3, (rank.rank() + 2) % 3);
            let (source, target) = (site.source("m", rank.rank().into(), LEN), site.target(LEN));
            for _ in 0..1000 {
                rank.send(&source.view(), next, 0).unwrap();
                rank.recv(&target.view(), previous, 0).unwrap();
            }
            target.assert_holds(Payload::of("m", previous.into()));
            assert_eq!(site.stats(&rank.peer).inline_bytes, 1000 * LEN as u64);
        });
    });
}

#[test]
fn strides_need_not_match() {
    on_every_path(|site| {
        let [sender, receiver] = &ranks(site);
        for rows in [4, 300] {
            let len = rows * 512;
            let (source, target, back) = (site.source("m", 0, len), site.target(len), site.target(len));
            let transposed = target.strided(0, DType::U8, &[rows as u64, 512], &[1, rows as i64]);
            for (from, to) in [(source.view(), transposed.clone()), (transposed, back.view())] {
                let send = sender.send_async(&from, 1, 0).unwrap();
                receiver.recv(&to, 0, 0).unwrap();
                ended(&send).unwrap();
            }
            assert_eq!(target.read(1, 1), source.read(512, 1));
            back.assert_holds(Payload::of("m", 0));
        }
    });
}

#[test]
fn small_sends_end_at_once_until_the_receiver_holds_a_megabyte() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let [sender, receiver] = &ranks(site);
        for round in 0..2 {
            let send =
                |number| sender.send_async(&site.source("m", number, 16 * KIB).view(), 1, round).unwrap();
            (0..40).for_each(|number| drop(ended(&send(number)).unwrap()));
            let more: Vec<_> = (40..80).map(send).collect();
            assert_running(more.last().unwrap());
            for number in 0..80 {
                let target = site.target(16 * KIB);
                receiver.recv(&target.view(), 0, round).unwrap();
                target.assert_holds(Payload::of("m", number));
            }
            more.iter().for_each(|send| drop(ended(send).unwrap()));
        }
    });
}

#[test]
fn blocking_calls_that_take_turns_never_run_out_of_room() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        together(&ranks::<2>(site), |rank| {
            let (other, source, target) = (1 - rank.rank(), site.buffer(16 * KIB), site.buffer(16 * KIB));
            for turn in 0..200u32 {
                // Both send first, which ends only while the other rank has room.
                for tag in [0, 1] {
                    source.write(turn as usize, &[rank.rank() as u8, tag as u8, turn as u8]);
                    rank.send(&source.view(), other, tag).unwrap();
                }
                for tag in [turn % 2, 1 - turn % 2] {
                    assert_eq!(rank.recv(&target.view(), other, tag).unwrap().bytes, 16 * KIB as u64);
                    assert_eq!(target.read(turn as usize, 3), [other as u8, tag as u8, turn as u8]);
                }
            }
        });
    });
}

#[test]
fn what_a_rank_sent_before_it_ended_is_still_received() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let sender = site.spawn(|site, _| {
            let rank = Rank::join(site.peer(), 1, 2);
            (0..20)
                .for_each(|number| drop(rank.send(&site.source("m", number, 8 * KIB).view(), 0, 0).unwrap()));
        });
        let rank = Rank::join(site.peer(), 0, 2);
        sender.join();
        let target = site.target(8 * KIB);
        for number in 0..20 {
            rank.recv(&target.view(), 1, 0).unwrap();
            target.assert_holds(Payload::of("m", number));
        }
        assert_fails(rank.recv(&target.view(), 1, 0), ErrorKind::PeerLost, &["rank 1", "closed"]);
    });
}

#[test]
fn another_dtype_or_count_is_a_mismatch_that_writes_nothing() {
    on_every_path(|site| {
        let [sender, receiver] = &ranks(site);
        for count in [250, 1 << 18] {
            let source = site.source("m", 0, count * 4).shaped(DType::F32, &[count as u64]);
            for (dtype, wanted) in [(DType::I32, count), (DType::F32, count - 1)] {
                let (send, target) = (sender.send_async(&source, 1, 0).unwrap(), site.target(wanted * 4));
                let mentions =
                    [&format!("{count} elements of float32"), &*format!("{wanted} elements of {dtype}")];
                assert_fails(
                    receiver.recv(&target.shaped(dtype, &[wanted as u64]), 0, 0),
                    ErrorKind::Mismatch,
                    &mentions,
                );
                target.assert_untouched();
                assert_eq!(
                    ended(&send).err().map(|error| error.kind()),
                    (count > 250).then_some(ErrorKind::Mismatch)
                );
            }
            let (send, target) = (sender.send_async(&source, 1, 0).unwrap(), site.target(count * 4));
            receiver.recv(&target.view().raw(0, None, None).unwrap(), 0, 0).unwrap();
            target.assert_holds(Payload::of("m", 0));
            ended(&send).unwrap();
        }
    });
}

#[test]
fn a_cancelled_send_or_recv_is_as_if_it_had_not_been_posted() {
    on_every_path(|site| {
        let [sender, receiver] = &ranks(site);
        let (unused, target) = (site.target(LARGE), site.target(LARGE));
        let waiting = [receiver.recv_async(&unused.view(), 0, 0), sender.send_async(&unused.view(), 1, 1)];
        for op in waiting.map(Result::unwrap) {
            assert_running(&op);
            op.cancel();
            assert_fails(ended(&op), ErrorKind::Cancelled, &[]);
        }
        assert!(!unused.is_in_use());
        for tag in [0, 1] {
            let send = sender.send_async(&site.source("m", tag.into(), LARGE).view(), 1, tag).unwrap();
            receiver.recv(&target.view(), 0, tag).unwrap();
            target.assert_holds(Payload::of("m", tag.into()));
            ended(&send).unwrap();
        }
        unused.assert_untouched();
    });
}

#[test]
fn a_send_that_was_cancelled_while_its_receiver_was_idle_is_not_matched() {
    on_paths(&[Path::Readv, Path::Ring], |site| {
        let [sender, receiver] = &ranks(site);
        let cancelled = sender.send_async(&site.target(LARGE).view(), 1, 0).unwrap();
        cancelled.cancel();
        assert_fails(ended(&cancelled), ErrorKind::Cancelled, &[]);
        let (send, target) =
            (sender.send_async(&site.source("m", 0, LARGE).view(), 1, 0), site.target(LARGE));
        receiver.recv(&target.view(), 0, 0).unwrap();
        target.assert_holds(Payload::of("m", 0));
        ended(&send.unwrap()).unwrap();
    });
}

#[test]
fn memory_that_is_reused_after_a_cancel_never_reaches_the_receiver() {
    on_every_path(|site| {
        let [sender, receiver] = &ranks(site);
        let (source, target) = (site.buffer(LARGE), site.buffer(LARGE));
        let sound = Payload::of("m", 0).bytes(LARGE);
        for round in 0..40 {
            source.write(0, &sound);
            let recv = receiver.recv_async(&target.view(), 0, round).unwrap();
            let send = sender.send_async(&source.view(), 1, round).unwrap();
            std::thread::sleep(Duration::from_micros(u64::from(round) * 10));
            drop(send);
            source.mark();
            match ended(&recv) {
                Ok(_) => assert_same(&target.bytes(), &sound, "the message"),
                failed => assert_fails(failed, ErrorKind::Withdrawn, &["rank 0"]),
            }
        }
    });
}
