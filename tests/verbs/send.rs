//! `send` and `skip`: one hand-off, to exactly as many readers as they say they are.

use crate::harness::*;

fn among(readers: u32) -> FetchOptions {
    waiting().readers(readers)
}

#[test]
fn a_send_is_read_once_and_then_its_name_and_memory_are_free() {
    on_every_path(|site| {
        let [sender, reader, other] = site.peers();
        for (round, size) in (0..).zip([SMALL, LARGE].repeat(10)) {
            let (source, target) = (site.source("round", round, size), site.target(size));
            let op = sender.send([("request", source.view())], FOREVER, &version(0)).unwrap();
            reader.fetch([("request", target.view())], &waiting()).unwrap();
            target.assert_holds(Payload::of("round", round));
            site.assert_missing(&reader, "request", size);
            site.assert_missing(&other, "request", size);
            assert_eq!(ended(&op).unwrap().bytes, size as u64);
            assert!(!source.is_in_use());
        }
        assert_eq!(sender.stats().unwrap().offers, 0);
    });
}

#[test]
fn looking_at_a_send_or_mismatching_it_does_not_consume_it() {
    scenario(|site| {
        let [sender, reader] = site.peers();
        let op = site.send(&sender, "request", SMALL);
        let mismatch = site.fetch(&reader, "request", SMALL + 1, &waiting());
        assert_fails(mismatch, ErrorKind::Mismatch, &["request"]);
        assert!(exists(&reader, "request") && stat(&reader, "request").sent);
        assert_running(&op);
        site.read(&reader, "request", SMALL);
        ended(&op).unwrap();
    });
}

#[test]
fn each_key_of_a_send_ends_on_its_own_and_the_unread_ones_time_out() {
    scenario(|site| {
        let [sender, reader] = site.peers();
        let (read, unread) = (site.source("read", 0, LARGE), site.source("unread", 0, LARGE));
        let waiter = reader.get_async(["read"], &waiting()).unwrap();
        let start = Instant::now();
        let batch = [("read", read.view()), ("unread", unread.view())];
        let op = sender.send(batch, SHORT_TIMEOUT, &version(0)).unwrap();
        ended(&waiter).unwrap();
        assert!(op.wait_keys(&[0], PROMPTLY).unwrap());
        assert_eq!(op.key(0).unwrap().error, None);

        assert_fails(ended(&op), ErrorKind::Timeout, &["unread"]);
        assert!(start.elapsed() >= SHORT_TIMEOUT);
        assert!(!read.is_in_use() && !unread.is_in_use());
        site.assert_missing(&reader, "unread", LARGE);
    });
}

#[test]
fn a_send_that_has_timed_out_frees_its_name() {
    scenario(|site| {
        let [sender, reader] = site.peers();
        for ttl in [Duration::ZERO, Duration::from_micros(100), MOMENT] {
            let op = sender.send([("request", site.target(SMALL).view())], ttl, &version(0));
            assert_fails(ended(&op.unwrap()), ErrorKind::Timeout, &["request"]);
        }
        let op = site.send(&sender, "request", SMALL);
        site.read(&reader, "request", SMALL);
        ended(&op).unwrap();
    });
}

#[test]
fn a_ttl_that_runs_out_in_mid_read_fails_both_sides() {
    on_every_path(|site| {
        let sender = site.peer();
        until_caught(|key| {
            let (source, mut op) = (site.source(key, 0, LONG_READ), None);
            let read = FrozenRead::start_before(site, key, || {
                op = sender.send([(key, source.view())], SHORT_TIMEOUT, &version(0)).ok();
            });
            let sent = ended(&op.unwrap());
            source.mark();
            let Err(failure) = read.resume() else {
                return false;
            };
            failure.assert_is(ErrorKind::Withdrawn, key);
            assert_fails(sent, ErrorKind::Timeout, &[key]);
            true
        });
    });
}

#[test]
fn a_send_to_three_ends_when_the_last_has_read_or_skipped() {
    on_every_path(|site| {
        let [sender, first, second, third] = site.peers();
        for (key, size) in [("small", SMALL), ("large", LARGE)] {
            let op = site.send(&sender, key, size);
            site.fetch(&first, key, size, &among(3)).unwrap();
            second.skip([key], &among(3)).unwrap();
            assert_running(&op);
            site.fetch(&third, key, size, &among(3)).unwrap();
            ended(&op).unwrap();
        }
        assert_eq!(site.stats(&second).received_bytes, 0);
    });
}

