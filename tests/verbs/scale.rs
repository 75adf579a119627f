//! Long keys, large batches, many blocks, huge tensors, and many threads and processes at once.

use crate::harness::*;

#[test]
fn keys_of_1_100_bytes_and_of_the_longest_length_work_with_every_verb() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let [owner, reader] = site.peers();
        for len_bytes in [1100, limits::KEY_BYTES_MAX] {
            let prefix = "é".repeat(len_bytes / 2 - 1);
            let keys = [prefix.clone() + "/a", prefix.clone() + "/b"];
            site.publish(&owner, &keys[0], 0, SMALL);
            let sent = site.send(&owner, &keys[1], LARGE);
            site.read(&reader, &keys[0], SMALL);
            site.read(&reader, &keys[1], LARGE);
            ended(&sent).unwrap();
            assert_eq!(*reader.list(&prefix).unwrap()[0].key, keys[0]);
            reader.delete(&keys, None).unwrap();
            assert_eq!(reader.exists(&keys, None, std::time::Duration::ZERO).unwrap(), [false; 2]);
        }
    });
}

/// Publishes, lists, fetches and deletes `count` keys, each in one call.
fn move_many_keys(site: &Site, count: usize, key_bytes: usize) {
    const SIZE: usize = 256;
    let keys: Vec<_> = (0..count).map(|index| format!("{index:0key_bytes$}")).collect();
    let (source, target) = (site.source("all", 0, count * SIZE), site.target(count * SIZE));
    let pieces = |buffer: &Buffer| {
        let rows = buffer.shaped(DType::U8, &[count as u64, SIZE as u64]);
        keys.iter().zip((0..).map(move |row| rows.layer(row).unwrap())).take(count)
    };
    let [owner, reader] = site.peers();
    owner.publish(pieces(&source), &version(0)).unwrap();
    assert!(reader.list("").unwrap().iter().map(|stat| &*stat.key).eq(&keys));

    let receipt = reader.fetch(pieces(&target), &not_waiting()).unwrap();
    assert_eq!((receipt.keys.len(), receipt.bytes), (count, (count * SIZE) as u64));
    target.assert_holds(Payload::of("all", 0));

    let (deleted, withdrawn) = keys.split_at(count / 2);
    reader.delete(deleted, None).unwrap();
    let found = reader.exists(&keys, None, std::time::Duration::ZERO).unwrap();
    assert!(found.into_iter().eq((0..count).map(|index| index >= count / 2)));
    owner.withdraw(withdrawn, None, std::time::Duration::ZERO).unwrap();
    eventually("all is released", || !source.is_in_use());
}

#[test]
fn one_call_takes_100_000_keys() {
    on_paths(&[Path::Mapped, Path::Tcp], |site| move_many_keys(site, 100_000, 8));
}

#[test]
fn one_call_takes_more_key_bytes_than_a_frame_holds() {
    const COUNT: usize = limits::FRAME_BYTES_MAX / limits::KEY_BYTES_MAX + 500;
    on_paths(&[Path::Tcp], |site| move_many_keys(site, COUNT, limits::KEY_BYTES_MAX));
}

#[test]
#[ignore = "full size: make test-full"]
fn one_call_takes_100_000_keys_of_1_100_bytes() {
    at_full_size(|site| move_many_keys(site, 100_000, 1100));
}

#[test]
#[ignore = "full size: make test-full"]
fn one_call_takes_the_largest_batch() {
    at_full_size(|site| move_many_keys(site, limits::BATCH_KEYS_MAX, 8));
}

/// Moves `count` blocks, which each side scatters in its own way.
fn move_many_blocks(site: &Site, count: usize, block_bytes: usize) {
    // Multiplying by a prime that does not divide the count permutes the ids.
    let scatter = |prime| Vec::from_iter((0..count as i64).map(|id| id * prime % count as i64));
    let (from, to) = (scatter(7919), scatter(104_729));
    let (source, target) = (site.source("pool", 0, count * block_bytes), site.target(count * block_bytes));
    let blocks = |buffer: &Buffer, ids| {
        let pool = buffer.shaped(DType::U8, &[count as u64, block_bytes as u64]);
        [("blocks", pool.blocks(ids, 0).unwrap())]
    };
    let [owner, reader] = site.peers();
    owner.publish(blocks(&source, &from), &version(0)).unwrap();
    reader.fetch(blocks(&target, &to), &waiting()).unwrap();

    let (stored, landed) = (source.bytes(), target.bytes());
    let block = |id: i64| id as usize * block_bytes..(id as usize + 1) * block_bytes;
    for (&from, &to) in from.iter().zip(&to) {
        assert_same(&landed[block(to)], &stored[block(from)], format_args!("block {to}"));
    }
}

