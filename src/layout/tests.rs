//! The planner against a naive model, in which a view is the list of its bytes' addresses.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRng};

use super::device::confined;
use super::region::row_major;
use super::{Batch, CopyStep, DType, Destinations, Device, Layout, Plan, Region, Residence, SgList};
use crate::error::ErrorKind;

#[derive(Debug, Clone)]
struct Model {
    layout: Layout,
    addresses: Vec<u64>,
    /// Where each of those bytes belongs in the whole tensor.
    positions: Vec<u64>,
}

fn below(rng: &mut TestRng, end: u64) -> u64 {
    rng.next_u64() % end
}

fn shuffled(rng: &mut TestRng, len: u64) -> Vec<u64> {
    let mut values: Vec<_> = (0..len).collect();
    (1..values.len()).for_each(|at| values.swap(at, below(rng, at as u64 + 1) as usize));
    values
}

/// Every index of a shape, in row-major order.
fn indices(shape: &[u64]) -> Vec<Vec<u64>> {
    shape.iter().fold(vec![vec![]], |outer, &len| {
        outer.iter().flat_map(|prefix| (0..len).map(move |at| [&prefix[..], &[at]].concat())).collect()
    })
}

fn flat(index: &[u64], shape: &[u64]) -> u64 {
    index.iter().zip(row_major(shape)).map(|(at, stride)| at * stride).sum()
}

/// Strides of a permuted, padded and partly reversed tensor.
fn strides(rng: &mut TestRng, dtype: DType, shape: &[u64]) -> Vec<i64> {
    let (mut strides, mut span) = (vec![0; shape.len()], dtype.size_bytes() as i64);
    let dense = below(rng, 3) == 0;
    for dim in if dense { (0..shape.len() as u64).rev().collect() } else { shuffled(rng, shape.len() as u64) }
    {
        span += i64::from(!dense && below(rng, 4) == 0);
        strides[dim as usize] = if !dense && below(rng, 6) == 0 { -span } else { span };
        span *= shape[dim as usize].max(1) as i64;
    }
    strides
}

fn strided(rng: &mut TestRng, dtype: DType, shape: &[u64], strides: &[i64]) -> (Layout, Vec<u64>) {
    let base = (1 + below(rng, 1 << 24)) << 24;
    let addresses = indices(shape).into_iter().flat_map(|index| {
        let offset: i64 = index.iter().zip(strides).map(|(&at, stride)| at as i64 * stride).sum();
        (0..dtype.size_bytes()).map(move |byte| base.wrapping_add_signed(offset) + byte)
    });
    (Layout::strided(base, dtype, shape, Some(strides)).unwrap(), addresses.collect())
}

/// A view of this shape that names no byte twice, made by up to `depth` compositions.
fn view(rng: &mut TestRng, dtype: DType, shape: &[u64], depth: u32) -> (Layout, Vec<u64>) {
    let item = dtype.size_bytes() as usize;
    match if depth == 0 { 0 } else { below(rng, 4) } {
        1 if shape.first().is_some_and(|&count| count > 0) => {
            let (common, alike) = (strides(rng, dtype, &shape[1..]), below(rng, 2) == 0);
            let mut layer = |_| {
                let own = if alike { common.clone() } else { strides(rng, dtype, &shape[1..]) };
                strided(rng, dtype, &shape[1..], &own)
            };
            let (layers, addresses): (Vec<_>, Vec<_>) = (0..shape[0]).map(&mut layer).unzip();
            (Layout::stack(&layers.iter().collect::<Vec<_>>()).unwrap(), addresses.concat())
        }
        2 if !shape.is_empty() => {
            let (axis, mut pool) = (below(rng, shape.len() as u64) as usize, shape.to_vec());
            pool[axis] += below(rng, 3);
            let mut ids = shuffled(rng, pool[axis]);
            ids.truncate(shape[axis] as usize);
            if below(rng, 3) == 0 {
                ids.sort_unstable();
            }
            let (layout, all) = view(rng, dtype, &pool, depth - 1);
            let addresses = indices(shape).into_iter().flat_map(|mut index| {
                index[axis] = ids[index[axis] as usize];
                all[flat(&index, &pool) as usize * item..][..item].to_vec()
            });
            let addresses = addresses.collect();
            (layout.blocks(&ids.iter().map(|&id| id as i64).collect::<Vec<_>>(), axis).unwrap(), addresses)
        }
        3 => {
            let ((layout, all), index) =
                (view(rng, dtype, &[&[3], shape].concat(), depth - 1), below(rng, 3));
            (layout.layer(index).unwrap(), all[all.len() / 3 * index as usize..][..all.len() / 3].to_vec())
        }
        _ => {
            let strides = strides(rng, dtype, shape);
            strided(rng, dtype, shape, &strides)
        }
    }
}

