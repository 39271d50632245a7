//! Ops on rayon's threads.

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

fn share<'a>(scope: &Scope<'a>, threads: usize, work: &'a (dyn Fn(usize) + Sync)) {
    for number in 1..threads {
        scope.spawn(move |_| work(number));
    }
    work(0);
}

impl Threads for Rayon {
    fn count(&self) -> usize {
        rayon_core::current_num_threads()
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        rayon_core::in_place_scope(|scope| share(scope, threads, work));
    }
}

impl Threads for ThreadPool {
    fn count(&self) -> usize {
        self.current_num_threads()
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        self.in_place_scope(|scope| share(scope, threads, work));
    }
}
