//! The cards that this process has met, through CUDA or NVML. A card is known by its UUID.

use std::sync::OnceLock;

use once_cell::race::{OnceBool, OnceBox};
use tracing::error;
use vramcap_core::account::{Account, Membership};
use vramcap_core::history::LimitHistory;
use vramcap_core::ledger::{CardEntry, CardId};
use vramcap_core::os::host_memory::MachineMemory;
use vramcap_core::store::layout::MAX_CARDS;
use vramcap_core::units::Identity;
use vramcap_core::units::MIB;

use crate::driver::abi::*;
use crate::driver::memory::vmm;
use crate::driver::{Outcome, context, device, nvml};

/// What is assumed where the driver has no granularity to tell.
const USUAL_PAGE: u64 = 2 * MIB;
/// `CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS`, which a card that Windows drives does not have.
const CONCURRENT_MANAGED_ACCESS: u32 = 89;

pub struct Card {
    pub id: CardId,
    /// In the process's own group.
    pub entry: CardEntry<'static>,
    pub account: Account<'static>,
    /// For host memory that stands in for this card's.
    pub host: Account<'static>,
    pub nvml: Option<nvml::Device>,
    is_integrated: bool,
    /// CUDA's number for the card, and its page size. Unset while only NVML has named it.
    in_cuda: OnceLock<(CUdevice, u64)>,
    /// What programs outside the group held when this process first looked.
    others: OnceLock<u64>,
    /// How much more they hold by the driver's figure than by NVML's, as of the first time that both
    /// were read. Only WSL is asked.
    missed_by_nvml: OnceLock<u64>,
}

impl Card {
    /// The unit in which the driver takes memory. A power of two.
    pub fn page(&self) -> u64 {
        self.in_cuda.get().map_or(USUAL_PAGE, |(_, page)| *page)
    }

    pub fn round_to_pages(&self, bytes: u64) -> u64 {
        (bytes + self.page() - 1) & !(self.page() - 1)
    }

    /// CUDA's number for the card; one that no device has, if CUDA has not named it.
    pub fn device(&self) -> CUdevice {
        self.in_cuda.get().map_or(-1, |(device, _)| *device)
    }

    pub fn identity(&self) -> Identity {
        self.entry.identity()
    }

    pub fn real_total(&self) -> u64 {
        self.entry.real_total()
    }

    /// None unless the card shares it.
    pub fn machine_memory(&self) -> Option<MachineMemory> {
        self.is_integrated.then(MachineMemory::read)?
    }

    /// What an integrated card really has free. Its driver counts the page cache as used.
    pub fn available(&self) -> Option<u64> {
        Some(self.machine_memory()?.available.min(self.real_total()))
    }

    /// What is really free. On WSL, either the driver or NVML may miss what Windows holds.
    pub fn really_free(&self, by_driver: Option<u64>) -> Option<u64> {
        if let Some(available) = self.available() {
            return Some(available);
        }
        let by_nvml = self.nvml.and_then(nvml::Device::free);
        match by_driver {
            Some(free) => Some(by_nvml.map_or(free, |it| it.min(free))),
            None => by_nvml.map(|free| free.saturating_sub(self.missed())),
        }
    }

    /// Notes what programs outside the group hold, if that has not been done.
    pub fn take_first_look(&self, real_free: impl FnOnce() -> Option<u64>) {
        if let Some(free) = self.others.get().is_none().then(real_free).flatten() {
            let _ = self.others.set(self.note_others(free));
        }
    }

    /// Tells each ledger what is held outside it, and gives that for the process's own group.
    fn note_others(&self, real_free: u64) -> u64 {
        let taken = self.real_total().saturating_sub(real_free);
        let note = |entry| LimitHistory(entry).note_others(taken);
        self.account.entries().map(note).collect::<Vec<_>>()[0]
    }

    /// The first look is NVML's, which needs no context. On WSL, `measure` adds what that missed.
    pub fn ask_what_nvml_misses(&self, measure: impl FnOnce() -> Option<u64>) {
        if self.missed_by_nvml.get().is_some() || self.in_cuda.get().is_none() {
            return;
        }
        let is_wsl = device::attribute(self.device(), CONCURRENT_MANAGED_ACCESS) == Ok(0);
        let may_miss = is_wsl && self.nvml.and_then(nvml::Device::free).is_some();
        let missed = if may_miss { measure() } else { Some(0) };
        if missed.is_some_and(|bytes| self.missed_by_nvml.set(bytes).is_ok() && bytes > 0) {
            self.really_free(None).map(|it| self.note_others(it));
        }
    }

    /// By how much the driver's free figure lies below NVML's. A context on the card must be current.
    pub fn measure_what_nvml_misses(&self) -> Option<u64> {
        let once = || {
            let (by_nvml, by_driver) = (self.nvml?.free()?, context::free_memory().ok()?);
            Some(by_nvml.saturating_sub(by_driver))
        };
        // The middle one of three, since a neighbour can come between the two figures.
        let mut figures = [once()?, once()?, once()?];
        figures.sort_unstable();
        Some(figures[1])
    }

    fn missed(&self) -> u64 {
        self.missed_by_nvml.get().copied().unwrap_or(0)
    }

    pub fn others(&self) -> u64 {
        self.others.get().copied().unwrap_or(0) + self.missed()
    }
}

/// A component's state for each card, made on first use.
pub struct PerCard<T>(Vec<OnceLock<T>>);

