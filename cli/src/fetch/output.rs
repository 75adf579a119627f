//! Makes a file or a folder appear whole or not at all.
//!
//! Files are written without a name (`O_TMPFILE`), so the kernel discards them however the process
//! ends. Once complete they are linked into a hidden staging folder, and one rename puts the result
//! in place. Where the file system has no nameless files, they are written in that folder.

use std::{
    collections::HashSet,
    env,
    fs::{self, File},
    io::{self, Read, Seek, Write},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};

use memmap2::{MmapMut, MmapOptions};
use rustix::{
    fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags},
    io::Errno,
};
use signal_hook::{
    consts::{SIGINT, SIGTERM, SIGXFSZ},
    iterator::Signals,
};

use super::{
    layout::{Layout, PlannedFile},
    staging::{self, Staging},
};
use crate::{
    failure::{Exit, Failure, Result},
    units,
};

/// Global so that the signal thread can remove it. Holding the lock puts a signal off.
static STAGING: Mutex<Option<Staging>> = Mutex::new(None);

fn lock_staging() -> MutexGuard<'static, Option<Staging>> {
    STAGING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From here on, SIGINT and SIGTERM remove the staging folder before they end the process.
pub fn clean_up_on_signals() -> Result<()> {
    let mut signals =
        Signals::new([SIGINT, SIGTERM, SIGXFSZ]).map_err(|error| Failure::io("handle signals", error))?;
    thread::spawn(move || {
        // Merely catching SIGXFSZ turns `ulimit -f` into an ordinary write error.
        if let Some(signal) = signals.forever().find(|&signal| signal != SIGXFSZ) {
            let mut staging = lock_staging();
            *staging = None;
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    });
    Ok(())
}

/// Catches a mistyped path before the wait for tensors, not after it.
pub fn check_parent(output: &Path) -> Result<()> {
    let parent = parent(output);
    if parent.is_dir() {
        return Ok(());
    }
    Err(refuse(output, &format!("there is no folder {}", parent.display())))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn refuse(target: &Path, reason: &str) -> Failure {
    Exit::Other.because(format!("cannot write {}: {reason}", target.display()))
}

pub struct Output {
    /// The file or folder to replace.
    target: PathBuf,
    /// The paths of a folder's files. None for a single file.
    contents: Option<HashSet<PathBuf>>,
}

pub struct OutputFile {
    file: File,
    /// Its place in the staging folder.
    staged_path: PathBuf,
    is_nameless: bool,
    /// Whether the disk has set aside room for all of it.
    is_reserved: bool,
    final_path: PathBuf,
}

/// What the result is called inside the staging folder.
const STAGED_NAME: &str = "output";

impl Output {
    pub fn new(layout: &Layout) -> Result<Output> {
        let mut target: PathBuf = layout.target.components().collect();
        // A link to a file is itself replaced: in a Hugging Face cache, other revisions share the blob.
        if layout.is_folder && target.is_dir() {
            target = fs::canonicalize(&target).map_err(|error| refuse(&target, &error.to_string()))?;
        }
        let paths = || layout.files.iter().map(|file| file.path.into()).collect();
        let output = Output { target, contents: layout.is_folder.then(paths) };
        output.check_replaceable()?;
        staging::remove_abandoned(parent(&output.target));
        Ok(output)
    }

    fn check_replaceable(&self) -> Result<()> {
        let target = &self.target;
        let Ok(existing) = fs::metadata(target) else {
            return Ok(());
        };
        let Some(contents) = &self.contents else {
            return match existing.is_file() {
                true => Ok(()),
                false => Err(refuse(target, "it exists and is not a regular file")),
            };
        };
        if !existing.is_dir() {
            return Err(refuse(target, "it is a file, and the checkpoint is a folder"));
        }
        let is_mount = fs::metadata(parent(target)).is_ok_and(|up| up.dev() != existing.dev());
        if is_mount || env::current_dir().is_ok_and(|current| current == *target) {
            let reason = "a mount point or the current folder cannot be replaced in one step; \
                          name a new folder inside it";
            return Err(refuse(target, reason));
        }
        match find_unknown_file(target, Path::new(""), contents) {
            Ok(None) => Ok(()),
            Ok(Some(path)) => Err(refuse(
                target,
                &format!(
                    "replacing it would lose {}, which is not in the checkpoint; name a new folder",
                    path.display()
                ),
            )),
            Err(error) => Err(refuse(target, &error.to_string())),
        }
    }

    /// Makes an invisible file and reserves its space, so that a full disk shows at once.
    pub fn create(&mut self, planned: &PlannedFile) -> Result<OutputFile> {
        let (staged_path, final_path) = match self.contents {
            Some(_) => (Path::new(STAGED_NAME).join(planned.path), self.target.join(planned.path)),
            None => (STAGED_NAME.into(), self.target.clone()),
        };
        let len_bytes = planned.len_bytes();
        let action = format!("write {} ({})", final_path.display(), units::size(len_bytes));
        let failure = |error| Failure::io(&action, error);

        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let nameless = rustix::fs::open(parent(&self.target), flags, Mode::from(0o666));
        let nameless = nameless.ok().map(File::from).filter(|file| proc_path(file).exists());
        let is_nameless = nameless.is_some();
        let file = match nameless {
            Some(file) => file,
            None => {
                let mut staging = lock_staging();
                self.stage(&mut staging, &staged_path).and_then(File::create_new).map_err(failure)?
            }
        };
        if let Ok(existing) = fs::metadata(&final_path) {
            file.set_permissions(existing.permissions()).map_err(failure)?;
        }
        match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len_bytes) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(failure(error.into())),
            // Not every file system reserves space; writing then finds out.
            reserved => {
                Ok(OutputFile { file, staged_path, is_nameless, is_reserved: reserved.is_ok(), final_path })
            }
        }
    }

    /// Returns the full path of `path` in the staging folder, having made the folders above it.
    fn stage(&self, staging: &mut Option<Staging>, path: &Path) -> io::Result<PathBuf> {
        let folder = match staging {
            Some(folder) => folder,
            None => staging.insert(Staging::new_in(parent(&self.target))?),
        };
        let path = folder.path().join(path);
        fs::create_dir_all(parent(&path))?;
        Ok(path)
    }

    pub fn commit(self, files: Vec<OutputFile>) -> Result<()> {
        for file in &files {
            file.file.sync_all().map_err(|error| file.failure(error))?;
        }
        // The transfer may have taken long enough for someone to put files there.
        self.check_replaceable()?;
        self.put_in_place(&files)
            .map_err(|error| Failure::io(format!("write {}", self.target.display()), error))
    }

    fn put_in_place(&self, files: &[OutputFile]) -> io::Result<()> {
        let mut staging = lock_staging();
        let mut folders = HashSet::new();
        for file in files {
            let path = self.stage(&mut staging, &file.staged_path)?;
            if file.is_nameless {
                rustix::fs::linkat(CWD, proc_path(&file.file), CWD, &path, AtFlags::SYMLINK_FOLLOW)?;
            }
            folders.insert(parent(&path).to_owned());
        }
        let staged = self.stage(&mut staging, Path::new(STAGED_NAME))?;
        if self.contents.is_some() {
            folders.iter().for_each(|folder| sync_folder(folder));
            if let Ok(existing) = fs::metadata(&self.target) {
                fs::set_permissions(&staged, existing.permissions())?;
            }
        }
        match fs::rename(&staged, &self.target) {
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOTEMPTY | Errno::EXIST)) => {
                rustix::fs::renameat_with(CWD, &staged, CWD, &self.target, RenameFlags::EXCHANGE).map_err(
                    |error| {
                        io::Error::other(format!(
                            "this file system cannot swap two folders ({error}); name a new folder"
                        ))
                    },
                )?;
            }
            other => other?,
        }
        sync_folder(parent(&self.target));
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        *lock_staging() = None;
    }
}

