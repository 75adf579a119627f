//! Intersects what a reader wants with what is offered.
//!
//! Both the directory, to choose sources, and the reader, to ask for their pieces, use [`Plan`].
//! Where one side is raw and the other typed, both are compared in the typed side's shape with one
//! more dimension for the bytes of an element.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::region::row_major;
use super::{DType, Dims, Region};
use crate::error::{Result, ensure, error};
use crate::limits::{DIMS_MAX, check_count};

/// Boxes into which offers may cut one view before it counts as not covered.
const FRAGMENTS_MAX: usize = 1 << 16;

/// Dimensions from the outermost to the innermost; empty for row-major.
pub(crate) type DimOrder = SmallVec<[u8; 8]>;

/// The bytes of a dense tensor. Every product of some of its dimensions then fits in an `i64`.
pub(super) fn size_bytes(dtype: DType, shape: &[u64]) -> Result<u64> {
    check_count(shape.len(), "dimensions", DIMS_MAX)?;
    let bound = shape.iter().try_fold(dtype.size_bytes(), |bytes, &len| bytes.checked_mul(len.max(1)));
    let bound = bound.filter(|&bytes| bytes <= i64::MAX as u64);
    let bound = bound.ok_or_else(|| error!(InvalidArgument, "the size of {dtype} {shape:?} overflows"))?;
    Ok(if shape.contains(&0) { 0 } else { bound })
}

/// The whole tensor that a key names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub dtype: DType,
    pub shape: Dims,
    /// Only bytes: `uint8` with one dimension, matching any tensor of that size.
    pub raw: bool,
}

impl Spec {
    /// Its size, or why it is no tensor. One that a peer sent must pass this before any other use.
    pub fn checked_bytes(&self) -> Result<u64> {
        let is_bytes = self.dtype == DType::U8 && self.shape.len() == 1;
        ensure!(!self.raw || is_bytes, InvalidArgument, "a raw view has a dtype or a shape");
        size_bytes(self.dtype, &self.shape)
    }

    pub fn len_bytes(&self) -> u64 {
        self.shape.iter().product::<u64>() * self.dtype.size_bytes()
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.raw {
            true => write!(f, "{} raw bytes", self.len_bytes()),
            false => write!(f, "{} {:?} ({} bytes)", self.dtype, self.shape, self.len_bytes()),
        }
    }
}

/// The part of a tensor that a view stands for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Footprint {
    pub spec: Spec,
    pub region: Region,
    /// A raw range that fits any offer of at least the size in `spec`.
    pub open_ended: bool,
}

impl Footprint {
    pub fn whole(spec: &Spec) -> Self {
        Self { spec: spec.clone(), region: Region::whole(&spec.shape), open_ended: false }
    }

    /// Checks one that a peer sent.
    pub fn check(&self) -> Result<()> {
        self.spec.checked_bytes()?;
        let sound = self.region.fits(&self.spec.shape) && (self.spec.raw || !self.open_ended);
        ensure!(sound, InvalidArgument, "a shard lies outside its tensor");
        Ok(())
    }
}

/// Some bytes of one view, in that view's own coordinates. It is all that crosses the wire of a plan.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Selection {
    /// Every byte, in row-major order.
    All,
    /// No byte. An empty view still asks one source, which may be a `send` that counts its readers.
    Nothing,
    /// A box of elements, walked in this order of its dimensions.
    Box { region: Region, order: DimOrder },
    /// Positions among the view's row-major bytes: a start, and a length and a stride for each level.
    Bytes { start: u64, axes: Vec<(u64, i64)> },
}

/// What one source contributes.
#[derive(Debug)]
pub(crate) struct Piece {
    /// Its position among the regions given to [`Plan::cover`].
    pub source: usize,
    region: Region,
}

/// A reader's footprint, matched to an offered tensor.
#[derive(Debug)]
pub(crate) struct Plan<'a> {
    wanted: &'a Footprint,
    offered_raw: bool,
    /// The common shape, when exactly one side is raw.
    bytes_of: Option<Dims>,
}

impl<'a> Plan<'a> {
    pub fn new(wanted: &'a Footprint, offered: &Spec) -> Result<Self> {
        let asked = &wanted.spec;
        if wanted.open_ended {
            let (start, end) = (wanted.region.origin[0], asked.len_bytes());
            ensure!(
                end <= offered.len_bytes(),
                Mismatch,
                "the offer is {offered}, but the fetch asks for its bytes {start}..{end}"
            );
        } else {
            let is_raw = asked.raw || offered.raw;
            let agree = if is_raw { asked.len_bytes() == offered.len_bytes() } else { asked == offered };
            ensure!(agree, Mismatch, "the offer is {offered}, but the fetch asks for {asked}");
        }
        let bytes_of = (asked.raw != offered.raw).then(|| {
            let typed = if asked.raw { offered } else { asked };
            typed.shape.iter().copied().chain([typed.dtype.size_bytes()]).collect()
        });
        Ok(Self { wanted, offered_raw: offered.raw, bytes_of })
    }

