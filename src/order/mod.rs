//! Orders in which peers may wait for each other without deadlock. Pure.
//!
//! `machine` gives the steps of all devices one order, `rotation` says which owners a reader asks next,
//! and `rounds` pairs up the ranks of a group. `transport::ordered` drives the first two.

mod machine;
mod rotation;
mod rounds;
mod step;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod world;

pub(crate) use machine::Order;
pub(crate) use rotation::Rotation;
pub(crate) use rounds::rounds;
pub(crate) use step::{Action, Comm, GroupId, Launch, Message, RankId, StepId};
