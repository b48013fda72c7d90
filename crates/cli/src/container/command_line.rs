//! Finds a container tool in a command, and the word that starts a container. What follows that word
//! is the tool's own business.

use std::ffi::OsString;
use std::path::Path;

/// These run the rest of their command line here, as this user.
const WRAPPERS: &[&str] = &[
    "chrt", "env", "ionice", "mpiexec", "mpirun", "nice", "nohup", "numactl", "setsid", "stdbuf",
    "taskset", "time", "timeout",
];
/// These run it as another user, or on another machine.
const LEAVERS: &[&str] = &[
    "doas",
    "pkexec",
    "runuser",
    "srun",
    "ssh",
    "sudo",
    "systemd-run",
];
/// The tools' own flags that take no value. Those before the subcommand are all that we pass over.
const SWITCHES: &[&str] = &[
    "-D",
    "-d",
    "-q",
    "-r",
    "-s",
    "-v",
    "--debug",
    "--nocolor",
    "--noout",
    "--quiet",
    "--remote",
    "--silent",
    "--syslog",
    "--tls",
    "--tlsverify",
    "--transient-store",
    "--verbose",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tool {
    Docker,
    Podman,
    Apptainer,
}

/// A command that starts a container.
#[derive(Debug, PartialEq)]
pub struct Start {
    pub tool: Tool,
    /// The index of the tool's name, and of the first word after its own flags.
    pub program: usize,
    pub subcommand: usize,
    /// Where flags for the container go. The user's own follow them.
    pub flags: usize,
}

/// Why a cap cannot be carried.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error(
        "`{0}` starts containers that no cap can be carried into; write a spec with `vramcap env \
         --format cdi`, and give each container the device vramcap.local/group=NAME"
    )]
    Several(String),
    #[error(
        "`{0}` uses a container that is there already, and a cap goes in when one is made; make it \
         under `vramcap run`, or with the flags from `vramcap env --format {1}`"
    )]
    Existing(String, &'static str),
    #[error(
        "the cap does not follow a container through `{0}`; put `vramcap run` after that, right before `{1}`"
    )]
    Behind(String, String),
    #[error("the cap cannot be carried to the daemon at {0:?}; use `vramcap run` on that machine")]
    Remote(String),
    #[error(
        "the cap does not follow an image that is run as a program; put `apptainer run` before it"
    )]
    Image,
}

enum Verb {
    Starts,
    /// The next word is the verb.
    Namespace,
    Existing,
    Several,
}

impl Tool {
    fn named(name: &str) -> Option<Self> {
        match name {
            "docker" => Some(Self::Docker),
            "podman" | "podman-remote" => Some(Self::Podman),
            "apptainer" | "singularity" => Some(Self::Apptainer),
            _ => None,
        }
    }

    /// Also that of its format in `env`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
            Self::Apptainer => "apptainer",
        }
    }

    /// None for one that starts nothing, such as `pull`.
    fn verb(self, word: &str) -> Option<Verb> {
        Some(match (self, word) {
            (Self::Apptainer, "run" | "exec" | "shell" | "test" | "start") => Verb::Starts,
            (Self::Apptainer, "instance") => Verb::Namespace,
            (Self::Apptainer, _) => return None,
            (_, "run" | "create") => Verb::Starts,
            (_, "container") => Verb::Namespace,
            (_, "exec" | "start" | "restart" | "restore" | "unpause") => Verb::Existing,
            (_, "compose" | "stack" | "service" | "kube" | "play" | "pod") => Verb::Several,
            _ => return None,
        })
    }
}

fn name_of(word: &str) -> &str {
    Path::new(word)
        .file_name()
        .and_then(|it| it.to_str())
        .unwrap_or_default()
}

