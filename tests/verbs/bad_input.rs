//! Bad input gets an error that names the cause. Nothing is written, and the peer stays usable.

use ErrorKind::{InvalidArgument, LimitExceeded, Mismatch};

use crate::harness::*;

#[track_caller]
fn assert_still_usable(site: &Site, peer: &Peer) {
    site.publish(peer, "still usable", 0, LARGE);
    site.read(peer, "still usable", LARGE);
    assert_eq!(peer.stats().unwrap().ops, 0);
}

#[test]
fn a_dtype_or_shape_that_differs_is_shown_for_both_sides() {
    on_every_path(|site| {
        let [owner, reader] = site.peers();
        let source = site.source("w", 0, 4 * 200 * 300).shaped(DType::F32, &[200, 300]);
        owner.publish([("w", source)], &version(0)).unwrap();
        // A reader that has the key cached must check as well as one that has not.
        let veteran = site.peer();
        veteran.get(["w"], &waiting()).unwrap();
        let wrong: [(DType, &[u64]); 7] = [
            (DType::I32, &[200, 300]),
            (DType::F16, &[200, 600]),
            (DType::F32, &[200, 299]),
            (DType::F32, &[201, 300]),
            (DType::F32, &[300, 200]),
            (DType::F32, &[60000]),
            (DType::F32, &[1, 200, 300]),
        ];
        for (dtype, shape) in wrong {
            let target = site.target((dtype.size_bytes() * shape.iter().product::<u64>()) as usize);
            let sides = ["float32", "[200, 300]", &dtype.to_string(), &format!("{shape:?}")];
            for peer in [&reader, &veteran] {
                let batch = [("w", target.shaped(dtype, shape))];
                assert_fails(promptly(|| peer.fetch(batch, &waiting())), Mismatch, &sides);
            }
            target.assert_untouched();
        }
        assert_still_usable(site, &reader);
    });
}

#[test]
fn a_destination_that_overlaps_itself_or_is_read_only_refuses_the_whole_call() {
    scenario(|site| {
        let [owner, reader] = site.peers();
        let source = site.source("w", 0, 64).shaped(DType::F32, &[4, 4]);
        owner.publish([("w", source.clone()), ("good", source)], &version(0)).unwrap();
        let (good, target) = (site.target(64), site.target(256));
        let strided =
            |offset, shape: &[u64], strides: &[i64]| target.strided(offset, DType::F32, shape, strides);
        let rows = [0, 16, 32, 40].map(|offset| strided(offset, &[4], &[4]));
        let read_only = View::from_bytes(vec![0; 64], DType::F32, &[4, 4]).unwrap();
        let destinations = [
            (strided(0, &[4, 4], &[0, 4]), "overlap"),
            (strided(0, &[4, 4], &[12, 4]), "overlap"),
            (strided(0, &[4, 4], &[16, 2]), "overlap"),
            (strided(64, &[4, 4], &[-8, 8]), "overlap"),
            (strided(0, &[8, 4], &[16, 4]).blocks(&[1, 5, 2, 5], 0).unwrap(), "overlap"),
            (View::stack(&rows).unwrap(), "overlap"),
            (read_only, "read-only"),
        ];
        for (view, cause) in destinations {
            let batch = [("good", good.shaped(DType::F32, &[4, 4])), ("w", view)];
            assert_fails(reader.fetch_async(batch, &waiting()), InvalidArgument, &["\"w\"", cause]);
        }
        assert_still_usable(site, &reader);
        good.assert_untouched();
        target.assert_untouched();
    });
}

#[test]
fn destinations_that_share_a_byte_refuse_the_whole_call_and_interleaved_ones_do_not() {
    scenario(|site| {
        let ([owner, reader], target) = (site.peers(), site.target(256));
        ["a", "b", "c"].into_iter().for_each(|key| drop(site.publish(&owner, key, 0, 64)));
        let raw = |view: View| view.raw(0, None, None).unwrap();
        let run = |at| raw(target.strided(at, DType::U8, &[64], &[1]));
        let column = |at| raw(target.strided(at, DType::F32, &[16], &[16]));
        let layers = [0, 192, 64, 128].map(|at| target.strided(at, DType::F32, &[16], &[4]));
        let blocks = |ids: [i64; 4]| raw(reader.register(&layers).unwrap().blocks(&ids, 1).unwrap());
        let aside = site.target(64);
        for (first, second) in [
            (run(0), run(0)),
            (run(100), run(37)),
            (column(0), column(3)),
            (column(12), run(192)),
            (blocks([9, 1, 4, 2]), blocks([0, 3, 15, 4])),
            (blocks([9, 1, 4, 2]), column(8)),
        ] {
            let batch = [("a", first), ("b", aside.view()), ("c", second)];
            assert_fails(
                reader.fetch_async(batch, &waiting()),
                InvalidArgument,
                &["\"a\"", "\"c\"", "overlap"],
            );
        }
        assert_fails(reader.fetch([("a", run(0)), ("a", run(0))], &waiting()), InvalidArgument, &["0 and 1"]);
        assert_still_usable(site, &reader);
        [&target, &aside].into_iter().for_each(Buffer::assert_untouched);
        for views in [[run(0), run(64), run(128)], [blocks([9, 1, 4, 2]), blocks([0, 5, 8, 6]), column(12)]] {
            let batch = || ["a", "b", "c"].into_iter().zip(views.clone());
            reader.fetch(batch(), &waiting()).unwrap();
            batch().for_each(|(key, view)| assert_same(&view.to_vec(), &Payload::of(key, 0).bytes(64), key));
        }
    });
}

