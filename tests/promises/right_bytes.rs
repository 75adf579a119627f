//! Right bytes or a typed error: a key that succeeds holds what was offered, all of one version.

use crate::harness::*;

#[test]
fn every_size_arrives_whole_and_nothing_around_it_is_written() {
    const SIZES: [usize; 9] = [1, 63, 4096, 65535, 65536, 65537, LARGE, 4 * MIB, 9 * MIB + 1];
    on_every_path(|site| {
        let keys = SIZES.map(|size| size.to_string());
        let offers: Vec<_> = keys.iter().map(String::as_str).zip(SIZES).collect();
        let (owner, _) = site.spawn_owner(&offers);
        for (key, size) in offers {
            let reader = site.peer();
            for margin in [64, 3] {
                let target = site.target(margin + size + margin);
                let view = target.strided(margin, DType::U8, &[size as u64], &[1]);
                reader.fetch([(key, view)], &waiting()).unwrap();
                let margin = vec![MARKER; margin];
                let expected = [&margin[..], &Payload::of(key, 0).bytes(size), &margin].concat();
                assert_same(&target.bytes(), &expected, key);
            }
            if size >= LARGE {
                site.assert_path_taken(&reader);
            }
        }
        owner.finish();
    });
}

#[test]
fn the_keys_of_a_batch_succeed_or_fail_on_their_own() {
    on_every_path(|site| {
        let (owner, _) = site.spawn_owner(&[("first", LARGE), ("longer", LARGE), ("last", SMALL)]);
        let keys = ["first", "absent", "longer", "last"];
        let targets = [LARGE, SMALL, LARGE - 1, SMALL].map(|size| site.target(size));
        let batch = keys.into_iter().zip(targets.iter().map(Buffer::view));
        let reader = site.peer();
        let op = reader.fetch_async(batch, &not_waiting()).unwrap();

        assert_fails(ended(&op), ErrorKind::NotFound, &["absent"]);
        let receipt = op.receipt();
        let errors = receipt.keys.iter().map(|key| key.error.as_ref());
        let kinds: Vec<_> = errors.map(|error| error.map(|e| e.kind())).collect();
        let (missing, differing) = (Some(ErrorKind::NotFound), Some(ErrorKind::Mismatch));
        assert_eq!(kinds, [None, missing, differing, None]);
        assert!(receipt.keys.iter().map(|key| &*key.key).eq(keys));
        assert_eq!(receipt.bytes, (LARGE + SMALL) as u64);
        targets[0].assert_holds(Payload::of("first", 0));
        targets[1].assert_untouched();
        targets[2].assert_untouched();
        targets[3].assert_holds(Payload::of("last", 0));
        owner.finish();
    });
}

#[test]
fn a_reader_racing_an_owner_that_reuses_one_buffer_never_sees_a_mixture() {
    const VERSIONS: u64 = 40;
    const SIZES: [(&str, usize); 2] = [("small", 30 * KIB), ("large", LARGE)];
    on_every_path(|site| {
        let owner = site.spawn(|site, parent| {
            let peer = site.peer();
            let buffers = SIZES.map(|(key, size)| (key, site.buffer(size)));
            parent.expect("go");
            for number in 0..=VERSIONS {
                let keys = SIZES.map(|(key, _)| key);
                peer.withdraw(keys, None, Duration::ZERO).unwrap();
                for (key, buffer) in &buffers {
                    buffer.fill(Payload::of(key, number));
                    peer.publish([(key, buffer.view())], &version(number)).unwrap();
                }
                // Varies where in a read the next withdrawal falls.
                std::thread::sleep(Duration::from_micros(number % 8 * 300));
            }
            parent.expect("finish");
        });
        let reader = site.peer();
        owner.say("go");
        let mut newest = [0; 2];
        while newest != [VERSIONS; 2] {
            for (newest, (key, size)) in newest.iter_mut().zip(SIZES) {
                match site.fetch(&reader, key, size, &waiting()) {
                    Ok(number) => {
                        assert!(number >= *newest, "version {number} after {newest}");
                        *newest = number;
                    }
                    Err(error) => assert_eq!(error.kind(), ErrorKind::Withdrawn, "{error}"),
                }
            }
        }
        owner.finish();
    });
}

#[test]
fn a_read_whose_version_is_replaced_midway_is_not_finished_from_the_next() {
    on_every_path(|site| {
        let owner = site.peer();
        until_caught(|key| {
            let buffer = site.publish(&owner, key, 1, LONG_READ);
            let read = FrozenRead::start(site, key);
            owner.withdraw([key], None, Duration::ZERO).unwrap();
            buffer.fill(Payload::of(key, 2));
            owner.publish([(key, buffer.view())], &version(2)).unwrap();
            let outcome = read.resume();
            owner.withdraw([key], None, Duration::ZERO).unwrap();
            if let Err(failure) = &outcome {
                failure.assert_is(ErrorKind::Withdrawn, key);
            }
            !matches!(outcome, Ok(1))
        });
    });
}

#[test]
fn a_send_succeeds_only_after_its_bytes_have_landed() {
    const ROUNDS: u64 = 25;
    on_every_path(|site| {
        let sender = site.spawn(|site, parent| {
            let (peer, buffer) = (site.peer(), site.buffer(LARGE));
            for round in 0..ROUNDS {
                buffer.fill(Payload::of("step", round));
                let op = peer.send([("step", buffer.view())], PATIENCE, &version(round));
                ended(&op.unwrap()).unwrap();
                parent.say("sent");
                buffer.mark();
            }
        });
        let (reader, target) = (site.peer(), site.target(LARGE));
        for round in 0..ROUNDS {
            let op = reader.fetch_async([("step", target.view())], &waiting().version(round));
            sender.expect("sent");
            target.assert_holds(Payload::of("step", round));
            ended(&op.unwrap()).unwrap();
        }
        site.assert_path_taken(&reader);
        sender.join();
    });
}
