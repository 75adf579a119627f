//! A store that is full of values that it may not drop.

use super::fixture::*;

#[test]
fn a_full_store_waits_then_gives_the_bytes_asked_the_bytes_free_and_the_largest_hole() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(8 * unit);
            let (peer, keys) = (site.peer(), names("", 8));
            site.put_each(&peer, &keys, unit, &patient());
            peer.delete(["1", "3", "5"], None).unwrap();
            assert_usage(&peer, 5, 5 * unit);

            let start = Instant::now();
            let refused = site.try_put(&peer, "wide", 0, 2 * unit, &patient().wait(MOMENT));
            assert!(start.elapsed() >= MOMENT);
            let [asked, free, hole] = [2 * unit, 3 * unit, unit].map(|bytes| bytes.to_string());
            assert_fails(refused, ErrorKind::OutOfMemory, &["wide", &asked, &free, &hole, "hole"]);

            peer.delete(["2"], None).unwrap();
            site.put(&peer, "wide", 0, 3 * unit);
            site.assert_stored(&peer, "wide", 0, 3 * unit);
            ["0", "4", "6", "7"].iter().for_each(|key| site.assert_stored(&peer, key, 0, unit));
        }
    });
}

#[test]
fn one_value_may_take_the_whole_store_and_a_larger_one_is_refused_at_once() {
    near_and_far(|site| {
        for capacity in [4 * KIB, 20 * MIB] {
            let (_node, site) = site.store(capacity);
            let peer = site.peer();
            site.put_each(&peer, &["cached"], SMALL, &evictable());
            let refused = site.try_put(&peer, "huge", 0, capacity + 1, &patient());
            assert_fails(refused, ErrorKind::OutOfMemory, &["huge", &(capacity + 1).to_string()]);
            site.assert_stored(&peer, "cached", 0, SMALL);
            site.put(&peer, "whole", 0, capacity);
            site.assert_stored(&peer, "whole", 0, capacity);
        }
    });
}

#[test]
fn a_failed_replacement_leaves_the_old_value_and_keeping_it_needs_no_room() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(3 * unit);
            let peer = site.peer();
            site.put(&peer, "key", 0, 2 * unit);
            let put = |rule| site.try_put(&peer, "key", 1, 2 * unit, &at_once().if_exists(rule));
            assert_fails(put(IfExists::Replace), ErrorKind::OutOfMemory, &["key"]);
            assert_fails(put(IfExists::Error), ErrorKind::AlreadyExists, &["key"]);
            put(IfExists::Keep).unwrap();
            site.assert_stored(&peer, "key", 0, 2 * unit);
        }
    });
}

#[test]
fn the_keys_of_a_batch_that_does_not_fit_succeed_or_fail_on_their_own() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(4 * unit);
            let (peer, keys) = (site.peer(), names("", 6));
            let batch = keys.iter().map(|key| (key, site.source(key, 0, unit).view()));
            let op = peer.put_async(batch, &at_once()).unwrap();
            assert_fails(ended(&op), ErrorKind::OutOfMemory, &[]);
            assert_eq!(op.receipt().bytes, 4 * unit as u64);
            for key in &op.receipt().keys {
                match key.error {
                    None => site.assert_stored(&peer, &key.key, 0, unit),
                    Some(_) => site.assert_missing(&peer, &key.key, unit),
                }
            }
        }
    });
}

#[test]
fn a_put_that_does_not_wait_gets_the_room_of_a_delete_that_has_returned() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(unit);
            let [writer, admin] = site.peers();
            for key in names("", 30) {
                site.try_put(&writer, &key, 0, unit, &at_once()).unwrap();
                admin.delete([&key], None).unwrap();
            }
        }
    });
}

