//! An owner-died flag: a word in shared memory from which others see, with no system call, that a thread lives.
//!
//! It is a robust futex. The kernel marks it when the thread ends in any way, `kill -9` and `exec` included,
//! and does so before the process's ports, addresses or pid can pass to another.

use std::any::Any;
use std::cell::RefCell;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::mm::{self, MapFlags, ProtFlags};

/// The kernel's `robust_list_head`, and the one entry of its circular list.
#[repr(C)]
struct List {
    first: *const u8,
    /// From the entry to the word.
    offset_bytes: isize,
    pending: *const u8,
    entry: *const List,
}

const HEAD_BYTES: usize = std::mem::offset_of!(List, entry);

struct Armed {
    list: NonNull<List>,
    word: NonNull<AtomicU32>,
    _memory: Arc<dyn Any + Send + Sync>,
}

thread_local! {
    static ARMED: RefCell<Option<Armed>> = const { RefCell::new(None) };
}

pub(crate) fn is_alive(word: &AtomicU32) -> bool {
    word.load(Ordering::Relaxed) & libc::FUTEX_TID_MASK != 0
}

/// Has the word say "alive" until this thread ends or arms another. Where the kernel cannot, it never does.
///
/// It takes the place of the C library's list of robust mutexes, so this is for our own threads.
///
/// # Safety
/// The word stays valid for as long as `memory` is held.
pub(crate) unsafe fn arm(word: &AtomicU32, memory: Arc<dyn Any + Send + Sync>) {
    drop(ARMED.take());
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses free addresses. It is shared, since the OOM killer may free private pages first.
    let page = unsafe { mm::mmap_anonymous(ptr::null_mut(), size_of::<List>(), access, MapFlags::SHARED) };
    let Some(list) = page.ok().and_then(|page| NonNull::new(page.cast::<List>())) else { return };
    // SAFETY: the page is ours, and `Armed` holds both it and the word for as long as the kernel knows of them.
    let is_listed = unsafe {
        let first = list.as_ptr().byte_add(HEAD_BYTES).cast::<u8>();
        let offset_bytes = word.as_ptr().addr().wrapping_sub(first.addr()) as isize;
        list.write(List { first, offset_bytes, pending: ptr::null(), entry: list.as_ptr() });
        libc::syscall(libc::SYS_set_robust_list, list.as_ptr(), HEAD_BYTES) == 0
    };
    ARMED.set(Some(Armed { list, word: word.into(), _memory: memory }));
    if is_listed {
        word.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, Ordering::SeqCst);
    }
}

impl Drop for Armed {
    fn drop(&mut self) {
        // SAFETY: `_memory` still holds the word, and the kernel forgets the list before it is unmapped.
        unsafe {
            self.word.as_ref().store(0, Ordering::SeqCst);
            libc::syscall(libc::SYS_set_robust_list, ptr::null::<List>(), HEAD_BYTES);
            let _ = mm::munmap(self.list.as_ptr().cast(), size_of::<List>());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::Command;

    use super::*;

    /// One that a forked child shares.
    fn word() -> &'static AtomicU32 {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the page is new, and is never unmapped.
        unsafe { &*mm::mmap_anonymous(ptr::null_mut(), 4, access, MapFlags::SHARED).unwrap().cast() }
    }

    fn start(word: &'static AtomicU32) -> bool {
        // SAFETY: the word is static.
        unsafe { arm(word, Arc::new(())) };
        is_alive(word)
    }

    #[test]
    fn it_shows_death_when_its_thread_ends_or_arms_another() {
        let (first, second) = (word(), word());
        assert!(!is_alive(first));
        let kept = std::thread::spawn(move || start(first) && start(second) && !is_alive(first));
        assert!(kept.join().unwrap() && !is_alive(second));
    }

    #[test]
    fn it_shows_death_when_its_process_is_killed_or_becomes_another_program() {
        for is_killed in [true, false] {
            let (word, mut command) = (word(), Command::new("sleep"));
            let begin = move || {
                // SAFETY: it only ends this child.
                let is_sound = start(word) && (!is_killed || unsafe { libc::raise(libc::SIGKILL) } == 0);
                if is_sound { Ok(()) } else { Err(std::io::ErrorKind::Other.into()) }
            };
            // SAFETY: beyond system calls the child only allocates, which glibc allows after a fork.
            let mut child = unsafe { command.arg("60").pre_exec(begin) }.spawn().unwrap();
            let has_stopped = !is_alive(word);
            child.kill().unwrap();
            assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
            assert!(has_stopped, "killed: {is_killed}");
        }
    }
}
