//! Several nodes, each in a process of its own: joining, losing nodes, and placement.

mod breaks;
pub mod cable;
mod copies;
mod elections;
pub mod fixture;
mod joining;
mod old_values;
mod placed_puts;
mod placement;
mod reservations;
mod restarts;
