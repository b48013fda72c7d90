//! Each cause, from a report that is written by hand.

use serde_json::json;
use vramcap_core::units::{Kind, MIB};

use super::step::{Advice, Need};
use super::*;
use crate::*;

const CARD: u64 = 12_000;
const CONTEXT: u64 = 300;

/// A job that holds `held` MiB of one kind beside its context, and then fails.
fn job(kind: Kind, held: u64) -> Report {
    let kinds = [(Kind::Overhead, CONTEXT), (kind, held)];
    let snapshot = Snapshot {
        uuid: "GPU-0".into(),
        real_total: CARD * MIB,
        limit: CARD * MIB,
        total: CARD * MIB,
        peak: (CONTEXT + held) * MIB,
        others: Some(0),
        ..Snapshot::default()
    };
    let mut device = Device {
        snapshot,
        ..Device::default()
    };
    device.peak_makeup.by_kind = kinds
        .map(|(kind, mib)| (kind.name().into(), mib * MIB))
        .into();
    Report {
        group: Some("job".into()),
        exit: Some(Exit::Code(1)),
        duration_ms: 60_000,
        processes: 1,
        devices: vec![device],
        ..Report::default()
    }
}

fn level(owner: LevelOwner, name: &str, limit: u64, used: u64) -> WeighedLevel {
    WeighedLevel {
        owner,
        is_own: name == "job",
        name: name.into(),
        limit: Some(limit * MIB),
        used: used * MIB,
        inside: used * MIB,
        reserve: 0,
    }
}

/// The same job, refused `asked` MiB more at its end: by its limit, or else by the driver.
fn refused(kind: Kind, held: u64, asked: u64, limit: Option<u64>, others: u64) -> Report {
    let mut report = job(kind, held);
    let (device, used, ceiling) = (
        &mut report.devices[0],
        CONTEXT + held,
        limit.unwrap_or(CARD),
    );
    let (free, own) = (CARD - others - used, used * MIB);
    let it = &mut device.snapshot;
    (it.limit, it.total, it.capped) = (ceiling * MIB, ceiling * MIB, limit.is_some());
    (it.refusals, it.others) = (1, Some(others * MIB));
    device.refusal_groups.push(RefusalGroup {
        size: asked.wrapping_mul(MIB),
        by: limit.map_or(Refuser::Driver, |_| Refuser::Vramcap),
        code: 2,
        count: 1,
        first_ms: 59_900,
        last_ms: 59_900,
        limit: ceiling * MIB,
        total: ceiling * MIB,
        used: own,
        used_by_kind: device.peak_makeup.by_kind.clone(),
        real_free: Some(free * MIB),
        kind: Some(kind.name().into()),
        can_spill: Some(true),
        sharing: Some(Sharing {
            processes: 1,
            own,
            cards: 1,
        }),
        levels: vec![
            WeighedLevel {
                limit: None,
                ..level(LevelOwner::Process, "", 0, used)
            },
            level(LevelOwner::Group, "job", ceiling, used),
            level(LevelOwner::Free, "", free, 0),
        ],
        ..RefusalGroup::default()
    });
    report
}

fn under_a_limit(held: u64, asked: u64) -> Report {
    refused(Kind::Plain, held, asked, Some(4096), 0)
}

fn refusal(report: &mut Report) -> &mut RefusalGroup {
    &mut report.devices[0].refusal_groups[0]
}

#[track_caller]
fn expect(report: &Report, cause: Cause) -> Verdict {
    let verdict = Verdict::of(report);
    assert_eq!(verdict.cause, cause, "{verdict:#?}");
    verdict
}

/// What the reader is told to try, in order.
fn tries(verdict: &Verdict) -> Vec<String> {
    let steps = verdict.steps.iter().map(ToString::to_string);
    let tried = |text: String| Some(text.strip_prefix("Try `")?.split_once("`:")?.0.into());
    steps.filter_map(tried).collect()
}

fn advice(verdict: &Verdict) -> Vec<Advice> {
    verdict.steps.iter().map(|it| it.advice.clone()).collect()
}

/// Adds `step` MiB of `kind` each second, until just before the end.
fn with_a_climb(mut report: Report, kind: Kind, step: u64) -> Report {
    let (device, name) = (&mut report.devices[0], kind.name().to_owned());
    for second in 0..60 {
        let mut by_kind = device.peak_makeup.by_kind.clone();
        *by_kind.get_mut(&name).unwrap() -= (59 - second) * step * MIB;
        device.timeline.push(Sample {
            at_ms: second * 1000,
            until_ms: second * 1000 + 1,
            used: by_kind.values().sum(),
            by_kind,
            after: None,
        });
    }
    report
}

