//! Holds the plan to the manual's sentences, worked out by brute force on random machines.

use vramcap_core::settings::UNLIMITED;

use super::*;

const CARD: u64 = 12;

struct Machine {
    capacities: Vec<u64>,
    /// Each in a group of its own. One that runs holds its whole reserve, or none of it.
    jobs: Vec<Entry>,
}

impl Machine {
    fn random(seed: u64) -> Self {
        let mut dice = fastrand::Rng::with_seed(seed);
        let capacities: Vec<u64> = (0..dice.usize(1..=3))
            .map(|_| CARD - dice.u64(..3) * 2)
            .collect();
        let mut machine = Self {
            capacities,
            jobs: Vec::new(),
        };
        for id in 1..dice.u64(2..12) {
            let (bytes, cards) = (
                dice.u64(1..=CARD).min(dice.u64(1..=CARD)),
                0..machine.capacities.len(),
            );
            let want = |card| Want {
                card,
                bytes,
                headroom: 0,
                limits: [UNLIMITED; 5],
            };
            let card = dice.usize(cards.clone());
            let is_running = dice.u8(..3) > 0 && machine.room(card, &[], &[]) >= bytes;
            machine.jobs.push(Entry {
                id,
                stage: if is_running {
                    Stage::Running
                } else {
                    Stage::Waiting
                },
                path: [id, 0, 0, 0],
                priority: dice.i32(-1..=1),
                is_preemptible: dice.bool(),
                gpus: Some(1),
                wants: if is_running || dice.bool() {
                    vec![want(card)]
                } else {
                    cards.map(want).collect()
                },
                since_us: dice.u64(..1000),
                ..Entry::default()
            });
        }
        machine
    }

    fn running_on(&self, card: usize) -> impl Iterator<Item = &Entry> {
        self.jobs
            .iter()
            .filter(move |it| it.stage == Stage::Running && it.wants[0].card == card)
    }

    /// `let_in` has the card and the bytes of each earlier waiter that has been given room.
    fn room(&self, card: usize, gone: &[u64], let_in: &[(usize, u64)]) -> u64 {
        let running = self
            .running_on(card)
            .filter(|it| !gone.contains(&it.id))
            .map(|it| it.wants[0].bytes);
        let promised = let_in.iter().filter(|it| it.0 == card).map(|it| it.1);
        self.capacities[card].saturating_sub(running.chain(promised).sum())
    }

    fn plan(&self) -> Plan {
        let standing = |card: usize| {
            let held = |job: &Entry| {
                if self.running_on(card).any(|it| it == job) {
                    job.wants[0].bytes * (job.id % 2)
                } else {
                    0
                }
            };
            let process =
                |job: &Entry| (job.id * u64::from(job.is_preemptible), job.path, held(job));
            let reserves = self
                .running_on(card)
                .map(|it| (it.id, it.wants[0].bytes))
                .collect();
            let (processes, promises) = (
                self.jobs.iter().map(process).collect(),
                Tree {
                    reserves,
                    ..Tree::default()
                },
            );
            (
                card,
                Standing {
                    processes,
                    promises,
                    capacity: self.capacities[card],
                    free: None,
                },
            )
        };
        plan(
            (0..self.capacities.len()).map(standing).collect(),
            &self.jobs,
        )
    }

    /// The first of the smallest sets whose end would make room for the waiter on the card.
    fn best_victims(
        &self,
        waiter: &Entry,
        card: usize,
        let_in: &[(usize, u64)],
    ) -> Option<Vec<u64>> {
        let outranked = |job: &&Entry| {
            job.is_preemptible && (!waiter.is_preemptible || waiter.priority > job.priority)
        };
        let mut jobs: Vec<&Entry> = self.running_on(card).filter(outranked).collect();
        jobs.sort_by_key(|it| (it.priority, Reverse(it.since_us), it.id));
        let subset = |bits: usize| {
            (0..jobs.len())
                .filter(|it| bits >> it & 1 == 1)
                .collect::<Vec<_>>()
        };
        let mut subsets: Vec<_> = (0..1 << jobs.len()).map(subset).collect();
        subsets.sort_by_key(|it| (it.len(), it.clone()));
        let mut sets = subsets
            .iter()
            .map(|set| set.iter().map(|it| jobs[*it].id).collect::<Vec<_>>());
        sets.find(|gone| self.room(card, gone, let_in) >= waiter.wants[0].bytes)
    }
}

#[test]
fn the_plan_is_what_the_manual_says() {
    let mut seen = BTreeMap::<&str, usize>::new();
    for seed in 0..5000 {
        let machine = Machine::random(seed);
        let decisions = machine.plan().decisions;
        let mut waiters: Vec<&Entry> = machine.jobs.iter().filter(|it| it.is_waiting()).collect();
        waiters.sort_by_key(|it| (it.is_preemptible, -it.priority, it.since_us, it.id));
        let (mut let_in, mut ahead) = (Vec::new(), Vec::<(&Entry, Vec<usize>)>::new());
        for waiter in waiters {
            let (bytes, decision) = (waiter.wants[0].bytes, &decisions[&waiter.id]);
            let usable = waiter
                .wants
                .iter()
                .map(|it| it.card)
                .filter(|it| machine.capacities[*it] >= bytes);
            let usable: Vec<usize> = usable.collect();
            let passes = |it: &Entry| {
                waiter.is_preemptible && (!it.is_preemptible || it.priority > waiter.priority)
            };
            let is_open = |card: &usize| {
                ahead
                    .iter()
                    .all(|(it, cards)| passes(it) || !cards.contains(card))
            };
            let open: Vec<usize> = usable.iter().copied().filter(is_open).collect();
            let order = |card: &usize| {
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
            victims.retain(|id| decisions[id] == Decision::StepAside(waiter.id));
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
                waiter.id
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
        let is_marked = |id: &u64| machine.jobs[*id as usize - 1].is_preemptible;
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
    let job = |id, priority| Entry {
        id,
        priority,
        stage: Stage::Running,
        is_preemptible: id != 4,
        wants: vec![Want {
            headroom: 3,
            ..Want::default()
        }],
        ..Entry::default()
    };
    let jobs = [job(1, 0), job(2, 1), job(3, 2), job(4, -1)];
    let processes = vec![
        (1, [1, 0, 0, 0], 1),
        (2, [2, 0, 0, 0], 2),
        (3, [3, 0, 0, 0], 4),
        (0, [4, 0, 0, 0], 4),
    ];
    for (free, expected) in [(3, &[][..]), (2, &[1]), (1, &[2]), (0, &[3])] {
        let card = Standing {
            processes: processes.clone(),
            free: Some(free),
            ..Standing::default()
        };
        let decisions = plan([(0, card)].into(), &jobs).decisions;
        assert_eq!(decisions.into_keys().collect::<Vec<_>>(), expected);
    }
}
