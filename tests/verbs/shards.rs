//! Shards: any may be offered, and any box fetched.

use std::ops::Range;

use crate::harness::*;

const ROWS: u64 = 300;
const COLUMNS: u64 = 1001;

/// A box of the float32 matrix that these tests share.
#[derive(Clone)]
pub struct Part(pub Range<u64>, pub Range<u64>);

impl Part {
    pub const WHOLE: Part = Part(0..ROWS, 0..COLUMNS);

    pub fn rows(rows: Range<u64>) -> Self {
        Self(rows, 0..COLUMNS)
    }

    pub fn columns(columns: Range<u64>) -> Self {
        Self(0..ROWS, columns)
    }

    fn shape(&self) -> [u64; 2] {
        [self.0.end - self.0.start, self.1.end - self.1.start]
    }

    pub fn bytes(&self) -> Vec<u8> {
        let row = |row| {
            let start = (row * COLUMNS + self.1.start) as usize;
            Payload::of("matrix", 0).range(4 * start, 4 * self.shape()[1] as usize)
        };
        self.0.clone().flat_map(row).collect()
    }

    fn view_of(&self, buffer: &Buffer) -> View {
        let view = buffer.shaped(DType::F32, &self.shape());
        view.shard(&[self.0.start, self.1.start], &[ROWS, COLUMNS]).unwrap()
    }

