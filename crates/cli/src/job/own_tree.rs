//! Tells a run's own processes from the rest of a named group, which other runs may share.
//!
//! They get a nest with no limit. Unlike a look at /proc, it misses no process however short its life.

use vramcap_core::settings::Settings;
use vramcap_report::{RefusalGroup, Report};

use super::Job;
use super::nesting::add_nest;

pub struct OwnTree {
    nest: String,
}

impl OwnTree {
    /// None for a run that has a ledger to itself anyway: one with no named group, or inside another.
    pub fn mark(settings: &mut Settings) -> Option<Self> {
        (settings.group.is_some() && settings.enclosing.is_empty()).then(|| Self {
            nest: add_nest(settings),
        })
    }

    /// The group's report, with only this run's processes and refusals.
    pub fn part_of(&self, group: &Report, job: &Job) -> Option<Report> {
        let mut ledgers = job.chain().links.iter().map(|it| &it.ledger);
        let own = Report::of(ledgers.find(|it| it.name() == Some(&self.nest))?).ok()?;
        let mut report = group.clone();
        report.processes = own.processes;
        report.devices.retain_mut(|device| {
            let Some(own) = own.devices.iter().find(|it| it.uuid == device.uuid) else {
                return false;
            };
            // The group's entry is kept, as it has the whole group's use at that moment.
            let is_own = |refusal: &RefusalGroup| {
                let mut kinds = own.refusal_groups.iter().map(|it| (it.size, &it.caller));
                kinds.any(|it| it == (refusal.size, &refusal.caller))
            };
            device.refusal_groups.retain(is_own);
            (device.snapshot.refusals, device.last_free) = (own.refusals, own.last_free);
            true
        });
        Some(report)
    }
}
