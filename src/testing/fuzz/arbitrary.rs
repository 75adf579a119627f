//! Makes a value of any type that can cross the wire, by posing as its decoder.
//!
//! So a new message is fuzzed without a line here. Numbers are mostly small, so that ids, shapes and
//! indices meet each other, and otherwise at the edges of their type.

use std::sync::LazyLock;

use postcard::Error;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde::Serialize;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, IntoDeserializer, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

use crate::id::PeerId;
use crate::layout::{DType, Layout};
use crate::wire::directory::{Contact, KeyList};

type Result<T> = std::result::Result<T, Error>;
type Names = &'static [&'static str];

const WORDS: &[&str] = &["a", "a", "a", "b", "", "cpu", "\u{e9}\n"];
/// Nothing between 64 and 2^40: a reader would be right to allocate that much.
const EDGES: &[u64] = &[8, 64, 1 << 40, 1 << 62, i64::MAX as u64, 1 << 63, u64::MAX - 1, u64::MAX];

/// A peer that cannot be dialled. Every contact that is made up here is one, so nothing else is called.
pub fn no_address(peer: PeerId) -> Contact {
    Contact { peer, machine: 0, local: false, tcp: None, transports: Default::default() }
}

/// Sound values of the types that chance would rarely get right, by the type's name.
static SAMPLES: LazyLock<Vec<(&str, Vec<u8>)>> = LazyLock::new(|| {
    fn sample(name: &'static str, value: &impl Serialize) -> (&'static str, Vec<u8>) {
        (name, postcard::to_stdvec(value).unwrap())
    }
    let tensor = |shape: &[u64]| Layout::strided(64, DType::U8, shape, None).unwrap();
    let layouts = [
        tensor(&[4, 2]),
        tensor(&[2, 2]).shard(&[0, 0], &[4, 2]).unwrap(),
        tensor(&[2, 2]).shard(&[2, 0], &[4, 2]).unwrap(),
        tensor(&[0, 2]).shard(&[1, 0], &[4, 2]).unwrap(),
        tensor(&[8]).raw(0, None, None).unwrap(),
        tensor(&[3]).raw(0, None, Some(2)).unwrap(),
        tensor(&[]),
    ];
    let mut samples: Vec<_> = (0..4).map(|peer| sample("Contact", &no_address(PeerId(peer)))).collect();
    for footprint in layouts.iter().map(Layout::footprint) {
        samples.push(sample("Footprint", &footprint));
        samples.extend([sample("Spec", &footprint.spec), sample("Region", &footprint.region)]);
    }
    let lists =
        WORDS.iter().flat_map(|&first| [vec![first], vec![first], vec![first, "a"], vec!["b", first, "a"]]);
    samples.extend(lists.chain([Vec::new()]).map(|keys| sample("KeyList", &KeyList::from_iter(keys))));
    samples
});

pub struct FuzzRng {
    source: TestRng,
    /// Ids that mean something to the other side, by their type's name.
    ids: Vec<(&'static str, u64)>,
    last_len: usize,
}

impl FuzzRng {
    pub fn new(seed: u64) -> Self {
        let source =
            TestRng::from_seed(RngAlgorithm::XorShift, &blake3::hash(&seed.to_le_bytes()).as_bytes()[..16]);
        Self { source, ids: Vec::new(), last_len: 1 }
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.source.next_u64() % end as u64) as usize
    }

    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.below(256) as u8).collect()
    }

    pub fn number(&mut self) -> u64 {
        if self.one_in(12) { self.pick(EDGES) } else { self.pick(&[0, 0, 1, 1, 1, 2, 2, 3, 4]) }
    }

    pub fn learn(&mut self, name: &'static str, id: u64) {
        self.ids.push((name, id));
    }

    pub fn any<T: DeserializeOwned>(&mut self) -> T {
        (0..10_000).find_map(|_| T::deserialize(&mut *self).ok()).expect("the type takes some values")
    }

    /// Changes, adds or drops a few bytes.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..=self.below(3) {
            let at = self.below(bytes.len() + 1);
            let end = bytes.len().min(at + self.pick(&[1, 1, 1, 1, 0, 2]));
            let patch = match self.below(4) {
                0 => self.bytes(end - at),
                1 => Vec::new(),
                _ => postcard::to_stdvec(&self.number()).unwrap(),
            };
            bytes.splice(at..end, patch);
        }
    }

    /// A well-formed value that is close to a sound one. It must hold no address to dial.
    pub fn mutate<T: Serialize + DeserializeOwned>(&mut self, sound: &T) -> T {
        let sound = postcard::to_stdvec(sound).unwrap();
        loop {
            let mut bytes = sound.clone();
            self.damage(&mut bytes);
            if let Ok(value) = postcard::from_bytes(&bytes) {
                return value;
            }
        }
    }

    /// Lists that follow each other are often parallel, like an origin and an extent.
    fn items(&mut self) -> Elements<'_> {
        if self.one_in(2) {
            self.last_len = self.pick(&[0, 1, 1, 1, 2, 2, 3]);
        }
        Elements(self.last_len, self)
    }
}

