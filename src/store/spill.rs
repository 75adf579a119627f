//! The spill file. It has no name, so it goes with its node however that ends.
//!
//! Checksums stay in memory, where damage to the file cannot reach them.

use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::error::{Result, ensure, error};
use crate::memory::{Arena, copy};
use crate::os::{self, Fd};

const CHUNK_BYTES: u64 = 1 << 20;

/// The first bytes of a BLAKE3 hash.
pub(crate) type Checksum = u64;

/// Where a value lies in the arena and in the file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SpillExtent {
    pub offset: u64,
    pub disk_offset: u64,
    pub len_bytes: u64,
}

#[derive(Debug)]
pub(crate) struct SpillFile {
    file: Fd,
    folder: PathBuf,
}

impl SpillFile {
    pub fn create(folder: &Path) -> Result<Self> {
        let (flags, mode) = (OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        let name = folder.join(format!(".tensorwire-spill-{:x}", os::random_u64()?));
        let open = || -> std::io::Result<Fd> {
            std::fs::create_dir_all(folder)?;
            Ok(match Fd::open(|| fs::open(folder, flags | OFlags::TMPFILE, mode)) {
                // Some file systems cannot make a file without a name.
                Err(Errno::OPNOTSUPP) => {
                    let file = Fd::open(|| fs::open(&name, flags | OFlags::CREATE | OFlags::EXCL, mode))?;
                    fs::unlink(&name).map(|()| file)
                }
                opened => opened,
            }?)
        };
        let file = open()
            .map_err(|cause| error!(Io, "cannot make a spill file in {}: {cause}", folder.display()))?;
        Ok(Self { file, folder: folder.to_owned() })
    }

    /// # Safety
    /// The extent lies in the arena.
    pub unsafe fn write(&self, arena: &Arena, extent: SpillExtent) -> Result<Checksum> {
        self.each_chunk(arena, extent, "write", |chunk, address, disk_offset| {
            // SAFETY: the caller's contract. The bytes are hashed as written, even if a peer changes the arena.
            unsafe {
                copy::contiguous(address, chunk.as_mut_ptr().expose_provenance() as u64, chunk.len() as u64)
            };
            rustix::io::pwrite(&self.file, chunk, disk_offset)
        })
    }

    /// # Safety
    /// The extent lies in the arena, and nothing else uses that memory.
    pub unsafe fn read(&self, arena: &Arena, extent: SpillExtent, checksum: Checksum) -> Result<()> {
        let found = self.each_chunk(arena, extent, "read", |chunk, address, disk_offset| {
            let len = rustix::io::pread(&self.file, &mut *chunk, disk_offset)?;
            // SAFETY: the caller's contract.
            unsafe { copy::contiguous(chunk.as_ptr().expose_provenance() as u64, address, len as u64) };
            Ok(len)
        })?;
        let folder = self.folder.display();
        ensure!(found == checksum, Io, "its bytes in the spill file in {folder} are damaged");
        Ok(())
    }

    /// Hashes what `step` moves through a buffer; it returns how much that was.
    fn each_chunk(
        &self,
        arena: &Arena,
        extent: SpillExtent,
        verb: &str,
        step: impl Fn(&mut [u8], u64, u64) -> rustix::io::Result<usize>,
    ) -> Result<Checksum> {
        let (mut buffer, mut hasher, mut done) =
            (vec![0; extent.len_bytes.min(CHUNK_BYTES) as usize], blake3::Hasher::new(), 0);
        let failed = |cause: &dyn std::fmt::Display| {
            error!(Io, "cannot {verb} the spill file in {}: {cause}", self.folder.display())
        };
        while done < extent.len_bytes {
            let chunk = &mut buffer[..(extent.len_bytes - done).min(CHUNK_BYTES) as usize];
            let address = arena.segment().mapping.address() + extent.offset + done;
            match step(chunk, address, extent.disk_offset + done) {
                Ok(0) => return Err(failed(&"it has been cut short")),
                Ok(len) => {
                    hasher.update(&chunk[..len]);
                    done += len as u64;
                }
                Err(Errno::INTR) => {}
                Err(cause) => return Err(failed(&cause)),
            }
        }
        Ok(Checksum::from_le_bytes(*hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes")))
    }
}
