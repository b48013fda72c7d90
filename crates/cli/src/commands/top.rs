//! `vramcap top`: the living groups, redrawn until the user quits.

use std::io::{self, IsTerminal};
use std::mem::ManuallyDrop;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use crate::cards;
use crate::flags::SettingFlags;
use crate::monitor::health::Rule;
use crate::monitor::listing::{Listing, Reader, Whose};
use crate::monitor::screen::{CardUse, Screen};
use crate::monitor::{self, Whereabouts};

/// The longest that a signal goes unnoticed.
const SIGNAL_CHECK: Duration = Duration::from_millis(200);

/// Watch the cards and the living groups: a bar and a history line for each device, and the members
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramcap top
  vramcap top triton --interval 0.2

Keys: q quits; the arrows, PgUp, PgDn, Home and End scroll. NO_COLOR turns colour off.")]
pub struct Top {
    /// Show only this group
    group: Option<String>,
    /// Seconds between updates
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_interval)]
    interval: Duration,
    #[command(flatten)]
    whose: Whose,
    #[command(flatten)]
    settings: SettingFlags<Whereabouts>,
    #[command(flatten)]
    rule: Rule,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|s| (0.05..=3600.0).contains(s));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("expected 0.05 to 3600 seconds")
}

/// In a thread, so that a slow driver does not freeze the screen. With no GPU, nothing ever comes.
fn watch_cards(interval: Duration) -> mpsc::Receiver<Vec<CardUse>> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || -> Result<()> {
        let reader = cards::Reader::new([]);
        loop {
            let cards = reader.cards().wait()?.into_iter();
            sender.send(
                cards
                    .filter_map(|it| Some((it.identity(), it.others?)))
                    .collect(),
            )?;
            std::thread::sleep(interval);
        }
    });
    receiver
}

/// In a thread, because crossterm reads a terminal that has hung up for ever, without returning.
fn watch_keys() -> mpsc::Receiver<io::Result<Event>> {
    let (sender, receiver) = mpsc::sync_channel(0);
    std::thread::spawn(move || while sender.send(event::read()).is_ok() {});
    receiver
}

impl Top {
    pub fn execute(self) -> Result<ExitCode> {
        let only = self.group.as_deref().map(monitor::check_name).transpose()?;
        let reader = Reader::new(self.settings.load()?, self.whose.all_users, self.rule)?;
        ensure!(
            io::stdout().is_terminal(),
            "top needs a terminal; use `vramcap status` in a pipe"
        );
        let look = || reader.look(only);
        let colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let screen = Screen::new(colour, reader.all_users, reader.nothing_found());

        // Dying of a signal would leave the terminal raw.
        let stop = Arc::new(AtomicBool::new(false));
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT] {
            signal_hook::flag::register(signal, stop.clone())?;
        }
        let watched = ratatui::try_init().and_then(|terminal| {
            // Dropping it only shows the cursor, and panics if the terminal has gone.
            let mut terminal = ManuallyDrop::new(terminal);
            let watched = self.watch(&mut terminal, screen, look, &stop);
            watched.and(terminal.show_cursor())
        });
        let restored = ratatui::try_restore();
        watched.and(restored).context("cannot use the terminal")?;
        Ok(ExitCode::SUCCESS)
    }

    fn watch(
        &self,
        terminal: &mut DefaultTerminal,
        mut screen: Screen,
        look: impl Fn() -> Result<Listing>,
        stop: &AtomicBool,
    ) -> io::Result<()> {
        let (mut due, cards) = (Instant::now(), watch_cards(self.interval));
        // One that has hung up is no longer a terminal. SIGHUP may be ignored, or go to others.
        let terminals = || (io::stdin().is_terminal(), io::stdout().is_terminal());
        let (at_first, keys) = (terminals(), watch_keys());
        while !stop.load(Ordering::Relaxed) {
            if terminals() != at_first {
                return Err(io::Error::other("it has hung up"));
            }
            if Instant::now() >= due {
                screen.update(look());
                due = Instant::now() + self.interval;
            }
            cards
                .try_iter()
                .for_each(|latest| screen.update_cards(latest));
            let page = terminal.draw(|frame| screen.draw(frame))?.area.height as isize - 1;
            let wait = due.saturating_duration_since(Instant::now());
            let event = keys.recv_timeout(wait.min(SIGNAL_CHECK)).ok();
            let Some(Event::Key(key)) = event.transpose()? else {
                continue;
            };
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => break,
                KeyCode::Up | KeyCode::Char('k') => screen.scroll(-1),
                KeyCode::Down | KeyCode::Char('j') => screen.scroll(1),
                KeyCode::PageUp => screen.scroll(-page),
                KeyCode::PageDown => screen.scroll(page),
                KeyCode::Home => screen.scroll(isize::MIN),
                KeyCode::End => screen.scroll(isize::MAX),
                _ => {}
            }
        }
        Ok(())
    }
}
