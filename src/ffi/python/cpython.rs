//! The few functions of CPython's stable ABI that the verbs need, found in the running interpreter.
//!
//! Nothing is linked, so the one library serves C programs and every Python. An [`Object`] exists only on a thread that
//! holds the GIL, which is the safety condition of every call here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null_mut};
use std::sync::OnceLock;

use crate::Error;
use crate::ffi::guard::Failure;

pub(super) type Raw = *mut c_void;

/// CPython ends a daemon thread that takes the GIL during its shutdown, by unwinding it. No frame of ours may be
/// unwound without the GIL, so such a thread sleeps here until the process ends.
struct Trap;

impl Drop for Trap {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

macro_rules! api {
    ($($data:ident),*; $($function:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($data: usize,)*
            $($function: unsafe extern "C-unwind" fn($($kind),*) -> $result,)*
        }

        impl Api {
            fn find() -> Option<Self> {
                // SAFETY: the name ends with its NUL.
                let find = |name: &str| NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast()) });
                Some(Self {
                    $($data: find(concat!(stringify!($data), "\0"))?.as_ptr().expose_provenance(),)*
                    // SAFETY: the stable ABI fixes the function's signature.
                    $($function: unsafe {
                        let address = find(concat!(stringify!($function), "\0"))?;
                        std::mem::transmute::<NonNull<c_void>, unsafe extern "C-unwind" fn($($kind),*) -> $result>(address)
                    },)*
                })
            }
        }

        $(
            #[allow(non_snake_case)]
            #[inline]
            unsafe fn $function($($argument: $kind),*) -> $result {
                let (function, trap) = (api().$function, Trap);
                // SAFETY: the caller keeps CPython's rules for this function.
                let result = unsafe { function($($argument),*) };
                std::mem::forget(trap);
                result
            }
        )*
    };
}

api! {
    _Py_NoneStruct, PyBytes_Type, PyDict_Type, PyFloat_Type, PyList_Type, PyLong_Type, PyMemoryView_Type, PyTuple_Type;
    Py_IncRef(object: Raw) -> ();
    Py_DecRef(object: Raw) -> ();
    PyBool_FromLong(value: libc::c_long) -> Raw;
    PyBuffer_Release(buffer: *mut RawBuffer) -> ();
    PyBytes_FromStringAndSize(first: *const c_char, len: isize) -> Raw;
    PyCapsule_GetPointer(capsule: Raw, name: *const c_char) -> *mut c_void;
    PyCFunction_NewEx(definition: *const MethodDef, bound: Raw, module: Raw) -> Raw;
    PyDict_New() -> Raw;
    PyDict_Next(dict: Raw, position: *mut isize, key: *mut Raw, value: *mut Raw) -> c_int;
    PyErr_CheckSignals() -> c_int;
    PyErr_Fetch(kind: *mut Raw, value: *mut Raw, traceback: *mut Raw) -> ();
    PyErr_Occurred() -> Raw;
    PyErr_Restore(kind: Raw, value: Raw, traceback: Raw) -> ();
    PyErr_SetObject(kind: Raw, value: Raw) -> ();
    PyEval_RestoreThread(thread: *mut c_void) -> ();
    PyEval_SaveThread() -> *mut c_void;
    PyFloat_AsDouble(object: Raw) -> f64;
    PyList_New(len: isize) -> Raw;
    PyList_SetItem(list: Raw, index: isize, item: Raw) -> c_int;
    PyLong_AsUnsignedLongLong(object: Raw) -> u64;
    PyLong_FromUnsignedLongLong(value: u64) -> Raw;
    PyMemoryView_FromObject(object: Raw) -> Raw;
    PyObject_CallObject(callable: Raw, arguments: Raw) -> Raw;
    PyObject_GenericSetAttr(object: Raw, name: Raw, value: Raw) -> c_int;
    PyObject_GetAttr(object: Raw, name: Raw) -> Raw;
    PyObject_GetBuffer(object: Raw, buffer: *mut RawBuffer, flags: c_int) -> c_int;
    PyObject_GetItem(object: Raw, key: Raw) -> Raw;
    PyObject_IsTrue(object: Raw) -> c_int;
    PyObject_SetItem(object: Raw, key: Raw, value: Raw) -> c_int;
    PyObject_Type(object: Raw) -> Raw;
    PySequence_GetItem(sequence: Raw, index: isize) -> Raw;
    PySequence_Size(sequence: Raw) -> isize;
    PyTuple_New(len: isize) -> Raw;
    PyTuple_SetItem(tuple: Raw, index: isize, item: Raw) -> c_int;
    PyType_GenericAlloc(kind: Raw, items: isize) -> Raw;
    PyUnicode_AsUTF8AndSize(text: Raw, len: *mut isize) -> *const c_char;
    PyUnicode_InternFromString(text: *const c_char) -> Raw;
}

