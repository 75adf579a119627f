//! Maps one file for readers, and keeps writers from changing what they get.
//!
//! A read lease makes the kernel hold back any writer until the file is closed here, which happens
//! only after the offers are revoked. Where no lease can be had, readers get a private copy.

use std::{
    env,
    fs::File,
    io::{self, Read},
    ops::Range,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use memmap2::Mmap;
use tensorwire::View;

use crate::{
    checkpoint::header::{self, Entry, Header},
    failure::{Exit, Failure, Result},
    terminal,
};

/// The `statfs` types on which every writer passes through this kernel, and so meets the lease.
const LOCAL_FILE_SYSTEMS: [u32; 9] = [
    0x0000_ef53, // ext2, ext3, ext4
    0x5846_5342, // xfs
    0x9123_683e, // btrfs
    0x2fc1_2fc1, // zfs
    0xf2f5_2010, // f2fs
    0x0102_1994, // tmpfs
    0x794c_7630, // overlay
    0x7371_7368, // squashfs
    0xe0f5_e1e2, // erofs
];

pub struct Opened {
    path: PathBuf,
    file: File,
    /// The reason, where there is no lease.
    lease: std::result::Result<(), String>,
    stamp: Stamp,
}

/// Size and time of last write. Not the change time, which a harmless rename or unlink also sets.
type Stamp = (u64, SystemTime);

fn stamp(file: &File) -> io::Result<Stamp> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

/// The process must already handle SIGIO.
pub fn open(path: &Path) -> Result<Opened> {
    let unreadable = |error| Failure::bad_input(path, error);
    // Without O_NONBLOCK, opening a named pipe waits for its writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.map_err(unreadable)?;
    if !file.metadata().map_err(unreadable)?.is_file() {
        return Err(Failure::bad_input(path, "not a regular file"));
    }
    let lease = take_lease(&file);
    let stamp = stamp(&file).map_err(unreadable)?;
    Ok(Opened { path: path.into(), file, lease, stamp })
}

fn take_lease(file: &File) -> std::result::Result<(), String> {
    let kind = rustix::fs::fstatfs(file).map_err(|error| error.to_string())?.f_type;
    if !LOCAL_FILE_SYSTEMS.contains(&(kind as u32)) {
        return Err("its file system may be shared with other machines".into());
    }
    // SAFETY: `file` keeps the descriptor open, and F_SETLEASE takes a plain integer.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    Err(match error.raw_os_error() {
        Some(libc::EAGAIN) => "it is open for writing".into(),
        Some(libc::EACCES) => "it belongs to another user".into(),
        _ => error.to_string(),
    })
}

fn holds_lease(file: &File) -> bool {
    // SAFETY: `file` keeps the descriptor open, and F_GETLEASE takes no argument.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLEASE) == libc::F_RDLCK }
}

impl Opened {
    pub fn len_bytes(&self) -> u64 {
        self.stamp.0
    }

    /// The head of a safetensors file, and its meaning.
    pub fn read_header(&self) -> Result<(Vec<u8>, Header)> {
        header::read(&self.file).map_err(|reason| Failure::bad_input(&self.path, reason))
    }

    pub fn map(mut self, assume_unchanged: bool) -> Result<Source> {
        if let Err(reason) = &self.lease
            && !assume_unchanged
        {
            // /tmp is often memory.
            let folder = env::var_os("TMPDIR").filter(|folder| !folder.is_empty());
            let folder = PathBuf::from(folder.unwrap_or("/var/tmp".into()));
            let (from, to) = (self.path.display(), folder.display());
            let note = format!(
                "cannot guard {from} against writers ({reason}), so readers get a private copy in \
                 {to}; --assume-unchanged avoids the copy"
            );
            terminal::remark("note", note);
            let action = format!("copy {from} to {to} (TMPDIR chooses the folder)");
            let (copy, stamp) = self.copy_into(&folder).map_err(|e| Failure::io(action, e))?;
            self.check_unchanged()?;
            (self.file, self.stamp) = (copy, stamp);
        }
        // SAFETY: nothing writes the file while it is offered: a lease holds writers back, or it is
        // a nameless copy, or the user has promised so.
        let mapping = unsafe { Mmap::map(&self.file) }
            .map_err(|error| Failure::io(format!("map {}", self.path.display()), error))?;
        self.check_unchanged()?;
        Ok(Source { opened: self, mapping: Arc::new(mapping) })
    }

    fn copy_into(&self, folder: &Path) -> io::Result<(File, Stamp)> {
        const STEP_BYTES: u64 = 64 << 20;
        let mut copy = tempfile::tempfile_in(folder)?;
        let progress = terminal::progress(self.stamp.0);
        for _ in 0..self.stamp.0.div_ceil(STEP_BYTES) {
            progress.inc(io::copy(&mut (&self.file).take(STEP_BYTES), &mut copy)?);
        }
        copy.sync_data()?;
        let stamp = stamp(&copy)?;
        Ok((copy, stamp))
    }

    fn check_unchanged(&self) -> Result<()> {
        if self.lease.is_ok() && !holds_lease(&self.file) {
            return Err(self.changed("was opened for writing"));
        }
        match stamp(&self.file) {
            Ok(stamp) if stamp == self.stamp => Ok(()),
            Ok(_) => Err(self.changed("was changed")),
            Err(error) => Err(self.changed(&format!("became unreadable ({error})"))),
        }
    }

    fn changed(&self, how: &str) -> Failure {
        let path = self.path.display();
        Exit::SourceLost.because(format!("{path} {how}, so its tensors are withdrawn"))
    }
}

/// A mapped file.
pub struct Source {
    opened: Opened,
    mapping: Arc<Mmap>,
}

impl Source {
    /// The memory of the tensor at `start`.
    pub fn view(&self, start: usize, tensor: &Entry) -> Result<View> {
        let range = start..start + tensor.len_bytes as usize;
        if range.end > self.mapping.len() {
            return Err(self.opened.changed("was changed"));
        }
        View::from_bytes(Window { mapping: self.mapping.clone(), range }, tensor.dtype, &tensor.shape)
            .map_err(|error| {
                Failure::bad_input(&self.opened.path, format!("tensor {:?}: {error}", tensor.name))
            })
    }

    /// After an error, the offers must be revoked before this source is dropped.
    pub fn check_unchanged(&self) -> Result<()> {
        self.opened.check_unchanged()
    }
}

struct Window {
    mapping: Arc<Mmap>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Window {
    fn as_ref(&self) -> &[u8] {
        &self.mapping[self.range.clone()]
    }
}

/// A mapped page that cannot be read raises SIGBUS: after a disk error, or where a file shrinks in
/// spite of `--assume-unchanged`. This turns it into a message and an exit code.
pub fn explain_bus_errors() -> io::Result<()> {
    const MESSAGE: &[u8] =
        b"error: a published file was truncated or is unreadable, so its tensors are withdrawn\n";
    let explain = || {
        let _ = rustix::io::write(rustix::stdio::stderr(), MESSAGE);
        signal_hook::low_level::exit(Exit::SourceLost as i32)
    };
    // SAFETY: the handler calls only write(2) and _exit(2), which are async-signal-safe.
    unsafe { signal_hook::low_level::register(libc::SIGBUS, explain) }.map(drop)
}
