//! The plan, the rule and the states that ship, run together on seeded machines with no processes.
//!
//! Three users' jobs come and go on two cards, in groups of their own, shared ones and declared ones.
//! Games start, and `run`s are signalled, stopped and killed at any moment.

mod world;

use std::collections::BTreeMap;

use super::*;
use world::{Job, Mishap, TICK, World};

/// `VRAMCAP_TEST_SEEDS` asks for more.
const SEEDS: u64 = 30;
const BUSY_TICKS: u32 = 240;
const LONGEST: Duration = Duration::from_secs(900);

/// How often each thing that the checks are about has happened, over all seeds.
type Seen = BTreeMap<&'static str, u32>;

/// With nothing else changing, the job's end must let another job start, before it starts again.
fn check_it_was_not_in_vain(mut world: World, victim: usize) {
    let starts = |world: &World| world.jobs.iter().map(|it| it.starts).collect::<Vec<_>>();
    let (before, until) = (starts(&world), world.now + Duration::from_secs(20));
    world.is_frozen = true;
    while starts(&world) == before {
        assert!(
            world.now < until,
            "seed {}: job {victim} stepped aside in vain",
            world.seed
        );
        world.tick();
    }
    let others = starts(&world).into_iter().zip(before).enumerate();
    let has_started = |(index, (now, before)): (usize, (u32, u32))| index != victim && now > before;
    assert!(
        others.into_iter().any(has_started),
        "seed {}: job {victim} took its own room back",
        world.seed
    );
}

fn tick(world: &mut World, seen: &mut Seen) {
    for (victim, decision) in world.tick() {
        if let Decision::GiveBack(card) = decision {
            *seen.entry("gave back").or_default() += 1;
            let (headroom, free) = (
                world.jobs[victim].headroom(),
                world.free_when_last_planned(victim, card),
            );
            assert!(
                free < headroom,
                "seed {}: nobody needed job {victim}'s room",
                world.seed
            );
        } else if world.is_calm() {
            *seen.entry("made way").or_default() += 1;
            check_it_was_not_in_vain(world.clone(), victim);
        }
    }
    let waited = world.first_in_line_fits_for();
    assert!(
        waited < 12 * TICK,
        "seed {}: the first in line fits, and does not start",
        world.seed
    );
}

#[test]
fn no_work_is_lost_and_no_memory_is_promised_twice() {
    let mut seen = Seen::new();
    let seeds = std::env::var("VRAMCAP_TEST_SEEDS").map_or(SEEDS, |it| it.parse().unwrap());
    for seed in 0..seeds {
        let mut world = World::new(seed);
        for _ in 0..BUSY_TICKS {
            world.let_something_happen();
            tick(&mut world, &mut seen);
        }
        world.calm_down();
        while !world.jobs.iter().all(Job::is_over) {
            assert!(
                world.now < LONGEST,
                "seed {seed}: jobs wait for ever: {:#?}",
                world.living()
            );
            tick(&mut world, &mut seen);
        }
        for job in &world.jobs {
            let how = match (job.mishap, job.state) {
                (Some(Mishap::Killed), _) => "killed",
                (Some(Mishap::Told), State::Ended(End::Cancelled(_))) => "cancelled in the queue",
                (Some(Mishap::Told), _) if job.steps_aside > 0 => "told, and stepped aside",
                (Some(Mishap::Told), _) => "told",
                (None, State::Ended(End::NoRoom | End::SteppedAside(_))) if !job.manner.queues => {
                    "would not wait"
                }
                (None, State::Ended(End::Exited(SUCCESS))) if job.work_left.is_zero() => {
                    match job.starts {
                        1 => "finished",
                        _ => "resumed and finished",
                    }
                }
                (None, state) => panic!("seed {seed}: a job that nobody ended is {state:?}"),
            };
            *seen.entry(how).or_default() += 1;
        }
    }
    assert!(
        seen.len() == 9 && seen.values().all(|count| *count >= 3),
        "{seen:?}"
    );
}
