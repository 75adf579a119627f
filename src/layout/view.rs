//! The description of a view, and the ways in which views compose.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::grid::{Axis, Grid};
use super::plan::{DimOrder, size_bytes};
use super::region::row_major;
use super::{DType, Dims, Footprint, Region, Residence, Selection, SgList, Spec};
use crate::error::{Result, ensure, error};
use crate::limits::{BLOCKS_MAX, DIMS_MAX, check_count};

/// No process has addresses above this, and differences of those below cannot overflow.
const ADDRESS_END: i128 = 1 << 60;
/// The grids and block ids of a view whose description is worth making before anyone asks.
pub(crate) const DESCRIBED_ITEMS_MAX: usize = 1 << 16;

/// A box of a tensor of the shape `of`.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Shard {
    origin: Dims,
    of: Dims,
}

/// Where a view stands in the tensor that its key names.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Coverage {
    /// All of the tensor.
    Whole,
    Shard(Box<Shard>),
    /// Raw bytes from this offset of an offer of any size.
    From(u64),
}

/// A view's dtype, logical shape and addresses.
#[derive(Debug, Clone)]
pub(crate) struct Layout {
    dtype: DType,
    shape: Dims,
    coverage: Coverage,
    /// For a raw view, its first byte among those of `grids`.
    raw_start: Option<u64>,
    pub(super) item_bytes: u64,
    /// None when empty; usually one; several for layers that differ in their strides, and for joined parts.
    pub(super) grids: SmallVec<[Grid; 1]>,
    /// For joined parts, the byte at which each grid ends, so that a range needs only its own.
    ends: Option<Arc<[u64]>>,
    pub residence: Residence,
}

/// What a reader in another process needs to select from a view of host memory by itself.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    memory: Memory,
    dtype: DType,
    shape: Dims,
    is_raw: bool,
}

