//! Stream capture, and the rules by which a forbidden call fails and invalidates it.

use std::collections::BTreeMap;

use vramcap_sim_api::{Address, Error, Handle, Out, Result};

use crate::driver::Driver;
use crate::graph::Work;
use crate::stream::Stream;
use crate::thread::{self, CAPTURE_MODE};

/// `CUstreamCaptureMode`
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    fn parse(mode: u32) -> Result<Self> {
        let modes = [Mode::Global, Mode::ThreadLocal, Mode::Relaxed];
        modes.get(mode as usize).copied().ok_or(Error::InvalidValue)
    }
}

pub struct Capture {
    pub graph: Handle,
    /// The addresses of this graph's allocations that each stream has freed, for its later ones.
    pub spare: Vec<(Handle, Address)>,
    id: u64,
    origin: Handle,
    mode: Mode,
    thread: u64,
    invalidated: bool,
    /// The graph that takes over the captured work, in a recapture.
    replaces: Option<Handle>,
}

/// A stream's or an event's place in a capture.
#[derive(Clone)]
pub struct Membership {
    pub capture: Handle,
    id: u64,
    /// How many nodes of each stream come before this place.
    progress: BTreeMap<Handle, u64>,
}

impl Driver {
    pub fn is_ongoing(&self, place: &Membership) -> bool {
        self.captures
            .get(place.capture)
            .is_ok_and(|capture| capture.id == place.id)
    }

    pub fn capture_of(&self, stream: Handle) -> Option<Handle> {
        self.streams[stream]
            .capture
            .as_ref()
            .map(|place| place.capture)
    }

    pub fn invalidate(&mut self, capture: Handle) {
        if !std::mem::replace(&mut self.captures[capture].invalidated, true) {
            self.invalidated_captures += 1;
        }
    }

    fn break_captures(&mut self, captures: Vec<Handle>, error: Error) -> Result {
        captures
            .iter()
            .for_each(|&capture| self.invalidate(capture));
        if captures.is_empty() {
            Ok(())
        } else {
            Err(error)
        }
    }

    /// For a call that is unsafe during capture: whether it is allowed depends on the modes.
    pub fn forbid_during_capture(&mut self) -> Result {
        if self.captures.values().next().is_none() {
            return Ok(());
        }
        let (mode, caller) = (CAPTURE_MODE.get(), thread::id());
        let offended = self.captures.select(|capture| match (mode, capture.mode) {
            (Mode::Relaxed, _) | (_, Mode::Relaxed) => false,
            (Mode::Global, Mode::Global) => true,
            _ => capture.thread == caller,
        });
        self.break_captures(offended, Error::CaptureUnsupported)
    }

    /// For a call that no mode allows on a capturing stream.
    pub fn forbid_capturing(&mut self, stream: Handle) -> Result {
        self.break_captures(
            self.capture_of(stream).into_iter().collect(),
            Error::CaptureUnsupported,
        )
    }

    /// For a call that no mode allows while any of the `affected` streams captures.
    pub fn forbid_captures_in(
        &mut self,
        affected: impl Fn(&Stream) -> bool,
        error: Error,
    ) -> Result {
        self.break_captures(self.captures_in(affected), error)
    }

    fn captures_in(&self, affected: impl Fn(&Stream) -> bool) -> Vec<Handle> {
        if self.captures.values().next().is_none() {
            return Vec::new();
        }
        let streams = self.streams.values().filter(|stream| affected(stream));
        streams
            .filter_map(|stream| Some(stream.capture.as_ref()?.capture))
            .collect()
    }

    /// The stream that an argument names, if captures allow work on it.
    pub fn stream_for_work(&mut self, handle: Handle) -> Result<Handle> {
        let stream = self.stream(handle)?;
        if let Some(context) = self.legacy_context(stream) {
            self.forbid_captures_in(|other| other.blocks_on(context), Error::CaptureImplicit)?;
        }
        match self.capture_of(stream) {
            Some(capture) if self.captures[capture].invalidated => Err(Error::CaptureInvalidated),
            _ => Ok(stream),
        }
    }

    /// Runs work, or adds it to the graph if the stream is capturing.
    pub fn submit(&mut self, stream: Handle, work: Work) -> Result {
        let Some(place) = &mut self.streams[stream].capture else {
            return self.run(stream, &work);
        };
        *place.progress.entry(stream).or_default() += 1;
        let graph = self.captures[place.capture].graph;
        self.add_node(graph, work);
        Ok(())
    }

    /// Makes `stream` wait for a place in a capture, which brings it into that capture.
    pub fn join_capture(&mut self, stream: Handle, place: Membership) -> Result {
        if self.legacy_context(stream).is_some() {
            return self.break_captures(vec![place.capture], Error::CaptureImplicit);
        }
        let own = self.streams[stream]
            .capture
            .get_or_insert_with(|| place.clone());
        if own.capture != place.capture {
            let both = vec![own.capture, place.capture];
            return self.break_captures(both, Error::CaptureMerge);
        }
        for (other, count) in place.progress {
            let seen = own.progress.entry(other).or_default();
            *seen = count.max(*seen);
        }
        Ok(())
    }

    /// A stream is going away in the middle of a capture.
    pub fn abandon_capture_of(&mut self, stream: Handle) {
        let own = self
            .capture_of(stream)
            .filter(|&capture| self.captures[capture].origin == stream);
        if let Some(capture) = own {
            self.invalidate(capture);
            let _ = self.close_capture(capture);
        }
    }