fn shard(rng: &mut TestRng, dtype: DType, of: &[u64], region: &Region) -> Model {
    let (mut layout, addresses) = view(rng, dtype, &region.extent, 3);
    if region.extent[..] != *of || below(rng, 2) == 0 {
        layout = layout.shard(&region.origin, of).unwrap();
    }
    let positions = indices(&region.extent).into_iter().flat_map(|index| {
        let index: Vec<_> = index.iter().zip(&region.origin).map(|(at, origin)| at + origin).collect();
        (0..dtype.size_bytes()).map(move |byte| flat(&index, of) * dtype.size_bytes() + byte)
    });
    Model { layout, addresses, positions: positions.collect() }
}

fn raw(rng: &mut TestRng, total: u64, region: &Region, may_be_open: bool) -> Model {
    let (start, len, offset) = (region.origin[0], region.extent[0], below(rng, 5));
    let (mut layout, mut all) = view(rng, DType::I16, &[(offset + len) / 6 + 1, 3], 2);
    if below(rng, 2) == 0 {
        let (parts, addresses): (Vec<_>, Vec<_>) =
            (0..4).map(|part| view(rng, DType::F32, &[part, (offset + len) / 20 + 1], 2)).unzip();
        (layout, all) = (Layout::concat(&parts.iter().collect::<Vec<_>>()).unwrap(), addresses.concat());
    }
    let layout = match may_be_open && below(rng, 2) == 0 {
        true => layout.raw(offset, None, None).unwrap().raw(0, Some(len), Some(start)),
        false => layout.raw(offset, Some(len), None).unwrap().shard(&[start], &[total]),
    };
    let addresses = all[offset as usize..][..len as usize].to_vec();
    Model { layout: layout.unwrap(), addresses, positions: (start..start + len).collect() }
}

fn any_box(rng: &mut TestRng, shape: &[u64]) -> Region {
    let mut region = Region::whole(shape);
    for (dim, &len) in shape.iter().enumerate() {
        if below(rng, 2) == 0 {
            region.origin[dim] = below(rng, len / 2 + 1);
            let room = len - region.origin[dim];
            region.extent[dim] = room - below(rng, room / 2 + 1);
        }
    }
    region
}

/// Uneven and empty shards in any order, sometimes with a replica across them or with one missing.
fn offered_regions(rng: &mut TestRng, shape: &[u64]) -> Vec<Region> {
    let mut regions = vec![Region::whole(shape)];
    for _ in 0..if shape.is_empty() { 0 } else { below(rng, 5) } {
        let (which, dim) =
            (below(rng, regions.len() as u64) as usize, below(rng, shape.len() as u64) as usize);
        let (mut rest, cut) = (regions[which].clone(), below(rng, regions[which].extent[dim] + 1));
        regions[which].extent[dim] = cut;
        (rest.origin[dim], rest.extent[dim]) = (rest.origin[dim] + cut, rest.extent[dim] - cut);
        regions.push(rest);
    }
    match below(rng, 6) {
        0 => regions.push(any_box(rng, shape)),
        1 if regions.len() > 1 => drop(regions.pop()),
        _ => {}
    }
    shuffled(rng, regions.len() as u64).into_iter().map(|at| regions[at as usize].clone()).collect()
}

fn through_the_wire<T: serde::Serialize + serde::de::DeserializeOwned>(value: &T) -> T {
    postcard::from_bytes(&postcard::to_stdvec(value).unwrap()).unwrap()
}

