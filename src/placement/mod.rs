//! Which nodes a request gets: labels and selectors, resources, the tiers and the waiting queue.
//!
//! Pure: nodes, requests and the time go in, decisions come out.

mod choice;
mod labels;
mod resources;
mod scheduler;
mod selector;
mod syntax;
#[cfg(test)]
mod tests;

pub(crate) use choice::{Demand, NodeCapacity, Slots, StoreDemand};
pub use labels::Labels;
pub(crate) use labels::{BUILT_IN_PREFIX, HOST_LABEL, NODE_ID_LABEL};
pub use resources::Resources;
pub(crate) use scheduler::Scheduler;
pub use selector::Selector;
