//! What the collectives compute, and what they do when the ranks disagree.

use super::*;

/// Far from integers, so that another order of summing gives other bits.
fn element(rank: u32, index: usize) -> f32 {
    (Payload::of("e", rank.into()).word(0).wrapping_mul(index as u64 + 1) >> 40) as f32 / 1000.0 - 8000.0
}

fn elements(rank: u32, count: usize) -> Vec<f32> {
    let first = Vec::from_iter((0..count.min(1009)).map(|index| element(rank, index)));
    first.into_iter().cycle().take(count).collect()
}

fn sums(size: u32, count: usize) -> Vec<f32> {
    let add = |sums: Vec<f32>, more: Vec<f32>| sums.iter().zip(more).map(|(sum, next)| sum + next).collect();
    (0..size).map(|rank| elements(rank, count)).reduce(add).unwrap()
}

fn run_every_collective(site: &Site, ranks: &[Rank], count: usize) {
    let size = ranks.len() as u32;
    let whole = count * ranks.len();
    let (summed, gathered) =
        (sums(size, whole), Vec::from_iter((0..size).flat_map(|rank| elements(rank, count))));
    together(ranks, |rank| {
        let (own, root) = (rank.rank(), size - 1);
        let own_part = own as usize * count..(own as usize + 1) * count;
        let (input, out) = (floats(site, elements(own, whole)), floats(site, vec![0.0; whole]));
        let part = floats(site, elements(own, count));

        rank.all_gather(&out, &part).unwrap();
        assert!(values(&out) == gathered);
        rank.broadcast(&part, root).unwrap();
        assert!(values(&part) == elements(root, count));
        rank.all_to_all(&out, &input, None, None).unwrap();
        assert!(
            values(&out)
                == Vec::from_iter(
                    (0..size).flat_map(|from| elements(from, whole)[own_part.clone()].to_vec())
                )
        );
        rank.reduce_scatter(&part, &input, ReduceOp::Sum).unwrap();
        assert!(values(&part) == summed[own_part]);
        rank.all_reduce(&input, ReduceOp::Sum).unwrap();
        assert!(values(&input) == summed);
    });
}

#[test]
fn every_collective_gives_the_bits_of_a_sum_in_rank_order() {
    on_every_path(|site| {
        let (one, two, five) =
            (ranks::<1>(site), ranks_named::<2>(site, "two"), ranks_named::<5>(site, "five"));
        for count in [0, 1, 1000, 20_001] {
            [&one[..], &two, &five].into_iter().for_each(|ranks| run_every_collective(site, ranks, count));
        }
        run_every_collective(site, &two, 300_001);
    });
}

#[test]
fn parts_that_together_exceed_the_cache_land_whole() {
    scenario(|site| run_every_collective(site, &ranks::<2>(site), 1_100_001));
}

#[test]
fn a_reduction_takes_strided_and_unaligned_views_and_counts_that_do_not_divide() {
    scenario(|site| {
        together(&ranks::<3>(site), |rank| {
            for (count, offset, stride) in [(2, 0, 8), (5, 1, 4), (200_003, 0, 8), (200_003, 1, 4)] {
                let buffer = site.target(count * 8 + 1);
                let view = buffer.strided(offset, DType::F32, &[count as u64], &[stride]);
                view.copy_from(&floats(site, elements(rank.rank(), count)).to_vec()).unwrap();
                rank.all_reduce(&view, ReduceOp::Sum).unwrap();
                assert!(values(&view) == sums(3, count));
                assert_eq!(buffer.read(if offset == 0 { 4 } else { 0 }, 1), [MARKER]);
            }
        });
    });
}

#[test]
fn gathering_and_scattering_work_in_place() {
    scenario(|site| {
        together(&ranks::<3>(site), |rank| {
            let buffer = site.buffer(3 * 40_000);
            let whole = buffer.shaped(DType::F32, &[3, 10_000]);
            whole.copy_from(&floats(site, elements(rank.rank(), 30_000)).to_vec()).unwrap();
            let own = whole.layer(rank.rank().into()).unwrap();
            rank.reduce_scatter(&own, &whole, ReduceOp::Sum).unwrap();
            rank.all_gather(&whole, &own).unwrap();
            assert!(values(&whole) == sums(3, 30_000));
        });
    });
}

