//! Test machinery, in test builds only. It may use every module, and they may use its seams under `cfg(test)`.

mod fuzz;
pub(crate) mod kernel;
pub(crate) mod planted;
mod simulation;
