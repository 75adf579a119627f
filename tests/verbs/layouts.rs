//! Random compositions of strides, stacks, blocks, shards and raw ranges, moved over every path and
//! compared with addresses that the test works out element by element.

use crate::harness::*;

struct Random(Payload, u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.1 += 1;
        (self.0.word(self.1) % bound as u64) as usize
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order = Vec::from_iter(0..count);
        for last in (1..count).rev() {
            order.swap(last, self.below(last + 1));
        }
        order
    }
}

/// The sum of one entry from each table, for every choice of entries, in row-major order.
fn sums(start: i64, tables: &[Vec<i64>]) -> Vec<usize> {
    let extend = |sums: Vec<i64>, table: &Vec<i64>| {
        let pairs = sums.into_iter().flat_map(|sum| table.iter().map(move |step| sum + step));
        pairs.collect()
    };
    let sums = tables.iter().fold(vec![start], extend);
    sums.into_iter().map(|sum| sum as usize).collect()
}

fn wide(numbers: &[usize]) -> Vec<u64> {
    numbers.iter().map(|&number| number as u64).collect()
}

/// A view scattered over a buffer of markers, and the offset of each of its elements.
struct Layout {
    buffer: Buffer,
    view: View,
    offsets: Vec<usize>,
}

impl Layout {
    fn random(random: &mut Random, site: &Site, dtype: DType, shape: &[usize]) -> Self {
        let (rank, element_bytes) = (shape.len(), dtype.size_bytes() as usize);
        // Half of the layouts keep the last dimension dense, as real ones do: that gives long runs.
        let dense_axis = random.one_in(2).then_some(rank - 1);
        let free_axes = dense_axis.unwrap_or(rank);

        let paged: Vec<bool> = (0..rank).map(|axis| axis < free_axes && random.one_in(3)).collect();
        let spare = |axis: usize| usize::from(paged[axis]) * 2;
        let pool: Vec<usize> = (0..rank).map(|axis| shape[axis] + spare(axis)).collect();

        let (mut strides, mut start, mut span) = (vec![0; rank], random.below(3), element_bytes);
        for axis in dense_axis.into_iter().chain(random.shuffled(free_axes)) {
            let is_free = Some(axis) != dense_axis;
            span += element_bytes * usize::from(is_free && random.one_in(3));
            strides[axis] = span as i64;
            if is_free && random.one_in(4) {
                strides[axis] = -strides[axis];
                start += span * (pool[axis] - 1);
            }
            span *= pool[axis];
        }
        let buffer = site.target(span + 2);
        let mut view = buffer.strided(start, dtype, &wide(&pool), &strides);
        let steps = |axis: usize| (0..pool[axis] as i64).map(|index| index * strides[axis]).collect();
        let mut tables: Vec<Vec<i64>> = (0..rank).map(steps).collect();

        if rank > 1 && random.one_in(2) {
            let order = random.shuffled(pool[0]);
            let layers = order.iter().map(|&index| view.layer(index as u64).unwrap());
            view = View::stack(&Vec::from_iter(layers)).unwrap();
            tables[0] = order.iter().map(|&index| tables[0][index]).collect();
        }
        for axis in (0..rank).filter(|&axis| paged[axis]) {
            let ids = &random.shuffled(pool[axis])[..shape[axis]];
            view = view.blocks(&Vec::from_iter(ids.iter().map(|&id| id as i64)), axis).unwrap();
            tables[axis] = ids.iter().map(|&id| tables[axis][id]).collect();
        }
        assert_eq!(view.shape(), wide(shape));
        let offsets = sums(start as i64, &tables);
        Self { buffer, view, offsets }
    }

    /// The buffer's contents with `bytes` placed in the view from its byte `first` on.
    fn holding(&self, first: usize, bytes: &[u8]) -> Vec<u8> {
        let (size, mut contents) = (self.view.dtype().size_bytes() as usize, self.buffer.bytes());
        contents.fill(MARKER);
        for (position, &byte) in (first..).zip(bytes) {
            contents[self.offsets[position / size] + position % size] = byte;
        }
        contents
    }
}

/// One random tensor, whose bytes in row-major order are a payload.
struct Case {
    key: String,
    dtype: DType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
    random: Random,
}

