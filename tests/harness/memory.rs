//! Test memory, and contents for it that depend on key, version and position.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};
use tensorwire::{DType, Tensor, View};

use super::{KIB, assert_same};

/// What a destination holds wherever nothing may be written.
pub const MARKER: u8 = 0xA5;

/// Filling and checking go by pieces of this size, so that they need no memory to speak of.
const PIECE_BYTES: usize = 64 * KIB;

/// An endless pseudo-random byte string.
#[derive(Debug, Clone, Copy)]
pub struct Payload(u64);

impl Payload {
    pub fn of(key: &str, version: u64) -> Self {
        let mut hasher = DefaultHasher::new();
        (key, version).hash(&mut hasher);
        Self(hasher.finish())
    }

    pub fn bytes(self, len_bytes: usize) -> Vec<u8> {
        self.range(0, len_bytes)
    }

    pub fn range(self, offset: usize, len_bytes: usize) -> Vec<u8> {
        let (first, skipped) = (offset / 8, offset % 8);
        let mut bytes = vec![0; (skipped + len_bytes).next_multiple_of(8)];
        for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            *word = self.word((first + index) as u64).to_le_bytes();
        }
        bytes.drain(..skipped);
        bytes.truncate(len_bytes);
        bytes
    }

    pub fn word(self, index: u64) -> u64 {
        const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
        let spread = self.0.wrapping_add(index).wrapping_mul(ODD);
        let mixed = (spread ^ (spread >> 31)).wrapping_mul(ODD);
        mixed ^ (mixed >> 29)
    }
}

/// Each byte is the `old` one, the offered one, or zero.
#[track_caller]
pub fn assert_unspoiled(actual: &[u8], old: u8, offered: &[u8]) {
    let is_foreign = |(&byte, &offered): (&u8, &u8)| (byte != 0) & (byte != old) & (byte != offered);
    let foreign = actual.iter().zip(offered).filter(|&pair| is_foreign(pair)).count();
    assert_eq!(foreign, 0, "a failed read left bytes that were never offered");
}

enum Backing {
    Tensor(Tensor),
    Mapping { address: usize, len_bytes: usize },
}

impl Drop for Backing {
    fn drop(&mut self) {
        if let Backing::Mapping { address, len_bytes } = *self {
            // SAFETY: `Buffer::ordinary` mapped this range, and its last user is gone.
            unsafe { mm::munmap(address as *mut _, len_bytes) }.unwrap();
        }
    }
}

/// Bytes that a test reaches without the library's help. They stay until the buffer and all its
/// views are gone; ordinary memory is then unmapped, so that a late access crashes.
pub struct Buffer {
    backing: Arc<Backing>,
    len_bytes: usize,
}

