//! Pure: turns runs into chains of READ requests, one request for each run that is contiguous on both sides.

use crate::layout::CopyStep;
use crate::wire::regions::Table;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct ReadRequest {
    pub source: u64,
    pub source_key: u32,
    pub target: u64,
    pub target_key: u32,
    pub len: u64,
}

/// Requests for one doorbell.
#[derive(Debug)]
pub(super) struct Chain {
    pub requests: Vec<ReadRequest>,
    pub len_bytes: u64,
    requests_max: usize,
    /// It is full from this size on. Only a run that is longer by itself is cut for that.
    budget_bytes: u64,
    request_bytes_max: u64,
}

impl Chain {
    pub fn new(requests_max: usize, budget_bytes: u64, message_bytes_max: u64) -> Self {
        let request_bytes_max = budget_bytes.min(message_bytes_max);
        Self { requests: Vec::new(), len_bytes: 0, requests_max, budget_bytes, request_bytes_max }
    }

    pub fn is_full(&self) -> bool {
        self.requests.len() >= self.requests_max || self.len_bytes >= self.budget_bytes
    }

    /// Takes runs until it is full. `None` if one lies outside its table. Each side names a table and a NIC.
    pub fn extend(
        &mut self,
        steps: impl Iterator<Item = CopyStep>,
        sources: (&Table, usize),
        targets: (&Table, usize),
    ) -> Option<()> {
        for step in steps {
            for index in 0..step.count {
                let CopyStep { mut source, mut target, len: mut left, .. } = step.without(index);
                while left > 0 {
                    if self.is_full() {
                        return Some(());
                    }
                    let (source_key, source_room) = sources.0.find(source, sources.1)?;
                    let (target_key, target_room) = targets.0.find(target, targets.1)?;
                    let len = left.min(self.request_bytes_max).min(source_room).min(target_room);
                    self.push(ReadRequest { source, source_key, target, target_key, len });
                    (source, target, left) = (source + len, target + len, left - len);
                }
            }
        }
        Some(())
    }

    fn push(&mut self, next: ReadRequest) {
        self.len_bytes += next.len;
        if let Some(last) = self.requests.last_mut()
            && (last.source + last.len, last.target + last.len) == (next.source, next.target)
            && (last.source_key, last.target_key) == (next.source_key, next.target_key)
            && last.len + next.len <= self.request_bytes_max
        {
            last.len += next.len;
        } else {
            self.requests.push(next);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::regions::Region;

    fn table(regions: &[(u64, u64, u32)]) -> Table {
        let region = |(start, end, key)| Region { addresses: start..end, keys: [0, key][..].into() };
        Table::new(regions.iter().copied().map(region).collect())
    }

    fn runs(source: u64, len: u64, count: u64, stride: i64) -> CopyStep {
        CopyStep { source, target: source, len, count, source_stride: stride, target_stride: stride }
    }

    fn lens(mut chain: Chain, steps: &[CopyStep], sources: &Table) -> Option<Vec<u64>> {
        chain.extend(steps.iter().copied(), (sources, 1), (&table(&[(0, 1 << 40, 9)]), 1))?;
        assert_eq!(chain.len_bytes, chain.requests.iter().map(|request| request.len).sum());
        Some(chain.requests.iter().map(|request| request.len).collect())
    }

    #[test]
    fn a_run_is_one_request_and_neighbours_are_merged() {
        let (all, steps) = (table(&[(0, 9999, 1)]), [runs(0, 10, 3, 50), runs(110, 5, 2, 5)]);
        assert_eq!(lens(Chain::new(64, 1000, 1000), &steps, &all), Some(vec![10, 10, 20]));
    }

    #[test]
    fn a_chain_ends_at_its_limits_without_cutting_a_short_run() {
        let (all, steps) = (table(&[(0, 9999, 1)]), [runs(0, 30, 9, 50)]);
        assert_eq!(lens(Chain::new(2, 1000, 1000), &steps, &all), Some(vec![30, 30]));
        assert_eq!(lens(Chain::new(64, 70, 1000), &steps, &all), Some(vec![30, 30, 30]));
    }

    #[test]
    fn a_long_run_is_cut_at_the_message_limit_and_where_a_region_ends() {
        let sources = table(&[(0, 250, 1), (250, 600, 2)]);
        let cut = |start, len| lens(Chain::new(64, 1000, 100), &[runs(start, len, 1, 0)], &sources);
        assert_eq!(cut(0, 400), Some(vec![100, 100, 50, 100, 50]));
        assert_eq!(cut(550, 51), None);
    }

    #[test]
    fn overlapping_regions_give_the_key_that_reaches_furthest() {
        let table = table(&[(20, 30, 3), (10, 100, 1), (50, 200, 2), (10, 15, 4)]);
        let found = [9, 10, 25, 50, 199, 200].map(|address| table.find(address, 1));
        assert_eq!(found, [None, Some((1, 90)), Some((1, 75)), Some((2, 150)), Some((2, 1)), None]);
        assert_eq!(table.find(10, 2), None);
    }
}
