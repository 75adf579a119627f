//! Seeded fuzzing of all that comes from outside: bytes, shared memory, text, and well-formed nonsense
//! from a mock that has the token.
