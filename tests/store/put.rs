//! What `put` means while there is room.

use super::fixture::*;

#[test]
fn a_value_is_a_copy_that_outlives_its_writer_and_is_read_by_either_transport() {
    const SIZES: [usize; 7] = [0, 1, SMALL, 64 * KIB, 64 * KIB + 1, LARGE, 9 * MIB + 1];
    on_every_path(|site| {
        let mut writer = site.spawn(|site, parent| {
            let peer = site.peer();
            for size in SIZES {
                let (key, source) = (size.to_string(), site.source(&size.to_string(), 0, size));
                let receipt = peer.put([(&key, source.view())], &patient()).unwrap();
                source.mark();
                assert_eq!((receipt.bytes, receipt.keys[0].version), (size as u64, Some(0)));
                assert!(size == 0 || receipt.transports == [site.path.transport()], "{receipt:?}");
                eventually("the put lets go of its view", || !source.is_in_use());
            }
            assert_eq!(peer.stats().unwrap().offers, 0);
            parent.say("stored");
            parent.expect("finish");
        });
        writer.expect("stored");
        writer.kill();
        for site in [site.clone(), site.opposite()] {
            let reader = site.peer();
            SIZES.iter().for_each(|&size| site.assert_stored(&reader, &size.to_string(), 0, size));
        }
    });
}

#[test]
fn the_directory_describes_a_value_and_the_node_counts_its_lines() {
    near_and_far(|site| {
        let (_node, site) = site.store(4 * MIB);
        let peer = site.peer();
        let view = site.source("matrix", 0, 1000).shaped(DType::F32, &[10, 25]);
        peer.put([("matrix", view)], &patient().version(7).meta(*b"note")).unwrap();
        site.publish(&peer, "published", 0, SMALL);

        let found = stat(&peer, "matrix");
        assert_eq!((found.version, &found.meta[..], found.stored), (7, &b"note"[..], true));
        assert!(!stat(&peer, "published").stored);
        let copy = peer.get(["matrix"], &not_waiting()).unwrap().remove(0);
        assert_eq!((copy.dtype(), copy.shape()), (DType::F32, &[10, 25][..]));
        assert_tensor_holds(&copy, "matrix", 0, 1000);
        assert_fails(site.fetch(&peer, "matrix", 1000, &not_waiting()), ErrorKind::Mismatch, &["matrix"]);

        assert_usage(&peer, 1, 1024);
        let node = usage(&peer);
        assert_eq!((node.store_bytes, node.spill_bytes, node.peers), (4 * MIB as u64, 0, 1));
    });
}

#[test]
fn a_second_put_replaces_keeps_or_fails_as_it_is_told() {
    near_and_far(|site| {
        let [first, second, reader] = site.peers();
        for (key, size) in [("small", SMALL), ("large", LARGE)] {
            let put = |round, size, rule| site.try_put(&second, key, round, size, &patient().if_exists(rule));
            site.put(&first, key, 0, size);
            site.assert_stored(&reader, key, 0, size);

            let kept = put(1, size, IfExists::Keep).unwrap();
            assert_eq!((kept.bytes, kept.keys[0].version), (0, None));
            assert_fails(put(2, size, IfExists::Error), ErrorKind::AlreadyExists, &[key]);
            site.assert_stored(&reader, key, 0, size);

            for (round, size) in [(3, size), (4, size + 7)] {
                put(round, size, IfExists::Replace).unwrap();
                site.assert_stored(&reader, key, round, size);
            }
            for (round, rule) in [(5, IfExists::Keep), (6, IfExists::Error)] {
                first.delete([key], None).unwrap();
                site.assert_missing(&reader, key, size);
                assert_eq!(put(round, size, rule).unwrap().keys[0].version, Some(0));
                site.assert_stored(&reader, key, round, size);
            }
            first.delete([key], None).unwrap();
        }
        assert_usage(&reader, 0, 0);
    });
}

#[test]
fn of_racing_puts_that_may_not_replace_exactly_one_is_stored() {
    near_and_far(|site| {
        let writers = site.peers::<4>();
        for (size, rule) in
            [SMALL, LARGE].into_iter().flat_map(|n| [(n, IfExists::Keep), (n, IfExists::Error)])
        {
            let (key, options) = (format!("{size} {rule}"), patient().if_exists(rule));
            let views: Vec<_> = (0..4).map(|round| site.source(&key, round, size).view()).collect();
            let start = |(peer, view): (&Peer, View)| peer.put_async([(&key, view)], &options).unwrap();
            let ops: Vec<_> = writers.iter().zip(views).map(start).collect();
            let mut winners = Vec::new();
            for (round, op) in (0..).zip(&ops) {
                match ended(op) {
                    Ok(receipt) if receipt.keys[0].version.is_some() => winners.push(round),
                    lost if rule == IfExists::Keep => assert_eq!(lost.unwrap().bytes, 0),
                    lost => assert_fails(lost, ErrorKind::AlreadyExists, &[&key]),
                }
            }
            assert_eq!(winners.len(), 1, "{key}: {winners:?}");
            site.assert_stored(&writers[0], &key, winners[0], size);
        }
        assert_usage(&writers[0], 4, 2 * (SMALL.next_multiple_of(64) + LARGE.next_multiple_of(64)));
    });
}