#[test]
fn one_call_takes_1_000_000_blocks() {
    on_every_path(|site| move_many_blocks(site, 1_000_000, 8));
}

#[test]
fn a_fetch_of_100_000_blocks_is_submitted_without_waiting_for_its_owner() {
    const SHAPE: [u64; 2] = [100_000, 256];
    const LEN_BYTES: usize = (SHAPE[0] * SHAPE[1]) as usize;
    on_every_path(|site| {
        let owner = site.spawn(|site, parent| {
            let (peer, source) = (site.peer(), site.source("pool", 0, LEN_BYTES));
            peer.publish([("pool", source.shaped(DType::U8, &SHAPE))], &version(0)).unwrap();
            parent.say("published");
            parent.expect("finish");
        });
        owner.expect("published");
        owner.stop();
        let (reader, target) = (site.peer(), site.target(LEN_BYTES));
        let blocks = target.shaped(DType::U8, &SHAPE).blocks(&Vec::from_iter((0..SHAPE[0] as i64).rev()), 0);
        let op = promptly(|| reader.fetch_async([("pool", blocks.unwrap())], &waiting()).unwrap());
        assert_running(&op);
        owner.resume();
        ended(&op).unwrap();
        let landed = Vec::from_iter(target.bytes().rchunks(SHAPE[1] as usize).flatten().copied());
        assert_same(&landed, &Payload::of("pool", 0).range(0, LEN_BYTES), "the blocks");
        owner.finish();
    });
}

#[test]
fn one_long_run_scatters_into_more_blocks_than_one_system_call_takes() {
    const COUNT: usize = 5000;
    const BLOCK: usize = 300;
    on_every_path(|site| {
        let shape = [COUNT as u64, BLOCK as u64];
        let (source, target) = (site.source("run", 0, COUNT * BLOCK), site.target(COUNT * BLOCK));
        let [owner, reader] = site.peers();
        owner.publish([("run", source.shaped(DType::U8, &shape))], &version(0)).unwrap();
        let reversed = target.shaped(DType::U8, &shape).blocks(&Vec::from_iter((0..COUNT as i64).rev()), 0);
        reader.fetch([("run", reversed.unwrap())], &waiting()).unwrap();
        let expected = Vec::from_iter(source.bytes().rchunks(BLOCK).flatten().copied());
        assert_same(&target.bytes(), &expected, "the blocks");
        site.assert_path_taken(&reader);
    });
}

#[test]
#[ignore = "full size: make test-full"]
fn one_call_takes_1_000_000_blocks_of_256_bytes_and_the_most_blocks_allowed() {
    at_full_size(|site| {
        move_many_blocks(site, 1_000_000, 256);
        let observer = site.peer();
        eventually("the key goes", || !exists(&observer, "blocks"));
        move_many_blocks(site, limits::BLOCKS_MAX, 4);
    });
}

fn move_huge_tensor(site: &Site, len_bytes: usize) {
    let (owner, _) = site.spawn_owner(&[("huge", len_bytes)]);
    let reader = site.peer();
    site.read(&reader, "huge", len_bytes);
    site.assert_path_taken(&reader);

    let (tail, from) = (site.target(LARGE), len_bytes - LARGE);
    let range = tail.view().raw(0, None, Some(from as u64)).unwrap();
    reader.fetch([("huge", range)], &waiting()).unwrap();
    assert_same(&tail.bytes(), &Payload::of("huge", 0).range(from, LARGE), "the tail");
    owner.finish();
}

#[test]
#[ignore = "full size: make test-full"]
fn a_tensor_of_2_gib_and_a_byte_arrives_whole() {
    at_full_size(|site| move_huge_tensor(site, (2 << 30) + 1));
}