impl OutputFile {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| self.failure(error))
    }

    /// Moves on by `len_bytes`, and returns those for the caller to fill.
    pub fn append_mapped(&mut self, len_bytes: u64) -> Result<MmapMut> {
        let append = |file: &mut File| {
            let start = file.stream_position()?;
            if self.is_reserved {
                file.seek(io::SeekFrom::Start(start + len_bytes))?;
            } else {
                // A full disk must show here, where it is an error and not SIGBUS.
                io::copy(&mut io::repeat(0).take(len_bytes), file)?;
            }
            // SAFETY: the file is nameless or in a private folder, so nothing else changes it.
            unsafe { MmapOptions::new().offset(start).len(len_bytes as usize).map_mut(&*file) }
        };
        append(&mut self.file).map_err(|error| self.failure(error))
    }

    fn failure(&self, error: io::Error) -> Failure {
        Failure::io(format!("write {}", self.final_path.display()), error)
    }
}

/// The one name by which an unprivileged process can link a nameless file.
fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Helps names survive a power cut. Some file systems refuse, and the result is whole either way.
fn sync_folder(folder: &Path) {
    if let Err(error) = File::open(folder).and_then(|folder| folder.sync_all()) {
        tracing::debug!(%error, folder = %folder.display(), "cannot flush a folder");
    }
}

/// A file under `root`/`inside` that is not among `known`.
fn find_unknown_file(root: &Path, inside: &Path, known: &HashSet<PathBuf>) -> io::Result<Option<PathBuf>> {
    for entry in fs::read_dir(root.join(inside))? {
        let entry = entry?;
        let path = inside.join(entry.file_name());
        let unknown = match entry.file_type()?.is_dir() {
            true => find_unknown_file(root, &path, known)?,
            false => (!known.contains(&path)).then_some(path),
        };
        if unknown.is_some() {
            return Ok(unknown);
        }
    }
    Ok(None)
}
