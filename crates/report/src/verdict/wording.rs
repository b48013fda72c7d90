//! The words of every step, for a terminal and for the JSON.

use std::fmt::{self, Display};

use serde::{Serialize, Serializer};
use vramcap_core::settings::{Key, SYSTEM_FILE};
use vramcap_core::units::{Human, Size};

use super::asker::Asker;
use super::step::{Advice, Command, Flag, MeminfoReader, Need, Step};
use crate::Part;

const EXPANDABLE: &str = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True";
const LEAK: &str = "If it never levels off it is a leak, which outgrows any setting";
const TRACE: &str = "in Python, `--trace` names the line";
const CLOSE: &str = "(`nvidia-smi` lists those it can see)";

/// Advice that goes with a flag, a command or a variable follows "Try `...`:", so it has no capital.
fn words(advice: &Advice) -> String {
    use Advice::*;
    let only_if = |condition: bool, text: &'static str| if condition { text } else { "" };
    match advice {
        HigherLimit(Need::Request) => "this covers that request. If it asks for more later, `vramcap fit` finds its whole need.".into(),
        HigherLimit(Need::StillGrowing) => "this covers that request. It was still growing, so it will do only if it needs little more; `vramcap fit` finds out.".into(),
        HigherLimit(Need::Unknown) => "that will do if its whole need fits the card; `vramcap fit` then finds the least.".into(),
        NoLimit { spills } => format!(
            "no refusal shows its whole need, so let it run, and read the peak off `--report`.{}",
            only_if(*spills, " What the card has no room for goes to host memory, which will do if the whole overflow is within this.")
        ),
        RaiseProcessLimit(limit) => format!(
            "That process had a limit of {} to itself, below its group's: raise it where it was set (a nested `vramcap run`, VRAMCAP_LIMIT or the C API).",
            Human(*limit)
        ),
        RaiseUserBudget(limit) => format!(
            "All of the user's programs share {}: end one of them, or ask for more in {SYSTEM_FILE}.",
            Human(*limit)
        ),
        OwnReserve => "it then waits until that much is its own, which will do if it asks for no more.".into(),
        IgnoreManaged => "it is then not counted, and the driver moves what does not fit to the host, if it can (WSL's cannot).".into(),
        Spill { need, may_lack_host_memory } => format!(
            "the overflow goes to host memory, which is slower.{}{}",
            only_if(*need != Need::Request, " That will do if the whole overflow is within this."),
            only_if(*may_lack_host_memory, " It rests on this, that the driver offers that much: `vramcap doctor` tells.")
        ),
        SpillSmallerRequests => "this lets a request of that size spill.".into(),
        SpillOnLinux(bound) => format!(
            "On native Linux with a recent driver, `--spill {}` puts the overflow in host memory. This driver offers none for such a request.",
            Size::Bytes(*bound)
        ),
        ShowSpill => "if it gave up for lack of memory, and host memory can make up the difference, it is then shown that too.".into(),

        Slack { hidden } => format!(
            "if it sizes itself from what it is shown, this keeps {} out of its sight for later.",
            Human(*hidden)
        ),
        SlackOrElse { hidden, otherwise } => format!(
            "{}; if not, {}",
            words(&Slack { hidden: *hidden }).trim_end_matches('.'),
            words(otherwise)
        ),
        ShownNoMore(and) => format!("it is then shown no more than before, and {}", words(and)),
        ShareTheCard { left, spills } => format!(
            "it is then shown only the {} that it can have, {}",
            Human(*left),
            match spills {
                true => "and if its size is fixed the overflow goes to host memory (where spill works).",
                false => "which helps if it sizes itself from that.",
            }
        ),
        StopOverflow => "this stops the overflow. What the card has no room for is then refused, so a program that cannot do with less fails instead.".into(),

        EndOrphans { held } => format!(
            "if `vramcap status` still lists that and nobody needs it, this gives {} back.",
            Human(*held)
        ),
        CloseOthers { needed } => format!("Or close them {CLOSE}: it needs at least {} back.", Human(*needed)),
        CloseOrLimitOthers => format!("Close them {CLOSE}, or give each a `--limit`."),
        DropThePageCache => "The driver does not always take memory back from the page cache. Empty that, as root, and try again: `sync; echo 3 >/proc/sys/vm/drop_caches`.".into(),
        CloseOthersIfItFits { alone } => format!(
            "Closing other programs helps only if the whole is under {}. Headroom helps only a program that takes a share of the card's total.",
            Human(*alone)
        ),

        Shrink(Part::Activations) => "Activations are the largest part: use a smaller batch (`vramcap fit --vary` finds the largest that fits) or gradient checkpointing, and `torch.no_grad()` where nothing is trained.".into(),
        Shrink(Part::Optimizer) => "The optimiser's state is the largest part: use a smaller optimiser, such as 8-bit Adam or Adafactor, or train fewer weights, as LoRA does.".into(),
        Shrink(Part::Gradients) => "Gradients are the largest part: train fewer weights, as LoRA does, or keep them in 16 bits.".into(),
        Shrink(Part::Weights) => "Weights are the largest part: load them in 16 bits or quantised, or spread them over several cards.".into(),
        Shrink(Part::Other) | NeedLess(Asker::PyTorch) => "To need less: use a smaller batch (`vramcap fit --vary` finds the largest that fits), mixed precision or gradient checkpointing.".into(),
        NeedLess(Asker::TensorRt) => "To need less: stream the weights (TensorRT's weight streaming), quantise, or use a smaller batch or shape range.".into(),
        NeedLess(Asker::Ggml) => "To need less: use a shorter context, fewer layers on the GPU, or a smaller quantisation.".into(),
        NeedLess(Asker::Other) => "To need less: use a smaller batch or input, or quantise the model; TensorRT also has weight streaming.".into(),
        SmallerWeights => "If the weights do not fit, use a quantised checkpoint, or a larger card.".into(),
        CheckTheSize { is_traced: true } => "No setting helps. Check how the size is computed.".into(),
        CheckTheSize { is_traced: false } => format!("No setting helps. Check how the size is computed; {TRACE}."),
        OneRankForEachCard(Asker::PyTorch) => "Keep each rank on its own card: call `torch.cuda.set_device(local_rank)` first, and give `torch.load` a `map_location`.".into(),
        OneRankForEachCard(_) => "Keep each rank on its own card: choose the device before the first allocation, or give each its own CUDA_VISIBLE_DEVICES.".into(),
        ExpandableSegments => "PyTorch can then give the gaps back, and use them for any size.".into(),
        ExpandableSegmentsIfUnused { more_than } => format!(
            "if PyTorch's own error shows more than {} \"reserved but unallocated\", its cache is fragmented, and this cures that.",
            Human(*more_than)
        ),
        PinLess => "No setting of vramcap gives more. Pin less (PyTorch: pin_memory=False), or give the host or container more memory; WSL allows little to be pinned.".into(),
        GiveItsSize(Some(MeminfoReader::LlamaCpp)) => "Tell it how much to take: a shorter context (`--ctx-size`), or a smaller quantisation.".into(),
        GiveItsSize(Some(MeminfoReader::Vllm)) => "Tell it how much to take: `--gpu-memory-utilization 0.85` or lower, or `--kv-cache-memory-bytes`.".into(),
        GiveItsSize(None) => "If it has a setting for how much memory to take, use that: no limit changes /proc/meminfo.".into(),
        FixTheLine(line) => format!("{LEAK}: free what {line} allocates, or stop keeping it."),
        DropTheGraph(line) => format!("Keep `.item()` or `.detach()` of what comes from {line}, or run that under `torch.no_grad()` if nothing is trained there."),
        RestartWhenUnhealthy { has_group: true } => format!("{LEAK}: restart it when `vramcap health` fails for its group; {TRACE}."),
        RestartWhenUnhealthy { has_group: false } => format!("{LEAK}: run it with `--group NAME`, and restart it when `vramcap health NAME` fails; {TRACE}."),

        Trace => "To see which lines hold the memory, and whether one keeps growing, add `--trace`.".into(),
        Fit => "`vramcap fit -- CMD` finds the smallest limit that it runs under.".into(),
        CompareWithBaseline => "Compare it with a run that passed: `vramcap explain REPORT --baseline EARLIER` says what grew, and by which line if both were run with `--trace`.".into(),
        LookForALeak => "Unless that was loading or warming up, look for a leak: `explain` lists who held the memory, and with `--trace` which line.".into(),
        LookForAnotherLimit => "Another program may have held the memory for a moment, or a cgroup or MPS limit is in force: `vramcap doctor` shows those.".into(),
        LookForADriverFault => "WSL can report a full card this way, and so can a fault in the driver or in an earlier kernel: see `dmesg` and `vramcap doctor`.".into(),
        LookAtHostMemory => "If nobody killed it, the host may have run out of memory: see `dmesg`.".into(),
        ReadItsOutput => "Look for the cause in the command's own output.".into(),
        AppliesIfItRanOut => "If its own output shows an out-of-memory error, what follows applies; if not, the refusal was routine.".into(),
        CheckThePreload => "If the command does use one, it drops LD_PRELOAD (sudo, ssh and docker do) or found no GPU: put `vramcap run` next to the program itself, and see `vramcap doctor`.".into(),
        AskAgain => "Ask again in a moment: `vramcap run` renews its report every second, unless it was killed.".into(),

        AllWereGranted => "Nothing needs changing: each request was granted when it was made again.".into(),
        ErrorWasCaught => "Nothing needs changing: the program caught the error, and went on without that memory.".into(),
        ProbingIsRoutine => "Nothing needs changing. Autotuners and allocators probe by asking for too much; TensorRT skips such tactics, so its engine may be slower than with more memory.".into(),
        SpillIsSlow { spilled } => format!("Spilled memory is slow. For full speed it needs {} more on the card.", Human(*spilled)),
        StartsByItself => "While its `vramcap run` lives, it starts by itself once there is room. A smaller `--reserve` may start sooner.".into(),
    }
}