#[test]
fn views_that_reach_outside_their_tensor_are_refused() {
    scenario(|site| {
        let view = site.target(4 * 37 * 5).shaped(DType::F32, &[37, 5]);
        let cases: [(_, &[&str]); 12] = [
            (view.blocks(&[0, 41], 0), &["41", "37"]),
            (view.blocks(&[37], 0), &["37"]),
            (view.blocks(&[3, -1], 0), &["-1"]),
            (view.blocks(&[i64::MIN], 1), &["-9223372036854775808"]),
            (view.blocks(&[0], 2), &["axis", "2"]),
            (view.layer(37), &["37"]),
            (view.shard(&[4, 0], &[40, 5]), &["[4, 0]", "[40, 5]"]),
            (view.shard(&[u64::MAX, 0], &[40, 5]), &["[40, 5]"]),
            (view.shard(&[0], &[37, 5]), &["[0]"]),
            (view.raw(741, None, None), &["741", "740"]),
            (view.raw(700, Some(41), None), &["740"]),
            (view.raw(2, Some(u64::MAX), None), &["740"]),
        ];
        for (outcome, mentions) in cases {
            assert_fails(outcome, InvalidArgument, mentions);
        }
    });
}

#[test]
fn layers_that_differ_cannot_be_stacked() {
    scenario(|site| {
        let (peer, buffer) = (site.peer(), site.target(48));
        let first = buffer.shaped(DType::F32, &[3, 4]);
        let other_dtype = [first.clone(), buffer.shaped(DType::I32, &[3, 4])];
        assert_fails(peer.register(&other_dtype), InvalidArgument, &["float32", "int32"]);
        let other_shape = [first, buffer.shaped(DType::F32, &[4, 3])];
        assert_fails(View::stack(&other_shape), InvalidArgument, &["[3, 4]", "[4, 3]"]);
        assert_fails(View::stack(&[]), InvalidArgument, &["layer"]);
    });
}

#[test]
fn descriptions_that_overflow_or_contradict_themselves_are_refused() {
    scenario(|site| {
        let buffer = site.target(64);
        let describe = |data: *mut u8, shape: &[u64], strides: Option<&[i64]>| {
            // SAFETY: every description below is refused, and none is read or written through.
            unsafe { View::from_raw(data, DType::F32, shape, strides, true, None) }
        };
        let (data, top) = (buffer.as_ptr(), (usize::MAX - 7) as *mut u8);
        let one = buffer.strided(0, DType::F32, &[1, 1], &[4, 4]);
        let overflowing = [
            describe(data, &[1 << 62], None),
            describe(data, &[1 << 32, 1 << 32], None),
            describe(data, &[1 << 40, 1 << 40], Some(&[0, 0])),
            describe(data, &[3], Some(&[i64::MAX])),
            describe(data, &[2], Some(&[i64::MIN])),
            describe(top, &[4], None),
            one.shard(&[0, 0], &[1 << 40, 1 << 40]),
            one.raw(0, None, Some(u64::MAX)),
            Tensor::empty(DType::F32, &[u64::MAX, 2]).map(|tensor| tensor.view()),
        ];
        for (index, outcome) in overflowing.into_iter().enumerate() {
            let error = outcome.expect_err(&format!("case {index} was accepted"));
            assert!([InvalidArgument, LimitExceeded].contains(&error.kind()), "{error}");
        }
        assert_fails(describe(std::ptr::null_mut(), &[1], None), InvalidArgument, &[]);
        assert_fails(describe(data, &[2, 2], Some(&[4])), InvalidArgument, &["strides"]);
        assert_fails(describe(data, &[1; limits::DIMS_MAX + 1], None), LimitExceeded, &["16"]);
        let too_few_bytes = View::from_bytes(vec![0; 15], DType::F32, &[4]);
        assert_fails(too_few_bytes, InvalidArgument, &["15", "16"]);
        assert_fails(buffer.view().copy_from(&[0; 63]), InvalidArgument, &["63", "64"]);
        assert_fails("float33".parse::<DType>(), InvalidArgument, &["float33"]);
        assert_fails("pigeon".parse::<Transport>(), InvalidArgument, &["pigeon", "tcp"]);
        buffer.assert_untouched();
    });
}

