//! Frames, the handshake, descriptions of views, and the texts that users type.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{FuzzRng, cases};
use crate::layout::{DType, Description, Device, Footprint, Layout, Plan, Region, Selection, SgList, Spec};
use crate::wire::directory::{Reply, Request, WholeOffer};
use crate::wire::handshake::{self, Role, Secret};
use crate::wire::message::{Greeting, ToOwner, ToReader, Welcome};
use crate::wire::{frame, group};
use crate::{Labels, Resources, Selector, Transport, parse_size};

fn frames_of<T: Serialize + DeserializeOwned>(rng: &mut FuzzRng) {
    let encoded = |message: &T| {
        let mut bytes = Vec::new();
        frame::encode(message, &mut bytes).map(|()| bytes).unwrap()
    };
    let mut bytes = encoded(&rng.any());
    let (message, len) = frame::decode::<T>(&bytes).unwrap().unwrap();
    assert_eq!((encoded(&message), len), (bytes.clone(), bytes.len()));
    assert!(frame::decode::<T>(&bytes[..rng.below(len)]).unwrap().is_none());
    for _ in 0..8 {
        rng.damage(&mut bytes);
        if let Some(len) = bytes.len().checked_sub(4).filter(|_| !rng.one_in(8)) {
            bytes[..4].copy_from_slice(&(len as u32).to_le_bytes());
        }
        if let Ok(Some((message, len))) = frame::decode::<T>(&bytes) {
            // A duration of six bytes or more gains one when its nanoseconds carry into its seconds.
            let again = encoded(&message);
            assert!(again.len() <= len + len / 6 && len <= bytes.len(), "{bytes:x?} became {again:x?}");
        }
    }
}

#[test]
fn every_message_survives_a_frame_and_a_damaged_one_is_refused_or_hardly_longer() {
    cases(500, |rng| {
        frames_of::<Greeting>(rng);
        frames_of::<crate::Result<Welcome>>(rng);
        frames_of::<Request>(rng);
        frames_of::<Reply>(rng);
        frames_of::<WholeOffer>(rng);
        frames_of::<ToOwner>(rng);
        frames_of::<ToReader>(rng);
        frames_of::<group::Frame>(rng);
    });
}

#[test]
fn no_changed_bit_of_a_handshake_passes() {
    let secret = Secret::new("token");
    cases(500, |rng| {
        let mut hellos = [(); 2].map(|()| handshake::hello(rng.bytes(32).try_into().unwrap()));
        let mut proof = secret.prove(Role::Dialler, &hellos);
        secret.verify(Role::Dialler, &hellos, proof).unwrap();
        let bytes = if rng.one_in(3) { &mut proof[..] } else { &mut hellos[rng.below(2)][..] };
        bytes[rng.below(bytes.len())] ^= 1 << rng.below(8);
        assert!(secret.verify(Role::Dialler, &hellos, proof).is_err());
        for hello in &hellos {
            assert_eq!(handshake::check_hello(hello).is_ok(), hello[..6] == handshake::hello([0; 32])[..6]);
        }
    });
}

/// One of each kind, in the 64 bytes at `address`.
pub fn layouts(address: u64) -> [Layout; 5] {
    let at = |offset: u64, strides: &[i64]| {
        Layout::strided(address + offset, DType::U8, &[4, 2], Some(strides)).unwrap()
    };
    [
        at(0, &[2, 1]),
        at(30, &[-8, 3]),
        at(0, &[16, 1]).blocks(&[3, 0, 2, 1], 0).unwrap(),
        Layout::stack(&[&at(0, &[4, 2]), &at(32, &[1, 8])]).unwrap(),
        Layout::concat(&[&at(0, &[4, 2]), &at(40, &[2, 1])]).unwrap().raw(3, Some(8), None).unwrap(),
    ]
}

fn addresses(sg_list: &SgList) -> Vec<u64> {
    sg_list.runs(0..sg_list.len()).flat_map(|(address, len)| address..address + len).collect()
}

#[test]
fn a_selection_is_refused_or_stays_inside_its_view() {
    let layouts = layouts(4096);
    cases(10_000, |rng| {
        let layout = &layouts[rng.below(layouts.len())];
        if let Ok(sg_list) = layout.select(&rng.any::<Selection>()) {
            let (own, chosen) = (addresses(&layout.sg_list()), addresses(&sg_list));
            assert!(sg_list.is_sound() && chosen.len() as u64 == sg_list.len());
            assert!(chosen.iter().all(|address| own.contains(address)), "{sg_list:?}");
        }
    });
}

