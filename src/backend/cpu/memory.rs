//! Host memory for tensors and for kernels' scratch space.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::Mutex;

use memmap2::MmapMut;

use crate::backend::DeviceId;
use crate::{Error, Result};

/// For a memory checker, which sees an overrun only past the end of an allocation: each block comes
/// from the allocator with no byte to spare, and none is reused.
const EXACT: bool = cfg!(dlkern_exact_memory);
const LINE: usize = 64;
/// From this size the system allocator would map fresh pages for each request, and faulting them
/// in takes longer than most ops.
const MAPPED_FROM: usize = 128 << 10;
/// From this size a block is worth huge pages.
#[cfg(target_os = "linux")]
const HUGE_FROM: usize = 4 << 20;
/// The most that is kept for reuse, in bytes and in blocks.
const CACHE_LIMIT: (usize, usize) = (256 << 20, 32);
/// The most that stays in the cache when it cannot serve a request, and so the most that it adds
/// to a program's peak.
const CACHE_SLACK: usize = 32 << 20;

/// Freed mappings, oldest first. Only ever tried, never waited for, so that a `fork` cannot leave
/// a child stuck on it.
static CACHE: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

/// An allocation that starts on a cache line.
pub(crate) struct Block {
    base: NonNull<u8>,
    len_bytes: usize,
    mapping: Option<MmapMut>,
}

// SAFETY: a block owns its memory, and only hands out raw pointers.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    #[inline]
    pub(super) fn new(len_bytes: usize, zeroed: bool) -> Result<Self> {
        let block = if let Some(layout) = heap_layout(len_bytes) {
            // SAFETY: the layout's size is not zero.
            let base = unsafe {
                if zeroed {
                    alloc::alloc_zeroed(layout)
                } else {
                    alloc::alloc(layout)
                }
            };
            NonNull::new(base).map(|base| Self {
                base,
                len_bytes,
                mapping: None,
            })
        } else {
            map(len_bytes, zeroed).and_then(|mut mapping| {
                Some(Self {
                    base: NonNull::new(mapping.as_mut_ptr())?,
                    len_bytes: mapping.len(),
                    mapping: Some(mapping),
                })
            })
        };
        block.ok_or(Error::OutOfMemory {
            device: DeviceId::Cpu,
            len_bytes,
        })
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.base
            .as_ptr()
            .map_addr(|base| base.next_multiple_of(LINE))
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        match self.mapping.take() {
            None => {
                let layout = heap_layout(self.len_bytes).expect("it was not mapped");
                // SAFETY: `new` allocated this pointer with this layout.
                unsafe { alloc::dealloc(self.base.as_ptr(), layout) }
            }
            Some(mapping) => recycle(mapping),
        }
    }
}

/// What to ask the allocator for, or `None` for a block that is mapped.
#[inline]
fn heap_layout(len_bytes: usize) -> Option<Layout> {
    if EXACT {
        return Layout::from_size_align(len_bytes.max(1), LINE).ok();
    }
    // With room to align by hand, which is several times faster than asking the allocator to.
    (len_bytes < MAPPED_FROM).then(|| Layout::array::<u8>(len_bytes + LINE).expect("a small size"))
}

fn map(len_bytes: usize, zeroed: bool) -> Option<MmapMut> {
    // Eight sizes for each power of two, so that similar requests share blocks.
    let len_bytes = len_bytes.checked_next_multiple_of(1 << (len_bytes.ilog2() - 3))?;
    if let Ok(mut cache) = CACHE.try_lock() {
        if let Some(found) = cache
            .iter()
            .rposition(|mapping| !zeroed && mapping.len() == len_bytes)
        {
            return Some(cache.remove(found));
        }
        trim(&mut cache, CACHE_SLACK);
    }
    let mapping = MmapMut::map_anon(len_bytes).ok()?;
    // A result is written whole, so huge pages save it faults. Zeros, as in a KV cache, may never be.
    #[cfg(target_os = "linux")]
    if !zeroed && len_bytes >= HUGE_FROM {
        let _ = mapping.advise(memmap2::Advice::HugePage);
    }
    Some(mapping)
}

fn recycle(mapping: MmapMut) {
    if mapping.len() <= CACHE_LIMIT.0
        && let Ok(mut cache) = CACHE.try_lock()
    {
        cache.push(mapping);
        trim(&mut cache, CACHE_LIMIT.0);
    }
}

fn trim(cache: &mut Vec<MmapMut>, limit_bytes: usize) {
    while cache.len() > CACHE_LIMIT.1
        || cache.iter().map(|mapping| mapping.len()).sum::<usize>() > limit_bytes
    {
        cache.remove(0);
    }
}

thread_local! {
    static SPARE: RefCell<Vec<Block>> = const { RefCell::new(Vec::new()) };
}

/// Memory on a cache line, with any contents, which the thread keeps for its next kernel.
///
/// Kernels read its padding before anything has written it. That is defined only because it is
/// always an anonymous mapping, which the system fills, and never memory from the allocator.
pub(super) struct Scratch(Option<Block>);

impl Scratch {
    /// The largest that a thread keeps for itself.
    const KEPT: usize = 16 << 20;

    pub fn new(len_bytes: usize) -> Result<Self> {
        let spare = SPARE
            .try_with(|spare| spare.borrow_mut().pop())
            .ok()
            .flatten();
        match spare.filter(|block| block.len_bytes >= len_bytes) {
            Some(block) => Ok(Self(Some(block))),
            None if EXACT => Ok(Self(Some(Block::new(len_bytes, false)?))),
            None => Ok(Self(Some(Block::new(len_bytes.max(MAPPED_FROM), false)?))),
        }
    }

    /// Several areas in one allocation, each on a cache line.
    pub fn areas<const N: usize>(lens_bytes: [usize; N]) -> Result<(Self, [*mut u8; N])> {
        let (mut starts, mut end) = ([std::ptr::null_mut(); N], 0usize);
        let padded = |area: usize| lens_bytes[area].div_ceil(LINE).saturating_mul(LINE);
        for area in 0..N {
            end = end.saturating_add(padded(area));
        }
        let scratch = Self::new(end)?;
        let mut next = scratch.start();
        for area in 0..N {
            (starts[area], next) = (next, next.wrapping_add(padded(area)));
        }
        Ok((scratch, starts))
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_ref().map_or(std::ptr::null_mut(), Block::start)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(block) = self
            .0
            .take()
            .filter(|block| !EXACT && block.len_bytes <= Self::KEPT)
        {
            // In a thread that is ending, the block is simply freed.
            let _ = SPARE.try_with(|spare| spare.borrow_mut().push(block));
        }
    }
}