#[test]
fn no_cuda_and_not_yet() {
    let mut report = Report::default();
    expect(&report, Cause::NotYet);
    report.exit = Some(Exit::Code(0));
    assert_eq!(
        advice(&expect(&report, Cause::NoCuda)),
        [Advice::CheckThePreload]
    );
}

#[test]
fn waiting() {
    let waiting = Some(Waiting {
        reserve: 4096 * MIB,
        waits_for: String::new(),
        ahead: Vec::new(),
    });
    let verdict = expect(
        &Report {
            waiting,
            ..Report::default()
        },
        Cause::Waiting,
    );
    assert!(
        verdict
            .headline
            .contains("a reserve of 4 GiB, and is first")
    );
}

#[test]
fn no_refusal_and_gate() {
    let mut report = job(Kind::Plain, 1000);
    assert_eq!(
        advice(&expect(&report, Cause::NoRefusal)),
        [Advice::ReadItsOutput]
    );
    report.gates.push(Gate {
        name: "strict".into(),
        passed: false,
        reason: None,
    });
    assert_eq!(
        advice(&expect(&report, Cause::Gate)),
        [Advice::CompareWithBaseline]
    );
}

#[test]
fn spilled() {
    let mut report = job(Kind::Plain, 11_000);
    (report.exit, report.devices[0].snapshot.spilled_peak) = (Some(Exit::Code(0)), 5);
    let verdict = expect(&report, Cause::Spilled);
    assert_eq!(advice(&verdict), [Advice::SpillIsSlow { spilled: 5 }]);
}

#[test]
fn overflowed() {
    let mut report = job(Kind::Plain, 27_000);
    for exit in [0, 1] {
        report.exit = Some(Exit::Code(exit));
        let verdict = expect(&report, Cause::Overflowed);
        assert!(
            verdict
                .headline
                .contains("overflowed to host memory, which is slow")
        );
        assert_eq!(tries(&verdict), ["--headroom 256MiB"]);
    }
    // Managed memory may lie anywhere, and a context's size that was set is no measurement.
    expect(&job(Kind::Managed, 27_000), Cause::NoRefusal);
    let mut report = job(Kind::Plain, CARD - 100);
    report.devices[0].snapshot.overhead_methods = vec![OverheadMethod::Fixed];
    expect(&report, Cause::NoRefusal);
}

#[test]
fn an_overflow_into_what_the_desktop_held_is_only_a_possibility() {
    let mut report = job(Kind::Plain, 11_500);
    report.devices[0].snapshot.others = Some(1000 * MIB);
    expect(&report, Cause::NoRefusal);
    report.devices[0].snapshot.overhead_methods = vec![OverheadMethod::Measured];
    assert!(
        expect(&report, Cause::Overflowed)
            .headline
            .contains("may have")
    );
}

#[test]
fn routine_and_unclear() {
    let mut report = under_a_limit(1000, 9000);
    let after = |grants, until_ms| {
        Some(Afterwards {
            grants,
            synchronisations: 0,
            until_ms,
        })
    };
    report.duration_ms = 62_000;
    refusal(&mut report).afterwards = after(2, 61_000);
    expect(&report, Cause::Routine);
    for grants in [1, 2, 64] {
        refusal(&mut report).afterwards = after(grants, 59_950);
        assert_eq!(
            advice(&expect(&report, Cause::Unclear))[0],
            Advice::AppliesIfItRanOut
        );
    }
    // The count stops there, so the work may have gone on for as long as the run.
    report.duration_ms = 600_000;
    expect(&report, Cause::Routine);
    refusal(&mut report).afterwards = after(2, 59_950);
    expect(&report, Cause::Unclear);
    report.exit = Some(Exit::Signal(libc::SIGABRT));
    expect(&report, Cause::Unclear);
    report.exit = Some(Exit::Code(0));
    expect(&report, Cause::Routine);
}

#[test]
fn ranks_that_each_die_of_one_request_are_no_autotuner() {
    let mut report = under_a_limit(1000, 9000);
    let device = &mut report.devices[0];
    (device.snapshot.peak, device.peak_makeup.at_ms) = (4000 * MIB, 59_900);
    let it = refusal(&mut report);
    it.count = 4;
    it.afterwards = Some(Afterwards {
        grants: 2,
        synchronisations: 0,
        until_ms: 59_950,
    });
    expect(&report, Cause::Routine);
    assert_eq!(doubtful_refusals(&report).count(), 0);
    report.processes = 4;
    expect(&report, Cause::Unclear);
    assert_eq!(doubtful_refusals(&report).count(), 1);
}

#[test]
fn bad_size() {
    let verdict = expect(&under_a_limit(1000, 4u64.wrapping_neg()), Cause::BadSize);
    assert!(verdict.facts[1].contains("it is -4194304"));
}

