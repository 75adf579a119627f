//! Runs the `tensorwire` command as real processes, against private nodes and generated files.

mod bad_input;
mod directory;
mod etcd;
mod failover;
mod files;
mod folders;
mod interruptions;
mod launching;
mod layouts;
mod load;
mod measuring;
mod metrics;
mod model;
mod placing;
mod prefixes;
mod processes;
mod programs;
mod rdma;
mod replacing;
mod round_trip;
mod storing;
mod watching;