#[test]
fn integers_wrap_halves_are_rounded_once_and_a_nan_is_passed_on() {
    scenario(|site| {
        together(&ranks::<3>(site), |rank| {
            let reduced = |dtype: DType, by_rank: [u32; 3], op| {
                let len = dtype.size_bytes() as usize;
                let buffer = site.buffer(len);
                buffer.write(0, &by_rank[rank.rank() as usize].to_le_bytes()[..len]);
                rank.all_reduce(&buffer.shaped(dtype, &[]), op).unwrap();
                buffer.bytes().iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte))
            };
            assert_eq!(reduced(DType::U8, [200, 100, 1], ReduceOp::Sum), 45);
            assert_eq!(reduced(DType::I16, [300, 300, 2], ReduceOp::Product), 180_000 % 65_536);
            assert_eq!(reduced(DType::I8, [1, 0xFF, 2], ReduceOp::Min), 0xFF);
            assert_eq!(reduced(DType::U8, [1, 0xFF, 2], ReduceOp::Max), 0xFF);
            // 2048 + 1 + 1 and 256 + 1 + 1, where each 1 alone would be rounded away.
            assert_eq!(reduced(DType::F16, [0x6800, 0x3C00, 0x3C00], ReduceOp::Sum), 0x6801);
            assert_eq!(reduced(DType::BF16, [0x4380, 0x3F80, 0x3F80], ReduceOp::Sum), 0x4381);
            for (op, nan_rank) in
                [(ReduceOp::Min, 0), (ReduceOp::Min, 2), (ReduceOp::Max, 0), (ReduceOp::Max, 1)]
            {
                let by_rank = [0, 1, 2].map(|rank| if rank == nan_rank { f32::NAN } else { 1.0 }.to_bits());
                assert!(f32::from_bits(reduced(DType::F32, by_rank, op)).is_nan());
            }
        });
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_thread_that_flushes_subnormals_to_zero_gets_the_same_bits() {
    scenario(|site| {
        together(&ranks::<2>(site), |rank| {
            let (view, flushing) = (floats(site, [f32::from_bits(1)]), 0x9FC0u32);
            // SAFETY: it changes only how this thread treats subnormals, and the test computes with none.
            unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &flushing) };
            for _ in 0..10 {
                rank.all_reduce(&view, ReduceOp::Sum).unwrap();
            }
            assert_eq!(view.to_vec(), 1024u32.to_le_bytes());
        });
    });
}

#[test]
fn splits_may_be_uneven_or_empty() {
    on_every_path(|site| {
        together(&ranks::<3>(site), |rank| {
            let rows = |from: u32, to: u32| u64::from((from + 2 * to) % 3) * 3000;
            let part = |from, to| elements(from * 3 + to, rows(from, to) as usize);
            let (own, all) = (rank.rank(), [0, 1, 2]);
            let input = floats(site, all.into_iter().flat_map(|to| part(own, to)));
            let expected = Vec::from_iter(all.into_iter().flat_map(|from| part(from, own)));
            let out = floats(site, vec![0.0; expected.len()]);
            let (out_splits, in_splits) = (all.map(|from| rows(from, own)), all.map(|to| rows(own, to)));
            rank.all_to_all(&out, &input, Some(&out_splits), Some(&in_splits)).unwrap();
            assert!(values(&out) == expected);
        });
    });
}

#[test]
fn a_barrier_waits_for_the_last_rank_and_queued_collectives_keep_their_order() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        let ranks = ranks::<3>(site);
        let post = |rank: &Rank| {
            let view = floats(site, [rank.rank() as f32 + 1.0; 5000]);
            let ops = [
                rank.barrier_async(),
                rank.all_reduce_async(&view, ReduceOp::Max),
                rank.all_reduce_async(&view, ReduceOp::Sum),
            ];
            (ops.map(Result::unwrap), view)
        };
        let mut posted = vec![post(&ranks[0]), post(&ranks[1])];
        posted.iter().for_each(|(ops, _)| assert_running(&ops[0]));
        posted.push(post(&ranks[2]));
        for (ops, view) in posted {
            // Nobody waits in these, so the groups' own threads run them.
            eventually("they end", || ops.iter().all(Op::is_done));
            ops.iter().for_each(|op| drop(op.result().unwrap()));
            assert!(values(&view) == [9.0; 5000]);
        }
    });
}

#[test]
fn a_disagreement_is_a_mismatch_on_every_rank_and_the_group_goes_on() {
    on_paths(&[Path::Readv, Path::Tcp], |site| {
        together(&ranks::<3>(site), |rank| {
            let (odd, buffer, other) = (rank.rank() == 2, site.target(24), site.target(24));
            let (view, sum) = (buffer.shaped(DType::F32, &[6]), ReduceOp::Sum);
            let (ints, fewer) = (buffer.shaped(DType::I32, &[6]), view.blocks(&[0, 1, 2], 0).unwrap());
            let input = other.shaped(DType::F32, &[6]);
            for (outcome, mentions) in [
                (
                    if odd { rank.barrier() } else { rank.all_reduce(&view, sum) },
                    ["rank 2 called barrier", "all_reduce"],
                ),
                (rank.all_reduce(&view, if odd { ReduceOp::Max } else { sum }), ["max", "sum"]),
                (rank.broadcast(&view, odd.into()), ["root 0", "root 1"]),
                (rank.all_reduce(if odd { &ints } else { &view }, sum), ["int32", "float32"]),
                (
                    rank.broadcast(if odd { &fewer } else { &view }, 0),
                    ["6 elements", "rank 2 has 3 elements"],
                ),
                (rank.all_to_all(&view, &input, None, odd.then_some(&[1, 3, 2])), ["all_to_all", "rank"]),
            ] {
                assert_fails(outcome, ErrorKind::Mismatch, &mentions);
            }
            let refused = rank.all_to_all(&view, if odd { &view } else { &input }, None, None);
            let (kind, mention) =
                if odd { (ErrorKind::InvalidArgument, "overlaps") } else { (ErrorKind::Mismatch, "refused") };
            assert_fails(refused, kind, &[mention]);
            buffer.assert_untouched();
            let view = floats(site, [1.0]);
            rank.all_reduce(&view, sum).unwrap();
            assert_eq!(values(&view), [3.0]);
        });
    });
}