#[test]
fn too_large() {
    assert!(tries(&expect(&under_a_limit(0, 40_000), Cause::TooLarge)).is_empty());
    let near = refused(Kind::Plain, 0, 12_500, None, 0);
    assert_eq!(tries(&expect(&near, Cause::TooLarge)), ["--spill 2GiB"]);
}

#[test]
fn near_miss() {
    let mut report = under_a_limit(2700, 2000);
    let verdict = expect(&report, Cause::NearMiss);
    assert_eq!(tries(&verdict), ["--limit 5376MiB", "--spill 3GiB"]);
    assert!(verdict.steps.iter().all(|it| it.sure));
    report.group_lives_on = true;
    assert_eq!(
        tries(&Verdict::of(&report))[0],
        "vramcap set job --limit 5376MiB"
    );
}

#[test]
fn each_budget_that_was_in_the_way_is_raised_by_whoever_can() {
    let above = |owner, name| {
        let mut report = under_a_limit(2700, 2000);
        refusal(&mut report)
            .levels
            .insert(2, level(owner, name, 6000, 5000));
        expect(&report, Cause::NearMiss)
    };
    let both = "vramcap set team --limit 7424MiB` and `--limit 5376MiB";
    assert_eq!(tries(&above(LevelOwner::Group, "team"))[0], both);
    assert_eq!(tries(&above(LevelOwner::Group, "a; rm")), ["--spill 3GiB"]);
    assert!(advice(&above(LevelOwner::User, "")).contains(&Advice::RaiseUserBudget(6000 * MIB)));

    let mut report = under_a_limit(2700, 1000);
    refusal(&mut report).levels[0].limit = Some(3500 * MIB);
    assert!(advice(&Verdict::of(&report)).contains(&Advice::RaiseProcessLimit(3500 * MIB)));
}

#[test]
fn far_miss() {
    let verdict = expect(
        &refused(Kind::Plain, 11_000, 11_000, None, 0),
        Cause::FarMiss,
    );
    assert_eq!(advice(&verdict), [Advice::NeedLess(asker::Asker::Other)]);
}

#[test]
fn fragmented() {
    let mut report = under_a_limit(3000, 2000);
    let failure = Moment {
        live: 100 * MIB,
        cached: 2900 * MIB,
        ..Moment::default()
    };
    report.devices[0].traces.push(Trace {
        pid: 0,
        source: Source::Pytorch,
        peak: Moment::default(),
        failure: Some(failure),
        later_blocks: 0,
        latest: Moment::default(),
    });
    let verdict = expect(&report, Cause::Fragmented);
    let expected = json!({
        "flags": null,
        "command": null,
        "environment": "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "sure": true,
        "text": "PyTorch can then give the gaps back, and use them for any size.",
    });
    assert_eq!(json!(verdict.steps[0]), expected);
}

#[test]
fn crowded() {
    let mut report = refused(Kind::Plain, 10_000, 3000, None, 0);
    refusal(&mut report).sharing = Some(Sharing {
        processes: 4,
        own: 300 * MIB,
        cards: 4,
    });
    let verdict = expect(&report, Cause::Crowded);
    assert!(verdict.headline.ends_with("it left 3 other cards unused."));
}

#[test]
fn others() {
    let mut report = refused(Kind::Plain, 0, 11_000, None, 1500);
    assert_eq!(
        tries(&expect(&report, Cause::Others)),
        ["--headroom 256MiB --spill 2GiB"]
    );
    let orphan = Holder {
        pid: Some(7),
        bytes: 1500 * MIB,
        ..Holder::default()
    };
    report.devices[0].neighbours.push(Neighbour {
        group: "run-1-4ae760".into(),
        limit: None,
        reserve: 0,
        used: orphan.bytes,
        members: vec![orphan],
        is_orphaned: true,
    });
    assert_eq!(tries(&expect(&report, Cause::Others))[0], "kill 7");
}

#[test]
fn reserved() {
    let mut report = refused(Kind::Plain, 0, 7000, Some(CARD), 0);
    let mut by_other_users = report.clone();
    let inside = 6300 * MIB;
    let card = WeighedLevel {
        inside,
        ..level(LevelOwner::Card, "", CARD, CONTEXT)
    };
    refusal(&mut report).levels.insert(2, card);
    let verdict = expect(&report, Cause::Reserved);
    assert_eq!(tries(&verdict).last().unwrap(), "--reserve 7424MiB --queue");

    let it = refusal(&mut by_other_users);
    it.levels[2].limit = Some(5700 * MIB);
    let (level, name) = (BudgetLevel::Reserves, OTHER_USERS.into());
    it.budget = Some(BudgetHit {
        level,
        name,
        limit: 6000 * MIB,
        used: it.used,
    });
    assert_eq!(
        expect(&by_other_users, Cause::Reserved).headline,
        verdict.headline
    );
}