#[test]
fn a_reader_that_gives_another_count_gets_a_mismatch_and_counts_for_nothing() {
    scenario(|site| {
        let [sender, first, odd, second] = site.peers();
        let op = site.send(&sender, "request", LARGE);
        site.fetch(&first, "request", LARGE, &among(2)).unwrap();
        for count in [1, 3] {
            let target = site.target(LARGE);
            let outcome = odd.fetch([("request", target.view())], &among(count));
            assert_fails(outcome, ErrorKind::Mismatch, &["readers", "2", &count.to_string()]);
            target.assert_untouched();
        }
        assert_running(&op);
        site.fetch(&second, "request", LARGE, &among(2)).unwrap();
        ended(&op).unwrap();
    });
}

#[test]
fn of_six_racing_readers_never_more_succeed_than_they_say_they_are() {
    on_every_path(|site| {
        let (sender, readers) = (site.peer(), site.peers::<6>());
        for (count, size) in [(1, SMALL), (1, LARGE), (2, SMALL), (4, LARGE)] {
            let key = format!("{size} bytes for {count}");
            let op = site.send(&sender, &key, size);
            eventually("the send is listed", || exists(&sender, &key));
            let targets = [(); 6].map(|()| site.target(size));
            let options = not_waiting().readers(count);
            let start = |i: usize| readers[i].fetch_async([(&key, targets[i].view())], &options);
            let fetches: Vec<_> = (0..6).map(|index| start(index).unwrap()).collect();
            let mut served = 0;
            for (fetch, target) in fetches.iter().zip(&targets) {
                match ended(fetch) {
                    Ok(_) => {
                        target.assert_holds(Payload::of(&key, 0));
                        served += 1;
                    }
                    Err(error) => assert_eq!(error.kind(), ErrorKind::NotFound, "{error}"),
                }
            }
            assert_eq!(served, count, "{key}");
            ended(&op).unwrap();
        }
    });
}

#[test]
fn readers_that_wait_on_one_name_each_get_one_of_its_sends() {
    on_every_path(|site| {
        let (sender, readers) = (site.peer(), site.peers::<4>());
        for size in [SMALL, LARGE] {
            let gets = readers.each_ref().map(|reader| reader.get_async(["job"], &waiting()).unwrap());
            let bytes_of = |op| ended(op).unwrap().keys[0].tensor.clone().unwrap().view().to_vec();
            let received = std::thread::scope(|scope| {
                scope.spawn(|| {
                    for job in 0..4 {
                        let batch = [("job", site.source("job", job, size).view())];
                        ended(&sender.send(batch, PATIENCE, &version(0)).unwrap()).unwrap();
                    }
                });
                gets.each_ref().map(bytes_of)
            });
            for job in 0..4 {
                assert!(received.contains(&Payload::of("job", job).bytes(size)), "job {job} is lost");
            }
        }
    });
}

#[test]
fn a_skip_that_gives_another_count_gets_a_mismatch() {
    scenario(|site| {
        let [sender, reader, skipper] = site.peers();
        let op = site.send(&sender, "request", SMALL);
        site.fetch(&reader, "request", SMALL, &among(2)).unwrap();
        assert_fails(skipper.skip(["request"], &among(3)), ErrorKind::Mismatch, &["readers", "2", "3"]);
        assert_running(&op);
        skipper.skip(["request"], &among(2)).unwrap();
        ended(&op).unwrap();
    });
}

#[test]
fn a_skip_after_a_read_spares_the_next_send_of_that_name_until_it_is_skipped_itself() {
    scenario(|site| {
        let [sender, reader] = site.peers();
        let first = site.send(&sender, "request", SMALL);
        site.read(&reader, "request", SMALL);
        reader.skip(["request"], &waiting()).unwrap();
        ended(&first).unwrap();

        let second = site.send(&sender, "request", SMALL);
        assert_running(&second);
        eventually("the send is listed", || exists(&reader, "request"));
        reader.skip(["request"], &waiting()).unwrap();
        ended(&second).unwrap();
    });
}

#[test]
fn a_skip_counts_for_a_send_that_arrives_within_its_wait() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let [sender, skipper, reader] = site.peers();
        promptly(|| skipper.skip(["alone"], &waiting()).unwrap());
        promptly(|| skipper.skip(["shared"], &among(2)).unwrap());
        assert_eq!(ended(&site.send(&sender, "alone", LARGE)).unwrap().bytes, 0);

        let op = site.send(&sender, "shared", LARGE);
        assert_running(&op);
        site.fetch(&reader, "shared", LARGE, &among(2)).unwrap();
        ended(&op).unwrap();

        let again = site.send(&sender, "alone", SMALL);
        assert_running(&again);
        site.read(&reader, "alone", SMALL);
    });
}

