//! The functions that the Python package calls where ctypes would cost more than the transfer.
//!
//! They take Python's own objects, so that a verb is one call. The package gets them from [`tensorwire_python_bind`],
//! which is not in the header: the two are always of one release. Unlike the C ABI, they call back into the package,
//! on the calling thread.

mod batch;
mod cpython;
mod holds;
mod params;
mod results;
mod verbs;

use std::ffi::CStr;
use std::ptr::null_mut;

use super::guard::{Failure, guard, take_last};
use super::handle::{Handle, tw_op, tw_queue, tw_view};
use super::status::tw_status;
use cpython::{METH_FASTCALL, MethodDef, Object, PyResult, Raised, Raw, name};
use params::{Objects, Package, give, handle_in, object_of};
use verbs::Call;

/// The body of a function for Python.
///
/// # Safety
/// The thread has the GIL. `package` and the `count` arguments are live objects.
unsafe fn enter(
    package: Raw,
    arguments: *const Raw,
    count: isize,
    body: fn(Package<'_>, &[Object]) -> PyResult<Object>,
) -> Raw {
    // SAFETY: the caller's contract. An `Object` is laid out as its pointer, and a borrowed one drops nothing.
    let (package, arguments) = unsafe {
        let arguments =
            if count > 0 { std::slice::from_raw_parts(arguments.cast(), count as usize) } else { &[] };
        (Object::borrowed(package), arguments)
    };
    let outcome = holds::in_call(&package, || {
        let mut outcome = None;
        guard(|| {
            outcome = Some(body(Package(&package), arguments));
            Ok(())
        });
        match outcome.unwrap_or_else(|| Err(take_last().into())) {
            Err(Raised::Library(failure)) => {
                Err(Package(&package).exception(&failure).map_or_else(|raised| raised, Raised::of))
            }
            outcome => outcome,
        }
    });
    match outcome {
        Ok(result) => return result.into_raw(),
        Err(Raised::Python(exception)) => Raised::restore(exception),
        Err(Raised::Library(_)) => {}
    }
    null_mut()
}

fn exactly<const N: usize>(arguments: &[Object]) -> PyResult<&[Object; N]> {
    Ok(arguments
        .try_into()
        .map_err(|_| Failure::invalid(format_args!("the function takes {N} arguments")))?)
}

/// The ended op in a `ctypes.c_uint64`, its keys, and `partial`.
fn result<'a>(
    package: Package<'a>,
    arguments: &[Object],
    decode: fn(&Package<'a>, &crate::Receipt, &[Object], &Object) -> PyResult<Object>,
) -> PyResult<Object> {
    let [op, keys, partial] = exactly(arguments)?;
    decode(&package, handle_in::<tw_op>(op)?.get()?.receipt()?, &keys.entries::<Objects>()?, partial)
}

/// Gives a new `View` the blocks of another. `leading` dimensions are not counted in `axis`.
fn blocks(package: Package<'_>, [view, source, ids, axis, leading]: &[Object; 5]) -> PyResult<Object> {
    let (source, leading) = (object_of::<tw_view>(source)?, u64::from(leading.is_true()?));
    let ndim = source.shape().len() as u64 - leading;
    let axis = match axis.as_u64().filter(|&axis| axis < ndim) {
        Some(axis) => axis,
        None => package.call(name!(c"axis"), &[axis, &axis.int(ndim)?])?.as_u64().unwrap_or(ndim),
    };
    give::<tw_view>(view, source.blocks(&package.ids(ids)?, (axis + leading) as usize)?).map(|()| view.none())
}

/// Frees the handle in a `ctypes.c_uint64`, and returns the status.
fn free<H: Handle + Send>(arguments: &[Object], free: extern "C" fn(H) -> tw_status) -> PyResult<Object> {
    let [word] = exactly(arguments)?;
    let handle = handle_in(word)?;
    word.int(word.without_gil(move || free(handle)) as u64)
}

macro_rules! functions {
    (verbs: $($verb:ident),*; $($name:ident: $body:expr,)*) => {
        functions! { $($verb: |package, arguments| {
            let (common, own) = arguments.split_at(arguments.len().min(3));
            Call::new(package, exactly(common)?)?.$verb(exactly(own)?)
        },)* $($name: $body,)* }
    };
    ($($name:ident: $body:expr,)*) => {
        const FUNCTIONS: &[MethodDef] = &[$({
            unsafe extern "C" fn function(package: Raw, arguments: *const Raw, count: isize) -> Raw {
                // SAFETY: that is how CPython calls a function with this flag.
                unsafe { enter(package, arguments, count, $body) }
            }
            let name = concat!(stringify!($name), "\0").as_ptr().cast();
            MethodDef { name, function, flags: METH_FASTCALL, doc: std::ptr::null() }
        }),*];
    };
}

functions! {
    verbs: publish, send, fetch, put, commit, get, pin, skip, withdraw, delete, exists, stat;
    wait: |package, arguments| {
        let [op] = exactly(arguments)?;
        // One that was inherited across `fork` has ended, and its result says why.
        handle_in::<tw_op>(op)?.get().map_or(Ok(()), |entry| package.wait(&entry.op)).map(|()| op.none())
    },
    receipt: |package, arguments| result(package, arguments, Package::receipt),
    existence: |package, arguments| result(package, arguments, Package::existence),
    free_op: |_, arguments| free(arguments, super::op::tw_op_free),
    free_view: |_, arguments| free(arguments, super::view::tw_view_free),
    blocks: |package, arguments| blocks(package, exactly(arguments)?),
    buffer_dtype: |package, arguments| {
        let [format, item_bytes] = exactly(arguments)?;
        let (format, item_bytes) = (format.as_str().unwrap_or_default(), item_bytes.as_u64().unwrap_or(0));
        let dtype = batch::dtype_of(format.as_bytes(), item_bytes as usize);
        dtype.map_or(Ok(package.0.none()), |dtype| package.0.str(&super::guard::c_string(&dtype.to_string())))
    },
    set_queue: |_, arguments| {
        let [queue] = exactly(arguments)?;
        holds::set_queue(handle_in::<tw_queue>(queue)?.get()?);
        Ok(queue.none())
    },
    // Like every function, it ends by dropping the holds that have ended.
    has_tags: |package, _| package.0.bool(holds::has_tags()),
}

/// A `dict` of the functions, which find what they need of the package as attributes of `package`.
///
/// # Safety
/// The thread has the GIL, and `package` is a live object.
#[unsafe(no_mangle)]
unsafe extern "C" fn tensorwire_python_bind(package: Raw) -> Raw {
    let bind = |package: Package<'_>, _: &[Object]| {
        let functions = package.0.dict()?;
        for definition in FUNCTIONS {
            // SAFETY: each name is a literal that ends with its NUL.
            let name = package.0.str(unsafe { CStr::from_ptr(definition.name) })?;
            functions.set_item(&name, &package.0.bind(definition)?)?;
        }
        Ok(functions)
    };
    // SAFETY: the caller's contract.
    if cpython::load() { unsafe { enter(package, std::ptr::null(), 0, bind) } } else { null_mut() }
}
