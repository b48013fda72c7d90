//! A hook's pointer arguments, made safe to use. Any of them may be null.

use std::ffi::{CStr, c_char, c_void};

use crate::driver::abi::CUipcMemHandle;

/// What a handler gets in place of a C argument.
pub trait Argument {
    type Safe;

    /// # Safety
    /// A pointer is null, or valid as NVIDIA's API demands for as long as the hook runs.
    unsafe fn safe(self) -> Self::Safe;
}

macro_rules! plain_arguments {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            type Safe = Self;

            unsafe fn safe(self) -> Self {
                self
            }
        }
    )*};
}

plain_arguments!(i32, u32, u64, usize, CUipcMemHandle);

#[derive(Clone, Copy)]
pub struct Out<T>(*mut T);

#[derive(Clone, Copy)]
pub struct In<T>(*const T);

impl<T> Argument for *mut T {
    type Safe = Out<T>;

    unsafe fn safe(self) -> Out<T> {
        Out(self)
    }
}

impl<T> Argument for *const T {
    type Safe = In<T>;

    unsafe fn safe(self) -> In<T> {
        In(self)
    }
}

impl<T: Copy> In<T> {
    pub fn get(self) -> Option<T> {
        // SAFETY: see `Argument::safe`.
        (!self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    /// The array that the API says is `count` long.
    pub fn to_vec(self, count: usize) -> Vec<T> {
        (0..count)
            .map_while(|index| {
                self.get()
                    .and_then(|_| In(self.0.wrapping_add(index)).get())
            })
            .collect()
    }
}

impl In<c_char> {
    pub fn text(&self) -> Option<&CStr> {
        // SAFETY: see `Argument::safe`.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}

impl<T: Copy> Out<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn get(self) -> Option<T> {
        In(self.0).get()
    }

    pub fn to_vec(self, count: usize) -> Vec<T> {
        In(self.0).to_vec(count)
    }

    pub fn set(self, value: T) {
        if !self.is_null() {
            // SAFETY: see `Argument::safe`.
            unsafe { self.0.write_unaligned(value) };
        }
    }
}

impl<T: Word> Out<T> {
    /// What the driver wrote, or 0.
    pub fn read(self) -> u64 {
        self.get().map_or(0, Word::widen)
    }

    pub fn write(self, value: u64) {
        self.set(T::narrow(value));
    }
}

/// An output whose type depends on another argument.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Untyped(*mut c_void);

impl Untyped {
    /// # Safety
    /// `T` is the type that the API gives this output.
    pub unsafe fn cast<T>(self) -> Out<T> {
        Out(self.0.cast())
    }
}

impl From<Out<c_void>> for Untyped {
    fn from(output: Out<c_void>) -> Self {
        Self(output.0)
    }
}

/// A size, pointer or handle, which the legacy ABI keeps in 32 bits.
pub trait Word: Copy {
    fn widen(self) -> u64;
    fn narrow(value: u64) -> Self;
}

macro_rules! words {
    ($($type:ty),*) => {$(
        impl Word for $type {
            fn widen(self) -> u64 {
                self as u64
            }

            fn narrow(value: u64) -> Self {
                value.try_into().unwrap_or(Self::MAX)
            }
        }
    )*};
}

words!(u32, u64, usize);
