//! Processes that may do less than usual.

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::*;

fn drop_privileges() {
    let mut sets = capabilities(None).unwrap();
    sets.effective = CapabilitySet::empty();
    set_capabilities(None, sets).unwrap();
}

/// The node and both ranks run in children, each of which first calls `restrict`.
macro_rules! all_work_after {
    ($restrict:expr) => {
        on_every_path(|site| {
            let first = site.spawn(|site, _| {
                $restrict;
                let (_node, site) = site.store(16 * MIB);
                let second = site.spawn(|site, _| {
                    $restrict;
                    work(site, &site.peer(), 1);
                });
                work(&site, &site.peer(), 0);
                second.join();
            });
            first.join();
        })
    };
}

#[test]
fn everything_works_where_only_64_kib_may_be_locked() {
    all_work_after!({
        setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) }).unwrap();
        drop_privileges();
    });
}

#[test]
fn everything_works_between_processes_that_may_not_read_each_other() {
    all_work_after!({
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
        drop_privileges();
    });
}
