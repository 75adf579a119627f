//! The keys of one request in one allocation. Making and freeing one for each takes longer than its lookup.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub(crate) struct KeyList {
    text: String,
    /// Where each key ends in the text.
    ends: Vec<usize>,
}

#[derive(Deserialize)]
#[serde(rename = "KeyList")]
struct Unchecked {
    text: String,
    ends: Vec<usize>,
}

impl TryFrom<Unchecked> for KeyList {
    type Error = &'static str;

    fn try_from(Unchecked { text, ends }: Unchecked) -> Result<Self, Self::Error> {
        let is_sound = ends.is_sorted()
            && ends.last().copied().unwrap_or(0) == text.len()
            && ends.iter().all(|&end| text.is_char_boundary(end));
        is_sound.then_some(Self { text, ends }).ok_or("the keys do not divide their text")
    }
}

impl KeyList {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        let start = |index: usize| index.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.ends.iter().enumerate().map(move |(index, &end)| &self.text[start(index)..end])
    }
}

impl<K: AsRef<str>> FromIterator<K> for KeyList {
    fn from_iter<I: IntoIterator<Item = K>>(keys: I) -> Self {
        let mut list = Self::default();
        for key in keys {
            list.text.push_str(key.as_ref());
            list.ends.push(list.text.len());
        }
        list
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn its_keys_cross_the_wire(keys: Vec<String>) {
            let list: KeyList = postcard::from_bytes(&postcard::to_stdvec(&KeyList::from_iter(&keys)).unwrap()).unwrap();
            prop_assert_eq!(list.iter().collect::<Vec<_>>(), keys);
        }
    }

    #[test]
    fn ends_that_do_not_divide_the_text_are_refused() {
        let decode = |ends: &[usize]| {
            postcard::from_bytes::<KeyList>(&postcard::to_stdvec(&("a\u{e9}b", ends)).unwrap())
        };
        assert!(decode(&[1, 3, 4]).unwrap().iter().eq(["a", "\u{e9}", "b"]));
        for ends in [&[][..], &[3], &[5], &[2, 4], &[3, 1, 4]] {
            assert!(decode(ends).is_err(), "{ends:?}");
        }
    }
}
