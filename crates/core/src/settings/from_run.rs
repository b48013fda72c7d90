//! What `vramcap run` tells its process tree, beyond the settings. It travels in one variable.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::units::{Identity, uuid_digits};

pub const RUN_VARIABLE: &str = "VRAMCAP_RUN";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FromRun {
    /// Whose group it is.
    pub user: Option<u32>,
    /// Where a process that has changed user can ask for the ledgers: a socket's name, and a secret.
    pub handover: Option<(String, String)>,
    /// The budgets that the parents and the nests were made with, in case they must be made anew.
    pub budgets: BTreeMap<String, String>,
    /// The names of the nests.
    pub nests: Vec<String>,
    /// Where the root lies, for a simulated card that no other run has.
    pub private_root: Option<PathBuf>,
    /// The id of the innermost preemptible job, or 0.
    pub job: u64,
    /// The id of the innermost run, or 0.
    pub run: u64,
    /// The cards that a run took for its job, each by its UUID and with its index. Empty if it asked
    /// for no cards.
    pub cards: BTreeMap<String, u32>,
    /// The report that a run writes, so that nobody inside it need.
    pub report: Option<String>,
}

impl FromRun {
    /// False for a card other than those that the run took. A reserve does not follow a job there.
    pub fn is_jobs_card(&self, card: &Identity) -> bool {
        let is_it = |uuid: &String| uuid_digits(uuid) == uuid_digits(&card.uuid);
        self.cards.is_empty() || self.cards.keys().any(is_it)
    }
}
