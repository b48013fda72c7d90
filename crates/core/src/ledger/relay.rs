//! The other roots' pages, copied by a `run` for a container that cannot see their notices.
//!
//! The file is written over in place, since a new one five times a second would go to the disk each
//! time. So it has a checksum, and a reader that meets half a copy keeps the one that it had.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::page::Page;
use crate::os;
use crate::store::notice::Row;
use crate::store::{from_words, key_of, to_words};

pub const RELAY_NAME: &str = "relay";
/// An older copy is that of a `run` which has ended, or is stopped.
const LASTS_US: u64 = 3_000_000;

fn checksum(rows: &[Row]) -> u64 {
    key_of(bytemuck::cast_slice(rows).iter().copied())
}

/// A row with the checksum, the number of rows and the time comes first. Each page is then a row
/// with its user, root and number of members, the card's row, and the members' rows.
pub(super) fn write(file: &File, pages: &[Page]) -> io::Result<()> {
    let mut rows = Vec::<Row>::new();
    for page in pages {
        let head = [page.user.into(), page.root, page.rows.len() as u64];
        rows.extend([to_words(&head), to_words(&page.card)]);
        rows.extend(
            page.rows
                .iter()
                .map(|(member, _)| -> Row { to_words(member) }),
        );
    }
    // With no pages it stays the same, so that a machine with one user writes nothing to its disk.
    let written_us = if pages.is_empty() { 0 } else { os::now_us() };
    rows.insert(
        0,
        to_words(&[checksum(&rows), rows.len() as u64, written_us]),
    );
    let (new, mut old) = (bytemuck::cast_slice(&rows), [0; size_of::<Row>()]);
    match file.read_exact_at(&mut old, 0) {
        Ok(()) if new == old => Ok(()),
        _ => file.write_all_at(new, 0),
    }
}

/// None unless it is whole. There are no pages once their `run` has stopped renewing them.
pub(super) fn read() -> Option<Vec<Page>> {
    let bytes = match fs::read(Path::new(os::JOB_FOLDER).join(RELAY_NAME)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Some(Vec::new()),
        bytes => bytes.ok()?,
    };
    let rows = bytes.chunks_exact(size_of::<Row>());
    let rows: Vec<Row> = rows.map(bytemuck::pod_read_unaligned).collect();
    let ([sum, count, written_us, ..], rest) = rows.split_first()?;
    if os::now_us().abs_diff(*written_us) >= LASTS_US {
        return Some(Vec::new());
    }
    let mut rest = rest
        .get(..*count as usize)
        .filter(|it| checksum(it) == *sum)?;
    let mut pages = Vec::new();
    while let [[user, root, count, ..], card, after @ ..] = rest {
        let members;
        (members, rest) = after.split_at_checked(*count as usize)?;
        let members = members.iter().map(|it| Some((from_words(it)?, None)));
        pages.push(Page {
            user: *user as u32,
            root: *root,
            card: from_words(card)?,
            rows: members.collect::<Option<_>>()?,
        });
    }
    Some(pages)
}
