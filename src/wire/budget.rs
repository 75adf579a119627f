//! Bounds the memory that decoding a message takes.
//!
//! One byte on the wire can stand for a list element of hundreds, so a frame's length is no bound.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

/// Stands in for any part of serde's machinery, and charges the elements of lists and maps.
pub(super) struct Metered<'a, T> {
    inner: T,
    /// `None` once it has been overdrawn.
    left_bytes: &'a Cell<Option<usize>>,
    /// False for the fields of a struct or tuple, which are part of something that has been charged.
    charges: bool,
}

impl<'a, T> Metered<'a, T> {
    pub fn new(inner: T, left_bytes: &'a Cell<Option<usize>>) -> Self {
        Self { inner, left_bytes, charges: false }
    }

    #[inline]
    fn charge<V, E: Error>(&self, element: Option<V>) -> Result<Option<V>, E> {
        if self.charges && element.is_some() {
            self.left_bytes.update(|left| left?.checked_sub(size_of::<V>()));
            self.left_bytes.get().ok_or_else(|| E::custom("too many elements"))?;
        }
        Ok(element)
    }
}

impl<'de, T: DeserializeSeed<'de>> DeserializeSeed<'de> for Metered<'_, T> {
    type Value = T::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<T::Value, D::Error> {
        self.inner.deserialize(Metered::new(source, self.left_bytes))
    }
}

macro_rules! leaves {
    ($($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, T::Error> {
            self.inner.$method(visitor)
        }
    )*};
}

macro_rules! branches {
    ($($method:ident($($argument:ident: $type:ty),*) $charges:literal)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, T::Error> {
            let visitor = Metered { inner: visitor, left_bytes: self.left_bytes, charges: $charges };
            self.inner.$method($($argument,)* visitor)
        }
    )*};
}

type Names = &'static [&'static str];

impl<'de, T: Deserializer<'de>> Deserializer<'de> for Metered<'_, T> {
    type Error = T::Error;

    leaves! {
        deserialize_any deserialize_ignored_any deserialize_identifier deserialize_unit deserialize_bool
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128 deserialize_f32
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128 deserialize_f64
        deserialize_char deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf
    }

    branches! {
        deserialize_seq() true
        deserialize_map() true
        deserialize_option() false
        deserialize_tuple(len: usize) false
        deserialize_unit_struct(name: &'static str) false
        deserialize_newtype_struct(name: &'static str) false
        deserialize_tuple_struct(name: &'static str, len: usize) false
        deserialize_struct(name: &'static str, fields: Names) false
        deserialize_enum(name: &'static str, variants: Names) false
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

impl<'de, T: Visitor<'de>> Visitor<'de> for Metered<'_, T> {
    type Value = T::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_unit<E: Error>(self) -> Result<T::Value, E> {
        self.inner.visit_unit()
    }

    fn visit_none<E: Error>(self) -> Result<T::Value, E> {
        self.inner.visit_none()
    }

    #[inline]
    fn visit_some<D: Deserializer<'de>>(self, source: D) -> Result<T::Value, D::Error> {
        self.inner.visit_some(Metered::new(source, self.left_bytes))
    }

    #[inline]
    fn visit_newtype_struct<D: Deserializer<'de>>(self, source: D) -> Result<T::Value, D::Error> {
        self.inner.visit_newtype_struct(Metered::new(source, self.left_bytes))
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, inner: A) -> Result<T::Value, A::Error> {
        self.inner.visit_seq(Metered { inner, left_bytes: self.left_bytes, charges: self.charges })
    }

    fn visit_map<A: MapAccess<'de>>(self, inner: A) -> Result<T::Value, A::Error> {
        self.inner.visit_map(Metered { inner, left_bytes: self.left_bytes, charges: self.charges })
    }

    #[inline]
    fn visit_enum<A: EnumAccess<'de>>(self, access: A) -> Result<T::Value, A::Error> {
        self.inner.visit_enum(Metered::new(access, self.left_bytes))
    }
}

impl<'de, T: SeqAccess<'de>> SeqAccess<'de> for Metered<'_, T> {
    type Error = T::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, T::Error> {
        let element = self.inner.next_element_seed(Metered::new(seed, self.left_bytes))?;
        self.charge(element)
    }

    /// Some collections reserve all that this promises.
    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint().map(|len| len.min(crate::limits::MESSAGE_ITEMS_MAX))
    }
}

impl<'de, T: MapAccess<'de>> MapAccess<'de> for Metered<'_, T> {
    type Error = T::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, T::Error> {
        let key = self.inner.next_key_seed(Metered::new(seed, self.left_bytes))?;
        self.charge(key)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, T::Error> {
        self.inner.next_value_seed(Metered::new(seed, self.left_bytes))
    }
}

impl<'a, 'de, T: EnumAccess<'de>> EnumAccess<'de> for Metered<'a, T> {
    type Error = T::Error;
    type Variant = Metered<'a, T::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), T::Error> {
        self.inner.variant_seed(seed).map(|(name, variant)| (name, Metered::new(variant, self.left_bytes)))
    }
}

impl<'de, T: VariantAccess<'de>> VariantAccess<'de> for Metered<'_, T> {
    type Error = T::Error;

    fn unit_variant(self) -> Result<(), T::Error> {
        self.inner.unit_variant()
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, T::Error> {
        self.inner.newtype_variant_seed(Metered::new(seed, self.left_bytes))
    }

    branches! {
        tuple_variant(len: usize) false
        struct_variant(fields: Names) false
    }
}
