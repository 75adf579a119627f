//! The waiting best-fit allocator.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use tensorwire::{Pool, parse_size};

use super::fixture::*;

fn take(pool: &Pool, len_bytes: usize, wait: Duration) -> tensorwire::Result<Tensor> {
    pool.empty(DType::U8, &[len_bytes as u64], wait)
}

#[track_caller]
fn assert_all_free(pool: &Pool) {
    let stats = pool.stats().unwrap();
    assert_eq!(
        (stats.free_bytes, stats.largest_hole_bytes, stats.waiting),
        (stats.len_bytes, stats.len_bytes, 0)
    );
}

#[test]
fn threads_that_each_need_the_whole_region_take_turns_at_its_base() {
    let (pool, start, left) = (Pool::new(MIB as u64).unwrap(), Barrier::new(4), AtomicU64::new(4));
    let base = take(&pool, MIB, Duration::ZERO).unwrap().as_ptr().addr();
    thread::scope(|scope| {
        for turn in 0..4 {
            let (pool, start, left) = (&pool, &start, &left);
            scope.spawn(move || {
                start.wait();
                let piece = promptly(|| take(pool, MIB - 1, PATIENCE)).unwrap();
                assert_eq!(piece.as_ptr().addr(), base);
                piece.view().copy_from(&Payload::of("turn", turn).bytes(MIB - 1)).unwrap();
                let others = left.fetch_sub(1, Ordering::SeqCst) - 1;
                eventually("the others wait", || pool.stats().unwrap().waiting == others);
                assert_tensor_holds(&piece, "turn", turn, MIB - 1);
            });
        }
    });
    assert_all_free(&pool);
}

#[test]
fn an_impossible_size_is_refused_at_once_and_the_pool_stays_usable() {
    let pool = Pool::new(MIB as u64).unwrap();
    assert_fails(promptly(|| take(&pool, 1 << 40, PATIENCE)), ErrorKind::OutOfMemory, &["1099511627776"]);
    assert!(pool.empty(DType::F32, &[u64::MAX, 2], PATIENCE).is_err());
    assert_eq!(pool.empty(DType::F32, &[512, 512], Duration::ZERO).unwrap().len_bytes(), MIB as u64);
    assert_all_free(&pool);
}

#[test]
fn the_smallest_hole_is_used_from_its_low_end_and_a_shortage_is_described() {
    let pool = Pool::new(8 * KIB as u64).unwrap();
    let [wide, _first, narrow, _second] = [4, 1, 2, 1].map(|n| take(&pool, n * KIB, Duration::ZERO).unwrap());
    let (narrow_start, view) = (narrow.as_ptr(), narrow.view());
    drop((wide, narrow));
    assert_eq!(pool.stats().unwrap().free_bytes, 4096, "a view keeps its piece");
    drop(view);
    let start = Instant::now();
    assert_fails(take(&pool, 5000, MOMENT), ErrorKind::OutOfMemory, &["5000", "6144", "4096"]);
    assert!(start.elapsed() >= MOMENT);
    assert_eq!(take(&pool, KIB, Duration::ZERO).unwrap().as_ptr(), narrow_start);
}

#[test]
fn a_large_request_is_served_before_the_small_ones_behind_it() {
    let pool = Pool::new(8 * KIB as u64).unwrap();
    let request = |len_bytes: usize| pool.request(DType::U8, &[len_bytes as u64], PATIENCE).unwrap();
    let pieces: Vec<_> = (0..8).map(|_| take(&pool, KIB, Duration::ZERO).unwrap()).collect();
    let (large, mut small) = (request(8 * KIB), Vec::new());
    for piece in pieces {
        assert!(large.wait(Duration::ZERO).is_none());
        drop(piece);
        small.push(request(KIB));
        assert_fails(take(&pool, 1, Duration::ZERO), ErrorKind::OutOfMemory, &[]);
    }
    let whole = large.wait(PROMPTLY).unwrap().unwrap();
    assert!(small.iter().all(|request| request.wait(Duration::ZERO).is_none()));
    drop((whole, large));
    let served: Vec<_> = small.iter().map(|request| request.wait(PROMPTLY).unwrap().unwrap()).collect();
    assert!(served.is_sorted_by_key(Tensor::as_ptr));
}

