//! `publish`, `fetch` and `get` of whole tensors, and waiting for keys.

use crate::harness::*;

#[test]
fn a_peer_fetches_its_own_offers() {
    on_every_path(|site| {
        let peer = site.peer();
        for (key, size) in [("small", SMALL), ("large", LARGE)] {
            site.publish(&peer, key, 0, size);
            site.read(&peer, key, size);
            peer.withdraw([key], None, PATIENCE).unwrap();
            let sent = site.send(&peer, key, size);
            site.read(&peer, key, size);
            assert_eq!(ended(&sent).unwrap().transports, [site.path.transport()]);
        }
    });
}

#[test]
fn get_returns_the_dtype_shape_and_bytes_of_every_kind_of_tensor() {
    on_every_path(|site| {
        let tensors: [(&str, &[u64]); 11] = [
            ("float32", &[300, 257]),
            ("bfloat16", &[3, 0, 5]),
            ("float16", &[]),
            ("bool", &[7]),
            ("int64", &[1, 1, 1]),
            ("uint8", &[0]),
            ("float8_e4m3fn", &[2, 3, 5, 7]),
            ("float8_e5m2", &[100_001]),
            ("complex128", &[9, 1000]),
            ("int16", &[2; limits::DIMS_MAX]),
            ("float64", &[1 << 40, 0]),
        ];
        let [owner, reader] = site.peers();
        let size = |dtype: DType, shape: &[u64]| dtype.size_bytes() * shape.iter().product::<u64>();
        let batch = tensors.map(|(name, shape)| {
            let dtype = name.parse().unwrap();
            let source = site.source(name, 0, size(dtype, shape) as usize);
            (name, source.shaped(dtype, shape))
        });
        owner.publish(batch, &version(0)).unwrap();

        let got = reader.get(tensors.map(|(name, _)| name), &waiting()).unwrap();
        drop((owner, reader));
        assert_eq!(got.len(), tensors.len());
        for ((name, shape), tensor) in tensors.into_iter().zip(got) {
            assert_eq!((&*tensor.dtype().to_string(), tensor.shape()), (name, shape));
            assert_eq!(tensor.as_ptr() as usize % 64, 0);
            let expected = Payload::of(name, 0).bytes(size(tensor.dtype(), shape) as usize);
            assert_same(&tensor.view().to_vec(), &expected, name);
        }
    });
}

#[test]
fn a_tensor_from_get_can_be_offered_on_and_is_mapped() {
    on_paths(&[Path::Mapped], |site| {
        let [owner, middle, reader] = site.peers();
        let bytes = Payload::of("second", 0).bytes(LARGE);
        let view = View::from_bytes(bytes, DType::U8, &[LARGE as u64]).unwrap();
        owner.publish([("first", view)], &version(0)).unwrap();
        let tensor = middle.get(["first"], &waiting()).unwrap().remove(0);
        middle.publish([("second", tensor.view())], &version(0)).unwrap();
        drop((tensor, owner));
        site.read(&reader, "second", LARGE);
        site.assert_path_taken(&reader);
    });
}

#[test]
fn get_reports_each_key_on_its_own() {
    scenario(|site| {
        let [owner, reader] = site.peers();
        site.publish(&owner, "present", 3, SMALL);
        let op = reader.get_async(["absent", "present"], &not_waiting()).unwrap();
        assert_fails(ended(&op), ErrorKind::NotFound, &["absent"]);
        let keys = &op.receipt().keys;
        assert!(keys[0].tensor.is_none());
        assert_eq!(keys[1].version, Some(3));
        let bytes = keys[1].tensor.as_ref().unwrap().view().to_vec();
        assert_same(&bytes, &Payload::of("present", 3).bytes(SMALL), "present");
    });
}

#[test]
fn a_tensor_with_no_elements_needs_no_memory_and_is_still_checked() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let empty = |shape: &[u64]| {
            // SAFETY: a view with no elements never touches its pointer.
            unsafe { View::from_raw(std::ptr::null_mut(), DType::F32, shape, None, true, None) }.unwrap()
        };
        let [owner, reader] = site.peers();
        let sent = owner.send([("nothing", empty(&[0, 4]))], PATIENCE, &version(0)).unwrap();
        let other_shape = reader.fetch([("nothing", empty(&[4, 0]))], &waiting());
        assert_fails(other_shape, ErrorKind::Mismatch, &["[0, 4]", "[4, 0]"]);
        let receipt = reader.fetch([("nothing", empty(&[0, 4]))], &waiting()).unwrap();
        assert_eq!((receipt.bytes, receipt.keys[0].version), (0, Some(0)));
        ended(&sent).unwrap();
    });
}

#[test]
fn a_key_repeated_in_a_batch_fills_each_of_its_views() {
    on_every_path(|site| {
        let [owner, reader] = site.peers();
        site.publish(&owner, "published", 0, LARGE);
        let sent = [site.send(&owner, "sent", LARGE), site.send(&owner, "note", SMALL)];
        let keys = [("published", LARGE), ("sent", LARGE), ("note", SMALL)].repeat(3);
        let targets: Vec<_> = keys.iter().map(|&(key, size)| (key, site.target(size))).collect();
        let batch = targets.iter().map(|(key, target)| (key, target.view()));
        assert_eq!(reader.fetch(batch, &waiting()).unwrap().keys.len(), 9);
        for (key, target) in &targets {
            target.assert_holds(Payload::of(key, 0));
        }
        sent.iter().for_each(|op| drop(ended(op).unwrap()));
    });
}

