//! Runs the `tensorwire` command as real processes, against private nodes and generated files.

mod bad_input;
mod directory;
mod files;
mod folders;
mod interruptions;
mod launching;
mod measuring;
mod metrics;
mod model;
mod placing;
mod processes;
mod programs;
mod rdma;
mod round_trip;
mod storing;
