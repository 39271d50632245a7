//! Host memory between two inaccessible pages, so that one byte too many ends the process.
//!
//! To find the case that faulted, run its test alone with `DLKERN_TEST_ERRORS=1`.

use std::ops::Range;

use memmap2::MmapMut;

use super::place::POISON;

/// The end of an operand that touches an inaccessible page.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edge {
    Start,
    End,
}

pub struct Fenced {
    mapping: MmapMut,
    /// The accessible pages. What `data` leaves of them is poison.
    open: Range<usize>,
    data: Range<usize>,
}

impl Fenced {
    pub fn new(bytes: &[u8], edge: Edge, writable: bool) -> Self {
        // SAFETY: this only asks for a number.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        // At least one page, since qemu refuses to protect none.
        let open = page..page + bytes.len().max(1).next_multiple_of(page);
        let start = match edge {
            Edge::Start => open.start,
            Edge::End => open.end - bytes.len(),
        };
        let data = start..start + bytes.len();
        let mut mapping = MmapMut::map_anon(open.end + page).unwrap();
        mapping[open.clone()].fill(POISON);
        mapping[data.clone()].copy_from_slice(bytes);

        let access = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        let base = mapping.as_mut_ptr();
        // SAFETY: both ranges are whole pages of the mapping, which nothing borrows.
        unsafe {
            assert_eq!(libc::mprotect(base.cast(), open.end + page, 0), 0);
            assert_eq!(libc::mprotect(base.add(page).cast(), open.len(), access), 0);
        }
        Self {
            mapping,
            open,
            data,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.mapping[self.data.clone()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.mapping[self.data.clone()]
    }

    /// Whether the side without a fence is as it was.
    pub fn is_intact(&self) -> bool {
        let before = &self.mapping[self.open.start..self.data.start];
        let after = &self.mapping[self.data.end..self.open.end];
        before.iter().chain(after).all(|&byte| byte == POISON)
    }
}
