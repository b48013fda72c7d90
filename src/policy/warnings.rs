//! Settings that are valid, and do not do what whoever wrote them must have meant.

use tracing::warn;
use vramcap_core::budget::{Budget, UNLIMITED};
use vramcap_core::ledger::Ledger;
use vramcap_core::per_device::Selector;
use vramcap_core::settings::{Key, Settings};
use vramcap_core::size::{Human, MIB};

use super::device::{Card, Cards};
use super::limits::Budgets;

/// No context is this small.
const LEAST_USEFUL_LIMIT: u64 = 16 * MIB;
/// Flags of `run` that can be variables too, and that only `run` can act on.
const GATES: [&str; 2] = ["VRAMCAP_FAIL_IF_PEAK", "VRAMCAP_STRICT"];

/// Once for the whole group.
fn say(ledger: &Ledger, warning: String) {
    if tracing::enabled!(tracing::Level::WARN) && ledger.is_first_to_say(&warning) {
        warn!("{warning}");
    }
}

pub fn when_cuda_starts(settings: &Settings, budgets: &Budgets, cards: &Cards, ledger: &Ledger) {
    let is_wanted =
        settings.group.is_some() || settings.report.is_some() || settings.reserve != <_>::default();
    if !is_wanted
        && budgets
            .all()
            .iter()
            .all(|budget| *budget == Budget::default())
    {
        say(ledger, "no setting is given, so nothing is capped; set VRAMCAP_LIMIT, or VRAMCAP_LIMIT=none to watch".into());
    }
    for gate in GATES
        .iter()
        .filter(|name| std::env::var_os(name).is_some_and(|it| !it.is_empty()))
    {
        say(
            ledger,
            format!("{gate} has no effect here: only `vramcap run` checks it"),
        );
    }
    for (key, device) in settings.budget.selectors() {
        let key = key.name();
        match cards.installed() {
            Some(cards) if cards.iter().any(|card| device.matches(card)) => {}
            Some(_) => say(
                ledger,
                format!("{key} names device {device}, and there is none such"),
            ),
            None if matches!(device, Selector::Index(_)) => say(
                ledger,
                format!(
                    "{key} names device {device}, which without NVML cannot be told for certain; name it by its UUID"
                ),
            ),
            None => {}
        }
    }
}

pub fn when_card_is_used(budgets: &Budgets, card: &Card) {
    let (identity, limits, all) = (card.identity(), budgets.own(card), budgets.all());
    let (index, total) = (identity.index, Human(identity.real_total));
    for key in [Key::Limit, Key::Headroom, Key::Advertise] {
        let given = all
            .iter()
            .find(|it| it.selectors().any(|(named, _)| named == key));
        if let Some(given) = given.filter(|_| !all.iter().any(|it| it.covers(key, &identity))) {
            let (name, value) = (key.name(), given.spell(key));
            say(
                card.ledger,
                format!("{name} {value} does not apply to device {index}, which is in use"),
            );
        }
    }
    let (limit, headroom) = (Human(limits.limit), Human(limits.headroom));
    let warning = match limits.limit {
        _ if limits.headroom >= identity.real_total => {
            format!("headroom {headroom} leaves nothing of device {index}")
        }
        ..LEAST_USEFUL_LIMIT => {
            format!("limit {limit} is too small for any program; k, M and G are KiB, MiB and GiB")
        }
        bytes if bytes > identity.real_total && bytes != UNLIMITED => {
            format!(
                "limit {limit} is more than the {total} of device {index}, so the card is the limit"
            )
        }
        _ => return,
    };
    say(card.ledger, warning);
}