    /// One side's region in the common shape, without empty boxes.
    fn boxes(&self, region: &Region, raw: bool) -> SmallVec<[Region; 1]> {
        match &self.bytes_of {
            _ if region.volume() == 0 => SmallVec::new(),
            None => smallvec![region.clone()],
            Some(shape) if raw => {
                Region::of_range(shape, region.origin[0], region.origin[0] + region.extent[0]).into()
            }
            Some(shape) => smallvec![with_byte_dim(region, shape)],
        }
    }

    /// Disjoint pieces that make up the view, taken from the earliest sources; `None` if a part is missing.
    pub fn cover<'s>(
        &self,
        sources: impl Iterator<Item = &'s Region> + Clone,
    ) -> Option<SmallVec<[Piece; 1]>> {
        let wanted = &self.wanted.region;
        if self.bytes_of.is_none() && sources.clone().next() == Some(wanted) && wanted.volume() > 0 {
            return Some(smallvec![Piece { source: 0, region: wanted.clone() }]);
        }
        let mut missing = self.boxes(wanted, self.wanted.spec.raw).into_vec();
        // While shards are still arriving this test fails, and it is linear where subtracting is not.
        let needed: u64 = missing.iter().map(Region::volume).sum();
        let offered = sources.clone().flat_map(|source| self.boxes(source, self.offered_raw));
        let mut sums = offered.scan(0u64, |sum, offered| {
            let shared = missing.iter().filter_map(|wanted| wanted.intersect(&offered));
            *sum = sum.saturating_add(shared.map(|shared| shared.volume()).sum());
            Some(*sum)
        });
        if needed > 0 && !sums.any(|sum| sum >= needed) {
            return None;
        }

        let (mut pieces, mut rest) = (SmallVec::new(), Vec::new());
        for (source, region) in sources.enumerate() {
            if missing.is_empty() || missing.len() > FRAGMENTS_MAX {
                break;
            }
            for offered in self.boxes(region, self.offered_raw) {
                for wanted in missing.drain(..) {
                    let Some(region) = wanted.intersect(&offered) else {
                        rest.push(wanted);
                        continue;
                    };
                    wanted.subtract(&region, &mut rest);
                    pieces.push(Piece { source, region });
                }
                std::mem::swap(&mut missing, &mut rest);
            }
        }
        missing.is_empty().then_some(pieces)
    }

    /// What a piece is to its source, which offers `offered`, and to the reader.
    pub fn selections(&self, piece: &Piece, offered: &Region, order: &[u8]) -> (Selection, Selection) {
        let theirs = self.select(&piece.region, offered, self.offered_raw, order);
        let ours = self.select(&piece.region, &self.wanted.region, self.wanted.spec.raw, order);
        (theirs, ours)
    }

    fn select(&self, piece: &Region, view: &Region, raw: bool, order: &[u8]) -> Selection {
        let relative = |view: &Region| -> Dims {
            piece.origin.iter().zip(&view.origin).map(|(at, start)| at - start).collect()
        };
        let bytes = |origin: &[u64], shape: &[u64], skipped: u64| {
            let strides = row_major(shape);
            let start = origin.iter().zip(&strides).map(|(at, stride)| at * stride).sum::<u64>() - skipped;
            let axes = piece.extent.iter().zip(strides).map(|(&len, stride)| (len, stride as i64));
            Selection::Bytes { start, axes: axes.collect() }
        };
        match &self.bytes_of {
            None if piece == view && order.is_empty() => Selection::All,
            None if raw => bytes(&piece.origin, &view.extent, view.origin[0]),
            None => Selection::Box {
                region: Region { origin: relative(view), extent: piece.extent.clone() },
                order: order.into(),
            },
            Some(shape) if raw => bytes(&piece.origin, shape, view.origin[0]),
            Some(shape) => {
                let view = with_byte_dim(view, shape);
                bytes(&relative(&view), &view.extent, 0)
            }
        }
    }
}

fn with_byte_dim(region: &Region, shape: &[u64]) -> Region {
    let mut region = region.clone();
    region.origin.push(0);
    region.extent.push(shape[shape.len() - 1]);
    region
}
