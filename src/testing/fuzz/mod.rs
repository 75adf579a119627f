//! Seeded fuzzing of all that comes from outside: bytes, shared memory, text, and well-formed nonsense
//! from a mock that has the token.
//!
//! `cargo test` runs the first few seeds of each test. With `FUZZ_SECONDS` each runs that long, and
//! `FUZZ_SEED` is the seed to start at.

mod arbitrary;
mod directory;
mod groups;
mod mock;
mod owners;
mod parsers;
mod readers;
mod shared;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use arbitrary::FuzzRng;

/// The first panic on one of the library's threads, which would otherwise only end a task.
fn library_panic() -> Option<&'static String> {
    static FIRST: OnceLock<String> = OnceLock::new();
    static HOOK: std::sync::Once = std::sync::Once::new();
    HOOK.call_once(|| {
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if std::thread::current().name().is_some_and(|name| name.starts_with("tw-")) {
                let _ = FIRST.set(panic.to_string());
            }
            previous(panic);
        }));
    });
    FIRST.get()
}

fn cases(quick: u64, mut case: impl FnMut(&mut FuzzRng)) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (first, time) = (setting("FUZZ_SEED").unwrap_or(0), setting("FUZZ_SECONDS").map(Duration::from_secs));
    let (start, mut count) = (Instant::now(), 0);
    library_panic();
    while time.map_or(count < quick, |time| count == 0 || start.elapsed() < time) {
        let seed = first.wrapping_add(count);
        let run = || {
            case(&mut FuzzRng::new(seed));
            assert_eq!(library_panic(), None);
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(run)) {
            eprintln!("repeat it with FUZZ_SEED={seed} FUZZ_SECONDS=0");
            resume_unwind(panic);
        }
        count += 1;
    }
    println!("{count} cases from seed {first}");
}
