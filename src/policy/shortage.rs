//! Records that the driver ran out of memory in a call that asks for no block, such as giving access
//! to a mapping or making a stream. Nobody knows how much such a call needed.

use vramcap_core::units::Kind;

use super::admit::Admission;
use super::device::Cards;
use super::refusals::Denial;
use crate::driver::abi::{CUdevice, CUresult};
use crate::driver::context;

/// After a call has failed with `code`. With no `device`, it was the current context's.
pub fn note(
    cards: &Cards,
    admission: &'static Admission,
    device: Option<CUdevice>,
    code: CUresult,
) {
    let denial = Denial::Drivers(code);
    if denial.is_for_lack_of_room()
        && let Some(device) = device.or_else(|| context::current_device().ok())
        && let Ok(Some(card)) = cards.of_device(device)
    {
        let request = admission.request(card, 0, Kind::Overhead);
        let _ = request.answer::<()>(Err(denial));
    }
}
