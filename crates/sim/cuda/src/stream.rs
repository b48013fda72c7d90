//! Streams. Work runs as it is queued, but the host has seen it complete only after a
//! synchronisation or a query; until then the memory that it freed cannot be trimmed.

use vramcap_sim_api::{Error, Handle, Ordinal, Out, Result};

use crate::capture::Membership;
use crate::driver::{Driver, require};
use crate::handles::Table;
use crate::thread;

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
const NON_BLOCKING: u32 = 1;
const GREATEST_PRIORITY: i32 = -5;

pub struct Stream {
    pub context: Handle,
    pub capture: Option<Membership>,
    id: u64,
    flags: u32,
    priority: i32,
    is_legacy: bool,
    /// The host has seen everything complete that was queued up to this serial.
    seen: u64,
}

/// A point in a stream.
#[derive(Clone, Copy)]
pub struct Mark {
    pub stream: Handle,
    pub serial: u64,
}

impl Mark {
    /// A new stream under the same handle starts out later than any mark of the old one.
    pub fn is_pending(self, streams: &Table<Stream>) -> bool {
        streams
            .get(self.stream)
            .is_ok_and(|stream| stream.seen < self.serial)
    }
}

impl Stream {
    /// Whether it is ordered with the legacy stream of `context`.
    pub fn blocks_on(&self, context: Handle) -> bool {
        self.context == context && self.flags & NON_BLOCKING == 0
    }
}

impl Driver {
    fn new_stream(&mut self, context: Handle, flags: u32, is_legacy: bool) -> Handle {
        let id = self.next_serial();
        self.streams.insert(Stream {
            context,
            capture: None,
            id,
            flags,
            priority: 0,
            is_legacy,
            seen: id,
        })
    }

    /// The stream that an argument names: 0, 1 and 2 are the current context's default streams.
    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        let owner = match handle {
            0 if self.per_thread => thread::id(),
            PER_THREAD => thread::id(),
            0 | LEGACY => 0,
            _ => return self.streams.get(handle).map(|_| handle),
        };
        let context = self.current()?;
        if let Some(&stream) = self.contexts[context].default_streams.get(&owner) {
            return Ok(stream);
        }
        let stream = self.new_stream(context, 0, owner == 0);
        self.contexts[context].default_streams.insert(owner, stream);
        Ok(stream)
    }

    /// The context whose legacy stream this is, if it is one.
    pub fn legacy_context(&self, stream: Handle) -> Option<Handle> {
        self.streams[stream]
            .is_legacy
            .then_some(self.streams[stream].context)
    }

    pub fn card_of_stream(&self, stream: Handle) -> usize {
        self.contexts[self.streams[stream].context].card
    }

    pub fn mark(&mut self, stream: Handle) -> Mark {
        Mark {
            stream,
            serial: self.next_serial(),
        }
    }

    /// The host sees a stream complete up to `mark`.
    pub fn observe(&mut self, mark: Mark) {
        let Ok(stream) = self.streams.get_mut(mark.stream) else {
            return;
        };
        stream.seen = stream.seen.max(mark.serial);
        if let Some(context) = self.legacy_context(mark.stream) {
            for other in self
                .streams
                .values_mut()
                .filter(|other| other.blocks_on(context))
            {
                other.seen = other.seen.max(mark.serial);
            }
        }
    }

    /// What every kind of synchronisation does at its end.
    pub fn finish_synchronisation(&mut self) {
        self.synchronisations += 1;
        self.shrink_pools_to_thresholds();
        self.finish_destroyed_pools();
    }

    pub fn destroy_stream(&mut self, handle: Handle) {
        self.abandon_capture_of(handle);
        let _ = self.streams.remove(handle);
    }
}

pub fn create(d: &mut Driver, stream: Out<Handle>, flags: u32) -> Result {
    create_with_priority(d, stream, flags, 0)
}

pub fn create_with_priority(d: &mut Driver, out: Out<Handle>, flags: u32, priority: i32) -> Result {
    let context = d.current()?;
    out.require()?;
    require(flags <= NON_BLOCKING)?;
    let stream = d.new_stream(context, flags, false);
    d.streams[stream].priority = priority.clamp(GREATEST_PRIORITY, 0);
    out.set(stream)
}

pub fn priority(d: &mut Driver, stream: Handle, priority: Out<i32>) -> Result {
    let stream = d.stream(stream)?;
    priority.set(d.streams[stream].priority)
}

pub fn priority_range(d: &mut Driver, least: Out<i32>, greatest: Out<i32>) -> Result {
    d.current()?;
    least.offer(0);
    greatest.offer(GREATEST_PRIORITY);
    Ok(())
}

pub fn destroy(d: &mut Driver, stream: Handle) -> Result {
    let defaults = &d.contexts[d.streams.get(stream)?.context].default_streams;
    if defaults.values().any(|&default| default == stream) {
        return Err(Error::InvalidHandle);
    }
    d.destroy_stream(stream);
    Ok(())
}

pub fn context(d: &mut Driver, stream: Handle, context: Out<Handle>) -> Result {
    let stream = d.stream(stream)?;
    context.set(d.streams[stream].context)
}

pub fn context_v2(d: &mut Driver, stream: Handle, out: Out<Handle>, green: Out<Handle>) -> Result {
    context(d, stream, out)?;
    green.offer(0);
    Ok(())
}

pub fn device(d: &mut Driver, stream: Handle, device: Out<Ordinal>) -> Result {
    let stream = d.stream(stream)?;
    d.forbid_capturing(stream)?;
    device.set(d.ordinal(d.card_of_stream(stream))?)
}

pub fn id(d: &mut Driver, stream: Handle, id: Out<u64>) -> Result {
    let stream = d.stream(stream)?;
    d.forbid_capturing(stream)?;
    id.set(d.streams[stream].id)
}

pub fn flags(d: &mut Driver, stream: Handle, flags: Out<u32>) -> Result {
    let stream = d.stream(stream)?;
    flags.set(d.streams[stream].flags)
}

pub fn query(d: &mut Driver, stream: Handle) -> Result {
    let stream = d.stream_for_work(stream)?;
    d.forbid_capturing(stream)?;
    d.forbid_during_capture()?;
    let mark = d.mark(stream);
    d.observe(mark);
    Ok(())
}

pub fn synchronize(d: &mut Driver, stream: Handle) -> Result {
    query(d, stream)?;
    d.finish_synchronisation();
    Ok(())
}

pub fn synchronize_current_context(d: &mut Driver) -> Result {
    synchronize_context(d, 0)
}

pub fn synchronize_context(d: &mut Driver, context: Handle) -> Result {
    let context = d.named_or_current(context)?;
    d.forbid_captures_in(
        |stream| stream.context == context,
        Error::CaptureUnsupported,
    )?;
    let now = d.next_serial();
    for stream in d
        .streams
        .values_mut()
        .filter(|stream| stream.context == context)
    {
        stream.seen = now;
    }
    d.finish_synchronisation();
    Ok(())
}
