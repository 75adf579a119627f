//! Starts the ranks, watches them, and ends the job.

use std::{
    env,
    io::{self, ErrorKind, PipeReader},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpid, getppid, set_parent_process_death_signal, setsid, waitpid,
};
use tensorwire::{Node, NodeOptions, Peer, PeerOptions};

use super::{
    args::Args,
    descendants, output,
    signals::Signals,
    status::{describe, exit_code},
};
use crate::{
    failure::{Failure, Result},
    terminal,
};

/// After a failure, the time for other ranks to fail by themselves. One that has closed its group
/// on its way out may be the cause, and yet end after those that it took with it.
const SETTLE: Duration = Duration::from_millis(500);
/// Later failures that are named beside the first.
const OTHERS_NAMED_MAX: usize = 7;

type Variables = Vec<(&'static str, String)>;

/// The launcher's child, before it has started anything.
#[derive(Clone, Copy)]
pub struct Supervisor<'a> {
    launcher: Pid,
    signals: &'a Signals,
}

impl<'a> Supervisor<'a> {
    pub(super) fn begin(launcher: Pid, signals: &'a Signals) -> Result<Self> {
        descendants::adopt_orphans()?;
        on_launchers_end(Signal::CHILD)?;
        Ok(Self { launcher, signals })
    }

    /// The code to exit with, if a signal has come or the launcher has gone.
    pub fn interruption(self) -> Option<i32> {
        let signal = self
            .signals
            .next(Duration::ZERO)
            .map(|received| received.signal)
            .filter(|&signal| signal != Signal::CHILD);
        signal.map(|signal| 128 + signal.as_raw()).or(self.job().is_abandoned().then_some(1))
    }

    /// Runs one command as a job, and gives its exit code once no descendant is left.
    pub fn run_one(self, command: &mut Command, grace: Duration) -> Result<i32> {
        let mut job = self.job();
        match spawn(command, *self.signals) {
            Ok(process) => job.running.push((0, process)),
            Err(cause) => return Ok(not_started(command.get_program().display(), &cause)),
        }
        leave_session()?;
        job.run(grace);
        Ok(job.failures.first().map_or(0, |&(_, status)| exit_code(status)))
    }

    fn job(self) -> Job<'a> {
        Job {
            launcher: self.launcher,
            signals: self.signals,
            running: Vec::new(),
            failures: Vec::new(),
            ending: false,
        }
    }
}

fn on_launchers_end(signal: Signal) -> Result<()> {
    set_parent_process_death_signal(Some(signal)).map_err(|cause| Failure::io("watch the launcher", cause))
}

/// The ranks stay in the launcher's process group, for the terminal's sake. A SIGKILL of that
/// group must not reach this process.
///
/// A new group in the same session would not do. Under `nohup` or as a service, the last rank's exit would
/// then orphan the launcher's group, and the kernel would hang up on all of it if any member is stopped.
fn leave_session() -> Result<()> {
    setsid().map(drop).map_err(|cause| Failure::io("make a session", cause))
}

/// Reports it, and gives the exit code that a shell would.
fn not_started(what: impl std::fmt::Display, cause: &io::Error) -> i32 {
    terminal::remark("error", format_args!("cannot start {what}: {cause}"));
    if cause.kind() == ErrorKind::NotFound { 127 } else { 126 }
}

/// Runs the job, and gives its exit code.
pub fn supervise(args: &Args, supervisor: Supervisor<'_>) -> Result<i32> {
    let (_node, variables) = find_or_start_node(args)?;

    let (mut job, signals) = (supervisor.job(), supervisor.signals);
    let mut pipes = [Vec::new(), Vec::new()];
    for rank in 0..args.ranks {
        match start(args, rank, &variables, *signals, &mut pipes) {
            Ok(process) => job.running.push((rank, process)),
            Err(cause) => {
                descendants::kill_all(|_, _| {});
                return Ok(not_started(format_args!("{} as rank {rank}", args.command[0].display()), &cause));
            }
        }
    }
    leave_session()?;
    let [stdout, stderr] = pipes;
    let copiers = [output::tag(stdout, io::stdout()), output::tag(stderr, io::stderr())];

    job.run(args.grace);

    // Only output is left, which may wait for a reader without limit.
    on_launchers_end(Signal::KILL)?;
    if job.is_abandoned() {
        return Ok(1);
    }
    signals.release();
    let mut code = job.failures.first().map_or(0, |&(_, status)| exit_code(status));
    for copied in copiers.map(|copier| copier.join().expect("copying does not panic")) {
        if let Some(cause) = copied.err().filter(|cause| cause.kind() != ErrorKind::BrokenPipe) {
            terminal::remark("error", Failure::io("write the ranks' output", cause));
            code = code.max(1);
        }
    }
    for (index, &(rank, status)) in job.failures.iter().enumerate().take(1 + OTHERS_NAMED_MAX) {
        let label = if index == 0 { "error" } else { "then" };
        terminal::remark(label, format_args!("rank {rank} {}", describe(status)));
    }
    Ok(code)
}

