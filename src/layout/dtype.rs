//! Element types, numbered as in DLPack and named as in PyTorch.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure, error};

/// The type of an element. tensorwire compares dtypes and never converts them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "(u8, u8, u16)")]
pub struct DType(u8, u8, u16);

macro_rules! named_dtypes {
    ($($constant:ident $name:literal ($code:literal, $bits:literal, $lanes:literal),)*) => {
        impl DType {
            $(#[doc = concat!("`", $name, "`.")]
            pub const $constant: Self = Self($code, $bits, $lanes);)*
        }

        const NAMES: &[(DType, &str)] = &[$((DType::$constant, $name)),*];
    };
}

named_dtypes! {
    BOOL "bool" (6, 8, 1),
    I8 "int8" (0, 8, 1),
    I16 "int16" (0, 16, 1),
    I32 "int32" (0, 32, 1),
    I64 "int64" (0, 64, 1),
    U8 "uint8" (1, 8, 1),
    U16 "uint16" (1, 16, 1),
    U32 "uint32" (1, 32, 1),
    U64 "uint64" (1, 64, 1),
    F16 "float16" (2, 16, 1),
    BF16 "bfloat16" (4, 16, 1),
    F32 "float32" (2, 32, 1),
    F64 "float64" (2, 64, 1),
    C32 "complex32" (5, 32, 1),
    C64 "complex64" (5, 64, 1),
    C128 "complex128" (5, 128, 1),
    F8_E4M3FN "float8_e4m3fn" (10, 8, 1),
    F8_E4M3FNUZ "float8_e4m3fnuz" (11, 8, 1),
    F8_E5M2 "float8_e5m2" (12, 8, 1),
    F8_E5M2FNUZ "float8_e5m2fnuz" (13, 8, 1),
    F8_E8M0FNU "float8_e8m0fnu" (14, 8, 1),
    F4_E2M1FN_X2 "float4_e2m1fn_x2" (17, 4, 2),
}

impl DType {
    /// Any DLPack type whose elements are whole bytes.
    pub fn new(code: u8, bits: u8, lanes: u16) -> Result<Self> {
        let element_bits = u32::from(bits) * u32::from(lanes);
        ensure!(
            element_bits > 0 && element_bits.is_multiple_of(8),
            InvalidArgument,
            "a dtype of {bits} bits and {lanes} lanes is not a whole number of bytes"
        );
        Ok(Self(code, bits, lanes))
    }

    /// DLPack's type code.
    pub fn code(self) -> u8 {
        self.0
    }

    /// Bits in one lane.
    pub fn bits(self) -> u8 {
        self.1
    }

    /// Lanes in one element.
    pub fn lanes(self) -> u16 {
        self.2
    }

    /// Bytes in one element.
    pub fn size_bytes(self) -> u64 {
        u64::from(self.bits()) * u64::from(self.lanes()) / 8
    }
}

impl TryFrom<(u8, u8, u16)> for DType {
    type Error = Error;

    fn try_from((code, bits, lanes): (u8, u8, u16)) -> Result<Self> {
        Self::new(code, bits, lanes)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.iter().find(|(dtype, _)| dtype == self) {
            Some((_, name)) => f.pad(name),
            None => f.pad(&format!("dlpack({}, {}, {})", self.0, self.1, self.2)),
        }
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = NAMES.iter().find(|(_, known)| *known == name);
        found.map(|(dtype, _)| *dtype).ok_or_else(|| {
            let known: Vec<_> = NAMES.iter().map(|(_, name)| *name).collect();
            error!(InvalidArgument, "unknown dtype {name:?}; the names are {}", known.join(", "))
        })
    }
}
