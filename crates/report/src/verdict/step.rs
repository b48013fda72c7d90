//! One thing that a verdict tells its reader to do. `wording` puts it into words.

use vramcap_core::settings::Key;

use super::asker::Asker;
use crate::Part;

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub advice: Advice,
    /// To add to `vramcap run`.
    pub flags: Vec<Flag>,
    /// To run first.
    pub commands: Vec<Command>,
    /// Whether the evidence shows that the request which failed is then granted.
    pub sure: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Flag {
    Setting(Key, String),
    ShowSpill,
    Queue,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Set { group: String, flags: Vec<Flag> },
    Kill(Vec<u32>),
}

/// How much of a job's need a refusal shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// One whole request.
    Request,
    /// One of many small requests.
    StillGrowing,
    /// A part of a request.
    Unknown,
}

/// A program that is known to read `/proc/meminfo` on an integrated card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MeminfoReader {
    LlamaCpp,
    Vllm,
}

impl MeminfoReader {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::LlamaCpp => "llama.cpp",
            Self::Vllm => "vLLM",
        }
    }
}

/// What a step does, with the figures that it names. Sizes are bytes.
#[derive(Clone, Debug, PartialEq)]
pub enum Advice {
    // More room.
    HigherLimit(Need),
    NoLimit {
        spills: bool,
    },
    RaiseProcessLimit(u64),
    RaiseUserBudget(u64),
    OwnReserve,
    IgnoreManaged,
    Spill {
        need: Need,
        may_lack_host_memory: bool,
    },
    SpillSmallerRequests,
    SpillOnLinux(u64),
    ShowSpill,

    // What the program is shown.
    Slack {
        hidden: u64,
    },
    SlackOrElse {
        hidden: u64,
        otherwise: Box<Advice>,
    },
    ShownNoMore(Box<Advice>),
    ShareTheCard {
        left: u64,
        spills: bool,
    },
    StopOverflow,

    // Other programs.
    EndOrphans {
        held: u64,
    },
    CloseOthers {
        needed: u64,
    },
    CloseOrLimitOthers,
    DropThePageCache,
    CloseOthersIfItFits {
        alone: u64,
    },

    // The program itself.
    NeedLess(Asker),
    Shrink(Part),
    SmallerWeights,
    CheckTheSize {
        is_traced: bool,
    },
    OneRankForEachCard(Asker),
    ExpandableSegments,
    ExpandableSegmentsIfUnused {
        more_than: u64,
    },
    PinLess,
    GiveItsSize(Option<MeminfoReader>),
    FixTheLine(String),
    DropTheGraph(String),
    RestartWhenUnhealthy {
        has_group: bool,
    },

    // Finding out more.
    Trace,
    Fit,
    CompareWithBaseline,
    LookForALeak,
    LookForAnotherLimit,
    LookForADriverFault,
    LookAtHostMemory,
    ReadItsOutput,
    AppliesIfItRanOut,
    CheckThePreload,
    AskAgain,

    // Nothing to change.
    AllWereGranted,
    ErrorWasCaught,
    ProbingIsRoutine,
    SpillIsSlow {
        spilled: u64,
    },
    StartsByItself,
}

impl From<Advice> for Step {
    fn from(advice: Advice) -> Self {
        Self::with([], advice)
    }
}

impl Step {
    pub(super) fn with(flags: impl IntoIterator<Item = Flag>, advice: Advice) -> Self {
        Self {
            advice,
            flags: flags.into_iter().collect(),
            commands: Vec::new(),
            sure: false,
        }
    }

    pub(super) fn sure_if(self, sure: bool) -> Self {
        Self { sure, ..self }
    }

    /// A later member's flags cannot loosen a living group's limits, so they become a `set`.
    pub(super) fn aim_at(&mut self, group: &str) {
        let is_the_groups =
            |flag: &Flag| matches!(flag, Flag::Setting(key, _) if Key::OF_GROUP.contains(key));
        if !self.flags.is_empty() && self.flags.iter().all(is_the_groups) {
            let (group, flags) = (group.into(), std::mem::take(&mut self.flags));
            self.commands.push(Command::Set { group, flags });
        }
    }
}