#[test]
fn growth() {
    let report = with_a_climb(under_a_limit(3790, 20), Kind::Plain, 20);
    assert!(
        expect(&report, Cause::Growth)
            .headline
            .contains("(20 MiB/s)")
    );
    let mut living = with_a_climb(job(Kind::Plain, 3790), Kind::Plain, 20);
    living.exit = None;
    assert_eq!(
        advice(&expect(&living, Cause::Growth)),
        [Advice::LookForALeak]
    );
    living.duration_ms += 15_000;
    expect(&living, Cause::NoRefusal);
}

#[test]
fn a_leak_that_went_on_inside_a_flushed_cache_is_still_growth() {
    let mut report = with_a_climb(under_a_limit(3790, 20), Kind::Plain, 20);
    let flush = RefusalGroup {
        recovered: 1,
        ..refusal(&mut report).clone()
    };
    let fatal = refusal(&mut report);
    (fatal.first_ms, fatal.last_ms, report.duration_ms) = (80_000, 80_000, 80_100);
    expect(&report, Cause::Filled);
    report.devices[0].refusal_groups.insert(0, flush);
    expect(&report, Cause::Growth);
}

#[test]
fn filled() {
    let mut report = under_a_limit(3600, 500);
    assert_eq!(tries(&expect(&report, Cause::Filled))[0], "--limit 4736MiB");
    report.devices[0].first_look_ms = Some(0);
    assert_eq!(
        tries(&expect(&report, Cause::Filled))[0],
        "--advertise 4GiB --limit 4736MiB"
    );
}

#[test]
fn unknown_size_of_a_buffer_blames_no_desktop_and_gives_no_shortfall() {
    let mut report = refused(Kind::Vmm, 10_600, 112, None, 1024);
    let verdict = expect(&report, Cause::UnknownSize);
    assert!(
        verdict
            .headline
            .ends_with("not known, as it came in pieces; it got as far as 10.35 GiB.")
    );
    assert!(verdict.facts[0].contains("size of the model's weights"));
    assert!(!verdict.lines().any(|it| it.contains("short")));
    assert_eq!(tries(&verdict), ["--spill 4GiB"]);
    assert!(!verdict.steps[0].sure);

    refusal(&mut report).can_spill = Some(false);
    let expected = [
        Advice::SpillOnLinux(4096 * MIB),
        Advice::SmallerWeights,
        Advice::CloseOthersIfItFits {
            alone: (CARD - CONTEXT) * MIB,
        },
    ];
    assert_eq!(advice(&expect(&report, Cause::UnknownSize)), expected);
    // A real build takes its time.
    expect(&with_a_climb(report, Kind::Vmm, 100), Cause::UnknownSize);
}

#[test]
fn a_driver_that_lacks_memory_of_its_own_is_put_down_to_what_filled_the_card() {
    for (kind, held, others, cause) in [
        (Kind::Vmm, 100, 11_590, Cause::Others),
        (Kind::Plain, 10_690, 1000, Cause::Filled),
        (Kind::Vmm, 10_690, 1000, Cause::UnknownSize),
        (Kind::Vmm, 5000, 1000, Cause::Unknown),
    ] {
        let mut report = refused(kind, held, 0, None, others);
        refusal(&mut report).kind = Some(Kind::Overhead.name().into());
        expect(&report, cause);
    }
}

#[test]
fn unknown_size_of_a_tensor() {
    let mut report = refused(Kind::Vmm, 0, 3800, Some(4096), 0);
    let it = refusal(&mut report);
    (it.at_least, it.caller) = (true, "libtorch_cuda.so".into());
    let verdict = expect(&report, Cause::UnknownSize);
    assert_eq!(advice(&verdict)[0], Advice::HigherLimit(Need::Unknown));
    assert!(verdict.facts[0].contains("Tried to allocate"));
}

#[test]
fn managed() {
    let verdict = expect(
        &refused(Kind::Managed, 0, 20_000, Some(4096), 0),
        Cause::Managed,
    );
    assert_eq!(tries(&verdict), ["--managed ignore"]);
    let mut report = refused(Kind::Managed, 0, 6000, Some(4096), 0);
    let budget = level(LevelOwner::User, "", 4096, CONTEXT);
    refusal(&mut report).levels.insert(2, budget);
    assert!(!advice(&Verdict::of(&report)).contains(&Advice::IgnoreManaged));
}

#[test]
fn unknown_and_pinned_host() {
    let mut report = refused(Kind::Plain, 100, 100, None, 0);
    assert_eq!(
        advice(&expect(&report, Cause::Unknown)),
        [Advice::LookForAnotherLimit]
    );
    refusal(&mut report).code = 600;
    assert_eq!(
        advice(&expect(&report, Cause::Unknown)),
        [Advice::LookForADriverFault]
    );
    refusal(&mut report).by = Refuser::PinnedHost;
    assert_eq!(expect(&report, Cause::PinnedHost).device, None);
}
