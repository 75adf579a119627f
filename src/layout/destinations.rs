//! Finds two views that name the same byte, exactly, and mostly without listing their runs.
//!
//! Each view becomes a few lattices: a run, repeated along some axes. Lattices whose bounds are apart are
//! settled by one sort. The others are cut along their coarsest axes, and the cuts are compared in turn. Two
//! things keep the cuts few. Strided axes repeat, so only their first period has to be cut. And views of one
//! list of layers meet in every layer or in none, so only one layer has to be.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::grid::{Axis, Grid};
use super::{Device, Dims, Layout, Region};
use crate::error::{Result, error};

/// The cuts that any search may make.
const CUTS_MAX: u64 = 1 << 22;
/// It may make these more for each lattice and each id, and one for every [`BYTES_PER_CUT`] of the views.
const CUTS_PER_ID: u64 = 8;
const BYTES_PER_CUT: u64 = 4096;
/// So few entries of an axis are cut at once, although coarser axes are left.
const FEW_ENTRIES: u64 = 16;

/// The axis of a lattice that is one run.
const NO_AXIS: u32 = u32::MAX;

/// Some bytes of one view. The first and the last address of its bounds are among them.
#[derive(Debug, Clone, Copy)]
struct Lattice {
    start: u64,
    end: u64,
    /// The position of its view.
    view: u32,
    /// Its coarsest axis, among the levels. The bounds tell how many entries of a strided one it has.
    axis: u32,
}

/// An axis, with the axes within it.
#[derive(Debug)]
struct Level {
    /// A strided one ascends.
    axis: Axis,
    /// The offset of its lowest entry, and how far the highest is from that.
    low: i64,
    reach_bytes: u64,
    /// From the first byte of an entry to its end.
    entry_bytes: u64,
    inner: u32,
    /// The list of layers that it is, if any. Equal lists have one number.
    stack: Option<u32>,
}

impl Level {
    fn entry(&self, of: &Lattice, offset: u64) -> Lattice {
        let start = of.start + offset;
        Lattice { start, end: start + self.entry_bytes, view: of.view, axis: self.inner }
    }
}

/// Why a search ends early.
enum Stop {
    Overlap(u32, u32),
    TooManyCuts,
}

/// Views that are to share no byte. Within one view, bytes may repeat.
#[derive(Debug, Default)]
pub(crate) struct Destinations {
    by_device: SmallVec<[(Device, Vec<Lattice>); 1]>,
    levels: Vec<Level>,
    /// The levels of the last lattice, the finest first. The next one usually has the same.
    last_levels: SmallVec<[u32; 8]>,
    stacks: FxHashMap<Arc<[i64]>, u32>,
    last_stack: Option<u32>,
    views: u32,
    cuts_left: u64,
}

impl Destinations {
    pub fn push(&mut self, layout: &Layout) {
        let device = layout.residence.device();
        let known = self.by_device.iter().position(|known| known.0 == device);
        let device_index = known.unwrap_or(self.by_device.len());
        self.by_device.extend(known.is_none().then(|| (device, Vec::new())));
        let len_bytes = layout.len_bytes();
        self.allow(CUTS_PER_ID + len_bytes / BYTES_PER_CUT);
        if let Some(start) = layout.dense_address().filter(|_| len_bytes > 0) {
            let run = Lattice { start, end: start + len_bytes, view: self.views, axis: NO_AXIS };
            self.by_device[device_index].1.push(run);
        } else {
            for (grid, bytes) in layout.grid_ranges() {
                if bytes.end - bytes.start == grid.elements() * layout.item_bytes {
                    self.push_grid(device_index, grid, layout.item_bytes);
                } else {
                    boxes(grid, layout.item_bytes, bytes)
                        .for_each(|grid| self.push_grid(device_index, &grid, 1));
                }
            }
        }
        self.views += 1;
    }

    fn allow(&mut self, cuts: u64) {
        self.cuts_left = self.cuts_left.saturating_add(cuts);
    }

