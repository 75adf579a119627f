//! A scatter-gather list: a sequence of bytes scattered in memory, as merged runs.
//!
//! An SG list stores no list of runs and no cursor. The run at any byte follows from a few divisions,
//! so threads and sockets split a transfer wherever they like.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::device::{Device, Residence, confined};
use super::grid::{Axis, Grid};
use crate::limits::DIMS_MAX;

/// `count` runs of `len` bytes, `stride` apart.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Strip {
    pub address: u64,
    pub len: u64,
    pub stride: i64,
    pub count: u64,
}

impl Strip {
    fn single(address: u64, len: u64) -> Self {
        Self { address, len, stride: 0, count: 1 }
    }

    /// How many runs of `len` bytes, at most its own length, it can give with one stride.
    fn runs_of(&self, len: u64) -> (u64, i64) {
        if self.len == len { (self.count, self.stride) } else { (divide(self.len, len).0, len as i64) }
    }

    /// Drops what [`Self::runs_of`] gave. It may drop more, which the SG list then yields again.
    fn consume(&mut self, len: u64, count: u64) {
        if self.len == len {
            self.address = self.address.wrapping_add_signed(self.stride.wrapping_mul(count as i64));
            self.count -= count;
        } else {
            let rest = self.len - len * count;
            *self = Self::single(self.address.wrapping_add(len * count), rest);
            self.count = u64::from(rest > 0);
        }
    }
}

/// One step of a copy: `count` runs of `len` bytes, with a stride on each side.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct CopyStep {
    pub source: u64,
    pub target: u64,
    pub len: u64,
    pub count: u64,
    pub source_stride: i64,
    pub target_stride: i64,
}

impl CopyStep {
    /// What is left after its first `count` runs.
    pub fn without(self, count: u64) -> Self {
        Self {
            source: self.source.wrapping_add_signed(self.source_stride.wrapping_mul(count as i64)),
            target: self.target.wrapping_add_signed(self.target_stride.wrapping_mul(count as i64)),
            count: self.count - count,
            ..self
        }
    }

    /// Whether it copies each byte onto itself.
    pub fn is_in_place(&self) -> bool {
        self.source == self.target && (self.count == 1 || self.source_stride == self.target_stride)
    }
}

/// The quotient and the remainder. Most divisions here can be had without the instruction, which is slow.
#[inline]
fn divide(number: u64, by: u64) -> (u64, u64) {
    if number < by {
        (0, number)
    } else if by.is_power_of_two() {
        (number >> by.trailing_zeros(), number & (by - 1))
    } else {
        (number / by, number % by)
    }
}

/// A grid whose elements are runs, and the position of its first byte in the walk.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct GridSpan {
    start: u64,
    run_bytes: u64,
    /// Most have no axis, and SG lists are moved a lot.
    grid: Grid<Box<[Axis]>>,
}

impl GridSpan {
    /// Merges dimensions that follow each other in memory.
    fn new(start: u64, item_bytes: u64, grid: Grid) -> Self {
        let mut run_bytes = item_bytes;
        let mut axes = SmallVec::<[Axis; 2]>::new();
        for axis in grid.axes.into_iter().rev().filter(|axis| axis.len > 1) {
            let follows = |inner: &Axis| inner.stride.checked_mul(inner.len as i64) == Some(axis.stride);
            match axes.last_mut() {
                _ if axis.ids.is_some() => axes.push(axis),
                None if axis.stride == run_bytes as i64 => run_bytes *= axis.len,
                Some(inner) if inner.ids.is_none() && follows(inner) => inner.len *= axis.len,
                _ => axes.push(axis),
            }
        }
        axes.reverse();
        Self { start, run_bytes, grid: Grid { base: grid.base, axes: axes.into_boxed_slice() } }
    }

    /// The position past its last byte; `None` if it is malformed.
    fn end(&self) -> Option<u64> {
        let sound =
            |axis: &Axis| axis.len > 0 && axis.ids.as_ref().is_none_or(|ids| ids.len() as u64 == axis.len);
        let axes = &self.grid.axes;
        if self.run_bytes == 0 || axes.len() > DIMS_MAX + 1 || !axes.iter().all(sound) {
            return None;
        }
        let len = axes.iter().try_fold(self.run_bytes, |len, axis| len.checked_mul(axis.len))?;
        self.start.checked_add(len).filter(|&end| end <= i64::MAX as u64)
    }

