//! Open RDMA devices, and memory registered with them.
//!
//! A process opens each device once, so its peers share their registrations.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use ibverbs_sys::*;
use rustc_hash::FxHashMap;
use rustix::process::{Resource, getrlimit};

use crate::error::{Error, Result, ensure, error};
use crate::memory::device::Accelerator;
use crate::os::fork::PerProcess;
use crate::os::thread::lock;
use crate::os::{Borrowed, env};

/// The kernel returns a table of at most 64 KiB.
const GIDS_MAX: usize = 2000;

/// A device as the library lists it, opened or with the reason why not.
pub(super) type Listed = (String, Result<Arc<Hca>>);

/// An open device and its protection domain.
pub(super) struct Hca {
    pub name: String,
    pub verbs: &'static Verbs,
    pub context: *mut ibv_context,
    pub domain: *mut ibv_pd,
    pub limits: ibv_device_attr,
    descriptors: Option<[Borrowed; 2]>,
    removed: AtomicBool,
}

// SAFETY: libibverbs is thread-safe, and the pointers do not change until the drop.
unsafe impl Send for Hca {}
// SAFETY: likewise.
unsafe impl Sync for Hca {}

/// The library's pointer, or `errno` if that is null.
pub(super) fn made<T>(pointer: *mut T) -> io::Result<*mut T> {
    if pointer.is_null() { Err(io::Error::last_os_error()) } else { Ok(pointer) }
}

/// Most calls return an error number; some providers return -1 and set `errno`.
pub(super) fn done(status: libc::c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// Whether this machine has an RDMA device at all. Loading the library to find out takes
/// milliseconds, and may print.
pub(super) fn any_device() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// A forked child lacks registered pages, so memory that shares a page with other data is not registered.
static GUARDS_FORKS: AtomicBool = AtomicBool::new(false);

const FORK_GUARD: &str = "a forked child does not inherit registered pages, so host memory that does not fill \
    whole pages is packed; use Linux 5.13 with rdma-core 35, or set RDMAV_FORK_SAFE=1 to register it all the same";

/// Prepares for `fork` before the first registration, and says what limits that, if anything.
pub(super) fn fork_caveat(verbs: &Verbs) -> Option<&'static str> {
    static CAVEAT: OnceLock<Option<&str>> = OnceLock::new();
    // SAFETY: neither call has a precondition.
    *CAVEAT.get_or_init(|| unsafe {
        if verbs.ibv_is_fork_initialized.is_some_and(|status| status() == IBV_FORK_UNNEEDED) {
            None
        } else if (verbs.ibv_fork_init)() != 0 {
            Some("this process used RDMA before fork was made safe, and must not fork; set RDMAV_FORK_SAFE=1")
        } else if ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| std::env::var_os(name).is_some()) {
            Some("a forked child does not inherit registered pages; Linux 5.13 with rdma-core 35 lifts that")
        } else {
            GUARDS_FORKS.store(true, Ordering::Release);
            Some(FORK_GUARD)
        }
    })
}

