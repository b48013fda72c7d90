//! What `vramcap run` tells its process tree, beyond the settings. It travels in one variable.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const RUN_VARIABLE: &str = "VRAMCAP_RUN";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FromRun {
    /// Whose group it is.
    pub user: Option<u32>,
    /// Where a process of another user can ask to be let in: a socket's name, and a secret.
    pub door: Option<(String, String)>,
    /// The budgets that the groups above were made with, in case they have to be made anew.
    pub parents: BTreeMap<String, String>,
    /// The ledgers of the nested runs.
    pub trees: Vec<String>,
    /// The report that a run writes, so that nobody inside it need.
    pub report: Option<String>,
}