fn bytes_of(runs: impl Iterator<Item = (u64, u64)>) -> Vec<u64> {
    runs.flat_map(|(address, len)| address..address + len).collect()
}

/// The source and target address of each byte.
fn moves_of(step: CopyStep) -> impl Iterator<Item = (u64, u64)> {
    (0..step.count as i64).flat_map(move |run| {
        let from = step.source.wrapping_add_signed(run * step.source_stride);
        let to = step.target.wrapping_add_signed(run * step.target_stride);
        (0..step.len).map(move |byte| (from + byte, to + byte))
    })
}

/// The moves of a copy that is split at random.
fn moves(rng: &mut TestRng, source: &SgList, target: &SgList) -> Vec<(u64, u64)> {
    let (mut moves, mut start) = (Vec::new(), 0);
    while start < source.len() {
        let end = source.len().min(start + 1 + below(rng, source.len() * 2));
        moves.extend(source.steps(start..end, target, start).flat_map(moves_of));
        start = end;
    }
    moves
}

fn check_transfer(rng: &mut TestRng) {
    let dtype = [DType::U8, DType::BF16, DType::F32][below(rng, 3) as usize];
    let shape: Vec<_> =
        (0..below(rng, 5)).map(|_| if below(rng, 40) == 0 { 0 } else { 1 + below(rng, 5) }).collect();
    let total = shape.iter().product::<u64>() * dtype.size_bytes();
    let sources: Vec<_> = match below(rng, 4) {
        0 => offered_regions(rng, &[total]).iter().map(|region| raw(rng, total, region, false)).collect(),
        _ => offered_regions(rng, &shape).iter().map(|region| shard(rng, dtype, &shape, region)).collect(),
    };
    let is_raw = below(rng, 4) == 0;
    let wanted = any_box(rng, if is_raw { std::slice::from_ref(&total) } else { &shape });
    let reader = if is_raw { raw(rng, total, &wanted, true) } else { shard(rng, dtype, &shape, &wanted) };

    reader.layout.ensure_disjoint().unwrap();
    assert_eq!(bytes_of(reader.layout.sg_list().runs(0..reader.layout.len_bytes())), reader.addresses);
    if let Some(start) = reader.layout.dense_address() {
        assert_eq!(bytes_of([(start, reader.layout.len_bytes())].into_iter()), reader.addresses);
    }
    assert!(reader.addresses.iter().all(|address| reader.layout.bounds().contains(address)));

    let footprint = reader.layout.footprint();
    let offered: Vec<_> = sources.iter().map(|source| source.layout.footprint()).collect();
    let plan = Plan::new(&footprint, &offered[0].spec).unwrap();
    let pieces = plan.cover(offered.iter().map(|offer| &offer.region));
    let is_offered = |position| sources.iter().any(|source| source.positions.contains(position));
    let covered = reader.positions.iter().all(is_offered);
    assert_eq!(pieces.is_some(), covered);

    let mut landed = Vec::new();
    for piece in pieces.iter().flatten() {
        let source = &sources[piece.source];
        let order =
            if source.layout.is_reorderable() { reader.layout.memory_order() } else { Default::default() };
        let (theirs, ours) = plan.selections(piece, &offered[piece.source].region, &order);
        let from = through_the_wire(&source.layout.select(&through_the_wire(&theirs)).unwrap());
        let to = reader.layout.select(&ours).unwrap();
        assert!(from.is_sound() && from.len() == to.len());
        assert!(postcard::to_stdvec(&from).unwrap().len() <= from.description_bytes());
        let moves = moves(rng, &from, &to);
        assert_eq!(bytes_of(from.runs(0..from.len())), moves.iter().map(|pair| pair.0).collect::<Vec<_>>());
        let position = |model: &Model, address| {
            model.positions[model.addresses.iter().position(|&own| own == address).unwrap()]
        };
        for (from, to) in moves {
            assert_eq!(position(source, from), position(&reader, to));
            landed.push(position(&reader, to));
        }
    }
    landed.sort_unstable();
    assert_eq!(landed, if covered { reader.positions } else { Vec::new() }, "each byte lands exactly once");
}

