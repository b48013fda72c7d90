//! What each parser must do with any bytes at all. The property tests and `scripts/fuzz` share
//! these. Each check panics on a fault, and returns whether the input was accepted.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;

use vramcap_core::account::{Account, Membership};
use vramcap_core::history::{History, Peaks, Refusal, Refusals};
use vramcap_core::ledger::{Ceilings, Chain, Link, Role};
use vramcap_core::settings::{Budget, Key, Settings};
use vramcap_core::store::layout::{CARD_BLOCKS, LEDGER_BLOCK, MEMBER_BLOCKS};
use vramcap_core::store::{self, StateDir, Store};
use vramcap_core::units::{GIB, Grammar, Identity, Kind, Label, MIB, PerDevice, Size};
use vramcap_report::{Refuser, Report};

pub const LIMIT: Grammar = Grammar {
    no_size: "none",
    zero_is_fine: false,
};

pub fn card(index: u32) -> Identity {
    Identity {
        uuid: format!("GPU-{index:x}abcdef0-0000"),
        index,
        name: "Test card".into(),
        real_total: 12 * GIB,
        is_integrated: false,
    }
}

pub fn size(input: &[u8]) -> bool {
    let Ok(size) = String::from_utf8_lossy(input).parse::<Size>() else {
        return false;
    };
    assert_eq!(size.to_string().parse(), Ok(size));
    assert!(matches!(size, Size::Bytes(_)) || size.of(GIB) <= GIB);
    true
}

pub fn device_list(input: &[u8]) -> bool {
    let Ok(sizes) = PerDevice::parse(&String::from_utf8_lossy(input), LIMIT) else {
        return false;
    };
    assert_ne!(sizes, PerDevice::default());
    assert_eq!(PerDevice::parse(&sizes.spell(LIMIT), LIMIT), Ok(sizes));
    true
}

pub fn budget(input: &[u8]) -> bool {
    let Ok(budget) = String::from_utf8_lossy(input).parse::<Budget>() else {
        return false;
    };
    let limits = budget.limits(&card(0));
    assert!(limits.total(GIB) <= limits.ceiling() && limits.ceiling() <= limits.real_total);
    assert_eq!(budget.to_string().parse(), Ok(budget));
    true
}

pub fn load_config(input: &[u8], folder: &Path) -> Result<Settings, String> {
    let path = folder.join("config.toml");
    fs::write(&path, input).unwrap();
    Settings::from_sources(&[(Key::Config, path.into())], &BTreeMap::new())
        .map_err(|error| error.to_string())
}

/// A refusal is one short line; what is accepted reaches a child unchanged, through variables.
pub fn config_file(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let settings = match load_config(input, folder.path()) {
        Ok(settings) => settings,
        Err(error) => {
            assert!(error.contains("config.toml"), "{error}");
            assert!(!error.contains(char::is_control), "{error:?}");
            assert!(error.chars().count() < 1500, "{error}");
            return false;
        }
    };
    let variables = settings.variables().into_iter();
    let environment: BTreeMap<OsString, OsString> = variables
        .inspect(|(_, value)| assert!(!value.as_encoded_bytes().contains(&0), "{value:?}"))
        .map(|(name, value)| (name.into(), value))
        .collect();
    let inherited = Settings::from_sources(&[], &environment).unwrap();
    for key in Key::ALL {
        assert_eq!(inherited.value(*key), settings.value(*key));
    }
    true
}

/// Does a little of all that a member does.
fn work((store, _): (Store, bool)) -> store::Result<Membership> {
    let links = vec![Link::new(store, Role::Group)];
    let member = Membership::new(
        Chain::of(links),
        "worker",
        &"job.py".parse::<Label>().unwrap(),
    )?;
    let ledger = member.ledger();
    let name = ledger.names().intern("libexample.so");
    History(ledger).start_reporting();
    member.mark_phase(Some("load"));
    let account = Account::open(&member, &card(0), false)?;
    let host = Account::open(&member, &card(0), true)?;
    let ceilings = Ceilings {
        links: Ceilings::NONE.links.map(|_| 4 * GIB),
        ..Ceilings::NONE
    };
    for bytes in [GIB, 4 * GIB] {
        if let Some(claim) = account.claim(bytes, &ceilings) {
            claim.commit(Kind::Plain, name);
        }
    }
    host.force(MIB).commit(Kind::Plain, name);
    let in_force = member
        .chain()
        .in_force(&member.chain().budgets()?, &[], &card(0));
    account.record_refusal(&Refusal {
        cards: 1,
        granted: 0,
        kind: Some(Kind::Plain),
        can_spill: true,
        budget: None,
        weighing: account.weigh(&in_force, 0, Some(GIB.into())),
        size: 4 * GIB,
        caller: name,
        phase: Some("load".into()),
        refuser: Refuser::Vramcap,
        code: 2,
        limit: 4 * GIB,
        total: 4 * GIB,
        real_free: Some(GIB),
    });
    Refusals(ledger).unrecovered_seconds(60);
    Peaks(account.entry()).reset_recent();
    drop((account, host));
    Ok(member)
}

fn busy_group(state_dir: &Path) -> Membership {
    let budget = "limit=4GiB,1=50%;spill=1GiB".parse().unwrap();
    work(StateDir::new(state_dir).join("group", &budget).unwrap()).unwrap()
}

/// Damages a living group's file, then reads the group and works in it.
///
/// Every ten bytes of `input` choose a word that is in use, or the next one, and its new value.
pub fn group_state(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let _founder = busy_group(folder.path());
    let found = fs::read_dir(folder.path().join("group")).unwrap().next();
    let path = found.unwrap().unwrap().path();
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .open(path)
        .unwrap();
    let mut offsets = Vec::new();
    for part in [LEDGER_BLOCK, CARD_BLOCKS, MEMBER_BLOCKS].map(|it| it.bytes(0)) {
        let mut bytes = vec![0; part.len()];
        file.read_exact_at(&mut bytes, part.start as u64).unwrap();
        let words = part.step_by(8).zip(bytes.as_chunks().0);
        let in_use = words.filter(|(offset, word)| *offset < 128 || **word != [0; 8]);
        offsets.extend(in_use.flat_map(|(offset, _)| [offset, offset + 8]));
    }
    for [low, high, value @ ..] in input.as_chunks::<10>().0 {
        let offset = offsets[usize::from(u16::from_le_bytes([*low, *high])) % offsets.len()];
        file.write_all_at(value, offset as u64).unwrap();
    }

    let joined = StateDir::new(folder.path()).join("group", &Budget::default());
    let Ok(member) = joined.and_then(work) else {
        return false;
    };
    let written = Report::of(member.ledger()).map(|made| serde_json::to_vec(&made).unwrap());
    written.is_ok_and(|json| {
        assert!(report(&json));
        true
    })
}

/// A report with every part filled in.
pub fn sample_report() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    serde_json::to_vec(&Report::of(busy_group(folder.path()).ledger()).unwrap()).unwrap()
}

pub fn report(input: &[u8]) -> bool {
    let Ok(report) = Report::parse(input) else {
        return false;
    };
    let written = serde_json::to_vec(&report).unwrap();
    assert_eq!(Report::parse(&written).ok(), Some(report));
    true
}