static API: OnceLock<Api> = OnceLock::new();

fn api() -> &'static Api {
    API.get().expect("`load` precedes every object")
}

/// False in a process without CPython.
pub(super) fn load() -> bool {
    Api::find().map(|api| API.get_or_init(|| api)).is_some()
}

/// Why a call from Python fails.
pub(super) enum Raised {
    /// An exception's class, value and traceback.
    Python([Option<Object>; 3]),
    Library(Failure),
}

pub(super) type PyResult<T> = Result<T, Raised>;

impl Raised {
    /// Takes the exception that a call has just set.
    fn fetch() -> Self {
        let [mut kind, mut value, mut traceback] = [null_mut(); 3];
        // SAFETY: the thread has the GIL, and becomes the owner of all three.
        unsafe { PyErr_Fetch(&mut kind, &mut value, &mut traceback) };
        Self::Python([kind, value, traceback].map(|raw| NonNull::new(raw).map(Object)))
    }

    pub fn of(exception: Object) -> Self {
        Self::Python([Some(exception.kind()), Some(exception), None])
    }

    pub fn restore(parts: [Option<Object>; 3]) {
        if let [Some(kind), Some(value), None] = &parts {
            // SAFETY: the thread has the GIL. Unlike restoring, this chains the exception that is being handled.
            return unsafe { PyErr_SetObject(kind.raw(), value.raw()) };
        }
        let [kind, value, traceback] = parts.map(|part| part.map_or(null_mut(), Object::into_raw));
        // SAFETY: the thread has the GIL, and gives up all three.
        unsafe { PyErr_Restore(kind, value, traceback) };
    }
}

impl From<Failure> for Raised {
    fn from(failure: Failure) -> Self {
        Self::Library(failure)
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        Self::Library(error.into())
    }
}

fn checked(status: c_int) -> PyResult<c_int> {
    if status < 0 { Err(Raised::fetch()) } else { Ok(status) }
}

