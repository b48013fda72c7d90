//! Loaded objects' symbol tables, read without the loader.
//!
//! We export `dlsym` and `dlvsym`, so neither can be used to find the real ones.

use std::ffi::{CStr, c_char};

use libc::Elf64_Sym;

const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_HASH: i64 = 4;
const DT_GNU_HASH: i64 = 0x6fff_fef5;

/// The public part of glibc's `link_map`.
#[repr(C)]
pub struct Object {
    pub base: usize,
    name: *const c_char,
    dynamic: *const [i64; 2],
    next: *const Object,
}

#[repr(C)]
struct Rendezvous {
    version: i32,
    first: *const Object,
}

unsafe extern "C" {
    static _r_debug: Rendezvous;
    static _DYNAMIC: [i64; 2];
}

/// The loaded objects in order. Stop at or before the C library: later ones may be unloaded.
pub fn initial_objects() -> impl Iterator<Item = &'static Object> {
    // SAFETY: the loader links this list before any code runs, and never unlinks its first part.
    unsafe { std::iter::successors(_r_debug.first.as_ref(), |object| object.next.as_ref()) }
}

/// The objects that come before the C library, and so can take the program's calls to it.
pub fn preloaded() -> impl Iterator<Item = &'static Object> {
    initial_objects().take_while(|object| !object.is_glibc())
}

/// The last part of a path.
pub fn file_name(path: &CStr) -> &[u8] {
    path.to_bytes()
        .rsplit(|byte| *byte == b'/')
        .next()
        .unwrap_or_default()
}

impl Object {
    /// Empty for the main program.
    pub fn path(&self) -> &CStr {
        if self.name.is_null() {
            return c"";
        }
        // SAFETY: the loader keeps a C string here for as long as the object is loaded.
        unsafe { CStr::from_ptr(self.name) }
    }

    pub fn is_ours(&self) -> bool {
        self.dynamic == &raw const _DYNAMIC
    }

    pub fn is_glibc(&self) -> bool {
        let name = file_name(self.path());
        [&b"libc.so"[..], b"libc-2.", b"libdl.so", b"libdl-2."]
            .iter()
            .any(|start| name.starts_with(start))
    }

    fn table<T>(&self, tag: i64) -> Option<*mut T> {
        // SAFETY: the dynamic section is an array that ends with a zero tag.
        let entries = (0..).map(|index| unsafe { *self.dynamic.add(index) });
        let [_, address] = entries
            .take_while(|[tag, _]| *tag != 0)
            .find(|[found, _]| *found == tag)?;
        // The loader relocates these entries only where the section is writable.
        let address = address as usize;
        Some(if address < self.base {
            self.base + address
        } else {
            address
        } as *mut T)
    }

    /// The entry by which this object defines `name`.
    pub fn definition(&self, name: &CStr) -> Option<*mut Elf64_Sym> {
        let (symbols, strings) = (
            self.table::<Elf64_Sym>(DT_SYMTAB)?,
            self.table::<c_char>(DT_STRTAB)?,
        );
        self.candidates(name)?
            .map(|index| symbols.wrapping_add(index as usize))
            .find(|symbol| {
                // SAFETY: the hash table gave the index, and a symbol's name lies in the string table.
                unsafe {
                    (**symbol).st_shndx != 0
                        && CStr::from_ptr(strings.add((**symbol).st_name as usize)) == name
                }
            })
    }

    pub fn address_of(&self, name: &CStr) -> Option<usize> {
        let symbol = self.definition(name)?;
        // SAFETY: the entry lies in this object's symbol table.
        let offset = unsafe { (*symbol).st_value };
        Some(self.base.wrapping_add(offset as usize))
    }

    /// The indices of the symbols that may be called `name`.
    fn candidates(&self, name: &CStr) -> Option<std::ops::Range<u32>> {
        // SAFETY: every index below follows the layout of the two ELF hash tables.
        let word = |table: *mut u32, index: u32| unsafe { *table.add(index as usize) };
        let Some(table) = self.table(DT_GNU_HASH) else {
            return Some(0..word(self.table(DT_HASH)?, 1));
        };
        let (bucket_count, first_hashed, buckets) =
            (word(table, 0), word(table, 1), 4 + 2 * word(table, 2));
        let hash = name.to_bytes().iter().fold(5381u32, |hash, byte| {
            hash.wrapping_mul(33).wrapping_add((*byte).into())
        });
        let start = word(table, buckets + hash.checked_rem(bucket_count)?);
        if start == 0 || start < first_hashed {
            return None;
        }
        let last = (start..)
            .find(|index| word(table, buckets + bucket_count + index - first_hashed) & 1 != 0)?;
        Some(start..last + 1)
    }
}
