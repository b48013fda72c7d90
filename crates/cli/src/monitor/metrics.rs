//! The groups' figures in Prometheus's text format.

use std::collections::BTreeMap;

use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, Result, TextEncoder};
use vramcap_core::units::Kind;
use vramcap_report::Snapshot;

use super::health::Checkup;
use super::listing::{Listing, User};
use super::snapshot::Group;

/// Members beyond this many labels are summed up, so that the number of series is bounded.
const MOST_LABELS: usize = 16;
const MOST_WAITERS: usize = 128;
const OTHER_LABELS: &str = "(others)";
const STATE_DIR: &str = "state_dir";

type DeviceGauge = (&'static str, &'static str, fn(&Snapshot) -> u64);

const DEVICE_GAUGES: [DeviceGauge; 9] = [
    (
        "reserve_bytes",
        "Device memory that other groups may not take.",
        |device| device.reserve,
    ),
    (
        "used_bytes",
        "Device memory that the group holds.",
        |device| device.used,
    ),
    (
        "limit_bytes",
        "The ceiling that is enforced; the whole card with no cap.",
        |device| device.limit,
    ),
    (
        "peak_bytes",
        "The highest use since the group began.",
        |device| device.peak,
    ),
    (
        "advertised_bytes",
        "The total that programs are shown.",
        |device| device.total,
    ),
    ("device_bytes", "The real size of the device.", |device| {
        device.real_total
    }),
    (
        "spilled_bytes",
        "Host memory that stands in for device memory.",
        |device| device.spilled,
    ),
    (
        "spilled_peak_bytes",
        "The most that was spilled at once.",
        |device| device.spilled_peak,
    ),
    (
        "largest_refused_bytes",
        "The largest request that was refused.",
        |device| device.largest_refused,
    ),
];

type Labels<'a> = [(&'static str, &'a str)];

/// Made anew for each scrape, so that a group's series end with it.
#[derive(Default)]
struct Metrics {
    registry: Registry,
    gauges: BTreeMap<&'static str, GaugeVec>,
    counters: BTreeMap<&'static str, IntCounterVec>,
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("vramcap")
}

impl Metrics {
    fn set(&mut self, name: &'static str, help: &str, labels: &Labels, value: u64) -> Result<()> {
        let (names, values): (Vec<&str>, Vec<&str>) = labels.iter().copied().unzip();
        if !self.gauges.contains_key(name) {
            let gauge = GaugeVec::new(options(name, help), &names)?;
            self.registry.register(Box::new(gauge.clone()))?;
            self.gauges.insert(name, gauge);
        }
        self.gauges[name]
            .with_label_values(&values)
            .set(value as f64);
        Ok(())
    }

    fn count(&mut self, name: &'static str, help: &str, labels: &Labels, count: u64) -> Result<()> {
        let (names, values): (Vec<&str>, Vec<&str>) = labels.iter().copied().unzip();
        if !self.counters.contains_key(name) {
            let counter = IntCounterVec::new(options(name, help), &names)?;
            self.registry.register(Box::new(counter.clone()))?;
            self.counters.insert(name, counter);
        }
        self.counters[name].with_label_values(&values).inc_by(count);
        Ok(())
    }

    fn add_queue(&mut self, user: &User, labels: &Labels) -> Result<()> {
        for job in user.queue.iter().take(MOST_WAITERS) {
            let (position, priority) = (job.position.to_string(), job.priority.to_string());
            let own = [
                ("position", &*position),
                ("group", &job.group),
                ("label", &job.label),
                ("priority", &priority),
                ("awaited", &job.awaited),
            ];
            self.set(
                "queued_reserve_bytes",
                "What a job in the queue asks for.",
                &[labels, &own].concat(),
                job.reserve,
            )?;
        }
        for (cause, count) in &user.steps_aside {
            let labels = [labels, &[("cause", cause)]].concat();
            self.count(
                "steps_aside_total",
                "Preemptible jobs that have stepped aside.",
                &labels,
                *count,
            )?;
        }
        for job in &user.stepped_aside {
            let own = [
                ("group", &*job.group),
                ("label", &job.label),
                ("reason", &job.reason),
            ];
            let help = "When one of the latest jobs to step aside did so.";
            self.set(
                "stepped_aside_timestamp_seconds",
                help,
                &[labels, &own].concat(),
                job.at_unix_ms / 1000,
            )?;
        }
        Ok(())
    }

    /// These are about every user, and so always have that label.
    fn add_machine(&mut self, listing: &Listing) -> Result<()> {
        for user in &listing.users {
            for share in &user.devices {
                let labels = [("user", &*user.name), ("device", &share.uuid)];
                let gauges = [
                    (
                        "user_used_bytes",
                        "What all of a user's processes hold.",
                        Some(share.used),
                    ),
                    (
                        "user_weight_bytes",
                        "What they hold or their groups have reserved.",
                        Some(share.weight),
                    ),
                    (
                        "user_budget_bytes",
                        "The most that the machine's policy lets them hold.",
                        share.budget,
                    ),
                    (
                        "user_reserve_bytes",
                        "What the machine's policy keeps for them.",
                        Some(share.reserve),
                    ),
                ];
                for (name, help, figure) in gauges {
                    figure.map_or(Ok(()), |it| self.set(name, help, &labels, it))?;
                }
                let help = "Requests of a user's processes that were refused.";
                self.count("user_refusals_total", help, &labels, share.refusals)?;
            }
        }
        for job in listing.line.iter().take(MOST_WAITERS) {
            let labels = [
                ("position", &*job.position.to_string()),
                ("user", &job.user),
            ];
            let help = "What the job at this place in the machine's line asks for.";
            self.set("line_bytes", help, &labels, job.reserve)?;
        }
        Ok(())
    }

