//! Memory whose free is queued on a stream, and is held until the stream gets there.

use std::collections::VecDeque;
use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::driver::abi::{CUcontext, CUstream};
use crate::driver::stream::{self, Mark};
use crate::policy::base::lock;
use crate::policy::device::Context;

/// A stream's context, and what tells the stream from all others.
type StreamId = (Option<CUcontext>, usize);

/// A stream reaches its frees in order, so only the oldest of each is asked after.
pub struct QueuedFrees<T>(Mutex<FxHashMap<StreamId, VecDeque<(Mark, T)>>>);

impl<T> Default for QueuedFrees<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> QueuedFrees<T> {
    /// Queues `item` at the end of `stream`, and returns all that this stream has reached. Where
    /// the stream cannot be followed, `item` comes back as the error.
    pub fn push(&self, stream: CUstream, item: T) -> Result<Vec<T>, T> {
        let Ok(mark) = Mark::at_end_of(stream) else {
            return Err(item);
        };
        let id = (stream::context_of(stream), stream::identity(stream));
        let mut queues = lock(&self.0);
        let queue = queues.entry(id).or_default();
        queue.push_back((mark, item));
        let reached = pop_reached(queue).collect();
        if queue.is_empty() {
            queues.remove(&id);
        }
        Ok(reached)
    }

    /// All that any stream has reached.
    pub fn take_reached(&self) -> Vec<T> {
        let mut reached = Vec::new();
        lock(&self.0).retain(|_, queue| {
            reached.extend(pop_reached(queue));
            !queue.is_empty()
        });
        reached
    }

    /// All that waits on a stream of an ended context, and whatever else `is_moot`.
    pub fn take_ended(&self, ended: &[Context], is_moot: impl Fn(&T) -> bool) -> Vec<T> {
        let mut taken = Vec::new();
        lock(&self.0).retain(|(context, _), queue| {
            let stream_is_gone = ended.iter().any(|ended| Some(ended.handle) == *context);
            for (mark, item) in std::mem::take(queue) {
                if stream_is_gone {
                    taken.push(item);
                } else if is_moot(&item) {
                    mark.destroy();
                    taken.push(item);
                } else {
                    queue.push_back((mark, item));
                }
            }
            !queue.is_empty()
        });
        taken
    }
}

fn pop_reached<T>(queue: &mut VecDeque<(Mark, T)>) -> impl Iterator<Item = T> {
    std::iter::from_fn(|| {
        queue.front().filter(|(mark, _)| mark.is_reached())?;
        let (mark, item) = queue.pop_front()?;
        mark.destroy();
        Some(item)
    })
}
