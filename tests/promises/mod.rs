//! The promises of the library, under the faults that they are about.

mod closed_by_default;
mod ended_means_untouched;
mod failed_reads;
mod forking;
mod good_guest;
mod no_hang;
mod no_silent_slow_path;
pub mod recovery;
mod resources;
mod right_bytes;
mod shared_views;
mod shortcuts;
mod speculative_reads;
