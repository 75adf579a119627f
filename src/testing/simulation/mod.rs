//! A whole cluster on one thread, driven by a seed: the real directory, engines and stores, called
//! through [`Peer`](crate::Peer), over the simulated kernel of `testing::kernel`.
//!
//! `world` runs `process`es in the order of the `timeline`. `network`, `leader`, `channel` and `election` stand
//! in for TCP, the leader's tasks, the transports and etcd, and `setup` for dials, probes and dismissals.
//! `workload` calls the verbs and the `injector` begins `faults`, while `oracle` and `survival` hold every
//! outcome against the invariants. `direct` adds to both what is special to direct hand-offs.
//! `run` takes one seed from start to end.

/// Prints a line of the trace, if the run is traced.
macro_rules! trace {
    ($timeline:expr, $($message:tt)*) => {
        if $timeline.is_traced() {
            println!("{:>9} {}", $timeline.now(), format_args!($($message)*));
        }
    };
}

mod channel;
mod direct;
mod election;
mod faults;
mod injector;
mod leader;
mod memory;
mod network;
mod oracle;
mod process;
mod random;
mod run;
mod scenario;
mod setup;
mod survival;
mod tests;
mod timeline;
mod workload;
mod world;
