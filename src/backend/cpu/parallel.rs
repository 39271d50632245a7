//! Sharing a kernel's tasks among threads.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Cpu;
use crate::Result;

/// The least work, in cycles, that repays another thread.
const CYCLES_PER_THREAD: usize = 6_000;
/// The least work that a thread takes at a time.
const CYCLES_PER_TAKE: usize = 2_000;
/// Beyond this many threads, several start in one share.
const MAX_SHARES: usize = 32;

/// How much of a share is taken, on a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Taken(AtomicUsize);

impl Cpu {
    /// Calls `work` on ranges that cover `0..tasks` once, where a task takes about `cycles`.
    ///
    /// Each thread works through a contiguous share, which keeps its reads sequential, and then
    /// helps with the others'. Ranges shrink toward the end, so that threads finish together.
    #[inline]
    pub(super) fn for_each(
        &self,
        tasks: usize,
        cycles: usize,
        work: impl Fn(Range<usize>) -> Result<()> + Sync,
    ) -> Result<()> {
        match self.threads_for(tasks, cycles) {
            0 | 1 if tasks == 0 => Ok(()),
            0 | 1 => work(0..tasks),
            threads => self.share(threads, tasks, cycles, &work),
        }
    }

    #[inline]
    fn threads_for(&self, tasks: usize, cycles: usize) -> usize {
        (tasks.saturating_mul(cycles) / CYCLES_PER_THREAD)
            .min(tasks)
            .min(self.thread_count)
    }

    fn share(
        &self,
        threads: usize,
        tasks: usize,
        cycles: usize,
        work: &(dyn Fn(Range<usize>) -> Result<()> + Sync),
    ) -> Result<()> {
        let shares = threads.min(MAX_SHARES);
        let least = CYCLES_PER_TAKE.div_ceil(cycles);
        let taken: [Taken; MAX_SHARES] = Default::default();
        let failure = OnceLock::new();
        let boundary = |share: usize| tasks / shares * share + (tasks % shares).min(share);

        let drain = |first: usize| {
            for share in (0..shares).map(|step| (first % shares + step) % shares) {
                let (start, len) = (boundary(share), boundary(share + 1) - boundary(share));
                let take = |done: usize| ((len - done) / 3).max(least).min(len - done);
                let advance = |done| (done < len).then(|| done + take(done));
                while let Ok(done) = taken[share].0.fetch_update(Relaxed, Relaxed, advance) {
                    if let Err(error) = work(start + done..start + done + take(done)) {
                        failure.get_or_init(|| error);
                    }
                }
            }
        };
        let drained = AtomicUsize::new(0);
        self.threads.run(threads, &|first| {
            drain(first);
            drained.store(1, Relaxed);
        });
        // A host's executor is safe code, so an output must not stay unwritten if it calls nothing.
        if drained.into_inner() == 0 {
            drain(0);
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}
