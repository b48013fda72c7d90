//! Settings that are valid, and do not do what whoever wrote them must have meant.

use std::path::Path;

use super::{Budget, FromRun, Key, Limits, Managed, Settings, UNLIMITED, UserBudget};
use crate::units::{Human, Identity, MIB, Selector};

/// No context is this small.
const LEAST_USEFUL_LIMIT: u64 = 16 * MIB;
/// Flags of `run` that can be variables too, and that only `run` can act on.
pub const FAIL_IF_PEAK: &str = "VRAMCAP_FAIL_IF_PEAK";
pub const STRICT: &str = "VRAMCAP_STRICT";

/// `budgets` gives all that bind the process. `installed` gives the machine's cards, if NVML can.
pub fn at_start(
    settings: &Settings,
    budgets: impl Fn() -> Vec<Budget>,
    installed: impl Fn() -> Option<Vec<Identity>>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    let is_wanted =
        settings.group.is_some() || settings.report.is_some() || settings.reserve != <_>::default();
    if budgets().iter().all(Budget::is_empty) {
        if let Some(file) = settings.config.as_deref().filter(|it| is_empty_file(it)) {
            warnings.push(format!(
                "config file {file:?} is empty, so nothing is capped"
            ));
        } else if !is_wanted {
            warnings.push("no setting is given, so nothing is capped; set VRAMCAP_LIMIT, or VRAMCAP_LIMIT=none to watch".into());
        }
    }
    for gate in [FAIL_IF_PEAK, STRICT] {
        if std::env::var_os(gate).is_some_and(|it| !it.is_empty()) {
            warnings.push(format!(
                "{gate} has no effect here: only `vramcap run` checks it"
            ));
        }
    }
    for (key, device) in settings.budget.selectors() {
        let trouble = match installed() {
            Some(cards) if !cards.iter().any(|card| device.matches(card)) => {
                "and there is none such"
            }
            None if matches!(device, Selector::Index(_)) => {
                "which without NVML cannot be told for certain; name it by its UUID"
            }
            _ => continue,
        };
        warnings.push(format!("{} names device {device}, {trouble}", key.name()));
    }
    warnings
}

/// For a card that is in use, on which `budgets` come to `limits`.
pub fn on_card(budgets: &[Budget], limits: &Limits, card: &Identity) -> Vec<String> {
    let (mut warnings, index, total) = (Vec::new(), card.index, Human(card.real_total));
    for key in [Key::Limit, Key::Headroom, Key::Advertise] {
        let names_a_device = |it: &&Budget| it.selectors().any(|(named, _)| named == key);
        if let Some(given) = budgets.iter().find(names_a_device)
            && !budgets.iter().any(|it| it.covers(key, card))
        {
            let (name, value) = (key.name(), given.spell(key));
            warnings.push(format!(
                "{name} {value} does not apply to device {index}, which is in use"
            ));
        }
    }
    if card.is_integrated
        && budgets
            .iter()
            .any(|it| it.bytes(Key::Spill, card) > Some(0))
    {
        warnings.push(format!(
            "spill has no effect on device {index}, whose memory is the machine's own"
        ));
    }
    let (limit, headroom) = (Human(limits.limit), Human(limits.headroom));
    warnings.push(match limits.limit {
        _ if limits.headroom >= card.real_total => {
            format!("headroom {headroom} leaves nothing of device {index}")
        }
        ..LEAST_USEFUL_LIMIT => {
            format!("limit {limit} is too small for any program; k, M and G are KiB, MiB and GiB")
        }
        bytes if bytes > card.real_total && bytes != UNLIMITED => {
            format!(
                "limit {limit} is more than the {total} of device {index}, so the card is the limit"
            )
        }
        _ => return warnings,
    });
    warnings
}

/// For a setting that asks for more than the levels above allow.
pub fn on_ignored(key: Key, value: &str) -> String {
    let key = key.name();
    format!(
        "{key} {value} has no effect: the group's is stricter, and only `vramcap set` can loosen that"
    )
}

/// For a card that is in use.
pub fn on_leaving_its_cards(from_run: &FromRun, card: &Identity) -> Vec<String> {
    let own: Vec<String> = from_run.cards.values().map(u32::to_string).collect();
    let warning = format!(
        "this job was given device {}, and has left that for device {}, where it has no reserve; \
         keep the CUDA_VISIBLE_DEVICES that `vramcap run` starts it with",
        own.join(" and "),
        card.index
    );
    Vec::from_iter((!from_run.is_jobs_card(card)).then_some(warning))
}

/// For a process that has a reserve, given how posting it went.
pub fn on_notice(posted: std::io::Result<()>) -> Vec<String> {
    let warn = |cause| {
        format!("other users will not see this reserve: cannot write a notice in /dev/shm: {cause}")
    };
    Vec::from_iter(posted.err().map(warn))
}

/// As a copy that failed leaves it. `/dev/null`, which asks for no file, is not one.
fn is_empty_file(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|it| it.is_file() && it.len() == 0)
}

pub fn on_managed(settings: &Settings, policy: &UserBudget) -> Vec<String> {
    let warning = "managed memory is charged though managed = \"ignore\" is set, since the machine's \
                   policy gives this user a budget";
    let is_overruled = settings.managed == Managed::Ignore && policy.is_set();
    Vec::from_iter(is_overruled.then(|| warning.into()))
}
