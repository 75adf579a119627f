//! A whole cluster on one thread, driven by a seed.

pub(super) mod calls;
