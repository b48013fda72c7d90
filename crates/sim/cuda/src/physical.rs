//! `cuMemCreate` handles. The memory lives until no reference, no mapping and no exported
//! descriptor is left. Its contents stay at a hidden address, of which each mapping is a mirror.

use vramcap_sim_api::{Address, AllocationProps, Error, Handle, In, Out, Result};
use vramcap_sim_card::Account;

use crate::block::Kind;
use crate::driver::{Driver, ON_HOST, require, round_up};
use crate::region::Region;
use crate::shared_file::{Content, SharedFile};

/// `CU_MEM_ALLOCATION_TYPE_PINNED`
pub const PINNED: u32 = 1;
/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`
pub const DESCRIPTOR: u32 = 1;
/// `CU_MEM_HANDLE_TYPE_FABRIC`
const FABRIC: u32 = 8;

enum Home {
    Arena,
    Exported(SharedFile),
    Imported,
}

pub struct Physical {
    pub props: AllocationProps,
    pub account: Account,
    pub id: u64,
    pub contents: Region,
    pub references: u64,
    pub mappings: u64,
    home: Home,
}

impl Driver {
    /// Only descriptors can be exported, and nothing at all from a plain host location.
    pub fn require_exportable_as(&self, handle_types: u32, on_plain_host: bool) -> Result {
        require(handle_types == 0 || !on_plain_host)?;
        match handle_types {
            0 | DESCRIPTOR => Ok(()),
            _ if handle_types & FABRIC != 0 && self.settings.fabric_denied => {
                Err(Error::NotPermitted)
            }
            _ => Err(Error::NotSupported),
        }
    }

    /// A handle to which the program holds a reference.
    pub fn referenced(&mut self, handle: Handle) -> Result<&mut Physical> {
        let physical = self.physical.get_mut(handle)?;
        require(physical.references > 0).map(|()| physical)
    }

    pub fn drop_mapping_of(&mut self, handle: Handle) {
        self.physical[handle].mappings -= 1;
        self.retire_if_unused(handle);
    }

    fn retire_if_unused(&mut self, handle: Handle) {
        let &Physical {
            references: 0,
            mappings: 0,
            ..
        } = &self.physical[handle]
        else {
            return;
        };
        let physical = self.physical.remove(handle).expect("it was just read");
        match physical.home {
            Home::Arena => {
                self.physical_arena
                    .release(physical.contents.start, physical.contents.size);
                self.member
                    .give_back(physical.account, physical.contents.size);
            }
            Home::Exported(_) => {
                physical.contents.unmap();
                self.lingering.push(physical);
            }
            Home::Imported => physical.contents.unmap(),
        }
        self.free_closed_exports();
    }

    /// Nothing tells us of a `close`, so each call looks while released exports linger.
    pub fn free_closed_exports(&mut self) {
        self.lingering.retain(|physical| {
            let is_held = matches!(&physical.home, Home::Exported(file) if file.is_held());
            if !is_held {
                self.member
                    .give_back(physical.account, physical.contents.size);
            }
            is_held
        });
    }

    fn add_physical(
        &mut self,
        props: AllocationProps,
        account: Account,
        contents: Region,
        home: Home,
    ) -> Handle {
        let id = self.next_serial();
        self.physical.insert(Physical {
            props,
            account,
            id,
            contents,
            references: 1,
            mappings: 0,
            home,
        })
    }

    fn account_for(&self, props: AllocationProps) -> Result<Account> {
        require(props.kind == PINNED)?;
        let account = self.locate(props.location, self.settings.host_vmm)?;
        self.require_exportable_as(props.handle_types, props.location.kind == ON_HOST)
            .map(|()| account)
    }

    fn move_to_file(&mut self, handle: Handle) -> Result {
        let old = self.physical[handle].contents;
        let shared = self.new_shared_file(old.size)?;
        let file = shared.open()?;
        old.save_to(&file)?;
        self.physical[handle].contents = Region::map_file(&file, old.size)?;
        self.physical[handle].home = Home::Exported(shared);
        self.physical_arena.release(old.start, old.size);
        self.refresh_mappings_of(handle)
    }
}

pub fn granularity(
    d: &mut Driver,
    size: Out<u64>,
    props: In<AllocationProps>,
    option: u32,
) -> Result {
    require(option <= 1)?;
    d.account_for(props.get()?)?;
    size.set(d.settings.page)
}

pub fn create(
    d: &mut Driver,
    handle: Out<Handle>,
    size: u64,
    props: In<AllocationProps>,
    flags: u64,
) -> Result {
    let props = props.get()?;
    handle.require()?;
    let account = d.account_for(props)?;
    require(size > 0 && size.is_multiple_of(d.settings.page) && flags == 0)?;
    round_up(size, d.settings.page)?;
    // Not even WSL oversubscribes these.
    let limit = account
        .card()
        .map_or(d.cards.most_pinned(), |card| d.cards.capacity(card));
    let start = d.take_backed(account, size, limit, |d| &mut d.physical_arena)?;
    handle.set(d.add_physical(props, account, Region { start, size }, Home::Arena))
}

pub fn release(d: &mut Driver, handle: Handle) -> Result {
    d.referenced(handle)?.references -= 1;
    d.retire_if_unused(handle);
    Ok(())
}

pub fn retain(d: &mut Driver, out: Out<Handle>, address: Address) -> Result {
    let Kind::Mapping { handle, .. } = d.block_around(address)?.1.kind else {
        return Err(Error::InvalidValue);
    };
    out.set(handle)?;
    d.physical[handle].references += 1;
    Ok(())
}

pub fn properties(d: &mut Driver, props: Out<AllocationProps>, handle: Handle) -> Result {
    props.set(d.referenced(handle)?.props)
}

pub fn export(d: &mut Driver, fd: Out<i32>, handle: Handle, kind: u32, flags: u64) -> Result {
    let &mut Physical { props, account, .. } = d.referenced(handle)?;
    fd.require()?;
    require(kind == DESCRIPTOR && props.handle_types == kind && flags == 0)?;
    if let Home::Arena = d.physical[handle].home {
        d.move_to_file(handle)?;
    }
    let Home::Exported(file) = &d.physical[handle].home else {
        return Err(Error::NotSupported);
    };
    fd.set(file.export(Content::Physical, kind, props.location, account)?)
}

pub fn import(d: &mut Driver, handle: Out<Handle>, fd: u64, kind: u32) -> Result {
    handle.require()?;
    require(kind == DESCRIPTOR)?;
    let source = d.inspect_export(fd, Content::Physical)?;
    let (handle_types, location) = (source.handle_types, source.location);
    let props = AllocationProps {
        kind: PINNED,
        handle_types,
        location,
        ..Default::default()
    };
    let contents = Region::map_file(&source.file, source.size)?;
    handle.set(d.add_physical(props, source.account, contents, Home::Imported))
}