/// None for no items.
fn joined(items: &[impl Display], separator: &str) -> Option<String> {
    let each: Vec<String> = items.iter().map(ToString::to_string).collect();
    (!each.is_empty()).then(|| each.join(separator))
}

impl Display for Flag {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting(key, value) => write!(out, "--{} {value}", key.flag()),
            Self::ShowSpill => out.write_str("--show-spill"),
            Self::Queue => out.write_str("--queue"),
        }
    }
}

impl Display for Command {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, rest) = match self {
            Self::Set { group, flags } => (format!("vramcap set {group}"), joined(flags, " ")),
            Self::Kill(pids) => ("kill".into(), joined(pids, " ")),
        };
        write!(out, "{start} {}", rest.unwrap_or_default())
    }
}

/// A step as `explain --json` gives it.
#[derive(Serialize)]
struct Worded {
    flags: Option<String>,
    command: Option<String>,
    /// A variable to give the program, as `NAME=VALUE`.
    environment: Option<String>,
    sure: bool,
    text: String,
}

impl From<&Step> for Worded {
    fn from(step: &Step) -> Self {
        let mut text = words(&step.advice);
        let is_advertise = |it: &Flag| matches!(it, Flag::Setting(Key::Advertise, _));
        let changes_the_total = |it: &Command| matches!(it, Command::Set { flags, .. } if flags.iter().any(is_advertise));
        if step.commands.iter().any(changes_the_total) {
            text += " A program that has sized itself already must be restarted for that.";
        }
        let is_for_pytorch = matches!(
            step.advice,
            Advice::ExpandableSegments | Advice::ExpandableSegmentsIfUnused { .. }
        );
        Self {
            flags: joined(&step.flags, " "),
            command: joined(&step.commands, " && "),
            environment: is_for_pytorch.then(|| EXPANDABLE.into()),
            sure: step.sure,
            text,
        }
    }
}

impl Serialize for Step {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        Worded::from(self).serialize(out)
    }
}

impl Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let it = Worded::from(self);
        let to_try: Vec<_> = [it.command, it.environment, it.flags]
            .into_iter()
            .flatten()
            .collect();
        match joined(&to_try, "` and `") {
            Some(to_try) => write!(out, "Try `{to_try}`: {}", it.text),
            None => out.write_str(&it.text),
        }
    }
}
