//! What stood around a job when its report was made. Only the command fills these in.

use serde::{Deserialize, Serialize};

use super::Holder;

/// Another of the user's groups, on one card. Those above the job's own are among them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Neighbour {
    pub group: String,
    pub limit: Option<u64>,
    pub reserve: u64,
    /// What its own members hold, leaving out the groups inside it.
    pub used: u64,
    /// The largest of them.
    pub members: Vec<Holder>,
    /// Whether the `vramcap run` that made it has ended.
    pub is_orphaned: bool,
}

/// A job's place in the queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    pub reserve: u64,
    /// In the queue's own words; empty until it has been weighed.
    pub waits_for: String,
    /// The waiters before it, each with the reserve that it asks for.
    pub ahead: Vec<Holder>,
}
