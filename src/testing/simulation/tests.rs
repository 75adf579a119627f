//! `SIMULATION_RUNS` and `SIMULATION_FIRST` choose the seeds. A single run prints its trace.

use std::time::{Duration, Instant};

use super::oracle::{Counts, Invariant};
use super::run::{Report, run};
use crate::testing::kernel::{self, Machine};
use crate::testing::planted::Bug;

const QUICK_RUNS: u64 = 250;
/// Each planted bug shows within far fewer.
const SEARCH_RUNS: u64 = 20_000;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

#[test]
fn the_promises_hold_under_faults() {
    let first = variable("SIMULATION_FIRST").unwrap_or(0);
    let runs = variable("SIMULATION_RUNS").unwrap_or(QUICK_RUNS);
    let (mut total, mut failed, start) = (Counts::default(), 0, Instant::now());
    for seed in first..first + runs {
        match std::panic::catch_unwind(|| run(seed, runs == 1)) {
            Ok(Report { broken: None, counts, .. }) => {
                total += counts;
                continue;
            }
            Ok(Report { broken: Some((invariant, how)), .. }) => {
                println!("seed {seed} breaks {invariant:?}: {how:.300}")
            }
            Err(_) => println!("seed {seed} panics"),
        }
        failed += 1;
    }
    println!("{runs} runs in {:.1?}: {total:?}", start.elapsed());
    assert_eq!(failed, 0, "runs have failed; `make simulate FIRST=seed RUNS=1` traces one");
    // A workload in which everything fails, or nothing does, would keep every invariant too.
    let Counts { faults, reads, failures, sends, direct_reads, unlisted_sends, survivors, inherited, .. } =
        total;
    let counts = [
        faults,
        reads,
        failures,
        4 * sends,
        4 * direct_reads,
        16 * unlisted_sends,
        4 * survivors,
        64 * inherited,
    ];
    assert!(runs < QUICK_RUNS || counts.iter().all(|&count| count > runs));
}

#[test]
fn a_seed_replays_its_run_on_another_thread_and_after_other_runs() {
    let reports: Vec<_> = (0..20).map(|seed| run(seed, false)).collect();
    let backwards = std::thread::spawn(|| (0..20).rev().map(|seed| run(seed, false)).collect::<Vec<_>>());
    assert!(backwards.join().unwrap().iter().rev().eq(&reports));
    assert!(reports.windows(2).all(|pair| pair[0].digest != pair[1].digest));
}

#[test]
fn only_the_simulating_thread_has_the_simulated_clock() {
    let (_machine, hour) = (Machine::boot(0), Duration::from_secs(3600));
    let start = Instant::now();
    kernel::enter(0, hour);
    assert_eq!(start.elapsed(), hour);
    let nap = || {
        let start = Instant::now();
        std::thread::sleep(Duration::from_millis(1));
        start.elapsed()
    };
    assert!((Duration::from_millis(1)..hour).contains(&std::thread::spawn(nap).join().unwrap()));
}

/// Finds a seed that breaks the invariant only with the bug, and does so again.
fn is_caught(bug: Bug, invariant: Invariant) {
    let search = move || {
        bug.plant();
        let breaks =
            |(_, report): &(u64, Report)| report.broken.as_ref().is_some_and(|broken| broken.0 == invariant);
        let found = (0..SEARCH_RUNS).map(|seed| (seed, run(seed, false))).find(breaks);
        let (seed, report) = found.unwrap_or_else(|| panic!("{bug:?} passes {SEARCH_RUNS} runs"));
        assert_eq!(run(seed, false), report);
        println!("{bug:?} is caught by seed {seed}: {:.200}", report.broken.unwrap().1);
        seed
    };
    assert_eq!(run(std::thread::spawn(search).join().unwrap(), false).broken, None);
}

