//! Links the library under the name that its fronts ask for, and never unloaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcudart-sim.so,-Bsymbolic,-z,nodelete");
}
