//! Which group a run's process tree belongs to. Inside another run it is that one's, or one within
//! it: any other would be a way out of its cap.

use anyhow::Result;
use vramcap_core::group::make_up_a_name;
use vramcap_core::os;
use vramcap_core::settings::{Budget, Key, Origin, Settings};
use vramcap_core::store::NEST_PREFIX;
use vramcap_core::units::lineage;

use crate::stderr::say;

/// Settles the group and its budget in `settings`. A run that stays in an enclosing one's group gets
/// a nest, which holds its own process tree to its own settings. Returns that nest's name.
pub fn settle(settings: &mut Settings) -> Result<Option<String>> {
    let outer = (!settings.enclosing.is_empty())
        .then(|| Settings::load(&[]))
        .transpose()?;
    let outer = outer.and_then(|outer| Some((outer.group.clone()?, outer)));
    settings.origins.entry(Key::Group).or_insert(Origin::Flag);
    let Some((name, outer)) = outer else {
        settings.group.get_or_insert_with(make_up_a_name);
        settings.enclosing.push(settings.budget.clone());
        return Ok(None);
    };
    let inherited = |own: Budget, outer: &Budget| own.beyond(outer);
    let own_budget = settings
        .enclosing
        .iter()
        .fold(settings.budget.clone(), inherited);
    let wanted = settings.group.clone().unwrap_or_default();
    let can_make_groups = settings.former_user().is_none();
    let is_in_place = settings.state_dir == outer.state_dir;
    if can_make_groups && is_in_place && lineage(&wanted).skip(1).any(|it| it == name) {
        let parents = std::mem::replace(&mut settings.enclosing[0], own_budget);
        settings.from_run.budgets.insert(name, parents.to_string());
        if settings
            .origins
            .get(&Key::Reserve)
            .is_some_and(|it| *it != Origin::Flag)
            && settings.reserve == outer.reserve
        {
            settings.set(Key::Reserve, "none".as_ref(), Origin::Flag)?;
        }
        return Ok(None);
    }
    if wanted != name || !is_in_place {
        say(format_args!(
            "a run inside another cannot leave its group: staying in group {name:?}; `--group {name}/NAME` makes one inside it"
        ));
    }
    (settings.group, settings.state_dir) = (Some(name), outer.state_dir);
    settings.enclosing.push(settings.budget.clone());
    let nest = add_nest(settings);
    settings
        .from_run
        .budgets
        .insert(nest.clone(), own_budget.to_string());
    Ok(Some(nest))
}

/// Puts the process tree into a new nest, and gives its name.
pub(super) fn add_nest(settings: &mut Settings) -> String {
    let nest = format!("{NEST_PREFIX}{}", os::unique_suffix());
    settings.from_run.nests.push(nest.clone());
    nest
}
