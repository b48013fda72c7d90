//! `vramcap explain`: a report, read out.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use vramcap_core::units::Size;
use vramcap_report::Report;

use crate::exit::PEAK_TOO_HIGH;
use crate::explain::{Changes, html, text};
use crate::flags::SettingFlags;
use crate::monitor::{self, Whereabouts};
use crate::reporting::inbox::Inbox;
use crate::reporting::{neighbours, traces};
use vramcap_report::verdict::Verdict;

/// Say why a run or a living group ran out of memory, and which setting to change
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap run --report run.json -- python train.py
  vramcap explain run.json
  vramcap explain run.json --html run.html
  vramcap explain run.json --baseline yesterday.json --fail-if-growth 5%
  vramcap explain --group triton
  vramcap explain run.json --json | jq -r '.steps[0].flags'")]
pub struct Explain {
    /// A report from `run --report` or VRAMCAP_REPORT
    #[arg(required_unless_present = "group", conflicts_with = "group")]
    report: Option<PathBuf>,
    /// Explain this living group, as it is now
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Also say what changed since this report
    #[arg(long, value_name = "REPORT")]
    baseline: Option<PathBuf>,
    /// Exit 3 if a card's peak is more than this above the baseline's: 256MiB, 5% or 0
    #[arg(
        long,
        value_name = "SIZE",
        requires = "baseline",
        allow_hyphen_values = true
    )]
    fail_if_growth: Option<Size>,
    /// Also write a self-contained page, with memory over time
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print only the verdict, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: SettingFlags<Whereabouts>,
}

#[derive(Serialize)]
struct Explanation {
    #[serde(flatten)]
    verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    changes: Option<Changes>,
}

fn read(path: &Path) -> Result<Report> {
    Report::read(path).with_context(|| format!("cannot read the report {path:?}"))
}

impl Explain {
    pub fn execute(self) -> Result<ExitCode> {
        let report = match (&self.report, self.group.as_deref().unwrap_or_default()) {
            (Some(path), _) => read(path)?,
            (None, name) => self.living(name)?,
        };
        let baseline = self.baseline.as_deref().map(read).transpose()?;
        if let Some(baseline) = baseline.as_ref().filter(|_| self.fail_if_growth.is_some()) {
            for (name, it) in [("baseline", baseline), ("report", &report)] {
                ensure!(
                    it.devices.iter().any(|it| it.peak > 0),
                    "--fail-if-growth has nothing to compare: the {name} holds no use of a GPU"
                );
            }
        }
        let mut found = Explanation {
            verdict: Verdict::of(&report),
            changes: baseline.map(|baseline| Changes::between(&baseline, &report)),
        };
        let excess = self
            .fail_if_growth
            .and_then(|allowed| found.changes.as_ref()?.excess(allowed));
        if let Some(reason) = &excess {
            found.verdict.lead_with_gate("fail-if-growth", reason);
            found.verdict.steps.clear();
        }
        if let Some(path) = &self.html {
            self.write_page(path, &report, &found)
                .with_context(|| format!("cannot write the page to {path:?}"))?;
        }
        let mut out = io::stdout().lock();
        let written = match self.json {
            true => writeln!(out, "{}", serde_json::to_string_pretty(&found)?),
            false => text::write(&mut out, &report, &found.verdict, found.changes.as_ref()),
        };
        // The gate stands even if nobody reads this to its end.
        match excess {
            Some(_) => Ok(ExitCode::from(PEAK_TOO_HIGH as u8)),
            None => Ok(written.map(|()| ExitCode::SUCCESS)?),
        }
    }

    fn living(&self, name: &str) -> Result<Report> {
        let settings = self.settings.load()?;
        let ledger = monitor::open(&settings.state_dir, monitor::check_name(name)?)?;
        let (mut report, inboxes) = (
            Report::of(&ledger)?,
            Inbox::within(&settings.state_dir, name),
        );
        neighbours::add(&mut report, &ledger, &settings);
        traces::add(&mut report, &inboxes);
        for device in &mut report.devices {
            let is_alive = |pid| ledger.members().iter().any(|it| it.pid() == pid);
            device
                .traces
                .retain(|it| it.failure.is_some() || is_alive(it.pid));
        }
        Ok(report)
    }

    fn write_page(&self, path: &Path, report: &Report, found: &Explanation) -> Result<()> {
        let resolved = |path: &Path| fs::canonicalize(path).ok();
        let mut reports = self
            .report
            .iter()
            .chain(&self.baseline)
            .filter_map(|it| resolved(it));
        ensure!(
            resolved(path).is_none_or(|page| reports.all(|it| it != page)),
            "that is the report itself"
        );
        let mut page = Vec::new();
        html::write(&mut page, report, &found.verdict, found.changes.as_ref())?;
        Ok(fs::write(path, page)?)
    }
}
