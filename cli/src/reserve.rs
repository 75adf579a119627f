//! `tensorwire reserve`: holds slots on nodes while a command runs, and gives it their host file.
//!
//! The supervisor of `run` holds them, so they end only after all that the command has started.

use std::{
    env,
    ffi::{OsStr, OsString},
    io::Write,
    net::IpAddr,
    os::unix::ffi::{OsStrExt, OsStringExt},
    process::Command,
    time::Duration,
};

use tempfile::NamedTempFile;
use tensorwire::{DEFAULT_ADDRESS, NodeInfo, Peer, ReserveOptions, Resources, Transport, limits::SLOTS_MAX};

use crate::{
    connection::Connection,
    failure::{Failure, Result},
    placement::Placement,
    run::{self, Supervisor},
    terminal, units,
};

/// How often a request that waits looks for signals.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// Ours, and those from which Open MPI 4, Open MPI 5 and MPICH take their default.
const HOST_FILE_VARIABLES: [&str; 4] = [
    "TENSORWIRE_HOSTFILE",
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
    "HYDRA_HOST_FILE",
];

#[derive(clap::Args)]
#[command(after_help = "\
The command runs once, on this machine. The host file has one line for each slot. Its path is in
$TENSORWIRE_HOSTFILE, replaces {hostfile} in the arguments, and is the default of mpirun. N is in
$TENSORWIRE_SLOTS, and replaces {n}. The exit code is that of the command.")]
pub struct Args {
    /// How many slots to hold; they are granted together
    #[arg(short = 'n', long, value_name = "N", default_value = "1")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(SLOTS_MAX)))]
    slots: u32,
    #[command(flatten)]
    placement: Placement,
    /// What each slot takes of its node; may be repeated
    #[arg(long, value_name = "NAME=AMOUNT", default_value = "cpu=1")]
    resource: Vec<Resources>,
    /// How long to wait for the slots, or `forever`
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = units::parse_seconds)]
    wait: Duration,
    /// How long the command has between SIGTERM and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = units::parse_seconds)]
    grace: Duration,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    connection: Connection,
}

/// Returns only if it fails itself. The process must have no other thread.
pub fn run(args: &Args) -> Result<()> {
    let options = ReserveOptions::default()
        .require(args.placement.require())
        .prefer(args.placement.prefer())
        .resources(Resources::new(args.resource.iter().flat_map(Resources::iter))?)
        .count(args.slots)
        .wait(args.wait);
    run::supervised(|supervisor| hold(args, &options, supervisor))
}

fn hold(args: &Args, options: &ReserveOptions, supervisor: Supervisor<'_>) -> Result<i32> {
    let mut connection = args.connection.options()?;
    let inherited = env::var("TENSORWIRE_ADDRESS").ok().filter(|address| !address.trim().is_empty());
    connection.address = connection.address.or(inherited).or(Some(DEFAULT_ADDRESS.into()));
    // This peer moves no tensor, and leaves devices to the command.
    let peer = Peer::connect(&connection.clone().device("cpu").transports([Transport::Tcp]))?;
    let (reservation, op) = peer.reserve_async(options)?;
    if let Some(obstacle) = reservation.why_pending()?.filter(|_| !args.wait.is_zero()) {
        terminal::remark("waiting", obstacle);
    }
    while !op.wait(WATCH_INTERVAL) {
        if let Some(code) = supervisor.interruption() {
            return Ok(code);
        }
    }
    let file = write_host_file(&op.result()?.nodes)?;

    let (path, slots) = (file.path().as_os_str(), OsString::from(args.slots.to_string()));
    let mut words =
        args.command.iter().map(|word| replace(&replace(word, "{n}", &slots), "{hostfile}", path));
    let mut command = Command::new(words.next().expect("the command is required"));
    command.args(words).envs(HOST_FILE_VARIABLES.map(|name| (name, path))).env("TENSORWIRE_SLOTS", &slots);
    supervisor.run_one(command.envs(run::connection_variables(connection)), args.grace)
}

/// A host named once for each slot is the one form that the `mpirun`s of Open MPI and MPICH share.
fn write_host_file(nodes: &[NodeInfo]) -> Result<NamedTempFile> {
    let lines: String = nodes.iter().flat_map(|node| [host_of(node), "\n"]).collect();
    let write = || {
        let mut file = NamedTempFile::with_prefix("tensorwire-hosts-")?;
        file.write_all(lines.as_bytes()).map(|()| file)
    };
    write().map_err(|cause| Failure::io("write the host file", cause))
}

/// The host of its address, unless that means nothing to other machines.
fn host_of(node: &NodeInfo) -> &str {
    let host = node.address.rsplit_once(':').map_or(node.address.as_str(), |(host, _)| host);
    // MPICH takes a colon for the start of a count, so an IPv6 address will not do either.
    let unusable =
        host.contains(':') || host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if unusable { &node.host } else { host }
}

fn replace(word: &OsStr, mark: &str, with: &OsStr) -> OsString {
    let (mut rest, mut replaced) = (word.as_bytes(), Vec::new());
    while let Some(at) = rest.windows(mark.len()).position(|window| window == mark.as_bytes()) {
        replaced.extend([&rest[..at], with.as_bytes()].concat());
        rest = &rest[at + mark.len()..];
    }
    OsString::from_vec([&replaced, rest].concat())
}