    #[inline]
    fn strip_at(&self, position: u64, limit: u64) -> Strip {
        let Some((inner, outer)) = self.grid.axes.split_last() else {
            let len = limit.min(self.run_bytes - position);
            return Strip::single(self.grid.base.wrapping_add(position), len);
        };
        let (run, within) = divide(position, self.run_bytes);
        let (mut row, column) = divide(run, inner.len);
        let first = inner.offset(column);
        let mut address = self.grid.base.wrapping_add(within).wrapping_add_signed(first);
        for axis in outer.iter().rev() {
            let (rest, index) = divide(row, axis.len);
            (row, address) = (rest, address.wrapping_add_signed(axis.offset(index)));
        }
        let mut len = self.run_bytes - within;
        if inner.ids.is_some() {
            let mut next = column + 1;
            let distance = |next| inner.offset(next).wrapping_sub(first);
            while len < limit && next < inner.len && distance(next) == (within + len) as i64 {
                len += self.run_bytes;
                next += 1;
            }
        } else if within == 0 && len < limit {
            let count = (inner.len - column).min(limit / len);
            return Strip { address, len, stride: inner.stride, count };
        }
        Strip::single(address, len.min(limit))
    }
}

/// The bytes `skip..skip + len` of some spans, one after the other.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Walk {
    spans: SmallVec<[GridSpan; 1]>,
    skip: u64,
    len: u64,
}

impl Walk {
    fn new(item_bytes: u64, grids: impl IntoIterator<Item = Grid>) -> Self {
        let mut walk = Self::default();
        for grid in grids {
            let span = GridSpan::new(walk.len, item_bytes, grid);
            walk.len = span.end().expect("a view's size was checked when it was made");
            walk.spans.push(span);
        }
        walk
    }

    /// A non-empty range of its bytes, with only the spans that it touches.
    fn slice(&self, range: Range<u64>) -> Self {
        let (start, end) = (self.skip + range.start, self.skip + range.end);
        let spans = &self.spans[self.spans.partition_point(|span| span.start <= start) - 1..];
        let (spans, shift) = (spans.iter().take_while(|span| span.start < end), spans[0].start);
        let spans = spans.map(|span| GridSpan { start: span.start - shift, ..span.clone() }).collect();
        Self { spans, skip: start - shift, len: end - start }
    }

    fn is_sound(&self) -> bool {
        let end = self.spans.iter().try_fold(0, |start, span| span.end().filter(|_| span.start == start));
        end.is_some_and(|end| self.skip.checked_add(self.len).is_some_and(|used| used <= end))
    }

    /// The address of its bytes, if they are one run.
    fn contiguous(&self) -> Option<u64> {
        match &self.spans[..] {
            [span] if span.grid.axes.is_empty() => Some(span.grid.base.wrapping_add(self.skip)),
            _ => None,
        }
    }

    #[inline]
    fn strip_at(&self, position: u64, limit: u64) -> Strip {
        let position = self.skip + position;
        let span = match &self.spans[..] {
            [only] => only,
            spans => &spans[spans.partition_point(|span| span.start <= position) - 1],
        };
        span.strip_at(position - span.start, limit)
    }
}

/// Bytes in memory, in the order in which they are transferred.
///
/// One in device memory says so, and refuses the walks that the host's copies use.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct SgList {
    memory: Walk,
    /// Yields positions in `memory`, where a box of a tensor meets a strided view of raw bytes.
    filter: Option<Box<Walk>>,
    #[serde(skip)]
    residence: Residence,
}

impl SgList {
    pub(super) fn new(item_bytes: u64, grids: impl IntoIterator<Item = Grid>) -> Self {
        Self { memory: Walk::new(item_bytes, grids), filter: None, residence: Residence::default() }
    }

    pub fn contiguous(address: u64, len: u64) -> Self {
        let span = GridSpan { start: 0, run_bytes: len, grid: Grid { base: address, axes: Box::default() } };
        let spans = if len > 0 { SmallVec::from_buf([span]) } else { SmallVec::new() };
        Self { memory: Walk { spans, skip: 0, len }, filter: None, residence: Residence::default() }
    }

