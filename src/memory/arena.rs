//! The store's memory: one segment that takes pages only as it fills, and that local peers map.

use std::ops::Range;
use std::sync::Arc;

use super::budget::available_bytes;
use super::segment::HUGE_PAGE_BYTES;
use super::{Segment, View};
use crate::error::{Result, ensure};
use crate::layout::{Layout, Spec};

#[derive(Debug, Clone)]
pub(crate) struct Arena(View);

impl Arena {
    pub fn new(len_bytes: u64) -> Result<Self> {
        #[cfg(test)]
        if crate::testing::kernel::is_on() && len_bytes <= HUGE_PAGE_BYTES {
            let make = || {
                Segment::sparse(HUGE_PAGE_BYTES)
                    .and_then(|segment| segment.populate(0..HUGE_PAGE_BYTES).map(|()| Arc::new(segment)))
            };
            return View::of_segment(crate::testing::kernel::recycled(make)?).map(Self);
        }
        View::of_segment(Arc::new(Segment::sparse(len_bytes.next_multiple_of(HUGE_PAGE_BYTES))?)).map(Self)
    }

    pub fn segment(&self) -> &Segment {
        &self.0.segments()[0]
    }

    /// Gives pages to the whole huge pages from the end of one range to the end of the next.
    pub fn populate(&self, range: Range<u64>) -> Result<()> {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return Ok(());
        }
        let range =
            range.start.next_multiple_of(HUGE_PAGE_BYTES)..range.end.next_multiple_of(HUGE_PAGE_BYTES);
        let (len, available) = (range.end - range.start, available_bytes().unwrap_or(u64::MAX));
        ensure!(
            len <= available,
            OutOfMemory,
            "the store needs {len} bytes more, and its machine has {available} available"
        );
        self.segment().populate(range)
    }

    /// A tensor at an offset.
    pub fn view(&self, offset: u64, spec: &Spec) -> Result<View> {
        let addresses = self.segment().addresses();
        let layout = Layout::strided(addresses.start + offset, spec.dtype, &spec.shape, None)?;
        assert!(layout.bounds().end <= addresses.end, "the store places values inside its arena");
        self.0.derive(if spec.raw { layout.raw(0, None, None) } else { Ok(layout) })
    }
}
