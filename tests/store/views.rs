//! Any view goes into the store, and any view comes out.

use super::fixture::*;
use crate::verbs::shards::Part;

#[test]
fn stored_shards_serve_any_box_and_a_put_replaces_only_those_that_it_overlaps() {
    near_and_far(|site| {
        let [writer, reader] = site.peers();
        let shards = [Part::rows(0..1), Part(1..300, 0..334), Part(1..300, 334..1001)];
        let waiter = Part::WHOLE.start_fetch(site, &reader, &waiting());
        for shard in &shards {
            writer.put(shard.source(site), &patient().if_exists(IfExists::Error)).unwrap();
        }
        waiter.assert_lands();
        let overlap = writer.put(Part::rows(0..2).source(site), &patient().if_exists(IfExists::Error));
        assert_fails(overlap, ErrorKind::AlreadyExists, &["matrix"]);

        writer.put(shards[1].source(site), &patient()).unwrap();
        for part in [Part::WHOLE, Part::columns(333..335), Part(0..2, 300..400)] {
            part.start_fetch(site, &reader, &not_waiting()).assert_lands();
        }
        assert_same(&pin(&reader, "matrix").view().to_vec(), &Part::WHOLE.bytes(), "the pinned shards");

        writer.put(Part::WHOLE.source(site), &patient()).unwrap();
        assert_usage(&reader, 1, Part::WHOLE.bytes().len().next_multiple_of(64));
        Part(119..121, 300..400).start_fetch(site, &reader, &not_waiting()).assert_lands();
    });
}

#[test]
fn an_empty_shard_is_replaced_like_any_other() {
    near_and_far(|site| {
        let peer = site.peer();
        for _ in 0..5 {
            for shard in [Part::rows(0..0), Part::WHOLE] {
                peer.put(shard.source(site), &patient()).unwrap();
            }
        }
        assert!(stat(&peer, "matrix").sources <= 2, "{:?}", stat(&peer, "matrix"));
        Part::WHOLE.start_fetch(site, &peer, &not_waiting()).assert_lands();
    });
}

#[test]
fn a_block_across_all_layers_is_one_value_and_returns_to_another_block() {
    const LAYERS: u64 = 4;
    near_and_far(|site| {
        let peer = site.peer();
        for block in [96, 40 * KIB] {
            let cache = |layers: &[Buffer]| {
                let views = layers.iter().map(|layer| layer.shaped(DType::F16, &[8, block as u64 / 2]));
                View::stack(&views.collect::<Vec<_>>()).unwrap()
            };
            let sources: Vec<_> = (0..LAYERS).map(|layer| site.source("layer", layer, 8 * block)).collect();
            let targets: Vec<_> = (0..LAYERS).map(|_| site.target(8 * block)).collect();
            let batch = |cache: View, ids: [i64; 2]| {
                [("a", ids[0]), ("b", ids[1])].map(|(key, id)| (key, cache.blocks(&[id], 1).unwrap()))
            };
            peer.put(batch(cache(&sources), [5, 2]), &patient()).unwrap();
            assert_usage(&peer, 2, 2 * LAYERS as usize * block);
            peer.fetch(batch(cache(&targets), [0, 7]), &not_waiting()).unwrap();
            for (source, target) in sources.iter().zip(&targets) {
                let expected =
                    [source.read(5 * block, block), vec![MARKER; 6 * block], source.read(2 * block, block)];
                assert_same(&target.bytes(), &expected.concat(), "a layer");
            }
        }
    });
}

#[test]
fn a_transposed_view_is_stored_in_its_logical_order() {
    near_and_far(|site| {
        let peer = site.peer();
        for (rows, columns) in [(7, 9), (301, 257)] {
            let len_bytes = 4 * rows * columns;
            let transposed = |buffer: &Buffer| {
                buffer.strided(0, DType::F32, &[rows as u64, columns as u64], &[4, 4 * rows as i64])
            };
            let (source, target) = (site.source("matrix", 0, len_bytes), site.target(len_bytes));
            peer.put([("matrix", transposed(&source))], &patient()).unwrap();
            let element = |at: usize| source.read(4 * (at % columns * rows + at / columns), 4);
            let expected: Vec<_> = (0..rows * columns).flat_map(element).collect();
            assert_same(&pin(&peer, "matrix").view().to_vec(), &expected, "the value");
            peer.fetch([("matrix", transposed(&target))], &not_waiting()).unwrap();
            target.assert_holds(Payload::of("matrix", 0));
        }
    });
}

#[test]
fn concatenated_parts_are_one_value_that_can_be_cut_elsewhere() {
    near_and_far(|site| {
        let peer = site.peer();
        for size in [SMALL, LARGE] {
            let (head, gapped, tail) =
                (site.source("a", 0, 24), site.source("b", 0, 20), site.source("c", 0, size));
            let parts = [
                head.shaped(DType::F32, &[2, 3]),
                site.buffer(0).view(),
                gapped.strided(0, DType::U8, &[10], &[2]),
                tail.view(),
            ];
            let expected =
                [head.bytes(), gapped.bytes().into_iter().step_by(2).collect(), tail.bytes()].concat();
            peer.put([("blobs", View::concat(&parts).unwrap())], &patient()).unwrap();

            let targets = [site.target(size - 1), site.target(35)];
            let whole = View::concat(&targets.each_ref().map(Buffer::view)).unwrap();
            peer.fetch([("blobs", whole)], &not_waiting()).unwrap();
            assert_same(&targets.each_ref().map(Buffer::bytes).concat(), &expected, "the parts");

            let range = |offset| [("blobs", targets[1].view().raw(0, None, Some(offset)).unwrap())];
            peer.fetch(range(17), &not_waiting()).unwrap();
            assert_same(&targets[1].bytes(), &expected[17..52], "a range");
            assert_fails(peer.fetch(range(size as u64), &not_waiting()), ErrorKind::Mismatch, &["blobs"]);
        }
    });
}
