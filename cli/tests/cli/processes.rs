//! Starts the command with a clean environment, and waits for it under a deadline.

use std::{
    env,
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader, Read, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tempfile::TempDir;
use tensorwire::{Peer, PeerOptions};

pub const BINARY: &str = env!("CARGO_BIN_EXE_tensorwire");
pub const TOKEN: &str = "the token of the command's tests";
pub const DEADLINE: Duration = Duration::from_secs(120);

/// For conditions that another process brings about without announcing them.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < DEADLINE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// `program`, with none of the user's tensorwire settings.
pub fn isolated(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"TENSORWIRE_") {
            command.env_remove(name);
        }
    }
    command.env("TENSORWIRE_TOKEN", TOKEN);
    command
}

/// Killed when dropped.
pub struct Running {
    child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

#[derive(Debug)]
pub struct Ended {
    /// As a shell shows it: 128 plus the signal, if one ended the process.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

fn lines_of(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = mpsc::channel();
    let mut pipe = BufReader::new(pipe).lines().map_while(Result::ok);
    thread::spawn(move || pipe.try_for_each(|line| sender.send(line)));
    lines
}

impl Running {
    pub fn start(command: &mut Command) -> Running {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let stdout = lines_of(child.stdout.take().unwrap());
        let stderr = lines_of(child.stderr.take().unwrap());
        Running { child, stdout, stderr }
    }

    /// Starts `command` and returns once it has printed a line that begins with `ready`, with the
    /// rest of that line.
    pub fn until_ready(command: &mut Command, ready: &str) -> (Running, String) {
        let running = Running::start(command);
        let line = running.stdout.recv_timeout(DEADLINE).unwrap_or_default();
        match line.strip_prefix(ready) {
            Some(rest) => (running, rest.into()),
            None => panic!("{command:?} printed {line:?}, then {:?}", running.end(Signal::KILL)),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn next_line(&self) -> String {
        self.stdout.recv_timeout(DEADLINE).unwrap()
    }

    pub fn await_remark(&self, text: &str) {
        while !self.stderr.recv_timeout(DEADLINE).expect(text).contains(text) {}
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let status = waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED);
        assert!(status.unwrap().unwrap().1.stopped());
    }

    pub fn end(self, signal: Signal) -> Ended {
        self.signal(signal);
        self.wait()
    }

    /// Interrupts a server, which must end cleanly.
    pub fn stop(self) -> Ended {
        self.end(Signal::INT).succeeds()
    }

    pub fn wait(mut self) -> Ended {
        wait_until("the process ends", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        let text = |lines: &Receiver<String>| lines.iter().map(|line| line + "\n").collect();
        Ended {
            code: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: text(&self.stdout),
            stderr: text(&self.stderr),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn succeeds(self) -> Ended {
        assert_eq!(self.code, 0, "{self:?}");
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, reason: &str) -> Ended {
        assert!(self.code == code && self.stderr.contains(reason), "not {code}, {reason:?}: {self:?}");
        self
    }

    /// For failures whose class depends on which of two processes notices first.
    #[track_caller]
    pub fn fails_with_any(self, codes: &[i32]) {
        assert!(codes.contains(&self.code) && self.stderr.contains("error: "), "{self:?}");
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }
}

pub fn run(command: &mut Command) -> Ended {
    Running::start(command).wait()
}

/// A node, and a scratch folder in which its clients run.
pub struct Cluster {
    node: Option<Running>,
    pub address: String,
    pub folder: TempDir,
}

impl Cluster {
    pub fn start() -> Cluster {
        Cluster::serving("")
    }

    /// With these space-separated options of `serve`.
    pub fn serving(options: &str) -> Cluster {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut serve = isolated(BINARY);
        serve
            .args(["serve", "--listen", "127.0.0.1:0"])
            .args(options.split_whitespace())
            .current_dir(&folder);
        let (node, address) = Running::until_ready(&mut serve, "listening on ");
        Cluster { node: Some(node), address, folder }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // A child that another test is starting would briefly inherit a descriptor of this
        // process, and a file that is open for writing cannot be leased.
        let mut writer = Command::new("tee");
        writer.arg(path).stdin(Stdio::piped()).stdout(Stdio::null());
        let mut writer = writer.spawn().unwrap();
        writer.stdin.take().unwrap().write_all(bytes.as_ref()).unwrap();
        assert!(writer.wait().unwrap().success());
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The sorted names in a folder, hidden ones included.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[track_caller]
    pub fn assert_same(&self, left: &str, right: &str) {
        assert!(self.read(left) == self.read(right), "{left} and {right} differ");
    }

    pub fn program(&self, program: &str) -> Command {
        let mut command = isolated(program);
        command.env("TENSORWIRE_ADDRESS", &self.address).env("TMPDIR", self.folder.path());
        command.current_dir(&self.folder);
        command
    }

    /// `tensorwire` with these space-separated arguments.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(BINARY);
        command.args(arguments.split(' '));
        command
    }

    pub fn run(&self, arguments: &str) -> Ended {
        run(&mut self.command(arguments))
    }

    pub fn spawn(&self, arguments: &str) -> Running {
        Running::start(&mut self.command(arguments))
    }

    pub fn publish(&self, arguments: &str) -> Running {
        Running::until_ready(&mut self.command(&format!("publish {arguments}")), "published ").0
    }

    /// A peer in the test's own process, standing for a user's program.
    pub fn peer(&self) -> Peer {
        Peer::connect(&PeerOptions::default().address(&self.address).token(TOKEN)).unwrap()
    }

    /// All of them, reserved ones too.
    pub fn keys(&self) -> Vec<String> {
        let listing = self.run("ls --all --json").json();
        listing.as_array().unwrap().iter().map(|stat| stat["key"].as_str().unwrap().into()).collect()
    }

    /// Waits until running puts have stored exactly this many values.
    pub fn await_pending(&self, count: usize) {
        let peer = self.peer();
        wait_until("the values are pending", || peer.list(".tensorwire/pending/").unwrap().len() == count);
    }

    pub fn await_no_keys(&self) {
        wait_until("the keys are gone", || self.keys().is_empty());
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Some(node) = self.node.take()
            && !thread::panicking()
        {
            assert_eq!(node.end(Signal::TERM).succeeds().stdout, "");
        }
    }
}