    /// Takes every stream out of a capture, and gives the graph if it is sound.
    fn close_capture(&mut self, handle: Handle) -> Result<Handle> {
        let capture = self.captures.remove(handle)?;
        let joined = self.streams[capture.origin]
            .capture
            .take()
            .map(|place| place.progress);
        let mut all_joined = true;
        for stream in self.streams.values_mut() {
            if let Some(place) = stream.capture.take_if(|place| place.capture == handle) {
                let seen = |stream| joined.as_ref().and_then(|joined| joined.get(stream));
                all_joined &= place
                    .progress
                    .iter()
                    .all(|(stream, count)| seen(stream) >= Some(count));
            }
        }
        if all_joined && !capture.invalidated {
            self.graphs[capture.graph].is_owned = false;
            return match capture.replaces {
                Some(original) => self.move_work(capture.graph, original).map(|()| original),
                None => Ok(capture.graph),
            };
        }
        self.destroy_graph(capture.graph);
        Err(if capture.invalidated {
            Error::CaptureInvalidated
        } else {
            Error::CaptureUnjoined
        })
    }
}

pub fn begin_global(d: &mut Driver, stream: Handle) -> Result {
    begin(d, stream, Mode::Global as u32)
}

pub fn begin(d: &mut Driver, stream: Handle, mode: u32) -> Result {
    let (origin, mode) = (d.stream(stream)?, Mode::parse(mode)?);
    if d.legacy_context(origin).is_some() {
        return Err(Error::CaptureUnsupported);
    }
    if d.capture_of(origin).is_some() {
        return Err(Error::IllegalState);
    }
    let (graph, id, thread) = (d.new_graph(), d.next_serial(), thread::id());
    let capture = Capture {
        graph,
        spare: Vec::new(),
        id,
        origin,
        mode,
        thread,
        invalidated: false,
        replaces: None,
    };
    let capture = d.captures.insert(capture);
    d.graphs[graph].is_owned = true;
    d.streams[origin].capture = Some(Membership {
        capture,
        id,
        progress: BTreeMap::new(),
    });
    Ok(())
}

pub fn begin_again(
    d: &mut Driver,
    stream: Handle,
    mode: u32,
    graph: Handle,
    _callback: Address,
    _data: Address,
) -> Result {
    d.graphs.get(graph)?;
    // Their addresses would have to come out as before.
    if d.works_of(graph).any(Work::is_memory) {
        return Err(Error::NotSupported);
    }
    begin(d, stream, mode)?;
    let stream = d.stream(stream)?;
    let capture = d.capture_of(stream).expect("it has just begun");
    d.captures[capture].replaces = Some(graph);
    Ok(())
}

pub fn end(d: &mut Driver, stream: Handle, graph: Out<Handle>) -> Result {
    let stream = d.stream(stream)?;
    graph.set(0)?;
    let handle = d.capture_of(stream).ok_or(Error::IllegalState)?;
    let capture = &d.captures[handle];
    if capture.origin != stream {
        return d.break_captures(vec![handle], Error::CaptureUnmatched);
    }
    if capture.mode != Mode::Relaxed && capture.thread != thread::id() {
        return d.break_captures(vec![handle], Error::CaptureWrongThread);
    }
    graph.set(d.close_capture(handle)?)
}

pub fn status(d: &mut Driver, stream: Handle, status: Out<u32>) -> Result {
    let stream = d.stream(stream)?;
    if let Some(context) = d.legacy_context(stream)
        && !d.captures_in(|other| other.blocks_on(context)).is_empty()
    {
        return Err(Error::CaptureImplicit);
    }
    status.set(
        d.capture_of(stream)
            .map_or(0, |capture| 1 + u32::from(d.captures[capture].invalidated)),
    )
}

/// The capture that `stream` is in, after its status and id have been written.
fn describe(d: &mut Driver, stream: Handle, out: Out<u32>, id: Out<u64>) -> Result<Option<Handle>> {
    status(d, stream, out)?;
    let stream = d.stream(stream)?;
    let capture = d.capture_of(stream);
    Ok(capture.inspect(|&capture| id.offer(d.captures[capture].id)))
}

pub fn info(d: &mut Driver, stream: Handle, status: Out<u32>, id: Out<u64>) -> Result {
    describe(d, stream, status, id).map(drop)
}

/// Edges are not kept, so the next node depends on none.
pub fn info_v2(
    d: &mut Driver,
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    nodes: Out<Address>,
    count: Out<usize>,
) -> Result {
    if let Some(capture) = describe(d, stream, status, id)? {
        graph.offer(d.captures[capture].graph);
        nodes.offer(0);
        count.offer(0);
    }
    Ok(())
}

#[expect(clippy::too_many_arguments, reason = "NVIDIA's signature")]
pub fn info_v3(
    d: &mut Driver,
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    nodes: Out<Address>,
    edges: Out<Address>,
    count: Out<usize>,
) -> Result {
    edges.offer(0);
    info_v2(d, stream, status, id, graph, nodes, count)
}

pub fn exchange_mode(_: &mut Driver, mode: Out<u32>) -> Result {
    mode.set(CAPTURE_MODE.replace(Mode::parse(mode.get()?)?) as u32)
}
