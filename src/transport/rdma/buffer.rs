//! Registered memory of the channel's own: what rails are probed with, and the bounce slots for packed runs.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::queue_pair::Side;
use super::registrar::Registrar;
use super::verbs::page_bytes;
use crate::error::{Result, error};
use crate::layout::DType;
use crate::memory::View;
use crate::wire::regions::Table;

/// Two packets of the largest MTU, so that a path that is too narrow fails its probe.
pub(super) const PROBE_BYTES: u64 = 8 << 10;
pub(super) const SLOT_BYTES: u64 = 256 << 10;
pub(super) const SLOTS: usize = 8;

/// A buffer of either end, or part of one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Buffer {
    pub address: u64,
    pub table: Table,
}

impl Buffer {
    pub fn slot(&self, slot: u8) -> u64 {
        self.address + u64::from(slot) * SLOT_BYTES
    }
}

/// A buffer that is made on first use.
pub(super) struct LazyBuffer {
    len_bytes: u64,
    side: Side,
    /// With the view that owns its memory.
    buffer: Option<(Buffer, View)>,
}

impl LazyBuffer {
    pub fn probe(side: Side) -> Self {
        Self { len_bytes: PROBE_BYTES, side, buffer: None }
    }

    pub fn slots(side: Side) -> Self {
        Self { len_bytes: SLOTS as u64 * SLOT_BYTES, side, buffer: None }
    }

    pub fn made(&self) -> Option<&Buffer> {
        self.buffer.as_ref().map(|(buffer, _)| buffer)
    }

    pub fn get(&mut self, registrar: &Registrar) -> Result<&Buffer> {
        let buffer = self.buffer.take().map_or_else(|| self.make(registrar), Ok)?;
        Ok(&self.buffer.insert(buffer).0)
    }

    fn make(&self, registrar: &Registrar) -> Result<(Buffer, View)> {
        let (address, view) = whole_pages(self.len_bytes)?;
        let table =
            registrar.register(&view, self.side)?.ok_or_else(|| error!(Io, "a NIC registers no memory"))?;
        Ok((Buffer { address, table }, view))
    }
}

/// Zeroed memory and its address. It fills its pages, since older kernels take registered pages from a forked child.
pub(super) fn whole_pages(len_bytes: u64) -> Result<(u64, View)> {
    let len = len_bytes.next_multiple_of(page_bytes());
    let mut memory = vec![0u8; (len + page_bytes()) as usize];
    let data = memory.as_mut_ptr().map_addr(|start| start.next_multiple_of(page_bytes() as usize));
    // SAFETY: the pages lie in the vector, which the view owns. Moving it does not move its bytes.
    let view = unsafe { View::from_raw(data, DType::U8, &[len], None, true, Some(Arc::new(memory))) }?;
    Ok((data.expose_provenance() as u64, view))
}