/// A few elements with any strides, which may repeat bytes, in a small range of addresses.
fn scattered(rng: &mut TestRng, unit: i64) -> Layout {
    let shape: Vec<_> = (0..below(rng, 4)).map(|dim| 1 + below(rng, if dim == 0 { 40 } else { 4 })).collect();
    let strides: Vec<_> =
        shape.iter().map(|_| (below(rng, 17) as i64 - 4) * unit + i64::from(below(rng, 9) == 0)).collect();
    let dtype = [DType::U8, DType::F16][below(rng, 2) as usize];
    Layout::strided(POOLS + below(rng, 40 * unit as u64), dtype, &shape, Some(&strides)).unwrap()
}

const POOLS: u64 = 1 << 20;

/// Layers of 2 x 12 blocks of one element, which are close together, and may even interleave.
fn pool(rng: &mut TestRng) -> Layout {
    let (spacing, strides) =
        ([2, 96, 200][below(rng, 3) as usize], [[48, 4], [4, 8], [-48, 4]][below(rng, 3) as usize]);
    let (places, count, base) = (shuffled(rng, 7), 2 + below(rng, 3) as usize, POOLS + 50 * below(rng, 8));
    let layer =
        |place| Layout::strided(base + place * spacing, DType::F16, &[2, 12], Some(&strides)).unwrap();
    let layers: Vec<_> = places[..count].iter().map(layer).collect();
    Layout::stack(&layers.iter().collect::<Vec<_>>()).unwrap()
}

fn check_overlap(rng: &mut TestRng) {
    let (pools, unit, kinds) =
        ([pool(rng), pool(rng)], [2, 7, 16, 60][below(rng, 4) as usize], below(rng, 3));
    let simple = |rng: &mut TestRng| {
        if kinds == 0 || (kinds == 1 && below(rng, 3) == 0) {
            return scattered(rng, unit);
        }
        let ids: Vec<_> = (0..1 + below(rng, 3)).map(|_| below(rng, 12) as i64).collect();
        let blocks = pools[usize::from(below(rng, 4) == 0)].blocks(&ids, 2).unwrap();
        if below(rng, 6) == 0 { blocks.layer(below(rng, 2)).unwrap() } else { blocks }
    };
    let composed = |rng: &mut TestRng| {
        let mut layout = simple(rng);
        if below(rng, 8) == 0 {
            layout = Layout::concat(&[&layout, &simple(rng)]).unwrap();
        }
        if below(rng, 4) == 0 {
            let offset = below(rng, layout.len_bytes());
            layout = layout.raw(offset, Some(below(rng, layout.len_bytes() - offset + 1)), None).unwrap();
        }
        if below(rng, 10) == 0 {
            layout.residence = Residence::new(Device::Cuda(below(rng, 2) as u32), Vec::new());
        }
        layout
    };
    // Each view is tried beside those that have been found apart, so that batches grow and nearly meet.
    let mut apart = Vec::<(Layout, std::collections::BTreeSet<_>)>::new();
    for _ in 0..8 {
        let layout = composed(rng);
        let addresses = bytes_of(layout.sg_list().device_runs(0..layout.len_bytes()));
        let bytes = addresses.into_iter().map(|address| (layout.residence.device(), address)).collect();
        let position = below(rng, apart.len() as u64 + 1) as usize;
        apart.insert(position, (layout, bytes));
        let meet = |a: usize, b: usize| a != b && !apart[a].1.is_disjoint(&apart[b].1);
        match find_overlap(apart.iter().map(|view| view.0.clone())).unwrap() {
            None => assert!(!(0..apart.len()).any(|other| meet(position, other)), "missed: {apart:?}"),
            Some((a, b)) => {
                assert!(a < b && meet(a, b), "{a} and {b} are apart: {apart:?}");
                apart.remove(position);
            }
        }
    }
}

