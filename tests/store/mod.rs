//! The host store and the pool.

mod eviction;
mod faults;
pub mod fixture;
mod forks;
mod in_place;
mod model;
mod pool;
mod put;
mod room;
mod spill;
mod views;
