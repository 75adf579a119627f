//! What an operator sees: counters, ops in flight, surveys and logs.

mod counters;
mod in_flight;
mod logs;
mod surveys;
