//! A process tree's group, and the environment that puts a command in it.

mod hook;
mod nesting;
mod own_tree;
mod simulate;

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use vramcap_core::group::Entrant;
use vramcap_core::history::History;
use vramcap_core::ledger::{Chain, Ledger, Role};
use vramcap_core::settings::{LogLevel, RUN_VARIABLE, Settings, UserBudget, default_state_dir};
use vramcap_core::store::{Handover, ROOT, StateDir, tidy_notices};
use vramcap_core::units::Label;
use vramcap_core::{group, os};
use vramcap_report::{Exit, Report, SIMULATED};

pub use hook::Hook;
pub use nesting::settle;
pub use own_tree::OwnTree;
pub use simulate::Simulate;

use crate::cards::Reader;
use crate::container::Launch;
use crate::preload::libraries::{self, Wish};
use crate::preload::preloadable;
use crate::process::spawn_thread;
use crate::reporting::inbox::Inbox;
use crate::reporting::{neighbours, traces};
use crate::stderr::say;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const RELAY_PAUSE: Duration = Duration::from_millis(200);
const POLICY_PAUSE: Duration = Duration::from_millis(1100);

/// The variables that tell a command which cards the queue has given it.
pub type CardVariables<'a> = &'a [(&'static str, String)];

/// Keeps the group alive, so that its ledger can be read however the command ends.
pub struct Job {
    chain: Arc<Chain>,
    /// The link of the ledger that holds this run's own process tree: its nest, or else its group.
    own: usize,
    /// As the process tree gets them.
    pub settings: Settings,
    is_simulated: bool,
    was_living: bool,
    handover: Option<Arc<Handover>>,
    /// For a container that cannot read the notices.
    relay: Option<Arc<File>>,
    variables: Vec<(String, OsString)>,
    /// Those that put a process on the same card.
    card_variables: Vec<(String, OsString)>,
    simulated_machine: Option<PathBuf>,
    inbox: Option<Inbox>,
    /// For a command that starts a container.
    launch: Option<Launch>,
    // After the ledgers: fields are dropped in order, and only a group that we have left can end.
    _leftovers: Leftovers,
}

impl Job {
    /// Checks all that can be checked before anything starts. `words` is the command.
    pub fn prepare(
        mut settings: Settings,
        simulate: &Simulate,
        words: &[OsString],
    ) -> Result<Self> {
        settings.from_run.run = os::unique_number();
        check_outputs(&settings)?;
        let (policy, library) = (UserBudget::load()?, libraries::preload(Wish::Reachable)?);
        let container = Launch::find(words, &settings, &policy)?;
        let nest = nesting::settle(&mut settings)?;
        let name = settings.group.clone().unwrap_or_default();
        let state_dir = StateDir::new(&settings.state_dir);
        if state_dir.is_default() {
            // The run's other files go beside its groups, which may be in a spare folder.
            let made = state_dir.make().map_err(|it| state_dir.blame(&name, it));
            settings.state_dir = made?.into();
        }
        let was_living = matches!(state_dir.open(&name), Ok(Some(_)));
        let card_folder = settings
            .state_dir
            .join(format!(".card-{}", os::unique_suffix()));
        if simulate.is_private() {
            settings.from_run.private_root = Some(card_folder.clone());
        }
        let warn = |warning| _ = (settings.log >= LogLevel::Warn).then(|| say(warning));
        let who = (Entrant::Run, &label(&settings, words));
        let chain = group::enter(&settings, &policy, who, warn)?;
        let own = chain
            .links
            .iter()
            .position(|it| it.ledger.name() == nest.as_deref())
            .unwrap_or(0);
        if settings.report.is_some() {
            History(&chain.links[own].ledger).start_reporting();
        }
        tell_descendants(&mut settings, &chain)?;
        let (launch, handover) = match container {
            Some(found) => Launch::prepare(found, &settings).map(|it| (Some(it.0), it.1))?,
            None => (None, open_handover(&mut settings)),
        };
        let relay = launch.as_ref().map(Launch::open_relay).transpose()?;
        let mut variables = settings.variables();
        variables.push((
            RUN_VARIABLE.into(),
            serde_json::to_string(&settings.from_run)?.into(),
        ));
        let preloads = libraries::ld_preload_with(&library, &simulate.runtime()?);
        variables.push((
            "LD_PRELOAD".into(),
            preloadable::hidden_from_musl(&preloads),
        ));
        Ok(Self {
            chain: Arc::new(chain),
            own,
            is_simulated: simulate.is_given(),
            was_living,
            handover: handover.map(Arc::new),
            relay: relay.flatten().map(Arc::new),
            variables,
            card_variables: simulate.variables(&card_folder)?,
            simulated_machine: simulate.machine()?,
            inbox: None,
            launch,
            _leftovers: Leftovers {
                state_dir: settings.state_dir.clone(),
                card_folder,
            },
            settings,
        })
    }

    pub fn with_hook(mut self, hook: Hook) -> Result<Self> {
        match self.launch {
            Some(_) => Launch::refuse_the_hook(hook.simulated || hook.trace)?,
            None => self.inbox = hook.prepare(&self.settings, &mut self.variables)?,
        }
        Ok(self)
    }

    pub fn inbox(&self) -> Option<&Inbox> {
        self.inbox.as_ref()
    }

    pub fn launch(&self) -> Option<&Launch> {
        self.launch.as_ref()
    }

    pub fn chain(&self) -> &Arc<Chain> {
        &self.chain
    }

    /// A reader of the cards that the job runs on, simulated or not.
    pub fn reader(&self) -> Reader {
        let variables = self.card_variables.iter().cloned();
        let preload = self.simulated_machine.clone().map(Into::into);
        let variables = variables.map(|(name, value)| (name, Some(value)));
        Reader::new(variables.chain([("LD_PRELOAD".into(), preload)]))
    }

    /// The one that gates and verdicts go by.
    pub fn ledger(&self) -> &Ledger {
        &self.chain.links[self.own].ledger
    }

    /// From now on, lets in the processes that have changed user, or are in a container.
    pub fn hand_over_on_request(&self) {
        // First, so that nobody who is let in can take another user's reserve.
        self.keep_relaying();
        let (Some(handover), chain) = (self.handover.clone(), Arc::downgrade(&self.chain)) else {
            return;
        };
        let answer_all = move || {
            while let (caller, Some(chain)) = (handover.next_caller(), chain.upgrade()) {
                match caller {
                    // A caller that is turned away says so itself.
                    Ok(caller) => _ = group::hand_over(&handover, caller, &chain),
                    // As when descriptors have run out. The caller is still waiting.
                    Err(_) => sleep(RETRY_PAUSE),
                }
            }
        };
        spawn_thread(answer_all);
    }

    /// Stands between a container and the notices, in both directions.
    fn keep_relaying(&self) {
        let (Some(relay), chain) = (self.relay.clone(), Arc::downgrade(&self.chain)) else {
            return;
        };
        let copy = move |chain: &Chain| {
            chain.machine().tend();
            // A copy that is not renewed lapses, and the next try comes in a moment.
            let _ = chain.machine().relay(&relay);
        };
        copy(&self.chain);
        spawn_thread(move || {
            while chain.upgrade().map(|it| copy(&it)).is_some() {
                sleep(RELAY_PAUSE);
            }
        });
    }

    /// From now on, passes edits of the machine's policy on to the job. Looking a user up can take
    /// any time, so that has a thread of its own.
    pub fn follow_the_policy(&self) {
        let (chain, is_aloud) = (
            Arc::downgrade(&self.chain),
            self.settings.log >= LogLevel::Warn,
        );
        spawn_thread(move || {
            while let Some(followed) = chain.upgrade().map(|it| it.follow_policy()) {
                if let (Err(cause), true) = (followed, is_aloud) {
                    say(format_args!(
                        "keeping to the machine's policy as it was: {cause}"
                    ));
                }
                sleep(POLICY_PAUSE);
            }
        });
    }

    /// What the tree has done so far, as the doing of the command `words`.
    pub fn report(&self, words: &[OsString], exit: Option<Exit>) -> Result<Report> {
        let group = self.chain.own_group();
        group.members().sweep();
        self.ledger().members().sweep();
        let mut report = Report::of(self.ledger())?;
        if self.is_simulated && report.devices.is_empty() {
            report.notes.push(SIMULATED.into());
        }
        report
            .notes
            .extend(self.inbox.iter().flat_map(Inbox::notes));
        traces::add(&mut report, &self.inbox);
        let mut report = Report {
            group: group.name().map(str::to_owned),
            group_lives_on: self.was_living
                || (exit.is_some() && group.members().iter().next().is_some()),
            command: words.iter().map(|it| it.to_string_lossy().into()).collect(),
            exit,
            ..report
        };
        neighbours::add(&mut report, self.ledger(), &self.settings);
        Ok(report)
    }

    /// `words` is the program and its arguments.
    pub fn command(&self, words: &[OsString]) -> Command {
        if let Some(launch) = &self.launch {
            return launch.command();
        }
        let mut command = Command::new(&words[0]);
        let variables = self.variables.iter().chain(&self.card_variables);
        command.args(&words[1..]).envs(variables.cloned());
        command
    }

    pub fn command_on(&self, words: &[OsString], cards: CardVariables) -> Result<Command> {
        if let Some(launch) = &self.launch {
            return launch.command_on(cards);
        }
        let mut command = self.command(words);
        command.envs(cards.iter().cloned());
        Ok(command)
    }
}

/// What the job is called while it waits in the queue.
fn label(settings: &Settings, words: &[OsString]) -> Label {
    let program = words.first().map(PathBuf::from).unwrap_or_default();
    let program = program.file_name().unwrap_or_default().to_string_lossy();
    let by_default = || Label::of_command(&program, words.iter().skip(1).cloned());
    settings.label.clone().unwrap_or_else(by_default)
}

/// Only root's command can change user. One that finds no handover says so.
fn open_handover(settings: &mut Settings) -> Option<Handover> {
    if settings.former_user().is_some() {
        return None;
    }
    let handover = (os::outer_user_id() == 0)
        .then(Handover::open)
        .and_then(Result::ok);
    settings.from_run.handover = handover.as_ref().map(|it| it.address.clone());
    handover
}

/// Fills in `from_run`.
fn tell_descendants(settings: &mut Settings, chain: &Chain) -> Result<()> {
    let has_changed_user = settings.former_user().is_some();
    let from_run = &mut settings.from_run;
    for parent in chain.with_role(Role::Group).skip(1) {
        let (name, budget) = (
            parent.name().unwrap_or_default(),
            parent.budget().founding()?,
        );
        from_run.budgets.insert(name.into(), budget.to_string());
    }
    if let Some(path) = &settings.report {
        from_run.report = Some(path.to_string_lossy().into());
    }
    if !has_changed_user {
        from_run.user = Some(os::outer_user_id());
    }
    Ok(())
}

fn check_outputs(settings: &Settings) -> Result<()> {
    if let Some(path) = &settings.report {
        Report::check_writable(path)?;
    }
    if let Some(path) = settings
        .log_file
        .as_ref()
        .filter(|path| path.is_file() || path.is_dir() || !path.exists())
    {
        let opened = OpenOptions::new().append(true).create(true).open(path);
        opened.with_context(|| format!("cannot write to log_file {path:?}"))?;
    }
    Ok(())
}

impl Drop for Job {
    fn drop(&mut self) {
        self.inbox.iter().for_each(Inbox::clear);
    }
}

struct Leftovers {
    state_dir: PathBuf,
    card_folder: PathBuf,
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        StateDir::new(&self.state_dir).tidy();
        Inbox::tidy(&self.state_dir);
        tidy_notices();
        // Opening a root removes it if nobody is in it any more.
        let has_ended = |folder| matches!(StateDir::new(folder).open(ROOT), Ok(None));
        let default = default_state_dir(os::outer_user_id());
        has_ended(&default);
        if self.card_folder.exists() && has_ended(&self.card_folder) {
            let _ = fs::remove_dir_all(&self.card_folder);
        }
    }
}
