//! `vramcap explain`: a report, read out.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use vramcap_core::report::Report;

use crate::explain::{Changes, html, text};
use crate::flags::SettingFlags;
use crate::monitor::{self, Whereabouts};
use crate::verdict::Verdict;

/// Say why a run or a living group ran out of memory, and which setting to change
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap run --report run.json -- python train.py
  vramcap explain run.json
  vramcap explain run.json --html run.html
  vramcap explain run.json --baseline yesterday.json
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
            (None, name) => {
                let state_dir = self.settings.load()?.state_dir;
                Report::of(&monitor::open(&state_dir, monitor::check_name(name)?)?)?
            }
        };
        let baseline = self.baseline.as_deref().map(read).transpose()?;
        let found = Explanation {
            verdict: Verdict::of(&report),
            changes: baseline.map(|baseline| Changes::between(&baseline, &report)),
        };
        if let Some(path) = &self.html {
            self.write_page(path, &report, &found)
                .with_context(|| format!("cannot write the page to {path:?}"))?;
        }
        let mut out = io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&found)?)?;
        } else {
            text::write(&mut out, &report, &found.verdict, found.changes.as_ref())?;
        }
        Ok(ExitCode::SUCCESS)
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