#[test]
fn the_next_request_is_tried_as_soon_as_the_first_times_out_or_leaves() {
    let pool = Pool::new(2 * KIB as u64).unwrap();
    let _held = take(&pool, KIB, Duration::ZERO).unwrap();
    let expiring = pool.request(DType::U8, &[2048], MOMENT).unwrap();
    promptly(|| take(&pool, KIB, PATIENCE)).unwrap();
    assert_fails(expiring.wait(PROMPTLY).unwrap(), ErrorKind::OutOfMemory, &["2048"]);

    let leaving = pool.request(DType::U8, &[2048], PATIENCE).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| promptly(|| take(&pool, KIB, PATIENCE)).map(drop).unwrap());
        eventually("both wait", || pool.stats().unwrap().waiting == 2);
        drop(leaving);
    });
}

#[test]
fn a_free_that_races_a_failing_request_always_wakes_it() {
    let (pool, start) = (Pool::new(KIB as u64).unwrap(), Barrier::new(2));
    for _ in 0..500 {
        let held = take(&pool, KIB, Duration::ZERO).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                start.wait();
                drop(held);
            });
            start.wait();
            promptly(|| take(&pool, KIB, PATIENCE)).unwrap();
        });
    }
    assert_all_free(&pool);
}

#[test]
fn pieces_are_mapped_by_readers_and_outlive_their_pool() {
    on_paths(&[Path::Mapped], |site| {
        let [owner, reader] = site.peers();
        let pool = Pool::new(4 * MIB as u64).unwrap();
        let (_first, piece) = (take(&pool, 1, PATIENCE).unwrap(), take(&pool, LARGE, PATIENCE).unwrap());
        drop(pool);
        piece.view().copy_from(&Payload::of("piece", 0).bytes(LARGE)).unwrap();
        owner.publish([("piece", piece.view())], &version(0)).unwrap();
        site.read(&reader, "piece", LARGE);
        site.assert_path_taken(&reader);
    });
}

/// Frees every other piece and refills the holes, then checks that no two pieces share a byte.
fn keep_pieces_apart(count: u64) {
    let len_bytes = |index: u64| 1 + Payload::of("size", 0).word(index) as usize % 256;
    let pool = Pool::new(count * 256).unwrap();
    let filled = |index| {
        let piece = take(&pool, len_bytes(index), Duration::ZERO).unwrap();
        piece.view().copy_from(&Payload::of("piece", index).bytes(len_bytes(index))).unwrap();
        (index, piece)
    };
    let mut pieces: Vec<_> = (0..count).map(filled).collect();
    pieces.retain(|(index, _)| index % 2 == 0);
    pieces.extend((count..count + count / 2).map(filled));
    pieces.iter().for_each(|(index, piece)| assert_tensor_holds(piece, "piece", *index, len_bytes(*index)));
    drop(pieces);
    assert_all_free(&pool);
}

#[test]
fn thousands_of_live_pieces_stay_apart_and_merge_again() {
    keep_pieces_apart(10_000);
}

#[test]
#[ignore = "full size: make test-full"]
fn a_million_live_pieces_stay_apart_and_merge_again() {
    keep_pieces_apart(1_000_000);
}

#[test]
fn sizes_are_read_in_binary_and_decimal_units() {
    for (text, bytes) in [("4096", 4096), ("1GiB", 1 << 30), ("512 MiB", 512 << 20), ("1.5GB", 1_500_000_000)]
    {
        assert_eq!(parse_size(text).unwrap(), bytes);
    }
    for text in ["", "-1", "lots", "1 parsec", "99999999999999999999999"] {
        assert_fails(parse_size(text), ErrorKind::InvalidArgument, &["512MiB"]);
    }
}
