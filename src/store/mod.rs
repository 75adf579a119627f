//! The host store. `table` is its pure core, over `values` and `evictor`, and `spill` is its file.

mod evictor;
pub(crate) mod spill;
mod successors;
mod table;
#[cfg(test)]
mod tests;
mod values;

pub(crate) use successors::Successors;
pub(crate) use table::{Table, TableEvent, TableJob};
