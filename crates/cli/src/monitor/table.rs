//! A group as lines of text for 80 columns. Names come last, where any width does no harm.

use std::fmt::Display;

use vramcap_core::units::Human;
use vramcap_core::units::printable;
use vramcap_report::Snapshot;

use super::listing::{Listing, User};
use super::machine::InLine;
use super::snapshot::{Group, Holding, Member, Waiting};

pub const NO_DEVICES: &str = "  no process has used a device yet";

/// `triton: 3 members, up 2m 5s, limit 8GiB`.
pub fn title(group: &Group, with_user: bool) -> String {
    let count = group.members.len();
    let plural = if count == 1 { "" } else { "s" };
    let (name, age, settings) = (&group.name, age(group.age_ms / 1000), settings(group));
    let user = if with_user {
        format!(" ({})", group.user)
    } else {
        String::new()
    };
    printable(&format!(
        "{name}{user}: {count} member{plural}, up {age}, {settings}"
    ))
}

/// What each device is made to look like, and what is kept for the group there.
pub fn shown(group: &Group) -> Vec<String> {
    let line = |device: &Snapshot| {
        let reserve = match device.reserve {
            0 => String::new(),
            bytes => format!(", and have a reserve of {}", Human(bytes)),
        };
        format!(
            "  on device {} programs are shown {}{reserve}",
            device.index,
            Human(device.total)
        )
    };
    group.devices.iter().map(line).collect()
}

pub fn waiting(group: &Group) -> Vec<String> {
    let line = |job: &Waiting| {
        let (label, reserve) = (shortened(&printable(&job.label), 20), Human(job.reserve));
        format!(
            "  {label} (pid {}) waits for {reserve}, number {} of its user's jobs",
            job.pid, job.position
        )
    };
    group.waiting.iter().map(line).collect()
}

/// The parts that are about the whole machine, without those that would be empty.
pub fn machine(listing: &Listing, with_user: bool) -> Vec<Vec<String>> {
    let stepped_aside = listing.users.iter().map(|it| stepped_aside(it, with_user));
    let parts = [users(listing), line(&listing.line, with_user)]
        .into_iter()
        .chain(stepped_aside);
    let as_text = |lines: Vec<String>| lines.iter().map(|line| printable(line)).collect();
    parts.filter(|it| it.len() > 1).map(as_text).collect()
}

/// A heading, and a line for each user and card.
fn users(listing: &Listing) -> Vec<String> {
    let line = |[index, used, reserved, budget, refusals, user]: [&dyn Display; 6]| {
        format!("{index:>8} {used:>10} {reserved:>10} {budget:>10} {refusals:>8}  {user}")
    };
    let no_budget = match listing.policy_error {
        Some(_) => "unknown",
        None => "none",
    };
    let mut lines = Vec::new();
    for user in &listing.users {
        for share in &user.devices {
            let unused = share.weight.max(share.reserve) - share.used;
            if share.used > 0 || unused > 0 || share.refusals > 0 {
                let budget = share
                    .budget
                    .map_or(no_budget.into(), |it| Human(it).to_string());
                lines.push(line([
                    &share.index,
                    &Human(share.used),
                    &Human(unused),
                    &budget,
                    &share.refusals,
                    &user.name,
                ]));
            }
        }
    }
    let heading = line([
        &"DEVICE",
        &"USED",
        &"KEPT FREE",
        &"BUDGET",
        &"REFUSALS",
        &"USER",
    ]);
    match lines.is_empty() {
        true => lines,
        false => [vec!["Users:".into(), heading], lines].concat(),
    }
}

/// A heading, and the waiting jobs in order.
fn line(jobs: &[InLine], with_user: bool) -> Vec<String> {
    let mut lines = vec!["Queue:".to_owned()];
    for InLine {
        position,
        user,
        reserve,
        preemptible,
        job,
        ..
    } in jobs
    {
        let mark = if *preemptible { ", preemptible" } else { "" };
        let Some(Waiting {
            label,
            pid,
            group,
            priority,
            waits_for,
            ..
        }) = job
        else {
            lines.push(format!(
                "  {position}. a job of user {user}, for {}{mark}",
                Human(*reserve)
            ));
            continue;
        };
        let whose = if with_user {
            format!(" of user {user}")
        } else {
            String::new()
        };
        lines.push(format!(
            "  {position}. {label} (pid {pid}){whose} in {group}, priority {priority}{mark}"
        ));
        lines.extend((!waits_for.is_empty()).then(|| format!("     waits for {waits_for}")));
    }
    lines
}

