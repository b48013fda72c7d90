//! Pointers that a C caller passes. Each arrives as an argument of an export, whose caller promises
//! that it is null or valid for what the header says. The simulated runtime is such a caller too,
//! and lends its locals for the length of one call.

use std::ffi::{CStr, c_char};

use crate::{Error, Result};

/// Where the caller wants a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    /// What `call` writes to a local. It must not keep the pointer.
    pub fn receive<E>(call: impl FnOnce(Self) -> Result<(), E>) -> Result<T, E>
    where
        T: Default,
    {
        let mut value = T::default();
        call(Self(&raw mut value))?;
        Ok(value)
    }

    /// Fails on null, for calls that must find out before they change anything.
    pub fn require(&self) -> Result {
        if self.0.is_null() {
            Err(Error::InvalidValue)
        } else {
            Ok(())
        }
    }

    /// Writes the result; null is an invalid value.
    pub fn set(&self, value: T) -> Result {
        self.set_at(0, value)
    }

    /// Writes a result that the caller may decline with null.
    pub fn offer(&self, value: T) {
        let _ = self.set(value);
    }

    /// Writes one element of an array whose length the caller gave.
    pub fn set_at(&self, index: usize, value: T) -> Result {
        self.require()?;
        // SAFETY: not null, so the export's caller made it writable up to `index`.
        unsafe { self.0.add(index).write_unaligned(value) };
        Ok(())
    }

    /// Reads an argument that is both input and output.
    pub fn get(&self) -> Result<T> {
        In(self.0).get()
    }

    /// The same place, where its type depends on another argument.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }

    /// The member that lies `offset` bytes into the struct.
    pub fn field<U>(&self, offset: usize) -> Out<U> {
        Out(if self.0.is_null() {
            self.0
        } else {
            self.0.wrapping_byte_add(offset)
        }
        .cast())
    }
}

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl Out<u8> {
    /// Writes as much of `text` as fits in `capacity` bytes, with a terminator.
    pub fn set_text(&self, text: &str, capacity: usize) -> Result {
        let length = text
            .len()
            .min(capacity.checked_sub(1).ok_or(Error::InvalidValue)?);
        let mut bytes = text.bytes().take(length).chain([0]).enumerate();
        bytes.try_for_each(|(index, byte)| self.set_at(index, byte))
    }
}

/// An input, or an array of them.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    /// Passes `value` to `call`, which must not keep the pointer.
    pub fn lend<R>(value: &T, call: impl FnOnce(Self) -> R) -> R {
        call(Self(value))
    }

    /// Reads the input; null is an invalid value.
    pub fn get(&self) -> Result<T> {
        self.get_at(0)
    }

    /// Reads one element of an array whose length the caller gave.
    pub fn get_at(&self, index: usize) -> Result<T> {
        if self.0.is_null() {
            return Err(Error::InvalidValue);
        }
        // SAFETY: not null, so the export's caller made it readable up to `index`.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    /// Reads an array whose length the caller gave.
    pub fn all(&self, count: usize) -> Result<Vec<T>> {
        (0..count).map(|index| self.get_at(index)).collect()
    }
}

/// A C string.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// A string of our own.
    pub fn of(text: &'static CStr) -> Self {
        Self(text.as_ptr())
    }

    /// The string; null and bad UTF-8 are invalid values.
    pub fn get(&self) -> Result<&str> {
        if self.0.is_null() {
            return Err(Error::InvalidValue);
        }
        // SAFETY: not null, so the export's caller made it a terminated string.
        unsafe { CStr::from_ptr(self.0) }
            .to_str()
            .map_err(|_| Error::InvalidValue)
    }
}
