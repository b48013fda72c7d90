//! The budgets above a refused request, as the rule saw them. Asking the rule again, with higher
//! limits, tells what would have let the request in.

use vramcap_core::rule::{self, Bound, Level, Room};
use vramcap_core::settings::UNLIMITED;

use crate::{LevelOwner, RefusalGroup, WeighedLevel};

/// A report from elsewhere may list any number.
const MOST_LEVELS: usize = 64;

/// Who can change a level's limit.
#[derive(Clone, PartialEq)]
pub enum Owner {
    /// The report's own group, which flags can change.
    Job,
    Group(String),
    User,
    Process,
    Card,
}

/// From the process outwards. A level's bound is its index.
#[derive(Clone)]
pub struct Levels(Vec<(Owner, Level)>);

/// Why no higher limits would let a request in.
#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    Card,
    Reserves,
    User(u64),
    Process(u64),
}

impl Levels {
    /// `card_room` is the most that the job could have held beside other programs.
    pub fn of(refusal: &RefusalGroup, card_room: u64) -> Self {
        let read = |it: &WeighedLevel| {
            let owner = match it.owner {
                _ if it.is_own => Owner::Job,
                LevelOwner::Group => Owner::Group(it.name.clone()),
                LevelOwner::Process | LevelOwner::Nest => Owner::Process,
                LevelOwner::User => Owner::User,
                LevelOwner::Card | LevelOwner::Free => Owner::Card,
            };
            let plain = Level::plain(Bound::Card, it.limit.unwrap_or(UNLIMITED), it.used);
            let (inside, reserve) = (it.inside, it.reserve);
            (
                owner,
                Level {
                    inside,
                    reserve,
                    ..plain
                },
            )
        };
        let mut levels: Vec<_> = refusal.levels.iter().take(MOST_LEVELS).map(read).collect();
        // Once others have eaten into the headroom, nothing is free, and only this says by how much.
        let beside_others = Level::plain(Bound::Card, card_room, refusal.used);
        let outermost = levels.iter().position(|(owner, _)| *owner == Owner::Card);
        levels.insert(
            outermost.unwrap_or(levels.len()),
            (Owner::Card, beside_others),
        );
        for (index, (_, level)) in levels.iter_mut().enumerate() {
            level.bound = Bound::Ledger(index);
        }
        Self(levels)
    }

    /// How much more the job could have had.
    pub fn room(&self) -> Room {
        rule::room(self.0.iter().map(|(_, level)| *level))
    }

    pub fn has_user_budget(&self) -> bool {
        self.0.iter().any(|(owner, _)| *owner == Owner::User)
    }

    pub fn tightest(&self) -> &Owner {
        &self.0[self.index_of(&self.room())].0
    }

    fn index_of(&self, room: &Room) -> usize {
        match room.tightest.bound {
            Bound::Ledger(index) => index,
            _ => self.0.len() - 1,
        }
    }

    /// Whether every limit has room for `bytes` more, whatever the card has.
    pub fn limits_allow(&self, bytes: u64) -> bool {
        let limits = self.0.iter().filter(|(owner, _)| *owner != Owner::Card);
        rule::room(limits.map(|(_, level)| *level)).bytes >= bytes
    }

    /// The limits that must rise for `bytes` more to be granted, each with the least that will do.
    pub fn raises(&self, bytes: u64) -> Result<Vec<(Owner, u64)>, Obstacle> {
        let (mut raised, mut raises) = (self.clone(), Vec::new());
        for _ in 0..=self.0.len() {
            let room = raised.room();
            if room.bytes >= bytes {
                return Ok(raises);
            }
            let (owner, level) = &mut raised.0[self.index_of(&room)];
            let fits_by_use = level.used.saturating_add(bytes) <= level.limit;
            match owner {
                Owner::Card if fits_by_use => return Err(Obstacle::Reserves),
                Owner::Card => break,
                Owner::User => return Err(Obstacle::User(level.limit)),
                Owner::Process => return Err(Obstacle::Process(level.limit)),
                Owner::Job | Owner::Group(_) => {
                    level.limit = level.used.max(level.inside).saturating_add(bytes);
                    raises.push((owner.clone(), level.limit));
                }
            }
        }
        Err(Obstacle::Card)
    }
}