#[test]
fn waiting_puts_are_served_in_order_as_room_comes_free() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(2 * unit);
            let [writer, admin] = site.peers();
            site.put_each(&writer, &["a", "b"], unit, &patient());
            let wide = site.start_put(&writer, "wide", 0, 2 * unit, &patient());
            assert_running(&wide);
            // An answer over the same link shows that the first request has its place in the wait queue.
            assert_fails(site.try_put(&writer, "probe", 0, unit, &at_once()), ErrorKind::OutOfMemory, &[]);
            let narrow = site.start_put(&writer, "narrow", 0, unit, &patient());
            admin.delete(["a"], None).unwrap();
            assert_running(&narrow);
            admin.delete(["b"], None).unwrap();
            ended(&wide).unwrap();
            site.assert_stored(&admin, "wide", 0, 2 * unit);
            admin.delete(["wide"], None).unwrap();
            ended(&narrow).unwrap();
            site.assert_stored(&admin, "narrow", 0, unit);
        }
    });
}

#[test]
fn waiting_for_room_is_no_stall_and_uses_up_no_ttl() {
    near_and_far(|site| {
        let (_node, site) = site.store(UNITS[1]);
        let peer = site.impatient_peer();
        site.put(&peer, "first", 0, UNITS[1]);
        let second = site.start_put(&peer, "second", 0, UNITS[1], &patient().ttl(SHORT_TIMEOUT));
        assert!(!second.wait(SHORT_TIMEOUT * 3 / 2), "{:?}", second.receipt().error);
        let start = Instant::now();
        peer.delete(["first"], None).unwrap();
        ended(&second).unwrap();
        site.put(&peer, "third", 0, UNITS[1]);
        assert!(start.elapsed() >= SHORT_TIMEOUT, "it expired early");
        site.assert_stored(&peer, "third", 0, UNITS[1]);
    });
}

#[test]
fn a_cancelled_put_leaves_the_line_and_lets_go_of_its_view() {
    near_and_far(|site| {
        for unit in UNITS {
            let (_node, site) = site.store(2 * unit);
            let peer = site.peer();
            site.put(&peer, "old", 0, unit);
            let source = site.source("wide", 0, 2 * unit);
            let wide = peer.put_async([("wide", source.view())], &patient()).unwrap();
            assert_running(&wide);
            wide.cancel();
            assert_fails(ended(&wide), ErrorKind::Cancelled, &[]);
            eventually("the view is let go", || !source.is_in_use());
            site.put(&peer, "narrow", 0, unit);
            peer.delete(["old", "narrow"], None).unwrap();
            assert_usage(&peer, 0, 0);
        }
    });
}

#[test]
fn a_put_cancelled_at_any_moment_stores_all_of_its_value_or_nothing() {
    const SIZE: usize = 4 * MIB;
    near_and_far(|site| {
        let peer = site.peer();
        for step in 0..12 {
            let (key, source) = (step.to_string(), site.source(&step.to_string(), 0, SIZE));
            let op = peer.put_async([(&key, source.view())], &patient()).unwrap();
            op.wait(Duration::from_micros(10 << step));
            op.cancel();
            let outcome = ended(&op);
            source.mark();
            match site.fetch(&peer, &key, SIZE, &not_waiting().wait(MOMENT / 3)) {
                Ok(_) => {}
                missing => {
                    assert_fails(missing, ErrorKind::NotFound, &[]);
                    assert_fails(outcome, ErrorKind::Cancelled, &[]);
                }
            }
        }
        eventually("every slot is back", || {
            peer.delete(names("", 12), None).unwrap();
            usage(&peer).store_used_bytes == 0
        });
    });
}

#[test]
fn after_mixed_sizes_have_churned_the_whole_store_is_one_hole_again() {
    near_and_far(|site| {
        let (_node, site) = site.store(4 * MIB);
        let (peer, keys, dice) = (site.peer(), names("", 16), Payload::of("sizes", 0));
        for round in 0..300 {
            let (key, size) = (dice.word(round) % 16, dice.word(round + 1000) % (1 << (round % 18)));
            site.put(&peer, &keys[key as usize], round, size as usize);
        }
        peer.delete(&keys, None).unwrap();
        site.put(&peer, "whole", 0, 4 * MIB);
        site.assert_stored(&peer, "whole", 0, 4 * MIB);
    });
}
