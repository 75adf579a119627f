//! Orders in which peers may wait for each other without deadlock. Pure.

mod rounds;

pub(crate) use rounds::rounds;
