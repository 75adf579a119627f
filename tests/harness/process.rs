//! Child processes that run a closure of the test binary and talk to their parent.
//!
//! A child is the test binary again, entered before `main`. So it starts as a C program would: with
//! one thread, no signal handlers, and a SIGPIPE that kills.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::marker::PhantomData;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::process::{self as sys, PTracer, Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{PATIENCE, eventually, happens_within, procfs};

const CHILD_VARIABLE: &str = "BLACK_BOX_CHILD";

pub trait Message: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Message for T {}

/// A function pointer as its distance from `enter`, which is the same in every run of one binary.
#[derive(Serialize, Deserialize)]
pub(super) struct Portable<F>(usize, PhantomData<F>);

impl<F: Copy> Portable<F> {
    /// # Safety
    /// `F` is a function pointer type, and the receiver decodes the value as the same `Portable<F>`.
    pub(super) unsafe fn new(function: F) -> Self {
        // SAFETY: the caller promises a function pointer, which is as wide as `usize`.
        let address: usize = unsafe { std::mem::transmute_copy(&function) };
        Self(address.wrapping_sub(ENTER as usize), PhantomData)
    }

    pub(super) fn get(&self) -> F {
        let address = self.0.wrapping_add(ENTER as usize);
        // SAFETY: `new` measured a function of type `F` in this same executable.
        unsafe { std::mem::transmute_copy(&address) }
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static ENTER: extern "C" fn() = enter;

extern "C" fn enter() {
    if std::env::var_os(CHILD_VARIABLE).is_none() {
        return;
    }
    std::process::exit(exit_code_of(|| {
        sys::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        // Under Yama only ancestors may use process_vm_readv; this admits the parent's other
        // descendants. It fails where there is no Yama, and then nothing needs admitting.
        let _ = sys::set_ptracer(PTracer::ProcessID(sys::getppid().unwrap()));
        // SAFETY: `Process::launch` made descriptor 0 a socket, and nothing else here uses it.
        let parent = Pipe(unsafe { UnixStream::from_raw_fd(0) });
        parent.hear::<Portable<fn(&Pipe)>>().get()(&parent);
    }));
}

fn exit_code_of(body: impl FnOnce()) -> i32 {
    catch_unwind(AssertUnwindSafe(body)).map_or(101, |()| 0)
}

/// One end of the conversation between a parent and a child.
pub struct Pipe(UnixStream);

impl Pipe {
    #[track_caller]
    pub fn say<T: Serialize>(&self, message: T) {
        let body = postcard::to_stdvec(&message).unwrap();
        let frame = [&body.len().to_le_bytes()[..], &body].concat();
        (&self.0).write_all(&frame).expect("nobody is listening");
    }

    #[track_caller]
    pub fn hear<T: DeserializeOwned>(&self) -> T {
        let mut header = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut header).expect("the other process ended or stayed silent");
        let mut body = vec![0; usize::from_le_bytes(header)];
        (&self.0).read_exact(&mut body).unwrap();
        postcard::from_bytes(&body).unwrap()
    }

    #[track_caller]
    pub fn expect(&self, word: &str) {
        assert_eq!(self.hear::<String>(), word);
    }
}

/// A child process. Dropping it kills it and shows what it printed.
pub struct Process {
    child: Child,
    pipe: Pipe,
    output: File,
}

impl Process {
    pub(super) fn launch<A: Message>(
        configure: impl FnOnce(&mut Command),
        arguments: A,
        body: fn(&Pipe, A),
    ) -> Self {
        fn receive_and_run<A: Message>(parent: &Pipe) {
            let body: Portable<fn(&Pipe, A)> = parent.hear();
            body.get()(parent, parent.hear());
        }

        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let output = tempfile::tempfile().unwrap();
        let mut command = Command::new("/proc/self/exe");
        command
            .env(CHILD_VARIABLE, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(output.try_clone().unwrap())
            .stderr(output.try_clone().unwrap());
        configure(&mut command);
        let process = Self { child: command.spawn().unwrap(), pipe: Pipe(ours), output };
        // SAFETY: both are function pointers; `enter` and `receive_and_run` decode these types.
        unsafe {
            process.say(Portable::<fn(&Pipe)>::new(receive_and_run::<A>));
            process.say(Portable::new(body));
        }
        process.say(arguments);
        process
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_alive(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        sys::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once every thread of the child has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        self.wait_until_stopped();
    }

    #[track_caller]
    pub fn wait_until_stopped(&self) {
        eventually("the child stops", || procfs::is_stopped(self.id()));
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// `kill -9`. The child must have been alive, and silent, until then.
    #[track_caller]
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        assert_eq!(self.child.wait().unwrap().signal(), Some(libc::SIGKILL));
        assert_eq!(self.take_output(), "");
    }

    /// Releases a child that waits in `expect("finish")`, and joins it.
    #[track_caller]
    pub fn finish(self) {
        self.say("finish");
        self.join();
    }

    /// The child must exit with status 0 and have printed nothing.
    #[track_caller]
    pub fn join(mut self) {
        if let Err(failure) = self.verdict(PATIENCE) {
            panic!("a child {failure}");
        }
    }

    pub(super) fn verdict(&mut self, limit: Duration) -> Result<(), String> {
        let mut status: Option<ExitStatus> = None;
        happens_within(limit, || {
            status = self.child.try_wait().unwrap();
            status.is_some()
        });
        let output = self.take_output();
        match status {
            None => Err(format!("did not end within {limit:?}\n{output}")),
            Some(status) if !status.success() => Err(format!("ended with {status}\n{output}")),
            Some(_) if !output.is_empty() => Err(format!("printed something:\n{output}")),
            Some(_) => Ok(()),
        }
    }

    fn take_output(&mut self) -> String {
        let mut bytes = Vec::new();
        self.output.rewind().unwrap();
        self.output.read_to_end(&mut bytes).unwrap();
        self.output.set_len(0).unwrap();
        self.output.rewind().unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl std::ops::Deref for Process {
    type Target = Pipe;

    fn deref(&self) -> &Pipe {
        &self.pipe
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        eprint!("{}", self.take_output());
    }
}

/// Runs `body` in a forked copy of this process, and returns the copy's pid.
pub fn fork(body: impl FnOnce()) -> i32 {
    // SAFETY: the only other threads in a scenario are the library's, which promises to survive a
    // fork; the C library keeps its allocator usable.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "fork: {}", std::io::Error::last_os_error());
    if pid == 0 {
        let code = exit_code_of(body);
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(code) };
    }
    pid
}

/// The forked process must exit with status 0.
#[track_caller]
pub fn join_fork(pid: i32) {
    let pid = Pid::from_raw(pid).unwrap();
    let mut status = None;
    let ended = happens_within(PATIENCE, || {
        status = sys::waitpid(Some(pid), WaitOptions::NOHANG).unwrap();
        status.is_some()
    });
    if !ended {
        sys::kill_process(pid, Signal::KILL).unwrap();
    }
    let (_, status) = status.expect("the forked process hung");
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}
