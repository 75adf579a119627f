//! The syntax, and the scheduler against a model.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::error::ErrorKind;
use crate::id::{NodeId, OpId, PeerId};
use crate::limits::{LABELS_MAX, RESERVATIONS_MAX, RESOURCES_MAX, SELECTOR_BYTES_MAX};

fn capacity(labels: &str, totals: &str) -> NodeCapacity {
    let (labels, totals) = (labels.parse().unwrap(), totals.parse().unwrap());
    NodeCapacity { labels, totals, ..NodeCapacity::default() }
}

fn demand(require: &str, resources: &str, count: u32) -> Demand {
    let (require, resources) = (require.parse().unwrap(), resources.parse().unwrap());
    Demand { require, resources, count, ..Demand::default() }
}

#[test]
fn each_operator_matches_as_in_kubernetes() {
    let labels: Labels = r#"gpu=A100, count=8, empty=, note="a \"b\", c""#.parse().unwrap();
    let check = |texts: &[&str], expected: bool| {
        for text in texts {
            assert_eq!(text.parse::<Selector>().unwrap().matches(&labels), expected, "{text}");
        }
    };
    check(&["", " ", "gpu", "!absent"], true);
    check(&["absent", "!gpu", "gpu,absent"], false);
    check(&["gpu=A100", "gpu == A100", "gpu!=T100", "absent!=x", "empty=", r#"note="a \"b\", c""#], true);
    check(&["gpu=a100", "absent="], false);
    check(&["gpu in(T100 , A100)", "absent notin (x)", "empty in (x,)"], true);
    check(&["gpu notin (A100)", "absent in (x)"], false);
    check(&["count>7,count<9", "count>-1"], true);
    check(&["count>8", "gpu>0", "absent<1"], false);
}

#[test]
fn a_syntax_error_gives_its_position_and_what_belongs_there() {
    for (text, expected) in [
        ("gpu in A100", r#"7: expected "(", found "A100""#),
        ("gpu in (A100", r#"12: expected "," or ")", found the end"#),
        ("gpu in ( )", r#"9: expected at least one value, found ")""#),
        ("gpu is A100", r#"4: expected one of = == != in notin > <, found "is""#),
        ("a=é,,b", r#"4: expected a label key, found ",""#),
        ("a,", "2: expected a label key, found the end"),
        ("!a=b", r#"2: expected "," or the end, found "=""#),
        ("a=b c", r#"4: expected "," or the end, found "c""#),
        ("a>1.5", r#"2: expected an integer, found "1.5""#),
        (r#"a="b\""#, "6: expected a closing quote, found the end"),
    ] {
        let error = text.parse::<Selector>().unwrap_err();
        assert_eq!(error.message(), format!("in the selector {text:?} at position {expected}"));
    }
    let long = format!("{0}(,{0}", "key,".repeat(1000)).parse::<Selector>().unwrap_err();
    assert!(long.message().contains("position 4000") && long.message().len() < 300, "{long}");
}

#[test]
fn text_labels_and_resources_have_limits() {
    let pairs = |count: usize| (0..count).map(|index| format!("k{index}=1")).collect::<Vec<_>>().join(",");
    assert!(pairs(LABELS_MAX).parse::<Labels>().is_ok() && pairs(RESOURCES_MAX).parse::<Resources>().is_ok());
    let errors = [
        pairs(LABELS_MAX + 1).parse::<Labels>().unwrap_err(),
        Labels::new([("k", "v".repeat(10_000))]).unwrap_err(),
        pairs(RESOURCES_MAX + 1).parse::<Resources>().unwrap_err(),
        "k".repeat(SELECTOR_BYTES_MAX + 1).parse::<Selector>().unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::LimitExceeded; 4]);
    for text in ["cpu", "cpu=-1", "cpu=inf", "cpu=nan", "cpu=1e15", "cpu=0.00001", "cpu=1,cpu=2"] {
        assert_eq!(text.parse::<Resources>().unwrap_err().kind(), ErrorKind::InvalidArgument, "{text}");
    }
}

#[test]
fn requests_past_the_limit_are_refused_and_the_others_end_at_their_deadline() {
    let (mut scheduler, second) = (Scheduler::default(), Duration::from_secs(1));
    let unplaceable = Demand { count: 1, ..Demand::default() };
    for op in 0..=RESERVATIONS_MAX as u64 {
        scheduler.submit((PeerId(0), OpId(op)), unplaceable.clone(), second * (op as u32 + 1), false);
    }
    assert_eq!(scheduler.poll().unwrap().1.unwrap_err().kind(), ErrorKind::LimitExceeded);
    assert_eq!([second / 2, second, second].map(|now| scheduler.expire_one(now)), [false, true, false]);
    let (reservation, result) = scheduler.poll().unwrap();
    assert_eq!((reservation.1, result.unwrap_err().kind()), (OpId(0), ErrorKind::Timeout));
    assert_eq!(scheduler.next_timeout(), Some(second * 2));
}

#[test]
fn a_peer_without_a_lease_keeps_its_place_and_reclaims_only_what_is_still_free() {
    let (mut scheduler, node) = (Scheduler::default(), NodeId(1));
    let [first, second, third] = [0, 1, 2].map(|peer| (PeerId(peer), OpId(1)));
    let granted = |scheduler: &mut Scheduler| {
        Vec::from_iter(std::iter::from_fn(|| scheduler.poll()).map(|decision| decision.0))
    };
    let reclaim =
        |scheduler: &mut Scheduler| scheduler.reclaim(first, "cpu=1".parse().unwrap(), vec![(node, 1)]);
    assert!(reclaim(&mut scheduler), "its node has not come back yet");
    scheduler.add_node(node, capacity("", "cpu=1"));
    for reservation in [second, third] {
        scheduler.submit(reservation, demand("", "cpu=1", 1), Duration::MAX, false);
    }
    assert_eq!((scheduler.pause(second.0), scheduler.pause(first.0)), (vec![], vec![first.1]));
    assert_eq!(granted(&mut scheduler), [third]);
    assert!(!reclaim(&mut scheduler));
    scheduler.release(third);
    assert_eq!(granted(&mut scheduler), []);
    scheduler.resume(second.0);
    assert_eq!(granted(&mut scheduler), [second]);
}

/// Node `n` has `n + 1` of `cpu`, and the label `odd` if `n` is odd.
#[derive(Default)]
struct Model {
    live: [bool; 4],
    /// Whether it needs `odd`, the `cpu` of a slot, and the slots.
    waiting: BTreeMap<u64, (bool, u32, u32)>,
    held: BTreeMap<u64, (u32, Slots)>,
}

impl Model {
    fn free(&self, node: usize) -> u32 {
        let on_node = |(cpu, slots): &(u32, Slots)| {
            slots.iter().find(|slot| slot.0.0 == node as u64).map_or(0, |slot| slot.1 * cpu)
        };
        (node as u32 + 1).checked_sub(self.held.values().map(on_node).sum()).expect("the node is overbooked")
    }

    fn admits(&self, node: usize, odd: bool) -> bool {
        self.live[node] && (!odd || node % 2 == 1)
    }

    fn oldest_placeable(&self) -> Option<u64> {
        let room = |odd, cpu| {
            (0..4).filter(|&node| self.admits(node, odd)).map(|node| self.free(node) / cpu).sum::<u32>()
        };
        self.waiting.iter().find_map(|(&op, &(odd, cpu, count))| (room(odd, cpu) >= count).then_some(op))
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_is_refused_or_survives_being_shown(text in r#"([ab1é=!,()<> "\\]| in | notin ){0,10}"#) {
        if let Ok(selector) = text.parse::<Selector>() {
            prop_assert_eq!(selector.to_string().parse(), Ok(selector));
        }
        if let Ok(labels) = Labels::new([("key", text)]) {
            prop_assert_eq!(labels.to_string().parse(), Ok(labels.clone()));
            prop_assert!(labels.to_string().parse::<Selector>().unwrap().matches(&labels));
        }
    }

    #[test]
    fn no_node_is_overbooked_and_the_oldest_request_that_fits_is_always_granted(
        steps in prop::collection::vec((0..9u8, 0..4usize, any::<bool>(), 1..4u32, 1..4u32, any::<prop::sample::Index>()), 1..40),
    ) {
        let (mut scheduler, mut model) = (Scheduler::default(), Model::default());
        let reservation = |op: u64| (PeerId(op % 3), OpId(op));
        for (op, (action, node, odd, cpu, count, which)) in (0..).zip(steps) {
            let kept = |&other: &u64| match action {
                6 | 7 => other != which.index(op as usize + 1) as u64,
                _ => action != 8 || other % 3 != op % 3,
            };
            model.waiting.retain(|other, _| kept(other));
            model.held.retain(|other, _| kept(other));
            match action {
                0..=2 => {
                    model.waiting.insert(op, (odd, cpu, count));
                    let demand = demand(if odd { "odd" } else { "" }, &format!("cpu={cpu}"), count);
                    scheduler.submit(reservation(op), demand, Duration::MAX, false);
                }
                3 | 4 => {
                    model.live[node] = true;
                    scheduler.add_node(NodeId(node as u64), capacity(["", "odd=yes"][node % 2], &format!("cpu={}", node + 1)));
                }
                5 => {
                    model.live[node] = false;
                    scheduler.remove_node(NodeId(node as u64));
                }
                6 | 7 => scheduler.release(reservation(which.index(op as usize + 1) as u64)),
                _ => scheduler.forget(reservation(op).0),
            }
            while let Some(((_, OpId(granted)), slots)) = scheduler.poll() {
                prop_assert_eq!(Some(granted), model.oldest_placeable());
                let ((odd, cpu, count), slots) = (model.waiting.remove(&granted).unwrap(), slots.unwrap());
                prop_assert_eq!(slots.iter().map(|slot| slot.1).sum::<u32>(), count);
                prop_assert!(slots.iter().all(|slot| model.admits(slot.0.0 as usize, odd)));
                model.held.insert(granted, (cpu, slots));
            }
            prop_assert_eq!(model.oldest_placeable(), None);
            for node in 0..4 {
                let free = scheduler.free(NodeId(node as u64)).map(|free| free.get("cpu"));
                prop_assert_eq!(free, model.live[node].then_some(f64::from(model.free(node))));
            }
        }
    }
}