#[test]
fn a_description_selects_what_its_view_does_and_a_damaged_one_nothing_unsound() {
    let layouts = layouts(4096);
    cases(10_000, |rng| {
        let layout = &layouts[rng.below(layouts.len())];
        let selection = if rng.one_in(4) { Selection::All } else { rng.any() };
        let describe = || layout.describe(usize::MAX).unwrap();
        let select =
            |view: Description| Description::select(&postcard::to_stdvec(&view).unwrap(), &selection);
        let [own, described] = [layout.select(&selection).ok(), select(describe())];
        assert_eq!(own.as_ref().map(addresses), described.as_ref().map(addresses), "{selection:?}");
        if let Some(sg_list) = select(rng.mutate(&describe())).filter(SgList::is_sound) {
            let len = sg_list.len().min(100);
            assert_eq!(sg_list.runs(0..len).map(|run| run.1).sum::<u64>(), len);
        }
    });
}

#[test]
fn an_sg_list_that_counts_as_sound_gives_exactly_the_bytes_asked_for() {
    let layouts = layouts(4096);
    cases(10_000, |rng| {
        let layout = &layouts[rng.below(layouts.len())];
        let sound = layout.select(&rng.any()).unwrap_or_else(|_| layout.sg_list());
        let sg_list: SgList = if rng.one_in(4) { rng.any() } else { rng.mutate(&sound) };
        if sg_list.is_sound() && sg_list.len() > 0 {
            let len = sg_list.len().min(100);
            let (start, target) = (rng.pick(&[0, sg_list.len() - len]), SgList::contiguous(1, len));
            assert_eq!(sg_list.runs(start..start + len).map(|run| run.1).sum::<u64>(), len);
            let mut next = 1;
            for step in sg_list.steps(start..start + len, &target, 0) {
                assert!(step.target == next && (step.count == 1 || step.target_stride == step.len as i64));
                next += step.len * step.count;
            }
            assert_eq!(next, 1 + len);
        }
    });
}

#[test]
fn footprints_that_pass_their_check_can_be_planned() {
    cases(5000, |rng| {
        let (sound, offered): (Footprint, Spec) = rng.any();
        let wanted = if rng.one_in(2) { rng.mutate(&sound) } else { sound };
        if wanted.check().is_err() || offered.checked_bytes().is_err() {
            return;
        }
        let Ok(plan) = Plan::new(&wanted, &offered) else { return };
        let mut regions: Vec<Region> = rng.any();
        regions.retain(|region| region.fits(&offered.shape));
        regions.push(Region::whole(&offered.shape));
        let pieces = plan.cover(regions.iter()).expect("the whole tensor covers any part");
        assert_eq!(pieces.is_empty(), wanted.region.volume() == 0);
        pieces.iter().for_each(|piece| drop(plan.selections(piece, &regions[piece.source], &[])));
    });
}

/// What has a meaning in some text, or overflows a number.
const INSERTS: &[&str] =
    &["\"", "\\", ",", "(", " in ", "!", "=", "\u{e9}", "-", ".", ":", "e9", "99999999999999999999"];

fn text(rng: &mut FuzzRng, samples: &[&str]) -> String {
    let mut bytes = rng.pick(samples).as_bytes().to_vec();
    for _ in 0..rng.below(3) {
        let word = rng.pick(INSERTS);
        let at = rng.below(bytes.len() + 1);
        bytes.splice(at..at, word.bytes());
    }
    if rng.one_in(3) {
        rng.damage(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

fn is_refused_or_survives_being_shown<T>(text: &str)
where
    T: FromStr<Err = crate::Error> + Display + PartialEq + Debug,
{
    match text.parse::<T>() {
        Ok(value) => assert_eq!(value.to_string().parse(), Ok(value), "{text:?}"),
        Err(error) => assert_eq!(error.kind(), crate::ErrorKind::InvalidArgument, "{text:?}"),
    }
}

#[test]
fn texts_are_refused_or_mean_one_thing() {
    cases(3000, |rng| {
        is_refused_or_survives_being_shown::<Selector>(&text(rng, &["a in (b,\"c d\"), !e", "a>1,b!=c"]));
        is_refused_or_survives_being_shown::<Labels>(&text(rng, &["a=b,c=\"d \\\" e\""]));
        is_refused_or_survives_being_shown::<Resources>(&text(rng, &["cpu=4,gpu=0.5"]));
        is_refused_or_survives_being_shown::<DType>(&text(rng, &["float32"]));
        is_refused_or_survives_being_shown::<Device>(&text(rng, &["cuda:1", "cpu"]));
        is_refused_or_survives_being_shown::<Transport>(&text(rng, &["tcp"]));
        let size = text(rng, &["4096", "1.5GB", "512 MiB", "7EiB"]);
        if let Ok(len_bytes) = parse_size(&size) {
            assert!(len_bytes <= i64::MAX as u64 && !size.contains('-'), "{size:?} is {len_bytes}");
        }
        let address = text(rng, &["host:1", "[::1]:2", "::1"]);
        if let Ok((host, _)) = crate::os::socket::split("address", &address, Some(1)) {
            assert!(!host.is_empty() && address.contains(host));
        }
    });
}
