//! Declares a vendor library as a table of function pointers, and fills the table at run time.
//!
//! A table resolves all its symbols at once, and its library is never unloaded.

use std::error::Error as _;
use std::ffi::{CStr, c_char};
use std::path::Path;

/// Why a vendor library cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    #[error("cannot load {library}: {cause}")]
    Library { library: String, cause: String },
    #[error("{library} has no symbol {symbol}; it may be too old")]
    Symbol { library: String, symbol: &'static str },
    #[error("{library} is version {found}, and {oldest} or later is needed")]
    Version { library: String, found: String, oldest: String },
}

/// A shared library that stays loaded.
pub struct Library {
    name: String,
    handle: &'static libloading::Library,
}

impl Library {
    /// Opens `path`, or without one the first of `sonames` that the dynamic linker finds.
    ///
    /// # Safety
    /// The library's initialisers are sound to run.
    pub unsafe fn open(path: Option<&Path>, sonames: &[&str]) -> Result<Self, LoadError> {
        let candidates = path.map_or_else(|| sonames.iter().map(Path::new).collect(), |path| vec![path]);
        let (mut names, mut causes) = (Vec::new(), Vec::new());
        for candidate in candidates {
            let name = candidate.display().to_string();
            // SAFETY: the caller's promise.
            match unsafe { libloading::Library::new(candidate) } {
                Ok(handle) => return Ok(Self { name, handle: Box::leak(Box::new(handle)) }),
                Err(error) => causes.push(error.source().unwrap_or(&error).to_string()),
            }
            names.push(name);
        }
        Err(LoadError::Library { library: names.join(" or "), cause: causes.join("; ") })
    }

    /// The path or soname that was opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// # Safety
    /// `F` is the function pointer type of `symbol`.
    pub unsafe fn function<F: Copy>(&self, symbol: &'static str) -> Result<F, LoadError> {
        // SAFETY: the caller vouches for the type, and the library outlives the pointer.
        let found = unsafe { self.handle.get::<F>(symbol) };
        found.map(|function| *function).map_err(|_| LoadError::Symbol { library: self.name.clone(), symbol })
    }
}

/// Copies a vendor's message. NULL gives the empty string.
///
/// # Safety
/// `text` is NULL or a C string.
pub unsafe fn message(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned()
}

/// Declares a table. Optional functions are `None` where the library lacks them.
#[macro_export]
macro_rules! table {
    (
        $(#[$doc:meta])* $table:ident
        required { $($(#[$doc1:meta])* fn $name1:ident($($arg1:ident: $type1:ty),* $(,)?) -> $out1:ty;)* }
        optional { $($(#[$doc2:meta])* fn $name2:ident($($arg2:ident: $type2:ty),* $(,)?) -> $out2:ty;)* }
    ) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $table {
            $($(#[$doc1])* pub $name1: unsafe extern "C" fn($($arg1: $type1),*) -> $out1,)*
            $($(#[$doc2])* pub $name2: Option<unsafe extern "C" fn($($arg2: $type2),*) -> $out2>,)*
        }

        impl $table {
            /// # Safety
            /// The library's functions have the declared signatures.
            pub(crate) unsafe fn resolve(library: &$crate::Library) -> Result<Self, $crate::LoadError> {
                // SAFETY: the caller's promise.
                unsafe {
                    Ok(Self {
                        $($name1: library.function(stringify!($name1))?,)*
                        $($name2: library.function(stringify!($name2)).ok(),)*
                    })
                }
            }
        }
    };
}

/// Declares C enums as integer newtypes, because a library may return a value that is not listed.
/// They print as the name of their constant.
#[macro_export]
macro_rules! enums {
    ($($(#[$doc:meta])* enum $type:ident { $($name:ident = $value:literal),* $(,)? })*) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $type(pub ::std::ffi::c_int);

        $(pub const $name: $type = $type($value);)*

        impl ::std::fmt::Debug for $type {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                match self.0 {
                    $($value => write!(f, "{} ({})", stringify!($name), self.0),)*
                    other => write!(f, "{} {other}", stringify!($type)),
                }
            }
        }
    )*};
}

#[cfg(test)]
#[allow(non_upper_case_globals)]
mod tests {
    use super::*;

    table! {
        Present
        required { fn strlen(text: *const c_char) -> usize; }
        optional { fn toupper(letter: i32) -> i32; fn no_such_function() -> i32; }
    }
    enums! { enum Colour { red = 1 } }

    fn libc() -> Library {
        // SAFETY: the C library is loaded already.
        unsafe { Library::open(None, &["libabsent.so.9", "libc.so.6"]) }.unwrap()
    }

    #[test]
    fn a_table_comes_from_the_first_library_found_and_may_lack_optional_functions() {
        // SAFETY: the signatures are those of the C standard.
        unsafe {
            let table = Present::resolve(&libc()).unwrap();
            assert_eq!((table.strlen)(c"four".as_ptr()), 4);
            assert_eq!(table.toupper.unwrap()(b'a'.into()), b'A'.into());
            assert!(table.no_such_function.is_none());
        }
    }

    #[test]
    fn a_failure_names_the_library_and_the_symbol() {
        // SAFETY: nothing is found, so nothing runs.
        let (symbol, library) = unsafe {
            let path = Path::new("/absent/libx.so");
            (libc().function::<fn()>("no_such_function"), Library::open(Some(path), &["libc.so.6"]))
        };
        assert!(symbol.unwrap_err().to_string().starts_with("libc.so.6 has no symbol no_such_function"));
        let text = library.err().unwrap().to_string();
        assert!(text.starts_with("cannot load /absent/libx.so") && text.contains("No such file"), "{text}");
    }

    #[test]
    fn an_enum_prints_known_and_unknown_values() {
        assert_eq!(format!("{red:?}, {:?}", Colour(9)), "red (1), Colour 9");
    }
}
