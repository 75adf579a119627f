//! Runs the `tensorwire` command as real processes, against private nodes and generated files.

mod bad_input;
mod directory;
mod etcd;
mod failover;
mod files;
mod folders;
mod interruptions;
mod launching;
mod load;
mod measuring;
mod metrics;
mod model;
mod placing;
mod processes;
mod programs;
mod rdma;
mod round_trip;
mod storing;
mod watching;
