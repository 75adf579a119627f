//! Link options of the shared library.

fn main() {
    // Not `rustc-cdylib-link-arg`: cargo hands that on to the shared libraries of our dependents.
    println!("cargo::rustc-link-arg=-Wl,-soname,libtensorwire.so.1");
    // Our threads, fork handlers and DLPack deleters can outlive a `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
