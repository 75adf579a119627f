//! Boxes in a tensor's index space.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::Dims;

/// The elements `origin[d]..origin[d] + extent[d]` of each dimension `d`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Region {
    pub origin: Dims,
    pub extent: Dims,
}

impl Region {
    pub fn whole(shape: &[u64]) -> Self {
        Self { origin: smallvec![0; shape.len()], extent: Dims::from_slice(shape) }
    }

    /// Whether it lies inside a tensor of this shape. The other methods assume that it does.
    pub fn fits(&self, shape: &[u64]) -> bool {
        self.origin.len() == shape.len()
            && self.extent.len() == shape.len()
            && (0..shape.len())
                .all(|d| self.origin[d].checked_add(self.extent[d]).is_some_and(|end| end <= shape[d]))
    }

    pub fn volume(&self) -> u64 {
        self.extent.iter().product()
    }

    fn end(&self, dim: usize) -> u64 {
        self.origin[dim] + self.extent[dim]
    }

    /// The shared elements, if there are any.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let mut shared = self.clone();
        for dim in 0..self.origin.len() {
            let start = self.origin[dim].max(other.origin[dim]);
            let len = self.end(dim).min(other.end(dim)).saturating_sub(start);
            if len == 0 {
                return None;
            }
            (shared.origin[dim], shared.extent[dim]) = (start, len);
        }
        Some(shared)
    }

    /// Appends disjoint boxes for what is left without `inner`, which lies inside it.
    pub fn subtract(mut self, inner: &Self, rest: &mut Vec<Self>) {
        for dim in 0..self.origin.len() {
            let before = (self.origin[dim], inner.origin[dim]);
            let after = (inner.end(dim), self.end(dim));
            for (start, end) in [before, after] {
                if start < end {
                    let mut slab = self.clone();
                    (slab.origin[dim], slab.extent[dim]) = (start, end - start);
                    rest.push(slab);
                }
            }
            (self.origin[dim], self.extent[dim]) = (inner.origin[dim], inner.extent[dim]);
        }
    }

    /// Disjoint boxes for the elements `start..end` of `shape` in row-major order.
    pub fn of_range(shape: &[u64], mut start: u64, end: u64) -> Vec<Self> {
        let mut boxes = Vec::new();
        let strides = row_major(shape);
        while start < end {
            // The outermost dimension of which a whole entry starts here and fits.
            let dim = (0..shape.len())
                .find(|&d| start.is_multiple_of(strides[d]) && strides[d] <= end - start)
                .expect("the innermost stride is 1");
            let mut next = Self::whole(shape);
            for d in 0..=dim {
                (next.origin[d], next.extent[d]) = (start / strides[d] % shape[d], 1);
            }
            next.extent[dim] = (shape[dim] - next.origin[dim]).min((end - start) / strides[dim]);
            start += next.volume();
            boxes.push(next);
        }
        boxes
    }
}

/// The strides, in elements, of a dense tensor.
pub(super) fn row_major(shape: &[u64]) -> Dims {
    let mut strides: Dims = smallvec![1; shape.len()];
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = strides[dim] * shape[dim];
    }
    strides
}