/// One test for each planted bug, with the invariant that it breaks.
macro_rules! planted {
    ($($(#[$attribute:meta])* $name:ident: $bug:ident => $invariant:ident,)*) => {
        // A bug without a test does not compile. The node's own tests plant the panic.
        const _: fn(Bug) = |($(Bug::$bug)|* | Bug::PanicInTurn)| {};
        $(
            #[test]
            $(#[$attribute])*
            fn $name() {
                is_caught(Bug::$bug, Invariant::$invariant);
            }
        )*
    };
}

planted! {
    it_catches_a_reader_that_skips_the_check_after_its_copy: NoCheckAfterCopy => RightBytes,
    it_catches_an_op_that_ends_while_its_transport_writes: EndBeforeQuiet => EndedMeansUntouched,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_an_owner_that_grants_without_a_lease: GrantWithoutLease => GoneMeansGone,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_a_delete_that_does_not_wait_for_the_owners: UnconfirmedDelete => GoneMeansGone,
    it_catches_a_send_that_admits_a_reader_too_many: ExtraReader => SendsAreCounted,
    it_catches_a_store_that_evicts_what_it_may_not: EvictLasting => NothingIsLost,
    it_catches_a_wait_for_a_frozen_peer: NoStallTimeout => NoHang,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_a_store_that_keeps_the_pins_of_the_dead: KeepDeadMapping => NothingIsLeft,
    it_catches_a_new_leader_that_trusts_an_owner_that_was_away: TrustEveryOwner => GoneMeansGone,
    it_catches_a_journal_without_tombstones: NoTombstone => GoneMeansGone,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_a_leader_that_breaks_its_promise: BrokenPromise => GoneMeansGone,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_a_lease_that_does_not_count_suspension: SleepingClock => GoneMeansGone,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_a_new_leader_that_does_not_wait_for_its_owners: NoRecoveryPeriod => NothingIsMissed,
    it_catches_a_new_leader_that_drops_what_a_journal_vouches_for: NoInheritance => NothingIsLost,
    it_catches_an_unlisted_offer_that_is_announced: AnnounceUnlisted => UnlistedIsUnseen,
    it_catches_an_unlisted_offer_that_needs_a_lease: UnlistedNeedsLease => TypedError,
    it_catches_a_source_that_grants_a_listed_offer_without_a_lease: SourceWithoutLease => GoneMeansGone,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_an_owner_that_grants_what_a_new_leader_has_not_confirmed: GrantUnconfirmed => GoneMeansGone,
    it_catches_a_source_that_misses_its_offer_under_a_new_leader: HideUnconfirmed => NothingIsMissed,
    it_catches_a_source_that_ignores_the_named_version: AnyVersion => RightBytes,
    it_catches_a_source_that_looks_only_at_its_newest_version: OnlyNewestVersion => NothingIsMissed,
    it_catches_unlisted_offers_that_clash: NoClashCheck => RightBytes,
    it_catches_an_offer_that_wakes_no_waiter: NoWake => NoHang,
    it_catches_a_wait_at_a_source_that_is_never_settled: NoSettle => NoHang,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_a_wait_at_a_frozen_source: UnwatchedSource => NoHang,
    it_catches_a_wait_that_outlasts_its_link: WaitOutlastsLink => NoHang,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_a_cancelled_key_that_goes_on_waiting: CancelKeepsWaiter => TypedError,
    it_catches_a_direct_skip_that_counts_twice: SkipCountsTwice => SendsAreCounted,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_a_direct_skip_that_outlasts_its_wait: SkipNeverExpires => SendsAreCounted,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_implied_asks_that_share_an_id: SharedReadId => TypedError,
    #[ignore = "takes many runs; `make test-simulation` has it"]
    it_catches_a_cancelled_fetch_that_confirms_its_implied_ask: ConfirmAbandoned => SendsAreCounted,
    it_catches_a_payload_that_is_sent_without_its_check: UncheckedPayload => SendsAreCounted,
    it_catches_a_read_that_ends_before_its_payload: EndBeforePayload => RightBytes,
    it_catches_an_abandoned_payload_that_is_taken_for_messages: PayloadAsMessages => TypedError,
}