    /// `len` bytes that go round and round one buffer, to make up or discard data.
    pub fn cycling(address: u64, buffer_bytes: u64, len: u64) -> Self {
        let axes = smallvec![Axis::strided(len / buffer_bytes + 1, 0)];
        Self::new(buffer_bytes, [Grid { base: address, axes }]).window(0, len)
    }

    /// The bytes `start..start + len` of an unfiltered SG list.
    pub(super) fn window(mut self, start: u64, len: u64) -> Self {
        self.memory.skip += start;
        self.memory.len = len;
        self
    }

    /// The bytes of an unfiltered SG list whose positions are the addresses of `positions`.
    pub(super) fn filtered(self, mut positions: Grid) -> Self {
        if let Some(address) = self.memory.contiguous() {
            positions.base += address;
            return Self::new(1, [positions]);
        }
        let filter = Walk::new(1, [positions]);
        match filter.contiguous() {
            Some(start) => self.window(start, filter.len),
            None => Self { filter: Some(Box::new(filter)), ..self },
        }
    }

    /// The same addresses, in that memory. Without bytes it is in none, and counts as the host's.
    pub fn residing(mut self, residence: &Residence) -> Self {
        if self.len() > 0 {
            self.residence = residence.clone();
        }
        self
    }

    pub fn device(&self) -> Device {
        self.residence.device()
    }

    #[inline]
    fn assert_host(&self) {
        assert!(self.device().is_host(), "the host was about to touch memory of {}", self.device());
    }

    /// A non-empty range of its bytes.
    pub fn slice(&self, range: Range<u64>) -> Self {
        assert!(range.start < range.end && range.end <= self.len());
        let (memory, filter) = match &self.filter {
            None => (self.memory.slice(range), None),
            Some(filter) => (self.memory.clone(), Some(Box::new(filter.slice(range)))),
        };
        Self { memory, filter, residence: self.residence.clone() }
    }

    pub fn len(&self) -> u64 {
        self.filter.as_deref().unwrap_or(&self.memory).len
    }

    fn spans(&self) -> impl Iterator<Item = &GridSpan> {
        self.memory.spans.iter().chain(self.filter.iter().flat_map(|filter| &filter.spans))
    }

    /// A lower estimate of the length of its runs.
    pub fn run_bytes(&self) -> u64 {
        self.spans().map(|span| span.run_bytes).fold(self.len(), u64::min)
    }