/// The start of an encoded description whose memory is dense.
#[derive(Deserialize)]
enum DenseStart {
    Dense { address: u64, len_bytes: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
enum Memory {
    /// One run, which most views are.
    Dense {
        address: u64,
        len_bytes: u64,
    },
    Grids {
        item_bytes: u64,
        raw_start: u64,
        grids: Vec<Grid>,
    },
}

impl Description {
    /// [`Layout::select`] on an encoded one; `None` also if it is malformed. The addresses still prove nothing.
    #[inline]
    pub fn select(encoded: &[u8], selection: &Selection) -> Option<SgList> {
        match (selection, postcard::from_bytes(encoded)) {
            (Selection::All, Ok(DenseStart::Dense { address, len_bytes })) => {
                Some(SgList::contiguous(address, len_bytes))
            }
            _ => postcard::from_bytes::<Self>(encoded).ok()?.select_decoded(selection),
        }
    }

    fn select_decoded(self, selection: &Selection) -> Option<SgList> {
        let Self { dtype, shape, is_raw, memory } = self;
        let len_bytes = Spec { dtype, shape: shape.clone(), raw: is_raw }.checked_bytes().ok()?;
        let (item_bytes, raw_start, grids) = match memory {
            Memory::Dense { address, .. } => {
                let dense = Layout::strided(address, dtype, &shape, None).ok()?;
                return Layout { raw_start: is_raw.then_some(0), ..dense }.select(selection).ok();
            }
            Memory::Grids { item_bytes, raw_start, grids } => (item_bytes, raw_start, grids),
        };
        let add = |sum: u64, grid: &Grid| sum.checked_add(grid.checked_bytes(item_bytes, ADDRESS_END)?);
        let total_bytes = grids.iter().try_fold(0, add).filter(|&total| total <= i64::MAX as u64)?;
        let has_shape = |grid: &Grid| {
            let leading = shape.first().map(|&len| if grids.len() > 1 { 1 } else { len });
            grid.axes.iter().map(|axis| axis.len).eq(leading.into_iter().chain(shape.iter().skip(1).copied()))
        };
        let fits = match is_raw {
            true => raw_start.checked_add(len_bytes)? <= total_bytes,
            false => {
                (item_bytes, total_bytes) == (dtype.size_bytes(), len_bytes) && grids.iter().all(has_shape)
            }
        };
        let (raw_start, grids) = (is_raw.then_some(raw_start), SmallVec::from_vec(grids));
        let (coverage, residence) = (Coverage::Whole, Residence::default());
        let layout = Layout { dtype, shape, coverage, raw_start, item_bytes, grids, ends: None, residence };
        (fits && len_bytes > 0).then(|| layout.select(selection).ok())?
    }
}

impl Layout {
    /// `None` unless it has bytes in host memory, in at most `items_max` grids and block ids.
    pub fn describe(&self, items_max: usize) -> Option<Description> {
        let memory = match self.dense_address() {
            Some(address) => Memory::Dense { address, len_bytes: self.len_bytes() },
            None => {
                let (mut grids, mut raw_start, mut items) = (Vec::new(), None, 0);
                for (grid, range) in self.grid_ranges().filter(|_| self.residence.device().is_host()) {
                    items +=
                        1 + grid.axes.iter().flat_map(|axis| &axis.ids).map(|ids| ids.len()).sum::<usize>();
                    (items <= items_max).then_some(())?;
                    raw_start.get_or_insert(range.start);
                    grids.push(grid.clone());
                }
                Memory::Grids { item_bytes: self.item_bytes, raw_start: raw_start?, grids }
            }
        };
        Some(Description { dtype: self.dtype, shape: self.shape.clone(), is_raw: self.is_raw(), memory })
    }

    pub fn strided(address: u64, dtype: DType, shape: &[u64], strides_bytes: Option<&[i64]>) -> Result<Self> {
        let item_bytes = dtype.size_bytes();
        let len_bytes = size_bytes(dtype, shape)?;
        if let Some(strides) = strides_bytes.filter(|strides| strides.len() != shape.len()) {
            return Err(error!(InvalidArgument, "shape {shape:?} and strides {strides:?} differ in length"));
        }
        let mut grids = SmallVec::new();
        if len_bytes > 0 {
            ensure!(address != 0, InvalidArgument, "the data pointer of a tensor of shape {shape:?} is null");
            let dense = row_major(shape);
            let stride =
                |dim: usize| strides_bytes.map_or((dense[dim] * item_bytes) as i64, |strides| strides[dim]);
            let axes = (0..shape.len()).map(|dim| Axis::strided(shape[dim], stride(dim))).collect();
            let grid = Grid { base: address, axes };
            let (start, end) = grid.bounds(item_bytes);
            ensure!(
                start > 0 && end <= ADDRESS_END,
                InvalidArgument,
                "shape {shape:?} with byte strides {:?} at {address:#x} overflows the address space",
                (0..shape.len()).map(stride).collect::<Vec<_>>()
            );
            grids.push(grid);
        }
        Ok(Self {
            dtype,
            shape: Dims::from_slice(shape),
            coverage: Coverage::Whole,
            raw_start: None,
            item_bytes,
            grids,
            ends: None,
            residence: Residence::default(),
        })
    }

    pub fn stack(layers: &[&Self]) -> Result<Self> {
        let first = *layers.first().ok_or_else(|| error!(InvalidArgument, "the list of layers is empty"))?;
        check_count(layers.len(), "layers", BLOCKS_MAX)?;
        for (index, layer) in layers.iter().enumerate() {
            layer.ensure_typed("layers")?;
            ensure!(
                (layer.dtype, &layer.shape) == (first.dtype, &first.shape),
                InvalidArgument,
                "layer {index} is {} {:?}, but layer 0 is {} {:?}",
                layer.dtype,
                layer.shape,
                first.dtype,
                first.shape
            );
            let is_same_shard = layer.coverage == first.coverage;
            ensure!(is_same_shard, InvalidArgument, "layers 0 and {index} are different shards");
            ensure!(
                layer.grids.len() <= 1,
                InvalidArgument,
                "layer {index} is itself a list of layers with different strides"
            );
        }
        let count = layers.len() as u64;
        let mut stacked = first.clone();
        stacked.residence = Self::residence_of(layers)?;
        stacked.shape.insert(0, count);
        if let Coverage::Shard(shard) = &mut stacked.coverage {
            shard.origin.insert(0, 0);
            shard.of.insert(0, count);
        }
        stacked.check_size()?;
        let Some(grid) = stacked.grids.first_mut() else { return Ok(stacked) };
        if layers.iter().all(|layer| layer.grids[0].axes == grid.axes) {
            let offsets: Arc<[i64]> =
                layers.iter().map(|layer| layer.grids[0].base.wrapping_sub(grid.base) as i64).collect();
            let gap = closest(&offsets).map_or(0, |(low, high)| high.abs_diff(low));
            grid.axes.insert(0, Axis::table(offsets, 1, gap).0);
        } else {
            stacked.grids = layers.iter().map(|layer| layer.grids[0].clone()).collect();
            stacked.grids.iter_mut().for_each(|grid| grid.axes.insert(0, Axis::strided(1, 0)));
        }
        Ok(stacked)
    }

    pub fn concat(parts: &[&Self]) -> Result<Self> {
        let (mut grids, mut len_bytes) = (SmallVec::new(), 0u64);
        for (index, part) in parts.iter().enumerate().filter(|(_, part)| part.len_bytes() > 0) {
            len_bytes = len_bytes.saturating_add(part.len_bytes());
            ensure!(len_bytes <= i64::MAX as u64, InvalidArgument, "the size of the parts overflows");
            let sg_list = part.sg_list();
            if let Some((base, len)) = sg_list.single_run() {
                grids.push(Grid { base, axes: smallvec![Axis::strided(len, 1)] });
                continue;
            }
            let whole_bytes: u64 = part.grids.iter().map(|grid| grid.elements() * part.item_bytes).sum();
            ensure!(
                whole_bytes == sg_list.len(),
                InvalidArgument,
                "part {index} is a raw range of a strided view; join the views first, then take the range"
            );
            grids.extend(part.grids.iter().cloned().map(|mut grid| {
                grid.axes.extend((part.item_bytes > 1).then(|| Axis::strided(part.item_bytes, 1)));
                grid
            }));
        }
        check_count(grids.len(), "parts", BLOCKS_MAX)?;
        let ends = grids.iter().scan(0, |end, grid: &Grid| {
            *end += grid.elements();
            Some(*end)
        });
        let ends = Some(ends.collect());
        Ok(Self {
            dtype: DType::U8,
            shape: smallvec![len_bytes],
            coverage: Coverage::Whole,
            raw_start: Some(0),
            item_bytes: 1,
            grids,
            ends,
            residence: Self::residence_of(parts)?,
        })
    }

    /// Where all of these lie. Those without bytes go with any.
    fn residence_of(parts: &[&Self]) -> Result<Residence> {
        let filled = || parts.iter().filter(|part| !part.grids.is_empty()).map(|part| &part.residence);
        let first = filled().next().or(parts.first().map(|part| &part.residence));
        let device = first.map(Residence::device).unwrap_or_default();
        if let Some(other) = filled().map(Residence::device).find(|&other| other != device) {
            return Err(error!(InvalidArgument, "one view cannot join memory of {device} and of {other}"));
        }
        Ok(Residence::new(device, filled().flat_map(Residence::boundaries).copied().collect()))
    }

    pub fn layer(&self, index: u64) -> Result<Self> {
        self.ensure_typed("layers")?;
        let count = self.shape.first().copied().unwrap_or(0);
        ensure!(index < count, InvalidArgument, "layer {index} is out of range for {count} layers");
        let mut layer = self.clone();
        layer.shape.remove(0);
        if let Coverage::Shard(shard) = &mut layer.coverage {
            shard.origin.remove(0);
            shard.of.remove(0);
        }
        match &mut layer.grids[..] {
            [] => return Ok(layer),
            [grid] => grid.narrow(0, index, 1),
            _ => layer.grids = smallvec![self.grids[index as usize].clone()],
        }
        layer.grids[0].axes.remove(0);
        Ok(layer)
    }

    pub fn blocks(&self, ids: &[i64], axis: usize) -> Result<Self> {
        self.ensure_typed("blocks")?;
        let shape = &self.shape;
        ensure!(axis < shape.len(), InvalidArgument, "axis {axis} is out of range for shape {shape:?}");
        check_count(ids.len(), "block ids", BLOCKS_MAX)?;
        // The copy is what is checked, since Python lends its callers' arrays, which their threads can change.
        let (count, ids) = (self.shape[axis], Arc::<[i64]>::from(ids));
        if let Some(position) = ids.iter().position(|&id| id as u64 >= count) {
            let id = ids[position];
            return Err(error!(
                InvalidArgument,
                "block id {id} at position {position} is out of range for {count} blocks"
            ));
        }
        let mut chosen = self.clone();
        chosen.shape[axis] = ids.len() as u64;
        if let Coverage::Shard(shard) = &mut chosen.coverage {
            ensure!(
                shard.of[axis] == count,
                InvalidArgument,
                "the view is sharded along its block axis; take blocks first, then the shard"
            );
            shard.of[axis] = ids.len() as u64;
        }
        chosen.check_size()?;
        if ids.is_empty() {
            chosen.grids.clear();
        } else if axis == 0 && self.grids.len() > 1 {
            chosen.grids = ids.iter().map(|&id| self.grids[id as usize].clone()).collect();
        } else {
            let distinct = are_distinct(&ids, count);
            chosen.grids.iter_mut().for_each(|grid| grid.pick(axis, &ids, distinct));
        }
        Ok(chosen)
    }

    pub fn shard(&self, origin: &[u64], of: &[u64]) -> Result<Self> {
        let (inner_origin, inner_shape) = match &self.coverage {
            Coverage::Whole => (None, &self.shape),
            Coverage::Shard(shard) => (Some(&shard.origin), &shard.of),
            Coverage::From(_) => {
                return Err(error!(
                    InvalidArgument,
                    "a raw view with a source offset cannot also be a shard"
                ));
            }
        };
        let mut placed = Region { origin: Dims::from_slice(origin), extent: inner_shape.clone() };
        ensure!(
            placed.fits(of),
            InvalidArgument,
            "a shard of shape {inner_shape:?} at {origin:?} lies outside its tensor of shape {of:?}"
        );
        size_bytes(self.dtype, of)?;
        for (outer, inner) in placed.origin.iter_mut().zip(inner_origin.into_iter().flatten()) {
            *outer += inner;
        }
        let coverage = Coverage::Shard(Box::new(Shard { origin: placed.origin, of: Dims::from_slice(of) }));
        Ok(Self { coverage, ..self.clone() })
    }

    pub fn raw(&self, offset: u64, length: Option<u64>, source_offset: Option<u64>) -> Result<Self> {
        let len_bytes = self.len_bytes();
        let length = length.unwrap_or(len_bytes.saturating_sub(offset));
        ensure!(
            offset.checked_add(length).is_some_and(|end| end <= len_bytes),
            InvalidArgument,
            "{length} bytes at offset {offset} lie outside a view of {len_bytes} bytes"
        );
        if let Some(start) = source_offset {
            let fits = start <= i64::MAX as u64 - length;
            ensure!(fits, InvalidArgument, "{length} bytes at source offset {start} overflow");
        }
        Ok(Self {
            dtype: DType::U8,
            shape: smallvec![length],
            coverage: source_offset.map_or(Coverage::Whole, Coverage::From),
            raw_start: Some(self.raw_start.unwrap_or(0) + offset),
            ..self.clone()
        })
    }

    fn ensure_typed(&self, what: &str) -> Result<()> {
        ensure!(
            self.raw_start.is_none(),
            InvalidArgument,
            "a raw view has no {what}; take the {what} first, then their raw bytes"
        );
        Ok(())
    }

    fn check_size(&self) -> Result<u64> {
        match &self.coverage {
            Coverage::Shard(shard) => size_bytes(self.dtype, &shard.of),
            _ => size_bytes(self.dtype, &self.shape),
        }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    pub fn len_bytes(&self) -> u64 {
        self.shape.iter().product::<u64>() * self.dtype.size_bytes()
    }

    pub fn is_raw(&self) -> bool {
        self.raw_start.is_some()
    }

    pub fn is_shard(&self) -> bool {
        matches!(self.coverage, Coverage::Shard(_))
    }

    /// Addresses that include all of its bytes.
    pub fn bounds(&self) -> Range<u64> {
        let bounds = self.grids.iter().map(|grid| grid.bounds(self.item_bytes));
        let (start, end) = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0, 0));
        start as u64..end as u64
    }

    pub fn footprint(&self) -> Footprint {
        let (origin, shape) = match &self.coverage {
            Coverage::Whole => (smallvec![0; self.shape.len()], self.shape.clone()),
            Coverage::Shard(shard) => (shard.origin.clone(), shard.of.clone()),
            Coverage::From(start) => (smallvec![*start], smallvec![start + self.shape[0]]),
        };
        Footprint {
            spec: Spec { dtype: self.dtype, shape, raw: self.raw_start.is_some() },
            region: Region { origin, extent: self.shape.clone() },
            open_ended: matches!(self.coverage, Coverage::From(_)),
        }
    }

    /// Whether its footprint is all of such a tensor. It is far cheaper than that.
    pub fn is_whole(&self, spec: &Spec) -> bool {
        let is_all = match &self.coverage {
            Coverage::Whole => true,
            Coverage::Shard(shard) => shard.of == self.shape,
            Coverage::From(_) => false,
        };
        is_all && (self.dtype, self.is_raw()) == (spec.dtype, spec.raw) && self.shape == spec.shape
    }

    /// Whether it can be walked in any order of its dimensions.
    pub fn is_reorderable(&self) -> bool {
        self.grids.len() <= 1
    }

    /// The order of dimensions that gives it the longest runs; empty for row-major.
    pub fn memory_order(&self) -> DimOrder {
        let ([grid], None) = (&self.grids[..], self.raw_start) else { return DimOrder::new() };
        let gaps = || grid.axes.iter().filter(|axis| axis.len > 1).map(|axis| Reverse(axis.gap));
        if gaps().is_sorted() {
            return DimOrder::new();
        }
        let mut order: DimOrder = (0..grid.axes.len() as u8).collect();
        order.sort_by_key(|&dim| Reverse(grid.axes[usize::from(dim)].gap));
        order
    }

    /// The address of its first byte, if it is plainly one run of host memory. It is far cheaper than an SG list.
    pub fn dense_address(&self) -> Option<u64> {
        let ([grid], None, true) = (&self.grids[..], &self.ends, self.residence.device().is_host()) else {
            return None;
        };
        let mut axes = grid.axes.iter().rev().filter(|axis| axis.len > 1);
        axes.try_fold(self.item_bytes, |run, axis| {
            (axis.ids.is_none() && axis.stride == run as i64).then(|| run * axis.len)
        })?;
        Some(grid.base + self.raw_start.unwrap_or(0))
    }

    /// All of its bytes, in row-major order.
    pub fn sg_list(&self) -> SgList {
        match self.dense_address() {
            Some(address) => SgList::contiguous(address, self.len_bytes()),
            None => self.sg_list_of(0, self.len_bytes()).residing(&self.residence),
        }
    }

    fn sg_list_of(&self, start: u64, len: u64) -> SgList {
        let start = self.raw_start.unwrap_or(0) + start;
        let (grids, skipped) = match &self.ends {
            None => (&self.grids[..], 0),
            Some(_) if len == 0 => return SgList::default(),
            Some(ends) => {
                let [first, last] =
                    [start, start + len - 1].map(|byte| ends.partition_point(|&end| end <= byte));
                (&self.grids[first..=last], first.checked_sub(1).map_or(0, |before| ends[before]))
            }
        };
        SgList::new(self.item_bytes, grids.iter().cloned()).window(start - skipped, len)
    }

    /// The grids that hold its bytes, each with those of its own bytes, in row-major order, that the view has.
    pub(super) fn grid_ranges(&self) -> impl Iterator<Item = (&Grid, Range<u64>)> {
        let start = self.raw_start.unwrap_or(0);
        let (end, ends) = (start + self.len_bytes(), self.ends.as_deref().unwrap_or_default());
        let first = ends.partition_point(|&end| end <= start);
        let mut next = first.checked_sub(1).map_or(0, |before| ends[before]);
        let ranges = self.grids[first..].iter().map_while(move |grid| {
            let at = next;
            next += grid.elements() * self.item_bytes;
            (at < end).then(|| (grid, start.saturating_sub(at)..end.min(next) - at))
        });
        ranges.filter(|(_, range)| !range.is_empty())
    }

    /// The bytes that a selection names. The selection may come from a peer, so it is checked.
    pub fn select(&self, selection: &Selection) -> Result<SgList> {
        let sg_list = match selection {
            Selection::All => return Ok(self.sg_list()),
            Selection::Nothing => Some(SgList::default()),
            Selection::Box { region, order } => self.select_box(region, order),
            Selection::Bytes { start, axes } => self.select_bytes(*start, axes),
        };
        sg_list.map(|sg_list| sg_list.residing(&self.residence)).ok_or_else(|| {
            error!(Mismatch, "the request lies outside the offered view of shape {:?}", self.shape)
        })
    }

    fn select_box(&self, region: &Region, order: &[u8]) -> Option<SgList> {
        let dims = self.shape.len();
        let permutes =
            self.is_reorderable() && order.len() == dims && (0..dims as u8).all(|dim| order.contains(&dim));
        let is_inside = region.fits(&self.shape) && region.volume() > 0;
        if self.is_raw() || !is_inside || !(order.is_empty() || permutes) {
            return None;
        }
        let (grids, first_dim) = match &self.grids[..] {
            [_] => (&self.grids[..], 0),
            layers => (&layers[region.origin[0] as usize..][..region.extent[0] as usize], 1),
        };
        let narrowed = grids.iter().cloned().map(|mut grid| {
            (first_dim..dims).for_each(|dim| grid.narrow(dim, region.origin[dim], region.extent[dim]));
            if !order.is_empty() {
                grid.axes = order.iter().map(|&dim| grid.axes[usize::from(dim)].clone()).collect();
            }
            grid
        });
        Some(SgList::new(self.item_bytes, narrowed))
    }

    fn select_bytes(&self, start: u64, axes: &[(u64, i64)]) -> Option<SgList> {
        let len = axes.iter().try_fold(1u64, |len, axis| len.checked_mul(axis.0))?;
        if axes.len() > DIMS_MAX + 1 || len == 0 || len > self.len_bytes() {
            return None;
        }
        let axes = axes.iter().map(|&(len, stride)| Axis::strided(len, stride)).collect();
        let mut positions = Grid { base: start, axes };
        let (first, end) = positions.bounds(1);
        if first < 0 || end > i128::from(self.len_bytes()) {
            return None;
        }
        positions.base -= first as u64;
        Some(self.sg_list_of(first as u64, (end - first) as u64).filtered(positions))
    }
}

/// The two closest values.
pub(super) fn closest(values: &[i64]) -> Option<(i64, i64)> {
    let mut sorted = values.to_vec();
    sorted.sort_unstable();
    sorted.windows(2).map(|pair| (pair[0], pair[1])).min_by_key(|(low, high)| high.abs_diff(*low))
}

/// Whether no id repeats, in time that does not depend on `count`, which all are below.
fn are_distinct(ids: &[i64], count: u64) -> bool {
    let words = count.div_ceil(64);
    if words > 16 * ids.len() as u64 {
        return closest(ids).is_none_or(|(low, high)| low != high);
    }
    let mut seen = vec![0u64; words as usize];
    ids.iter().all(|&id| {
        let (word, bit) = (&mut seen[id as usize / 64], 1 << (id % 64));
        let fresh = *word & bit == 0;
        *word |= bit;
        fresh
    })
}
