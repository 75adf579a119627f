//! An owner's segments as the reader has mapped them.
//!
//! The owner describes its memory in its own addresses. Every run is translated here, which also
//! proves that it lies inside a mapping, whatever the owner sent.

use std::sync::Arc;

use crate::id::SegmentId;
use crate::layout::CopyStep;
use crate::memory::Mapping;

#[derive(Debug, Clone)]
struct MappedSegment {
    id: SegmentId,
    /// In the owner.
    address: u64,
    mapping: Arc<Mapping>,
}

/// Sorted by the owner's addresses.
#[derive(Debug, Clone, Default)]
pub(super) struct SegmentMap(Vec<MappedSegment>);

impl SegmentMap {
    pub fn insert(&mut self, id: SegmentId, address: u64, mapping: Mapping) {
        let index = self.0.partition_point(|segment| segment.address <= address);
        self.0.insert(index, MappedSegment { id, address, mapping: Arc::new(mapping) });
    }

    pub fn remove(&mut self, id: SegmentId) {
        self.0.retain(|segment| segment.id != id);
    }

    pub fn contains(&self, id: SegmentId) -> bool {
        self.0.iter().any(|segment| segment.id == id)
    }

    /// The step with a local source, if all of its runs lie in one mapping.
    #[inline]
    fn translate(&self, step: CopyStep) -> Option<CopyStep> {
        let last = step.source.checked_add_signed(step.source_stride.checked_mul(step.count as i64 - 1)?)?;
        let (start, end) = (step.source.min(last), step.source.max(last).checked_add(step.len)?);
        let segment = &self.0[self.0.partition_point(|segment| segment.address <= start).checked_sub(1)?];
        let source = segment.mapping.address().wrapping_add(step.source - segment.address);
        (end - segment.address <= segment.mapping.len_bytes()).then_some(CopyStep { source, ..step })
    }

    /// The steps with local sources. At a run outside every mapping it stops, and sets `strayed`.
    pub fn translated(
        &self,
        mut steps: impl Iterator<Item = CopyStep>,
        strayed: &mut bool,
    ) -> impl Iterator<Item = CopyStep> {
        let mut rest = None;
        std::iter::from_fn(move || {
            let step = rest.take().or_else(|| steps.next())?;
            self.translate(step).or_else(|| {
                // A stride may lead from one segment to the next, as between layers.
                rest = (step.count > 1).then(|| step.without(1));
                let first = self.translate(CopyStep { count: 1, ..step });
                *strayed |= first.is_none();
                first
            })
        })
        .fuse()
    }
}