/// Starts a node or checks the named one, and gives the variables that all ranks share.
fn find_or_start_node(args: &Args) -> Result<(Option<Node>, Variables)> {
    let mut options = args.connection.options()?;
    let inherited = env::var("TENSORWIRE_ADDRESS").ok().filter(|address| !address.trim().is_empty());
    options.address = options.address.or(inherited.filter(|_| args.store.is_none()));
    let mut node = None;
    if options.address.is_none() {
        let mut own = NodeOptions::default();
        (own.token, own.store_bytes) = (options.token.clone(), args.store);
        options.address = Some(node.insert(Node::start(&own)?).address().into());
    } else {
        // One clear error is better than one from each rank. Their devices and ports are left alone.
        Peer::connect(&options.clone().device("cpu"))?;
    }
    let mut variables = connection_variables(options);
    variables.push(("TENSORWIRE_SIZE", args.ranks.to_string()));
    variables.push(("TENSORWIRE_RUN_ID", format!("{:x}-{:016x}", std::process::id(), fastrand::u64(..))));
    Ok((node, variables))
}

/// What makes a child connect with the same options.
pub fn connection_variables(options: PeerOptions) -> Variables {
    let transports = options.transports.map(|all| all.iter().map(ToString::to_string).collect::<Vec<_>>());
    let variables = [
        ("TENSORWIRE_ADDRESS", options.address),
        ("TENSORWIRE_TOKEN", options.token),
        ("TENSORWIRE_TRANSPORTS", transports.map(|names| names.join(","))),
        ("TENSORWIRE_STALL_TIMEOUT", options.stall_timeout.map(|time| time.as_secs_f64().to_string())),
    ];
    variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn start(
    args: &Args,
    rank: u32,
    variables: &Variables,
    signals: Signals,
    [stdout, stderr]: &mut [Vec<PipeReader>; 2],
) -> io::Result<Pid> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).envs(variables.iter().cloned()).env("TENSORWIRE_RANK", rank.to_string());
    if rank > 0 {
        command.stdin(Stdio::null());
    }
    if args.tag_output {
        let (out, err) = (io::pipe()?, io::pipe()?);
        command.stdout(out.1).stderr(err.1);
        stdout.push(out.0);
        stderr.push(err.0);
    }
    spawn(&mut command, signals)
}

fn spawn(command: &mut Command, signals: Signals) -> io::Result<Pid> {
    let supervisor = getpid();
    // In case the launcher and the supervisor are killed together.
    let prepare = move || {
        signals.release();
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(supervisor) { Ok(()) } else { Err(ErrorKind::Other.into()) }
    };
    // SAFETY: `prepare` makes only system calls, and allocates nothing.
    Ok(Pid::from_child(&unsafe { command.pre_exec(prepare) }.spawn()?))
}

struct Job<'a> {
    launcher: Pid,
    signals: &'a Signals,
    running: Vec<(u32, Pid)>,
    /// In the order in which they ended.
    failures: Vec<(u32, WaitStatus)>,
    /// Whether the ranks have been told to end.
    ending: bool,
}

impl Job<'_> {
    /// Returns once no descendant is left.
    fn run(&mut self, grace: Duration) {
        self.watch(Duration::MAX, |job| job.running.is_empty() || !job.failures.is_empty() || job.ending);
        let terminated = self.ending;
        if terminated {
            // The ranks have their SIGTERM, and may be ending their own children in good order.
            self.watch(grace, |job| job.running.is_empty());
        } else {
            self.watch(SETTLE, |job| job.running.is_empty());
        }
        if !terminated || self.running.is_empty() {
            self.ending = true;
            descendants::send(Signal::TERM, descendants::list());
            self.watch(grace, |_| false);
        }
        descendants::kill_all(|process, status| self.record(process, status));
    }

    fn is_abandoned(&self) -> bool {
        getppid() != Some(self.launcher)
    }

    /// Collects children and passes signals on until `done`, the time is up, no child is left or the
    /// launcher has gone.
    fn watch(&mut self, time: Duration, done: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        let mut received = self.signals.next(Duration::ZERO);
        loop {
            match received {
                // `wait` gives children in the order of their birth, and the signal the first to end.
                Some(received) if received.signal == Signal::CHILD => {
                    let ended =
                        received.sender.and_then(|child| waitpid(Some(child), WaitOptions::NOHANG).ok()?);
                    ended.into_iter().for_each(|(child, status)| self.record(child, status));
                }
                Some(received) => {
                    self.ending |= received.signal == Signal::TERM;
                    descendants::send(received.signal, self.running.iter().map(|&(_, process)| process));
                }
                None => {}
            }
            let any_left = descendants::reap(|process, status| self.record(process, status));
            let left = time.saturating_sub(started.elapsed());
            if !any_left || left.is_zero() || done(self) || self.is_abandoned() {
                return;
            }
            received = self.signals.next(left);
        }
    }

    fn record(&mut self, process: Pid, status: WaitStatus) {
        let Some(index) = self.running.iter().position(|&(_, running)| running == process) else { return };
        let (rank, _) = self.running.swap_remove(index);
        if exit_code(status) != 0 && (self.failures.is_empty() || !self.ending) {
            self.failures.push((rank, status));
        }
    }
}
