//! The callers' memory, and the bytes that they offer.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use super::scenario::VALUE_BYTES_MAX;
use crate::layout::DType;
use crate::memory::{Tensor, View};

/// Contents are windows on the noise that start below this.
pub(super) const OFFSET_MAX: usize = 1 << 16;
/// What a caller writes into memory that is its own again.
const REUSED: u8 = 0xdd;
/// What a destination holds at first.
const BLANK: u8 = 0xee;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; OFFSET_MAX + VALUE_BYTES_MAX];
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    noise
});
static ALL_REUSED: LazyLock<Vec<u8>> = LazyLock::new(|| vec![REUSED; VALUE_BYTES_MAX]);
static ALL_BLANK: LazyLock<Vec<u8>> = LazyLock::new(|| vec![BLANK; VALUE_BYTES_MAX]);

/// A range of the content at this offset. It differs from every other all along.
pub(super) fn content(offset: usize, range: &Range<usize>) -> &'static [u8] {
    &NOISE[offset..][range.clone()]
}

fn bytes_of(tensor: &Tensor) -> &[u8] {
    // SAFETY: the tensor is contiguous host memory, and the only thread that uses it is here.
    unsafe { std::slice::from_raw_parts(tensor.as_ptr(), tensor.len_bytes() as usize) }
}

pub(super) fn holds(tensor: &Tensor, bytes: &[u8]) -> bool {
    bytes_of(tensor) == bytes
}

/// Whether a destination has a byte that is neither its old one, nor zero, nor one of those `offered` there.
pub(super) fn has_leak(tensor: &Tensor, offered: &[&[u8]]) -> bool {
    let is_leak = |(at, &byte): (usize, &u8)| {
        byte != BLANK && byte != 0 && offered.iter().all(|bytes| bytes[at] != byte)
    };
    let bytes = bytes_of(tensor);
    bytes != &ALL_BLANK[..bytes.len()] && bytes.iter().enumerate().any(is_leak)
}

/// A range of a key's bytes.
pub(super) struct Buffer {
    pub tensor: Tensor,
    pub range: Range<usize>,
    /// Shared with each view of it.
    views: Arc<()>,
    reused: bool,
}

impl Buffer {
    pub fn new(range: Range<usize>, bytes: Option<&[u8]>) -> Self {
        let tensor = Tensor::empty(DType::U8, &[range.len() as u64]).expect("a few bytes are to be had");
        let buffer = Self { tensor, range, views: Arc::default(), reused: false };
        buffer.fill(bytes.unwrap_or(&ALL_BLANK[..buffer.range.len()]));
        buffer
    }

    fn fill(&self, bytes: &[u8]) {
        self.tensor.view().copy_from(bytes).expect("they fit");
    }

    /// As a shard, unless it is all of a key of this length.
    pub fn view(&self, len: usize) -> View {
        let (data, shape, owner) = (self.tensor.as_ptr(), self.tensor.shape(), Arc::clone(&self.views));
        // SAFETY: a view keeps alive the tensor in which it lies.
        let view = unsafe { View::from_raw(data, DType::U8, shape, None, true, Some(owner)) };
        let place = |view: View| match self.range.len() == len {
            true => Ok(view),
            false => view.shard(&[self.range.start as u64], &[len as u64]),
        };
        view.and_then(place).expect("the range lies in the key")
    }

    /// Overwrites it, as a caller may once its op or offer has ended.
    pub fn reuse(&mut self) {
        if !std::mem::replace(&mut self.reused, true) {
            self.fill(&ALL_REUSED[..self.range.len()]);
        }
    }

    pub fn was_touched_after_reuse(&self) -> bool {
        self.reused && !holds(&self.tensor, &ALL_REUSED[..self.range.len()])
    }

    pub fn is_lent(&self) -> bool {
        Arc::strong_count(&self.views) > 1
    }
}
