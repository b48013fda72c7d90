//! Seeded property tests of every parser: sizes, device lists, budgets, config files, group state
//! and reports.

mod checks;

use checks::{LIMIT, card};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use vramcap_core::settings::Budget;
use vramcap_core::settings::Key;
use vramcap_core::units::PerDevice;
use vramcap_core::units::{GIB, KIB, MIB, Size, SizeError, TIB};

const UNITS: &[(&str, u64)] = &[
    ("B", 1),
    ("K", KIB),
    ("kB", 1000),
    ("Mi", MIB),
    ("mb", 1_000_000),
    ("GiB", GIB),
    ("g", GIB),
    ("GB", 1_000_000_000),
    ("TIB", TIB),
];

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn size_text() -> impl Strategy<Value = String> {
    prop_oneof![
        "[1-9][0-9]{0,3}(\\.[0-9]{1,12})? ?[kKmMgG](i|iB|b)?",
        "[1-9][0-9]?(\\.[0-9]{1,6})?%",
        "[2-9][0-9]{6,15}",
        "none",
    ]
}

/// A size for all cards, perhaps, and sizes for some of the first four.
#[derive(Clone, Debug)]
struct List {
    others: Option<String>,
    named: std::collections::BTreeMap<u32, String>,
}

impl List {
    fn any() -> impl Strategy<Value = Self> {
        let named = btree_map(0..4u32, size_text(), 0..4);
        (proptest::option::of(size_text()), named)
            .prop_filter("empty", |(others, named)| {
                others.is_some() || !named.is_empty()
            })
            .prop_map(|(others, named)| Self { others, named })
    }

    /// Odd cards go by UUID.
    fn device(index: u32) -> String {
        match index % 2 {
            0 => index.to_string(),
            _ => card(index).uuid,
        }
    }

    fn text(&self) -> String {
        let entry = |(index, size): (&u32, _)| format!("{}={size}", Self::device(*index));
        let items = self.named.iter().map(entry).chain(self.others.clone());
        items.collect::<Vec<_>>().join(", ")
    }

    fn toml(&self) -> String {
        let line = |size| format!("limit = \"{size}\"\n");
        let table =
            |(index, size): (&u32, _)| format!("[device.{}]\n{}", Self::device(*index), line(size));
        let top = self.others.iter().map(line);
        top.chain(self.named.iter().map(table)).collect()
    }

    /// None where the list is silent on the card.
    fn bytes(&self, index: u32) -> Option<Option<u64>> {
        let text = self.named.get(&index).or(self.others.as_ref())?;
        Some(text.parse().ok().map(|size: Size| size.of(12 * GIB)))
    }
}

fn budget_text() -> impl Strategy<Value = String> {
    let keys = select(&["limit", "headroom", "advertise", "spill_min", "spill_above"][..]);
    let entry = (keys, List::any()).prop_map(|(key, list)| format!("{key}={}", list.text()));
    vec(entry, 1..4).prop_map(|entries| entries.join(";"))
}

fn config_text() -> impl Strategy<Value = String> {
    let value = prop_oneof![
        size_text(),
        "info|charge|team|/tmp/x|~/x|a\\\\u0000b|\\\\n|x{2000}"
    ];
    let line = (select(Key::ALL), value)
        .prop_map(|(key, value)| format!("{} = \"{value}\"\n", key.name()));
    (line, List::any()).prop_map(|(line, list)| line + &list.toml())
}

/// Good input with up to three slips of the hand, which gets further into a parser than noise.
fn mistyped(good: impl Strategy<Value = impl Into<Vec<u8>>>) -> impl Strategy<Value = Vec<u8>> {
    let typed = prop_oneof![
        "[-0-9.,=;%\" \\[\\]{}\n]{0,2}".prop_map(String::into_bytes),
        "9{10,25}|\\PC".prop_map(String::into_bytes),
        vec(any::<u8>(), 1),
    ];
    (good, vec((any::<Index>(), 0..3usize, typed), 0..=3)).prop_map(|(good, slips)| {
        let mut bytes: Vec<u8> = good.into();
        for (at, lost, typed) in slips {
            let start = at.index(bytes.len() + 1);
            bytes.splice(start..(start + lost).min(bytes.len()), typed);
        }
        bytes
    })
}

/// Runs `check` on `inputs`, which must fall on both sides of it for the run to mean anything.
fn survives(check: fn(&[u8]) -> bool, inputs: impl Strategy<Value = Vec<u8>>, cases: u32) {
    let accepted = std::cell::Cell::new(0);
    let outcome = proptest::test_runner::TestRunner::new(seeded(cases)).run(&inputs, |input| {
        accepted.set(accepted.get() + u32::from(check(&input)));
        Ok(())
    });
    outcome.unwrap();
    let accepted = accepted.get();
    assert!(
        (cases / 20..=cases - cases / 20).contains(&accepted),
        "{accepted} of {cases} inputs were accepted"
    );
}

#[test]
fn mistyped_sizes_are_refused_or_read_back_alike() {
    survives(checks::size, mistyped(size_text()), 2000);
}

