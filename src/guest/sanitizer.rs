//! Lets a program built with AddressSanitizer start.

use std::ffi::c_char;

/// The sanitizer's shared runtime ends the program unless it is the first library, for fear of one
/// that replaces `malloc`. We replace none of it, so the check is turned off. The runtime asks for
/// this function by name; `ASAN_OPTIONS`, and the program's own definition, both win over it.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