    fn push_grid(&mut self, device_index: usize, grid: &Grid, item_bytes: u64) {
        let mut sorted = SmallVec::<[&Axis; 8]>::new();
        grid.axes.iter().filter(|axis| axis.len > 1 && axis.stride != 0).for_each(|axis| sorted.push(axis));
        sorted.sort_unstable_by_key(|axis| axis.gap);
        let (mut start, mut entry_bytes, mut inner, mut depth) = (grid.base, item_bytes, NO_AXIS, 0);
        let (mut axes, mut listed) = (sorted.into_iter().peekable(), None);
        while let Some(axis) = axes.next() {
            let extends_run = axis.ids.is_none() && inner == NO_AXIS && axis.gap <= entry_bytes;
            let is_few_blocks = axis.len <= FEW_ENTRIES && !is_stack(axis);
            if is_few_blocks && !extends_run && inner == NO_AXIS && listed.is_none() {
                // A few blocks are a lattice each, and so share their levels with those of other views.
                listed = Some(axis);
                continue;
            }
            let (low, reach_bytes) = if axis.ids.is_some() {
                self.allow(CUTS_PER_ID * axis.len);
                (inner, depth) = (self.level(depth, axis, entry_bytes, inner), depth + 1);
                (self.levels[inner as usize].low, self.levels[inner as usize].reach_bytes)
            } else {
                let (mut len, mut low) = (axis.len, axis.offset(axis.len - 1).min(0));
                let follows =
                    |next: &Axis, len| next.ids.is_none() && axis.gap.checked_mul(len) == Some(next.gap);
                while let Some(next) = axes.next_if(|next| follows(next, len)) {
                    (len, low) = (len * next.len, low + next.offset(next.len - 1).min(0));
                }
                if !extends_run {
                    // Its length is left out, so that lattices of any length share the level.
                    let ascending = Axis::strided(2, axis.gap as i64);
                    (inner, depth) = (self.level(depth, &ascending, entry_bytes, inner), depth + 1);
                }
                (low, (len - 1) * axis.gap)
            };
            (start, entry_bytes) = (start.wrapping_add_signed(low), entry_bytes + reach_bytes);
        }
        let count = listed.map_or(1, |axis| axis.len);
        self.allow(CUTS_PER_ID * count);
        self.by_device[device_index].1.extend((0..count).map(|index| {
            let start = start.wrapping_add_signed(listed.map_or(0, |axis| axis.offset(index)));
            Lattice { start, end: start + entry_bytes, view: self.views, axis: inner }
        }));
    }

    /// Finds or adds the level that has `depth` others within it.
    fn level(&mut self, depth: usize, axis: &Axis, entry_bytes: u64, inner: u32) -> u32 {
        let is_same = |level: &Level| {
            level.axis.stride == axis.stride
                && level.axis.ids.as_ref().map(Arc::as_ptr) == axis.ids.as_ref().map(Arc::as_ptr)
        };
        let like = |index: Option<u32>| index.filter(|&index| is_same(&self.levels[index as usize]));
        let last = like(self.last_levels.get(depth).copied());
        let like = last.or_else(|| like(self.last_stack)).map(|index| &self.levels[index as usize]);
        if let Some((index, level)) = last.zip(like)
            && (level.entry_bytes, level.inner) == (entry_bytes, inner)
        {
            return index;
        }
        let (low, reach_bytes, stack) = match like {
            Some(level) => (level.low, level.reach_bytes, level.stack),
            None => {
                let ((low, high), next) = (axis.reach(), self.stacks.len() as u32);
                let offsets = axis.ids.as_ref().filter(|_| is_stack(axis));
                let stack = offsets.map(|offsets| *self.stacks.entry(Arc::clone(offsets)).or_insert(next));
                (low as i64, (high - low) as u64, stack)
            }
        };
        let index = self.levels.len() as u32;
        self.levels.push(Level { axis: axis.clone(), low, reach_bytes, entry_bytes, inner, stack });
        self.last_levels.truncate(depth);
        self.last_levels.push(index);
        self.last_stack = stack.map(|_| index).or(self.last_stack);
        index
    }

    /// The positions of two views that share a byte, the lower first.
    pub fn find_overlap(self) -> Result<Option<(usize, usize)>> {
        let Self { by_device, levels, stacks, cuts_left, .. } = self;
        let cuts_max = cuts_left.saturating_add(CUTS_MAX);
        let mut search = Search { levels: &levels, cuts_left: cuts_max };
        match by_device.into_iter().try_for_each(|(_, lattices)| search.by_stacks(lattices, stacks.len())) {
            Ok(()) => Ok(None),
            Err(Stop::Overlap(a, b)) => Ok(Some((a.min(b) as usize, a.max(b) as usize))),
            Err(Stop::TooManyCuts) => Err(error!(
                LimitExceeded,
                "the views interleave so irregularly that {cuts_max} steps do not show whether they overlap; \
                 pass them in separate calls"
            )),
        }
    }
}