    pub fn source(&self, site: &Site) -> [(&'static str, View); 1] {
        let bytes = self.bytes();
        let buffer = site.buffer(bytes.len());
        buffer.write(0, &bytes);
        [("matrix", self.view_of(&buffer))]
    }

    pub fn start_fetch(&self, site: &Site, reader: &Peer, options: &FetchOptions) -> PartFetch {
        let target = site.target(4 * self.shape().iter().product::<u64>() as usize);
        let op = reader.fetch_async([("matrix", self.view_of(&target))], options).unwrap();
        PartFetch { op, target, part: self.clone() }
    }
}

pub struct PartFetch {
    pub op: Op,
    target: Buffer,
    part: Part,
}

impl PartFetch {
    #[track_caller]
    pub fn assert_lands(&self) {
        let expected = self.part.bytes();
        assert_eq!(ended(&self.op).unwrap().bytes, expected.len() as u64);
        assert_same(&self.target.bytes(), &expected, "the box");
    }
}

#[test]
fn uneven_and_empty_shards_serve_any_box() {
    on_every_path(|site| {
        let (owners, reader) = (site.peers::<3>(), site.peer());
        let shards = [
            Part::rows(0..1),
            Part::rows(1..1),
            Part(1..ROWS, 0..334),
            Part(1..120, 334..COLUMNS),
            Part(120..ROWS, 334..COLUMNS),
            Part::rows(ROWS..ROWS),
        ];
        for (shard, owner) in shards.iter().zip(owners.iter().cycle()) {
            owner.publish(shard.source(site), &version(0)).unwrap();
        }
        let boxes = [
            Part::WHOLE,
            Part::rows(0..150),
            Part::columns(333..335),
            Part(119..121, 300..400),
            Part(ROWS - 1..ROWS, COLUMNS - 1..COLUMNS),
            Part(7..7, 0..10),
        ];
        for part in boxes.iter().chain(&shards) {
            part.start_fetch(site, &reader, &not_waiting()).assert_lands();
        }
        let whole = reader.get(["matrix"], &not_waiting()).unwrap().remove(0);
        assert_eq!(whole.shape(), [ROWS, COLUMNS]);
        assert_same(&whole.view().to_vec(), &Part::WHOLE.bytes(), "the matrix");
    });
}

#[test]
fn a_fetch_waits_for_the_last_shard() {
    on_every_path(|site| {
        let [early, late, reader] = site.peers();
        let fetch = Part::WHOLE.start_fetch(site, &reader, &waiting());
        early.publish(Part::columns(0..1000).source(site), &version(0)).unwrap();
        late.publish(Part(1..ROWS, 1000..COLUMNS).source(site), &version(0)).unwrap();
        assert_running(&fetch.op);
        assert!(!exists(&reader, "matrix"));
        late.publish(Part(0..1, 1000..COLUMNS).source(site), &version(0)).unwrap();
        fetch.assert_lands();
    });
}

#[test]
fn a_named_version_serves_a_box_that_is_covered_before_the_rest_arrives() {
    scenario(|site| {
        let [owner, reader] = site.peers();
        owner.publish(Part::rows(0..100).source(site), &version(4)).unwrap();
        let options = not_waiting().version(4);
        Part::rows(10..100).start_fetch(site, &reader, &options).assert_lands();
        let uncovered = Part::rows(10..101).start_fetch(site, &reader, &options);
        assert_fails(ended(&uncovered.op), ErrorKind::NotFound, &["matrix"]);
        uncovered.target.assert_untouched();
    });
}

#[test]
fn one_batch_offers_several_shards_of_a_key() {
    scenario(|site| {
        let [owner, reader] = site.peers();
        let shards = (0..ROWS).flat_map(|row| Part::rows(row..row + 1).source(site));
        owner.publish(shards, &version(0)).unwrap();
        Part::columns(5..900).start_fetch(site, &reader, &not_waiting()).assert_lands();
        owner.withdraw(["matrix"], None, Duration::ZERO).unwrap();
        assert_eq!(owner.stats().unwrap().offers, 0);
    });
}

#[test]
fn shards_that_overlap_or_disagree_about_the_tensor_are_refused() {
    scenario(|site| {
        let [first, second] = site.peers();
        first.publish(Part::rows(0..100).source(site), &version(0)).unwrap();
        let corner = second.publish(Part(99..ROWS, 1000..COLUMNS).source(site), &version(0));
        assert_fails(corner, ErrorKind::AlreadyExists, &["matrix"]);

        let offer_row = |dtype, of: [u64; 2]| {
            let row = site.target(4 * COLUMNS as usize).shaped(dtype, &[1, COLUMNS]);
            second.publish([("matrix", row.shard(&[100, 0], &of).unwrap())], &version(0))
        };
        let other_dtype = offer_row(DType::I32, [ROWS, COLUMNS]);
        assert_fails(other_dtype, ErrorKind::Mismatch, &["float32", "int32"]);
        let other_shape = offer_row(DType::F32, [ROWS + 1, COLUMNS]);
        assert_fails(other_shape, ErrorKind::Mismatch, &["[300, 1001]", "[301, 1001]"]);

        second.publish(Part::rows(100..ROWS).source(site), &version(0)).unwrap();
        Part::WHOLE.start_fetch(site, &second, &not_waiting()).assert_lands();
    });
}

#[test]
fn a_fetch_reads_only_from_the_owners_that_its_box_needs() {
    on_paths(&[Path::Mapped, Path::Tcp], |site| {
        let absent = site.spawn(|site, parent| {
            let peer = site.peer();
            peer.publish(Part::rows(100..ROWS).source(site), &version(0)).unwrap();
            parent.say("published");
            parent.expect("finish");
        });
        absent.expect("published");
        absent.stop();
        let [owner, reader] = site.peers();
        owner.publish(Part::rows(0..100).source(site), &version(0)).unwrap();
        Part::rows(0..100).start_fetch(site, &reader, &waiting()).assert_lands();
        absent.resume();
        absent.finish();
    });
}

#[test]
fn sent_shards_end_once_each_reader_has_its_box_also_those_a_reader_does_not_need() {
    on_every_path(|site| {
        let (senders, readers) = (site.peers::<4>(), site.peers::<2>());
        let shards = [0..100, 100..200, 200..ROWS, ROWS..ROWS].map(Part::rows);
        let send = |i: usize| senders[i].send(shards[i].source(site), PATIENCE, &version(0));
        let sends = [0, 1, 2, 3].map(|index| send(index).unwrap());

        let options = waiting().readers(2);
        Part::rows(0..150).start_fetch(site, &readers[0], &options).assert_lands();
        assert_running(&sends[0]);
        assert!(!sends[1].is_done() && !sends[2].is_done());
        Part::rows(150..ROWS).start_fetch(site, &readers[1], &options).assert_lands();
        for send in &sends {
            ended(send).unwrap();
        }
        eventually("the key goes", || readers[0].list("").unwrap().is_empty());
    });
}

#[test]
fn kv_heads_move_between_every_pair_of_tensor_parallel_sizes() {
    const PAGES: u64 = 6;
    const HEAD_BYTES: u64 = 4096;
    /// A rank's heads. With fewer heads than ranks, neighbours hold the same head.
    fn heads_of(rank: u64, ranks: u64, heads: u64) -> Range<u64> {
        let first = rank * heads / ranks;
        first..first + (heads / ranks).max(1)
    }
    fn bytes_of(key: &str, held: &Range<u64>, heads: u64) -> Vec<u8> {
        let len_bytes = ((held.end - held.start) * HEAD_BYTES) as usize;
        let start = |page| ((page * heads + held.start) * HEAD_BYTES) as usize;
        (0..PAGES).flat_map(|page| Payload::of(key, 0).range(start(page), len_bytes)).collect()
    }
    fn shard(buffer: &Buffer, held: &Range<u64>, heads: u64) -> View {
        let view = buffer.shaped(DType::BF16, &[PAGES, held.end - held.start, HEAD_BYTES / 2]);
        view.shard(&[0, held.start, 0], &[PAGES, heads, HEAD_BYTES / 2]).unwrap()
    }

    on_every_path(|site| {
        let (owners, reader) = (site.peers::<8>(), site.peer());
        for (heads, ranks) in [2, 8].into_iter().flat_map(|h| [1, 2, 4, 8].map(|r| (h, r))) {
            let key = format!("{heads} heads on {ranks} ranks");
            for rank in 0..ranks {
                let held = heads_of(rank, ranks, heads);
                let bytes = bytes_of(&key, &held, heads);
                let buffer = site.buffer(bytes.len());
                buffer.write(0, &bytes);
                let batch = [(&key, shard(&buffer, &held, heads))];
                let options = version(0).replica(ranks > heads);
                owners[rank as usize].publish(batch, &options).unwrap();
            }
            for (rank, ranks) in [1, 2, 4, 8].into_iter().flat_map(|n| (0..n).map(move |r| (r, n))) {
                let held = heads_of(rank, ranks, heads);
                let expected = bytes_of(&key, &held, heads);
                let target = site.target(expected.len());
                reader.fetch([(&key, shard(&target, &held, heads))], &not_waiting()).unwrap();
                assert_same(&target.bytes(), &expected, format!("{key}, to {rank} of {ranks}"));
            }
        }
    });
}
