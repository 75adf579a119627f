//! The `tensorwire` command: parses the arguments, runs one subcommand and sets the exit code.

mod bench;
mod checkpoint;
mod connection;
mod doctor;
mod election;
mod failure;
mod fetch;
mod ls;
mod metrics;
mod nodes;
mod ops;
mod placement;
mod publish;
mod put;
mod reserve;
mod rm;
mod run;
mod serve;
mod terminal;
mod top;
mod units;

use std::{io, process::ExitCode};

use clap::{ArgAction, Parser, Subcommand};
use rustix::process::{Resource, getrlimit, setrlimit};
use tracing::Level;

/// Moves tensors between processes by name.
#[derive(Parser)]
#[command(name = "tensorwire", version, after_help = failure::EXIT_CODES)]
struct Cli {
    /// Log more to stderr: -v for connections, -vv for transfers
    #[arg(short, long, global = true, action = ArgAction::Count, display_order = 100)]
    verbose: u8,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node, where peers meet, until interrupted
    Serve(serve::Args),
    /// Start a program as N ranks on this machine
    Run(run::Args),
    /// Offer a safetensors file or a model folder until interrupted
    Publish(publish::Args),
    /// Copy a safetensors file or a model folder into the node's store
    Put(put::Args),
    /// Write the tensors under a prefix to a safetensors file or a model folder
    Fetch(fetch::Args),
    /// List keys
    Ls(ls::Args),
    /// Delete keys from every source
    Rm(rm::Args),
    /// List nodes, with their labels, resources and stores
    Nodes(nodes::Args),
    /// Show nodes, peers with their traffic, and the oldest ops, live
    Top(top::Args),
    /// List the ops in flight of every peer, and whom each waits for
    Ops(ops::Args),
    /// Hold slots on matching nodes while a command runs, and give it their host file
    Reserve(reserve::Args),
    /// Check each transport and the node, and say what to do about problems
    Doctor(doctor::Args),
    /// Measure transfers between two processes, on this machine or on two
    Bench(bench::Args),
    /// The second process of `bench` and `doctor`
    #[command(hide = true)]
    BenchOwner(bench::owner::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = match cli.verbose {
        0 => Level::WARN,
        1 => Level::INFO,
        _ => Level::DEBUG,
    };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .fmt_fields(terminal::log_fields())
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    raise_descriptor_limit();

    let outcome = match cli.command {
        Command::Serve(args) => serve::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Publish(args) => publish::run(&args),
        Command::Put(args) => put::run(&args),
        Command::Fetch(args) => fetch::run(&args),
        Command::Ls(args) => ls::run(&args),
        Command::Rm(args) => rm::run(&args),
        Command::Nodes(args) => nodes::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Ops(args) => ops::run(&args),
        Command::Reserve(args) => reserve::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::BenchOwner(args) => bench::owner::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            terminal::remark("error", &failure);
            ExitCode::from(failure.exit as u8)
        }
    }
}

/// A node holds a socket for each peer and a checkpoint a descriptor for each file, so the usual
/// soft limit of 1,024 is too low.
fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::debug!(%error, "cannot raise the descriptor limit");
    }
}
