//! Memory for results. candle frees it, so it must be a `Vec`'s, and cannot come from dlkern's cache.
//!
//! Left alone, the allocator gives a layer's results back to the system, and faulting them in again
//! for the next takes a fifth of a prefill.

use std::hint::black_box;
use std::sync::Once;

use candle_core::{Error, Result};

/// An empty vector with room for `len` values. Zeroing it would take as long as a simple op does.
pub fn room_for<T>(len: usize) -> Result<Vec<T>> {
    // glibc keeps up to twice the largest block of under 32 MiB that it has seen freed. This one is
    // never touched, and so takes no memory itself.
    static KEEP_MORE: Once = Once::new();
    KEEP_MORE.call_once(|| drop(black_box(Vec::<u8>::with_capacity(31 << 20))));

    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(Error::wrap)?;
    #[cfg(target_os = "linux")]
    prefer_huge_pages(values.spare_capacity_mut());
    Ok(values)
}

#[cfg(target_os = "linux")]
fn prefer_huge_pages<T>(memory: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let range = memory.as_mut_ptr_range();
    let start = range
        .start
        .map_addr(|start| start.next_multiple_of(HUGE_PAGE));
    let len_bytes = range.end.addr().saturating_sub(start.addr()) / HUGE_PAGE * HUGE_PAGE;
    if len_bytes > 0 {
        // SAFETY: the range is ours, and this advice changes no contents. Failing only costs time.
        unsafe { libc::madvise(start.cast(), len_bytes, libc::MADV_HUGEPAGE) };
    }
}