pub(super) fn page_bytes() -> u64 {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Whether registering the caller's memory leaves a forked child the data around it. The first refusal warns.
pub(super) fn spares_forks(addresses: &Range<u64>) -> bool {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let spares = !GUARDS_FORKS.load(Ordering::Acquire)
        || (addresses.start | addresses.end).is_multiple_of(page_bytes());
    if !spares && !WARNED.swap(true, Ordering::Relaxed) {
        tracing::warn!("{FORK_GUARD}");
    }
    spares
}

/// The bytes that this process may pin, unless it has no limit.
pub(super) fn memlock_limit() -> Option<u64> {
    let exempt = rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(rustix::thread::CapabilitySet::IPC_LOCK));
    // The capability counts only in the first user namespace, which maps every id.
    let exempt =
        exempt && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

pub(super) const MEMLOCK_REMEDY: &str = "raise it with `ulimit -l unlimited` (`--ulimit memlock=-1` in Docker, `LimitMEMLOCK=infinity` in systemd)";

/// What a registration allows, besides reading by peers.
#[derive(Clone, Copy)]
pub(super) struct Access {
    /// This device may write the memory. Peers never may.
    pub writable: bool,
    /// Accesses may overtake each other.
    pub relaxed: bool,
}

impl Access {
    pub const DEVICE: Self = Self { writable: true, relaxed: true };
}

impl Hca {
    /// Every device, with those that are `wanted` opened.
    pub fn list(wanted: impl Fn(&str) -> bool) -> Result<Vec<Listed>> {
        static OPEN: PerProcess<Mutex<FxHashMap<String, Weak<Hca>>>> = PerProcess::new();
        ensure!(
            any_device(),
            Unsupported,
            "rdma needs an InfiniBand or RoCE device, and /sys/class/infiniband lists none"
        );
        let verbs = load(env::text("VERBS_LIBRARY")?.as_deref().map(Path::new))
            .map_err(|cause| error!(Unsupported, "{cause}; install rdma-core 32 or later"))?;
        fork_caveat(verbs);
        let (mut open, mut count) = (lock(OPEN.get()), 0);
        // SAFETY: `count` is writable.
        let list = made(unsafe { (verbs.ibv_get_device_list)(&raw mut count) })
            .map_err(|cause| error!(Unsupported, "cannot list the RDMA devices: {cause}; load ib_uverbs"))?;
        let mut listed = Vec::new();
        for index in 0..count as usize {
            // SAFETY: the list has `count` devices until it is freed, and their names are C strings.
            let (device, name) = unsafe { (*list.add(index), message((**list.add(index)).name.as_ptr())) };
            let hca = match open.get(&name).and_then(Weak::upgrade).filter(|hca| !hca.check_removal(1)) {
                _ if !wanted(&name) => Err(error!(Unsupported, "it was not chosen")),
                Some(hca) => Ok(hca),
                // SAFETY: as above.
                None => unsafe { Self::open(verbs, device, &name) }.map(Arc::new),
            };
            if let Ok(hca) = &hca {
                open.insert(name.clone(), Arc::downgrade(hca));
            }
            listed.push((name, hca));
        }
        // SAFETY: it came from `ibv_get_device_list`, and open devices outlive it.
        unsafe { (verbs.ibv_free_device_list)(list) };
        ensure!(
            !listed.is_empty(),
            Unsupported,
            "libibverbs reaches none of this machine's RDMA devices; install ibverbs-providers, and give a \
             container /dev/infiniband"
        );
        Ok(listed)
    }

    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(verbs: &'static Verbs, device: *mut ibv_device, name: &str) -> Result<Self> {
        let failed =
            |cause| error!(Unsupported, "cannot open it: {cause}; check /dev/infiniband and `ulimit -l`");
        // SAFETY: the caller's contract.
        let is_ib = unsafe { (*device).transport_type } == IBV_TRANSPORT_IB;
        ensure!(is_ib, Unsupported, "it is neither InfiniBand nor RoCE (iWARP and EFA are not supported)");
        // SAFETY: likewise, and each later call gets what the one before it made.
        unsafe {
            let context = made((verbs.ibv_open_device)(device)).map_err(failed)?;
            let mut hca = Self {
                name: name.to_owned(),
                verbs,
                context,
                domain: std::ptr::null_mut(),
                limits: ibv_device_attr::default(),
                descriptors: Some([(*context).cmd_fd, (*context).async_fd].map(Borrowed::new)),
                removed: AtomicBool::new(false),
            };
            done((verbs.ibv_query_device)(context, &raw mut hca.limits)).map_err(failed)?;
            hca.domain = made((verbs.ibv_alloc_pd)(context)).map_err(failed)?;
            Ok(hca)
        }
    }

    /// A port's state and its valid GIDs, as they are now.
    pub fn port(&self, port: u8) -> io::Result<(ibv_port_attr, Vec<ibv_gid_entry>)> {
        let (mut state, mut gids) = (ibv_port_attr::default(), vec![ibv_gid_entry::default(); GIDS_MAX]);
        // SAFETY: the context is open, and both outputs have the stated room.
        let count = unsafe {
            done((self.verbs.ibv_query_port)(self.context, port, &raw mut state))?;
            let entry_bytes = size_of::<ibv_gid_entry>();
            (self.verbs._ibv_query_gid_table)(self.context, gids.as_mut_ptr(), GIDS_MAX, 0, entry_bytes)
        };
        gids.truncate(usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?);
        gids.retain(|entry| entry.port_num == u32::from(port));
        Ok((state, gids))
    }

    pub fn is_removed(&self) -> bool {
        self.removed.load(Ordering::Relaxed)
    }

    /// Asks the device. Once its driver has let go of it, every call on this context fails for good.
    pub fn check_removal(&self, port: u8) -> bool {
        let mut state = ibv_port_attr::default();
        // SAFETY: the context is open, and the output is writable.
        let answer = done(unsafe { (self.verbs.ibv_query_port)(self.context, port, &raw mut state) });
        if answer.is_err_and(|cause| matches!(cause.raw_os_error(), Some(libc::EIO | libc::ENODEV)))
            && !self.removed.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(nic = self.name, "a NIC has been removed");
        }
        self.is_removed()
    }

    /// Why it could not do `action`. Whatever pins memory may meet the locked-memory limit.
    pub fn failure(&self, action: impl std::fmt::Display, cause: io::Error) -> Error {
        let pins = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
        match pins.then(memlock_limit).flatten() {
            Some(limit) => error!(
                LimitExceeded,
                "cannot {action} on {}: the locked-memory limit is {limit} bytes, and memory counts once for \
                 each NIC; {MEMLOCK_REMEDY}",
                self.name
            ),
            None => Error::os(format_args!("{action} on {}", self.name), cause),
        }
    }

    /// Lets peers read these addresses.
    pub fn register(self: &Arc<Self>, addresses: &Range<u64>, access: Access) -> Result<Registration> {
        let (start, len) = (addresses.start, (addresses.end - addresses.start) as usize);
        // SAFETY: the kernel checks the addresses. Only `QueuePair::read` makes the device write them.
        self.register_with(len, access, |access| unsafe {
            (self.verbs.ibv_reg_mr_iova2)(self.domain, start as *mut libc::c_void, len, start, access)
        })
    }

    /// Likewise for device memory, as a dma-buf of whole pages. Requests name it by its addresses on the device.
    pub fn register_exported(
        self: &Arc<Self>,
        addresses: &Range<u64>,
        accelerator: &Accelerator,
    ) -> Result<Registration> {
        let (start, len) = (addresses.start, (addresses.end - addresses.start) as usize);
        let offset = start % page_bytes();
        let fd = accelerator.enter()?.export(start - offset..addresses.end.next_multiple_of(page_bytes()))?;
        let register =
            self.verbs.ibv_reg_dmabuf_mr.ok_or_else(|| error!(Unsupported, "dma-buf needs rdma-core 34"))?;
        self.register_with(len, Access::DEVICE, |access| {
            // SAFETY: the kernel checks the descriptor and the range.
            unsafe { register(self.domain, offset, len, start, fd.as_raw_fd(), access as libc::c_int) }
        })
    }

    fn register_with(
        self: &Arc<Self>,
        len: usize,
        Access { writable, relaxed }: Access,
        register: impl Fn(libc::c_uint) -> *mut ibv_mr,
    ) -> Result<Registration> {
        let access = IBV_ACCESS_REMOTE_READ | if writable { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let region = made(register(access | if relaxed { IBV_ACCESS_RELAXED_ORDERING } else { 0 }))
            .or_else(|cause| match cause.raw_os_error() {
                Some(libc::EINVAL | libc::EOPNOTSUPP) => made(register(access)),
                _ => Err(cause),
            })
            .map_err(|cause| self.failure(format_args!("register {len} bytes"), cause))?;
        // SAFETY: it was just made.
        let ibv_mr { lkey, rkey, .. } = unsafe { *region };
        Ok(Registration { region, lkey, rkey, hca: Arc::clone(self) })
    }
}

impl Drop for Hca {
    fn drop(&mut self) {
        self.descriptors = None;
        // SAFETY: every queue and registration holds this value, so none is left.
        unsafe {
            if !self.domain.is_null() {
                (self.verbs.ibv_dealloc_pd)(self.domain);
            }
            (self.verbs.ibv_close_device)(self.context);
        }
    }
}

pub(super) struct Registration {
    region: *mut ibv_mr,
    /// What names it in this process's requests, and in a peer's.
    pub lkey: u32,
    pub rkey: u32,
    hca: Arc<Hca>,
}

// SAFETY: the pointer is used only by the drop, which any thread may run.
unsafe impl Send for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: this value owns the region.
        if let Err(cause) = done(unsafe { (self.hca.verbs.ibv_dereg_mr)(self.region) }) {
            tracing::warn!(nic = self.hca.name, %cause, "cannot deregister memory, so its pages stay pinned");
        }
    }
}
