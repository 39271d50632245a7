//! Ops on rayon's threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon_core::{Scope, ThreadPool};

use crate::backend::cpu::Threads;

/// The rayon pool in which an op is called, or else the global one. A `rayon::ThreadPool` of your
/// own is a [`Threads`] too.
///
/// An op is shared among at most as many threads as that pool had where the device was made.
///
/// ```
/// use dlkern::{CpuOptions, Device, Rayon};
///
/// let device = Device::cpu_with(CpuOptions::default().executor(std::sync::Arc::new(Rayon)))?;
/// # Ok::<(), dlkern::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Rayon;

/// A few microseconds, within which the others' last tasks usually end.
const SPINS: usize = 512;

fn share<'a>(
    scope: &Scope<'a>,
    threads: usize,
    work: &'a (dyn Fn(usize) + Sync),
    done: &'a AtomicUsize,
) {
    for number in 1..threads {
        scope.spawn(move |_| {
            work(number);
            done.fetch_add(1, Relaxed);
        });
    }
    work(0);
    // At a scope's end a thread outside the pool goes to sleep, and waking takes as long as a small op.
    if rayon_core::current_thread_index().is_none() {
        let waits = (0..SPINS).take_while(|_| done.load(Relaxed) + 1 < threads);
        waits.for_each(|_| std::hint::spin_loop());
    }
}

impl Threads for Rayon {
    fn count(&self) -> usize {
        rayon_core::current_num_threads()
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let done = AtomicUsize::new(0);
        rayon_core::in_place_scope(|scope| share(scope, threads, work, &done));
    }
}

impl Threads for ThreadPool {
    fn count(&self) -> usize {
        self.current_num_threads()
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let done = AtomicUsize::new(0);
        self.in_place_scope(|scope| share(scope, threads, work, &done));
    }
}
