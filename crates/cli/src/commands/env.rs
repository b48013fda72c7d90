//! `vramcap env`: the variables that cap a program, for launchers that we do not wrap.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use vramcap_core::settings::{ENV_FAILED_VARIABLE, Key, Settings};

use crate::container::{self, Needs, cdi};
use crate::flags::SettingFlags;
use crate::preload::libraries::{self, Wish};
use crate::preload::preloadable;
use crate::stderr::say;

/// Print the variables that cap a program, for a launcher that `run` cannot wrap
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  eval \"$(vramcap env --group desk --limit 8GiB)\"
  vramcap env --format systemd --group triton --limit 75% > triton.service.d/vramcap.conf
  docker run --gpus all $(vramcap env --format docker --group triton --limit 8GiB) IMAGE
  vramcap env --format cdi > /etc/cdi/vramcap.json
  mpirun -n 4 $(vramcap env --format mpirun --group job --limit 8GiB) ./server

Without --group, each process gets the whole limit to itself. After an error, what is printed keeps
CUDA from starting, because a shell would otherwise go on with no cap.")]
pub struct Env {
    /// Who is to read the output
    #[arg(long, value_enum, default_value = "sh")]
    format: Format,
    #[command(flatten)]
    settings: SettingFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Lines for a POSIX shell's `eval`
    Sh,
    /// A drop-in for a service
    Systemd,
    /// Arguments for `docker run`
    Docker,
    /// Arguments for `podman run`
    Podman,
    /// Arguments for `apptainer exec` or `run`
    Apptainer,
    /// A CDI spec, with a device for the group, or else for each declared one
    Cdi,
    /// Arguments for Open MPI's `mpirun`
    Mpirun,
    /// The path of the library alone, for LD_PRELOAD
    Path,
}

impl Env {
    pub fn execute(self) -> Result<ExitCode> {
        let text = self.render().inspect_err(|_| self.format.print_failure())?;
        writeln!(io::stdout(), "{text}")?;
        Ok(ExitCode::SUCCESS)
    }

    /// For a command line that could not be parsed, and may have a mistake in the format too.
    pub fn print_failure(arguments: &[OsString]) {
        let words: Vec<_> = arguments.iter().map(|it| it.to_string_lossy()).collect();
        let words = words.iter().flat_map(|it| it.splitn(2, '='));
        let mut from_the_flag = words.skip_while(|it| strsim::osa_distance(it, "--format") > 2);
        let given = from_the_flag.nth(1).unwrap_or("sh");
        let distance = |format: &&Format| {
            let name = format.to_possible_value();
            name.map(|it| strsim::osa_distance(given, it.get_name()))
        };
        Format::value_variants()
            .iter()
            .min_by_key(distance)
            .inspect(|it| it.print_failure());
    }

    fn render(&self) -> Result<String> {
        let library = libraries::preload(self.format.wish())?;
        if libraries::is_temporary(&library) {
            say(format_args!(
                "{library:?} is in a temporary folder; set XDG_DATA_HOME for a path that lasts"
            ));
        }
        let had_failed = std::env::var_os(ENV_FAILED_VARIABLE).is_some();
        // SAFETY: there is no other thread.
        unsafe { std::env::remove_var(ENV_FAILED_VARIABLE) };
        let settings = || self.settings.load();
        match self.format {
            Format::Sh if had_failed => Ok(format!(
                "unset {ENV_FAILED_VARIABLE}\n{}",
                sh(&settings()?, &library)?
            )),
            Format::Sh => sh(&settings()?, &library),
            Format::Systemd => systemd(&settings()?, &library),
            Format::Docker | Format::Podman | Format::Apptainer => {
                Ok(command_line(&Needs::of(&settings()?, &library)?.flags()))
            }
            Format::Cdi => self.cdi(settings()?, &library),
            Format::Mpirun => mpirun(&settings()?, &library),
            // The library reads the settings itself, and refuses bad ones.
            Format::Path => {
                if !self.settings.given.is_empty() {
                    say("the path carries no settings: give them as VRAMCAP_ variables");
                }
                Ok(library.display().to_string())
            }
        }
    }

    fn cdi(&self, settings: Settings, library: &Path) -> Result<String> {
        let groups: Vec<String> = match settings.group {
            Some(group) => vec![group],
            None => settings.declared.into_keys().collect(),
        };
        ensure!(
            !groups.is_empty(),
            "a CDI device is a group: give --group, or declare one in a [group.NAME] table"
        );
        let needs = |group: String| {
            let flags = [&self.settings.given[..], &[(Key::Group, (&group).into())]].concat();
            Ok((group, Needs::of(&Settings::load(&flags)?, library)?))
        };
        cdi::spec(&groups.into_iter().map(needs).collect::<Result<Vec<_>>>()?)
    }
}

impl Format {
    fn wish(self) -> Wish {
        match self {
            Self::Systemd | Self::Cdi => Wish::Service,
            _ => Wish::Lasting,
        }
    }