#[test]
fn mistyped_device_lists_are_refused_or_read_back_alike() {
    let lists = List::any().prop_map(|list| list.text());
    survives(checks::device_list, mistyped(lists), 1000);
}

#[test]
fn mistyped_budgets_are_refused_or_read_back_alike() {
    survives(checks::budget, mistyped(budget_text()), 500);
}

#[test]
fn mistyped_config_files_are_refused_or_inherited_alike() {
    survives(checks::config_file, mistyped(config_text()), 1000);
}

#[test]
fn damaged_reports_are_refused_or_read_back_alike() {
    survives(checks::report, mistyped(Just(checks::sample_report())), 500);
}

#[test]
fn damaged_group_state_is_refused_or_survived() {
    let value = prop_oneof![
        any::<u64>(),
        0..2000u64,
        (0..64u32).prop_map(|bit| 1 << bit),
        (0..3u64).prop_map(|less| u64::MAX - less),
    ];
    let edit = (any::<u16>(), value)
        .prop_map(|(word, value)| [&word.to_le_bytes()[..], &value.to_le_bytes()].concat());
    let edits = vec(edit, 1..24).prop_map(|edits| edits.concat());
    survives(checks::group_state, edits, 200);
}

#[test]
fn files_that_would_mislead_or_stall_are_refused_with_their_cause() {
    let tables = (0..20_000).map(|index| format!("[device.{index}]\nlimit = \"1G\"\n"));
    let folder = tempfile::tempdir().unwrap();
    for (text, cause) in [
        ("state_dir = \"~/groups\"".to_owned(), "expands ~"),
        ("report = \"a\\u0000b\"".to_owned(), "NUL"),
        (tables.collect(), "more than 256 devices"),
        ("#".repeat(MIB as usize + 1), "larger than 1 MiB"),
    ] {
        let error = checks::load_config(text.as_bytes(), folder.path()).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_size_is_its_number_times_its_unit_to_the_byte(
        whole in prop_oneof![0..20_000u64, any::<u64>()],
        billionths in 0..1_000_000_000u64,
        (name, unit) in select(UNITS),
        gap in " {0,2}",
    ) {
        let unit = u128::from(unit);
        let exact = u128::from(whole) * unit + u128::from(billionths) * unit / 1_000_000_000;
        let expected = u64::try_from(exact).map(Size::Bytes).or(Err(SizeError::Overflow));
        prop_assert_eq!(format!("{gap}{whole}.{billionths:09}{gap}{name}").parse(), expected);
    }

    #[test]
    fn a_comma_in_a_number_is_never_read_as_a_list(
        text in "([0-3]=)?[0-9]{1,3}(,[0-9]{1,3}){1,3} ?(G|MiB|%)?",
    ) {
        prop_assert_eq!(PerDevice::parse(&text, LIMIT), Err(SizeError::Comma.into()));
    }

    #[test]
    fn each_card_gets_the_size_of_the_strongest_list_that_speaks_of_it(
        weak in List::any(),
        strong in List::any(),
    ) {
        let mut sizes = PerDevice::parse(&weak.text(), LIMIT).unwrap();
        sizes.overlay(PerDevice::parse(&strong.text(), LIMIT).unwrap());
        for index in 0..5 {
            let expected = strong.bytes(index).or(weak.bytes(index)).flatten();
            prop_assert_eq!(sizes.bytes(&card(index)), expected);
        }
    }

    #[test]
    fn no_later_budget_loosens_a_group(group in budget_text(), asked in budget_text()) {
        let [group, asked] = [group, asked].map(|text| text.parse::<Budget>().unwrap());
        let card = card(1);
        let tightened = group.limits(&card).tightened(&asked, &card);
        for limits in [group.limits(&card), asked.limits(&card)] {
            prop_assert!(tightened.ceiling() <= limits.ceiling());
            prop_assert!(tightened.total(GIB) <= limits.total(GIB));
        }
    }

    #[test]
    fn a_config_file_means_the_same_however_it_was_saved(
        list in List::any(),
        newline in select(&["\n", "\r\n", "\r"][..]),
        mark in select(&["", "\u{feff}"][..]),
        encoding in 0..3,
    ) {
        // UTF-16 is told by its mark.
        let mark = if encoding == 0 { mark } else { "\u{feff}" };
        let text = mark.to_owned() + &list.toml().replace('\n', newline);
        let bytes: Vec<u8> = match encoding {
            0 => text.into_bytes(),
            1 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        let folder = tempfile::tempdir().unwrap();
        let budget = checks::load_config(&bytes, folder.path()).unwrap().budget;
        for index in 0..5 {
            prop_assert_eq!(budget.bytes(Key::Limit, &card(index)), list.bytes(index).flatten());
        }
    }

    #[test]
    fn a_report_cut_short_is_refused(end in any::<Index>()) {
        static JSON: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(checks::sample_report);
        prop_assert!(!checks::report(&JSON[..end.index(JSON.len())]));
    }
}
