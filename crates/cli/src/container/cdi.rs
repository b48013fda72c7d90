//! A spec of the Container Device Interface, in which each group is a device.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Needs;
use super::needs::Mount;

pub(super) const KIND: &str = "vramcap.local/group";

pub fn spec(groups: &[(String, Needs)]) -> Result<String> {
    let mut devices = Vec::<Value>::new();
    for (group, needs) in groups {
        let name = device_name(group)?;
        ensure!(
            devices.iter().all(|it| it["name"] != name),
            "two groups would be the CDI device {name:?}: rename one"
        );
        let mounts: Vec<Value> = needs.mounts.iter().map(mount).collect();
        devices.push(json!({"name": name, "containerEdits": {"mounts": mounts}}));
    }
    let spec = json!({"cdiVersion": "0.5.0", "kind": KIND, "devices": devices});
    Ok(serde_json::to_string_pretty(&spec)?)
}

/// A device's name cannot hold a slash, so `team/job` is `team.job`.
fn device_name(group: &str) -> Result<String> {
    let (name, is_plain) = (group.replace('/', "."), |it: char| {
        it.is_ascii_alphanumeric()
    });
    ensure!(
        name.starts_with(is_plain)
            && name.ends_with(is_plain)
            && name.chars().all(|it| is_plain(it) || "_-.:".contains(it)),
        "group {group:?} cannot be a CDI device, whose name is ASCII letters and digits, with \
         _ - . or : between them"
    );
    Ok(name)
}

fn mount(mount: &Mount) -> Value {
    let mode = if mount.is_read_only { "ro" } else { "rw" };
    json!({
        "hostPath": mount.source,
        "containerPath": mount.target,
        "type": "bind",
        "options": ["rbind", mode],
    })
}
