//! A model check of the reads from shared memory that need no message, on the library's own source files.
//!
//! Loom runs each of the `models` with its threads in many orders, and with every stale value that a load may see.
//! Then each ordering in those files is weakened in turn, and some model must fail.

mod models;
mod stand_ins;
mod words;

use std::collections::BTreeSet;
use std::panic;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use models::{MODELS, Model};
use stand_ins::*;

macro_rules! protocol {
    ($($module:ident: $path:literal,)*) => {
        $(
            #[allow(dead_code, reason = "the library uses more of it")]
            #[path = $path]
            mod $module;
        )*
        const SOURCES: &[(&str, &str)] = &[$(($path, include_str!($path))),*];
    };
}

protocol! {
    seqlock: "../../src/memory/seqlock.rs",
    claims: "../../src/transport/shm/claims.rs",
    hazards: "../../src/transport/shm/hazards.rs",
    offer_table: "../../src/transport/shm/offer_table.rs",
}

/// How often an execution interrupts a thread that could go on, unless `LOOM_MAX_PREEMPTIONS` says otherwise.
const PREEMPTIONS_MAX: usize = 2;

/// Returns the number of executions, or panics.
fn check(model: &'static Model) -> usize {
    let outcomes = Arc::new(Mutex::new(Vec::new()));
    let recorded = Arc::clone(&outcomes);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound =
        Some(if model.interleaves { builder.preemption_bound.unwrap_or(PREEMPTIONS_MAX) } else { 0 });
    builder.check(move || {
        words::prepare();
        let outcome = (model.run)();
        recorded.lock().unwrap().push(outcome);
    });
    let outcomes = outcomes.lock().unwrap();
    // A weakened ordering must break a promise, and not merely change what else happens.
    if words::WEAKENED.get().is_none() {
        assert_eq!(BTreeSet::from_iter(&*outcomes), BTreeSet::from_iter(model.outcomes), "{}", model.promise);
    }
    outcomes.len()
}

/// The first line of the panic, if the model fails.
fn failure(model: &'static Model) -> Option<String> {
    let panic = panic::catch_unwind(|| check(model)).err()?;
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
    Some(text.and_then(|text| text.trim().lines().next()).unwrap_or_default().into())
}

/// The lines of the protocol that have an ordering other than `Relaxed`.
fn ordered_lines() -> impl Iterator<Item = words::Line> {
    let is_ordered = |text: &str| {
        let code = text.split("//").next().unwrap();
        let mut names = code.split(|letter: char| !letter.is_alphanumeric());
        names.any(|name| ["Acquire", "Release", "AcqRel", "SeqCst"].contains(&name))
    };
    SOURCES.iter().flat_map(move |&(file, source)| {
        let lines = source.lines().take_while(|&text| text != "mod tests {").zip(1..);
        lines.filter(move |(text, _)| is_ordered(text)).map(move |(_, line)| (file, line))
    })
}

fn main() -> ExitCode {
    for model in MODELS {
        eprint!("{} ... ", model.promise);
        eprintln!("ok in {} executions", check(model));
    }
    panic::set_hook(Box::new(|_| ()));
    let mut status = ExitCode::SUCCESS;
    for (file, line) in ordered_lines() {
        eprint!("{}:{line} weakened ... ", file.trim_start_matches("../"));
        words::WEAKENED.set(Some((file, line)));
        match MODELS.iter().find_map(|model| Some((model.promise, failure(model)?))) {
            Some((promise, cause)) => eprintln!("breaks \"{promise}\": {cause}"),
            None => {
                eprintln!("FAILED: no model notices; relax this ordering, or add a model that needs it");
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}