#[test]
#[ignore = "full size: make test-full"]
fn a_tensor_of_4_gib_and_a_byte_arrives_whole() {
    at_full_size(|site| move_huge_tensor(site, (4 << 30) + 1));
}

#[test]
fn offsets_past_4_gib_are_not_truncated() {
    const PITCH: usize = (4 << 30) + 4096;
    const ROW: usize = LARGE;
    // Ordinary memory costs nothing until it is touched; a `Tensor` of this size would.
    on_paths(&[Path::Readv, Path::Ring, Path::Tcp], |site| {
        let [source, target] = [(); 2].map(|()| Buffer::ordinary(PITCH + ROW));
        let rows =
            |buffer: &Buffer| [("rows", buffer.strided(0, DType::U8, &[2, ROW as u64], &[PITCH as i64, 1]))];
        let expected = [0, 1].map(|row| Payload::of("rows", row).bytes(ROW));
        source.write(0, &expected[0]);
        source.write(PITCH, &expected[1]);
        let [owner, reader] = site.peers();
        owner.publish(rows(&source), &version(0)).unwrap();
        reader.fetch(rows(&target), &waiting()).unwrap();
        assert_same(&target.read(0, ROW), &expected[0], "the first row");
        assert_same(&target.read(PITCH, ROW), &expected[1], "the second row");
    });
}

/// Eight threads share two peers, and use them in both directions with every kind of verb.
fn share_peers_among_threads(site: &Site, rounds: u64) {
    let peers = site.peers::<2>();
    let work = |thread: usize| {
        let (owner, reader) = (&peers[thread % 2], &peers[thread / 2 % 2]);
        let key = format!("thread/{thread}");
        for round in 0..rounds {
            let choice = Payload::of(&key, round).word(0) as usize;
            let size = [1, SMALL, 70 * KIB, 300 * KIB][choice % 4];
            let batch = [(&key, site.source(&key, round, size).view())];
            let op = match choice / 4 % 3 {
                0 => owner.send(batch, PATIENCE, &version(round)),
                _ => owner.publish_async(batch, &version(round)),
            };
            assert_eq!(site.fetch(reader, &key, size, &waiting().version(round)), Ok(round));
            ended(&op.unwrap()).unwrap();
            drop(reader.get_async([&key], &waiting()).unwrap());
            match choice / 12 % 2 {
                0 => owner.withdraw([&key], None, PATIENCE).unwrap(),
                _ => reader.delete([&key], None).unwrap(),
            }
        }
    };
    std::thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || work(thread));
        }
    });
    for peer in &peers {
        let stats = peer.stats().unwrap();
        assert_eq!((stats.offers, stats.ops), (0, 0));
    }
}

#[test]
fn many_threads_share_a_peer() {
    on_every_path(|site| share_peers_among_threads(site, 40));
}

#[test]
#[ignore = "full size: make test-full"]
fn many_threads_share_a_peer_for_thousands_of_rounds() {
    at_full_size(|site| share_peers_among_threads(site, 4000));
}

#[test]
fn processes_that_all_send_to_each_other_at_once_get_their_bytes() {
    const RANKS: usize = 4;
    on_every_path(|site| {
        let spawn = |rank| {
            site.spawn_with(rank, |site, _, rank: usize| {
                let peer = site.peer();
                for (round, size) in [4 * MIB, SMALL, 70 * KIB, 1].into_iter().enumerate() {
                    let key = |from, to| format!("{round}: {from} to {to}");
                    let sends = Vec::from_iter((0..RANKS).map(|to| site.send(&peer, &key(rank, to), size)));
                    let targets = Vec::from_iter((0..RANKS).map(|from| (key(from, rank), site.target(size))));
                    let batch = targets.iter().map(|(key, target)| (key, target.view()));
                    peer.fetch(batch, &waiting()).unwrap();
                    for ((key, target), send) in targets.iter().zip(&sends) {
                        target.assert_holds(Payload::of(key, 0));
                        ended(send).unwrap();
                    }
                }
            })
        };
        Vec::from_iter((0..RANKS).map(spawn)).into_iter().for_each(Process::join);
    });
}