/// A string that is made once: the name of an attribute, say.
pub(super) struct Name(&'static CStr, OnceLock<usize>);

impl Name {
    pub const fn new(text: &'static CStr) -> Self {
        Self(text, OnceLock::new())
    }

    fn raw(&self) -> Raw {
        // SAFETY: only an `Object` asks, so the thread has the GIL. The reference is never given up.
        let intern = || unsafe { PyUnicode_InternFromString(self.0.as_ptr()) }.expose_provenance();
        std::ptr::with_exposed_provenance_mut(*self.1.get_or_init(intern))
    }
}

macro_rules! name {
    ($text:literal) => {{
        static NAME: $crate::ffi::python::cpython::Name = $crate::ffi::python::cpython::Name::new($text);
        &NAME
    }};
}
pub(super) use name;

/// The built-in classes that are read without running any Python code. A subclass is none of them.
#[derive(Clone, Copy)]
pub(super) enum Builtin {
    Bytes,
    Dict,
    Float,
    Int,
    List,
    MemoryView,
    Tuple,
}

/// CPython's `PyMethodDef`, for a function that takes positional arguments.
#[repr(C)]
pub(super) struct MethodDef {
    pub name: *const c_char,
    pub function: unsafe extern "C" fn(Raw, *const Raw, isize) -> Raw,
    pub flags: c_int,
    pub doc: *const c_char,
}

pub(super) const METH_FASTCALL: c_int = 0x80;

/// A reference. Its constructors are methods of one that exists, which is the proof of the GIL.
#[repr(transparent)]
pub(super) struct Object(NonNull<c_void>);

impl Clone for Object {
    fn clone(&self) -> Self {
        // SAFETY: it is alive.
        unsafe { Self::borrowed(self.raw()) }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: it owns this reference.
        unsafe { Py_DecRef(self.raw()) };
    }
}

// The `unsafe` blocks below pass live objects on a thread that has the GIL, and keep to each function's rule on who
// owns a reference.
impl Object {
    /// # Safety
    /// The thread has the GIL, and the object is alive.
    pub unsafe fn borrowed(raw: Raw) -> Self {
        // SAFETY: the caller's contract.
        unsafe {
            Py_IncRef(raw);
            Self(NonNull::new_unchecked(raw))
        }
    }

    /// Takes over what a call has returned.
    fn returned(raw: Raw) -> PyResult<Self> {
        NonNull::new(raw).map(Self).ok_or_else(Raised::fetch)
    }

    fn raw(&self) -> Raw {
        self.0.as_ptr()
    }

    pub fn into_raw(self) -> Raw {
        ManuallyDrop::new(self).raw()
    }

    /// Python's `is`.
    pub fn is(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    pub fn is_none(&self) -> bool {
        self.raw().addr() == api()._Py_NoneStruct
    }

    pub fn kind(&self) -> Self {
        // SAFETY: see above. It cannot fail for a live object.
        Self(unsafe { NonNull::new_unchecked(PyObject_Type(self.raw())) })
    }

    pub fn is_exactly(&self, builtin: Builtin) -> bool {
        let api = api();
        let wanted = match builtin {
            Builtin::Bytes => api.PyBytes_Type,
            Builtin::Dict => api.PyDict_Type,
            Builtin::Float => api.PyFloat_Type,
            Builtin::Int => api.PyLong_Type,
            Builtin::List => api.PyList_Type,
            Builtin::MemoryView => api.PyMemoryView_Type,
            Builtin::Tuple => api.PyTuple_Type,
        };
        self.kind().raw().addr() == wanted
    }

    pub fn is_true(&self) -> PyResult<bool> {
        // SAFETY: see above.
        checked(unsafe { PyObject_IsTrue(self.raw()) }).map(|truth| truth > 0)
    }

    /// The value of an `int`, unless it is out of range or this is none.
    pub fn as_u64(&self) -> Option<u64> {
        // SAFETY: see above.
        unsafe {
            let value = self.is_exactly(Builtin::Int).then(|| PyLong_AsUnsignedLongLong(self.raw()))?;
            (value != u64::MAX || PyErr_Occurred().is_null()).then_some(value).ok_or_else(Raised::fetch).ok()
        }
    }

    pub fn as_f64(&self) -> Option<f64> {
        // SAFETY: see above. It cannot fail for a float.
        self.is_exactly(Builtin::Float).then(|| unsafe { PyFloat_AsDouble(self.raw()) })
    }

    /// The text of a `str` or a subclass, unless it has a lone surrogate.
    pub fn as_str(&self) -> Option<&str> {
        let mut len = 0;
        // SAFETY: see above. The object keeps this UTF-8 for as long as it lives.
        unsafe {
            let first = NonNull::new(PyUnicode_AsUTF8AndSize(self.raw(), &mut len).cast_mut())
                .ok_or_else(Raised::fetch)
                .ok()?;
            Some(str::from_utf8_unchecked(std::slice::from_raw_parts(first.as_ptr().cast(), len as usize)))
        }
    }

    pub fn get(&self, name: &Name) -> PyResult<Self> {
        // SAFETY: see above.
        Self::returned(unsafe { PyObject_GetAttr(self.raw(), name.raw()) })
    }

    /// As `object.__setattr__`, which also fills a frozen dataclass.
    pub fn set(&self, name: &Name, value: &Self) -> PyResult<()> {
        // SAFETY: see above.
        checked(unsafe { PyObject_GenericSetAttr(self.raw(), name.raw(), value.raw()) }).map(drop)
    }

    pub fn item(&self, key: &Self) -> PyResult<Self> {
        // SAFETY: see above.
        Self::returned(unsafe { PyObject_GetItem(self.raw(), key.raw()) })
    }

    pub fn set_item(&self, key: &Self, value: &Self) -> PyResult<()> {
        // SAFETY: see above.
        checked(unsafe { PyObject_SetItem(self.raw(), key.raw(), value.raw()) }).map(drop)
    }

    pub fn at(&self, index: usize) -> PyResult<Self> {
        // SAFETY: see above.
        Self::returned(unsafe { PySequence_GetItem(self.raw(), index as isize) })
    }

    /// The entries of a sequence.
    pub fn entries<C: FromIterator<Self>>(&self) -> PyResult<C> {
        // SAFETY: see above.
        let len = usize::try_from(unsafe { PySequence_Size(self.raw()) }).map_err(|_| Raised::fetch())?;
        (0..len).map(|index| self.at(index)).collect()
    }

    /// The keys and values of a `dict`; none of anything else.
    pub fn pairs(&self) -> impl Iterator<Item = (Self, Self)> {
        let (mut position, mut key, mut value) = (0, null_mut(), null_mut());
        // SAFETY: see above.
        std::iter::from_fn(move || unsafe {
            let has_next = PyDict_Next(self.raw(), &mut position, &mut key, &mut value) != 0;
            has_next.then(|| (Self::borrowed(key), Self::borrowed(value)))
        })
    }

    pub fn call(&self, arguments: &[&Self]) -> PyResult<Self> {
        let arguments = self.tuple(arguments.iter().copied().cloned())?;
        // SAFETY: see above.
        Self::returned(unsafe { PyObject_CallObject(self.raw(), arguments.raw()) })
    }

    /// An instance of this class, on which no constructor has run.
    ///
    /// # Safety
    /// It is a class that was written in Python, on no built-in one but `object`.
    pub unsafe fn allocate(&self) -> PyResult<Self> {
        // SAFETY: see above, and the caller's contract.
        Self::returned(unsafe { PyType_GenericAlloc(self.raw(), 0) })
    }

    /// A function that is given this object and its own arguments.
    pub fn bind(&self, definition: &'static MethodDef) -> PyResult<Self> {
        // SAFETY: see above.
        Self::returned(unsafe { PyCFunction_NewEx(definition, self.raw(), null_mut()) })
    }

    pub fn capsule_pointer(&self, name: &CStr) -> PyResult<NonNull<c_void>> {
        // SAFETY: see above.
        NonNull::new(unsafe { PyCapsule_GetPointer(self.raw(), name.as_ptr()) }).ok_or_else(Raised::fetch)
    }

    /// Its memory, with strides and a format.
    pub fn buffer(&self) -> PyResult<Buffer> {
        const RECORDS_READ_ONLY: c_int = 0x1c;
        // SAFETY: all zeros is a buffer without an object, whose release does nothing.
        let empty = unsafe { std::mem::zeroed() };
        // A box of nothing but zeros would come from `calloc`, which is slower.
        let mut buffer = Buffer(Box::new(RawBuffer { item_bytes: 1, ..empty }));
        // A memoryview that has an export cannot be released, so a twin stands in for the caller's.
        // SAFETY: see above.
        let twin = || Self::returned(unsafe { PyMemoryView_FromObject(self.raw()) });
        let twin = self.is_exactly(Builtin::MemoryView).then(twin).transpose()?;
        let exporter = twin.as_ref().unwrap_or(self).raw();
        // SAFETY: see above.
        checked(unsafe { PyObject_GetBuffer(exporter, &mut *buffer.0, RECORDS_READ_ONLY) }).map(|_| buffer)
    }

    pub fn none(&self) -> Self {
        // SAFETY: see above.
        unsafe { Self::borrowed(std::ptr::with_exposed_provenance_mut(api()._Py_NoneStruct)) }
    }

    pub fn bool(&self, value: bool) -> PyResult<Self> {
        // SAFETY: see above.
        Self::returned(unsafe { PyBool_FromLong(value.into()) })
    }

    pub fn int(&self, value: u64) -> PyResult<Self> {
        // SAFETY: see above.
        Self::returned(unsafe { PyLong_FromUnsignedLongLong(value) })
    }

    pub fn str(&self, text: &CStr) -> PyResult<Self> {
        // SAFETY: see above.
        Self::returned(unsafe { PyUnicode_InternFromString(text.as_ptr()) })
    }

    pub fn bytes(&self, bytes: &[u8]) -> PyResult<Self> {
        // SAFETY: see above.
        Self::returned(unsafe { PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as isize) })
    }

    pub fn dict(&self) -> PyResult<Self> {
        // SAFETY: see above.
        Self::returned(unsafe { PyDict_New() })
    }

    pub fn tuple(&self, items: impl ExactSizeIterator<Item = Self>) -> PyResult<Self> {
        // SAFETY: see above. Each place is filled before any Python code sees it.
        unsafe {
            let tuple = Self::returned(PyTuple_New(items.len() as isize))?;
            (0..)
                .zip(items)
                .for_each(|(index, item)| _ = PyTuple_SetItem(tuple.raw(), index, item.into_raw()));
            Ok(tuple)
        }
    }

    pub fn list(&self, items: impl ExactSizeIterator<Item = Self>) -> PyResult<Self> {
        // SAFETY: as for a tuple.
        unsafe {
            let list = Self::returned(PyList_New(items.len() as isize))?;
            (0..).zip(items).for_each(|(index, item)| _ = PyList_SetItem(list.raw(), index, item.into_raw()));
            Ok(list)
        }
    }

    /// Runs the handlers of the signals that have come, and raises what they raise.
    pub fn check_signals(&self) -> PyResult<()> {
        // SAFETY: see above.
        checked(unsafe { PyErr_CheckSignals() }).map(drop)
    }

    /// Lets other threads run meanwhile. The bounds keep objects out of `work`.
    pub fn without_gil<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        struct Saved(*mut c_void);
        impl Drop for Saved {
            fn drop(&mut self) {
                // SAFETY: it is this thread's state, saved below.
                unsafe { PyEval_RestoreThread(self.0) };
            }
        }
        // SAFETY: see above.
        let _saved = Saved(unsafe { PyEval_SaveThread() });
        work()
    }
}