/// Whether it may be a list of layers, whose table counts bytes.
fn is_stack(axis: &Axis) -> bool {
    axis.ids.is_some() && axis.stride == 1
}

/// The grids of single bytes that make up a range of a grid's bytes.
fn boxes(grid: &Grid, item_bytes: u64, bytes: Range<u64>) -> impl Iterator<Item = Grid> {
    let mut whole = grid.clone();
    whole.axes.push(Axis::strided(item_bytes, 1));
    let shape: Dims = whole.axes.iter().map(|axis| axis.len).collect();
    Region::of_range(&shape, bytes.start, bytes.end).into_iter().map(move |Region { origin, extent }| {
        let mut part = whole.clone();
        (0..origin.len()).for_each(|dim| part.narrow(dim, origin[dim], extent[dim]));
        part
    })
}

struct Search<'a> {
    levels: &'a [Level],
    cuts_left: u64,
}

impl<'a> Search<'a> {
    fn level(&self, lattice: &Lattice) -> Option<&'a Level> {
        self.levels.get(lattice.axis as usize)
    }

    fn spend(&mut self, cuts: u64) -> Result<(), Stop> {
        self.cuts_left = self.cuts_left.checked_sub(cuts).ok_or(Stop::TooManyCuts)?;
        Ok(())
    }

    /// [`Self::sweep`], in only the lowest layer of each list of layers if nothing else reaches into them.
    fn by_stacks(&mut self, mut lattices: Vec<Lattice>, stacks: usize) -> Result<(), Stop> {
        let levels = self.levels;
        let stack_of =
            |lattice: &Lattice| levels.get(lattice.axis as usize)?.stack.map(|stack| stack as usize);
        // For each list: one of its levels, and the bounds of all that its views use of the lowest layer.
        let mut hulls = vec![None::<(&Level, Range<u64>)>; stacks];
        for (lattice, stack) in lattices.iter().filter_map(|lattice| Some((lattice, stack_of(lattice)?))) {
            let level = &levels[lattice.axis as usize];
            let Lattice { start, end, .. } = level.entry(lattice, 0);
            let (_, hull) = hulls[stack].get_or_insert((level, start..end));
            *hull = hull.start.min(start)..hull.end.max(end);
        }
        for hull in &mut hulls {
            hull.take_if(|(level, hull)| hull.end - hull.start > level.axis.gap);
        }
        if hulls.iter().all(Option::is_none) {
            return self.sweep(&mut lattices);
        }
        let is_stacked = |lattice: &Lattice| stack_of(lattice).is_some_and(|stack| hulls[stack].is_some());
        let mut outline: Vec<_> = lattices.iter().filter(|lattice| !is_stacked(lattice)).copied().collect();
        // Each hull counts as a view of its own.
        for (view, (level, hull)) in (0..=u32::MAX).rev().zip(hulls.iter().flatten()) {
            outline.extend(offsets(level).map(|offset| Lattice {
                start: hull.start + offset,
                end: hull.end + offset,
                view,
                axis: NO_AXIS,
            }));
        }
        match self.sweep(&mut outline) {
            Err(Stop::Overlap(..)) => {}
            apart => {
                apart?;
                lattices.retain(is_stacked);
                for lattice in &mut lattices {
                    *lattice = levels[lattice.axis as usize].entry(lattice, 0);
                }
            }
        }
        self.sweep(&mut lattices)
    }

    /// Compares lattices whose bounds overlap.
    fn sweep(&mut self, lattices: &mut [Lattice]) -> Result<(), Stop> {
        lattices.sort_unstable_by_key(|lattice| lattice.start);
        let mut rest = &*lattices;
        while let Some(mut furthest) = rest.first() {
            let (mut len, mut is_mixed) = (1, false);
            while let Some(next) = rest.get(len).filter(|next| next.start < furthest.end) {
                if next.view != furthest.view {
                    if furthest.axis == NO_AXIS || next.start == furthest.start {
                        return Err(Stop::Overlap(furthest.view, next.view));
                    }
                    is_mixed = true;
                }
                furthest = if next.end > furthest.end { next } else { furthest };
                len += 1;
            }
            let cluster;
            (cluster, rest) = rest.split_at(len);
            if is_mixed {
                let mut cuts = self.cut(cluster)?;
                self.sweep(&mut cuts)?;
            }
        }
        Ok(())
    }

    /// Simpler parts of some sorted lattices, of which two overlap if two of the lattices do.
    ///
    /// Past its first period, a strided lattice that has a byte also has the one a period before. So the lowest
    /// byte that two share is in the head of one of them: its first period, or all of it if it is not strided.
    fn cut(&mut self, cluster: &[Lattice]) -> Result<Vec<Lattice>, Stop> {
        let strided = |lattice: &Lattice| self.level(lattice).filter(|level| level.axis.ids.is_none());
        let (mut period, mut coarsest) = (Some(1), 0);
        for stride in cluster.iter().filter_map(strided).map(|level| level.axis.gap) {
            period = period.and_then(|period| common_multiple(period, stride));
            coarsest = coarsest.max(stride);
        }
        let mut heads = Vec::<Range<u64>>::new();
        for lattice in cluster {
            let head_bytes = strided(lattice).zip(period).map_or(u64::MAX, |(level, period)| {
                (period - level.axis.gap).saturating_add(level.entry_bytes)
            });
            let end = lattice.end.min(lattice.start.saturating_add(head_bytes));
            match heads.last_mut().filter(|last| lattice.start <= last.end) {
                Some(last) => last.end = last.end.max(end),
                None => heads.push(lattice.start..end),
            }
        }
        self.spend(cluster.len() as u64)?;
        let (mut cuts, mut heads) = (Vec::with_capacity(cluster.len()), &heads[..]);
        for lattice in cluster {
            heads = &heads[usize::from(heads[0].end <= lattice.start)..];
            match self.level(lattice) {
                None => cuts.push(*lattice),
                Some(level) if level.axis.ids.is_some() => {
                    self.spend(level.axis.len)?;
                    cuts.extend(offsets(level).map(|offset| level.entry(lattice, offset)));
                }
                Some(level) => {
                    self.cut_strided(lattice, level, heads, level.axis.gap > coarsest / 2, &mut cuts)?
                }
            }
        }
        Ok(cuts)
    }

    /// Adds the entries that reach into the heads, of which the first holds the lattice's start. Those of a fine
    /// axis stay together, since coarser lattices may leave few of them to compare.
    fn cut_strided(
        &mut self,
        lattice: &Lattice,
        level: &Level,
        mut heads: &[Range<u64>],
        is_coarse: bool,
        cuts: &mut Vec<Lattice>,
    ) -> Result<(), Stop> {
        let stride = level.axis.gap;
        // Entries are named by their offsets, which are below this.
        let offsets_end = lattice.end - lattice.start - level.entry_bytes + 1;
        let round_up = |offset: u64| {
            if offset <= stride { stride * offset.min(1) } else { offset.next_multiple_of(stride) }
        };
        let mut next = 0;
        while next < offsets_end && heads.last().is_some_and(|last| lattice.start + next < last.end) {
            if heads[0].end <= lattice.start + next {
                heads = &heads[heads.partition_point(|head| head.end <= lattice.start + next)..];
                self.spend(1)?;
            }
            let first =
                next.max(round_up((heads[0].start + 1).saturating_sub(lattice.start + level.entry_bytes)));
            next = first.max(round_up(offsets_end.min(heads[0].end - lattice.start)));
            if next - first == stride {
                cuts.push(level.entry(lattice, first));
            } else if is_coarse || (next - first) / stride <= FEW_ENTRIES {
                self.spend((next - first) / stride)?;
                let offsets = (first..next).step_by(stride as usize);
                cuts.extend(offsets.map(|offset| level.entry(lattice, offset)));
            } else {
                let end = level.entry(lattice, next - stride).end;
                cuts.push(Lattice { start: lattice.start + first, end, ..*lattice });
            }
        }
        Ok(())
    }
}

/// How far each entry of a table is from the lowest.
fn offsets(level: &Level) -> impl Iterator<Item = u64> {
    let Level { axis, low, .. } = level;
    axis.ids.iter().flat_map(move |ids| ids.iter().map(move |id| (id * axis.stride - low) as u64))
}

/// The least one; `None` if it overflows.
fn common_multiple(a: u64, b: u64) -> Option<u64> {
    if a == b {
        return Some(a);
    }
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).checked_mul(b)
}
