//! The workloads, and the memory and byte pattern that both processes use for them.

use std::{slice, sync::Arc};

use clap::ValueEnum;
use memmap2::{Advice, MmapMut, MmapRaw};
use tensorwire::{DType, Tensor, View, parse_size};

use crate::failure::{Failure, Result};

const BLOCK_BYTES_MAX: u64 = 32 << 10;
const POOL_BYTES_MAX: u64 = 64 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// The whole pool as one buffer
    Bulk,
    /// Blocks of 32 KiB, shuffled on both sides
    Kv32,
    /// Blocks of 4 KiB, shuffled on both sides
    Kv4,
    /// One read of 4 KiB
    Small,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Memory {
    /// From tensorwire's allocator, which readers on the same machine map
    Mapped,
    /// Private memory, as from malloc
    Ordinary,
}

/// The word that stands for `value` on the command line.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().into()
}

pub fn parse_pool_bytes(text: &str) -> std::result::Result<u64, String> {
    check_pool_bytes(parse_size(text).map_err(|error| error.to_string())?)
}

pub fn check_pool_bytes(len_bytes: u64) -> std::result::Result<u64, String> {
    match len_bytes {
        1..=POOL_BYTES_MAX if len_bytes.is_multiple_of(BLOCK_BYTES_MAX) => Ok(len_bytes),
        _ => Err("expected a multiple of 32KiB, up to 64GiB".into()),
    }
}

pub fn key(memory: Memory, workload: Workload) -> String {
    format!("{}/{}", name(memory), name(workload))
}

#[derive(Clone, Copy)]
pub enum Side {
    Owner = 1,
    Reader = 2,
}

/// The parts of a pool that one side offers or fills.
pub struct Blocks {
    pub block_bytes: u64,
    pub ids: Vec<i64>,
}

impl Blocks {
    pub fn new(workload: Workload, pool_bytes: u64, side: Side) -> Blocks {
        let (block_bytes, used_bytes) = match workload {
            Workload::Bulk => (pool_bytes, pool_bytes),
            Workload::Kv32 => (BLOCK_BYTES_MAX, pool_bytes),
            Workload::Kv4 => (4 << 10, pool_bytes),
            Workload::Small => (4 << 10, 4 << 10),
        };
        let mut ids: Vec<i64> = (0..(used_bytes / block_bytes) as i64).collect();
        fastrand::Rng::with_seed(side as u64).shuffle(&mut ids);
        Blocks { block_bytes, ids }
    }

    pub fn of(&self, rows: &View) -> Result<View> {
        Ok(if self.ids.len() == 1 { rows.clone() } else { rows.blocks(&self.ids, 0)? })
    }

    pub fn len_bytes(&self) -> u64 {
        self.block_bytes * self.ids.len() as u64
    }
}

/// The owner's pool holds this at word `index`. No two are equal and none is zero.
pub fn pattern(index: usize) -> u64 {
    (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub struct Pool {
    data: *mut u8,
    len_bytes: u64,
    owner: tensorwire::Owner,
}

impl Pool {
    pub fn new(memory: Memory, len_bytes: u64) -> Result<Pool> {
        let (data, owner): (_, tensorwire::Owner) = match memory {
            Memory::Mapped => {
                let tensor = Tensor::empty(DType::U8, &[len_bytes])?;
                (tensor.as_ptr(), Arc::new(tensor))
            }
            Memory::Ordinary => {
                let mapping = MmapMut::map_anon(len_bytes as usize)
                    .map_err(|error| Failure::io(format!("allocate {len_bytes} bytes"), error))?;
                // Only advice: a kernel without huge pages refuses it.
                let _ = mapping.advise(Advice::HugePage);
                let mapping = MmapRaw::from(mapping);
                (mapping.as_mut_ptr(), Arc::new(mapping))
            }
        };
        Ok(Pool { data, len_bytes, owner })
    }

    /// # Safety
    /// No offer or running op uses the pool while the slice lives.
    pub unsafe fn words(&mut self) -> &mut [u64] {
        // SAFETY: `owner` keeps these bytes mapped, both kinds of memory are aligned, and the
        // caller rules out other users.
        unsafe { slice::from_raw_parts_mut(self.data.cast(), self.len_bytes as usize / 8) }
    }

    /// The pool as rows of one block each. It owns the registration that its block views share.
    pub fn rows(&self, blocks: &Blocks) -> Result<View> {
        assert!(blocks.len_bytes() <= self.len_bytes);
        let shape = [blocks.ids.len() as u64, blocks.block_bytes];
        let owner = Some(self.owner.clone());
        // SAFETY: the shape fits the pool, as asserted, and `owner` keeps it mapped.
        Ok(unsafe { View::from_raw(self.data, DType::U8, &shape, None, true, owner) }?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_is_whole_blocks_and_its_size_never_overflows() {
        for text in ["64MiB", "64 MiB", "65536KiB", "67108864"] {
            assert_eq!(parse_pool_bytes(text), Ok(64 << 20), "{text}");
        }
        assert_eq!(parse_pool_bytes("64GiB"), Ok(POOL_BYTES_MAX));
        for text in ["0", "4096", "1MB", "-1", "65GiB", "99999999999GiB", "plenty"] {
            assert!(parse_pool_bytes(text).is_err(), "{text}");
        }
    }
}