    /// Prints what keeps CUDA from starting: our library, told why; or else no visible device.
    fn print_failure(self) {
        let library = libraries::preload(self.wish()).ok();
        let path = library
            .as_ref()
            .and_then(|it| it.to_str())
            .filter(|it| !needs_quotes(it));
        let preloads = library.as_deref().map(libraries::ld_preload);
        let preloads = preloads.as_ref().and_then(|it| it.to_str());
        let mut variables = vec![(ENV_FAILED_VARIABLE, "1")];
        // In a shell that would lose the user's own value, so there it is the last resort.
        if !matches!((self, preloads), (Self::Sh, Some(_))) {
            variables.push(("CUDA_VISIBLE_DEVICES", "-1"));
        }
        let preloads = if matches!(self, Self::Sh) {
            preloads
        } else {
            path
        };
        variables.extend(preloads.map(|it| ("LD_PRELOAD", it)));
        let each = |spell: fn(&str, &str) -> String| {
            variables
                .iter()
                .map(|(name, value)| spell(name, value))
                .collect::<String>()
        };
        let text = match self {
            Self::Sh => each(|name, value| format!("export {name}={}\n", shell_word(value))),
            Self::Systemd => {
                "[Service]\n".to_owned()
                    + &each(|name, value| {
                        format!("Environment={name}={}\n", value.replace('%', "%%"))
                    })
            }
            Self::Docker | Self::Podman | Self::Apptainer => {
                let mounts = path.and_then(|it| container::library_flags(it.as_ref()).ok());
                let variables = variables.iter().filter(|it| it.0 != "LD_PRELOAD");
                let variables = variables.map(|(name, value)| format!("--env={name}={value}"));
                Vec::from_iter(mounts.into_iter().flatten().chain(variables)).join(" ")
            }
            // With no spec, the device is unknown, and a container that names it does not start.
            Self::Cdi => return,
            Self::Mpirun => each(|name, value| format!("-x {name}={value} ")),
            Self::Path => library
                .map(|it| it.display().to_string())
                .unwrap_or_default(),
        };
        let _ = writeln!(io::stdout(), "{}", text.trim_end());
    }
}

fn variables(
    settings: Vec<(String, OsString)>,
    preload: OsString,
) -> Result<Vec<(String, String)>> {
    let all = [("LD_PRELOAD".into(), preload)].into_iter().chain(settings);
    all.map(|(name, value)| match value.into_string() {
        Ok(value) => Ok((name, value)),
        Err(value) => Err(anyhow!("{name} would be {value:?}, which is not UTF-8")),
    })
    .collect()
}

fn sh(settings: &Settings, library: &Path) -> Result<String> {
    let preloads = preloadable::hidden_from_musl(&libraries::ld_preload(library));
    let lines: Vec<String> = variables(settings.variables(), preloads)?
        .iter()
        .map(|(name, value)| format!("export {name}={}", shell_word(value)))
        .collect();
    Ok(lines.join("\n"))
}

fn systemd(settings: &Settings, library: &Path) -> Result<String> {
    if let Some(folder) = libraries::closed_to_others(library) {
        say(format_args!(
            "a service of another user cannot enter {folder:?}, and would not start; for one of \
             those, run this command as root"
        ));
    }
    let escape = |character: char| match character {
        '%' => "%%".into(),
        '"' | '\\' => format!("\\{character}"),
        _ if character.is_control() => format!("\\u{:04x}", u32::from(character)),
        _ => character.to_string(),
    };
    let mut text = String::from("[Service]");
    let escaped = |text: &str| text.chars().map(escape).collect::<String>();
    // The loader would skip a library that the service cannot read, and let it run with no cap.
    text += &format!(
        "\nExecStartPre=test -r \"{}\"",
        escaped(&library.to_string_lossy())
    );
    let preload = preloadable::hidden_from_musl(library.as_ref());
    for (name, value) in variables(settings.variables_for_elsewhere(), preload)? {
        text += &format!("\nEnvironment=\"{name}={}\"", escaped(&value));
    }
    Ok(text)
}

fn mpirun(settings: &Settings, library: &Path) -> Result<String> {
    if settings.group.is_none() {
        say("without --group, each rank gets the whole limit to itself");
    }
    let variables = variables(
        settings.variables_for_elsewhere(),
        libraries::ld_preload(library),
    )?;
    Ok(command_line(&passed_on(variables)))
}

/// Given a name alone, `mpirun` passes on its own value, which then needs no quotes.
fn passed_on(variables: Vec<(String, String)>) -> Vec<String> {
    let pass = |(name, value): (String, String)| {
        let is_inherited = std::env::var(&name).is_ok_and(|own| own == value);
        let by_name = is_inherited && needs_quotes(&value);
        [
            "-x".into(),
            if by_name {
                name
            } else {
                format!("{name}={value}")
            },
        ]
    };
    variables.into_iter().flat_map(pass).collect()
}

fn command_line(words: &[String]) -> String {
    if words.iter().any(|word| needs_quotes(word)) {
        say("some of these arguments are quoted: pass the command through `eval`");
    }
    let words: Vec<String> = words.iter().map(|word| shell_word(word)).collect();
    words.join(" ")
}

/// As seldom as possible, since quotes mean nothing in the result of a bare `$(...)`.
fn needs_quotes(word: &str) -> bool {
    !word
        .chars()
        .all(|c| c.is_alphanumeric() || "_-./:,=@%+".contains(c))
}

fn shell_word(word: &str) -> String {
    if needs_quotes(word) {
        format!("'{}'", word.replace('\'', r"'\''"))
    } else {
        word.into()
    }
}
