//! What the command adds to a ledger's report.

pub mod gates;
pub mod inbox;
pub mod neighbours;
pub mod traces;