#[test]
fn more_memory_than_the_machine_has_is_out_of_memory() {
    const PETABYTE: u64 = 1 << 50;
    scenario(|site| {
        assert_fails(Tensor::empty(DType::U8, &[PETABYTE >> 6]), ErrorKind::OutOfMemory, &[]);
        let [owner, reader] = site.peers();
        let vast = site.target(1).strided(0, DType::U8, &[PETABYTE], &[0]);
        owner.publish([("vast", vast)], &version(0)).unwrap();
        assert_fails(reader.get(["vast"], &waiting()), ErrorKind::OutOfMemory, &["vast"]);
        assert_still_usable(site, &reader);
    });
}

#[test]
fn every_verb_refuses_a_bad_key_before_it_acts_on_the_good_ones() {
    scenario(|site| {
        let (peer, buffer) = (site.peer(), site.target(SMALL));
        site.publish(&peer, "kept", 0, SMALL);
        let long = "k".repeat(limits::KEY_BYTES_MAX + 1);
        let cases = [
            ("", InvalidArgument, "empty"),
            ("a\0b", InvalidArgument, "NUL"),
            (&long, LimitExceeded, "4096"),
        ];
        for (bad, kind, cause) in cases {
            let batch = |good| [(good, buffer.view()), (bad, site.target(SMALL).view())];
            let keys = ["kept", bad];
            let outcomes = [
                peer.publish_async(batch("new"), &version(0)),
                peer.send(batch("new"), PATIENCE, &version(0)),
                peer.fetch_async(batch("kept"), &waiting()),
                peer.get_async(keys, &waiting()),
                peer.skip_async(keys, &waiting()),
                peer.withdraw_async(keys, None, std::time::Duration::ZERO),
                peer.delete_async(keys, None),
                peer.exists_async(keys, None, std::time::Duration::ZERO),
                peer.stat_async(keys, None),
            ];
            for outcome in outcomes {
                assert_fails(outcome, kind, &[cause]);
            }
        }
        assert_eq!(peer.exists(["kept", "new"], None, std::time::Duration::ZERO).unwrap(), [true, false]);
        assert!(!buffer.is_in_use());
        buffer.assert_untouched();
        assert_still_usable(site, &peer);
    });
}

#[test]
fn options_and_batches_past_their_limits_are_refused_with_the_limit_named() {
    scenario(|site| {
        let (peer, buffer) = (site.peer(), site.target(SMALL));
        let batch = || [("key", buffer.view())];
        let long_meta = version(0).meta(vec![0; limits::META_BYTES_MAX + 1]);
        assert_fails(peer.publish(batch(), &long_meta), LimitExceeded, &["meta", "1024"]);
        let crowd = waiting().readers(limits::READERS_MAX + 1);
        assert_fails(peer.fetch(batch(), &crowd), LimitExceeded, &["readers", "65536"]);
        let late = version(limits::VERSION_MAX + 1);
        assert_fails(peer.publish(batch(), &late), InvalidArgument, &["version"]);
        let keys = std::iter::repeat_n("key", limits::BATCH_KEYS_MAX + 1);
        assert_fails(peer.exists(keys, None, std::time::Duration::ZERO), LimitExceeded, &["1048576"]);
        let blocks = buffer.view().blocks(&vec![0; limits::BLOCKS_MAX + 1], 0);
        assert_fails(blocks, LimitExceeded, &["16777216"]);

        assert_fails(peer.fetch(batch(), &waiting().readers(0)), InvalidArgument, &["readers"]);
        assert_fails(peer.skip(["key"], &waiting().relay(true)), InvalidArgument, &["relay"]);
        let range = [("key", buffer.view().raw(0, None, Some(8)).unwrap())];
        assert_fails(peer.publish(range, &version(0)), InvalidArgument, &["source", "offset"]);
        assert!(!exists(&peer, "key"));
        assert_still_usable(site, &peer);
    });
}
