//! Strides, blocks and raw ranges, case by case. `layouts` combines them at random.

use crate::harness::*;

#[test]
fn a_transposed_source_fills_a_column_view_and_nothing_beside_it() {
    const ROWS: usize = 300;
    const COLUMNS: usize = 211;
    const PITCH: usize = 250;
    on_every_path(|site| {
        let [owner, reader] = site.peers();
        let shape = [ROWS as u64, COLUMNS as u64];
        let (source, target) = (site.source("m", 0, 4 * ROWS * COLUMNS), site.target(4 * ROWS * PITCH));
        let transposed = source.strided(0, DType::F32, &shape, &[4, 4 * ROWS as i64]);
        owner.publish([("m", transposed)], &version(0)).unwrap();
        let columns = target.strided(4 * 20, DType::F32, &shape, &[4 * PITCH as i64, 4]);
        reader.fetch([("m", columns)], &waiting()).unwrap();

        let (stored, mut expected) = (source.bytes(), vec![MARKER; 4 * ROWS * PITCH]);
        for (row, column) in (0..ROWS).flat_map(|row| (0..COLUMNS).map(move |column| (row, column))) {
            let (from, to) = (4 * (column * ROWS + row), 4 * (row * PITCH + 20 + column));
            expected[to..to + 4].copy_from_slice(&stored[from..from + 4]);
        }
        assert_same(&target.bytes(), &expected, "the matrix");
    });
}

#[test]
fn a_source_may_repeat_itself_by_a_zero_stride_or_a_repeated_block() {
    const ROW: usize = 40 * KIB;
    on_every_path(|site| {
        let ([owner, reader], source) = (site.peers(), site.source("rows", 0, 3 * ROW));
        let broadcast = source.strided(ROW, DType::U8, &[4, ROW as u64], &[0, 1]);
        let repeated = source.shaped(DType::U8, &[3, ROW as u64]).blocks(&[2, 2, 0, 2], 0).unwrap();
        owner.publish([("broadcast", broadcast), ("repeated", repeated)], &version(0)).unwrap();
        for (key, rows) in [("broadcast", [1; 4]), ("repeated", [2, 2, 0, 2])] {
            let tensor = reader.get([key], &waiting()).unwrap().remove(0);
            let expected = rows.map(|row| source.read(row * ROW, ROW)).concat();
            assert_same(&tensor.view().to_vec(), &expected, key);
        }
    });
}

/// A paged KV cache: each layer is its own allocation of shape `[2, pages, 16, 64]`.
struct KvCache {
    layers: Vec<Buffer>,
    pages: usize,
}

impl KvCache {
    const LAYERS: u64 = 32;
    const PAGE_BYTES: usize = 16 * 64 * 2;

    fn new(pages: usize, allocate: impl Fn(u64, usize) -> Buffer) -> Self {
        let layers = (0..Self::LAYERS).map(|layer| allocate(layer, 2 * pages * Self::PAGE_BYTES));
        Self { layers: layers.collect(), pages }
    }

    fn register(&self, peer: &Peer) -> View {
        let shaped = |layer: &Buffer| layer.shaped(DType::F16, &[2, self.pages as u64, 16, 64]);
        peer.register(&Vec::from_iter(self.layers.iter().map(shaped))).unwrap()
    }

    /// Holds these pages of `source("kv", layer)` with `source_pages` pages, and the marker elsewhere.
    #[track_caller]
    fn assert_received(&self, source_pages: usize, from: &[i64], to: &[i64]) {
        let offset = |half, pages, id: i64| (half * pages + id as usize) * Self::PAGE_BYTES;
        for (layer, buffer) in (0..).zip(&self.layers) {
            let mut expected = vec![MARKER; 2 * self.pages * Self::PAGE_BYTES];
            for half in 0..2 {
                for (&from, &to) in from.iter().zip(to) {
                    let page =
                        Payload::of("kv", layer).range(offset(half, source_pages, from), Self::PAGE_BYTES);
                    expected[offset(half, self.pages, to)..][..page.len()].copy_from_slice(&page);
                }
            }
            assert_same(&buffer.bytes(), &expected, format!("layer {layer}"));
        }
    }
}

