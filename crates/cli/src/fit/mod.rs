//! Finding the smallest limit under which a command succeeds, or the largest value.

mod failure;
mod forecast;
mod limit;
mod search;
mod tries;
mod vary;

use vramcap_core::units::Kind;
use vramcap_core::units::{Human, MIB};
use vramcap_report::{Device, Report};

pub use forecast::Forecast;
pub use search::{Answer, largest_value, smallest_limit};
pub use tries::{Stop, Summary, Tries};
pub use vary::Vary;

/// The most of `figure` on any card.
pub fn most(report: &Report, figure: impl Fn(&Device) -> u64) -> u64 {
    report.devices.iter().map(figure).max().unwrap_or(0)
}

pub fn peak(report: &Report) -> u64 {
    most(report, |device| device.peak)
}

/// How the command came to succeed with clearly less memory than at first, if it did.
pub fn adaptation(first: &Report, later: &Report) -> Option<String> {
    let fell = |figure: &dyn Fn(&Device) -> u64| {
        let noise = (peak(first) / 50).max(4 * MIB);
        most(later, figure).saturating_add(noise) < most(first, figure)
    };
    let rose = |figure: fn(&Device) -> u64| most(later, figure) > most(first, figure);
    let outside_pools = |device: &Device| {
        let pool = device.peak_makeup.by_kind.get(Kind::Pool.name());
        device.peak.saturating_sub(pool.copied().unwrap_or(0))
    };
    let (how, price) = if !fell(&|device| device.peak) {
        return None;
    } else if rose(|device| device.spilled_peak) {
        ("spills to host memory", "it is slower")
    } else if rose(|device| device.refusals) {
        ("makes do when it is refused", "it may be slower")
    } else if fell(&outside_pools) {
        (
            "sizes itself from what it is shown",
            "it has a smaller cache or workspace, which is not what it needs to run well",
        )
    } else {
        (
            "keeps an idle pool, or sizes itself from what it is shown",
            "it may be slower",
        )
    };
    Some(format!(
        "the command {how}: its peak fell from {} to {}. Under a lower limit {price}",
        Human(peak(first)),
        Human(peak(later))
    ))
}
