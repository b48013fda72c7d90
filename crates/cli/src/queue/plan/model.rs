//! Holds the plan to the manual's sentences, worked out by brute force on random machines.

use vramcap_core::ledger::Head;
use vramcap_core::standing::{Holder, Want};
use vramcap_core::units::Identity;

use super::*;

const CARD: u64 = 12;

/// A waiter in a group of its own, which takes any one of `cards`.
fn job((user, id): JobId, bytes: u64, cards: impl IntoIterator<Item = u64>) -> Entry {
    let wish = |card| Wish {
        card,
        want: Want {
            reserves: [bytes, 0, 0, 0],
            ..Want::default()
        },
        ..Wish::default()
    };
    Entry {
        head: Head {
            id,
            since_us: id,
            gpus: 1,
            stage: Stage::Waiting,
            ..Head::default()
        },
        wishes: cards.into_iter().map(wish).collect(),
        user,
        path: [id, 0, 0, 0],
        ..Entry::default()
    }
}

/// Each job that runs has its reserve, and holds what `held` gives.
fn scene(capacities: &[u64], jobs: &[Entry], held: impl Fn(&Entry) -> u64) -> Scene {
    let card = |(key, capacity): (u64, &u64)| {
        let mut standing = Standing {
            capacity: *capacity,
            ..Standing::default()
        };
        let running = jobs.iter().filter(|it| it.head.stage == Stage::Running);
        for job in running.filter(|it| it.wish(key).is_some()) {
            let tenant = standing.tenants.entry(job.user).or_default();
            tenant.promises.reserves.insert(job.path[0], job.bytes());
            tenant.holders.push(Holder {
                job: job.head.id * u64::from(job.head.is_preemptible),
                path: job.path,
                on_record: held(job),
                ..Holder::default()
            });
        }
        let (identity, refusals) = (
            Identity {
                index: key as u32,
                ..<_>::default()
            },
            BTreeMap::new(),
        );
        (
            key,
            SceneCard {
                identity,
                standing,
                refusals,
            },
        )
    };
    Scene {
        cards: (0..).zip(capacities).map(card).collect(),
        entries: jobs.to_vec(),
    }
}

/// As each job works out its own.
fn decisions_in(scene: &Scene) -> BTreeMap<JobId, Decision> {
    let decision = |it: &Entry| Some((it.id(), part_of(scene, it.id()).decision?));
    scene.entries.iter().filter_map(decision).collect()
}

/// One user's.
struct Machine {
    capacities: Vec<u64>,
    /// One that runs holds its whole reserve, or none of it.
    jobs: Vec<Entry>,
}

impl Machine {
    fn random(seed: u64) -> Self {
        let mut dice = fastrand::Rng::with_seed(seed);
        let capacities: Vec<u64> = (0..dice.usize(1..=3))
            .map(|_| CARD - dice.u64(..3) * 2)
            .collect();
        let (cards, jobs) = (0..capacities.len() as u64, Vec::new());
        let mut machine = Self { capacities, jobs };
        for id in 1..dice.u64(2..12) {
            let (bytes, card) = (
                dice.u64(1..=CARD).min(dice.u64(1..=CARD)),
                dice.u64(cards.clone()),
            );
            let is_running = dice.u8(..3) > 0 && machine.room(card, &[], &[]) >= bytes;
            let mut job = match is_running || dice.bool() {
                true => job((0, id), bytes, [card]),
                false => job((0, id), bytes, cards.clone()),
            };
            job.head = Head {
                stage: if is_running {
                    Stage::Running
                } else {
                    Stage::Waiting
                },
                priority: dice.i32(-1..=1),
                is_preemptible: dice.bool(),
                since_us: dice.u64(..1000),
                ..job.head
            };
            machine.jobs.push(job);
        }
        machine
    }

    fn running_on(&self, card: u64) -> impl Iterator<Item = &Entry> {
        self.jobs
            .iter()
            .filter(move |it| it.head.stage == Stage::Running && it.wishes[0].card == card)
    }

