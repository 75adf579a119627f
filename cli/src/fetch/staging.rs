//! The hidden folder beside an output in which that is put together.
//!
//! Its fetch holds a lock on a file in it, so a later fetch can tell what `kill -9` has left, and removes that.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use rustix::fs::{FlockOperation, flock};
use tempfile::TempDir;

const NAME_START: &str = ".tensorwire-";

/// Removed when dropped.
pub struct Staging {
    /// Declared first, so that it drops first: NFS cannot remove a folder that holds an open file.
    _lock: Option<File>,
    folder: TempDir,
}

impl Staging {
    pub fn new_in(parent: &Path) -> io::Result<Staging> {
        let folder = TempDir::with_prefix_in(NAME_START, parent)?;
        // The file gets its name only once it is locked. A folder without one is never taken for abandoned.
        let lock = || -> io::Result<File> {
            let unnamed = folder.path().join("lock");
            let file = File::create_new(&unnamed)?;
            flock(&file, FlockOperation::NonBlockingLockExclusive)?;
            fs::rename(unnamed, folder.path().join(lock_name()?)).map(|()| file)
        };
        Ok(Staging { _lock: lock().ok(), folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// It names this kernel, since a network file system may not show the locks of others.
fn lock_name() -> io::Result<String> {
    Ok(format!("lock-{}", fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim()))
}

pub fn remove_abandoned(parent: &Path) {
    let Ok(lock_name) = lock_name() else { return };
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_free = || {
            let lock = File::options().write(true).open(entry.path().join(&lock_name));
            lock.is_ok_and(|lock| flock(lock, FlockOperation::NonBlockingLockExclusive).is_ok())
        };
        if entry.file_name().as_encoded_bytes().starts_with(NAME_START.as_bytes())
            && is_free()
            && let Err(error) = fs::remove_dir_all(entry.path())
        {
            tracing::debug!(%error, folder = %entry.path().display(), "cannot remove an abandoned folder");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_folder_of_a_fetch_that_has_ended_is_removed() {
        let parent = TempDir::new().unwrap();
        let running = Staging::new_in(parent.path()).unwrap();
        let Staging { _lock: lock, folder: killed } = Staging::new_in(parent.path()).unwrap();
        let users = TempDir::with_prefix_in(NAME_START, parent.path()).unwrap();
        flock(lock.unwrap(), FlockOperation::Unlock).unwrap();
        remove_abandoned(parent.path());
        assert_eq!([running.path(), killed.path(), users.path()].map(Path::exists), [true, false, true]);
    }
}
