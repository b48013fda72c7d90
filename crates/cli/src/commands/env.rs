//! `vramcap env`: the variables that cap a program, for launchers that we do not wrap.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use vramcap_core::os;
use vramcap_core::settings::{ENV_FAILED_VARIABLE, Key, Origin, Settings};
use vramcap_core::store::StateDir;

use crate::flags::SettingFlags;
use crate::preload::libraries;
use crate::stderr::say;

/// Print the variables that cap a program, for a launcher that `run` cannot wrap
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  eval \"$(vramcap env --group desk --limit 8GiB)\"
  vramcap env --format systemd --group triton --limit 75% > triton.service.d/vramcap.conf
  docker run --gpus all $(vramcap env --format docker --group triton --limit 8GiB) IMAGE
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
    /// Arguments for `docker run`, with the mounts
    Docker,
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
        let library = libraries::preload(libraries::Wish::Lasting)?;
        if [
            Path::new("/dev/shm"),
            Path::new("/var/tmp"),
            &std::env::temp_dir(),
        ]
        .contains(&library.ancestors().nth(3).unwrap_or(&library))
        {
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
            Format::Docker => docker(settings()?, &library),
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
}

impl Format {
    /// Prints what keeps CUDA from starting: our library, told why; or else no visible device.
    fn print_failure(self) {
        let library = libraries::preload(libraries::Wish::Lasting).ok();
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
            Self::Docker => {
                let mounted = path.map(|path| format!("-v {path}:{path}:ro "));
                mounted.unwrap_or_default() + &each(|name, value| format!("-e {name}={value} "))
            }
            Self::Mpirun => each(|name, value| format!("-x {name}={value} ")),
            Self::Path => library
                .map(|it| it.display().to_string())
                .unwrap_or_default(),
        };
        let _ = writeln!(io::stdout(), "{}", text.trim_end());
    }
}

fn variables(settings: &Settings, preload: OsString) -> Result<Vec<(String, String)>> {
    let all = [("LD_PRELOAD".into(), preload)]
        .into_iter()
        .chain(settings.variables());
    all.map(|(name, value)| match value.into_string() {
        Ok(value) => Ok((name, value)),
        Err(value) => Err(anyhow!("{name} would be {value:?}, which is not UTF-8")),
    })
    .collect()
}

fn sh(settings: &Settings, library: &Path) -> Result<String> {
    let lines: Vec<String> = variables(settings, libraries::ld_preload(library))?
        .iter()
        .map(|(name, value)| format!("export {name}={}", shell_word(value)))
        .collect();
    Ok(lines.join("\n"))
}

fn systemd(settings: &Settings, library: &Path) -> Result<String> {
    if let Some(folder) = libraries::closed_to_others(library) {
        say(format_args!(
            "a service of another user cannot enter {folder:?}, and would run uncapped; \
             for one of those, set XDG_DATA_HOME=/usr/local/share"
        ));
    }
    let escape = |character: char| match character {
        '%' => "%%".into(),
        '"' | '\\' => format!("\\{character}"),
        _ if character.is_control() => format!("\\u{:04x}", u32::from(character)),
        _ => character.to_string(),
    };
    let mut text = String::from("[Service]");
    for (name, value) in variables(settings, library.into())? {
        let value: String = value.chars().map(escape).collect();
        text += &format!("\nEnvironment=\"{name}={value}\"");
    }
    Ok(text)
}

fn docker(mut settings: Settings, library: &Path) -> Result<String> {
    let mut words = mount(library, ":ro")?.to_vec();
    // The file's values are all among the variables, but for the groups that it declares.
    settings.origins.remove(&Key::Config);
    if let Some(file) = settings
        .config
        .as_ref()
        .filter(|_| !settings.declared.is_empty())
    {
        words.extend(mount(file, ":ro")?);
        settings.origins.insert(Key::Config, Origin::Flag);
    }
    let outputs = [&settings.report, &settings.log_file].into_iter().flatten();
    let mut folders: Vec<&Path> = outputs
        .filter_map(|file| file.parent())
        .filter(|folder| *folder != Path::new("/dev"))
        .collect();
    if settings.group.is_some() {
        // Docker would make a missing folder for root.
        let state_dir = StateDir::new(&settings.state_dir);
        let made = state_dir.make();
        settings.state_dir = made
            .with_context(|| format!("state_dir {:?}", state_dir.path()))?
            .into();
        folders.push(&settings.state_dir);
        settings
            .origins
            .entry(Key::StateDir)
            .or_insert(Origin::Flag);
        // A group belongs to one user.
        if os::user_id() != 0 && !is_docker_rootless() {
            // SAFETY: getegid has no preconditions.
            let group_id = unsafe { libc::getegid() };
            words.extend(["--user".into(), format!("{}:{group_id}", os::user_id())]);
            // The image has no such user. PyTorch would fail to look it up, and to write its caches.
            let name = os::user_name(os::user_id());
            words.extend(passed_by(
                "-e",
                vec![("USER".into(), name), ("HOME".into(), "/tmp".into())],
            ));
        }
    }
    folders.sort();
    folders.dedup();
    for folder in folders {
        words.extend(mount(folder, "")?);
    }
    words.extend(passed_by("-e", variables(&settings, library.into())?));
    Ok(command_line(&words))
}

/// There we are the container's root, and our own number is another user's. Podman may stand in.
fn is_docker_rootless() -> bool {
    let mut info = Command::new("docker");
    let said = info.args(["info", "--format", "{{json .}}"]).output();
    let said = said.map(|it| it.stdout).unwrap_or_default();
    let said = String::from_utf8_lossy(&said);
    said.contains("name=rootless") || said.contains(r#""rootless":true"#)
}

fn mount(path: &Path, options: &str) -> Result<[String; 2]> {
    let text = path.to_string_lossy();
    ensure!(
        !text.contains(':') && path.parent().is_some(),
        "docker cannot mount {path:?}: choose a folder other than /, with no colon in its path"
    );
    Ok(["-v".into(), format!("{text}:{text}{options}")])
}

fn mpirun(settings: &Settings, library: &Path) -> Result<String> {
    if settings.group.is_none() {
        say("without --group, each rank gets the whole limit to itself");
    }
    let variables = variables(settings, libraries::ld_preload(library))?;
    Ok(command_line(&passed_by("-x", variables)))
}

/// Given a name alone, both launchers pass on their own value, which then needs no quotes.
fn passed_by(flag: &str, variables: Vec<(String, String)>) -> Vec<String> {
    let pass = |(name, value): (String, String)| {
        let is_inherited = std::env::var(&name).is_ok_and(|own| own == value);
        let by_name = is_inherited && needs_quotes(&value);
        [
            flag.into(),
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
