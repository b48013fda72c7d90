//! Everything that one process holds, and the charging of it to the cards.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use vramcap_sim_api::{Address, Error, Handle, Location, Ordinal, Result};
use vramcap_sim_card::{Account, Cards, HostSupport, Member, Settings};

use crate::arena::{Arena, Backing};
use crate::array::Array;
use crate::block::Block;
use crate::capture::Capture;
use crate::context::Context;
use crate::event::Event;
use crate::graph::{Graph, Work};
use crate::graph_exec::Exec;
use crate::graph_memory::{GraphMemory, NodeRange};
use crate::handles::Table;
use crate::module::Module;
use crate::physical::Physical;
use crate::plain::Pages;
use crate::pool::{Pool, PoolChoice};
use crate::region::host_page;
use crate::shared_file::SharedFile;
use crate::stream::Stream;

/// How far oversubscription goes, where it is allowed.
const OVERSUBSCRIBED: u64 = 1 << 40;
pub const ON_DEVICE: u32 = 1;
pub const ON_HOST: u32 = 2;
pub const ON_NUMA_NODE: u32 = 3;
const IN_LOCALITY_DOMAIN: u32 = 6;

/// This process's share of one card.
#[derive(Default)]
pub struct Device {
    pub primary: Handle,
    pub overhead: u64,
    pub graph_memory: GraphMemory,
}

pub struct Driver {
    pub cards: &'static Cards,
    pub settings: &'static Settings,
    pub member: Member,
    /// The card behind each ordinal.
    pub visible: Vec<usize>,
    /// By card, visible or not.
    pub devices: Vec<Device>,

    /// Whether the running call is a per-thread form.
    pub per_thread: bool,
    /// How long the running call takes, after it has let go of the lock.
    pub delay: Option<Duration>,
    /// Rises with every use: the source of ids, and the clock by which work is ordered.
    serial: u64,
    pub synchronisations: u64,
    pub invalidated_captures: u64,

    pub contexts: Table<Context>,
    pub green_contexts: Table<usize>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub captures: Table<Capture>,
    pub modules: Table<Module>,
    pub arrays: Table<Array>,
    pub graphs: Table<Graph>,
    pub nodes: Table<Work>,
    pub execs: Table<Exec>,
    pub pools: Table<Pool>,
    pub physical: Table<Physical>,

    pub blocks: BTreeMap<Address, Block>,
    pub pages: Pages,
    pub pool_choices: HashMap<(Account, u32), PoolChoice>,
    pub node_ranges: BTreeMap<Address, NodeRange>,
    pub reservations: BTreeMap<Address, u64>,
    /// The files behind ranges that other processes may map.
    pub exported_ranges: HashMap<Address, SharedFile>,
    /// Physical memory that only an exported descriptor or an importer still keeps.
    pub lingering: Vec<Physical>,

    pub page_arena: Arena,
    pub low_arena: Arena,
    /// For pools and pinned memory, which do not come in device pages.
    pub fine_arena: Arena,
    pub physical_arena: Arena,
}

/// Rounds a request up; one that no address space could hold is out of memory.
pub fn round_up(size: u64, step: u64) -> Result<u64> {
    if size < 1 << 47 {
        Ok(size.next_multiple_of(step))
    } else {
        Err(Error::OutOfMemory)
    }
}

/// Fails with an invalid value unless `condition` holds.
pub fn require(condition: bool) -> Result {
    if condition {
        Ok(())
    } else {
        Err(Error::InvalidValue)
    }
}