macro_rules! numbers {
    ($($method:ident $visit:ident $type:ty,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(self.number() as $type)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut FuzzRng {
    type Error = Error;

    numbers! {
        deserialize_u8 visit_u8 u8, deserialize_u16 visit_u16 u16, deserialize_u32 visit_u32 u32,
        deserialize_u64 visit_u64 u64, deserialize_u128 visit_u128 u128, deserialize_i8 visit_i8 i8,
        deserialize_i16 visit_i16 i16, deserialize_i32 visit_i32 i32, deserialize_i64 visit_i64 i64,
        deserialize_i128 visit_i128 i128, deserialize_f32 visit_f32 f32, deserialize_f64 visit_f64 f64,
    }

    serde::forward_to_deserialize_any! { char unit unit_struct identifier ignored_any }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.one_in(2))
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_str(self.pick(WORDS))
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_byte_buf((0..self.pick(&[0, 1, 4, 8, 8])).collect())
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.one_in(2) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value> {
        let known: Vec<_> = self.ids.iter().filter(|id| id.0 == name).map(|id| id.1).collect();
        if known.is_empty() || self.one_in(8) {
            return visitor.visit_newtype_struct(self);
        }
        visitor.visit_newtype_struct(self.pick(&known).into_deserializer())
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(self.items())
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(self.items())
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        // A dtype is such a tuple, and few numbers make one.
        if len == 3 && !self.one_in(4) {
            let dtype = self.pick::<&[u8]>(&[&[1, 8, 1], &[2, 32, 1]]);
            return postcard::Deserializer::from_bytes(dtype).deserialize_tuple(len, visitor);
        }
        visitor.visit_seq(Elements(len, self))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Elements(len, self))
    }

    fn deserialize_struct<V: Visitor<'de>>(self, name: &str, fields: Names, visitor: V) -> Result<V::Value> {
        let samples: Vec<_> = SAMPLES.iter().filter(|sample| sample.0 == name).collect();
        if samples.is_empty() || (name != "Contact" && self.one_in(6)) {
            return visitor.visit_seq(Elements(fields.len(), self));
        }
        let (name, bytes) = self.pick(&samples);
        postcard::Deserializer::from_bytes(bytes).deserialize_struct(name, fields, visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, variants: Names, visitor: V) -> Result<V::Value> {
        visitor.visit_enum(EnumVariant(self.below(variants.len()) as u32, self))
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// So many more elements, fields or entries.
struct Elements<'a>(usize, &'a mut FuzzRng);

impl<'de> SeqAccess<'de> for Elements<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(left) = self.0.checked_sub(1) else { return Ok(None) };
        self.0 = left;
        seed.deserialize(&mut *self.1).map(Some)
    }
}

impl<'de> MapAccess<'de> for Elements<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.1)
    }
}

struct EnumVariant<'a>(u32, &'a mut FuzzRng);

impl<'de> EnumAccess<'de> for EnumVariant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        seed.deserialize(self.0.into_deserializer()).map(|name| (name, self))
    }
}

impl<'de> VariantAccess<'de> for EnumVariant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.1)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Elements(len, self.1))
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Elements(fields.len(), self.1))
    }
}
