//! What `top` draws. Colour only ever repeats what the text and the shapes say.

use std::collections::{BTreeMap, VecDeque};

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{LineGauge, RenderDirection, Sparkline, Widget};
use vramcap_core::units::Human;
use vramcap_core::units::Identity;
use vramcap_core::units::printable;
use vramcap_report::Snapshot;

use super::health::Checkup;
use super::listing::Listing;
use super::snapshot::Group;
use super::table;

/// More than any terminal has columns.
const SAMPLES_KEPT: usize = 1024;
const LABEL_WIDTH: u16 = 10;
const FIGURES_WIDTH: u16 = 30;

/// A group's name and start, and a device's UUID.
type SeriesKey = (String, u64, String);

/// A card, and what is really in use on it.
pub type CardUse = (Identity, u64);

pub struct Screen {
    colour: bool,
    with_users: bool,
    /// What to say when there are no groups.
    placeholder: String,
    cards: Vec<CardUse>,
    listing: Listing,
    /// Why nothing could be read.
    error: Option<String>,
    /// Each device's use at every update, the latest first.
    history: BTreeMap<SeriesKey, VecDeque<u64>>,
    first_row: usize,
}

/// One line of the screen.
enum Row<'a> {
    Text(Line<'a>),
    Bar(&'a Snapshot),
    History(&'a Snapshot, &'a VecDeque<u64>),
}

fn series_key(group: &Group, device: &Snapshot) -> SeriesKey {
    (
        group.name.clone(),
        group.started_unix_ms,
        device.uuid.clone(),
    )
}

impl Screen {
    pub fn new(colour: bool, with_users: bool, placeholder: String) -> Self {
        Self {
            colour,
            placeholder,
            with_users,
            cards: Vec::new(),
            listing: Listing::default(),
            error: None,
            history: BTreeMap::new(),
            first_row: 0,
        }
    }

    pub fn update_cards(&mut self, cards: Vec<CardUse>) {
        self.cards = cards;
    }

    pub fn update(&mut self, listing: anyhow::Result<Listing>) {
        self.error = listing.as_ref().err().map(ToString::to_string);
        let listing = listing.unwrap_or_default();
        let mut earlier = std::mem::take(&mut self.history);
        for Checkup { group, .. } in &listing.groups {
            for device in &group.devices {
                let key = series_key(group, device);
                let mut samples = earlier.remove(&key).unwrap_or_default();
                samples.push_front(device.used);
                samples.truncate(SAMPLES_KEPT);
                self.history.insert(key, samples);
            }
        }
        self.listing = listing;
    }

    pub fn scroll(&mut self, rows: isize) {
        self.first_row = self.first_row.saturating_add_signed(rows);
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let [body, footer] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let rows = self.rows(body.width.into());
        let (count, height) = (rows.len(), usize::from(body.height));
        let first = self.first_row.min(count.saturating_sub(height));
        for (row, area) in rows.into_iter().skip(first).zip(body.rows()) {
            self.draw_row(row, area, frame);
        }
        let mut keys = String::from(" q quit");
        if count > height {
            let (from, to) = (first + 1, first + height);
            keys += &format!("   ↑ ↓ PgUp PgDn scroll   lines {from} to {to} of {count}");
        }
        frame.render_widget(Line::from(keys).reversed(), footer);
        self.first_row = first;
    }

    fn rows(&self, width: usize) -> Vec<Row<'_>> {
        let text = |text: String, style: Style| Row::Text(Line::styled(text, style));
        let alarm = |message: &str| {
            let lines = wrapped(&printable(message), width).into_iter();
            lines.map(move |line| text(line, self.tint(Color::Red).bold()))
        };
        let cards = self
            .cards
            .iter()
            .flat_map(|card| wrapped(&self.card_line(card), width));
        let mut rows: Vec<Row> = cards.map(|line| text(line, Style::new())).collect();
        let errors = self.listing.unreadable.iter().map(|it| &it.error);
        let errors: Vec<&String> = errors
            .chain(&self.listing.policy_error)
            .chain(&self.error)
            .collect();
        rows.extend(errors.iter().flat_map(|error| alarm(error)));
        if self.listing.groups.is_empty() && errors.is_empty() {
            rows.push(text(self.placeholder.clone(), Style::new()));
        }
        for Checkup {
            group, complaint, ..
        } in &self.listing.groups
        {
            if !rows.is_empty() {
                rows.push(Row::Text(Line::default()));
            }
            let title = wrapped(&table::title(group, self.with_users), width).into_iter();
            rows.extend(title.map(|line| text(line, Style::new().bold())));
            if let Some(reason) = complaint {
                rows.extend(alarm(&format!("unhealthy: {reason}")));
            }
            if group.devices.is_empty() {
                rows.push(text(table::NO_DEVICES.into(), Style::new()));
            }
            for device in &group.devices {
                let samples = self.history.get(&series_key(group, device));
                rows.push(Row::Bar(device));
                rows.extend(samples.map(|samples| Row::History(device, samples)));
                rows.push(text(details(device), Style::new()));
            }
            let mut members = table::members(group).into_iter();
            rows.extend(
                members
                    .next()
                    .map(|heading| text(heading, Style::new().bold())),
            );
            let lines = members.chain(table::waiting(group));
            rows.extend(lines.map(|line| text(line, Style::new())));
        }
        let parts = table::machine(&self.listing, self.with_users).into_iter();
        for line in parts.flat_map(|lines| [String::new()].into_iter().chain(lines)) {
            let (indent, rest) = line.split_at(line.len() - line.trim_start().len());
            let lines = wrapped(rest, width.saturating_sub(indent.len()).max(1));
            rows.extend(
                lines
                    .into_iter()
                    .map(|it| text(format!("{indent}{it}"), Style::new())),
            );
        }
        rows
    }

    /// `Card 0: 9 GiB of 12 GiB in use: alice 6 GiB, bob 2 GiB, outside vramcap 1 GiB`.
    fn card_line(&self, (card, used): &CardUse) -> String {
        let (mut shares, mut outside) = (String::new(), *used);
        for user in &self.listing.users {
            if let Some(bytes) = user.used.get(&card.uuid).filter(|it| **it > 0) {
                shares += &format!("{} {}, ", user.name, Human(*bytes));
                outside = outside.saturating_sub(*bytes);
            }
        }
        let [used, total, outside] = [*used, card.real_total, outside].map(Human);
        printable(&format!(
            "Card {}: {used} of {total} in use: {shares}outside vramcap {outside}",
            card.index
        ))
    }

    fn draw_row(&self, row: Row<'_>, area: Rect, frame: &mut Frame<'_>) {
        let [label, chart, figures] = Layout::horizontal([
            Constraint::Length(LABEL_WIDTH),
            Constraint::Fill(1),
            Constraint::Length(FIGURES_WIDTH),
        ])
        .areas(area);
        let buffer = frame.buffer_mut();
        match row {
            Row::Text(line) => line.render(area, buffer),
            Row::Bar(device) => {
                let percent = device.percent_used();
                let colour = match percent {
                    ..75.0 => Color::Green,
                    ..90.0 => Color::Yellow,
                    _ => Color::Red,
                };
                // The gauge leaves a space after its label, even an empty one.
                LineGauge::default()
                    .label(format!("  GPU {:<3}", device.index))
                    .filled_symbol("█")
                    .unfilled_symbol("░")
                    .filled_style(self.tint(colour))
                    .ratio((percent / 100.0).min(1.0))
                    .render(label.union(chart), buffer);
                let (used, limit) = (Human(device.used), Human(device.limit));
                format!(" {percent:>3.0}%  {used} of {limit}").render(figures, buffer);
            }
            Row::History(device, samples) => {
                "  history".render(label, buffer);
                // Rounded up, so that any use at all leaves a mark.
                let eighth = device.limit.div_ceil(8).max(1);
                Sparkline::default()
                    .data(samples.iter().map(|used| used.div_ceil(eighth).min(8)))
                    .max(8)
                    .direction(RenderDirection::RightToLeft)
                    .style(self.tint(Color::Cyan))
                    .render(chart, buffer);
                format!(" peak  {}", Human(device.peak)).render(figures, buffer);
            }
        }
    }

    fn tint(&self, colour: Color) -> Style {
        Style::new().fg(if self.colour { colour } else { Color::Reset })
    }
}

fn details(device: &Snapshot) -> String {
    let reserve = match device.reserve {
        0 => String::new(),
        bytes => format!("reserve {}, ", Human(bytes)),
    };
    let largest = match device.largest_refused {
        0 => String::new(),
        bytes => format!(" (largest {})", Human(bytes)),
    };
    format!(
        "{:indent$}{reserve}refusals {}{largest}, spilled {}, {}",
        "",
        device.refusals,
        Human(device.spilled),
        printable(&device.name),
        indent = LABEL_WIDTH.into()
    )
}

fn wrapped(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < width => {
                line.extend([" ", word]);
            }
            _ => lines.push(word.into()),
        }
    }
    lines
}