    /// `let_in` has the card and the bytes of each earlier waiter that has been given room.
    fn room(&self, card: u64, gone: &[u64], let_in: &[(u64, u64)]) -> u64 {
        let running = self
            .running_on(card)
            .filter(|it| !gone.contains(&it.head.id))
            .map(|it| it.bytes());
        let promised = let_in.iter().filter(|it| it.0 == card).map(|it| it.1);
        self.capacities[card as usize].saturating_sub(running.chain(promised).sum())
    }

    fn decisions(&self) -> BTreeMap<JobId, Decision> {
        decisions_in(&scene(&self.capacities, &self.jobs, |it| {
            it.bytes() * (it.head.id % 2)
        }))
    }

    /// The first of the smallest sets whose end would make room for the waiter on the card.
    fn best_victims(&self, waiter: &Entry, card: u64, let_in: &[(u64, u64)]) -> Option<Vec<u64>> {
        let outranked = |job: &&Entry| {
            job.head.is_preemptible
                && (!waiter.head.is_preemptible || waiter.head.priority > job.head.priority)
        };
        let mut jobs: Vec<&Entry> = self.running_on(card).filter(outranked).collect();
        jobs.sort_by_key(|it| (it.head.priority, Reverse(it.head.since_us), it.head.id));
        let subset = |bits: usize| {
            (0..jobs.len())
                .filter(|it| bits >> it & 1 == 1)
                .collect::<Vec<_>>()
        };
        let mut subsets: Vec<_> = (0..1 << jobs.len()).map(subset).collect();
        subsets.sort_by_key(|it| (it.len(), it.clone()));
        let mut sets = subsets
            .iter()
            .map(|set| set.iter().map(|it| jobs[*it].head.id).collect::<Vec<_>>());
        sets.find(|gone| self.room(card, gone, let_in) >= waiter.bytes())
    }
}

#[test]
fn the_plan_is_what_the_manual_says() {
    let mut seen = BTreeMap::<&str, usize>::new();
    for seed in 0..5000 {
        let machine = Machine::random(seed);
        let decisions = machine.decisions().into_iter();
        let decisions: BTreeMap<u64, Decision> = decisions.map(|(id, it)| (id.1, it)).collect();
        let mut waiters: Vec<&Entry> = machine.jobs.iter().filter(|it| it.is_waiting()).collect();
        waiters.sort_by_key(|it| {
            (
                it.head.is_preemptible,
                -it.head.priority,
                it.head.since_us,
                it.head.id,
            )
        });
        let (mut let_in, mut ahead) = (Vec::new(), Vec::<(&Entry, Vec<u64>)>::new());
        for waiter in waiters {
            let (bytes, decision) = (waiter.bytes(), &decisions[&waiter.head.id]);
            let usable = waiter
                .wishes
                .iter()
                .map(|it| it.card)
                .filter(|it| machine.capacities[*it as usize] >= bytes);
            let usable: Vec<u64> = usable.collect();
            let passes = |it: &Entry| {
                waiter.head.is_preemptible
                    && (!it.head.is_preemptible || it.head.priority > waiter.head.priority)
            };
            let is_open = |card: &u64| {
                ahead
                    .iter()
                    .all(|(it, cards)| passes(it) || !cards.contains(card))
            };
            let open: Vec<u64> = usable.iter().copied().filter(is_open).collect();
            let order = |card: &u64| {
                (
                    Reverse(machine.room(*card, &[], &let_in)),
                    machine.running_on(*card).count(),
                )
            };
            let roomiest = open.iter().copied().min_by_key(order);
            let possible: Vec<_> = open
                .iter()
                .filter_map(|it| machine.best_victims(waiter, *it, &let_in))
                .collect();
            let mut victims: Vec<u64> = decisions.keys().copied().collect();
            victims.retain(|id| decisions[id] == Decision::StepAside(waiter.id()));
            let (name, is_right) = match roomiest {
                _ if usable.is_empty() => (
                    "held by others",
                    matches!(decision, Decision::HeldByOthers(_)),
                ),
                None => ("behind", matches!(decision, Decision::Behind(1..))),
                Some(card) if machine.room(card, &[], &let_in) >= bytes => {
                    let expected = if let_in.is_empty() {
                        Decision::Start(vec![card])
                    } else {
                        Decision::Next
                    };
                    let_in.push((card, bytes));
                    ("start", *decision == expected)
                }
                _ if possible.is_empty() => ("no room", matches!(decision, Decision::NoRoom(_))),
                _ => {
                    let is_them = |set: &Vec<u64>| {
                        set.len() == victims.len() && set.iter().all(|it| victims.contains(it))
                    };
                    let is_fewest = possible.iter().all(|it| it.len() >= victims.len());
                    ("making way", is_fewest && possible.iter().any(is_them))
                }
            };
            assert!(
                is_right,
                "seed {seed}: job {} should be {name}, not {decision:?} with {victims:?}",
                waiter.head.id
            );
            *seen.entry(name).or_default() += 1;
            match name {
                // Once memory is on its way back, later decisions are about a machine that is changing.
                "making way" => break,
                "behind" | "no room" => ahead.push((waiter, usable)),
                _ => {}
            }
            assert_eq!(victims, [0; 0], "seed {seed}: some step aside in vain");
        }
        let is_marked = |id: &u64| machine.jobs[*id as usize - 1].head.is_preemptible;
        assert!(
            decisions
                .iter()
                .all(|(id, it)| is_marked(id) || !matches!(it, Decision::StepAside(_)))
        );
    }
    assert!(
        seen.len() == 5 && seen.values().all(|count| *count > 50),
        "{seen:?}"
    );
}

