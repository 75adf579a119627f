//! Memory as a base address plus one offset for each dimension.
//!
//! An offset comes from a stride or from a table. That one form holds strided tensors, chosen
//! blocks and lists of layers, so the planner has no case for each.

use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::limits::DIMS_MAX;

/// One dimension: entry `i` lies `stride * i` bytes from the base, or `stride * ids[i]` with a table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Axis {
    pub len: u64,
    pub stride: i64,
    #[serde(with = "packed")]
    pub ids: Option<Arc<[i64]>>,
    /// No two entries are closer than this many bytes.
    #[serde(skip)]
    pub gap: u64,
}

/// A table as words of one width, 4 bytes where that is enough. No byte moves until it has been decoded.
mod packed {
    use std::sync::Arc;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use serde_bytes::Bytes;

    pub fn serialize<S: Serializer>(ids: &Option<Arc<[i64]>>, to: S) -> Result<S::Ok, S::Error> {
        let Some(ids) = ids else { return None::<()>.serialize(to) };
        let is_wide = ids.iter().fold(false, |is_wide, &id| is_wide | (id != i64::from(id as i32)));
        let bytes = match is_wide {
            true => Vec::from_iter(ids.iter().map(|id| id.to_le_bytes())).into_flattened(),
            false => Vec::from_iter(ids.iter().map(|&id| (id as i32).to_le_bytes())).into_flattened(),
        };
        Some((is_wide, Bytes::new(&bytes))).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Arc<[i64]>>, D::Error> {
        let Some((is_wide, bytes)) = Option::<(bool, &[u8])>::deserialize(from)? else { return Ok(None) };
        match (is_wide, bytes.as_chunks(), bytes.as_chunks()) {
            (true, (words, []), _) => Ok(Some(words.iter().map(|&word| i64::from_le_bytes(word)).collect())),
            (false, _, (words, [])) => {
                Ok(Some(words.iter().map(|&word| i64::from(i32::from_le_bytes(word))).collect()))
            }
            _ => Err(D::Error::custom("a table of ids ends within one")),
        }
    }
}

impl Axis {
    pub fn strided(len: u64, stride: i64) -> Self {
        let stride = if len > 1 { stride } else { 0 };
        Self { len, stride, ids: None, gap: stride.unsigned_abs() }
    }

    /// The axis for a non-empty table, and what to add to the base. Evenly spaced ids need no table.
    pub fn table(ids: Arc<[i64]>, stride: i64, gap: u64) -> (Self, i64) {
        let len = ids.len() as u64;
        let step = ids.get(1).map_or(0, |second| second - ids[0]);
        if ids.windows(2).all(|pair| pair[1] - pair[0] == step) {
            return (Self::strided(len, step * stride), ids[0] * stride);
        }
        (Self { len, stride, ids: Some(ids), gap }, 0)
    }

    /// Wraps on overflow, since a peer may have sent this axis; its addresses are checked before use.
    #[inline]
    pub fn offset(&self, index: u64) -> i64 {
        let id = self.ids.as_ref().map_or(index as i64, |ids| ids[index as usize]);
        id.wrapping_mul(self.stride)
    }

    /// The lowest and the highest offset.
    pub fn reach(&self) -> (i128, i128) {
        let (low, high) = match &self.ids {
            Some(ids) => {
                ids.iter().fold((i64::MAX, i64::MIN), |(low, high), &id| (low.min(id), high.max(id)))
            }
            None => (0, (self.len - 1) as i64),
        };
        let [a, b] = [low, high].map(|id| i128::from(id) * i128::from(self.stride));
        (a.min(b), a.max(b))
    }
}

/// A non-empty array of elements in memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Grid<Axes = SmallVec<[Axis; 2]>> {
    pub base: u64,
    pub axes: Axes,
}

impl Grid {
    fn set_axis(&mut self, dim: usize, (axis, shift): (Axis, i64)) {
        self.axes[dim] = axis;
        self.base = self.base.wrapping_add_signed(shift);
    }

    /// Keeps `len` entries of a dimension, from `start`. The range is in bounds and not empty.
    pub fn narrow(&mut self, dim: usize, start: u64, len: u64) {
        let axis = &self.axes[dim];
        let narrowed = match &axis.ids {
            _ if len == axis.len => return,
            Some(ids) => Axis::table(ids[start as usize..][..len as usize].into(), axis.stride, axis.gap),
            None => (Axis::strided(len, axis.stride), axis.offset(start)),
        };
        self.set_axis(dim, narrowed);
    }

    /// Keeps the listed entries of a dimension. `ids` are in bounds and not empty.
    pub fn pick(&mut self, dim: usize, ids: &Arc<[i64]>, distinct: bool) {
        let axis = &self.axes[dim];
        let ids = match &axis.ids {
            Some(table) => ids.iter().map(|&id| table[id as usize]).collect(),
            None => Arc::clone(ids),
        };
        self.set_axis(dim, Axis::table(ids, axis.stride, if distinct { axis.gap } else { 0 }));
    }

    pub fn elements(&self) -> u64 {
        self.axes.iter().map(|axis| axis.len).product()
    }

    /// The size of one that a peer has sent; `None` unless it is well formed and lies below `address_end`.
    pub fn checked_bytes(&self, item_bytes: u64, address_end: i128) -> Option<u64> {
        // Ids and strides are bounded on their own too, since a zero of either would hide the other.
        let is_near = |number: i64| i128::from(number).abs() <= address_end;
        let is_sound = |axis: &Axis| {
            let has_ids = |ids: &Arc<[i64]>| ids.len() as u64 == axis.len && ids.iter().copied().all(is_near);
            axis.len > 0 && is_near(axis.stride) && axis.ids.as_ref().is_none_or(has_ids)
        };
        if item_bytes == 0 || self.axes.len() > DIMS_MAX + 1 || !self.axes.iter().all(is_sound) {
            return None;
        }
        let len_bytes = self.axes.iter().try_fold(item_bytes, |len, axis| len.checked_mul(axis.len))?;
        let (start, end) = (len_bytes <= i64::MAX as u64).then(|| self.bounds(item_bytes))?;
        let has_near_offsets = |axis: &Axis| {
            let (low, high) = axis.reach();
            -address_end <= low && high <= address_end
        };
        (start > 0 && end <= address_end && self.axes.iter().all(has_near_offsets)).then_some(len_bytes)
    }
}

impl<Axes: Deref<Target = [Axis]>> Grid<Axes> {
    /// The first address, and the one past the last, with elements of `item_bytes`.
    pub fn bounds(&self, item_bytes: u64) -> (i128, i128) {
        let base = i128::from(self.base);
        let reaches = self.axes.iter().map(Axis::reach);
        reaches.fold((base, base + i128::from(item_bytes)), |(start, end), (low, high)| {
            (start.saturating_add(low), end.saturating_add(high))
        })
    }
}