#[test]
fn a_skip_whose_wait_has_run_out_counts_for_nothing() {
    scenario(|site| {
        let [sender, skipper] = site.peers();
        skipper.skip(["request"], &not_waiting()).unwrap();
        skipper.skip(["request"], &waiting().wait(MOMENT / 4)).unwrap();
        let later = site.fetch(&skipper, "request", SMALL, &waiting().wait(MOMENT * 2));
        assert_fails(later, ErrorKind::NotFound, &["request"]);
        let op = site.send(&sender, "request", SMALL);
        assert_running(&op);
        site.read(&skipper, "request", SMALL);
        ended(&op).unwrap();
    });
}

#[test]
fn a_skip_after_ones_own_read_or_skip_counts_for_nothing() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let [sender, reader, skipper, last] = site.peers();
        for (key, size) in [("small", SMALL), ("large", LARGE)] {
            let op = site.send(&sender, key, size);
            site.fetch(&reader, key, size, &among(3)).unwrap();
            for peer in [&reader, &skipper, &skipper] {
                peer.skip([key], &among(3)).unwrap();
            }
            assert_running(&op);
            site.fetch(&last, key, size, &among(3)).unwrap();
            ended(&op).unwrap();
        }
    });
}

#[test]
fn a_skip_leaves_published_keys_and_other_versions_alone() {
    scenario(|site| {
        let [owner, skipper] = site.peers();
        site.publish(&owner, "published", 0, SMALL);
        skipper.skip(["published"], &not_waiting()).unwrap();
        site.read(&skipper, "published", SMALL);

        let ops = [1, 2].map(|number| {
            let batch = [("step", site.source("step", number, SMALL).view())];
            owner.send(batch, PATIENCE, &version(number)).unwrap()
        });
        skipper.skip(["step"], &waiting().version(1)).unwrap();
        ended(&ops[0]).unwrap();
        assert_running(&ops[1]);
        assert_eq!(site.read(&skipper, "step", SMALL), 2);
    });
}

#[test]
fn a_skip_releases_every_shard_of_a_send_also_one_that_comes_late() {
    use super::shards::Part;

    scenario(|site| {
        let [early, late, skipper] = site.peers();
        let first = early.send(Part::rows(0..100).source(site), PATIENCE, &version(0)).unwrap();
        skipper.skip(["matrix"], &waiting()).unwrap();
        first.wait(MOMENT);
        let second = late.send(Part::rows(100..300).source(site), PATIENCE, &version(0)).unwrap();
        ended(&first).unwrap();
        ended(&second).unwrap();
    });
}

#[test]
fn a_fetch_cancelled_before_it_was_answered_leaves_the_send_to_another_reader() {
    on_every_path(|site| {
        let sender = site.spawn(|site, parent| {
            let peer = site.peer();
            let op = site.send(&peer, "request", LARGE);
            ended(&op).unwrap();
            parent.expect("finish");
        });
        let [quitter, reader] = site.peers();
        eventually("the send is listed", || exists(&reader, "request"));
        sender.stop();
        let fetch = quitter.get_async(["request"], &waiting()).unwrap();
        assert_running(&fetch);
        fetch.cancel();
        assert_fails(ended(&fetch), ErrorKind::Cancelled, &[]);
        sender.resume();
        promptly(|| site.read(&reader, "request", LARGE));
        sender.finish();
    });
}

#[test]
fn a_send_succeeds_although_its_reader_exits_straight_after_the_fetch() {
    on_every_path(|site| {
        let sender = site.peer();
        for size in [SMALL, LARGE].repeat(3) {
            let op = site.send(&sender, "request", size);
            let reader = site.spawn_with(size, |site, _, size| {
                let peer = site.peer();
                site.read(&peer, "request", size);
                std::process::exit(0);
            });
            reader.join();
            ended(&op).unwrap();
        }
    });
}

#[test]
fn a_reader_goes_on_waiting_however_many_races_it_loses() {
    on_paths(&[Path::Mapped], |site| {
        let [sender, reader] = site.peers();
        let targets: Vec<_> = (0..100).map(|_| site.target(SMALL)).collect();
        let fetch = |target: &Buffer| reader.fetch_async([("job", target.view())], &waiting()).unwrap();
        let fetches: Vec<_> = targets.iter().map(fetch).collect();
        for _ in &fetches {
            ended(&site.send(&sender, "job", SMALL)).unwrap();
        }
        for (fetch, target) in fetches.iter().zip(&targets) {
            ended(fetch).unwrap();
            target.assert_holds(Payload::of("job", 0));
        }
    });
}