/// CPython's `Py_buffer`.
#[repr(C)]
pub(super) struct RawBuffer {
    pub data: *mut u8,
    object: Raw,
    len_bytes: isize,
    pub item_bytes: isize,
    pub is_read_only: c_int,
    ndim: c_int,
    format: *const c_char,
    shape: *const u64,
    strides_bytes: *const i64,
    private: [*mut c_void; 2],
}

/// An object's memory, which its exporter can neither resize nor free while this lives.
pub(super) struct Buffer(pub Box<RawBuffer>);

impl Buffer {
    /// As the `struct` module spells it.
    pub fn format(&self) -> &[u8] {
        // SAFETY: the exporter keeps it until the release.
        if self.0.format.is_null() { b"B" } else { unsafe { CStr::from_ptr(self.0.format) }.to_bytes() }
    }

    fn per_dimension<T>(&self, first: *const T) -> Option<&[T]> {
        // SAFETY: the exporter keeps one entry for each dimension until the release.
        (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, self.0.ndim as usize) })
    }

    pub fn shape(&self) -> &[u64] {
        self.per_dimension(self.0.shape).unwrap_or_default()
    }

    pub fn strides_bytes(&self) -> Option<&[i64]> {
        self.per_dimension(self.0.strides_bytes)
    }

    /// A copy of its bytes, if they lie in one dimension with no gap.
    pub fn to_vec(&self) -> Option<Vec<u8>> {
        let is_dense = self.shape().len() <= 1
            && self
                .strides_bytes()
                .is_none_or(|strides| strides.iter().all(|&stride| stride == self.0.item_bytes as i64));
        let source = crate::layout::SgList::contiguous(
            self.0.data.expose_provenance() as u64,
            self.0.len_bytes as u64,
        );
        let mut bytes = Vec::new();
        // SAFETY: the exporter keeps that many bytes there until the release.
        is_dense.then(|| unsafe { crate::memory::copy::append(&source, &mut bytes) }).map(|()| bytes)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: like an object, it exists only on a thread that has the GIL.
        unsafe { PyBuffer_Release(&mut *self.0) };
    }
}
