//! How much of a card a group can come to hold, while everything around it stays as it is.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use vramcap_core::group::Scene;
use vramcap_core::ledger::{CardEntry, Ledger};
use vramcap_core::os;
use vramcap_core::rule::{Bound, Path};
use vramcap_core::standing::Want;
use vramcap_report::Snapshot;

use super::above::Above;
use crate::cards::{Pending, Reader};

/// Half of the second that Kubernetes gives a probe by default.
const PATIENCE: Duration = Duration::from_millis(500);

/// What each card really has free, by UUID, where that could be read.
type Free = BTreeMap<String, u64>;

/// Reads the real cards, and gives up on a driver that is slow.
pub struct Gauge {
    reader: Reader,
    /// While a question has no answer, no other is put behind it.
    overdue: Mutex<Option<Pending<Vec<Option<u64>>>>>,
}

impl Gauge {
    pub fn new() -> Self {
        Self {
            reader: Reader::new([]),
            overdue: Mutex::default(),
        }
    }

    pub fn free(&self, uuids: Vec<String>) -> Free {
        let mut overdue = self.overdue.lock().unwrap_or_else(PoisonError::into_inner);
        let is_late = |it: &Pending<_>| it.within(Duration::ZERO).is_none();
        if uuids.is_empty() || overdue.as_ref().is_some_and(is_late) {
            return Free::new();
        }
        let question = self.reader.free(uuids.clone());
        let answer = question.within(PATIENCE);
        *overdue = answer.is_none().then_some(question);
        let each = uuids
            .into_iter()
            .zip(answer.and_then(Result::ok).unwrap_or_default());
        each.filter_map(|(uuid, it)| Some((uuid, it?))).collect()
    }
}

/// One look at the cards, for all of a user's groups. The default knows nothing of them.
#[derive(Default)]
pub struct Around {
    pub scene: Scene,
    pub free: Free,
}

pub struct Reach {
    pub bytes: u64,
    /// Where the room ends, as in `on the card`; none if that is at the group's limit.
    pub place: Option<String>,
}

const ON_THE_CARD: &str = "on the card";

fn in_group(ledger: &Ledger) -> String {
    format!("in group {:?}", ledger.name().unwrap_or_default())
}

impl Around {
    pub fn reach(&self, card: CardEntry, device: &Snapshot, above: &Above) -> Reach {
        let in_parents = above.parents.iter().map(|(parent, budget)| {
            let mut cards = parent.cards().all().into_iter();
            let used = cards.find(|it| it.key() == card.key()).map(|it| it.used());
            let limit = budget.limits(&card.identity()).limit;
            (limit.saturating_sub(used.unwrap_or(0)), in_group(parent))
        });
        let rooms = in_parents
            .chain(self.on_the_card(device))
            .chain(self.by_the_rule(card, device, above));
        let reaches = rooms.map(|(room, place)| Reach {
            bytes: device.used.saturating_add(room),
            place: Some(place),
        });
        let tightest = reaches.min_by_key(|it| it.bytes);
        tightest
            .filter(|it| it.bytes < device.limit)
            .unwrap_or(Reach {
                bytes: device.limit,
                place: None,
            })
    }

    fn on_the_card(&self, device: &Snapshot) -> Option<(u64, String)> {
        // The first look may be long out of date. It is used only with headroom, where the members
        // are shown a total that goes by it too.
        let by_first_look = || {
            let others = device.others.filter(|_| device.headroom > 0)?;
            Some(
                device
                    .real_total
                    .saturating_sub(others.saturating_add(device.used)),
            )
        };
        let free = self
            .free
            .get(&device.uuid)
            .copied()
            .or_else(by_first_look)?;
        Some((free.saturating_sub(device.headroom), ON_THE_CARD.into()))
    }

    /// This counts reserves, and the user's other groups. It needs the group's root, which the
    /// scene lacks where a `run` has a simulated card to itself.
    fn by_the_rule(
        &self,
        card: CardEntry,
        device: &Snapshot,
        above: &Above,
    ) -> Option<(u64, String)> {
        let (user, identity) = (os::outer_user_id(), card.identity());
        let mut standing = self.scene.cards.get(&card.key())?.standing.clone();
        let parents = above.parents.iter().rev();
        let groups: Vec<&Ledger> = parents.map(|it| &it.0).chain([card.ledger]).collect();
        let path: Path = std::array::from_fn(|it| groups.get(it).map_or(0, |it| it.id()));
        let holders = &standing.tenants.get(&user)?.holders;
        if !holders
            .iter()
            .any(|it| it.path.starts_with(&path[..groups.len()]))
        {
            return None;
        }
        standing.capacity = match self.free.get(&device.uuid) {
            Some(free) => free.saturating_add(standing.on_record()),
            None => device.real_total,
        };
        // More than any card has, so that the answer names the level that allows no more.
        let mut want = Want {
            room: u64::MAX,
            headroom: device.headroom,
            ..Want::default()
        };
        for (limit, group) in want.limits.iter_mut().zip(&groups) {
            *limit = group.budget().in_force().ok()?.limits(&identity).limit;
        }
        // The largest reserve that the group could have is also the most that it can hold.
        let lack = standing.fit(user, path, &want).lack?;
        let place = match lack.tightest.bound {
            Bound::Ledger(0) => "in the user's budget".into(),
            Bound::Ledger(depth) => in_group(groups[depth - 1]),
            _ => ON_THE_CARD.into(),
        };
        Some((lack.available.saturating_sub(device.used), place))
    }
}
