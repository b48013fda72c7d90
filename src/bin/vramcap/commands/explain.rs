//! `vramcap explain`: a report, read out.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use vramcap_core::report::Report;

use crate::explain::{html, text};
use crate::verdict::Verdict;

/// Say why a run ran out of memory, and which setting to change
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap run --report run.json -- python train.py
  vramcap explain run.json
  vramcap explain run.json --html run.html
  vramcap explain run.json --json | jq -r '.steps[0].flags'")]
pub struct Explain {
    /// A report from `run --report` or VRAMCAP_REPORT
    report: PathBuf,
    /// Also write a self-contained page, with memory over time
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print only the verdict, as JSON
    #[arg(long)]
    json: bool,
}

impl Explain {
    pub fn execute(self) -> Result<ExitCode> {
        let report = Report::read(&self.report)
            .with_context(|| format!("cannot read the report {:?}", self.report))?;
        let verdict = Verdict::of(&report);
        if let Some(path) = &self.html {
            self.write_page(path, &report, &verdict)
                .with_context(|| format!("cannot write the page to {path:?}"))?;
        }
        let mut out = io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&verdict)?)?;
        } else {
            text::write(&mut out, &report, &verdict)?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn write_page(&self, path: &Path, report: &Report, verdict: &Verdict) -> Result<()> {
        let resolved = |path: &Path| fs::canonicalize(path).ok();
        ensure!(
            resolved(path).is_none_or(|page| Some(page) != resolved(&self.report)),
            "that is the report itself"
        );
        let mut page = Vec::new();
        html::write(&mut page, report, verdict)?;
        Ok(fs::write(path, page)?)
    }
}
