//! The kernels that combine the ranks' elements.
//!
//! Parts are combined in the order given, a block at a time, in loops that the compiler vectorises.
//! `float16` and `bfloat16` are combined as `float32` and rounded once.

use std::num::Wrapping;
use std::ops::{Add, Mul};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::error::{Result, error};
use crate::layout::DType;
use crate::memory::copy::racy;
use crate::wire::group::ReduceOp;

const BLOCK_ELEMENTS: usize = 1024;

/// Combines `len_bytes` at each of the addresses `parts`, and writes them at `target`.
///
/// # Safety
/// All are aligned for the dtype, the parts are readable, and the target is writable. The target and the
/// part at `own` may be a view's memory, which other threads can reach. Nothing writes the other parts
/// meanwhile. The target may be the part at `own`, and otherwise overlaps none.
pub(super) type ReduceKernel =
    unsafe fn(op: ReduceOp, parts: &[u64], own: usize, target: u64, len_bytes: u64);

pub(super) fn kernel(dtype: DType) -> Result<ReduceKernel> {
    const REDUCIBLE: &str = "an integer type, float16, bfloat16, float32 or float64";
    Ok(match dtype {
        DType::I8 => reduce::<Wrapping<i8>>,
        DType::I16 => reduce::<Wrapping<i16>>,
        DType::I32 => reduce::<Wrapping<i32>>,
        DType::I64 => reduce::<Wrapping<i64>>,
        DType::U8 => reduce::<Wrapping<u8>>,
        DType::U16 => reduce::<Wrapping<u16>>,
        DType::U32 => reduce::<Wrapping<u32>>,
        DType::U64 => reduce::<Wrapping<u64>>,
        DType::F16 => reduce::<f16>,
        DType::BF16 => reduce::<bf16>,
        DType::F32 => reduce::<f32>,
        DType::F64 => reduce::<f64>,
        _ => return Err(error!(InvalidArgument, "{dtype} cannot be reduced; use {REDUCIBLE}")),
    })
}

/// A caller's thread may flush subnormal numbers to zero, and the bits must not depend on who reduces.
pub(super) fn with_default_rounding(work: impl FnOnce()) {
    /// Larger than any `fenv_t`.
    type Environment = [u64; 8];
    const DEFAULT: *const Environment = std::ptr::without_provenance(usize::MAX);
    unsafe extern "C" {
        fn fegetenv(saved: *mut Environment) -> libc::c_int;
        fn fesetenv(saved: *const Environment) -> libc::c_int;
    }
    let mut saved = Environment::default();
    // SAFETY: the buffer holds an environment, and `DEFAULT` is `FE_DFL_ENV`, which compiled code assumes.
    unsafe { (fegetenv(&mut saved), fesetenv(DEFAULT)) };
    work();
    // SAFETY: it was saved above.
    unsafe { fesetenv(&saved) };
}

/// What elements are combined as.
trait Number: Copy + Default + PartialOrd + Add<Output = Self> + Mul<Output = Self> {}

impl Number for f32 {}
impl Number for f64 {}
impl<T: Copy + Default + Ord> Number for Wrapping<T> where Self: Add<Output = Self> + Mul<Output = Self> {}

trait Element: Copy + Default {
    type Wide: Number;

    fn widen<'a>(elements: &'a [Self], buffer: &'a mut [Self::Wide]) -> &'a [Self::Wide];
    fn narrow<'a>(wide: &'a [Self::Wide], buffer: &'a mut [Self]) -> &'a [Self];
}

impl<T: Number> Element for T {
    type Wide = Self;

    fn widen<'a>(elements: &'a [Self], _: &'a mut [Self]) -> &'a [Self] {
        elements
    }

    fn narrow<'a>(wide: &'a [Self], _: &'a mut [Self]) -> &'a [Self] {
        wide
    }
}

macro_rules! halves {
    ($($half:ty)*) => {$(
        impl Element for $half {
            type Wide = f32;

            fn widen<'a>(elements: &'a [Self], buffer: &'a mut [f32]) -> &'a [f32] {
                elements.convert_to_f32_slice(buffer);
                buffer
            }

            fn narrow<'a>(wide: &'a [f32], buffer: &'a mut [Self]) -> &'a [Self] {
                buffer.convert_from_f32_slice(wide);
                buffer
            }
        }
    )*};
}

halves!(f16 bf16);

/// Sets `totals` to `first` combined with `more`. Without `first`, they stand for it themselves.
fn combine<T: Number>(op: ReduceOp, totals: &mut [T], first: Option<&[T]>, more: &[T]) {
    fn each<T: Copy>(totals: &mut [T], first: Option<&[T]>, more: &[T], combined: impl Fn(T, T) -> T) {
        let pairs = totals.iter_mut().zip(more);
        match first {
            Some(first) => {
                pairs.zip(first).for_each(|((total, &next), &first)| *total = combined(first, next))
            }
            None => pairs.for_each(|(total, &next)| *total = combined(*total, next)),
        }
    }
    let is_nan = |number: T| number.partial_cmp(&number).is_none();
    match op {
        ReduceOp::Sum => each(totals, first, more, T::add),
        ReduceOp::Product => each(totals, first, more, T::mul),
        ReduceOp::Min => each(totals, first, more, |a, b| if (a <= b) | is_nan(a) { a } else { b }),
        ReduceOp::Max => each(totals, first, more, |a, b| if (a >= b) | is_nan(a) { a } else { b }),
    }
}

/// # Safety
/// As for [`ReduceKernel`].
unsafe fn reduce<T: Element>(op: ReduceOp, parts: &[u64], own: usize, target: u64, len_bytes: u64) {
    let [totals, first, buffer] = &mut [[T::Wide::default(); BLOCK_ELEMENTS]; 3];
    let copied = &mut [T::default(); BLOCK_ELEMENTS];
    let count = len_bytes as usize / size_of::<T>();
    for start in (0..count).step_by(BLOCK_ELEMENTS) {
        let len = BLOCK_ELEMENTS.min(count - start);
        let (totals, buffer, copied) = (&mut totals[..len], &mut buffer[..len], &mut copied[..len]);
        let address = |index: usize| (parts[index] as *const T).wrapping_add(start);
        // SAFETY: the caller's contract; any bits are a `T`.
        unsafe { racy::bytes(address(own).cast(), copied.as_mut_ptr().cast(), size_of_val(copied)) };
        let block = |index| match index == own {
            true => &*copied,
            // SAFETY: likewise. Only the part at `own` may be a view's memory, so no slice points into that.
            false => unsafe { std::slice::from_raw_parts(address(index), len) },
        };
        let mut first = Some(T::widen(block(0), &mut first[..len]));
        for index in 1..parts.len() {
            combine(op, totals, first.take(), T::widen(block(index), buffer));
        }
        if let Some(only) = first {
            totals.copy_from_slice(only);
        }
        let block = T::narrow(totals, copied);
        let to = (target as *mut T).wrapping_add(start);
        // SAFETY: the caller's contract.
        unsafe { racy::bytes(block.as_ptr().cast(), to.cast(), size_of_val(block)) };
    }
}
