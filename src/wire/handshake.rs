//! Both ends state their protocol version, then prove that they know the token.
//!
//! Each sends a hello: `TWIR`, a little-endian `u16` version and a random nonce. That layout never
//! changes, so any two releases can name each other's version. The dialler then sends its proof, a
//! keyed hash of both hellos and its role. The acceptor answers with its own, or with zeros to refuse.

use std::fmt;

use crate::error::{Result, ensure};

/// The version of every message and shared-memory layout. Both ends must have the same.
pub const PROTOCOL_VERSION: u16 = 6;

const MAGIC: &[u8; 4] = b"TWIR";
pub(crate) const NONCE_BYTES: usize = 32;
pub(crate) const HELLO_BYTES: usize = MAGIC.len() + 2 + NONCE_BYTES;
pub(crate) const REFUSAL: Proof = [0; 32];

pub(crate) type Hello = [u8; HELLO_BYTES];
pub(crate) type Proof = [u8; 32];

/// Which end of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Dialler,
    Acceptor,
}

/// The key that a token stands for.
#[derive(Clone)]
pub(crate) struct Secret([u8; 32]);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl Secret {
    pub fn new(token: &str) -> Self {
        Self(blake3::derive_key("tensorwire handshake 1", token.as_bytes()))
    }

    fn hash(&self, prover: Role, hellos: &[Hello; 2]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.0).update(&[prover as u8]).update(hellos.as_flattened()).finalize()
    }

    /// `hellos` are the dialler's, then the acceptor's.
    pub fn prove(&self, prover: Role, hellos: &[Hello; 2]) -> Proof {
        self.hash(prover, hellos).into()
    }

    pub fn verify(&self, prover: Role, hellos: &[Hello; 2], proof: Proof) -> Result<()> {
        ensure!(
            self.hash(prover, hellos) == blake3::Hash::from(proof),
            Unauthorized,
            "the two ends have different tokens; give both the same TENSORWIRE_TOKEN or TENSORWIRE_TOKEN_FILE"
        );
        Ok(())
    }
}

pub(crate) fn hello(nonce: [u8; NONCE_BYTES]) -> Hello {
    let bytes = [&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes(), &nonce].concat();
    bytes.try_into().expect("the parts add up")
}

pub(crate) fn check_hello(hello: &Hello) -> Result<()> {
    ensure!(hello.starts_with(MAGIC), Io, "the other end does not speak the tensorwire protocol");
    let version = u16::from_le_bytes([hello[4], hello[5]]);
    ensure!(
        version == PROTOCOL_VERSION,
        Unsupported,
        "the other end speaks protocol version {version}, and this one version {PROTOCOL_VERSION}; upgrade the older"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_token_one_role_and_one_connection() {
        let (secret, hellos) = (Secret::new("a"), [hello([1; 32]), hello([2; 32])]);
        let proof = secret.prove(Role::Dialler, &hellos);
        assert!(secret.verify(Role::Dialler, &hellos, proof).is_ok());
        assert!(Secret::new("b").verify(Role::Dialler, &hellos, proof).is_err());
        assert!(secret.verify(Role::Acceptor, &hellos, proof).is_err());
        assert!(secret.verify(Role::Dialler, &[hellos[0], hello([3; 32])], proof).is_err());
        assert!(secret.verify(Role::Acceptor, &hellos, REFUSAL).is_err());
    }
}
