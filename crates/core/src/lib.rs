//! Sizes, settings and the ledger: everything that needs no driver.