impl Driver {
    pub fn new(cards: &'static Cards, member: Member, visible: Vec<usize>) -> Self {
        let settings = &cards.settings;
        let mut contexts = Table::new(1, Error::InvalidContext);
        let device = |card| Device {
            primary: contexts.insert(Context::new(card)),
            ..Device::default()
        };
        Self {
            cards,
            settings,
            member,
            visible,
            devices: (0..settings.cards.len()).map(device).collect(),
            per_thread: false,
            delay: None,
            serial: 0,
            synchronisations: 0,
            invalidated_captures: 0,
            contexts,
            green_contexts: Table::new(2, Error::InvalidContext),
            streams: Table::new(3, Error::InvalidHandle),
            events: Table::new(4, Error::InvalidHandle),
            captures: Table::new(5, Error::IllegalState),
            modules: Table::new(6, Error::InvalidHandle),
            arrays: Table::new(7, Error::InvalidHandle),
            graphs: Table::new(8, Error::InvalidValue),
            nodes: Table::new(9, Error::InvalidValue),
            execs: Table::new(10, Error::InvalidValue),
            pools: Table::new(11, Error::InvalidValue),
            physical: Table::new(12, Error::InvalidValue),
            blocks: BTreeMap::new(),
            pages: Pages::default(),
            pool_choices: HashMap::new(),
            node_ranges: BTreeMap::new(),
            reservations: BTreeMap::new(),
            exported_ranges: HashMap::new(),
            lingering: Vec::new(),
            page_arena: Arena::new(Backing::Private, settings.page),
            low_arena: Arena::new(Backing::Low, settings.page),
            fine_arena: Arena::new(Backing::Private, host_page()),
            physical_arena: Arena::new(Backing::Shared, settings.page),
        }
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn card(&self, device: Ordinal) -> Result<usize> {
        self.visible
            .get(device as usize)
            .copied()
            .ok_or(Error::InvalidDevice)
    }

    pub fn ordinal(&self, card: usize) -> Result<Ordinal> {
        let position = self.visible.iter().position(|&visible| visible == card);
        position
            .map(|position| position as Ordinal)
            .ok_or(Error::InvalidDevice)
    }

    /// The account behind a location, where `hosts` says which host locations the feature takes.
    pub fn locate(&self, place: Location, hosts: HostSupport) -> Result<Account> {
        match place.kind {
            ON_DEVICE => self.card(place.id).map(Account::Device),
            IN_LOCALITY_DOMAIN if place.id >> 8 == 0 => self.card(place.id).map(Account::Device),
            ON_HOST if hosts.host => Ok(Account::Host),
            ON_NUMA_NODE if hosts.numa => require(place.id == 0).map(|()| Account::Host),
            ON_NUMA_NODE => Err(Error::NotSupported),
            _ => Err(Error::InvalidValue),
        }
    }

    /// The most that an account may hold. WSL oversubscribes ordinary memory, Linux managed memory.
    pub fn limit(&self, account: Account) -> u64 {
        match (account, self.settings.wsl) {
            (Account::Host, _) => self.cards.most_pinned(),
            (Account::Device(_), true) | (Account::Managed(_), false) => OVERSUBSCRIBED,
            (Account::Device(card) | Account::Managed(card), _) => self.cards.capacity(card),
        }
    }

    pub fn charge(&mut self, account: Account, bytes: u64) -> Result {
        self.charge_within(account, bytes, self.limit(account))
    }

    /// Charges an account, giving up this process's idle reserves first if it is full.
    pub fn charge_within(&mut self, account: Account, bytes: u64, limit: u64) -> Result {
        if bytes == 0 || self.member.take(account, bytes, limit) {
            return Ok(());
        }
        if bytes <= limit {
            self.trim_pools_of(account);
            if let Account::Device(card) = account {
                self.trim_graph_memory(card);
            }
        }
        if self.member.take(account, bytes, limit) {
            Ok(())
        } else {
            Err(Error::OutOfMemory)
        }
    }

    /// Charges an account for addresses from one of the arenas: both or neither.
    pub fn take_backed(
        &mut self,
        account: Account,
        size: u64,
        limit: u64,
        arena: fn(&mut Self) -> &mut Arena,
    ) -> Result<Address> {
        self.charge_within(account, size, limit)?;
        arena(self)
            .take(size)
            .inspect_err(|_| self.member.give_back(account, size))
    }

    /// Charges memory that the driver takes for itself.
    pub fn charge_overhead(&mut self, card: usize, bytes: u64) -> Result {
        self.charge(Account::Device(card), bytes)?;
        self.devices[card].overhead += bytes;
        Ok(())
    }

    pub fn refund_overhead(&mut self, card: usize, bytes: u64) {
        self.devices[card].overhead -= bytes;
        self.member.give_back(Account::Device(card), bytes);
    }
}