const PREFILL_IDS: [i64; 7] = [4, 9, 2, 3, 11, 0, 1];
const DECODE_IDS: [i64; 7] = [19, 0, 7, 8, 9, 15, 14];

#[test]
fn a_paged_kv_cache_moves_between_processes_with_other_block_ids_on_each_side() {
    on_every_path(|site| {
        let prefill = site.spawn(|site, _| {
            let peer = site.peer();
            let cache = KvCache::new(12, |layer, size| site.source("kv", layer, size));
            let blocks = cache.register(&peer).blocks(&PREFILL_IDS, 2).unwrap();
            ended(&peer.send([("request", blocks)], PATIENCE, &version(0)).unwrap()).unwrap();
        });
        let (peer, cache) = (site.peer(), KvCache::new(20, |_, size| site.target(size)));
        let blocks = cache.register(&peer).blocks(&DECODE_IDS, 2).unwrap();
        assert_eq!(blocks.shape(), [32, 2, 7, 16, 64]);
        peer.fetch([("request", blocks)], &waiting()).unwrap();
        cache.assert_received(12, &PREFILL_IDS, &DECODE_IDS);
        prefill.join();
    });
}

#[test]
fn a_kv_cache_sent_layer_by_layer_lands_layer_by_layer() {
    on_every_path(|site| {
        let [prefill, decode] = site.peers();
        let source = KvCache::new(12, |layer, size| site.source("kv", layer, size));
        let target = KvCache::new(20, |_, size| site.target(size));
        let (from, to) = (source.register(&prefill), target.register(&decode));
        let entry = |cache: &View, layer, ids: &[i64]| {
            (format!("layer/{layer}"), cache.layer(layer).unwrap().blocks(ids, 1).unwrap())
        };
        let batch = (0..KvCache::LAYERS).map(|layer| entry(&to, layer, &DECODE_IDS));
        let fetch = decode.fetch_async(batch, &waiting()).unwrap();
        for layer in 0..KvCache::LAYERS {
            assert!(!fetch.is_done());
            let sent = prefill.send([entry(&from, layer, &PREFILL_IDS)], PATIENCE, &version(0)).unwrap();
            assert!(fetch.wait_keys(&[layer as usize], PROMPTLY).unwrap());
            ended(&sent).unwrap();
        }
        ended(&fetch).unwrap();
        target.assert_received(12, &PREFILL_IDS, &DECODE_IDS);
    });
}

#[test]
fn a_reader_that_has_a_prefix_cached_fetches_only_the_remaining_blocks() {
    on_every_path(|site| {
        let [prefill, decode] = site.peers();
        let source = KvCache::new(12, |layer, size| site.source("kv", layer, size));
        let target = KvCache::new(20, |_, size| site.target(size));
        let all = source.register(&prefill).blocks(&PREFILL_IDS, 2).unwrap();
        let sent = prefill.send([("request", all.clone())], PATIENCE, &version(0)).unwrap();
        let rest = target.register(&decode).blocks(&DECODE_IDS[3..], 2).unwrap();
        let rest = rest.shard(&[0, 0, 3, 0, 0], all.shape()).unwrap();
        decode.fetch([("request", rest)], &waiting()).unwrap();
        target.assert_received(12, &PREFILL_IDS[3..], &DECODE_IDS[3..]);
        ended(&sent).unwrap();
    });
}

#[test]
fn a_stack_may_mix_tensors_with_ordinary_memory() {
    on_paths(&[Path::Mapped, Path::Ring, Path::Tcp], |site| {
        let [owner, reader] = site.peers();
        let layers = [Buffer::mappable(LARGE), Buffer::ordinary(LARGE), Buffer::mappable(LARGE)];
        for (index, layer) in (0..).zip(&layers) {
            layer.fill(Payload::of("layer", index));
        }
        let stack = View::stack(&layers.each_ref().map(Buffer::view)).unwrap();
        owner.publish([("stack", stack)], &version(0)).unwrap();
        let expected = layers.map(|layer| layer.bytes()).concat();
        let tensor = reader.get(["stack"], &waiting()).unwrap().remove(0);
        assert_same(&tensor.view().to_vec(), &expected, "the stack");
    });
}