/// A heading, and the user's latest jobs to step aside.
fn stepped_aside(user: &User, with_user: bool) -> Vec<String> {
    let mut lines = vec![match with_user {
        true => format!("Stepped aside ({}):", user.name),
        false => "Stepped aside:".into(),
    }];
    let now_ms = vramcap_core::os::unix_ms();
    for job in &user.stepped_aside {
        let ago = age(now_ms.saturating_sub(job.at_unix_ms) / 1000);
        lines.push(format!(
            "  {} (pid {}) in {}, priority {}, {ago} ago",
            job.label, job.pid, job.group, job.priority
        ));
        lines.push(format!("     {}", job.reason));
    }
    lines
}

pub fn settings(group: &Group) -> String {
    if group.settings.is_empty() {
        return "no limit".into();
    }
    let each = group.settings.iter();
    let each: Vec<String> = each.map(|(key, value)| format!("{key} {value}")).collect();
    each.join(", ")
}

fn age(seconds: u64) -> String {
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m {}s", seconds % 60),
        3600..86_400 => format!("{hours}h {}m", minutes % 60),
        _ => format!("{}d {}h", hours / 24, hours % 24),
    }
}

/// A heading, and a line for each device.
pub fn devices(group: &Group) -> Vec<String> {
    if group.devices.is_empty() {
        return vec![NO_DEVICES.into()];
    }
    let line = |[index, used, peak, limit, spilled, refusals, name]: [&dyn Display; 7]| {
        format!("{index:>8} {used:>10} {peak:>10} {limit:>10} {spilled:>10} {refusals:>8}  {name}")
    };
    let mut lines = vec![line([
        &"DEVICE",
        &"USED",
        &"PEAK",
        &"LIMIT",
        &"SPILLED",
        &"REFUSALS",
        &"NAME",
    ])];
    for device in &group.devices {
        let (name, limit) = (printable(&device.name), Human(device.limit));
        let name = name.trim_start_matches("NVIDIA ");
        lines.push(line([
            &device.index,
            &Human(device.used),
            &Human(device.peak),
            if device.capped { &limit } else { &"none" },
            &Human(device.spilled),
            &device.refusals,
            &shortened(name.trim_start_matches("GeForce "), 17),
        ]));
    }
    lines
}

/// A heading, and a line for each member and device; nothing where there are no members.
pub fn members(group: &Group) -> Vec<String> {
    let line = |[pid, used, spilled, device, kind, name]: [&dyn Display; 6]| {
        format!("{pid:>8} {used:>10} {spilled:>10} {device:>7}  {kind:<8}  {name}")
    };
    let describe = |member: &Member, holding: Option<&Holding>| {
        let kinds = holding.iter().flat_map(|holding| &holding.used_by_kind);
        let largest = kinds.max_by_key(|(_, bytes)| **bytes);
        line([
            &member.pid,
            &Human(holding.map_or(0, |holding| holding.used)),
            &Human(holding.map_or(0, |holding| holding.spilled)),
            &holding.map_or("-".into(), |holding| holding.index.to_string()),
            &largest.map_or("-".into(), |(kind, _)| printable(kind)),
            &shortened(&printable(&member.label), 30),
        ])
    };
    let mut lines = Vec::new();
    if !group.members.is_empty() {
        lines.push(line([
            &"PID", &"USED", &"SPILLED", &"DEVICE", &"MOSTLY", &"PROCESS",
        ]));
    }
    for member in &group.members {
        if member.devices.is_empty() {
            lines.push(describe(member, None));
        }
        let holdings = member.devices.iter();
        lines.extend(holdings.map(|holding| describe(member, Some(holding))));
    }
    lines
}

fn shortened(text: &str, width: usize) -> String {
    if text.chars().count() <= width {
        return text.into();
    }
    text.chars().take(width - 1).chain(['…']).collect()
}