#[test]
fn a_put_and_a_publish_of_one_key_see_each_other() {
    near_and_far(|site| {
        let [owner, writer, reader] = site.peers();
        for (key, size) in [("small", SMALL), ("large", LARGE)] {
            let source = site.publish(&owner, key, 0, size);
            site.read(&reader, key, size);
            let refused = site.try_put(&writer, key, 1, size, &patient().if_exists(IfExists::Error));
            assert_fails(refused, ErrorKind::AlreadyExists, &[key]);

            site.put(&writer, key, 2, size);
            site.assert_stored(&reader, key, 2, size);
            eventually("the replaced offer ends", || !source.is_in_use());
            assert_fails(
                owner.publish([(key, source.view())], &version(0)),
                ErrorKind::AlreadyExists,
                &[key],
            );

            writer.withdraw([key], None, Duration::ZERO).unwrap();
            site.assert_stored(&reader, key, 2, size);
        }
    });
}

#[test]
fn a_replacement_ends_the_relays_of_the_old_value() {
    near_and_far(|site| {
        let [writer, relay, reader] = site.peers();
        site.put(&writer, "weights", 0, LARGE);
        site.fetch(&relay, "weights", LARGE, &waiting().relay(true)).unwrap();
        eventually("the relay is listed", || stat(&reader, "weights").sources == 2);
        (0..4).for_each(|_| site.assert_stored(&reader, "weights", 0, LARGE));
        site.put(&writer, "weights", 1, LARGE);
        assert_eq!(stat(&reader, "weights").sources, 1);
        (0..4).for_each(|_| site.assert_stored(&reader, "weights", 1, LARGE));
    });
}

#[test]
fn versions_are_stored_and_deleted_one_by_one() {
    near_and_far(|site| {
        let peer = site.peer();
        for number in [1, 3, 2] {
            site.try_put(&peer, "weights", number, LARGE, &patient().version(number)).unwrap();
        }
        assert_eq!(site.read(&peer, "weights", LARGE), 3);
        assert_eq!(site.fetch(&peer, "weights", LARGE, &not_waiting().version(1)).unwrap(), 1);
        peer.delete(["weights"], Some(3)).unwrap();
        assert_eq!(site.read(&peer, "weights", LARGE), 2);
        peer.delete(["weights"], None).unwrap();
        assert_usage(&peer, 0, 0);
    });
}

#[test]
fn a_put_wakes_the_readers_that_wait_for_its_key() {
    near_and_far(|site| {
        let [writer, reader] = site.peers();
        let target = site.target(LARGE);
        let fetch = reader.fetch_async([("late", target.view())], &waiting()).unwrap();
        let pin = reader.pin_async(["late"], &waiting()).unwrap();
        assert_running(&fetch);
        site.put(&writer, "late", 0, LARGE);
        ended(&fetch).unwrap();
        target.assert_holds(Payload::of("late", 0));
        assert_tensor_holds(ended(&pin).unwrap().keys[0].tensor.as_ref().unwrap(), "late", 0, LARGE);
    });
}

#[test]
fn a_batch_of_thousands_of_keys_of_mixed_sizes_comes_back_whole() {
    near_and_far(|site| {
        let (peer, keys) = (site.peer(), names("block/", 3000));
        let size = |index: usize| if index.is_multiple_of(500) { LARGE } else { index };
        let batch =
            keys.iter().enumerate().map(|(index, key)| (key, site.source(key, 0, size(index)).view()));
        peer.put(batch, &patient()).unwrap();
        for tensors in [peer.get(&keys, &not_waiting()), peer.pin(&keys, &not_waiting())] {
            let tensors = tensors.unwrap();
            (0..keys.len())
                .for_each(|index| assert_tensor_holds(&tensors[index], &keys[index], 0, size(index)));
        }
        peer.delete(&keys, None).unwrap();
        assert_usage(&peer, 0, 0);
    });
}