#[test]
fn as_few_give_back_as_restore_the_headroom() {
    let running = |(id, priority)| {
        let mut job = job((0, id), 0, [0]);
        (job.head.stage, job.head.priority, job.head.is_preemptible) =
            (Stage::Running, priority, id != 4);
        (job.wishes[0].want.headroom, job.wishes[0].have_others_grown) = (3, true);
        job
    };
    let jobs = [(1, 0), (2, 1), (3, 2), (4, -1)].map(running);
    for (free, expected) in [(3, &[][..]), (2, &[1]), (1, &[2]), (0, &[3])] {
        let held = |it: &Entry| [1, 2, 4, 4][it.head.id as usize - 1];
        let decisions = decisions_in(&scene(&[11 + free], &jobs, held));
        assert_eq!(
            decisions.keys().map(|it| it.1).collect::<Vec<_>>(),
            expected
        );
    }
}

fn users_in_line(jobs: &[Entry]) -> Vec<u32> {
    line(&scene(&[CARD], jobs, |_| 0))
        .iter()
        .map(|it| it.user)
        .collect()
}

#[test]
fn who_holds_the_least_goes_first_and_equals_take_turns() {
    let mut jobs: Vec<Entry> = [1, 1, 2, 2, 3]
        .into_iter()
        .zip(1..)
        .map(|id| job(id, 4, [0]))
        .collect();
    assert_eq!(users_in_line(&jobs), [1, 2, 3, 1, 2]);
    jobs[4].head.priority = 9;
    assert_eq!(
        users_in_line(&jobs),
        [1, 2, 3, 1, 2],
        "a priority passes no other user"
    );
    jobs[0].turn_us = 99;
    assert_eq!(
        users_in_line(&jobs),
        [2, 3, 1, 2, 1],
        "one has just had a turn"
    );
    jobs[2].head.stage = Stage::Running;
    assert_eq!(users_in_line(&jobs), [3, 1, 2, 1]);
}

#[test]
fn a_user_at_their_budget_holds_no_other_user_up() {
    let mut jobs = [
        job((1, 1), 2, [0]),
        job((1, 2), 4, [0]),
        job((2, 3), 6, [0]),
        job((2, 4), 2, [0]),
    ];
    (jobs[0].head.stage, jobs[2].head.stage) = (Stage::Running, Stage::Running);
    jobs[1].wishes[0].want.budget = 5;
    let decisions = decisions_in(&scene(&[CARD], &jobs, |_| 0));
    assert_eq!(decisions[&(1, 2)], Decision::NoRoom(vec![0]));
    assert_eq!(decisions[&(2, 4)], Decision::Start(vec![0]));
    jobs[1].wishes[0].want = Want {
        reserves: [6, 0, 0, 0],
        ..Want::default()
    };
    let decisions = decisions_in(&scene(&[CARD], &jobs, |_| 0));
    assert_eq!(
        decisions[&(2, 4)],
        Decision::Behind(1),
        "it lacks only the card's room"
    );
}