    fn set_health(&mut self, labels: &Labels, is_healthy: bool) -> Result<()> {
        self.set(
            "healthy",
            "1 if /healthz passes the group.",
            labels,
            is_healthy.into(),
        )
    }

    fn add_group(&mut self, found: &Checkup, labels: &Labels) -> Result<()> {
        let group = &found.group;
        self.set_health(labels, found.complaint.is_none())?;
        self.set(
            "members",
            "Living processes in the group.",
            labels,
            group.members.len() as u64,
        )?;
        let help = "1 if every process that used the GPU has ended, while the group lives on.";
        self.set(
            "workers_ended",
            help,
            labels,
            group.workers_have_ended.into(),
        )?;
        self.set(
            "waiting",
            "Jobs that wait for a reserve.",
            labels,
            group.waiting.len() as u64,
        )?;
        let help = "Seconds of the health window that have an unrecovered refusal.";
        self.set(
            "unrecovered_refusal_seconds",
            help,
            labels,
            found.unrecovered_seconds as u64,
        )?;
        for device in &group.devices {
            self.add_device(
                group,
                device,
                &[labels, &[("device", &device.uuid)]].concat(),
            )?;
        }
        Ok(())
    }

    fn add_device(&mut self, group: &Group, device: &Snapshot, labels: &Labels) -> Result<()> {
        for (name, help, figure) in DEVICE_GAUGES {
            self.set(name, help, labels, figure(device))?;
        }
        let help = "Requests refused by vramcap or the driver, recovered or not.";
        self.count("refusals_total", help, labels, device.refusals)?;
        let index = device.index.to_string();
        let info = [labels, &[("index", &index), ("name", &device.name)]].concat();
        self.set(
            "device_info",
            "The index and name that nvidia-smi shows for the device.",
            &info,
            1,
        )?;
        for kind in Kind::ALL.map(Kind::name) {
            let bytes = device.used_by_kind.get(kind).copied().unwrap_or(0);
            let help = "Device memory that the group holds, by kind.";
            self.set(
                "used_by_kind_bytes",
                help,
                &[labels, &[("kind", kind)]].concat(),
                bytes,
            )?;
        }
        for (label, bytes) in by_label(group, device) {
            let help = "Device memory that the members with this label hold.";
            self.set(
                "member_used_bytes",
                help,
                &[labels, &[("label", label)]].concat(),
                bytes,
            )?;
        }
        Ok(())
    }
}

/// The members come largest first, so those keep their own labels.
fn by_label<'a>(group: &'a Group, device: &Snapshot) -> BTreeMap<&'a str, u64> {
    let mut sums = BTreeMap::<&str, u64>::new();
    for member in &group.members {
        if let Some(holding) = member.devices.iter().find(|it| it.uuid == device.uuid) {
            let has_room = sums.len() < MOST_LABELS || sums.contains_key(&*member.label);
            let sum = sums
                .entry(if has_room {
                    &member.label
                } else {
                    OTHER_LABELS
                })
                .or_default();
            *sum = sum.saturating_add(holding.used);
        }
    }
    sums
}

/// A group that could not be read has only `vramcap_healthy`, at 0.
pub fn render(listing: &Listing, with_user: bool) -> Result<String> {
    let mut metrics = Metrics::default();
    let version = [("version", env!("CARGO_PKG_VERSION"))];
    metrics.set("build_info", "The version of vramcap.", &version, 1)?;
    let help = "1 if the machine's policy can be read, or there is none.";
    metrics.set(
        "policy_valid",
        help,
        &[],
        listing.policy_error.is_none().into(),
    )?;
    let mut namesakes = BTreeMap::<(&str, &str), usize>::new();
    let groups = listing
        .groups
        .iter()
        .map(|it| (&*it.group.name, &*it.group.user));
    let unreadable = listing.unreadable.iter().map(|it| (&*it.name, &*it.user));
    for key in groups.chain(unreadable) {
        *namesakes.entry(key).or_default() += 1;
    }
    // One user may have a group of the same name in several state folders.
    let labels = |group, user, folder| {
        let folder = if namesakes[&(group, user)] > 1 {
            folder
        } else {
            ""
        };
        let mut all = vec![("group", group), ("user", user), (STATE_DIR, folder)];
        all.truncate(if with_user { 3 } else { 1 });
        all
    };
    for found in &listing.groups {
        metrics.add_group(
            found,
            &labels(&found.group.name, &found.group.user, &found.state_dir),
        )?;
    }
    for user in &listing.users {
        metrics.add_queue(user, &[("user", &*user.name)][..with_user.into()])?;
    }
    metrics.add_machine(listing)?;
    for unreadable in &listing.unreadable {
        let labels = labels(&unreadable.name, &unreadable.user, &unreadable.state_dir);
        metrics.set_health(&labels, false)?;
    }
    // The registry wants the same labels on every series of a metric, and Prometheus does not.
    let mut families = metrics.registry.gather();
    for series in families.iter_mut().flat_map(|it| it.mut_metric()) {
        let mut labels = series.take_label();
        labels.retain(|it| it.name() != STATE_DIR || !it.value().is_empty());
        series.set_label(labels);
    }
    TextEncoder::new().encode_to_string(&families)
}
