//! The arithmetic of reductions. Like the vendors', it rounds after every rank, does not go in rank
//! order, and lets `min` and `max` drop a NaN.

use half::{bf16, f16};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dtype {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operator {
    Sum,
    Product,
    Max,
    Min,
}

impl Dtype {
    pub fn size_bytes(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// Combines the ranks' parts, from the last to the first.
pub fn reduce(dtype: Dtype, operator: Operator, mut parts: Vec<Vec<u8>>) -> Vec<u8> {
    let mut total = parts.pop().expect("a communicator has a rank");
    macro_rules! fold {
        ($type:ty, $add:path, $multiply:path) => {
            for part in parts.iter().rev() {
                for (total, part) in total.as_chunks_mut().0.iter_mut().zip(part.as_chunks().0) {
                    let (a, b) = (<$type>::from_ne_bytes(*total), <$type>::from_ne_bytes(*part));
                    let result = match operator {
                        Operator::Sum => $add(a, b),
                        Operator::Product => $multiply(a, b),
                        Operator::Max => a.max(b),
                        Operator::Min => a.min(b),
                    };
                    *total = result.to_ne_bytes();
                }
            }
        };
        (integer $type:ident) => {
            fold!($type, $type::wrapping_add, $type::wrapping_mul)
        };
        (float $type:ty) => {
            fold!($type, std::ops::Add::add, std::ops::Mul::mul)
        };
    }
    match dtype {
        Dtype::I8 => fold!(integer i8),
        Dtype::U8 => fold!(integer u8),
        Dtype::I16 => fold!(integer i16),
        Dtype::U16 => fold!(integer u16),
        Dtype::I32 => fold!(integer i32),
        Dtype::U32 => fold!(integer u32),
        Dtype::I64 => fold!(integer i64),
        Dtype::U64 => fold!(integer u64),
        Dtype::F16 => fold!(float f16),
        Dtype::Bf16 => fold!(float bf16),
        Dtype::F32 => fold!(float f32),
        Dtype::F64 => fold!(float f64),
    }
    total
}
