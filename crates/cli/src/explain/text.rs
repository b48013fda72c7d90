//! The explanation for a terminal.

use std::io::{self, Write};

use vramcap_core::units::printable;
use vramcap_report::Report;

use super::{Changes, Table};
use vramcap_report::verdict::Verdict;

/// A longer cell is left to stick out, so that it does not push its whole column aside.
const WIDEST_COLUMN: usize = 48;

pub fn write(
    out: &mut impl Write,
    report: &Report,
    verdict: &Verdict,
    changes: Option<&Changes>,
) -> io::Result<()> {
    writeln!(out, "{}", printable(&verdict.headline))?;
    for fact in &verdict.facts {
        writeln!(out, "  {}", printable(fact))?;
    }
    if !verdict.steps.is_empty() {
        writeln!(out, "\nWhat to do")?;
    }
    for step in &verdict.steps {
        writeln!(out, "  {}", printable(&step.to_string()))?;
    }
    if let Some(changes) = changes {
        writeln!(out, "\n{}", changes.title())?;
        changes
            .tables()
            .iter()
            .try_for_each(|table| write_table(out, table))?;
    }
    writeln!(out, "\nThe run")?;
    write_pairs(out, &super::summary(report))?;
    write_table(out, &super::phases(report))?;
    for device in &report.devices {
        writeln!(out, "\n{}", printable(&super::device_title(device)))?;
        write_pairs(out, &super::figures(device))?;
        for table in super::lines::tables(device)
            .into_iter()
            .chain(super::holders(device))
        {
            write_table(out, &table)?;
        }
        write_table(out, &super::refusals(device))?;
        write_table(out, &super::limits(device))?;
    }
    for note in &report.notes {
        writeln!(out, "\nNote: {}", printable(note))?;
    }
    Ok(())
}

fn write_pairs(out: &mut impl Write, pairs: &[(&str, String)]) -> io::Result<()> {
    let width = pairs.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    for (name, value) in pairs {
        writeln!(out, "  {name:width$}  {}", printable(value))?;
    }
    Ok(())
}

fn write_table(out: &mut impl Write, table: &Table) -> io::Result<()> {
    if table.rows.is_empty() {
        return Ok(());
    }
    let heading = table.columns.iter().map(|(name, _)| name.to_string());
    let safe = |row: &Vec<String>| row.iter().map(|cell| printable(cell)).collect();
    let rows = table.rows.iter().map(safe);
    let rows: Vec<Vec<String>> = [heading.collect()].into_iter().chain(rows).collect();
    let widths: Vec<usize> = (0..table.columns.len())
        .map(|column| {
            let lengths = rows.iter().map(|row| row[column].chars().count());
            lengths.max().unwrap_or(0).min(WIDEST_COLUMN)
        })
        .collect();
    writeln!(out, "\n  {}", table.title)?;
    for row in &rows {
        let cells = row.iter().zip(&widths).zip(table.columns);
        let cells = cells.map(|((cell, &width), (_, is_number))| match is_number {
            true => format!("  {cell:>width$}"),
            false => format!("  {cell:width$}"),
        });
        writeln!(out, "  {}", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}