#[test]
fn an_empty_batch_ends_at_once_for_every_verb() {
    scenario(|site| {
        let peer = site.peer();
        let (keys, views) = (Vec::<&str>::new, Vec::<(&str, View)>::new);
        let ops = [
            peer.publish_async(views(), &version(0)),
            peer.send(views(), FOREVER, &version(0)),
            peer.fetch_async(views(), &waiting()),
            peer.get_async(keys(), &waiting()),
            peer.skip_async(keys(), &waiting()),
            peer.withdraw_async(keys(), None, FOREVER),
            peer.delete_async(keys(), None),
            peer.exists_async(keys(), None, std::time::Duration::ZERO),
            peer.stat_async(keys(), None),
        ];
        for op in ops {
            let receipt = ended(&op.unwrap()).unwrap();
            assert_eq!((receipt.keys.len(), receipt.bytes), (0, 0));
        }
    });
}

#[test]
fn a_key_that_is_taken_is_refused_and_the_rest_of_the_batch_is_offered() {
    scenario(|site| {
        let [first, second, reader] = site.peers();
        site.publish(&first, "taken", 0, SMALL);
        for (peer, free) in [(&second, "free"), (&first, "also free")] {
            let (refused, accepted) = (site.target(SMALL), site.source(free, 0, SMALL));
            let batch = [("taken", refused.view()), (free, accepted.view())];
            let op = peer.publish_async(batch, &version(0)).unwrap();
            assert_fails(ended(&op), ErrorKind::AlreadyExists, &["taken"]);
            assert_eq!(op.key(1).unwrap().error, None);
            assert!(!refused.is_in_use() && accepted.is_in_use());
            site.read(&reader, "taken", SMALL);
            site.read(&reader, free, SMALL);
        }
        let sent = site.send(&second, "taken", SMALL);
        assert_fails(ended(&sent), ErrorKind::AlreadyExists, &["taken"]);
    });
}

#[test]
fn of_peers_that_publish_one_key_at_once_exactly_one_succeeds() {
    scenario(|site| {
        let peers: [Peer; 4] = site.peers();
        for round in 0..20 {
            let key = format!("race/{round}");
            let ops = [0, 1, 2, 3].map(|index| {
                let batch = [(&key, site.source(&key, index as u64, SMALL).view())];
                peers[index].publish_async(batch, &version(0)).unwrap()
            });
            let winners: Vec<_> = (0..4).filter(|&index| ended(&ops[index]).is_ok()).collect();
            assert_eq!(winners.len(), 1);
            for peer in &peers {
                let target = site.target(SMALL);
                peer.fetch([(&key, target.view())], &not_waiting()).unwrap();
                target.assert_holds(Payload::of(&key, winners[0] as u64));
            }
        }
    });
}

#[test]
fn waiting_readers_are_served_key_by_key_as_offers_arrive() {
    on_every_path(|site| {
        let (owner, readers) = (site.peer(), site.peers::<3>());
        let waiters = readers.each_ref().map(|reader| {
            let targets = [site.target(LARGE), site.target(SMALL)];
            let batch = [("a", targets[0].view()), ("b", targets[1].view())];
            (reader.fetch_async(batch, &waiting().wait(FOREVER)).unwrap(), targets)
        });
        site.publish(&owner, "ab", 0, SMALL);
        site.publish(&owner, "b", 0, SMALL);
        for (op, targets) in &waiters {
            assert!(op.wait_keys(&[1], PROMPTLY).unwrap());
            targets[1].assert_holds(Payload::of("b", 0));
            assert!(!op.is_done() && op.key(0).is_none());
        }
        site.publish(&owner, "a", 0, LARGE);
        for (op, targets) in &waiters {
            ended(op).unwrap();
            targets[0].assert_holds(Payload::of("a", 0));
        }
    });
}

#[test]
fn a_wait_that_runs_out_is_not_found_and_a_later_offer_is_not_written() {
    scenario(|site| {
        let ([owner, reader], target) = (site.peers(), site.target(SMALL));
        let start = Instant::now();
        let outcome = promptly(|| reader.fetch([("late", target.view())], &waiting().wait(MOMENT)));
        assert_fails(outcome, ErrorKind::NotFound, &["late"]);
        assert!(start.elapsed() >= MOMENT);

        let sent = site.send(&owner, "late", SMALL);
        assert_running(&sent);
        site.read(&reader, "late", SMALL);
        target.assert_untouched();
    });
}

#[test]
fn wait_limits_the_wait_for_an_offer_and_not_the_transfer() {
    on_every_path(|site| {
        let (owner, _) = site.spawn_owner(&[("weights", LARGE)]);
        owner.stop();
        let (reader, target) = (site.peer(), site.target(LARGE));
        let op = reader.fetch_async([("weights", target.view())], &not_waiting()).unwrap();
        assert_running(&op);
        owner.resume();
        ended(&op).unwrap();
        target.assert_holds(Payload::of("weights", 0));
        owner.finish();
    });
}

#[test]
fn a_key_offered_anew_with_another_shape_or_owner_is_not_answered_from_memory() {
    on_every_path(|site| {
        let ([first, second], reader) = (site.peers(), site.peer());
        let lives = [(&first, SMALL), (&first, SMALL), (&second, LARGE), (&first, SMALL + 1)];
        for (life, (owner, size)) in (0..).zip(lives) {
            let (source, target) = (site.source("life", life, size), site.target(size));
            owner.publish([("reused", source.view())], &version(0)).unwrap();
            reader.fetch([("reused", target.view())], &not_waiting()).unwrap();
            target.assert_holds(Payload::of("life", life));
            owner.withdraw(["reused"], None, std::time::Duration::ZERO).unwrap();
            eventually("the key goes", || !exists(owner, "reused"));
        }
    });
}
