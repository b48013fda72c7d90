//! Events: a point in a stream, or in a capture.

use std::time::Instant;

use vramcap_sim_api::{Error, Handle, Out, Result};

use crate::capture::Membership;
use crate::driver::{Driver, require};
use crate::stream::Mark;

pub struct Event {
    pub context: Handle,
    recorded: Option<(Mark, Instant)>,
    captured: Option<Membership>,
}

pub fn create(d: &mut Driver, event: Out<Handle>, flags: u32) -> Result {
    let context = d.current()?;
    event.require()?;
    require(flags < 8)?;
    event.set(d.events.insert(Event {
        context,
        recorded: None,
        captured: None,
    }))
}

pub fn destroy(d: &mut Driver, event: Handle) -> Result {
    d.events.remove(event).map(drop)
}

pub fn record(d: &mut Driver, event: Handle, stream: Handle) -> Result {
    let context = d.events.get(event)?.context;
    let stream = d.stream_for_work(stream)?;
    if d.streams[stream].context != context {
        return Err(Error::InvalidHandle);
    }
    let captured = d.streams[stream].capture.clone();
    let recorded = captured.is_none().then(|| (d.mark(stream), Instant::now()));
    d.events[event] = Event {
        context,
        recorded,
        captured,
    };
    Ok(())
}

/// The one flag asks a capture for an event node, and there are none here.
pub fn record_with_flags(d: &mut Driver, event: Handle, stream: Handle, flags: u32) -> Result {
    match flags {
        0 => record(d, event, stream),
        1 => Err(Error::NotSupported),
        _ => Err(Error::InvalidValue),
    }
}

/// The event's place in a capture that is still going on.
fn ongoing(d: &Driver, event: Handle) -> Result<Option<Membership>> {
    Ok(d.events
        .get(event)?
        .captured
        .clone()
        .filter(|place| d.is_ongoing(place)))
}

pub fn wait(d: &mut Driver, stream: Handle, event: Handle, _flags: u32) -> Result {
    let place = ongoing(d, event)?;
    let stream = d.stream_for_work(stream)?;
    place.map_or(Ok(()), |place| d.join_capture(stream, place))
}

pub fn query(d: &mut Driver, event: Handle) -> Result {
    if let Some(place) = ongoing(d, event)? {
        d.invalidate(place.capture);
        return Err(Error::CapturedEvent);
    }
    d.forbid_during_capture()?;
    if let Some((mark, _)) = d.events[event].recorded {
        d.observe(mark);
    }
    Ok(())
}

pub fn synchronize(d: &mut Driver, event: Handle) -> Result {
    query(d, event)?;
    d.finish_synchronisation();
    Ok(())
}

pub fn elapsed(d: &mut Driver, milliseconds: Out<f32>, start: Handle, end: Handle) -> Result {
    let time = |event| {
        d.events
            .get(event)?
            .recorded
            .map(|(_, at)| at)
            .ok_or(Error::InvalidHandle)
    };
    milliseconds.set(
        time(end)?
            .saturating_duration_since(time(start)?)
            .as_secs_f32()
            * 1000.0,
    )
}