/// None for a command that starts no container, as far as its words show.
pub fn find(words: &[OsString]) -> Result<Option<Start>, Obstacle> {
    let words: Vec<_> = words.iter().map(|it| it.to_string_lossy()).collect();
    let names: Vec<&str> = words.iter().map(|it| name_of(it)).collect();
    let is_composer = |name: &str| ["docker-compose", "podman-compose"].contains(&name);
    let is_tool = |name: &&str| Tool::named(name).is_some() || is_composer(name);
    let program = match names.first() {
        Some(first) if first.ends_with(".sif") => return Err(Obstacle::Image),
        Some(first) if is_tool(first) || WRAPPERS.contains(first) || LEAVERS.contains(first) => {
            names.iter().position(is_tool)
        }
        _ => None,
    };
    // A `vramcap run` further on carries its own cap in.
    let Some(program) = program.filter(|it| !names[..*it].contains(&"vramcap")) else {
        return Ok(None);
    };
    let Some(tool) = Tool::named(names[program]) else {
        return Err(Obstacle::Several(names[program].into()));
    };
    let mut subcommand = program + 1;
    while let Some(flag) = words.get(subcommand).filter(|it| it.starts_with('-')) {
        let is_whole = flag.contains('=') || (flag.len() > 2 && !flag.starts_with("--"));
        let is_last = words
            .get(subcommand + 1)
            .is_none_or(|it| tool.verb(it).is_some());
        subcommand += if is_whole || is_last || SWITCHES.contains(&&**flag) {
            1
        } else {
            2
        };
    }
    let verb_at = |index: usize| tool.verb(words.get(index)?);
    let verb = subcommand + usize::from(matches!(verb_at(subcommand), Some(Verb::Namespace)));
    let said = || format!("{} {}", names[program], words[verb]);
    let is_instance = |word: &std::borrow::Cow<str>| word.starts_with("instance://");
    match verb_at(verb) {
        None | Some(Verb::Namespace) => Ok(None),
        Some(Verb::Several) => Err(Obstacle::Several(said())),
        Some(Verb::Existing) => Err(Obstacle::Existing(said(), tool.name())),
        Some(Verb::Starts) if tool == Tool::Apptainer && words[verb..].iter().any(is_instance) => {
            Err(Obstacle::Existing(
                format!("{} instance://", said()),
                tool.name(),
            ))
        }
        Some(Verb::Starts) => match names[..program].iter().find(|it| LEAVERS.contains(it)) {
            Some(leaver) => Err(Obstacle::Behind((*leaver).into(), names[program].into())),
            None => Ok(Some(Start {
                tool,
                program,
                subcommand,
                flags: verb + 1,
            })),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(line: &str) -> Result<Option<Start>, Obstacle> {
        find(&Vec::from_iter(
            line.split(' ').filter(|it| *it != "^").map(OsString::from),
        ))
    }

    #[test]
    fn flags_go_right_after_the_word_that_starts_a_container() {
        for line in [
            "docker run ^ image run",
            "/usr/bin/docker -D --log-level warn container run ^ image",
            "docker -lwarn --config=run create ^ image",
            "podman --root /run --a-new-switch run ^ image",
            "env A=b timeout 10 podman run ^ image docker run",
            "mpirun -n 2 singularity -q exec ^ --nv image.sif start",
            "apptainer instance start ^ image.sif name",
        ] {
            let flags = found(line).unwrap().map(|it| it.flags);
            assert_eq!(flags, line.split(' ').position(|it| it == "^"), "{line}");
        }
    }

    #[test]
    fn what_starts_no_container_is_left_alone() {
        for line in [
            "docker",
            "docker --config",
            "docker container",
            "docker -D logs run",
            "docker build -t run .",
            "apptainer instance list",
            "echo docker run",
            "sudo docker ps",
            "srun vramcap run -- apptainer exec image.sif",
        ] {
            assert_eq!(found(line), Ok(None), "{line}");
        }
    }

    #[test]
    fn what_cannot_be_capped_names_the_way_that_works() {
        for (line, way) in [
            ("docker compose up", "--format cdi"),
            ("nice docker-compose up", "--format cdi"),
            ("podman kube play pod.yaml", "--format cdi"),
            ("docker container exec name ls", "--format docker"),
            ("podman start name", "--format podman"),
            ("apptainer exec instance://name ls", "--format apptainer"),
            ("time sudo -E docker run image", "through `sudo`"),
            ("./image.sif", "apptainer run"),
        ] {
            assert!(found(line).unwrap_err().to_string().contains(way), "{line}");
        }
    }
}
