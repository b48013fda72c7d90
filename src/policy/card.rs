//! The cards that this process has met, through CUDA or NVML. A card is known by its UUID.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use tracing::{error, warn};
use vramcap_core::ledger::layout::MAX_CARDS;
use vramcap_core::ledger::{Account, CardId};
use vramcap_core::per_device::{Identity, Selector};
use vramcap_core::size::MIB;

use super::Process;
use super::control::LimitCache;
use super::gauge::Gauge;
use super::overhead::Overhead;
use super::pacing::Pacing;
use crate::driver::abi::*;
use crate::driver::memory::vmm;
use crate::driver::{Outcome, device, nvml};

/// What is assumed where the driver has no granularity to tell.
const USUAL_PAGE: u64 = 2 * MIB;

pub(super) struct Card {
    pub id: CardId,
    pub account: Account<'static>,
    pub nvml: Option<nvml::Device>,
    /// Unset while only NVML has named the card.
    pub ordinal: OnceLock<CUdevice>,
    page: AtomicU64,
    pub limits: LimitCache,
    pub overhead: Mutex<Overhead>,
    pub pacing: Pacing,
    pub graph_reserve: Mutex<Gauge>,
}

impl Card {
    /// The unit in which the driver takes memory. A power of two.
    #[inline]
    pub fn page(&self) -> u64 {
        self.page.load(Relaxed)
    }

    /// Whether a block of this size shares a page with others.
    #[inline]
    pub fn is_small(&self, size: u64) -> bool {
        size <= self.page() / 2
    }

    #[inline]
    pub fn round_to_pages(&self, bytes: u64) -> u64 {
        let within_page = self.page() - 1;
        (bytes + within_page) & !within_page
    }

    /// CUDA's number for the card; one that no device has, if CUDA has not named it.
    #[inline]
    pub fn device(&self) -> CUdevice {
        self.ordinal.get().copied().unwrap_or(-1)
    }
}

#[derive(Default)]
pub(super) struct Cards {
    by_id: [OnceLock<&'static Card>; MAX_CARDS],
    by_ordinal: [OnceLock<&'static Card>; MAX_CARDS],
}

impl Cards {
    pub fn all(&self) -> Vec<&'static Card> {
        self.by_id
            .iter()
            .filter_map(|card| card.get().copied())
            .collect()
    }

    /// `index` is that of the id of one of this process's cards.
    #[inline]
    pub fn at(&self, index: usize) -> &'static Card {
        self.by_id[index].wait()
    }
}

impl Process {
    /// The card behind a CUDA device; none if the driver knows no such device.
    ///
    /// An error means that it exists and cannot be accounted for, so must not be used.
    #[inline]
    pub(super) fn card(&self, device: CUdevice) -> Outcome<Option<&'static Card>> {
        match self
            .cards
            .by_ordinal
            .get(device as usize)
            .and_then(OnceLock::get)
        {
            Some(card) => Ok(Some(card)),
            None => self.meet(device),
        }
    }

    #[cold]
    fn meet(&self, device: CUdevice) -> Outcome<Option<&'static Card>> {
        if let Some(card) = self
            .cards
            .all()
            .into_iter()
            .find(|card| card.ordinal.get() == Some(&device))
        {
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
        };
        let card = self
            .enrol(&identity, nvml)
            .ok_or(CUDA_ERROR_NOT_PERMITTED)?;
        if self.ledger().identity(card.id).real_total != real_total {
            self.ledger().correct_real_total(card.id, real_total);
            self.limits_changed();
        }
        let page = vmm::granularity(&CUmemAllocationProp::at(CUmemLocation::on(device)));
        card.page.store(page.unwrap_or(USUAL_PAGE), Relaxed);
        let _ = card.ordinal.set(device);
        let _ = self
            .cards
            .by_ordinal
            .get(device as usize)
            .map(|slot| slot.set(card));
        Ok(Some(card))
    }

    pub(super) fn card_of_nvml(&self, device: nvml::Device) -> Option<&'static Card> {
        let known = self
            .cards
            .all()
            .into_iter()
            .find(|card| card.nvml == Some(device));
        known.or_else(|| self.enrol(&device.identity()?, self.has_nvml().then_some(device)))
    }

    fn enrol(&self, identity: &Identity, nvml: Option<nvml::Device>) -> Option<&'static Card> {
        let registered = self.ledger().register(identity);
        let id = registered
            .inspect_err(|cause| error!("cannot account for device {}: {cause}", identity.index))
            .ok()?;
        let card = *self.cards.by_id[id.index()].get_or_init(|| {
            Box::leak(Box::new(Card {
                id,
                account: self.member.account(id),
                nvml,
                ordinal: OnceLock::new(),
                page: AtomicU64::new(USUAL_PAGE),
                limits: LimitCache::default(),
                overhead: Mutex::new(Overhead::new(self.settings.overhead.bytes(identity))),
                pacing: Pacing::default(),
                graph_reserve: Mutex::default(),
            }))
        });
        self.take_first_look(card, || nvml?.free());
        Some(card)
    }

    fn has_nvml(&self) -> bool {
        // Not `get_or_init`, which would hold a lock while the loader runs.
        self.has_nvml.get().copied().unwrap_or_else(|| {
            let started = nvml::start();
            *self.has_nvml.get_or_init(|| started)
        })
    }

    /// A setting for a card that is not there leaves the intended one uncapped.
    pub fn warn_of_unknown_devices(&self) {
        if self.settings.budget.selectors().next().is_none() || !self.has_nvml() {
            return;
        }
        let mut cards: Vec<Identity> = nvml::devices().filter_map(nvml::Device::identity).collect();
        // NVML does not list MIG instances.
        let visible = device::all().filter_map(|device| device::uuid_digits(device).ok());
        cards.extend(visible.map(|digits| Identity {
            uuid: format!("MIG-{digits}"),
            index: u32::MAX,
            ..<_>::default()
        }));
        let is_unknown = |device: &Selector| !cards.iter().any(|card| device.matches(card));
        for (key, device) in self
            .settings
            .budget
            .selectors()
            .filter(|(_, device)| is_unknown(device))
        {
            warn!(
                "{} names device {device}, and there is none such",
                key.name()
            );
        }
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