fn find_overlap(layouts: impl IntoIterator<Item = Layout>) -> crate::Result<Option<(usize, usize)>> {
    let mut destinations = Destinations::default();
    layouts.into_iter().for_each(|layout| destinations.push(&layout));
    destinations.find_overlap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: ProptestConfig::default().cases.max(3000), ..ProptestConfig::default() })]

    #[test]
    fn any_offers_fill_any_view_like_a_copy_element_by_element(mut rng in Just(()).prop_perturb(|(), rng| rng)) {
        check_transfer(&mut rng);
    }

    #[test]
    fn a_destination_is_refused_exactly_when_it_names_a_byte_twice(
        axes in prop::collection::vec((1..4u64, -12..13i64), 1..4),
        ids in prop::collection::vec(0..4i64, 1..4),
        offsets in prop::collection::vec(0..60u64, 1..4),
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let ids: Vec<_> = ids.iter().map(|id| id % shape[0] as i64).collect();
        let layers: Vec<_> = offsets.iter().map(|offset| Layout::strided(4096 + offset, DType::F16, &shape, Some(&strides)).unwrap()).collect();
        let layout = Layout::stack(&layers.iter().collect::<Vec<_>>()).unwrap().blocks(&ids, 1).unwrap();
        let mut addresses = bytes_of(layout.sg_list().runs(0..layout.len_bytes()));
        addresses.sort_unstable();
        prop_assert_eq!(layout.ensure_disjoint().is_ok(), addresses.windows(2).all(|pair| pair[0] != pair[1]));
    }

    #[test]
    fn two_destinations_overlap_exactly_when_they_share_a_byte(mut rng in Just(()).prop_perturb(|(), rng| rng)) {
        (0..4).for_each(|_| check_overlap(&mut rng));
    }

    #[test]
    fn cut_steps_move_the_same_bytes_and_cross_no_boundary(
        (len, count, source_stride, target_stride) in (1..20u64, 1..9u64, -30..30i64, -30..30i64),
        boundaries in prop::collection::vec(800..1300u64, 0..30),
    ) {
        let step = CopyStep { source: 1000, target: 1050, len, count, source_stride, target_stride };
        let residence = Residence::new(Device::Cuda(0), boundaries.clone());
        let cut: Vec<_> = confined([step].into_iter(), &residence, &residence).collect();
        prop_assert!(cut.iter().copied().flat_map(moves_of).eq(moves_of(step)));
        let side = |address: u64| boundaries.iter().filter(|&&boundary| boundary <= address).count();
        for step in cut {
            let first = (side(step.source), side(step.target));
            prop_assert!(moves_of(step).all(|(source, target)| (side(source), side(target)) == first));
        }
    }

    #[test]
    fn a_batch_splits_at_any_byte(lens in prop::collection::vec(0..9u64, 0..6), start in 0..40u64, len in 0..40u64) {
        let batch: Batch = (1..).zip(&lens).map(|(index, &len)| SgList::contiguous(index * 100, len)).collect();
        let all = bytes_of((1..).zip(&lens).map(|(index, &len)| (index * 100, len)));
        let range = start.min(batch.len())..(start + len).min(batch.len());
        prop_assert_eq!(&bytes_of(batch.runs(range.clone()))[..], &all[range.start as usize..range.end as usize]);
    }
}

fn dense(shape: &[u64]) -> Layout {
    Layout::strided(1 << 20, DType::F32, shape, None).unwrap()
}

#[test]
fn neighbouring_blocks_merge_into_one_run() {
    let sg_list = dense(&[16, 8]).blocks(&[4, 5, 6, 1, 9, 10], 0).unwrap().sg_list();
    assert_eq!(sg_list.runs(0..sg_list.len()).map(|run| run.1).collect::<Vec<_>>(), [96, 32, 64]);
}

#[test]
fn two_transposed_views_are_copied_as_one_run() {
    let layout = Layout::strided(1 << 20, DType::F32, &[64, 32], Some(&[4, 256])).unwrap();
    let footprint = layout.footprint();
    let plan = Plan::new(&footprint, &footprint.spec).unwrap();
    let pieces = plan.cover([&footprint.region].into_iter()).unwrap();
    let (theirs, _) = plan.selections(&pieces[0], &footprint.region, &layout.memory_order());
    assert_eq!(layout.select(&theirs).unwrap().run_bytes(), layout.len_bytes());
}

