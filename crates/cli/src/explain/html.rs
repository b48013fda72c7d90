//! The explanation as one page, which has no script and loads nothing.

use std::io::{self, Write};

use vramcap_report::Report;

use super::escaped::Escaped;
use super::{Changes, Table, chart};
use vramcap_report::verdict::{Cause, Verdict};

const STYLE: &str = include_str!("page.css");

/// Escaped, with what stands between backticks as code.
fn prose(text: &str) -> String {
    let parts = text.split('`').map(Escaped).enumerate();
    parts
        .map(|(index, part)| match index % 2 {
            0 => part.to_string(),
            _ => format!("<code>{part}</code>"),
        })
        .collect()
}

pub fn write(
    out: &mut impl Write,
    report: &Report,
    verdict: &Verdict,
    changes: Option<&Changes>,
) -> io::Result<()> {
    let headline = Escaped(&verdict.headline);
    let tone = match verdict.cause {
        Cause::NotYet | Cause::Waiting | Cause::NoRefusal | Cause::Routine | Cause::Spilled => {
            "calm"
        }
        _ => "alarm",
    };
    writeln!(
        out,
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>vramcap: {headline}</title>
<style>{STYLE}</style>
<header class="{tone}"><h1>{headline}</h1>"#
    )?;
    for fact in &verdict.facts {
        writeln!(out, "<p>{}</p>", Escaped(fact))?;
    }
    writeln!(out, "<ul>")?;
    for step in &verdict.steps {
        writeln!(out, "<li>{}</li>", prose(&step.to_string()))?;
    }
    writeln!(out, "</ul></header>")?;
    if let Some(changes) = changes {
        writeln!(
            out,
            r#"<h2>{}</h2><div class="holders changes">"#,
            changes.title()
        )?;
        changes
            .tables()
            .iter()
            .try_for_each(|table| write_table(out, table))?;
        writeln!(out, "</div>")?;
    }
    for device in &report.devices {
        writeln!(out, "<h2>{}</h2>", Escaped(&super::device_title(device)))?;
        write_pairs(out, &super::figures(device))?;
        chart::write(out, report, device)?;
        for table in super::lines::tables(device) {
            write_table(out, &table)?;
        }
        writeln!(out, r#"<div class="holders">"#)?;
        for table in super::holders(device) {
            write_table(out, &table)?;
        }
        writeln!(out, "</div>")?;
        write_table(out, &super::refusals(device))?;
        write_table(out, &super::limits(device))?;
    }
    writeln!(out, "<h2>The run</h2>")?;
    write_pairs(out, &super::summary(report))?;
    write_table(out, &super::phases(report))?;
    for note in &report.notes {
        writeln!(out, "<p>Note: {}</p>", Escaped(note))?;
    }
    writeln!(out, "</html>")
}

fn write_pairs(out: &mut impl Write, pairs: &[(&str, String)]) -> io::Result<()> {
    writeln!(out, "<dl>")?;
    for (name, value) in pairs {
        writeln!(out, "<div><dt>{name}</dt><dd>{}</dd></div>", Escaped(value))?;
    }
    writeln!(out, "</dl>")
}

fn write_table(out: &mut impl Write, table: &Table) -> io::Result<()> {
    if table.rows.is_empty() {
        return Ok(());
    }
    let class = |is_number: bool| if is_number { r#" class="number""# } else { "" };
    write!(out, "<table><caption>{}</caption><tr>", table.title)?;
    for (name, is_number) in table.columns {
        write!(out, "<th{}>{name}</th>", class(*is_number))?;
    }
    if !table.bars.is_empty() {
        write!(out, "<th></th>")?;
    }
    for (index, row) in table.rows.iter().enumerate() {
        write!(out, "</tr>\n<tr>")?;
        for (cell, (name, is_number)) in row.iter().zip(table.columns) {
            let class = match *name {
                "Code" => r#" class="code""#,
                "Line" => r#" class="line""#,
                _ => class(*is_number),
            };
            write!(out, "<td{class}>{}</td>", Escaped(cell))?;
        }
        if let Some(share) = table.bars.get(index) {
            let percent = 100.0 * share.clamp(0.0, 1.0);
            write!(
                out,
                r#"<td class="bar"><div><div style="width:{percent:.1}%"></div></div></td>"#
            )?;
        }
    }
    writeln!(out, "</tr></table>")
}
