//! A frame is a little-endian `u32` length and that many bytes of postcard.

use std::cell::Cell;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::budget::Metered;
use crate::error::{Result, ensure, error};
use crate::limits::FRAME_BYTES_MAX;

const HEADER_BYTES: usize = 4;
/// The elements of all the lists in one message, once decoded.
const DECODED_BYTES_MAX: usize = 4 * FRAME_BYTES_MAX;

/// Appends one frame; on failure, nothing.
pub(crate) fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) -> Result<()> {
    let start = buffer.len();
    buffer.extend([0; HEADER_BYTES]);
    let encoded = postcard::to_io(message, &mut *buffer).is_ok();
    let len = buffer.len() - start - HEADER_BYTES;
    if !encoded || len > FRAME_BYTES_MAX {
        buffer.truncate(start);
        return Err(error!(LimitExceeded, "a message of {len} bytes is over the limit of {FRAME_BYTES_MAX}"));
    }
    buffer[start..][..HEADER_BYTES].copy_from_slice(&(len as u32).to_le_bytes());
    Ok(())
}

/// The first message and the bytes that it took, or `None` while it is incomplete.
pub(crate) fn decode<T: DeserializeOwned>(buffer: &[u8]) -> Result<Option<(T, usize)>> {
    let Some((header, rest)) = buffer.split_first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    let len = u32::from_le_bytes(*header) as usize;
    let fits = len <= FRAME_BYTES_MAX;
    ensure!(fits, Io, "received a frame of {len} bytes, over the limit of {FRAME_BYTES_MAX}");
    let Some(body) = rest.get(..len) else { return Ok(None) };
    let mut source = postcard::Deserializer::from_bytes(body);
    let left_bytes = Cell::new(Some(DECODED_BYTES_MAX));
    let decoded = T::deserialize(Metered::new(&mut source, &left_bytes));
    let message = decoded.map_err(|cause| match left_bytes.get() {
        Some(_) => error!(Io, "received a malformed message: {cause}"),
        None => {
            error!(Io, "received a message that unpacks to more than the limit of {DECODED_BYTES_MAX} bytes")
        }
    })?;
    Ok(Some((message, HEADER_BYTES + len)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_decoded_only_once_it_is_whole() {
        let mut buffer = Vec::new();
        encode(&("key", 7u64), &mut buffer).unwrap();
        for len in 0..buffer.len() {
            assert_eq!(decode::<(String, u64)>(&buffer[..len]).unwrap(), None);
        }
        assert_eq!(decode(&buffer).unwrap(), Some((("key".to_string(), 7u64), buffer.len())));
    }

    #[test]
    fn a_huge_length_is_refused_before_its_body_comes() {
        assert!(decode::<u8>(&u32::MAX.to_le_bytes()).unwrap_err().message().contains("limit"));
    }

    #[test]
    fn a_short_frame_that_stands_for_gigabytes_is_refused() {
        type Wide = Option<[[u64; 32]; 32]>;
        let decoded = |count: usize| {
            let mut buffer = Vec::new();
            encode(&Some((7u8, vec![None::<u8>; count])), &mut buffer).unwrap();
            decode::<Option<(u8, Vec<Wide>)>>(&buffer).map(|frame| frame.unwrap().0.unwrap().1.len())
        };
        assert_eq!(decoded(100), Ok(100));
        assert!(decoded(1 << 20).unwrap_err().message().contains("limit"));
    }

    #[test]
    fn an_oversized_message_leaves_the_buffer_as_it_was() {
        let mut buffer = vec![1, 2];
        assert!(encode(&"x".repeat(FRAME_BYTES_MAX), &mut buffer).is_err());
        assert_eq!(buffer, [1, 2]);
    }
}