impl Case {
    fn new(seed: u64) -> Self {
        let key = format!("seed {seed}");
        let mut random = Random(Payload::of("layout", seed), 0);
        let dtype = [DType::U8, DType::BF16, DType::F32, DType::C128][random.below(4)];
        let mut shape: Vec<_> = (0..random.below(4)).map(|_| 1 + random.below(5)).collect();
        // From a few bytes, which ride in a reply, to rows long enough for process_vm_readv.
        let size_max = [64, 4 * KIB, 300 * KIB, MIB][random.below(4)];
        let row_bytes = shape.iter().product::<usize>() * dtype.size_bytes() as usize;
        shape.push(1 + random.below(size_max / row_bytes + 1));
        let bytes = Payload::of(&key, 0).bytes(row_bytes * shape[shape.len() - 1]);
        Self { key, dtype, shape, bytes, random }
    }

    fn bytes_of_box(&self, origin: &[usize], shape: &[usize]) -> Vec<u8> {
        let size = self.dtype.size_bytes() as usize;
        let steps = |axis: usize| {
            let stride = size * self.shape[axis + 1..].iter().product::<usize>();
            (origin[axis]..origin[axis] + shape[axis]).map(|index| (index * stride) as i64).collect()
        };
        let offsets = sums(0, &Vec::from_iter((0..shape.len()).map(steps)));
        offsets.into_iter().flat_map(|at| &self.bytes[at..at + size]).copied().collect()
    }

    /// Cuts the tensor into up to one shard for each owner, each with a layout of its own.
    fn publish(&mut self, site: &Site, owners: &[Peer]) {
        let mut rest = (vec![0; self.shape.len()], self.shape.clone());
        for (index, owner) in owners.iter().enumerate() {
            let (origin, mut shape) = rest.clone();
            let axis = self.random.below(shape.len());
            let is_last = index + 1 == owners.len() || shape[axis] == 1 || self.random.one_in(3);
            if !is_last {
                shape[axis] = 1 + self.random.below(shape[axis] - 1);
                rest.0[axis] += shape[axis];
                rest.1[axis] -= shape[axis];
            }
            let layout = Layout::random(&mut self.random, site, self.dtype, &shape);
            let bytes = self.bytes_of_box(&origin, &shape);
            layout.buffer.write(0, &layout.holding(0, &bytes));
            assert_same(&layout.view.to_vec(), &bytes, format!("to_vec, {}", self.key));
            let shard = layout.view.shard(&wide(&origin), &wide(&self.shape)).unwrap();
            owner.publish([(&self.key, shard)], &version(0)).unwrap();
            if is_last {
                break;
            }
        }
    }

    fn fetch_box(&mut self, site: &Site, reader: &Peer, origin: &[usize], shape: &[usize]) {
        let layout = Layout::random(&mut self.random, site, self.dtype, shape);
        let shard = layout.view.shard(&wide(origin), &wide(&self.shape)).unwrap();
        reader.fetch([(&self.key, shard)], &not_waiting()).unwrap();
        let expected = layout.holding(0, &self.bytes_of_box(origin, shape));
        assert_same(&layout.buffer.bytes(), &expected, format!("a box, {}", self.key));
    }

    fn fetch_raw_range(&mut self, site: &Site, reader: &Peer) {
        let layout = Layout::random(&mut self.random, site, self.dtype, &self.shape);
        let len_bytes = 1 + self.random.below(self.bytes.len());
        let [from, to] = [(); 2].map(|()| self.random.below(self.bytes.len() - len_bytes + 1));
        let range = layout.view.raw(to as u64, Some(len_bytes as u64), Some(from as u64));
        reader.fetch([(&self.key, range.unwrap())], &not_waiting()).unwrap();
        let expected = layout.holding(to, &self.bytes[from..from + len_bytes]);
        assert_same(&layout.buffer.bytes(), &expected, format!("a raw range, {}", self.key));
    }
}

fn move_random_layouts(site: &Site, seeds: std::ops::Range<u64>) {
    let (owners, reader) = (site.peers::<3>(), site.peer());
    for seed in seeds {
        let mut case = Case::new(seed);
        case.publish(site, &owners);
        let whole = case.shape.clone();
        case.fetch_box(site, &reader, &vec![0; whole.len()], &whole);
        let span = |&extent: &usize| {
            let len = 1 + case.random.below(extent);
            (case.random.below(extent - len + 1), len)
        };
        let (origin, shape): (Vec<_>, Vec<_>) = whole.iter().map(span).unzip();
        case.fetch_box(site, &reader, &origin, &shape);
        case.fetch_raw_range(site, &reader);
        reader.delete([&case.key], None).unwrap();
    }
}

#[test]
fn random_layouts_arrive_as_an_element_by_element_copy_would() {
    on_every_path(|site| move_random_layouts(site, 0..60));
}

#[test]
#[ignore = "full size: make test-full"]
fn a_thousand_random_layouts_arrive_as_an_element_by_element_copy_would() {
    at_full_size(|site| move_random_layouts(site, 60..1060));
}