impl Buffer {
    /// Private pages of zeros, which the first write brings in. They may be more than the machine has.
    pub fn ordinary(len_bytes: usize) -> Self {
        let (mapped_bytes, access) = (len_bytes.max(1), ProtFlags::READ | ProtFlags::WRITE);
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so no mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), mapped_bytes, access, flags) };
        let backing =
            Arc::new(Backing::Mapping { address: start.unwrap() as usize, len_bytes: mapped_bytes });
        Self { backing, len_bytes }
    }

    pub fn mappable(len_bytes: usize) -> Self {
        let tensor = Tensor::empty(DType::U8, &[len_bytes as u64]).unwrap();
        let backing = Arc::new(Backing::Tensor(tensor));
        Self { backing, len_bytes }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        match &*self.backing {
            Backing::Tensor(tensor) => tensor.as_ptr(),
            Backing::Mapping { address, .. } => *address as *mut u8,
        }
    }

    /// Whether a view, an offer or an op still keeps this memory alive.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.backing) > 1
    }

    /// All of it, as one dimension of `uint8`.
    pub fn view(&self) -> View {
        self.shaped(DType::U8, &[self.len_bytes as u64])
    }

    /// All of it, row-major.
    #[track_caller]
    pub fn shaped(&self, dtype: DType, shape: &[u64]) -> View {
        let len_bytes = shape.iter().product::<u64>() * dtype.size_bytes();
        assert_eq!(len_bytes, self.len_bytes as u64);
        let owner = self.backing.clone();
        // SAFETY: the view is as long as the buffer, which `owner` keeps mapped.
        unsafe { View::from_raw(self.as_ptr(), dtype, shape, None, true, Some(owner)) }.unwrap()
    }

    /// A view whose first element is at `offset`. Strides count bytes.
    #[track_caller]
    pub fn strided(&self, offset: usize, dtype: DType, shape: &[u64], strides: &[i64]) -> View {
        let reaches = || (0..shape.len()).map(|d| (shape[d] as i64 - 1) * strides[d]);
        let low = offset as i64 + reaches().filter(|reach| *reach < 0).sum::<i64>();
        let high = offset as i64 + reaches().filter(|reach| *reach > 0).sum::<i64>();
        assert!(low >= 0 && high as u64 + dtype.size_bytes() <= self.len_bytes as u64);
        let (data, owner) = (self.as_ptr().wrapping_add(offset), self.backing.clone());
        // SAFETY: the assertion keeps every element inside the buffer, which `owner` keeps mapped.
        unsafe { View::from_raw(data, dtype, shape, Some(strides), true, Some(owner)) }.unwrap()
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len_bytes);
        // SAFETY: the range is inside the buffer, to which no slice ever points.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.as_ptr().add(offset), bytes.len()) };
    }

    pub fn read(&self, offset: usize, len_bytes: usize) -> Vec<u8> {
        assert!(offset + len_bytes <= self.len_bytes);
        let mut bytes = vec![0; len_bytes];
        // SAFETY: the range is inside the buffer, and `bytes` is as long.
        unsafe { ptr::copy_nonoverlapping(self.as_ptr().add(offset), bytes.as_mut_ptr(), len_bytes) };
        bytes
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.read(0, self.len_bytes)
    }

    pub fn fill(&self, payload: Payload) {
        for (offset, len_bytes) in self.pieces() {
            self.write(offset, &payload.range(offset, len_bytes));
        }
    }

    pub fn mark(&self) {
        // SAFETY: the range is the buffer.
        unsafe { self.as_ptr().write_bytes(MARKER, self.len_bytes) };
    }

    /// Whether a transfer has begun to fill a buffer that came from `ordinary`. It looks at the
    /// start and at three places spread over the rest, since several threads may copy.
    pub fn has_begun_to_fill(&self) -> bool {
        (0..4).any(|quarter| {
            let word = self.as_ptr().cast::<u64>();
            // SAFETY: the word is aligned and mapped. The read races with the transfer on purpose,
            // and any value will do.
            unsafe { word.add(self.len_bytes / 32 * quarter).read_volatile() != 0 }
        })
    }

    #[track_caller]
    pub fn assert_holds(&self, payload: Payload) {
        for (offset, len_bytes) in self.pieces() {
            let (actual, expected) = (self.read(offset, len_bytes), payload.range(offset, len_bytes));
            assert_same(&actual, &expected, format_args!("the piece at {offset}"));
        }
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        for (offset, len_bytes) in self.pieces() {
            let (actual, expected) = (self.read(offset, len_bytes), vec![MARKER; len_bytes]);
            assert_same(&actual, &expected, format_args!("the marker at {offset}"));
        }
    }

    /// What a failed read may leave: each byte is the `old` one, the offered one, or zero.
    #[track_caller]
    pub fn assert_unspoiled(&self, old: u8, offered: Payload) {
        for (offset, len_bytes) in self.pieces() {
            assert_unspoiled(&self.read(offset, len_bytes), old, &offered.range(offset, len_bytes));
        }
    }

    fn pieces(&self) -> impl Iterator<Item = (usize, usize)> {
        let offsets = (0..self.len_bytes).step_by(PIECE_BYTES);
        offsets.map(|offset| (offset, PIECE_BYTES.min(self.len_bytes - offset)))
    }
}
