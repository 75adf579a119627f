//! Proves that a destination names no byte twice.

use smallvec::SmallVec;

use super::grid::Grid;
use super::view::closest;
use super::{Layout, SgList};
use crate::error::{Result, ensure};

/// Runs that are compared one by one when the strides alone prove nothing.
const RUNS_COMPARED_MAX: usize = 1 << 21;

impl Layout {
    pub fn ensure_disjoint(&self) -> Result<()> {
        if self.dense_address().is_some()
            || (self.grids.iter().all(|grid| nests(grid, self.item_bytes)) && self.grids_are_apart())
        {
            return Ok(());
        }
        let axes = self.grids.iter().flat_map(|grid| &grid.axes);
        for axis in axes.filter(|axis| axis.len > 1 && axis.gap == 0) {
            let repeats = axis.stride == 0
                || axis.ids.as_deref().and_then(closest).is_some_and(|(low, high)| low == high);
            ensure!(
                !repeats,
                InvalidArgument,
                "the destination overlaps itself: it repeats a block id or a layer, or has a stride of 0"
            );
        }
        compare_runs(&self.sg_list())
    }

    fn grids_are_apart(&self) -> bool {
        if self.grids.len() <= 1 {
            return true;
        }
        let mut bounds: Vec<_> = self.grids.iter().map(|grid| grid.bounds(self.item_bytes)).collect();
        bounds.sort_unstable();
        bounds.windows(2).all(|pair| pair[0].1 <= pair[1].0)
    }
}

/// Whether each dimension steps over all that the finer ones span, as in any slice of a dense tensor.
fn nests(grid: &Grid, item_bytes: u64) -> bool {
    let mut axes: SmallVec<[_; 8]> = grid.axes.iter().filter(|axis| axis.len > 1).collect();
    axes.sort_unstable_by_key(|axis| axis.gap);
    let mut span = i128::from(item_bytes);
    axes.iter().all(|axis| {
        let clears = i128::from(axis.gap) >= span;
        let (low, high) = axis.reach();
        span += high - low;
        clears
    })
}

fn compare_runs(sg_list: &SgList) -> Result<()> {
    let mut runs: Vec<_> = sg_list.device_runs(0..sg_list.len()).take(RUNS_COMPARED_MAX + 1).collect();
    runs.sort_unstable();
    ensure!(
        runs.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0),
        InvalidArgument,
        "the destination overlaps itself: its strides or layers reach the same bytes twice"
    );
    ensure!(
        runs.len() <= RUNS_COMPARED_MAX,
        LimitExceeded,
        "the destination's dimensions interleave, and it has more than {RUNS_COMPARED_MAX} runs to check for overlap"
    );
    Ok(())
}