#[test]
fn sizes_and_addresses_that_overflow_are_refused() {
    let huge = u64::MAX / 2;
    let results = [
        Layout::strided(8, DType::F32, &[huge, 4], None),
        Layout::strided(8, DType::F32, &[0, huge, huge], None),
        Layout::strided(8, DType::F32, &[3], Some(&[i64::MAX])),
        Layout::strided(8, DType::F32, &[3], Some(&[-8])),
        dense(&[4]).shard(&[u64::MAX], &[8]),
        dense(&[4]).shard(&[0], &[huge]),
        dense(&[4]).raw(u64::MAX, Some(2), None),
        dense(&[4]).raw(0, None, Some(u64::MAX)),
        dense(&[4]).blocks(&[i64::MIN], 0),
    ];
    for result in results {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn a_selection_outside_the_view_is_refused() {
    use super::Selection::{Box, Bytes};
    let region = |origin: &[u64], extent: &[u64]| Region { origin: origin.into(), extent: extent.into() };
    let selections = [
        Box { region: region(&[3, 0], &[2, 4]), order: Default::default() },
        Box { region: region(&[u64::MAX, 0], &[2, 4]), order: Default::default() },
        Box { region: region(&[0], &[4]), order: Default::default() },
        Box { region: region(&[0, 0], &[4, 4]), order: [1, 1][..].into() },
        Bytes { start: 60, axes: vec![(5, 1)] },
        Bytes { start: 0, axes: vec![(2, -1)] },
        Bytes { start: 0, axes: vec![(u64::MAX, 0), (2, 0)] },
    ];
    for selection in selections {
        assert!(dense(&[4, 4]).select(&selection).is_err(), "{selection:?}");
    }
}

/// Listing their runs would pass the limit many times over.
#[test]
fn columns_tiles_and_combs_of_any_size_are_compared_exactly() {
    let bytes = |at: u64, shape: &[u64], strides: &[i64]| {
        Layout::strided(POOLS + at, DType::U8, shape, Some(strides)).unwrap()
    };
    let long = 1 << 32;
    let combs =
        [bytes(0, &[2 * long + 1], &[2]), bytes(1, &[long], &[4]), bytes(3, &[long / 4, 2], &[16, 4])];
    let tiles =
        [bytes(0, &[long, 3], &[10, 1]), bytes(53, &[long, 7], &[10, 1]), bytes(3, &[5, 7], &[10, 1])];
    for (views, free, taken, holder) in
        [(combs, 4 * long - 1, 4 * long - 3, 1), (tiles, 10 * long, 10 * long - 8, 0)]
    {
        let with_byte = |at| find_overlap(views.iter().cloned().chain([bytes(at, &[], &[])]));
        assert_eq!((with_byte(free), with_byte(taken)), (Ok(None), Ok(Some((holder, 3)))));
    }
}

#[test]
fn strides_without_a_common_period_meet_the_limit() {
    // One has only even addresses and the other only odd ones, which no period shows.
    let comb = |at: u64, stride: i64| {
        Layout::strided(POOLS + at, DType::U8, &[1 << 24], Some(&[2 * stride])).unwrap()
    };
    let error = find_overlap([comb(0, (1 << 30) + 1), comb(1, (1 << 30) + 3)]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LimitExceeded);
}

#[test]
#[should_panic(expected = "memory of cuda:1")]
fn the_host_cannot_walk_device_memory() {
    let sg_list = SgList::contiguous(4096, 8).residing(&Residence::new(Device::Cuda(1), Vec::new()));
    SgList::contiguous(8192, 8).steps(0..8, &sg_list, 0).count();
}

#[test]
fn device_names_are_read_as_they_are_written() {
    for name in ["cpu", "cuda:0", "npu:15"] {
        assert_eq!(name.parse::<Device>().unwrap().to_string(), name);
    }
    for name in ["", "gpu:0", "cpu:0", "cuda:", "cuda:-1", "npu:x", "cuda:4294967296"] {
        assert_eq!(name.parse::<Device>().unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}
