//! The findings, for a terminal.

use std::io::{self, Write};

use vramcap_core::overhead::LAUNCH_ALLOWANCE;
use vramcap_core::settings::{Key, SYSTEM_FILE};
use vramcap_core::units::printable;
use vramcap_core::units::{Human, Size};

use super::{CAP, Device, Driver, Findings, MPS_LIMIT, SpillFinding, Status, names};

pub fn write(out: &mut impl Write, found: &Findings) -> io::Result<()> {
    let mut sections = Vec::new();
    sections.extend(found.driver.iter().map(|it| driver(it, found)));
    sections.extend(found.devices.iter().map(|it| device(it, found)));
    sections.extend([
        routes(found),
        spill(found),
        settings(found),
        policy(found),
        warnings(found),
    ]);
    for lines in sections.iter().filter(|lines| lines.len() > 1) {
        writeln!(out, "{}", printable(&lines[0]))?;
        for line in &lines[1..] {
            writeln!(out, "  {}", printable(line.trim_end()))?;
        }
        writeln!(out)?;
    }
    for problem in found.other_versions.iter().chain(&found.problems) {
        writeln!(out, "{}", printable(problem))?;
    }
    if found.driver.is_none() {
        writeln!(out, "To try vramcap with no GPU, add --simulate 12GiB.")?;
    } else if found.problems.is_empty() {
        writeln!(out, "The cap holds on every route that was tried.")?;
    }
    Ok(())
}

fn driver(driver: &Driver, found: &Findings) -> Vec<String> {
    let version = driver.version.as_deref().unwrap_or("with no NVML");
    let remarks = [
        driver.library.clone(),
        (driver.simulated).then(|| "This is the simulated card, and says nothing of a GPU.".into()),
        Some(format!("WSL: {}", if driver.wsl { "yes" } else { "no" })),
        (found.mps_limit.as_ref())
            .map(|limit| format!("An MPS limit applies as well: {MPS_LIMIT}={limit}")),
    ];
    let title = format!("Driver {version}, CUDA {}", driver.cuda_version);
    [title]
        .into_iter()
        .chain(remarks.into_iter().flatten())
        .collect()
}

fn device(device: &Device, found: &Findings) -> Vec<String> {
    let card = &device.card;
    let others = match card.others {
        Some(bytes) => format!("Other programs hold {} now", Human(bytes)),
        None => "NVML does not say what other programs hold".into(),
    };
    let headroom = match device.suggested_headroom {
        Some(bytes) => format!(": use --headroom {}", Size::Bytes(bytes)),
        None => String::new(),
    };
    let mut lines = vec![
        format!("GPU {}: {}, {}", card.index, card.name, Human(card.total)),
        card.uuid.clone(),
        format!("{others}{headroom}."),
    ];
    if card.integrated {
        lines.push(
            "Its memory is the machine's: pinned memory is charged, and nothing spills.".into(),
        );
    }
    if let Some((limit, shown)) = device.limit.map(Human).zip(device.shown.map(Human)) {
        lines.push(format!(
            "With these settings a job is shown {shown}, and limited to {limit}."
        ));
    }
    if let Some(limit) = card.cgroup_limit.map(Human) {
        lines.push(format!(
            "NVIDIA's own limit of {limit} applies to this cgroup as well."
        ));
    }
    let overhead = found
        .settings
        .iter()
        .find(|it| it.name == Key::Overhead.name());
    let fixed = overhead
        .and_then(|it| it.value.as_ref())
        .filter(|it| *it != "auto");
    lines.extend(device.per_process_figure.map(|trusted| match fixed {
        Some(size) => format!("Each context is charged {size}, whatever the driver really takes."),
        None if trusted => {
            "NVML's per-process figure is trusted, so all of the driver's overhead is charged.".into()
        }
        None => format!(
            "No trusted per-process figure: contexts and modules are measured as they load, and \
             each context that has code is charged up to {} for its launches.",
            Human(LAUNCH_ALLOWANCE)
        ),
    }));
    lines
}

fn warnings(found: &Findings) -> Vec<String> {
    let title = "Warnings, for a job with these settings that uses every GPU".into();
    [vec![title], found.warnings.clone()].concat()
}

fn routes(found: &Findings) -> Vec<String> {
    let rows = found.routes.iter().map(|finding| {
        let status = match finding.status {
            Status::Holds => "holds",
            Status::Escapes => "ESCAPES",
            Status::Failed => "FAILED",
            Status::NotTried => "not tried",
        };
        let detail = finding.detail.as_ref();
        let detail = detail.map_or(String::new(), |detail| format!(": {detail}"));
        format!("{status:10} {}{detail}", names(finding.route).1)
    });
    let title = format!(
        "Routes, each asked for {} under a cap of {}",
        Human(2 * CAP),
        Human(CAP)
    );
    [title].into_iter().chain(rows).collect()
}

fn spill(found: &Findings) -> Vec<String> {
    let row = |finding: &SpillFinding| {
        let largest = Human(finding.largest);
        let result = match finding.largest {
            _ if finding.error.is_some() => "FAILED".into(),
            _ if finding.tried_up_to == 0 => format!("not tried: that takes {}", Human(CAP)),
            0 => "does not work here".into(),
            bytes if bytes < finding.tried_up_to => format!("works up to {largest}"),
            _ => format!("works for {largest}, the most that was tried"),
        };
        format!("{:16} {result}", names(finding.kind).1)
    };
    let rows = found.spill.iter().map(row);
    ["Spill to host memory".into()]
        .into_iter()
        .chain(rows)
        .collect()
}

fn settings(found: &Findings) -> Vec<String> {
    let rows = found.settings.iter().filter_map(|setting| {
        let (name, value) = (setting.name, setting.value.as_ref()?);
        Some(format!("{name:12} {value}  ({})", setting.origin))
    });
    ["Settings".into()].into_iter().chain(rows).collect()
}

fn policy(found: &Findings) -> Vec<String> {
    let lines = found.policy.iter().flat_map(|policy| {
        let title = format!(
            "The budget of user {}, for all of their programs together",
            policy.user
        );
        let rows = policy
            .settings
            .iter()
            .map(|(name, value)| format!("{name:12} {value}  ({SYSTEM_FILE})"));
        [title].into_iter().chain(rows)
    });
    lines.collect()
}