#[test]
fn readers_under_constant_replacement_always_get_one_whole_value_and_never_an_older_one() {
    const ROUNDS: u64 = 60;
    near_and_far(|site| {
        let writer = site.peer();
        for size in [SMALL, 300 * KIB] {
            let key = size.to_string();
            site.put(&writer, &key, 0, size);
            let readers = [site.clone(), site.opposite()].map(|site| {
                site.spawn_with(size, |site, parent, size| {
                    let (peer, key, target, mut seen) = (site.peer(), size.to_string(), site.target(size), 0);
                    parent.say("reading");
                    while seen < ROUNDS {
                        peer.fetch([(&key, target.view())], &not_waiting()).unwrap();
                        let starts = |round: &u64| target.read(0, 8) == Payload::of(&key, *round).bytes(8);
                        seen = (seen..=ROUNDS).find(starts).expect("an older or unknown value");
                        target.assert_holds(Payload::of(&key, seen));
                    }
                })
            });
            readers.iter().for_each(|reader| reader.expect("reading"));
            (1..=ROUNDS).for_each(|round| site.put(&writer, &key, round, size));
            readers.into_iter().for_each(Process::join);
        }
    });
}

#[test]
fn a_value_expires_after_its_ttl_and_a_replacement_does_not_inherit_it() {
    const TTL: Duration = Duration::from_millis(200);
    near_and_far(|site| {
        let peer = site.peer();
        for size in UNITS {
            site.try_put(&peer, "lasting", 0, size, &patient().ttl(FOREVER)).unwrap();
            site.try_put(&peer, "renewed", 0, size, &patient().ttl(TTL)).unwrap();
            site.put(&peer, "renewed", 1, size);
            let start = Instant::now();
            site.try_put(&peer, "brief", 0, size, &patient().ttl(TTL)).unwrap();
            eventually("it expires", || site.fetch(&peer, "brief", size, &not_waiting()).is_err());
            assert!(start.elapsed() >= TTL);
            site.assert_missing(&peer, "brief", size);
            assert_keys(&peer, &["lasting", "renewed"]);
            assert_usage(&peer, 2, 2 * size);
            site.assert_stored(&peer, "renewed", 1, size);
        }
    });
}

#[test]
fn a_wrong_call_is_refused_and_stores_nothing() {
    near_and_far(|site| {
        let (peer, view) = (site.peer(), site.source("key", 0, SMALL).view());
        let put = |key: &str, options| peer.put([(key, view.clone())], &options);
        assert_fails(put("", patient()), ErrorKind::InvalidArgument, &["key"]);
        assert_fails(put(&"k".repeat(limits::KEY_BYTES_MAX + 1), patient()), ErrorKind::LimitExceeded, &[]);
        let long_meta = patient().meta(vec![0; limits::META_BYTES_MAX + 1]);
        assert_fails(put("key", long_meta), ErrorKind::LimitExceeded, &["meta"]);
        assert_fails(put("key", patient().version(u64::MAX)), ErrorKind::InvalidArgument, &["version"]);
        for len_bytes in [1 << 50, u64::MAX] {
            assert!(promptly(|| peer.create([("key", len_bytes)], PATIENCE)).is_err());
        }
        assert_eq!(peer.put(Vec::<(&str, View)>::new(), &patient()).unwrap().bytes, 0);
        assert_usage(&peer, 0, 0);
        peer.close();
        assert_fails(put("key", patient()), ErrorKind::Closed, &[]);
    });
}

#[test]
fn a_node_without_a_store_says_so_and_still_lists_offers() {
    near_and_far(|site| {
        let (_node, site) = site.store(0);
        let peer = site.peer();
        assert_fails(site.try_put(&peer, "key", 0, SMALL, &patient()), ErrorKind::Unsupported, &["no store"]);
        assert_fails(peer.create([("key", 1)], PATIENCE), ErrorKind::Unsupported, &["no store"]);
        site.publish(&peer, "key", 0, LARGE);
        assert_tensor_holds(&pin(&peer, "key"), "key", 0, LARGE);
    });
}

#[test]
fn a_value_that_is_replaced_faster_than_it_is_looked_up_can_be_read() {
    near_and_far(|site| {
        let ([writer, reader], done) = (site.peers(), std::sync::atomic::AtomicBool::new(false));
        let (source, options) = (site.source("hot", 0, SMALL).view(), tensorwire::PutOptions::default());
        let replace = || writer.put(vec![("hot", source.clone()); 16], &options).unwrap();
        replace();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(std::sync::atomic::Ordering::Relaxed) {
                    replace();
                }
            });
            let outcomes: Vec<_> =
                (0..100).map(|_| site.fetch(&reader, "hot", SMALL, &not_waiting())).collect();
            done.store(true, std::sync::atomic::Ordering::Relaxed);
            assert_eq!(outcomes, vec![Ok(0); 100]);
        });
    });
}
