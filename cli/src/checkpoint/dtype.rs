//! Translates dtypes and shapes between safetensors and tensorwire.
//!
//! A tensorwire element is whole bytes, so 4-bit and 6-bit values travel as vectors of 2 and 4
//! lanes, with the last dimension divided to match, as in torch's `float4_e2m1fn_x2`.

use safetensors::Dtype;
use tensorwire::DType;

const WHOLE_BYTES: [(Dtype, DType); 19] = [
    (Dtype::BOOL, DType::BOOL),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::C64),
    (Dtype::F8_E4M3, DType::F8_E4M3FN),
    (Dtype::F8_E4M3FNUZ, DType::F8_E4M3FNUZ),
    (Dtype::F8_E5M2, DType::F8_E5M2),
    (Dtype::F8_E5M2FNUZ, DType::F8_E5M2FNUZ),
    (Dtype::F8_E8M0, DType::F8_E8M0FNU),
];

/// The dtypes of less than a byte, with DLPack's code, bits and lanes.
const PACKED: [(Dtype, (u8, u8, u16)); 3] =
    [(Dtype::F6_E2M3, (15, 6, 4)), (Dtype::F6_E3M2, (16, 6, 4)), (Dtype::F4, (17, 4, 2))];

/// The dtype and shape of a stored tensor's key. Its size must be whole bytes.
pub fn to_wire(stored: Dtype, shape: &[usize]) -> Option<(DType, Vec<u64>)> {
    let mut shape: Vec<u64> = shape.iter().map(|&extent| extent as u64).collect();
    if let Some(&(_, dtype)) = WHOLE_BYTES.iter().find(|pair| pair.0 == stored) {
        return Some((dtype, shape));
    }
    let &(_, (code, bits, lanes)) = PACKED.iter().find(|pair| pair.0 == stored)?;
    match shape.last_mut() {
        Some(last) if last.is_multiple_of(lanes.into()) => *last /= u64::from(lanes),
        // Rows that end inside a byte have no shape in whole elements.
        _ => shape = vec![shape.iter().product::<u64>() / u64::from(lanes)],
    }
    Some((DType::new(code, bits, lanes).ok()?, shape))
}

/// None where safetensors has no such dtype.
pub fn to_stored(dtype: DType, shape: &[u64]) -> Option<(Dtype, Vec<usize>)> {
    let mut shape: Vec<usize> = shape.iter().map(|&extent| extent as usize).collect();
    if let Some(&(stored, _)) = WHOLE_BYTES.iter().find(|pair| pair.1 == dtype) {
        return Some((stored, shape));
    }
    let parts = (dtype.code(), dtype.bits(), dtype.lanes());
    let &(stored, _) = PACKED.iter().find(|pair| pair.1 == parts)?;
    let last = shape.pop().unwrap_or(1);
    shape.push(last.checked_mul(dtype.lanes().into())?);
    Some((stored, shape))
}