    /// Addresses that include all of its bytes.
    pub fn bounds(&self) -> Range<u64> {
        let bounds = self.memory.spans.iter().map(|span| span.grid.bounds(span.run_bytes));
        let (start, end) = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0, 0));
        start as u64..end as u64
    }

    /// An upper bound on its size on the wire.
    pub fn description_bytes(&self) -> usize {
        let axis_bytes = |axis: &Axis| 32 + 10 * axis.ids.as_ref().map_or(0, |ids| ids.len());
        64 + self.spans().map(|span| 32 + span.grid.axes.iter().map(axis_bytes).sum::<usize>()).sum::<usize>()
    }

    /// Whether an SG list that a peer sent can be walked. Its addresses still prove nothing.
    pub fn is_sound(&self) -> bool {
        let inside = |span: &GridSpan| {
            let (start, end) = span.grid.bounds(span.run_bytes);
            start >= 0 && end <= i128::from(self.memory.len)
        };
        self.memory.is_sound()
            && self.filter.as_ref().is_none_or(|filter| filter.is_sound() && filter.spans.iter().all(inside))
    }

    /// The runs from `position` on that have one stride: at least one byte, at most `limit`.
    #[inline]
    fn strip_at(&self, position: u64, limit: u64) -> Strip {
        match &self.filter {
            None => self.memory.strip_at(position, limit),
            Some(filter) => {
                let run = filter.strip_at(position, limit);
                self.memory.strip_at(run.address, run.len)
            }
        }
    }

    /// The address and length of each run of a range of its bytes.
    pub fn runs(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        self.assert_host();
        self.device_runs(range)
    }

    /// [`Self::runs`] in any memory, for whoever does not touch it from the host.
    pub fn device_runs(&self, mut range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let mut strip = Strip::default();
        std::iter::from_fn(move || {
            if range.is_empty() {
                return None;
            }
            if strip.count == 0 {
                strip = self.strip_at(range.start, range.end - range.start);
            }
            let run = (strip.address, strip.len);
            strip.consume(strip.len, 1);
            range.start += run.1;
            Some(run)
        })
    }

    /// Its address and length, if all of it is one run.
    pub fn single_run(&self) -> Option<(u64, u64)> {
        self.device_runs(0..self.len()).next().filter(|run| run.1 == self.len())
    }

    /// Whether they are the same bytes in the same order.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.device(), self.len()) == (other.device(), other.len())
            && self.walk(0..self.len(), other, 0).all(|step| step.is_in_place())
    }

    /// The steps that copy a range of its bytes to those of `target` from its byte `at` on.
    pub fn steps(&self, range: Range<u64>, target: &Self, at: u64) -> impl Iterator<Item = CopyStep> {
        self.assert_host();
        target.assert_host();
        self.walk(range, target, at)
    }

    /// [`Self::steps`] in any memory, for a device to carry out. None leaves an allocation.
    pub fn device_steps(&self, range: Range<u64>, target: &Self, at: u64) -> impl Iterator<Item = CopyStep> {
        confined(self.walk(range, target, at), &self.residence, &target.residence)
    }

    fn walk(&self, mut range: Range<u64>, target: &Self, mut at: u64) -> impl Iterator<Item = CopyStep> {
        let (mut from, mut to) = (Strip::default(), Strip::default());
        std::iter::from_fn(move || {
            let left = range.end.checked_sub(range.start).filter(|&left| left > 0)?;
            if from.count == 0 {
                from = self.strip_at(range.start, left);
            }
            if to.count == 0 {
                to = target.strip_at(at, left);
            }
            let len = from.len.min(to.len);
            let (source_count, source_stride) = from.runs_of(len);
            let (target_count, target_stride) = to.runs_of(len);
            let count = source_count.min(target_count);
            let (source, target) = (from.address, to.address);
            from.consume(len, count);
            to.consume(len, count);
            range.start += len * count;
            at += len * count;
            Some(CopyStep { source, target, len, count, source_stride, target_stride })
        })
    }
}

/// SG lists one after the other, so that many small tensors move like one large one.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    sg_lists: Vec<SgList>,
    ends: Vec<u64>,
}

impl Batch {
    pub fn with_capacity(len: usize) -> Self {
        Self { sg_lists: Vec::with_capacity(len), ends: Vec::with_capacity(len) }
    }

    pub fn push(&mut self, sg_list: SgList) {
        self.ends.push(self.len() + sg_list.len());
        self.sg_lists.push(sg_list);
    }

    pub fn len(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn sg_list(&self, index: usize) -> &SgList {
        &self.sg_lists[index]
    }

    /// Puts another SG list of the same length in the place of one.
    pub fn replace(&mut self, index: usize, sg_list: SgList) {
        assert_eq!(sg_list.len(), self.sg_lists[index].len());
        self.sg_lists[index] = sg_list;
    }

    /// The SG lists that a range of its bytes touches, each with its own share of the range.
    pub fn split(&self, range: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
        let first = self.ends.partition_point(|&end| end <= range.start);
        (first..self.sg_lists.len())
            .map(|index| (index, self.ends[index] - self.sg_lists[index].len()))
            .take_while(move |&(_, start)| start < range.end)
            .map(move |(index, start)| {
                (index, range.start.saturating_sub(start)..range.end.min(self.ends[index]) - start)
            })
    }

    /// The address and length of each run of a range of its bytes.
    pub fn runs(&self, range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        self.split(range).flat_map(|(index, share)| self.sg_lists[index].runs(share))
    }
}

impl FromIterator<SgList> for Batch {
    fn from_iter<I: IntoIterator<Item = SgList>>(sg_lists: I) -> Self {
        let sg_lists = sg_lists.into_iter();
        let mut batch = Self::with_capacity(sg_lists.size_hint().0);
        sg_lists.for_each(|sg_list| batch.push(sg_list));
        batch
    }
}
