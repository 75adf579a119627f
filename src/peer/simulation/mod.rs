//! A whole cluster on one thread, driven by a seed: the real directory, engines and stores, called
//! through [`Peer`](super::Peer), over the simulated kernel of `testing::kernel`.
//!
//! `world` runs `process`es and orders their events. `network`, `hub` and `channel` stand in for tokio,
//! the node's tasks and the transports, and `succession` for probes, notices and etcd. `workload` calls the
//! verbs and `faults` gets in their way, while `ledger` and `survival` hold every outcome against the
//! promises. `run` takes one seed from start to end.

/// Prints a line of the trace, if the run is traced.
macro_rules! trace {
    ($world:expr, $($message:tt)*) => {
        if $world.traced {
            println!("{:>9} {}", $world.now, format_args!($($message)*));
        }
    };
}

pub(super) mod calls;
mod channel;
mod dice;
mod faults;
mod hub;
mod ledger;
mod memory;
mod network;
mod plan;
mod process;
mod run;
mod succession;
mod survival;
mod tests;
mod workload;
mod world;