#[test]
fn a_raw_side_matches_any_dtype_and_shape_of_the_same_size() {
    const SIZE: usize = 256 * KIB;
    on_every_path(|site| {
        let ([owner, reader], source) = (site.peers(), site.source("bytes", 0, SIZE));
        let typed = source.shaped(DType::F32, &[256, 256]);
        let raw = typed.raw(0, None, None).unwrap();
        owner.publish([("typed", typed), ("raw", raw)], &version(0)).unwrap();

        for (key, as_raw) in [("typed", true), ("raw", true), ("raw", false)] {
            let fetch_into = |target: &Buffer, elements: usize| {
                let view = target.shaped(DType::I16, &[elements as u64]);
                let view = if as_raw { view.raw(0, None, None).unwrap() } else { view };
                reader.fetch([(key, view)], &waiting())
            };
            let (fitting, short) = (site.target(SIZE), site.target(SIZE - 2));
            fetch_into(&fitting, SIZE / 2).unwrap();
            fitting.assert_holds(Payload::of("bytes", 0));
            let sizes = [&SIZE.to_string()[..], &(SIZE - 2).to_string()];
            assert_fails(fetch_into(&short, SIZE / 2 - 1), ErrorKind::Mismatch, &sizes);
            short.assert_untouched();
        }
        let tensor = reader.get(["raw"], &waiting()).unwrap().remove(0);
        assert_eq!((tensor.dtype(), tensor.shape()), (DType::U8, &[SIZE as u64][..]));
    });
}

#[test]
fn raw_ranges_of_one_key_land_wherever_the_batch_puts_them() {
    on_every_path(|site| {
        let ([owner, reader], target) = (site.peers(), site.target(LARGE));
        let source = site.source("file", 0, LARGE + 100);
        let offered = source.view().raw(100, None, None).unwrap();
        owner.publish([("file", offered)], &version(0)).unwrap();

        let ranges = [(0, 1, LARGE - 1), (7, 300_001, 5), (400_000, 0, LARGE), (500_000, 999, 0)];
        let range = |(to, len_bytes, from): (usize, usize, usize)| {
            let view = target.view().raw(to as u64, Some(len_bytes as u64), Some(from as u64));
            ("file", view.unwrap())
        };
        let past_the_end = reader.fetch([range((0, 2, LARGE - 1))], &waiting());
        assert_fails(past_the_end, ErrorKind::Mismatch, &["file", &LARGE.to_string()]);
        target.assert_untouched();

        assert_eq!(reader.fetch(ranges.map(range), &waiting()).unwrap().bytes, 301_001);
        let mut expected = vec![MARKER; LARGE];
        for (to, len_bytes, from) in ranges {
            expected[to..to + len_bytes].copy_from_slice(&source.read(100 + from, len_bytes));
        }
        assert_same(&target.bytes(), &expected, "the ranges");
    });
}

#[test]
fn a_raw_range_reads_across_shards_in_row_major_order() {
    use super::shards::Part;

    on_every_path(|site| {
        let [left, right, reader] = site.peers();
        left.publish(Part(0..300, 0..400).source(site), &version(0)).unwrap();
        right.publish(Part(0..300, 400..1001).source(site), &version(0)).unwrap();
        let whole = Part::WHOLE.bytes();
        for (from, len_bytes) in [(0, whole.len()), (1599, 3), (4003, 500_002)] {
            let target = site.target(len_bytes);
            let range = target.view().raw(0, None, Some(from as u64)).unwrap();
            reader.fetch([("matrix", range)], &waiting()).unwrap();
            assert_same(&target.bytes(), &whole[from..from + len_bytes], from);
        }
    });
}