impl<T> Default for PerCard<T> {
    fn default() -> Self {
        Self((0..MAX_CARDS).map(|_| OnceLock::new()).collect())
    }
}

impl<T> PerCard<T> {
    pub fn of(&self, card: &Card, make: impl FnOnce() -> T) -> &T {
        self.0[card.id.index()].get_or_init(make)
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(OnceLock::get)
    }
}

pub struct Cards {
    member: &'static Membership,
    known: PerCard<&'static Card>,
    has_nvml: OnceBool,
    /// The first device whose memory is the machine's.
    integrated: OnceBox<Option<CUdevice>>,
}

impl Cards {
    pub fn new(member: &'static Membership) -> Self {
        Self {
            member,
            known: PerCard::default(),
            has_nvml: OnceBool::new(),
            integrated: OnceBox::new(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &'static Card> {
        self.known.all().copied()
    }

    fn find(&self, test: impl Fn(&Card) -> bool) -> Option<&'static Card> {
        self.all().find(|card| test(card))
    }

    /// The card behind a CUDA device, if it has been met.
    pub fn known(&self, device: CUdevice) -> Option<&'static Card> {
        self.find(|card| device >= 0 && card.device() == device)
    }

    /// The card behind a CUDA device; none if the driver knows no such device.
    ///
    /// An error means that it exists and cannot be accounted for, so must not be used.
    pub fn of_device(&self, device: CUdevice) -> Outcome<Option<&'static Card>> {
        if let Some(card) = self.known(device) {
            return Ok(Some(card));
        }
        let Ok(real_total) = device::total(device) else {
            return Ok(None);
        };
        let digits = device::uuid_digits(device)
            .unwrap_or_else(|_| format!("{:08x}", index_without_nvml(device)));
        let nvml = self
            .has_nvml()
            .then(|| nvml::Device::with_uuid(&digits))
            .flatten();
        let identity = Identity {
            uuid: nvml
                .and_then(nvml::Device::uuid)
                .unwrap_or_else(|| format!("GPU-{digits}")),
            index: nvml
                .and_then(nvml::Device::index)
                .unwrap_or_else(|| index_without_nvml(device)),
            name: device::name(device).unwrap_or_default(),
            real_total,
            is_integrated: device::is_integrated(device),
        };
        let card = self.add(&identity, nvml).ok_or(CUDA_ERROR_NOT_PERMITTED)?;
        for entry in card.account.entries() {
            entry.correct_real_total(real_total);
        }
        let page = vmm::granularity(&CUmemAllocationProp::at(CUmemLocation::on(device)));
        let _ = card.in_cuda.set((device, page.unwrap_or(USUAL_PAGE)));
        Ok(Some(card))
    }

    /// The card that host memory is charged to; none unless one shares the machine's memory.
    pub fn of_host_memory(&self) -> Outcome<Option<&'static Card>> {
        // Before CUDA has started there are no devices, which must not be remembered.
        let find = || match device::all() {
            all if all.is_empty() => Err(()),
            mut all => Ok(Box::new(all.find(|it| device::is_integrated(*it)))),
        };
        let found = self
            .integrated
            .get_or_try_init(find)
            .ok()
            .copied()
            .flatten();
        found.map_or(Ok(None), |device| self.of_device(device))
    }

    pub fn of_nvml(&self, device: nvml::Device) -> Option<&'static Card> {
        self.find(|card| card.nvml == Some(device))
            .or_else(|| self.add(&device.identity()?, self.has_nvml().then_some(device)))
    }

    fn add(&self, identity: &Identity, nvml: Option<nvml::Device>) -> Option<&'static Card> {
        let open = |is_host| {
            let opened = Account::open(self.member, identity, is_host);
            opened
                .inspect_err(|cause| {
                    error!("cannot account for device {}: {cause}", identity.index)
                })
                .ok()
        };
        let (account, host) = (open(false)?, open(true)?);
        let entry = account.entry();
        let card = *self.known.0[entry.id.index()].get_or_init(|| {
            Box::leak(Box::new(Card {
                id: entry.id,
                entry,
                account,
                host,
                nvml,
                is_integrated: identity.is_integrated,
                in_cuda: OnceLock::new(),
                others: OnceLock::new(),
                missed_by_nvml: OnceLock::new(),
            }))
        });
        card.take_first_look(|| card.really_free(None));
        Some(card)
    }

    fn has_nvml(&self) -> bool {
        self.has_nvml.get_or_init(nvml::start)
    }

    /// Every card of the machine, visible to CUDA or not. None without NVML.
    pub fn installed(&self) -> Option<Vec<Identity>> {
        let cards = self
            .has_nvml()
            .then(nvml::devices)?
            .filter_map(nvml::Device::names);
        // NVML does not list MIG instances.
        let visible = device::all().filter_map(|device| device::uuid_digits(device).ok());
        let instances = visible.map(|digits| Identity {
            uuid: format!("MIG-{digits}"),
            index: u32::MAX,
            ..<_>::default()
        });
        Some(cards.chain(instances).collect())
    }
}

/// Undoes `CUDA_VISIBLE_DEVICES`, which is as near to `nvidia-smi`'s index as CUDA alone can get.
fn index_without_nvml(device: CUdevice) -> u32 {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    visible
        .split(',')
        .nth(device as usize)
        .and_then(|index| index.trim().parse().ok())
        .unwrap_or(device as u32)
}
