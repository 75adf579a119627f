//! Selectors, tiers and the queue, on a simulated clock.
